"""How many of a kernel's programs a CU can hold at once, and which resource caps that."""

from typing import NamedTuple

from autotune.backends.binary import Binary
from autotune.space.keys import cdiv
from autotune.targets import KIB, Target

_SIMDS = 4
"""In a CU of CDNA, and in an SM. Each has its own registers."""
_CDNA_REGISTERS, _CDNA_WAVES = 512, 8
_NVIDIA_REGISTERS = 512
_NVIDIA_SLOTS = {
    "sm_80": (64, 32),
    "sm_86": (48, 16),
    "sm_89": (48, 24),
    "sm_90": (64, 32),
    "sm_100": (64, 32),
}
"""The most warps, and the most programs, on an SM."""


class Occupancy(NamedTuple):
    programs: int
    capped_by: str


def occupancy(binary: Binary, target: Target) -> Occupancy | None:
    """None for an architecture whose limits are not listed here."""
    warps, registers, lds_bytes = binary.warps, binary.registers, binary.lds_bytes
    if not warps or not registers:
        return None
    if target.arch in _NVIDIA_SLOTS:
        most_warps, most_programs = _NVIDIA_SLOTS[target.arch]
        limits = {
            "warp slots": min(most_warps // warps, most_programs),
            "registers": _SIMDS * (_NVIDIA_REGISTERS // _rounded_up(registers, 8)) // warps,
            # The driver keeps 1 KiB for each program.
            "LDS": (target.lds_bytes + KIB) // _rounded_up(lds_bytes + KIB, 128),
        }
    elif target.arch.startswith("gfx9") and binary.waves_per_simd:
        limits = {
            "warp slots": _SIMDS * _CDNA_WAVES // warps,
            "registers": _SIMDS * (_CDNA_REGISTERS // _rounded_up(registers, 8)) // warps,
            "LDS": target.lds_bytes // max(lds_bytes, 1),
            "waves_per_eu or scalar registers": _SIMDS * binary.waves_per_simd // warps,
        }
    else:
        return None
    cap = min(limits, key=limits.__getitem__)
    return Occupancy(limits[cap], cap)


def _rounded_up(count: int, step: int) -> int:
    return cdiv(count, step) * step
