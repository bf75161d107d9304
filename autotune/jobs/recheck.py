"""Whether a shipped table's winners are still found, and still compile, fit, agree and win.

Rechecking the shipped winners that a workload uses for one shape.

A record to ship in place of one that no longer serves.

One shipped winner, checked on one call: it is looked up, compiled, compared and timed.

A shipped table, as one GPU sees it: its shapes, its winner for a call, and why that misses.

Whether a winner still leads its rivals as it did. Only ratios are compared, never times.
"""

import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import structs

from autotune import settings
from autotune.device.timing import Arm, Timer, WallClockTimer
from autotune.errors import DeviceLost, InputError, TuningError
from autotune.files import locked, require_writable, write_atomically
from autotune.inputs.shape import Shape
from autotune.jobs.calls import (
    AuthoringTask,
    Shapes,
    Stop,
    TunedCall,
    Wanted,
    among,
    checked,
    first_call,
    is_same_call,
    launches_of,
    read_shapes,
    run_calls,
    without_check,
    workload_options,
)
from autotune.jobs.results import TOLERANCE, LaunchFigures, Margin, Rechecked, Status
from autotune.jobs.run import run_campaign
from autotune.jobs.tune import locate_kernel, show_round, timed_again
from autotune.ops.comparison import compare
from autotune.ops.workload import Workload
from autotune.runtime.lookup import Choice, Records, start_that_fits, winner_of
from autotune.search.bench import Outcome
from autotune.search.descent import FINALISTS, Budget
from autotune.search.verdict import Gain
from autotune.space.space import Space
from autotune.space.values import Data, Point, changes, show
from autotune.store.misses import differences, why_missed
from autotune.store.records import Problem, Record, Result
from autotune.store.store import Store, read_table, read_whole_table, table_text
from autotune.targets import INTERPRETER, Target, target_named
from autotune.tuning.builder import Builder
from autotune.tuning.call import BoundCall
from autotune.tuning.problem import problem_of
from autotune.tuning.search import Search, SearchOptions

DRIFT = 0.1
"""A search times a runner-up in another round than its winner, so their ratio is this rough."""


@dataclass(frozen=True)
class Lead:
    stored: float | None = None
    least: float = 0
    """The smallest speed-up that the stored figures are consistent with."""

    def holds(self, now: Gain, tolerance: float) -> bool:
        return now.speedup * (1 + now.noise) * (1 + tolerance) >= self.least


def lead_over_library(gain: Gain | None) -> Lead:
    return Lead(gain.speedup, gain.speedup / (1 + gain.noise)) if gain else Lead()


def lead_over(record: Record, winner: Data, rival: Data, samples: int) -> Lead:
    """With no margin, or one from fewer `samples`, the winner must only not lose."""
    ours, theirs = (
        next((m for m in record.measurements if m.config == config and len(m.us) >= samples), None)
        for config in (winner, rival)
    )
    if not (ours and ours.time and theirs and theirs.time):
        return Lead(least=1)
    stored = theirs.time / ours.time
    return Lead(stored, max(stored / (1 + DRIFT), min(stored, 1)))


def measure_margins(
    winner: Arm, rivals: Mapping[str, tuple[Arm, Lead]], timer: Timer, tolerance: float
) -> list[Margin]:
    """A margin is lost only if fresh samples say so again."""

    def measure() -> list[Margin]:
        times = compare(
            {"winner": winner} | {name: arm for name, (arm, _) in rivals.items()}, timer
        )
        return [
            Margin(name, lead.stored, gain, lead.holds(gain, tolerance))
            for name, (_, lead) in rivals.items()
            if (gain := times.gain("winner", name))
        ]

    first = measure()
    if all(margin.holds for margin in first):
        return first
    return [one if one.holds else again for one, again in zip(first, measure(), strict=True)]


_MOST_VARIANTS = 8


@dataclass(frozen=True)
class Lookup:
    """What a frozen program would find for a call, with only the table to go by."""

    problem: Problem
    """Where the call's winner is looked for."""
    point: Point | None
    """None for a miss."""


