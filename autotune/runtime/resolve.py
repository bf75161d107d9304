"""When a call is served from the store, when it is tuned, and when it gets a fallback.

Warnings, once for each argument, of a key that is too coarse or too fine for the calls seen.

Telling `autotune verify` what served a call, and why its key missed.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

import triton
from msgspec import structs

from autotune import settings
from autotune.device.backend import Backend
from autotune.errors import TuningError, advise, without_advice
from autotune.programs import new_lock
from autotune.runtime import lookup
from autotune.runtime import lookup as buckets
from autotune.runtime.attributes import timings_of
from autotune.runtime.checks import Checks, can_check_more
from autotune.runtime.lookup import (
    Choice,
    Fallbacks,
    Pick,
    Prediction,
    Records,
    Variant,
    choice_from,
    first_allowed,
    first_that_fits,
    record_for,
)
from autotune.space.keys import is_number
from autotune.space.values import Point, canonical, show
from autotune.store.misses import Use, note_use, why_missed
from autotune.store.records import Problem, Record, Result
from autotune.store.store import Store
from autotune.tuning.call import BoundCall, bind, point_of
from autotune.tuning.problem import problem_of
from autotune.tuning.search import Search, SearchOptions, forget_inconclusive, lapsed
from autotune.tuning.tunable import Call, Candidate, Tunable


def note_choice(choice: Choice) -> None:
    if settings.usage_log():  # Finding the reason reads all of the kernel's records.
        problem, reason = choice.problem, None if choice.lookup == "hit" else _reason(choice)
        note_use(
            Use(
                problem.kernel,
                problem.key,
                problem.device,
                choice.lookup,
                choice.point.data,
                reason,
            )
        )


def _reason(choice: Choice) -> str:
    problem, store = choice.problem, Store()
    stored = store.summaries(problem.kernel)
    if choice.lookup != "raced" or choice.result is None:
        return why_missed(problem, stored)
    # The store now holds the search that the miss led to.
    if settings.retune():
        return "AUTOTUNE_RETUNE is set"
    if sum(not result.is_shortlist for result in store.load(problem).results) > 1:
        return "its space, list of configs or baseline has changed"
    if [step.name for step in choice.result.trajectory].count("final") > 1:
        return "its budget has grown"
    return why_missed(problem, [each for each in stored if each.problem != problem])


WIDE_RANGE = 8
"""Sizes this many times apart seldom share a best config."""
MANY_VALUES = 24
"""More values of one key than powers of two would give."""


class KeyWarnings:
    def __init__(self) -> None:
        self._ranges: dict[tuple[str, str], tuple[float, float]] = {}
        self._tuned: defaultdict[str, set[str]] = defaultdict(set)
        self._reported: set[str] = set()

    def see(self, call: Call, problem: Problem, was_tuned: bool) -> None:
        self._see_sizes(call, problem)
        for name, value in problem.key.items() if was_tuned else ():
            self._tuned[name].add(canonical(value))
            if len(self._tuned[name]) > MANY_VALUES and name not in self._reported:
                self._reported.add(name)
                advise(
                    f"{problem.kernel} has been tuned for more than {MANY_VALUES} values of "
                    f"{name}; buckets={{{name!r}: 'pow2'}} would bound that"
                )

    def _see_sizes(self, call: Call, problem: Problem) -> None:
        tensors = call.tensors.values()
        # What matches no tensor's extent is a seed, an offset or a stride.
        extents = {size for tensor in tensors for size in (*tensor.shape, tensor.numel())}
        for name, value in call.named.items():
            if name in problem.key or name in self._reported or "stride" in name.lower():
                continue
            if not is_number(value) or value < 1 or value not in extents:
                continue
            low, high = self._ranges.get((problem.id, name), (value, value))
            low, high = self._ranges[problem.id, name] = min(low, value), max(high, value)
            if high >= WIDE_RANGE * low:
                self._reported.add(name)
                advise(
                    f"{problem.kernel}: {name} ranges from {low} to {high} but is not in key, so "
                    f"one config serves all those sizes; add it, with buckets={{{name!r}: 'pow2'}} "
                    "to bound retuning"
                )


_MOST_VARIANTS = 64

# One search at a time: two would share the GPU and spoil each other's times.
SEARCHING = new_lock()


@dataclass(frozen=True)
class Answer:
    candidate: Candidate
    lasts: bool = True
    """Whether later calls like this one can keep it."""
    choice: Choice | None = None
    """None where there was nothing to choose from."""
    timings: Callable[[], dict[triton.Config, list[float]]] = dict
    bound: BoundCall | None = None
    is_follower: bool = False
    """Whether an earlier call with the same key decided it."""

    def without_arguments(self) -> "Answer":
        """It can be kept without keeping the call's tensors alive."""
        bound = self.bound and replace(self.bound, call=self.bound.tunable.call((), {}))
        return replace(self, timings=dict, bound=bound, is_follower=True)


