"""Whole searches for gfx942, with real compiles. The times are dictated and nothing is computed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from autotune import AutotuneError, AutotuneWarning, Budget, Space, autotune, current_target
from autotune.device.backend import SELECTED
from autotune.device.fork_server import COMPILE_SERVER, stop_helpers
from autotune.targets import target_named
from tests.device.test_compiles import risky
from tests.emulator.backend import Emulator
from tests.stand_ins.backends import StandInGpu
from tests.support import Clock, stored
from tests.toys import blocks, double, over, plain_gemm

pytestmark = pytest.mark.compiles

TILE = {"BM": [128], "BN": [128], "BK": [64], "num_warps": [8]}


@pytest.fixture
def gpu():
    with (backend := StandInGpu(target_named("gfx942"))).selected():
        yield backend
    plain_gemm.device_caches.clear()


def tuned(clock, **axes):
    options = {"key": ["K"], "buckets": {"K": "pow2"}, "check": False, **clock.options}
    return autotune(space=Space(TILE | axes), **options)(plain_gemm)


def launch(kernel, K=256):
    a, b, c = (torch.ones(128, size, dtype=torch.bfloat16) for size in (K, K, 128))
    kernel[1, 1](a, b, c, 128, 128, K)


def test_the_winners_knobs_reach_the_launch_and_dropped_configs_are_not_timed(gpu):
    clock = Clock(lambda arguments: 1 / arguments["num_stages"] / arguments["kpack"])
    axes = {"num_stages": [2, 4], "kpack": [1, 2], "matrix_instr_nonkdim": [0, 32]}
    with pytest.warns(AutotuneWarning, match="matrix_instr_nonkdim never changed the code"):
        launch(tuned(clock, **axes))
    assert (gpu.launched[-1].num_stages, gpu.launched[-1].kpack) == (2, 2)
    statuses = sorted(measurement.status for measurement in stored()[0].measurements)
    assert statuses == ["duplicate"] * 2 + ["ok"] * 2 + ["too_large"] * 4
    timed = {tuple(arguments[axis] for axis in axes) for arguments in clock.timed}
    assert sorted(values[:2] for values in timed) == [(2, 1), (2, 2)]


def test_the_last_of_a_budget_goes_to_the_likeliest_config_though_another_is_compiled(gpu):
    launch(tuned(Clock(lambda arguments: 1), num_stages=[1], num_warps=[2, 4]), K=64)
    clock, starts = Clock(lambda arguments: 1), [{"num_warps": warps} for warps in (4, 16, 2)]
    space = Space(TILE | {"num_stages": [1], "num_warps": [2, 4, 16]}, starts=starts)
    launch(autotune(space=space, key=[], budget=2, check=False, **clock.options)(plain_gemm), K=64)
    assert clock.values("num_warps") == {4, 16}


def cramped(warps, rows=128, **more):
    """So many waves leave each only 64 registers."""
    return triton.Config({"BM": rows, "BN": 128, "BK": 16, "waves_per_eu": 8, **more}, warps, 1)


def warps_and_rows_timed(configs, **options):
    clock = Clock(lambda arguments: arguments["num_warps"])
    launch(autotune(configs, check=False, **options, **clock.options)(plain_gemm), K=64)
    return {(arguments["num_warps"], arguments["BM"]) for arguments in clock.timed}


def test_a_kernel_that_spills_is_not_compiled_with_fewer_warps_unless_asked(gpu):
    warps_and_rows_timed([cramped(4), cramped(8)], key=["K"])  # These are then ready first.
    configs = [cramped(2), cramped(4), cramped(8), cramped(1), cramped(2, rows=16)]
    options = {"baseline": cramped(1).all_kwargs()}
    with pytest.warns(AutotuneWarning, match="1 config.s. given up.*even with 4 warps"):
        assert warps_and_rows_timed(configs, **options) == {(4, 128), (8, 128), (1, 128), (2, 16)}
    assert (2, 128) in warps_and_rows_timed(configs, **options, budget=Budget())


def test_a_duplicate_of_a_kernel_that_spills_counts_too(gpu, monkeypatch):
    def never_finish(seconds):
        assert not seconds, "the search waits for a compile"

    monkeypatch.setattr(gpu.compile_pool, "compiled", {})
    four, two = ([cramped(warps, matrix_instr_nonkdim=n) for n in (0, 32)] for warps in (4, 2))
    with pytest.warns(AutotuneWarning, match="never changed"):
        warps_and_rows_timed(four, key=["K"])
    monkeypatch.setattr(gpu.compile_pool, "_collect", never_finish)
    with pytest.warns(AutotuneWarning) as warned:
        assert warps_and_rows_timed(two + four) == {(4, 128)}
    assert "2 config(s) given up" in str(warned[0].message)


def test_spills_with_eight_warps_say_nothing_of_four(gpu):
    """In Mamba3's backward pass, four warps beat eight that use all their registers."""
    warps_and_rows_timed([cramped(8, 256), cramped(16, 256)], key=["K"])
    assert warps_and_rows_timed([cramped(8, 256), cramped(4, 256)]) == {(8, 256), (4, 256)}


def test_a_buckets_winner_gives_way_where_its_code_no_longer_fits(gpu):
    clock = Clock(lambda arguments: 1 / arguments["num_stages"])
    kernel = tuned(clock, num_stages=[4, 3])
    # Unaligned loads are not pipelined, so at this K the stages cost no LDS.
    with pytest.warns(AutotuneWarning, match="num_stages never changed"):
        launch(kernel, 250)
    for K in (256, 249):
        launch(kernel, K)
    assert [metadata.num_stages for metadata in gpu.launched[-3:]] == [4, 3, 4]
    assert clock.values("K") == {250}


