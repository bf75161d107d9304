"""The command line, run in the test's own process."""

import json
import sys
import warnings
from importlib.util import find_spec

import pytest

from autotune.cli.main import main


class Cli:
    def __init__(self, capfd, monkeypatch):
        self._capfd, self._monkeypatch = capfd, monkeypatch

    def __call__(self, *arguments, status=0):
        self._monkeypatch.setattr(sys, "argv", ["autotune", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            main()
        captured = self._capfd.readouterr()
        if "pip install transformers" in captured.err and find_spec("transformers") is None:
            pytest.skip("transformers is not installed")
        assert (ended.value.code or 0) == status, captured.err
        return captured

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").out)
