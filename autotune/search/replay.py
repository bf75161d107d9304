"""Landscapes, and the search replayed on them in place of a GPU.

A landscape holds the times of every config of a space, as a real GPU measured them.
It is a CSV file, gzipped or plain, with the columns `problem`, one for each axis, and
`us_1`, `us_2`... A row with no timing is a config that failed. A combination with no row is
outside the space. The optional columns `info_programs` and `info_cus` give each row's grid size
and the GPU's number of CUs.
"""

import itertools
import math
import random
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.errors import InputError, TuningError, errors_at
from autotune.files import read_text, write_atomically
from autotune.search.bench import (
    CONFIRM_SAMPLES,
    ROUND_SIZE,
    SWEEP_SAMPLES,
    Experience,
    Figures,
    Outcome,
)
from autotune.search.descent import DEFAULT_CONFIGS, Budget, Descent, descend
from autotune.search.ranking import Ranker
from autotune.space.domain import Domain, ProductDomain, axes_of, sample_of
from autotune.space.values import WARM_STARTS, Data, Point, distance, show
from autotune.tables import TextTable, csv_line, parse_value
from autotune.terminal import csv_cell, printable

Timings = dict[Point, tuple[float, ...]]

MAX_CELLS = 20_000_000

_PROGRAMS, _CUS = "info_programs", "info_cus"
_SIZE = re.compile(r"(\w+)=(\d+)")
"""A problem's name gives its sizes, as in `M=16 N=128`."""


@dataclass
class Recording:
    """One problem's rows of a landscape."""

    timings: Timings = field(default_factory=dict)
    """Each point's samples, in microseconds."""
    programs: dict[Point, int] = field(default_factory=dict)
    cus: int | None = None

    def count_programs(self, points: Sequence[Point]) -> list[int | None]:
        return [self.programs.get(point) for point in points]


Landscape = dict[str, Recording]


def read_landscape(path: Path) -> Landscape:
    table = TextTable(path, read_text(path), _is_header, "the columns problem and us_1", MAX_CELLS)
    timed = sorted(filter(_is_timing, table.names), key=lambda name: int(re.sub(r"\D", "", name)))
    own = [name for name in table.names if name.lower() in ("problem", _PROGRAMS, _CUS)]
    if not (axes := [name for name in table.names if name not in own + timed]):
        raise InputError(f"{path} holds no axes")
    landscape: Landscape = {}
    for line, cells in table:
        with errors_at(f"{path}, line {line}"):
            given = {name.lower(): cells[name] for name in own if cells[name]}
            if "problem" not in given:
                raise InputError("the row names no problem")
            point = Point({axis: _value(axis, cells[axis]) for axis in axes if cells[axis]})
            recording = landscape.setdefault(given["problem"], Recording())
            samples = tuple(_time(cells[name]) for name in timed if cells[name])
            recording.timings[point] = recording.timings.get(point, ()) + samples
            if _PROGRAMS in given:
                recording.programs[point] = _count(_PROGRAMS, given[_PROGRAMS])
            if _CUS in given:
                recording.cus = _count(_CUS, given[_CUS])
    if not landscape:
        raise InputError(f"{path} holds no configs")
    return landscape


def write_landscape(path: Path, landscape: Landscape) -> None:
    recordings = landscape.values()
    timings = [item for recording in recordings for item in recording.timings.items()]
    axes = list(dict.fromkeys(axis for point, _ in timings for axis in point))
    most_samples = max([1, *(len(samples) for _, samples in timings)])
    has_grids = any(recording.programs or recording.cus for recording in recordings)
    info = [_PROGRAMS, _CUS] if has_grids else []
    time_columns = [f"us_{i + 1}" for i in range(most_samples)]
    rows: list[list[object]] = [["problem", *map(csv_cell, axes), *info, *time_columns]]
    for problem, recording in landscape.items():
        for point, samples in recording.timings.items():
            values = [_cell(point.data[axis]) if axis in point else "" for axis in axes]
            grid = [recording.programs.get(point), recording.cus] if has_grids else []
            times = [f"{sample:.6g}" for sample in samples] + [""] * (most_samples - len(samples))
            rows.append([csv_cell(problem), *values, *grid, *times])
    if len(rows) * len(rows[0]) > MAX_CELLS:  # It could not be read again.
        raise InputError(f"{path} would pass {MAX_CELLS:,} cells; use another file")
    write_atomically(path, map(csv_line, rows))


def as_recorded(point: Point) -> Point:
    """Return a point as it reads back from a file, where layouts and dtypes are text."""
    return Point({axis: parse_value(_cell(value)) for axis, value in point.data.items()})


def _is_timing(name: str) -> bool:
    return re.fullmatch(r"us[_ ]?\d+", name, re.IGNORECASE) is not None


def _is_header(cells: list[str]) -> bool:
    return "problem" in map(str.lower, cells) and any(map(_is_timing, cells))


def _cell(data: Any) -> str:
    if isinstance(data, str):
        # Quotes keep text from being read as a number here, or as a formula by a spreadsheet.
        is_word = re.fullmatch(r"[A-Za-z_.][\w.]*", data) and parse_value(data) == data
        return data if is_word else f"'{printable(data)}'"
    return printable(show([data])[1:-1])