class Shipped:
    def __init__(self, path: Path, target: Target) -> None:
        self._store, self._lookups = Store(Path(os.devnull), path), Records()
        finished = [record for record in read_table(path).values() if record.is_tuned]
        own = {record.kernel for record in finished if is_on(record.problem, target)}
        self.records = [r for r in finished if r.kernel not in own or is_on(r.problem, target)]
        """Of each kernel: this GPU's, or all if it has none. A variant follows its problem."""
        self.records.sort(key=lambda record: record.problem.variant or "")

    def records_for(self, bound: BoundCall) -> list[Record]:
        """Of the same call in any version, the most similar first."""
        problem = problem_of(bound)

        def unlikeness(record: Record) -> tuple[bool, float, bool]:
            stored = record.problem
            is_other_size = not has_sizes_of(record.results[0], bound)
            return is_other_size, problem.distance(stored), stored != problem

        alike = (record for record in self.records if is_same_call(record.problem, problem))
        return sorted(alike, key=unlikeness)

    def look_up(self, bound: BoundCall, record: Record | None) -> Lookup:
        problem, variant = problem_of(bound), record and record.problem.variant
        if variant and ", part " in variant:
            problem = structs.replace(problem, variant=variant)
        for _ in range(_MOST_VARIANTS):
            found = self._lookups.look_up(bound, problem, self._store, None, may_tune=False)
            if isinstance(found, Choice):
                return Lookup(problem, found.point)
            if found in (None, problem.variant):
                break
            problem = structs.replace(problem, variant=found)
        return Lookup(problem, None)

    def why_missed(self, problem: Problem, record: Record | None) -> str:
        if record is None:
            return why_missed(problem, self._store.summaries(problem.kernel))
        return ", and ".join(differences(record.problem, problem))

    def add(self, record: Record) -> None:
        """For later lookups. The file is not changed."""
        self._lookups.by_id[record.problem.id] = record


def is_on(problem: Problem, target: Target) -> bool:
    gpu = target.name, target.arch, target.cu_count
    return (problem.device, problem.arch, problem.cu_count) == gpu


def has_sizes_of(result: Result, bound: BoundCall) -> bool:
    """Whether it was timed on this very call, and not on another of its bucket."""
    return all(result.sizes.get(name, size) == size for name, size in bound.sizes.items())


def result_of(record: Record, bound: BoundCall) -> Result:
    return record.result_for(bound.domain.outline()) or record.results[0]


def shape_of(record: Record, workload: Workload) -> Shape | None:
    """The shape for which a workload would make a record's call, if the record tells."""
    result, signature = record.results[0], inspect.signature(workload.function)
    given = result.shape
    if given is None:  # It was tuned by a program's own call, or by an earlier release.
        known = {name.lower(): value for name, value in _shown_by_call(record).items()}
        given = {
            name: known[name.lower()] for name in signature.parameters if name.lower() in known
        }
    sizes = {name: value for name, value in given.items() if type(value) is int}
    settings = {n: v for n, v in given.items() if n not in sizes and n not in workload.settings}
    with suppress(InputError):
        workload.arguments(shape := Shape(sizes, result.name or "", settings), "cuda")
        return shape
    return None


def _shown_by_call(record: Record) -> Data:
    """Its sizes, and what commands pass to a workload beside them."""
    operands, sizes = record.problem.operands, record.results[0].sizes
    dtypes = [layout.split()[0] for layout in operands.values()]
    floats = [each for each in dtypes if each in ("bfloat16", "float16")]
    floats += [each for each in dtypes if each == "float32"]
    orders = "".join("N" if "row-major" in each else "T" for each in [*operands.values()][:2])
    guesses = {
        "dtype": floats[0] if floats else None,
        "layout": orders if len(orders) == 2 else None,
        "bias": "bias" in operands,
        "batch": sizes.get("B", 1) != 1 and sizes["B"],
    }
    guessed = {name: value for name, value in guesses.items() if value}
    return guessed | {name: size for name, size in sizes.items() if type(size) is int}


