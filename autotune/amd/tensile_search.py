"""One GEMM's search for a new kernel, from the best shipped solutions to advice on deploying.

`search_kernel` runs the same descent as for a Triton kernel, with `TensileBench` as its bench and
`Rounds` as its space. Last, it compares the winner with what the library already has.

A kernel has about a hundred parameters. Each round varies one mechanism of the best kernel so far,
and sets what depends on that mechanism to `AUTO`, since TensileLite would otherwise reject most
candidates. In its parameters' names, U is the K dimension, and an XCC is a chiplet.
"""

import itertools
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.amd import tensile_problem as problems
from autotune.amd.race import Race, Solution
from autotune.amd.tensile_names import AUTO, Parameters, decode, describe, pinned
from autotune.amd.tensile_problem import MatrixInstruction, Part, bytes_of, is_rdna
from autotune.amd.tensile_runner import Runner, RunSetup, TensileRun, Tree
from autotune.errors import InputError, TuningError, warn
from autotune.files import write_atomically
from autotune.search.bench import Outcome
from autotune.search.descent import Budget, Round, descend
from autotune.search.verdict import LEAST_SAMPLES, Gain, judge, verdict_on
from autotune.space.values import Point, next_pow2
from autotune.targets import family_of
from autotune.terminal import duration, progress

WINNER_CONFIG = "winner.yaml"

_CONFIRM_ATTEMPTS, _MOST_HALVINGS = 2, 3
_TOOL_GAP = 0.15  # TensileLite's client has timed a kernel 12% faster than hipblaslt-bench did.
_SUSPICIOUS = 1.5  # Two tools that differ by this factor are not measuring the same thing.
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


@dataclass(frozen=True)
class RoundReport:
    round: str
    candidates: int
    timed: int
    us: float | None
    """The time of the best kernel after the round, which `kernel` describes."""
    adopted: bool
    kernel: str
    notes: list[str]


@dataclass(frozen=True)
class Trajectory:
    """A finished search. `start` and `winner` are solutions' names."""

    part: Part
    start: str
    winner: str
    us: float
    steps: list[RoundReport]
    gain: Gain | None
    """The winner against the start, unless the start turned out wrong."""
    against_library: list[Gain]
    """The winner against the race's default and adopted solutions, if there was a race."""
    doubts: list[str]
    """Where TensileLite and hipblaslt-bench disagree on a start's time."""
    is_shipped: bool
    logic: str | None
    """The winner's logic file, relative to the search's folder."""
    notes: list[str]

    @property
    def objection(self) -> str | None:
        """The reason not to deploy the winner, if there is one."""
        if self.is_shipped:
            return "the library already ships this kernel"
        if not self.against_library:
            return "it was not compared with the library's default, which takes a race"
        if self.doubts:
            return "its baseline is in doubt"
        for gain in self.against_library:
            if gain.verdict != "faster":
                return f"it does not beat the library's {gain.baseline} ({gain})"
        return None if self.logic else "TensileLite wrote no logic file"

    def advice(self, folder: Path) -> list[str]:
        if self.objection:
            return [f"Do not deploy this kernel: {self.objection}."]
        argument = shlex.quote(str(folder.absolute()))
        command = f"  autotune tensile deploy {argument} --tree YOUR_TENSILELITE"
        return [f"To deploy it, merge it into the logic in {self.part.logic_folder}:", command]


def search_kernel(
    runner: Runner, tree: Tree | None, race: Race | None, starts: list[Point], names: list[str]
) -> Trajectory:
    """Descend from the fastest of the starts, through the rounds that have these `names`."""
    bench, setup = TensileBench(runner), runner.setup
    if not (begun := bench.measure("starts", starts)):
        raise TuningError(f"no start can be built and run: {'; '.join(bench.notes)}")
    start = min(begun, key=lambda point: begun[point].time)
    # TensileLite itself named this start, so the name shows how old a release it is.
    rounds = Rounds(setup, start, names, tree, is_old="StreamKForceDPOnly" not in start)
    steps: list[RoundReport] = []

    def record(done: Round) -> None:
        count = len(starts) if done.name == "start" else rounds.enumerated.get(done.name, 0)
        best, notes = describe(done.best or start), list(dict.fromkeys(bench.notes))
        steps.append(RoundReport(done.name, count, done.tried, done.us, done.adopted, best, notes))
        bench.notes.clear()
        for line in [f"{done.tried} timed; the best is {duration(done.us)}, {best}", *notes]:
            progress(f"{done.name}: {line}")

    record(Round("start", len(begun), start.data, begun[start].time, False))
    doubts = _doubts({bench.names[point]: begun[point].time for point in begun}, race)
    descent = descend(rounds, bench, Budget(), once=True, on_round=record)
    record(descent.rounds[-1])

    best, us = descent.best, descent.outcomes[descent.best].time
    shipped = {"default": race.default, "raced winner": race.adopted} if race else {}
    rivals = {label: rival for label, rival in shipped.items() if rival and rival.us}
    against_library = [_against(bench, label, rival, best, us) for label, rival in rivals.items()]
    return Trajectory(
        setup.part,
        bench.names[start],
        bench.names[best],
        us,
        steps,
        descent.gain,
        against_library,
        doubts,
        is_shipped=any(rival.name == bench.names[best] for rival in rivals.values()),
        logic=_write_logic(runner, best, bench.notes),
        notes=bench.notes,
    )