@dataclass(frozen=True)
class _Policy:
    """What choosing a config may involve."""

    how: SearchOptions
    barred: str | None
    """Why nothing may be timed, if that is so."""
    only_predicts: bool = False
    """Whether nothing may be compiled or launched either."""

    @property
    def pick(self) -> Pick:
        return first_allowed if self.only_predicts else first_that_fits


class Tuner:
    def __init__(self) -> None:
        self._records = Records()
        self._fallbacks = Fallbacks()
        self._checks = Checks()
        self._key_warnings = KeyWarnings()
        self._ever_rejected = cache(_ever_rejected)

    def serve(self, tunable: Tunable, call: Call, backend: Backend, how: SearchOptions) -> Answer:
        """The config for a program's call."""
        if len(tunable.options.configs) == 1 and tunable.options.baseline is None:
            (config,) = tunable.configs_for(call)
            if not self._is_suspect(tunable, point_of(config)):
                tunable.refuse_tuned_arguments(call)
                return Answer(tunable.candidate(config, backend.target))
        bound = bind(tunable, call, backend)
        if bound.has_choice:
            return self._answer(bound, self.choose(bound, how))
        if self._is_suspect(tunable, start := bound.domain.start):
            _refuse_if_wrong(bound, start)
        return Answer(bound.candidate(start))

    def serve_as_before(self, first: Answer, call: Call, backend: Backend) -> Answer:
        """The config that another call with the same key got, unless it fails for this call."""
        if first.choice is None or first.bound is None:
            return first
        bound, choice = replace(first.bound, call=call, backend=backend), first.choice
        policy = _Policy(SearchOptions(), _why_not_to_tune(backend))
        if choice.result is not None:
            record = self.record_of(choice)
            found = choice_from(bound, record, choice.result, policy.pick, choice.point)
            kept = found if isinstance(found, Choice) else replace(choice, lookup="hit")
            choice = self._checked(bound, kept, policy)
            note_choice(choice)
        return replace(self._answer(bound, choice), is_follower=True)

    def _answer(self, bound: BoundCall, choice: Choice) -> Answer:
        self._key_warnings.see(bound.call, choice.problem, was_tuned=choice.lookup == "raced")
        if choice.lookup == "raced" and choice.result is not None:
            _announce(bound.tunable, choice.problem, choice.result)
        is_provisional = choice.result is None and bound.backend.is_capturing()
        timings = partial(timings_of, bound, self.record_of(choice))
        lasts = not (is_provisional or choice.is_unchecked)
        return Answer(bound.candidate(choice.point), lasts, choice, timings, bound)

    def record_of(self, choice: Choice) -> Record:
        return self._records.by_id.get(choice.problem.id) or Store().load(choice.problem)

    def _is_suspect(self, tunable: Tunable, point: Point) -> bool:
        """A lone config needs no lookup, unless the store has something against it."""
        return point.text in self._ever_rejected(tunable.name)

    def predict(self, bound: BoundCall) -> Prediction:
        """What a frozen call would try first. Nothing is compiled, launched or stored."""
        policy = _Policy(SearchOptions(), "this is a prediction", only_predicts=True)
        choice = self._choose_in_bucket(bound, policy)
        return Prediction(bound.candidate(choice.point).config, choice.lookup)

    def choose(self, bound: BoundCall, how: SearchOptions) -> Choice:
        policy = _Policy(how, _why_not_to_tune(bound.backend))
        note_choice(choice := self._checked(bound, self._choose_in_bucket(bound, policy), policy))
        return choice

    def _checked(self, bound: BoundCall, choice: Choice, policy: _Policy) -> Choice:
        found = self._checks.checked(bound, choice, self.record_of(choice), not policy.barred)
        if isinstance(found, Choice):
            return found
        variant = structs.replace(problem_of(bound), variant=found)
        return self._choose_variant(bound, variant, policy)

    def _choose_in_bucket(self, bound: BoundCall, policy: _Policy) -> Choice:
        """The first of the bucket's parts whose winner is good at this size, or a new part."""
        choice = self._choose_variant(bound, problem := problem_of(bound), policy)
        first = structs.replace(problem, variant=choice.problem.variant)
        doubted = []
        while choice.result is not None and not choice.flaws:
            record = self.record_of(choice)
            if not (configs := buckets.substitutes(bound, record, choice.result, choice.point)):
                break
            gap = buckets.doublings_between(bound, choice.problem, choice.result)
            doubted.append((gap, choice, configs))
            part = buckets.part_of(first, len(doubted) + 1)
            if len(doubted) == buckets.MOST_PARTS or not self._can_serve(bound, part, policy):
                _, nearest, configs = min(doubted, key=lambda each: each[0])
                return replace(nearest, point=policy.pick(bound, configs, ()) or nearest.point)
            choice = self._choose_variant(bound, part, policy)
        return choice

    def _can_serve(self, bound: BoundCall, problem: Problem, policy: _Policy) -> bool:
        if not policy.barred:
            return True
        return self._records.look_up(bound, problem, Store(), None, False, policy.pick) is not None

    def _choose_variant(self, bound: BoundCall, problem: Problem, policy: _Policy) -> Choice:
        choose = self._stored_or_fallback if policy.barred else self._stored_or_tuned
        for _ in range(_MOST_VARIANTS):
            found = choose(bound, problem, policy)
            if isinstance(found, Choice):
                return found
            if found == problem.variant:
                break
            problem = structs.replace(problem, variant=found)
        raise TuningError(
            f"no stored config of {problem.kernel} can serve {show(problem.key)}; "
            "tune it again with AUTOTUNE_RETUNE=1"
        )

    def _stored_or_fallback(
        self, bound: BoundCall, problem: Problem, policy: _Policy
    ) -> Choice | Variant:
        store = Store()
        if found := self._records.look_up(bound, problem, store, None, False, policy.pick):
            return found
        with without_advice() if policy.only_predicts else nullcontext():
            return self._fallbacks.serve(bound, problem, store, str(policy.barred), policy.pick)

    def _stored_or_tuned(
        self, bound: BoundCall, problem: Problem, policy: _Policy
    ) -> Choice | Variant:
        store, records, how = Store(), self._records, policy.how
        retune = how.retune or how.recompile or settings.retune()
        # What another rank has just tuned again is fresh, so that ranks agree.
        stale_until = (how.stale_until or lookup.PROCESS_BEGAN) if retune else None
        found = records.look_up(bound, problem, store, stale_until, may_tune=True)
        inconclusive = None
        if isinstance(found, Choice) and can_check_more(bound, found.point, found.flaws):
            inconclusive = found
            del records.by_id[problem.id]
        elif found is not None:
            return found
        with SEARCHING, store.lock(problem):
            found = records.look_up(bound, problem, store, stale_until, may_tune=True)
            if found is not None and found != inconclusive:
                return found  # Another thread or process tuned it while this one waited.
            record = store.load(problem)
            if inconclusive is not None:
                forget_inconclusive(record, inconclusive.flaws)
            Search(bound, store, record, replace(how, retune=retune)).run()
            records.by_id[problem.id] = record
        found = records.look_up(bound, problem, store, None, may_tune=False)
        assert found is not None
        return replace(found, lookup="raced") if isinstance(found, Choice) else found


