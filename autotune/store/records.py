"""A record: all that is known about one problem.

A `Record` holds a `Problem`, a `Measurement` for each config that was tried, and a `SearchResult`
for each finished search. The fields of these classes are the stored format. A `RecordSummary` is
the small part of a record that the searches of other problems need.
"""

import datetime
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
from autotune.search.verdict import Gain, Microseconds
from autotune.space.values import Data, canonical, distance, holds_sizes, outvotes, show
from autotune.targets import INTERPRETER

EMPTY = "is empty"
"""The flaw of a tensor that has no elements."""
CRASHES = ("aborted", "timeout")
SHORTLIST = "shortlist"
"""Stands for the rules in the outline of a few configs that `diff` picked from a space."""

DIED = "the process died during its first launch"
TWICE = ", twice"
"""Ends the reason of a failure that has had its second try."""

# Format 1 stores a failure's cause only as text, so these patterns must go on matching the reasons
# that `checking.checker` and the workers give.
_BY_VOTE = re.compile("configs that agree|that other configs write|that more configs compute")
_NEVER_THE_CONFIGS = re.compile("No space left|quota exceeded|Too many open files|output error")
_ONCE_MAY_BE_CHANCE = re.compile(
    f"{DIED}|SIGKILL|SIGTERM|OSError|PermissionError|MemoryError|out of memory"
)

_PART = ", part "


class Problem(Struct, frozen=True, dict=True):
    """Everything that a result depends on, other than the space that was searched."""

    kernel: str
    key: Data
    regime: str | None
    operands: dict[str, str]
    """Each tensor's dtype and layout."""
    constants: Data
    """The arguments that select code, such as flags and constexprs that are not tuned."""
    code: str
    """A digest of the kernel's source, and of all that it calls."""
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
        """Shipped tables are looked up by it, so a new field may count only when it is set."""
        call = ["kernel", "key", "regime", "operands", "constants", "code", "check", "variant"]
        machine = ["device", "arch", "cu_count", "triton", "timer"]
        if self.switches:
            machine.append("switches")
        return digest({name: getattr(self, name) for name in call + machine})

    @property
    def version(self) -> str:
        """A short name for this edit of the kernel."""
        return self.code[:8]

    @property
    def is_interpreted(self) -> bool:
        return self.device == INTERPRETER.name

    @property
    def is_bucket_part(self) -> bool:
        """Whether it is a later part of a split bucket. The first part is the problem itself."""
        return _PART in (self.variant or "")

    def bucket_part(self, number: int) -> "Problem":
        return replace(self, variant=f"{self.variant or 'bucket'}{_PART}{number}")

    def distance(self, other: "Problem") -> float:
        """Return how unlike two problems are, in doublings of a size."""
        differences = sum(
            getattr(self, name) != getattr(other, name)
            for name in ("regime", "operands", "code", "device", "arch", "triton", "switches")
        )
        return differences + distance(self.constants | self.key, other.constants | other.key)


class Measurement(Struct, frozen=True):
    """One config's timing samples, or its failure."""

    config: Data
    status: Status
    reason: str = ""
    us: list[Microseconds] = []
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


class SearchResult(Struct, frozen=True):
    """A finished search."""

    config: Data
    sizes: Data
    """The key and the tensors' shapes in the call that was timed, one of many in a bucket."""
    us: Microseconds
    spread: float
    start: Data
    """The config that the winner had to beat. It is the baseline where `against` says so."""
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
    """The outline of the space or list that was searched."""
    specialisation: str
    """Names the compiles that were checked and timed; other calls in a bucket may need others."""
    library: Gain | None = None
    """The gain over the vendor's library, where a command has timed that."""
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
    buckets: Data | None = None
    """By name, "pow2" or the upper bounds. A function's buckets are left out."""

    @property
    def is_shortlist(self) -> bool:
        """Whether `diff` searched only a few configs. Such a winner serves no ordinary call."""
        return self.space.get("rules") == [SHORTLIST]

    @property
    def knob_notes(self) -> list[str]:
        return [f"{knob} never changed the code" for knob in self.inert_knobs]

    @property
    def remarks(self) -> list[str]:
        flaws = ", ".join(f"{name} {flaw}" for name, flaw in (self.flaws or {}).items())
        pending = [f"the check will be repeated on other data, since {flaws}"] if flaws else []
        return [*self.notes, *pending, *self.knob_notes]


