"""What a compile made: its resources, and a digest that is equal for equal machine code."""

import hashlib
import re
import struct
import subprocess
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import triton

_MATRIX = re.compile(
    r"\b(v_(?:mfma|wmma|smfmac)_\w+|(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*)"
)
_LOAD = re.compile(r"\b(?:global|buffer|flat)_load_(\w+)")
_PTX_LOAD = re.compile(r"\bld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_PTX_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global.*\], (\w+)")

_DOT = re.compile(r"\b(?:tt\.dot|ttng\.warp_group_dot|ttng\.tc_gen5_mma)\b")
_SCALED_DOT = re.compile(r"\b(?:tt\.dot|ttng\.tc_gen5_mma)_scaled\b")

Item = TypeVar("Item")
ScaledDot = Literal["native", "emulated"]


@dataclass(frozen=True)
class Binary:
    """Of one that cannot fit the GPU, only `lds_bytes` may be known."""

    lds_bytes: int
    digest: str = ""
    registers: int | None = None
    spills: int | None = None
    matrix_instruction: str | None = None
    load_bytes: int | None = None
    """What a thread fetches with the commonest global load. None where TMA moves the data."""
    scaled_dot: ScaledDot | None = None
    """What became of `tl.dot_scaled`, if the kernel has it."""
    has_dot: bool = False
    warps: int | None = None
    waves_per_simd: int | None = None
    """AMD's compiler's occupancy, which leaves LDS out."""


def summarise(compiled: Any) -> Binary:
    """Read a `CompiledKernel`. It need not be loaded, so no GPU is needed."""
    asm, metadata = compiled.asm, compiled.metadata
    assembly = asm.get("amdgcn") or asm.get("ptx") or ""
    usage = assembly if "hsaco" in asm else _cubin_usage(compiled.kernel)
    stack_bytes = _figure(r"STACK:(\d+)", usage)
    spills = _figure(r"\.vgpr_spill_count:\s*(\d+)", usage)
    launch = [getattr(metadata, name, None) for name in _LAUNCH_SETTINGS]
    return Binary(
        digest=hashlib.sha256(
            _loaded_sections(compiled.kernel) + repr(launch).encode()
        ).hexdigest(),
        lds_bytes=metadata.shared,
        registers=_figure(r"(?:\.vgpr_count|REG):\s*(\d+)", usage),
        spills=spills if stack_bytes is None else stack_bytes // 4,
        matrix_instruction=_commonest(_MATRIX.findall(assembly)),
        load_bytes=_commonest(_load_widths(assembly)),
        scaled_dot=_scaled_dot(asm.get("ttir", ""), asm.get("ttgir", "")),
        has_dot=bool(_DOT.search(asm.get("ttir", ""))),
        warps=metadata.num_warps,
        waves_per_simd=_figure(r"; Occupancy: (\d+)", assembly),
    )


def _scaled_dot(written: str, lowered: str) -> ScaledDot | None:
    """Where no instruction fits, Triton silently widens the operands and uses a plain dot."""
    if not _SCALED_DOT.search(written):
        return None
    has_new_dot = _DOT.search(lowered) and not _DOT.search(written)
    return "emulated" if has_new_dot or not _SCALED_DOT.search(lowered) else "native"


_LAUNCH_SETTINGS = ("shared", "num_warps", "num_ctas", "launch_cooperative_grid", "launch_pdl")


def _commonest(items: list[Item]) -> Item | None:
    return next((item for item, _ in Counter(items).most_common(1)), None)


def _load_widths(assembly: str) -> list[int]:
    if "cp.async.bulk.tensor" in assembly:  # The few other loads would mislead.
        return []
    return [
        *map(_load_width, _LOAD.findall(assembly)),
        *(int(count or 1) * int(bits) // 8 for count, bits in _PTX_LOAD.findall(assembly)),
        *(int(size, 0) for size in _PTX_COPY.findall(assembly)),
    ]


def _load_width(kind: str) -> int:
    """From the end of a load's name: `dwordx4` or `ushort` on CDNA, `b128` or `u16` on RDNA."""
    if words := re.search(r"dword(?:x(\d))?", kind):
        return 4 * int(words[1] or 1)
    if bits := re.search(r"[biu](\d+)", kind):
        return int(bits[1]) // 8
    return 1 if "byte" in kind else 2


def _figure(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    return int(match[1]) if match else None


def _cubin_usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file, suppress(OSError, RuntimeError):
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return ""


def _loaded_sections(elf: bytes) -> bytes:
    """Code and constants, without debug lines. On AMD the constants hold `waves_per_eu`."""
    program_bits, allocated = 1, 2
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, entries = struct.unpack_from("<HH", elf, 0x3A)
    sections = (
        struct.unpack_from("<4xIQ8xQQ", elf, table + i * entry_size) for i in range(entries)
    )
    return b"".join(
        elf[offset : offset + size]
        for kind, flags, offset, size in sections
        if kind == program_bits and flags & allocated
    )
