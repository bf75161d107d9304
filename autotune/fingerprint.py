"""A digest of a function's code and of what it calls, blind to comments and line numbers."""

import ast
import functools
import hashlib
import inspect
import json
import linecache
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "triton", "autotune"}


def digest(data: Any) -> str:
    """A short, stable name for JSON data."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def fingerprint(subject: Any) -> str:
    """The digest of a function, a jit function or any wrapper that holds one as `.fn`."""
    return digest(list(_parts(subject, set())))


def is_library(module: str | None) -> bool:
    """Whether a module's code is settled by a version number rather than edited by the user."""
    name = module or ""
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("autotune.kernels")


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


def _parts(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, bool | int | float | str | None):
        yield repr(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _parts(item, seen)
    elif id(value) not in seen and not isinstance(value, ModuleType):
        seen.add(id(value))
        yield from _object_parts(value, seen)


def _object_parts(value: Any, seen: set[int]) -> Iterator[str]:
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, FunctionType | type) and is_library(value.__module__):
        yield value.__qualname__
    elif isinstance(value, FunctionType):
        yield from _function_parts(value, None, seen)
    elif isinstance(value, type):
        for member in attributes.values():
            if callable(member):
                yield from _parts(member, seen)
    elif isinstance(value, functools.partial):
        yield from _parts((value.func, value.args, tuple(value.keywords.items())), seen)
    elif "fn" in attributes:
        # A jit function keeps the source that it was defined with; the file may have moved on.
        source = getattr(value, "src", None)
        if isinstance(source, str) and not is_library(value.fn.__module__):
            yield from _function_parts(value.fn, source, seen)
        else:
            yield from _parts(value.fn, seen)
        yield from _parts(tuple(attributes.get("values", {}).items()), seen)  # Heuristics.
        yield from _parts(tuple(attributes.get("do_not_specialize", ())), seen)
    elif inspect.ismethod(value) or "__wrapped__" in attributes:
        yield from _parts(getattr(value, "__func__", None) or value.__wrapped__, seen)
    elif type(value).__name__ == "constexpr":
        yield from _parts(value.value, seen)
    elif type(value).__name__ == "dtype" or type(value).__name__.endswith("Layout"):
        yield repr(value)
    # Anything else is mutable state, such as a cache or a tensor, and no part of the code.


def _function_parts(function: FunctionType, source: str | None, seen: set[int]) -> Iterator[str]:
    code = function.__code__
    tree = (
        _lambda(code, code.co_filename)
        if code.co_name == "<lambda>"
        else definition(function, source)
    )
    if tree is None:
        yield from _bytecode(code)
        names: list[tuple[str, ...]] = [(name,) for name in _names_in(code)]
    else:
        yield repr(_syntax(tree))
        local = {*code.co_varnames, *code.co_cellvars}
        names = [path for path in dotted_names(tree) if path[0] not in local]
    yield from _parts(function.__defaults__, seen)
    scope = scope_of(function)
    for root, *attributes in sorted(set(names)):
        if root in scope:
            value = scope[root]
            while attributes and isinstance(value, ModuleType) and not is_library(value.__name__):
                value = getattr(value, attributes.pop(0), None)
            yield from _parts(value, seen)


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


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
