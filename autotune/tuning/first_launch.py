"""A config's first launch, during which all that it writes is saved just before it is written."""

from collections.abc import Callable
from typing import Any

import torch

from autotune.backends.triton_api import Launch
from autotune.checking.access import access
from autotune.checking.observer import Observer
from autotune.checking.overruns import overrun_allocations
from autotune.checking.saved_tensors import SavedTensors
from autotune.search.bench import Outcome
from autotune.tuning.bound_call import BoundCall


class Refused(BaseException):
    """Unwinds a tuned function past its own handlers, from a launch that must not happen."""

    def __init__(self, failure: Outcome) -> None:
        self.failure = failure


class FirstLaunch(Observer):
    def __init__(
        self, bound: BoundCall, saved: SavedTensors, vet: Callable[[Launch], Outcome | None]
    ) -> None:
        """`vet` says why a launch must not be made."""
        super().__init__(fill=float("nan"))  # New memory tends to hold the last right answer.
        self._bound, self._saved, self._vet = bound, saved, vet
        self.read: list[torch.Tensor] = []
        self.written: list[torch.Tensor] = []
        self.overruns = False

    def on_launch(self, launch: Launch) -> Any:
        arguments = launch.arguments
        if found := access(launch.kernel, arguments):
            reads, writes = found
            self.read += self.callers([arguments[name] for name in reads])
            views = self._save(self.callers([arguments[name] for name in writes]))
        else:  # It may reach any of the call's tensors, through a table of addresses.
            self.read += (reached := self.callers([arguments, self._bound.call.tensors]))
            self._save(reached)
        if failure := self._vet(launch):
            raise Refused(failure)
        if found:
            has_room = self._bound.backend.has_room
            for memory in overrun_allocations(launch, reads, writes, views, has_room):
                self._saved.save_unnamed(memory)
                self.overruns = True
        return launch.run()

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        written = self.callers(self.outputs(operator, given))
        if torch.Tag.inplace_view in operator.tags:
            for tensor in written:
                self._saved.save_shape(tensor)
        elif not self.touches_no_data(operator):
            self.read += self.callers(given)
            self._save(written)
        return run()

    def _save(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        self.written += tensors
        return [view for tensor in tensors for view in self._saved.save(tensor)]
