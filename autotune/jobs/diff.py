"""Two versions of a kernel: each tuned, their outputs compared, and both timed in turns.

Whether two versions of a call compute the same.
"""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from msgspec import structs

from autotune.checking.checker import given_tolerance, is_blank
from autotune.checking.closeness import describe, tolerance_for
from autotune.checking.judges import differences
from autotune.checking.tensors import bits, comparable
from autotune.checking.trial_memory import Output
from autotune.device.timing import Arm
from autotune.errors import DeviceLost, TuningError
from autotune.inputs.shape import Shape
from autotune.jobs.calls import (
    AuthoringTask,
    Run,
    Shapes,
    TunedCall,
    Wanted,
    among,
    checked,
    first_call,
    launches_of,
    provenance_of,
    read_shapes,
    run_calls,
    stored_or_start,
    without_check,
    workload_options,
)
from autotune.jobs.results import Diff, LaunchFigures, ShapeDiff, Side
from autotune.jobs.run import run_campaign
from autotune.jobs.versions import (
    LoadedVersion,
    Version,
    contested_modules,
    modules_hidden,
    version_named,
)
from autotune.ops.comparison import Comparison, compare
from autotune.search.descent import Budget
from autotune.space.space import Space
from autotune.store.store import Store
from autotune.targets import target_named
from autotune.tuning.call import BoundCall
from autotune.tuning.problem import problem_of


class WrongResult(TuningError):
    pass


@dataclass(frozen=True)
class Observed:
    call: TunedCall
    launches: list[LaunchFigures]
    outputs: dict[str, Output]
    """Those that its own check looks at, so no scratch space."""
    written: Collection[str]
    doubts: Sequence[str] = ()
    """About outputs that are too large to compare, or differ from one run to the next."""

    def is_doubted(self, name: str) -> bool:
        return any(doubt.startswith(f"{name} ") for doubt in self.doubts)

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        tensors = self.call.bound.call.tensors
        return {name: tensor for name, tensor in tensors.items() if name not in self.written}


def observe(call: TunedCall) -> Observed:
    with checked(call.bound, [call.point]) as bench:
        if failure := bench.failure(call.point):
            kind = WrongResult if failure.status == "wrong" else TuningError
            raise kind(f"{call.point} fails: {failure.reason}")
        written = bench.trials.observe(call.point).outputs
        outputs = {name: written[name] for name in written if name in bench.trials.checker.judged}
        bench.arms[call.point].prepare()
        launches = [each.figures for each in launches_of(call)]
        return Observed(call, launches, outputs, [*written], bench.trials.doubts(call.point))


def compare_outputs(old: Observed, new: Observed) -> dict[str, str | None]:
    """Each of the old call's outputs that could be compared, with what is wrong in the new one.

    One seed gives both the same inputs, unless they draw them in another order. The new call is
    then given the old one's values.
    """
    faults = dict(_faults(old, new))
    if not any(faults.values()):
        return faults
    ours, theirs = new.inputs, old.inputs
    names = ours if ours.keys() <= theirs.keys() else theirs
    pairs = zip(ours.items(), map(theirs.__getitem__, names), strict=False)
    unlike = {name: (own, other) for (name, own), other in pairs if not _holds_same(own, other)}
    if not unlike:
        return faults
    if all(_may_copy(*pair) for pair in unlike.values()):
        for own, other in unlike.values():
            own.detach().copy_(other)
        return dict(_faults(old, observe(new.call)))
    remark = f", but the two sides make {', '.join(unlike)} differently"
    return {name: fault and fault + remark for name, fault in faults.items()}


def _may_copy(own: torch.Tensor, other: torch.Tensor) -> bool:
    """Integers may be indices that mean something else, and a broadcast cannot be written."""
    is_alike = (own.shape, own.dtype) == (other.shape, other.dtype)
    return is_alike and own.is_floating_point() and 0 not in own.stride()


def _holds_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(bits(one), bits(other))


def _faults(old: Observed, new: Observed) -> Iterator[tuple[str, str | None]]:
    added = [name for name in new.outputs if name not in old.outputs]
    gone = [name for name in old.outputs if name not in new.call.bound.call.tensors | new.outputs]
    renamed = dict(zip(gone, added, strict=True)) if len(gone) == len(added) else {}
    for name, expected in old.outputs.items():
        if old.is_doubted(name):
            continue
        if (found := new.outputs.get(renamed.get(name, name))) is not None:
            tolerances = _tolerance(old, name, expected), _tolerance(new, name, found)
            fault = _fault(expected, found, max(tolerances))
            if fault or not is_blank(expected):  # Zeros and NaN agree with too much.
                yield name, fault
        elif name not in gone and name not in new.written and not new.is_doubted(name):
            yield name, "is never written"


def _tolerance(side: Observed, name: str, output: Output) -> float:
    bound = side.call.bound
    if (given := given_tolerance(bound.options.tolerance, name)) is not None:
        return given
    operands = {tensor.dtype for tensor in bound.call.tensors.values()}
    return tolerance_for(
        output.values.dtype, operands, [e.matrix_instruction for e in side.launches]
    )