def _doubts(us_by_name: Mapping[str, float], race: Race | None) -> list[str]:
    """Check the starts' times against the race's. A slow start makes any kernel look a gain."""
    if not (rivals := race.replayed if race else []):
        return []
    pairs = [(us_by_name[rival.name], rival.us) for rival in rivals if rival.name in us_by_name]
    doubts = []
    # A start that was rebuilt under another name should still be near the library's best.
    for ours, theirs in pairs or [(min(us_by_name.values()), rivals[0].us)]:
        if theirs and max(ours / theirs, theirs / ours) > _SUSPICIOUS:
            times = f"{ours:.1f} us in TensileLite and {theirs:.1f} us in hipblaslt-bench"
            doubts.append(f"THE BASELINE IS IN DOUBT: {times}; the GPU may be shared")
            warn(doubts[-1])
    return doubts


def _against(bench: "TensileBench", label: str, rival: Solution, best: Point, us: float) -> Gain:
    """Compare in turns if TensileLite has built the rival itself, or else across the two tools."""
    twin = next((point for point, name in bench.names.items() if name == rival.name), None)
    if twin is not None:
        timed = bench.measure("library", [*dict.fromkeys([twin, best])])
        if {twin, best} <= timed.keys():
            return judge(timed[best].samples, timed[twin].samples, label)
    assert rival.us is not None
    verdict = verdict_on(math.log(rival.us / us), math.log1p(_TOOL_GAP))
    return Gain(f"{label} in hipblaslt-bench", rival.us, rival.us / us, _TOOL_GAP, verdict)


def _write_logic(runner: Runner, best: Point, notes: list[str]) -> str | None:
    """Run the winner alone to get its logic file, and return that file's relative path."""
    write_atomically(runner.folder / WINNER_CONFIG, runner.setup.config([best], logic=True))
    run, folder = runner.run("logic", [best], logic=True)
    made = next(folder.glob("out/3_LibraryLogic/*.yaml"), None)
    if made is None or not run.timings.us:
        notes.append(f"no logic file ({run.failure}); see {folder / 'tensile.log'}")
        return None
    # It gets a folder of its own, as TensileLite's merge takes a whole one and may rewrite it.
    kept = runner.folder / f"logic-{folder.name.rpartition('-')[2]}" / made.name
    kept.parent.mkdir(exist_ok=True)
    write_atomically(kept, runner.setup.part.with_header(made.read_text()))
    return str(kept.relative_to(runner.folder))


