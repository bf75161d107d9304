"""`diff` says whether an edit made a kernel faster, and whether it still computes the same.

For each shape, both versions are tuned, their outputs are compared on the same inputs, and their
winners are timed in turns.

Both versions are loaded into one process, as the end of this file shows. A git revision is first
copied to a temporary folder, and the repository is only read. Modules whose names both versions
claim are then swapped in and out of `sys.modules`. All others are shared.
"""

from __future__ import annotations

import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from types import ModuleType

import torch
from msgspec import structs

from autotune.checking.checker import differences, given_tolerance, is_blank
from autotune.checking.closeness import describe_mismatches, tolerance_for
from autotune.checking.tensors import bits, comparable
from autotune.checking.trial_memory import Output
from autotune.device.timing import Arm, Comparison, compare
from autotune.errors import DeviceLost, InputError, TuningError, errors_at
from autotune.fingerprint import is_library
from autotune.inputs.rows import Shape
from autotune.jobs import calls
from autotune.jobs.calls import Shapes, TunedCall, WorkloadRun, WrongResult, read_options
from autotune.jobs.job import TuneOptions
from autotune.jobs.results import Diff, LaunchFigures, ShapeDiff, Side
from autotune.jobs.run import run_job
from autotune.jobs.workload import Workload, WorkloadJob, running_on
from autotune.search.descent import Budget
from autotune.space.space import Space
from autotune.space.values import Point, show
from autotune.store.records import Record
from autotune.tuning.call import BoundCall, problem_of

_CODE_SUFFIXES = (".py", ".yaml", ".yml", ".json", ".csv")
_SYMLINK_MODE = b"120000"


def diff(
    old: str,
    new: str,
    shapes: Shapes,
    *,
    target: str | None = None,
    space: Space | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    budget: Budget | int | None = None,
    isolate: bool = True,
) -> Diff:
    """Say for each shape, and for all, whether `new` is faster than `old` and computes the same.

    Args:
        old: A bundled kernel, `FILE.py:FUNCTION` or `REVISION:FILE.py:FUNCTION`. Likewise `new`.
        target: An architecture to compile for. Nothing then runs, and no GPU is needed.
        budget: For each side's search. Without it, a new side that has no winner yet, and the
            same space as the old one, tries only the old one's fastest configs.
    """
    options = read_options(target, budget, space=space, dtype=dtype, layout=layout, isolate=isolate)
    return run_diff(old, new, calls.read_shapes(shapes), options, lambda found: None)


def run_diff(
    old: str, new: str, shapes: list[Shape], options: TuneOptions, report: Callable[[Diff], None]
) -> Diff:
    with tempfile.TemporaryDirectory(prefix="autotune-") as scratch:
        old_version = version_named(old, Path(scratch, "old"))
        job = DiffJob(new, options, old_version, version_named(new, Path(scratch, "new")))
        return Diff(run_job(job, shapes, lambda found: report(Diff(found))))


