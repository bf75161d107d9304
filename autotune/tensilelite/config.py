"""TensileLite's YAML config, which lists exactly the kernels that a run may build."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from autotune.inputs.demand import TORCH_WORKSPACE
from autotune.inputs.gemm import Gemm
from autotune.targets import MIB, family_of
from autotune.tensilelite.names import Decoded, wave_size
from autotune.tensilelite.parameters import AUTO, LEGAL_INPUTS, TYPES, Parameters, Types, typed
from autotune.tensilelite.parts import Part
from autotune.tensilelite.problem_type import ProblemType, bias_type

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
