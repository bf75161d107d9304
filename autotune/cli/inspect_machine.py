"""The script that `doctor` runs. It prints a line of JSON for each thing that it gets to load."""

import json
from collections.abc import Callable
from importlib import import_module
from typing import Any

from autotune import settings
from autotune.errors import describe_error


def _torch() -> dict[str, Any]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = map(torch.cuda.get_device_properties, range(count))
    units = "compute units" if torch.version.hip else "SMs"
    return {
        "version": torch.__version__,
        "runtime": torch.version.hip or torch.version.cuda,
        "is_rocm": torch.version.hip is not None,
        "gpus": [
            f"{gpu.name or gpu.gcnArchName}, {gpu.multi_processor_count} {units}" for gpu in gpus
        ],
    }


def _triton() -> dict[str, Any]:
    import triton

    backends = sorted(import_module("triton.backends").backends)
    return {"version": triton.__version__, "backends": backends}


def _driver() -> dict[str, Any]:
    """Load Triton's driver. That builds a C extension, so it needs a compiler and headers."""
    from autotune.device.triton_api import device_limits

    return {"arch": device_limits(0)[0]}


def _flush() -> dict[str, Any]:
    from autotune.device.gpu import gpu_at

    return gpu_at(0).read_times()


def _ask(name: str, question: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        answer = question()
    except Exception as error:
        answer = {"error": describe_error(error)}
    print("\n" + json.dumps({name: answer}), flush=True)
    return answer


if __name__ == "__main__":
    has_gpus = _ask("torch", _torch).get("gpus")
    has_triton = "error" not in _ask("triton", _triton)
    has_driver = has_gpus and has_triton and "error" not in _ask("driver", _driver)
    if has_driver and not settings.interpreting():
        _ask("flush", _flush)
