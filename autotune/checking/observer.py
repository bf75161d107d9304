"""Finds out which tensors a call reads and writes.

Host code, the Python around the launches, is watched as it runs: an `Observer` is handed each of
its launches and torch operations. A kernel cannot be watched, so `kernel_access` follows its
pointers through its source. That answer holds for every config, and needs no compile. Whatever it
does not understand counts as both read and written, so a mistake costs a needless copy and never
data.
"""

import ast
import builtins
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.checking.tensors import MX_DTYPES, allocation_of, bits, tensors_in
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch, ThreadOverride
from autotune.fingerprint import definition, is_library, scope_of

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

_EVAL_FRAME = "torch._dynamo.eval_frame"
_RUNS_EAGERLY: ThreadOverride = ThreadOverride(
    lambda: sys.modules[_EVAL_FRAME],
    "_callback_from_stance",
    lambda original: lambda callback: None if _RUNS_EAGERLY.get() else original(callback),
)
"""This is `torch.compiler.set_stance("force_eager")` for one thread. Compiled code would write
memory unseen, and Dynamo gives up for good on a function that it first meets under an observer."""


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect this thread's kernel launches in a list, and run none of them."""
    launches: list[Launch] = []
    with LAUNCH_RECEIVER.set(launches.append):
        yield launches


class Observer(TorchDispatchMode):
    """Runs host code, and lets a subclass decide what becomes of each launch and operation."""

    def __init__(self, fill: float | None) -> None:
        """Unless `fill` is None, `torch.empty` is filled with it, or with zeros for integers."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._fill = fill
        self._allocated: set[int] = set()

    def on_launch(self, launch: Launch) -> Any:
        raise NotImplementedError

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        """Return the result of a torch operation whose arguments are `given` by name.

        `run()` carries the operation out, and `run(other)` does so with other arguments.
        """
        raise NotImplementedError

    def run(self, host_code: Callable[[], Any]) -> Any:
        # On a GPU, a backward pass would launch from another thread, which has no receiver.
        in_this_thread = torch.autograd.set_multithreading_enabled(False)
        eagerly = _RUNS_EAGERLY.set(_EVAL_FRAME in sys.modules or None)
        with in_this_thread, eagerly, LAUNCH_RECEIVER.set(self.on_launch), self:
            return host_code()

    def callers(self, value: Any) -> list[torch.Tensor]:
        """Return the caller's tensors in a value, which are all that this run did not allocate."""
        tensors = tensors_in(value).values()
        return [tensor for tensor in tensors if allocation_of(tensor) not in self._allocated]

    @staticmethod
    def outputs(operator: Any, given: dict[str, Any]) -> list[Any]:
        """Return the arguments that an operator writes to."""
        aliased = (formal for formal in operator._schema.arguments if formal.alias_info)
        return [given.get(formal.name) for formal in aliased if formal.alias_info.is_write]

    @staticmethod
    def touches_no_data(operator: Any) -> bool:
        return bool(operator.is_view) or operator.overloadpacket.__name__ in _ALLOCATORS

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation spends seconds on importing Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if LAUNCH_RECEIVER.get() != self.on_launch:  # This is our own work, or a nested search's.
            return func(*args, **kwargs)
        positional = [formal.name for formal in func._schema.arguments[: len(args)]]
        given = dict(zip(positional, args, strict=True)) | kwargs

        def run(values: Mapping[str, Any] = given) -> Any:
            return func(*map(values.get, positional), **{name: values[name] for name in kwargs})

        name = func.overloadpacket.__name__
        # `torch.tensor` hands its new memory to `lift_fresh` as an argument.
        old = set() if name == "lift_fresh" else set(map(allocation_of, tensors_in(given).values()))
        result = self.on_operation(func, given, run)
        self._allocated |= set(map(allocation_of, tensors_in(result).values())) - old
        if name in _ALLOCATORS and self._fill is not None:
            if result.dtype in MX_DTYPES:  # All ones are NaN in e8m0, and -6 in e2m1.
                bits(result).fill_(-1 if self._fill else 0)
            else:
                result.fill_(self._fill if result.is_floating_point() else 0)
        return result


class Access(NamedTuple):
    """The names of the arguments that a launch may read, and of those that it may write."""

    reads: set[str]
    writes: set[str]


def kernel_access(kernel: Any, arguments: Mapping[str, Any]) -> Access | None:
    """Return what a launch may read and write, or None if it may write any memory at all."""
    effects = _effects(kernel.fn, getattr(kernel, "src", None))
    numbers = {name for name, value in arguments.items() if _is_no_pointer(value)}
    # An address that comes from no pointer was loaded from a table, and could be anyone's.
    if effects is None or any(origins <= numbers for origins in effects.addresses):
        return None
    return Access(effects.reads, effects.writes)


def _is_no_pointer(value: Any) -> bool:
    """None counts as a pointer, since it may stand for an absent one."""
    if isinstance(value, tuple):
        return all(map(_is_no_pointer, value))
    return isinstance(value, int | float | str | tl.constexpr | tl.dtype)


