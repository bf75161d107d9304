import pytest

from autotune.settings import cpu_allowance
from tests.support import run_python


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("autotune.cli.main", ["torch", "triton"]),
        ("autotune.device.fork_server", ["torch", "triton"]),
        ("autotune.device.compile", ["torch"]),
    ],
)
def test_light_modules_stay_light(module, absent):
    load = "autotune.cli.main.build_app('--help')" if "cli" in module else "pass"
    code = f"import sys, {module}; {load}; from autotune import Space, Budget; print(*sys.modules)"
    assert set(run_python("-c", code).stdout.split()).isdisjoint(absent)


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000\n"},
        {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"},
    ],
)
def test_a_containers_quota_limits_the_workers(tmp_path, files):
    (tmp_path / "cpu").mkdir()
    assert cpu_allowance(tmp_path) >= 1
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_allowance(tmp_path) == 0.5