def _value(axis: str, cell: str) -> Any:
    if isinstance(value := parse_value(cell), str) and cell[0].isdigit():
        raise InputError(f"{axis} is {cell!r}, which is no number")
    return value


def _count(column: str, cell: str) -> int:
    if type(count := parse_value(cell)) is not int or count < 0:
        raise InputError(f"{column} is {cell!r}, which is no count")
    return count


def _time(cell: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise InputError(f"{cell!r} is ambiguous; write times with a point and no commas")
    with suppress(ValueError):
        if 0 < (time := float(cell.replace(",", "."))) < math.inf:
            return time
    raise InputError(f"{cell!r} is not a time in microseconds")


@dataclass(frozen=True)
class Replay:
    """What a replayed search or prediction picked for one problem."""

    problem: str
    pick: Point
    descent: Descent | None
    """A prediction has no descent."""
    points: int
    time: float
    """The median of all that was recorded for the search's pick."""
    best_time: float
    """The median for the best point of the whole landscape."""

    @property
    def tried(self) -> int:
        return len(self.descent.outcomes) if self.descent else 0


class Replayer:
    """Searches problems in turn. As on a GPU, each search learns from those before it."""

    def __init__(self, seed: int, searched: Iterable[tuple[Experience, Point]] = ()) -> None:
        self._seed = seed
        self.searched = list(searched)
        """The problems so far, with their winners."""

    def search(self, problem: str, recording: Recording, budget: Budget | None) -> Replay:
        """Search one problem. With no budget, stop early as the decorator's search does."""
        domain = _RecordedSpace(problem, recording.timings)
        ranker, winners = self._ranker(problem, recording, domain)
        try:
            descent = descend(
                domain,
                RecordedBench(recording, self._seed),
                budget or Budget(DEFAULT_CONFIGS),
                warm=domain.find_all(winners)[:WARM_STARTS],
                ranker=ranker,
                may_stop_early=budget is None,
            )
        except TuningError as error:
            raise TuningError(f"{problem}: {error}") from None
        self.searched.append((ranker.experience, descent.best))
        return scored(problem, recording, descent.best, descent)

    def predict(self, problem: str, recording: Recording) -> Replay:
        """Pick a config with no timing. As on a GPU, a pick that fails gives way to the next."""
        domain = _RecordedSpace(problem, recording.timings)
        ranker, _ = self._ranker(problem, recording, domain)
        points = domain.find_all(example.config for example in ranker.predict().examples)
        for point in itertools.chain(points, [domain.start], recording.timings):
            if recording.timings[point]:
                return scored(problem, recording, point, None)
        raise TuningError(f"{problem}: every config failed when it was recorded")

    def _ranker(self, name: str, recording: Recording, domain: Domain) -> tuple[Ranker, list[Data]]:
        """Return a ranker that knows the earlier problems, and their winners, the nearest first."""
        sizes = {size: int(digits) for size, digits in _SIZE.findall(name)}
        label = " ".join(word for word in name.split() if not _SIZE.search(word))
        same = [pair for pair in self.searched if pair[1].keys() == domain.axes.keys()]
        same.sort(key=lambda pair: distance(pair[0].sizes, sizes))
        own, others = Experience(sizes, {"name": label}, recording.cus), [pair[0] for pair in same]
        ranker = Ranker(domain, own, others, recording.count_programs, self._seed)
        return ranker, [winner.data for _, winner in same]


def scored(problem: str, recording: Recording, pick: Point, descent: Descent | None) -> Replay:
    timings = recording.timings
    best_time = min(statistics.median(samples) for samples in timings.values() if samples)
    return Replay(problem, pick, descent, len(timings), statistics.median(timings[pick]), best_time)


class RecordedBench:
    """Answers each request with a seeded draw from a point's recorded timings."""

    def __init__(self, recording: Recording, seed: int) -> None:
        self._timings, self._programs = recording.timings, recording.programs
        self._random = random.Random(seed)

    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        return list(itertools.islice(candidates, min(most, ROUND_SIZE)))

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        return {point: self._draw(point, SWEEP_SAMPLES) for point in points}

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        return {point: self._draw(point, CONFIRM_SAMPLES) for point in points}

    def _draw(self, point: Point, count: int) -> Outcome:
        figures = Figures(self._programs.get(point))
        if not (recorded := self._timings[point]):
            return Outcome("launch_error", "it failed when it was recorded", figures=figures)
        return Outcome(samples=tuple(self._random.choices(recorded, k=count)), figures=figures)


class _RecordedSpace(ProductDomain):
    """The rows of one problem, as a space."""

    def __init__(self, problem: str, timings: Timings) -> None:
        first = next(iter(timings))
        if any(point.keys() != first.keys() for point in timings):
            raise InputError(f"{problem}: some rows leave an axis empty that others fill")
        super().__init__(axes_of(timings))
        self._timings = timings

    def sample(self, count: int, seed: int) -> Iterable[Point]:
        return sample_of(self._timings, count, seed)

    def rejection(self, point: Any) -> str | None:
        return None if point in self._timings else "not recorded"

    @cached_property
    def start(self) -> Point:
        recorded = self.allowed(self.around(self.declared_start))
        return next(recorded, next(iter(self._timings)))
