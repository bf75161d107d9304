"""The files in `format_1` were written by releases. They must never be rewritten.

Those in `format_1/8116260` are that release's, and the rest are 5c825c6's. Its `cpu` ran under the
interpreter and the stand-ins, and its `gfx942` on the emulator, both with dictated times.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import triton
from msgspec import structs

from autotune import AutotuneWarning, recheck, settings
from autotune.amd.race import Race
from autotune.amd.tensile_deploy import TensileWinner
from autotune.amd.tensile_runner import TensileRun
from autotune.device.backend import CompileOnly
from autotune.files import read_text
from autotune.jobs.results import Explanation, Rechecked, ShapeDiff, StoredComparison
from autotune.kernels.gemm import gemm
from autotune.kernels.scaled_gemm import scaled_gemm
from autotune.runtime.decorator import TunedFunction
from autotune.search.replay import read_landscape, write_landscape
from autotune.servers.output import FileResult
from autotune.store.misses import read_uses
from autotune.store.records import Problem, Record
from autotune.store.store import Store, read_file, write_file
from autotune.targets import INTERPRETER, target_named
from tests.amd.tensile_trees import a_checkout
from tests.emulator.backend import Emulator
from tests.release import deeper_program, program, wider_program
from tests.release.deeper_program import Plan
from tests.stand_ins import StandIn
from tests.stand_ins.backends import PricedSingly
from tests.support import INTERPRETED
from tests.toys import meta

RELEASED = Path(__file__).with_name("format_1")
MACHINES = {
    "cpu": "table.json",
    "cpu_shallow": "table.json",
    "h100": "table.json.gz",
    "8116260/cpu": "table.json",
    "8116260/gfx942": "table.json.gz",
}
KINDS = {
    "searches": Record,
    "races": Race,
    "comparisons": StoredComparison,
    "files": FileResult,
    "diffs": ShapeDiff,
    "explanations": Explanation,
    "rechecks": Rechecked,
}
"""By the names under which `report` counts them."""
WORKING_FOLDER = "/tmp/example"
"""Where 8116260 ran. It stored the absolute paths of the files that it wrote for other programs."""
WINNERS = {
    "patched": [32, 32],
    "strings": [64, 64, 32],
    "heuristic": [64],
    "bucketed": [64, 64, 32],
    "voted": [64],
    "baseline": [128],
    "bundled": [],
}
"""What the cases of `wider_program` return on a GPU."""
MI300X = replace(target_named("gfx942"), name="AMD Instinct MI300X")

interpreted = pytest.mark.skipif(not INTERPRETED, reason="the winners are the interpreter's")
on_its_triton = pytest.mark.skipif(
    not triton.__version__.startswith("3.6."),
    reason="the bundled GEMM's digest holds names from Gluon that later Tritons have changed",
)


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
        # The bundled tuner would otherwise answer from its memory of an earlier test.
        monkeypatch.setattr("autotune.kernels.gemm.gemm", TunedFunction(gemm.tunable))

    return install


@pytest.fixture
def uses(tmp_path, monkeypatch):
    """Gives what `verify` would list of this process's calls."""
    (log := tmp_path / "uses").touch()
    monkeypatch.setenv(settings.USAGE_LOG, str(log))
    return lambda: read_uses(log)


