"""Which knobs mattered, by a record's measurements.

What a record says that other problems can use.

A record: all that is known about one problem.

Finding figures that no measurement could give, in a file that is otherwise well formed.
"""

import datetime
import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from autotune.fingerprint import digest
from autotune.search.bench import NO_FIGURES, Figures, Status
from autotune.search.descent import Round
from autotune.search.verdict import Gain
from autotune.space.keys import distance, holds_sizes
from autotune.space.values import Data, canonical, outvotes, show
from autotune.targets import INTERPRETER


def require_positive(what: str, *figures: float | None) -> None:
    for figure in figures:
        if figure is not None and not figure > 0:
            raise ValueError(f"{what} cannot be {figure}")


def require_not_negative(what: str, *figures: float | None) -> None:
    if (least := min(filter(None, figures), default=0)) < 0:
        raise ValueError(f"{what} cannot be {least}")


def require_possible(*gains: Gain | None) -> None:
    for gain in filter(None, gains):
        require_positive("a speed-up", gain.speedup)
        require_positive("a time", gain.baseline_us)
        require_not_negative("the noise", gain.noise, gain.baseline_spread)


EMPTY = "is empty"
CRASHES = ("aborted", "timeout")
SHORTLIST = "shortlist"
"""Stands for the rules in the outline of a few configs that `diff` picked from a space."""

DIED = "the process died during its first launch"
TWICE = ", twice"

_BY_VOTE = re.compile("configs that agree|that other configs write|that more configs compute")
_NEVER_THE_CONFIGS = re.compile("No space left|quota exceeded|Too many open files|output error")
_ONCE_MAY_BE_CHANCE = re.compile(
    f"{DIED}|SIGKILL|SIGTERM|OSError|PermissionError|MemoryError|out of memory"
)

_ID_FIELDS = (
    *("kernel", "key", "regime", "operands", "constants", "code", "check", "variant"),
    *("device", "arch", "cu_count", "triton", "timer"),
)
"""Format 1's. Shipped tables are looked up by the id, so a new field may join it only when set."""


class Problem(Struct, frozen=True, dict=True):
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
    """Set for calls that none of their bucket's stored configs could serve, or serve well."""
    switches: dict[str, str] | None = None
    """The environment variables that changed the compiled code, if any did."""

    @cached_property
    def id(self) -> str:
        names = [*_ID_FIELDS, *["switches"] * bool(self.switches)]
        return digest({name: getattr(self, name) for name in names})

    @property
    def version(self) -> str:
        """Tells one edit of a kernel from another."""
        return self.code[:8]

    @property
    def is_interpreted(self) -> bool:
        return self.device == INTERPRETER.name

    def distance(self, other: "Problem") -> float:
        """How unlike two problems are, in doublings of a size."""
        differences = sum(
            getattr(self, name) != getattr(other, name)
            for name in ("regime", "operands", "code", "device", "arch", "triton", "switches")
        )
        return differences + distance(self.constants | self.key, other.constants | other.key)


class Measurement(Struct, frozen=True):
    config: Data
    status: Status
    reason: str = ""
    us: list[float] = []
    same_as: Data | None = None
    """The config that a duplicate was timed as."""
    figures: Figures = NO_FIGURES
    is_outside: bool = False
    """Whether it is a baseline that the space does not hold."""

    @property
    def time(self) -> float | None:
        return statistics.median(self.us) if self.us else None

    @property
    def is_outvoted(self) -> bool:
        """Whether it is wrong only by the word of other configs."""
        return self.status == "wrong" and bool(_BY_VOTE.search(self.reason))

    @property
    def may_be_chance(self) -> bool:
        """Whether the machine may have caused its failure, so that it deserves another try."""
        is_first = _ONCE_MAY_BE_CHANCE.search(self.reason) and not self.reason.endswith(TWICE)
        return bool(is_first or _NEVER_THE_CONFIGS.search(self.reason))


