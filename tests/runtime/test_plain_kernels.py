"""`autotune run --all` and `--knob`: tuning the kernels that have no tuner."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from autotune.fingerprint import deep_fingerprint
from autotune.runtime import patch, plain, shares
from autotune.spaces import attention
from autotune.store.records import now
from autotune.targets import INTERPRETER
from autotune.tuning.own_launch import PlainKernel, why_untunable
from tests.stand_ins.backends import PricedSingly
from tests.support import INTERPRETED, run_python, stored, write
from tests.toys import accumulate, double

priced = pytest.mark.skipif(not INTERPRETED, reason="its times are made up, for the interpreter")


@triton.jit
def total(x, lengths, out, TILE: tl.constexpr, FAULT: tl.constexpr = False):
    """Sums a prefix whose length is in a tensor, as a server's attention does."""
    length, sums = tl.load(lengths), tl.zeros([TILE], tl.float32)
    for start in range(0, length, TILE):
        offsets = start + tl.arange(0, TILE)
        sums += tl.load(x + offsets, offsets < (length if not FAULT else 128), 0)
    tl.store(out, tl.sum(sums))


@triton.jit
def split_total(x, lengths, parts, TILE: tl.constexpr):
    length = tl.load(lengths)
    span = tl.cdiv(length, 2 * TILE) * TILE
    if tl.program_id(0) * span < length:
        offsets = tl.program_id(0) * span + tl.arange(0, 128)
        is_own = (offsets < length) & (offsets < (tl.program_id(0) + 1) * span)
        tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + offsets, is_own, 0)))


@triton.jit
def join(parts, lengths, out, TILE: tl.constexpr):
    length = tl.load(lengths)
    used = tl.cdiv(length, tl.cdiv(length, 2 * TILE) * TILE)
    tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 2), tl.arange(0, 2) < used, 0)))


def price(arguments):
    """More warps and larger tiles are faster."""
    return 1e3 / arguments.get("TILE", 1) ** 0.5 / arguments.get("num_warps", 4) ** 0.5


class Machine(PricedSingly):
    """The program's own launches take as long as a test says."""

    default_configs = 24  # The interpreter's own budget ends a search after its first round.
    us = 100.0
    is_full = is_in_graph = False

    @contextmanager
    def timed(self, report):
        yield
        report(Machine.us)

    def has_room(self, size):
        return not Machine.is_full

    def is_capturing(self):
        return Machine.is_in_graph


@pytest.fixture
def run(monkeypatch):
    """Stands for one process under `autotune run`. It gives the summary's events."""

    @contextmanager
    def run(*knobs, tunes_all=False, frozen=False):
        events = []

        def note(kernel, lookup, **details):
            events.append({"kernel": kernel, "lookup": lookup, **details})

        monkeypatch.setenv("AUTOTUNE_ALL", "1" if tunes_all else "")
        monkeypatch.setenv("AUTOTUNE_FROZEN", "1" if frozen else "")
        monkeypatch.setenv("AUTOTUNE_KNOBS", "\n".join(knobs))
        monkeypatch.setattr(plain, "PROCESS_BEGAN", now())
        monkeypatch.setattr(shares, "_CLOCK", shares._BusyClock())
        monkeypatch.setattr(shares, "_LONGEST_PAUSE_US", 0)
        for name in ("plain.note_once", "adopted.note_for_summary"):
            monkeypatch.setattr(f"autotune.runtime.{name}", note)
        (machine := Machine(INTERPRETER, price)).attach()
        with machine.selected(), patch.patch_this_process():
            yield events

    for name in ("us", "is_full", "is_in_graph"):
        monkeypatch.setattr(Machine, name, getattr(Machine, name))
    return run


