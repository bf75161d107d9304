"""Launching a compiled kernel again on other tensors, without a jit function's work on the host."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from triton import knobs
from triton.runtime import driver

from autotune.backends.triton_api import Launch

MOST_REMEMBERED = 512
"""Sets of addresses, for each launch that takes descriptors."""

DirectLaunch = Callable[[Sequence[torch.Tensor], int], None]
"""Takes the tensors and a stream."""


def current_device_and_stream() -> tuple[object, int]:
    active = driver.active
    device = active.get_current_device()
    return device, active.get_current_stream(device)


def is_profiling() -> bool:
    """Whether something listens to Triton's launches, which a direct launch would not tell."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def direct_launch(launch: Launch, compiled: Any, sources: Mapping[str, int]) -> DirectLaunch:
    """`sources` says which of the tensors each pointer or descriptor argument is to get."""
    template = [*launch.extent, None, compiled.function, compiled.packed_metadata, None, None, None]
    stream_at, pointers, descriptors = 3, [], []
    for name, value in launch.arguments.items():
        if name in sources and isinstance(value, torch.Tensor):
            pointers.append((len(template), sources[name]))
        elif name in sources:
            descriptors.append((len(template), sources[name], _without_base(value)))
        template.append(None if name in sources else value)

    # Triton asks the driver about each tensor that it is given, and takes an address on trust.
    on_gpu = all(getattr(each, "is_cuda", True) for each in launch.arguments.values())
    address_of: Callable[[Any], Any] = torch.Tensor.data_ptr if on_gpu else lambda tensor: tensor

    def with_pointers(tensors: Sequence[torch.Tensor], stream: int) -> None:
        values = template.copy()
        values[stream_at] = stream
        for at, source in pointers:
            values[at] = address_of(tensors[source])
        compiled.run(*values)

    if not descriptors:
        return with_pointers
    encode, used = _encoder(compiled) if on_gpu else None, sorted({*sources.values()})
    encoded: dict[tuple[int, ...], Callable[[], None]] = {}

    def with_descriptors(tensors: Sequence[torch.Tensor], stream: int) -> None:
        """Encoding them takes longer than the launch, and a model's addresses soon repeat."""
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


def _without_base(descriptor: Any) -> Any:
    blank = copy.copy(descriptor)
    blank.base = None
    return blank


def _encoder(compiled: Any) -> Callable[..., Callable[[], None]] | None:
    """Like a kernel's launcher, but it returns the call into C that it would have made.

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
    twin.launch = FunctionType(wrapper.__code__, wrapper.__globals__, closure=(*cells.values(),))

    def encode(*values: Any) -> Callable[[], None]:
        twin(*values)
        return calls.last  # type: ignore[no-any-return]

    return encode
