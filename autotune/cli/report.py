"""The stored results that a page shows. One that cannot be shown costs only a warning.

The report: one HTML page, with no script and nothing to fetch. All text in it is escaped.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated

import jinja2
import typer
from jinja2 import UndefinedError

from autotune import settings
from autotune.amd.race import Race
from autotune.cli import arguments
from autotune.cli import editing_views as diffs
from autotune.cli import editing_views as explanations
from autotune.cli import editing_views as labels
from autotune.cli import editing_views as rechecks
from autotune.cli import gemm_views as comparisons
from autotune.cli import gemm_views as gemms
from autotune.cli import model as tuned_files
from autotune.cli import tuning_views as findings
from autotune.cli.arguments import Destination, KernelName, select
from autotune.cli.tuning_views import provenance
from autotune.errors import InputError, warn
from autotune.jobs.results import Explanation, Rechecked, ShapeDiff
from autotune.ops.comparison import StoredComparison
from autotune.search.verdict import Gain
from autotune.servers.output import FileResult
from autotune.space.keys import is_number
from autotune.space.values import changes, show
from autotune.store.codec import DAMAGE
from autotune.store.records import Record, Result, knobs_of, now
from autotune.terminal import duration, print_json, printable, say

WIDEST_RATIO = 1.5
"""A bar is full at this speed-up, or at its inverse."""


@dataclass(frozen=True)
class SearchView:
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
class Row:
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
class Section:
    title: str
    library: str
    rows: list[Row]
    savings: str | None = None

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(arm for row in self.rows for arm in row.times))

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(row.gain.verdict for row in self.rows if row.gain)

    @property
    def geomean(self) -> float | None:
        speedups = [row.gain.speedup for row in self.rows if row.gain]
        return statistics.geometric_mean(speedups) if speedups else None


def render(
    records: Sequence[Record],
    compared: Sequence[StoredComparison],
    races: Sequence[Race],
    files: Sequence[FileResult] = (),
    diffed: Sequence[ShapeDiff] = (),
    explained: Sequence[Explanation] = (),
    rechecked: Sequence[Rechecked] = (),
) -> str:
    finished = sorted((record for record in records if record.results), key=_natural_order)
    names = {problem: comparison.name for comparison in compared for problem in comparison.problems}
    searches = [SearchView(r, names.get(r.problem.id) or r.results[0].name or "") for r in finished]
    return _template().render(
        sections=[*_compared(compared, searches), *_tuned(searches, compared)],
        searches=searches,
        unfinished=len(records) - len(finished),
        races=races,
        files=files,
        tuned_files=tuned_files,
        diff_groups=diffs.group_diffs(diffed),
        explained=explained,
        recheck_groups=rechecks.latest(rechecked),
        diffs=diffs,
        explanations=explanations,
        rechecks=rechecks,
        labels=labels,
        settings=Counter(map(_setting, searches)),
        date=now()[:10],
        findings=findings,
        knobs_of=knobs_of,
        gemms=gemms,
        changes=changes,
    )


def is_page(text: str) -> bool:
    return "\n<title>autotune report</title>\n" in text[:1000]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "show": show, "position": _bar_position}
    return environment.get_template("page.html")


def _natural_order(record: Record) -> tuple[str, list[float]]:
    return record.problem.kernel, [v for v in record.problem.key.values() if is_number(v)]


def _comparison_order(comparison: StoredComparison) -> tuple[list[float], str, list[float]]:
    sizes = [*filter(is_number, comparison.sizes.values())]
    return sizes[:1], comparison.name, sizes


def _bar_position(speedup: float) -> float:
    """Where a speed-up lies on a bar from 0 to 100, with a tie at 50."""
    return round(50 + 50 * max(-1, min(1, math.log(speedup, WIDEST_RATIO))), 1)


def _setting(search: SearchView) -> tuple[str, str, str]:
    problem, software = search.record.problem, search.result.software or {}
    versions = ", ".join(f"{name} {version}" for name, version in software.items())
    return provenance(problem), versions, problem.timer


def _compared(
    compared: Sequence[StoredComparison], searches: Sequence[SearchView]
) -> list[Section]:
    anchors = {search.record.problem.id: search.anchor for search in searches}

    def row(comparison: StoredComparison) -> Row:
        return Row(
            comparison.name,
            comparisons.shape_text(comparison),
            next(filter(None, map(anchors.get, comparison.problems)), None),
            {arm.name: (arm.us, arm.spread) for arm in comparison.arms},
            comparison.gain("triton"),
            comparisons.outcome(comparison),
            comparison.count,
            comparison.remarks,
        )

    ordered = sorted(compared, key=_comparison_order)
    return [
        Section(
            f"{setup.kernel}: {comparisons.provenance(setup)}",
            setup.library,
            [*map(row, own)],
            comparisons.savings(own),
        )
        for setup, own in comparisons.by_setup(ordered).items()
    ]


def _tuned(searches: Sequence[SearchView], compared: Sequence[StoredComparison]) -> list[Section]:
    """What `tune` timed beside a library, unless `compare` has timed it too."""
    shown = {problem for comparison in compared for problem in comparison.problems}
    rows: defaultdict[str, list[Row]] = defaultdict(list)
    for search in searches:
        problem, result = search.record.problem, search.result
        if (gain := result.library) and problem.id not in shown:
            times = {
                "triton": (result.us, result.spread),
                "library": (gain.baseline_us, gain.baseline_spread),
            }
            winner = {"faster": "triton", "slower": "library"}.get(gain.verdict, "tie")
            row = Row(search.name, search.sizes, search.anchor, times, gain, winner)
            rows[f"{problem.kernel}: {provenance(problem)}"].append(row)
    return [Section(title, "library", own) for title, own in rows.items()]


_FAULTS = (*DAMAGE, UndefinedError)


@dataclass
class Contents:
    records: dict[Path, Record] = field(default_factory=dict)
    comparisons: dict[Path, StoredComparison] = field(default_factory=dict)
    races: dict[Path, Race] = field(default_factory=dict)
    files: dict[Path, FileResult] = field(default_factory=dict)
    diffs: dict[Path, ShapeDiff] = field(default_factory=dict)
    explanations: dict[Path, Explanation] = field(default_factory=dict)
    rechecks: dict[Path, Rechecked] = field(default_factory=dict)

    def render(self) -> str:
        """The page. Results that are left out of it are also taken out of these contents."""
        try:
            return self._page()
        except _FAULTS:
            self._drop_damaged()
            return self._page()

    def _page(self) -> str:
        return render(
            [*self.records.values()],
            [*self.comparisons.values()],
            [*self.races.values()],
            [*self.files.values()],
            [*self.diffs.values()],
            [*self.explanations.values()],
            [*self.rechecks.values()],
        )

    def _drop_damaged(self) -> None:
        for kind in fields(self):
            results = getattr(self, kind.name)
            for path, result in list(results.items()):
                try:
                    Contents(**{kind.name: {path: result}})._page()
                except _FAULTS as error:
                    warn(f"cannot show {path}: it is damaged ({error}); the file is kept")
                    del results[path]


def report(
    kernel: KernelName = None,
    shape: arguments.Key = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page. By default, report.html.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Write the stored searches, comparisons, races and other results as one HTML page."""
    destination = Destination(output or Path("report.html"), is_page, is_default=output is None)
    contents = Contents(
        records=select(Record, kernel, shape),
        comparisons=select(StoredComparison, kernel, shape),
        races=select(Race, kernel, shape),
        files=select(FileResult, kernel, shape),
        diffs=select(ShapeDiff, kernel, shape),
        explanations=select(Explanation, kernel, shape),
        rechecks=select(Rechecked, kernel, shape),
    )
    page = contents.render()
    counts = {"searches": sum(bool(record.results) for record in contents.records.values())}
    counts |= {"comparisons": len(contents.comparisons), "races": len(contents.races)}
    for kind in ("files", "diffs", "explanations", "rechecks"):
        counts |= {kind: len(found)} if (found := getattr(contents, kind)) else {}
    if not any(counts.values()):
        raise InputError(f"nothing to report in {settings.cache_dir()}; run tune, compare or race")
    written = destination.write(page)
    if json:
        print_json({"page": str(written), **counts})
    else:
        say(f"Wrote {written}: " + ", ".join(f"{what} {n}" for what, n in counts.items() if n))
