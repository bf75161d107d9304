"""Having us tune every kernel that Triton's own tuner would.

Each process under `autotune run` loads this file and `summary` by their paths. The rest of the
package is imported when the first kernel is launched, and only if that is safe.
"""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from autotune.runtime.summary import note, open_log

_TUNERS_MODULE = "triton.runtime.autotuner"
_OLDEST_TRITON = 3, 6

_users = 0


def patch_triton() -> AbstractContextManager[object]:
    """From now on, tune every `triton.autotune` kernel, here and in child processes.

    That includes the kernels that are already defined. As a context manager, it ends with the
    block. A summary goes to stderr when the process exits.
    """
    from autotune.programs import PATCH, startup_variables

    open_log()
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
    open_log()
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
            launch = _load_launcher(tuner.base_fn.__name__)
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


def _load_launcher(kernel: str) -> Callable[..., Any]:
    """Ours, or one that leaves every launch to Triton's tuner and has the summary say why."""
    try:
        _import_package()
        _start_compiling_if_new(kernel)
        from autotune.runtime.adopted import launch
    except (ImportError, AttributeError, TypeError) as error:  # A dependency is missing or old.
        note_once = functools.cache(functools.partial(note, lookup="triton", reason=str(error)))

        def step_aside(tuner: Any, tritons_run: Any, args: Any, kwargs: Any) -> Any:
            note_once(tuner.base_fn.__name__)
            return tritons_run(tuner, *args, **kwargs)

        return step_aside
    return launch


def _import_package() -> None:
    """The copy that holds this file, which the program's Python need not have installed."""
    version = sys.modules["triton"].__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        raise ImportError(f"Triton {version} is too old for autotune")
    is_imported = "autotune" in sys.modules
    found = sys.modules["autotune"].__spec__ if is_imported else find_spec("autotune")
    origin = (found and found.origin) or ""  # A mere folder of that name has none.
    is_ours = os.path.exists(os.path.join(os.path.dirname(origin), "runtime", "adopted.py"))
    if (origin or is_imported) and not is_ours:
        raise ImportError("the program has an `autotune` module of its own")
    if not is_imported:
        package = os.path.dirname(os.path.dirname(__file__))
        spec = spec_from_file_location("autotune", os.path.join(package, "__init__.py"))
        assert spec and spec.loader
        spec.loader.exec_module(sys.modules.setdefault("autotune", module_from_spec(spec)))


def _start_compiling_if_new(kernel: str) -> None:
    """The compile server then starts up while this process loads the rest."""
    from autotune import settings
    from autotune.device.fork_server import start_helpers
    from autotune.errors import AutotuneError
    from autotune.store.store import Store

    with suppress(AutotuneError):  # The launch will say what is wrong.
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