@dataclass
class DiffJob(WorkloadJob[Shape, ShapeDiff]):
    old: Version
    new: Version

    @property
    def workload_name(self) -> str:
        return self.new.name

    @cached_property
    def _contested(self) -> set[str]:
        return self.old.modules_contested_by(self.new)

    @cached_property
    def _sides(self) -> list[LoadedVersion]:
        return [LoadedVersion(side, self._contested, self.options) for side in (self.old, self.new)]

    def plan(self, items: Sequence[Shape]) -> None:
        for side in self._sides:
            with side.in_use():
                for shape in items:
                    side.workload.arguments(shape)
        calls.compile_ahead(self, items, self._likely_configs)

    def _likely_configs(self, shape: Shape) -> Iterator[tuple[BoundCall, list[Point]]]:
        """Yield the old side's stored winner, and the shortlist that the new side will try."""
        bounds = []
        for side in self._sides:
            with side.in_use():
                bounds.append(calls.first_call(side.workload, shape, self.backend))
        old, new = bounds
        if old is None or new is None:
            return
        record = self.store.load(problem_of(old))
        for winner in old.domain.find_all(result.config for result in record.results[:1]):
            yield old, [winner]
            if shortlist := self._shortlist(new, TunedCall(old, winner, record)):
                yield shortlist, [*shortlist.domain.points()]

    def prepare(self) -> None:
        _ = self._sides

    def receive(self, value: ShapeDiff) -> None:
        self.store.save(value)

    def run(self, item: Shape) -> ShapeDiff:
        """A failure of the old side is an error, and a failure of the new side is the result."""
        with running_on(self.backend):
            old_run, before = self._run(self._sides[0], item, partial(calls.best_config, self))
            blank = ShapeDiff(
                **calls.result_fields(self, item, old_run.calls[-1].bound.tunable.name),
                old=_side(self.old, before),
                new=Side(self.new.name),
            )
            try:
                return self._judge_new_side(item, old_run, before, blank)
            except DeviceLost:
                raise
            except TuningError as error:
                outputs = "differ" if isinstance(error, WrongResult) else "unchecked"
                return structs.replace(blank, failure=str(error), outputs=outputs)

    def _run(
        self, side: LoadedVersion, shape: Shape, choose: Callable[[BoundCall], TunedCall]
    ) -> tuple[WorkloadRun, list[ObservedCall]]:
        observed: list[ObservedCall] = []

        def choose_and_observe(bound: BoundCall) -> TunedCall:
            # After the workload's own launch, an in-place clamp would change nothing.
            observed.append(_observe(call := choose(bound)))
            return call

        with side.in_use():
            return calls.run_calls(side.workload, shape, self.backend, choose_and_observe), observed

    def _judge_new_side(
        self, shape: Shape, old_run: WorkloadRun, before: list[ObservedCall], blank: ShapeDiff
    ) -> ShapeDiff:
        new, notes, old_calls = self._sides[1], list[str](), iter(old_run.calls)

        def choose(bound: BoundCall) -> TunedCall:
            call = self._new_config(bound, old := next(old_calls, None), notes)
            _require_none_broken(old.record if old else None, call.record)
            return call

        new_run, after = self._run(new, shape, choose)
        found = structs.replace(blank, new=_side(self.new, after), notes=notes)
        tuned = {launch.kernel for launch in (*found.old.launches, *found.new.launches)}
        if untuned := sorted((old_run.launched | new_run.launched) - tuned):
            notes.append(f"outside any tuned call, and so left out: {', '.join(untuned)}")
        if not self.backend.runs:
            notes += map(calls.origin_of, old_run.calls)
            return found

        # Where calls were fused or split, only the last ones' results correspond.
        is_paired = len(before) == len(after)
        pairs = [*zip(before, after, strict=True)] if is_paired else [(before[-1], after[-1])]
        with new.in_use():
            compared = [output for pair in pairs for output in _compare_outputs(*pair).items()]
        notes += dict.fromkeys(doubt for call in (*before, *after) for doubt in call.doubts)
        if faults := [f"{name} {fault}" for name, fault in compared if fault]:
            return structs.replace(found, outputs="differ", failure="; ".join(faults))
        if not compared:
            notes.append("no output could be compared: none is checked, or all are zeros or NaN")

        new_calls = [_on_same_memory(*pair) for pair in pairs] if is_paired else new_run.calls
        times = self._time(old_run.calls, new_calls)
        return structs.replace(
            found,
            old=structs.replace(found.old, samples=times.arms[0].samples),
            new=structs.replace(found.new, samples=times.arms[1].samples),
            outputs="agree" if compared else "unchecked",
            gain=times.gain("new", "old"),
        )

    def _new_config(self, bound: BoundCall, old: TunedCall | None, notes: list[str]) -> TunedCall:
        """Choose the new side's config for a call, from the old side's if that is possible."""
        if not self.backend.runs:
            point = bound.domain.find(old.point.data) if old else None
            return calls.best_config(self, bound) if point is None else TunedCall(bound, point)
        if old and (shortlist := self._shortlist(bound, old)):
            try:
                call = self._tune(shortlist)
            except (DeviceLost, WrongResult):
                raise
            except (
                TuningError
            ):  # If the edit needs more shared memory, smaller tiles may still run.
                if not self._has_stored("too_large", bound):
                    raise
            else:
                size = shortlist.domain.size
                notes.append(f"the new side tried only the old one's {size} fastest configs")
                return call
        return self._tune(bound)

    def _shortlist(self, bound: BoundCall, old: TunedCall) -> BoundCall | None:
        """Restrict a call to the old side's fastest configs, where that saves a whole search."""
        space = bound.domain.outline()
        if old.record is None or old.bound.domain.outline() != space:
            return None
        if self.options.budget or self.store.load(problem_of(bound)).result_for(space):
            return None
        shortlist = calls.shortlisted(bound, [old.point.data, *old.record.fastest_configs()])
        return shortlist if shortlist.domain.size < bound.domain.size else None

    def _tune(self, bound: BoundCall) -> TunedCall:
        try:
            return calls.best_config(self, bound)
        except TuningError as error:
            if not isinstance(error, DeviceLost) and self._has_stored("wrong", bound):
                raise WrongResult(error) from None
            raise

    def _has_stored(self, status: str, bound: BoundCall) -> bool:
        measurements = self.store.load(problem_of(bound)).measurements
        return any(measurement.status == status for measurement in measurements)

    def _time(self, old: Sequence[TunedCall], new: Sequence[TunedCall]) -> Comparison:
        """Time the sides in turns, with the old side's timer. A sample is all a side's calls."""
        with modules_hidden(self._contested), ExitStack() as stack:
            arms, benches = {}, []
            for name, side, its_calls in zip(("old", "new"), self._sides, (old, new), strict=True):
                side.reinstate()
                parts = []
                for call in its_calls:
                    unchecked = calls.without_check(call.bound)
                    bench = stack.enter_context(calls.bench_with(unchecked, call.point))
                    benches.append(bench)
                    parts.append(bench.arms[call.point])
                arms[name] = Arm(
                    partial(_call_all, [part.run for part in parts]),
                    partial(_call_all, [side.reinstate, *(part.prepare for part in parts)]),
                )
            return compare(arms, benches[0].timer)


