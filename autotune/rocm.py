"""This machine's ROCm installation, asked without loading it."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from autotune.programs import run_tool


@dataclass(frozen=True)
class Gpu:
    arch: str
    name: str
    cu_count: int
    """Of one partition, if the part is divided."""


def find_program(name: str) -> str | None:
    home = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    return shutil.which(name) or shutil.which(name, path=home / "bin")


def visible_gpus() -> list[Gpu]:
    """The GPUs as HIP numbers them. Empty if `rocminfo` is missing."""
    program = find_program("rocminfo")
    agents = re.split(r"(?m)^Agent \d+", run_tool([program], 30).output) if program else []
    gpus = []
    for agent in agents:
        facts = dict(reversed(re.findall(r"(?m)^ *([A-Za-z ]+): +(.*?) *$", agent)))
        if facts.get("Name", "").startswith("gfx") and facts.get("Compute Unit", "").isdigit():
            name, cu_count = facts.get("Marketing Name", ""), int(facts["Compute Unit"])
            gpus.append(Gpu(facts["Name"], name, cu_count))
    # rocminfo honours ROCR_VISIBLE_DEVICES, and HIP then chooses among what is left.
    chosen = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES") or ""
    if re.fullmatch(r"\d+(,\d+)*", chosen):
        return [gpus[number] for number in map(int, chosen.split(",")) if number < len(gpus)]
    return gpus


def gpu_at(device: int) -> Gpu | None:
    return next(iter(visible_gpus()[device : device + 1]), None)
