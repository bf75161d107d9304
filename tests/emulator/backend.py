"""The backend, and the Triton driver whose launches go to the emulator."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from triton.runtime.cache import get_cache_manager

from autotune.device.backend import CompileOnly, current_backend
from autotune.device.triton_api import OfflineDriver, gpu_target
from autotune.targets import MAX_THREADS
from tests.emulator.assembly import parse
from tests.emulator.dispatch import dispatch
from tests.emulator.errors import Unsupported
from tests.emulator.program import Program

_SCALAR_TYPES = {
    "i32": np.int32,
    "u32": np.uint32,
    "i64": np.int64,
    "u64": np.uint64,
    "fp32": np.float32,
}


@dataclass(frozen=True)
class Emulator(CompileOnly):
    """Kernels compile for its target and compute on CPU tensors.

    It has no timer, so a search on it needs a `do_bench` that dictates the times.
    """

    edit: Callable[[str], str] = str
    """Changes each kernel's assembly before it runs, to plant a fault."""
    launched: list = field(default_factory=list)
    """The metadata of each launch that ran to its end."""

    device = "cpu"

    def driver(self):
        return _Driver(self.target)

    def run(self, assembly, metadata, grid, arguments):
        dispatch(_program(self.edit(assembly)), metadata, grid, arguments)
        self.launched.append(metadata)


@functools.lru_cache(maxsize=32)
def _program(assembly):
    return Program(parse(assembly))


class _Driver(OfflineDriver):
    def __init__(self, target):
        super().__init__(gpu_target(target))
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": target.lds_bytes},
            load_binary=lambda *binary: (None, None, 0, 0, MAX_THREADS),
        )

    def get_current_device(self):
        """Kernels keep a launcher for each device, and must not use that of another backend."""
        return f"emulated {self.target.arch}"

    def launcher_cls(self, source, metadata):
        path = get_cache_manager(metadata.hash).get_file(f"{metadata.name}.amdgcn")
        assembly, kinds = Path(path).read_text(), tuple(source.signature.values())

        def launch(x, y, z, stream, function, packed, described, on_enter, on_exit, *values):
            current_backend().run(assembly, metadata, (x, y, z), [*_arguments(kinds, values)])

        return launch


def _arguments(kind, value):
    """What is passed at run time, with tuples flattened."""
    if isinstance(kind, tuple):
        for each in zip(kind, value, strict=True):
            yield from _arguments(*each)
    elif kind.startswith("*"):
        yield value
    elif kind in _SCALAR_TYPES:
        yield _SCALAR_TYPES[kind](value)
    elif kind != "constexpr":
        raise Unsupported(f"arguments of type {kind}")