def replace_records(path: Path, updates: Mapping[str, Record], superseded: set[str]) -> None:
    """Both go by problem id. The table is read again, since another writer may have changed it."""
    with locked(path):
        kept = read_whole_table(path).all_but({*superseded, *updates})
        write_atomically(path, table_text(itertools.chain(kept, updates.values())))


_Failures = dict[Point, Outcome | None]


def contenders(bound: BoundCall, record: Record) -> list[Point]:
    """The winner and its runners-up, or nothing if the call does not allow the winner."""
    if (winner := winner_of(bound, record, result_of(record, bound))) is None:
        return []
    others = (each for each in bound.domain.find_all(record.fastest_configs()) if each != winner)
    return [winner, *others][: 1 + FINALISTS]


class ShippedWinner:
    def __init__(self, bound: BoundCall, shipped: Shipped) -> None:
        # A copy, since the original will remember the state from before the workload's launch.
        self.bound = replace(bound)
        records = shipped.records_for(bound)
        self.record = record = next(iter(records), None)
        self.result = result_of(record, bound) if record else None
        self.covers = {
            each.problem.id
            for each in records
            if each is record or has_sizes_of(each.results[0], bound)
        }
        """The records of this call, in every version that the table has."""
        self.lookup = lookup = shipped.look_up(bound, record)
        self.miss = None if lookup.point else shipped.why_missed(lookup.problem, record)
        self.points = contenders(bound, record) if record else []
        if lookup.point and self._is_at_tuned_size and not self.points:
            self.miss = "the space does not allow its winner for this call"
        elif lookup.point and not self._is_at_tuned_size:
            self.points = [*dict.fromkeys([lookup.point, *self.points])]  # What serves this size.
        self.usable: list[Point] = []
        self.failure: Outcome | None = None
        self.launches: list[LaunchFigures] = []
        self.margins: list[Margin] = []
        self.notes: list[str] = []

    @property
    def _is_at_tuned_size(self) -> bool:
        return self.result is not None and has_sizes_of(self.result, self.bound)

    @property
    def config(self) -> Data | None:
        return self.points[0].data if self.points else self.result.config if self.result else None

    @property
    def is_from_this_gpu(self) -> bool:
        return self.record is not None and is_on(self.record.problem, self.bound.backend.target)

    @property
    def _has_margins(self) -> bool:
        """Those from another GPU or size say nothing about this call."""
        return self.is_from_this_gpu and self._is_at_tuned_size

    @property
    def library_gain(self) -> Gain | None:
        return self.result.library if self.result and self._has_margins else None

    def check(self) -> Point | None:
        """Gives a config with which the workload can go on, if there is one."""
        if self.points:
            with self._failures_of(self.points) as (failures, doubts):
                self.failure, self.notes = failures[self.points[0]], doubts
                self.usable = [point for point, failure in failures.items() if failure is None]
                if self.failure is None:
                    call = TunedCall(self.bound, self.points[0])
                    self.launches = [each.figures for each in launches_of(call)]
        if self.usable or (start := start_that_fits(replace(self.bound))) in self.points:
            return next(iter(self.usable), None)
        with self._failures_of([start]) as (failures, _):
            return None if failures[start] else start

    @contextmanager
    def _failures_of(self, points: list[Point]) -> Iterator[tuple[_Failures, list[str]]]:
        """With the doubts about the first. Where there is no reference, the others are the vote."""
        bound = replace(self.bound)
        if bound.backend.device == "meta":
            yield {p: build.failure for p, build in Builder(bound).build(points[:1]).items()}, []
            return
        with checked(bound, points, bound.options.isolate) as bench:
            yield {point: bench.failure(point) for point in points}, bench.trials.doubts(points[0])

    def time(self, library: Callable[[], object] | None, tolerance: float) -> None:
        if self.failure or not (self.usable and self.record):
            return
        winner, *others = self.usable
        with checked(without_check(self.bound), self.usable) as bench:
            if (timer := bench.timer).name == WallClockTimer.name:
                self.notes.append("the interpreter's times say nothing, so none was judged")
                return
            rivals = {}
            for point in filter(bench.arms.__contains__, others):
                lead = lead_over(self.record, winner.data, point.data, timer.sweep_samples)
                name = show(changes(winner.data, point.data) or point.data)
                rivals[name] = bench.arms[point], lead if self._has_margins else Lead(least=1)
            if library is not None:
                rivals["library"] = Arm(library), lead_over_library(self.library_gain)
            if library is None or self.library_gain is None:
                self.notes.append(
                    "with no margin over a library, a loss in every config goes unseen"
                )
            if rivals:
                self.margins = measure_margins(bench.arms[winner], rivals, timer, tolerance)

    @property
    def status(self) -> Status:
        if self.failure is not None:
            return "wrong" if self.failure.status == "wrong" else "broken"
        if not all(margin.holds for margin in self.margins):
            return "slower"
        return "missed" if self.miss else "ok"

    @property
    def reasons(self) -> list[str]:
        reasons = [self.failure.reason] if self.failure else []
        for margin in (each for each in self.margins if not each.holds):
            rival = (
                "the library" if margin.rival == "library" else f"the config with {margin.rival}"
            )
            stored = f", and was {margin.stored:.2f}x" if margin.stored else ""
            reasons.append(f"it is {margin.now.speedup:.2f}x as fast as {rival}{stored}")
        if self.miss:
            reasons.append(f"a frozen program would miss it, because {self.miss}")
        return reasons