_Origins = frozenset[str]
"""The parameters that a value may have been computed from."""

_NOTHING: _Origins = frozenset()
_METADATA = {"dtype", "type", "shape", "numel", "block_shape", "block_type", "layout"}
_METHODS = {*dir(tl.tensor), *dir(tl.tensor_descriptor)}

# Triton's and Gluon's builtins are known by their names, so that new ones are covered too.
_READS = re.compile(r"load|gather|global_to")
_WRITES = re.compile(r"store|scatter")
_UPDATES = re.compile(r"atomic|async|asm|extern|specialize")


@dataclass
class _Effects:
    """What a jit function does with its parameters."""

    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    returns: set[str] = field(default_factory=set)
    addresses: set[_Origins] = field(default_factory=set)
    """The origins of the address of each plain store or atomic."""


@functools.lru_cache(maxsize=4096)
def _effects(function: Any, source: str | None, callers: tuple[Any, ...] = ()) -> _Effects | None:
    """Return None for a function that has no source, or that calls itself."""
    tree = definition(function, source)
    if tree is None or function in callers:
        return None
    analysis = _PointerAnalysis(function, (*callers, function))
    analysis.block(tree.body)
    return analysis.effects


class _PointerAnalysis:
    """Interprets a function abstractly: each variable holds the origins of its value."""

    def __init__(self, function: Any, callers: tuple[Any, ...]) -> None:
        self.effects = _Effects()
        self._scope = vars(builtins) | scope_of(function)
        self._callers = callers
        parameters = inspect.signature(function).parameters
        self._variables = {name: frozenset([name]) for name in parameters}

    def block(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for target, origins in zip(targets, list(map(self._value, values)), strict=True):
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

    def _merge(self, other: Mapping[str, _Origins]) -> None:
        for name, origins in other.items():
            self._variables[name] = self._variables.get(name, _NOTHING) | origins

    def _assign(self, target: ast.expr, origins: _Origins) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = origins
        else:
            names = (node.id for node in ast.walk(target) if isinstance(node, ast.Name))
            self._merge(dict.fromkeys(names, origins))

    def _value(self, node: ast.AST) -> _Origins:
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, _NOTHING)
        if isinstance(node, ast.Call):
            return self._call(node)
        for generator in getattr(node, "generators", ()):
            self._assign(generator.target, self._value(generator.iter))
        origins = _NOTHING.union(*map(self._value, ast.iter_child_nodes(node)))
        is_metadata = isinstance(node, ast.Attribute) and node.attr in _METADATA
        return _NOTHING if is_metadata or isinstance(node, ast.Compare) else origins

    def _call(self, node: ast.Call) -> _Origins:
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
        has_star = any(isinstance(argument, ast.Starred) for argument in node.args)
        if inspect.isfunction(function) and not has_star:
            effects = _effects(function, getattr(callee, "src", None), self._callers)
            names = list(inspect.signature(function).parameters)
            if effects is not None and function.__code__.co_argcount == len(names):
                return self._apply(effects, dict(zip(names, positional, strict=False)) | keywords)
        return self._escape(everything)

    def _resolve(self, node: ast.expr) -> Any:
        """Return the global or the module's attribute that an expression names, if it names one."""
        if isinstance(node, ast.Name) and node.id not in self._variables:
            return self._scope.get(node.id)
        if isinstance(node, ast.Attribute):
            owner = self._resolve(node.value)
            return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
        return None

    def _builtin(self, name: str, address: _Origins, everything: _Origins) -> _Origins:
        if _READS.search(name):
            self.effects.reads |= address
        elif _UPDATES.search(name):
            self._escape(everything)
        elif _WRITES.search(name):
            self.effects.writes |= address
        else:
            return everything
        return _NOTHING

    def _apply(self, callee: _Effects, passed: Mapping[str, _Origins]) -> _Origins:
        """Add a callee's effects, translated from its parameters to this function's."""

        def ours(names: Iterable[str]) -> _Origins:
            return _NOTHING.union(*(passed.get(name, _NOTHING) for name in names))

        self.effects.reads |= ours(callee.reads)
        self.effects.writes |= ours(callee.writes)
        self.effects.addresses |= set(map(ours, callee.addresses))
        return ours(callee.returns)

    def _escape(self, origins: _Origins) -> _Origins:
        """Assume the worst of values that reach code which is not understood."""
        self.effects.reads |= origins
        self.effects.writes |= origins
        return origins


def _partitions(node: ast.Call) -> list[ast.Call]:
    """Return the calls that Gluon's `warp_specialize` makes, if its list spells them all out."""
    match node:
        case ast.Call(ast.Attribute(attr="warp_specialize"), [ast.List(partitions), *_]):
            calls = []
            for partition in partitions:
                match partition:
                    case ast.Tuple([function, ast.Tuple(arguments)]):
                        calls.append(ast.Call(function, arguments, []))
            return calls if len(calls) == len(partitions) else []
    return []
