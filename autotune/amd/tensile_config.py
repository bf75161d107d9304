"""The library's logic files. They hold every parameter of a solution, so they complete a name.

TensileLite's YAML config, which lists exactly the kernels that a run may build.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from autotune.amd import tensile_names as known
from autotune.amd.tensile_names import (
    AUTO,
    DEPTH,
    LEGAL_INPUTS,
    TYPES,
    Decoded,
    Parameters,
    Types,
    typed,
    wave_size,
    with_old_names,
)
from autotune.amd.tensile_problem import Part, ProblemType, bias_type, read_prefix, spelt_for
from autotune.errors import InputError, warn
from autotune.files import read_text
from autotune.inputs.gemm import TORCH_WORKSPACE, Gemm
from autotune.targets import MIB, family_of
from autotune.yaml_files import LOADER

_ROTATED_MIB = 512
_CHECKED_PRODUCTS = 2**31
"""What the client's CPU reference may cost. A larger GEMM is checked at a spread of elements."""

# A name lists these, but a config that does is refused.
_DERIVED = {
    *("Kernel", "ISA", "MacroTile0", "MacroTile1", "MIWaveTile", "LocalSplitU"),
    *("DirectToLdsA", "DirectToLdsB", "GlobalReadVectorWidth", "VectorWidth", "VectorAtomicWidth"),
}


