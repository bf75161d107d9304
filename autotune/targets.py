"""What each GPU allows: shared memory, wave size, last-level cache, peak rates and compiler knobs.

`TARGETS` lists the architectures, so that code can be compiled and judged with no device. The end
of the file asks ROCm's tools about this machine's GPUs, without loading torch or HIP.
"""

import os
import re
import shutil
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any

from autotune.errors import InputError, unknown_name
from autotune.programs import run_tool

KIB, MIB = 2**10, 2**20
MAX_THREADS = 1024
MOST_CHIPLETS = 8

COMMON_KNOBS = frozenset({"num_warps", "num_stages"})
AMD_KNOBS = frozenset({"waves_per_eu", "matrix_instr_nonkdim", "kpack"})
NVIDIA_KNOBS = frozenset({"num_ctas", "maxnreg"})
KNOBS = COMMON_KNOBS | AMD_KNOBS | NVIDIA_KNOBS

FACTS = ("vendor", "arch", "lds_bytes", "wave_size", "cu_count")
"""The fields of a target that a space's rules may name."""


@dataclass(frozen=True)
class Work:
    """The least work that one call must do. It turns times into rates, and exposes false times."""

    flops: float = 0
    bytes: float = 0
    operand_bits: int = 16


@dataclass(frozen=True)
class Target:
    """A GPU. Without a device, the figures are those of the architecture's flagship."""

    vendor: str
    arch: str
    lds_bytes: int
    wave_size: int
    cu_count: int
    cache_bytes: int
    """The size of the last level. On MI300 that is the 256 MB Infinity Cache, not the 4 MB L2."""
    knobs: frozenset[str]
    peak_tflops: float = inf
    """The dense 16-bit rate of the architecture's fastest part, rounded up."""
    peak_tbps: float = inf
    """The memory bandwidth of the architecture's fastest part, rounded up."""
    cus_per_chiplet: tuple[int, ...] = ()
    """One figure for each part of this architecture. A partition has whole chiplets."""
    name: str = ""
    """The device's product name. It is empty when code is only compiled."""

    @property
    def chiplets(self) -> int:
        counts = (self.cu_count / size for size in self.cus_per_chiplet)
        return next((int(count) for count in counts if count in range(1, MOST_CHIPLETS + 1)), 1)

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start before the last has ended: programmatic dependent launch."""
        return self.vendor == "nvidia" and int(self.arch.removeprefix("sm_")) >= 90

    @property
    def default_stages(self) -> int:
        return 2 if self.vendor == "amd" else 3

    @property
    def facts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FACTS}

    def lacks(self, name: str) -> bool:
        """Whether `name` is a compiler knob that this target refuses or ignores."""
        return name in KNOBS - COMMON_KNOBS - self.knobs

    def fastest_possible_us(self, work: Work) -> float:
        tflops = self.peak_tflops * max(1, 16 / work.operand_bits)
        # Writes may still be in the cache when the kernel ends.
        traffic = max(0, work.bytes - self.cache_bytes)
        return max(work.flops / tflops, traffic / self.peak_tbps) / 1e6


# Triton forces kpack to 1 on gfx950, and RDNA's matrix instruction has one shape.
_CDNA4 = AMD_KNOBS - {"kpack"}
_RDNA = frozenset({"waves_per_eu"})

TARGETS = {
    target.arch: target
    for target in (
        Target("amd", "gfx90a", 64 * KIB, 64, 110, 8 * MIB, AMD_KNOBS, 200, 1.7),
        Target("amd", "gfx942", 64 * KIB, 64, 304, 256 * MIB, AMD_KNOBS, 1350, 6.2, (38, 20, 16)),
        Target("amd", "gfx950", 160 * KIB, 64, 256, 256 * MIB, _CDNA4, 2600, 8.2, (32,)),
        Target("amd", "gfx1100", 64 * KIB, 32, 96, 96 * MIB, _RDNA),
        Target("amd", "gfx1201", 64 * KIB, 32, 64, 64 * MIB, _RDNA),
        # We know no size for its cache, so the flush assumes that of the earlier Instinct GPUs.
        Target("amd", "gfx1250", 320 * KIB, 32, 256, 256 * MIB, _RDNA),
        Target("nvidia", "sm_80", 163 * KIB, 32, 108, 40 * MIB, NVIDIA_KNOBS, 360, 2.5),
        Target("nvidia", "sm_86", 99 * KIB, 32, 84, 6 * MIB, NVIDIA_KNOBS),
        Target("nvidia", "sm_89", 99 * KIB, 32, 142, 96 * MIB, NVIDIA_KNOBS),
        Target("nvidia", "sm_90", 227 * KIB, 32, 132, 50 * MIB, NVIDIA_KNOBS, 1100, 5.0),
        Target("nvidia", "sm_100", 227 * KIB, 32, 148, 126 * MIB, NVIDIA_KNOBS),
        Target("nvidia", "sm_103", 227 * KIB, 32, 148, 126 * MIB, NVIDIA_KNOBS),
        Target("nvidia", "sm_110", 227 * KIB, 32, 20, 32 * MIB, NVIDIA_KNOBS),
        Target("nvidia", "sm_120", 99 * KIB, 32, 188, 128 * MIB, NVIDIA_KNOBS),
        Target("nvidia", "sm_121", 99 * KIB, 32, 48, 24 * MIB, NVIDIA_KNOBS),
    )
}

INTERPRETER = Target("cpu", "interpreter", 227 * KIB, 32, 4, 0, frozenset(), name="interpreter")

PRODUCTS = {
    "MI210": ("gfx90a", 104),
    "MI250": ("gfx90a", 104),
    "MI250X": ("gfx90a", 110),
    "MI300A": ("gfx942", 228),
    "MI300X": ("gfx942", 304),
    "MI308X": ("gfx942", 80),
    "MI325X": ("gfx942", 304),
    "MI350P": ("gfx950", 128),
    "MI350X": ("gfx950", 256),
    "MI355X": ("gfx950", 256),
}
"""The architecture and the compute units of each of AMD's Instinct products."""

