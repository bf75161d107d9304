import ast

import pytest

from autotune.settings import cpu_allowance
from tests.support import CHECKOUT, run_python

LAYERS = [
    {"cli", "__main__"},
    {"campaign", "doctor", "report"},
    {"kernels"},
    {"runtime"},
    {"tensilelite"},
    {"hipblaslt"},
    {"inputs", "servers", "search", "store"},
    {"space", "targets", "spaces"},
    {"rocm"},
    {"errors", "files", "fingerprint", "nested", "programs", "settings", "terminal"},
]


def test_imports_run_one_way():
    depth = {name: index for index, names in enumerate(LAYERS) for name in names}
    package = CHECKOUT / "autotune"
    files = [*package.rglob("*.py"), *(package / "kernels").glob("*.py")]
    for file in (file for file in files if file != package / "__init__.py"):
        own = file.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("autotune."):
                assert depth[node.module.split(".")[1]] >= depth[own], f"{file}: {node.module}"


@pytest.mark.parametrize(
    ("module", "absent"),
    [("autotune.cli.main", ["torch", "triton"]), ("autotune.runtime.compiler.server", ["torch"])],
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
