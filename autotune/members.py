"""What a container holds, and what some code can read from an object."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Collection
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

Names = frozenset[str]
"""The names that some code uses. An object's other attributes cannot matter to it."""

EVERY_FIELD: Names = frozenset({"vars", "__dict__", "asdict", "astuple"})
"""With any of these, code can read all the fields of a dataclass or a namespace."""

_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "triton", "autotune"}
_TORCH_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")


def is_library(module: str | None) -> bool:
    """Whether a module's code is settled by a version number rather than edited by the user."""
    name = module or ""
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("autotune.kernels")


def names_in(code: CodeType) -> set[str]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)


def names_used(code: CodeType) -> set[str]:
    """Also those that it may pass to `getattr`."""
    texts = {each for each in code.co_consts if isinstance(each, str)}
    return names_in(code) | (texts if "getattr" in code.co_names else set())


def members(value: Any, names: Names) -> dict[Any, Any]:
    """By key, position or attribute name. No property or method is run."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return dict(enumerate(sorted(value, key=repr)))
    if isinstance(value, CellType):  # A variable that a function has captured.
        return {"cell_contents": value.cell_contents} if value != CellType() else {}
    if not names or isinstance(value, ModuleType | FunctionType):
        return {}
    is_class = isinstance(value, type)
    own = {} if is_class else getattr(value, "__dict__", {})
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
    if is_record and not names.isdisjoint(EVERY_FIELD):
        names = names.union(own, getattr(value, "__slots__", ()))
    owner: type = value if is_class else type(value)
    names, of_class, _ = _class_members(owner, names)
    found = {name: getattr(value, name, None) for name in of_class}
    for fields in (own, *(own[name] for name in _TORCH_MODULE_FIELDS if name in own)):
        found |= {name: member for name, member in fields.items() if name in names}
    return found


def methods(owner: type, names: Names) -> dict[str, FunctionType]:
    """The named methods and properties of a user's class, and those that they name in turn."""
    return _class_members(owner, names)[2]


@functools.lru_cache(maxsize=1024)
def _class_members(
    owner: type, names: Names
) -> tuple[Names, Collection[str], dict[str, FunctionType]]:
    """The names with those that its methods use, its slots and constants, and its methods."""
    data: list[str] = []
    functions: dict[str, FunctionType] = {}
    for name in sorted(names):
        member = inspect.getattr_static(owner, name, None)
        wrapped = (getattr(member, field, None) for field in ("fget", "__func__", "func"))
        if isinstance(function := next(filter(None, wrapped), member), FunctionType):
            functions |= {} if is_library(function.__module__) else {name: function}
        elif isinstance(member, MemberDescriptorType) or not hasattr(type(member), "__get__"):
            data += [name] * (member is not None and not name.startswith("__"))
    more = names.union(*(names_used(function.__code__) for function in functions.values()))
    return (names, data, functions) if more == names else _class_members(owner, more)