_SLOWER_TBPS = {"H100 PCIe": 2.1, "H100 NVL": 4.0, "H100": 3.4, "MI300": 5.4, "MI308": 5.4}
"""The bandwidths, rounded up, of the parts that are well behind their architecture's fastest."""


def peak_rates(arch: str, device_name: str, operand_bits: int) -> tuple[float, float]:
    """Return the TFLOPS and GB/s that no true measurement on a GPU exceeds."""
    target = family_of(arch)
    own = (tbps for name, tbps in _SLOWER_TBPS.items() if name in device_name)
    return target.peak_tflops * max(1, 16 / operand_bits), 1e3 * next(own, target.peak_tbps)


def target_named(name: str | Target) -> Target:
    """Return the target for an architecture or a product, such as `gfx942`, `sm_90` or `MI355X`."""
    if isinstance(name, Target):
        return name
    if product := PRODUCTS.get(name.strip().upper()):
        return replace(TARGETS[product[0]], cu_count=product[1])
    arch = re.sub(r"^sm_?(\d+)a?$", r"sm_\1", name.strip().lower().partition(":")[0])
    if arch in TARGETS:
        return TARGETS[arch]
    if re.fullmatch(r"gfx(11[057][0-3]|120[01])", arch):
        return family_of(arch)
    raise InputError(unknown_name("target", name, TARGETS))


def family_of(arch: str) -> Target:
    """Return the listed target most like `arch`. A real device then supplies its own limits."""
    if arch in TARGETS:
        return TARGETS[arch]
    relatives = {"sm_": "sm_89", "gfx9": "gfx90a", "gfx125": "gfx1250", "gfx12": "gfx1201"}
    matches = (relative for prefix, relative in relatives.items() if arch.startswith(prefix))
    return replace(TARGETS[next(matches, "gfx1100")], arch=arch, peak_tflops=inf, peak_tbps=inf)


@dataclass(frozen=True)
class RocmGpu:
    """One of this machine's GPUs, as `rocminfo` describes it."""

    arch: str
    name: str
    cu_count: int
    """The CUs of one partition, if the GPU is divided."""


def find_rocm_program(name: str) -> str | None:
    """Look for one of ROCm's tools on the path, and then in ROCm's own folder."""
    home = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    return shutil.which(name) or shutil.which(name, path=home / "bin")


def visible_rocm_gpus() -> list[RocmGpu]:
    """List the GPUs in the order in which HIP numbers them. Without `rocminfo` there are none."""
    program = find_rocm_program("rocminfo")
    agents = re.split(r"(?m)^Agent \d+", run_tool([program], 30).output) if program else []
    gpus = []
    for agent in agents:
        # An agent's own fields come first, and its ISA repeats some of their names.
        facts = dict(reversed(re.findall(r"(?m)^ *([A-Za-z ]+): +(.*?) *$", agent)))
        if facts.get("Name", "").startswith("gfx") and facts.get("Compute Unit", "").isdigit():
            name, cu_count = facts.get("Marketing Name", ""), int(facts["Compute Unit"])
            gpus.append(RocmGpu(facts["Name"], name, cu_count))
    # rocminfo honours ROCR_VISIBLE_DEVICES, and HIP then chooses among what is left.
    chosen = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES") or ""
    if re.fullmatch(r"\d+(,\d+)*", chosen):
        return [gpus[number] for number in map(int, chosen.split(",")) if number < len(gpus)]
    return gpus


def rocm_gpu_at(device: int) -> RocmGpu | None:
    return next(iter(visible_rocm_gpus()[device : device + 1]), None)
