"""Pickling jit functions by value, so that a worker needs neither their file nor their module.

That serves notebooks and closures, and it keeps workers from running a user's script again.
"""

import ast
import builtins
import functools
import io
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from autotune.backends import triton_api
from autotune.fingerprint import dotted_names, scope_of
from autotune.members import is_library


def dumps(value: object, persistent_id: Callable[[object], object] | None = None) -> bytes:
    """Pickle a value that may hold jit functions. Plain `pickle.loads` reads it back."""
    buffer = io.BytesIO()
    _Pickler(buffer, persistent_id).dump(value)
    return buffer.getvalue()


class _PartialModule(dict[str, Any]):
    """The members of a user's module that a kernel names. Importing the rest could load torch."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleType, (self.name,), dict(self)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, identify: Callable[[object], object] | None) -> None:
        self._identify = identify
        super().__init__(file)

    def persistent_id(self, value: object) -> object:
        return self._identify(value) if self._identify else None

    def reducer_override(self, value: Any) -> Any:
        if not triton_api.is_jit(value):
            return super().reducer_override(value)
        function = value.fn
        home = sys.modules.get(function.__module__)
        if is_library(function.__module__) and getattr(home, function.__name__, None) is value:
            return getattr, (home, function.__name__)
        definition = (function.__code__, function.__defaults__, function.__kwdefaults__)
        state = (triton_api.portable_state(value), _names_used(value), *definition)
        # The state is set once the object exists, so kernels may call each other in a cycle.
        return object.__new__, (type(value),), state, None, None, _rebuild


@functools.lru_cache(maxsize=1024)
def _paths_in(source: str) -> tuple[tuple[str, ...], ...]:
    return tuple(dict.fromkeys(dotted_names(ast.parse(source))))


def _names_used(kernel: Any) -> dict[str, Any]:
    scope = scope_of(kernel.fn)
    local = {*kernel.fn.__code__.co_varnames}
    used: dict[str, Any] = {"__name__": kernel.fn.__module__}
    for path in _paths_in(kernel.src):
        source, copy = scope, used
        for name in path:
            if name not in source:
                break
            value = source[name]
            if not isinstance(value, ModuleType) or is_library(value.__name__):
                # A parameter may share its name with a global tensor, which must stay behind.
                if copy is not used or name not in local or type(value).__name__ == "constexpr":
                    copy[name] = value
                break
            source, copy = vars(value), copy.setdefault(name, _PartialModule(value.__name__))
    return used


def _rebuild(kernel: Any, state: tuple[dict[str, Any], dict[str, Any], CodeType, Any, Any]) -> None:
    fields, names, code, defaults, keyword_defaults = state
    closure = tuple(CellType(names.get(name)) for name in code.co_freevars)
    function = FunctionType(code, names | {"__builtins__": builtins}, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    function.__qualname__ = fields["__qualname__"]
    triton_api.restore_state(kernel, fields, function)
