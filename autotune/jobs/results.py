"""What `diff`, `explain` and `recheck` find, as it is returned, printed and stored."""

import statistics
from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec import Struct

from autotune.fingerprint import digest
from autotune.search.verdict import Gain, Verdict, judge
from autotune.space.keys import holds_sizes
from autotune.space.values import Data, show
from autotune.store.records import (
    Knob,
    file_name,
    require_not_negative,
    require_positive,
    require_possible,
)

TOLERANCE = 0.03
"""The share of a margin that may be lost, beyond the noise."""


class ShapeResult(Struct, frozen=True, kw_only=True):
    """Of one shape. The store keeps the latest of each kind for a workload, shape and GPU."""

    PATTERN: ClassVar[str]

    workload: str
    kernel: str
    shape: Data
    name: str = ""
    """What a list of shapes calls it."""
    source: Literal["device", "interpreted", "compile-only"]
    device: str
    arch: str
    cu_count: int
    triton: str
    date: str
    """When the command began, so it is the same for all of its shapes."""
    notes: list[str] = []

    @property
    def subject(self) -> object:
        """What tells it from others of its workload, shape and GPU."""
        raise NotImplementedError

    @property
    def stem(self) -> str:
        where = [self.source, self.device, self.arch, self.cu_count]
        identity = digest([self.workload, self.kernel, self.shape, where, self.subject])
        return self.PATTERN.replace("*.json", f"{file_name(show(self.shape))}.{identity}")

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return holds_sizes(self.shape, sizes)

    @property
    def label(self) -> str:
        return f"{self.name} {show(self.shape)}".strip()


class LaunchFigures(Struct, frozen=True, kw_only=True):
    """One launch. The interpreter compiles nothing, so it gives only the grid."""

    kernel: str
    programs: int
    last_wave: int
    """How many CUs its last wave has a program for."""
    warps: int | None = None
    registers: int | None = None
    spills: int | None = None
    lds_bytes: int | None = None
    load_bytes: int | None = None
    matrix_instruction: str | None = None
    occupancy: int | None = None
    """How many of its programs a CU can hold at once."""
    capped_by: str | None = None
    code: str | None = None
    """Equal for equal machine code."""
    us: float | None = None


class Side(Struct, frozen=True):
    """One version of a kernel in a diff, with a config for each of its tuned calls."""

    name: str
    configs: list[Data] = []
    launches: list[LaunchFigures] = []
    samples: list[float] = []

    @property
    def us(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None


DiffVerdict = Verdict | Literal["wrong", "failed"] | None
"""None where nothing was timed, and nothing failed."""


class ShapeDiff(ShapeResult, frozen=True, kw_only=True):
    PATTERN: ClassVar = ".diffs/*.json"

    old: Side
    new: Side
    outputs: Literal["agree", "differ", "unchecked"] = "unchecked"
    failure: str | None = None
    """Why the new side is wrong or cannot run."""
    gain: Gain | None = None

    def validate(self) -> None:
        require_positive("a time", *self.old.samples, *self.new.samples)
        require_possible(self.gain)

    @property
    def subject(self) -> str:
        return self.old.name

    @property
    def verdict(self) -> DiffVerdict:
        if self.failure is not None:
            return "wrong" if self.outputs == "differ" else "failed"
        return self.gain.verdict if self.gain else None

    @property
    def speedup(self) -> float | None:
        """The old side's time over the new one's."""
        return self.gain.speedup if self.gain else None


class Diff(list[ShapeDiff]):
    """Each shape's, with the verdict over all of them."""

    @property
    def gain(self) -> Gain | None:
        """Every shape counts alike: the nth sample is the geomean of the shapes' nth."""
        if not self or not all(each.gain for each in self):
            return None
        new, old = (
            [*map(statistics.geometric_mean, zip(*(side.samples for side in sides), strict=False))]
            for sides in ([each.new for each in self], [each.old for each in self])
        )
        return judge(new, old, "old")

    @property
    def verdict(self) -> DiffVerdict:
        failures = sorted(
            (each for each in self if each.failure), key=lambda e: e.verdict != "wrong"
        )
        return failures[0].verdict if failures else gain.verdict if (gain := self.gain) else None

    @property
    def speedup(self) -> float | None:
        return gain.speedup if (gain := self.gain) else None


Cause = Literal["spills", "last wave", "unaligned loads", "matrix instructions", "edge"]


class Finding(Struct, frozen=True):
    cause: Cause
    text: str


class Roofline(Struct, frozen=True):
    bound: Literal["compute", "memory"]
    least_us: float
    """At the GPU's peak rate."""
    share: float | None
    """The least time over the measured one."""


class Explanation(ShapeResult, frozen=True, kw_only=True):
    PATTERN: ClassVar = ".explanations/*.json"

    key: Data
    config: Data
    us: float | None = None
    roofline: Roofline | None = None
    launches: list[LaunchFigures]
    findings: list[Finding]
    knobs: list[Knob] = []

    def validate(self) -> None:
        require_not_negative("a time", self.us, *(launch.us for launch in self.launches))
        require_positive("a count of CUs", self.cu_count)

    @property
    def subject(self) -> Data:
        return self.key


class Margin(Struct, frozen=True):
    """A winner's speed-up over the library or a runner-up, as it was stored and as it is now."""

    rival: str
    stored: float | None
    now: Gain
    holds: bool


Status = Literal["broken", "wrong", "slower", "missed", "unreached", "ok"]
"""A winner gets the first that applies."""


class Rechecked(ShapeResult, frozen=True, kw_only=True):
    PATTERN: ClassVar = ".rechecks/*.json"

    table: str
    key: Data
    config: Data | None
    status: Status
    reasons: list[str] = []
    margins: list[Margin] = []
    launches: list[LaunchFigures] = []
    update: Literal["carried", "raced"] | None = None
    updated_config: Data | None = None
    passes: bool
    """Whether it is `ok`, or an update has made up for what was not."""

    def validate(self) -> None:
        require_possible(*(margin.now for margin in self.margins))

    @property
    def subject(self) -> list[object]:
        return [self.table, self.key]
