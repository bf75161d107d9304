"""Hits that repeat recorded launches: on a GPU, or else on the emulator."""

from contextlib import nullcontext

import pytest
import torch
import triton

from autotune import autotune
from autotune.errors import InputError
from autotune.targets import target_named
from tests.emulator.backend import Emulator
from tests.support import DEVICE
from tests.toys import blocks, double, over

pytestmark = pytest.mark.compiles


@pytest.fixture(autouse=True)
def backend():
    with nullcontext() if DEVICE == "cuda" else Emulator(target_named("gfx942")).selected():
        yield
    double.device_caches.clear()


def static(body):
    """The tuned function, and a list of its code's runs."""
    runs = []

    @autotune(blocks(64), static=True)
    def tuned(x, y, n, config):
        runs.append(n)
        return body(x, y, n, lambda *tensors: double[over(n)](*tensors, n, **config.kwargs))

    return tuned, runs


def tensors():
    return torch.rand(100, device=DEVICE), torch.zeros(100, device=DEVICE)


def quadruple(x, y, n, launch):
    launch(x, twice := torch.empty_like(x))
    launch(twice, y)
    return twice


def test_a_hit_makes_new_tensors_and_the_same_launches_without_the_code():
    tuned, runs = static(quadruple)
    calls = [(x, y, tuned(x, y, 100)) for x, y in (tensors(), tensors(), tensors())]
    assert runs == [100]
    assert all(torch.equal(twice, 2 * x) and torch.equal(y, 4 * x) for x, y, twice in calls)


def test_each_number_and_each_way_of_passing_has_its_own_recording():
    tuned, runs = static(quadruple)
    for n in (70, 90, 70):
        x, y = tensors()
        tuned(x, n=n, y=y)
        assert torch.equal(y[:n], 4 * x[:n]) and not y[n:].any()
    assert runs == [70, 90]


def test_a_call_with_one_tensor_twice_is_not_what_later_calls_repeat():
    tuned, runs = static(quadruple)
    tuned(x := tensors()[0], x, 100)
    for x, y in (tensors(), tensors()):
        tuned(x, y, 100)
        assert torch.equal(y, 4 * x)
    assert len(runs) == 2


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y, n, launch: launch(x + 0, y) and None,
        lambda x, y, n, launch: launch(x[4:], y[4:]) and None,
        lambda x, y, n, launch: [launch(x, y), y][1:],
    ],
    ids=["computes with torch", "passes the middle of a tensor", "returns a list"],
)
def test_what_cannot_be_repeated_runs_its_code_each_time(body):
    tuned, runs = static(body)
    for x, y in (tensors(), tensors(), tensors()):
        tuned(x, y, 96)
        assert torch.equal(y[4:96], 2 * x[4:96])
    assert len(runs) == 3


def test_a_profiler_sees_every_launch():
    tuned, runs = static(quadruple)
    tuned(*tensors(), 100)
    hooks = triton.knobs.runtime.launch_enter_hook
    hooks.add(listener := lambda metadata: None)
    try:
        tuned(*tensors(), 100)
    finally:
        hooks.remove(listener)
    tuned(*tensors(), 100)
    assert len(runs) == 2


def test_only_a_function_with_named_parameters_can_be_static():
    with pytest.raises(InputError, match="for a Python function"):
        autotune(blocks(64), static=True)(double)
    with pytest.raises(InputError, match="must name all its parameters"):
        autotune(blocks(64), static=True)(lambda x, *, config, **more: None)
