"""`autotune doctor`: checks the GPUs, torch, Triton, AMD's tools, the store and the environment.

Each check gives a `Diagnosis` or several. To check torch and Triton, this file runs as a script in
another process, because importing a broken build may crash.
"""

import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Literal

import msgspec

from autotune import settings
from autotune.amd.hipblaslt import HOW_TO_GET_BENCH, BenchProgram
from autotune.amd.race import Race
from autotune.amd.tensile_runner import Tree, find_command
from autotune.cli import arguments
from autotune.cli.view import View, display
from autotune.device.fork_server import child_environment
from autotune.errors import AutotuneError, TuningError, describe_error
from autotune.inputs.bench_text import PROGRAM
from autotune.programs import run_tool
from autotune.store.records import Record
from autotune.store.store import Store
from autotune.targets import find_rocm_program

Status = Literal["ok", "note", "problem"]

OLDEST_TRITON = (3, 6)
AMD_DRIVER, NVIDIA_DRIVER = Path("/dev/kfd"), Path("/dev/nvidiactl")
LEAST_CACHE_GAIN = 1.05
"""If an uncached read is not this much slower than a cached one, the flush cannot be judged."""

_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_GET_TORCH = "install the build of torch for your GPU, from pytorch.org"
_TRY_IDLE = "try again on an idle GPU"


class Diagnosis(msgspec.Struct, frozen=True):
    topic: str
    status: Status
    """A note limits what can be done here. A problem breaks tuning, or spoils its times."""
    text: str
    remedy: str = ""

    def lines(self) -> Iterator[str]:
        status = self.status.upper() if self.status == "problem" else self.status
        yield f"{status:<8}{self.topic}: {self.text}"
        if self.remedy:
            yield f"{'':<8}Remedy: {self.remedy}"


def doctor(
    bench: arguments.BenchPath = None,
    tree: arguments.TensileTree = None,
    python: arguments.TreePython = sys.executable,
    json: arguments.Json = False,
) -> None:
    """Check the GPUs, torch, Triton, the vendor's tools, the store and the environment."""
    findings = [*check_builds_apart(), *check_packages(), check_bench(bench)]
    findings += [check_tensilelite(tree, python), *check_store(), *check_environment()]
    display(json, findings, View(notes=[line for finding in findings for line in finding.lines()]))
    if problems := sum(finding.status == "problem" for finding in findings):
        raise TuningError(f"found {problems} {'problem' if problems == 1 else 'problems'}")


def check_builds_apart() -> Iterator[Diagnosis]:
    done = run_tool([sys.executable, "-m", __name__], 180, child_environment())
    for line in re.findall(r'(?m)^\{"topic".*', done.output):
        yield msgspec.json.decode(line, type=Diagnosis)
    if done.failure:
        text = f"the process that checks torch and Triton failed: {done.failure}"
        yield Diagnosis("torch", "problem", text, _GET_TORCH)


def check_builds() -> Iterator[Diagnosis]:
    """Load torch, Triton and then the GPU's driver, up to the first that fails."""
    try:
        topic, remedy = "torch", _GET_TORCH
        import torch

        hip, cuda = torch.version.hip, torch.version.cuda
        built_for = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "the CPU"
        yield Diagnosis(topic, "ok", f"{torch.__version__}, built for {built_for}")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [torch.cuda.get_device_properties(i) for i in range(count)]
        yield _list_gpus(gpus, bool(hip)) if gpus else _why_no_gpu(hip, cuda)

        topic, remedy = "Triton", "install the Triton that comes with your torch, 3.6 or later"
        version, backends = import_module("triton").__version__, import_module("triton.backends")
        text = f"{version}, with backends for {' and '.join(sorted(backends.backends))}"
        lacks_backend = gpus and ("amd" if hip else "nvidia") not in backends.backends
        if lacks_backend or _release(version) < OLDEST_TRITON:
            yield Diagnosis(topic, "problem", text, remedy)
            return
        yield Diagnosis(topic, "ok", text)

        if gpus:  # The driver is a C extension, which Triton builds when it is first used.
            remedy = "install a C compiler, Python's headers, and the Triton made for your torch"
            import_module("autotune.device.triton_api").device_limits(0)
            if not settings.interpreting():
                yield _measure_flush()
    except Exception as error:
        yield Diagnosis(topic, "problem", f"it does not load: {describe_error(error)}", remedy)


