"""`export aiter-triton`, on a made-up aiter."""

import json
import sys
from pathlib import Path

import pytest

from autotune.store.store import Store
from tests.amd.made_up_aiter import an_aiter
from tests.support import a_problem, a_record

FLAT, NESTED = "ops/triton/configs/gemm", "ops/triton/configs/gfx942/triton/gemm/gemm_x"
NAME = "gfx942-GEMM-X-N=64-K=32.json"
DEFAULT = {"M_LEQ_64": -64, "any": -1}


def text_of(blocks):
    return json.dumps({name: {"BLOCK_SIZE_M": size} for name, size in blocks.items()})


def blocks_in(name=NAME):
    return {key: entry["BLOCK_SIZE_M"] for key, entry in json.loads(Path(name).read_text()).items()}


@pytest.fixture
def export(cli, tmp_path):
    def export(sizes, files, *options, out=NAME):
        for M in sizes:
            Store().save(a_record(a_problem("theirs", M=M, N=64, K=32), BLOCK_SIZE_M=M))
        folder = an_aiter(tmp_path, {name: text_of(each) for name, each in files.items()})
        (file,) = cli.json(
            "export", "aiter-triton", out, "--kernel", "theirs", "--aiter", folder, *options
        )
        return file["written"], file["kept"]

    return export


@pytest.mark.parametrize(
    ("default", "out"),
    [
        (f"{FLAT}/gfx942-GEMM-X.json", NAME),
        (f"{NESTED}/DEFAULT.json", "GEMM-X-N=64-K=32.json"),
    ],
)
def test_sizes_that_were_not_tuned_keep_the_defaults_entries(export, default, out):
    assert export([1, 16], {default: DEFAULT}, out=out) == (["M_LEQ_1", "M_LEQ_16"], [])
    assert blocks_in(out) == {"M_LEQ_1": 1, "M_LEQ_8": -64, "M_LEQ_16": 16, **DEFAULT}
    assert export([8, 64], {}, out=out)[1] == []
    assert blocks_in(out).items() >= {"M_LEQ_4": -64, "M_LEQ_8": 8, "M_LEQ_64": 64}.items()


@pytest.mark.parametrize(
    ("default", "M", "added"),
    [
        (DEFAULT, 2048, {"M_LEQ_1024": -1, "M_LEQ_2048": 2048}),
        (DEFAULT, 10_000, {"M_LEQ_8192": -1, "any": 10_000}),
        ({"M_GEQ_4096": -2, "any": -1}, 5000, {"M_GEQ_4096": 5000, "M_GEQ_8192": -2}),
        ({"M_GEQ_4096": -2, "any": -1}, 10_000, {"M_GEQ_8192": 10_000}),
    ],
)
def test_a_large_winner_takes_only_its_own_range(export, default, M, added):
    export([M], {f"{FLAT}/gfx942-GEMM-X.json": default})
    assert blocks_in() == default | added


def test_a_kernel_with_bounds_of_its_own_gets_those(export):
    out = "gfx942-GEMM-A16W16-gated-N=64-K=32.json"
    export([1000], {f"{FLAT}/gfx942-GEMM-A16W16-gated.json": DEFAULT}, out=out)
    assert blocks_in(out) == DEFAULT | {"M_LEQ_512": -1, "M_LEQ_2048": 1000}


@pytest.mark.parametrize("out", [NAME, NAME.replace("-N=", "-B=2-N=")])
def test_what_aiter_has_tuned_for_the_shape_is_kept_unless_replaced(export, out):
    shipped = {"M_LEQ_32": -32, "any": -7}
    files = {f"{FLAT}/gfx942-GEMM-X.json": DEFAULT, f"{FLAT}/{NAME}": shipped}
    assert export([16], files, out=out) == ([], ["M_LEQ_16"]) and blocks_in(out) == shipped
    export([16], files, "--replace", out=out)
    assert blocks_in(out) == shipped | {"M_LEQ_8": -32, "M_LEQ_16": 16}


def test_a_file_may_give_its_own_bounds(export):
    default = json.loads(text_of({"any": -1})) | {"M_BOUNDS": [24, 48]}
    Path("gfx942-GEMM-X.json").write_text(json.dumps(default))
    assert export([40], {}) == (["M_LEQ_48"], [])


def test_the_default_beside_the_file_needs_no_aiter(export):
    Path("gfx942-GEMM-X.json").write_text(text_of(DEFAULT))
    export([1], {})
    assert blocks_in() == {"M_LEQ_1": 1, **DEFAULT}


@pytest.mark.filterwarnings("always::autotune.errors.AutotuneWarning")
def test_without_a_default_the_file_still_loads_and_is_warned_of(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", None)
    for M in (2, 4, 100):
        Store().save(a_record(a_problem("theirs", M=M, N=64), BLOCK_SIZE_M=M))
    assert "far slower" in cli("export", "aiter-triton", "{arch}-N={N}.json", "--kernel=theirs").err
    assert blocks_in("gfx942-N=64.json") == {"M_LEQ_4": 4, "M_LEQ_128": 100, "any": 100}


def test_a_damaged_default_is_named(cli):
    Store().save(a_record(a_problem("theirs", M=1), BLOCK_SIZE_M=1))
    Path("gfx942-GEMM-X.json").write_text('{"any": 3}')
    refusal = cli("export", "aiter-triton", NAME, "--kernel", "theirs", status=2).err
    assert "gfx942-GEMM-X.json: its any is no config" in refusal
