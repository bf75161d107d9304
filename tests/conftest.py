import gc
import os
import signal
import sys

import pytest
from hypothesis import settings

from tests.command_line import Cli
from tests.stand_ins import StandIn
from tests.support import DEVICE, HAS_GPU, INTERPRETED

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection scans all that torch and the tests have imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("launches") and not (HAS_GPU or INTERPRETED):
        pytest.skip("runs under TRITON_INTERPRET=1 or on a GPU")
    if item.get_closest_marker("compiles") and INTERPRETED:
        pytest.skip("the interpreter compiles nothing")
    if item.get_closest_marker("gpu") and DEVICE != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def triton_cache(tmp_path_factory):
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))


@pytest.fixture(autouse=True)
def store_folder(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AUTOTUNE_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("TRITON_PRINT_AUTOTUNING", raising=False)
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Cli(capfd, monkeypatch)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return StandIn("hipblaslt_bench", tmp_path / "bin" / "hipblaslt-bench", monkeypatch)