class Result(Struct, frozen=True):
    """A finished search."""

    config: Data
    sizes: Data
    """The key and the tensors' shapes in the call that was timed, one of many in a bucket."""
    us: float
    spread: float
    start: Data
    """The config that the winner had to beat."""
    gain: Gain | None
    """None if the start config cannot run."""
    tried: int
    seconds: float
    date: str
    notes: list[str]
    """What the check rejected, or could not compare."""
    inert_knobs: list[str]
    trajectory: list[Round]
    space: Data
    specialisation: str
    """Names the compiles that were checked and timed; other calls in a bucket may need others."""
    library: Gain | None = None
    name: str | None = None
    """What a list of shapes calls it."""
    software: dict[str, str] | None = None
    """Versions that the problem does not depend on, such as torch's."""
    kernels: list[str] | None = None
    """The fingerprints of the kernels that were launched, however the host code reached them."""
    flaws: dict[str, str] | None = None
    """By tensor, what about the call's data kept the check from telling right from wrong."""
    baseline: Data | None = None
    against: Literal["start", "baseline"] = "start"
    """What `start` and `gain` refer to. It is the start if the baseline failed."""
    shape: Data | None = None
    """The sizes and settings that a command's workload was given, so that it can run again."""
    checked: list[str] | None = None
    """Digests of the code and the launches on which the winner has passed its check."""

    @property
    def is_shortlist(self) -> bool:
        """Such a winner serves no ordinary call."""
        return self.space.get("rules") == [SHORTLIST]

    @property
    def knob_notes(self) -> list[str]:
        return [f"{knob} never changed the code" for knob in self.inert_knobs]

    @property
    def remarks(self) -> list[str]:
        flaws = ", ".join(f"{name} {flaw}" for name, flaw in (self.flaws or {}).items())
        pending = [f"the check will be repeated on other data, since {flaws}"] * bool(flaws)
        return [*self.notes, *pending, *self.knob_notes]


class Record(Struct):
    PATTERN: ClassVar = "*/*-" + "[0-9a-f]" * 16 + "*.json"

    problem: Problem
    results: list[Result] = []
    """One for each version of the space and each baseline, the newest first."""
    measurements: list[Measurement] = []

    def __post_init__(self) -> None:
        """Results from before `flaws` was stored still show an empty batch, in their sizes."""
        for index, result in enumerate(self.results):
            if result.flaws is None:
                empty = [name for name in self.problem.operands if 0 in result.sizes.get(name, ())]
                self.results[index] = replace(result, flaws=dict.fromkeys(empty, EMPTY))

    def validate(self) -> None:
        """A time may be 0, since a user's own `do_bench` may say so."""
        samples = itertools.chain.from_iterable([m.us for m in self.measurements])
        require_not_negative("a time", min(samples, default=0))
        for result in self.results:
            require_not_negative("a time", result.us, *(step.us for step in result.trajectory))
            require_possible(result.gain, result.library)

    @property
    def stem(self) -> str:
        key = file_name(show(self.problem.key)) or "any"
        return f"{kernel_folder(self.kernel)}/{key}-{self.problem.id}"

    @property
    def kernel(self) -> str:
        return self.problem.kernel

    @property
    def is_tuned(self) -> bool:
        return not all(result.is_shortlist for result in self.results)

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        """Whether they are its key's, or those of a call that was tuned in its bucket."""
        keys = [self.problem.key, *(result.sizes for result in self.results)]
        return any(holds_sizes(key, sizes) for key in keys)

    def result_for(self, space: Data, baseline: Data | None = None) -> Result | None:
        """None too if its winner has since been found wrong. With no baseline, any will do."""
        found = (r for r in self.results if r.space == space and baseline in (None, r.baseline))
        result = next(found, None)
        return None if result is None or self.is_rejected(result.config) else result

    def rejected(self) -> dict[str, Measurement]:
        """By their text, the configs that are wrong, crash or hang, and their duplicates."""
        failures = [m for m in self.measurements if m.status in (*CRASHES, "wrong")]
        if self._was_miscounted(failures):
            accepted = [m for m in self.measurements if m.status == "ok"]
            failures = [m for m in failures if not m.is_outvoted]
            failures += [replace(m, status="wrong", reason="it is outvoted") for m in accepted]
        own = {canonical(m.config): m for m in failures}
        twins = (m for m in self.measurements if own and m.same_as)
        found = {canonical(m.config): own.get(canonical(m.same_as)) for m in twins}
        return own | {text: original for text, original in found.items() if original}

    def _was_miscounted(self, failures: list[Measurement]) -> bool:
        """Earlier releases let the first three configs that agreed outvote any number of others."""
        if not (failures and self.results) or any(result.checked for result in self.results):
            return False
        accepted = [m.config for m in self.measurements if m.status == "ok"]
        return any(outvotes([m.config for m in group], accepted) for group in self._outvoted())

    def _outvoted(self) -> list[list[Measurement]]:
        """In groups that agreed with each other, and so were given the same reason."""
        groups = defaultdict(list)
        for m in self.measurements:
            if m.is_outvoted:
                groups[m.reason].append(m)
        return [*groups.values()]

    def lapsed(self, is_open: Callable[[Data], object]) -> list[Measurement]:
        """The outvoted configs that the voters which are still open would not outvote."""
        voters = [m.config for m in self.measurements if m.status == "ok" and is_open(m.config)]
        groups = ([m for m in group if is_open(m.config)] for group in self._outvoted())
        return [m for g in groups if not outvotes(voters, [m.config for m in g]) for m in g]

    def is_rejected(self, config: Data) -> bool:
        return canonical(config) in self.rejected()

    def is_outside(self, config: Data) -> bool:
        return any(m.is_outside and m.config == config for m in self.measurements)

    def timed(self) -> list[Measurement]:
        """Of the configs in the space, fastest first."""
        timed = [m for m in self.measurements if m.us and not m.is_outside]
        return sorted(timed, key=lambda m: m.time or 0)

    def fastest_configs(self) -> list[Data]:
        return [m.config for m in self.timed()]

    def runners_up(self) -> list[Data]:
        """The timed configs in order, with their duplicates: those may differ for another call."""
        duplicates = defaultdict(list)
        for m in self.measurements:
            if m.same_as and not m.is_outside:
                duplicates[canonical(m.same_as)].append(m.config)
        return [c for each in self.fastest_configs() for c in (each, *duplicates[canonical(each)])]

    def add(self, measurements: Iterable[Measurement]) -> None:
        """A config's newer measurement replaces its older one."""
        by_config = {canonical(m.config): m for m in (*self.measurements, *measurements)}
        self.measurements = list(by_config.values())

    def adopt(self, result: Result) -> None:
        others = (
            r for r in self.results if (r.space, r.baseline) != (result.space, result.baseline)
        )
        self.results = [result, *others]

    def merge(self, other: "Record") -> None:
        """Where both have a winner, the other's is used, so that all who import it agree."""
        for result in reversed(other.results):
            self.adopt(result)
        # A config stays wrong even if it passed elsewhere: other inputs may hide the fault.
        self.add([*other.measurements, *(m for m in self.measurements if m.status == "wrong")])


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_=.,-]+", "_", text.replace(" ", ","))[:100]


