"""Choosing the config for a call: from the store if it can, by a race if it must."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from msgspec import structs

from autotune import settings
from autotune.errors import TuningError, warn
from autotune.fingerprint import digest
from autotune.runtime.builder import Builder
from autotune.runtime.device import current_target, is_capturing
from autotune.runtime.offer import Offer, make_offer
from autotune.runtime.options import Options
from autotune.runtime.problems import KeyWatch, check_digest, problem_of
from autotune.runtime.race import Effort, Race
from autotune.runtime.subject import Call, Candidate, Subject
from autotune.space.values import Data, Point, show
from autotune.store.records import Problem, Record, Result, now
from autotune.store.store import Store
from autotune.store.usage import Lookup, Use, note_use
from autotune.targets import Target

STAND_INS = 8
"""How many stored configs are compiled for a call before it is raced on its own."""

# One race at a time: two would share the GPU and spoil each other's times.
_RACING = threading.RLock()
_PROCESS_BEGAN = now()


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    point: Point
    problem: Problem
    lookup: Lookup
    result: Result | None = None
    """None for a stopgap, chosen where racing is not allowed."""


class Tuner:
    def __init__(self, subject: Subject, options: Options) -> None:
        options.validate(subject)
        self.subject = subject
        self.options = options
        self._records: dict[str, Record] = {}
        self._key_watch = KeyWatch()

    @cached_property
    def _check(self) -> str:
        return check_digest(self.options)

    def offer(self, call: Call, target: Target | None = None) -> Offer:
        return make_offer(self.subject, self.options, call, target or current_target())

    def serve(self, call: Call) -> tuple[Candidate, bool]:
        """The config for a program's call, and whether such calls can keep it."""
        if len(self.options.configs) == 1:
            self.options.validate_call(self.subject, call)
            return self.subject.candidate(self.options.configs[0], current_target()), True
        offer = self.offer(call)
        domain = offer.domain
        if len([*islice(domain.allowed(domain.around(domain.start)), 2)]) == 1:
            return offer.candidate(domain.start), True
        choice = self.choose(offer, Effort())
        self._key_watch.see(offer, choice.problem, raced=choice.lookup == "raced")
        if choice.lookup == "raced" and choice.result is not None:
            _announce(self.subject, choice.problem, choice.result)
        return choice.candidate, choice.result is not None or not is_capturing()

    def choose(self, offer: Offer, effort: Effort) -> Choice:
        problem = problem_of(offer, self.options, self._check)
        choice = self._resolve(offer, problem, effort)
        if choice is None:
            specialisation = Builder(offer).trace(offer.domain.start).trace.specialisation
            variant = digest([offer.call.sizes(self.options.key), specialisation])
            choice = self._resolve(offer, structs.replace(problem, variant=variant), effort)
        if choice is None:
            raise TuningError(
                f"no stored config of {problem.kernel} can serve {show(problem.key)}; "
                "race again with AUTOTUNE_RETUNE=1"
            )
        note_use(Use(problem.kernel, problem.key, problem.device, choice.lookup, choice.point.data))
        return choice

    def _resolve(self, offer: Offer, problem: Problem, effort: Effort) -> Choice | None:
        """The choice under one stored problem, or None if none of its configs suits this call."""
        store, space, barred = Store(), offer.domain.outline(), _barred_from_racing()
        retune = not barred and (effort.retune or effort.recompile or settings.retune())

        def current_record() -> Record | None:
            """The record, from memory or else from disk, if it needs no race."""
            if not _is_settled(self._records.get(problem.id), space, retune):
                self._records[problem.id] = store.load(problem)
            record = self._records[problem.id]
            return record if _is_settled(record, space, retune) else None

        if record := current_record():
            return _stored(offer, record, "hit")
        if barred:
            return _stopgap(offer, problem, store, barred)
        with _RACING, store.lock(problem):
            if record := current_record():  # Another thread or process raced while this one waited.
                return _stored(offer, record, "hit")
            record = store.load(problem)
            Race(offer, self.options, store, record, replace(effort, retune=retune)).run()
            self._records[problem.id] = record
        return _stored(offer, record, "raced")


def _is_settled(record: Record | None, space: Data, retune: bool) -> bool:
    result = record.result_for(space) if record else None
    # What any process has raced since this one began is fresh, so ranks that retune still agree.
    return result is not None and (not retune or result.date >= _PROCESS_BEGAN)


def _barred_from_racing() -> str | None:
    if settings.frozen():
        return "AUTOTUNE_FROZEN is set"
    return "a graph is being captured" if is_capturing() else None


def _stored(offer: Offer, record: Record, lookup: Lookup) -> Choice | None:
    result = record.result_for(offer.domain.outline())
    assert result is not None
    point = offer.domain.find(result.config)
    build = None if point is None else Builder(offer).trace(point)
    if build is None or build.failure or build.trace.specialisation != result.specialisation:
        point = _first_that_fits(offer, [result.config, *record.runners_up()])
    if point is None:
        return None
    return Choice(offer.candidate(point), point, record.problem, lookup, result)


def _stopgap(offer: Offer, problem: Problem, store: Store, reason: str) -> Choice:
    domain = offer.domain
    untuned = (point.data for point in domain.allowed(domain.around(domain.start)))
    stored = _first_that_fits(offer, store.nearest_winners(problem))
    point = stored or _first_that_fits(offer, untuned) or domain.start
    operands = ", ".join(f"{name}: {layout}" for name, layout in problem.operands.items())
    warn(
        f"{problem.kernel} has no stored winner for {show(problem.key | problem.constants)} "
        f"({operands}) on {problem.device} with Triton {problem.triton} in {store.root}, and "
        f"{reason}; using {'the nearest stored' if stored else 'an untuned'} config, {point}"
    )
    return Choice(offer.candidate(point), point, problem, "nearest" if stored else "untuned")


def _first_that_fits(offer: Offer, configs: Iterable[Data]) -> Point | None:
    """The first config that this call's constraints allow and whose code for it fits the GPU."""
    builder = Builder(offer)
    for config in configs:
        point = offer.domain.find(config)
        if point is not None and builder.build([point])[point].failure is None:
            return point
        if len(builder.builds) >= STAND_INS:
            break
    return None


def _announce(subject: Subject, problem: Problem, result: Result) -> None:
    # An idle knob is for the space's author to remove, which a bundled kernel's caller cannot do.
    is_bundled = str(subject.function.__module__).startswith("autotune.kernels")
    for note in result.notes if is_bundled else result.remarks:
        warn(f"{problem.kernel}: {note}")
    if settings.printing():
        gain = result.gain
        verdict = f", {gain.speedup:.2f}x the start: {gain.verdict}" if gain else ""
        print(
            f"autotune: {problem.kernel} {show(problem.key)} on {problem.device}: tried "
            f"{result.tried} configs in {result.seconds:.1f} s; best config selected: "
            f"{show(result.config)} ({result.us:.1f} us{verdict})"
        )
