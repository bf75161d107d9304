"""Hopper's GEMM, in Gluon: one warp loads tiles, and up to three warpgroups multiply them.

It computes the transpose, `b.T @ a.T`. The matrix instruction always has 64 rows, but takes many
numbers of columns, and it is `a`'s height that needs them: a batch has any size, and the tiles
should fill the GPU a whole number of times. Gluon's tensors have sizes that are powers of two, so
`a`'s tile is made of up to three pieces, such as 16 + 64 + 128, and `b`'s of blocks of 64.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from autotune.kernels.gemm_kernels import tile_position

# These have other names in Triton 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Plan(NamedTuple):
    """All that is fixed when the kernel is compiled."""

    block_m: gl.constexpr
    block_k: gl.constexpr
    operand_bytes: gl.constexpr
    warpgroups: gl.constexpr
    blocks_each: gl.constexpr
    """How many blocks of `b` each warpgroup multiplies."""
    stages: gl.constexpr
    store_slots: gl.constexpr
    """How many boxes of the result each warpgroup can hold in shared memory."""
    a_transposed: gl.constexpr
    b_transposed: gl.constexpr
    scale_rows: gl.constexpr
    scale_columns: gl.constexpr
    method: gl.constexpr
    """How a step is multiplied:

    - "queued": from shared memory, while the last step's products finish.
    - "from registers": `b` is read once for all pieces. Small pieces would wait for it each time.
    - "exact": each 128 fp8 products are summed apart, and then added in float32, as by cuBLAS.
    - "exact in turn": the same, a piece at a time, where there are too few registers.
    """


@gluon.jit
def _task(index: gl.tensor, sizes: gl.tuple, PLAN: gl.constexpr) -> gl.tuple:
    """Return a tile's first row and column, its split, and the split's first and last steps."""
    M, N, K, steps_per_split, _, group_m = sizes
    block_n: gl.constexpr = 64 * PLAN.warpgroups * PLAN.blocks_each
    tiles_m, tiles_n = gl.cdiv(M, PLAN.block_m), gl.cdiv(N, block_n)
    split = index // (tiles_m * tiles_n)
    tile_m, tile_n = tile_position(index % (tiles_m * tiles_n), tiles_m, tiles_n, group_m)
    first = split * steps_per_split
    last = gl.minimum(first + steps_per_split, gl.cdiv(K, PLAN.block_k))
    return tile_m * PLAN.block_m, tile_n * block_n, split, first, last


@gluon.jit
def _within(first: gl.tensor, LENGTH: gl.constexpr, size: gl.tensor) -> gl.tensor:
    """Move a run back if it would pass the matrix's edge. Some results are then computed twice.

    Loading zeros from beyond the edge is slow: 28 such rows in 128 cost an H200 30% more time.
    """
    return gl.maximum(gl.minimum(first, size - LENGTH), 0)


@gluon.jit
def _tops(row: gl.tensor, M: gl.tensor, a_tiles: gl.tuple, PLAN: gl.constexpr) -> gl.tuple:
    """Return each piece's first row. Those of a transposed `a` must stay aligned to 16 bytes."""
    tops = ()
    for piece in gl.static_range(len(a_tiles)):
        tops += (row if PLAN.a_transposed else _within(row, a_tiles[piece].shape[1], M),)
        row += a_tiles[piece].shape[1 + PLAN.a_transposed]
    return tops


