"""The build and GPU that a solution index belongs to. On any other it names something else."""

from dataclasses import dataclass

from autotune.fingerprint import digest
from autotune.inputs.datatypes import on_device
from autotune.inputs.gemm import OPERAND_TYPES, Gemm

_ROCM_6_4, _ROCM_7 = 1200, 100_000


@dataclass(frozen=True)
class Library:
    version: int
    git: str
    arch: str
    """With its features, as in `gfx942:sramecc+:xnack-`."""
    device: str
    cu_count: int | None = None

    @property
    def id(self) -> str:
        """Format 1's. Stored races are filed under it."""
        names = ("version", "git", "arch", "device", "cu_count")
        return digest({name: getattr(self, name) for name in names})[:8]

    @property
    def gfx(self) -> str:
        return self.arch.partition(":")[0]

    @property
    def reads_overrides(self) -> bool:
        return self.version >= _ROCM_6_4

    @property
    def is_rocm_7(self) -> bool:
        return self.version >= _ROCM_7

    def options_for(self, gemm: Gemm) -> dict[str, str]:
        types = {name: self._spelling(getattr(gemm, name)) for name in OPERAND_TYPES}
        return gemm.options() | types

    def _spelling(self, datatype: str) -> str:
        """A type as this build names it. ROCm 7 first gave the FNUZ formats names of their own."""
        name = on_device(datatype, self.gfx).name
        return name if self.is_rocm_7 else name.replace("_fnuz", "")

    def is_build(self, git: str) -> bool:
        """Whether a git version is this build's. Tools abbreviate it, and torch drops `-dirty`."""
        ours, theirs = (each.removesuffix("-dirty") for each in (self.git, git))
        return bool(theirs) and (ours.startswith(theirs) or theirs.startswith(ours))

    def __str__(self) -> str:
        gpu = ", ".join([self.gfx, *[f"{self.cu_count} CUs"] * bool(self.cu_count)])
        return f"hipBLASLt {self.version} ({self.git}) on {self.device or 'a GPU'} ({gpu})"
