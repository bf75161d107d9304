import json
import sys
from pathlib import Path

import pytest

from autotune import Space, __version__
from autotune.device.backend import current_backend
from autotune.device.fork_server import COMPILE_SERVER, SANDBOX_SERVER, stop_helpers
from autotune.jobs.results import ComparisonSetup, StoredComparison
from autotune.search.replay import read_landscape
from autotune.store.records import now
from autotune.store.store import Store
from tests.support import CHECKOUT, DEVICE, a_problem, a_record, write

WORKLOAD = """
    import torch
    from autotune import Space, autotune
    from tests.toys import double, over

    space = Space({"BLOCK": [16, 64, 256]})
    kernel = autotune(space=space, key=["n"], buckets={"n": "pow2"})(double)

    def run(n, device):
        print("not a result")
        x = torch.rand(n, device=device)
        kernel[over(n)](x, torch.empty_like(x), n)
        return lambda: 2 * x

    def on_cuda(n):
        x = torch.rand(n, device="cuda") + torch.rand(n).cuda() + torch.rand(n).to("cuda:0")
        kernel[over(n)](x, torch.empty_like(x), n)

    def idle(n):
        pass

    def broken(n):
        return 1 / 0

    if __name__ == "__main__":
        from tests.support import DEVICE
        run(100, DEVICE)
        run(200, DEVICE)
"""

GLUON_WORKLOAD = """
    from triton.experimental import gluon
    from autotune import Space, autotune

    @autotune(space=Space({"num_warps": [1, 2]}), key=["n"])
    @gluon.jit
    def kernel(n):
        pass

    def run(n):
        kernel[1,](n)
"""


@pytest.fixture(autouse=True)
def workload(tmp_path):
    write(tmp_path / "mine.py", WORKLOAD)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tnue", "No such command"),
        ("tune", "Missing argument"),
        ("tune gemm", "at least one shape"),
        ("tune gemm 1x2", "neither MxNxK"),
        ("tune gemm 0x2x3", "positive whole number"),
        ("tune gemm absent.csv", "cannot read absent.csv"),
        ("tune gemm 1x2x3 --budget 0", "1 or more"),
        ("tune gemm 1x2x3 --budget many", "--budget"),
        ("tune gem 1x2x3", "did you mean 'gemm'"),
        ("tune gemm M=1,N=2", "missing a required argument: 'K'"),
        ("tune gemm 1x2x3 --dtype bf61", "unknown dtype"),
        ("tune gemm 1x2x3 --space absent.yaml", "cannot read"),
        ("tune mine.py n=1", "mine.py:FUNCTION"),
        ("tune mine.py:rnu n=1", "did you mean 'run'"),
        ("probe gemm 1x2x3 --target gfx924", "did you mean 'gfx942'"),
        ("probe gemm 1x2x3 --layout XY", "unknown layout"),
        ("probe mine.py:idle n=1", "called nothing"),
        ("probe mine.py:broken n=1", "line 23: ZeroDivisionError"),
        ("explain gemm absent.json --tp 2 --batch 4", "cannot read absent.json"),
        ("recheck gemm --table table.json --tp 2", "no shape names one"),
        ("replay mine.py", "no header row"),
        ("cache import mine.py", "damaged"),
        ("cache export table.json", "no winners"),
        ("verify -- ./absent", "cannot run ./absent"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, arguments, cause):
    out, err = cli(*arguments.split(), status=2)
    (line,) = [line for line in err.splitlines() if not line.startswith("[1/1]")]
    assert line.startswith("autotune: ") and cause in line and not out


def test_the_version_is_shown(cli):
    assert cli("--version").out == f"autotune {__version__}\n"


@pytest.mark.parametrize("group", [[], ["cache"], ["export"], ["tensile"]])
def test_the_help_cuts_no_summary_short(cli, group):
    listing = cli(*group, "--help").out.partition("Options:")[2]
    assert "..." not in listing and ("Edit a kernel:" in listing) == (not group)


def test_replay_is_labelled(cli):
    assert "REPLAY" in cli("replay", "--budget", 2).out
    first = cli.json("replay", "--budget", 10, "--seed", 3)[0]
    assert (first["problem"], first["tried"], first["source"]) == (
        "M=16 N=8192 K=4096",
        10,
        "replay",
    )
    assert "BLOCK_M" in first["best"]