class Record(Struct):
    PATTERN: ClassVar = "*/*-" + "[0-9a-f]" * 16 + "*.json"

    problem: Problem
    results: list[SearchResult] = []
    """One for each version of the space and each baseline, the newest first."""
    measurements: list[Measurement] = []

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

    @property
    def has_full_identity(self) -> bool:
        """Whether its problem states all that a problem can. Such records list their kernels."""
        return all(result.kernels is not None for result in self.results)

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        """Whether these are the sizes of its key, or of a call that was tuned in its bucket."""
        keys = [self.problem.key, *(result.sizes for result in self.results)]
        return any(holds_sizes(key, sizes) for key in keys)

    def result_for(self, space: Data, baseline: Data | None = None) -> SearchResult | None:
        """Return the result for a space and any given baseline, unless its winner proved wrong."""
        for result in self.results:
            if result.space == space and baseline in (None, result.baseline):
                return None if self.is_rejected(result.config) else result
        return None

    def with_status(self, *statuses: str) -> list[Measurement]:
        return [tried for tried in self.measurements if tried.status in statuses]

    def rejected(self) -> dict[str, Measurement]:
        """Return by text the configs that are wrong, crash or hang, and their duplicates."""
        failures = self.with_status("wrong", *CRASHES)
        if failures and self._minority_won():
            failures = [failure for failure in failures if not failure.is_outvoted]
            for accepted in self.with_status("ok"):
                failures.append(replace(accepted, status="wrong", reason="it is outvoted"))
        rejected = {canonical(failure.config): failure for failure in failures}
        return rejected | {
            canonical(twin.config): original
            for twin in self.measurements
            if rejected and twin.same_as and (original := rejected.get(canonical(twin.same_as)))
        }

    def _minority_won(self) -> bool:
        """Count the votes again, in a record that does not say on what its winner has passed."""
        if not self.results or any(result.checked for result in self.results):
            return False
        accepted = _configs(self.with_status("ok"))
        return any(outvotes(_configs(group), accepted) for group in self._outvoted())

    def _outvoted(self) -> list[list[Measurement]]:
        """Return the outvoted configs, in groups that agreed and so were given the same reason."""
        groups = defaultdict(list)
        for tried in self.measurements:
            if tried.is_outvoted:
                groups[tried.reason].append(tried)
        return list(groups.values())

    def lapsed(self, is_open: Callable[[Data], object]) -> list[Measurement]:
        """Return the outvoted configs that would not be outvoted by the configs still open."""
        voters = list(filter(is_open, _configs(self.with_status("ok"))))
        lapsed = []
        for group in self._outvoted():
            losers = [loser for loser in group if is_open(loser.config)]
            if not outvotes(voters, _configs(losers)):
                lapsed += losers
        return lapsed

    def is_rejected(self, config: Data) -> bool:
        return canonical(config) in self.rejected()

    def is_outside(self, config: Data) -> bool:
        return any(tried.is_outside and tried.config == config for tried in self.measurements)

    def timed(self) -> list[Measurement]:
        """Return the measurements of the space's configs that have a time, fastest first."""
        timed = [tried for tried in self.measurements if tried.us and not tried.is_outside]
        return sorted(timed, key=lambda tried: tried.time or 0)

    def fastest_configs(self) -> list[Data]:
        return _configs(self.timed())

    def runners_up(self) -> list[Data]:
        """Return the fastest configs with their duplicates, which may differ on another call."""
        groups = {canonical(config): [config] for config in self.fastest_configs()}
        for twin in self.measurements:
            if twin.same_as and not twin.is_outside:
                groups.get(canonical(twin.same_as), []).append(twin.config)
        return [config for group in groups.values() for config in group]

    def add(self, measurements: Iterable[Measurement]) -> None:
        """Add measurements. A config's newer one replaces its older one."""
        together = [*self.measurements, *measurements]
        self.measurements = list({canonical(tried.config): tried for tried in together}.values())

    def adopt(self, result: SearchResult) -> None:
        """Make a result the newest, in place of any for the same space and baseline."""
        same = result.space, result.baseline
        self.results = [result, *(old for old in self.results if (old.space, old.baseline) != same)]

    def merge(self, other: "Record") -> None:
        """Take in another record. Its winners replace ours, so that all who import it agree."""
        for result in reversed(other.results):
            self.adopt(result)
        # A config stays wrong even if it passed elsewhere: other inputs may hide the fault.
        self.add([*other.measurements, *self.with_status("wrong")])


def _configs(measurements: Iterable[Measurement]) -> list[Data]:
    return [measurement.config for measurement in measurements]


class RecordSummary(NamedTuple):
    problem: Problem
    winner: Data | None
    rejected: set[str]
    """The text of each config that is wrong, crashes or hangs."""
    record: Callable[[], Record | None]
    """Reads the whole record, which is shared and must not be edited."""


def summary_of(record: Record, read: Callable[[], Record | None]) -> RecordSummary:
    rejected = record.rejected()
    winners = (
        result.config
        for result in record.results
        if canonical(result.config) not in rejected and not record.is_outside(result.config)
    )
    return RecordSummary(record.problem, next(winners, None), set(rejected), read)


@dataclass(frozen=True)
class Knob:
    """How much one tuned parameter mattered in a search."""

    name: str
    losses: dict[str, float]
    """For each value, its best time divided by the best of all. The best value comes first."""

    @property
    def cost_without_best(self) -> float:
        """What is lost without its best value, even if the other knobs adapt."""
        return list(self.losses.values())[1]


def knobs_of(record: Record) -> list[Knob]:
    """Return the knobs that were timed at two values or more, the most important first."""
    times = {canonical(tried.config): tried.time for tried in record.measurements}
    best: defaultdict[str, dict[str, float]] = defaultdict(dict)
    timed = [
        (times.get(canonical(tried.same_as or tried.config)), tried.config)
        for tried in record.measurements
    ]
    ranked = sorted(((us, config) for us, config in timed if us), key=lambda pair: pair[0])
    for us, config in ranked:
        for name, value in config.items():
            best[name].setdefault(show(value), us / ranked[0][0])
    knobs = [Knob(name, losses) for name, losses in best.items() if len(losses) > 1]
    return sorted(knobs, key=lambda knob: -knob.cost_without_best)


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_=.,-]+", "_", text.replace(" ", ","))[:100]


def kernel_folder(kernel: str) -> str:
    return file_name(kernel).strip(".") or "kernel"


def require_positive(what: str, *figures: float | None) -> None:
    for figure in figures:
        if figure is not None and not figure > 0:
            raise ValueError(f"{what} cannot be {figure}")


def require_not_negative(what: str, *figures: float | None) -> None:
    if (least := min(filter(None, figures), default=0)) < 0:
        raise ValueError(f"{what} cannot be {least}")
