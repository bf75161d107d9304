"""`names.json` lists the parameters, flags and JSON keys of the releases 5c825c6 and 8116260.

Of the JSON keys that came with 8116260, it has those that the docs name.
"""

import inspect
import json
import re
import shutil
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import triton

import autotune
from autotune.device.backend import CompileOnly
from autotune.targets import target_named
from tests.amd.tensile_records import a_name
from tests.inputs.test_profiler import call, trace_of
from tests.release.wider_program import blocks, scale
from tests.stand_ins import StandIn
from tests.support import INTERPRETED, run_python

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "names.json").read_text())
SHAPE = "512x1024x8192"
WORKLOAD = f"{HERE / 'wider_program.py'}:workload"
TABLE = HERE / "format_1/8116260/gfx942/table.json.gz"
ARGUMENTS = {
    "race": [SHAPE],
    "tensile tune": [SHAPE, "--skip=tile,mapping,reads,stores,split-k"],
    "tensile decode": [a_name()],
    "export override": ["override.txt"],
    "replay": [HERE / "format_1/cpu/landscape.csv"],
    "cache export": ["table.json"],
    "problems": ["1x2x3", "trace.json"],
    "tune": ["gemm", "4x16x16", "--budget=2", "--no-isolate"],
    "compare": ["4x16x16", "--budget=2", "--no-isolate"],
    "record": ["gemm", "4x16x16", "--space=space.yaml", "-o", "l.csv", "--no-isolate"],
    "probe": [WORKLOAD, "n=140", "--limit=1"],
    "diff": [WORKLOAD, WORKLOAD, "n=140", "--target=gfx942"],
    "explain": [WORKLOAD, "n=140", "--target=gfx942"],
    "recheck": [WORKLOAD, "n=150", "--target=gfx942", "--table", TABLE],
    "model --list": [HERE / "format_1/8116260/cpu/config.json"],
}
MARKS = dict.fromkeys(["tune", "compare", "record"], pytest.mark.launches)
MARKS |= dict.fromkeys(["probe", "diff", "explain", "recheck"], pytest.mark.compiles)
VARIABLES = "RETUNE FROZEN WORKERS COMPILE_SECONDS COMPILE_GB LAUNCH_SECONDS SHAPE_SECONDS"
"""`test_stored.py` finds its files through the other two, CACHE_DIR and TABLE."""

interpreted = pytest.mark.skipif(not INTERPRETED, reason="its tensors are on the CPU")


def keys_in(data, prefix=""):
    if isinstance(data, list):
        return {key for item in data for key in keys_in(item, prefix)}
    pairs = data.items() if isinstance(data, dict) else ()
    return {key for name, v in pairs for key in {prefix + name, *keys_in(v, f"{prefix}{name}.")}}


def lost_keys(command, printed):
    return {*RELEASED["json_keys"][command].split()} - keys_in(printed)


@pytest.mark.parametrize(("name", "parameters"), RELEASED["parameters"].items())
def test_parameters_keep_their_names_and_their_order(name, parameters):
    now = iter(inspect.signature(resolve_name(name)).parameters)
    assert all(parameter in now for parameter in parameters.split())


def test_the_other_names_are_kept():
    assert issubclass(resolve_name("autotune.errors:InputError"), autotune.AutotuneError)
    assert issubclass(autotune.AutotuneWarning, UserWarning)
    assert (resolve_name("autotune.spaces:FOLDER") / "gemm.yaml").is_file()
    kernel = resolve_name("autotune.kernels.gluon_gemm:gluon_gemm")
    assert {"best_config", "configs", "fn", "warmup", "probe", "run", "predict"} <= {*dir(kernel)}
    assert {"keys", "cache", "configs_timings", "reset_to_zero", "restore_value"} <= {*dir(kernel)}


@pytest.mark.parametrize(
    "variable", [*(f"AUTOTUNE_{name}" for name in VARIABLES.split()), "TRITON_PRINT_AUTOTUNING"]
)
def test_a_variable_is_still_read(cli, variable, monkeypatch):
    monkeypatch.setenv(variable, "nonsense")
    assert f"{variable} must be" in cli("run", "--", "./no-such-program", status=2).err


@pytest.mark.compiles
def test_results_in_python_keep_their_attributes(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    kernel, x = autotune.autotune(blocks(32, 64))(scale), torch.ones(100)
    with CompileOnly(target_named("gfx942")).selected():
        predicted = kernel.predict(x, x, 100, FACTOR=2, grid=(1,))
    assert isinstance(predicted, triton.Config) and predicted.lookup == "untuned"
    probed, _ = kernel.probe(x, x, 100, FACTOR=2, target="gfx942")
    figures = "lds_bytes registers spills load_bytes matrix_instruction scaled_dot"
    assert {"config", "status", "reason", *figures.split()} <= {*dir(probed)}
    diff = autotune.diff(WORKLOAD, WORKLOAD, {"n": 140}, target="gfx942")
    assert diff.verdict is None
    assert {"verdict", "speedup", "outputs", "failure", "old", "new"} <= {*dir(diff[0])}
    (explained,) = autotune.explain(WORKLOAD, {"n": 140}, target="gfx942")
    assert "last wave" in [finding.cause for finding in explained.findings]
    rechecked = autotune.recheck(WORKLOAD, TABLE, {"n": 150}, target="gfx942")
    assert {"status", "reasons", "passes"} <= {*dir(rechecked[0])}


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items())
def test_commands_keep_their_flags(cli, command, flags):
    offered = re.findall(r"(?<!\w)--?[a-z][a-z-]*", cli(*command.split(), "--help").out)
    assert {*flags.split()} <= {*offered}


@pytest.mark.filterwarnings("default::autotune.errors.AutotuneWarning")
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=MARKS.get(name, ()))
        for name in RELEASED["json_keys"]
        if name not in ("model", "run", "verify")
    ],
)
def test_commands_keep_their_json_keys(cli, bench, command, store_folder, tmp_path, monkeypatch):
    shutil.copytree(HERE / "format_1/cpu/store", store_folder)
    StandIn("tensile", tmp_path / "bin" / "Tensile", monkeypatch)
    Path("space.yaml").write_text("axes: {BLOCK_M: 16, BLOCK_N: 16, BLOCK_K: [16, 32]}")
    Path("trace.json").write_text(trace_of(call(1, 8, 4)))
    status = 1 if command == "recheck" else 0  # The table has no winner for its shape.
    printed = cli(*command.split(), *ARGUMENTS.get(command, ()), "--json", status=status).out
    assert not lost_keys(command, json.loads(printed))


@pytest.mark.launches
@interpreted
def test_model_keeps_its_json_keys(tune_model):
    assert not lost_keys("model", tune_model())


@pytest.mark.launches
@interpreted
def test_verify_and_run_keep_their_json_keys():
    """The program is served as the docs say, from 8116260's table."""
    program = "import triton, tests.release.wider_program as p; triton.__version__ = '3.6.0'"
    command = (
        "-m",
        "autotune",
        "run",
        "--json",
        "--",
        sys.executable,
        "-c",
        f"{program}; p.patched()",
    )
    done = run_python(
        *("-m", "autotune", "verify", "--json", "--fail-on-miss", "--", sys.executable, *command),
        AUTOTUNE_TABLE=str(HERE / "format_1/8116260/cpu/table.json"),
        AUTOTUNE_FROZEN="1",
    )
    assert not lost_keys("verify", json.loads(done.stdout))
    assert not lost_keys("run", json.loads(done.stderr.splitlines()[-1]))
