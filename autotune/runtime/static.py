"""The hits of a `static` function: its host code runs once, and its launches are then repeated.

The first call makes a `_Recording`, which notes each allocation and launch. Later calls make
the same allocations, and launch the compiled kernels directly on the new tensors. That skips the
function's code, and the work that a jit function does on the host.
"""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from triton import knobs
from triton.runtime import driver

from autotune.checking.tensors import Observer, is_constant, is_plain_tensor, tensor_of, tensors_in
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch
from autotune.tuning.tunable import Call, Launcher

MOST_REMEMBERED = 512
"""How many sets of addresses are kept encoded, for each launch that takes descriptors."""

DirectLaunch = Callable[[Sequence[torch.Tensor], int], None]
"""Takes the tensors and a stream."""


def recorded(launch: Launcher, call: Call) -> Launcher:
    """Return a faster `launch`, for calls that differ from `call` only in their addresses."""
    if not all(is_plain_tensor(value) or is_constant(value) for value in call.arguments.values()):
        return launch
    keywords, receiver = tuple(call.kwargs), LAUNCH_RECEIVER.get
    recordings: dict[object, _Recording | None] = {}

    def launch_as_recorded(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
        if receiver() is not None or _is_profiling():
            return launch(args, kwargs, grid)
        active = driver.active
        device = active.get_current_device()
        tensors: list[Any] = [*args, *map(kwargs.get, keywords)]
        if (recording := recordings.get(device)) is None:
            if device in recordings or _share_addresses(tensors):
                return launch(args, kwargs, grid)
            recording = _Recording(tensors)
            result = recording.record(partial(launch, args, kwargs, grid))
            recordings[device] = recording if recording.is_repeatable else None
            return result
        for allocate in recording.allocations:
            tensors.append(allocate())
        stream = active.get_current_stream(device)
        for repeat in recording.launches:
            repeat(tensors, stream)
        return None if recording.returned is None else tensors[recording.returned]

    return launch_as_recorded


def _is_profiling() -> bool:
    """Whether something listens to Triton's launches, and so would miss a direct one."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def _share_addresses(values: list[Any]) -> bool:
    """If two tensors do, a recording could not tell which of them a launch is given."""
    addresses = [value.data_ptr() for value in values if isinstance(value, torch.Tensor)]
    return len(set(addresses)) < len(addresses)


class _Recording(Observer):
    """Tensors are numbered: first the call's arguments, then what the function allocates."""

    def __init__(self, arguments: list[Any]) -> None:
        super().__init__(fill=None)
        self._tensors = list(arguments)
        self.allocations: list[Callable[[], torch.Tensor]] = []
        self.launches: list[DirectLaunch] = []
        self.is_repeatable = True
        """Whether the function only allocates, views and launches."""

    def record(self, host_code: Callable[[], Any]) -> Any:
        result = self.run(host_code)
        self.returned = self._number_of(result) if torch.is_tensor(result) else None
        # Under a dispatch mode, a new tensor reaches its caller as another Python object.
        made = None if self.returned is None else self._tensors[self.returned]
        is_known = made is not None and made.is_set_to(result) and made.dtype == result.dtype
        self.is_repeatable &= result is None or is_known
        self._tensors.clear()  # The recording must not keep them alive.
        return result

    def _number_of(self, value: Any) -> int | None:
        """Return the number of the tensor that begins where this one does, if there is one."""
        if (tensor := tensor_of(value)) is None:
            return None
        starts = [known.data_ptr() if torch.is_tensor(known) else None for known in self._tensors]
        return starts.index(tensor.data_ptr()) if tensor.data_ptr() in starts else None

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        made = run()
        if not self.touches_no_data(operator) or given.get("pin_memory"):
            self.is_repeatable = False
        elif not operator.is_view:
            self._tensors.append(made)
            options = {"dtype": made.dtype, "device": made.device}
            self.allocations.append(
                partial(torch.empty_strided, made.shape, made.stride(), **options)
            )
        return made

    def on_launch(self, launch: Launch) -> Any:
        compiled = launch.run()
        given = {name: value for name, value in launch.arguments.items() if tensors_in(value)}
        sources = {name: at for name in given if (at := self._number_of(given[name])) is not None}
        if sources.keys() != given.keys() or launch.kernel.pre_run_hooks:
            self.is_repeatable = False
        else:
            self.launches.append(_direct_launch(launch, compiled, sources))
        return compiled


def _direct_launch(launch: Launch, compiled: Any, sources: Mapping[str, int]) -> DirectLaunch:
    """Return a launch's repetition. `sources` numbers each pointer's or descriptor's tensor."""
    template = [*launch.extent, None, compiled.function, compiled.packed_metadata, None, None, None]
    stream_at, pointers, descriptors = 3, [], []
    for name, value in launch.arguments.items():
        if name in sources and isinstance(value, torch.Tensor):
            pointers.append((len(template), sources[name]))
        elif name in sources:
            blank = copy.copy(value)
            blank.base = None  # The recording must not keep the tensor alive.
            descriptors.append((len(template), sources[name], blank))
        template.append(None if name in sources else value)

    # Triton asks the driver about each tensor that it is given, and takes an address on trust.
    on_gpu = all(getattr(value, "is_cuda", True) for value in launch.arguments.values())
    address_of: Callable[[Any], Any] = torch.Tensor.data_ptr if on_gpu else lambda tensor: tensor

    def with_pointers(tensors: Sequence[torch.Tensor], stream: int) -> None:
        values = template.copy()
        values[stream_at] = stream
        for at, source in pointers:
            values[at] = address_of(tensors[source])
        compiled.run(*values)

    if not descriptors:
        return with_pointers
    encode, used = _encoder(compiled) if on_gpu else None, sorted(set(sources.values()))
    encoded: dict[tuple[int, ...], Callable[[], None]] = {}

    def with_descriptors(tensors: Sequence[torch.Tensor], stream: int) -> None:
        """Encoding descriptors takes longer than the launch, and addresses soon repeat."""
        key = stream, *[tensors[source].data_ptr() for source in used]
        if (ready := encoded.get(key)) is None:
            values = template.copy()
            values[stream_at] = stream
            for at, source in pointers:
                values[at] = address_of(tensors[source])
            for at, source, blank in descriptors:
                values[at] = descriptor = object.__new__(type(blank))
                descriptor.__dict__ = vars(blank) | {"base": tensors[source]}
            if encode is None:
                return compiled.run(*values)  # type: ignore[no-any-return]
            if len(encoded) >= MOST_REMEMBERED:
                encoded.clear()
            ready = encoded[key] = encode(*values)
        return ready()

    return with_descriptors


def _encoder(compiled: Any) -> Callable[..., Callable[[], None]] | None:
    """Return a copy of a kernel's launcher that gives its call into C back, and does not make it.

    Triton has no interface for that, so the copy's closure gets another C function. The result is
    None unless that call holds only addresses, and the launcher is built as in Triton 3.6 to 3.9.
    """
    metadata, wrapper = compiled.metadata, getattr(compiled.run, "launch", None)
    names = wrapper.__code__.co_freevars if isinstance(wrapper, FunctionType) else ()
    is_stateful = (getattr(metadata, f"{kind}_scratch_size", 1) for kind in ("global", "profile"))
    if "launcher" not in names or any(is_stateful) or not metadata.tensordesc_meta:
        return None
    assert isinstance(wrapper, FunctionType) and wrapper.__closure__
    cells = dict(zip(names, wrapper.__closure__, strict=True))
    in_c, twin, calls = cells["launcher"].cell_contents, copy.copy(compiled.run), threading.local()
    cells["launcher"] = CellType(lambda *values: setattr(calls, "last", partial(in_c, *values)))
    twin.launch = FunctionType(wrapper.__code__, wrapper.__globals__, closure=tuple(cells.values()))

    def encode(*values: Any) -> Callable[[], None]:
        twin(*values)
        return calls.last  # type: ignore[no-any-return]

    return encode
