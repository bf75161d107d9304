"""`diff` says whether an edit made a kernel faster, and whether it still computes the same.

For each shape, each version runs three times. The first run tunes it. The other two are recorded
(recording.py), on different random inputs at the same addresses. The second shows which steps only
make inputs. The third is compared with the other version's (agreement.py), and replayed for timing.

Both versions are loaded into one process, as the end of this file shows. A git revision is first
copied to a temporary folder, and the repository is only read. Modules whose names both versions
claim are then swapped in and out of `sys.modules`. All others are shared.
"""

from __future__ import annotations

import io
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from types import ModuleType

from msgspec import structs

from autotune.checking.checker import SPLIT_VOTE
from autotune.checking.trial_memory import seeded
from autotune.device.backend import Backend
from autotune.device.timing import Arm, compare
from autotune.errors import DeviceLost, InputError, TuningError, errors_at
from autotune.fingerprint import is_library
from autotune.inputs.rows import Shape
from autotune.jobs import calls
from autotune.jobs.agreement import Judge
from autotune.jobs.calls import Shapes, TunedCall, WorkloadRun, WrongResult, read_options
from autotune.jobs.job import TuneOptions
from autotune.jobs.recording import Recording, Stage
from autotune.jobs.results import Diff, ShapeDiff, Side
from autotune.jobs.run import run_job
from autotune.jobs.workload import Chooser, Workload, WorkloadJob, running_on
from autotune.runtime.patch import patch_this_process
from autotune.search.descent import Budget
from autotune.space.space import Space
from autotune.space.values import Point, show
from autotune.store.records import CRASHES
from autotune.tuning.call import BoundCall, problem_of

_CODE_SUFFIXES = (".py", ".yaml", ".yml", ".json", ".csv")
_SYMLINK_MODE = b"120000"
_TF32 = re.compile("[tx]f32")
_UNSEEN = "does work that diff cannot see to time, as in a thread, a graph or a bare extension"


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
    def _sides(self) -> list[LoadedVersion]:
        contested = self.old.modules_contested_by(self.new)
        return [LoadedVersion(side, contested, self) for side in (self.old, self.new)]

    def plan(self, items: Sequence[Shape]) -> None:
        for side in self._sides:
            with side.in_use():
                for shape in items:
                    side.arguments(shape)
        if not self.options.config:
            calls.compile_ahead(self, items, self._likely_configs)

    def _likely_configs(self, shape: Shape) -> Iterator[tuple[BoundCall, list[Point]]]:
        """Yield the old side's stored winner, and the shortlist that the new side will try."""
        old, new = (calls.first_call(side, shape, self.backend) for side in self._sides)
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
        with running_on(self.backend), patch_this_process():
            old_side, new_side = self._sides
            old_run, old = self._first_run(old_side, item, partial(calls.best_config, self))
            names = [call.bound.tunable.name for call in old_run.calls]
            kernel = ["torch", *(launch.kernel for launch in old.launches), *names][-1]
            fields, notes = calls.result_fields(self, item, kernel), list[str]()
            found = ShapeDiff(**fields, old=old, new=Side(self.new.name), notes=notes)
            old_calls = iter(old_run.calls)

            def choose(bound: BoundCall) -> TunedCall:
                call = self._new_config(bound, earlier := next(old_calls, None), notes)
                _require_none_broken(earlier, call)
                return call

            try:
                new_run, new = self._first_run(new_side, item, choose)
                found = structs.replace(found, new=new)
                if self.backend.runs:
                    return self._judge(old_run, new_run, found)
            except (TuningError, InputError) as error:
                # An input error with a cause is one that the version's own code raised.
                if isinstance(error, DeviceLost if error.__cause__ else DeviceLost | InputError):
                    raise
                outputs = "differ" if isinstance(error, WrongResult) else "unchecked"
                return structs.replace(found, failure=str(error), outputs=outputs)
            notes += (note for call in old_run.calls for note in call.notes)
            return found

    def _first_run(
        self, side: LoadedVersion, shape: Shape, choose: Callable[[BoundCall], TunedCall]
    ) -> tuple[WorkloadRun, Side]:
        run = calls.run_calls(side, shape, self.backend, choose)
        launches = [calls.described(calls.compiled(each, self.backend)) for each in run.launches]
        for launch in launches:
            if not (self.backend.runs or launch.code):
                raise TuningError(f"{launch.kernel} does not compile, or does not fit")
        return run, Side(side.version.name, [call.point.data for call in run.calls], launches)

    def _judge(self, old: WorkloadRun, new: WorkloadRun, found: ShapeDiff) -> ShapeDiff:
        # The old side fixes the inputs' addresses, so the new one meets the same ones twice.
        stage = Stage(self.backend)
        old_earlier, new_earlier = (Recording(stage).take(run.again) for run in (old, new))
        # With new inputs the new side goes first, so it never finds the old one's answers.
        stage = stage.after(old_earlier, new_earlier)
        after, before = (Recording(stage).take(run.again) for run in (new, old))
        if not before.steps:
            raise InputError(f"{self.old.name} does nothing that diff can see, but make inputs")
        # Triton multiplies float32 in tf32 by default, so an edit may bring that in.
        added = [each for each in found.new.launches if _TF32.search(each.matrix_instruction or "")]
        judge = Judge(before, [each.matrix_instruction for each in found.old.launches + added])
        if any((faults := judge.faults(after)).values()):
            repeated = judge.faults(Recording(stage).take(old.again))
            for name in filter(repeated.get, repeated):
                found.notes.append(f"{name} is unchecked: it differs between two runs")
                faults.pop(name, None)
        if wrong := [f"{name} {fault}" for name, fault in faults.items() if fault]:
            raise WrongResult("; ".join(wrong))
        if after.is_unfinished and not before.is_unfinished:
            raise WrongResult("it returns without waiting for its work on another stream")
        if judge.misses_work(old_earlier, before):
            raise InputError(f"{self.old.name} {_UNSEEN}")
        if judge.misses_work(new_earlier, after):
            raise TuningError(f"it {_UNSEEN}")
        if _loaded_code(old, before) == _loaded_code(new, after) and self.old.name != self.new.name:
            raise InputError("both sides run the same loaded code; check what each one imports")
        if not faults:
            found.notes.append("no output could be compared: none is checked, or all are 0 or NaN")

        arms = {"old": Arm(before.replay, before.restore), "new": Arm(after.replay, after.restore)}
        times = compare(arms, self.backend.new_timer())
        return structs.replace(
            found,
            old=structs.replace(found.old, samples=times.arms[0].samples),
            new=structs.replace(found.new, samples=times.arms[1].samples),
            outputs="agree" if faults else "unchecked",
            gain=times.gain("new", "old"),
        )

    def _new_config(self, bound: BoundCall, old: TunedCall | None, notes: list[str]) -> TunedCall:
        """Choose the new side's config for a call, from the old side's if that is possible."""
        if self.options.config:
            return calls.best_config(self, bound)
        if not self.backend.runs:
            point = bound.domain.find(old.point.data) if old else None
            return calls.best_config(self, bound) if point is None else TunedCall(bound, point)
        if old and (shortlist := self._shortlist(bound, old)):
            try:
                call = self._tune(shortlist)
            except (DeviceLost, WrongResult):
                raise
            except TuningError:  # If the edit needs more shared memory, smaller tiles may run.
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