class TensileBench:
    """TensileLite as the descent's bench.

    TensileLite derives whatever a candidate leaves at `AUTO`, and reports solutions by name alone.
    So this bench answers with each name pinned again, and not with the points that it was given.
    The confirmation of a pin then shows that it gives the same kernel back.
    """

    def __init__(self, runner: Runner) -> None:
        self.names: dict[Point, str] = {}
        self.notes: list[str] = []
        self._runner, self._arch = runner, runner.setup.part.arch
        self._least_us = family_of(self._arch).fastest_possible_us(runner.setup.gemm.work)
        self._latest: dict[Point, Outcome] = {}
        # One failure is final, since a kernel with a data race passes most of the time.
        self._wrong: set[str] = set()

    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        """Take all the candidates, since starting TensileLite costs more than any one kernel."""
        return list(itertools.islice(candidates, most))

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        outcomes = self._sweep(points[0], points[1:], _MOST_HALVINGS)
        return outcomes | {points[0]: self._incumbent(points[0], outcomes)}

    def _sweep(self, best: Point, rivals: Sequence[Point], halvings: int) -> dict[Point, Outcome]:
        """Split the sweep if one kernel crashes the code generator, which no screening foresees."""
        run = self._run("sweep", [best, *rivals], 1)
        if not (run.aborted and halvings and len(rivals) > 1):
            return self._outcomes(run, [best, *rivals], 1)
        half = len(rivals) // 2
        first = self._sweep(best, rivals[:half], halvings - 1)
        return first | self._sweep(best, rivals[half:], halvings - 1)

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        for _ in range(_CONFIRM_ATTEMPTS):
            timed = self.measure("confirm", points)
            if points[0] in timed or self.names.get(points[0]) in self._wrong:
                break
        else:  # Nothing may replace an incumbent that it was not timed beside.
            timed = {}
        absent = Outcome("pruned", "pinned by itself, it was not timed")
        outcomes = {point: timed.get(point, absent) for point in points}
        return outcomes | {points[0]: self._incumbent(points[0], timed)}

    def measure(self, label: str, points: Sequence[Point]) -> dict[Point, Outcome]:
        """Time the solutions that these points become, in turns, often enough for a verdict."""
        return self._outcomes(self._run(label, points, LEAST_SAMPLES), points, LEAST_SAMPLES)

    def _run(self, label: str, points: Sequence[Point], passes: int) -> TensileRun:
        run, folder = self._runner.run(label, points, passes)
        wrong = {name for name, fault in run.timings.faults.items() if fault == "FAILED"}
        self._wrong |= wrong
        if wrong:
            self.notes.append(f"{len(wrong)} kernel(s) gave wrong results and were dropped")
        if run.failure:
            self.notes.append(f"{run.failure}; see {folder / 'tensile.log'}")
        return run

    def _outcomes(
        self, run: TensileRun, points: Sequence[Point], passes: int
    ) -> dict[Point, Outcome]:
        fewest = min(map(len, run.timings.us.values()), default=0)
        if fewest < passes:
            return {}
        # Only these parameters tell the points apart. Comparing all hundred would take seconds.
        first, keys, outcomes = points[0], set(itertools.chain(*points)), {}
        varied = {key for key in keys if any(point.get(key) != first.get(key) for point in points)}
        for name, times in run.timings.us.items():
            if min(times) < self._least_us:
                self.notes.append(f"{min(times):.1f} us is beyond the hardware's peak: {name}")
                self._wrong.add(name)
            if name not in self._wrong and (point := self._pin_again(name, points, varied)):
                self.names[point] = name
                outcomes[point] = Outcome(samples=tuple(times[:fewest]))
        self._latest |= outcomes
        return outcomes

    def _incumbent(self, point: Point, outcomes: dict[Point, Outcome]) -> Outcome:
        """Keep the incumbent's earlier time if a run loses it, or anything would replace it."""
        if self.names.get(point) in self._wrong:
            self.notes.append("THE INCUMBENT GAVE A WRONG RESULT")
            return Outcome("wrong", "it differs from the CPU's result")
        if point not in outcomes:
            self.notes.append("THE INCUMBENT WAS NOT TIMED in one of the runs")
            warn(f"TensileLite rejected or lost the incumbent, {self.names[point]}")
        return self._latest[point]

    def _pin_again(self, name: str, points: Sequence[Point], varied: set[str]) -> Point | None:
        """Pin a name. What names hide, such as k, comes from the most similar of the points."""
        try:
            named = pinned(decode(name), self._arch)
        except InputError as error:
            self.notes.append(f"cannot read {name}: {error}")
            return None
        instruction = _instruction_without_k(named)
        alike = [point for point in points if _instruction_without_k(point.data) == instruction]
        compared = [(key, named[key]) for key in varied & named.keys()]
        source = min(
            alike or points,
            key=lambda point: sum(point.data.get(key, value) != value for key, value in compared),
        )
        if alike and "MatrixInstruction" in source:
            named["MatrixInstruction"] = source["MatrixInstruction"]
        if "UseCustomMainLoopSchedule" in source:
            named.setdefault("UseCustomMainLoopSchedule", 0)
        return Point({**source, **named})


def _instruction_without_k(kernel: Mapping[str, Any]) -> list[int]:
    instruction = list(kernel.get("MatrixInstruction", []))
    return instruction[:2] + instruction[3:]


@dataclass
class Rounds:
    """The rounds as a space for `descend`. Each is one axis, whose values are whole changes."""

    setup: RunSetup
    start: Point
    names: Sequence[str]
    tree: Tree | None
    is_old: bool = False
    """Whether TensileLite surely has Stream-K's modes 1 and 2, which later releases abort on."""
    enumerated: dict[str, int] = field(default_factory=dict)
    """How many candidates each round had before they were screened."""

    @property
    def rounds(self) -> Mapping[str, tuple[str, ...]]:
        return {name: (name,) for name in self.names}

    def around(self, centre: Point, axes: Sequence[str] | None = None) -> list[Point]:
        (name,) = axes or ()
        points = candidates(self.setup, centre, name)
        self.enumerated[name] = len(points)
        if self.tree is None:
            modes = {centre.get("StreamK", 0)} | ({0, 1, 2, 3} if self.is_old else {0, 3})
            return [point for point in points if point.get("StreamK", 0) in modes]
        # The centre goes first, so that a candidate which would get its name is dropped.
        by_name: dict[object, Point] = {}
        for kernel, built_name, reason in self.tree.screen(self.setup, [centre, *points]):
            if reason is None:
                by_name.setdefault(built_name or kernel, kernel)
        return [kernel for kernel in by_name.values() if kernel != centre]

    def rejection(self, point: Point) -> None:
        return None

    def broken_preferences(self, point: Point) -> int:
        return 0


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
    offered = {
        side: problems.instruction_depths(arch, setup.problem_type, side) for side in (16, 32)
    }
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

    a, b, _ = map(widths, problems.stored_types(setup.problem_type))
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