def kernel_folder(kernel: str) -> str:
    return file_name(kernel).strip(".") or "kernel"


class Summary(NamedTuple):
    problem: Problem
    winner: Data | None
    rejected: set[str]
    record: Callable[[], Record | None]
    """Reads the whole record, which is shared and must not be edited."""


def summary_of(record: Record, read: Callable[[], Record | None]) -> Summary:
    rejected = record.rejected()
    configs = (result.config for result in record.results)
    winners = (c for c in configs if canonical(c) not in rejected and not record.is_outside(c))
    return Summary(record.problem, next(winners, None), {*rejected}, read)


@dataclass(frozen=True)
class Knob:
    name: str
    losses: dict[str, float]
    """For each value, the best time that it had over the best of all, the least first."""

    @property
    def cost_without_best(self) -> float:
        """What is lost without its best value, even if the other knobs adapt."""
        return list(self.losses.values())[1]


def knobs_of(record: Record) -> list[Knob]:
    """Those that were timed at two values or more, the most important first."""
    times = {canonical(each.config): each.time for each in record.measurements}
    best: defaultdict[str, dict[str, float]] = defaultdict(dict)
    timed = [(times.get(canonical(m.same_as or m.config)), m.config) for m in record.measurements]
    ranked = sorted(((us, config) for us, config in timed if us), key=lambda pair: pair[0])
    for us, config in ranked:
        for name, value in config.items():
            best[name].setdefault(show(value), us / ranked[0][0])
    knobs = [Knob(name, losses) for name, losses in best.items() if len(losses) > 1]
    return sorted(knobs, key=lambda knob: -knob.cost_without_best)
