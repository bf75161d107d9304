"""One search on the device, begun from what the store knows and saved as it goes."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from msgspec import structs

from autotune.errors import TuningError, warn
from autotune.runtime.bench import KernelBench
from autotune.runtime.device import software_versions
from autotune.runtime.gate import QUORUM
from autotune.runtime.history import History
from autotune.runtime.offer import Offer
from autotune.runtime.options import Options
from autotune.search.bench import Outcome
from autotune.search.descent import DEFAULT_CONFIGS, Budget, Descent, Round, descend
from autotune.search.ranking import Ranker
from autotune.search.verdict import spread
from autotune.space.keys import WARM_STARTS
from autotune.space.values import Point, show
from autotune.store.records import Measurement, Record, Result, now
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
        past = Record(record.problem) if effort.retune else record
        if (killer := store.crashed_config(record.problem)) is not None:
            store.clear_crash(record.problem)
            warn(f"{offer.subject.name}: skipping {show(killer)}, during which the last run died")
            death = Measurement(killer, "aborted", "the process died during its first launch")
            for each in (record, past):
                each.add([death])
            self._save()
        self._history = History(offer.domain, past)

    def run(self) -> None:
        """Search, and store the result as the newest."""
        if (latest := self._history.latest) and self._history.still_stands():
            self._record.adopt(structs.replace(latest, space=self._domain.outline()))
        else:
            self._record.adopt(self._search())
        self._save()

    def _search(self) -> Result:
        began, history = time.monotonic(), self._history
        bench = KernelBench(
            self._offer,
            self._options,
            self._effort.recompile,
            lambda point: self._store.launching(self._record.problem, point.data),
        )
        bench.exclude(history.deadly())  # Else the start would be launched, however old.

        def on_sweep(outcomes: Mapping[Point, Outcome]) -> None:
            self._note(bench, outcomes)
            self._save()

        with bench.open():
            if self._options.reference is None and self._options.check:
                # What was timed before is not raced again, but a newcomer must face its vote.
                bench.hear([*filter(None, [history.incumbent]), *history.timed[:QUORUM]])
            try:
                descent = descend(
                    self._domain,
                    bench,
                    self._budget(),
                    start=history.incumbent,
                    warm=self._warm_starts()[:WARM_STARTS],
                    ranker=None if self._options.is_raced_whole else Ranker(self._domain),
                    is_old=history.is_old,
                    on_sweep=on_sweep,
                    on_round=self._effort.on_round,
                )
            except TuningError as error:
                raise type(error)(f"{self._offer.subject.name}: {error}") from None
        self._note(bench, descent.outcomes)
        return self._result(bench, descent, time.monotonic() - began)

    def _budget(self) -> Budget:
        default = INTERPRETED_CONFIGS if self._offer.target is INTERPRETER else DEFAULT_CONFIGS
        budget = self._options.budget or Budget(default if self._options.space else None)
        if budget.configs is None or self._history.latest:
            return budget
        # A killed search has spent part of its budget, and must still race the best that it saw.
        least = min(budget.configs, WARM_STARTS + 1)
        return replace(budget, configs=max(budget.configs - len(self._history.measured), least))

    def _warm_starts(self) -> list[Point]:
        if self._history.timed:
            return self._history.contenders()
        if self._options.is_raced_whole:
            return []  # Everything will be tried anyway.
        return self._domain.find_all(self._store.nearest_winners(self._record.problem))

    def _note(self, bench: KernelBench, outcomes: Mapping[Point, Outcome]) -> None:
        def measurement(point: Point) -> Measurement:
            outcome = bench.failure(point) or outcomes[point]
            times = [float(f"{sample:.6g}") for sample in outcome.samples]
            same_as = outcome.same_as.data if outcome.same_as else None
            return Measurement(point.data, outcome.status, outcome.reason, times, same_as)

        self._record.add(map(measurement, outcomes))

    def _save(self) -> None:
        self._store.save(self._record)

    def _result(self, bench: KernelBench, descent: Descent, seconds: float) -> Result:
        best = descent.best
        failures = {point: bench.failure(point) for point in descent.outcomes}
        wrong = [(p, f.reason) for p, f in failures.items() if f and f.status == "wrong"]
        notes = bench.trials.doubts(best)
        if wrong:
            notes.append(
                f"{len(wrong)} wrong config(s) rejected; with {wrong[0][0]}, {wrong[0][1]}"
            )
        return Result(
            config=best.data,
            sizes=self._offer.call.sizes(self._options.key),
            us=statistics.median(descent.outcomes[best].samples),
            spread=spread(descent.outcomes[best].samples),
            start=descent.start.data,
            gain=descent.gain,
            tried=len(descent.outcomes),
            seconds=round(seconds, 2),
            date=now(),
            notes=notes,
            inert_knobs=bench.builder.inert_knobs(),
            trajectory=descent.rounds,
            space=self._domain.outline(),
            specialisation=bench.builder.builds[best].trace.specialisation,
            software=software_versions(),
        )
