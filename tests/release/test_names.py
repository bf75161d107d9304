"""`names.json` lists the parameters, flags and JSON keys of the release 5c825c6."""

import inspect
import json
import re
import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest

import autotune
from tests.stand_ins import StandIn
from tests.support import CHECKOUT
from tests.tensilelite.records import a_name

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "names.json").read_text())
SHAPE = "512x1024x8192"
ARGUMENTS = {
    "race": [SHAPE],
    "tensile tune": [SHAPE, "--skip=tile,mapping,reads,stores,split-k"],
    "tensile decode": [a_name()],
    "export override": ["override.txt"],
    "replay": [HERE / "format_1/cpu/landscape.csv"],
    "cache export": ["table.json"],
    "problems": ["1x2x3"],
    "tune": ["gemm", "4x16x16", "--budget=2", "--no-isolate"],
    "compare": ["4x16x16", "--budget=2", "--no-isolate"],
    "record": ["gemm", "4x16x16", "--space=space.yaml", "-o", "l.csv", "--no-isolate"],
}


def keys_in(data, prefix=""):
    if isinstance(data, list):
        return {key for item in data for key in keys_in(item, prefix)}
    pairs = data.items() if isinstance(data, dict) else ()
    return {key for name, v in pairs for key in {prefix + name, *keys_in(v, f"{prefix}{name}.")}}


@pytest.mark.parametrize(("name", "parameters"), RELEASED["parameters"].items())
def test_parameters_keep_their_names_and_their_order(name, parameters):
    now = iter(inspect.signature(resolve_name(name)).parameters)
    assert all(parameter in now for parameter in parameters.split())


def test_the_other_names_are_kept():
    assert issubclass(resolve_name("autotune.errors:InputError"), autotune.AutotuneError)
    assert issubclass(autotune.AutotuneWarning, UserWarning)
    assert (resolve_name("autotune.spaces:FOLDER") / "gemm.yaml").is_file()
    kernel = resolve_name("autotune.kernels.gluon_gemm:gluon_gemm")
    assert {"best_config", "configs", "fn", "warmup", "probe", "run"} <= {*dir(kernel)}
    variables = "CACHE_DIR TABLE RETUNE FROZEN WORKERS COMPILE_SECONDS COMPILE_GB LAUNCH_SECONDS"
    read = re.findall(r'"AUTOTUNE_(\w+)"', (CHECKOUT / "autotune/settings.py").read_text())
    assert {*variables.split()} <= {*read}


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items())
def test_commands_keep_their_flags(cli, command, flags):
    offered = re.findall(r"(?<!\w)--?[a-z][a-z-]*", cli(*command.split(), "--help").out)
    assert {*flags.split()} <= {*offered}


@pytest.mark.filterwarnings("default::autotune.errors.AutotuneWarning")
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[pytest.mark.launches] * (name in ("tune", "compare", "record")))
        for name in RELEASED["json_keys"]
    ],
)
def test_commands_keep_their_json_keys(cli, bench, command, store_folder, tmp_path, monkeypatch):
    shutil.copytree(HERE / "format_1/cpu/store", store_folder)
    StandIn("tensile", tmp_path / "bin" / "Tensile", monkeypatch)
    Path("space.yaml").write_text("axes: {BLOCK_M: 16, BLOCK_N: 16, BLOCK_K: [16, 32]}")
    printed = cli.json(*command.split(), *ARGUMENTS.get(command, ()))
    assert {*RELEASED["json_keys"][command].split()} <= keys_in(printed)
