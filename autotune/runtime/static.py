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
from autotune.checking.arguments import is_constant, is_plain_tensor, tensor_of, tensors_in
from autotune.checking.observer import Observer
from autotune.tuning.tunable import Call, Launcher


@dataclass(frozen=True)
class _Recording:
    """Tensors are numbered: first the call's arguments, then what the function allocates."""

    allocations: list[Callable[[], torch.Tensor]]
    launches: list[DirectLaunch]
    returned: int | None


def recorded(launch: Launcher, call: Call) -> Launcher:
    """Launches as `launch` does, for calls that differ from `call` only in their addresses."""
    if not all(is_plain_tensor(each) or is_constant(each) for each in call.named.values()):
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
            host_code = partial(launch, args, kwargs, grid)
            result, recordings[device] = _Recorder(tensors).record(host_code)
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
        returned = self._number_of(result) if torch.is_tensor(result) else None
        # Under a dispatch mode, a new tensor reaches its caller as another Python object.
        made = None if returned is None else self._tensors[returned]
        is_known = made is not None and made.is_set_to(result) and made.dtype == result.dtype
        if not self._is_repeatable or not (result is None or is_known):
            return result, None
        return result, _Recording(self._allocations, self._launches, returned)

    def _number_of(self, value: Any) -> int | None:
        """Of the tensor that begins where this one does, if there is one."""
        if (tensor := tensor_of(value)) is None:
            return None
        starts = [each.data_ptr() if torch.is_tensor(each) else None for each in self._tensors]
        return starts.index(tensor.data_ptr()) if tensor.data_ptr() in starts else None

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
        given = {name: value for name, value in launch.arguments.items() if tensors_in(value)}
        sources = {name: at for name in given if (at := self._number_of(given[name])) is not None}
        if sources.keys() != given.keys() or launch.kernel.pre_run_hooks:
            self._is_repeatable = False
        else:
            self._launches.append(direct_launch(launch, compiled, sources))
        return compiled
