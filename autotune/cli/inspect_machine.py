"""Prints what torch and Triton see, as JSON. It runs apart, since a broken build may crash."""

import json
from collections.abc import Callable
from importlib import import_module
from typing import Any

from autotune import settings
from autotune.errors import one_line


def _torch() -> dict[str, Any]:
    import torch

    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "version": torch.__version__,
        "runtime": torch.version.hip or torch.version.cuda,
        "is_rocm": torch.version.hip is not None,
        "gpus": [
            f"{each.name or each.gcnArchName}, {each.multi_processor_count} CUs"
            for each in (devices if torch.cuda.is_available() else ())
        ],
    }


def _triton() -> dict[str, Any]:
    import triton

    backends = sorted(import_module("triton.backends").backends)
    return {"version": triton.__version__, "backends": backends}


def _driver() -> dict[str, Any]:
    """Loading it builds a C extension, which takes a compiler and Python's headers."""
    from autotune.device.triton_api import device_limits

    return {"arch": device_limits(0)[0]}


def _flush() -> dict[str, Any]:
    from autotune.device.gpu import gpu_at

    return gpu_at(0).read_times()


def _ask(name: str, question: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        answer = question()
    except Exception as error:
        answer = {"error": one_line(error)}
    print("\n" + json.dumps({name: answer}), flush=True)
    return answer


_has_gpus = _ask("torch", _torch).get("gpus")
if (
    "error" not in _ask("triton", _triton)
    and _has_gpus
    and "error" not in _ask("driver", _driver)
    and not settings.interpreting()
):
    _ask("flush", _flush)
