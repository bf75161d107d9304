"""The report: one HTML page, with no script and nothing to fetch. All text in it is escaped."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import jinja2

from autotune.campaign.standing import Standing
from autotune.hipblaslt.race import Race
from autotune.report import findings, gemms, standings
from autotune.report.records import provenance
from autotune.search.verdict import Gain, spread
from autotune.space.keys import is_number
from autotune.space.values import changes, show
from autotune.store.records import Record, Result, now
from autotune.terminal import duration, printable

WIDEST_RATIO = 1.5
"""A bar is full at this speed-up, or at its inverse."""


@dataclass(frozen=True)
class Search:
    record: Record
    name: str

    @property
    def anchor(self) -> str:
        return f"s{self.record.problem.id}"

    @property
    def result(self) -> Result:
        return self.record.results[0]

    @property
    def sizes(self) -> str:
        key = self.record.problem.key
        return show({name: self.result.sizes.get(name, key[name]) for name in key})


@dataclass(frozen=True)
class Duel:
    """One row of a table against the library. Times come with their spreads."""

    name: str
    shape: str
    anchor: str | None
    times: dict[str, tuple[float, float | None]]
    gain: Gain | None
    outcome: str
    calls: int | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    title: str
    library: str
    duels: list[Duel]
    savings: str | None = None

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(arm for duel in self.duels for arm in duel.times))

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(duel.gain.verdict for duel in self.duels if duel.gain)

    @property
    def geomean(self) -> float | None:
        speedups = [duel.gain.speedup for duel in self.duels if duel.gain]
        return statistics.geometric_mean(speedups) if speedups else None


def render(records: Sequence[Record], compared: Sequence[Standing], races: Sequence[Race]) -> str:
    finished = sorted((record for record in records if record.results), key=_natural_order)
    names = {problem: standing.name for standing in compared for problem in standing.problems}
    searches = [Search(r, names.get(r.problem.id) or r.results[0].name or "") for r in finished]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "show": show, "reach": _reach}
    return environment.get_template("page.html").render(
        tables=[*_compared(compared, searches), *_tuned(searches, compared)],
        searches=searches,
        unfinished=len(records) - len(finished),
        races=races,
        settings=Counter(map(_setting, searches)),
        date=now()[:10],
        findings=findings,
        gemms=gemms,
        changes=changes,
    )


def _natural_order(record: Record) -> tuple[str, list[float]]:
    return record.problem.kernel, [v for v in record.problem.key.values() if is_number(v)]


def _reach(speedup: float) -> float:
    """Where a speed-up lies on a bar from 0 to 100, with a tie at 50."""
    return round(50 + 50 * max(-1, min(1, math.log(speedup, WIDEST_RATIO))), 1)


def _setting(search: Search) -> tuple[str, str, str]:
    problem, software = search.record.problem, search.result.software or {}
    versions = ", ".join(f"{name} {version}" for name, version in software.items())
    return provenance(problem), versions, problem.timer


def _compared(compared: Sequence[Standing], searches: Sequence[Search]) -> list[Table]:
    anchors = {search.record.problem.id: search.anchor for search in searches}

    def duel(standing: Standing) -> Duel:
        return Duel(
            standing.name,
            f"{gemms.torch_shape(standing.gemm)} {standing.gemm.details}",
            next(filter(None, map(anchors.get, standing.problems)), None),
            {arm.name: (arm.us, spread(arm.samples)) for arm in standing.arms},
            standing.gain("triton"),
            standings.outcome(standing),
            standing.count,
            standing.notes,
        )

    ordered = sorted(compared, key=lambda each: (each.gemm.n, each.name, each.gemm.m, each.gemm.k))
    return [
        Table(
            f"{venue.kernel}: {standings.provenance(venue)}",
            venue.library,
            [*map(duel, own)],
            standings.savings(own),
        )
        for venue, own in standings.by_venue(ordered).items()
    ]


def _tuned(searches: Sequence[Search], compared: Sequence[Standing]) -> list[Table]:
    """What `tune` timed beside a library, unless `compare` has timed it too."""
    shown = {problem for standing in compared for problem in standing.problems}
    duels: defaultdict[str, list[Duel]] = defaultdict(list)
    for search in searches:
        problem, result = search.record.problem, search.result
        if (gain := result.library) and problem.id not in shown:
            times = {
                "triton": (result.us, result.spread),
                "library": (gain.baseline_us, gain.baseline_spread),
            }
            winner = {"faster": "triton", "slower": "library"}.get(gain.verdict, "tie")
            duel = Duel(search.name, search.sizes, search.anchor, times, gain, winner)
            duels[f"{problem.kernel}: {provenance(problem)}"].append(duel)
    return [Table(title, "library", own) for title, own in duels.items()]
