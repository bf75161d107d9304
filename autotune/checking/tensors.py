"""Finds the tensors of a call: where its arguments hold them, and which it reads and writes.

Each value inside an argument has a *path*, such as `state.sums[0]`, which names it in messages and
in the store.

Host code, the Python around the launches, is watched as it runs: an `Observer` is handed each of
its launches and torch operations. A kernel cannot be watched, so `kernel_access` follows its
pointers through its source. That answer holds for every config, and needs no compile. Whatever it
does not understand counts as both read and written, so a mistake costs a copy and never data.
"""

import ast
import builtins
import enum
import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.device.triton_api import LAUNCH_RECEIVER, Launch, ThreadOverride
from autotune.fingerprint import Names, definition, digest, is_library, members, scope_of

FP4, E8M0 = MX_DTYPES = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
"""The microscaling types of values and of scales. torch stores them but cannot compute on them."""
E8M0_NAN = 255

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def walk(
    value: Any, path: str = "", names: Names = frozenset(), words: Names | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield a value and everything inside it, each with its path.

    Only the attributes in `names` are followed. If `words` is given, any other dictionary key may
    be the caller's data, so the path shows only its digest.
    """
    return _walk(value, path, names, words, set())


def _walk(
    value: Any, path: str, names: Names, words: Names | None, seen: set[int]
) -> Iterator[tuple[str, Any]]:
    yield path, value
    if is_leaf(value) or id(value) in seen:
        return
    seen.add(id(value))
    is_container = isinstance(value, tuple | list | dict | set | frozenset)
    for key, member in members(value, names).items():
        is_shown = words is None or isinstance(key, int | enum.Enum) or key in words
        step = f"[{key if is_shown else digest(repr(key))[:8]}]" if is_container else f".{key}"
        yield from _walk(member, path + step, names, words, seen)
    if is_container:  # A container that is passed twice counts twice.
        seen.remove(id(value))


def is_leaf(value: Any) -> bool:
    """Return whether `walk` treats a value as a whole, and does not look inside it."""
    if isinstance(value, torch.Tensor | int | float | str | enum.Enum | None):
        return True
    is_library_value = type(value).__module__.startswith(("triton.", "numpy"))
    is_code = callable(value) and hasattr(value, "__name__")
    return is_library_value or is_code or isinstance(value, torch.dtype)


def is_plain_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def is_constant(value: Any) -> bool:
    """Return whether a value holds neither a tensor nor anything mutable."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return is_leaf(value) and tensor_of(value) is None


def tensor_of(value: Any) -> torch.Tensor | None:
    """Return the tensor that a value is, or that a descriptor or `triton.reinterpret` wraps."""
    if isinstance(value, torch.Tensor):
        return value
    base = getattr(value, "__dict__", {}).get("base")
    return base if isinstance(base, torch.Tensor) else None


def tensors_in(value: Any, path: str = "", names: Names = frozenset()) -> dict[str, torch.Tensor]:
    found = ((at, tensor_of(member)) for at, member in walk(value, path, names))
    return {at: tensor for at, tensor in found if tensor is not None}


def argument_of(path: str) -> str:
    """Return `xs` for `xs[0]`, and `state` for `state.total`."""
    return path.partition("[")[0].partition(".")[0]


class Span(NamedTuple):
    """The addresses from a tensor's first byte to just past its last."""

    start: int
    end: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Span":
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        elements = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
        return cls(tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size())

    def overlaps(self, other: "Span") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)


def allocation_of(tensor: torch.Tensor) -> int:
    """Return the address of the allocation that a tensor is a view of."""
    if tensor.is_meta:  # Every meta tensor is at address 0.
        return int(tensor.untyped_storage()._cdata)
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


def whole_allocation(tensor: torch.Tensor) -> torch.Tensor:
    """Return all the bytes of the allocation that a tensor is a view of."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def rebased(view: torch.Tensor, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return the view that lies in `target` as `view` lies in `source`, unknown to autograd."""
    offset = view.data_ptr() - source.data_ptr() + target.data_ptr() - allocation_of(target)
    place = offset // view.element_size(), view.shape, view.stride()
    return target.new_empty(0, dtype=view.dtype).set_(target.untyped_storage(), *place)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers, which can be copied and compared exactly whatever its dtype."""
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    # Some builds of torch cannot clone a strided tensor of an MX type.
    return bits(tensor).clone().view(tensor.dtype) if tensor.dtype in MX_DTYPES else tensor.clone()


def comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with zeros and NaN in the same places, in a dtype that torch computes on."""
    if tensor.dtype == FP4:
        return (tensor.view(torch.uint8) & 0x77).float()  # The mask drops both sign bits.
    if tensor.dtype == E8M0:  # This type has no zero, so its least scale counts as one.
        codes = tensor.view(torch.uint8)
        return codes.float().masked_fill_(codes == E8M0_NAN, torch.nan)
    return tensor.float() if tensor.element_size() == 1 and tensor.is_floating_point() else tensor