def pinned(decoded: Decoded, arch: str) -> Parameters:
    """The fork parameters whose one solution is this kernel."""
    given = decoded.parameters
    fork = {name: value for name, value in given.items() if name not in _DERIVED}
    for width in given.keys() & {"GlobalReadVectorWidth", "VectorWidth"}:
        fork = {f"{width}A": given[width], f"{width}B": given[width]} | fork
    if "DirectToLdsA" in given and "DirectToLds" not in given:
        sides = (bool(given["DirectToLdsA"]), bool(given.get("DirectToLdsB")))
        fork["DirectToLds"] = {(True, True): 1, (True, False): 2, (False, True): 3}.get(sides, 0)
    if "UsePLRPack" in given:  # So its release has custom schedules, and would choose by itself.
        fork.setdefault("UseCustomMainLoopSchedule", 0)
    fork["WavefrontSize"] = wave_size(given, arch)
    if "MatrixInstruction" in fork:
        fork.pop("ThreadTile", None)
    elif "ThreadTile" in fork and "WorkGroup" not in fork:
        rows, columns = fork["ThreadTile"]
        fork["WorkGroup"] = [given["MacroTile0"] // rows, given["MacroTile1"] // columns, 1]
    for name, value in fork.items():
        if name in LEGAL_INPUTS and value not in LEGAL_INPUTS[name]:
            fork[name] = AUTO
    return typed(dict(sorted(fork.items())))


@dataclass(frozen=True)
class RunSetup:
    """What stays the same in every run for one GEMM, so that their times can be compared."""

    gemm: Gemm
    problem_type: ProblemType
    part: Part
    workspace: int = TORCH_WORKSPACE
    device: int = 0
    types: Types = field(default_factory=lambda: TYPES)

    def config(
        self, kernels: Sequence[Mapping[str, Any]], passes: int = 1, logic: bool = False
    ) -> str:
        """Each pass times every kernel once. `logic` also asks for the winner's logic file."""
        part = self.part
        group = {
            "ForkParameters": _fork([typed(kernel, self.types) for kernel in kernels]),
            "BenchmarkFinalParameters": self.final_parameters,
        }
        # Even at 0, this would bring a list of bias types, and a logic file that cannot be merged.
        problem = {n: v for n, v in self.problem_type.items() if (n, v) != ("UseBias", 0)}
        config: dict[str, Any] = {
            "GlobalParameters": self._global_parameters() | {"NumBenchmarks": passes},
            "BenchmarkProblems": [[problem, group]],
        }
        if logic:
            names = {"ScheduleName": part.schedule, "ArchitectureName": part.arch}
            config["LibraryLogic"] = names | {
                "DeviceNames": part.devices,
                "LibraryType": "Equality",
            }
        heading = f"# {self.gemm}, on {part}.\n"
        if logic and not part.is_flagship:
            heading += "# TensileLite takes the CU count from rocminfo, or from the variable CU.\n"
        return heading + yaml.dump(config, Dumper=_Dumper, sort_keys=False, width=100)

    @property
    def final_parameters(self) -> list[dict[str, Any]]:
        gemm, problem = self.gemm, self.problem_type
        leading = [] if gemm.is_packed else [gemm.ldd, gemm.ldc, gemm.lda, gemm.ldb]
        sizes = [gemm.m, gemm.n, gemm.batch_count, gemm.k, *leading]
        final: list[dict[str, Any]] = [{"ProblemSizes": [{"Exact": sizes}]}]
        if problem["UseBias"]:
            listed = problem.get("BiasDataTypeList", [problem["ComputeDataType"]])
            used = bias_type(gemm, self.part.arch) if gemm.bias_vector else listed[0]
            final.append({"BiasTypeArgs": [used]})
        if problem["Activation"]:
            activation = {"swish": "silu"}.get(gemm.activation_type, gemm.activation_type)
            final.append({"ActivationArgs": [[{"Enum": activation}]]})
        return final

    def _global_parameters(self) -> dict[str, Any]:
        gemm, work = self.gemm, self.gemm.work
        # Enough launches to visit every rotated copy, and to last some milliseconds.
        quickest_us = max(5, family_of(self.part.arch).fastest_possible_us(work))
        launches = max(
            10, math.ceil(2_000 / quickest_us), math.ceil(_ROTATED_MIB * MIB / work.bytes)
        )
        is_small = work.flops / 2 <= _CHECKED_PRODUCTS
        zero, one = 0, 1  # TensileLite's codes for how data is initialised.
        return {
            "ISA": [self.part.isa],
            "Device": self.device,
            "KernelTime": True,
            "NumWarmups": min(launches, 1000),
            "EnqueuesPerSync": min(launches, 1000),
            "SyncsPerBenchmark": 1,
            "SleepPercent": 0,
            "SkipSlowSolutionRatio": 0.0,
            "RotatingBufferSize": _ROTATED_MIB,
            "MaxWorkspaceSize": self.workspace,
            "NumElementsToValidate": -1 if is_small else max(128, _CHECKED_PRODUCTS // gemm.k),
            "DataInitTypeAlpha": one,
            "DataInitTypeBeta": one if gemm.beta else zero,
            **{f"DataInitTypeScale{name}": one for name in ("A", "B", "C", "D", "AlphaVec")},
            "PrintSolutionRejectionReason": True,
            "UseEffLike": False,  # Or it may run pip, and ask for the clock rate without end.
        }


def is_config(text: str) -> bool:
    """Whether it has the heading that `RunSetup.config` gives."""
    return bool(re.match(r"# m=\d+ n=\d+ k=\d+ .*, on .*\.\n", text))


def _fork(kernels: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """What all share as single values, and the rest as one group, which multiplies nothing."""
    first = kernels[0]
    shared = [name for name in first if all(kernel.get(name) == first[name] for kernel in kernels)]
    fork: list[dict[str, Any]] = [{name: [first[name]]} for name in shared]
    if len(kernels) > 1:
        own = [{n: value for n, value in kernel.items() if n not in shared} for kernel in kernels]
        fork.append({"Groups": [own]})
    return fork


class _Dumper(yaml.SafeDumper):
    """Lists of values on one line, and no aliases, which TensileLite's own reader lacks."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        node = super().represent_list(data)
        node.flow_style = not any(
            isinstance(item, yaml.MappingNode) or getattr(item, "flow_style", None) is False
            for item in node.value
        )
        return node


_Dumper.add_representer(list, _Dumper.represent_list)


_SOLUTION = re.compile(r"\n[- ] - (?=\w+: )")


def complete(decoded: Decoded, logic: Path) -> Decoded:
    """Fill in what all the solutions that fit the name agree on."""
    if not logic.exists():
        raise InputError(f"there are no logic files at {logic}")
    found = list(_fitting(decoded, logic))
    named = [(arch, s) for arch, s in found if decoded.name in _names_of(s)]
    if not (found := named or found):
        warn(f"no solution in {logic} fits {decoded.name[:80]}...")
        return decoded
    if all(solution.get("CustomKernelName") for _, solution in found):
        raise InputError("the logic files show it to be a custom kernel: hand-written assembly")
    first, *others = (_parameters_of(solution) for _, solution in found)
    agreed = {n: value for n, value in first.items() if all(o.get(n) == value for o in others)}
    # What the logic does not list is what that release did not have.
    doubts = [name for name in first if name not in agreed and name not in decoded.parameters]
    if "MatrixInstruction" in first.keys() - agreed.keys():
        doubts.append(DEPTH)
    archs = {arch for arch, _ in found}
    return replace(
        decoded,
        arch=decoded.arch or (archs.pop() if len(archs) == 1 else None),
        parameters=decoded.parameters | agreed,
        missing={f"{len(found)} solutions fit the name, and differ in": doubts} if doubts else {},
    )


def _fitting(decoded: Decoded, logic: Path) -> Iterator[tuple[str, Parameters]]:
    """A library's names need not be those in its logic files, so parameters are compared."""
    wanted = dict(decoded.parameters)
    instruction = wanted.pop("MatrixInstruction", [])
    anchor = "_MT{MacroTile0}x{MacroTile1}x{DepthU}_".format(**wanted)
    for path in sorted(logic.rglob("*.yaml")) if logic.is_dir() else [logic]:
        if not _may_hold(path, decoded) or anchor not in (text := read_text(path)):
            continue
        arch = re.search(r"\bgfx[0-9a-f]+\b", text)
        if arch is None or decoded.arch not in (None, arch[0]):
            continue
        for solution in map(with_old_names, _solutions(path, text, anchor)):
            is_named = decoded.name in _names_of(solution)  # Even if the name has gone stale.
            agrees = all(solution.get(name, value) == value for name, value in wanted.items())
            if is_named or (agrees and solution.get("MIBlock", [])[:2] == instruction[:2]):
                yield arch[0], solution


def _may_hold(path: Path, decoded: Decoded) -> bool:
    """Logic files are named for their problem type, and are too many to read them all."""
    try:
        theirs, _ = read_prefix(path.stem[path.stem.index("Cijk_") :])
    except ValueError:
        return True
    ours, theirs = (spelt_for("gfx942", each) for each in (decoded.problem_type, theirs))
    return all(ours[name] == theirs[name] for name in ("TransposeA", "TransposeB", "DataType"))


def _solutions(path: Path, text: str, anchor: str) -> list[Parameters]:
    """From a list, or from the newer map, whose solutions omit their defaults."""
    # A file can take a minute to parse, so the few solutions with this tile are cut out first.
    blocks = [block.partition("\n- ")[0] for block in _SOLUTION.split(text)[1:] if anchor in block]
    with suppress(yaml.YAMLError):  # One may refer to another's values.
        if blocks and text.lstrip().startswith("-"):
            return [yaml.load("    " + block, LOADER) for block in blocks]
    try:
        data = yaml.load(text, LOADER)
        if isinstance(data, dict):
            return [data.get("DefaultSolution", {}) | solution for solution in data["Solutions"]]
        return [dict(solution) for solution in data[5]]
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        warn(f"{path} is skipped: it is not a logic file")
        return []


def _names_of(solution: Parameters) -> list[Any]:
    return [solution.get("SolutionNameMin"), solution.get("KernelNameMin")]


def _parameters_of(solution: Parameters) -> Parameters:
    parameters = {name: solution[name] for name in known.KNOWN if name in solution}
    parameters.pop("MatrixInstruction", None)
    if solution.get("MIBlock") and "MIWaveGroup" in solution:
        tiling = [*solution["MIWaveTile"], *solution["MIWaveGroup"]]
        parameters["MatrixInstruction"] = [*solution["MIBlock"][:5], *tiling]
    return typed(parameters)


def with_header_for(part: Part, logic: str) -> str:
    """A logic file that names the part as the shipped ones do, in the list form or the map's.

    TensileLite copies `CU` as text. Shipped files have a number, or none for the flagship.
    """
    counted = f"{{Architecture: {part.arch}, CUCount: {part.cu_count}}}"
    lines = {
        r"(- )\{Architecture: \w+, CUCount: '\d+'\}": part.arch if part.is_flagship else counted,
        r"(CUCount: )'\d+'": "null" if part.is_flagship else part.cu_count,
        r"(- |DeviceNames: )\[Device [^]]*\]": f"[{', '.join(part.devices)}]",
    }
    for line, value in lines.items():
        logic = re.sub(f"(?m)^{line}$", rf"\g<1>{value}", logic, count=1)
    return logic
