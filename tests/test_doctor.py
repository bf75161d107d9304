import sys
from types import SimpleNamespace

import pytest

from autotune.cli import doctor
from autotune.store.store import Store
from tests.support import a_problem, a_record, write

MI300X = SimpleNamespace(name="MI300X", multi_processor_count=304)


def problems(findings):
    return [f"{found.text}; {found.remedy}" for found in findings if found.status == "problem"]


@pytest.fixture
def check_builds(tmp_path, monkeypatch):
    """Runs the check on a pretended AMD machine, which is sound unless an argument breaks it."""
    monkeypatch.setattr(doctor, "AMD_DRIVER", write(tmp_path / "kfd", ""))
    monkeypatch.setattr(doctor, "NVIDIA_DRIVER", tmp_path / "absent")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "9")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def check(hip="7.0", gpus=8, triton="3.6.0", backend="amd", flushed=19, broken=None):
        cuda = SimpleNamespace(
            is_available=lambda: gpus > 0,
            device_count=lambda: gpus,
            get_device_properties=lambda index: MI300X,
        )
        runtime = SimpleNamespace(hip=hip, cuda=None if hip else "12.8")
        gpu = SimpleNamespace(read_times=lambda: {"warm": 9, "flushed": flushed, "cold": 20})
        modules = {
            "torch": SimpleNamespace(__version__="2.9", version=runtime, cuda=cuda),
            "triton": SimpleNamespace(__version__=triton),
            "triton.backends": SimpleNamespace(backends=[backend]),
            "autotune.device.triton_api": SimpleNamespace(device_limits=str),
            "autotune.device.backend": SimpleNamespace(gpu_at=lambda index: gpu),
        }
        with monkeypatch.context() as patch:
            for name, module in modules.items():
                patch.setitem(sys.modules, name, None if name == broken else module)
            return [*doctor.check_builds()]

    return check


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"hip": None, "gpus": 0}, "install torch for ROCm"),
        ({"gpus": 0}, "unset HIP_VISIBLE_DEVICES"),
        ({"broken": "torch"}, "from pytorch.org"),
        ({"triton": "3.4.0+rocm"}, "3.6 or later"),
        ({"backend": "nvidia"}, "comes with your torch"),
        ({"broken": "autotune.device.triton_api"}, "Python's headers"),
        ({"flushed": 10}, "leaves the cache warm"),
    ],
)
def test_each_broken_build_has_its_remedy(check_builds, change, expected):
    sound = check_builds()
    assert [found.status for found in sound] == ["ok"] * 4
    assert sound[1].text == "8 x MI300X, 304 compute units"
    (problem,) = problems(check_builds(**change))
    assert expected in problem


def test_a_torch_that_crashes_is_a_problem(tmp_path, monkeypatch):
    write(tmp_path / "torch.py", "import os; os.kill(os.getpid(), 9)")
    monkeypatch.syspath_prepend(tmp_path)
    (problem,) = problems(doctor.check_builds_apart())
    assert "SIGKILL" in problem


def test_a_dependency_that_is_missing_or_too_old_is_named(tmp_path, monkeypatch):
    needs = ["chardet>=999", "absent", "msgspec>=0.19", "numpy", 'other>=2; extra == "ray"']
    (info := tmp_path / "autotune-0.2.dist-info").mkdir()
    lines = ["Name: autotune", "Version: 0.2", *(f"Requires-Dist: {need}" for need in needs)]
    write(info / "METADATA", "\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    old, missing = problems(doctor.check_packages())
    assert old.endswith("pip install 'chardet>=999'") and "none is installed" in missing


@pytest.mark.parametrize(
    ("times", "status"), [((10, 19, 20), "ok"), ((10, 11, 20), "problem"), ((10, 10, 10), "note")]
)
def test_a_flush_is_judged_by_an_uncached_read(times, status):
    assert doctor.check_flush(*times).status == status


def test_two_tritons_in_one_folder_are_found(tmp_path, monkeypatch):
    (tmp_path / "triton").mkdir()
    write(tmp_path / "triton" / "__init__.py", "")
    for name in ("triton", "pytorch-triton-rocm", "tritonclient"):
        (info := tmp_path / f"{name.replace('-', '_')}-3.6.dist-info").mkdir()
        write(info / "METADATA", f"Name: {name}\nVersion: 3.6\n")
        write(
            info / "RECORD", f"{'tritonclient' if 'client' in name else 'triton'}/__init__.py,,\n"
        )
    monkeypatch.syspath_prepend(tmp_path)
    (problem,) = problems(doctor.check_packages())
    assert "pip uninstall pytorch-triton-rocm triton," in problem


def test_a_sound_machine_passes(cli, bench, tmp_path):
    (tmp_path / "Tensile" / "Common").mkdir(parents=True)
    write(tmp_path / "Tensile" / "Common" / "ValidParameters.py", "validParameters = {}")
    Store().save(a_record(a_problem()))
    found = {finding["topic"]: finding for finding in cli.json("doctor", "--tree", tmp_path)}
    assert {finding["status"] for topic, finding in found.items() if topic != "GPU"} == {"ok"}
    assert "100201" in found["hipblaslt-bench"]["text"] and "1 searches" in found["store"]["text"]


def test_all_that_is_wrong_is_told_at_once(cli, monkeypatch, tmp_path, store_folder):
    monkeypatch.setattr(doctor, "check_builds_apart", list)
    monkeypatch.setenv("AMD_SERIALIZE_KERNEL", "3")
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")
    monkeypatch.setenv("HIPBLASLT_TUNING_MODE", "cache")
    monkeypatch.setenv("AUTOTUNE_WORKERS", "many")
    write(store_folder, "a file")
    (tmp_path / "Tensile" / "Common").mkdir(parents=True)
    done = cli("doctor", "--bench", "absent", "--tree", tmp_path, status=1)
    assert "found 6 problems" in done.err and "unset AMD_SERIALIZE_KERNEL" in done.out
