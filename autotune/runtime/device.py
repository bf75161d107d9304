"""The GPU that this process is using."""

import functools
from dataclasses import replace

import torch
import triton

from autotune.errors import InputError
from autotune.runtime.compiler import triton_api
from autotune.targets import INTERPRETER, Target, family_of


def current_target() -> Target:
    """The current GPU with its own limits, or the target that is being probed."""
    if target := triton_api.offline_target():
        return target
    if triton.knobs.runtime.interpret:
        triton_api.mend_interpreter()
        return INTERPRETER
    if not has_gpu():
        raise InputError(
            "no GPU was found; without one, probe a space, replay a landscape "
            "or set TRITON_INTERPRET=1"
        )
    return _device_target(torch.cuda.current_device())


@functools.cache
def has_gpu() -> bool:
    return torch.cuda.is_available()


@functools.cache
def has_mixed_gpus() -> bool:
    """Whether this process sees GPUs that cannot share winners."""
    indices = range(torch.cuda.device_count() if has_gpu() else 0)
    gpus = map(torch.cuda.get_device_properties, indices)
    return len({(gpu.name, gpu.multi_processor_count) for gpu in gpus}) > 1


def is_capturing() -> bool:
    return has_gpu() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _device_target(index: int) -> Target:
    arch, wave_size, lds_bytes = triton_api.device_limits(index)
    properties = torch.cuda.get_device_properties(index)
    family = family_of(arch)
    l2_bytes = getattr(properties, "L2_cache_size", 0)
    return replace(
        family,
        name=properties.name or arch,  # ROCm's torch sometimes has no name for a device.
        wave_size=wave_size,
        lds_bytes=lds_bytes,
        cu_count=properties.multi_processor_count,
        # AMD's devices report their L2, and have a larger cache behind it.
        cache_bytes=max(l2_bytes, family.cache_bytes if family.vendor == "amd" else 0),
    )


def software_versions() -> dict[str, str]:
    versions = {"torch": torch.__version__, "HIP": torch.version.hip, "CUDA": torch.version.cuda}
    return {name: str(version) for name, version in versions.items() if version}


def tensor_device() -> str:
    """Where tensors must be for kernels to run on them."""
    return "cpu" if current_target() is INTERPRETER else "cuda"
