"""Imitations of what needs an AMD GPU. Their output is synthetic, in the real formats."""

import json
import os
import sys
from pathlib import Path


class StandIn:
    """One of this folder's programs, on the PATH. It acts as `behave` last told it to."""

    def __init__(self, module, path, monkeypatch):
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        python = f'PYTHONPATH="{Path(__file__).parents[2]}:$PYTHONPATH" exec "{sys.executable}"'
        note = 'echo "$HIP_VISIBLE_DEVICES $*" >>"$0.devices"'
        path.write_text(f'#!/bin/sh\n{note}\n{python} -m {__name__}.{module} "$0" "$@"\n')
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)
        self.behave()

    def behave(self, **scenario):
        Path(f"{self.path}.scenario").write_text(json.dumps(scenario))
        Path(f"{self.path}.calls").write_text("")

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
