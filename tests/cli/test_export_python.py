"""`autotune export python`, and the module that it writes."""

import runpy
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from msgspec.structs import replace

from autotune import Space, autotune
from autotune.store.records import Measurement
from autotune.store.store import Store
from tests.support import Clock, a_problem, a_record, run_python, write
from tests.toys import double, run_double

USER = """
    import sys
    sys.modules["autotune"] = sys.modules["msgspec"] = None  # Importing either now fails.
    import torch, triton, triton.language as tl
    from tuned import config

    @triton.jit
    def fill(y, BLOCK: tl.constexpr):
        tl.store(y, BLOCK)

    y = torch.zeros(1, dtype=torch.int32, device=sys.argv[1])
    for n, dtype in [(17, torch.float32), (33, torch.float32), (17, torch.float16)]:
        fill[1,](y, **config("double", n=n, dtype=dtype).all_kwargs())
        print(y.item())
"""


def save(config, M=16, date="2026", sizes=None, buckets=None, **problem):
    record = a_record(replace(a_problem(M=M), **problem), **config)
    (result,) = record.results
    record.results = [replace(result, date=date, sizes=sizes or result.sizes, buckets=buckets)]
    Store().save(record)
    return record


@pytest.fixture
def exported(cli, monkeypatch):
    """Export the store, and give the module's `config` as it works on a named GPU."""

    def load(arch="gfx942", cus=304, name="MI300X"):
        cli("export", "python", "tuned.py")
        properties = SimpleNamespace(multi_processor_count=cus, name=name)

        class Driver:
            get_current_device = staticmethod(lambda: 0)
            get_current_target = staticmethod(lambda: SimpleNamespace(arch=arch))
            get_device_interface = staticmethod(lambda: Driver)
            get_device_properties = staticmethod(lambda index: properties)

        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setattr(triton.runtime.driver, "_active", Driver)
        return runpy.run_path("tuned.py")["config"]

    return load


@pytest.mark.launches
def test_it_runs_the_winners_where_this_package_cannot_be_imported(cli):
    clock = Clock(lambda given: 1 + abs(given["BLOCK"] - given["n"] * given["x"].itemsize / 4))
    space = Space({"BLOCK": [16, 32, 64]})
    kernel = autotune(space, key=["n"], buckets={"n": "pow2"}, **clock.options)(double)
    winners = [run_double(kernel, 32), run_double(kernel, 64), run_double(kernel, 32, torch.half)]
    assert cli.json("export", "python", "tuned.py", "double")[0]["winners"] == 3
    device = clock.timed[0]["x"].device
    ran = run_python("-W", "error:double", write(Path("user.py"), USER), device, PYTHONPATH="")
    assert list(map(int, ran.stdout.split())) == winners == [32, 64, 16] and not ran.stderr


def test_a_bucket_comes_before_the_nearest_size(exported):
    for M, size, block in [(64, 60, 1), (512, 500, 2), (513, 4096, 3)]:
        save({"B": block}, M, sizes={"M": size}, buckets={"M": [64, 512]})
    save({"B": 4}, 512, sizes={"M": 130}, buckets={"M": [64, 512]}, variant="bucket, part 2")
    config = exported()
    assert [config("gemm", M=M).kwargs["B"] for M in (1, 65, 400, 513, 10**6)] == [1, 4, 2, 3, 3]


def test_an_untuned_size_gets_the_nearest_and_an_untuned_kind_raises(exported):
    save({"B": 1}, 32, sizes={"M": 20}, constants={"CAUSAL": True})
    save({"B": 2}, 4096, constants={"CAUSAL": True})
    config = exported()
    assert config("gemm", M=32).kwargs == {"B": 1}  # Its key shows that the buckets are "pow2".
    with pytest.warns(UserWarning, match="untuned at these sizes"):
        assert [config("gemm", M=M).kwargs["B"] for M in (100, 1000, 0)] == [1, 2, 1]
    for kernel, key in [("gemm", {"CAUSAL": False}), ("gemm", {"dtype": "int8"}), ("other", {})]:
        with pytest.raises(LookupError, match="no winner on gfx942"):
            config(kernel, M=32, **key)
    with pytest.raises(TypeError, match="depends on M"):
        config("gemm", m=32)


def test_each_gpu_gets_its_own_winner_or_its_architectures(exported):
    save({"B": 1})
    save({"B": 2}, device="MI325X")
    save({"B": 3}, device="MI300A", cu_count=228)
    save({"B": 4, "num_warps": 8}, device="H100", arch="sm_90", cu_count=132)
    gpus = [(304, "MI300X"), (304, "MI325X"), (80, "MI308X")]
    found = [exported("gfx942", *gpu)("gemm", M=16) for gpu in gpus]
    assert found == [triton.Config({"B": block}, num_stages=2) for block in (1, 2, 3)]
    assert exported(90, 132, "H200")("gemm") == triton.Config({"B": 4}, num_warps=8, num_stages=3)
    with pytest.raises(LookupError, match="gfx950"):
        exported("gfx950")("gemm", M=16)


def test_tensors_tell_calls_apart(exported):
    rows, columns = "float32 2D row-major", "float32 2D column-major"
    save({"B": 1}, operands={"a": rows, "b": rows}, constants={"bias": None})
    save({"B": 2}, operands={"a": rows, "b": columns}, constants={"bias": None})
    save({"B": 3}, operands={"a": rows, "b": rows, "bias": "float32 1D row-major"})
    config, b = exported(), torch.ones(2, 2)
    calls = [(b, None), (b.T, None), (b, b[0])]
    assert [config("gemm", b=b, bias=bias).kwargs["B"] for b, bias in calls] == [1, 2, 3]


def test_only_the_newest_versions_right_and_plain_winners_are_exported(cli, exported):
    save({"B": 1}, 16, "2025", code="old")
    save({"B": 2, "ACC": {"dtype": "float16"}}, 32)
    wrong = save({"B": 3}, 64)
    wrong.add([Measurement({"B": 3}, "wrong")])
    Store().save(wrong)
    config = exported()
    assert config("gemm").kwargs == {"B": 2, "ACC": tl.float16}
    save({"pre_hook": {"function": "zero", "code": "0"}}, kernel="hooked")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert "a hook" in cli("export", "python", "tuned.py", "hooked", status=2).err


def test_text_stays_text_and_only_our_file_is_replaced(cli, exported):
    text = '\'"""\\1\n = {}\nraise SystemExit(3) # \x1b\N{SNOWMAN}'
    save({text: text}, kernel=text, device=text, constants={text: text})
    assert exported(name=text)(text, **{text: text}).kwargs == {text: text}
    write(Path("mine.py"), "x = 1\n")
    cli("export", "python", "mine.py", status=2)
    assert Path("mine.py").read_text() == "x = 1\n"
