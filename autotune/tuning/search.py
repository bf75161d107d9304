"""One problem's search, begun from what the store knows and saved as it goes.

`search` joins the descent (`search.descent`) to a kernel's bench and to the problem's record.
`History` says what the record's earlier searches leave to do. The last part of the file turns
records into the experience from which the descent's ranker learns.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from msgspec import structs

from autotune.checking.checker import NAN
from autotune.device.triton_api import as_triton_error
from autotune.errors import DeviceLost, TuningError, warn
from autotune.search.bench import ROUND_SIZE, Example, Experience, Figures, Outcome
from autotune.search.descent import Budget, Descent, Round, descend
from autotune.search.features import Slowdown, slowdowns
from autotune.search.ranking import NEAREST, Ranker
from autotune.search.verdict import spread
from autotune.space.values import WARM_STARTS, Data, Point, canonical, encode, is_number, show
from autotune.store.records import (
    CRASHES,
    DIED,
    EMPTY,
    TWICE,
    Measurement,
    Problem,
    Record,
    RecordSummary,
    SearchResult,
    now,
)
from autotune.store.store import Store, winners_of
from autotune.tuning.bench import KernelBench
from autotune.tuning.call import BoundCall
from autotune.tuning.rehearsal import ProgramCounter

RESCALED = 24
"""How many of the fastest configs are judged at another size. Each needs its grid counted."""
_SOFTWARE = {"torch": torch.__version__, "HIP": torch.version.hip, "CUDA": torch.version.cuda}


def search(
    bound: BoundCall,
    store: Store,
    record: Record,
    retune: bool = False,
    recompile: bool = False,
    on_round: Callable[[Round], None] = lambda step: None,
) -> SearchResult:
    """Tune a call, and store the result as its record's newest. The caller holds the record's lock.

    Args:
        retune: Ignore what the record holds, and so try its failures again.
        recompile: Bypass Triton's cache of binaries.
    """
    past = Record(record.problem) if retune else record
    if (crashed := store.crashed_config(record.problem)) is not None:
        is_again = any(tried.config == crashed for tried in record.with_status("aborted"))
        death = Measurement(crashed, "aborted", DIED + TWICE if is_again else DIED)
        record.add([death])
        past.add([death])
        store.save(record)
        store.clear_crash(record.problem)
        warn(f"{record.kernel}: skipping {show(crashed)}, during which the last run died")
    history = History(bound, past, crashed)
    if history.latest is not None and history.is_still_best():
        result = structs.replace(history.latest, space=bound.domain.outline())
    else:
        result = _StoredSearch(bound, store, record, history).run(recompile, on_round)
    record.adopt(result)
    store.save(record)
    return result


class _StoredSearch:
    def __init__(self, bound: BoundCall, store: Store, record: Record, history: "History") -> None:
        self._bound, self._store, self._record, self._history = bound, store, record, history
        self._domain, self._options = bound.domain, bound.options
        self._continued = None
        """The stored search that this one goes on from, with a larger budget."""
        if history.unspent is not None:
            self._continued = record.result_for(bound.domain.outline(), bound.baseline_data)

    def run(self, recompile: bool, on_round: Callable[[Round], None]) -> SearchResult:
        began, history, options = time.monotonic(), self._history, self._options
        if self._bound.backend.compiles:
            self._bound.backend.compile_pool.start()
        bench = KernelBench(self._bound, recompile, self._launching, options.budget is None)
        bench.failed |= history.rejected()  # Else the start would be launched, however old.

        def on_sweep(outcomes: Mapping[Point, Outcome]) -> None:
            self._record_outcomes(bench, outcomes)
            self._store.save(self._record)

        is_suspect = any(failure.reason == DIED for failure in history.retried.values())
        with bench.open(options.isolate, is_suspect):
            _ = bench.timer  # It takes a while to make, which passes while the workers start.
            for point, too_many in self._bound.unlaunchable().items():
                bench.trials.tell_failure(self._bound.candidate(point), too_many)
            voters = self._voters() if options.check and not options.has_reference else []
            voters += self._single_moves()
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
                    on_round=on_round,
                )
            except TuningError as error:
                named = type(error)(f"{self._record.kernel}: {error}")
                raise as_triton_error(named, bench.errors()) from None
            finally:  # What was compiled ahead in vain may take a core for another minute.
                self._bound.backend.compile_pool.cancel()
            self._record_outcomes(bench, _failed_among(bench, voters, "wrong") | descent.outcomes)
            return self._result(bench, descent, began)

    @contextmanager
    def _launching(self, point: Point) -> Iterator[None]:
        """Surround a config's first launch, so that the next search knows if it was fatal."""
        try:
            with self._store.launching(self._record.problem, point.data):
                yield
        except DeviceLost:  # Unlike a death, this leaves no doubt about its cause.
            self._record.add([Measurement(point.data, "aborted", "it broke the GPU's context")])
            self._store.save(self._record)
            raise

    def _voters(self) -> list[Point]:
        """Return the configs to check before any timing: earlier ones, and all of a list."""
        history, domain = self._history, self._domain
        earlier = [*filter(None, [history.incumbent]), *history.timed]
        if not self._options.tries_all:
            return earlier[:ROUND_SIZE]
        return [*earlier, *history.new_among(domain.allowed(domain.points()))]

    def _single_moves(self) -> list[Point]:
        """Return the baseline with each named knob moved alone, to learn if the program minds.

        Half of the knob's value is always among the moves, since a larger tile may hide that the
        grid was worked out from it.
        """
        moves = []
        for name in self._options.named_knobs:
            own = self._bound.baseline
            assert own is not None
            half = [own[name] // 2] if type(own[name]) is int and own[name] > 1 else []
            moves += [Point({**own, name: value}) for value in (*half, *self._domain.axes[name])]
        return moves

    def _budget(self) -> Budget:
        limit, usual = self._options.limit, self._bound.backend.default_configs
        default = min(limit.configs or usual, usual) if self._options.space else None
        budget = self._options.budget or Budget(default, limit.seconds)
        if self._continued and (unspent := self._history.unspent):
            # The incumbent is timed again, and counts as one of this search's configs.
            return replace(unspent, configs=unspent.configs and unspent.configs + 1)
        if budget.configs is None or self._history.latest:
            return budget
        # A killed search has spent part of its budget, and must still time the best that it saw.
        least = min(budget.configs, WARM_STARTS + 1)
        return replace(budget, configs=max(budget.configs - len(self._history.measured), least))

    @cached_property
    def _nearest(self) -> list[RecordSummary]:
        """The kernel's records, the most similar first. In a retune, that is this problem's own."""
        return self._store.nearest(self._record.problem)

    def _ranker(self, bench: KernelBench) -> Ranker:
        problem = self._record.problem
        own = experience_of(problem, self._bound.sizes, self._history.measurements)
        others = [summary for summary in self._nearest if summary.problem != problem]
        return Ranker(self._domain, own, stored_experience(others, problem), bench.count_programs)

    def _warm_starts(self) -> list[Point]:
        """Return the points that are tried first, beside the start."""
        domain, history = self._domain, self._history
        # The baseline's neighbourhood is searched too, if the space holds a point like it.
        like_baseline = domain.find_all(filter(None, [self._bound.baseline_data]))
        moves = domain.find_all(move.data for move in self._single_moves())
        first = [*history.new_among([*like_baseline, *moves]), *history.retried]
        if history.timed:
            return [*first, *history.contenders()[:WARM_STARTS]]
        if self._options.tries_all:
            return []
        winners = domain.find_all(winners_of(self._nearest))[:WARM_STARTS]
        return [*first, *winners, *history.new_among(domain.starts)]

    def _record_outcomes(self, bench: KernelBench, outcomes: Mapping[Point, Outcome]) -> None:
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

        record = self._record
        record.add(map(measurement, outcomes))
        # Later votes may have cleared a config that was outvoted, and so was never timed.
        failed = (point for point, outcome in outcomes.items() if not outcome.ok)
        cleared = [point.data for point in failed if not bench.failure(point)]
        record.measurements = [kept for kept in record.measurements if kept.config not in cleared]

    def _result(self, bench: KernelBench, descent: Descent, began: float) -> SearchResult:
        best, builds = descent.best, bench.builder.builds
        notes = bench.trials.doubts(best)
        for status, text in ("wrong", "wrong config(s) rejected"), ("pruned", "config(s) given up"):
            if failed := _failed_among(bench, descent.outcomes, status):
                point, outcome = next(iter(failed.items()))
                notes.append(f"{len(failed)} {text}; with {point}, {outcome.reason}")
        baseline, earlier = self._bound.baseline, self._continued
        failure = bench.failure(baseline) if baseline else None
        if has_failed := failure is not None and failure.same_as is None:
            notes.append(f"the baseline, {baseline}, fails: {failure and failure.reason}")
        kernels = {kernel for build in builds.values() for kernel in build.fingerprints}
        return SearchResult(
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
            notes=[self._bound.call.redacted(note) for note in notes],
            inert_knobs=bench.builder.inert_knobs(),
            trajectory=[*(earlier.trajectory if earlier else ()), *descent.rounds],
            space=self._domain.outline(),
            specialisation=builds[best].specialisation,
            kernels=sorted(kernels.union((earlier and earlier.kernels) or ())),
            software={name: str(version) for name, version in _SOFTWARE.items() if version},
            baseline=self._bound.baseline_data,
            against="baseline" if baseline and not has_failed else "start",
            checked=list(builds[best].digests(self._bound, best)),
            buckets={
                name: bucket if isinstance(bucket, str) else encode(sorted(bucket))
                for name, bucket in self._options.buckets.items()
                if not callable(bucket)
            },
        )


def _failed_among(bench: KernelBench, points: Iterable[Point], status: str) -> dict[Point, Outcome]:
    return {
        point: failure
        for point in points
        if (failure := bench.failure(point)) and failure.status == status
    }


class History:
    """What a record's earlier searches mean for the next one."""

    def __init__(self, bound: BoundCall, record: Record, just_died: Data | None) -> None:
        """The failures that deserve another try are taken out of the record."""
        self._bound, self._domain = bound, bound.domain
        by_chance = [tried for tried in record.measurements if tried.may_be_chance]
        again = [tried for tried in lapsed(bound, record) + by_chance if tried.config != just_died]
        self.retried = {point: tried for tried in again if (point := bound.find(tried.config))}
        record.measurements = [tried for tried in record.measurements if tried not in again]
        self.measurements = record.measurements
        self.unspent = unspent_budget(bound, record)
        self._results = list(record.results)
        self.latest = latest = record.results[0] if record.results else None
        self.incumbent = None
        if latest and not (record.is_outside(latest.config) or record.is_rejected(latest.config)):
            self.incumbent = bound.domain.find(latest.config)
        self.timed = bound.domain.find_all(record.fastest_configs())
        """The allowed points that have a time, fastest first."""
        # Where nothing has ever run, the fault may have been the machine's: try again what is safe.
        has_run = record.results or record.fastest_configs()
        settled = record.measurements if has_run else record.with_status(*CRASHES)
        self.measured = {canonical(tried.config): tried for tried in settled}

    def is_old(self, point: Point) -> bool:
        """Whether an earlier search has dealt with a point, if only by passing it over."""
        if point in self.retried:
            return False
        past = self.measured.get(point.text)
        if past is None or past.status == "pruned":
            return self.unspent is None and self._was_open_to(self._results, point)
        if past.same_as is not None:
            return self._domain.find(past.same_as) is not None
        return past.status != "launch_error"  # That may have been a passing lack of memory.

    def new_among(self, points: Iterable[Point]) -> list[Point]:
        return [point for point in points if not self.is_old(point)]

    def contenders(self) -> list[Point]:
        """Return the timed points that the incumbent has not beaten, such as a killed search's."""
        if self.latest is None or self.incumbent is None:
            return self.timed
        won = [result for result in self._results if result.config == self.latest.config]
        return [point for point in self.timed if not self._was_open_to(won, point)]

    def _was_open_to(self, results: Iterable[SearchResult], point: Point) -> bool:
        return any(self._domain.was_in(result.space, point) for result in results)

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
        """Return the allowed points, or the baseline, that are known to crash, hang or be wrong."""
        return {
            point: Outcome(tried.status, tried.reason)
            for tried in self.measured.values()
            if tried.status in ("wrong", *CRASHES)
            and (point := self._bound.find(tried.config)) is not None
            and point.data == tried.config
        }


def unspent_budget(bound: BoundCall, record: Record) -> Budget | None:
    """Return what the user's budget leaves after a record's searches, if there is more to try."""
    if (budget := bound.options.budget) is None or not record.results:
        return None
    tried = [past for past in record.measurements if past.status != "pruned"]
    configs = budget.configs and budget.configs - len(tried)
    seconds = budget.seconds and budget.seconds - sum(result.seconds for result in record.results)
    if any(left is not None and left <= 0 for left in (configs, seconds)):
        return None
    domain, measured = bound.domain, {canonical(past.config) for past in tried}
    centre = domain.find(record.results[0].config) or domain.start
    is_spent = all(point.text in measured for point in domain.allowed(domain.around(centre)))
    return None if is_spent else Budget(configs, seconds)


def lapsed(bound: BoundCall, record: Record) -> list[Measurement]:
    """Return the configs that were outvoted by others which this call no longer has."""
    return [] if bound.options.reference else record.lapsed(bound.find)


def forget_inconclusive(record: Record, flaws: Mapping[str, str]) -> None:
    """Drop what a search on inconclusive data found, other than configs that did fail on it."""
    kept = CRASHES if NAN in flaws.values() else (*CRASHES, "wrong")
    record.measurements = record.with_status(*kept)
    record.results = []


def experience_of(
    problem: Problem, sizes: Mapping[str, Any], measurements: Iterable[Measurement] = ()
) -> Experience:
    """Describe one call of a problem to the ranker. `sizes` are like `SearchResult.sizes`."""
    keyed = {name: sizes.get(name, value) for name, value in problem.key.items()}
    facts = dict(flattened(problem.constants | keyed))
    numbers = {name: value for name, value in facts.items() if is_number(value) and value > 0}
    labels = {name: canonical(value) for name, value in facts.items() if name not in numbers}
    labels |= {f"{name}'s layout": layout for name, layout in problem.operands.items()}
    for name in ("code", "regime", "device", "triton", "timer"):
        labels[f"the {name}"] = str(getattr(problem, name))
    examples = [
        Example(tried.config, tried.time or math.inf, tried.figures)
        for tried in measurements
        if tried.same_as is None and not tried.is_outside
    ]
    examples.sort(key=lambda example: example.us)
    return Experience(numbers, labels, problem.cu_count, examples)


def stored_experience(summaries: Sequence[RecordSummary], problem: Problem) -> list[Experience]:
    """Return the experience of the first few records that have useful timings."""
    # Another regime's configs lack axes that `problem` has, and mislead the ranker about them.
    same_regime = [summary for summary in summaries if summary.problem.regime == problem.regime]
    records = (record for summary in same_regime or summaries if (record := summary.record()))
    found = []
    for record in islice(filter(_has_useful_timings, records), NEAREST):
        sizes = record.results[0].sizes if record.results else {}
        found.append(experience_of(record.problem, sizes, record.measurements))
    return found


def _has_useful_timings(record: Record) -> bool:
    was_empty = any(EMPTY in (result.flaws or {}).values() for result in record.results)
    return not was_empty and any(tried.us for tried in record.measurements)


def rescaled(
    bound: BoundCall, here: Experience, known: Experience
) -> list[tuple[Example, Slowdown]]:
    """Return the fastest known examples with their slowdowns at this call's size, best first."""
    timed = (example for example in known.examples if math.isfinite(example.us))
    found = ((example, point) for example in timed if (point := bound.domain.find(example.config)))
    allowed = list(islice(found, RESCALED))
    examples = [example for example, _ in allowed]
    counts = ProgramCounter(bound)([point for _, point in allowed])
    moved = [
        example._replace(figures=Figures(programs))
        for example, programs in zip(examples, counts, strict=True)
    ]
    before, after = replace(known, examples=examples), replace(here, examples=moved)
    pairs = zip(examples, slowdowns(bound.domain.axes, before, after), strict=True)
    return sorted(pairs, key=lambda pair: pair[0].us * pair[1].likely)


def flattened(facts: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each value by name. A tensor's shape gives a value for each of its dimensions."""
    for name, value in facts.items():
        if isinstance(value, list):
            yield from flattened({f"{name}[{index}]": item for index, item in enumerate(value)})
        else:
            yield name, value
