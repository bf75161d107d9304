"""One problem's search, begun from what the store knows and saved as it goes.

Stored records as what the model learns from.

What a problem's earlier searches mean for the next one.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from msgspec import structs

from autotune.checking.checker import NAN
from autotune.device.compile import POOL
from autotune.device.triton_api import also_tritons
from autotune.errors import DeviceLost, TuningError, warn
from autotune.search.bench import ROUND_SIZE, Example, Experience, Figures, Outcome
from autotune.search.descent import Budget, Descent, Round, descend
from autotune.search.features import Slowdown, slowdowns
from autotune.search.model import NEAREST, Ranker
from autotune.search.verdict import spread
from autotune.space.keys import WARM_STARTS, is_number
from autotune.space.values import Data, Point, canonical, show
from autotune.store.records import (
    CRASHES,
    DIED,
    EMPTY,
    TWICE,
    Measurement,
    Problem,
    Record,
    Result,
    Summary,
    now,
)
from autotune.store.store import Store, winners_of
from autotune.tuning.bench import KernelBench
from autotune.tuning.builder import ProgramCounter
from autotune.tuning.call import BoundCall


def unspent_budget(bound: BoundCall, record: Record) -> Budget | None:
    """What a given budget leaves after a record's searches, if there is more to try with it."""
    if (budget := bound.options.budget) is None or not record.results:
        return None
    configs = budget.configs and budget.configs - len(record.measurements)
    seconds = budget.seconds and budget.seconds - sum(each.seconds for each in record.results)
    if any(left is not None and left <= 0 for left in (configs, seconds)):
        return None
    domain, measured = bound.domain, {canonical(each.config) for each in record.measurements}
    centre = domain.find(record.results[0].config) or domain.start
    is_spent = all(point.text in measured for point in domain.allowed(domain.around(centre)))
    return None if is_spent else Budget(configs, seconds)


def lapsed(bound: BoundCall, record: Record) -> list[Measurement]:
    """The configs that were outvoted by others which this call no longer has."""
    return [] if bound.options.reference else record.lapsed(bound.find)


class History:
    def __init__(self, bound: BoundCall, record: Record, just_died: Data | None) -> None:
        """It takes the failures that deserve another try out of the record."""
        again = [*lapsed(bound, record), *(m for m in record.measurements if m.may_be_chance)]
        again = [m for m in again if m.config != just_died]
        record.measurements = [m for m in record.measurements if m not in again]
        self.retried = {point: m for m in again if (point := bound.find(m.config))}
        self._bound = bound
        self._domain = domain = bound.domain
        self.unspent = unspent_budget(bound, record)
        self.latest = record.results[0] if record.results else None
        winners = (r.config for r in record.results[:1] if not record.is_outside(r.config))
        self.incumbent = next((domain.find(c) for c in winners if not record.is_rejected(c)), None)
        self.timed = domain.find_all(record.fastest_configs())
        """The allowed points that have a time, fastest first."""
        self._results = list(record.results)
        # Where nothing has ever run, the fault may have been the machine's: try again what is safe.
        has_run = bool(record.results or record.fastest_configs())
        self.measured = {
            canonical(m.config): m for m in record.measurements if has_run or m.status in CRASHES
        }

    def is_old(self, point: Point) -> bool:
        """Whether an earlier search has dealt with a point, if only by passing it over."""
        if point in self.retried:
            return False
        past = self.measured.get(point.text)
        if past is None:
            passed_over = (self._domain.was_in(result.space, point) for result in self._results)
            return self.unspent is None and any(passed_over)
        if past.same_as is not None:
            return self._domain.find(past.same_as) is not None
        return past.status != "launch_error"  # That may have been a passing lack of memory.

    def contenders(self) -> list[Point]:
        """The timed points that the incumbent has not beaten, such as a killed search's."""
        if self.latest is None or self.incumbent is None:
            return self.timed
        won = [result.space for result in self._results if result.config == self.latest.config]
        return [p for p in self.timed if not any(self._domain.was_in(space, p) for space in won)]

    def is_still_best(self) -> bool:
        """Whether the latest winner is allowed, and no other allowed point is new to it."""
        if self.latest is None or self.incumbent is None or self.retried:
            return False
        if (baseline := self._bound.baseline) and baseline.data != self.latest.baseline:
            return False
        others = self._domain.allowed(self._domain.around(self.incumbent))
        unchanged = self.incumbent.data == self.latest.config
        return unchanged and not self.contenders() and all(map(self.is_old, others))

    def rejected(self) -> dict[Point, Outcome]:
        """The allowed points, or the baseline, that are known to crash, hang or be wrong."""
        failures = [m for m in self.measured.values() if m.status in (*CRASHES, "wrong")]
        found = ((self._bound.find(m.config), m) for m in failures)
        return {
            point: Outcome(m.status, m.reason)
            for point, m in found
            if point is not None and point.data == m.config
        }


