"""Tuned kernels under `torch.compile`.

A launch becomes one opaque operator, which chooses its config when it runs. So tracing never
tunes, and with a dynamic size each call still gets its own winner. Importing this loads Dynamo.
"""

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton.language as tl

from autotune.checking.access import access
from autotune.runtime.traceable import BY_SERIAL, Traceable
from autotune.space.values import text_of


@torch.compiler.disable
def _between_graphs(dispatch: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
    return dispatch(grid, *args, **kwargs)


def traced_call(
    tuned: Traceable | None, dispatch: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any
) -> Any:
    """What Dynamo sees of a tuned call. A tuned function is not `Traceable`."""
    if tuned is None or not _is_portable((*args, *kwargs.values())):
        return _between_graphs(dispatch, args, kwargs, grid)
    axes: list[str] = []
    grids = [grid]
    if callable(grid):
        named = {**tuned.defaults, **dict(zip(tuned.arg_names, args, strict=False)), **kwargs}
        axes, grids = _grids(tuned, grid, named)
    extents = [size for each in grids for size in (*each, 1, 1)[:3]]
    values = [_portable(value) for value in (*args, *kwargs.values())]
    return _add_to_graph(tuned.serial, values, list(kwargs), axes, extents)


def _is_portable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_portable, value))
    plain = (torch.Tensor, int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)
    return value is None or isinstance(value, (*plain, tl.dtype))


def _portable(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_portable(item) for item in value]
    return {"dtype": value.name} if isinstance(value, tl.dtype) else value


class _Meta:
    """The argument of a grid function. It notes which tuned parameters are asked for."""

    def __init__(self, tuned: Traceable, values: Mapping[str, Any], asked: list[str]) -> None:
        self._tuned = tuned
        self._values = values
        self._asked = asked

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


def _grids(
    tuned: Traceable, grid: Callable[[Any], Any], named: Mapping[str, Any]
) -> tuple[list[str], list[Any]]:
    """The tuned parameters that a grid depends on, and the grid for each of their combinations.

    The function closes over symbolic sizes, so it cannot be kept and called later.
    """
    axes: list[str] = []
    while True:
        asked = list(axes)
        grids = [
            grid(_Meta(tuned, {**named, **dict(zip(axes, values, strict=True))}, asked))
            for values in itertools.product(*[tuned.choices[axis] for axis in axes])
        ]
        if len(asked) == len(axes):
            return axes, grids
        axes = asked


@torch.compiler.allow_in_graph
def _add_to_graph(
    serial: str, values: list[Any], keywords: list[str], axes: list[str], extents: list[int]
) -> None:
    """Split a launch into what an operator takes: tensors, integers and a template for the rest."""
    tuned = BY_SERIAL[serial]
    names = [*tuned.arg_names[: len(values) - len(keywords)], *keywords]
    # A symbolic size is a number too, and so is a tuned parameter.
    known = dict.fromkeys(tuned.arg_names, 0) | {
        name: value
        for name, value in zip(names, values, strict=True)
        if not isinstance(value, torch.SymInt)
    }
    writes = {
        *(access(tuned.tunable.kernel, known) or [known])[-1],
        *tuned.tunable.options.protected,
    }
    slots: dict[str, list[Any]] = {"written": [], "read": [], "integers": list(extents)}

    def template(value: Any, is_written: bool) -> Any:
        if isinstance(value, list | tuple):
            return [template(item, is_written) for item in value]
        if isinstance(value, torch.SymBool | torch.SymFloat):
            return bool(value) if isinstance(value, torch.SymBool) else float(value)
        if not isinstance(value, torch.Tensor | torch.SymInt):
            return dict(value) if isinstance(value, dict) else value
        slot = (
            "integers" if isinstance(value, torch.SymInt) else "written" if is_written else "read"
        )
        slots[slot].append(value)
        return {"slot": slot, "index": len(slots[slot]) - 1}

    arguments = [template(value, name in writes) for name, value in zip(names, values, strict=True)]
    _launch(serial, json.dumps([arguments, list(keywords), list(axes)]), *slots.values())


@torch.library.custom_op(
    "autotune::launch", mutates_args=["written"], tags=[torch.Tag.needs_exact_strides]
)
def _launch(
    serial: str,
    template: str,
    written: Sequence[torch.Tensor],
    read: Sequence[torch.Tensor],
    integers: Sequence[int],
) -> None:
    tuned = BY_SERIAL[serial]
    arguments, keywords, axes = json.loads(template)
    slots: dict[str, Sequence[Any]] = {"written": written, "read": read, "integers": integers}

    def fill(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(fill, item))
        is_slot = isinstance(item, dict) and "slot" in item
        return slots[item["slot"]][item["index"]] if is_slot else _constant(item)

    def grid(meta: Mapping[str, Any]) -> Sequence[int]:
        index = 0
        for axis in axes:
            positions = _positions(serial, axis)
            index = index * len(positions) + positions[text_of(meta[axis])]
        return tuple(integers[3 * index : 3 * index + 3])

    values = fill(arguments)
    split = len(values) - len(keywords)
    tuned.dispatch(grid, *values[:split], **dict(zip(keywords, values[split:], strict=True)))


@functools.cache
def _positions(serial: str, axis: str) -> dict[str, int]:
    return {text_of(value): index for index, value in enumerate(BY_SERIAL[serial].choices[axis])}


def _constant(item: Any) -> Any:
    return tl.dtype(item["dtype"]) if isinstance(item, dict) else item
