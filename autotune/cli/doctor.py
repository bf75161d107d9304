"""The vendor's tools, the store and the environment.

The GPUs, and the builds of torch and Triton that must reach them.

Whether the timer's flush really leaves the cache cold.

One thing that the doctor saw.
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
from autotune.amd.hipblaslt import HOW_TO_GET, BenchProgram
from autotune.amd.race import Race
from autotune.amd.tensile_runner import Tree, find_command
from autotune.cli import arguments
from autotune.device.fork_server import own_environment
from autotune.errors import AutotuneError, TuningError
from autotune.inputs.bench_text import PROGRAM
from autotune.programs import run_tool
from autotune.store.records import Record
from autotune.store.store import Store
from autotune.targets import find_program
from autotune.terminal import print_json, say


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "note", "problem"]
    """A note limits what can be done here. A problem breaks tuning, or spoils its times."""
    text: str
    remedy: str = ""


LEAST_CACHE_GAIN = 1.05


def check_flush(warm: float, flushed: float, cold: float) -> Finding:
    """From the microseconds that one read takes: just repeated, after the flush, and uncached."""
    times = f"a read takes {warm:.1f} us warm, {flushed:.1f} flushed and {cold:.1f} uncached"
    if cold < LEAST_CACHE_GAIN * warm:
        return Finding("flush", "note", f"cannot tell, as {times}", "try again on an idle GPU")
    if flushed < (warm + cold) / 2:
        remedy = "give kernels a do_bench that empties the cache, and report this GPU's model to us"
        return Finding("flush", "problem", f"it leaves the cache warm: {times}", remedy)
    return Finding("flush", "ok", times)


OLDEST_TRITON = (3, 6)
AMD_DRIVER, NVIDIA_DRIVER = Path("/dev/kfd"), Path("/dev/nvidiactl")

_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def ask_builds() -> dict[str, Any]:
    done = run_tool([sys.executable, "-m", "autotune.cli.inspect_machine"], 180, own_environment())
    answers = {name: {"error": done.failure} for name in ("torch", "triton")}
    for line in re.findall(r'(?m)^\{"(?:torch|triton|driver|flush)".*', done.output):
        answers |= json.loads(line)
    return answers


def check_builds(answers: dict[str, Any]) -> Iterator[Finding]:
    torch, triton = answers["torch"], answers["triton"]
    if "error" in torch:
        remedy = "install the build of torch for your GPU, from pytorch.org"
        yield Finding("torch", "problem", f"it does not load: {torch['error']}", remedy)
    else:
        runtime = f"{'ROCm' if torch['is_rocm'] else 'CUDA'} {torch['runtime']}"
        built_for = runtime if torch["runtime"] else "the CPU"
        yield Finding("torch", "ok", f"{torch['version']}, built for {built_for}")
        yield _gpus(torch)
    yield _triton(triton, torch)
    yield from _overlaid_tritons()
    if error := answers.get("driver", {}).get("error"):
        remedy = (
            "install a C compiler and Python's headers, and the Triton that torch was built for"
        )
        yield Finding("Triton", "problem", f"it cannot load the GPU's driver: {error}", remedy)
    if error := (times := answers.get("flush", {})).get("error"):
        yield Finding("flush", "note", f"it was not measured: {error}", "try again on an idle GPU")
    elif times:
        yield check_flush(**times)


def _gpus(torch: dict[str, Any]) -> Finding:
    def lack(text: str, remedy: str) -> Finding:
        return Finding("GPU", "problem", text, remedy)

    if gpus := Counter(torch["gpus"]):
        listed = "; ".join(f"{count} x {name}" for name, count in gpus.items())
        if len(gpus) == 1:
            return Finding("GPU", "ok", listed)
        remedy = "a shape is tuned on one of them only; choose one model with " + _VISIBILITY[2]
        return Finding("GPU", "note", listed, remedy)
    if not (AMD_DRIVER.exists() or NVIDIA_DRIVER.exists()):
        remedy = "in a container, pass the GPU in; else use probe, replay or TRITON_INTERPRET=1"
        return Finding("GPU", "note", "there is none", remedy)
    if not torch["runtime"] or not (AMD_DRIVER if torch["is_rocm"] else NVIDIA_DRIVER).exists():
        needed = "ROCm" if AMD_DRIVER.exists() else "CUDA"
        return lack("this torch is not built for it", f"install torch for {needed}")
    if torch["is_rocm"] and not os.access(AMD_DRIVER, os.R_OK | os.W_OK):
        return lack(f"you may not open {AMD_DRIVER}", "join the groups render and video")
    if chosen := [name for name in _VISIBILITY if name in os.environ]:
        return lack("torch sees none", f"correct or unset {' and '.join(chosen)}")
    return lack("torch sees none", f"update the driver to one that runs {torch['runtime']}")


def _triton(triton: dict[str, Any], torch: dict[str, Any]) -> Finding:
    remedy = "install the Triton that comes with your torch, 3.6 or later"
    if "error" in triton:
        return Finding("Triton", "problem", f"it does not load: {triton['error']}", remedy)
    text = f"{triton['version']}, with backends for {' and '.join(triton['backends'])}"
    is_old = tuple(map(int, re.findall(r"\d+", triton["version"])[:2])) < OLDEST_TRITON
    backend = "amd" if torch.get("is_rocm") else "nvidia"
    if is_old or (torch.get("gpus") and backend not in triton["backends"]):
        return Finding("Triton", "problem", text, remedy)
    return Finding("Triton", "ok", text)


def _overlaid_tritons() -> Iterator[Finding]:
    """torch's own builds have other names than PyPI's, so pip lets them overwrite each other."""
    by_file: dict[str, set[str]] = {}
    for each in metadata.distributions():
        name = each.metadata["Name"] or ""
        for file in (each.files or ()) if "triton" in name.lower() else ():
            if file.parts == ("triton", "__init__.py"):
                by_file.setdefault(str(file.locate()), set()).add(name)
    for names in (sorted(each) for each in by_file.values() if len(each) > 1):
        remedy = f"pip uninstall {' '.join(names)}, then install only the one that torch requires"
        yield Finding("Triton", "problem", f"{' and '.join(names)} overwrite each other", remedy)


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
_OWN = {
    "AUTOTUNE_FROZEN": "nothing will be tuned",
    "AUTOTUNE_RETUNE": "every process tunes again, and a campaign does not resume",
}


def check_bench(path: Path | None) -> Finding:
    if path is None and find_program(PROGRAM) is None:
        return Finding(PROGRAM, "note", "not found; `race` needs it", HOW_TO_GET)
    try:
        return Finding(PROGRAM, "ok", str(BenchProgram(path, seconds=120).library))
    except AutotuneError as error:
        return Finding(PROGRAM, "problem", str(error).partition(". ")[0], HOW_TO_GET)


def check_tensilelite(tree: Path | None, python: str = sys.executable) -> Finding:
    remedy = "name projects/hipblaslt/tensilelite of ROCm/rocm-libraries with --tree"
    try:
        if tree is None:
            return Finding("TensileLite", "ok", find_command(None, None)[0])
        (found := Tree(tree, python)).require_loadable()
    except AutotuneError as error:
        if tree is None:
            return Finding("TensileLite", "note", "not found; `tensile tune` needs it", remedy)
        return Finding(
            "TensileLite", "problem", str(error), f"{remedy}, and its Python with --python"
        )
    try:
        found.client(None)
    except AutotuneError as error:
        return Finding("TensileLite", "note", str(error), "`tensile tune` needs the client")
    return Finding("TensileLite", "ok", str(found.home))


def check_store() -> Iterator[Finding]:
    root = settings.cache_dir().absolute()
    existing = next(folder for folder in (root, *root.parents) if os.path.lexists(folder))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        remedy = "set AUTOTUNE_CACHE_DIR to a folder that you may write to"
        yield Finding("store", "problem", f"results cannot be saved in {root}", remedy)
        return
    try:
        with warnings.catch_warnings(record=True) as unreadable:
            warnings.simplefilter("always")
            counts = f"{len(Store().select(Record))} searches and {len(Store().select(Race))} races"
    except AutotuneError as error:
        yield Finding("store", "problem", str(error), "correct or unset AUTOTUNE_TABLE")
        return
    yield Finding("store", "ok", f"{counts} in {root}")
    for warning in unreadable:
        yield Finding(
            "store", "note", str(warning.message), "upgrade autotune, or move the file away"
        )


def check_environment() -> Iterator[Finding]:
    found = []
    for name, effect in (_DISTORTING | _OWN).items():
        value = os.environ.get(name, "")
        if value.strip().lower() not in ("", "0", "false", "off", "no"):
            text, remedy = f"{name}={value}: {effect}", f"unset {name} while you tune"
            found.append(
                Finding("environment", "note" if name in _OWN else "problem", text, remedy)
            )
    for read in settings.CHECKED:
        try:
            read()
        except AutotuneError as error:
            found.append(Finding("environment", "problem", str(error), "correct or unset it"))
    yield from found or [Finding("environment", "ok", f"{settings.workers()} compile workers")]


def doctor(
    bench: arguments.BenchPath = None,
    tree: arguments.TensileTree = None,
    python: arguments.TreePython = sys.executable,
    json: arguments.Json = False,
) -> None:
    """Check the GPUs, torch, Triton, the vendor's tools, the store and the environment."""
    findings = [*check_builds(ask_builds()), check_bench(bench), check_tensilelite(tree, python)]
    findings += [*check_store(), *check_environment()]
    if json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            status = finding.status.upper() if finding.status == "problem" else finding.status
            say(f"{status:<8}{finding.topic}: {finding.text}")
            if finding.remedy:
                say(f"{'':<8}Remedy: {finding.remedy}")
    if problems := sum(finding.status == "problem" for finding in findings):
        raise TuningError(f"found {problems} problem{'s' * (problems > 1)}")