def _fault(old: Output, new: Output, tolerance: float) -> str | None:
    if old.values.shape != new.values.shape:
        return f"has shape {list(new.values.shape)}, and the old one's is {list(old.values.shape)}"
    if (wrong := differences(new, old, tolerance)).any():
        return f"differs from the old one in {describe(new.values, old.values, wrong)}"
    if None not in (old.skipped, new.skipped):
        # New memory often holds the last right answer. Zeros and NaN may be written unnoticed.
        values = comparable(new.values)
        stale = old.written & ~new.written & (values != 0) & values.isfinite()
        if count := int(stale.count_nonzero()):
            return f"is left unwritten in {count:,} elements that the old one writes"
    return None


def on_same_memory(old: Observed, new: Observed) -> TunedCall:
    """The new call on the old one's tensors, if they hold the same. Placement moves times too."""
    bound, theirs = new.call.bound, old.call.bound.call.tensors
    call = bound.call

    def is_alike(name: str, tensor: torch.Tensor) -> bool:
        if name not in call.named or name not in theirs or _place(theirs[name]) != _place(tensor):
            return False
        is_output = name in new.written and name in old.written
        return is_output or _holds_same(tensor, theirs[name])

    if not all(is_alike(name, tensor) for name, tensor in call.tensors.items()):
        return new.call
    shared = {name: theirs[name] for name in call.tensors}
    return replace(new.call, bound=bound.with_arguments(shared))


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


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
    show: Callable[[Diff], None] = lambda found: None,
) -> Diff:
    """Say for each shape, and for all, whether `new` is faster than `old` and computes the same.

    Args:
        old: A bundled kernel, `FILE.py:FUNCTION` or `REVISION:FILE.py:FUNCTION`. Likewise `new`.
        target: An architecture to compile for. Nothing then runs, and no GPU is needed.
        budget: For each side's search. Without it, a new side that has no winner yet, and the
            same space as the old one, tries only the old one's fastest configs.
        show: Is given the shapes that were done, even if an error or Ctrl-C follows.
    """
    options = workload_options(space, dtype, layout, budget, isolate)
    todo, gpu = read_shapes(shapes), target_named(target) if target else None
    with tempfile.TemporaryDirectory(prefix="autotune-") as scratch:
        versions = [
            version_named(old, Path(scratch, "old")),
            version_named(new, Path(scratch, "new")),
        ]
        task = DiffTask(Path(), new, options, target=gpu, versions=versions, shapes=todo)
        return Diff(run_campaign(task, todo, None, lambda found: show(Diff(found))))


