"""After tuning, all that the caller can see is as after one launch of the winner."""

import dataclasses
import gc
import random
import threading
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from autotune import AutotuneWarning, autotune
from autotune.store.records import Record
from autotune.store.store import Store
from tests.support import DEVICE, Clock, stored
from tests.toys import accumulate, blocks, double, over

pytestmark = pytest.mark.launches


@triton.jit
def add_rows(x, y, columns, x_row, x_column, y_row, y_column, BLOCK: tl.constexpr):
    row, offsets = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    targets, mask = y + row * y_row + offsets * y_column, offsets < columns
    values = tl.load(x + row * x_row + offsets * x_column, mask) + tl.load(targets, mask)
    tl.store(targets, values, mask)


def add_into(x, y, BLOCK):
    rows, columns = y.shape
    add_rows[triton.cdiv(columns, BLOCK), rows](x, y, columns, *x.stride(), *y.stride(), BLOCK)


@dataclasses.dataclass
class Fields:
    total: torch.Tensor


@dataclasses.dataclass(slots=True)
class Slotted:
    total: torch.Tensor


class Layer(torch.nn.Module):
    def __init__(self, total):
        super().__init__()
        self.register_buffer("total", total)


HOLDERS = {
    "list": lambda tensor: [0, [tensor]],
    "dict": lambda tensor: {"total": tensor},
    "dataclass": Fields,
    "slots": Slotted,
    "module": Layer,
    "nested": lambda tensor: SimpleNamespace(inner=Fields(tensor)),
    "closure": lambda tensor: lambda: tensor,
}
VIEWS = {
    "whole": lambda memory: memory[:60].clone().view(3, 20),
    "rows": lambda memory: memory.view(12, 20)[4:7],
    "columns": lambda memory: memory.view(3, 80)[:, 7:27],
    "steps": lambda memory: memory.view(6, 40)[::2, 1::2],
    "transposed": lambda memory: memory.view(20, 12)[:, 5:8].T,
}
STEPS = ["launch", "in pieces", "if positive", "torch", "seed", "python seed", "numpy seed", "swap"]


def held_by(holder):
    if isinstance(holder, list | dict):
        return holder[1][0] if isinstance(holder, list) else holder["total"]
    if isinstance(holder, SimpleNamespace):
        return holder.inner.total
    return holder.total if hasattr(holder, "total") else holder()


def host_code(x, holder, steps, counter, config):
    total, BLOCK = held_by(holder), config.kwargs["BLOCK"]
    for step in steps:
        if step == "launch":
            add_into(x, total, BLOCK)
        elif step == "in pieces":
            for xs, ys in zip(x.split(BLOCK, 1), total.split(BLOCK, 1), strict=True):
                add_into(xs, ys, BLOCK)
        elif step == "if positive":
            accumulate[over(1)](x, found := x.new_zeros(1), 1, BLOCK)
            if found.item() > 0:
                add_into(x, total, BLOCK)
        elif step == "torch":
            total[1:].mul_(2)
        elif step == "swap":
            counter.calls += 1
            counter.sum = counter.sum + x
        else:
            draws = {"seed": torch.rand(1, device=DEVICE).item, "python seed": random.random}
            total += draws.get(step, np.random.rand)()
    return total.sum(0)