def _require_none_broken(old: Record | None, new: Record | None) -> None:
    """Fail an edit that made a right config wrong, even though a search can avoid that config."""
    passed = [tried.config for tried in old.with_status("ok")] if old else []
    for tried in new.with_status("wrong") if new else ():
        if tried.config in passed:
            raise WrongResult(f"{show(tried.config)} was right before, but now {tried.reason}")


def _call_all(functions: Sequence[Callable[[], object]]) -> None:
    for function in functions:
        function()


@dataclass(frozen=True)
class ObservedCall:
    """What a tuned call launches and writes."""

    call: TunedCall
    launches: list[LaunchFigures]
    outputs: dict[str, Output]
    """The written tensors that the kernel's own check looks at, which leaves out scratch space."""
    written: Collection[str] = ()
    doubts: Sequence[str] = ()
    """Notes on the outputs that are too large to compare, or that differ from run to run."""

    def is_doubted(self, name: str) -> bool:
        return any(doubt.startswith(f"{name} ") for doubt in self.doubts)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.call.bound.call.tensors

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in self.written}

    def tolerance(self, name: str, output: Output) -> float:
        if (given := given_tolerance(self.call.bound.options.tolerance, name)) is not None:
            return given
        operands = {tensor.dtype for tensor in self.tensors.values()}
        instructions = [launch.matrix_instruction for launch in self.launches]
        return tolerance_for(output.values.dtype, operands, instructions)


def _observe(call: TunedCall) -> ObservedCall:
    bound, point = call.bound, call.point
    if not bound.backend.runs:
        return ObservedCall(call, calls.figures_of(bound, point), {})
    with calls.bench_with(bound, point) as bench:
        written = bench.trials.observe(point).outputs
        outputs = {name: written[name] for name in written if name in bench.trials.checker.judged}
        bench.arms[point].prepare()
        launches = calls.figures_of(bound, point)
        return ObservedCall(call, launches, outputs, [*written], bench.trials.doubts(point))


def _side(version: Version, observed: Sequence[ObservedCall]) -> Side:
    configs = [seen.call.point.data for seen in observed]
    return Side(version.name, configs, [launch for seen in observed for launch in seen.launches])


def _compare_outputs(old: ObservedCall, new: ObservedCall) -> dict[str, str | None]:
    """Map each old output that could be compared to what is wrong with the new one, or to None.

    One seed gives both sides the same inputs, unless they draw them in another order. In that case
    the new call is given the old one's values, and is run again.
    """
    faults = dict(_faults(old, new))
    if not any(faults.values()):
        return faults
    ours, theirs = new.inputs, old.inputs
    their_names = ours if ours.keys() <= theirs.keys() else theirs  # Renamed ones pair by position.
    unlike = {
        name: (ours[name], theirs[their_name])
        for name, their_name in zip(ours, their_names, strict=False)
        if not _holds_same(ours[name], theirs[their_name])
    }
    if not unlike:
        return faults
    if all(_may_copy(own, other) for own, other in unlike.values()):
        for own, other in unlike.values():
            own.detach().copy_(other)
        return dict(_faults(old, _observe(new.call)))
    remark = f", but the two sides make {', '.join(unlike)} differently"
    return {name: fault and fault + remark for name, fault in faults.items()}


