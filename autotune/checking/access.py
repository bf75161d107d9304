"""Which arguments a kernel reads and writes, by following its pointers through its source.

The answer holds for every config, and needs no compile. Whatever is not understood counts as
both read and written, so an error costs a needless copy and never data.
"""

import ast
import builtins
import functools
import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import triton.language as tl

from autotune.fingerprint import definition, is_library, scope_of

Origins = frozenset[str]
"""The parameters that a value may have been computed from."""

_NOTHING: Origins = frozenset()
_METADATA = {"dtype", "type", "shape", "numel", "block_shape", "block_type", "layout"}
_METHODS = {*dir(tl.tensor), *dir(tl.tensor_descriptor)}

_READS = re.compile(r"load|gather|global_to")
_WRITES = re.compile(r"store|scatter")
_UPDATES = re.compile(r"atomic|async|asm|extern|specialize")


@dataclass
class _Effects:
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    addresses: set[Origins] = field(default_factory=set)
    """The origins of the address of each plain store or atomic."""
    returns: set[str] = field(default_factory=set)


def access(kernel: Any, arguments: Mapping[str, Any]) -> tuple[set[str], set[str]] | None:
    """The names of the arguments that a launch may read and may write, or None if any memory."""
    effects = _effects(kernel.fn, getattr(kernel, "src", None))
    numbers = {name for name, value in arguments.items() if _is_number(value)}
    # An address that comes from no pointer was loaded from a table, and could be anyone's.
    if effects is None or any(origins <= numbers for origins in effects.addresses):
        return None
    return effects.reads, effects.writes


def _is_number(value: Any) -> bool:
    """Or anything else that cannot be a pointer. None may stand for an absent one."""
    if isinstance(value, tuple):
        return all(map(_is_number, value))
    return isinstance(value, int | float | str | tl.constexpr | tl.dtype)


@functools.lru_cache(maxsize=4096)
def _effects(function: Any, source: str | None, callers: tuple[Any, ...] = ()) -> _Effects | None:
    tree = definition(function, source)
    if tree is None or function in callers:
        return None
    walk = _Walk(function, (*callers, function))
    walk.block(tree.body)
    return walk.effects


def _partitions(node: ast.Call) -> list[ast.Call]:
    """The calls that Gluon's `warp_specialize` makes, if they are written out in its first list."""
    match node:
        case ast.Call(ast.Attribute(attr="warp_specialize"), [ast.List(listed), *_]):
            calls = []
            for each in listed:
                match each:
                    case ast.Tuple([function, ast.Tuple(arguments)]):
                        calls.append(ast.Call(function, arguments, []))
            return calls if len(calls) == len(listed) else []
    return []


class _Walk:
    """Runs a function abstractly: each variable holds the origins of its value."""

    def __init__(self, function: Any, callers: tuple[Any, ...]) -> None:
        self.effects = _Effects()
        self._scope = vars(builtins) | scope_of(function)
        self._callers = callers
        self._variables = {n: frozenset([n]) for n in inspect.signature(function).parameters}

    def block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for target, origins in zip(targets, [*map(self._value, values)], strict=True):
                    self._assign(target, origins)
            case ast.Assign(targets, value):
                origins = self._value(value)
                for target in targets:
                    self._assign(target, origins)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._value(value))
            case ast.AugAssign(target, _, value):
                self._assign(target, self._value(target) | self._value(value))
            case ast.If(test, body, orelse):
                self._value(test)
                before = dict(self._variables)
                self.block(body)
                taken, self._variables = self._variables, before
                self.block(orelse)
                self._merge(taken)
            case ast.For(target, steps, body):
                self._loop([ast.Assign([target], steps), *body])
            case ast.While(test, body):
                self._loop([ast.Expr(test), *body])
            case ast.With(_, body):
                self.block(body)
            case ast.Return():
                self.effects.returns |= self._value(node)
            case ast.Expr() | ast.Assert() | ast.Pass() | ast.AnnAssign():
                self._value(node)
            case _:
                self._escape(self._value(node))

    def _loop(self, body: list[ast.stmt]) -> None:
        before = None
        while before != self._variables:
            before = dict(self._variables)
            self.block(body)
            self._merge(before)

    def _merge(self, other: Mapping[str, Origins]) -> None:
        for name, origins in other.items():
            self._variables[name] = self._variables.get(name, _NOTHING) | origins

    def _assign(self, target: ast.expr, origins: Origins) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = origins
        else:
            self._merge({n.id: origins for n in ast.walk(target) if isinstance(n, ast.Name)})

    def _value(self, node: ast.AST) -> Origins:
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, _NOTHING)
        if isinstance(node, ast.Call):
            return self._call(node)
        for generator in getattr(node, "generators", ()):
            self._assign(generator.target, self._value(generator.iter))
        origins = _NOTHING.union(*map(self._value, ast.iter_child_nodes(node)))
        is_metadata = isinstance(node, ast.Attribute) and node.attr in _METADATA
        return _NOTHING if is_metadata or isinstance(node, ast.Compare) else origins

    def _call(self, node: ast.Call) -> Origins:
        if partitions := _partitions(node):
            return _NOTHING.union(*map(self._call, partitions))
        positional = [self._value(argument) for argument in node.args]
        keywords = {keyword.arg or "": self._value(keyword.value) for keyword in node.keywords}
        callee, receiver = self._resolve(node.func), self._value(node.func)
        everything = receiver.union(*positional, *keywords.values())
        function = getattr(callee, "fn", callee)
        if callee is len:
            return _NOTHING
        if callee is None and isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS:
            return self._builtin(node.func.attr, receiver, everything)
        if callee is not None and is_library(getattr(function, "__module__", None)):
            name = getattr(function, "__name__", "")
            if name != "store" and not name.startswith("atomic_"):
                return self._builtin(name, everything, everything)
            address = positional[0] if positional else keywords.get("pointer", everything)
            self.effects.addresses.add(address)
            return self._builtin(name, address, address)
        if inspect.isfunction(function) and not any(isinstance(a, ast.Starred) for a in node.args):
            effects = _effects(function, getattr(callee, "src", None), self._callers)
            names = list(inspect.signature(function).parameters)
            if effects is not None and function.__code__.co_argcount == len(names):
                return self._apply(effects, dict(zip(names, positional, strict=False)) | keywords)
        return self._escape(everything)

    def _resolve(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and node.id not in self._variables:
            return self._scope.get(node.id)
        if isinstance(node, ast.Attribute):
            owner = self._resolve(node.value)
            return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
        return None

    def _builtin(self, name: str, address: Origins, everything: Origins) -> Origins:
        if _READS.search(name):
            self.effects.reads |= address
        elif _UPDATES.search(name):
            self._escape(everything)
        elif _WRITES.search(name):
            self.effects.writes |= address
        else:
            return everything
        return _NOTHING

    def _apply(self, callee: _Effects, passed: Mapping[str, Origins]) -> Origins:
        def ours(names: Iterable[str]) -> Origins:
            return _NOTHING.union(*(passed.get(name, _NOTHING) for name in names))

        self.effects.reads |= ours(callee.reads)
        self.effects.writes |= ours(callee.writes)
        self.effects.addresses |= set(map(ours, callee.addresses))
        return ours(callee.returns)

    def _escape(self, origins: Origins) -> Origins:
        self.effects.reads |= origins
        self.effects.writes |= origins
        return origins