@contextmanager
def watched(kernel):
    """Give the arguments of each launch that really runs. A receiver would turn the patch off."""
    seen, launch = [], type(kernel).run

    def note(launched, *args, **kwargs):
        if launched is kernel:
            seen.append(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        return launch(launched, *args, **kwargs)

    with mock.patch.object(type(kernel), "run", note):
        yield seen


def sum_of(length=40, scale=1.0, **more):
    x, out = scale * torch.rand(128), torch.zeros(1)
    with watched(total) as seen:
        total[(1,)](x, torch.tensor([length]), out, 32, **more)
    if not more:
        assert torch.allclose(out, x[:length].sum())
    return seen


def reasons(events):
    return " ".join(patch._totals(events)["not_tuned"])


@pytest.mark.launches
@priced
class TestLaunchOptions:
    def test_a_costly_kernel_is_tuned_and_later_runs_time_nothing(self, run):
        with run(tunes_all=True):
            first, *_, last = (sum_of()[-1] for _ in range(4))
        assert "num_warps" not in first and (last["num_warps"], last["TILE"]) == (16, 32)
        for flags in ({"tunes_all": True}, {}, {"frozen": True}):
            with run(**flags) as events:
                assert [[seen["num_warps"] for seen in sum_of()] for _ in range(4)] == [[16]] * 4
            assert patch._totals(events)["stored"] == 1

    def test_without_the_flag_nothing_is_tuned(self, run):
        with run() as events:
            assert [len(sum_of()) for _ in range(5)] == [1] * 5
        assert not events and not stored()

    def test_a_kernel_that_updates_in_place_runs_once_for_each_launch(self, run):
        x, sums = torch.ones(64), torch.zeros(1)
        with run(tunes_all=True):
            for _ in range(5):
                accumulate[(2,)](x, sums, 64, BLOCK=32)
        assert sums.item() == 5 * 64 and len(stored()) == 1

    def test_a_small_share_is_not_tuned(self, run):
        x = torch.ones(64)
        with run(tunes_all=True) as events:
            for _ in range(4):
                Machine.us = 20
                double[(1,)](x, torch.zeros(64), 64, 64)
                Machine.us = 5000
                sum_of()
        assert [record.kernel for record in stored()] == ["total"]
        assert patch._totals(events)["not_tuned"] == {plain._NOT_WORTH_IT: ["double"]}

    def test_a_kernel_that_keeps_tying_is_given_up(self, run):
        with run(tunes_all=True):
            for scale in range(10):  # Each is a key of its own, and already has the most warps.
                for _ in range(3):
                    double[(1,)](torch.ones(8), torch.zeros(8), 8, 8, str(scale), num_warps=16)
        assert 3 <= len(stored()) <= 5

    def test_made_up_inputs_choose_nothing_and_the_summary_says_so(self, run):
        def _dummy_run():
            sum_of()

        def in_a_graph():
            Machine.is_in_graph = True
            sum_of()

        for launch, reason in [
            (_dummy_run, "real requests"),
            (lambda: sum_of(scale=0), "only zeros"),
            (in_a_graph, "graphs off"),
        ]:
            with run(tunes_all=True) as events:
                for _ in range(6):
                    launch()
            assert not stored() and reason in reasons(events)

    def test_a_graph_gets_the_winner_with_no_other_launch(self, run):
        with run(tunes_all=True):
            for _ in range(3):
                sum_of()
        with run(frozen=True):
            Machine.is_in_graph = True
            assert [seen["num_warps"] for seen in sum_of()] == [16]

    def test_a_full_gpu_gets_no_trial(self, run):
        Machine.is_full = True
        with run(tunes_all=True) as events:
            assert [len(sum_of()) for _ in range(5)] == [1] * 5
        assert "no room" in reasons(events)

    def test_far_longer_launches_choose_again_once(self, run):
        with run(tunes_all=True) as events:
            for us in [100] * 8 + [2000] + [100] * 8:  # One slow launch may be chance.
                Machine.us = us
                sum_of()
            assert patch._totals(events)["tuned"] == 1
            Machine.us = 2000
            for _ in range(40):
                sum_of()
        assert patch._totals(events)["tuned"] == 2

    def test_a_miss_gets_the_programs_own_launch(self, run):
        with run(tunes_all=True):
            for _ in range(3):
                sum_of()
        with run(frozen=True) as events:
            assert [seen["num_warps"] for seen in sum_of(num_warps=2)] == [2]
        assert patch._totals(events)["missed"] == 1

    def test_heuristics_are_followed(self, run):
        guessed = triton.heuristics({"BLOCK": lambda given: triton.next_power_of_2(given["n"])})
        kernel, x, y = guessed(double), torch.rand(50), torch.zeros(50)
        with run(tunes_all=True):
            for _ in range(4):
                kernel[lambda meta: (triton.cdiv(50, meta["BLOCK"]),)](x, y, 50)
        (record,) = stored()
        assert torch.equal(y, 2 * x) and record.problem.constants["BLOCK"] == 64


@pytest.mark.launches
@priced
class TestNamedKnobs:
    def test_a_winner_serves_from_the_next_run_on_without_the_flag(self, run):
        with run("total:TILE=64"):
            assert [sum_of(length)[-1]["TILE"] for length in (40, 41, 70)] == [32] * 3
        with run(frozen=True):
            assert sum_of(99)[-1]["TILE"] == 64

    def test_a_knob_that_sizes_the_grid_never_wins_though_larger_values_are_right(self, run):
        x, y = torch.rand(128), torch.zeros(128)
        with run("double:BLOCK=128") as events:
            double[(2,)](x, y, 128, BLOCK=64)
            double[(1,)](x, y, 8, BLOCK=64)  # Here every value would be right.
        (record,) = stored()
        assert "depends on BLOCK" in reasons(events)
        assert record.results[0].config["BLOCK"] == 64 and torch.equal(y, 2 * x)
        assert any("depends on BLOCK" in tried.reason for tried in record.measurements)

    def test_a_winner_that_is_right_only_for_the_first_data_is_never_served(self, run):
        with run("total:TILE=64"):
            sum_of(128, FAULT=True)
            assert stored()[0].results[0].config["TILE"] == 64
            for _ in range(4):
                sum_of(20, FAULT=True)
        with run(frozen=True):
            assert sum_of(128, FAULT=True)[-1]["TILE"] == 32

    @pytest.mark.parametrize(
        ("knob", "message"),
        [
            ("total:TIEL", "unknown constexpr 'TIEL'; did you mean 'TILE'?"),
            ("total:lengths", "unknown constexpr 'lengths'"),
            ("total:FAULT", "needs a list of values"),
            ("total:TILE=1.5", "1.5 is unlike it"),
        ],
    )
    def test_a_bad_knob_ends_the_run(self, run, capsys, knob, message):
        with run(knob), pytest.raises(SystemExit, match="2"):
            sum_of()
        assert message in capsys.readouterr().err


@pytest.mark.launches
@priced
class TestBundledSpaces:
    @pytest.fixture
    def space(self):
        versions = {deep_fingerprint(kernel).source_digest: "" for kernel in (split_total, join)}
        tie = attention.Tie("join", ("TILE",), lambda arguments: True)
        axes = lambda arguments: {"TILE": [16, 64]}  # noqa: E731
        space = attention.AttentionSpace(__name__, ("split_total",), versions, axes, tie=tie)
        attention.SPACES.append(space)
        yield space
        attention.SPACES.pop()

    def tiles(self, length):
        x, parts, out = torch.rand(128), torch.full([2], 1e3), torch.zeros(1)
        with watched(split_total) as first, watched(join) as second:
            split_total[(2,)](x, torch.tensor([length]), parts, TILE=16)
            join[(1,)](parts, torch.tensor([length]), out, TILE=16)
        assert torch.allclose(out, x[:length].sum())
        return first[0]["TILE"], second[-1]["TILE"]

    def test_tied_kernels_change_together(self, run, space):
        with run(tunes_all=True):
            assert {self.tiles(50) for _ in range(4)} == {(16, 16), (64, 64)}
        with run(frozen=True):
            assert [self.tiles(length) for length in (33, 33, 1, 65)] == [(16, 16)] + [(64, 64)] * 3

    def test_another_version_keeps_its_constexprs(self, run, space):
        attention.SPACES[-1] = replace(space, versions={})
        with run(tunes_all=True) as events:
            assert {self.tiles(50) for _ in range(4)} == {(16, 16)}
        assert stored() and "written for other versions" in reasons(events)


@triton.jit
def _lock(flag):
    tl.atomic_cas(flag, 0, 1)


@triton.jit
def locks(x):
    _lock(x)


@triton.jit
def spins(x):
    while tl.load(x) == 0:
        pass


@triton.jit
def has_barrier(x):
    tl.debug_barrier()


@triton.jit
def has_assembly(x):
    tl.inline_asm_elementwise("", "=r,r", [tl.load(x)], tl.int32, True, 1)


@triton.jit
def follows_addresses(x):
    tl.store(tl.load(x).to(tl.pointer_type(tl.int32)), 1)


@triton.jit
def searches(x):
    """It takes no lock, and waits for nothing."""
    block, stride_asm = 0, tl.load(x)
    while block < stride_asm:
        block += tl.load(x + block)
    tl.atomic_add(x, block)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (locks, "it takes locks"),
        (spins, "it may wait for other programs or ranks"),
        (has_barrier, "it has barriers"),
        (has_assembly, "it has inline assembly"),
        (follows_addresses, "it writes to addresses that are not its tensors'"),
        (searches, None),
    ],
)
def test_a_kernel_whose_meaning_may_depend_on_its_options_is_left_alone(kernel, reason):
    tunable = PlainKernel(kernel)
    assert why_untunable(tunable, tunable.own_launch((1,), (torch.ones(1),), {})) == reason


