"""One search on the device, begun from what the store knows and saved as it goes."""

import datetime
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

from autotune.errors import TuningError, warn
from autotune.runtime.bench import KernelBench
from autotune.runtime.offer import Offer
from autotune.runtime.options import Options
from autotune.search.bench import Outcome, Status
from autotune.search.descent import DEFAULT_CONFIGS, Budget, Descent, Round, descend
from autotune.search.verdict import judge, spread
from autotune.space.domain import Listing
from autotune.space.keys import WARM_STARTS
from autotune.space.values import Point, canonical, show
from autotune.store.records import Comparison, Data, Measurement, Record, Result, Step
from autotune.store.store import Store
from autotune.targets import INTERPRETER

INTERPRETED_CONFIGS = 8
"""The interpreter's times say nothing about a GPU, so a long search there would be wasted."""


@dataclass(frozen=True)
class Effort:
    """How the command line wants a search run."""

    retune: bool = False
    recompile: bool = False
    on_round: Callable[[Round], None] = lambda step: None


class Race:
    def __init__(
        self, offer: Offer, options: Options, store: Store, record: Record, effort: Effort
    ) -> None:
        self._offer = offer
        self._domain = offer.domain
        self._options = options
        self._store = store
        self._record = record
        self._effort = effort
        killer = store.last_killer(record.problem)
        # Where nothing has ever run, the fault may have been the machine's: try everything again.
        trusted = not effort.retune and (record.results or record.fastest_configs())
        self._past = record if trusted else Record(record.problem)
        if killer is not None:
            warn(f"{offer.subject.name}: skipping {show(killer)}, during which the last run died")
            death = Measurement(killer, "aborted", "the process died during its first launch")
            record.measurements = [*(m for m in record.measurements if m.config != killer), death]
            self._save()
        # Even then, what can kill this process stays out, until a retune.
        deaths = [m for m in record.measurements if m.status in ("aborted", "timeout")]
        if not trusted:
            self._past.measurements = [m for m in deaths if m.config == killer or not effort.retune]
        self._measured = {canonical(m.config): m for m in self._past.measurements}
        self._earlier_spaces = [result.space for result in self._past.results]

    def run(self) -> Result:
        """Search, and store the result as the newest."""
        kept = next((r for r in self._past.results if self._domain.find(r.config)), None)
        incumbent = self._domain.find(kept.config) if kept else None
        if kept and incumbent and incumbent.data == kept.config and not self._has_news(incumbent):
            result = replace(kept, space=self._domain.outline())
        else:
            result = self._search(incumbent)
        self._record.adopt(result)
        self._save()
        return result

    def _has_news(self, incumbent: Point) -> bool:
        if self._found(self._past.fastest_configs(unsettled=True)):
            return True
        others = (point for point in self._domain.around(incumbent) if point != incumbent)
        return any(not self._is_old(point) for point in self._domain.allowed(others))

    def _is_old(self, point: Point) -> bool:
        past = self._measured.get(point.text)
        if past is None:
            return any(self._domain.was_in(space, point) for space in self._earlier_spaces)
        if past.same_as is not None:
            return self._domain.find(past.same_as) is not None
        return past.status != "launch_error"  # That may have been a passing lack of memory.

    def _search(self, incumbent: Point | None) -> Result:
        began = time.monotonic()
        bench = KernelBench(
            self._offer,
            self._options,
            self._effort.recompile,
            lambda point: self._store.launching(self._record.problem, point.data),
        )
        # The start config is in every search, however old; but not if it is known to crash.
        bench.exclude(
            {
                point: Outcome(cast(Status, m.status), m.reason)
                for m in self._past.measurements
                if m.status in ("aborted", "timeout")
                and (point := self._domain.find(m.config))
                and point.data == m.config
            }
        )

        def on_round(step: Round, outcomes: Mapping[Point, Outcome]) -> None:
            self._note(bench, outcomes, settled=False)
            self._save()
            self._effort.on_round(step)

        with bench.open():
            try:
                descent = descend(
                    self._domain,
                    bench,
                    self._budget(),
                    start=incumbent,
                    warm=self._warm_starts(incumbent),
                    is_old=self._is_old,
                    on_round=on_round,
                )
            except TuningError as error:
                raise type(error)(f"{self._offer.subject.name}: {error}") from None
        self._note(bench, descent.outcomes, settled=True)
        return self._result(bench, descent, time.monotonic() - began)

    def _budget(self) -> Budget:
        budget = self._options.budget
        if budget is None and isinstance(self._domain, Listing) and self._options.space is None:
            return Budget()
        if budget is None:
            interpreted = self._offer.target is INTERPRETER
            budget = Budget(INTERPRETED_CONFIGS if interpreted else DEFAULT_CONFIGS)
        if budget.configs is None or self._past.results:
            return budget
        # A killed search has spent part of its budget, and must still race the best that it saw.
        least = min(budget.configs, WARM_STARTS + 1)
        return replace(budget, configs=max(budget.configs - len(self._measured), least))

    def _warm_starts(self, incumbent: Point | None) -> list[Point]:
        if incumbent is not None:
            # It has beaten all that was measured, but for what a killed run measured since.
            return self._found(self._past.fastest_configs(unsettled=True))[:WARM_STARTS]
        if self._budget() == Budget() and not self._measured:
            return []  # Everything will be tried anyway.
        if own := self._found(self._past.fastest_configs()):
            return own[:WARM_STARTS]
        return self._found(self._store.nearest_winners(self._record.problem))[:WARM_STARTS]

    def _found(self, configs: Iterable[Data]) -> list[Point]:
        points = (self._domain.find(config) for config in configs)
        return list(dict.fromkeys(point for point in points if point is not None))

    def _note(self, bench: KernelBench, outcomes: Mapping[Point, Outcome], settled: bool) -> None:
        earlier = self._record.measurements
        measurements = {
            canonical(m.config): replace(m, settled=m.settled or settled) for m in earlier
        }
        for point, outcome in outcomes.items():
            outcome = bench.failure(point) or outcome
            twin = bench.same_as(point)
            times = [round(sample, 3) or sample for sample in outcome.samples]
            measurements[point.text] = Measurement(
                point.data,
                outcome.status,
                outcome.reason,
                times,
                twin.data if twin else None,
                settled,
            )
        self._record.measurements = list(measurements.values())

    def _save(self) -> None:
        try:
            self._store.save(self._record)
        except OSError as error:
            warn(f"results are not being stored in {self._store.root}: {error.strerror}")

    def _result(self, bench: KernelBench, descent: Descent, seconds: float) -> Result:
        best, start = descent.best, descent.outcomes[descent.start]
        failures = {point: bench.failure(point) for point in descent.outcomes}
        wrong = [(p, f.reason) for p, f in failures.items() if f and f.status == "wrong"]
        notes = bench.trials.doubts(best)
        if wrong:
            notes.append(
                f"{len(wrong)} wrong config(s) rejected; with {wrong[0][0]}, {wrong[0][1]}"
            )
        notes += [f"{knob} never changed the code" for knob in bench.builder.inert_knobs()]
        return Result(
            config=best.data,
            sizes=self._offer.call.sizes(self._options.key),
            us=statistics.median(descent.samples),
            spread=spread(descent.samples),
            start=descent.start.data,
            gain=comparison("start", descent.outcomes[best], start) if start.ok else None,
            tried=len(descent.outcomes),
            seconds=round(seconds, 2),
            date=now(),
            notes=notes,
            trajectory=[
                Step(r.name, r.tried, r.best.data if r.best else None, r.time, r.adopted)
                for r in descent.rounds
            ],
            space=self._domain.outline(),
            specialisation=bench.builder.builds[best].trace.specialisation,
        )


def comparison(name: str, ours: Outcome, baseline: Outcome) -> Comparison:
    verdict = judge(ours.samples, baseline.samples)
    return Comparison(name, baseline.time, verdict.speedup, verdict.noise, verdict.word)


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