def random_numbers():
    return [
        torch.rand(1).item(),
        torch.rand(1, device=DEVICE).item(),
        random.random(),
        np.random.rand(),
    ]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    holder=st.sampled_from(list(HOLDERS)),
    views=st.tuples(
        st.sampled_from([*VIEWS, "aliased", "broadcast"]), st.sampled_from(list(VIEWS))
    ),
    steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    check=st.booleans(),
    by_keyword=st.booleans(),
)
def test_tuning_leaves_what_one_launch_leaves(holder, views, steps, dtype, check, by_keyword):
    def observe(function):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        memories = [torch.randint(1, 9, (240,), device=DEVICE).to(dtype) for _ in range(2)]
        total = VIEWS[views[1]](memories[1])
        special = {"aliased": total, "broadcast": memories[0][:20].expand(3, 20)}
        x = special[views[0]] if views[0] in special else VIEWS[views[0]](memories[0])
        counter = SimpleNamespace(calls=0, sum=torch.zeros_like(x))
        arguments = {"x": x, "holder": HOLDERS[holder](total), "steps": steps, "counter": counter}
        result = function(**arguments) if by_keyword else function(*arguments.values())
        tensors = [tensor.tolist() for tensor in (*memories, total, result, counter.sum)]
        return tensors, counter.calls, random_numbers()

    Store().delete(Store().select(Record))
    configs = blocks(32, 16, 8)  # The fastest comes first, which spares most of the timed launches.
    tuned = autotune(configs, check=check, **Clock().options)(host_code)
    from_the_store = autotune(configs, check=check, **Clock(None).options)(host_code)
    first, again = observe(tuned), observe(from_the_store)
    assert tuned.best_config.kwargs == {"BLOCK": 32}
    assert first == again == observe(lambda *a, **k: host_code(*a, **k, config=tuned.best_config))


def test_a_method_is_bound_and_its_objects_tensors_are_checked():
    class Doubler:
        def __init__(self, x):
            self.x, self.y = x, torch.zeros_like(x)

        @autotune(blocks(16, 32, 64) + blocks(128, FAULT="edge"), **Clock().options)
        def run(self, config):
            double[over(len(self.x))](self.x, self.y, len(self.x), **config.kwargs)

    first, second = (Doubler(torch.full((100,), value, device=DEVICE)) for value in (3.0, 5.0))
    with pytest.warns(AutotuneWarning, match=r"FAULT=edge.*self\.y differs"):
        first.run()
    torch.compile(lambda: second.run(), backend="eager")()
    assert [doubler.y.unique().tolist() for doubler in (first, second)] == [[6], [10]]
    assert Doubler.run.best_config.kwargs == first.run.best_config.kwargs == {"BLOCK": 64}


def test_a_function_that_a_class_only_keeps_is_not_bound():
    @autotune(blocks(16), **Clock().options)
    def negated(x, config):
        return -x

    assert type("Kernels", (), {"negated": negated})().negated(1) == -1


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.uint32, torch.float8_e5m2, torch.float64]
)
def test_outputs_of_any_dtype_are_saved_and_checked(dtype):
    @triton.jit
    def copy(x, y, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + offsets, tl.load(x + offsets))

    x, buffer = (torch.full((n,), fill, device=DEVICE).to(dtype) for n, fill in ((64, 1), (80, 0)))
    autotune(blocks(64, 32, 16), **Clock().options)(copy)[over(64)](x, buffer[:64])
    assert buffer.float().tolist() == [1] * 64 + [0] * 16 and stored()[0].results[0].flaws == {}


def doubled_on_the_host(x, y, n, config):
    double[over(n)](x, y, n, **config.kwargs)
    if config.kwargs["BLOCK"] == 128 and y.sum().item():
        raise ValueError("this config fails half way")


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
@pytest.mark.parametrize("reference", [None, lambda x: {"y": 2 * x}])
@pytest.mark.parametrize("code", [double, doubled_on_the_host])
def test_tensors_are_freed_with_no_help_from_the_garbage_collector(code, reference, request):
    def call(n, fill):
        x, y = torch.full((n,), fill, device=DEVICE), torch.zeros(n, device=DEVICE)
        (tuned[over(n)] if code is double else tuned)(x, y, n)
        return weakref.ref(x), weakref.ref(y)

    configs = blocks(32, 64, 128, 256) + blocks(512, FAULT="edge")
    tuned = autotune(configs, ["n"], reference=reference)(code)
    gc.disable()
    request.addfinalizer(gc.enable)
    for n, fill in [(20, 1.0), (20, 1.0), (30, 0.0), (30, 1.0)]:
        assert [alive() for alive in call(n, fill)] == [None, None]


CACHE = {}


def test_a_cache_that_a_kernel_fills_on_first_use_is_really_filled():
    @autotune(blocks(16, 32), **Clock().options)
    def with_cached_weights(x, w, config):
        if "doubled" not in CACHE:
            CACHE["doubled"] = torch.empty_like(w)
            double[over(len(w))](w, CACHE["doubled"], len(w), **config.kwargs)
        return x * CACHE["doubled"]

    ones = torch.ones(40, device=DEVICE)
    assert with_cached_weights(ones, ones).tolist() == CACHE.pop("doubled").tolist() == [2] * 40


