import pytest

from autotune.cli import doctor
from autotune.store.store import Store
from tests.support import a_problem, a_record, write

ROCM = {"version": "2.9", "runtime": "7.0", "is_rocm": True, "gpus": ["MI300X, 304 CUs"] * 8}
CUDA = ROCM | {"runtime": "12.8", "is_rocm": False, "gpus": []}
TRITON = {"version": "3.6.0", "backends": ["amd", "nvidia"]}


def problems(findings):
    return [f"{found.text}; {found.remedy}" for found in findings if found.status == "problem"]


@pytest.fixture
def amd_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "AMD_DRIVER", write(tmp_path / "kfd", ""))
    monkeypatch.setattr(doctor, "NVIDIA_DRIVER", tmp_path / "absent")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"torch": CUDA}, "install torch for ROCm"),
        ({"torch": ROCM | {"gpus": []}}, "unset HIP_VISIBLE_DEVICES"),
        ({"torch": {"error": "SIGSEGV"}}, "does not load: SIGSEGV"),
        ({"triton": TRITON | {"version": "3.4.0+rocm"}}, "3.6 or later"),
        ({"triton": TRITON | {"backends": ["nvidia"]}}, "comes with your torch"),
        ({"driver": {"error": "Python.h: No such file"}}, "Python's headers"),
        ({"flush": {"warm": 9, "flushed": 10, "cold": 20}}, "leaves the cache warm"),
    ],
)
def test_each_broken_build_has_its_remedy(amd_machine, monkeypatch, change, expected):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "9")
    sound = {"torch": ROCM, "triton": TRITON}
    assert problems(doctor.check_builds(sound)) == []
    (problem,) = problems(doctor.check_builds(sound | change))
    assert expected in problem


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
    (problem,) = problems(doctor.check_builds({"torch": ROCM, "triton": TRITON}))
    assert "pip uninstall pytorch-triton-rocm triton," in problem


def test_a_sound_machine_passes(cli, bench, tmp_path):
    (tmp_path / "Tensile" / "Common").mkdir(parents=True)
    write(tmp_path / "Tensile" / "Common" / "ValidParameters.py", "validParameters = {}")
    Store().save(a_record(a_problem()))
    found = {finding["topic"]: finding for finding in cli.json("doctor", "--tree", tmp_path)}
    assert {finding["status"] for topic, finding in found.items() if topic != "GPU"} == {"ok"}
    assert "100201" in found["hipblaslt-bench"]["text"] and "1 searches" in found["store"]["text"]


def test_all_that_is_wrong_is_told_at_once(cli, monkeypatch, tmp_path, store_folder):
    monkeypatch.setattr(doctor, "inspect_builds", lambda: {"torch": ROCM, "triton": TRITON})
    monkeypatch.setenv("AMD_SERIALIZE_KERNEL", "3")
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")
    monkeypatch.setenv("HIPBLASLT_TUNING_MODE", "cache")
    monkeypatch.setenv("AUTOTUNE_WORKERS", "many")
    write(store_folder, "a file")
    (tmp_path / "Tensile" / "Common").mkdir(parents=True)
    done = cli("doctor", "--bench", "absent", "--tree", tmp_path, status=1)
    assert "found 6 problems" in done.err and "unset AMD_SERIALIZE_KERNEL" in done.out