def _list_gpus(gpus: list[Any], is_amd: bool) -> Diagnosis:
    units = "compute units" if is_amd else "SMs"
    models = Counter(f"{gpu.name or gpu.gcnArchName}, {gpu.multi_processor_count}" for gpu in gpus)
    listed = "; ".join(f"{count} x {model} {units}" for model, count in models.items())
    if len(models) == 1:
        return Diagnosis("GPU", "ok", listed)
    remedy = "a shape is tuned on one of them only; choose one model with CUDA_VISIBLE_DEVICES"
    return Diagnosis("GPU", "note", listed, remedy)


def _why_no_gpu(hip: str | None, cuda: str | None) -> Diagnosis:
    if not (AMD_DRIVER.exists() or NVIDIA_DRIVER.exists()):
        remedy = "in a container, pass the GPU in; else use probe, replay or TRITON_INTERPRET=1"
        return Diagnosis("GPU", "note", "there is none", remedy)
    if not (hip or cuda) or not (AMD_DRIVER if hip else NVIDIA_DRIVER).exists():
        remedy = f"install torch for {'ROCm' if AMD_DRIVER.exists() else 'CUDA'}"
    elif hip and not os.access(AMD_DRIVER, os.R_OK | os.W_OK):
        remedy = f"join the groups render and video, so that you may open {AMD_DRIVER}"
    elif chosen := [name for name in _VISIBILITY if name in os.environ]:
        remedy = f"correct or unset {' and '.join(chosen)}"
    else:
        remedy = f"update the driver to one that runs {hip or cuda}"
    return Diagnosis("GPU", "problem", "there is one, but torch sees none", remedy)


def _measure_flush() -> Diagnosis:
    try:
        from autotune.device.backend import gpu_at

        return check_flush(**gpu_at(0).read_times())
    except Exception as error:
        return Diagnosis("flush", "note", f"not measured: {describe_error(error)}", _TRY_IDLE)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def check_packages() -> Iterator[Diagnosis]:
    """Find dependencies that are missing or too old, as after `pip install --no-deps`."""
    on_path = reversed([*metadata.distributions()])  # The first of a name is the one imported.
    versions = {str(found.metadata["Name"]).lower(): found.version for found in on_path}
    requirements = metadata.requires("autotune") if "autotune" in versions else None
    for requirement in requirements or ():
        name, _, floor = requirement.partition(">=")
        if ";" in requirement or name == "triton":  # It is optional, or may go by another name.
            continue
        if name not in versions or _release(versions[name]) < _release(floor):
            text = f"{requirement} is needed, and {versions.get(name, 'none')} is installed"
            yield Diagnosis("packages", "problem", text, f"pip install '{requirement}'")
    yield from _check_overlaid_tritons()


def _check_overlaid_tritons() -> Iterator[Diagnosis]:
    """Find Tritons that share a folder. torch's builds have other names, so pip allows that."""
    owners: dict[str, set[str]] = {}
    for distribution in metadata.distributions():
        name = distribution.metadata["Name"] or ""
        if "triton" in name.lower():
            for file in distribution.files or ():
                if file.parts == ("triton", "__init__.py"):
                    owners.setdefault(str(file.locate()), set()).add(name)
    for names in (sorted(names) for names in owners.values() if len(names) > 1):
        remedy = f"pip uninstall {' '.join(names)}, then install only the one that torch requires"
        yield Diagnosis("Triton", "problem", f"{' and '.join(names)} overwrite each other", remedy)


def check_flush(warm: float, flushed: float, cold: float) -> Diagnosis:
    """Judge whether the timer's flush empties the cache, from the times of `Gpu.read_times`."""
    times = f"a read takes {warm:.1f} us warm, {flushed:.1f} flushed and {cold:.1f} uncached"
    if cold < LEAST_CACHE_GAIN * warm:
        return Diagnosis("flush", "note", f"cannot tell, as {times}", _TRY_IDLE)
    if flushed < (warm + cold) / 2:
        remedy = "give kernels a do_bench that empties the cache, and report this GPU's model to us"
        return Diagnosis("flush", "problem", f"it leaves the cache warm: {times}", remedy)
    return Diagnosis("flush", "ok", times)


def check_bench(path: Path | None) -> Diagnosis:
    if path is None and find_rocm_program(PROGRAM) is None:
        return Diagnosis(PROGRAM, "note", "not found; `race` needs it", HOW_TO_GET_BENCH)
    try:
        return Diagnosis(PROGRAM, "ok", str(BenchProgram(path, seconds=120).library))
    except AutotuneError as error:
        return Diagnosis(PROGRAM, "problem", str(error).partition(". ")[0], HOW_TO_GET_BENCH)


