"""Landscapes, and the search replayed on them in place of a GPU.

A landscape holds the times of every config of a space, as a real GPU measured them.
It is a CSV file, gzipped or plain, with the columns `problem`, one for each axis, and
`us_1`, `us_2`... A row with no timing is a config that failed. A combination with no row is
outside the space. The optional columns `info_programs` and `info_cus` give each row's grid size
and the GPU's number of CUs.
"""

import csv
import io
import itertools
import math
import random
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from autotune.errors import InputError, TuningError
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
from autotune.space.keys import WARM_STARTS, distance
from autotune.space.values import Point, show
from autotune.tables import parse_table, parse_value
from autotune.terminal import csv_cell, printable

Timings = dict[Point, tuple[float, ...]]

MAX_CELLS = 20_000_000

_PROGRAMS, _CUS = "info_programs", "info_cus"


@dataclass
class Recording:
    """One problem's rows of a landscape."""

    timings: Timings = field(default_factory=dict)
    """Each point's samples, in microseconds."""
    programs: dict[Point, int] = field(default_factory=dict)
    cus: int | None = None


Landscape = dict[str, Recording]


def read_landscape(path: Path) -> Landscape:
    rows = parse_table(path, read_text(path), _is_header, "the columns problem and us_1", MAX_CELLS)
    header = rows.names
    timed = [index for index, name in enumerate(header) if _is_timing(name)]
    timed.sort(key=lambda index: int(re.sub(r"\D", "", header[index])))
    own = {n.lower(): i for i, n in enumerate(header) if n.lower() in ("problem", _PROGRAMS, _CUS)}
    axes = {name: i for i, name in enumerate(header) if i not in (*own.values(), *timed)}
    if not axes:
        raise InputError(f"{path} holds no axes")
    landscape: Landscape = {}
    for line, cells in rows:
        where, given = f"{path}, line {line}", {n: cells[i] for n, i in own.items() if cells[i]}
        if "problem" not in given:
            raise InputError(f"{where}: the row names no problem")
        for axis, i in axes.items():
            if cells[i][:1].isdigit() and isinstance(parse_value(cells[i]), str):
                raise InputError(f"{where}: {axis} is {cells[i]!r}, which is no number")
        point = Point({axis: parse_value(cells[i]) for axis, i in axes.items() if cells[i]})
        recording = landscape.setdefault(given["problem"], Recording())
        samples = tuple(_time(cells[i], where) for i in timed if cells[i])
        recording.timings[point] = recording.timings.get(point, ()) + samples
        if _PROGRAMS in given:
            recording.programs[point] = _count(_PROGRAMS, given[_PROGRAMS], where)
        if _CUS in given:
            recording.cus = _count(_CUS, given[_CUS], where)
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
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    time_columns = [f"us_{i + 1}" for i in range(most_samples)]
    writer.writerow(["problem", *map(csv_cell, axes), *info, *time_columns])
    for problem, recording in landscape.items():
        for point, samples in recording.timings.items():
            values = [_cell(point.data[axis]) if axis in point else "" for axis in axes]
            grid = [recording.programs.get(point), recording.cus] if has_grids else []
            times = [f"{sample:.6g}" for sample in samples] + [""] * (most_samples - len(samples))
            writer.writerow([csv_cell(problem), *values, *grid, *times])
    write_atomically(path, text.getvalue())


def as_recorded(point: Point) -> Point:
    """Return a point as it reads back from a file, where layouts and dtypes are text."""
    return Point({axis: parse_value(_cell(value)) for axis, value in point.data.items()})


def sizes_of(problem: str) -> Mapping[str, Any]:
    """Read the sizes in a problem's name, such as `M=16 N=128`."""
    return {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", problem)}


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


def _count(column: str, cell: str, where: str) -> int:
    if type(count := parse_value(cell)) is not int or count < 0:
        raise InputError(f"{where}: {column} is {cell!r}, which is no count")
    return count


def _time(cell: str, where: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise InputError(f"{where}: {cell!r} is ambiguous; write times with a point and no commas")
    with suppress(ValueError):
        if 0 < (time := float(cell.replace(",", "."))) < math.inf:
            return time
    raise InputError(f"{where}: {cell!r} is not a time in microseconds")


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
        domain, own = _RecordedSpace(problem, recording.timings), _describe(problem, recording)
        others, winners = self._nearest(domain, own)
        ranker = Ranker(domain, own, others, partial(_programs, recording), self._seed)
        try:
            descent = descend(
                domain,
                RecordedBench(recording, self._seed),
                budget or Budget(DEFAULT_CONFIGS),
                warm=domain.find_all(point.data for point in winners)[:WARM_STARTS],
                ranker=ranker,
                may_stop_early=budget is None,
            )
        except TuningError as error:
            raise TuningError(f"{problem}: {error}") from None
        self.searched.append((ranker.experience, descent.best))
        return _scored(problem, recording, descent.best, descent)

    def predict(self, problem: str, recording: Recording) -> Replay:
        """Pick a config with no timing. As on a GPU, a pick that fails gives way to the next."""
        domain, own = _RecordedSpace(problem, recording.timings), _describe(problem, recording)
        others = self._nearest(domain, own)[0]
        guess = Ranker(domain, own, others, partial(_programs, recording)).predict()
        points = domain.find_all(example.config for example in guess.examples)
        for point in itertools.chain(points, [domain.start], recording.timings):
            if recording.timings[point]:
                return _scored(problem, recording, point, None)
        raise TuningError(f"{problem}: every config failed when it was recorded")

    def _nearest(self, domain: Domain, own: Experience) -> tuple[list[Experience], list[Point]]:
        """Return the searched problems that have the same axes, and their winners, by distance."""
        same = [pair for pair in self.searched if pair[1].keys() == domain.axes.keys()]
        same.sort(key=lambda pair: distance(pair[0].sizes, own.sizes))
        return [problem for problem, _ in same], [winner for _, winner in same]


def _describe(problem: str, recording: Recording) -> Experience:
    words = " ".join(word for word in problem.split() if not sizes_of(word))
    return Experience(sizes_of(problem), {"name": words}, recording.cus)


def _programs(recording: Recording, points: Sequence[Point]) -> list[int | None]:
    return [recording.programs.get(point) for point in points]


def _scored(problem: str, recording: Recording, pick: Point, descent: Descent | None) -> Replay:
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

    @property
    def start(self) -> Point:
        recorded = self.allowed(self.around(self.declared_start))
        return next(recorded, next(iter(self._timings)))
