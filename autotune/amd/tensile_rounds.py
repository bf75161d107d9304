"""The candidates of a TensileLite search, in six rounds.

A kernel has about a hundred parameters. Each round varies one mechanism of the best kernel so far,
and sets what depends on that mechanism to `AUTO`, since TensileLite would otherwise reject most
candidates. In its parameters' names, U is the K dimension, and an XCC is a chiplet.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from autotune.amd.tensile_names import AUTO, Parameters
from autotune.amd.tensile_problem import (
    MatrixInstruction,
    bytes_of,
    instruction_depths,
    is_rdna,
    stored_types,
)
from autotune.amd.tensile_runner import RunSetup
from autotune.space.keys import next_pow2
from autotune.space.values import Point
from autotune.targets import family_of

_MOST_CANDIDATES = 400  # Of one round. Those nearest to the best kernel come first.
_WIDEST_LOAD_BYTES, _MOST_ACCUMULATORS, _LONGEST_SIDE, _SIMDS = 16, 256, 512, 4
_POWERS = (1, 2, 4, 8, 16)

_READS = ("GlobalReadVectorWidthA", "GlobalReadVectorWidthB", "LocalReadVectorWidth")
_STORES = ("VectorWidthA", "VectorWidthB", "StoreVectorWidth")
_PADS = ("LdsPadA", "LdsPadB")
_PAD_BLOCKS = ("LdsBlockSizePerPadA", "LdsBlockSizePerPadB")
# Wide reads from LDS need this. TensileLite turns it off again where a loop is too short for it.
_WIDE_LOCAL_READS = {"ClusterLocalRead": 1}
# Left to choose, TensileLite runs out of scalar registers on a third of a Stream-K kernel's tiles.
_FEW_SCALAR_REGISTERS = {"UseSgprForGRO": 0}

Changes = Iterator[Parameters]
_Tile = tuple[MatrixInstruction, int, int]
"""An instruction, `DepthU` (Triton's BLOCK_K), and `LocalSplitU` (the waves that share K)."""


def _tiles(setup: RunSetup, best: Point) -> Changes:
    """Vary the tile, and how the waves share it."""
    if "MatrixInstruction" not in best:
        return
    own, wave_size = MatrixInstruction(*best["MatrixInstruction"]), best["WavefrontSize"]
    freed = _freed(best, *_READS, *_STORES, *_PADS, *_PAD_BLOCKS, "1LDSBuffer", "StaggerUStride")
    freed |= {"NumLoadsCoalescedA": 1, "NumLoadsCoalescedB": 1, "StoreRemapVectorWidth": 0}
    freed |= {"MIArchVgpr": False, "WaveSeparateGlobalReadA": 0, "WaveSeparateGlobalReadB": 0}
    freed |= _WIDE_LOCAL_READS | _FEW_SCALAR_REGISTERS

    def distance(tile: _Tile) -> float:
        mma, depth, local_split = tile
        sizes = zip((*mma.macro_tile, depth), (*own.macro_tile, best["DepthU"]), strict=True)
        idle_simds = math.log2(_SIMDS / (mma.waves_m * mma.waves_n * local_split))
        return sum(abs(math.log2(new / old)) for new, old in sizes) + idle_simds

    for mma, depth, local_split in sorted(_tiles_that_fit(setup, best), key=distance):
        tile: Parameters = {"MatrixInstruction": list(mma), "DepthU": depth}
        widths = _local_read_widths(mma, depth // local_split, wave_size)
        if widths[-1] * bytes_of(setup.problem_type["DataType"]) < _WIDEST_LOAD_BYTES:
            tile["LocalReadVectorWidth"] = widths[0]
        tile["WorkGroup"] = [mma.m * mma.waves_m, mma.waves_n * wave_size // mma.m, local_split]
        yield freed | tile


def _tiles_that_fit(setup: RunSetup, best: Point) -> Iterator[_Tile]:
    """List powers of two and the best kernel's sizes, within the GEMM, the registers and LDS."""
    gemm, arch, own = setup.gemm, setup.part.arch, MatrixInstruction(*best["MatrixInstruction"])
    most_staged = family_of(arch).lds_bytes / bytes_of(setup.problem_type["DataType"])
    # TensileLite lets through an instruction that the GPU lacks, which then fails to assemble.
    offered = {side: instruction_depths(arch, setup.problem_type, side) for side in (16, 32)}
    k_by_side = {side: depths[0] for side, depths in offered.items() if depths}
    if own.blocks == 1:
        k_by_side[own.m] = own.k
    for (side, k), (waves_m, waves_n, local_split), tile_m, tile_n, depth in itertools.product(
        k_by_side.items(),
        [waves for waves in itertools.product((1, 2, 4), repeat=3) if math.prod(waves) <= _SIMDS],
        sorted({*_POWERS, own.tile_m}),
        sorted({*_POWERS, own.tile_n}),
        sorted({32, 64, 128, 256, 512, best["DepthU"]}),
    ):
        mma = MatrixInstruction(side, side, k, 1, 1, tile_m, tile_n, waves_m, waves_n)
        rows, columns = mma.macro_tile
        if (
            rows <= min(_LONGEST_SIDE, max(16, next_pow2(gemm.m)))
            and columns <= min(_LONGEST_SIDE, max(16, next_pow2(gemm.n)))
            and depth <= max(32, k, next_pow2(gemm.k))
            and depth % (k * local_split) == 0
            and side * side * tile_m * tile_n <= _MOST_ACCUMULATORS * best["WavefrontSize"]
            and (rows + columns) * depth <= most_staged
        ):
            yield mma, depth, local_split


def _local_read_widths(mma: MatrixInstruction, depth: int, wave_size: int) -> range:
    """Return the widths from a thread's share of one instruction to its share of one iteration.

    TensileLite accepts a wider read from LDS, and even derives one, but then divides by zero.
    """
    share = max(1, mma.m * mma.k * mma.blocks // wave_size)
    return range(share, share * max(1, depth // mma.k) + 1)


def _splits(setup: RunSetup, best: Point) -> Changes:
    """Vary split-K, whose partial sums go to the workspace, and the kernel that adds them up."""
    gemm = setup.gemm
    sum_bytes = gemm.m * gemm.n * gemm.batch_count * bytes_of(setup.problem_type["ComputeDataType"])
    # Stream-K would reset the split to 0, and leave this round nothing to try.
    plain = {"StreamK": 0} | _without_stream_k_options(best)
    plain |= _fixed_mapping(best, math.gcd(setup.part.chiplets, setup.part.cu_count, 32))
    yield plain | {"GlobalSplitU": 1, "GlobalSplitUAlgorithm": "MultipleBuffer"}
    for split in (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64):
        if split * max(32, best["DepthU"]) <= gemm.k and split * sum_bytes <= setup.workspace:
            for algorithm in ("MultipleBuffer", "MultipleBufferSingleKernel"):
                yield plain | {"GlobalSplitU": split, "GlobalSplitUAlgorithm": algorithm}


def _mappings(setup: RunSetup, best: Point) -> Changes:
    """Vary the order of tiles (Triton's GROUP_M), their chiplets, and where in K each starts."""
    # A kernel whose count does not divide the CUs is built, and refused only at run time.
    chiplets = [count for count in (*_POWERS, 32) if setup.part.cu_count % count == 0]
    for change in _grid(
        best,
        WorkGroupMapping=(*_POWERS, 6, 32),
        WorkGroupMappingXCC=chiplets if family_of(setup.part.arch).cus_per_chiplet else [1],
        StaggerU=(0, 4, 8, 16, 32),
    ):
        if best.get("WorkGroupMappingXCCGroup", 0) % change["WorkGroupMappingXCC"]:
            change["WorkGroupMappingXCCGroup"] = AUTO
        yield change


def _reads(setup: RunSetup, best: Point) -> Changes:
    """Vary how many elements a thread reads at once, from global memory and from LDS."""

    def widths(datatype: str) -> list[int]:
        # A wider read can crash TensileLite instead of being rejected.
        return [width for width in _POWERS if width * bytes_of(datatype) <= _WIDEST_LOAD_BYTES]

    a, b, _ = map(widths, stored_types(setup.problem_type))
    local = widths(setup.problem_type["DataType"])
    if "MatrixInstruction" in best:
        mma = MatrixInstruction(*best["MatrixInstruction"])
        depth = best["DepthU"] // best.get("WorkGroup", [1])[-1]
        legal = _local_read_widths(mma, depth, best["WavefrontSize"])
        local = [width for width in local if width in legal]
    for change in _grid(best, **dict(zip(_READS, (a, b, local), strict=True))):
        yield _freed(best, *_PADS, *_PAD_BLOCKS) | _WIDE_LOCAL_READS | change


def _stores(setup: RunSetup, best: Point) -> Changes:
    """Vary how many results a thread holds and stores together, and the padding of LDS."""
    if "MatrixInstruction" not in best:
        return
    mma, widths = MatrixInstruction(*best["MatrixInstruction"]), (1, 2, 4, 8)
    a, b = ([width for width in widths if tile % width == 0] for tile in (mma.tile_m, mma.tile_n))
    pads = [{name: best.get(name, AUTO) for name in (*_PADS, *_PAD_BLOCKS)}]
    pads += [_freed(best, *_PAD_BLOCKS) | dict.fromkeys(_PADS, pad) for pad in (AUTO, 0, 4, 8, 16)]
    for change in _grid(best, **dict(zip(_STORES, (a, b, widths), strict=True))):
        if not best.get("SourceSwap") or change["StoreVectorWidth"] <= change["VectorWidthA"]:
            yield from (change | pad for pad in pads)


def _streams(setup: RunSetup, best: Point) -> Changes:
    """Try Stream-K, in which persistent workgroups share all the tiles' iterations evenly."""
    if is_rdna(setup.part.arch) or "MatrixInstruction" not in best:
        return
    unsplit = {"GlobalSplitU": 0, "GlobalSplitUAlgorithm": "MultipleBuffer"}
    unsplit |= _FEW_SCALAR_REGISTERS | _without_stream_k_options(best)
    remaps = sorted({0, setup.part.chiplets} - {1})
    # Mode 1 has no grid to remap. Asking for that passes every check, and fails in the assembler.
    # No release has all five modes. The screening leaves those of the one in use.
    for mode, remap in [(1, 0), *itertools.product((2, 3), remaps), (4, 0), (5, 0)]:
        mapping = _fixed_mapping(best, 1) if remap else {}
        yield unsplit | mapping | {"StreamK": mode, "StreamKXCCMapping": remap}


def _without_stream_k_options(best: Point) -> Parameters:
    """Turn off the options that only some of Stream-K's modes accept."""
    return {name: 0 for name in ("StreamKForceDPOnly", "StreamKWorkStealing") if name in best}


def _fixed_mapping(best: Point, chiplets: int) -> Parameters:
    """Replace a mapping left to run time, which needs Stream-K without a mapping of its own."""
    return {"WorkGroupMappingXCC": chiplets} if best.get("WorkGroupMappingXCC") == AUTO else {}


def _grid(best: Point, **axes: Sequence[int]) -> list[Parameters]:
    """Combine some values and the best kernel's own in every way, the smallest changes first."""
    values = [sorted({*axes[name], best.get(name, AUTO)} - {AUTO}) or [AUTO] for name in axes]
    changes = [dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*values)]
    return sorted(changes, key=lambda change: sum(best.get(name) != change[name] for name in axes))


def _freed(best: Point, *names: str) -> Parameters:
    # A hand-written schedule fits only one kernel, so it is freed with anything else.
    schedule = best.keys() & {"UseCustomMainLoopSchedule"}
    return dict.fromkeys([*names, *schedule], AUTO)


ROUNDS: dict[str, Callable[[RunSetup, Point], Changes]] = {
    "tile": _tiles,
    "split-k": _splits,
    "mapping": _mappings,
    "reads": _reads,
    "stores": _stores,
    "stream-k": _streams,
}


def candidates(setup: RunSetup, best: Point, round_name: str) -> list[Point]:
    changes = ROUNDS[round_name](setup, best)
    points = dict.fromkeys(Point({**best, **change}) for change in changes)
    return [point for point in points if point != best][:_MOST_CANDIDATES]
