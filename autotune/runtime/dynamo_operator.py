"""The operator that stands for a tuned call in a compiled graph. Importing this loads Dynamo."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves

from autotune.backends.current import current_backend
from autotune.backends.triton_api import LAUNCH_RECEIVER
from autotune.runtime.traceable import BY_SERIAL, Traceable
from autotune.space.values import text_of
from autotune.tuning.dry_run import start_configs_used


def is_portable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_portable, value))
    plain = (torch.Tensor, int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)
    return value is None or isinstance(value, (*plain, tl.dtype, torch.dtype))


def portable(value: Any) -> Any:
    if isinstance(value, tuple):
        return [portable(item) for item in value]
    if isinstance(value, torch.dtype):
        return {"torch_dtype": str(value).removeprefix("torch.")}
    return {"dtype": value.name} if isinstance(value, tl.dtype) else value


def arguments_from(
    values: Sequence[Any], keywords: Sequence[str], slots: Mapping[str, Sequence[Any]]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Undoes `portable`. The last values are those of the keywords."""
    split, whole = len(values) - len(keywords), _restored(values, slots)
    return whole[:split], dict(zip(keywords, whole[split:], strict=True))


def _restored(item: Any, slots: Mapping[str, Sequence[Any]]) -> Any:
    """As a closure it would refer to itself, and that cycle would keep a graph's buffers alive."""
    match item:
        case [*items]:
            return tuple(_restored(each, slots) for each in items)
        case {"slot": slot, "index": index}:
            return slots[slot][index]
        case {"dtype": name}:
            return tl.dtype(name)
        case {"torch_dtype": name}:
            return getattr(torch, name)
    return item


def add_operator(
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

    arguments = [*map(template, values, is_written)]
    plan = json.dumps([arguments, list(keywords), list(axes), list(results), start])
    with torch.no_grad():
        made = _operator(len(results), bool(slots["written"]))(tuned.serial, plan, *slots.values())
    return [each for each in tree_leaves(made) if each is not None]


@functools.cache
def _operator(results: int, writes: bool) -> Any:
    """An operator that writes to tensors cannot return its results as a list.

    Inductor also fails on an operator that is declared to write and is given nothing to write to.
    """
    written = "Tensor(a!)[] written" if writes else "Tensor[] written"
    parameters = f"str serial, str plan, {written}, Tensor[] read, SymInt[] integers"
    operator = torch.library.custom_op(
        f"autotune::{'writing_' if writes else ''}call_with_{results}_results",
        _run,
        mutates_args=["written"] if writes else [],
        schema=f"({parameters}) -> ({', '.join(['Tensor'] * results)})",
        tags=[torch.Tag.needs_exact_strides],
    )
    operator.register_fake(functools.partial(_run, is_fake=True))
    return operator


def _run(serial: str, plan: str, *operands: Sequence[Any], is_fake: bool = False) -> Any:
    tuned, (arguments, keywords, axes, results, start) = BY_SERIAL[serial], json.loads(plan)
    slots = dict(zip(("written", "read", "integers"), operands, strict=True))
    args, kwargs = arguments_from(arguments, keywords, slots)
    if not is_fake:
        grid = _grid(serial, axes, slots["integers"]) if tuned.is_kernel else None
        returned = tuned.dispatch(grid, *args, **kwargs)
    elif results:  # Only then, since running on symbolic sizes may make them specific.
        with LAUNCH_RECEIVER.set(lambda launch: None), start_configs_used(current_backend()):
            returned = tuned.starts[start](args, kwargs, None)
    else:
        return None
    made = [tree_leaves(returned)[position] for position in results]
    return tuple(made) if len(made) > 1 else next(iter(made), None)


def _grid(serial: str, axes: Sequence[str], extents: Sequence[int]) -> Callable[[Any], Any]:
    def grid(meta: Mapping[str, Any]) -> Sequence[int]:
        index = 0
        for axis in axes:
            positions = _positions(serial, axis)
            index = index * len(positions) + positions[text_of(meta[axis])]
        return tuple(extents[3 * index : 3 * index + 3])

    return grid


@functools.cache
def _positions(serial: str, axis: str) -> dict[str, int]:
    return {text_of(value): index for index, value in enumerate(BY_SERIAL[serial].choices[axis])}