RESCALED = 24
"""How many of the fastest configs are judged at another size. Each needs its grid counted."""


def experience_of(
    problem: Problem, sizes: Mapping[str, Any], measurements: Iterable[Measurement] = ()
) -> Experience:
    """`sizes` are one call's, as `Result.sizes` holds them."""
    keyed = {name: sizes.get(name, value) for name, value in problem.key.items()}
    facts = dict(_flattened(problem.constants | keyed))
    numbers = {name: value for name, value in facts.items() if is_number(value) and value > 0}
    labels = {name: canonical(value) for name, value in facts.items() if name not in numbers}
    labels |= {f"{name}'s layout": layout for name, layout in problem.operands.items()}
    for name in ("code", "regime", "device", "triton", "timer"):
        labels[f"the {name}"] = str(getattr(problem, name))
    examples = [
        Example(each.config, each.time or math.inf, each.figures)
        for each in measurements
        if each.same_as is None and not each.is_outside
    ]
    return Experience(numbers, labels, problem.cu_count, sorted(examples, key=lambda e: e.us))


def stored_experience(summaries: Sequence[Summary], problem: Problem) -> list[Experience]:
    """Of the first few records that have timings. Those of an empty batch say nothing."""
    # Another regime's configs lack axes that `problem` has, and mislead the model about them.
    same_regime = [each for each in summaries if each.problem.regime == problem.regime]
    records = (record for summary in same_regime or summaries if (record := summary.record()))
    useful = (
        record
        for record in records
        if any(each.us for each in record.measurements) and not _was_empty(record)
    )
    return [
        experience_of(
            each.problem, each.results[0].sizes if each.results else {}, each.measurements
        )
        for each in islice(useful, NEAREST)
    ]


def rescaled(
    bound: BoundCall, here: Experience, known: Experience
) -> list[tuple[Example, Slowdown]]:
    """The fastest examples that this call allows, with their slowdowns, in their order for it."""
    timed = (each for each in known.examples if math.isfinite(each.us))
    found = ((each, bound.domain.find(each.config)) for each in timed)
    allowed = list(islice(((each, point) for each, point in found if point), RESCALED))
    examples, counts = [each for each, _ in allowed], ProgramCounter(bound)([p for _, p in allowed])
    moved = [e._replace(figures=Figures(n)) for e, n in zip(examples, counts, strict=True)]
    before, after = replace(known, examples=examples), replace(here, examples=moved)
    pairs = zip(examples, slowdowns(bound.domain.axes, before, after), strict=True)
    return sorted(pairs, key=lambda pair: pair[0].us * pair[1].likely)


def _was_empty(record: Record) -> bool:
    return any(EMPTY in (result.flaws or {}).values() for result in record.results)


