"""The device code of the bundled GEMMs, which `gemm_launch.py` chooses between and launches.

Sizes and strides are annotated `tl.tensor`: with `int`, Triton would not specialise a stride of 1.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Triton's interpreter multiplies bf16 operands as raw integers.
_WIDEN_OPERANDS = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def await_earlier_kernel(OVERLAP: tl.constexpr, admits_next: tl.tensor = True) -> None:
    """An overlapped kernel starts early, and must touch no memory until this returns."""
    if OVERLAP:
        gdc_wait()
        if admits_next:
            gdc_launch_dependents()


@triton.jit
def _spread_over_chiplets(
    program: tl.tensor, programs: tl.tensor, CHIPLETS: tl.constexpr
) -> tl.tensor:
    """Consecutive programs land on different chiplets, each with its own L2. Renumber them so
    that one chiplet gets a run of consecutive tiles, which share operands."""
    chiplet = program % CHIPLETS
    earlier = chiplet * (programs // CHIPLETS) + tl.minimum(chiplet, programs % CHIPLETS)
    return earlier + program // CHIPLETS


@triton.jit
def tile_position(
    tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, group_m: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Walk down `group_m` rows of tiles before moving right, so that B's tiles are reused."""
    first_row = tile // (group_m * tiles_n) * group_m
    rows = tl.minimum(tiles_m - first_row, group_m)
    within = tile % (group_m * tiles_n)
    return first_row + within % rows, within // rows


@triton.jit
def _multiply_add(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, EXACT_EVERY: tl.constexpr
) -> tl.tensor:
    if _WIDEN_OPERANDS:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, max_num_imprecise_acc=EXACT_EVERY)


