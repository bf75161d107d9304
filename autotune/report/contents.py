"""The stored results that a page shows. One that cannot be shown costs only a warning."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from jinja2 import UndefinedError

from autotune.authoring.results import Explanation, Rechecked, ShapeDiff
from autotune.errors import warn
from autotune.hipblaslt.race import Race
from autotune.ops.comparison import StoredComparison
from autotune.report.page import render
from autotune.servers.results import FileResult
from autotune.store.codec import DAMAGE
from autotune.store.records import Record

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