def check_tensilelite(tree: Path | None, python: str = sys.executable) -> Diagnosis:
    remedy = "name projects/hipblaslt/tensilelite of ROCm/rocm-libraries with --tree"
    try:
        if tree is None:
            return Diagnosis("TensileLite", "ok", find_command(None, None)[0])
        found = Tree(tree, python)
        found.types()  # This loads it.
    except AutotuneError as error:
        if tree is None:
            return Diagnosis("TensileLite", "note", "not found; `tensile tune` needs it", remedy)
        remedy += ", and its Python with --python"
        return Diagnosis("TensileLite", "problem", str(error), remedy)
    try:
        found.client(None)
    except AutotuneError as error:
        return Diagnosis("TensileLite", "note", str(error), "`tensile tune` needs the client")
    return Diagnosis("TensileLite", "ok", str(found.home))


def check_store() -> Iterator[Diagnosis]:
    root = settings.cache_dir().absolute()
    existing = next(folder for folder in (root, *root.parents) if os.path.lexists(folder))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        remedy = "set AUTOTUNE_CACHE_DIR to a folder that you may write to"
        yield Diagnosis("store", "problem", f"results cannot be saved in {root}", remedy)
        return
    try:
        with warnings.catch_warnings(record=True) as unreadable:
            warnings.simplefilter("always")
            store = Store()
            counts = f"{len(store.select(Record))} searches and {len(store.select(Race))} races"
    except AutotuneError as error:
        yield Diagnosis("store", "problem", str(error), "correct or unset AUTOTUNE_TABLE")
        return
    yield Diagnosis("store", "ok", f"{counts} in {root}")
    for warning in unreadable:
        remedy = "upgrade autotune, or move the file away"
        yield Diagnosis("store", "note", str(warning.message), remedy)


_SERIAL = "launches wait for each other, so times include the host's"
_DISTORTING = {
    "TRITON_INTERPRET": "kernels run on the CPU",
    "TRITON_DEBUG": "kernels are compiled with assertions",
    "TRITON_ALWAYS_COMPILE": "what the workers compile is compiled again",
    "TRITON_KERNEL_OVERRIDE": "kernels are replaced by edited ones",
    "TRITON_ENABLE_ASAN": "kernels are compiled with a sanitiser",
    "DISABLE_LLVM_OPT": "kernels are not optimised",
    "DISABLE_PTXAS_OPT": "kernels are not optimised",
    "CUDA_LAUNCH_BLOCKING": _SERIAL,
    "HIP_LAUNCH_BLOCKING": _SERIAL,
    "AMD_SERIALIZE_KERNEL": _SERIAL,
    "AMD_LOG_LEVEL": "every launch is logged",
    "HSA_TOOLS_LIB": "a profiler or debugger intercepts launches",
    "HSA_CU_MASK": "only some compute units are used",
    "ROC_GLOBAL_CU_MASK": "only some compute units are used",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "only some SMs are used",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "every allocation waits for the GPU",
    "PYTORCH_NO_HIP_MEMORY_CACHING": "every allocation waits for the GPU",
    "PYTORCH_TUNABLEOP_ENABLED": "the library that `tune` times is not its default",
    "HIPBLASLT_TUNING_OVERRIDE_FILE": "the library that `tune` times is not its default",
    "HIPBLASLT_TUNING_MODE": "the library changes its default, and reads no override file",
    "HIPBLASLT_LOG_MASK": "the library's calls are logged",
    "HIPBLASLT_LOG_LEVEL": "the library's calls are logged",
}
_OUR_MODES = {
    "AUTOTUNE_FROZEN": "nothing will be tuned",
    "AUTOTUNE_RETUNE": "every process tunes again, and a campaign does not resume",
}


def check_environment() -> list[Diagnosis]:
    findings = []
    for name, effect in (_DISTORTING | _OUR_MODES).items():
        value = os.environ.get(name, "")
        if value.strip().lower() not in ("", "0", "false", "off", "no"):
            status: Status = "note" if name in _OUR_MODES else "problem"
            remedy = f"unset {name} while you tune"
            findings.append(Diagnosis("environment", status, f"{name}={value}: {effect}", remedy))
    for read in settings.CHECKED:
        try:
            read()
        except AutotuneError as error:
            findings.append(Diagnosis("environment", "problem", str(error), "correct or unset it"))
    return findings or [Diagnosis("environment", "ok", f"{settings.workers()} compile workers")]


if __name__ == "__main__":
    for diagnosis in check_builds():  # A library may have left a line unfinished.
        print("\n" + msgspec.json.encode(diagnosis).decode(), flush=True)
