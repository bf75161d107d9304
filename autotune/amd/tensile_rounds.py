"""The six rounds. Each opens one mechanism around the incumbent, and frees what depends on it."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from autotune.amd.tensile_config import RunSetup
from autotune.amd.tensile_names import AUTO, Parameters, with_known_modes
from autotune.amd.tensile_problem import Instruction, bytes_of, depths, is_rdna, stored_types
from autotune.errors import InputError, unknown
from autotune.space.keys import next_pow2
from autotune.space.values import Point
from autotune.targets import family_of

MOST_CANDIDATES = 400
"""Of one round, the nearest to the incumbent first."""

_WIDEST_LOAD = 16
_MOST_ACCUMULATORS = 256
_LONGEST_SIDE = 512
_SIMDS = 4
# Waves down, across and along K.
_WAVES = [waves for waves in itertools.product((1, 2, 4), repeat=3) if math.prod(waves) <= _SIMDS]
_POWERS = (1, 2, 4, 8, 16)

_READS = ("GlobalReadVectorWidthA", "GlobalReadVectorWidthB", "LocalReadVectorWidth")
_STORES = ("VectorWidthA", "VectorWidthB", "StoreVectorWidth")
_PADS = ("LdsPadA", "LdsPadB")
_PAD_BLOCKS = ("LdsBlockSizePerPadA", "LdsBlockSizePerPadB")
# Wide local reads need this. TensileLite turns it off again where a loop is too short for it.
_WIDE_LOCAL_READS = {"ClusterLocalRead": 1}
# Left to choose, it overflows them on a third of the tiles of a Stream-K kernel.
_FEW_SCALAR_REGISTERS = {"UseSgprForGRO": 0}

Changes = Iterator[Parameters]
Screen = Callable[[list[Point]], list[Point]]
"""Leaves the kernels that TensileLite would take. The first is the incumbent."""
_Tile = tuple[Instruction, int, int]
"""An instruction, `DepthU` and `LocalSplitU`."""


def _tiles(setup: RunSetup, best: Point) -> Changes:
    if "MatrixInstruction" not in best:
        return
    own, wave_size = Instruction(*best["MatrixInstruction"]), best["WavefrontSize"]
    freed = _freed(best, *_READS, *_STORES, *_PADS, *_PAD_BLOCKS, "1LDSBuffer", "StaggerUStride")
    freed |= {"NumLoadsCoalescedA": 1, "NumLoadsCoalescedB": 1, "StoreRemapVectorWidth": 0}
    freed |= {"MIArchVgpr": False, "WaveSeparateGlobalReadA": 0, "WaveSeparateGlobalReadB": 0}
    freed |= _WIDE_LOCAL_READS | _FEW_SCALAR_REGISTERS

    def distance(tile: _Tile) -> float:
        mi, depth, local_split = tile
        sizes = zip((*mi.macro_tile, depth), (*own.macro_tile, best["DepthU"]), strict=True)
        idle_simds = math.log2(_SIMDS / (mi.waves_m * mi.waves_n * local_split))
        return sum(abs(math.log2(ours / theirs)) for ours, theirs in sizes) + idle_simds

    for mi, depth, local_split in sorted(_tiles_that_fit(setup, best), key=distance):
        tile: Parameters = {"MatrixInstruction": list(mi), "DepthU": depth}
        widths = _readable(mi, depth // local_split, wave_size)
        if widths[-1] * bytes_of(setup.problem_type["DataType"]) < _WIDEST_LOAD:
            tile["LocalReadVectorWidth"] = widths[0]
        yield freed | tile | {"WorkGroup": mi.work_group(wave_size, local_split)}


def _tiles_that_fit(setup: RunSetup, best: Point) -> Iterator[_Tile]:
    """Powers of two and the incumbent's own sizes, within the GEMM, the registers and the LDS."""
    gemm, own = setup.gemm, Instruction(*best["MatrixInstruction"])
    most_staged = family_of(setup.part.arch).lds_bytes / bytes_of(setup.problem_type["DataType"])
    for (side, k), (*waves, local_split), tile_m, tile_n, depth in itertools.product(
        _instructions(setup, own).items(),
        _WAVES,
        sorted({*_POWERS, own.tile_m}),
        sorted({*_POWERS, own.tile_n}),
        sorted({32, 64, 128, 256, 512, best["DepthU"]}),
    ):
        mi = Instruction(side, side, k, 1, 1, tile_m, tile_n, *waves)
        rows, columns = mi.macro_tile
        if (
            rows <= min(_LONGEST_SIDE, max(16, next_pow2(gemm.m)))
            and columns <= min(_LONGEST_SIDE, max(16, next_pow2(gemm.n)))
            and depth <= max(32, k, next_pow2(gemm.k))
            and depth % (k * local_split) == 0
            and side * side * tile_m * tile_n <= _MOST_ACCUMULATORS * best["WavefrontSize"]
            and (rows + columns) * depth <= most_staged
        ):
            yield mi, depth, local_split


