"""Starting from what an earlier search found: its winner, or a few of its configs."""

from collections.abc import Iterable
from dataclasses import replace

from autotune.authoring.calls import TunedCall
from autotune.runtime.fallback import start_that_fits
from autotune.search.bench import ROUND_SIZE
from autotune.search.descent import Budget
from autotune.space.list_domain import ListDomain
from autotune.space.values import Data, Point
from autotune.store.records import SHORTLIST, Problem
from autotune.store.store import Store
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.problem import problem_of


def among(bound: BoundCall, configs: Iterable[Data]) -> BoundCall:
    """The call, with only a round's worth of the configs open to it. The first is the incumbent.

    The winner is stored for that list, so an ordinary call still searches the rest of the space.
    """
    points = bound.domain.find_all(configs)[:ROUND_SIZE]
    if not points:
        return bound
    points += [] if bound.baseline is None or bound.is_outside(bound.baseline) else [bound.baseline]
    reasons: dict[Point, str | None] = dict.fromkeys(points)
    domain = ListDomain(reasons, reasons, SHORTLIST, bound.domain.regime)
    return replace(bound, domain=domain, tunable=bound.tunable.with_options(budget=Budget()))


def is_same_call(one: Problem, other: Problem) -> bool:
    """Whatever the GPU, Triton and the kernel's version, which may have other arguments."""
    ours, theirs = (each.operands | each.constants for each in (one, other))
    shared = (name for name in ours.keys() & theirs.keys() if not _is_code(ours[name]))
    is_same_key = (one.kernel, one.key) == (other.kernel, other.key)
    return is_same_key and all(ours[name] == theirs[name] for name in shared)


def _is_code(constant: object) -> bool:
    return isinstance(constant, dict) and "function" in constant


def stored_or_start(bound: BoundCall) -> TunedCall:
    """With no GPU: a winner for this call from any GPU of the architecture, or else the start."""
    problem = problem_of(bound)
    for each in Store().nearest(problem):
        is_alike = each.problem.arch == problem.arch and is_same_call(each.problem, problem)
        if is_alike and each.winner and (point := bound.domain.find(each.winner)):
            return TunedCall(bound, point, each.record())
    return TunedCall(bound, start_that_fits(bound))


def provenance_of(call: TunedCall) -> str:
    """Of what `stored_or_start` gave."""
    if call.record is None:
        is_start = call.point == call.bound.domain.start
        config = "its start config" if is_start else "the first config that fits"
        return f"{call.bound.tunable.name} has no stored winner here, so this is {config}"
    stored = call.record.problem
    return (
        f"the config won on {stored.device}, with Triton {stored.triton} and version "
        f"{stored.version} of {stored.kernel}"
    )
