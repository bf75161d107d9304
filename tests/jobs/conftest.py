import json
import sys
from contextlib import nullcontext

import pytest

from tests.jobs.project import Project
from tests.support import INTERPRETED


class _FreshImports:
    """Each command is a process of its own, and so reads the author's files again."""

    def __init__(self, cli):
        self._cli = cli

    def __call__(self, *arguments, status=0):
        try:
            return self._cli(*arguments, status=status)
        finally:
            forget_modules()

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).out)


def forget_modules():
    for name in ("constants", "scale", "scale_workload"):
        sys.modules.pop(name, None)


@pytest.fixture
def project(cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    made = Project()
    with made.gpu.selected() if INTERPRETED else nullcontext():
        yield made
    forget_modules()


@pytest.fixture
def command(cli):
    return _FreshImports(cli)