def _faults(old: ObservedCall, new: ObservedCall) -> Iterator[tuple[str, str | None]]:
    added = [name for name in new.outputs if name not in old.outputs]
    gone = [name for name in old.outputs if name not in new.tensors | new.outputs]
    renamed = dict(zip(gone, added, strict=True)) if len(gone) == len(added) else {}
    for name, expected in old.outputs.items():
        if old.is_doubted(name):
            continue
        if (found := new.outputs.get(renamed.get(name, name))) is not None:
            tolerance = max(old.tolerance(name, expected), new.tolerance(name, found))
            fault = _fault(expected, found, tolerance)
            if fault or not is_blank(expected):  # Agreeing on zeros or NaN proves nothing.
                yield name, fault
        elif name not in gone and name not in new.written and not new.is_doubted(name):
            yield name, "is never written"


def _fault(old: Output, new: Output, tolerance: float) -> str | None:
    if old.values.shape != new.values.shape:
        return f"has shape {list(new.values.shape)}, and the old one's is {list(old.values.shape)}"
    if (wrong := differences(new, old, tolerance)).any():
        return f"differs from the old one in {describe_mismatches(new.values, old.values, wrong)}"
    if None not in (old.skipped, new.skipped):
        # New memory often holds the last right answer. Zeros and NaN may be written unnoticed.
        values = comparable(new.values)
        stale = old.written & ~new.written & (values != 0) & values.isfinite()
        if count := int(stale.count_nonzero()):
            return f"is left unwritten in {count:,} elements that the old one writes"
    return None


def _on_same_memory(old: ObservedCall, new: ObservedCall) -> TunedCall:
    """Move the new call onto the old one's tensors if they match, since addresses move times."""
    bound, theirs = new.call.bound, old.tensors
    for name, tensor in new.tensors.items():
        if name not in bound.call.arguments or name not in theirs:
            return new.call
        is_output = name in new.written and name in old.written
        is_laid_out_alike = _layout(theirs[name]) == _layout(tensor)
        if not (is_laid_out_alike and (is_output or _holds_same(tensor, theirs[name]))):
            return new.call
    shared = {name: theirs[name] for name in new.tensors}
    return TunedCall(bound.with_arguments(shared), new.call.point)


def _may_copy(own: torch.Tensor, other: torch.Tensor) -> bool:
    """Integers may be indices that mean something else, and a broadcast cannot be written."""
    is_alike = (own.shape, own.dtype) == (other.shape, other.dtype)
    return is_alike and own.is_floating_point() and 0 not in own.stride()


def _holds_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(bits(one), bits(other))


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


@dataclass(frozen=True)
class Version:
    name: str
    """The version as the user wrote it."""
    kernel: str
    """Its workload, which for a revision is in the temporary copy."""
    folders: tuple[Path, ...] = ()
    """Its imports look in these first."""
    is_revision: bool = False

    def modules_contested_by(self, other: Version) -> set[str]:
        """Return the top-level module names that may mean a different file in each version."""
        ours, theirs = self._modules(), other._modules()
        our_names = {name for name, _ in ours - theirs}
        their_names = {name for name, _ in theirs - ours}
        contested = our_names & their_names
        # The working tree's copy of a revision's module may be installed from anywhere.
        if self.is_revision:
            contested |= our_names
        return contested | their_names if other.is_revision else contested

    def _modules(self) -> set[tuple[str, Path]]:
        found: set[tuple[str, Path]] = set()
        for folder in self.folders:
            names = {file.stem for file in folder.glob("*.py")}
            names |= {file.parent.name for file in folder.glob("*/*.py")}
            found |= {(name, folder) for name in names if not is_library(name) and name[:2] != "__"}
        return found