@pytest.mark.parametrize("K", [256, 250])
def test_a_stored_winner_is_launched_with_no_timing_and_no_helper(gpu, K):
    def cost(arguments):
        return arguments["num_stages"]

    for size in (256, K):  # The second has code of its own, which is then in Triton's cache.
        launch(tuned(Clock(cost), num_stages=[1, 2]), size)
    stop_helpers()
    gpu.compile_pool.compiled.clear()
    gpu.launched.clear()
    launch(tuned(Clock(None), num_stages=[1, 2]), K)
    assert [metadata.num_stages for metadata in gpu.launched] == [1]
    assert not COMPILE_SERVER.is_running


def test_without_tritons_private_hook_a_search_compiles_in_this_process(gpu, monkeypatch):
    monkeypatch.setattr("autotune.device.triton_api._uncompiled_twin", lambda kernel: kernel)
    launch(tuned(Clock(lambda arguments: 1 / arguments["num_stages"]), num_stages=[1, 2, 4]))
    compiled_here, *_ = plain_gemm.device_caches["gfx942"]
    assert len(compiled_here) == 3 and gpu.launched[-1].num_stages == 2
    statuses = sorted(measured.status for measured in stored()[0].measurements)
    assert statuses == ["ok", "ok", "too_large"]


def test_a_launch_that_the_dry_run_missed_is_compiled_in_a_worker(gpu):
    configs = [triton.Config({"HOW": how}) for how in ("abort", "one", "another")]

    @autotune(configs, check=False, **Clock(lambda arguments: len(arguments["HOW"])).options)
    def if_positive(x, config):
        if x.add_(1).item() > 0:
            risky[1,](x, **config.kwargs)

    if_positive(x := torch.zeros(1))
    assert [measured.status for measured in stored()[0].measurements] == ["aborted", "ok", "ok"]
    assert x.item() == 1


def test_choosing_a_backend_changes_nothing_for_other_threads(gpu):
    def what_triton_sees():
        try:
            return triton.runtime.driver.active.get_current_target().arch
        except RuntimeError:
            return "no driver"

    with ThreadPoolExecutor(1) as other:
        assert other.submit(what_triton_sees).result() != "gfx942" or torch.version.hip
        assert other.submit(SELECTED.get).result() is None
    assert what_triton_sees() == current_target().arch == "gfx942"


@pytest.mark.parametrize("values", [(4, 2, 1, 0), (4, 3, 2, 0), (8, 1, 1, 2)])
def test_a_launch_runs_the_code_that_triton_would_for_the_same_config(gpu, values):
    knobs = dict(zip(["num_warps", "num_stages", "kpack", "waves_per_eu"], values, strict=True))
    tile = {"BM": 32, "BN": 32, "BK": 32}
    launch(autotune(space=Space(tile | knobs))(plain_gemm))
    a = torch.ones(128, 256, dtype=torch.bfloat16)
    plain_gemm[1, 1](a, a, a, 128, 128, 256, **tile, **knobs)
    ours, tritons = gpu.launched
    assert ours.hash == tritons.hash


def test_a_launch_still_goes_through_tritons_hooks_and_checks(gpu, monkeypatch):
    seen = []
    monkeypatch.setattr(plain_gemm, "pre_run_hooks", [lambda *args, **kwargs: seen.append(kwargs)])
    kernel = autotune([triton.Config({"BM": 32, "BN": 32, "BK": 32})])(plain_gemm)
    for _ in range(3):
        launch(kernel)
    assert [(kwargs["BM"], kwargs["num_warps"]) for kwargs in seen] == [(32, 4)] * 3
    a = torch.ones(1)
    with pytest.raises(KeyError, match=r"1\) or exit\( was specified but unrecognised"):
        kernel[1, 1](a, a, a, 1, 1, 1, **{"1) or exit(": 0})


@pytest.mark.parametrize(
    ("axes", "kind"),
    [({"num_stages": [4, 5]}, triton.OutOfResources), ({"BM": [24, 48]}, triton.CompilationError)],
)
def test_what_fails_in_a_worker_reaches_the_post_hook_and_the_caller_as_tritons_error(
    gpu, axes, kind
):
    told = []
    hook = {"post_hook": lambda arguments, exception: told.append(exception)}
    with pytest.raises(kind) as caught:
        launch(autotune(space=Space(TILE | axes), **hook, **Clock().options)(plain_gemm))
    assert isinstance(caught.value, AutotuneError)
    assert [type(error) for error in told if error] == [kind] * 2
    if kind is triton.OutOfResources:
        assert (caught.value.required, caught.value.limit) == (98304, 65536)


class IsolatedEmulator(Emulator):
    can_isolate = True

    def attach(self):
        SELECTED.set(self)
        triton.runtime.driver.set_active(self.driver())


@pytest.mark.filterwarnings("error::autotune.AutotuneWarning")
def test_the_sandbox_launches_compiled_kernels():
    kernel = autotune(blocks(64, 128), isolate=True, **Clock().options)(double)
    with IsolatedEmulator(target_named("gfx942")).selected():
        kernel[over(100)](torch.ones(100), y := torch.zeros(100), 100)
    double.device_caches.clear()
    assert y.tolist() == [2] * 100
    assert [measured.status for measured in stored()[0].measurements] == ["ok", "ok"]
