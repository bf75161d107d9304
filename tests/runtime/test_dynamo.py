import pytest
import torch
import triton
import triton.language as tl

from autotune import Space, autotune
from tests.support import DEVICE, Clock, stored
from tests.toys import blocks, double, over

pytestmark = pytest.mark.launches

BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def nearest_to_n():
    return Clock(lambda arguments: 1 + abs(arguments["BLOCK"] - arguments["n"]))


@pytest.mark.parametrize(
    "candidates", [{"configs": blocks(16, 32, 64)}, {"space": Space({"BLOCK": [16, 32, 64]})}]
)
def test_one_dynamic_graph_runs_each_sizes_stored_winner(candidates):
    clock, graphs = nearest_to_n(), []
    kernel = autotune(**candidates, key=["n"], buckets={"n": "pow2"}, **clock.options)(double)

    def model(x):
        y = torch.empty_like(x)
        kernel[over(len(x))](x, y, len(x))
        return y + 1

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(BACKEND)(graph, inputs)

    inputs = [torch.rand(n, device=DEVICE) for n in (15, 60, 31)]
    for x in inputs:
        model(x)
    clock.timed.clear()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for x, winner in zip(inputs, (16, 64, 32), strict=True):
        torch.testing.assert_close(compiled(x), 2 * x + 1)
        assert kernel.best_config.kwargs["BLOCK"] == winner
    assert len(graphs) == 1 and not clock.timed


def test_tracing_never_tunes_and_a_miss_is_tuned_when_the_graph_runs():
    @triton.jit
    def scale(x, bias, n, factor, DTYPE: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + offsets, tl.load(x + offsets, offsets < n).to(DTYPE) * factor, offsets < n)

    clock = nearest_to_n()
    tuned = autotune(blocks(16, 32, 64), ["n"], **clock.options)(scale)
    kernel = triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 2 == 0})(tuned)

    def backend(graph, inputs):
        runnable = torch._dynamo.lookup_backend(BACKEND)(graph, inputs)
        assert not clock.timed and not stored()
        return runnable

    @torch.compile(backend=backend, fullgraph=True)
    def model(x):
        kernel[over(len(x))](x, None, n=len(x), factor=3.0, DTYPE=tl.float32)
        return x.sum()

    x = torch.ones(40, device=DEVICE)
    assert model(x).item() == 120 and x.tolist() == [3] * 40
    assert tuned.best_config.kwargs["BLOCK"] == 32


def test_a_grid_may_be_bound_before_tracing():
    launch = autotune(blocks(64, 128), **Clock().options)(double)[1,]

    @torch.compile(backend=BACKEND, fullgraph=True)
    def model(x):
        y = torch.empty_like(x)
        launch(x, y, len(x))
        return y + 1

    x = torch.rand(40, device=DEVICE)
    torch.testing.assert_close(model(x), 2 * x + 1)


def test_a_tuned_function_runs_between_graphs():
    @autotune(blocks(16, 32), **Clock().options)
    def doubled(x, config):
        y = torch.empty_like(x)
        double[over(len(x))](x, y, len(x), **config.all_kwargs())
        return y

    x = torch.rand(40, device=DEVICE)
    compiled = torch.compile(lambda x: doubled(x + 1) + 1, backend=BACKEND)
    torch.testing.assert_close(compiled(x), 2 * x + 3)
    assert doubled.best_config.kwargs["BLOCK"] == 32
