"""The stored format: one record for each problem, as versioned JSON that a person can read."""

import dataclasses
import datetime
import json
import statistics
import types
import typing
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from autotune.errors import StoreError
from autotune.fingerprint import digest
from autotune.search.verdict import judge, spread
from autotune.space.keys import distance
from autotune.space.values import canonical

FORMAT = 1

Data = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """Everything that a result depends on, other than the space that was searched."""

    kernel: str
    key: Data
    regime: str | None
    operands: dict[str, str]
    """Each tensor's dtype and layout."""
    constants: Data
    code: str
    check: str
    """A digest of what decides whether a config is correct."""
    device: str
    arch: str
    cu_count: int
    triton: str
    timer: str
    variant: str | None = None
    """Set for calls that none of their bucket's stored configs could serve."""

    @cached_property
    def id(self) -> str:
        return digest(dataclasses.asdict(self))

    def distance(self, other: "Problem") -> float:
        """How unlike two problems are, in doublings of a size."""
        differences = sum(
            getattr(self, name) != getattr(other, name)
            for name in ("regime", "operands", "code", "device", "arch", "triton")
        )
        return differences + distance(self.constants | self.key, other.constants | other.key)


@dataclass(frozen=True)
class Measurement:
    config: Data
    status: str
    reason: str = ""
    us: list[float] = field(default_factory=list)
    same_as: Data | None = None
    """The config that a duplicate was timed as."""

    @property
    def time(self) -> float | None:
        return statistics.median(self.us) if self.us else None


@dataclass(frozen=True)
class Step:
    """One round of a search, with the incumbent that it left."""

    round: str
    tried: int
    best: Data | None
    us: float | None
    adopted: bool


@dataclass(frozen=True)
class Comparison:
    """A winner against a baseline, from samples that did not choose it."""

    baseline: str
    baseline_us: float
    speedup: float
    noise: float
    verdict: str
    baseline_spread: float | None = None

    def __str__(self) -> str:
        return f"{self.speedup:.2f}x {self.verdict}"


def comparison(name: str, ours: Sequence[float], baseline: Sequence[float]) -> Comparison:
    verdict = judge(ours, baseline)
    baseline_us = statistics.median(baseline)
    return Comparison(
        name, baseline_us, verdict.speedup, verdict.noise, verdict.word, spread(baseline)
    )


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Result:
    """A finished search."""

    config: Data
    sizes: Data
    """The key and the tensors' shapes in the call that was timed, one of many in a bucket."""
    us: float
    spread: float
    start: Data
    gain: Comparison | None
    """None if the start config cannot run."""
    tried: int
    seconds: float
    date: str
    notes: list[str]
    """What the correctness gate rejected, or could not check."""
    inert_knobs: list[str]
    trajectory: list[Step]
    space: Data
    specialisation: str
    """Names the compiles that were checked and timed; other calls in a bucket may need others."""
    library: Comparison | None = None
    name: str | None = None
    """What a list of shapes calls it."""
    software: dict[str, str] | None = None
    """Versions that the problem does not depend on, such as torch's."""

    @property
    def remarks(self) -> list[str]:
        return [*self.notes, *(f"{knob} never changed the code" for knob in self.inert_knobs)]


@dataclass
class Record:
    problem: Problem
    results: list[Result] = field(default_factory=list)
    """One for each version of the space, the newest first."""
    measurements: list[Measurement] = field(default_factory=list)

    def result_for(self, space: Data) -> Result | None:
        return next((result for result in self.results if result.space == space), None)

    def matches(self, sizes: Mapping[str, int]) -> bool:
        """Whether it has these sizes, as its key or as a call that was raced in its bucket."""
        keys = [self.problem.key, *(result.sizes for result in self.results)]
        return any(all(key.get(name) == size for name, size in sizes.items()) for key in keys)

    def stand_ins(self) -> list[Data]:
        """The timed configs in order, with their duplicates: those may differ for another call."""
        duplicates = defaultdict(list)
        for m in self.measurements:
            duplicates[canonical(m.same_as)].append(m.config)
        return [c for each in self.fastest_configs() for c in (each, *duplicates[canonical(each)])]

    def add(self, measurements: Iterable[Measurement]) -> None:
        """A config's newer measurement replaces its older one."""
        by_config = {canonical(m.config): m for m in (*self.measurements, *measurements)}
        self.measurements = list(by_config.values())

    def adopt(self, result: Result) -> None:
        self.results = [result, *(old for old in self.results if old.space != result.space)]

    def fastest_configs(self) -> list[Data]:
        """The configs that were timed, fastest first."""
        timed = [m for m in self.measurements if m.us]
        return [m.config for m in sorted(timed, key=lambda m: m.time or 0)]


def dumps(content: Data) -> str:
    """A stored file's text, with one measurement or round to a line."""
    plain = json.loads(json.dumps({"format": FORMAT, **content}, default=dataclasses.asdict))
    return _layout(plain, "") + "\n"


def _layout(data: Any, indent: str) -> str:
    inner = indent + "  "
    if isinstance(data, list) and data and isinstance(data[0], dict):
        return "[\n" + ",\n".join(inner + _layout(item, inner) for item in data) + f"\n{indent}]"
    if isinstance(data, dict) and data.keys() & {"format", "problem", "kernel", "trajectory"}:
        lines = [f"{inner}{json.dumps(name)}: {_layout(v, inner)}" for name, v in data.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    return json.dumps(data)


def loads(text: str, kind: Any, field_name: str | None = None) -> Any:
    """A stored file's content, or one field of it, checked against the type `kind`."""
    try:
        data = json.loads(text, parse_constant=_refuse)
        if not isinstance(data, dict) or type(data.get("format")) is not int:
            raise ValueError("it has no format number")
        if data["format"] > FORMAT:
            raise StoreError(
                f"it has format {data['format']} and this release reads up to {FORMAT}; "
                "upgrade autotune to use it"
            )
        return _checked(data if field_name is None else data.get(field_name), kind, field_name)
    except (ValueError, RecursionError) as error:
        raise StoreError(f"it is damaged ({error})") from None


def _refuse(constant: str) -> None:
    raise ValueError(f"it holds {constant}")


_field_types = cache(typing.get_type_hints)


def _checked(data: Any, kind: Any, name: str | None) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if origin is typing.Literal:
        if data not in arguments:
            raise ValueError(f"{name} cannot be {data!r}")
        return data
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _checked(data, arguments[0], name)
    expected = dict if dataclasses.is_dataclass(kind) else origin or kind
    fits = isinstance(data, (int, float) if expected is float else expected)
    if not fits:
        raise ValueError(f"{name} is missing or is no {expected.__name__}")
    if origin is list:
        return [_checked(item, arguments[0], name) for item in data]
    if origin is dict:
        return {key: _checked(value, arguments[1], key) for key, value in data.items()}
    if expected is dict:
        return kind(**{n: _checked(data.get(n), t, n) for n, t in _field_types(kind).items()})
    return data
