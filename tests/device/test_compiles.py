import linecache
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune import AutotuneWarning, Space, autotune
from autotune.device.backend import FLUSH_BLOCK, CompileOnly, flush_kernel, new_zeros
from autotune.device.fork_server import COMPILE_SERVER
from autotune.space.values import Point
from autotune.targets import target_named
from autotune.tuning.builder import Builder
from autotune.tuning.call import bind
from tests import toys
from tests.support import run_python, write

pytestmark = pytest.mark.compiles

GFX942 = CompileOnly(target_named("gfx942"))


@contextmanager
def building(hows, **options):
    tunable = autotune(space=Space({"HOW": hows}))(risky).tunable
    with GFX942.selected():
        bound = bind(tunable, tunable.call((torch.empty(1),), {}, (1,)), GFX942)
        yield Builder(bound, **options), list(bound.domain.points())


def probe(kernel, **axes):
    records = autotune(space=Space(axes))(kernel).probe(torch.empty(256), target="gfx942")
    return sorted(
        records, key=lambda record: [axes[name].index(record.point[name]) for name in axes]
    )


@triton.constexpr_function
def misbehave(how):
    # Triton refuses globals that are plain functions.
    from os import abort, getpid, kill
    from time import sleep

    if how == "abort":
        abort()
    if how == "signal":
        kill(getpid(), 40)
    if how == "eat":
        hoard = b"x" * 2**30
        sleep(len(hoard))
    if how.startswith("/"):  # A file in which each attempt leaves its process id.
        with open(how, "a") as attempts:  # noqa: PTH123
            print(getpid(), file=attempts)
        sleep(600)


@triton.jit
def risky(x, HOW: tl.constexpr):
    misbehave(HOW)
    tl.store(x, 1.0)


