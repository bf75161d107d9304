"""A copy of a kernel's call that can be tuned later, when the caller's tensors have changed."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from autotune.checking.access import stays_within
from autotune.checking.arguments import is_constant, is_plain_tensor
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.tunable import Call


def can_copy(bound: BoundCall) -> bool:
    """Whether a launch depends on nothing but numbers, and plain tensors passed one by one."""
    tunable, call, options = bound.tunable, bound.call, bound.options
    if tunable.has_wrapper or options.pre_hook or options.post_hook or options.do_bench:
        return False
    plain = {name for name, value in call.named.items() if is_plain_tensor(value)}
    absent = {name for name, value in call.named.items() if value is None}
    return (
        all(name in plain or is_constant(value) for name, value in call.named.items())
        and not any(call.named[name].is_pinned() for name in plain)
        and stays_within(tunable.kernel, plain | absent)
    )


def bytes_to_copy(call: Call) -> int:
    storages = [tensor.untyped_storage() for tensor in call.tensors.values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def with_grids_recorded(bound: BoundCall) -> BoundCall:
    grid = bound.call.grid
    recording = _RecordedGrid(grid) if callable(grid) else tuple(map(int, grid))
    return replace(bound, call=replace(bound.call, grid=recording))


def copied(bound: BoundCall) -> BoundCall:
    """The copy has the original's aliases and strides, and only the grids recorded so far."""
    call = bound.call
    with torch.inference_mode(False):  # Or they could be written only in that mode.
        tensors = copy.deepcopy({name: each.detach() for name, each in call.tensors.items()})
    if isinstance(call.grid, _RecordedGrid):
        call.grid.stop_recording()
    return bound.with_arguments(tensors)


class _RecordedGrid:
    """A grid function reads its caller's variables, which change and which hold tensors."""

    def __init__(self, grid: Callable[[Mapping[str, Any]], Any]) -> None:
        self._grid: Callable[[Mapping[str, Any]], Any] | None = grid
        self._extents: dict[str, tuple[int, ...]] = {}

    def __call__(self, arguments: Mapping[str, Any]) -> tuple[int, ...]:
        key = repr([value for value in arguments.values() if not isinstance(value, torch.Tensor)])
        if self._grid is not None and key not in self._extents:
            self._extents[key] = tuple(map(int, self._grid(arguments)))
        return self._extents[key]

    def stop_recording(self) -> None:
        self._grid = None
