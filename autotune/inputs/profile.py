"""Where a program's GPU time goes, by kernel: from running the program, or from torch's trace."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, Literal

import msgspec
from msgspec import Struct

from autotune.errors import InputError
from autotune.fingerprint import digest
from autotune.inputs.profiler import stream_events
from autotune.programs import PROFILE_FOLDER, run_workload, startup_variables
from autotune.store.records import now

MAX_KERNELS = 50_000

Kind = Literal[
    "triton-tuner", "triton-plain", "triton-decorated", "triton-by-name",
    "gluon-plain", "inductor", "vendor-gemm", "other",
]  # fmt: skip
"""A trace does not say what launched a kernel, so there Triton's can only be told by name."""

_COPY = re.compile(r"Mem(cpy|set)\b")
_INDUCTORS = re.compile(r"triton_($|(poi|red|per|tem|for|spl|unk|mix)_)")
_LIBRARIES_OWN = re.compile(
    r"_Z|__amd_|(Custom_)?Cijk_|(sm\d+|volta|turing|ampere|hopper)_|nvjet|cu(dnn|blas|tlass)|"
    r"kernel_cutlass|[nrm]s?ccl|fmha|igemm_|naive_conv|batched_transpose|(?i:miopen)|"
    r"(Sub|Op)\w*Tensor|Im\dd2Col|transpose_[NC]|bmm_[A-Z]"
)
"""How those names begin that are plain identifiers, as a Triton kernel's is, but are not one."""
_GEMM = re.compile(r"(?i)gem[mv]|Cijk_|nvjet|splitKreduce")
_CONVOLUTION = re.compile(r"(?i)conv(?!er)|fprop|[dw]grad|igemm_|implicit_?gemm|cudnn")


class KernelTime(Struct, frozen=True):
    kernel: str
    us: float
    calls: int
    kind: Kind
    constexprs: dict[str, list[int | bool]] = {}
    """For a Triton kernel that was seen to load, the integers that each constexpr was given."""


class Profile(Struct, frozen=True):
    PATTERN: ClassVar = ".profiles/*.json"

    kernels: list[KernelTime]
    """The costliest first."""
    device: str
    """Empty for a trace, and if the workload used no GPU."""
    date: str
    gaps: list[str] = []
    """Why some processes were not recorded in full."""

    @property
    def stem(self) -> str:
        """A command line may hold a secret, so a program is known by its kernels."""
        return f".profiles/{digest([self.device, sorted(timed.kernel for timed in self.kernels)])}"

    @property
    def kernel(self) -> str:
        return "profile"

    def has_sizes(self, sizes: Mapping[str, int]) -> bool:
        return not sizes


class _Loaded(Struct):
    kind: Kind
    constexprs: dict[str, list[int | bool]]


class _Recording(Struct):
    """What `startup/recorder.py` saves in one process."""

    times: dict[str, tuple[int, float]]
    triton: dict[str, _Loaded]
    device: str
    gap: str


def profile_workload(command: Sequence[str]) -> tuple[Profile, int | None]:
    """Run a workload, and return its profile with its exit status."""
    with TemporaryDirectory(prefix="autotune-", ignore_cleanup_errors=True) as folder:
        quiet = {"KINETO_LOG_LEVEL": "6"}  # Or torch's profiler prints two lines for each window.
        ours = startup_variables(os.environ, PROFILE_FOLDER, folder)
        status = run_workload(command, {**quiet, **os.environ, **ours})
        saved = (path.read_bytes() for path in sorted(Path(folder).glob("*.json")))
        recordings = [msgspec.json.decode(text, type=_Recording) for text in saved]
    loaded = {name: found for process in recordings for name, found in process.triton.items()}
    times = ((name, *total) for process in recordings for name, total in process.times.items())
    devices = sorted({process.device for process in recordings} - {""})
    gaps = sorted({process.gap for process in recordings} - {""})
    return Profile(_ranked(times, loaded), ", ".join(devices), now(), gaps), status


def profile_trace(path: Path) -> Profile:
    def times() -> Iterable[tuple[str, int, float]]:
        for event in stream_events(path):
            if str(event.get("cat")).lower() == "kernel":
                name, us = event.get("name"), event.get("dur", 0)
                if not (isinstance(name, str) and isinstance(us, int | float) and 0 <= us < 1e15):
                    raise InputError(f"{path} has a kernel with no name or no duration")
                yield name, 1, us

    return Profile(_ranked(times(), None), "", now())


def _ranked(
    times: Iterable[tuple[str, int, float]], loaded: Mapping[str, _Loaded] | None
) -> list[KernelTime]:
    """Add up calls and times by name. `loaded` has every Triton kernel, if they were watched."""
    totals: dict[str, tuple[int, float]] = {}
    for symbol, calls, us in times:
        name = symbol.removesuffix(" [clone .kd]").removesuffix(".kd")  # ROCm's gaps.
        if not _COPY.match(name):
            calls_before, us_before = totals.get(name, (0, 0))
            totals[name] = calls_before + calls, us_before + us
        if len(totals) > MAX_KERNELS:
            raise InputError(f"there are more than the limit of {MAX_KERNELS:,} kernels")

    def timed(name: str, calls: int, us: float) -> KernelTime:
        if loaded and name in loaded:
            return KernelTime(name, us, calls, loaded[name].kind, loaded[name].constexprs)
        return KernelTime(name, us, calls, _kind_by_name(name, may_be_triton=loaded is None))

    kernels = [timed(name, calls, round(us, 3)) for name, (calls, us) in totals.items()]
    return sorted(kernels, key=lambda kernel: -kernel.us)


def _kind_by_name(name: str, may_be_triton: bool) -> Kind:
    if _INDUCTORS.match(name):
        return "inductor"
    if may_be_triton and name.isidentifier() and not _LIBRARIES_OWN.match(name):
        return "triton-by-name"
    return "vendor-gemm" if _GEMM.search(name) and not _CONVOLUTION.search(name) else "other"
