import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from autotune.device.timing import Arm, Timing, WallClockTimer, compare
from autotune.inputs.gemm import torch_gemm
from autotune.jobs import tune as compare_task
from autotune.jobs.results import StoredComparison
from autotune.ops import operation as vendor
from autotune.ops.gemms import Inexpressible, matrices_of, operation_for
from autotune.targets import target_named
from tests.support import MI355, a_race, write

QUICK = ["--budget", 2, "--no-isolate"]
OWN_KERNEL = """
    import torch
    from autotune.kernels.gemm import matmul

    def product(a, b):
        return matmul(a, b)

    def rectified(a, b, bias):
        return matmul(a, b, bias=bias).relu()

    def activated(a, b, bias, activation=None):
        return getattr(torch.nn.functional, activation)(matmul(a, b, bias=bias))

    def lazy(a, b, out):
        matmul(a[1:], b, out[1:])
"""


def comparison(count=1, **times):
    wobble = [1, 1.004, 0.997, 1.002, 0.999, 1.001, 0.996, 1.003, 0.998]
    arms = [Timing(name, tuple(us * w for w in wobble)) for name, us in times.items()]
    return StoredComparison(count=count, setup=None, arms=arms)


@pytest.mark.parametrize(
    ("times", "winner", "saved"),
    [
        ({"triton": 8, "library": 10}, "triton", 200),
        ({"triton": 9.95, "library": 10}, "tie", 0),
        ({"triton": 12, "library": 10}, "library", 0),
        ({"triton": 9, "library": 10, "raced": 7}, "raced", 300),
        ({"triton": 8.02, "library": 10, "raced": 8}, "tie", 200),
    ],
)
def test_only_a_gain_beyond_the_noise_saves_time(times, winner, saved):
    result = comparison(100, **times)
    assert (result.winner, result.saved_us) == (winner, pytest.approx(saved))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"beta": 1}, "beta 1"),
        ({"activation_type": "gelu"}, "it has gelu"),
        ({"activation_type": "swish", "bias_vector": True}, "it has swish"),
        ({"swizzleA": True}, "swizzleA"),
        ({"d_type": "fp32"}, "mixes the types"),
        ({"bias_vector": True, "bias_type": "fp32"}, "mixes the types"),
        ({"precision": "fp8"}, "takes no f8_r"),
        ({"bias_vector": True, "batch_count": 2}, "bias on a batched"),
        ({"lda": 1}, "overlap"),
        ({"batch_count": 2, "stride_d": 0}, "overlap"),
    ],
)
def test_a_gemm_is_never_compared_as_another(options, cause):
    with pytest.raises(Inexpressible, match=cause):
        operation_for(torch_gemm(4, 8, 16, **options), "cpu")


def test_an_arm_with_two_names_is_timed_once_and_ties_with_itself():
    runs = []
    arm = Arm(lambda: runs.append(1))
    compared = compare({"winner": arm, "start": arm}, WallClockTimer(), samples=12)
    assert len(runs) == 12 and compared.gain("winner", "start").speedup == 1
    assert compared.winner == "tie" and compared.gain("winner", "library") is None


def test_operands_have_the_logged_strides():
    gemm = torch_gemm(4, 8, 16, batch_count=3, ldb=48, stride_b=16, stride_a=0, ldd=24, stride_d=8)
    strides = [each.stride() for each in matrices_of(gemm, "cpu")]
    assert strides == [(16, 48, 1), (0, 1, 16), (8, 24, 1)]
    operation = operation_for(gemm, "cpu")
    assert operation.faults({"library": Arm(operation.arms["library"])}) == {}


@pytest.mark.launches
def test_a_list_is_compared_as_a_table_csv_and_json(cli, timed_once):
    shapes = write(
        Path("shapes.csv"),
        """\
        name,M,N,K,count,bias,batch,layout,dtype
        =1+1,5,24,40,9,True,,,
        he\x1b[2Jads,8,16,16,4,,2,NN,fp16
        quantised,8,16,16,1,,,,fp8
        """,
    )
    rows = cli.json("compare", shapes, "--csv", "out.csv", *QUICK)
    assert [row["status"] for row in rows] == ["compared", "compared", "inexpressible"]
    for row in rows[:2]:
        assert row["triton_us"] > 0 and row["library_us"] > 0 and row["raced_us"] is None
        assert row["winner"] in ("triton", "library", "tie") and "BLOCK_M" in row["configs"][0]
    with Path("out.csv").open() as file:
        assert [row["name"] for row in csv.DictReader(file)] == [
            "'=1+1",
            r"he\x1b[2Jads",
            "quantised",
        ]
    table = cli("compare", shapes, "--csv", "out.csv", *QUICK).out
    assert ("INTERPRETED" in table) == (rows[0]["source"] == "interpreted")
    assert "takes no f8_r" in table and "The winners save" in table


