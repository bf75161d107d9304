"""Trying launches in the sandbox, where an illegal access or an endless kernel does no harm."""

from collections.abc import Collection

from autotune.backends import pickling
from autotune.backends.backend import Backend
from autotune.backends.helpers import SANDBOX_SERVER
from autotune.backends.triton_api import Launch
from autotune.checking.access import access
from autotune.checking.arguments import tensors_in
from autotune.checking.tensors import allocation_of, whole_allocation
from autotune.errors import one_line, warn
from autotune.search.bench import Outcome
from autotune.workers.sandbox import Sandbox, Unavailable, as_view

_idle: list[Sandbox] = []
"""Searches often come in a row, and a new GPU context takes seconds."""


class Isolation:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        while _idle and not _idle[-1].wake(backend):
            _idle.pop()
        self._sandbox: Sandbox | None = _idle.pop() if _idle else Sandbox(SANDBOX_SERVER, backend)

    def close(self) -> None:
        if self._sandbox is not None:
            self._sandbox.rest()
            _idle.append(self._sandbox)

    def vet(self, launch: Launch, unchanging: Collection[int]) -> Outcome | None:
        """Why a launch must not be made. The `unchanging` allocations are sent only once."""
        if self._sandbox is None:
            return None
        arguments = launch.arguments
        reads = (access(launch.kernel, arguments) or [arguments])[0]
        read = tensors_in([arguments[name] for name in reads]).values()
        memories = {allocation_of(t): whole_allocation(t) for t in tensors_in(arguments).values()}
        try:
            if any(memory.device.type != self._backend.device for memory in memories.values()):
                raise Unavailable("it has tensors on another device")
            pickled = self._pickled(launch)
            return self._sandbox.try_launch(
                pickled, memories, {*map(allocation_of, read)}, unchanging
            )
        except Unavailable as error:
            self._sandbox.stop()
            self._sandbox = None
            warn(f"{launch.kernel.__name__} is tuned without isolation: {error}")
            return None

    def _pickled(self, launch: Launch) -> bytes:
        if (load := self._backend.loader_for(launch)) is None:
            raise Unavailable("this launch cannot be rebuilt in another process")
        try:
            return pickling.dumps((load, list(launch.arguments.values())), as_view)
        except Exception as error:
            raise Unavailable(one_line(error)) from error
