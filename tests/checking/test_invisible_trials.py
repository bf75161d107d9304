"""Trials write none of the caller's memory, and the caller keeps nothing from a skipped launch."""

import functools
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from autotune import AutotuneWarning, Space, autotune, patch_triton
from tests.support import DEVICE, Clock, stored
from tests.toys import blocks, double, over

pytestmark = [pytest.mark.launches, pytest.mark.filterwarnings("ignore:.*never changed the code")]

N = 100
# A `Clock` makes the largest block the fastest. Listing it first spares most timed launches.


def ones(*shape):
    return torch.ones(shape or N, device=DEVICE)


@triton.jit
def add_into(x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    tl.store(y + offsets, tl.load(y + offsets, mask) + tl.load(x + offsets, mask), mask)


def doubled(x, block=128):
    double[over(N)](x, y := torch.empty_like(x), N, BLOCK=block)
    return y


def accumulated(block):
    add_into[over(N)](ones(), table := ones(), N, BLOCK=block)
    return table


def filled_in_place(memory):
    double[over(N)](ones(), memory, N, BLOCK=128)
    return memory


TABLES = {
    "by a kernel": lambda block, memory: doubled(ones()),
    "by a kernel and torch": lambda block, memory: (doubled(ones()).add_(2) / 2).clone(),
    "by an accumulating kernel": lambda block, memory: accumulated(128),
    "for each config": lambda block, memory: doubled(ones(), block),
    "through the host": lambda block, memory: ones() * doubled(ones())[0].item(),
    "through a list": lambda block, memory: ones().new_tensor(doubled(ones()).tolist()),
    "in older memory": lambda block, memory: filled_in_place(memory),
}


@pytest.mark.parametrize("build", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize(
    "given", [{"configs": blocks(64, 32)}, {"space": Space({"BLOCK": [32, 64]})}]
)
def test_a_table_that_is_built_once_gets_its_real_values(build, given):
    memory = torch.zeros(N, device=DEVICE)
    table_of_twos = functools.cache(lambda block: build(block, memory))

    def add_table(y, config):
        block = config.kwargs["BLOCK"]
        add_into[over(N)](table_of_twos(block), y, N, BLOCK=block)

    for _ in ("tuned", "found in the store"):
        memory.zero_(), table_of_twos.cache_clear()
        autotune(**given, **Clock().options)(add_table)(y := ones())
        assert y.unique().tolist() == [3]
        assert [table_of_twos(block).unique().tolist() for block in (32, 64)] == [[2], [2]]


def test_state_that_is_built_once_and_then_updated_ends_as_after_one_call():
    state = functools.cache(lambda: doubled(ones()))

    @autotune(blocks(64, 32), **Clock().options)
    def step(x, config):
        add_into[over(N)](x, state(), N, **config.kwargs)

    step(ones())
    assert state().unique().tolist() == [3]


def test_a_table_behind_a_heuristic_gets_its_real_values():
    table_of_twos = functools.cache(lambda: doubled(ones()))
    with_table = triton.heuristics({"x": lambda arguments: table_of_twos()})(add_into)
    with patch_triton():
        triton.autotune(blocks(32, 64), ["n"])(with_table)[over(N)](y=(y := ones()), n=N)
    assert y.unique().tolist() == [3] and len(stored()) == 1


def test_a_table_that_a_compiled_call_builds_gets_its_real_values():
    table_of_twos = functools.cache(lambda: doubled(ones()))

    @autotune(blocks(64, 32), **Clock().options)
    def add_table(y, config):
        add_into[over(N)](table_of_twos(), y, N, **config.kwargs)

    torch.compiler.reset()
    torch.compile(lambda y: add_table(y.add_(1)), backend="aot_eager")(y := ones())
    assert y.unique().tolist() == [4]


def test_tritons_own_tuner_inside_a_function_times_only_real_launches():
    seen = []

    def timer(run, quantiles):
        run()
        seen.append(last["y"].sum().item())
        return [1.0] * 3

    last = {}
    hook = {"pre_hook": lambda arguments, reset_only=False: last.update(arguments)}
    stock = triton.autotune(blocks(32, 64), [], do_bench=timer, **hook)(double)

    @autotune(blocks(64, 32), **Clock().options)
    def add_doubled(x, total, config):
        stock[over(N)](x, y := torch.empty_like(x), N)
        add_into[over(N)](y, total, N, **config.kwargs)

    add_doubled(ones(), total := ones())
    assert total.unique().tolist() == [3] and seen == [2 * N] * 2


CACHE = SimpleNamespace()


def tuned_writer(kernel, held, **options):
    """A call that has a kernel write the first row of a cache, which it reaches in some way."""
    if held == "by the kernel":
        tuned = autotune(blocks(32, 64, 128), **options)(kernel)
        return lambda cache: tuned[over(N)](ones(), cache, N)

    @autotune(blocks(32, 64, 128), **options)
    def write(holder, config):
        cache = holder if torch.is_tensor(holder) else holder.rows if holder else CACHE.rows
        kernel[over(N)](ones(), cache, N, **config.kwargs)
        cache.index_add_(0, torch.tensor([0], device=DEVICE), torch.zeros(1, N, device=DEVICE))

    def call(cache):
        CACHE.rows = cache
        write({"as an argument": cache, "in an object": SimpleNamespace(rows=cache)}.get(held))

    return call


@pytest.mark.parametrize("kernel", [double, add_into])
@pytest.mark.parametrize("held", ["by the kernel", "as an argument", "in an object", "globally"])
def test_another_thread_may_use_the_other_slots_of_a_tensor(kernel, held):
    cache, reads = ones(3, N), []

    def other_request():
        reads.append(cache[:2].unique().tolist())
        cache[2] += 1

    def between_launches(arguments, reset_only=False):
        (thread := threading.Thread(target=other_request)).start()
        thread.join()

    tuned_writer(kernel, held, pre_hook=between_launches)(cache)
    assert len(reads) > 6 and all(values == [1] for values in reads)
    assert [row.unique().tolist() for row in cache] == [[2], [1], [1 + len(reads)]]


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("is_argument", [True, False])
def test_a_compiled_helpers_writes_happen_once_and_it_is_still_compiled(backend, is_argument):
    graphs, total = [], torch.zeros(N, device=DEVICE)

    def counted(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    add_to = torch.compile(lambda total, y: total.add_(y), backend=counted)

    @autotune(blocks(64, 32), **Clock().options)
    def accumulate(x, given, config):
        add_to(total if given is None else given, doubled(x, config.kwargs["BLOCK"]))

    accumulate(ones(), total if is_argument else None)
    assert total.unique().tolist() == [2] and graphs


@triton.jit
def add_ones_at(table, steps, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    offsets = tl.arange(0, BLOCK) * steps[0]
    target = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + offsets
    tl.store(target, tl.load(target, offsets < 8) + (2 if FAULT == "two" else 1), offsets < 8)


def test_tensors_that_are_given_only_by_address_are_restored_and_checked():
    tensors = [ones(8) for _ in range(3)]
    table = torch.tensor([tensor.data_ptr() for tensor in tensors], device=DEVICE)
    kernel = autotune(blocks(32, 16, 8) + blocks(64, FAULT="two"), **Clock().options)(add_ones_at)
    with pytest.warns(AutotuneWarning, match=r"FAULT=two.*table\[\d\] differs"):
        kernel[3,](table, (1,))
    assert torch.cat(tensors).unique().tolist() == [2]


def test_a_tensor_that_is_written_both_directly_and_by_address_stays_one_tensor():
    y = ones(8)
    table = torch.tensor([y.data_ptr()], device=DEVICE)

    @autotune(blocks(8, 16), reference=lambda y: {"y": 2 * y + 1}, **Clock().options)
    def double_and_increment(y, config):
        y *= 2
        add_ones_at[1,](table, (1,), **config.kwargs)

    double_and_increment(y)
    assert y.unique().tolist() == [3]


@pytest.mark.parametrize(("kernel", "expected"), [(double, 2), (add_into, 4)])
def test_with_no_room_for_copies_the_result_is_that_of_one_launch(kernel, expected, monkeypatch):
    for owner in ("Backend", "Gpu"):
        monkeypatch.setattr(
            f"autotune.device.backend.{owner}.has_room", lambda backend, size: False
        )
    with pytest.warns(AutotuneWarning, match="no room"):
        autotune(blocks(32, 64))(kernel)[over(N)](ones(), y := 3 * ones(), N)
    assert y.unique().tolist() == [expected]
