# The knobs that a Triton GEMM would have. The Gluon kernel's layouts pin some and ignore others,
# which `autotune probe gluon_gemm 2048x2048x2048 --knobs` shows.

axes:
  BLOCK_M: [64, 128, 256]
  BLOCK_N: [64, 128, 256]
  BLOCK_K: [32, 64]
  num_warps: [4, 8]
  num_stages: [1, 2]
  matrix_instr_nonkdim: [16, 32]
  MFMA_SIZE: [16, 32]
  waves_per_eu: [0, 2, 3]
  GROUP_M: [1, 4, 8]

rounds:
  matrix: [MFMA_SIZE, waves_per_eu]
  order: [GROUP_M]

start: {BLOCK_M: 128, BLOCK_N: 128, BLOCK_K: 64, num_warps: 4, MFMA_SIZE: 16, GROUP_M: 4}
