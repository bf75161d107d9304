"""When a call is served from the store, when it is tuned, and when it gets a fallback."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import triton
from msgspec import structs

from autotune import settings
from autotune.backends.backend import Backend
from autotune.errors import TuningError, advise
from autotune.locks import new_lock
from autotune.runtime import buckets
from autotune.runtime.attributes import timings_of
from autotune.runtime.choice import Choice
from autotune.runtime.fallback import Fallbacks, first_allowed, first_that_fits, first_that_passes
from autotune.runtime.key_warnings import KeyWarnings
from autotune.runtime.lookup import Records, Variant, winner_of
from autotune.runtime.migration import own_or_released, record_for
from autotune.runtime.prediction import Prediction
from autotune.runtime.recheck import can_check_more
from autotune.runtime.uses import note_choice
from autotune.space.values import Point, show
from autotune.store.records import Problem, Record, Result, now
from autotune.store.store import Store
from autotune.tuning.bound_call import BoundCall, bind, point_of
from autotune.tuning.problem import problem_of
from autotune.tuning.search import Search, SearchOptions, forget_inconclusive
from autotune.tuning.tunable import Call, Candidate, Tunable

_MOST_VARIANTS = 64
_PROCESS_BEGAN = now()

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


class Tuner:
    def __init__(self) -> None:
        self._records = Records()
        self._fallbacks = Fallbacks()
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
            return self.answer(bound, how)
        if self._is_suspect(tunable, start := bound.domain.start):
            _refuse_if_wrong(bound, start)
        return Answer(bound.candidate(start))

    def answer(self, bound: BoundCall, how: SearchOptions) -> Answer:
        choice = self.choose(bound, how)
        self._key_warnings.see(bound.call, choice.problem, was_tuned=choice.lookup == "raced")
        if choice.lookup == "raced" and choice.result is not None:
            _announce(bound.tunable, choice.problem, choice.result)
        lasts = choice.result is not None or not bound.backend.is_capturing()
        timings = partial(timings_of, bound, self.record_of(choice))
        return Answer(bound.candidate(choice.point), lasts, choice, timings)

    def record_of(self, choice: Choice) -> Record:
        return self._records.by_id.get(choice.problem.id) or Store().load(choice.problem)

    def _is_suspect(self, tunable: Tunable, point: Point) -> bool:
        """A lone config needs no lookup, unless the store has something against it."""
        return point.text in self._ever_rejected(tunable.name)

    def predict(self, bound: BoundCall) -> Prediction:
        """What a frozen call would try first. Nothing is compiled, launched or stored."""
        problem, store = problem_of(bound), Store()
        record = record_for(bound, problem, store, may_tune=False)
        result = record.result_for(bound.domain.outline())
        if result and (point := winner_of(bound, record, result)):
            return Prediction(bound.candidate(point).config, "hit")
        if (choice := self._fallbacks.choose(bound, problem, store, first_allowed)) is None:
            raise TuningError(f"{problem.kernel}: every config is known to fail for this call")
        return Prediction(bound.candidate(choice.point).config, choice.lookup)

    def choose(self, bound: BoundCall, how: SearchOptions) -> Choice:
        choice = self._choose_in_bucket(bound, how)
        note_choice(choice)
        return choice

    def _choose_in_bucket(self, bound: BoundCall, how: SearchOptions) -> Choice:
        """The first of the bucket's parts whose winner is good at this size, or a new part."""
        choice = self._choose_variant(bound, problem := problem_of(bound), how)
        first = structs.replace(problem, variant=choice.problem.variant)
        doubted = []
        while choice.result is not None and not choice.flaws:
            record = self.record_of(choice)
            if not (configs := buckets.substitutes(bound, record, choice.result, choice.point)):
                break
            gap = buckets.doublings_between(bound, choice.problem, choice.result)
            doubted.append((gap, choice, configs))
            part = buckets.part_of(first, len(doubted) + 1)
            if len(doubted) == buckets.MOST_PARTS or not self._can_serve(bound, part):
                _, nearest, configs = min(doubted, key=lambda each: each[0])
                return replace(nearest, point=first_that_fits(bound, configs) or nearest.point)
            choice = self._choose_variant(bound, part, how)
        return choice

    def _can_serve(self, bound: BoundCall, problem: Problem) -> bool:
        if not _why_not_to_tune(bound.backend):
            return True
        return self._records.look_up(bound, problem, Store(), None, may_tune=False) is not None

    def _choose_variant(self, bound: BoundCall, problem: Problem, how: SearchOptions) -> Choice:
        for _ in range(_MOST_VARIANTS):
            found = self._choose_under(bound, problem, how)
            if isinstance(found, Choice):
                return found
            if found == problem.variant:
                break
            problem = structs.replace(problem, variant=found)
        raise TuningError(
            f"no stored config of {problem.kernel} can serve {show(problem.key)}; "
            "tune it again with AUTOTUNE_RETUNE=1"
        )

    def _choose_under(
        self, bound: BoundCall, problem: Problem, how: SearchOptions
    ) -> Choice | Variant:
        store, records, barred = Store(), self._records, _why_not_to_tune(bound.backend)
        retune = not barred and (how.retune or how.recompile or settings.retune())
        # What another rank has just tuned again is fresh, so that ranks agree.
        stale_until = (how.stale_until or _PROCESS_BEGAN) if retune else None
        found = records.look_up(bound, problem, store, stale_until, may_tune=not barred)
        unchecked = None
        if isinstance(found, Choice) and can_check_more(
            bound.tunable, bound.call, bound.backend, found
        ):
            unchecked, record = found, records.by_id.pop(problem.id)
            if barred:
                return first_that_passes(bound, unchecked, record)
        elif found is not None or barred:
            return found or self._fallbacks.serve(bound, problem, store, str(barred))
        with SEARCHING, store.lock(problem):
            found = records.look_up(bound, problem, store, stale_until, may_tune=True)
            if found is not None and found != unchecked:
                return found  # Another thread or process tuned it while this one waited.
            record = store.load(problem)
            if unchecked is not None:
                forget_inconclusive(record, unchecked.flaws)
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
    failure = own_or_released(problem, Store()).rejected().get(point.text)
    if failure is not None and failure.status == "wrong":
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
