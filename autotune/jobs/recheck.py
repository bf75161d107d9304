"""`recheck` says whether a shipped table's winners are still found, compile, agree and win.

`RecheckJob` runs the workload for each shape. At each tuned call a `ShippedWinner` looks the call
up as a frozen program would, and checks the winner. It is then timed against its runners-up and the
library. Only ratios of times are compared with the table's, so a faster machine changes nothing.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from msgspec import structs

from autotune import settings
from autotune.device.timing import Arm, WallClockTimer, compare
from autotune.errors import DeviceLost, InputError, TuningError
from autotune.files import require_writable
from autotune.inputs.rows import Shape
from autotune.jobs import calls
from autotune.jobs.calls import Shapes, StopWorkload, TunedCall, read_options
from autotune.jobs.job import TuneOptions
from autotune.jobs.results import TOLERANCE, Margin, Rechecked, Status
from autotune.jobs.run import run_job
from autotune.jobs.tune import timed_again
from autotune.jobs.workload import Workload, WorkloadJob, running_on, show_round
from autotune.runtime.lookup import (
    Choice,
    Finder,
    Miss,
    Policy,
    ProcessCache,
    start_that_fits,
    winner_of,
)
from autotune.search.bench import Outcome
from autotune.search.descent import FINALISTS, Budget
from autotune.search.verdict import Gain
from autotune.space.space import Space
from autotune.space.values import Data, Point, changes, show
from autotune.store.misses import differences, why_missed
from autotune.store.records import Problem, Record, SearchResult
from autotune.store.store import Store, add_to_table, read_table
from autotune.targets import Target
from autotune.tuning.bench import checked_arms
from autotune.tuning.builder import Builder
from autotune.tuning.call import BoundCall, problem_of
from autotune.tuning.search import search

DRIFT = 0.1
"""A search times a runner-up in another round than its winner, so their ratio is this rough."""

Library = Callable[[], object] | None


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
) -> list[Rechecked]:
    """Check each of a table's winners for a kernel. There is a regression unless each `passes`.

    Args:
        kernel: A bundled kernel, or `FILE.py:FUNCTION`.
        shapes: By default, all that the table was tuned for.
        update: Replace the table's records that do not pass, tuning only those that need it.
        tolerance: The share of a stored margin that may be lost, beyond the noise.
        target: An architecture to compile for. Nothing then runs, and no GPU is needed.
    """
    options = read_options(target, budget, space=space, dtype=dtype, layout=layout, isolate=isolate)
    named = calls.read_shapes(shapes) if shapes else None
    job = RecheckJob(kernel, options, Path(table), named, tolerance, update)
    return run_recheck(job, lambda rows: None)


def run_recheck(job: "RecheckJob", show: Callable[[list[Rechecked]], None]) -> list[Rechecked]:
    """Run a job, or with a target, a copy of it for each model of GPU that the table has."""
    if not 0 <= job.tolerance < 1:
        raise InputError(f"the tolerance is a share such as 0.03, not {job.tolerance}")
    if job.update:
        if job.options.target:
            raise InputError("an update needs times, and nothing runs with a target")
        if settings.frozen():
            raise InputError("an update needs tuning, which AUTOTUNE_FROZEN forbids")
        read_table(job.table, whole=True)
        require_writable(job.table)
    rows: list[Rechecked] = []
    try:
        for options in _options_for_each_gpu(job.options, job.table):
            replace(job, options=options).add_rows(rows)
    finally:
        if rows:
            show(rows)
    return rows


def _options_for_each_gpu(options: TuneOptions, table: Path) -> list[TuneOptions]:
    if (target := options.target) is None:
        return [options]
    problems = (record.problem for record in read_table(table).values())
    gpus = dict.fromkeys(
        (problem.device, problem.cu_count) for problem in problems if problem.arch == target.arch
    )
    targets = [replace(target, name=name, cu_count=cu_count) for name, cu_count in gpus]
    return [replace(options, target=gpu) for gpu in targets or [target]]


@dataclass
class ShapeRecheck:
    """What a worker found for one shape."""

    shape: Shape
    rows: list[Rechecked] = field(default_factory=list)
    called: set[str] = field(default_factory=set)
    """The tuned kernels that the workload called, shipped or not."""
    covered: set[str] = field(default_factory=set)
    """The ids of the table's records that were checked."""
    superseded: set[str] = field(default_factory=set)
    """The ids of those that `updates` replace."""
    updates: list[Record] = field(default_factory=list)
    error: str | None = None


