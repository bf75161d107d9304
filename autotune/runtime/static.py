"""The hits of a `static` function: its host code runs once, and its launches are then repeated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from autotune.backends.direct_launch import (
    DirectLaunch,
    current_device_and_stream,
    direct_launch,
    is_profiling,
)
from autotune.backends.triton_api import LAUNCH_RECEIVER, Launch
from autotune.checking.arguments import is_leaf, tensor_of, tensors_in
from autotune.checking.observer import Observer
from autotune.tuning.tunable import Call, Launcher

_PLAIN = torch.Tensor, torch.nn.Parameter


@dataclass(frozen=True)
class _Recording:
    """Tensors are numbered: first the call's arguments, then what the function allocates."""

    allocations: list[Callable[[], torch.Tensor]]
    launches: list[DirectLaunch]
    returned: int | None


def recorded(launch: Launcher, call: Call) -> Launcher:
    """Launches as `launch` does, for calls that differ from `call` only in their addresses."""
    if not all(
        type(v) in _PLAIN or (is_leaf(v) and tensor_of(v) is None) for v in call.named.values()
    ):
        return launch
    keywords, receiver = tuple(call.kwargs), LAUNCH_RECEIVER.get
    recordings: dict[object, _Recording | None] = {}

    def launch_as_recorded(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
        if receiver() is not None or is_profiling():
            return launch(args, kwargs, grid)
        device, stream = current_device_and_stream()
        tensors: list[Any] = [*args, *map(kwargs.get, keywords)]
        if (recording := recordings.get(device)) is None:
            if device in recordings or _share_addresses(tensors):
                return launch(args, kwargs, grid)
            result, recordings[device] = _Recorder(tensors).record(
                partial(launch, args, kwargs, grid)
            )
            return result
        for allocate in recording.allocations:
            tensors.append(allocate())
        for repeat in recording.launches:
            repeat(tensors, stream)
        return None if recording.returned is None else tensors[recording.returned]

    return launch_as_recorded


def _share_addresses(values: list[Any]) -> bool:
    """Then a recording could not tell which of them a launch is given."""
    addresses = [value.data_ptr() for value in values if isinstance(value, torch.Tensor)]
    return len({*addresses}) < len(addresses)


class _Recorder(Observer):
    def __init__(self, arguments: list[Any]) -> None:
        super().__init__(fill=None)
        self._tensors = list(arguments)
        self._allocations: list[Callable[[], torch.Tensor]] = []
        self._launches: list[DirectLaunch] = []
        self._is_repeatable = True

    def record(self, host_code: Callable[[], Any]) -> tuple[Any, _Recording | None]:
        """The function's result, and a recording if it only allocates, views and launches."""
        result = self.run(host_code)
        returned = next((at for at, each in enumerate(self._tensors) if each is result), None)
        if not self._is_repeatable or not (result is None or returned is not None):
            return result, None
        return result, _Recording(self._allocations, self._launches, returned)

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        made = run()
        if not self.touches_no_data(operator) or given.get("pin_memory"):
            self._is_repeatable = False
        elif not operator.is_view:
            self._tensors.append(made)
            options = {"dtype": made.dtype, "device": made.device}
            self._allocations.append(
                partial(torch.empty_strided, made.shape, made.stride(), **options)
            )
        return made

    def on_launch(self, launch: Launch) -> Any:
        compiled = launch.run()
        places = {
            t.data_ptr(): at for at, t in enumerate(self._tensors) if isinstance(t, torch.Tensor)
        }
        given = {name: tensor_of(v) for name, v in launch.arguments.items() if tensors_in(v)}
        sources = {
            n: places[t.data_ptr()]
            for n, t in given.items()
            if t is not None and t.data_ptr() in places
        }
        # The interpreter compiles nothing, and a view may begin within its tensor.
        if compiled is None or launch.kernel.pre_run_hooks or sources.keys() != given.keys():
            self._is_repeatable = False
        else:
            self._launches.append(direct_launch(launch, compiled, sources))
        return compiled
