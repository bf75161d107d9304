"""Find the fastest correct config of a Triton or Gluon kernel, and say whether the gain is real."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.device.backend import current_target
    from autotune.errors import AutotuneError, AutotuneWarning
    from autotune.jobs.diff import diff
    from autotune.jobs.explain import explain
    from autotune.jobs.recheck import recheck
    from autotune.runtime.decorator import autotune
    from autotune.runtime.patch import patch_triton
    from autotune.search.descent import Budget
    from autotune.space.space import Regime, Space
    from autotune.targets import Work

__version__ = "0.2.0"

__all__ = [
    "AutotuneError",
    "AutotuneWarning",
    "Budget",
    "Regime",
    "Space",
    "Work",
    "autotune",
    "current_target",
    "diff",
    "explain",
    "patch_triton",
    "recheck",
]

# Exports are lazy so that text commands and compile workers never load torch.
_HOMES = {
    "AutotuneError": "errors",
    "AutotuneWarning": "errors",
    "Budget": "search.descent",
    "Regime": "space.space",
    "Space": "space.space",
    "Work": "targets",
    "autotune": "runtime.decorator",
    "current_target": "device.backend",
    "diff": "jobs.diff",
    "explain": "jobs.explain",
    "patch_triton": "runtime.patch",
    "recheck": "jobs.recheck",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