def test_a_change_of_shape_in_place_happens_once():
    @autotune(blocks(16, 32), check=False, **Clock().options)
    def transposing(x, config):
        x.unsqueeze_(0)

    transposing(x := torch.ones(2, 3, device=DEVICE))
    assert x.shape == (1, 2, 3)


def test_a_checkpointed_dropout_gets_the_right_gradients():
    @triton.jit
    def drop(x, y, n, seed, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = tl.where(tl.rand(seed, offsets) > 0.5, tl.load(x + offsets, offsets < n), 0.0)
        tl.store(y + offsets, values, offsets < n)

    @autotune(blocks(128, 64), **Clock().options)
    def dropout(x, config):
        seed = int(torch.randint(2**31 - 1, ()))
        drop[over(len(x))](x, y := torch.empty_like(x), len(x), seed, **config.kwargs)
        return y

    x = torch.ones(128, device=DEVICE, requires_grad=True)
    y = checkpoint(lambda x: x * dropout(x.detach()), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y) and 0 < y.sum() < 128


def test_another_threads_writes_and_draws_are_kept():
    buffer, passes, drawn = torch.zeros(3, 40, device=DEVICE), [], []

    def meanwhile(run, quantiles):
        run()
        passes.append(thread := threading.Thread(target=other_thread))
        thread.start()
        thread.join()
        return 1.0

    def other_thread():
        buffer[:, 20:] += 1
        drawn.append(torch.rand(1).item())

    @autotune(blocks(8, 16, 32), do_bench=meanwhile)
    def add_ones(y, config):
        add_into(torch.ones_like(y), y, **config.kwargs)

    add_ones(buffer[:, :20])
    assert buffer.tolist() == [[1] * 20 + [len(passes)] * 20] * 3
    assert len(set(drawn)) == len(passes) > 3


@triton.jit
def fill_rows(y, columns, stride, BLOCK: tl.constexpr, MASKED: tl.constexpr = True):
    offsets = tl.arange(0, BLOCK)
    values = tl.where(offsets < columns, 1.0, 0.0)
    tl.store(y + tl.program_id(0) * stride + offsets, values, offsets < columns if MASKED else None)


@pytest.mark.parametrize("beside", [0, 7])
def test_a_config_that_overruns_into_the_neighbours_loses_and_is_undone(beside):
    buffer = torch.full((3, 40), float(beside), device=DEVICE)
    kernel = autotune(blocks(64, MASKED=True) + blocks(32, MASKED=False))(fill_rows)
    with pytest.warns(AutotuneWarning, match="MASKED=False.*writes beside a view"):
        kernel[3,](buffer[:, :20], 20, 40)
    assert buffer.tolist() == [[1] * 20 + [beside] * 20] * 3


def test_a_view_that_only_gives_the_first_address_is_written_once():
    x, y = torch.ones(3, 20, device=DEVICE), torch.ones(3, 20, device=DEVICE)
    kernel = autotune(blocks(32, 16, 8), **Clock().options)(add_rows)
    kernel[lambda meta: (triton.cdiv(20, meta["BLOCK"]), 3)](x, y[0, :1], 20, 20, 1, 20, 1)
    assert y.unique().tolist() == [2]


def test_tensors_behind_a_table_of_addresses_are_restored():
    @triton.jit
    def increment_all(addresses, BLOCK: tl.constexpr):
        tensor = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32))
        tl.store(tensor, tl.load(tensor) + 1)

    @autotune(blocks(1, 2), **Clock().options)
    def for_each(tensors, config):
        addresses = torch.tensor([tensor.data_ptr() for tensor in tensors], device=DEVICE)
        increment_all[len(tensors),](addresses, **config.kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*never changed the code")
        for_each(tensors := [torch.ones(1, device=DEVICE) for _ in range(3)])
    assert [tensor.item() for tensor in tensors] == [2, 2, 2]