def _flattened(facts: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A tensor in the key gives a size for each of its dimensions."""
    for name, value in facts.items():
        if isinstance(value, list):
            yield from _flattened({f"{name}[{index}]": item for index, item in enumerate(value)})
        else:
            yield name, value


@dataclass(frozen=True)
class SearchOptions:
    """How the caller wants a search run."""

    retune: bool = False
    recompile: bool = False
    on_round: Callable[[Round], None] = lambda step: None
    stale_until: str | None = None
    """A retune keeps results from after this date. By default it is when the process began."""


def forget_inconclusive(record: Record, flaws: Mapping[str, str]) -> None:
    """Drop what a search on inconclusive data found, other than configs that did fail on it."""
    kept = CRASHES if NAN in flaws.values() else (*CRASHES, "wrong")
    record.measurements = [each for each in record.measurements if each.status in kept]
    record.results = []


class Search:
    def __init__(self, bound: BoundCall, store: Store, record: Record, how: SearchOptions) -> None:
        """The caller holds the record's lock."""
        self._bound, self._store, self._record, self._how = bound, store, record, how
        self._domain, self._options = bound.domain, bound.options
        past = Record(record.problem) if how.retune else record
        if (crashed := store.crashed_config(record.problem)) is not None:
            known = next((m for m in record.measurements if m.config == crashed), None)
            is_sure = known is not None and known.status == "aborted"
            for each in (record, past):
                each.add([Measurement(crashed, "aborted", DIED + TWICE if is_sure else DIED)])
            store.save(record)
            store.clear_crash(record.problem)
            warn(f"{record.kernel}: skipping {show(crashed)}, during which the last run died")
        self._history = History(bound, past, crashed)
        self._past = past.measurements

    def run(self) -> None:
        """Search, and store the result as the newest."""
        if (latest := self._history.latest) and self._history.is_still_best():
            self._record.adopt(structs.replace(latest, space=self._domain.outline()))
        else:
            self._record.adopt(self._search())
        self._store.save(self._record)

    def _search(self) -> Result:
        began, history, options = time.monotonic(), self._history, self._options
        if self._bound.backend.compiles:
            POOL.start()
        bench = KernelBench(self._bound, self._how.recompile, self._launching)
        bench.exclude(history.rejected())  # Else the start would be launched, however old.

        def on_sweep(outcomes: Mapping[Point, Outcome]) -> None:
            self._note(bench, outcomes)
            self._store.save(self._record)

        is_suspect = any(failure.reason == DIED for failure in history.retried.values())
        with bench.open(options.isolate, is_suspect):
            _ = bench.timer  # It takes a while to make, which passes while the workers start.
            for point, too_many in self._bound.unlaunchable().items():
                bench.trials.hooks.tell_failure(self._bound.candidate(point), too_many)
            voters = self._voters() if options.reference is None and options.check else []
            bench.check(voters)
            try:
                descent = descend(
                    self._domain,
                    bench,
                    self._budget(),
                    start=history.incumbent,
                    baseline=self._bound.baseline,
                    warm=self._warm_starts(),
                    ranker=None if options.tries_all else self._ranker(bench),
                    may_stop_early=options.budget is None,
                    proposed=self._domain.proposed,
                    is_old=history.is_old,
                    on_sweep=on_sweep,
                    on_round=self._how.on_round,
                )
            except TuningError as error:
                named = type(error)(f"{self._record.kernel}: {error}")
                raise also_tritons(named, bench.errors()) from None
            outvoted = {p: f for p in voters if (f := bench.failure(p)) and f.status == "wrong"}
            self._note(bench, outvoted | descent.outcomes)
            return self._result(bench, descent, began)

    @contextmanager
    def _launching(self, point: Point) -> Iterator[None]:
        try:
            with self._store.launching(self._record.problem, point.data):
                yield
        except DeviceLost:  # Unlike a death, this leaves no doubt about its cause.
            self._record.add([Measurement(point.data, "aborted", "it broke the GPU's context")])
            self._store.save(self._record)
            raise

    def _voters(self) -> list[Point]:
        """Configs that were timed before vote on the new ones. A list votes before any timing."""
        history, domain = self._history, self._domain
        earlier = [*filter(None, [history.incumbent]), *history.timed]
        if not self._options.tries_all:
            return earlier[:ROUND_SIZE]
        return [*earlier, *(p for p in domain.allowed(domain.points()) if not history.is_old(p))]

    def _budget(self) -> Budget:
        default = self._bound.backend.default_configs if self._options.space else None
        budget = self._options.budget or Budget(default)
        if self._continued and (unspent := self._history.unspent):
            # The incumbent is timed again, and counts as one of this search's configs.
            return replace(unspent, configs=unspent.configs and unspent.configs + 1)
        if budget.configs is None or self._history.latest:
            return budget
        # A killed search has spent part of its budget, and must still time the best that it saw.
        least = min(budget.configs, WARM_STARTS + 1)
        return replace(budget, configs=max(budget.configs - len(self._history.measured), least))

    @cached_property
    def _continued(self) -> Result | None:
        """The stored search that this one goes on from, with a larger budget."""
        if self._history.unspent is None:
            return None
        return self._record.result_for(self._domain.outline(), self._bound.baseline_data)

    @cached_property
    def _others(self) -> list[Summary]:
        """With `retune`, this problem's earlier winner is the first of them."""
        return self._store.nearest(self._record.problem)

    def _ranker(self, bench: KernelBench) -> Ranker:
        problem = self._record.problem
        own = experience_of(problem, self._bound.sizes, self._past)
        others = stored_experience([s for s in self._others if s.problem != problem], problem)
        return Ranker(self._domain, own, others, bench.count_programs)

    def _warm_starts(self) -> list[Point]:
        """The baseline's neighbourhood is searched too, if the space holds a point like it."""
        baseline = self._domain.find_all(filter(None, [self._bound.baseline_data]))
        baseline = [point for point in baseline if not self._history.is_old(point)]
        baseline += self._history.retried
        if self._history.timed:
            return [*baseline, *self._history.contenders()[:WARM_STARTS]]
        if self._options.tries_all:
            return []
        winners = self._domain.find_all(winners_of(self._others))[:WARM_STARTS]
        starts = [point for point in self._domain.starts if not self._history.is_old(point)]
        return [*baseline, *winners, *starts]

    def _note(self, bench: KernelBench, outcomes: Mapping[Point, Outcome]) -> None:
        def measurement(point: Point) -> Measurement:
            outcome = bench.failure(point) or outcomes[point]
            found = Measurement(
                point.data,
                outcome.status,
                self._bound.call.redacted(outcome.reason),
                [float(f"{sample:.6g}") for sample in outcome.samples],
                outcome.same_as.data if outcome.same_as else None,
                outcomes[point].figures,
                self._bound.is_outside(point),
            )
            is_again = found.may_be_chance and point in self._history.retried
            return structs.replace(found, reason=found.reason + TWICE) if is_again else found

        # Later votes may have cleared a config that was never timed.
        cleared = [p.data for p in outcomes if not outcomes[p].ok and not bench.failure(p)]
        self._record.add(map(measurement, outcomes))
        self._record.measurements = [
            m for m in self._record.measurements if m.config not in cleared
        ]

    def _result(self, bench: KernelBench, descent: Descent, began: float) -> Result:
        best, builds = descent.best, bench.builder.builds
        failures = {point: bench.failure(point) for point in descent.outcomes}
        wrong = [(p, f.reason) for p, f in failures.items() if f and f.status == "wrong"]
        notes = bench.trials.doubts(best)
        if wrong:
            notes.append(
                f"{len(wrong)} wrong config(s) rejected; with {wrong[0][0]}, {wrong[0][1]}"
            )
        baseline, earlier = self._bound.baseline, self._continued
        failure = bench.failure(baseline) if baseline else None
        if has_failed := failure is not None and failure.same_as is None:
            notes.append(f"the baseline, {baseline}, fails: {failure and failure.reason}")
        versions = {
            "torch": torch.__version__,
            "HIP": torch.version.hip,
            "CUDA": torch.version.cuda,
        }
        return Result(
            config=best.data,
            sizes=self._bound.sizes,
            us=descent.outcomes[best].time,
            spread=spread(descent.outcomes[best].samples),
            start=descent.start.data,
            gain=descent.gain,
            tried=len(self._record.measurements if earlier else descent.outcomes),
            flaws=bench.trials.flaws(builds[best]),
            seconds=round(time.monotonic() - began + (earlier.seconds if earlier else 0), 2),
            date=now(),
            notes=[*map(self._bound.call.redacted, notes)],
            inert_knobs=bench.builder.inert_knobs(),
            trajectory=[*(earlier.trajectory if earlier else ()), *descent.rounds],
            space=self._domain.outline(),
            specialisation=builds[best].trace.specialisation,
            kernels=sorted({*bench.builder.fingerprints(), *((earlier and earlier.kernels) or ())}),
            software={name: str(version) for name, version in versions.items() if version},
            baseline=self._bound.baseline_data,
            against="baseline" if baseline and not has_failed else "start",
            checked=[*builds[best].trace.digests(self._bound, best)],
        )