def _why_not_to_tune(backend: Backend) -> str | None:
    if settings.frozen():
        return "AUTOTUNE_FROZEN is set"
    return "a graph is being captured" if backend.is_capturing() else None


def _ever_rejected(kernel: str) -> set[str]:
    return {text for summary in Store().summaries(kernel) for text in summary.rejected}


def _refuse_if_wrong(bound: BoundCall, point: Point) -> None:
    problem = problem_of(bound)
    record = record_for(bound, problem, Store(), may_tune=False)
    failure = record.rejected().get(point.text)
    if failure is not None and failure.status == "wrong" and failure not in lapsed(bound, record):
        raise TuningError(
            f"{problem.kernel}: its only config, {point}, is stored as wrong for "
            f"{show(problem.key)} ({failure.reason}); `autotune cache clear` forgets that"
        )


def _announce(tunable: Tunable, problem: Problem, result: Result) -> None:
    # An idle knob is for the space's author to remove, which a bundled kernel's caller cannot do.
    is_bundled = str(tunable.function.__module__).startswith("autotune.kernels")
    for note in result.notes + ([] if is_bundled else result.knob_notes):
        advise(f"{problem.kernel}: {note}")
    if settings.printing():
        gain = result.gain
        verdict = f", {gain.speedup:.2f}x the {result.against}: {gain.verdict}" if gain else ""
        print(
            f"autotune: {problem.kernel} {show(problem.key)} on {problem.device}: tried "
            f"{result.tried} configs in {result.seconds:.1f} s; best config selected: "
            f"{show(result.config)} ({result.us:.1f} us{verdict})"
        )
