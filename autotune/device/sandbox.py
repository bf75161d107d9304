"""The caller's side of the sandbox: a launch is tried there before it is made here.

The process that tries launches on private copies of their tensors.
"""

import io
import mmap
import os
import pickle
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, ClassVar, Protocol
from weakref import WeakValueDictionary

import torch

from autotune import settings
from autotune.device.compile import dumps
from autotune.device.fork_server import (
    SANDBOX_SERVER,
    ForkServer,
    WorkerExit,
    WorkOrder,
    child_environment,
)
from autotune.device.triton_api import Launch
from autotune.errors import one_line
from autotune.search.bench import Outcome

CHUNK_BYTES = 16 * 2**20
"""Tensors cross through one shared buffer of this size, which is much quicker than a socket."""
IDLE_SECONDS = 10
"""How long a worker keeps its GPU context between searches."""

_MARGIN_BYTES = 2**20
_MARGIN_FILL = 0xA5


class Device(Protocol):
    """What the sandbox needs of a backend."""

    device: ClassVar[str]

    def attach(self) -> None: ...
    def loader_for(self, launch: Launch) -> Callable[[], Any] | None: ...
    def fatal_error(self) -> str | None: ...


@dataclass(frozen=True)
class Allocation:
    """One of the caller's, of which the worker makes a copy."""

    address: int
    size: int
    has_contents: bool
    """Whether its bytes follow the request. They do not if they are unread, or already sent."""
    is_kept: bool


@dataclass(frozen=True)
class Request:
    launch: bytes
    """A function that loads the kernel, and its arguments, with tensors as views of allocations."""
    allocations: list[Allocation]


def shared_buffer(file: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(file, CHUNK_BYTES), dtype=torch.uint8)


def serve(backend: Device, client: Connection) -> None:
    """A set ends a search, and names the copies to keep. The next begins with any message."""
    backend.attach()
    _is_intact(_with_margins(0, backend.device))  # Slow the first time, while the caller compiles.
    buffer = shared_buffer(recv_handle(client))
    kept: dict[int, torch.Tensor] = {}
    while True:
        while isinstance(request := client.recv(), Request):
            client.send(_launch(request, backend, client, buffer, kept))
        kept = {address: kept[address] for address in request}
        torch.cuda.empty_cache()
        if not client.poll(IDLE_SECONDS):
            return
        client.recv()


