"""The files in `format_1` were written by the release 5c825c6. They must never be rewritten."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
from msgspec import structs

from autotune import AutotuneWarning
from autotune.backends.no_device import CompileOnly
from autotune.files.text import read_text
from autotune.hipblaslt.race import Race
from autotune.kernels.gemm import gemm
from autotune.kernels.scaled_gemm import scaled_gemm
from autotune.ops.comparison import StoredComparison
from autotune.runtime.tuner import Tuner
from autotune.search.landscape import read_landscape, write_landscape
from autotune.store.records import Problem, Record
from autotune.store.store import Store
from autotune.targets import target_named
from autotune.tuning.bound_call import bind
from autotune.tuning.search import SearchOptions
from tests.release import deeper_program, program
from tests.release.deeper_program import Plan
from tests.stand_ins import StandIn
from tests.support import INTERPRETED
from tests.toys import meta

RELEASED = Path(__file__).with_name("format_1")
MACHINES = {"cpu": "table.json", "cpu_shallow": "table.json", "h100": "table.json.gz"}


@pytest.fixture(params=["store", "table"])
def install(request, store_folder, monkeypatch):
    """Serve one machine's winners from the store or from its table, and allow no tuning."""

    def install(machine):
        if request.param == "store":
            shutil.copytree(RELEASED / machine / "store", store_folder)
        else:
            monkeypatch.setenv("AUTOTUNE_TABLE", str(RELEASED / machine / MACHINES[machine]))
        monkeypatch.setenv("AUTOTUNE_FROZEN", "1")  # So a miss is a warning, which fails the test.
        monkeypatch.setattr(triton, "__version__", "3.6.0")

    return install


def contains(new, old):
    """Whether JSON data holds all of `old`. It may have gained fields."""
    if isinstance(old, dict):
        return all(name in new and contains(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


def files_in(folder):
    return {p.relative_to(folder): json.loads(p.read_text()) for p in folder.rglob("*.json")}


@pytest.mark.parametrize("machine", MACHINES)
def test_each_file_is_saved_again_whole_and_under_its_own_name(machine, store_folder):
    released = Store(RELEASED / machine / "store")
    for kind in (Record, Race, StoredComparison):
        for each in released.select(kind).values():
            Store().write(each)
    old, new = files_in(released.root), files_in(store_folder)
    assert old.keys() == new.keys() and contains(new, old)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_table_is_imported_and_exported_whole(cli, machine):
    table = RELEASED / machine / MACHINES[machine]
    cli("cache", "import", table)
    cli("cache", "export", "again.json")
    assert contains(json.loads(Path("again.json").read_text()), json.loads(read_text(table)))


@pytest.mark.launches
@pytest.mark.skipif(not INTERPRETED, reason="the winners are the interpreter's")
def test_a_programs_winners_are_still_hits(install):
    install("cpu")
    assert program.run() == [64, 128, 128]


@pytest.mark.launches
@pytest.mark.skipif(not INTERPRETED, reason="the winners are the interpreter's")
def test_a_winner_stored_under_a_less_exact_identity_serves_where_it_passes(install, monkeypatch):
    install("cpu_shallow")
    assert deeper_program.run(Plan.TILED, do_bench=pytest.fail) == 16
    monkeypatch.setenv("AUTOTUNE_FROZEN", "0")
    with pytest.warns(AutotuneWarning, match="1 wrong config"):
        assert deeper_program.run(Plan.WHOLE, do_bench=lambda run, quantiles: 1) == 128
    assert deeper_program.run(Plan.TILED, do_bench=pytest.fail) == 16


@pytest.mark.compiles
def test_the_bundled_kernels_winners_on_an_h100_are_still_hits(install):
    install("h100")
    h100 = CompileOnly(replace(target_named("sm_90"), name="NVIDIA H100 80GB HBM3"))
    a, w, c = meta(16, 4096), meta(4096, 4096), meta(16, 4096)
    x, v = (meta(rows, 4096, dtype=torch.float8_e4m3fn) for rows in (64, 4096))
    scale = meta(dtype=torch.float32)
    calls = {
        gemm: (a, w.T, c, None, 1, 16, 4096, 4096, True),
        scaled_gemm: (
            x,
            v.T,
            meta(64, 4096),
            None,
            scale,
            scale,
            64,
            4096,
            4096,
            False,
            False,
            True,
        ),
    }
    for kernel, arguments in calls.items():
        with h100.selected():
            bound = bind(kernel.tunable, kernel.tunable.call(arguments, {}), h100)
            choice = Tuner().choose(bound, SearchOptions())
        assert (choice.lookup, choice.point.data) == ("hit", choice.result.config | {"TMA": "none"})


def test_a_winner_of_an_empty_batch_counts_as_unchecked(store_folder):
    shutil.copytree(RELEASED / "cpu/store", store_folder)
    (path,) = store_folder.glob("double/n=100-*.json")
    assert Store().select(Record)[path].results[0].flaws == {}
    path.write_text(path.read_text().replace('"x": [100]', '"x": [0]'))
    assert Store().select(Record)[path].results[0].flaws == {"x": "is empty"}


def test_a_new_field_does_not_change_a_problems_id():
    class Later(Problem, frozen=True, dict=True):
        added: str = "in a later release"

    for path, record in Store(RELEASED / "h100/store").select(Record).items():
        assert Later(**structs.asdict(record.problem)).id in path.name


def test_a_landscape_is_read_and_written_whole(tmp_path):
    write_landscape(tmp_path / "again.csv", read_landscape(RELEASED / "cpu/landscape.csv"))
    assert (tmp_path / "again.csv").read_text() == (RELEASED / "cpu/landscape.csv").read_text()


@pytest.mark.filterwarnings("ignore:the pin may not be")
def test_a_race_and_a_tensilelite_search_are_not_run_again(
    cli, bench, store_folder, tmp_path, monkeypatch
):
    shutil.copytree(RELEASED / "cpu/store", store_folder)
    shutil.copytree(RELEASED / "cpu/tensile", "tensile")
    tensile = StandIn("tensile", tmp_path / "bin" / "Tensile", monkeypatch)
    (race,) = cli.json("race", "512x1024x8192")
    assert (race["raced"], race["winner_index"]) == (False, 300200)
    options = ["--tensile", "/usr/bin/env Tensile", "--skip=tile,mapping,reads,stores,split-k"]
    found = cli.json("tensile", "tune", "512x1024x8192", *options, "-o", "tensile")
    assert found["winner"] in Path(found["logic"]).read_text() and not tensile.calls
