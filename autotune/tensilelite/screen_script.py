"""Asks a TensileLite tree what it would make of some kernels: `screen_script.py TREE REQUEST`.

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


def illegal_value(kernel: Kernel, valid: dict[str, Any]) -> "str | None":
    for name, value in kernel.items():
        if valid[name] != -1 and value not in valid[name]:
            return f"{name} cannot be {value}"
    return None


def deriver(request: dict[str, Any]) -> Callable[[Kernel], "str | None"]:
    """The steps of a real run up to naming a solution, which need no GPU."""
    structs, problems, common, capabilities, component, naming = (
        import_module(f"Tensile.{name}")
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


def verdict(kernel: Kernel, valid: dict[str, Any], derive: Any) -> dict[str, Any]:
    if reason := illegal_value(kernel, valid):
        return {"reason": reason}
    if derive is None:
        return {}
    with contextlib.redirect_stdout(io.StringIO()) as said:
        try:
            name = derive(kernel)
        except (Exception, SystemExit) as error:
            return {"reason": f"it would abort the run ({error!r:.200})", "raised": True}
    rejection = re.search(r"reject: (.*)", said.getvalue())
    return {"name": name} if name else {"reason": rejection[1] if rejection else "it is rejected"}


def main(tree: str, exchange: Path) -> None:
    sys.path[0] = tree
    request = json.loads(exchange.read_text())
    valid = import_module("Tensile.Common.ValidParameters").validParameters
    kernels = [{n: v for n, v in each.items() if n in valid} for each in request["kernels"]]
    try:
        derive = deriver(request) if kernels else None
        verdicts = [verdict(kernel, valid, derive) for kernel in kernels]
        if kernels and all(each.get("raised") for each in verdicts):
            raise RuntimeError(verdicts[0]["reason"])
        trouble = None
    except Exception as error:  # Those steps are private, and differ between releases.
        verdicts, trouble = [verdict(kernel, valid, None) for kernel in kernels], repr(error)
    exchange.write_text(json.dumps({"known": [*valid], "verdicts": verdicts, "trouble": trouble}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
