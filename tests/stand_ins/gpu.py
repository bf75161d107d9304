"""A driver on which kernels really compile and load, and whose launches compute nothing."""

from types import SimpleNamespace

from triton.backends.compiler import GPUTarget

from autotune.runtime.compiler.triton_api import OfflineDriver
from autotune.targets import target_named


class StandInDriver(OfflineDriver):
    def __init__(self):
        target = target_named("gfx942")
        super().__init__(GPUTarget("hip", target.arch, target.wave_size), target)
        self.launched = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": target.lds_bytes},
            load_binary=lambda *binary: (None, 0, 0, 0, 1024),
        )

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launched.append(metadata)
