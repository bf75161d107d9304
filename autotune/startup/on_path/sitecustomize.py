"""Runs as a workload's Python starts, for `autotune run`, `verify` and `profile`.

That Python may be of any version, so this file keeps to syntax that all of them read. It may lack
our dependencies or have an `autotune` module of its own, so this file never imports our package.
It loads the patch and the recorder by their paths, and those need only the standard library.
"""

# mypy: allow-untyped-defs, allow-untyped-calls

import os
import sys

_HERE = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_OPENED_LOG = os.environ.get("AUTOTUNE_OPENED_LOG", "")
_PROFILE_FOLDER = os.environ.get("AUTOTUNE_PROFILE_FOLDER", "")
_TOO_OLD = "autotune: left to Triton's tuner: this Python is older than 3.10\n"


def _note_opened(event, arguments):
    """Tell `autotune verify` of each server's tuned file that this process opens."""
    name = str(arguments[0]) if event == "open" else ""
    if "N=" in name and name.endswith(".json"):
        try:
            log = os.open(_OPENED_LOG, os.O_WRONLY | os.O_APPEND)
        except OSError:  # The log is gone if this process has outlived `verify`.
            return
        os.write(log, os.fsencode(os.path.abspath(name)) + b"\0")
        os.close(log)


if _OPENED_LOG and hasattr(sys, "addaudithook"):
    sys.addaudithook(_note_opened)


def _load(folder, name):
    from importlib.util import module_from_spec, spec_from_file_location

    path = os.path.join(_PACKAGE, folder, name + ".py")
    spec = spec_from_file_location(".".join(["autotune", folder, name]), path)
    assert spec and spec.loader
    module = sys.modules.setdefault(spec.name, module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def _when_imported(wanted, action):
    """Call `action` with a module as soon as that has run."""
    from contextlib import suppress
    from functools import partial
    from importlib.machinery import PathFinder

    def execute_and_act(execute, module):
        execute(module)
        with suppress(AttributeError):  # A version that we do not know must still import.
            action(module)

    class Hook:
        def find_spec(self, name, path, target=None):
            spec = PathFinder.find_spec(name, path) if name == wanted else None
            if spec and spec.loader:
                vars(spec.loader)["exec_module"] = partial(execute_and_act, spec.loader.exec_module)
            return spec

    if wanted in sys.modules:  # A .pth file may have loaded it.
        execute_and_act(lambda module: None, sys.modules[wanted])
    else:
        sys.meta_path.insert(0, Hook())


_is_new_enough = sys.version_info >= (3, 10)
if _PROFILE_FOLDER and _is_new_enough:
    _load("startup", "recorder").record(_PROFILE_FOLDER, _when_imported)

_should_patch = os.environ.get("AUTOTUNE_PATCH") and not os.environ.get("AUTOTUNE_OFF")
if _should_patch and _is_new_enough:
    _load("runtime", "patch").patch_when_imported(_when_imported)
elif _should_patch:
    import atexit

    atexit.register(lambda: "triton" in sys.modules and sys.stderr.write(_TOO_OLD))

# The user's own `sitecustomize`, which this one hides, runs next.
sys.path[:] = [folder for folder in sys.path if folder != _HERE]
_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if __name__ not in str(error):
        raise
finally:
    sys.modules.setdefault(__name__, _ours)
