"""A digest of a function's code and of what it calls, blind to comments and line numbers.

What a container holds, and what some code can read from an object.
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import json
import linecache
import re
import sys
import textwrap
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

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


def digest(data: Any) -> str:
    """A short, stable name for JSON data."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def fingerprint(value: Any) -> str:
    """The digest of a function, a jit function or any wrapper that holds one as `.fn`."""
    return digest(list(_Reader().parts(value)))


class Code(NamedTuple):
    digest: str
    names: Names
    """Every name that the code uses."""
    words: Names
    """Every string and name that is written out in it."""
    caches: list[Any]
    """The functions under `lru_cache` that it reaches."""


def deep_fingerprint(value: Any) -> Code:
    """The same, with the code that it reaches through containers and objects, if there is any.

    A container may gain code as a program runs, so ask once.
    """
    reader = _Reader()
    parts = [*reader.parts(value), *reader.held_code()]
    return Code(digest(parts), frozenset(reader.names), frozenset(reader.words), reader.caches)


def words_in(value: Any) -> set[str]:
    """The words in the code that a value reaches, and in the constants that this code uses."""
    reader = _Reader()
    return {*re.findall(r"\w+", " ".join([*reader.parts(value), *reader.held_code()]))}


def own_fingerprint(function: Any) -> str:
    """Of a function's own code, whatever the variables that it has captured hold."""
    code = getattr(function, "__code__", None)
    return digest(code and [*_bytecode(code)])


def scope_of(function: FunctionType) -> dict[str, Any]:
    """The globals and captured variables that a function can see."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            scope[name] = cell.cell_contents
    return scope


def dotted_names(tree: ast.AST) -> Iterator[tuple[str, ...]]:
    """Every `name` and `name.attribute...` that a syntax tree reads."""
    for node in ast.walk(tree):
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield (node.id, *attributes)


class _Reader:
    """Turns code into texts. Stored problems hold their digest, so these must not change."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.words: set[str] = set()
        self.caches: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._holders: list[Any] = []

    def parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, bool | int | float | str | None):
            yield repr(value)
        elif isinstance(value, tuple):
            for item in value:
                yield from self.parts(item)
        elif id(value) not in self._seen and not isinstance(value, ModuleType):
            self._seen[id(value)] = value
            yield from self._object_parts(value)

    def held_code(self) -> Iterator[str]:
        """Whatever else a holder has is state, such as a cache or a tensor, and is left out."""
        for holder in self._holders:
            names = frozenset(self.names)
            owner = holder if isinstance(holder, type) else type(holder)
            for member in (members(holder, names) | methods(owner, names)).values():
                if isinstance(member, tuple):
                    self._holders.append(member)
                elif _may_be_users_code(member):
                    yield from self.parts(member)

    def _object_parts(self, value: Any) -> Iterator[str]:
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, FunctionType | type) and is_library(value.__module__):
            yield value.__qualname__
        elif isinstance(value, FunctionType):
            yield from self._function_parts(value, None)
        elif isinstance(value, type):
            self._holders.append(value)
            yield from self.parts(tuple(filter(callable, attributes.values())))
        elif isinstance(value, functools.partial):
            yield from self.parts((value.func, value.args, tuple(value.keywords.items())))
        elif "fn" in attributes:
            # A jit function keeps the source that it was defined with; the file may have moved on.
            source = getattr(value, "src", None)
            if isinstance(source, str) and not is_library(value.fn.__module__):
                yield from self._function_parts(value.fn, source)
            else:
                yield from self.parts(value.fn)
            yield from self.parts(tuple(attributes.get("values", {}).items()))  # Heuristics.
            yield from self.parts(tuple(attributes.get("do_not_specialize", ())))
        elif inspect.ismethod(value) or "__wrapped__" in attributes:
            self.caches += [value] if hasattr(value, "cache_clear") else []
            yield from self.parts(getattr(value, "__func__", None) or value.__wrapped__)
        elif type(value).__name__ == "constexpr":
            yield from self.parts(value.value)
        elif type(value).__name__ == "dtype" or type(value).__name__.endswith("Layout"):
            yield repr(value)
        elif _may_be_users_code(value):
            self._holders.append(value)

    def _function_parts(self, function: FunctionType, source: str | None) -> Iterator[str]:
        code = function.__code__
        is_lambda = code.co_name == "<lambda>"
        tree = _lambda(code, code.co_filename) if is_lambda else definition(function, source)
        self.names |= names_used(code)
        self.words.update(_literals((code, function.__defaults__)))
        if tree is None:
            yield from _bytecode(code)
            paths: list[tuple[str, ...]] = [(name,) for name in names_in(code)]
        else:
            yield repr(_syntax(tree))
            local = {*code.co_varnames, *code.co_cellvars}
            paths = [path for path in dotted_names(tree) if path[0] not in local]
        yield from self.parts(function.__defaults__)
        self._holders.append(function.__kwdefaults__)
        scope = scope_of(function)
        for root, *attributes in sorted(set(paths)):
            if root in scope:
                value = scope[root]
                while attributes and _is_users_module(value):
                    value = getattr(value, attributes.pop(0), None)
                yield from self.parts(value)


def _literals(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        yield from _literals((value.co_consts, value.co_varnames, value.co_names))
    elif isinstance(value, tuple | frozenset):
        for item in value:
            yield from _literals(item)


def _is_users_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and not is_library(value.__name__)


def _may_be_users_code(value: Any) -> bool:
    """Whether it is the user's code or object, or a container that could hold one."""
    if isinstance(value, dict | list | set | frozenset | SimpleNamespace | functools.partial):
        return True
    code = getattr(value, "__dict__", {}).get("fn", value)
    return not is_library(getattr(code, "__module__", "builtins"))


def definition(function: FunctionType, source: str | None) -> ast.FunctionDef | None:
    """The syntax of a `def`, less its decorators: editing a space is not editing the kernel."""
    if function.__name__ == "<lambda>":
        return None
    try:
        node = ast.parse(textwrap.dedent(source or inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    if not isinstance(node, ast.FunctionDef):
        return None
    node.decorator_list = []
    if ast.get_docstring(node) is not None:
        del node.body[0]
    return node


@functools.lru_cache(maxsize=4096)
def _lambda(code: CodeType, file: str) -> ast.AST | None:
    """A lambda's syntax, unless its line holds another with the same parameters."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return None
    found: list[ast.expr] = [
        node
        for node in nodes
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and tuple(arg.arg for arg in node.args.args) == code.co_varnames[: code.co_argcount]
    ]
    return found[0] if len(found) == 1 else None


def _syntax(node: Any) -> Any:
    """A tree without positions or empty fields, so that it is the same in every Python version."""
    if isinstance(node, list):
        return [_syntax(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _syntax(v)) for name, v in ast.iter_fields(node) if v not in (None, [])]
    return type(node).__name__, fields


def _bytecode(code: CodeType) -> Iterator[str]:
    yield code.co_code.hex() + repr((code.co_names, code.co_varnames))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bytecode(constant)
        elif isinstance(constant, frozenset):  # Its order changes from process to process.
            yield repr(sorted(map(repr, constant)))
        else:
            yield repr(constant)
