"""The results of `diff`, `explain`, `recheck` and `compare`, as they are returned and stored."""

from collections.abc import Mapping
from operator import attrgetter
from statistics import geometric_mean, median
from typing import Any, ClassVar, Literal, NamedTuple

from msgspec import Struct, field

from autotune.amd.race import Solution
from autotune.device.timing import Comparison, Timing
from autotune.fingerprint import digest
from autotune.inputs.gemm import Gemm
from autotune.search.verdict import LEAST_SAMPLES, Gain, Verdict, judge
from autotune.space.values import Data, holds_sizes, show
from autotune.store.records import (
    Knob,
    file_name,
    require_not_negative,
    require_positive,
)

TOLERANCE = 0.03
"""The share of a margin that may be lost, beyond the noise."""


class Terms(NamedTuple):
    """A vendor's own words for the parts of its GPUs."""

    unit: str
    units: str
    memory: str


def terms_for(arch: str) -> Terms:
    if arch.startswith("sm_"):
        return Terms("SM", "SMs", "shared memory")
    return Terms("compute unit", "compute units", "shared memory (LDS)")


class ShapeResult(Struct, frozen=True, kw_only=True):
    """A result for one shape. The store keeps the latest of each kind, workload, shape and GPU."""

    PATTERN: ClassVar[str]
    SUBJECT: ClassVar["attrgetter[Any]"]
    """Gives what tells apart the results of one kind that share a workload, a shape and a GPU."""

    workload: str
    kernel: str
    shape: Data
    name: str = ""
    """The shape's name, if it came from a list that gives one."""
    source: Literal["device", "interpreted", "compile-only"]
    device: str
    arch: str
    cu_count: int
    triton: str
    date: str
    """When the command began, which is the same for all of its shapes."""
    notes: list[str] = []

    @property
    def stem(self) -> str:
        where = [self.source, self.device, self.arch, self.cu_count]
        identity = digest([self.workload, self.kernel, self.shape, where, self.SUBJECT(self)])
        return self.PATTERN.replace("*.json", f"{file_name(show(self.shape))}.{identity}")

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return holds_sizes(self.shape, sizes)

    @property
    def label(self) -> str:
        return f"{self.name} {show(self.shape)}".strip()


class LaunchFigures(Struct, frozen=True, kw_only=True):
    """A launch's grid and machine code. The interpreter gives only the grid."""

    kernel: str
    programs: int
    last_wave: int
    """How many CUs get a program in the last wave."""
    warps: int | None = None
    registers: int | None = None
    """A thread's share of the register file. On AMD that is its VGPRs and AGPRs, with padding."""
    vgprs: int | None = None
    agprs: int | None = None
    sgprs: int | None = None
    spills: int | None = None
    lds_bytes: int | None = None
    load_bytes: int | None = None
    matrix_instruction: str | None = None
    occupancy: int | None = None
    """How many programs a CU can hold at once."""
    capped_by: str | None = None
    """Every resource that allows no more, as in "registers and LDS"."""
    main_loop: dict[str, int] | None = None
    """How many instructions of each kind the main loop has."""
    code: str | None = None
    """A digest of the machine code."""
    us: float | None = None


class Side(Struct, frozen=True):
    """One version of a kernel in a diff, with a config for each of its tuned calls."""

    name: str
    configs: list[Data] = []
    launches: list[LaunchFigures] = []
    samples: list[float] = []

    @property
    def us(self) -> float | None:
        return median(self.samples) if self.samples else None


DiffVerdict = Verdict | Literal["wrong", "failed"] | None
"""None where nothing was timed, and nothing failed."""


class ShapeDiff(ShapeResult, frozen=True, kw_only=True):
    PATTERN: ClassVar = ".diffs/*.json"
    SUBJECT: ClassVar = attrgetter("old.name")

    old: Side
    new: Side
    outputs: Literal["agree", "differ", "unchecked"] = "unchecked"
    failure: str | None = None
    """Why the new side is wrong or cannot run."""
    gain: Gain | None = None

    def validate(self) -> None:
        require_positive("a time", *self.old.samples, *self.new.samples)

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
    """The result for each shape, with a verdict over all of them."""

    @property
    def gain(self) -> Gain | None:
        """Every shape counts alike: the nth sample is the geomean of the shapes' nth samples."""
        if not self or not all(shape.gain for shape in self):
            return None
        new = zip(*(shape.new.samples for shape in self), strict=False)
        old = zip(*(shape.old.samples for shape in self), strict=False)
        return judge([*map(geometric_mean, new)], [*map(geometric_mean, old)], "old")

    @property
    def verdict(self) -> DiffVerdict:
        if failures := {shape.verdict for shape in self if shape.failure}:
            return "wrong" if "wrong" in failures else "failed"
        return gain.verdict if (gain := self.gain) else None

    @property
    def speedup(self) -> float | None:
        return gain.speedup if (gain := self.gain) else None


