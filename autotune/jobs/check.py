"""The job of `autotune check`, which makes a search's checks, and times and stores nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import field, structs

from autotune.errors import InputError
from autotune.inputs.rows import Shape
from autotune.jobs.calls import StopWorkload, TunedCall, result_fields, run_calls
from autotune.jobs.results import ShapeResult
from autotune.jobs.rivals import DIFFERS, rival_faults
from autotune.jobs.workload import WorkloadJob
from autotune.search.bench import ROUND_SIZE, Outcome
from autotune.space.domain import SCAN_LIMIT, Domain, ListDomain
from autotune.space.values import Data, Point
from autotune.tuning.bench import KernelBench
from autotune.tuning.call import BoundCall, with_config

SAMPLE = 64


class Checked(ShapeResult, frozen=True, kw_only=True):
    judge: str = "nothing"
    passed: list[Data] = field(default_factory=list)
    failures: list[tuple[Data, str]] = field(default_factory=list)
    skipped: int = 0
    """How many configs are too large for the GPU, or refuse the call with an assertion."""


def awkward_shapes(shapes: Sequence[Shape]) -> list[Shape]:
    """Move each size alone: past a tile, past it but aligned, and to 1. A 1 may be a flag."""
    near = [
        replace(shape, sizes=shape.sizes | {name: other})
        for shape in shapes
        for name, size in shape.sizes.items()
        for other in ((size + 1, size + 16, 1) if size > 1 else ())
    ]
    return [*{shape.text: shape for shape in near if shape not in shapes}.values()]


@dataclass
class CheckJob(WorkloadJob[Shape, list[Checked]]):
    given: Sequence[Shape]
    """Any other shape may be refused, by the workload or by every config."""
    limit: int | None
    seed: int

    def run(self, item: Shape) -> list[Checked]:
        found: list[Checked] = []
        try:
            run = run_calls(self.workload, item, self.backend, partial(self._check, item, found))
        except InputError as refusal:
            if item in self.given:
                raise
            return [*found, Checked(**result_fields(self, item, ""), notes=[f"refused: {refusal}"])]
        if not run.rivals or run.calls[0].bound.options.has_reference:
            return found
        # A rival finds a fault that the configs share. They have agreed, so one stands for all.
        (checked,), faults = found, rival_faults(run.rivals, run.calls[0].bound, run.calls[0].point)
        notes = {name: f"{name} {fault}" for name, fault in faults.items()}
        agreeing = [name for name in run.rivals if name not in faults]
        if not agreeing and (wrong := [name for name in faults if DIFFERS in faults[name]]):
            failures = checked.failures + [(config, notes[wrong[0]]) for config in checked.passed]
            return [structs.replace(checked, judge=wrong[0], passed=[], failures=failures)]
        judge = ", ".join(agreeing) or checked.judge
        return [structs.replace(checked, judge=judge, notes=[*checked.notes, *notes.values()])]

    def _check(self, shape: Shape, found: list[Checked], whole: BoundCall) -> TunedCall:
        """Add a call's result to `found`, and return a right config for the workload to go on."""
        bound, options = with_config(whole, self.options.config), whole.options
        points = sample_of(bound.domain, self.limit, self.seed)
        needs_voters = len(points) < ROUND_SIZE and not options.has_reference
        voters = sample_of(whole.domain, ROUND_SIZE, self.seed) if needs_voters else []
        # These sizes invite illegal accesses, so even the interpreter's launches are isolated.
        with KernelBench(bound).open(is_suspect=options.isolate) as bench:
            bench.check([*dict.fromkeys(points + voters)])
            failed = {point: failure for point in points if (failure := _failure(bench, point))}
            right = [point for point in bench.arms if not _failure(bench, point)]
            flaws = bench.trials.flaws(bench.builder.builds[right[0]]) if right else {}
        if not right and shape not in self.given and all(map(self._never_ran, failed.values())):
            raise InputError(failed[points[0]].reason)
        passed = [point.data for point in points if point not in failed]
        faults = [point for point in failed if not (passed and _is_refusal(failed[point]))]
        is_judged = bench.trials.checker.judged and (options.has_reference or len(bench.arms) > 1)
        checked = Checked(
            **result_fields(self, shape, bound.tunable.name),
            judge=("reference" if options.has_reference else "vote") if is_judged else "nothing",
            passed=passed,
            failures=[(point.data, failed[point].reason) for point in faults],
            skipped=len(failed) - len(faults),
            notes=[f"{name} {flaw}, which may hide a fault" for name, flaw in flaws.items()],
        )
        found.append(checked)
        if not right:
            raise StopWorkload
        return TunedCall(bound, right[0])

    def _never_ran(self, failure: Outcome) -> bool:
        """The interpreter raises at the launch what a compiler would raise before it."""
        has_raised = not self.backend.compiles and re.match(r"\w+Error", failure.reason)
        return bool(has_raised) or failure.status == "compile_error" or _is_refusal(failure)


def sample_of(domain: Domain, limit: int | None, seed: int) -> list[Point]:
    """Return the start, and then other allowed points in an order that the seed fixes."""
    is_list = isinstance(domain, ListDomain)
    # The walk from the start adds what the draws miss of a small or a sparse space.
    drawn = [*domain.sample(SCAN_LIMIT, seed), *domain.around(domain.start)]
    # A config that breaks a rule of thumb seldom fits, and may take minutes to compile.
    others = sorted(domain.allowed(drawn), key=domain.broken_preferences)
    return [*dict.fromkeys([domain.start, *others])][: limit or (None if is_list else SAMPLE)]


def _failure(bench: KernelBench, point: Point) -> Outcome | None:
    """A search keeps a config on which the vote cannot decide. A check must not pass it."""
    if failure := bench.failure(original := bench.original(point)):
        return failure
    for name, doubt in bench.trials.checker.doubts(original).items():
        return Outcome("wrong", f"{name}: {doubt}; give a reference, or leave it out of check=")
    return None


def _is_refusal(failure: Outcome) -> bool:
    is_asserted = failure.reason.startswith(("AssertionError", "CompileTimeAssertionFailure"))
    return is_asserted or failure.status == "too_large"
