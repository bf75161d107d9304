# The space of the bundled GEMM. Rules read the axes, the call's arguments (the batch B, M,
# N, K, describable) and the target. AMD's ranges cover the bf16 configs that AMD ships for aiter's
# Triton GEMM, and a search on gfx942 or gfx950 starts from the nearest of them.

axes:
  GROUP_M: [1, 4, 8, 16]
  SPLIT_K: [1, 2, 3, 4, 7, 8, 14, 16]
  waves_per_eu: [0, 1, 2, 4, 6, 8]
  matrix_instr_nonkdim: [16, 32]
  kpack: [1, 2]

constraints:
  the tile is no taller than the problem needs: BLOCK_M <= max(64, next_pow2(M))
  the tile is no wider than the problem needs: BLOCK_N <= max(64, next_pow2(N))
  the tile is no deeper than the problem needs: BLOCK_K <= max(128, next_pow2(K))
  a thread holds at most 256 sums: BLOCK_M * BLOCK_N <= 256 * num_warps * wave_size
  a thread loads at most 256 elements a step: >
    (BLOCK_M + BLOCK_N) * BLOCK_K <= 256 * num_warps * wave_size
  every split has work: SPLIT_K <= cdiv(K, BLOCK_K)
  K is split only to fill the GPU: >
    SPLIT_K == 1 or B * cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N) * SPLIT_K <= 4 * cu_count
  the matrix instruction fits the tile: matrix_instr_nonkdim <= max(16, min(BLOCK_M, BLOCK_N))

# Estimates only: the compiler often needs less LDS, so these decide the order and drop nothing.
prefer:
  - 2 * (BLOCK_M + BLOCK_N) * BLOCK_K * max(1, num_stages - (vendor == 'amd')) <= lds_bytes
  - BLOCK_M * BLOCK_N <= 128 * num_warps * wave_size
  - BLOCK_M <= max(16, next_pow2(M)) and BLOCK_N <= max(16, next_pow2(N))
  - GROUP_M == 1 or GROUP_M < 2 * cdiv(M, BLOCK_M)

rounds:
  tile: [BLOCK_M, BLOCK_N, BLOCK_K, num_warps]
  split: [SPLIT_K, BLOCK_N]
  pipeline: [num_stages, BLOCK_K, num_warps]
  matrix: [matrix_instr_nonkdim, kpack, waves_per_eu]
  order: [GROUP_M, cache_modifier]

start: {SPLIT_K: 1, GROUP_M: 8, matrix_instr_nonkdim: 16}
starts: gemm_starts.csv

