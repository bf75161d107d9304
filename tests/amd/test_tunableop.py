"""Our signatures against torch's own code."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.cuda import tunable
from torch.overrides import TorchFunctionMode

from autotune.amd.deployment_files import TunableOpFile, signature
from autotune.inputs.gemm import LAYOUTS, torch_gemm
from autotune.inputs.logs import tunableop_demands
from autotune.ops.gemms import matrices_of
from tests.support import a_race, run_python, write

FP8 = {"c_type": "bf16", "d_type": "bf16", "scaleA": 1, "scaleB": 1}
PLAIN = {
    "mm": torch_gemm(48, 64, 32, layout="NN"),
    "linear": torch_gemm(48, 64, 32, "fp16"),
    "linear with a bias": torch_gemm(48, 64, 32, bias_vector=True),
    "bmm": torch_gemm(48, 64, 32, layout="NN", batch_count=3),
}
RECORDER = """
    import torch
    from torch.nn.functional import linear

    def new(*shape, dtype=torch.bfloat16):
        return torch.randn(*shape, dtype=dtype, device="cuda")

    new(48, 32) @ new(32, 64)
    linear(new(48, 32, dtype=torch.half), new(64, 32, dtype=torch.half))
    linear(new(48, 32), new(64, 32), new(64))
    torch.bmm(new(3, 48, 32), new(3, 32, 64))
"""


@given(
    st.tuples(*[st.integers(1, 10**6)] * 3),
    st.sampled_from(LAYOUTS),
    st.sampled_from(
        [
            {},
            {"bias_vector": True},
            {"batch_count": 7},
            {"precision": "fp32", "compute_type": "xf32_r"},
            FP8 | {"precision": "f8_fnuz_r", "b_type": "bf8_fnuz_r", "bias_vector": True},
            FP8 | {"precision": "f8_r", "scaleA": 2, "scaleB": 2},
        ]
    ),
    st.sampled_from([(2, 6), (2, 13)]),
)
def test_a_signature_reads_back_as_itself(sizes, layout, options, version):
    gemm = torch_gemm(*sizes, layout=layout, **options)
    written = signature(gemm, torch=version)
    (demand,) = tunableop_demands(None, written)
    assert signature(demand.gemm, torch=version) == written
    assert demand.gemm.id == gemm.id or version < (2, 7)


class Products(TorchFunctionMode):
    """Keeps tensors off the GPU, and notes the operands of the product that is asked for."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("mm", "bmm", "linear", "_scaled_mm"):
            self.operands = [args[0], args[1].T if func.__name__ == "linear" else args[1]]
            return None
        kwargs = kwargs or {}
        return func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


@pytest.mark.parametrize(
    "gemm",
    [
        *PLAIN.values(),
        torch_gemm(48, 64, 32, layout="TN"),
        torch_gemm(48, 64, 32, layout="TT"),
        replace(torch_gemm(48, 64, 32), ldb=96),
        torch_gemm(48, 64, 32, "f8_r", b_type="bf8_r", **FP8),
    ],
    ids=str,
)
def test_torchs_offline_tuner_rebuilds_our_operands_from_our_signature(gemm):
    with Products() as products:
        tunable._process_single_offline_gemm(signature(gemm), 0)
    ours = matrices_of(replace(gemm, a_type="bf16_r"), "cpu")
    for theirs, operand in zip(products.operands, ours[:2], strict=True):
        assert (theirs.shape, theirs.stride()) == (operand.shape, operand.stride())
    if gemm.scaleA:
        assert [t.dtype for t in products.operands] == [torch.float8_e5m2, torch.float8_e4m3fn]


@pytest.mark.gpu
def test_torch_writes_the_same_signatures(tmp_path):
    run_python(
        write(tmp_path / "record.py", RECORDER),
        PYTORCH_TUNABLEOP_ENABLED="1",
        PYTORCH_TUNABLEOP_TUNING="0",
        PYTORCH_TUNABLEOP_RECORD_UNTUNED="1",
        PYTORCH_TUNABLEOP_UNTUNED_FILENAME=str(tmp_path / "untuned.csv"),
    )
    theirs = (tmp_path / "untuned0.csv").read_text().splitlines()
    assert [",".join(row.split(",")[:2]) for row in theirs] == [*map(signature, PLAIN.values())]


@pytest.mark.gpu
def test_torch_accepts_the_file(tmp_path):
    file = TunableOpFile(tmp_path / "results0.csv", "", dict(tunable.get_validators()))
    for gemm in PLAIN.values():
        race = a_race(gemm)
        file.add(race, race.adopted)
    file.save()
    read = "import sys, torch.cuda.tunable as t; print(t.read_file(sys.argv[1]), t.get_results())"
    said = run_python("-c", read, file.path, PYTORCH_TUNABLEOP_TUNING="0").stdout
    assert said.startswith("True") and said.count("Gemm_Hipblaslt_300200") == len(PLAIN)
