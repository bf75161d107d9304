import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.testing import CompileCounterWithBackend

from autotune import AutotuneWarning, Space, autotune
from autotune.device.backend import Interpreter
from autotune.errors import TuningError
from autotune.kernels.gemm import matmul
from autotune.runtime.dynamo import _dry_run
from autotune.targets import INTERPRETER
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


def compiled_double(baseline):
    kernel = autotune(blocks(16, 32), ["n"], baseline=baseline, **nearest_to_n().options)(double)

    def model(x):
        kernel[over(len(x))](x, y := torch.empty_like(x), len(x))
        return y

    return kernel, model, torch.compile(model, backend=BACKEND, fullgraph=True)


@pytest.mark.parametrize("baseline", [{"BLOCK": 64}, blocks(64)[0], {"8": {"BLOCK": 64}}])
def test_a_baseline_from_outside_the_list_can_win_in_a_graph(baseline):
    kernel, _, compiled = compiled_double(baseline)
    torch.testing.assert_close(compiled(x := torch.rand(70, device=DEVICE)), 2 * x)
    assert kernel.best_config.kwargs["BLOCK"] == 64


def test_a_config_whose_grid_could_not_be_traced_is_refused_by_name():
    _, model, compiled = compiled_double(lambda n: {"BLOCK": 64})
    model(x := torch.rand(70, device=DEVICE))
    with pytest.raises(TuningError, match="BLOCK=64 to its configs"):
        compiled(x)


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


def doubling(x, y, config):
    double[over(x.numel())](x, y, x.numel(), **config.all_kwargs())
    return y


def tuned(function):
    return autotune(blocks(16, 32), **Clock().options)(function)


def test_a_tuned_function_joins_one_dynamic_graph_with_its_writes_and_results():
    @tuned
    def both(x, out, config):
        return doubling(x, torch.empty_like(x), config), doubling(x, out, config)

    def model(x, out):
        before = out + 1
        new, same = both(x + 1, out=out)
        return before, new + 1, same is out, out + 1

    counter = CompileCounterWithBackend(BACKEND)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for n in (40, 23):
        x, out = torch.rand(n, device=DEVICE), torch.zeros(n, device=DEVICE)
        torch.testing.assert_close(
            compiled(x, out), (torch.ones_like(x), 2 * x + 3, True, 2 * x + 3)
        )
        torch.testing.assert_close(out, 2 * x + 2)
    assert both.best_config.kwargs["BLOCK"] == 32 and counter.frame_count == 1


def test_inductor_compiles_functions_that_return_tensors_with_and_without_writing():
    @tuned
    def new(x, config):
        return doubling(x, torch.empty_like(x), config)

    @tuned
    def both(x, out, config):
        return doubling(doubling(x, out, config), torch.empty_like(x), config)

    x, out = torch.rand(40, device=DEVICE), torch.zeros(40, device=DEVICE)
    model = torch.compile(lambda x, out: both(new(x), out), fullgraph=True)
    torch.testing.assert_close((model(x, out), out), (8 * x, 4 * x))


@pytest.mark.gpu
@pytest.mark.parametrize("what", ["kernel", "function", "matmul"])
def test_an_untuned_key_is_tuned_under_cuda_graphs(what):
    kernel = autotune(blocks(64, 128, 256), ["n"], reference=lambda x: {"y": 2 * x})(double)
    function = autotune(blocks(64, 128, 256))(doubling)
    twice = 2 * torch.eye(64, dtype=torch.float16, device="cuda")

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def model(x):
        x, y = x + 1, torch.empty_like(x)
        if what == "kernel":
            kernel[over(x.numel())](x, y, x.numel())
        return (
            matmul(x, twice) if what == "matmul" else function(x, y) if what == "function" else y
        ) - 2

    for rows in (16, 16, 16, 40, 40, 40):
        x = torch.randint(9, (rows, 64), device="cuda").half()
        torch.testing.assert_close(model(x), 2 * x)
    assert stored()


def test_a_compiled_call_frees_its_buffers_at_once(request):
    kernel, seen = autotune(blocks(16, 32), **Clock().options)(double), []
    kernel.configs[1].pre_hook = lambda arguments: seen.append(weakref.ref(arguments["x"]))

    @torch.compile(backend=BACKEND, fullgraph=True)
    def model(x):
        kernel[over(40)](x + 1, y := torch.empty_like(x), 40)
        return y + 1

    model(x := torch.ones(40, device=DEVICE))
    gc.disable()
    request.addfinalizer(gc.enable)
    values = model(x).unique().tolist()  # Inductor may reuse the buffer for the result.
    assert values == [5] and seen[-1]() is None


OUTSIDE = torch.ones(40, device=DEVICE)


@pytest.mark.parametrize(
    ("finish", "cause"),
    [
        (lambda x, y: y + OUTSIDE, "not among its arguments"),
        (lambda x, y: (y, len(x)), "other than tensors"),
        (lambda x, y: (y, x[:3]), "a view"),
        (lambda x, y: y * x, "autograd"),
    ],
)
def test_a_function_that_no_operator_can_stand_for_runs_between_graphs(finish, cause):
    @tuned
    def function(x, config):
        return finish(x, doubling(x, torch.empty_like(x), config))

    def model(x):
        return function(x + 1)

    x = torch.rand(40, device=DEVICE, requires_grad=cause == "autograd")
    got = torch.compile(model, backend=BACKEND)(x)
    torch.testing.assert_close(got, finish(x + 1, 2 * x + 2))
    assert cause != "autograd" or got.requires_grad
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=cause):
        torch.compile(model, backend=BACKEND, fullgraph=True)(x)


def test_the_bundled_matmul_compiles_whole_for_any_size(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_FROZEN", "1")
    weights = torch.nn.Parameter(torch.randn(16, 32, dtype=torch.float16, device=DEVICE))
    counter = CompileCounterWithBackend(BACKEND)
    model = torch.compile(lambda x: matmul(x, weights.T).relu(), backend=counter, fullgraph=True)
    for rows in (5, 7, 19):
        x = torch.randn(rows, 32, dtype=torch.float16, device=DEVICE)
        with pytest.warns(AutotuneWarning, match="no stored winner"):
            torch.testing.assert_close(model(x), (x @ weights.T).relu(), atol=0.02, rtol=0.02)
    assert counter.frame_count == 2  # The second is the dynamic one.


def test_results_whose_shapes_depend_on_the_config_stay_out_of_the_graph():
    @autotune(blocks(16, 32), check=False, **Clock().options)
    def padded(x, config):
        return x.new_zeros(config.kwargs["BLOCK"])

    compiled = torch.compile(lambda x: len(padded(x + 1)), backend=BACKEND)
    assert compiled(torch.ones(4, device=DEVICE)) == 32


def test_a_function_may_insist_on_a_gpus_tensors():
    class Cuda(Interpreter):
        device = "cuda"

    @tuned
    def strict(x, config):
        assert x.is_cuda
        return x + torch.ones(4, device="cuda")

    with Cuda(INTERPRETER).selected():
        _, result = _dry_run(strict._dispatcher.traceable, (torch.ones(4, device="meta"),), {})
    assert result.is_meta
