"""One run of a call's host code, whose launches and torch operations write the trials' memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from autotune.backends.triton_api import LAUNCH_RECEIVER, Launch
from autotune.checking.access import access
from autotune.checking.addresses import LiveTensors
from autotune.checking.observer import Observer
from autotune.checking.trial_memory import TrialMemory
from autotune.search.bench import Outcome

Vet = Callable[[Launch], Outcome | None]
"""Says why a launch must not be made."""


class Refused(BaseException):
    """Unwinds a tuned function past its own handlers, from a launch that must not happen."""

    def __init__(self, failure: Outcome) -> None:
        self.failure = failure


class CopiesDropped(BaseException):
    """Unwinds a run that began on private copies, and has to begin again without them."""


class Redirecting(Observer):
    """Gives each launch and torch operation the private copies of the tensors that have one."""

    def __init__(self, memory: TrialMemory, fill: float | None = None) -> None:
        super().__init__(fill)
        self.memory = memory
        self.has_redirected = False
        self._pass_on = LAUNCH_RECEIVER.get() or Launch.run

    def on_launch(self, launch: Launch) -> Any:
        return self._pass_on(self.redirected(launch))

    def redirected(self, launch: Launch) -> Launch:
        kwargs = {name: self._redirect(value) for name, value in launch.kwargs.items()}
        return replace(launch, args=self._redirect(launch.args), kwargs=kwargs)

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        # A view of the caller's tensor stays one, and is redirected where it is used.
        if self.touches_no_data(operator) or torch.Tag.inplace_view in operator.tags:
            return run()
        moved = {name: self._redirect(value) for name, value in given.items()}
        pairs = zip(tree_leaves(moved), tree_leaves(given), strict=True)
        originals = {id(new): old for new, old in pairs}
        return tree_map_only(torch.Tensor, lambda made: originals.get(id(made), made), run(moved))

    def _redirect(self, value: Any) -> Any:
        moved = self.memory.redirect(value)
        self.has_redirected |= moved is not value
        return moved


class FirstRun(Redirecting):
    """Also notes what a config reads and writes, and protects each tensor before it is written."""

    def __init__(self, memory: TrialMemory, live: LiveTensors, vet: Vet) -> None:
        super().__init__(memory, fill=float("nan"))  # New memory may hold the last right answer.
        self._live, self._vet = live, vet
        self.read: list[torch.Tensor] = []
        self.written: list[torch.Tensor] = []
        self.launches: list[Launch] = []

    def on_launch(self, launch: Launch) -> Any:
        arguments = launch.arguments
        if found := access(launch.kernel, arguments):
            reads, writes = ([arguments[name] for name in names] for names in found)
        else:
            reads = writes = self._reached_by_address(launch)
        self._note(reads, writes)
        self.launches.append(launch := self.redirected(launch))
        if failure := self._vet(launch):
            raise Refused(failure)
        return launch.run()

    def _reached_by_address(self, launch: Launch) -> list[Any]:
        memory, had_copies = self.memory, bool(self.memory.copies)
        memory.stop_copying()
        if had_copies:
            raise CopiesDropped
        for name, tensor in self._live.addressed_by(launch.arguments).items():
            if self.callers(tensor) and not memory.names_of([tensor]):
                memory.named[name] = tensor
            self._note(tensor, tensor)
        return [launch.arguments, memory.named]

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if torch.Tag.inplace_view in operator.tags:
            for tensor in self.callers(self.outputs(operator, given)):
                self.memory.save_shape(tensor)
        elif not self.touches_no_data(operator):
            self._note(given, self.outputs(operator, given))
        return super().on_operation(operator, given, run)

    def _note(self, reads: Any, writes: Any) -> None:
        self.read += self.callers(reads)
        read = {tensor.untyped_storage().data_ptr() for tensor in self.read}
        for tensor in self.callers(writes):
            self.written.append(tensor)
            self.memory.save(tensor, is_read=tensor.untyped_storage().data_ptr() in read)
