from autotune.device.backend import Gpu, current_backend, current_target, gpu_at

__all__ = ["Gpu", "current_backend", "current_target", "gpu_at"]
