"""What programs read, edit and catch on Triton's tuner holds for ours, and under the patch."""

import math
import pickle

import pytest
import torch
import triton
import triton.language as tl

from autotune import AutotuneError, Space, autotune, patch_triton
from tests.support import DEVICE, INTERPRETED, Clock
from tests.toys import blocks, double, over

pytestmark = pytest.mark.launches

DTYPES = ("torch.float32", "torch.float32")


@pytest.fixture(params=["decorator", "patch"])
def tune(request):
    if request.param == "decorator":
        yield autotune
    else:
        with patch_triton():
            yield triton.autotune


def block_for(kernel, n, **more):
    x, y = torch.rand(n, device=DEVICE), torch.zeros(n, device=DEVICE)
    kernel[over(n)](x, y, n, **more)
    assert torch.equal(y, 2 * x)
    return kernel.best_config.kwargs["BLOCK"]


def test_the_cache_and_the_timings_can_be_read_also_on_a_hit(tune):
    for _ in range(2):
        configs = blocks(32, 64)
        kernel = tune(configs, ["n"], **(clock := Clock()).options)(double)
        assert block_for(kernel, 100) == block_for(kernel, 200) == 64
        assert kernel.cache == {(n, *DTYPES): configs[1] for n in (100, 200)}
        assert kernel.best_config is configs[1]
        assert kernel.configs_timings == {c: [1 / c.kwargs["BLOCK"]] * 3 for c in configs}
    assert not clock.timed


def test_an_entry_that_is_put_in_the_cache_is_launched_untimed_until_it_is_cleared(tune):
    kernel = tune(blocks(32, 64), ["n"], **(clock := Clock()).options)(double)
    kernel.cache = {(100, *DTYPES): blocks(16)[0]}
    assert block_for(kernel, 100) == 16 and not clock.timed
    assert block_for(kernel, 200) == 64
    kernel.cache[(200, *DTYPES)] = blocks(8)[0]
    assert block_for(kernel, 200) == 8
    kernel.cache.clear()
    clock.cost = lambda arguments: arguments["BLOCK"]
    assert block_for(kernel, 200) == 32
    clock.timed.clear()
    assert block_for(kernel, 200) == 32 and not clock.timed


def test_configs_and_keys_can_be_assigned_and_edited_at_any_time(tune):
    kernel = tune(blocks(16, 32, 64), ["n"], **(clock := Clock()).options)(double)
    assert block_for(kernel, 100) == 64
    kernel.configs.pop()
    assert block_for(kernel, 100) == 32
    kernel.configs[1].kwargs["BLOCK"] = 128
    assert block_for(kernel, 100) == 128
    kernel.keys = []
    block_for(kernel, 300)
    clock.timed.clear()
    assert block_for(kernel, 400) == 128
    kernel.configs = blocks(8)
    assert block_for(kernel, 400) == 8 and not clock.timed


def test_a_list_can_replace_a_space():
    kernel = autotune(space=Space({"BLOCK": [32, 64]}), **Clock().options)(double)
    assert block_for(kernel, 100) == 64
    kernel.configs = blocks(16)
    assert block_for(kernel, 100) == 16


def test_a_pruner_edits_only_its_own_calls_configs(tune):
    def narrow(configs, arguments, **keywords):
        for config in configs:
            config.kwargs["BLOCK"] = min(config.kwargs["BLOCK"], arguments["n"])
        return configs

    clock, pruning = Clock(), {"early_config_prune": narrow}
    kernel = tune(blocks(16, 64, 256), ["n"], pruning, **clock.options)(double)
    assert [block_for(kernel, n) for n in (256, 32, 512)] == [256, 32, 256]
    assert kernel.configs == blocks(16, 64, 256)


def test_a_launch_option_that_the_call_passes_replaces_the_configs(tune):
    kernel = tune(blocks(32, 64), ["n"], **(clock := Clock()).options)(double)
    for warps in (2, 8, 2):
        assert block_for(kernel, 100, num_warps=warps) == 64
        assert kernel.best_config.num_warps == warps
    assert clock.values("num_warps") == {2, 8}


def test_a_wrapper_below_the_tuner_gets_every_knob_by_keyword(tune):
    class Watched(triton.KernelInterface):
        fn, arg_names, seen = double, double.arg_names, set()

        def run(self, *args, **kwargs):
            self.seen.add((kwargs["BLOCK"], kwargs["num_warps"]))
            return double.run(*args, **kwargs)

    block_for(tune(blocks(32, 64), ["n"], **Clock().options)(Watched()), 100)
    assert Watched.seen == {(32, 4), (64, 4)}


def test_the_post_hook_is_told_of_a_config_with_too_many_threads(tune):
    told = []
    configs = [triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (128, 4, 8)]
    hook = {"post_hook": lambda arguments, exception: told.append(exception)}
    kernel = tune(configs, ["n"], **hook, **Clock().options)(double)
    block_for(kernel, 100)
    (error,) = filter(None, told)
    assert isinstance(error, triton.OutOfResources) and error.name == "threads"


def test_the_listener_hears_of_a_search_and_of_a_hit(tune, monkeypatch):
    heard = []
    monkeypatch.setattr(triton.knobs.autotuning, "listener", lambda **k: heard.append(k), False)
    for _ in range(2):
        kernel = tune(blocks(32, 64), ["n"], **Clock().options)(double)
        block_for(kernel, 100), block_for(kernel, 100)
    assert [(each["cache_hit"], each["duration"] is None) for each in heard] == [
        (False, False),
        (True, True),
    ]
    assert {(each["fn"], each["key"], each["best_config"]) for each in heard} == {
        (double, (100, *DTYPES), blocks(64)[0])
    }


@pytest.mark.parametrize(
    "error",
    [triton.OutOfResources(9, 8, "shared memory"), triton.CompilationError(None, None, "no")],
)
def test_a_search_in_which_nothing_runs_raises_what_tritons_handlers_catch(error):
    def refuse(arguments):
        raise error

    kernel = autotune(blocks(32, 64))(triton.heuristics({"FAULT": refuse})(double))
    with pytest.raises(type(error), match="none of the 2 configs") as caught:
        block_for(kernel, 100)
    assert isinstance(caught.value, AutotuneError) and vars(caught.value) == vars(error)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_config_that_fails_is_timed_as_infinite():
    @triton.jit
    def wide(x, y, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK > 32)
        double(x, y, n, BLOCK, "")

    kernel = autotune(blocks(32, 64), **Clock().options)(wide)
    assert block_for(kernel, 100) == 64
    assert kernel.configs_timings[blocks(32)[0]] == [math.inf] * 3


@pytest.mark.skipif(INTERPRETED and torch.__version__ < "2.13", reason="torch cannot wrap it")
def test_wrap_triton_accepts_a_tuned_kernel():
    kernel = autotune(blocks(32, 64), **Clock().options)(double)

    @torch.library.triton_op("autotune_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        torch.library.wrap_triton(kernel)[over(len(x))](x, y, len(x))
        return y

    x = torch.rand(100, device=DEVICE)
    assert torch.equal(twice(x), 2 * x) and kernel.best_config == blocks(64)[0]
