"""Traces from torch's own profiler on the CPU, and synthetic ones for what a GPU adds."""

import gzip
import json
import tracemalloc

import pytest
import torch

from autotune.errors import AutotuneWarning, InputError
from autotune.inputs.gemm import torch_gemm
from autotune.inputs.reading import read_demands


@pytest.fixture
def profiled(tmp_path):
    def profiled(work, record_shapes=True):
        cpu = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=cpu, record_shapes=record_shapes) as profile:
            work()
        profile.export_chrome_trace(str(tmp_path / "trace.json.gz"))
        return read_demands(tmp_path / "trace.json.gz")

    return profiled


def ones(*sizes, dtype=torch.bfloat16):
    return torch.ones(sizes).to(dtype)


def autocast():
    with torch.autocast("cpu", torch.bfloat16):
        torch.mm(torch.ones(8, 16), torch.ones(16, 32))


def scaled():
    a, b = (ones(rows, 16, dtype=torch.float8_e4m3fn) for rows in (8, 32))
    torch._scaled_mm(a, b.T, torch.ones(1), torch.ones(1), out_dtype=torch.float16)


@pytest.mark.parametrize(
    ("work", "wanted"),
    [
        (
            lambda: torch.nn.functional.linear(ones(2, 4, 16), ones(32, 16), ones(32)),
            "m=32 n=8 k=16 TN bf16 bias",
        ),
        (lambda: ones(16, 8).T @ ones(16, 32), "m=32 n=8 k=16 NT bf16"),
        (lambda: ones(8, 48)[:, :16] @ ones(16, 32), "m=32 n=8 k=16 NN bf16 ld 32,48,32"),
        (lambda: ones(8, 32)[:, ::2] @ ones(16, 32), "m=32 n=8 k=16 NN bf16"),
        (lambda: torch.mm(ones(8, 16), ones(16, 32), out=ones(32, 8).T), "m=8 n=32 k=16 TT bf16"),
        (
            lambda: torch.addmm(ones(8, 32), ones(8, 16), ones(16, 32)),
            "m=32 n=8 k=16 NN bf16 beta 1",
        ),
        (
            lambda: torch.baddbmm(ones(1), ones(3, 8, 16), ones(3, 16, 32), beta=0.5, alpha=2),
            "m=32 n=8 k=16 NN bf16 batch 3 alpha 2 beta 0.5",
        ),
        (
            lambda: torch._addmm_activation(ones(32), ones(8, 16), ones(16, 32), use_gelu=True),
            "m=32 n=8 k=16 NN bf16 bias gelu",
        ),
        (autocast, "m=32 n=8 k=16 NN bf16"),
        (scaled, "m=32 n=8 k=16 TN f8->f16 scales"),
    ],
)
def test_each_call_is_the_one_gemm_that_torch_asks_for(profiled, work, wanted):
    assert [(str(demand.gemm), demand.count) for demand in profiled(work)] == [(wanted, 1)]


def test_a_trace_without_shapes_says_how_to_record_them(profiled):
    with pytest.raises(InputError, match="record_shapes=True"):
        profiled(autocast, record_shapes=False)


def call(number, M, us, dtype="c10::BFloat16"):
    """A kernel, its launch, and the operator, in an order that no reader could rely on."""
    inputs = {"Input Dims": [[M, 16], [16, 32]], "Input Strides": [[16, 1], [1, 16]]}
    inputs |= {"Input type": [dtype] * 2, "External id": number}
    launch = {"External id": number, "correlation": number + 1}
    return [
        {"cat": "kernel", "name": "Cijk", "dur": us, "args": {"correlation": number + 1}},
        {"cat": "cuda_runtime", "name": "hipExtModuleLaunchKernel", "dur": 3, "args": launch},
        {"cat": "cpu_op", "name": "aten::mm", "ts": 10 * number, "dur": 5, "args": inputs},
    ]


def trace_of(*calls):
    return json.dumps({"traceEvents": [event for events in calls for event in events]})


def test_gemms_are_ranked_by_the_time_of_their_own_kernels(read, cli, tmp_path):
    second_kernel = {"cat": "kernel", "name": "reduce", "dur": 2.5, "args": {"External id": 3}}
    others = {"cat": "kernel", "name": "softmax", "dur": 900, "args": {"External id": 99}}
    found = read(trace_of(call(1, 1, 4), call(2, 1, 4), call(3, 512, 70), [second_kernel, others]))
    assert [(d.gemm, d.count, d.gpu_us) for d in found] == [
        (torch_gemm(512, 32, 16), 1, 72.5),
        (torch_gemm(1, 32, 16), 2, 8),
    ]
    assert "72.5 us" in cli("problems", tmp_path / "file").out
    assert cli.json("problems", tmp_path / "file", "--top", 1)[0]["gpu_us"] == 72.5


@pytest.mark.parametrize(
    "launch_id", [lambda n: None, lambda n: 0, lambda n: n, lambda n: 1000 + n]
)
def test_a_kernel_belongs_to_the_innermost_operator_around_its_launch(read, launch_id):
    def operator(number, M, tid=1, **changes):
        return call(number, M, 0)[2] | {"tid": tid, "ts": 100 * number, "dur": 50} | changes

    def launched(correlation, ts, us, tid=1):
        args = {"External id": launch_id(correlation), "correlation": correlation}
        launch = {"cat": "cuda_runtime", "tid": tid, "ts": ts, "dur": 4, "args": args}
        return [{"cat": "kernel", "dur": us, "args": args}, launch]

    operators = [operator(1, 1), operator(2, 2), operator(3, 3, tid=2, ts=200)]
    operators += [operator(4, 1, name="aten::linear", ts=90, dur=70)]
    operators += [operator(5, 1, name="aten::copy_", ts=105, dur=10)]
    own = [
        launched(2, 120, 10),
        launched(11, 146, 1),
        launched(1, 200, 20),
        launched(12, 210, 40, 2),
    ]
    others = [launched(13, 108, 500), launched(14, 154, 600), launched(3, 270, 700)]
    found = read(trace_of(*own, *others, operators))
    assert [(demand.gemm.n, demand.gpu_us) for demand in found] == [(3, 40), (2, 20), (1, 11)]


def test_a_trace_without_strides_is_read_as_linear_layers_and_says_so(read):
    with pytest.warns(AutotuneWarning, match="no strides"):
        (demand,) = read(trace_of(call(1, 8, 4)).replace("Input Strides", "Other"))
    assert demand.gemm == torch_gemm(8, 32, 16)


def test_a_call_that_the_library_cannot_serve_is_counted(read):
    with pytest.warns(AutotuneWarning, match="1 because the library has no type for long"):
        assert len(read(trace_of(call(1, 1, 4), call(2, 1, 4, "long int")))) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (trace_of(call(1, 1, 4))[:-9], "damaged or cut short"),
        (trace_of(), "names no GEMM"),
        (trace_of([{"name": "aten::mm", "args": [1]}]), "not as torch's profiler writes it"),
        ('{"traceEvents": [' + "[" * 5000, "1,000 levels"),
    ],
    ids=range(4),
)
def test_a_bad_trace_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_memory_does_not_grow_with_the_trace(read, tmp_path):
    def peak(calls):
        text = trace_of(*(call(number + 1, 1 + number % 2, 2) for number in range(calls)))
        (tmp_path / "trace").write_bytes(gzip.compress(text.encode(), 1))
        tracemalloc.start()
        demands = read_demands(tmp_path / "trace")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert [(d.count, d.gpu_us) for d in demands] == [(calls // 2, calls)] * 2
        return most

    assert peak(500) * 1.2 > peak(2500)
