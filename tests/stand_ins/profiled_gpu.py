"""A GPU for `autotune profile`. torch's profiler really runs, and then reports made-up kernels."""

import sys
from types import SimpleNamespace

import torch

_unreported = []
waits = []
"""The devices that were waited for, in turn."""


def initialise(window_seconds=600):
    """Act as torch does when a process first uses its GPU, which is the second of two."""
    sys.modules["autotune.startup.recorder"].WINDOW_SECONDS = window_seconds
    disable = torch.autograd._disable_profiler

    def report():
        disable()
        events = [_unreported.pop() for _ in range(len(_unreported))]
        return SimpleNamespace(events=lambda: events)

    torch.autograd._disable_profiler = report
    torch._C._cuda_hasPrimaryContext = lambda device: device == 1
    torch.cuda.device_count, torch.cuda.synchronize = lambda: 2, waits.append
    torch.cuda.get_device_name = lambda device: "Stand-in"
    for call, _ in torch.cuda._queued_calls:
        if call.__module__.startswith("autotune"):
            call()


def launch(name, us=1):
    for shown, where in ((name, "CUDA"), ("cudaLaunchKernel", "CPU")):
        facts = {"name": shown, "duration_ns": us * 1000}
        facts["device_type"] = getattr(torch.autograd.DeviceType, where)
        _unreported.append(SimpleNamespace(**{key: lambda v=v: v for key, v in facts.items()}))
