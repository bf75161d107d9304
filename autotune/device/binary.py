"""A `Binary` is what a search needs to know of a compiled kernel. A compile worker reads it."""

import functools
import hashlib
import re
import statistics
import struct
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import triton

ScaledDot = Literal["native", "emulated"]


@dataclass(frozen=True)
class Binary:
    """A summary of a compiled kernel. If it cannot fit the GPU, only `lds_bytes` may be known."""

    lds_bytes: int
    digest: str = ""
    """Equal for kernels that have the same machine code and launch settings."""
    registers: int | None = None
    spills: int | None = None
    matrix_instruction: str | None = None
    load_bytes: int | None = None
    """What a thread fetches with the commonest global load. None where TMA moves the data."""
    scaled_dot: ScaledDot | None = None
    """How `tl.dot_scaled` was compiled, if the kernel uses it."""
    has_dot: bool = False
    warps: int | None = None


_MATRIX_INSTRUCTION = re.compile(
    r"\b(v_(?:mfma|wmma|smfmac)_\w+|(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*)"
)
_AMD_LOAD = re.compile(r"\b(?:global|buffer|flat)_load_(\w+)")
_PTX_LOAD = re.compile(r"\bld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_PTX_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global.*\], (\w+)")
_DOT = re.compile(r"\b(?:tt\.dot|ttng\.warp_group_dot|ttng\.tc_gen5_mma)\b")
_SCALED_DOT = re.compile(r"\b(?:tt\.dot|ttng\.tc_gen5_mma)_scaled\b")
_LAUNCH_SETTINGS = ("shared", "num_warps", "num_ctas", "launch_cooperative_grid", "launch_pdl")


def summarise(compiled: Any) -> Binary:
    """Summarise a `CompiledKernel`. It need not be loaded, so no GPU is needed."""
    asm, metadata = compiled.asm, compiled.metadata
    assembly = asm.get("amdgcn") or asm.get("ptx") or ""
    usage = (
        assembly if "hsaco" in asm else inspect_cubin(compiled.kernel, "cuobjdump", "-res-usage")
    )
    stack_bytes = number_in(usage, r"STACK:(\d+)")
    amd_spills = number_in(usage, r"\.vgpr_spill_count:\s*(\d+)")
    launch_settings = repr([getattr(metadata, name, None) for name in _LAUNCH_SETTINGS]).encode()
    return Binary(
        digest=hashlib.sha256(_loaded_sections(compiled.kernel) + launch_settings).hexdigest(),
        lds_bytes=metadata.shared,
        registers=number_in(usage, r"(?:\.vgpr_count|REG):\s*(\d+)"),
        spills=amd_spills if stack_bytes is None else stack_bytes // 4,
        matrix_instruction=statistics.mode(_MATRIX_INSTRUCTION.findall(assembly) or [None]),
        load_bytes=statistics.mode(widths) if (widths := _load_widths(assembly)) else None,
        scaled_dot=_scaled_dot(asm.get("ttir", ""), asm.get("ttgir", "")),
        has_dot=bool(_DOT.search(asm.get("ttir", ""))),
        warps=metadata.num_warps,
    )


def _scaled_dot(ttir: str, ttgir: str) -> ScaledDot | None:
    if not _SCALED_DOT.search(ttir):
        return None
    # Where no instruction fits, Triton silently widens the operands and uses a plain dot.
    has_new_dot = _DOT.search(ttgir) and not _DOT.search(ttir)
    return "emulated" if has_new_dot or not _SCALED_DOT.search(ttgir) else "native"


def _load_widths(assembly: str) -> list[int]:
    if "cp.async.bulk.tensor" in assembly:  # TMA moves the data, and the other loads would mislead.
        return []
    return [
        *map(_amd_load_width, _AMD_LOAD.findall(assembly)),
        *(int(count or 1) * int(bits) // 8 for count, bits in _PTX_LOAD.findall(assembly)),
        *(int(size, 0) for size in _PTX_COPY.findall(assembly)),
    ]


def _amd_load_width(suffix: str) -> int:
    """Return the bytes for a suffix such as CDNA's `dwordx4` and `ushort`, or RDNA's `b128`."""
    if words := re.search(r"dword(?:x(\d))?", suffix):
        return 4 * int(words[1] or 1)
    if bits := re.search(r"[biu](\d+)", suffix):
        return int(bits[1]) // 8
    return 1 if "byte" in suffix else 2


def number_in(text: str, pattern: str) -> int | None:
    match = re.search(pattern, text)
    return int(match[1]) if match else None


@functools.lru_cache(maxsize=16)
def inspect_cubin(cubin: bytes, tool: str, option: str) -> str:
    """Return what one of NVIDIA's tools prints. Triton comes with them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file, suppress(OSError, RuntimeError):
        file.write(cubin)
        file.flush()
        command = [getattr(triton.knobs.nvidia, tool).path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return ""


def _loaded_sections(elf: bytes) -> bytes:
    """Return an ELF's code and constants, without debug data. AMD's hold `waves_per_eu`."""
    sht_progbits, shf_alloc = 1, 2
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, entries = struct.unpack_from("<HH", elf, 0x3A)
    headers = (struct.unpack_from("<4xIQ8xQQ", elf, table + i * entry_size) for i in range(entries))
    return b"".join(
        elf[offset : offset + size]
        for kind, flags, offset, size in headers
        if kind == sht_progbits and flags & shf_alloc
    )
