import gc
import inspect
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune import AutotuneWarning, Regime, Space, autotune
from autotune.errors import InputError
from tests.support import DEVICE, Clock, stored
from tests.toys import accumulate, blocks, double, over, run_double

launches = pytest.mark.launches


def test_it_takes_tritons_arguments_in_tritons_order():
    theirs = list(inspect.signature(triton.autotune).parameters)
    assert list(inspect.signature(autotune).parameters)[: len(theirs)] == theirs
    with pytest.warns(DeprecationWarning):
        kernel = autotune(blocks(16, 32), ["n"], warmup=1, rep=2)(double)
    assert not isinstance(kernel, triton.runtime.Autotuner)
    assert (kernel.fn, kernel.configs, kernel.__name__) == (double, blocks(16, 32), "double")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": Space({"BLOKC": [1]})}, "did you mean 'BLOCK'"),
        ({"space": Space({"BLOCK": [1], "num_wraps": [1]})}, "did you mean 'num_warps'"),
        ({"space": Space({"BLOCK": [1]}, constraints=["BLOCK < nn"])}, "did you mean 'n'"),
        ({"configs": blocks(1, kpak=2)}, "did you mean 'kpack'"),
        ({"configs": blocks(1), "space": Space({"BLOCK": [1]})}, "not both"),
        ({"key": ["n"], "buckets": {"x": "pow2"}}, "key in buckets"),
        ({"restore_value": ["yy"]}, "did you mean 'y'"),
        ({"budget": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_refused_at_decoration(arguments, message):
    with pytest.raises(InputError, match=message):
        autotune(**arguments)(double)


def test_a_function_needs_a_config_parameter():
    with pytest.raises(InputError, match="if it is a kernel"):
        autotune(blocks(1))(lambda x: x)


@launches
def test_a_key_that_is_no_argument_is_named_and_ignored():
    with pytest.warns(AutotuneWarning, match="did you mean 'n'"):
        kernel = autotune(blocks(16, 32), ["n", "nn"], **Clock().options)(double)
    assert run_double(kernel) == 32


@launches
def test_the_list_is_tried_whole_and_best_config_follows_every_call():
    configs = blocks(16, 32, 64, 128)
    clock = Clock(lambda arguments: 1 + abs(arguments["BLOCK"] - arguments["n"]))
    kernel = autotune(configs, ["n"], **clock.options)(double)
    assert [run_double(kernel, n) for n in (30, 120, 30)] == [32, 128, 32]
    assert kernel.best_config is configs[1]
    assert clock.values() == {16, 32, 64, 128}


@launches
@pytest.mark.parametrize("given", [{"configs": blocks(16)}, {"space": Space({"BLOCK": [16]})}])
def test_one_config_means_no_timing(given):
    clock = Clock()
    assert run_double(autotune(**given, key=["n"], **clock.options)(double)) == 16
    assert not clock.timed and not stored()


@launches
def test_the_real_timer_tunes_and_the_result_is_printed_on_request(monkeypatch, capsys, request):
    gc.disable()  # The interpreter's timer would count a collection as part of a launch.
    request.addfinalizer(gc.enable)
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    kernel = autotune(blocks(2, 1024), ["n"])(double)
    assert run_double(kernel, 2**20 if DEVICE == "cuda" else 64) == 1024
    assert "best config selected: BLOCK=1024" in capsys.readouterr().out
    assert (stored()[0].problem.device == "interpreter") == (DEVICE == "cpu")


@launches
def test_amds_knobs_in_a_list_work_on_any_gpu():
    configs = blocks(16, 32, waves_per_eu=2, kpack=2, matrix_instr_nonkdim=16)
    kernel = autotune(configs, ["n"], **Clock().options)(double)
    assert run_double(kernel) == 32 and kernel.best_config is configs[1]


@launches
def test_heuristics_work_on_either_side():
    @triton.jit
    def scaled(x, y, n, bias, OUTER: tl.constexpr, INNER: tl.constexpr, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + offsets, tl.load(x + offsets, offsets < n) * OUTER * INNER, offsets < n)

    inner = triton.heuristics({"INNER": lambda args: args["BLOCK"] // args["BLOCK"]})(scaled)
    tuned = autotune(blocks(16, 32), ["n"], **Clock().options)(inner)
    outer = triton.heuristics({"OUTER": lambda args: 2})(tuned)
    x, y = torch.ones(40, device=DEVICE), torch.zeros(40, device=DEVICE)
    outer[over(40)](x, y=y, n=40, bias=None)
    assert y.tolist() == [2] * 40 and outer.fn.best_config.kwargs["BLOCK"] == 32


@launches
def test_a_configs_hook_runs_before_every_launch_and_survives_the_store():
    def tuned(clock):
        hooked = [
            triton.Config({"BLOCK": b}, pre_hook=lambda a: a["total"].zero_()) for b in (8, 16)
        ]
        return autotune(hooked, ["n"], **clock.options)(accumulate)

    x, total = torch.ones(40, device=DEVICE), torch.full((1,), 9.0, device=DEVICE)
    for kernel in (tuned(Clock()), again := tuned(later := Clock()), again):
        kernel[over(40)](x, total, 40)
        assert total.item() == 40
    assert not later.timed and again.best_config is again.configs[1]


@launches
def test_a_hook_can_resize_tensor_descriptors():
    @triton.jit
    def increment(source, target, BLOCK: tl.constexpr):
        row = tl.program_id(0) * BLOCK
        target.store([row, 0], source.load([row, 0]) + 1)

    def resize(arguments):
        for name in ("source", "target"):
            arguments[name].block_shape = [arguments["BLOCK"], 16]

    configs = [triton.Config({"BLOCK": block}, pre_hook=resize) for block in (8, 16, 32)]
    kernel = autotune(configs, isolate=True, **Clock().options)(increment)
    x = torch.zeros(64, 16, device=DEVICE)
    kernel[over(64)](*(TensorDescriptor.from_tensor(x, [1, 16]) for _ in range(2)))
    assert (x == 1).all() and kernel.best_config is configs[2]


@launches
def test_the_tuners_hooks_pair_up_even_when_a_launch_fails():
    def fail(arguments):
        raise ValueError("no good")

    events = []
    kernel = autotune(
        [*blocks(16, 32), triton.Config({"BLOCK": 64}, pre_hook=fail)],
        pre_hook=lambda arguments, reset_only=False: events.append(
            "reset" if reset_only else "pre"
        ),
        post_hook=lambda arguments, exception: events.append("failed" if exception else "post"),
    )(double)
    assert run_double(kernel) != 64
    assert set(events[:-1:2]) == {"pre"} and set(events[1::2]) == {"post", "failed"}
    assert events[-1] == "reset"


@launches
def test_first_and_later_calls_agree_with_reset_to_zero():
    kernel = autotune(blocks(8, 16), reset_to_zero=["total"], **Clock().options)(accumulate)
    x, total = torch.ones(40, device=DEVICE), torch.ones(1, device=DEVICE)
    with pytest.warns(AutotuneWarning, match="arrives non-zero"):
        kernel[over(40)](x, total, 40)
    kernel[over(40)](x, total, 40)
    assert total.item() == 81


@launches
def test_pruning_callbacks_also_bind_stored_and_warm_start_configs():
    def at_most_n(configs, positional, **keywords):
        assert keywords["FAULT"] == ""
        return [config for config in configs if config.kwargs["BLOCK"] <= positional["n"]]

    clock = Clock()
    options = {"prune_configs_by": {"early_config_prune": at_most_n}, "buckets": {"n": [100]}}
    kernel = autotune(blocks(8, 16, 32, 64), ["n"], **options, **clock.options)(double)
    assert run_double(kernel, 200, FAULT="") == 64
    clock.timed.clear()
    assert [run_double(kernel, n, FAULT="") for n in (40, 20)] == [32, 16]
    assert clock.values() == {8, 16, 32} and clock.values("n") == {40}


@launches
def test_a_performance_model_keeps_its_top_k():
    clock, model = Clock(), {"perf_model": lambda BLOCK, **rest: BLOCK, "top_k": 0.5}
    run_double(autotune(blocks(64, 8, 32, 16), [], model, **clock.options)(double))
    assert clock.values() == {8, 16}


@launches
def test_regimes_have_their_own_candidates_and_buckets_bound_retuning():
    space = Space({"BLOCK": [64, 128]}, regimes=[Regime("decode", "n <= 24", {"BLOCK": [4, 8]})])
    clock = Clock()
    kernel = autotune(space=space, key=["n"], buckets={"n": "pow2"}, **clock.options)(double)
    assert [run_double(kernel, n) for n in (17, 20, 24, 25, 32)] == [8, 8, 8, 128, 128]
    assert clock.values("n") == {17, 25}


@launches
def test_the_next_stored_config_steps_in_where_the_buckets_winner_is_not_allowed():
    space, clock = Space({"BLOCK": [4, 8, 16, 32]}, constraints=["n % BLOCK == 0"]), Clock()
    kernel = autotune(space=space, key=["n"], buckets={"n": "pow2"}, **clock.options)(double)
    assert [run_double(kernel, n) for n in (64, 48, 40)] == [32, 16, 8]
    assert clock.values("n") == {64}


@launches
def test_a_call_that_no_stored_config_suits_is_tuned_on_its_own():
    space = Space({"BLOCK": [4, 8, 64, 128]}, constraints=["(BLOCK > 8) == (n > 50)"])
    kernel = autotune(space=space, key=["n"], buckets={"n": "pow2"}, **Clock().options)(double)
    assert [run_double(kernel, n) for n in (64, 40, 64)] == [128, 8, 128]


@launches
def test_a_size_that_varies_widely_outside_the_key_is_named_once():
    kernel = autotune(blocks(16, 32), **Clock().options)(double)
    run_double(kernel, 16)
    run_double(kernel, 100)
    with pytest.warns(AutotuneWarning, match="n ranges from 16 to 128 but is not in key") as seen:
        run_double(kernel, 128)
    assert seen[0].filename.endswith("toys.py")
    run_double(kernel, 300)


@launches
def test_a_key_that_keeps_retuning_is_named(monkeypatch):
    monkeypatch.setattr("autotune.runtime.dispatch.MANY_VALUES", 2)
    kernel = autotune(blocks(16, 32), ["n"], **Clock().options)(double)
    with pytest.warns(AutotuneWarning, match="more than 2 values of n"):
        for n in (3, 4, 5):
            run_double(kernel, n)


@launches
@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ({"configs": blocks(16)}, {"BLOCK": 16}),
        ({"configs": blocks(16, 32)}, {"BLOCK": 16}),
        ({"space": Space({"BLOCK": 16})}, {"BLOCK": 16}),
        ({"space": Space({"BLOCK": 16})}, {"num_warps": 8}),
    ],
)
def test_a_call_cannot_pass_what_a_config_sets(given, passed):
    with pytest.raises(InputError, match=f"{next(iter(passed))} is tuned"):
        run_double(autotune(**given)(double), **passed)


@launches
def test_arguments_may_be_passed_in_any_way_from_call_to_call():
    @triton.jit
    def affine(x, y, BLOCK: tl.constexpr, bias, n, scale=1.0):
        offsets = tl.arange(0, BLOCK)
        values = scale * tl.load(x + offsets, offsets < n)
        if bias is not None:
            values += tl.load(bias)
        tl.store(y + offsets, values, offsets < n)

    launch = autotune(blocks(16, 32), ["n"], **Clock().options)(affine)[1,]
    x, y, three = (torch.full((8,), value, device=DEVICE) for value in (2.0, 0.0, 3.0))
    calls = [
        ((x, y), {"bias": None, "n": 8}, 2),
        ((x, y), {"n": 8, "bias": three}, 5),
        ((x,), {"scale": 4.0, "n": 8, "bias": three, "y": y}, 11),
        ((), {"y": y, "x": three, "bias": x, "n": 8, "scale": -1.0}, -1),
        ((x,), {"scale": 0.5, "n": 8, "bias": None, "y": y}, 1),
    ]
    for args, kwargs, expected in 2 * calls:
        launch(*args, **kwargs)
        assert y.tolist() == [expected] * 8


@launches
def test_heuristics_inside_see_each_layout_tuned():
    inside = triton.heuristics({"FAULT": lambda a: "" if a["x"].is_contiguous() else "transposed"})
    kernel = autotune(blocks(16, 32), ["n"], **Clock().options)(inside(double))
    x, y = torch.ones(4, 4, device=DEVICE), torch.ones(4, 4, device=DEVICE)
    for operand in (x, x.T, x):
        kernel[over(16)](operand, y, 16)
    assert len(stored()) == 2


@pytest.mark.gpu
def test_a_launch_returns_the_compiled_kernel_and_warmup_compiles_every_config():
    kernel = autotune(blocks(16, 32), ["n"])(double)
    warmed = kernel.warmup(torch.float32, torch.float32, 100, grid=(1,))
    x, y = torch.ones(100, device="cuda"), torch.ones(100, device="cuda")
    assert len(warmed) == 2 and kernel[over(100)](x, y, 100) in warmed


@launches
def test_a_tuned_function_may_call_a_tuned_kernel():
    inner = autotune(blocks(16, 32), ["n"], **Clock().options)(double)

    @autotune(blocks(50, 100), isolate=True, **Clock().options)
    def in_pieces(x, y, config):
        size = config.kwargs["BLOCK"]
        for xs, ys in zip(x.split(size), y.split(size), strict=True):
            inner[over(size)](xs, ys, size)

    x, y = torch.rand(100, device=DEVICE), torch.zeros(100, device=DEVICE)
    in_pieces(x, y)
    assert torch.equal(y, 2 * x)
    assert [tuned.best_config.kwargs["BLOCK"] for tuned in (in_pieces, inner)] == [100, 32]


@launches
def test_a_rule_that_reads_a_tensor_sees_each_shape():
    space = Space({"BLOCK": [16, 64]}, constraints=["BLOCK <= x.shape[0]"])
    kernel = autotune(space=space, **Clock().options)(double)
    for length, winner in [(64, 64), (32, 16), (64, 64)]:
        x, y = torch.ones(length, device=DEVICE), torch.ones(length, device=DEVICE)
        kernel[over(8)](x, y, 8)
        assert kernel.best_config.kwargs["BLOCK"] == winner


@launches
@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_is_shown_a_search_and_the_line_is_erased(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    kernel = autotune(blocks(128, 64), ["n"], **Clock().options)(double)
    run_double(kernel)
    shown = capsys.readouterr().err
    if is_terminal:
        first, *_, last, erased, rest = shown.split("\r")
        assert first == "\x1b[Kautotune: tuning double n=100"
        assert "n=100: 2 configs tried, the best takes 7.8 us" in last
        assert (erased, rest) == ("\x1b[K", "")
    else:
        assert shown == ""
    run_double(kernel)
    assert capsys.readouterr().err == ""


@launches
def test_a_function_runs_the_config_that_it_is_passed():
    seen = []

    @autotune(space=Space({"BLOCK": [16, 32]}), key=["n"])
    def doubled(x, y, n, config):
        double[over(n)](x, y, n, **config.all_kwargs())
        return config.kwargs

    x, y = torch.rand(100, device=DEVICE), torch.zeros(100, device=DEVICE)
    config = triton.Config({"BLOCK": 64}, pre_hook=lambda arguments: seen.append(arguments["n"]))
    assert doubled(x, y, 100, config=config) == {"BLOCK": 64}
    assert torch.equal(y, 2 * x) and seen == [100] and not stored()
    assert doubled(x, y, 100, config=None)["BLOCK"] in (16, 32) and stored()
    with pytest.raises(InputError, match=r"takes a triton\.Config"):
        doubled(x, y, 100, config={"BLOCK": 64})