def version_named(name: str, scratch: Path) -> Version:
    """Parse a bundled kernel's name, `FILE.py:FUNCTION` or `REVISION:FILE.py:FUNCTION`."""
    location, _, function = name.rpartition(":")
    if name.endswith(".py") or not location:
        return Version(name, name)
    revision, _, file = location.rpartition(":")
    if not revision or Path(location).is_file():
        return Version(name, name, (Path(location).absolute().parent,))
    with errors_at(name):
        path = Path(file).resolve()
        nearest = next(folder for folder in path.parents if folder.is_dir())  # It may be deleted.
        repository = Path(_git(nearest, "rev-parse", "--show-toplevel").decode().removesuffix("\n"))
        _copy_code(repository, revision, scratch)
        if not (copy := scratch / path.relative_to(repository)).is_file():
            raise InputError(f"{revision} has no file {path.relative_to(repository)}")
    searched = [path.parent, *(Path(entry).resolve() for entry in sys.path), repository]
    inside = [folder for folder in dict.fromkeys(searched) if folder.is_relative_to(repository)]
    copies = (scratch / folder.relative_to(repository) for folder in inside)
    return Version(name, f"{copy}:{function}", tuple(filter(Path.is_dir, copies)), is_revision=True)


def _copy_code(repository: Path, revision: str, folder: Path) -> None:
    """Copy what a revision may import or load. `git archive` would omit `export-ignore` files."""
    listing = _git(repository, "ls-tree", "-rz", "--end-of-options", revision)
    entries = []
    for line in filter(None, listing.split(b"\0")):
        about, _, name = line.partition(b"\t")
        (mode, kind, blob), path = about.split(), PurePosixPath(name.decode(errors="replace"))
        is_link = mode == _SYMLINK_MODE
        is_wanted = is_link or path.suffix in _CODE_SUFFIXES
        if kind == b"blob" and is_wanted and ".." not in path.parts:
            entries.append((is_link, folder / path, blob))
    entries.sort()  # Links come last, so that nothing is written through one.
    blobs = b"".join(blob + b"\n" for _, _, blob in entries)
    contents = io.BytesIO(_git(repository, "cat-file", "--batch", given=blobs))
    for is_link, destination, _ in entries:
        if not (size := contents.readline().split()[-1]).isdigit():
            raise InputError(f"git lacks some files of {revision}; fetch them first")
        content = contents.read(int(size) + 1)[:-1]
        destination.parent.mkdir(parents=True, exist_ok=True)
        if is_link:
            destination.symlink_to(content.decode(errors="replace"))
        else:
            destination.write_bytes(content)


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    try:
        ran = subprocess.run(["git", "-C", folder, *arguments], input=given, capture_output=True)
    except FileNotFoundError:
        raise InputError("a revision needs git, which is not installed") from None
    if ran.returncode:
        said = ran.stderr.decode(errors="replace").strip().splitlines() or ["it failed"]
        raise InputError(f"git: {said[0].removeprefix('fatal: ')}")
    return ran.stdout


class LoadedVersion:
    """A version's workload, with its own copies of the contested modules."""

    def __init__(self, version: Version, contested: Collection[str], options: TuneOptions) -> None:
        self._version, self._contested = version, contested
        self._modules: dict[str, ModuleType] = {}
        with self.in_use():
            self.workload = Workload(version.kernel, options)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make imports find this version's files, and leave no bytecode beside them."""
        version, path, writes_none = self._version, list(sys.path), sys.dont_write_bytecode
        with modules_hidden(self._contested):
            sys.path[:0], sys.dont_write_bytecode = map(str, version.folders), True
            self.reinstate()
            try:
                yield
            except InputError as error:
                if not version.is_revision:
                    raise
                # The message should name the revision, and not its temporary copy.
                copy, named = version.kernel.rpartition(":")[0], version.name.rpartition(":")[0]
                raise InputError(str(error).replace(copy, named)) from None
            finally:
                self._modules = _take_modules(self._contested)
                sys.path[:], sys.dont_write_bytecode = path, writes_none

    def reinstate(self) -> None:
        """Put this version's modules back, within `modules_hidden`. It precedes each sample."""
        sys.modules.update(self._modules)


@contextmanager
def modules_hidden(names: Collection[str]) -> Iterator[None]:
    """Take some packages out of `sys.modules`, and afterwards restore the caller's own."""
    hidden = _take_modules(names)
    try:
        yield
    finally:
        _take_modules(names)
        sys.modules.update(hidden)


def _take_modules(names: Collection[str]) -> dict[str, ModuleType]:
    found = [name for name in [*sys.modules] if name.partition(".")[0] in names] if names else []
    return {name: sys.modules.pop(name) for name in found}
