"""A script that asks TensileLite what it would make of some kernels, which needs no GPU.

`Tree` runs it as `tensile_screen.py PACKAGE REQUEST.json`, and the answer replaces the request.
It runs in the user's Python, which may be older than ours, so it imports nothing of ours.
"""

import contextlib
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

Kernel = dict[str, Any]
Namer = Callable[[Kernel], "str | None"]


def main(package: Path, exchange: Path) -> None:
    sys.path.insert(0, str(package.parent))
    request = json.loads(exchange.read_text())
    parameters = import_module(f"{package.name}.Common.ValidParameters")
    valid = parameters.validParameters
    # Before June 2026, TensileLite checks no types and has neither of these attributes.
    expected = getattr(parameters, "_expectedParamTypes", {})
    types = {
        name: [kind.__name__ for kind in kinds]
        for name, kinds in expected.items()
        if name not in getattr(parameters, "_skipTypeCheck", ())
    }

    def verdict(kernel: Kernel, name_of: "Namer | None") -> dict[str, Any]:
        kernel = {name: value for name, value in kernel.items() if name in valid}
        for name, value in kernel.items():
            if valid[name] != -1 and value not in valid[name]:
                return {"reason": f"{name} cannot be {value}"}
            if name in types and type(value).__name__ not in types[name]:
                return {"reason": f"{name} cannot be of type {type(value).__name__}"}
        return try_naming(kernel, name_of) if name_of else {}

    kernels, trouble = request["kernels"], None
    try:
        name_of = namer(package.name, request) if kernels else None
        verdicts = [verdict(kernel, name_of) for kernel in kernels]
        raised = [found.pop("raised", False) for found in verdicts]
        if kernels and all(raised):
            raise RuntimeError(verdicts[0]["reason"])
    except Exception as error:  # The steps are private, and differ between releases.
        verdicts, trouble = [verdict(kernel, None) for kernel in kernels], repr(error)
    answer = {"known": [*valid], "types": types, "verdicts": verdicts, "trouble": trouble}
    exchange.write_text(json.dumps(answer))


def namer(package: str, request: dict[str, Any]) -> Namer:
    """Return a function that takes the steps of a real run, as far as naming the solution."""

    def module(name: str) -> Any:
        return import_module(f"{package}.{name}")

    structs, problems = module("BenchmarkStructs"), module("BenchmarkProblems")
    common, naming = module("Common"), module("SolutionStructs.Naming")
    home = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    folders = [str(home / "bin"), str(home / "lib/llvm/bin"), os.environ.get("PATH", "")]
    compiler = shutil.which("amdclang++", path=os.pathsep.join(folders)) or "amdclang++"
    assembler = module("Toolchain.Component").Assembler(Path(compiler), "4")
    isa = common.IsaVersion(*request["isa"])
    isas = module("Common.Capabilities").makeIsaInfoMap([isa], compiler)
    # Later releases would start a pool of processes for each kernel, and print its rejection there.
    module("Common.GlobalParameters").globalParameters["CpuThreads"] = 1
    debug = common.DebugConfig(printSolutionRejectionReason=True)

    def name_of(kernel: Kernel) -> "str | None":
        fork = [{name: [value]} for name, value in kernel.items()]
        group = {"ForkParameters": fork, "BenchmarkFinalParameters": request["final_parameters"]}
        process = structs.BenchmarkProcess(request["problem_type"], group, False)
        points = structs.constructForkPermutations(process[0].forkParams, [])
        solutions = problems._generateForkedSolutions(
            process.problemType, process[0].constantParams, points, assembler, debug, isas
        )
        kernels = [kernel for solution in solutions for kernel in solution.getKernels()]
        return str(naming.getSolutionNameMin(kernels[0], False)) if kernels else None

    return name_of


def try_naming(kernel: Kernel, name_of: Namer) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as said:
        try:
            name = name_of(kernel)
        except (Exception, SystemExit) as error:
            return {"reason": f"it would abort the run ({error!r:.200})", "raised": True}
    if caught := re.search(r"Error processing permutation.*", said.getvalue()):  # Later releases.
        return {"reason": caught[0][:200], "raised": True}
    rejection = re.search(r"reject: (.*)", said.getvalue())
    return {"name": name} if name else {"reason": rejection[1] if rejection else "it is rejected"}


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
