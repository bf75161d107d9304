"""Finding the launches that write beside the views that they are given."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from autotune.backends.triton_api import Launch
from autotune.checking.arguments import tensor_of, tensors_in
from autotune.checking.tensors import allocation_of, bits, view_like, whole_allocation

MAX_COPIED_BYTES = 2**30
_FILL = 0xA5


def overrun_allocations(
    launch: Launch,
    reads: Collection[str],
    writes: Collection[str],
    views: Sequence[torch.Tensor],
    has_room: Callable[[int], bool],
) -> list[torch.Tensor]:
    """The allocations of `views` that a launch would write outside those views.

    It is tried on copies. In the real memory, its writes could not be told from another thread's.
    """
    covered = {allocation_of(view) for view in views if _covers_allocation(view)}
    whole = {a: whole_allocation(v) for v in views if (a := allocation_of(v)) not in covered}
    if not whole:
        return []
    written = {name: tensors_in(launch.arguments[name]).values() for name in writes}
    memories = {allocation_of(t): whole_allocation(t) for each in written.values() for t in each}
    if (size := sum(map(len, memories.values()))) > MAX_COPIED_BYTES or not has_room(3 * size):
        return []
    if any(memory.is_pinned() for memory in memories.values()):  # A GPU could not reach a copy.
        return []
    read = {allocation_of(t) for name in written if name in reads for t in written[name]}
    # A fill also shows the writes that happen to repeat what the memory holds, such as zeros.
    copies = {a: m.clone() if a in read else torch.full_like(m, _FILL) for a, m in memories.items()}
    before = {address: copies[address].clone() for address in whole}

    def redirected(name: str, value: Any) -> Any:
        return _on_copies(value, copies) if name in writes else value

    args = tuple(map(redirected, launch.kernel.arg_names, launch.args))
    replace(launch, args=args, kwargs={n: redirected(n, v) for n, v in launch.kwargs.items()}).run()
    for view in (view for view in views if allocation_of(view) in whole):
        for memory in (before, copies):
            bits(view_like(view, memory[allocation_of(view)])).fill_(0)
    return [memory for a, memory in whole.items() if not torch.equal(copies[a], before[a])]


def _covers_allocation(view: torch.Tensor) -> bool:
    return view.nbytes == view.untyped_storage().nbytes() and 0 not in view.stride()


def _on_copies(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(_on_copies(item, copies) for item in value)
    if (tensor := tensor_of(value)) is None:
        return value
    moved = view_like(tensor, copies[allocation_of(tensor)])
    if value is tensor:
        return moved
    (wrapper := copy.copy(value)).base = moved
    return wrapper