@pytest.mark.parametrize("knob", ["TILE", "total:", "total:TILE=", "total:TILE=1,,2"])
def test_a_malformed_knob_is_refused_before_the_program_starts(cli, knob):
    assert "--knob" in cli("run", "--knob", knob, "--", "false", status=2).err


@pytest.mark.launches
def test_a_program_is_tuned_and_a_table_serves_it(cli):
    program = """
        import torch
        from tests.support import DEVICE
        from tests.toys import double

        n = 2**24 if DEVICE == "cuda" else 64
        x, y = torch.rand(n, device=DEVICE), torch.zeros(n, device=DEVICE)
        for _ in range(200 if DEVICE == "cuda" else 4):
            double[(n // 64,)](x, y, n, BLOCK=64)
        if DEVICE == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                double[(n // 64,)](x, y.zero_(), n, BLOCK=64)
            graph.replay()
            assert torch.equal(y, 2 * x)
            launch = lambda: double[(n // 64,)](x, y.zero_(), n, BLOCK=64)
            torch.compile(launch, backend="eager", fullgraph=True)()
        assert torch.equal(y, 2 * x)
    """
    command = "--json", "--", sys.executable, write(Path("p.py"), program)
    tuning = run_python("-m", "autotune", "run", "--all", "--knob", "typo:BLOCK", *command)
    summary = json.loads(tuning.stderr.splitlines()[-1])
    assert summary["tuned"] and ["typo"] in summary["not_tuned"].values()
    cli("cache", "export", "table.json")
    shipped = {"AUTOTUNE_TABLE": "table.json", "AUTOTUNE_FROZEN": "1", "AUTOTUNE_CACHE_DIR": "none"}
    serving = run_python("-m", "autotune", "run", *command, **shipped)
    assert json.loads(serving.stderr.splitlines()[-1])["stored"] == 1