@dataclass
class RecheckJob(WorkloadJob[Shape, ShapeRecheck]):
    table: Path
    named: list[Shape] | None
    """The user's shapes. The table's own may be another workload's, and so need not work."""
    tolerance: float
    update: bool

    @cached_property
    def shipped(self) -> "ShippedTable":
        return ShippedTable(self.table, self.backend.target)

    def add_rows(self, rows: list[Rechecked]) -> None:
        """Run the job. What was done is added to `rows`, and to the table, however the run ends."""

        def keep(done: list[ShapeRecheck]) -> None:
            rows.extend(row for found in done for row in found.rows)
            if updates := {record.problem.id: record for found in done for record in found.updates}:
                gone = set(updates).union(*(found.superseded for found in done))
                add_to_table(self.table, updates.values(), dropped=gone)

        done = run_job(self, self.named or self._shapes_in_table(), keep)
        called = set[str]().union(*(found.called for found in done))
        unreached = [] if self.named else [*self._unreached(done, called)]
        if not unreached and not any(found.rows for found in done):
            no_winners = f"{self.table} has no winners of {', '.join(sorted(called))}"
            raise InputError(no_winners if called else done[0].error)
        for row in unreached:
            self.store.save(row)
        rows += unreached

    def _shapes_in_table(self) -> list[Shape]:
        shapes = (_shape_of(record, self.workload) for record in self.shipped.records)
        if distinct := {shape.text: shape for shape in shapes if shape}:
            return [*distinct.values()]
        name = self.workload_name
        raise InputError(f"{self.table} shows no shape that {name} takes; name the shapes")

    def _unreached(self, done: Sequence[ShapeRecheck], called: set[str]) -> Iterator[Rechecked]:
        """Yield a failing row for each winner of a called kernel that no shape led to."""
        covered = set[str]().union(*(found.covered for found in done))
        errors = {found.shape.text: found.error for found in done}
        no_shape = "no shape that the table shows leads to this call; name the shapes"
        for record in self.shipped.records:
            if record.kernel in called and record.problem.id not in covered:
                shape, key = _shape_of(record, self.workload), record.problem.key
                row = self.row_for(shape or Shape(key), record.problem, record.results[0].config)
                yield _failed(row, "unreached", (shape and errors[shape.text]) or no_shape)

    def row_for(self, shape: Shape, problem: Problem, config: Data | None) -> Rechecked:
        fields, table = calls.result_fields(self, shape, problem.kernel), str(self.table)
        return Rechecked(
            **fields, table=table, key=problem.key, config=config, status="ok", passes=True
        )

    def plan(self, items: Sequence[Shape]) -> None:
        super().plan(items)
        calls.compile_ahead(self, items, self._likely_configs)

    def _likely_configs(self, shape: Shape) -> Iterator[tuple[BoundCall, list[Point]]]:
        bound = calls.first_call(self.workload, shape, self.backend)
        if bound and (records := self.shipped.records_for(bound)):
            points = _contenders(bound, records[0])
            yield bound, points if self.backend.runs else points[:1]

    def receive(self, value: ShapeRecheck) -> None:
        for row in value.rows:
            self.store.save(row)

    def run(self, item: Shape) -> ShapeRecheck:
        found, winners, library = ShapeRecheck(item), list[ShippedWinner](), None

        def choose(bound: BoundCall) -> TunedCall:
            found.called.add(bound.tunable.name)
            winner = ShippedWinner(bound, self, item)
            if self._is_reported(winner, item):
                winners.append(winner)
            if (point := winner.check()) is None:  # It may crash, so the workload must not try it.
                raise StopWorkload
            return TunedCall(bound, point)

        with running_on(self.backend):
            try:
                rivals = calls.run_calls(self.workload, item, self.backend, choose).rivals
                library = next(iter(rivals.values()), None)
            except InputError as error:
                if self.named or winners:
                    raise
                found.error = str(error)
            library = library if self.backend.has_real_times else None
            for winner in winners:
                if self.backend.runs:
                    winner.time(library)
                if self.update and not winner.row.passes:
                    winner.update(library, found)
                found.covered |= winner.covers
                found.rows.append(winner.row)
        return found

    def _is_reported(self, winner: "ShippedWinner", shape: Shape) -> bool:
        if winner.record is None:
            return bool(self.named) and winner.bound.has_choice
        # Another record's shape may lead to the same call, or to its bucket.
        own = shape if self.named else _shape_of(winner.record, self.workload)
        return own is None or own.text == shape.text


