"""Isolated launches, with the interpreter in place of a GPU."""

import numpy
import pytest
import torch
import triton
import triton.language as tl

from autotune import AutotuneWarning, autotune
from autotune.device.fork_server import SANDBOX_SERVER
from autotune.device.sandbox import Sandbox, mark_constant
from autotune.targets import INTERPRETER
from tests.stand_ins.backends import IsolatedInterpreter
from tests.support import INTERPRETED, Clock, stored
from tests.toys import accumulate, blocks, over

pytestmark = [pytest.mark.launches, pytest.mark.skipif(not INTERPRETED, reason="a GPU has its own")]


@pytest.fixture(autouse=True)
def backend():
    with IsolatedInterpreter(INTERPRETER).selected():
        yield


@triton.jit
def hostile(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if FAULT == "hang":
        while tl.load(x) > 0:
            pass
    if FAULT == "fault":
        x += 2**44
    values = 2 * tl.load(x + offsets, offsets < n)
    tl.store(y + offsets, values, offsets < (2 * n if FAULT == "overrun" else n))


def test_configs_that_fault_hang_or_overrun_are_rejected_and_never_run_here(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_LAUNCH_SECONDS", "1")
    faulty = [config for name in ("fault", "hang", "overrun") for config in blocks(128, FAULT=name)]
    kernel = autotune(faulty + blocks(32, 64), isolate=True, **Clock().options)(hostile)
    x, y = torch.ones(100), torch.zeros(100)
    with pytest.warns(AutotuneWarning, match="writes outside the tensors"):
        kernel[over(100)](x, y, 100)
    assert kernel.best_config.kwargs == {"BLOCK": 64} and y.tolist() == [2] * 100
    failed = {m.config["FAULT"]: m for m in stored()[0].measurements if "FAULT" in m.config}
    assert [failed[name].status for name in ("fault", "hang")] == ["aborted", "timeout"]
    assert failed["fault"].reason.startswith("SIGSEGV")


def test_the_worker_has_its_own_copies_and_serves_the_next_search_too(monkeypatch):
    kernel = autotune(blocks(32, 64), ["n"], isolate=True, **Clock().options)(accumulate)
    for n in (100, 200):
        kernel[over(n)](torch.ones(n), total := torch.ones(1), n)
        assert total.item() == n + 1
        monkeypatch.setattr(SANDBOX_SERVER, "submit", None)  # No other worker can start.


def test_tensors_past_the_limit_are_tuned_without_isolation(monkeypatch):
    monkeypatch.setattr("autotune.device.sandbox.MAX_COPIED_BYTES", 100)
    kernel = autotune(blocks(32, 64), isolate=True, **Clock().options)(hostile)
    with pytest.warns(AutotuneWarning, match="without isolation: its tensors take more"):
        kernel[over(100)](torch.ones(100), y := torch.zeros(100), 100)
    assert y.tolist() == [2] * 100


def test_a_constant_is_copied_once_for_all_searches_and_never_stands_for_another(monkeypatch):
    kernel = autotune(blocks(32, 64), ["n"], isolate=True, **Clock().options)(hostile)
    memory, copied = numpy.ones(256, "float32"), []

    def note_and_send(sandbox, request, memories, send=Sandbox._send):
        copied.append(len(request.to_send))
        send(sandbox, request, memories)

    def copies(n):
        copied.clear()
        kernel[over(n)](torch.from_numpy(memory), torch.zeros(n), n)
        return sum(copied)

    monkeypatch.setattr(Sandbox, "_send", note_and_send)
    mark_constant(owner := torch.from_numpy(memory))
    assert [copies(100), copies(200)] == [1, 0]
    del owner
    assert copies(250) == 1
