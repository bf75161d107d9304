"""Digests of a function's code and of all that it calls, blind to comments and line numbers.

A stored result names its kernel by such a digest, so editing the kernel, or a helper or constant
that it uses, makes it be tuned again. Libraries are settled by their versions and are not read.
Users' stores hold these digests, so the texts that `_CodeReader` yields must never change.

Reading the code also shows which names it uses. `members` then tells what that code could read
from an object, which is how tensors are found inside arguments.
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


def digest(data: Any) -> str:
    """Return a short, stable name for JSON data."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def fingerprint(value: Any) -> str:
    """Return the digest of a function, a jit function or any wrapper that holds one as `.fn`."""
    return digest(list(_CodeReader().parts(value)))


class CodeSummary(NamedTuple):
    digest: str
    names: Names
    """Every name that the code uses."""
    words: Names
    """Every string and name that is written out in it."""
    caches: list[Any]
    """The functions under `lru_cache` that it reaches."""
    definitions: list[ast.AST]
    """The syntax tree of each of the user's functions that it reaches."""

    @property
    def source_digest(self) -> str:
        """A digest that leaves out the values of constants, which may differ from GPU to GPU."""
        return digest(sorted(repr(_syntax(tree)) for tree in self.definitions))


def deep_fingerprint(value: Any) -> CodeSummary:
    """Like `fingerprint`, but also read any code that is reached through containers and objects.

    A container may gain code as a program runs, so call this only once for a value.
    """
    reader = _CodeReader()
    parts = [*reader.parts(value), *reader.held_code()]
    names, words = frozenset(reader.names), frozenset(reader.words)
    return CodeSummary(digest(parts), names, words, reader.caches, reader.definitions)


def words_in(value: Any) -> set[str]:
    """Return the words in the code that a value reaches, and in that code's constants."""
    reader = _CodeReader()
    return {*re.findall(r"\w+", " ".join([*reader.parts(value), *reader.held_code()]))}


def own_fingerprint(function: Any) -> str:
    """Return a digest of a function's own bytecode, whatever its captured variables hold."""
    code = getattr(function, "__code__", None)
    return digest(code and [*_bytecode(code)])


def is_library(module: str | None) -> bool:
    """Return whether a module's code is settled by a version, rather than edited by the user."""
    name = module or ""
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("autotune.kernels")


class _CodeReader:
    """Turns a value, and all the code that it reaches, into the texts that are digested."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.words: set[str] = set()
        self.caches: list[Any] = []
        self.definitions: list[ast.AST] = []
        self._seen: dict[int, Any] = {}
        self._holders: list[Any] = []
        """The containers and objects that were met, in which `held_code` looks for more code."""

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
        """Yield the code in the holders. All else there is state, such as a cache or a tensor."""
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
            if hasattr(value, "cache_clear"):
                self.caches.append(value)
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
        self.names |= _names_used(code)
        self.words.update(_literals((code, function.__defaults__)))
        if tree is None:
            yield from _bytecode(code)
            paths: list[tuple[str, ...]] = [(name,) for name in _names_in(code)]
        else:
            self.definitions.append(tree)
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
    """Return whether a value is the user's code or object, or a container that could hold one."""
    if isinstance(value, dict | list | set | frozenset | SimpleNamespace | functools.partial):
        return True
    code = getattr(value, "__dict__", {}).get("fn", value)
    return not is_library(getattr(code, "__module__", "builtins"))


def scope_of(function: FunctionType) -> dict[str, Any]:
    """Return the globals and captured variables that a function can see."""
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            scope[name] = cell.cell_contents
    return scope


def dotted_names(tree: ast.AST) -> Iterator[tuple[str, ...]]:
    """Yield every `name` and `name.attribute...` that a syntax tree reads."""
    for node in ast.walk(tree):
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield (node.id, *attributes)


def definition(function: FunctionType, source: str | None) -> ast.FunctionDef | None:
    """Parse a `def`, less its decorators, since editing a space is not editing the kernel."""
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
    """Parse a lambda, unless its line holds another with the same parameters."""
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
    """Drop a tree's positions and empty fields, so that every Python version gives the same."""
    if isinstance(node, list):
        return [_syntax(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
    return type(node).__name__, [(name, _syntax(value)) for name, value in fields]


def _bytecode(code: CodeType) -> Iterator[str]:
    yield code.co_code.hex() + repr((code.co_names, code.co_varnames))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bytecode(constant)
        elif isinstance(constant, frozenset):  # Its order changes from process to process.
            yield repr(sorted(map(repr, constant)))
        else:
            yield repr(constant)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)


def _names_used(code: CodeType) -> set[str]:
    """Return the names in some code, and the strings that it may pass to `getattr`."""
    texts = {constant for constant in code.co_consts if isinstance(constant, str)}
    return _names_in(code) | (texts if "getattr" in code.co_names else set())


def members(value: Any, names: Names) -> dict[Any, Any]:
    """Return a container's items, or an object's attributes among `names`. No property is run."""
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
    """Return the named methods and properties of a user's class, and those that they name."""
    return _class_members(owner, names)[2]


@functools.lru_cache(maxsize=1024)
def _class_members(
    owner: type, names: Names
) -> tuple[Names, Collection[str], dict[str, FunctionType]]:
    """Return `names` with those that the methods use, the slots and constants, and the methods."""
    data: list[str] = []
    functions: dict[str, FunctionType] = {}
    for name in sorted(names):
        member = inspect.getattr_static(owner, name, None)
        is_data = isinstance(member, MemberDescriptorType) or not hasattr(type(member), "__get__")
        wrapped = (getattr(member, field, None) for field in ("fget", "__func__", "func"))
        if isinstance(function := next(filter(None, wrapped), member), FunctionType):
            if not is_library(function.__module__):
                functions[name] = function
        elif is_data and member is not None and not name.startswith("__"):
            data.append(name)
    more = names.union(*(_names_used(function.__code__) for function in functions.values()))
    return (names, data, functions) if more == names else _class_members(owner, more)