Cause = Literal["spills", "last wave", "unaligned loads", "matrix instructions", "edge", "knob"]


class Finding(Struct, frozen=True):
    cause: Cause
    text: str
    change: Data | None = None
    """The knob and the value that were timed, if this is advice."""
    gain: Gain | None = None


class Roofline(Struct, frozen=True):
    bound: Literal["compute", "memory"]
    least_us: float
    """The time that the work would take at the GPU's peak rate."""
    share: float | None
    """The least time over the measured one."""


class Explanation(ShapeResult, frozen=True, kw_only=True):
    PATTERN: ClassVar = ".explanations/*.json"
    SUBJECT: ClassVar = attrgetter("key")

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


class Margin(Struct, frozen=True):
    """A winner's speed-up over the library or a runner-up, as it was stored and as it is now."""

    rival: str
    stored: float | None
    now: Gain
    holds: bool


Status = Literal["broken", "wrong", "slower", "missed", "unreached", "ok"]
"""A winner gets the first of these that applies."""


class Rechecked(ShapeResult, frozen=True, kw_only=True):
    PATTERN: ClassVar = ".rechecks/*.json"
    SUBJECT: ClassVar = attrgetter("table", "key")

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
    """Whether the status is `ok`, or an update has mended what was wrong."""


class ComparisonSetup(Struct, frozen=True):
    """What was compared, and where."""

    kernel: str
    library: str
    device: str
    arch: str
    cu_count: int


class StoredComparison(Comparison, frozen=True, kw_only=True):
    """The latest `autotune compare` of one shape and kernel, on one model of GPU."""

    PATTERN: ClassVar = ".comparisons/*.json"

    gemm: Gemm | None = None
    shape: Data = field(default_factory=dict)
    """The sizes and settings of an operation that is no logged GEMM."""
    name: str = ""
    count: int = 1
    setup: ComparisonSetup = field(name="venue")
    status: Literal["compared", "inexpressible", "failed"] = "compared"
    configs: list[Data] = field(default_factory=list)
    """Triton's winners, one for each tuned call."""
    problems: list[str] = field(default_factory=list)
    """The ids of the searches that found the `configs`."""
    solution: Solution | None = None
    """What the `raced` arm ran."""
    notes: list[str] = field(default_factory=list)

    @property
    def sizes(self) -> Data:
        return self.gemm.torch_sizes if self.gemm else self.shape

    @property
    def stem(self) -> str:
        # These fields are named one by one, so that a new field cannot rename stored files.
        fields = "kernel", "library", "device", "arch", "cu_count"
        setup = {name: getattr(self.setup, name) for name in fields}
        identity = digest([self.gemm.id if self.gemm else self.shape, setup])
        return f".comparisons/{file_name('x'.join(map(str, self.sizes.values())))}.{identity}"

    @property
    def kernel(self) -> str:
        return self.setup.kernel

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return holds_sizes(self.sizes, sizes)

    @property
    def leaders(self) -> list[Timing]:
        return super().leaders if self.status == "compared" else []

    @property
    def remarks(self) -> list[str]:
        """The notes, and a warning if the stored samples are too few to judge."""
        if any(len(arm.samples) < LEAST_SAMPLES for arm in self.arms):
            return [*self.notes, "it has too few samples for a verdict; compare again"]
        return self.notes

    @property
    def default_us(self) -> float:
        """The time that all the workload's calls of this shape take with the library."""
        default = self.arm("library")
        return default.us * self.count if default and self.leaders else 0.0

    @property
    def saved_us(self) -> float:
        """The time that the winner saves over all calls. A gain within the noise saves nothing."""
        if self.default_us and all(arm.name != "library" for arm in self.leaders):
            return self.default_us - self.leaders[0].us * self.count
        return 0.0
