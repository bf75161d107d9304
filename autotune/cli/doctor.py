"""`autotune doctor`: checks the GPUs, torch, Triton, AMD's tools, the store and the environment.

Each check gives a `Diagnosis` or several. torch and Triton are inspected in another process, by
`inspect_machine`, because importing a broken build may crash.
"""

import json
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from autotune import settings
from autotune.amd.hipblaslt import HOW_TO_GET_BENCH, BenchProgram
from autotune.amd.race import Race
from autotune.amd.tensile_runner import Tree, find_command
from autotune.cli import arguments
from autotune.device.fork_server import child_environment
from autotune.errors import AutotuneError, TuningError
from autotune.inputs.bench_text import PROGRAM
from autotune.programs import run_tool
from autotune.store.records import Record
from autotune.store.store import Store
from autotune.targets import find_rocm_program
from autotune.terminal import print_json, say

Status = Literal["ok", "note", "problem"]

OLDEST_TRITON = (3, 6)
AMD_DRIVER, NVIDIA_DRIVER = Path("/dev/kfd"), Path("/dev/nvidiactl")
LEAST_CACHE_GAIN = 1.05
"""If an uncached read is not this much slower than a cached one, the flush cannot be judged."""

_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Diagnosis:
    topic: str
    status: Status
    """A note limits what can be done here. A problem breaks tuning, or spoils its times."""
    text: str
    remedy: str = ""


def doctor(
    bench: arguments.BenchPath = None,
    tree: arguments.TensileTree = None,
    python: arguments.TreePython = sys.executable,
    json: arguments.Json = False,
) -> None:
    """Check the GPUs, torch, Triton, the vendor's tools, the store and the environment."""
    findings = [*check_builds(inspect_builds()), check_bench(bench)]
    findings += [check_tensilelite(tree, python), *check_store(), *check_environment()]
    if json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            status = finding.status.upper() if finding.status == "problem" else finding.status
            say(f"{status:<8}{finding.topic}: {finding.text}")
            if finding.remedy:
                say(f"{'':<8}Remedy: {finding.remedy}")
    if problems := sum(finding.status == "problem" for finding in findings):
        raise TuningError(f"found {problems} {'problem' if problems == 1 else 'problems'}")


def inspect_builds() -> dict[str, Any]:
    """Return the answers of `inspect_machine`, by topic. One that failed has the key `error`."""
    command = [sys.executable, "-m", "autotune.cli.inspect_machine"]
    done = run_tool(command, 180, child_environment())
    answers = {name: {"error": done.failure} for name in ("torch", "triton")}
    for line in re.findall(r'(?m)^\{"(?:torch|triton|driver|flush)".*', done.output):
        answers |= json.loads(line)
    return answers


def check_builds(answers: dict[str, Any]) -> Iterator[Diagnosis]:
    torch, triton = answers["torch"], answers["triton"]
    if "error" in torch:
        remedy = "install the build of torch for your GPU, from pytorch.org"
        yield Diagnosis("torch", "problem", f"it does not load: {torch['error']}", remedy)
    else:
        runtime = f"{'ROCm' if torch['is_rocm'] else 'CUDA'} {torch['runtime']}"
        built_for = runtime if torch["runtime"] else "the CPU"
        yield Diagnosis("torch", "ok", f"{torch['version']}, built for {built_for}")
        yield _check_gpus(torch)
    yield _check_triton(triton, torch)
    yield from _check_overlaid_tritons()
    if error := answers.get("driver", {}).get("error"):
        text = f"it cannot load the GPU's driver: {error}"
        needs = "a C compiler and Python's headers, and the Triton that torch was built for"
        yield Diagnosis("Triton", "problem", text, f"install {needs}")
    times = answers.get("flush", {})
    if error := times.get("error"):
        yield Diagnosis(
            "flush", "note", f"it was not measured: {error}", "try again on an idle GPU"
        )
    elif times:
        yield check_flush(**times)


def _check_gpus(torch: dict[str, Any]) -> Diagnosis:
    def problem(text: str, remedy: str) -> Diagnosis:
        return Diagnosis("GPU", "problem", text, remedy)

    if gpus := Counter(torch["gpus"]):
        listed = "; ".join(f"{count} x {name}" for name, count in gpus.items())
        if len(gpus) == 1:
            return Diagnosis("GPU", "ok", listed)
        remedy = "a shape is tuned on one of them only; choose one model with CUDA_VISIBLE_DEVICES"
        return Diagnosis("GPU", "note", listed, remedy)
    if not (AMD_DRIVER.exists() or NVIDIA_DRIVER.exists()):
        remedy = "in a container, pass the GPU in; else use probe, replay or TRITON_INTERPRET=1"
        return Diagnosis("GPU", "note", "there is none", remedy)
    if not torch["runtime"] or not (AMD_DRIVER if torch["is_rocm"] else NVIDIA_DRIVER).exists():
        needed = "ROCm" if AMD_DRIVER.exists() else "CUDA"
        return problem("this torch is not built for it", f"install torch for {needed}")
    if torch["is_rocm"] and not os.access(AMD_DRIVER, os.R_OK | os.W_OK):
        return problem(f"you may not open {AMD_DRIVER}", "join the groups render and video")
    if chosen := [name for name in _VISIBILITY if name in os.environ]:
        return problem("torch sees none", f"correct or unset {' and '.join(chosen)}")
    return problem("torch sees none", f"update the driver to one that runs {torch['runtime']}")


def _check_triton(triton: dict[str, Any], torch: dict[str, Any]) -> Diagnosis:
    remedy = "install the Triton that comes with your torch, 3.6 or later"
    if "error" in triton:
        return Diagnosis("Triton", "problem", f"it does not load: {triton['error']}", remedy)
    text = f"{triton['version']}, with backends for {' and '.join(triton['backends'])}"
    is_old = tuple(map(int, re.findall(r"\d+", triton["version"])[:2])) < OLDEST_TRITON
    backend = "amd" if torch.get("is_rocm") else "nvidia"
    if is_old or (torch.get("gpus") and backend not in triton["backends"]):
        return Diagnosis("Triton", "problem", text, remedy)
    return Diagnosis("Triton", "ok", text)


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
        return Diagnosis("flush", "note", f"cannot tell, as {times}", "try again on an idle GPU")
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
        found.require_loadable()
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
    "HSA_CU_MASK": "only some CUs are used",
    "ROC_GLOBAL_CU_MASK": "only some CUs are used",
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
