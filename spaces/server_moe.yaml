# The space of vLLM's and SGLang's fused MoE. One config serves both of the layer's GEMMs.
# Rules read the axes, M, N, K, E, topk, block_k, among (the router's experts) and the target.

axes:
  BLOCK_SIZE_M: [16, 32, 64, 128, 256]
  BLOCK_SIZE_N: [16, 32, 64, 128, 256]
  BLOCK_SIZE_K: [32, 64, 128, 256]

constraints:
  a step along K has one scale: block_k == 0 or block_k % BLOCK_SIZE_K == 0

prefer:
  # An expert gets M * topk / among tokens on average.
  - min(64, M * topk // among // 2) <= BLOCK_SIZE_M <= max(16, next_pow2(3 * M * topk // among))
  - GROUP_SIZE_M == 1 or M * topk // among >= 16
  - BLOCK_SIZE_K >= 64 or block_k == 32
  - BLOCK_SIZE_M * BLOCK_SIZE_N <= (64 if block_k else 128) * num_warps * wave_size

rounds:
  tile: [BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, num_warps]
  pipeline: [num_stages, BLOCK_SIZE_K, num_warps]

start: {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 128, GROUP_SIZE_M: 1, num_warps: 4}

regimes:
  amd:
    when: vendor == 'amd'
    axes:
      GROUP_SIZE_M: [1, 2, 4, 8, 16, 32]
      num_warps: [1, 2, 4, 8]
      num_stages: [1, 2, 3]
      waves_per_eu: [0, 1, 2, 4]
      matrix_instr_nonkdim: [0, 16, 32]
      kpack: [1, 2]
    prefer:
      - 0 < matrix_instr_nonkdim <= min(BLOCK_SIZE_M, BLOCK_SIZE_N)
    start: {matrix_instr_nonkdim: 16}

  # With few rows, the servers swap the operands on Hopper, so that 8 rows fill an instruction.
  hopper_decode:
    when: arch == 'sm_90' and block_k > 0 and M <= 8
    axes:
      BLOCK_SIZE_M: [8, 16]
      BLOCK_SIZE_N: [32, 64, 128, 256]
      GROUP_SIZE_M: [1]
      num_warps: [4, 8]
      num_stages: [2, 3, 4, 5]
    start: {BLOCK_SIZE_M: 8, num_stages: 4}

  other:
    axes:
      BLOCK_SIZE_N: [32, 64, 128, 256]
      GROUP_SIZE_M: [1, 32]
      num_warps: [4, 8]
      num_stages: [2, 3, 4, 5]
    prefer:
      - BLOCK_SIZE_N >= BLOCK_SIZE_M
