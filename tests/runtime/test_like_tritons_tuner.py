"""A program that is right under Triton's tuner does the same under the patch."""

import functools
from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autotune import autotune, patch_triton
from autotune.store.records import Record
from autotune.store.store import Store
from tests.support import DEVICE, Clock, Sparing, stored
from tests.toys import blocks, double, over

pytestmark = pytest.mark.launches


@triton.jit
def layer(
    x, y, partials, total, bias, table, n, seed,
    BACKWARD: tl.constexpr, DROPS: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """What libraries' kernels do: optional inputs, dropout, partial sums and atomics."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = (offsets >= 0) if EVEN else (offsets < n)
    values = tl.load(x + offsets, mask, 0.0) * (3 if BACKWARD else 2)
    if bias is not None:
        values += tl.load(bias + offsets, mask, 0.0)
    if table is not None:
        values += tl.load(table + offsets, mask, 0.0)
    if partials is not None:
        tl.store(partials + tl.program_id(0), tl.sum(values))
    if total is not None:
        tl.atomic_add(total, tl.sum(values))
    if DROPS:  # The mask depends on the tile, so only one config for both passes is right.
        values = tl.where(tl.rand(seed + tl.program_id(0), tl.arange(0, BLOCK)) > 0.5, values, 0.0)
    tl.store(y + offsets, values, mask)


class Subclass(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


HABITS = [
    "dropout",
    "partial sums",
    "in place",
    "views",
    "lazy table",
    "pruner",
    "subclass",
    "heuristics outside",
    "keywords",
    "cache cleared",
    "no grad",
]
SIZES_AND_WARPS = (16, 2), (16, 4), (32, 4), (64, 4)
ZEROINGS = [None, "reset_to_zero", "config hook", "tuner hooks"]


def tuner_for(habits, zeroing, key, costs, launched):
    sample = Sparing()

    def timer(run, quantiles):
        sample(run)
        return [costs[launched[-1]["BLOCK"] // 32 + 3 * launched[-1]["BACKWARD"]]] * 3

    def zero_total(arguments, reset_only=False):
        arguments["total"].zero_()

    @functools.cache
    def table(n):
        double[over(n)](torch.ones(n, device=DEVICE), made := torch.empty(n, device=DEVICE), n, 64)
        return made

    def small_enough(configs, arguments, **keywords):
        return [c for c in configs if c.kwargs["BLOCK"] <= max(32, (arguments | keywords)["n"])]

    hook = zero_total if zeroing == "config hook" else None
    configs = [triton.Config({"BLOCK": b}, w, pre_hook=hook) for b, w in SIZES_AND_WARPS]
    options = {
        "reset_to_zero": ["total"] if zeroing == "reset_to_zero" else None,
        "restore_value": ["y"] if "in place" in habits else None,
        "prune_configs_by": {"early_config_prune": small_enough} if "pruner" in habits else None,
        "do_bench": timer,
    }
    if zeroing == "tuner hooks" and "in place" not in habits:
        options |= {"pre_hook": zero_total, "post_hook": lambda arguments, exception: None}
    elif zeroing == "tuner hooks":
        options["reset_to_zero"] = ["total"]
    inner = triton.heuristics(
        {
            "EVEN": lambda arguments: arguments["n"] % arguments["BLOCK"] == 0,
            "table": lambda arguments: table(arguments["n"]) if "lazy table" in habits else None,
        }
    )(layer)
    kind = Subclass if "subclass" in habits else triton.runtime.Autotuner
    return kind(inner, layer.arg_names, configs, key, **options)


def program(habits, zeroing, key, calls, costs):
    """All that it can observe, apart from which config won."""
    torch.manual_seed(0)
    launched, observed, block_by_key = [], [], {}
    tuner = tuner_for(habits, zeroing, key, costs, launched)
    drops = {"DROPS": "dropout" in habits}
    is_outside = "heuristics outside" in habits
    kernel = triton.heuristics({"DROPS": lambda _: drops["DROPS"]})(tuner) if is_outside else tuner

    def run(n, has_bias, seed, backward):
        def grid(meta):
            launched.append({name: meta[name] for name in ("BLOCK", "BACKWARD")})
            return (triton.cdiv(n, block := meta["BLOCK"]) * bool(block),)

        memory = torch.randint(1, 9, (2, n + 8), device=DEVICE).float()
        x, y = memory[:, 4:-4] if "views" in habits else memory[:, :n].clone()
        y, kept = x if "in place" in habits else y, x.clone()
        partials = torch.empty(triton.cdiv(n, 16), device=DEVICE)
        total, bias = torch.zeros(1, device=DEVICE), torch.ones(n, device=DEVICE)
        tensors = {"x": x, "y": y, "partials": partials if "partial sums" in habits else None}
        tensors |= {"total": total if zeroing else None, "bias": bias if has_bias else None}
        by_keyword = {"n": n, "seed": seed, "BACKWARD": backward} | ({} if is_outside else drops)
        if "keywords" in habits:
            kernel[grid](**tensors, **by_keyword)
        else:
            kernel[grid](*tensors.values(), **by_keyword)
        block = tuner.best_config.kwargs["BLOCK"]
        assert block_by_key.setdefault((n if key else None, has_bias), block) == block
        if "partial sums" in habits:
            observed.append(partials[: triton.cdiv(n, block)].sum().item())
        observed.extend([total.item(), memory[:, -4:].tolist(), torch.rand(1).item()])
        expected = kept * (3 if backward else 2) + has_bias + 2 * ("lazy table" in habits)
        observed.append(bool(((y == expected) | (y == 0) & drops["DROPS"]).all()))
        return y != 0

    with torch.inference_mode() if "no grad" in habits else nullcontext():
        for call in calls:
            observed.append(torch.equal(run(*call, False), run(*call, True)))
            if "cache cleared" in habits:
                tuner.cache.clear(), block_by_key.clear()
    return observed, {*tuner.cache}


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    habits=st.sets(st.sampled_from(HABITS)),
    zeroing=st.sampled_from(ZEROINGS),
    key=st.sampled_from([[], ["n"]]),
    calls=st.lists(
        st.tuples(st.sampled_from([1, 24, 32, 40]), st.booleans(), st.integers(0, 99)),
        min_size=1,
        max_size=3,
    ),
    costs=st.permutations([1.0, 2.0, 3.0, 4.0, 5.0, 6.0]),
)
def test_a_random_program_observes_the_same_with_the_patch(habits, zeroing, key, calls, costs):
    Store().delete(Store().select(Record))
    stock = program(habits, zeroing, key, calls, costs)
    for _ in ("tuned", "found in the store"):
        with patch_triton():
            assert program(habits, zeroing, key, calls, costs) == stock
    assert stored()


@triton.jit
def double_whole(x, y, n, WHOLE: tl.constexpr, BLOCK: tl.constexpr):
    offsets = (0 if WHOLE else tl.program_id(0) * BLOCK) + tl.arange(0, BLOCK)
    tl.store(y + offsets, 2 * tl.load(x + offsets, offsets < n), offsets < n)


def test_another_constexpr_gets_another_config_only_where_the_keys_fails():
    clock = Clock(lambda arguments: arguments["BLOCK"])
    kernel = triton.autotune(blocks(32, 128, 256, 512), ["n"], **clock.options)(double_whole)
    with patch_triton():
        for whole, block in 2 * [(False, 32), (True, 128)]:
            y = torch.zeros(100, device=DEVICE)
            kernel[over(100)](torch.ones_like(y), y, 100, whole)
            assert (y.unique().tolist(), kernel.best_config.kwargs["BLOCK"]) == ([2], block)
    assert [config.kwargs["BLOCK"] for config in kernel.cache.values()] == [32]


def test_the_tuners_hooks_are_called_only_while_a_key_is_tuned():
    calls = []
    hooks = dict.fromkeys(["pre_hook", "post_hook"], lambda arguments, **more: calls.append(more))
    kernel = triton.autotune(blocks(32, 64, 128), [], **hooks)(double)
    with patch_triton():
        for fill, fault in [(0.0, ""), (0.0, ""), (1.0, ""), (1.0, "harmless")]:
            x = torch.full((100,), fill, device=DEVICE)
            kernel[over(100)](x, torch.zeros_like(x), 100, FAULT=fault)
    assert all(more == {"reset_only": True} for more in calls[calls.index({"reset_only": True}) :])


def test_a_winner_of_inconclusive_data_stays_for_its_key_while_it_passes():
    kernel = triton.autotune(blocks(32, 64, 128), ["n"], **(clock := Clock()).options)(double)
    with patch_triton():
        for fill in (0.0, 1.0, 1.0):
            x = torch.full((100,), fill, device=DEVICE)
            kernel[over(100)](x, torch.zeros_like(x), 100)
            assert kernel.best_config.kwargs["BLOCK"] == 128
            clock.cost = lambda arguments: arguments["BLOCK"]


@pytest.mark.parametrize("tune", [autotune, triton.autotune])
def test_a_changing_length_is_seldom_looked_up_again(tune):
    pruned, hooked = [], []
    pruning = {"early_config_prune": lambda configs, *_, **__: pruned.append(1) or configs}
    configs = [triton.Config({"BLOCK": b}, pre_hook=hooked.append) for b in (128, 256)]
    kernel, x = tune(configs, [], pruning)(double), torch.ones(256, device=DEVICE)
    with patch_triton():
        kernel[over(256)](x, torch.zeros_like(x), 256)
        hooked.clear()
        for n in range(129, 229):
            kernel[over(n)](x, torch.zeros_like(x), n)
    assert len(pruned) <= (3 if tune is autotune else 1) and len(hooked) < 140


@pytest.mark.parametrize("tune", [autotune, triton.autotune])
def test_a_cache_that_answers_for_every_key_stops_the_timing(tune):
    class FirstWinnerForAll(dict):
        def __contains__(self, key):
            return bool(self)

        def __missing__(self, key):
            return next(iter(self.values()))

    kernel = tune(blocks(32, 64), ["n"], **(clock := Clock()).options)(double)
    kernel.cache = FirstWinnerForAll()
    with patch_triton():
        for n in (100, 200):
            kernel[over(n)](torch.ones(n, device=DEVICE), torch.zeros(n, device=DEVICE), n)
    assert clock.values("n") == {100}


@pytest.mark.parametrize("raiser", ["timer", "pruner", "hook", "grid"])
def test_the_programs_own_exception_reaches_it(raiser):
    errors = [LookupError("once")]

    def passing(name, value=None):
        if name == raiser and errors:
            raise errors.pop()
        return value

    pruning = {"early_config_prune": lambda configs, *_, **__: passing("pruner", configs)}
    configs = [triton.Config({"BLOCK": b}, pre_hook=lambda _: passing("hook")) for b in (32, 64)]
    timer = {"do_bench": lambda run, quantiles: passing("timer", [1.0] * 3)}
    launch = triton.autotune(configs, [], pruning, **timer)(double)[lambda _: passing("grid", (4,))]
    x, y = torch.ones(100, device=DEVICE), torch.zeros(100, device=DEVICE)
    with patch_triton():
        with pytest.raises(LookupError, match="once"):
            launch(x, y, 100)
        assert not y.any()
        launch(x, y, 100)
    assert y.unique().tolist() == [2] and {m.status for m in stored()[0].measurements} == {"ok"}