class ShippedTable:
    """A table as one GPU sees it."""

    def __init__(self, path: Path, target: Target) -> None:
        self.store, self.cached = Store.of_table(path), ProcessCache()
        tuned = [record for record in read_table(path).values() if record.is_tuned]
        have_own = {record.kernel for record in tuned if _is_on(record.problem, target)}
        self.records = [
            record
            for record in sorted(tuned, key=lambda record: record.problem.variant or "")
            if record.kernel not in have_own or _is_on(record.problem, target)
        ]
        """Each kernel's records from this GPU, or all of them if it has none. Variants are last."""

    def records_for(self, bound: BoundCall) -> list[Record]:
        """Return the records of this call in any version, the most similar first."""
        problem = problem_of(bound)

        def unlikeness(record: Record) -> tuple[bool, float, bool]:
            is_other_size = not _was_timed_on(record.results[0], bound)
            return is_other_size, problem.distance(record.problem), record.problem != problem

        alike = (record for record in self.records if calls.is_same_call(record.problem, problem))
        return sorted(alike, key=unlikeness)

    def look_up(self, bound: BoundCall, record: Record | None) -> Choice | Miss:
        """Return what a frozen program would find for a call, with only this table to go by."""
        problem = problem_of(bound)
        found: Choice | Miss = Miss(problem)
        with suppress(TuningError):  # No stored config can serve the call.
            found = Finder(bound, self.store, Policy("frozen"), self.cached).find()
        if record is None or not record.problem.is_bucket_part:
            return found
        # If this part of a split bucket is lost, the call only borrows another part's config.
        part = structs.replace(problem, variant=record.problem.variant)
        is_found = isinstance(found, Choice) and part in (found.problem, record.problem)
        return replace(found, problem=part) if is_found else Miss(part)


@dataclass(frozen=True)
class Lead:
    """A winner's stored speed-up over a rival."""

    stored: float | None = None
    least: float = 0
    """The smallest speed-up that the stored figures are consistent with."""

    def holds(self, now: Gain, tolerance: float) -> bool:
        return now.speedup * (1 + now.noise) * (1 + tolerance) >= self.least