class Update(NamedTuple):
    how: Literal["carried", "raced"]
    record: Record


def update_for(old: ShippedWinner, library: Callable[[], object] | None, shape: Data) -> Update:
    """A winner that only missed is carried: it is timed with its runners-up, and no others."""
    bound, problem, store = old.bound, old.lookup.problem, Store()
    space = bound.domain.outline()
    is_same_space = old.result is not None and old.result.space == space
    is_sound = old.status == "missed" and bool(old.usable)
    is_carried = is_sound and is_same_space and old.is_from_this_gpu
    searched = among(bound, [point.data for point in old.usable]) if is_carried else bound
    if old.record is not None:
        _keep(old.record, store)
    with store.lock(problem):
        record = store.load(problem)
        result = record.result_for(space, bound.baseline_data)
        is_own = old.record is not None and old.record.problem == problem
        is_unusable = result is not None and bound.find(result.config) is None
        if retune := is_unusable or (is_own and old.status != "missed"):
            # Times from before the regression would give the new winner false margins.
            record.measurements = [each for each in record.measurements if not each.us]
        if retune or result is None:
            Search(searched, store, record, SearchOptions(retune, on_round=show_round)).run()
            result = record.results[0]
    winner = bound.find(result.config)
    assert winner is not None
    result = timed_again(bound, Choice(winner, problem, "raced"), result, library)
    name = old.result.name if old.result else None
    result = structs.replace(result, space=space, shape=shape, name=name)
    with store.editing(problem) as stored:  # The store goes before a table, so they must agree.
        stored.adopt(result)
    return Update(
        "carried" if is_carried else "raced", Record(problem, [result], record.measurements)
    )


def _keep(shipped: Record, store: Store) -> None:
    """It is about to leave the table, and the search starts from it."""
    with store.lock(shipped.problem):
        if store.find(Record, shipped.stem) is None:
            store.save(shipped)


@dataclass
class ShapeRecheck:
    shape: Shape
    rows: list[Rechecked] = field(default_factory=list)
    called: set[str] = field(default_factory=set)
    """The tuned kernels that the workload called, shipped or not."""
    covered: set[str] = field(default_factory=set)
    superseded: set[str] = field(default_factory=set)
    """Like `covered`, the ids of records in the table."""
    updates: list[Record] = field(default_factory=list)
    error: str | None = None


