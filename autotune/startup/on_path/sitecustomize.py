"""Runs as a workload's Python starts, for `autotune run` and `autotune verify`.

That Python may be of any version, so this file keeps to syntax that all of them read. It may lack
our dependencies or have an `autotune` module of its own, so this file never imports our package.
It loads a few modules by their paths, and those need only the standard library.
"""

import os
import sys

_HERE = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_CAN_PATCH = sys.version_info >= (3, 10)

_wanted = []
if os.environ.get("AUTOTUNE_OPENED_LOG") and hasattr(sys, "addaudithook"):
    _wanted += ["startup.opened_files"]
if os.environ.get("AUTOTUNE_PATCH") and _CAN_PATCH:
    _wanted += ["runtime.summary", "runtime.patch"]
elif os.environ.get("AUTOTUNE_PATCH"):
    import atexit

    _TOO_OLD = "autotune: left to Triton's tuner: this Python is older than 3.10\n"
    atexit.register(lambda: "triton" in sys.modules and sys.stderr.write(_TOO_OLD))

for _name in _wanted:
    from importlib.util import module_from_spec, spec_from_file_location

    _path = os.path.join(_PACKAGE, *_name.split(".")) + ".py"
    _spec = spec_from_file_location("autotune." + _name, _path)
    assert _spec and _spec.loader
    _spec.loader.exec_module(sys.modules.setdefault(_spec.name, module_from_spec(_spec)))
if "runtime.patch" in _wanted:
    sys.modules["autotune.runtime.patch"].patch_when_imported()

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
