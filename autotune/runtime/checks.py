"""Checking a config before it serves a call that is unlike those on which it has passed.

A stored winner was checked on one call. A later call may come after an edit that the problem's
identity does not show, take another path through the kernel, have a size of another kind, or have
data that tells more. A prediction was checked on no call of its problem. Nothing is timed here.

A call is reduced to its *traits*: what about it could bring out a fault, such as a size that a tile
does not divide. A check is due only for a trait that the config has not met, so checks are few.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from msgspec import structs

from autotune import settings
from autotune.checking.checker import NAN, flaw_of
from autotune.errors import TuningError, advise, without_advice
from autotune.runtime.lookup import Choice, ProcessCache
from autotune.space.values import QUORUM, Point, canonical, cdiv, tile_of
from autotune.store.records import CRASHES, EMPTY, Measurement, Problem
from autotune.store.store import Store
from autotune.tuning.bench import KernelBench, Trials
from autotune.tuning.builder import Builder
from autotune.tuning.call import BoundCall, problem_of
from autotune.tuning.search import flattened
from autotune.tuning.tunable import Call

MOST_STAND_INS = 32
"""How many other configs are considered where one fails."""
_MOST_LAUNCHES = 4
"""How many different launches at the tuned sizes are checked. A seed makes each one different."""
_ALIGNMENT = 16

Traits = set[Hashable]


def check_choice(
    bound: BoundCall, choice: Choice, store: Store, cached: ProcessCache, may_tune: bool
) -> Choice | Problem:
    """Return the choice if it passes, or else a config that does, or else a variant to tune."""
    options = bound.options
    has_checks = options.check is not False and bound.backend.runs
    is_trusted = options.trusts_baseline and choice.point == bound.baseline
    if not has_checks or is_trusted or (choice.result is None and options.reference is None):
        return choice
    with suppress(torch.OutOfMemoryError):  # A server may have left no room for a check.
        return _CallCheck(bound, choice, store, cached, may_tune).run()
    return replace(choice, is_provisional=True) if options.named_knobs else choice


def check_again(bound: BoundCall, choice: Choice, store: Store, cached: ProcessCache) -> None:
    """Ban a winner that fails on this call's data, which no trait describes."""
    check = _CallCheck(bound, choice, store, cached, may_tune=False)
    passes, _ = check.launch(choice.point, isolate=False)
    if not passes:
        check.ban_winner()


@dataclass
class _Evidence:
    """What this process has seen of one config, with one set of constexprs."""

    passed: Traits = field(default_factory=set)
    failed: Traits = field(default_factory=set)
    inconclusive: Traits = field(default_factory=set)
    flaws: dict[str, str] = field(default_factory=dict)
    """What was wrong with the data on which the `inconclusive` traits passed."""
    launches: set[str] = field(default_factory=set)
    """The digests of its first few launches at the tuned sizes. Each counts as a trait."""

    def add_pass(self, traits: Traits, flaws: dict[str, str]) -> None:
        (self.inconclusive if flaws else self.passed).update(traits)
        self.flaws = flaws or self.flaws