@dataclass
class RecheckTask(AuthoringTask[ShapeRecheck]):
    table: Path = Path()
    shapes: Sequence[Shape] = ()
    are_named: bool = False
    """Shapes that are read from the table may be another workload's, and so need not work."""
    tolerance: float = TOLERANCE
    update: bool = False

    @cached_property
    def shipped(self) -> Shipped:
        return Shipped(self.table, self.backend.target)

    def check(self, items: Sequence[Shape]) -> None:
        super().check(items if self.are_named else ())

    def prepare(self) -> None:
        super().prepare()
        self.compile_ahead(self.shapes, self._contenders)

    def _contenders(self, shape: Shape) -> Wanted:
        if bound := first_call(self.workload, shape, self.backend):
            for record in self.shipped.records_for(bound)[:1]:
                yield bound, contenders(bound, record)[: None if self.target is None else 1]

    def receive(self, value: ShapeRecheck) -> None:
        for row in value.rows:
            Store().save(row)

    def examine(self, shape: Shape) -> ShapeRecheck:
        found, winners, library = ShapeRecheck(shape), list[ShippedWinner](), None

        def choose(bound: BoundCall) -> TunedCall:
            """Checked before the workload launches it, since it may crash."""
            found.called.add(bound.tunable.name)
            winner = ShippedWinner(bound, self.shipped)
            is_looked_up = winner.record is not None or bound.has_choice
            if (self.are_named and is_looked_up) or self._is_for(shape, winner.record):
                winners.append(winner)
            if (point := winner.check()) is None:
                raise Stop
            return TunedCall(bound, point)

        try:
            library = run_calls(self.workload, shape, self.backend, choose).library
        except InputError as error:
            if self.are_named or winners:
                raise
            found.error = str(error)
        library = None if self.backend.target is INTERPRETER else library
        for winner in winners:
            if self.target is None:
                winner.time(library, self.tolerance)
            row = self._row(shape, winner)
            found.covered |= winner.covers
            if self.update and not row.passes:
                row = self._updated(row, winner, library, found)
            found.rows.append(row)
        return found

    def _is_for(self, shape: Shape, record: Record | None) -> bool:
        """Another record's shape may lead to the same call, or to its bucket."""
        return record is not None and (shape_of(record, self.workload) or shape).text == shape.text

    def _row(self, shape: Shape, winner: ShippedWinner) -> Rechecked:
        return Rechecked(
            **self.labels(shape, winner.bound.tunable.name),
            table=str(self.table),
            key=winner.lookup.problem.key,
            config=winner.config,
            status=winner.status,
            reasons=winner.reasons,
            margins=winner.margins,
            launches=winner.launches,
            notes=winner.notes,
            passes=winner.status == "ok",
        )

    def _updated(
        self,
        row: Rechecked,
        winner: ShippedWinner,
        library: Callable[[], object] | None,
        found: ShapeRecheck,
    ) -> Rechecked:
        try:
            how, record = update_for(winner, library, self.given_for(found.shape))
        except DeviceLost:
            raise
        except TuningError as error:
            return structs.replace(row, reasons=[*row.reasons, f"it was not updated: {error}"])
        self.shipped.add(record)
        found.updates.append(record)
        if winner.record and winner.is_from_this_gpu:
            found.superseded.add(winner.record.problem.id)
        result, reasons = record.results[0], row.reasons
        # The table is then the best there is, and someone should still hear of the loss, once.
        lead = lead_over_library(winner.library_gain)
        if is_behind := result.library and not lead.holds(result.library, self.tolerance):
            reasons = [*reasons, "no config won back its margin over the library"]
        return structs.replace(
            row, update=how, updated_config=result.config, reasons=reasons, passes=not is_behind
        )