def contains(new, old):
    """Whether JSON data holds all of `old`. It may have gained fields."""
    if isinstance(old, dict):
        return all(name in new and contains(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


def table_of(machine):
    return json.loads(read_text(RELEASED / machine / MACHINES[machine]))


def files_in(folder):
    """The results, which the note of the last export is not."""
    paths = (path for path in folder.rglob("*.json") if path.name != "last_export.json")
    return {path.relative_to(folder): json.loads(path.read_text()) for path in paths}


@pytest.mark.parametrize("machine", MACHINES)
def test_each_file_is_saved_again_whole_and_under_its_own_name(machine, store_folder):
    released = Store(RELEASED / machine / "store")
    for kind in KINDS.values():
        for each in released.select(kind).values():
            Store().write(each)
    old, new = files_in(released.root), files_in(store_folder)
    assert old.keys() == new.keys() and contains(new, old)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_table_is_imported_and_exported_whole(cli, machine):
    cli("cache", "import", RELEASED / machine / MACHINES[machine])
    cli("cache", "export", "again.json")
    assert contains(json.loads(Path("again.json").read_text()), table_of(machine))


@pytest.mark.parametrize("machine", MACHINES)
def test_the_commands_read_every_result(cli, machine, store_folder):
    shutil.copytree(RELEASED / machine / "store", store_folder)
    held = {name: len([*store_folder.glob(kind.PATTERN)]) for name, kind in KINDS.items()}
    reported = cli.json("report")
    assert {name: reported.get(name, 0) for name in KINDS} == held
    for command in ("list", "show"):
        assert len(cli.json("cache", command)) == held["searches"] + held["races"]
        text = cli("cache", command).out
        assert all(path.parent.name in text for path in store_folder.glob(Record.PATTERN))
    cli("cache", "export", "table.json")
    assert contains(json.loads(Path("table.json").read_text()), table_of(machine))


@pytest.mark.launches
@interpreted
@pytest.mark.filterwarnings("ignore:gemm has no stored winner.*nearest stored config")
def test_a_programs_winners_are_still_hits(install):
    """Its last call is to the bundled GEMM, which has been edited since."""
    install("cpu")
    assert program.run() == [64, 128, 128]


@pytest.mark.launches
@interpreted
def test_a_winner_stored_under_a_less_exact_identity_serves_where_it_passes(install, monkeypatch):
    install("cpu_shallow")
    assert deeper_program.run(Plan.TILED, do_bench=pytest.fail) == 16
    monkeypatch.setenv("AUTOTUNE_FROZEN", "0")
    with pytest.warns(AutotuneWarning, match="winner BLOCK=16 .* fails"):
        assert deeper_program.run(Plan.WHOLE, do_bench=lambda run, quantiles: 1) == 128
    assert deeper_program.run(Plan.TILED, do_bench=pytest.fail) == 16


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[on_its_triton] * (case == "bundled")) for case in WINNERS]
)
@pytest.mark.parametrize("frozen", ["1", "0"], ids=["frozen", "free to tune"])
@pytest.mark.parametrize(
    "machine",
    [
        pytest.param("8116260/cpu", marks=[pytest.mark.launches, interpreted]),
        pytest.param("8116260/gfx942", marks=pytest.mark.compiles),
    ],
)
def test_each_kind_of_call_is_still_a_hit(install, uses, monkeypatch, machine, frozen, case):
    """Neither backend can time anything. The interpreter's kernels have other digests."""
    install(machine)
    monkeypatch.setenv("AUTOTUNE_FROZEN", frozen)
    if INTERPRETED:
        (backend := PricedSingly(INTERPRETER, lambda _: pytest.fail("it was timed"))).attach()
        winners = WINNERS | {"bucketed": [64, 64, 64]}  # It splits no bucket.
    else:
        backend, winners = Emulator(MI300X), WINNERS
    with backend.selected():
        assert getattr(wider_program, case)() == winners[case]
    assert {use.lookup for use in uses()} == {"hit"}
    for use in uses():
        records = [r for r in table_of(machine)["records"] if r["problem"]["kernel"] == use.kernel]
        assert any(contains(use.config, record["results"][0]["config"]) for record in records)


@pytest.mark.launches
@interpreted
def test_a_servers_kernel_is_not_searched_again(tune_model, install, uses, monkeypatch):
    """The stand-in's `block_gemm` is part of the stored result, so it must not be edited."""
    install("8116260/cpu")
    monkeypatch.setenv("AUTOTUNE_FROZEN", "0")
    tune_model()
    assert [(use.lookup, use.config["GROUP_SIZE_M"]) for use in uses()] == [("hit", 4)]
    assert files_in(Path("configs")) == files_in(RELEASED / "8116260/cpu/configs")