@pytest.mark.launches
def test_the_users_own_kernel_is_compared_and_checked(cli, timed_once):
    write(Path("own.py"), OWN_KERNEL)
    shapes = ["4x16x16", "M=4,N=16,K=16,bias=1"]
    plain, biased = cli.json("compare", *shapes, "--kernel", "own.py:product", *QUICK)
    assert (plain["status"], biased["notes"]) == ("compared", ["the kernel takes no bias"])
    out = cli("compare", shapes[0], "--kernel", "own.py:lazy", "--json", *QUICK, status=1).out
    (row,) = json.loads(out)
    assert row["winner"] is None and "triton is wrong: 16 of 64 elements" in row["notes"][0]


class StandInTunableOp:
    def __init__(self):
        self.is_on, self.results, self.calls = False, [], []
        self.tuning_enable = self.set_filename = lambda value: None
        self.get_results = lambda: self.results

    def enable(self, is_on):
        self.is_on = is_on

    def get_validators(self):
        return [("HIPBLASLT_VERSION", f"100201-{MI355.git}"), ("GCN_ARCH_NAME", MI355.arch)]

    def read_file(self, name):
        self.results += [line.split(",") for line in Path(name).read_text().splitlines()[2:]]


@pytest.mark.launches
def test_a_raced_winner_runs_through_tunableop(cli, monkeypatch, request):
    tunable, mm = StandInTunableOp(), torch.mm
    monkeypatch.setattr(vendor, "tunable", tunable)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda name: None)
    monkeypatch.setattr(
        compare_task,
        "VendorLibrary",
        lambda target, store: vendor.VendorLibrary(target_named("gfx950"), store),
    )

    def noted(*operands, **options):
        tunable.calls.append(tunable.is_on)
        return mm(*operands, **options)

    monkeypatch.setattr(torch, "mm", noted)
    a_race(torch_gemm(4, 16, 16))
    a_race(torch_gemm(3, 16, 16), library=replace(MI355, git="99ff99ff"))
    (raced,) = cli.json("compare", "4x16x16", *QUICK)
    assert raced["raced_index"] == 300200 and raced["raced_us"] > 0
    assert tunable.results[0][1:3] == ["tn_16_4_16_ld_16_16_16", "Gemm_Hipblaslt_300200"]
    assert min(map(tunable.calls.count, (True, False))) > 5 and not tunable.is_on
    request.getfixturevalue("timed_once")
    (stale,) = cli.json("compare", "3x16x16", *QUICK)
    assert stale["raced_us"] is None and "which this torch does not run" in stale["notes"][0]
    monkeypatch.setenv("HIPBLASLT_TENSILE_LIBPATH", "rebuilt")
    (rebuilt,) = cli.json("compare", "4x16x16", *QUICK)
    assert rebuilt["raced_us"] is None and "was rebuilt" in rebuilt["notes"][0]


@pytest.mark.launches
def test_a_bias_and_an_activation_are_compared_and_checked(cli, timed_once):
    write(Path("own.py"), OWN_KERNEL)
    shapes = [f"M=8,N=16,K=64,bias=1,activation={name}" for name in ("relu", "gelu")]
    for row in cli.json("compare", *shapes, *QUICK):
        assert row["status"] == "compared" and "a separate pass" in row["notes"][0]
    named = cli.json("compare", *shapes, "--kernel", "own.py:activated", *QUICK)
    assert [(row["status"], row["notes"]) for row in named] == [("compared", [])] * 2
    out = cli("compare", *shapes, "--kernel", "own.py:rectified", "--json", *QUICK, status=1).out
    relu, gelu = json.loads(out)
    assert relu["status"] == "compared" and "triton is wrong" in gelu["notes"][0]
