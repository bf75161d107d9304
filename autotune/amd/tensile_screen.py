"""Asks a TensileLite tree what it would make of some kernels: `tensile_screen.py PACKAGE REQUEST`.

The tree's own Python runs this, so it imports nothing of ours. The answer replaces the request.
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


def checked_types(parameters: Any) -> dict[str, set[type]]:
    """The exact types that the tree insists on. Before June 2026 it takes any equal value."""
    unchecked = getattr(parameters, "_skipTypeCheck", ())
    expected = getattr(parameters, "_expectedParamTypes", {})
    return {name: types for name, types in expected.items() if name not in unchecked}


def illegal_value(kernel: Kernel, parameters: Any) -> "str | None":
    valid, types = parameters.validParameters, checked_types(parameters)
    for name, value in kernel.items():
        if valid[name] != -1 and value not in valid[name]:
            return f"{name} cannot be {value}"
        if name in types and type(value) not in types[name]:
            return f"{name} cannot be of type {type(value).__name__}"
    return None


def deriver(package: str, request: dict[str, Any]) -> Callable[[Kernel], "str | None"]:
    """The steps of a real run up to naming a solution, which need no GPU."""
    structs, problems, common, capabilities, component, naming = (
        import_module(f"{package}.{name}")
        for name in (
            *("BenchmarkStructs", "BenchmarkProblems", "Common", "Common.Capabilities"),
            *("Toolchain.Component", "SolutionStructs.Naming"),
        )
    )
    home = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    folders = [str(home / "bin"), str(home / "lib/llvm/bin"), os.environ.get("PATH", "")]
    compiler = shutil.which("amdclang++", path=os.pathsep.join(folders)) or "amdclang++"
    assembler = component.Assembler(Path(compiler), "4")
    isas = capabilities.makeIsaInfoMap([common.IsaVersion(*request["isa"])], compiler)
    # Later releases would start a pool of processes for each kernel, and print its rejection there.
    import_module(f"{package}.Common.GlobalParameters").globalParameters["CpuThreads"] = 1
    debug = common.DebugConfig(printSolutionRejectionReason=True)

    def derive(kernel: Kernel) -> "str | None":
        fork = [{name: [value]} for name, value in kernel.items()]
        group = {"ForkParameters": fork, "BenchmarkFinalParameters": request["final_parameters"]}
        process = structs.BenchmarkProcess(request["problem_type"], group, False)
        points = structs.constructForkPermutations(process[0].forkParams, [])
        solutions = problems._generateForkedSolutions(
            process.problemType, process[0].constantParams, points, assembler, debug, isas
        )
        kernels = [kernel for solution in solutions for kernel in solution.getKernels()]
        return str(naming.getSolutionNameMin(kernels[0], False)) if kernels else None

    return derive


def verdict(kernel: Kernel, parameters: Any, derive: Any) -> dict[str, Any]:
    if reason := illegal_value(kernel, parameters):
        return {"reason": reason}
    if derive is None:
        return {}
    with contextlib.redirect_stdout(io.StringIO()) as said:
        try:
            name = derive(kernel)
        except (Exception, SystemExit) as error:
            return {"reason": f"it would abort the run ({error!r:.200})", "raised": True}
    if caught := re.search(r"Error processing permutation.*", said.getvalue()):  # Later releases.
        return {"reason": caught[0][:200], "raised": True}
    rejection = re.search(r"reject: (.*)", said.getvalue())
    return {"name": name} if name else {"reason": rejection[1] if rejection else "it is rejected"}


def main(package: Path, exchange: Path) -> None:
    sys.path[0] = str(package.parent)
    request = json.loads(exchange.read_text())
    parameters = import_module(f"{package.name}.Common.ValidParameters")
    valid = parameters.validParameters
    kernels = [{n: v for n, v in each.items() if n in valid} for each in request["kernels"]]
    try:
        derive = deriver(package.name, request) if kernels else None
        verdicts = [verdict(kernel, parameters, derive) for kernel in kernels]
        if kernels and all(each.get("raised") for each in verdicts):
            raise RuntimeError(verdicts[0]["reason"])
        trouble = None
    except Exception as error:  # Those steps are private, and differ between releases.
        verdicts, trouble = [verdict(kernel, parameters, None) for kernel in kernels], repr(error)
    types = {name: [t.__name__ for t in each] for name, each in checked_types(parameters).items()}
    answer = {"known": [*valid], "types": types, "verdicts": verdicts, "trouble": trouble}
    exchange.write_text(json.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