def layout_of(tensor: torch.Tensor) -> str:
    """Describe a tensor's dtype and the order of its dimensions in memory, but not its sizes."""
    strides = tensor.stride()
    axes = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    order = sorted(axes, key=lambda axis: -strides[axis])
    if order == axes:
        layout = "row-major"
    else:
        layout = "column-major" if tensor.ndim == 2 else "order " + ",".join(map(str, order))
    if order and strides[order[-1]] != 1 and 1 not in strides:
        layout += ", strided"
    return f"{str(tensor.dtype).removeprefix('torch.')} {tensor.ndim}D {layout}"


class LiveTensors:
    """Finds the tensors that a kernel, such as a grouped GEMM, is given only by their addresses."""

    @functools.cached_property
    def _spans(self) -> list[tuple[Span, torch.Tensor]]:
        """Every tensor that the garbage collector knows, the largest first."""
        spans = []
        for tensor in filter(is_plain_tensor, gc.get_objects()):
            if not tensor.is_meta:
                with suppress(RuntimeError):  # A sparse or a traced tensor has no address.
                    spans.append((Span.of(tensor), tensor))
        return sorted(spans, key=lambda pair: pair[0].start - pair[0].end)

    def addressed_by(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Return the tensors that integers point into, each named after one, as in `table[2]`."""
        found: dict[str, torch.Tensor] = {}
        tables = [table for name in arguments for table in _address_tables(name, arguments[name])]
        for path, addresses in tables:
            for span, tensor in self._spans:
                inside = (span.start <= addresses) & (addresses < span.end)
                if inside.any() and (name := f"{path}[{inside.argmax()}]") not in found:
                    if all(tensor is not other for other in found.values()):
                        tables += _address_tables(name, tensor)  # It may hold addresses too.
                    found[name] = tensor
        return found


def _address_tables(name: str, argument: Any) -> Iterator[tuple[str, np.ndarray]]:
    for path, value in walk(argument, name):
        if (tensor := tensor_of(value)) is not None and tensor.dtype in (torch.int64, torch.uint64):
            yield path, tensor.cpu().numpy().ravel()
        elif type(value) is int:
            yield path, np.array([value])


# Watching host code.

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


# Following a kernel's pointers.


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


@functools.lru_cache(maxsize=4096)
def _effects(function: Any, source: str | None, callers: tuple[Any, ...] = ()) -> "_Effects | None":
    """Return None for a function that has no source, or that calls itself."""
    if function in callers or (tree := definition(function, source)) is None:
        return None
    return _Effects(function, tree.body, (*callers, function))


class _Effects:
    """What a jit function does with its parameters.

    Its body is interpreted abstractly: each variable holds the origins of its value.
    """

    def __init__(self, function: Any, body: list[ast.stmt], callers: tuple[Any, ...]) -> None:
        self.reads, self.writes, self.returns = set[str](), set[str](), set[str]()
        self.addresses: set[_Origins] = set()
        """The origins of the address of each plain store or atomic."""
        self._scope = vars(builtins) | scope_of(function)
        self._callers = callers
        parameters = inspect.signature(function).parameters
        self._variables = {name: frozenset([name]) for name in parameters}
        self._block(body)
        del self._scope  # This object is cached, and must not keep a global tensor alive.

    def _block(self, statements: Iterable[ast.stmt]) -> None:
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
                self._block(body)
                taken, self._variables = self._variables, before
                self._block(orelse)
                self._merge(taken)
            case ast.For(target, steps, body):
                self._loop([ast.Assign([target], steps), *body])
            case ast.While(test, body):
                self._loop([ast.Expr(test), *body])
            case ast.With(_, body):
                self._block(body)
            case ast.Return():
                self.returns |= self._value(node)
            case ast.Expr() | ast.Assert() | ast.Pass() | ast.AnnAssign():
                self._value(node)
            case _:
                self._escape(self._value(node))

    def _loop(self, body: list[ast.stmt]) -> None:
        before = None
        while before != self._variables:
            before = dict(self._variables)
            self._block(body)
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
            self.addresses.add(address)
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
            self.reads |= address
        elif _UPDATES.search(name):
            self._escape(everything)
        elif _WRITES.search(name):
            self.writes |= address
        else:
            return everything
        return _NOTHING

    def _apply(self, callee: "_Effects", passed: Mapping[str, _Origins]) -> _Origins:
        """Add a callee's effects, translated from its parameters to this function's."""

        def ours(names: Iterable[str]) -> _Origins:
            return _NOTHING.union(*(passed.get(name, _NOTHING) for name in names))

        self.reads |= ours(callee.reads)
        self.writes |= ours(callee.writes)
        self.addresses |= set(map(ours, callee.addresses))
        return ours(callee.returns)

    def _escape(self, origins: _Origins) -> _Origins:
        """Assume the worst of values that reach code which is not understood."""
        self.reads |= origins
        self.writes |= origins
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