regimes:
  amd-decode:
    when: vendor == 'amd' and M <= 64
    axes:
      BLOCK_M: [1, 4, 8, 16, 32, 64]
      BLOCK_N: [4, 16, 32, 64, 128, 256]
      BLOCK_K: [64, 128, 256, 512, 1024]
      num_warps: [1, 2, 4, 8]
      num_stages: [1, 2, 3]
      GROUP_M: [1, 2, 4, 8]
      cache_modifier: ["", .cg]
    start: {BLOCK_M: 16, BLOCK_N: 32, BLOCK_K: 256, num_warps: 4, GROUP_M: 1, cache_modifier: .cg}

  amd-prefill:
    when: vendor == 'amd'
    axes:
      BLOCK_M: [16, 32, 48, 64, 96, 128, 160, 192, 256]  # Four of these are made of two pieces.
      BLOCK_N: [16, 32, 64, 128, 256]
      BLOCK_K: [32, 64, 128, 256, 512]
      num_warps: [2, 4, 8]
      num_stages: [1, 2, 3]
      GROUP_M: [1, 2, 4, 8, 16]
      cache_modifier: ["", .cg]
    start: {BLOCK_M: 128, BLOCK_N: 128, BLOCK_K: 64, num_warps: 8, GROUP_M: 4}

  # Hopper has a third kernel, whose tiles need not be powers of two. A search starts from those
  # that warpgroup_starts.py proposes. A narrow weight would give it too few tiles.
  hopper-decode:
    when: describable and arch == 'sm_90' and M <= 64 and N >= 1024
    axes:
      TMA: [none, warpgroups]
      BLOCK_M: [16, 32, 48, 64]
      BLOCK_N: [16, 32, 64, 128]
      BLOCK_K: [64, 128, 256, 512]
      num_warps: [2, 4, 8]
      num_stages: [3, 4, 5, 6, 8]
      GROUP_M: [1]
      SPLIT_K: [1, 2, 3, 4, 6, 8, 16]
    constraints:
      the other kernels' tiles are powers of two: TMA == 'warpgroups' or BLOCK_M != 48
      the tile's width sets the warpgroups: >
        TMA != 'warpgroups' or (BLOCK_N >= 64 and num_warps == (4 if BLOCK_N == 64 else 8))
    start: {TMA: none, BLOCK_M: 16, BLOCK_N: 64, BLOCK_K: 128, num_stages: 6, GROUP_M: 1}

  decode:
    when: M <= 64 or N <= 64
    axes:
      BLOCK_M: [16, 32, 64]
      BLOCK_N: [16, 32, 64, 128]
      BLOCK_K: [64, 128, 256, 512]
      num_warps: [2, 4, 8]
      num_stages: [2, 3, 4, 5, 6, 8]
      GROUP_M: [1]
      SPLIT_K: [1, 2, 3, 4, 8, 16, 32]
    start: {BLOCK_M: 16, BLOCK_N: 64, BLOCK_K: 128, num_stages: 6, GROUP_M: 1}

  hopper-prefill:
    when: describable and arch == 'sm_90'
    axes:
      TMA: [warpgroups, halves, whole, none]
      PER_CU: [1, 2]
      BLOCK_M: [16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256]
      BLOCK_N: [32, 64, 128, 192, 256]
      BLOCK_K: [64, 128, 256]
      num_warps: [4, 8]
      num_stages: [2, 3, 4, 5, 6, 8]
      SPLIT_K: [1, 2, 3, 4, 6, 8]
    constraints:
      only the persistent kernel has programs that share an SM, and it does not split K: >
        PER_CU == 1 if TMA in ('none', 'warpgroups') else SPLIT_K == 1
      the other kernels' tiles are powers of two: >
        TMA == 'warpgroups' or (BLOCK_M == next_pow2(BLOCK_M) and BLOCK_N != 192)
      the tile's width sets the warpgroups: >
        TMA != 'warpgroups' or (BLOCK_N >= 64 and num_warps == (4 if BLOCK_N == 64 else 8))
      the warpgroups' sums fit their registers: >
        TMA != 'warpgroups' or BLOCK_M * BLOCK_N <= 208 * 256
    rounds:
      split: [SPLIT_K, TMA]
      pipeline: [num_stages, BLOCK_K, num_warps, TMA, PER_CU]
    start: {TMA: halves, BLOCK_M: 128, BLOCK_N: 256, BLOCK_K: 64, num_warps: 8, num_stages: 4}

  tma-prefill:
    when: describable and arch == 'sm_100'
    axes:
      TMA: [halves, whole, none]  # How the persistent kernel stores a tile, or pointer loads.
      PER_CU: [1, 2]  # Its programs on each SM. With two, one stores while the other multiplies.
      BLOCK_M: [64, 128, 256]
      BLOCK_N: [32, 64, 128, 256]
      BLOCK_K: [64, 128]
      num_warps: [4, 8]
      num_stages: [2, 3, 4, 5, 6]
      SPLIT_K: [1, 2, 3, 4, 8]
    constraints:
      only the pointer kernel splits K, and only the other persists: >
        PER_CU == 1 if TMA == 'none' else SPLIT_K == 1
    prefer:
      - 2 * PER_CU * (BLOCK_M + BLOCK_N) * BLOCK_K * num_stages <= lds_bytes
    rounds:
      split: [SPLIT_K, TMA]
      pipeline: [num_stages, BLOCK_K, num_warps, TMA, PER_CU]
    start: {TMA: halves, BLOCK_M: 128, BLOCK_N: 256, BLOCK_K: 64, num_warps: 8, num_stages: 4}

  prefill:
    axes:
      BLOCK_M: [32, 64, 128, 256]
      BLOCK_N: [32, 64, 128, 256]
      BLOCK_K: [32, 64, 128]
      num_warps: [4, 8]
      num_stages: [2, 3, 4, 5]
      SPLIT_K: [1, 2, 3, 4, 8]
    start: {BLOCK_M: 128, BLOCK_N: 128, BLOCK_K: 64, num_warps: 8, num_stages: 3}