class ShippedWinner:
    """The table's winner for one call. `check`, `time` and `update` in turn fill in its `row`."""

    def __init__(self, bound: BoundCall, job: RecheckJob, shape: Shape) -> None:
        self.bound, self._job, self.usable = bound, job, list[Point]()
        records = (shipped := job.shipped).records_for(bound)
        self.record = record = records[0] if records else None
        self.result = result = _result_of(record, bound) if record else None
        same_size = [other for other in records if _was_timed_on(other.results[0], bound)]
        self.covers = {covered.problem.id for covered in records[:1] + same_size}
        """The ids of this call's records, in every version that the table has."""
        self.is_from_this_gpu = record is not None and _is_on(record.problem, bound.backend.target)
        is_tuned_size = result is not None and _was_timed_on(result, bound)
        # Margins from another GPU or another size say nothing about this call.
        self._has_margins = self.is_from_this_gpu and is_tuned_size
        gain = result.library if result and self._has_margins else None
        self.library_lead = Lead(gain.speedup, gain.speedup / (1 + gain.noise)) if gain else Lead()

        found = shipped.look_up(bound, record)
        self.problem = found.problem
        self.points = _contenders(bound, record) if record else []
        """The config that serves this call, and then its runners-up."""
        miss = None
        if isinstance(found, Miss) and record:
            miss = ", and ".join(differences(record.problem, found.problem))
        elif isinstance(found, Miss):
            miss = why_missed(found.problem, shipped.store.summaries(found.problem.kernel))
        elif not is_tuned_size:
            self.points = [*dict.fromkeys([found.point, *self.points])]
        elif not self.points:
            miss = "the space does not allow its winner for this call"
        stored = result.config if result else None
        self.row = job.row_for(shape, found.problem, self.points[0].data if self.points else stored)
        if miss:
            reason = f"a frozen program would miss it, because {miss}"
            self.row = _failed(self.row, "missed", reason)

    def check(self) -> Point | None:
        """Compile and check the configs. Return one with which the workload can go on, if any."""
        if self.points:
            failures, doubts = self._failures_of(self.points)
            self.usable = [point for point, failure in failures.items() if failure is None]
            self.row.notes.extend(doubts)
            if failure := failures[self.points[0]]:
                status: Status = "wrong" if failure.status == "wrong" else "broken"
                self.row = _failed(self.row, status, failure.reason)
            else:
                launches = calls.launches_of(self.bound, self.points[0])
                self.row.launches.extend(launch.figures for launch in launches)
        if self.usable:
            return self.usable[0]
        start = start_that_fits(self.bound)
        return None if start in self.points or self._failures_of([start])[0][start] else start

    def _failures_of(self, points: list[Point]) -> tuple[Mapping[Point, Outcome | None], list[str]]:
        """Also return the doubts about the first point. With no reference, the others vote."""
        bound, first = self.bound, points[0]
        if not bound.backend.runs:
            return {first: Builder(bound).build([first])[first].failure}, []
        with checked_arms(bound, points, bound.options.isolate) as bench:
            return {point: bench.failure(point) for point in points}, bench.trials.doubts(first)

    def time(self, library: Library) -> None:
        """Measure the winner's margins. One is lost only if a second measurement agrees."""
        if not (self.record and self.points and self.points[0] in self.usable):
            return
        (winner, *others), notes, margins = self.usable, self.row.notes, self.row.margins
        with checked_arms(calls.without_check(self.bound), self.usable) as bench:
            if bench.timer.name == WallClockTimer.name:
                notes.append("the interpreter's times say nothing, so none was judged")
                return
            arms, leads = {"winner": bench.arms[winner]}, dict[str, Lead]()
            for point in filter(bench.arms.get, others):
                name = show(changes(winner.data, point.data) or point.data)
                arms[name] = bench.arms[point]
                leads[name] = self._lead_over(self.record, point, bench.timer.sweep_samples)
            if library is not None:
                arms["library"], leads["library"] = Arm(library), self.library_lead
            if library is None or self.library_lead.stored is None:
                notes.append("with no margin over a library, a loss in every config goes unseen")

            def measure() -> Iterator[Margin]:
                times = compare(arms, bench.timer)
                for name, lead in leads.items():
                    if gain := times.gain("winner", name):
                        yield Margin(name, lead.stored, gain, lead.holds(gain, self._job.tolerance))

            margins += measure() if leads else ()
            if not all(margin.holds for margin in margins):
                both = zip(margins, measure(), strict=True)
                margins[:] = [first if first.holds else second for first, second in both]
        if lost := [_loss_text(margin) for margin in margins if not margin.holds]:
            self.row = _failed(self.row, "slower", *lost)

    def _lead_over(self, record: Record, rival: Point, samples: int) -> Lead:
        """With no stored margin, or one from fewer `samples`, the winner must only not lose."""
        enough = [timed for timed in record.measurements if len(timed.us) >= samples]
        ours, theirs = (
            next((timed.time for timed in enough if timed.config == point.data), None)
            for point in (self.usable[0], rival)
        )
        if not (self._has_margins and ours and theirs):
            return Lead(least=1)
        stored = theirs / ours
        return Lead(stored, max(stored / (1 + DRIFT), min(stored, 1)))

    def update(self, library: Library, found: ShapeRecheck) -> None:
        """Add a record to `found` in place of this winner's, and say so in the row."""
        # A winner that only missed needs no search, beyond a race with its runners-up.
        is_same_space = self.result is not None and self.result.space == self.bound.domain.outline()
        is_sound = self.row.status == "missed" and bool(self.usable)
        is_carried = is_sound and is_same_space and self.is_from_this_gpu
        try:
            record = self._replacement(library, is_carried)
        except DeviceLost:
            raise
        except TuningError as error:
            self.row.reasons.append(f"it was not updated: {error}")
            return
        self._job.shipped.cached.records[record.problem.id] = record  # Later lookups find it.
        found.updates.append(record)
        if self.record and self.is_from_this_gpu:
            found.superseded.add(self.record.problem.id)
        result, lead = record.results[0], self.library_lead
        # The table is then the best there is, and someone should still hear of the loss, once.
        if is_behind := result.library and not lead.holds(result.library, self._job.tolerance):
            self.row.reasons.append("no config won back its margin over the library")
        how = "carried" if is_carried else "raced"
        self.row = structs.replace(
            self.row, update=how, updated_config=result.config, passes=not is_behind
        )

    def _replacement(self, library: Library, is_carried: bool) -> Record:
        """Find the call's winner anew, and return a record to ship in place of the old one."""
        store = self._job.store
        bound, problem, space = self.bound, self.problem, self.bound.domain.outline()
        if self.record is not None:  # Keep it, since it leaves the table and starts the search.
            with store.lock(self.record.problem):
                if store.find(Record, self.record.stem) is None:
                    store.save(self.record)
        with store.lock(problem):
            record = store.load(problem)
            result = record.result_for(space, bound.baseline_data)
            is_own = self.record is not None and self.record.problem == problem
            is_unusable = result is not None and bound.find(result.config) is None
            if retune := is_unusable or (is_own and self.row.status != "missed"):
                # Times from before the regression would give the new winner false margins.
                record.measurements = [failed for failed in record.measurements if not failed.us]
            if retune or result is None:
                usable = [point.data for point in self.usable]
                searched = calls.shortlisted(bound, usable) if is_carried else bound
                result = search(searched, store, record, retune=retune, on_round=show_round)
        winner = bound.find(result.config)
        assert winner is not None
        result, _ = timed_again(bound, winner, result, {"library": library}, problem, store)
        name = self.result.name if self.result else None
        result = structs.replace(result, space=space, shape=self.row.shape, name=name)
        with store.editing(problem) as stored:  # The store goes before a table, so they must agree.
            stored.adopt(result)
        return Record(problem, [result], record.measurements)