def test_the_cache_is_listed_exported_cleared_and_imported(cli):
    for kernel, M in [("gemm", 1), ("gemm", 2), ("[red]other", 1)]:
        Store().save(a_record(a_problem(kernel, M=M), BLOCK=M))
    assert "[red]other" in cli("cache", "list").out
    assert "winner: BLOCK=2" in cli("cache", "show", "gemm", "--shape", "M=2").out
    assert "did you mean 'gemm'" in cli("cache", "clear", "gem", status=2).err
    before = cli.json("cache", "show")
    assert cli.json("cache", "export", "table.json") == {"exported": 3}
    assert cli.json("cache", "clear", "--shape", "M=2") == {"cleared": 1}
    assert cli.json("cache", "clear", "gemm") == {"cleared": 1}
    assert [each["kernel"] for each in cli.json("cache", "list")] == ["[red]other"]
    cli("cache", "import", "table.json")
    assert cli.json("cache", "show") == before


def test_clearing_counts_every_kind_of_result(cli):
    for M in (1, 2):
        setup = ComparisonSetup("gemm", "hipBLASLt", "MI300X", "gfx942", 304)
        Store().save(StoredComparison(shape={"M": M}, setup=setup))
    assert cli("cache", "clear").out == "Cleared 2 results.\n"


@pytest.mark.parametrize(
    ("shape", "found"),
    [
        ("n=128", ["lower", "upper"]),
        ("N=128", ["both", "lower", "upper"]),
        ("n=1,N=128", ["both"]),
        ("2x128x4", ["lower"]),
        ("seq=7,count=5", ["upper"]),
        ("n=128,count=6", []),
    ],
)
def test_a_shape_finds_keys_in_any_letter_case_and_by_any_name(cli, shape, found):
    keys = {"lower": {"m": 2, "n": 128, "k": 4}, "upper": {"N": 128, "SEQ": 7, "count": 5}}
    for kernel, key in (keys | {"both": {"n": 1, "N": 128}}).items():
        Store().save(a_record(a_problem(kernel, **key), BLOCK=1))
    assert sorted(each["kernel"] for each in cli.json("cache", "list", "--shape", shape)) == found


@pytest.mark.compiles
def test_a_workload_written_for_a_gpu_is_probed_without_one(cli):
    (probe,) = cli.json("probe", "mine.py:on_cuda", "N=4096", "--target", "gfx950")
    assert (probe["source"], probe["target"]) == ("compile-only", "gfx950")
    assert [config["status"] for config in probe["configs"]] == ["ok"] * 3


@pytest.mark.compiles
def test_real_gluon_aborts_are_survived_and_the_space_is_narrowed(cli):
    (probe,) = cli.json("probe", "gluon_gemm", "2048x2048x2048", "--narrow", "narrow.yaml")
    assert {knob: found["kind"] for knob, found in probe["knobs"].items()} == {
        **dict.fromkeys(["BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps"], "pinned"),
        **dict.fromkeys(["num_stages", "matrix_instr_nonkdim"], "never read"),
        **dict.fromkeys(["MFMA_SIZE", "waves_per_eu", "GROUP_M"], "real"),
    }
    assert probe["knobs"]["BLOCK_M"]["reason"].startswith("SIGABRT: LLVM ERROR: Invalid basis")
    assert len(Space.load("narrow.yaml").configs("gfx942")) == 18
    arguments = ("--space", "narrow.yaml", "--target", "gfx950", "--limit", 1)
    out = cli("probe", "gluon_gemm", "2048x2048x2048", *arguments).out
    assert "COMPILED ONLY" in out and "v_mfma_f32_16x16x32_bf16" in out


@pytest.mark.launches
@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU runs Gluon")
def test_a_gluon_kernel_is_refused_under_the_interpreter(cli):
    write(Path("glued.py"), GLUON_WORKLOAD)
    assert "interpreter cannot run" in cli("tune", "glued.py:run", "n=4", status=2).err


@pytest.mark.launches
def test_a_users_kernel_is_tuned_then_stored_then_retuned(cli, monkeypatch):
    first, same_bucket = cli.json("tune", "mine.py:run", "n=100", "n=128")
    assert (first["raced"], same_bucket["raced"]) == (True, False)
    assert (first["sizes"]["n"], same_bucket["sizes"]["n"]) == (100, 128)
    assert first["source"] == ("device" if DEVICE == "cuda" else "interpreted")
    assert (first["library"] is not None) == (first["gbps"] is not None) == (DEVICE == "cuda")
    (again,) = cli.json("tune", "mine.py:run", "n=100")
    # On a GPU the winner is timed afresh beside the library.
    afresh = {"us", "spread", "gain", "gbps", "library", "rivals"} if DEVICE == "cuda" else set()
    assert {name for name in first if first[name] != again[name]} - afresh == {"raced"}
    monkeypatch.setattr("autotune.runtime.lookup.PROCESS_BEGAN", now())
    out, err = cli("tune", "mine.py:run", "n=100", "--retune")
    assert "tried" in err and "stored" not in out
    assert ("INTERPRETED" in out) == (DEVICE == "cpu")