def _require_none_broken(old: TunedCall | None, new: TunedCall) -> None:
    """Fail an edit that breaks a config or adds a wrong one, though a search can avoid either."""
    passed = [tried.config for tried in old.record.with_status("ok")] if old and old.record else []
    broken = "wrong", "compile_error", "launch_error", *CRASHES
    for tried in new.record.with_status(*broken) if new.record else ():
        kind = WrongResult if tried.status == "wrong" else TuningError
        if tried.config in passed:
            raise kind(f"{show(tried.config)} was right before, but now {tried.reason}")
        if tried.status == "wrong" and not (old and old.bound.domain.find(tried.config)):
            raise kind(f"with {show(tried.config)}, {tried.reason}")
    if (split := _split_vote(new)) and not (old and _split_vote(old)):
        raise WrongResult(split.replace("is unchecked", "depends on the config"))


def _split_vote(call: TunedCall) -> str | None:
    results = call.record.results if call.record else []
    return next((note for result in results for note in result.notes if SPLIT_VOTE in note), None)


def _loaded_code(run: WorkloadRun, recording: Recording) -> object:
    """This is equal where the very same kernel objects get the same configs and arguments."""
    kernels = [id(launch.kernel) for launch in run.launches] or id(run)
    return kernels, [call.bound.domain.outline() for call in run.calls], recording.arguments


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
    searched.append(repository / "src")  # The file itself may put this on the path.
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


class LoadedVersion(Workload):
    """A version's workload, with its own copies of the contested modules."""

    must_tune = False

    def __init__(self, version: Version, contested: Collection[str], job: DiffJob) -> None:
        self.version, self._contested = version, contested
        self._modules: dict[str, ModuleType] = {}
        with self.in_use(), seeded(job.backend.generators()):  # An import may make inputs.
            super().__init__(version.kernel, job.options)

    def result_of(self, shape: Shape, backend: Backend, choose: Chooser) -> object:
        with self.in_use():
            return super().result_of(shape, backend, choose)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make imports find this version's files, and leave no bytecode beside them."""
        version, path, writes_none = self.version, list(sys.path), sys.dont_write_bytecode
        callers_own = _take_modules(self._contested)
        sys.path[:0], sys.dont_write_bytecode = map(str, version.folders), True
        sys.modules.update(self._modules)
        try:
            yield
        except InputError as error:
            if not version.is_revision:
                raise
            # The message should name the revision, and not its temporary copy.
            copy, named = version.kernel.rpartition(":")[0], version.name.rpartition(":")[0]
            raise InputError(str(error).replace(copy, named)) from error.__cause__
        finally:
            self._modules = _take_modules(self._contested)
            sys.modules.update(callers_own)
            sys.path[:], sys.dont_write_bytecode = path, writes_none


def _take_modules(names: Collection[str]) -> dict[str, ModuleType]:
    found = [name for name in [*sys.modules] if name.partition(".")[0] in names] if names else []
    return {name: sys.modules.pop(name) for name in found}