def _failed(row: Rechecked, status: Status, *reasons: str) -> Rechecked:
    """Faults are found from the mildest to the worst, so the latest comes first."""
    return structs.replace(row, status=status, reasons=[*reasons, *row.reasons], passes=False)


def _loss_text(lost: Margin) -> str:
    rival = "the library" if lost.rival == "library" else f"the config with {lost.rival}"
    stored = f", and was {lost.stored:.2f}x" if lost.stored else ""
    return f"it is {lost.now.speedup:.2f}x as fast as {rival}{stored}"


def _contenders(bound: BoundCall, record: Record) -> list[Point]:
    """Return the winner and its runners-up, or nothing if the call does not allow the winner."""
    if (winner := winner_of(bound, record, _result_of(record, bound))) is None:
        return []
    others = [point for point in bound.domain.find_all(record.fastest_configs()) if point != winner]
    return [winner, *others[:FINALISTS]]


def _result_of(record: Record, bound: BoundCall) -> SearchResult:
    return record.result_for(bound.domain.outline()) or record.results[0]


def _is_on(problem: Problem, target: Target) -> bool:
    gpu = target.name, target.arch, target.cu_count
    return (problem.device, problem.arch, problem.cu_count) == gpu


def _was_timed_on(result: SearchResult, bound: BoundCall) -> bool:
    """Say whether a result is from this very call, and not from another size of its bucket."""
    return all(result.sizes.get(name, size) == size for name, size in bound.sizes.items())


def _shape_of(record: Record, workload: Workload) -> Shape | None:
    """Return the shape for which a workload would make a record's call, if the record tells."""
    result = record.results[0]
    given = result.shape
    if given is None:  # Only `autotune tune` stores a shape, and a program's own call has none.
        known = {name.lower(): value for name, value in _guess_arguments(record).items()}
        parameters = inspect.signature(workload.function).parameters
        given = {name: known[name.lower()] for name in parameters if name.lower() in known}
    sizes = {name: value for name, value in given.items() if type(value) is int}
    others = {name: given[name] for name in given if name not in sizes | workload.settings}
    with suppress(InputError):
        workload.arguments(shape := Shape(sizes, result.name or "", others))
        return shape
    return None


def _guess_arguments(record: Record) -> Data:
    """Return a call's sizes, and what its operands suggest for a workload's other arguments."""
    operands, sizes = record.problem.operands, record.results[0].sizes
    dtypes = [layout.split()[0] for layout in operands.values()]
    floats = [dtype for dtype in dtypes if dtype in ("bfloat16", "float16")]
    floats += [dtype for dtype in dtypes if dtype == "float32"]
    orders = "".join("N" if "row-major" in layout else "T" for layout in [*operands.values()][:2])
    guesses = {
        "dtype": floats[0] if floats else None,
        "layout": orders if len(orders) == 2 else None,
        "bias": "bias" in operands,
        "batch": sizes.get("B", 1) != 1 and sizes["B"],
    }
    guessed = {name: value for name, value in guesses.items() if value}
    return guessed | {name: size for name, size in sizes.items() if type(size) is int}