def recheck(
    kernel: str,
    table: str | os.PathLike[str],
    shapes: Shapes | None = None,
    *,
    update: bool = False,
    tolerance: float = TOLERANCE,
    target: str | None = None,
    space: Space | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    budget: Budget | int | None = None,
    isolate: bool = True,
    show: Callable[[list[Rechecked]], None] = lambda found: None,
) -> list[Rechecked]:
    """Check each of a table's winners for a kernel. There is a regression unless each `passes`.

    Args:
        kernel: A bundled kernel, or `FILE.py:FUNCTION`.
        shapes: By default, all that the table was tuned for.
        update: Replace the table's records that do not pass, racing only those that need it.
        tolerance: The share of a stored margin that may be lost, beyond the noise.
        target: An architecture to compile for. Nothing then runs, and no GPU is needed.
        show: Is given the shapes that were done, even if an error or Ctrl-C follows.
    """
    if not 0 <= tolerance < 1:
        raise InputError(f"the tolerance is a share such as 0.03, not {tolerance}")
    path, named = Path(table), read_shapes(shapes) if shapes else None
    if update:
        _require_updatable(path, target)
    options = workload_options(space, dtype, layout, budget, isolate)
    gpus = _gpus_of(path, target_named(target)) if target else [None]
    rows: list[Rechecked] = []
    try:
        for gpu in gpus:
            task = RecheckTask(*locate_kernel(kernel), options, target=gpu, table=path)
            task.tolerance, task.update, task.are_named = tolerance, update, named is not None
            task.shapes = named or _shapes_in_table(task)
            _run(task, rows)
    finally:
        if rows:
            show(rows)
    return rows


def _require_updatable(path: Path, target: str | None) -> None:
    if target:
        raise InputError("an update needs times, and nothing runs with a target")
    if settings.frozen():
        raise InputError("an update needs tuning, which AUTOTUNE_FROZEN forbids")
    read_whole_table(path)
    require_writable(path)


def _gpus_of(table: Path, target: Target) -> Sequence[Target | None]:
    """A key holds the GPU's model and CUs, so each that the table has is compiled for."""
    problems = (record.problem for record in read_table(table).values())
    gpus = dict.fromkeys((p.device, p.cu_count) for p in problems if p.arch == target.arch)
    return [replace(target, name=name, cu_count=cu_count) for name, cu_count in gpus] or [target]


def _shapes_in_table(task: RecheckTask) -> list[Shape]:
    shapes = filter(None, (shape_of(record, task.workload) for record in task.shipped.records))
    if distinct := {shape.text: shape for shape in shapes}:
        return [*distinct.values()]
    raise InputError(
        f"{task.table} shows no shape that {task.workload_name} takes; name the shapes"
    )


def _run(task: RecheckTask, rows: list[Rechecked]) -> None:
    """What was done is added to `rows`, and to the table, however the run ends."""

    def keep(found: list[ShapeRecheck]) -> None:
        rows.extend(row for each in found for row in each.rows)
        if updates := {record.problem.id: record for each in found for record in each.updates}:
            replace_records(task.table, updates, {id for each in found for id in each.superseded})

    found = run_campaign(task, task.shapes, None, keep)
    unreached = [] if task.are_named else [*_unreached(task, found)]
    for row in unreached:
        Store().save(row)
    if not unreached and not any(each.rows for each in found):
        called = ", ".join(sorted({name for each in found for name in each.called}))
        raise InputError(f"{task.table} has no winners of {called}" if called else found[0].error)
    rows += unreached


def _unreached(task: RecheckTask, found: Sequence[ShapeRecheck]) -> Iterator[Rechecked]:
    """A winner that could not be checked must not pass for one that was."""
    called = {name for each in found for name in each.called}
    covered = {id for each in found for id in each.covered}
    errors = {each.shape.text: each.error for each in found}
    for record in task.shipped.records:
        if record.kernel in called and record.problem.id not in covered:
            shape = shape_of(record, task.workload)
            error = errors[shape.text] if shape else None
            yield Rechecked(
                **task.labels(shape or Shape(record.problem.key), record.kernel),
                table=str(task.table),
                key=record.problem.key,
                config=record.results[0].config,
                status="unreached",
                reasons=[
                    error or "no shape that the table shows leads to this call; name the shapes"
                ],
                passes=False,
            )
