"""Having us tune every kernel that Triton's own tuner would.

Each process under `autotune run` loads this, so it loads no more until a kernel is launched.
"""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from autotune.runtime import summary

_TUNERS_MODULE = "triton.runtime.autotuner"

_users = 0


def patch_triton() -> AbstractContextManager[object]:
    """From now on, tune every `triton.autotune` kernel, here and in child processes.

    That includes the kernels that are already defined. As a context manager, it ends with the
    block. A summary goes to stderr when the process exits.
    """
    from autotune.startup.environment import PATCH, startup_variables

    summary.open_log()
    undo = patch_this_process()
    if PATCH not in os.environ:
        for name, value in startup_variables(os.environ, PATCH, "text").items():
            undo.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
    return undo


def patch_this_process() -> ExitStack:
    """Until the stack is closed, with no summary."""
    undo = ExitStack()
    undo.callback(_install(import_module(_TUNERS_MODULE).Autotuner))
    return undo


def is_patched() -> bool:
    return _users > 0


def patch_when_imported() -> None:
    summary.open_log()
    if _TUNERS_MODULE in sys.modules:  # A .pth file may have loaded it.
        _install(sys.modules[_TUNERS_MODULE].Autotuner)
    else:
        sys.meta_path.insert(0, _ImportHook())


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _install(tuner_class: Any) -> Callable[[], None]:
    """Replaces `run`, which every subclass and every existing tuner goes through."""
    global _users
    tritons_run = tuner_class.run
    launch: Any = None

    @functools.wraps(tritons_run)
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _users:  # Someone else's wrapper has kept this one in place.
            return tritons_run(tuner, *args, **kwargs)
        nonlocal launch
        if launch is None:
            _start_compiling_if_new(tuner.base_fn.__name__)
            from autotune.runtime.adopted import launch
        return launch(tuner, tritons_run, args, kwargs)

    def uninstall() -> None:
        global _users
        _users -= 1
        if not _users and tuner_class.run is run:
            tuner_class.run = tritons_run

    if not _users:
        tuner_class.run = run
    _users += 1
    return uninstall


def _start_compiling_if_new(kernel: str) -> None:
    """The compile server then starts up while this process loads the rest."""
    from autotune import settings
    from autotune.backends.helpers import start_helpers
    from autotune.store.store import Store

    with suppress(Exception):  # The launch will say what is wrong.
        if not (settings.frozen() or Store().summaries(kernel)):
            start_helpers(isolate=False)


class _ImportHook:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name != _TUNERS_MODULE or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _install(module.Autotuner)

        loader.exec_module = execute_and_patch
        return spec