def _instructions(setup: RunSetup, own: Instruction) -> dict[int, int]:
    """Each side's K. TensileLite lets through one that the GPU lacks, to fail in the assembler."""
    options = {side: depths(setup.part.arch, setup.problem_type, side) for side in (16, 32)}
    chosen = {side: ks[0] for side, ks in options.items() if ks}
    return chosen | ({own.m: own.k} if own.blocks == 1 else {})


def _readable(mi: Instruction, depth: int, wave_size: int) -> range:
    """The widths of a local read: from a thread's share of one instruction to that of one loop.

    TensileLite accepts a wider one, and even derives it, but then divides by zero.
    """
    share = max(1, mi.m * mi.k * mi.blocks // wave_size)
    return range(share, share * max(1, depth // mi.k) + 1)


def _splits(setup: RunSetup, best: Point) -> Changes:
    gemm = setup.gemm
    outputs = gemm.m * gemm.n * gemm.batch_count
    partial_sum = outputs * bytes_of(setup.problem_type["ComputeDataType"])
    # Stream-K would reset the split to 0, and leave this round nothing to try.
    plain = {"StreamK": 0} | _without_stream_k_options(best)
    plain |= _fixed_mapping(best, math.gcd(setup.part.chiplets, setup.part.cu_count, 32))
    yield plain | {"GlobalSplitU": 1, "GlobalSplitUAlgorithm": "MultipleBuffer"}
    for split in (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64):
        if split * max(32, best["DepthU"]) <= gemm.k and split * partial_sum <= setup.workspace:
            for algorithm in ("MultipleBuffer", "MultipleBufferSingleKernel"):
                yield plain | {"GlobalSplitU": split, "GlobalSplitUAlgorithm": algorithm}


def _mappings(setup: RunSetup, best: Point) -> Changes:
    # One that does not divide the CUs is built, and refused only at run time.
    remaps = [x for x in (*_POWERS, 32) if setup.part.cu_count % x == 0]
    for change in _grid(
        best,
        WorkGroupMapping=(*_POWERS, 6, 32),
        WorkGroupMappingXCC=remaps if family_of(setup.part.arch).cus_per_chiplet else [1],
        StaggerU=(0, 4, 8, 16, 32),
    ):
        if best.get("WorkGroupMappingXCCGroup", 0) % change["WorkGroupMappingXCC"]:
            change["WorkGroupMappingXCCGroup"] = AUTO
        yield change


def _reads(setup: RunSetup, best: Point) -> Changes:
    def widths(datatype: str) -> list[int]:
        # A wider one can crash TensileLite instead of being rejected.
        return [width for width in _POWERS if width * bytes_of(datatype) <= _WIDEST_LOAD]

    a, b, _ = map(widths, stored_types(setup.problem_type))
    local = widths(setup.problem_type["DataType"])
    if "MatrixInstruction" in best:
        mi = Instruction(*best["MatrixInstruction"])
        depth = best["DepthU"] // best.get("WorkGroup", [1])[-1]
        local = [w for w in local if w in _readable(mi, depth, best["WavefrontSize"])]
    freed = _freed(best, *_PADS, *_PAD_BLOCKS) | _WIDE_LOCAL_READS
    axes = dict(zip(_READS, (a, b, local), strict=True))
    return (freed | change for change in _grid(best, **axes))


def _stores(setup: RunSetup, best: Point) -> Changes:
    if "MatrixInstruction" not in best:
        return
    mi = Instruction(*best["MatrixInstruction"])
    widths = (1, 2, 4, 8)
    a, b = ([width for width in widths if tile % width == 0] for tile in (mi.tile_m, mi.tile_n))
    pads = [{name: best.get(name, AUTO) for name in (*_PADS, *_PAD_BLOCKS)}]
    pads += [_freed(best, *_PAD_BLOCKS) | dict.fromkeys(_PADS, pad) for pad in (AUTO, 0, 4, 8, 16)]
    for change in _grid(best, **dict(zip(_STORES, (a, b, widths), strict=True))):
        if not best.get("SourceSwap") or change["StoreVectorWidth"] <= change["VectorWidthA"]:
            yield from (change | pad for pad in pads)


def _streams(setup: RunSetup, best: Point) -> Changes:
    if is_rdna(setup.part.arch) or "MatrixInstruction" not in best:
        return
    whole = {"GlobalSplitU": 0, "GlobalSplitUAlgorithm": "MultipleBuffer"}
    whole |= _FEW_SCALAR_REGISTERS | _without_stream_k_options(best)
    remaps = sorted({0, setup.part.chiplets} - {1})
    # Mode 1 has no grid to remap. Asking for that passes every check, and fails in the assembler.
    # No release has all five modes. The screening leaves those of the one in use.
    for mode, remap in [(1, 0), *itertools.product((2, 3), remaps), (4, 0), (5, 0)]:
        mapping = _fixed_mapping(best, 1) if remap else {}
        yield whole | mapping | {"StreamK": mode, "StreamKXCCMapping": remap}


def _without_stream_k_options(best: Point) -> Parameters:
    """Each suits only some modes, and is refused with the others."""
    return {name: 0 for name in ("StreamKForceDPOnly", "StreamKWorkStealing") if name in best}


def _fixed_mapping(best: Point, chiplets: int) -> Parameters:
    """A mapping chosen at run time is rejected without Stream-K, and beside Stream-K's own."""
    return {"WorkGroupMappingXCC": chiplets} if best.get("WorkGroupMappingXCC") == AUTO else {}


def _grid(best: Point, **axes: Sequence[int]) -> Changes:
    """Every combination of some values and the incumbent's own, those that change least first."""
    values = [sorted({*axes[name], best.get(name, AUTO)} - {AUTO}) or [AUTO] for name in axes]
    changes = [dict(zip(axes, each, strict=True)) for each in itertools.product(*values)]
    return iter(sorted(changes, key=lambda c: sum(best.get(n) != v for n, v in c.items())))


def _freed(best: Point, *names: str) -> Parameters:
    """With these pinned too, TensileLite would reject most of a round."""
    schedule = ["UseCustomMainLoopSchedule"] * ("UseCustomMainLoopSchedule" in best)
    return dict.fromkeys([*names, *schedule], AUTO)


ROUNDS: dict[str, Callable[[RunSetup, Point], Changes]] = {
    "tile": _tiles,
    "split-k": _splits,
    "mapping": _mappings,
    "reads": _reads,
    "stores": _stores,
    "stream-k": _streams,
}


def rounds_without(skipped: Collection[str]) -> list[str]:
    names = [name.strip().lower() for each in skipped for name in each.split(",")]
    if unknown_names := [name for name in names if name not in ROUNDS]:
        raise InputError(unknown("round", unknown_names[0], ROUNDS))
    return [name for name in ROUNDS if name not in names]


class Rounds:
    """The space as the descent sees it. Each round is one axis, whose values are whole changes."""

    def __init__(
        self,
        setup: RunSetup,
        start: Point,
        names: Iterable[str] = ROUNDS,
        screen: Screen = with_known_modes,
    ) -> None:
        self.start = start
        self.rounds: Mapping[str, tuple[str, ...]] = {name: (name,) for name in names}
        self.enumerated: dict[str, int] = {}
        self._setup = setup
        self._screen = screen

    def around(self, centre: Point, axes: Sequence[str] | None = None) -> Iterator[Point]:
        for name in self.rounds if axes is None else axes:
            changes = ROUNDS[name](self._setup, centre)
            points = dict.fromkeys(Point({**centre, **change}) for change in changes)
            candidates = [point for point in points if point != centre][:MOST_CANDIDATES]
            self.enumerated[name] = len(candidates)
            # The incumbent goes first, so that a candidate which turns into it is dropped.
            yield from (point for point in self._screen([centre, *candidates]) if point != centre)

    def rejection(self, point: Point) -> None:
        return None

    def broken_preferences(self, point: Point) -> int:
        return 0
