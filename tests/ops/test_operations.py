"""A new operation is one file."""

import csv
import sys
from pathlib import Path

import pytest

from autotune import ops
from tests.support import DEVICE, write

DOUBLING = """
    import torch
    from autotune import Space, autotune
    from autotune.ops.operation import Operation
    from tests.toys import double, over

    kernel = autotune(space=Space({"BLOCK": [64, 128]}), key=["n"])(double)

    def doubling(length, device):
        x, out = torch.rand(2, length, device=device)

        def by_triton():
            kernel[over(length)](x, out, length)

        others = {"library": lambda: 2 * x, "added": lambda: x + x, "careless": lambda: 3 * x}
        return Operation({"triton": by_triton, **others}, lambda: 2 * x.double(), out)

    OPERATIONS = {"doubling": doubling}
"""


@pytest.fixture(autouse=True)
def doubling(tmp_path, monkeypatch):
    (tmp_path / "ops").mkdir()
    write(tmp_path / "ops" / "doubling.py", DOUBLING)
    monkeypatch.setattr(ops, "__path__", [*ops.__path__, str(tmp_path / "ops")])
    yield
    sys.modules.pop("autotune.ops.doubling", None)


@pytest.mark.compiles
def test_it_is_probed(cli):
    (probe,) = cli.json("probe", "doubling", "length=4096")
    assert [config["status"] for config in probe["configs"]] == ["ok", "ok"]


@pytest.mark.launches
def test_it_is_tuned_compared_and_reported(cli):
    (tuned,) = cli.json("tune", "doubling", "length=100", "--no-isolate")
    (row,) = cli.json("compare", "length=100", "--kernel", "doubling", "--csv", "out.csv")
    assert (row["length"], row["status"], row["configs"]) == (100, "compared", [tuned["config"]])
    assert row["added_verdict"] in ("faster", "tie", "slower") and "careless_us" not in row
    assert row["notes"][0].startswith("careless is wrong: ")
    with Path("out.csv").open() as file:
        assert next(csv.DictReader(file))["length"] == "100"
    assert "added (spread)" in cli("compare", "length=100", "--kernel", "doubling").out
    assert cli.json("report", "doubling", "--shape", "length=100")["comparisons"] == 1
    assert "Triton against torch" in Path("report.html").read_text()


@pytest.mark.launches
@pytest.mark.skipif(DEVICE != "cuda", reason="the interpreter cannot multiply fp8")
def test_the_fp8_gemm_is_compared(cli):
    (row,) = cli.json("compare", "64x128x256", "--kernel", "scaled_gemm", "--budget", 2)
    assert row["status"] == "compared" and row["library_us"] > 0