@dataclass
class _CallCheck:
    bound: BoundCall
    choice: Choice
    store: Store
    cached: ProcessCache
    may_tune: bool

    def run(self) -> Choice | Problem:
        choice = self.choice
        if checked := self._check(choice.point):
            return checked
        if self.bound.options.trusts_baseline and self.bound.baseline:
            self.ban_winner()
            return Choice(self.bound.baseline, choice.problem, "untuned", choice.record)
        separately = problem_of(self.bound, variant=self._digests(choice.point)[1])
        # At the sizes where it won, only a change of code can fail it, and that changes times too.
        if self.may_tune and self._is_at_tuned_sizes:
            return separately
        failure = self._bench.failure(choice.point)
        what = "the stored winner" if choice.result else "the untimed pick"
        fault = f"{self.bound.tunable.name}: {what} {choice.point} fails for this call"
        fault += f" ({failure.reason})" if failure else ""
        if stand_in := next(filter(None, map(self._check, self._stand_ins())), None):
            if failure:  # Otherwise an earlier call has said so.
                advise(f"{fault}; using {stand_in.point}")
            return stand_in
        if self.may_tune:
            return separately
        raise TuningError(f"{fault}, and so do the configs that could stand in")

    def ban_winner(self) -> None:
        """Store that the winner has failed beside the baseline, so that it serves no other call."""
        point, problem = self.choice.point, self.choice.problem
        if (failure := self._bench.failure(point)) and failure.status in ("wrong", *CRASHES):
            reason = self.bound.call.redacted(failure.reason)
            banned = Measurement(point.data, failure.status, reason)
            self.choice.record.add([banned])
            if not settings.frozen():
                with self.store.editing(problem) as record:
                    record.add([banned])

    def _check(self, point: Point) -> Choice | None:
        """Return the choice of `point`, or None if it fails. It is launched only if in doubt."""
        bound, choice = self.bound, replace(self.choice, point=point)
        code, launch = self._digests(point)
        kind_of_call = structs.replace(problem_of(bound), key={}).id
        evidence = self.cached.evidence.setdefault((kind_of_call, point.text, code), _Evidence())
        if self._is_at_tuned_sizes and len(evidence.launches) < _MOST_LAUNCHES:
            evidence.launches.add(launch)
        traits: Traits = _size_traits(bound, point) if bound.options.has_reference else {code}
        traits |= {launch} & evidence.launches
        if not (new := traits - evidence.passed):
            return replace(choice, flaws={})
        if self._is_covered_by_search(point, code, launch, new):
            evidence.add_pass(traits, choice.flaws)
            return choice
        if new & evidence.failed:
            return None
        if new <= evidence.inconclusive and not can_check_more(bound, point, evidence.flaws):
            return replace(choice, flaws=evidence.flaws)
        if not bound.can_check:
            return replace(choice, is_provisional=True)
        passes, flaws = self.launch(point, isolate=bool(bound.options.named_knobs))
        if not passes:
            evidence.failed |= new
            return None
        evidence.add_pass(traits, flaws)
        if choice.result is not None and not (flaws or choice.flaws):
            # With the check in the store, the next process need not repeat it.
            digests = [code] if point.data == choice.result.config else []
            digests += [launch] if self._is_at_tuned_sizes else []
            if not set(digests).issubset(choice.result.checked or ()):
                self.store.note_checked(choice.problem, choice.result, digests)
        return replace(choice, flaws=flaws)

    def _is_covered_by_search(self, point: Point, code: str, launch: str, new: Traits) -> bool:
        """Whether the search, or a check that was stored with it, has covered this call."""
        bound, choice = self.bound, self.choice
        if choice.was_tuned and point == choice.point:
            return True
        stored = (choice.result and choice.result.checked) or ()
        # Where nothing is tuned, a vote is worth its compiles only if the code has changed.
        is_code_enough = not (self.may_tune or bound.options.has_reference or launch in new)
        is_covered = launch in stored or (is_code_enough and code in stored)
        return is_covered and not can_check_more(bound, point, choice.flaws)

    def launch(self, point: Point, isolate: bool) -> tuple[bool, dict[str, str]]:
        """Return whether a point passes on this call's data, and what makes that inconclusive."""
        bench, others = self._bench, []
        if not self.bound.options.has_reference:
            others = list(dict.fromkeys([self.choice.point, *self._stand_ins()]))
        with bench.open(isolate):
            bench.check(voters := [point, *_fewest_voters(others, against=point)])
            if any(map(bench.failure, voters)) or bench.trials.doubts(point):
                bench.check(others)  # A few voters do not settle a disagreement.
            failure = bench.failure(point)
            if failure and failure.status not in ("wrong", "duplicate"):
                return False, {}
            flaws = bench.trials.flaws(bench.builder.builds[point])
        # Where the inputs hold NaN, as a server's dummy ones may, right configs can fail too.
        is_garbage = any(flaws.get(name) == NAN for name in self.bound.call.tensors)
        return is_garbage or not bench.failure(bench.original(point)), flaws

    def _stand_ins(self) -> list[Point]:
        """Return the runners-up, and then the configs near the start."""
        bound, record = self.bound, self.choice.record
        timed = filter(None, map(bound.find, record.runners_up()))
        near = bound.domain.allowed(bound.domain.around(bound.domain.start))
        skipped = {self.choice.point.text, *record.rejected()}
        others = (point for point in itertools.chain(timed, near) if point.text not in skipped)
        return list(dict.fromkeys(itertools.islice(others, MOST_STAND_INS)))

    def _digests(self, point: Point) -> tuple[str, str]:
        """Return digests of the code that a point runs, and of its launches' grids and numbers."""
        return Builder(self.bound).trace(point).digests(self.bound, point)

    @cached_property
    def _bench(self) -> KernelBench:
        return KernelBench(_without_hooks(self.bound))

    @cached_property
    def _is_at_tuned_sizes(self) -> bool:
        return self.choice.result is not None and self.choice.result.sizes == self.bound.sizes