def _launch(
    request: Request,
    backend: Device,
    client: Connection,
    buffer: torch.Tensor,
    kept: dict[int, torch.Tensor],
) -> Outcome | None:
    copies = {}
    for each in request.allocations:
        known = kept[each.address] if each.is_kept and not each.has_contents else None
        memory = _with_margins(each.size, backend.device) if known is None else known
        copies[each.address] = memory
        if each.is_kept:
            kept[each.address] = memory
        if each.has_contents:
            for chunk in memory[_MARGIN_BYTES:-_MARGIN_BYTES].split(CHUNK_BYTES):
                client.recv()
                chunk.copy_(buffer[: len(chunk)])
                client.send("emptied")
    load, arguments = _Unpickler(request.launch, copies).load()
    run = load()
    client.send("started")  # A worker that dies sooner says nothing about the config.
    try:
        run(*arguments)
        error = backend.fatal_error()
    except Exception as raised:
        error = one_line(raised)
    if error is not None:
        return Outcome("aborted", error)
    if all(map(_is_intact, copies.values())):
        return None
    return Outcome("wrong", "it writes outside the tensors that it is given")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, copies: dict[int, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._copies = copies

    def persistent_load(self, view: Any) -> torch.Tensor:
        address, dtype, offset, shape, strides = view
        memory, offset = self._copies[address], offset + _MARGIN_BYTES // dtype.itemsize
        empty = memory.new_empty(0, dtype=dtype)
        return empty.set_(memory.untyped_storage(), offset, shape, strides)


def _with_margins(size: int, device: str) -> torch.Tensor:
    """The margins show overruns that are too short to fault."""
    return torch.full((size + 2 * _MARGIN_BYTES,), _MARGIN_FILL, dtype=torch.uint8, device=device)


def _is_intact(memory: torch.Tensor) -> bool:
    margins = torch.cat([memory[:_MARGIN_BYTES], memory[-_MARGIN_BYTES:]])
    return bool((margins == _MARGIN_FILL).all())


MAX_COPIED_BYTES = 8 * 2**30

CONSTANTS = WeakValueDictionary[int, torch.Tensor]()
"""By address, tensors that nothing will write to. Their copies last from search to search."""


_idle: list["Sandbox"] = []


def mark_constant(tensor: torch.Tensor) -> None:
    """Promise that nothing will write to a tensor, so that one copy can serve many searches."""
    CONSTANTS[tensor.data_ptr()] = tensor


class Unavailable(Exception):
    """The sandbox cannot try a launch, through no fault of the config."""


def as_view(value: object) -> tuple[object, ...] | None:
    """How a tensor is pickled in a launch."""
    if not isinstance(value, torch.Tensor):
        return None
    address = value.untyped_storage().data_ptr()
    return address, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()


class Sandbox:
    """It starts a worker at once, which gets ready while the first batch compiles."""

    def __init__(self, server: ForkServer, backend: Device) -> None:
        self._server, self._backend = server, backend
        self._setting = os.getpid(), backend, child_environment()
        self._idle_since = 0.0
        self._start()

    @classmethod
    def acquire(cls, backend: Device) -> "Sandbox":
        while _idle:
            if (sandbox := _idle.pop()).wake(backend):
                return sandbox
        return cls(SANDBOX_SERVER, backend)

    def release(self) -> None:
        self.rest()
        _idle.append(self)

    def vet(
        self,
        launch: Launch,
        memories: Mapping[int, torch.Tensor],
        read: Collection[int],
        unchanging: Collection[int],
    ) -> Outcome | None:
        try:
            if any(memory.device.type != self._backend.device for memory in memories.values()):
                raise Unavailable("it has tensors on another device")
            return self.try_launch(self._pickled(launch), memories, read, unchanging)
        except Unavailable:
            self.stop()
            raise

    def _pickled(self, launch: Launch) -> bytes:
        if (load := self._backend.loader_for(launch)) is None:
            raise Unavailable("this launch cannot be rebuilt in another process")
        try:
            return dumps((load, list(launch.arguments.values())), as_view)
        except Exception as error:
            raise Unavailable(one_line(error)) from error

    def _start(self) -> None:
        self._key = uuid.uuid4()
        self._held: set[int] = set()
        self._pipe, theirs = Pipe()
        with theirs, tempfile.TemporaryFile(buffering=0) as shared:
            shared.write(bytes(CHUNK_BYTES))
            self._buffer = shared_buffer(shared.fileno())
            send_handle(self._pipe, shared.fileno(), 0)
            self._server.submit(self._key, WorkOrder(partial(serve, self._backend)), theirs)

    def stop(self) -> None:
        self._pipe.close()
        self._server.cancel(self._key)

    def rest(self) -> None:
        """Have the worker drop its copies, and wait a little for another search."""
        self._held &= set(CONSTANTS)
        self._constants = WeakValueDictionary({each: CONSTANTS[each] for each in self._held})
        self._idle_since = time.monotonic()
        with suppress(OSError):
            self._pipe.send(self._held)

    def wake(self, backend: Device) -> bool:
        """Whether the worker is still there, and is what a new one would be."""
        is_same = self._setting == (os.getpid(), backend, child_environment())
        if is_same and time.monotonic() - self._idle_since < IDLE_SECONDS / 2:
            with suppress(OSError):
                self._pipe.send("wake")
                self._held &= set(self._constants)  # Another tensor may be at a freed address.
                return True
        self.stop()
        return False

    def try_launch(
        self,
        launch: bytes,
        memories: Mapping[int, torch.Tensor],
        read: Collection[int],
        unchanging: Collection[int],
    ) -> Outcome | None:
        """Why a launch must not be made, if it must not. Allocations are named by address."""
        if sum(map(len, memories.values())) > MAX_COPIED_BYTES:
            raise Unavailable(f"its tensors take more than {MAX_COPIED_BYTES // 2**30} GB")
        for _ in range(2):  # A time-out or a kill from outside may be chance.
            try:
                self._send(launch, memories, {*read}, {*read} & {*unchanging})
                failure, may_be_chance = self._outcome()
            except BaseException:
                self.stop()  # An exchange may have been cut short.
                raise
            if failure is not None:  # Its context, or its copies, are spoilt.
                self.stop()
                self._start()
            if not may_be_chance:
                break
        return failure

    def _send(
        self, launch: bytes, memories: Mapping[int, torch.Tensor], read: set[int], kept: set[int]
    ) -> None:
        kept = {a for a in kept if a in memories and len(memories[a])}
        sent = [a for a in memories if a in read - (self._held & kept) and len(memories[a])]
        allocations = [Allocation(a, len(m), a in sent, a in kept) for a, m in memories.items()]
        try:
            self._pipe.send(Request(launch, allocations))
            for chunk in (c for address in sent for c in memories[address].split(CHUNK_BYTES)):
                self._buffer[: len(chunk)].copy_(chunk)
                self._pipe.send("filled")
                self._pipe.recv()
            self._held |= kept
            self._pipe.recv()
        except (EOFError, OSError):
            raise Unavailable(f"its worker ended with {self._ending().cause}") from None

    def _outcome(self) -> tuple[Outcome | None, bool]:
        if not self._pipe.poll(seconds := settings.launch_seconds()):
            limit = f"{seconds:g} s (AUTOTUNE_LAUNCH_SECONDS)"
            return Outcome("timeout", f"one launch took more than {limit}"), True
        try:
            return self._pipe.recv(), False
        except (EOFError, OSError):
            ending = self._ending()
            return Outcome("aborted", ending.cause), ending.how == "killed"

    def _ending(self) -> WorkerExit:
        while self._key in self._server.pending:
            self._server.collect(1)
        return self._server.exits.pop(self._key, WorkerExit("killed", None, "its server's death"))
