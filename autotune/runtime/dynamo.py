"""Tuned calls under `torch.compile`. Importing this loads Dynamo.

A call becomes one opaque operator, which chooses its config when it runs. So tracing never tunes,
and with a dynamic size each call still gets its own winner. There are three steps:

1. Dynamo traces `traced_call`, which turns the call into plain data. A kernel's grid function is
   evaluated there for every config.
2. On fake tensors, `_add_kernel` or `_add_function` finds what the call writes and returns, and
   adds the operator. For a function, that takes a dry run.
3. In the compiled graph, `_run_operator` rebuilds the arguments and dispatches as usual.
"""

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import triton.language as tl
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

from autotune.checking.tensors import allocation_of, kernel_access, record_launches, tensors_in
from autotune.device.backend import current_backend
from autotune.device.triton_api import Launch
from autotune.errors import TuningError, describe_error
from autotune.runtime.attributes import BY_SERIAL, Traceable
from autotune.space.values import Point
from autotune.tuning.call import BoundCall, bind
from autotune.tuning.probe import OnMeta
from autotune.tuning.rehearsal import Rehearsal, rehearse, start_configs_used

_CONFIGS_COMPARED = 24
"""How many of a function's configs are run dry, to see that their results have equal shapes."""
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def traced_call(tuned: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
    if not _is_portable((*args, *kwargs.values())):
        return between_graphs(tuned.dispatch, grid, *args, **kwargs)
    values = [_portable(value) for value in (*args, *kwargs.values())]
    if not tuned.is_kernel:
        return _add_function(tuned.serial, values, list(kwargs))
    axes: list[str] = []
    grids = [grid]
    if callable(grid):
        named = {**tuned.defaults, **dict(zip(tuned.arg_names, args, strict=False)), **kwargs}
        axes, grids = _all_grids(tuned, grid, named)
    extents = [size for sizes in grids for size in (*sizes, 1, 1)[:3]]
    return _add_kernel(tuned.serial, values, list(kwargs), axes, extents)


@torch.compiler.disable
def between_graphs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_portable(value: Any) -> bool:
    """Whether an argument can be carried through a graph."""
    if isinstance(value, tuple):
        return all(map(_is_portable, value))
    plain = (torch.Tensor, int, float, str, tl.dtype, torch.dtype)
    return value is None or isinstance(value, plain + _SYMBOLS)


def _portable(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_portable(item) for item in value]
    if isinstance(value, torch.dtype):
        return {"torch_dtype": str(value).removeprefix("torch.")}
    return {"dtype": value.name} if isinstance(value, tl.dtype) else value


def _arguments_from(
    values: Sequence[Any], keywords: Sequence[str], slots: Mapping[str, Sequence[Any]]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Undo `_portable`, and return the args and kwargs. The keywords' values come last."""
    split, whole = len(values) - len(keywords), _restored(values, slots)
    return whole[:split], dict(zip(keywords, whole[split:], strict=True))


def _restored(value: Any, slots: Mapping[str, Sequence[Any]]) -> Any:
    # As a closure this would refer to itself, and that cycle would keep a graph's buffers alive.
    match value:
        case [*items]:
            return tuple(_restored(item, slots) for item in items)
        case {"slot": slot, "index": index}:
            return slots[slot][index]
        case {"dtype": name}:
            return tl.dtype(name)
        case {"torch_dtype": name}:
            return getattr(torch, name)
    return value


def _all_grids(
    tuned: Traceable, grid: Callable[[Any], Any], named: Mapping[str, Any]
) -> tuple[list[str], list[Any]]:
    """Return the tuned parameters that a grid depends on, and the grid for each combination.

    The grid function closes over symbolic sizes, so it cannot be kept and called later.
    """
    axes: list[str] = []
    while True:
        asked = list(axes)
        grids = [
            grid(_GridArguments(tuned, {**named, **dict(zip(axes, values, strict=True))}, asked))
            for values in itertools.product(*[tuned.choices[axis] for axis in axes])
        ]
        if len(asked) == len(axes):
            return axes, grids
        axes = asked


class _GridArguments:
    """The `meta` of a grid function. It notes which tuned parameters are asked for."""

    def __init__(self, tuned: Traceable, values: Mapping[str, Any], asked: list[str]) -> None:
        self._tuned, self._values, self._asked = tuned, values, asked

    def __getitem__(self, name: str) -> Any:
        if name in self._tuned.heuristics:
            return self._tuned.heuristics[name](self)
        if name not in self._tuned.choices:
            return self._values[name]
        if name not in self._asked:
            self._asked.append(name)
        return self._values.get(name, self._tuned.choices[name][0])

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._tuned.arg_names else default


@torch.compiler.allow_in_graph
def _add_kernel(
    serial: str, values: list[Any], keywords: list[str], axes: list[str], extents: list[int]
) -> None:
    tuned = BY_SERIAL[serial]
    names = [*tuned.arg_names[: len(values) - len(keywords)], *keywords]
    # A symbolic size is a number too, and so is a tuned parameter.
    known = dict.fromkeys(tuned.arg_names, 0) | {
        name: value
        for name, value in zip(names, values, strict=True)
        if not isinstance(value, torch.SymInt)
    }
    _, written = kernel_access(tuned.tunable.kernel, known) or (known, known)
    is_written = [name in written or name in tuned.tunable.options.protected for name in names]
    _add_operator(tuned, values, keywords, is_written, axes=axes, extents=extents)


@torch.compiler.allow_in_graph
def _add_function(serial: str, values: list[Any], keywords: list[str]) -> Any:
    """Dynamo takes NotImplementedError as a graph break, and then calls this on real tensors."""
    tuned = BY_SERIAL[serial]
    if not any(map(is_fake, tree_leaves(values))):
        args, kwargs = _arguments_from(values, keywords, {})
        return between_graphs(tuned.dispatch, None, *args, **kwargs)
    try:
        return _add_function_operator(tuned, values, keywords)
    except Exception as error:
        cause = f"{tuned.tunable.name} cannot be one operator: {describe_error(error)}"
        raise NotImplementedError(cause) from None


def _add_function_operator(tuned: Traceable, values: list[Any], keywords: list[str]) -> Any:
    with _disable_current_modes():
        twins = tree_map(_without_data, values)
        only_read, returned = _dry_run(tuned, *_arguments_from(twins, keywords, {}))
    pairs = zip(tree_leaves(twins), tree_leaves(values), strict=True)
    given = {twin: value for twin, value in pairs if isinstance(twin, torch.Tensor)}
    leaves, structure = tree_flatten(returned)
    new = [index for index, leaf in enumerate(leaves) if leaf is not None and leaf not in given]
    _require_plain_results([leaves[index] for index in new], list(given))
    # A tensor that this config leaves alone may be another config's workspace.
    is_written = [bool(_allocations(twin) - only_read) for twin in twins]
    start = len(tuned.starts) - 1
    made = iter(_add_operator(tuned, values, keywords, is_written, results=new, start=start))
    return structure.unflatten(
        [next(made) if index in new else given.get(leaf) for index, leaf in enumerate(leaves)]
    )


def _without_data(value: Any) -> Any:
    """Return a meta tensor or a number, with the sizes of the call that is being traced."""
    if isinstance(value, _SYMBOLS):
        return value.node.hint
    if not isinstance(value, torch.Tensor):
        return value
    shape, stride = (list(map(_without_data, sizes)) for sizes in (value.shape, value.stride()))
    twin = torch.empty_strided(shape, stride, dtype=value.dtype, device="meta")
    return twin.requires_grad_(value.requires_grad)


def _require_plain_results(results: list[Any], given: list[torch.Tensor]) -> None:
    if not all(isinstance(result, torch.Tensor) for result in results):
        raise ValueError("it returns something other than tensors")
    if len(_allocations(results) - _allocations(given)) < len(results):
        raise ValueError("it returns a view of an argument or of another result")
    if any(tensor.grad_fn for tensor in results + given):
        raise ValueError("autograd follows its torch operations")


def _allocations(value: Any) -> set[int]:
    return set(map(allocation_of, tensors_in(value).values()))


def _dry_run(
    tuned: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[set[int], Any]:
    """Return the caller's allocations that a function only reads, and its start config's result.

    Raise if a nearby config returns other shapes.
    """
    bound = bind(tuned.tunable, tuned.tunable.call(args, kwargs), current_backend())
    domain, read, written = bound.domain, set[int](), set[int]()
    new_finder, rehearsals = functools.partial(_UseFinder, bound, read, written), []

    def run(point: Point) -> Any:
        launch = functools.partial(bound.launch, bound.candidate(point))
        with start_configs_used(bound.backend), _AsDevice(bound.backend.device):
            rehearsal, returned = rehearse(new_finder, launch)
        rehearsals.append(rehearsal)
        return returned

    tuned.starts.append(tuned.tunable.launcher(bound.candidate(domain.start), bound.call))
    if (returned := run(domain.start)) is not None:
        near = domain.allowed(domain.around(domain.start))
        for point in itertools.islice(near, _CONFIGS_COMPARED):
            other = returned
            with suppress(Exception):  # A config that cannot run never wins.
                other = run(point)
            if _layouts(other) != _layouts(returned):
                raise ValueError("the shapes of its results depend on its config")
    if any(rehearsal.keeps_tensors for rehearsal in rehearsals):
        raise ValueError("it keeps a tensor from one call to the next")
    return read - written, returned


def _layouts(returned: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda out: (out.shape, out.stride(), out.dtype), returned)


class _AsDevice(OnMeta):
    """Makes meta tensors claim to be on the GPU, which host code often asserts."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._is_cuda = device == "cuda"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda and args[0].is_meta:
            return self._is_cuda
        return super().__torch_function__(func, types, args, kwargs)


class _UseFinder(Rehearsal):
    def __init__(self, bound: BoundCall, read: set[int], written: set[int]) -> None:
        super().__init__(bound, fill=None)
        self.is_real, self._read, self._written = False, read, written

    def on_launch(self, launch: Launch) -> None:
        super().on_launch(launch)
        if (found := kernel_access(launch.kernel, launch.arguments)) is None:
            raise ValueError("it launches a kernel that may write anywhere")
        self._note_use(*([launch.arguments[name] for name in names] for names in found))

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if not self.touches_no_data(operator) and operator is not torch.ops.aten.lift_fresh.default:
            self._note_use(given, self.outputs(operator, given))
        return super().on_operation(operator, given, run)

    def _note_use(self, read: Any, written: Any) -> None:
        if not all(tensor.is_meta for tensor in self.callers([read, written])):
            raise ValueError("it uses a tensor that is not among its arguments")
        self._read |= _allocations(self.callers(read))
        self._written |= _allocations(self.callers(written))


def _add_operator(
    tuned: Traceable,
    values: Sequence[Any],
    keywords: Sequence[str],
    is_written: Sequence[bool],
    *,
    axes: Sequence[str] = (),
    extents: Sequence[int] = (),
    results: Sequence[int] = (),
    start: int | None = None,
) -> list[torch.Tensor]:
    """Split a call into what an operator takes: tensors, integers and a template for the rest.

    A kernel has three `extents` for each combination of its grid's `axes`. A function has the
    positions of its new tensors among its `results`, and a `start` that launches it.
    """
    slots: dict[str, list[Any]] = {"written": [], "read": [], "integers": list(extents)}

    def template(value: Any, writes: bool) -> Any:
        if isinstance(value, list | tuple):
            return [template(item, writes) for item in value]
        if isinstance(value, torch.SymBool | torch.SymFloat):
            return bool(value) if isinstance(value, torch.SymBool) else float(value)
        if not isinstance(value, torch.Tensor | torch.SymInt):
            return dict(value) if isinstance(value, dict) else value
        slot = "integers" if isinstance(value, torch.SymInt) else "written" if writes else "read"
        slots[slot].append(value)
        return {"slot": slot, "index": len(slots[slot]) - 1}

    arguments = list(map(template, values, is_written))
    plan = json.dumps([arguments, list(keywords), list(axes), list(results), start])
    with torch.no_grad():
        made = _operator(len(results), bool(slots["written"]))(tuned.serial, plan, *slots.values())
    return [tensor for tensor in tree_leaves(made) if tensor is not None]


@functools.cache
def _operator(results: int, writes: bool) -> Any:
    """Define an operator for each number of results, since one that writes cannot return a list.

    Inductor also fails on an operator that is declared to write and is given nothing to write to.
    """
    written = "Tensor(a!)[] written" if writes else "Tensor[] written"
    parameters = f"str serial, str plan, {written}, Tensor[] read, SymInt[] integers"
    operator = torch.library.custom_op(
        f"autotune::{'writing_' if writes else ''}call_with_{results}_results",
        _run_operator,
        mutates_args=["written"] if writes else [],
        schema=f"({parameters}) -> ({', '.join(['Tensor'] * results)})",
        tags=[torch.Tag.needs_exact_strides],
    )
    operator.register_fake(functools.partial(_run_operator, is_fake=True))
    return operator


def _run_operator(serial: str, plan: str, *operands: Sequence[Any], is_fake: bool = False) -> Any:
    tuned, (arguments, keywords, axes, results, start) = BY_SERIAL[serial], json.loads(plan)
    slots = dict(zip(("written", "read", "integers"), operands, strict=True))
    args, kwargs = _arguments_from(arguments, keywords, slots)
    if not is_fake:
        grid = functools.partial(_grid, tuned, axes, slots["integers"]) if tuned.is_kernel else None
        returned = tuned.dispatch(grid, *args, **kwargs)
    elif results:  # Only then, since running on symbolic sizes may make them specific.
        with record_launches(), start_configs_used(current_backend()):
            returned = tuned.starts[start](args, kwargs, None)
    else:
        return None
    made = [tree_leaves(returned)[position] for position in results]
    return tuple(made) if len(made) > 1 else next(iter(made), None)


def _grid(tuned: Traceable, axes: list[str], extents: Sequence[int], meta: Any) -> Sequence[int]:
    """Look a config's grid up among those that were traced."""
    index = 0
    for axis in axes:
        if meta[axis] not in tuned.choices[axis]:  # It is from `cache`, or a baseline function.
            raise TuningError(
                f"torch.compile could not foresee a grid of {tuned.tunable.name}; "
                f"add {axis}={meta[axis]} to its configs"
            )
        index = index * len(tuned.choices[axis]) + tuned.choices[axis].index(meta[axis])
    return tuple(extents[3 * index : 3 * index + 3])