def _without_hooks(bound: BoundCall) -> BoundCall:
    """The tuner's hooks belong to searches, so a call that is only served runs without them."""
    with without_advice():
        return replace(bound, tunable=bound.tunable.with_options(pre_hook=None, post_hook=None))


def _fewest_voters(points: Sequence[Point], against: Point) -> list[Point]:
    """Return enough voters to outvote one config: the fastest and slowest of the other tiles."""
    by_tile = {canonical(tile_of(point.data)): point for point in reversed(points)}
    by_tile.pop(canonical(tile_of(against.data)), None)
    tiles = list(by_tile.values())
    voters = dict.fromkeys([*tiles[:1], *tiles[-1:], *points])
    return [point for point in voters if point != against][: QUORUM - 1]


def _size_traits(bound: BoundCall, point: Point) -> Traits:
    """Say of each size whether each tile divides it, and how many tiles it takes."""
    tiles = [value for value in tile_of(point.data).values() if type(value) is int and value > 1]
    splits = {one * other for one, other in itertools.combinations(tiles, 2)}
    traits: Traits = {"any call"}
    for name, size in flattened(bound.sizes):
        if type(size) is int:
            traits |= {(name, "remainder", step) for step in splits if size % step}
            traits |= {(name, "divides", step, size % step == 0) for step in (*tiles, _ALIGNMENT)}
            traits |= {(name, "takes", step, (cdiv(size, step) - 1).bit_length()) for step in tiles}
            traits.add((name, "is one", size == 1))
    return traits


def can_check_more(bound: BoundCall, point: Point, flaws: Mapping[str, str]) -> bool:
    """Whether this call's data lacks one of an earlier check's flaws, and has no new one."""
    if not flaws or not bound.can_check or not inputs_may_be_better(bound.call, flaws):
        return False
    with (trials := Trials(_without_hooks(bound))).open():
        flawed = {*_remaining(bound.call, flaws), *trials.flaws(Builder(bound).trace(point))}
    return flawed < flaws.keys()


def inputs_may_be_better(call: Call, flaws: Mapping[str, str]) -> bool:
    """The part of `can_check_more` that takes no launch."""
    remaining = _remaining(call, flaws)
    is_still_empty = remaining.keys() == flaws.keys() & call.tensors and EMPTY in remaining.values()
    return remaining.keys() != flaws.keys() and not is_still_empty


def _remaining(call: Call, flaws: Mapping[str, str]) -> dict[str, str]:
    """Return the flaws that this call has in the inputs which were flawed before."""
    inputs = ((name, flaw_of(call.tensors[name])) for name in flaws if name in call.tensors)
    return {name: flaw for name, flaw in inputs if flaw}