@dataclass
class DiffTask(AuthoringTask[ShapeDiff]):
    versions: Sequence[Version] = ()
    shapes: Sequence[Shape] = ()

    @cached_property
    def _contested(self) -> set[str]:
        return contested_modules(*self.versions)

    @cached_property
    def _sides(self) -> list[LoadedVersion]:
        return [LoadedVersion(each, self._contested, self.options) for each in self.versions]

    @property
    def workload_name(self) -> str:
        return self.kernel

    def check(self, items: Sequence[Shape]) -> None:
        for side in self._sides:
            workload = side.workload
            with side.in_use():
                for shape in items:
                    workload.arguments(shape, "cuda")

    def prepare(self) -> None:
        for side in self._sides:
            _ = side.workload
        self.compile_ahead(self.shapes, self._likely_configs)

    def receive(self, value: ShapeDiff) -> None:
        Store().save(value)

    def _likely_configs(self, shape: Shape) -> Wanted:
        bounds = []
        for side in self._sides:
            with side.in_use():
                bounds.append(first_call(side.workload, shape, self.backend))
        old, new = bounds
        if old is None or new is None:
            return
        record = Store().load(problem_of(old))
        for winner in old.domain.find_all(result.config for result in record.results[:1]):
            yield old, [winner]
            if (narrowed := self._narrowed(new, TunedCall(old, winner, record))) is not new:
                yield narrowed, [*narrowed.domain.points()]

    def _run(
        self, side: LoadedVersion, shape: Shape, choose: Callable[[BoundCall], TunedCall]
    ) -> tuple[Run, list[Observed]]:
        observed: list[Observed] = []

        def choose_and_observe(bound: BoundCall) -> TunedCall:
            """Before the workload's own launch, after which a clamp in place would do nothing."""
            observed.append(self._observe(call := choose(bound)))
            return call

        with side.in_use():
            return run_calls(side.workload, shape, self.backend, choose_and_observe), observed

    def examine(self, shape: Shape) -> ShapeDiff:
        old, new = self._sides
        run, before = self._run(old, shape, self.tuned if self.target is None else stored_or_start)
        blank = ShapeDiff(
            **self.labels(shape, run.calls[-1].bound.tunable.name),
            old=_side(old, before),
            new=Side(new.name),
        )
        try:
            return self._compare(shape, run, before, blank)
        except DeviceLost:
            raise
        except TuningError as error:
            outputs = "differ" if isinstance(error, WrongResult) else "unchecked"
            return structs.replace(blank, failure=str(error), outputs=outputs)

    def _observe(self, call: TunedCall) -> Observed:
        if self.target is None:
            return observe(call)
        return Observed(call, [each.figures for each in launches_of(call)], {}, ())

    def _compare(
        self, shape: Shape, run: Run, before: list[Observed], blank: ShapeDiff
    ) -> ShapeDiff:
        new, notes, old_calls = self._sides[1], list[str](), iter(run.calls)
        new_run, after = self._run(
            new, shape, lambda b: self._choose(b, next(old_calls, None), notes)
        )
        found = structs.replace(blank, new=_side(new, after), notes=notes)
        tuned = {launch.kernel for launch in (*found.old.launches, *found.new.launches)}
        if untuned := sorted((run.launched | new_run.launched) - tuned):
            notes.append(f"outside any tuned call, and so left out: {', '.join(untuned)}")
        if self.target is not None:
            notes += map(provenance_of, run.calls)
            return found
        # Where calls were fused or split, only the last ones' results correspond.
        is_paired = len(before) == len(after)
        pairs = [*zip(before, after, strict=True)] if is_paired else [(before[-1], after[-1])]
        with new.in_use():
            compared = [each for pair in pairs for each in compare_outputs(*pair).items()]
        notes += dict.fromkeys(doubt for each in (*before, *after) for doubt in each.doubts)
        if faults := [f"{name} {fault}" for name, fault in compared if fault]:
            return structs.replace(found, outputs="differ", failure="; ".join(faults))
        if not compared:
            notes.append("no output could be compared: none is checked, or all are zeros or NaN")
        calls = [on_same_memory(*pair) for pair in pairs] if is_paired else new_run.calls
        times = self._time(run.calls, calls)
        return structs.replace(
            found,
            old=structs.replace(found.old, samples=times.arms[0].samples),
            new=structs.replace(found.new, samples=times.arms[1].samples),
            outputs="agree" if compared else "unchecked",
            gain=times.gain("new", "old"),
        )

    def _choose(self, bound: BoundCall, old: TunedCall | None, notes: list[str]) -> TunedCall:
        """The new side's config for a call."""
        if self.target is not None:
            point = bound.domain.find(old.point.data) if old else None
            return stored_or_start(bound) if point is None else TunedCall(bound, point)
        if (narrowed := self._narrowed(bound, old)) is not bound:
            try:
                call = self._tuned_or_wrong(narrowed)
            except (DeviceLost, WrongResult):
                raise
            except TuningError:  # Others may still run, as smaller tiles do if it needs more LDS.
                if "too_large" not in _statuses(bound):
                    raise
            else:
                count = narrowed.domain.size
                notes.append(
                    f"the new side tried the old one's {count} fastest configs, and no more"
                )
                return call
        return self._tuned_or_wrong(bound)

    def _narrowed(self, bound: BoundCall, old: TunedCall | None) -> BoundCall:
        space = bound.domain.outline()
        if old is None or old.record is None or old.bound.domain.outline() != space:
            return bound
        if self.options["budget"] or Store().load(problem_of(bound)).result_for(space):
            return bound
        configs = [old.point.data, *old.record.fastest_configs()]
        narrowed = among(bound, configs)
        return bound if narrowed.domain.size >= bound.domain.size else narrowed

    def _tuned_or_wrong(self, bound: BoundCall) -> TunedCall:
        try:
            return self.tuned(bound)
        except TuningError as error:
            if not isinstance(error, DeviceLost) and "wrong" in _statuses(bound):
                raise WrongResult(error) from None
            raise

    def _time(self, old: Sequence[TunedCall], new: Sequence[TunedCall]) -> Comparison:
        """A side's sample is of all its calls. Both get the old side's timer."""
        with modules_hidden(self._contested), ExitStack() as stack:
            arms, benches = {}, []
            for name, side, calls in zip(("old", "new"), self._sides, (old, new), strict=True):
                side.reinstate()
                parts = []
                for call in calls:
                    bench = stack.enter_context(checked(without_check(call.bound), [call.point]))
                    if failure := bench.failure(call.point):
                        raise TuningError(f"{call.point} fails: {failure.reason}")
                    benches.append(bench)
                    parts.append(bench.arms[call.point])
                arms[name] = Arm(
                    partial(_call_all, [part.run for part in parts]),
                    partial(_call_all, [side.reinstate, *(part.prepare for part in parts)]),
                )
            return compare(arms, benches[0].timer)


def _side(version: LoadedVersion, observed: Sequence[Observed]) -> Side:
    configs = [each.call.point.data for each in observed]
    return Side(version.name, configs, [launch for each in observed for launch in each.launches])


def _statuses(bound: BoundCall) -> set[str]:
    return {each.status for each in Store().load(problem_of(bound)).measurements}


def _call_all(functions: Sequence[Callable[[], object]]) -> None:
    for function in functions:
        function()
