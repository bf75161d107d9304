"""Imitations of what needs an AMD GPU. Their output is synthetic, in the real formats."""

import io
import json
import os
import shutil
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from autotune.programs import ToolRun, describe_exit

CALLERS = {"hipblaslt_bench": "autotune.amd.hipblaslt", "tensile": "autotune.amd.tensile_runner"}
"""The module that runs each program."""


class StandIn:
    """One of this folder's programs, on the PATH. It acts as `behave` last told it to.

    When the test's own process runs it, it is only a function call, as a race makes dozens of runs.
    A hang then counts as the time limit at once. Turn `in_process` off to get real processes.
    """

    def __init__(self, module, path, monkeypatch):
        self.path, self.in_process = path, True
        self._main = import_module(f"{__name__}.{module}").main
        path.parent.mkdir(parents=True, exist_ok=True)
        python = f'PYTHONPATH="{Path(__file__).parents[2]}:$PYTHONPATH" exec "{sys.executable}"'
        script = f"-m {__name__}.{module}"
        if module == "hipblaslt_bench":  # It needs only the standard library, and starts sooner so.
            script = f'-I -S "{Path(__file__).with_name(module)}.py"'
        note = 'echo "$HIP_VISIBLE_DEVICES $*" >>"$0.devices"'
        path.write_text(f'#!/bin/sh\n{note}\n{python} {script} "$0" "$@"\n')
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)
        self._run_process = import_module(CALLERS[module]).run_tool
        monkeypatch.setattr(f"{CALLERS[module]}.run_tool", self._run_tool)
        self.behave()

    def behave(self, **scenario):
        Path(f"{self.path}.scenario").write_text(json.dumps(scenario))
        Path(f"{self.path}.calls").write_text("")

    def _run_tool(self, command, seconds, environment=None, **options):
        program, *arguments = map(str, command)
        if shutil.which(program) != str(self.path) or not self.in_process:
            return self._run_process(command, seconds, environment, **options)
        log, output, status = options.get("log"), io.StringIO(), 0
        errors = output if log else io.StringIO()
        with (
            patch.object(os, "environ", dict(environment)),
            patch("time.sleep", side_effect=TimeoutError),
            patch("os.kill", side_effect=SystemExit("a kill needs `in_process` off")),
            redirect_stdout(output),
            redirect_stderr(errors),
        ):
            try:
                self._main(str(self.path), *arguments)
            except SystemExit as ended:
                status = ended.code
            except TimeoutError:
                status = None
            except Exception:
                status = traceback.format_exc()
            if isinstance(status, str):
                print(status, file=sys.stderr)
                status = 1
        if log:
            log.write_text(output.getvalue())
        failure = describe_exit(status, errors.getvalue()) if status else None
        if status is None:
            failure = f"stopped at the limit of {seconds:g} s"
        return ToolRun(output.getvalue(), "" if log else errors.getvalue(), status, failure)

    @property
    def calls(self):
        return [json.loads(line) for line in Path(f"{self.path}.calls").read_text().splitlines()]

    @property
    def calls_by_device(self):
        """Each call's visible GPU and arguments."""
        return [line.split() for line in Path(f"{self.path}.devices").read_text().splitlines()]


def show_amd_gpus(folder, monkeypatch, count):
    agent = "Agent {}\n  Name:  gfx942\n  Compute Unit:  304\n"
    (folder / "rocminfo").write_text(
        f"#!/bin/sh\necho '{''.join(map(agent.format, range(count)))}'"
    )
    (folder / "rocminfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