@gluon.jit
def _load_tiles(
    operands: gl.tuple, queue: gl.tuple, sizes: gl.tuple, admits_next: gl.tensor, PLAN: gl.constexpr
) -> None:
    pieces, b = operands
    a_tiles, b_tiles, filled, emptied = queue
    blocks: gl.constexpr = PLAN.warpgroups * PLAN.blocks_each
    row_bytes: gl.constexpr = PLAN.block_k * PLAN.operand_bytes
    turn = 0  # Counts the steps of all tasks. A barrier's phase flips each time round the stages.
    for index in range(gl.program_id(0), sizes[4], gl.num_programs(0)):
        row, column, _, first, last = _task(index, sizes, PLAN)
        tops = _tops(row, sizes[0], a_tiles, PLAN)
        for step in range(first, last):
            stage, depth = turn % PLAN.stages, step * PLAN.block_k
            mbarrier.wait(emptied.index(stage), (turn // PLAN.stages + 1) % 2)
            arrival = filled.index(stage)
            mbarrier.expect(arrival, (PLAN.block_m + 64 * blocks) * row_bytes)
            for block in gl.static_range(blocks):
                left = _within(column + 64 * block, 64, sizes[1])
                corner = (left, depth) if PLAN.b_transposed else (depth, left)
                _start_load(b, corner, arrival, b_tiles.index(stage * blocks + block))
            for piece in gl.static_range(len(pieces)):
                corner = (depth, tops[piece]) if PLAN.a_transposed else (tops[piece], depth)
                _start_load(pieces[piece], corner, arrival, a_tiles[piece].index(stage))
            turn += 1
    if admits_next:
        gdc_launch_dependents()


@gluon.constexpr_function
def _sum_layout(height: int, operand_bytes: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, height, 32 // operand_bytes])


@gluon.jit
def _zeros(a_tiles: gl.shared_memory_descriptor, PLAN: gl.constexpr) -> gl.tensor:
    height: gl.constexpr = a_tiles.shape[1 + PLAN.a_transposed]
    return gl.zeros([64, height], gl.float32, _sum_layout(height, PLAN.operand_bytes))


@gluon.jit
def _wait_for(products: gl.tuple, UNFINISHED: gl.constexpr) -> gl.tuple:
    sums = hopper.warpgroup_mma_wait(UNFINISHED, products)
    return (sums,) if len(products) == 1 else sums


@gluon.jit
def _release(
    emptied: gl.shared_memory_descriptor,
    turn: gl.tensor,
    PLAN: gl.constexpr,
    is_due: gl.tensor = True,
) -> None:
    _barrier()  # One thread arrives, for all four warps.
    mbarrier.arrive(emptied.index(turn % PLAN.stages), pred=is_due)


@gluon.jit
def _start_products(
    sums: gl.tuple, left: gl.shared_memory_descriptor, rights: gl.tuple, PLAN: gl.constexpr
) -> gl.tuple:
    width: gl.constexpr = 4 // PLAN.operand_bytes
    if PLAN.method == "from registers":
        left = left.load(gl.DotOperandLayout(0, sums[0].type.layout, width))
    products = ()
    for piece in gl.static_range(len(sums)):
        if PLAN.method == "from registers":
            left = gl.convert_layout(left, gl.DotOperandLayout(0, sums[piece].type.layout, width))
        products += (hopper.warpgroup_mma(left, rights[piece], sums[piece], is_async=True),)
    return products


@gluon.jit
def _add_exactly(sums: gl.tuple, left: gl.shared_memory_descriptor, rights: gl.tuple) -> gl.tuple:
    pieces: gl.constexpr = len(sums)
    depth: gl.constexpr = left.shape[1]
    parts = ()
    for first in gl.static_range(0, depth, 128):
        for piece in gl.static_range(pieces):
            factors = left.slice(first, 128, dim=1), rights[piece].slice(first, 128, dim=0)
            unread = gl.zeros_like(sums[piece])
            parts += (hopper.warpgroup_mma(*factors, unread, use_acc=False, is_async=True),)
    parts = _wait_for(parts, 0)
    added = ()
    for piece in gl.static_range(pieces):
        total = sums[piece]
        for part in gl.static_range(piece, len(parts), pieces):
            total += parts[part]
        added += (total,)
    return added


@gluon.jit
def _multiply_step(
    sums: gl.tuple, queue: gl.tuple, stage: gl.tensor, GROUP: gl.constexpr, PLAN: gl.constexpr
) -> gl.tuple:
    """There is a sum for each of the warpgroup's blocks of `b`, with each piece of `a`."""
    a_tiles, b_tiles = queue[0], queue[1]
    pieces: gl.constexpr = len(a_tiles)
    rights = ()
    for piece in gl.static_range(pieces):
        right = a_tiles[piece].index(stage)
        rights += (right if PLAN.a_transposed else right.permute((1, 0)),)
    new = ()
    for block in gl.static_range(PLAN.blocks_each):
        left = b_tiles.index((stage * PLAN.warpgroups + GROUP) * PLAN.blocks_each + block)
        left = left if PLAN.b_transposed else left.permute((1, 0))
        own = sums[block * pieces : (block + 1) * pieces]
        if PLAN.method == "exact":
            new += _add_exactly(own, left, rights)
        elif PLAN.method == "exact in turn":
            for piece in gl.static_range(pieces):
                new += _add_exactly((own[piece],), left, (rights[piece],))
        else:
            new += _start_products(own, left, rights, PLAN)
    if PLAN.method == "queued":
        new = _wait_for(new, len(new))
    elif PLAN.method == "from registers":
        new = _wait_for(new, 0)
    return new


@gluon.jit
def _multiply_tiles(
    queue: gl.tuple, sizes: gl.tuple, output: gl.tuple, GROUP: gl.constexpr, PLAN: gl.constexpr
) -> None:
    a_tiles, _, filled, emptied = queue
    pieces: gl.constexpr = len(a_tiles)
    turn = 0
    for index in range(gl.program_id(0), sizes[4], gl.num_programs(0)):
        row, column, split, first, last = _task(index, sizes, PLAN)
        sums = ()
        for each in gl.static_range(PLAN.blocks_each * pieces):
            sums += (_zeros(a_tiles[each % pieces], PLAN),)
        for step in range(first, last):
            mbarrier.wait(filled.index(turn % PLAN.stages), turn // PLAN.stages % 2)
            sums = _multiply_step(sums, queue, turn % PLAN.stages, GROUP, PLAN)
            if PLAN.method == "queued":
                _release(emptied, turn - 1, PLAN, step > first)
            else:
                _release(emptied, turn, PLAN)
            turn += 1
        if PLAN.method == "queued":
            sums = _wait_for(sums, 0)
            _release(emptied, turn - 1, PLAN)
        tops = _tops(row, sizes[0], a_tiles, PLAN)
        for block in gl.static_range(PLAN.blocks_each):
            left = _within(column + 64 * (GROUP * PLAN.blocks_each + block), 64, sizes[1])
            own = sums[block * pieces : (block + 1) * pieces]
            _store(own, (tops, left, split), sizes, output, GROUP, PLAN)
    tma.store_wait(0)


@gluon.jit
def _cut(total: gl.tensor, HEIGHT: gl.constexpr) -> gl.tuple:
    """Cut a result into runs of `HEIGHT` rows. No value leaves its thread."""
    height: gl.constexpr = total.shape[1]
    if height == HEIGHT:
        return (total,)
    else:  # noqa: RET505, as Gluon would compile both branches.
        upper, lower = total.reshape(64, 2, height // 2).permute(0, 2, 1).split()
        return _cut(upper, HEIGHT) + _cut(lower, HEIGHT)


@gluon.jit
def _along(
    vector: gl.tensor, first: gl.tensor, size: gl.tensor, like: gl.tensor, AXIS: gl.constexpr
) -> gl.tensor:
    at = first + gl.arange(0, like.shape[AXIS], gl.SliceLayout(1 - AXIS, like.type.layout))
    return gl.load(vector + at, at < size, other=0.0).to(gl.float32).expand_dims(1 - AXIS)


@gluon.jit
def _store(
    sums: gl.tuple,
    place: gl.tuple,
    sizes: gl.tuple,
    output: gl.tuple,
    GROUP: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """Store one block of columns. A split's partial sums lie below the previous split's tiles."""
    tops, column, split = place
    M, N = sizes[0], sizes[1]
    c, slots, bias, a_scale, b_scale = output
    height: gl.constexpr = c.block_shape[0]
    boxes, rows = (), ()
    for piece in gl.static_range(len(sums)):
        boxes += _cut(sums[piece], height)
        for offset in gl.static_range(0, sums[piece].shape[1], height):
            rows += (tops[piece] + offset,)
    above = split * gl.cdiv(M, PLAN.block_m) * PLAN.block_m
    for first in gl.static_range(0, len(boxes), PLAN.store_slots):
        tma.store_wait(0)
        _barrier()
        for box in gl.static_range(first, min(first + PLAN.store_slots, len(boxes))):
            total = boxes[box]
            if a_scale is not None:
                total *= (
                    _along(a_scale, rows[box], M, total, 1) if PLAN.scale_rows else gl.load(a_scale)
                )
                total *= (
                    _along(b_scale, column, N, total, 0) if PLAN.scale_columns else gl.load(b_scale)
                )
            if bias is not None:
                total += _along(bias, column, gl.where(split == 0, N, 0), total, 0)
            slots.index(GROUP * PLAN.store_slots + box - first).store(
                total.to(c.dtype).permute(1, 0)
            )
        hopper.fence_async_shared()
        _barrier()
        for box in gl.static_range(first, min(first + PLAN.store_slots, len(boxes))):
            _start_store(
                c, [above + rows[box], column], slots.index(GROUP * PLAN.store_slots + box - first)
            )


@gluon.jit
def _buffers(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [COUNT, descriptor.block_shape[0], descriptor.block_shape[1]]
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit(do_not_specialize=["M", "N", "K", "steps_per_split", "tasks", "group_m", "admits_next"])
def warpgroup_gemm(
    a0: tma.tensor_descriptor,
    a1: tma.tensor_descriptor,
    a2: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    c: tma.tensor_descriptor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    steps_per_split: gl.tensor,
    tasks: gl.tensor,
    group_m: gl.tensor,
    admits_next: gl.tensor,
    bias: gl.tensor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    PLAN: gl.constexpr,
) -> None:
    """The programs take the tasks in turn. A task is one tile over one split of K.

    There is a descriptor of `a` for each piece, and None for the rest. Triton 3.6 takes no tuple.
    If it `admits_next`, the next kernel's programs are placed as soon as this one's loads are out.
    """
    pieces = (a0,) if a1 is None else (a0, a1) if a2 is None else (a0, a1, a2)
    a_tiles = ()
    for piece in gl.static_range(len(pieces)):
        a_tiles += (_buffers(pieces[piece], PLAN.stages),)
    b_tiles = _buffers(b, PLAN.stages * PLAN.warpgroups * PLAN.blocks_each)
    filled = gl.allocate_shared_memory(gl.int64, [PLAN.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [PLAN.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(PLAN.stages):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=PLAN.warpgroups)
    hopper.fence_async_shared()
    gdc_wait()

    queue = a_tiles, b_tiles, filled, emptied
    sizes = M, N, K, steps_per_split, tasks, group_m
    output = c, _buffers(c, PLAN.warpgroups * PLAN.store_slots), bias, a_scale, b_scale
    # The first function runs on this warpgroup. The lists give the others' warps and registers.
    if PLAN.warpgroups == 1:
        gl.warp_specialize(
            [
                (_multiply_tiles, (queue, sizes, output, gl.constexpr(0), PLAN)),
                (_load_tiles, ((pieces, b), queue, sizes, admits_next, PLAN)),
            ],
            [1],
            [40],
        )
    elif PLAN.warpgroups == 2:
        gl.warp_specialize(
            [
                (_multiply_tiles, (queue, sizes, output, gl.constexpr(0), PLAN)),
                (_multiply_tiles, (queue, sizes, output, gl.constexpr(1), PLAN)),
                (_load_tiles, ((pieces, b), queue, sizes, admits_next, PLAN)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply_tiles, (queue, sizes, output, gl.constexpr(0), PLAN)),
                (_multiply_tiles, (queue, sizes, output, gl.constexpr(1), PLAN)),
                (_multiply_tiles, (queue, sizes, output, gl.constexpr(2), PLAN)),
                (_load_tiles, ((pieces, b), queue, sizes, admits_next, PLAN)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