@pytest.mark.compiles
def test_a_shipped_winner_still_passes_its_recheck(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(sys, "path", list(sys.path))
    table = RELEASED / "8116260/gfx942/table.json.gz"
    found = recheck(f"{wider_program.__file__}:workload", table, target="gfx942")
    assert [each.status for each in found if each.key == {"n": 140}] == ["ok"]


@pytest.mark.compiles
def test_the_winners_of_bundled_kernels_that_were_since_edited_are_the_nearest_configs(install):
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
            assert kernel.predict(*arguments).lookup == "nearest"


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "code", "check"),
    [
        pytest.param("gemm", "e82c38d2c1956586", "10903a9c362483ee", marks=on_its_triton),
        pytest.param("scaled_gemm", "541ec1f674a130a8", "bee8c1b1d8eae34c", marks=on_its_triton),
        ("block_gemm", "19597879f200f8e9", "511ad197a6063386"),
        ("mxfp4_gemm", "2d6ea77088fd8e10", "c89292185f56bda0"),
        ("moe", "442c70fd26dbf449", "0bea540defa2592d"),
        ("gluon_gemm", "2de6a0d554d04af4", "212b78d4a0b0b76c"),
    ],
)
def test_a_bundled_kernel_keeps_the_digests_of_8116260(name, code, check):
    """Even a renamed helper changes them, and then users must tune the kernel again."""
    tunable = resolve_name(f"autotune.kernels.{name}:{name}").tunable
    assert (tunable.code, tunable.options.check_digest) == (code, check)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_new_field_does_not_change_a_problems_id(machine):
    class Later(Problem, frozen=True, dict=True):
        added: str = "in a later release"

    for path, record in Store(RELEASED / machine / "store").select(Record).items():
        assert Later(**structs.asdict(record.problem)).id in path.name


@pytest.mark.parametrize("machine", ["cpu", "8116260/gfx942"])
def test_a_landscape_is_read_and_written_whole(machine, tmp_path):
    released = RELEASED / machine / "landscape.csv"
    write_landscape(tmp_path / "again.csv", read_landscape(released))
    assert (tmp_path / "again.csv").read_text() == released.read_text()


@pytest.mark.parametrize("machine", ["cpu", "8116260/cpu"])
def test_tensilelites_files_are_saved_again_whole(machine, tmp_path):
    released = RELEASED / machine / "tensile"
    for name, kind in {"run.json": TensileRun, "winner.json": TensileWinner}.items():
        for path in released.rglob(name):
            (again := tmp_path / path.relative_to(released)).parent.mkdir(
                parents=True, exist_ok=True
            )
            write_file(again, read_file(path, kind))
    old, new = files_in(released), files_in(tmp_path)
    assert old and contains(new, old)


@pytest.mark.filterwarnings("ignore:the pin may not be")
@pytest.mark.parametrize("machine", ["cpu", "8116260/cpu"])
def test_a_race_and_a_tensilelite_search_are_not_run_again(
    cli, bench, machine, store_folder, tmp_path, monkeypatch
):
    shutil.copytree(RELEASED / machine / "store", store_folder)
    shutil.copytree(RELEASED / machine / "tensile", "tensile")
    tensile = StandIn("tensile", tmp_path / "bin" / "Tensile", monkeypatch)
    (race,) = cli.json("race", "512x1024x8192")
    assert (race["raced"], race["winner_index"]) == (False, 300200)
    options = ["--tensile", "/usr/bin/env Tensile", "--skip=tile,mapping,reads,stores,split-k"]
    found = cli.json("tensile", "tune", "512x1024x8192", *options, "-o", "tensile")
    assert found["winner"] in Path(found["logic"]).read_text() and not tensile.calls


def test_a_tensilelite_winner_is_deployed(cli, tmp_path):
    search = RELEASED / "8116260/cpu/tensile"
    tree = a_checkout(tmp_path / "checkout", "old", {"gfx950/gfx950_id75a3/Equality/README": ""})
    merged = Path(cli.json("tensile", "deploy", search, "--tree", tree)["logic"])
    (logic,) = merged.rglob("*.yaml")
    assert json.loads((search / "winner.json").read_text())["name"] in logic.read_text()


def test_verify_knows_the_files_that_were_written_for_other_programs(cli, store_folder, tmp_path):
    shutil.copytree(RELEASED / "8116260/cpu", tmp_path, dirs_exist_ok=True)
    for path in store_folder.rglob("*.json"):
        path.write_text(path.read_text().replace(WORKING_FOLDER, str(tmp_path)))
    (tuned,) = (tmp_path / "configs").iterdir()
    workload = sys.executable, "-c", f"open({str(tuned)!r}).close()"
    found = json.loads(cli("verify", "--json", "--", *workload).out)
    statuses = {Path(each["file"]).name: each["status"] for each in found}
    assert statuses == {"override.txt": "not called", tuned.name: "read"}
