"""Backends that need no GPU, for what otherwise only a GPU would run."""

from dataclasses import dataclass, field
from types import SimpleNamespace

from autotune.backends.no_device import CompileOnly, Interpreter
from autotune.backends.triton_api import OfflineDriver, gpu_target


class _Driver(OfflineDriver):
    def __init__(self, target, launched):
        super().__init__(gpu_target(target))
        self.launcher_cls = lambda source, metadata: lambda *_: launched.append(metadata)
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": target.lds_bytes},
            load_binary=lambda *binary: (None, 0, 0, 0, 1024),
        )


@dataclass(frozen=True)
class StandInGpu(CompileOnly):
    """Kernels really compile and load on it, and their launches compute nothing."""

    launched: list = field(default_factory=list)

    def driver(self):
        return _Driver(self.target, self.launched)


class IsolatedInterpreter(Interpreter):
    """Its kernels use the host's memory, so an illegal access ends the process."""

    can_isolate = True