@pytest.mark.parametrize(
    ("arguments", "starts"),
    [
        ("tune gemm 16x64x32", False),
        ("tune gemm 9x64x32", False),
        ("tune mine.py:run n=100", False),
        ("compare 16x64x32", False),
        ("tune gemm 16x64x32 16x64x48", True),
        ("tune gemm 16x64x32 --retune", True),
        ("compare 16x8x32", True),
    ],
)
def test_helpers_start_early_only_for_what_is_surely_new(cli, monkeypatch, arguments, starts):
    started = []
    monkeypatch.setattr("autotune.cli.tune.start_helpers", started.append)
    monkeypatch.setattr("autotune.jobs.run._run_anywhere", lambda *arguments: (done for done in ()))
    Store().save(a_record(a_problem(B=1, M=16, N=64, K=32)))
    cli(*arguments.split())
    assert bool(started) == starts


@pytest.mark.gpu
def test_no_helper_starts_when_all_is_stored(cli):
    commands = [["tune", "gemm"], ["compare"]]
    for is_stored in (False, True):
        stop_helpers()
        current_backend().compile_pool.compiled.clear()
        for command in commands:
            cli(*command, "16x64x64", "9x64x64", "--budget", 3)
        assert COMPILE_SERVER.is_running == SANDBOX_SERVER.is_running != is_stored


@pytest.mark.launches
def test_a_space_is_recorded_resumed_and_replayed(cli):
    def record(axes):
        write(Path("space.yaml"), f"axes: {{BLOCK: {axes}}}")
        cli("record", "mine.py:run", "n=100", "--space", "space.yaml", "-o", "l.csv.gz")
        (recording,) = read_landscape(Path("l.csv.gz")).values()
        return {point["BLOCK"]: samples for point, samples in recording.timings.items()}

    first, second = record([32, 64]), record([32, 48, 64, 128])
    assert first.items() < second.items()
    assert [len(second[block]) for block in (32, 48, 64, 128)] == [5, 0, 5, 5]
    (replayed,) = cli.json("replay", "l.csv.gz")
    assert replayed["tried"] == 4 and ("interpreted" in replayed["problem"]) == (DEVICE == "cpu")


@pytest.mark.launches
def test_a_recording_holds_no_terminal_escape_and_resumes(cli):
    write(Path("any.py"), "from mine import run as one\ndef run(device, **sizes): one(100, device)")
    Path("shapes.json").write_text(json.dumps([{"name": "\x1b[2J", "rows\x1b[2J": 100}]))
    texts = set()
    for _ in range(2):
        cli("record", "any.py:run", "shapes.json", "-o", "l.csv", "--samples=1", "--no-isolate")
        texts.add(Path("l.csv").read_text())
    (text,) = texts
    assert "\x1b" not in text and text.count(r"rows\x1b[2J=100") == 3


@pytest.mark.launches
def test_verify_tells_misses_from_hits_says_why_and_can_fail_on_a_miss(cli, monkeypatch):
    def lookups(*options, status):
        out = cli("verify", "--json", *options, *program, status=status).out
        return [(use["kernel"], use["key"]["n"], use["lookup"]) for use in json.loads(out)]

    program = "--", sys.executable, "mine.py"
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=":")
    with monkeypatch.context() as frozen:
        frozen.setenv("AUTOTUNE_FROZEN", "1")
        assert lookups(status=1) == [("double", 128, "untuned"), ("double", 256, "untuned")]
    cli("tune", "mine.py:run", "n=100", "--no-isolate")
    monkeypatch.setattr("triton.__version__", "3.0.0")
    cli("tune", "mine.py:run", "n=200", "--no-isolate")
    missed = cli("verify", "--fail-on-miss", *program, status=1)
    assert "n=256 missed because it was tuned with Triton 3.0.0, and this is 3." in missed.out
    assert "1 of 2 lookups missed" in missed.err
    assert lookups("--fail-on-miss", status=0) == [("double", 128, "hit"), ("double", 256, "hit")]


def test_verify_fails_if_the_workload_does_or_tunes_nothing(cli):
    assert "used no tuned config" in cli("verify", "--", "true", status=1).err
    assert "exit status 1" in cli("verify", "--", "false", status=1).err