def test_a_compile_that_aborts_or_eats_memory_costs_that_config_only(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_COMPILE_GB", "0.7")
    aborted, eaten, fine = probe(risky, HOW=["abort", "eat", "fine"])
    assert (aborted.status, aborted.reason) == ("aborted", "SIGABRT")
    assert (eaten.status, fine.status) == ("aborted", "ok") and "0.7 GB" in eaten.reason


def test_a_worker_that_a_real_time_signal_kills_costs_that_config_only():
    killed, fine = probe(risky, HOW=["signal", "fine"])
    assert (killed.status, killed.reason, fine.status) == ("aborted", "signal 40", "ok")


def test_a_round_does_not_wait_for_a_slow_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOTUNE_WORKERS", "2")
    hows = ["first", str(tmp_path / "hangs"), "third"]
    with building(hows) as (builder, points):
        ready = builder.compile_ahead(points, 2, float("inf"))
    GFX942.compile_pool.cancel()
    assert [point["HOW"] for point in ready] == ["first", "third"]


def test_a_round_can_wait_for_all_but_the_slowest_of_its_likeliest(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOTUNE_WORKERS", "2")
    with building(["known", "likely", str(tmp_path / "hangs"), "spare"]) as (builder, points):
        builder.build([points[0], points[3]])
        assert builder.compile_ahead(points, 2, float("inf")) == [points[0], points[3]]
        ready = builder.compile_ahead(points, 2, float("inf"), likeliest=points[:3])
    GFX942.compile_pool.cancel()
    assert [point["HOW"] for point in ready] == ["known", "likely", "spare"]


def test_a_build_can_be_checked_while_later_ones_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOTUNE_WORKERS", "2")
    with building(["early", str(tmp_path / "hangs")]) as (builder, points):
        point, build = next(builder.build_each(points, float("inf")))
    still_compiling = len(COMPILE_SERVER.pending)
    GFX942.compile_pool.cancel()
    assert (point["HOW"], build.failure) == ("early", None) and still_compiling


def test_a_build_overtakes_a_slower_one_unless_the_two_may_be_the_same_code(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOTUNE_WORKERS", "3")
    with building([str(tmp_path / "hangs"), "soon"]) as (builder, (slow, alike)):
        unlike = Point({**alike, "num_warps": 2})
        GFX942.compile_pool.compile(builder.trace(alike).sources, 2**16)
        first, _ = next(builder.build_each([slow, alike, unlike], float("inf")))
    GFX942.compile_pool.cancel()
    assert first == unlike


def test_the_largest_share_of_a_tile_starts_compiling_first(monkeypatch):
    @triton.jit
    def in_order(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 1.0)

    monkeypatch.setenv("AUTOTUNE_WORKERS", "1")
    probe(in_order, BLOCK=[64, 256], num_warps=[1, 2])
    written = Path(triton.knobs.cache.dir).glob("*/in_order.ttgir")
    texts = [path.read_text() for path in sorted(written, key=lambda p: p.stat().st_mtime_ns)]
    order = [("tensor<256x" in text, '"ttg.num-warps" = 1' in text) for text in texts]
    assert order == [(True, True), (True, False), (False, True), (False, False)]


def test_a_compile_that_hangs_is_tried_once_more_and_then_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOTUNE_COMPILE_SECONDS", "0.8")
    (record,) = probe(risky, HOW=[str(tmp_path / "attempts")])
    assert record.status == "timeout"
    assert probe(risky, HOW=[str(tmp_path / "attempts")]) == [record]
    assert len((tmp_path / "attempts").read_text().split()) == 2


def test_a_deadline_abandons_all_but_the_first_compile(tmp_path):
    hows = ["prompt", str(tmp_path / "attempts")]
    with building(hows) as (builder, points):
        builds = dict(builder.build_each(points, deadline=time.monotonic()))
    assert [point["HOW"] for point in builds] == ["prompt"]


def test_dtypes_and_gluon_layouts_reach_the_workers():
    @gluon.jit
    def fill(x, LAYOUT: gl.constexpr, DTYPE: gl.constexpr):
        offsets = gl.arange(0, 1024, LAYOUT)
        gl.store(x + offsets, gl.load(x + offsets).to(DTYPE).to(gl.float32))

    layouts = [gl.BlockedLayout([width], [64], [4], [0]) for width in (1, 4)]
    records = probe(fill, LAYOUT=layouts, DTYPE=[gl.float16, gl.bfloat16])
    assert [record.status for record in records] == ["ok"] * 4


def test_closures_other_modules_kernels_and_triton_helpers_reach_the_workers():
    offset = tl.constexpr(3)

    @triton.jit
    def outer(x, BLOCK: tl.constexpr):
        toys.double(x + offset, x, tl.cdiv(200, 2), BLOCK, "")

    assert [record.status for record in probe(outer, BLOCK=[64, 128])] == ["ok", "ok"]


def test_a_kernel_from_a_notebook_cell_reaches_the_workers(monkeypatch):
    cell = "import triton, triton.language as tl\n@triton.jit\ndef k(x, V: tl.constexpr):\n"
    cell += "    tl.store(x, V)\n"
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<cell>", "exec"), scope := {"__name__": "__main__"})
    assert [record.status for record in probe(scope["k"], V=[1, 2])] == ["ok", "ok"]


def test_a_script_with_no_main_guard_runs_once_and_finds_the_workers_binaries(tmp_path):
    script = """
        import torch, triton, triton.language as tl
        from autotune import Space, autotune
        from autotune.device.backend import CompileOnly
        from autotune.targets import target_named

        print("ran")

        @triton.jit
        def helper(v):
            return v + 1

        @autotune(space=Space({"V": [1, 2]}))
        @triton.jit
        def kernel(x, V: tl.constexpr):
            tl.store(x, helper(tl.load(x)) * V)

        x = torch.empty(4)
        config = kernel.probe(x, target="gfx950")[0].config
        triton.knobs.compilation.listener = lambda cache_hit, **rest: print("hit", cache_hit)
        with CompileOnly(target_named("gfx950")).selected():
            kernel.fn.warmup(x, grid=(1,), **config.all_kwargs())
    """
    assert run_python(write(tmp_path / "script.py", script)).stdout == "ran\nhit True\n"


def test_a_servers_enum_and_limits_reach_the_workers_without_its_modules(tmp_path):
    server = """
        import enum, torch, triton, triton.language as tl
        open(__file__ + ".imports", "a").write("once")
        limits = torch.finfo(torch.float16)

        class Mode(enum.IntEnum):
            PLAIN = 0

            @property
            def step(self):
                return 2

        @triton.jit
        def kernel(x, V: tl.constexpr, MODE: tl.constexpr, MOST: tl.constexpr = limits.max):
            tl.store(x, V * MODE.step * MOST)
    """
    script = """
        import torch, warnings, server
        from autotune import AutotuneWarning, Space, autotune
        warnings.simplefilter("error", AutotuneWarning)
        tuned = autotune(space=Space({"V": [1, 2]}))(server.kernel)
        probed = tuned.probe(torch.empty(4), MODE=server.Mode.PLAIN, target="gfx950")
        print(*(config.status for config in probed))
    """
    write(tmp_path / "server.py", server)
    assert run_python(write(tmp_path / "script.py", script)).stdout == "ok ok\n"
    assert (tmp_path / "server.py.imports").read_text() == "once"


def test_a_kernel_that_cannot_be_sent_is_compiled_here_with_a_warning():
    lock = type("Lock", (), {"lock": threading.Lock(), "size": 4})

    @triton.jit
    def held(x, V: tl.constexpr):
        tl.store(x, V.size)

    with pytest.warns(AutotuneWarning, match="compiled in this process"):
        assert [record.status for record in probe(held, V=[lock])] == ["ok"]


def test_workers_find_a_module_that_joined_the_path_after_they_started(tmp_path, monkeypatch):
    GFX942.compile_pool.start()
    write(tmp_path / "late_sizes.py", "class Size:\n    size = 4")
    monkeypatch.syspath_prepend(tmp_path)

    @triton.jit
    def sized(x, V: tl.constexpr):
        tl.store(x, V.size)

    assert [record.status for record in probe(sized, V=[__import__("late_sizes").Size])] == ["ok"]


def test_recompile_bypasses_tritons_cache():
    def written_at(recompile):
        GFX942.compile_pool.compiled.clear()
        with building(["recompiled"], recompile=recompile) as (builder, points):
            builder.build(points)
        return max(f.stat().st_mtime_ns for f in Path(triton.knobs.cache.dir).glob("*/risky.hsaco"))

    assert written_at(False) == written_at(False) < written_at(True)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_flush_makes_plain_loads(arch):
    with CompileOnly(target_named(arch)).selected():
        code = flush_kernel.warmup(new_zeros(2**29, "meta"), FLUSH_BLOCK, grid=(1,)).asm["amdgcn"]
    loads = re.findall(r"(?m)^\s*(?:buffer|global)_load_dwordx4.*", code)
    assert len(loads) == FLUSH_BLOCK // (4 * 4 * 64)
    assert not re.search(r"\b(nt|sc0|sc1|glc|slc)\b", " ".join(loads))
