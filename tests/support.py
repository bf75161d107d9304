"""What many tests share."""

import os
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
import torch

from autotune.amd.hipblaslt import Library
from autotune.amd.race import Race, Solution
from autotune.device.triton_api import LAUNCH_RECEIVER
from autotune.files import write_atomically
from autotune.store.records import Measurement, Problem, Record, SearchResult
from autotune.store.store import Store, table_text

CHECKOUT = Path(__file__).parents[1]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU and not INTERPRETED else "cpu"


def outside_data(name):
    """A file that belongs to another project, and so is not in this one."""
    path = CHECKOUT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path


def start_python(*arguments, **environment):
    paths = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_python(*arguments, status=0, **environment):
    process = start_python(*arguments, **environment)
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, out + err
    return subprocess.CompletedProcess(arguments, status, out, err)


def write(path, text):
    path.write_text(textwrap.dedent(text))
    return path


def write_table(path, records):
    write_atomically(path, table_text(records))


def stored():
    return list(Store().select(Record).values())


def a_problem(kernel="gemm", device="MI300X", **key):
    return Problem(kernel, key, None, {}, {}, "code", "check", device, "gfx942", 304, "3.6.0", "t")


def a_record(problem, **config):
    result = SearchResult(
        config, problem.key, 10.0, 0.01, config, None, 1, 0.1, "2026", [], [], [], {}, ""
    )
    return Record(problem, [result], [Measurement(config, "ok", "", [10.0])])


class Sparing:
    """Runs a timer's samples, and skips a launch that it has made twice: interpreting is slow."""

    def __init__(self):
        self._counts = Counter()

    def __call__(self, run):
        with LAUNCH_RECEIVER.set(self._receive):
            run()

    def _receive(self, launch):
        given = launch.kwargs | launch.arguments
        key = launch.kernel, *(value for value in given.values() if isinstance(value, int | str))
        self._counts[key] += 1
        return launch.run() if self._counts[key] <= 2 else None


class Clock:
    """Stands in for `do_bench`. It runs the config, and reports the time that a test dictates."""

    def __init__(self, cost=lambda arguments: 1 / arguments["BLOCK"]):
        self.cost = cost
        self.timed = []
        self._sample = Sparing()
        self.options = {"do_bench": self._do_bench, "pre_hook": self._see}

    def _see(self, arguments, reset_only=False):
        self._last = arguments

    def _do_bench(self, run, quantiles):
        self._sample(run)
        self.timed.append(self._last)
        return [self.cost(self._last)] * len(quantiles)

    def values(self, name="BLOCK"):
        return {arguments[name] for arguments in self.timed}


MI355 = Library(100201, "ab12cd34", "gfx950:sramecc+:xnack-", "AMD Instinct MI355X", 256)


def a_race(gemm, winner=300200, library=MI355):
    """A stored race, whose default is solution 300100."""
    default, challenger = Solution(300100, us=12.0), Solution(winner, "Cijk_x", us=10.0)
    decision = "keep the default" if winner == default.index else "adopt"
    race = Race(gemm, library, 2**25, "2026", decision, 4, default, challenger)
    Store().save(race)
    return race