@triton.jit
def _load_tile(
    tile: tl.tensor,
    is_inside: tl.tensor,
    is_within_k: tl.tensor,
    EVEN_K: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    mask = is_inside if EVEN_K else is_inside & is_within_k
    return tl.load(tile, mask, other=0.0, cache_modifier=CACHE)


@triton.jit
def _load_along(vector: tl.tensor, positions: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(vector + positions, positions < size, other=0.0).to(tl.float32)


@triton.jit
def _scaled(
    total: tl.tensor, scale: tl.tensor, positions: tl.tensor, size: tl.tensor, EACH: tl.constexpr
) -> tl.tensor:
    if scale is not None:
        total *= _load_along(scale, positions, size) if EACH else tl.load(scale)
    return total


# The tile order and the split are run-time values, so that trying another needs no compile.
@triton.jit(do_not_specialize=["group_m", "admits_next", "steps_per_split"])
def pointer_gemm(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_ab: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_bb: tl.tensor,
    stride_bk: tl.tensor,
    stride_bn: tl.tensor,
    stride_split: tl.tensor,
    stride_cb: tl.tensor,
    stride_cm: tl.tensor,
    stride_cn: tl.tensor,
    steps_per_split: tl.tensor,
    bias: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    group_m: tl.tensor,
    admits_next: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    EXACT_EVERY: tl.constexpr,
    LOWER_M: tl.constexpr,
    EVEN_K: tl.constexpr,
    INDEX: tl.constexpr,
    CHIPLETS: tl.constexpr,
    B_CACHE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute one tile of `a @ b` over one split of K. Split `s` is written to `c[s]`.

    With no batch, the batch strides are None, and like a bias of None they leave no trace in the
    code. A `BLOCK_M` that is no power of two is made of two pieces, the lower of `LOWER_M` rows.
    """
    tile, split = tl.program_id(0), tl.program_id(1)
    if CHIPLETS > 1:
        tile = _spread_over_chiplets(tile, tl.num_programs(0), CHIPLETS)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if stride_cb is not None:  # It shares the grid's first axis, as the others end at 65,535.
        batch = (tile // (tiles_m * tiles_n)).to(INDEX)
        tile %= tiles_m * tiles_n
        a += batch * stride_ab
        b += batch * stride_bb
        c += batch * stride_cb
    tile_m, tile_n = tile_position(tile, tiles_m, tiles_n, group_m)
    first_step = split * steps_per_split
    last_step = tl.minimum(first_step + steps_per_split, tl.cdiv(K, BLOCK_K))

    upper_m: tl.constexpr = BLOCK_M - LOWER_M
    rows = (tile_m * BLOCK_M + tl.arange(0, upper_m)).to(INDEX)[:, None]
    columns = (tile_n * BLOCK_N + tl.arange(0, BLOCK_N)).to(INDEX)[None, :]
    depths = tl.arange(0, BLOCK_K).to(INDEX)
    if LOWER_M:
        lower_rows = (tile_m * BLOCK_M + tl.arange(upper_m, BLOCK_M)).to(INDEX)[:, None]
        lower_a = a + lower_rows * stride_am + (first_step * BLOCK_K + depths[None, :]) * stride_ak
        lower_total = tl.zeros((LOWER_M, BLOCK_N), tl.float32)
    a += rows * stride_am + (first_step * BLOCK_K + depths[None, :]) * stride_ak
    b += columns * stride_bn + (first_step * BLOCK_K + depths[:, None]) * stride_bk

    await_earlier_kernel(OVERLAP, admits_next)
    total = tl.zeros((upper_m, BLOCK_N), tl.float32)
    for step in range(first_step, last_step):
        left = K - step * BLOCK_K
        a_tile = _load_tile(a, rows < M, depths[None, :] < left, EVEN_K, "")
        b_tile = _load_tile(b, columns < N, depths[:, None] < left, EVEN_K, B_CACHE)
        total = _multiply_add(a_tile, b_tile, total, EXACT_EVERY)
        if LOWER_M:
            lower_tile = _load_tile(lower_a, lower_rows < M, depths[None, :] < left, EVEN_K, "")
            lower_total = _multiply_add(lower_tile, b_tile, lower_total, EXACT_EVERY)
            lower_a += tl.cast(stride_ak, INDEX) * BLOCK_K
        a += tl.cast(stride_ak, INDEX) * BLOCK_K
        b += tl.cast(stride_bk, INDEX) * BLOCK_K

    for is_lower in tl.static_range(2 if LOWER_M else 1):
        if is_lower:
            rows, total = lower_rows, lower_total
        total = _scaled(total, a_scale, rows, M, SCALE_ROWS)
        total = _scaled(total, b_scale, columns, N, SCALE_COLUMNS)
        if bias is not None:
            total += tl.where(split == 0, _load_along(bias, columns, N), 0.0)
        offsets = split.to(INDEX) * stride_split + rows * stride_cm + columns * stride_cn
        tl.store(c + offsets, total.to(c.dtype.element_ty), (rows < M) & (columns < N))


@triton.jit(do_not_specialize=["splits"])
def sum_splits(
    partials: tl.tensor,
    c: tl.tensor,
    all_rows: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    stride_cb: tl.tensor,
    stride_cm: tl.tensor,
    stride_cn: tl.tensor,
    splits: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add up split-K's partial sums in a fixed order, so that results repeat bit for bit.

    Doing it in the GEMM's own launch would need counters that are kept for each stream.
    """
    blocks = tl.cdiv(N, BLOCK)
    row = (tl.program_id(0) // blocks).to(INDEX)
    columns = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)).to(INDEX)
    split = tl.arange(0, MAX_SPLITS).to(INDEX)[:, None]
    mask = (split < splits) & (columns[None, :] < N)
    offsets = (split * all_rows + row) * N
    await_earlier_kernel(OVERLAP)
    total = tl.sum(tl.load(partials + offsets + columns[None, :], mask, other=0.0), 0)
    if stride_cb is not None:
        c += row // M * stride_cb
        row %= M
    tl.store(c + row * stride_cm + columns * stride_cn, total.to(c.dtype.element_ty), columns < N)


# On Hopper, Stream-K and Triton's own warp specialisation were slower, and the latter gives NaN for
# some fp8 tiles with Triton 3.6.
@triton.jit(do_not_specialize=["group_m", "admits_next"])
def descriptor_gemm(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    c: tl.tensor_descriptor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    bias: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    group_m: tl.tensor,
    admits_next: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    EXACT_EVERY: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    STORE_HALVES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A persistent GEMM on tensor descriptors (TMA), which pad the edges in hardware."""
    await_earlier_kernel(OVERLAP, admits_next)
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    # Flattening lets the next tile's loads overlap this tile's store.
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        tile_m, tile_n = tile_position(tile, tiles_m, tiles_n, group_m)
        row, column = tile_m * BLOCK_M, tile_n * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            depth = step * BLOCK_K
            a_tile = a.load([depth, row]).T if A_TRANSPOSED else a.load([row, depth])
            b_tile = b.load([column, depth]).T if B_TRANSPOSED else b.load([depth, column])
            total = _multiply_add(a_tile, b_tile, total, EXACT_EVERY)
        columns = column + tl.arange(0, BLOCK_N)[None, :]
        total = _scaled(total, a_scale, row + tl.arange(0, BLOCK_M)[:, None], M, SCALE_ROWS)
        total = _scaled(total, b_scale, columns, N, SCALE_COLUMNS)
        if bias is not None:
            total += _load_along(bias, columns, N)
        result = total.to(c.dtype)
        if STORE_HALVES:  # Half the store's buffer leaves room for another stage of loads.
            left, right = result.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            c.store([row, column], left)
            c.store([row, column + BLOCK_N // 2], right)
        else:
            c.store([row, column], result)
