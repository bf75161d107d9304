"""The caller's side of the sandbox: each launch is tried there before it is let through here."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle
from queue import Empty, SimpleQueue
from typing import Any

import torch

from autotune import settings
from autotune.errors import one_line, warn
from autotune.programs import cause_in
from autotune.runtime.access import access
from autotune.runtime.compiler import triton_api
from autotune.runtime.compiler.binary import Failure
from autotune.runtime.compiler.shipping import ship
from autotune.runtime.processes import SANDBOX_SERVER, own_environment
from autotune.runtime.sandbox.staging import CHUNK_BYTES, Staging
from autotune.runtime.sandbox.worker import REST, REST_SECONDS, WAKE, Request, Storage
from autotune.runtime.tensors import tensors_in
from autotune.runtime.trace import bind_launch, rehearsal

MAX_COPIED_BYTES = 8 * 2**30


class _Stopped(BaseException):
    """Unwinds a tuned function past its own handlers, from a launch that must not happen."""


class _Unavailable(Exception):
    """The sandbox cannot try a launch, through no fault of the config."""


class _Worker:
    def __init__(self) -> None:
        self.setting = _setting()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.pipe, theirs = Pipe()
        self.holds: set[int] = set()
        self.idle_since = 0.0
        with theirs, tempfile.TemporaryFile(buffering=0) as shared:
            shared.write(bytes(CHUNK_BYTES))
            self.staging = Staging(shared.fileno(), self.pipe)
            control = SANDBOX_SERVER.connection()
            control.send(self.setting[1:])
            for each in (theirs, self.log, shared):
                send_handle(control, each.fileno(), 0)

    def rest(self) -> None:
        """Have it drop its copies, and wait a little for another race."""
        self.holds.clear()
        self.idle_since = time.monotonic()
        with suppress(OSError):
            self.pipe.send(REST)

    def wake(self) -> bool:
        """Whether it is still there, and is what a new worker would be."""
        if self.setting == _setting() and time.monotonic() - self.idle_since < REST_SECONDS / 2:
            with suppress(OSError):
                self.pipe.send(WAKE)
                return True
        self.close()
        return False

    def last_words(self) -> str | None:
        self.log.seek(0)
        return cause_in(self.log.read().decode(errors="replace"))

    def close(self) -> None:
        self.pipe.close()
        self.log.close()


def _setting() -> tuple[int, int, dict[str, str]]:
    return os.getpid(), torch.cuda.current_device(), own_environment()


_resting: SimpleQueue[_Worker] = SimpleQueue()
"""Races often come in a row, and a new GPU context takes seconds."""


def _hire() -> _Worker:
    with suppress(Empty):
        while not (worker := _resting.get_nowait()).wake():
            pass
        return worker
    return _Worker()


class Sandbox:
    def __init__(self) -> None:
        self._worker: _Worker | None = _hire()  # It starts up while the first batch compiles.

    def close(self) -> None:
        if self._worker is not None:
            self._worker.rest()
            _resting.put(self._worker)
            self._worker = None

    def _dismiss(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def vet(self, run: Callable[[], object], unchanging: set[int]) -> Failure | None:
        """Run host code, stopping at the first launch that fails on copies of its real arguments.

        The allocations at the `unchanging` addresses are sent only once.
        """

        def receive(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
            try:
                if self._worker and (failure := self._try(kernel, grid, args, kwargs, unchanging)):
                    raise _Stopped(failure)
            except _Unavailable as error:
                self._dismiss()
                warn(f"{kernel.__name__} is tuned without isolation: {error}")
            except (Exception, KeyboardInterrupt):
                self._dismiss()  # An exchange may have been cut short.
                raise
            return triton_api.launch(kernel, grid, args, kwargs)

        try:
            with rehearsal(), triton_api.launches_diverted(receive):
                run()
        except _Stopped as stopped:
            failure: Failure = stopped.args[0]
            return failure
        return None

    def _try(
        self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: Any, unchanging: set[int]
    ) -> Failure | None:
        arguments, extent = bind_launch(kernel, grid, args, kwargs)
        reads = access(kernel, arguments)[0]
        read = {_address(t) for name in reads for _, t in tensors_in(arguments[name])}
        tensors = {_address(tensor): tensor for _, tensor in tensors_in(arguments)}
        if sum(each.untyped_storage().nbytes() for each in tensors.values()) > MAX_COPIED_BYTES:
            raise _Unavailable(f"its tensors take more than {MAX_COPIED_BYTES // 2**30} GB")
        source = triton_api.specialise(kernel, args, kwargs)
        if source is None or not all(tensor.is_cuda for tensor in tensors.values()):
            raise _Unavailable("this launch cannot be rebuilt in another process")
        try:
            launch = ship((source, extent, list(arguments.values())), _as_view)
        except Exception as error:
            raise _Unavailable(one_line(error)) from error
        for _ in range(2):  # A time-out or a kill from outside may be bad luck.
            failure, may_be_bad_luck = self._attempt(launch, tensors, read, unchanging)
            if failure is not None:  # Its context, or its copies, are spoilt.
                self._dismiss()
                self._worker = _Worker()
            if not may_be_bad_luck:
                break
        return failure

    def _attempt(
        self, launch: bytes, tensors: dict[int, torch.Tensor], read: set[int], unchanging: set[int]
    ) -> tuple[Failure | None, bool]:
        worker, seconds = self._worker, settings.launch_seconds()
        assert worker is not None
        memories = {address: _memory(tensor) for address, tensor in tensors.items()}
        sent = {address for address in read - (worker.holds & unchanging) if len(memories[address])}
        kept = unchanging & read
        storages = [Storage(a, len(memory), a in sent, a in kept) for a, memory in memories.items()]
        try:
            worker.pipe.send(Request(launch, storages, seconds))
            for storage in storages:
                if storage.has_contents:
                    worker.staging.send(memories[storage.address])
            worker.holds |= kept
            worker.pipe.recv()
        except (EOFError, OSError):
            raise _Unavailable(worker.last_words() or "its worker did not start") from None
        started = time.monotonic()
        try:
            return worker.pipe.recv(), False
        except (EOFError, OSError):
            if cause := worker.last_words():
                return Failure("aborted", cause), False
            if time.monotonic() - started < 0.9 * seconds:
                return Failure("aborted", "the process that launched it was killed"), True
            limit = f"{seconds:g} s (AUTOTUNE_LAUNCH_SECONDS)"
            return Failure("timeout", f"one launch took more than {limit}"), True


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _as_view(value: object) -> tuple[Any, ...] | None:
    if not isinstance(value, torch.Tensor):
        return None
    return _address(value), value.dtype, value.storage_offset(), tuple(value.shape), value.stride()
