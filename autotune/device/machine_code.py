"""What a person reads in a compiled kernel: its listings, registers, main loop and occupancy.

Only the commands that show these read them. The few figures that a search needs are in `binary`.
"""

import re
from collections import Counter
from collections.abc import Iterator

import networkx as nx

from autotune.device.binary import Binary, inspect_cubin, number_in
from autotune.device.triton_api import KernelSource
from autotune.space.values import cdiv
from autotune.targets import KIB, Target


def listings(source: KernelSource) -> dict[str, str]:
    """Return a kernel's TTGIR and assembly by file suffix. It must be known to compile."""
    compiled, kinds = source.compile(), ("ttgir", "amdgcn", "ptx")
    texts = {kind: text for kind, text in compiled.asm.items() if kind in kinds}
    if "ptx" in texts and (sass := inspect_cubin(compiled.kernel, "nvdisasm", "--print-code")):
        texts["sass"] = sass
    return texts


def amd_figures(source: KernelSource) -> dict[str, int | None]:
    """Count each of AMD's kinds of register, and give `waves_per_eu` if the compiler met it."""
    summary = source.compile().asm.get("amdgcn", "").partition("; Kernel info:")[2]
    names = {"vgprs": "NumVgprs", "agprs": "NumAgprs", "sgprs": "TotalNumSgprs"}
    figures = {ours: number_in(summary, rf"; {name}: (\d+)") for ours, name in names.items()}
    is_met = number_in(summary, r"; Occupancy: (\d+)") == source.options.get("waves_per_eu")
    return figures | {"waves_per_eu": source.options.get("waves_per_eu") if is_met else None}


# The main loop.

_KINDS = {  # AMD's instructions are in lower case, and NVIDIA's in upper case.
    "matrix": r"v_(mfma|smfmac|wmma|swmmac)_|[A-Z]+MMA\b",
    "LDS": r"ds_|(LDS|STS)M?\b|ATOMS\b",
    "memory": r"(global|buffer|flat|tensor)_(load|store|atomic)"
    r"|(LDG?|STG?|LDGSTS|ATOMG?|REDG?|UTMA(LD|ST|RED)G|UBLKCP)\b",
    "scratch": r"scratch_|(LDL|STL)\b",
    "wait": r"s_wait|s_barrier|(BAR|MEMBAR|(WARPGROUP\.)?DEPBAR|SYNCS\.PHASECHK)\b",
    "other": "",
}
_LABEL = re.compile(r"\.L(?:BB\d+|_x)_\d+")
_INSTRUCTION = re.compile(r"\s+(?:/\*\w+\*/\s+(@\S+\s+)?|(?=[a-z]+_\w+(?:\s|$)))([^;]+)")
_LEAVES = re.compile(r"s_branch|s_endpgm|s_setpc|BRA `|EXIT|RET")


def main_loop(assembly: str) -> dict[str, int] | None:
    """Count each kind of instruction in the main loop of AMD's assembly or NVIDIA's SASS.

    That is the innermost loop with the most matrix instructions, or else with the most accesses to
    memory. Both sides of a branch count, since nothing here says which is taken.
    """
    kinds, flow = _control_flow(assembly)
    mixes = {loop: Counter(kinds[at] for at in loop) for loop in _loops(flow, frozenset(flow))}
    for work in ("matrix", "memory", "other"):
        busy = [loop for loop in mixes if mixes[loop][work]]
        if innermost := [loop for loop in busy if not any(other < loop for other in busy)]:
            _, _, main = max((mixes[loop][work], len(loop), loop) for loop in innermost)
            return {kind: mixes[main][kind] for kind in _KINDS}
    return None


def _control_flow(assembly: str) -> tuple[list[str], nx.DiGraph]:
    """Return each instruction's kind, and a graph of which instructions may follow which."""
    kinds: list[str] = []
    places, jumps, flow = {}, list[tuple[int, str]](), nx.DiGraph()
    for line in assembly.splitlines():
        if label := _LABEL.match(line):
            places[label[0]] = len(kinds)
        elif (match := _INSTRUCTION.match(line)) and "@!PT " not in line:  # That one never runs.
            here, (condition, text) = len(kinds), match.groups()
            kinds.append(next(kind for kind, pattern in _KINDS.items() if re.match(pattern, text)))
            jumps += [(here, target) for target in _LABEL.findall(text)]
            if condition or not _LEAVES.match(text):
                flow.add_edge(here, here + 1)
    flow.add_edges_from((here, places[target]) for here, target in jumps)
    return kinds, flow


def _loops(flow: nx.DiGraph, region: frozenset[int]) -> Iterator[frozenset[int]]:
    """Yield a region's loops. The loops inside one are the cycles that avoid its entries."""
    for loop in map(frozenset, nx.strongly_connected_components(flow.subgraph(region).copy())):
        if len(loop) > 1:
            yield loop
            entries = {at for at in loop if not loop.issuperset(flow.predecessors(at))}
            yield from _loops(flow, loop - (entries or {min(loop)}))


# Occupancy.

_SIMDS = 4
"""A CU of CDNA has this many, and so does an SM. Each has its own registers."""
_REGISTERS_PER_LANE = 512
_CDNA_WAVES_PER_SIMD = 8
_NVIDIA_SLOTS = {
    "sm_80": (64, 32),
    "sm_86": (48, 16),
    "sm_89": (48, 24),
    "sm_90": (64, 32),
    "sm_100": (64, 32),
}
"""The most warps, and the most programs, that an SM holds."""


def occupancy(binary: Binary, target: Target, **amd: int | None) -> tuple[int, str] | None:
    """Return how many programs a CU holds and all that caps that, if its limits are known here."""
    warps, lds_bytes = binary.warps, binary.lds_bytes
    if not warps or not binary.registers:
        return None
    by_registers = _SIMDS * (_REGISTERS_PER_LANE // _rounded_up(binary.registers, 8)) // warps
    if target.arch in _NVIDIA_SLOTS:
        most_warps, most_programs = _NVIDIA_SLOTS[target.arch]
        limits = {
            "warp slots": min(most_warps // warps, most_programs),
            "registers": by_registers,
            # The driver keeps 1 KiB for each program.
            "LDS": (target.lds_bytes + KIB) // _rounded_up(lds_bytes + KIB, 128),
        }
    elif target.arch.startswith("gfx9"):
        limits = {
            "warp slots": _SIMDS * _CDNA_WAVES_PER_SIMD // warps,
            "registers": by_registers,
            "LDS": target.lds_bytes // max(lds_bytes, 1),
        }
        if (amd.get("sgprs") or 0) > 100:  # These leave room for one wave fewer.
            limits["SGPRs"] = _SIMDS * (_CDNA_WAVES_PER_SIMD - 1) // warps
        if waves_per_eu := amd.get("waves_per_eu"):
            limits["waves_per_eu"] = _SIMDS * waves_per_eu // warps
    else:
        return None
    programs = min(limits.values())
    return programs, " and ".join(name for name in limits if limits[name] == programs)


def _rounded_up(count: int, step: int) -> int:
    return cdiv(count, step) * step
