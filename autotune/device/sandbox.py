"""Trying a launch in another process, where an illegal access or an endless kernel does no harm.

`Sandbox` is the caller's side and `serve` is the worker's. The worker runs the launch on private
copies of the allocations that its tensors are views of. Each copy lies between two margins of a
known byte, which reveal overruns that are too short to fault.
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
from autotune.device.compile import KernelPickler
from autotune.device.fork_server import SANDBOX_SERVER, WorkerExit, WorkOrder, child_environment
from autotune.device.triton_api import Launch
from autotune.errors import describe_error
from autotune.search.bench import Outcome

MAX_COPIED_BYTES = 8 * 2**30
CHUNK_BYTES = 16 * 2**20
"""Tensors cross through one shared buffer of this size, which is much quicker than a socket."""
IDLE_SECONDS = 10
"""How long a worker waits for another search. A new GPU context would take seconds."""

_MARGIN_BYTES = 2**20
_MARGIN_FILL = 0xA5

_constants = WeakValueDictionary[int, torch.Tensor]()
_idle_sandboxes: list["Sandbox"] = []


def mark_constant(tensor: torch.Tensor) -> None:
    """Promise that nothing will write to a tensor, so that one copy can serve many searches."""
    _constants[tensor.data_ptr()] = tensor


class SandboxUnavailable(Exception):
    """The sandbox cannot try a launch, through no fault of the config."""


class SandboxDevice(Protocol):
    """The part of `Backend` that the sandbox uses."""

    device: ClassVar[str]

    def attach(self) -> None: ...
    def loader_for(self, launch: Launch) -> Callable[[], Any] | None: ...
    def fatal_error(self) -> str | None: ...


@dataclass(frozen=True)
class Allocation:
    """Describes one of the caller's allocations, of which the worker makes a copy."""

    address: int
    size: int
    has_contents: bool
    """Whether its bytes follow the request. They do not if unread, or if a copy was kept."""
    is_kept: bool
    """Whether the worker keeps its copy for later launches."""


@dataclass(frozen=True)
class LaunchRequest:
    pickled_launch: bytes
    """A function that loads the kernel, and the arguments, with tensors as views of allocations."""
    allocations: list[Allocation]


class Sandbox:
    """Owns one worker, and replaces it after each failure. Get one from `Backend.open_sandbox`."""

    def __init__(self, backend: SandboxDevice) -> None:
        self._backend = backend
        self._made_for = os.getpid(), backend, child_environment()
        self._start()  # The worker gets ready while the first batch compiles.

    @classmethod
    def acquire(cls, backend: SandboxDevice) -> "Sandbox":
        """Return an idle sandbox whose worker is as good as new, or else a new sandbox."""
        while _idle_sandboxes:
            if (sandbox := _idle_sandboxes.pop())._wake(backend):
                return sandbox
        return cls(backend)

    def release(self) -> None:
        """End a search. The worker frees all copies but those of constants, and waits a while."""
        self._kept &= set(_constants)
        self._kept_constants = WeakValueDictionary({key: _constants[key] for key in self._kept})
        self._idle_since = time.monotonic()
        with suppress(OSError):
            self._pipe.send(self._kept)
            _idle_sandboxes.append(self)

    def _wake(self, backend: SandboxDevice) -> bool:
        is_same = self._made_for == (os.getpid(), backend, child_environment())
        if is_same and time.monotonic() - self._idle_since < IDLE_SECONDS / 2:
            with suppress(OSError):
                self._pipe.send("wake")
                # If a constant was freed meanwhile, another tensor may now be at its address.
                self._kept &= set(self._kept_constants)
                return True
        self._stop()
        return False

    def _start(self) -> None:
        self._key = uuid.uuid4()
        self._kept: set[int] = set()  # The addresses of which the worker has a valid copy.
        self._pipe, theirs = Pipe()
        with theirs, tempfile.TemporaryFile(buffering=0) as shared:
            shared.write(bytes(CHUNK_BYTES))
            self._buffer = _map_buffer(shared.fileno())
            send_handle(self._pipe, shared.fileno(), 0)
            SANDBOX_SERVER.submit(self._key, WorkOrder(partial(serve, self._backend)), theirs)

    def _stop(self) -> None:
        self._pipe.close()
        SANDBOX_SERVER.cancel(self._key)

    def vet(
        self,
        launch: Launch,
        memories: Mapping[int, torch.Tensor],
        read: Collection[int],
        unchanging: Collection[int],
    ) -> Outcome | None:
        """Try a launch in the worker. Return its failure, or None if it is safe to make here.

        `memories` has the bytes of each allocation, by address. Only those in `read` are sent, and
        only once if they are also `unchanging`. After any exception, the sandbox is stopped.
        """
        try:
            if any(memory.device.type != self._backend.device for memory in memories.values()):
                raise SandboxUnavailable("it has tensors on another device")
            pickled_launch = self._pickle(launch)
            if sum(map(len, memories.values())) > MAX_COPIED_BYTES:
                raise SandboxUnavailable(
                    f"its tensors take more than {MAX_COPIED_BYTES // 2**30} GB"
                )
            for _ in range(2):
                self._send(pickled_launch, memories, read, unchanging)
                failure, may_be_chance = self._await_launch()
                if failure is not None:  # The worker's GPU context or its copies are spoilt.
                    self._stop()
                    self._start()
                if not may_be_chance:
                    break
        except BaseException:
            self._stop()  # A message may have been cut short.
            raise
        return failure

    def _pickle(self, launch: Launch) -> bytes:
        if (load := self._backend.loader_for(launch)) is None:
            raise SandboxUnavailable("this launch cannot be rebuilt in another process")
        try:
            return _ViewPickler.dumps((load, list(launch.arguments.values())))
        except Exception as error:
            raise SandboxUnavailable(describe_error(error)) from error

    def _send(
        self,
        pickled_launch: bytes,
        memories: Mapping[int, torch.Tensor],
        read: Collection[int],
        unchanging: Collection[int],
    ) -> None:
        """Send a launch and its data, and wait until the worker is about to run it."""
        needed = {address for address in read if address in memories and len(memories[address])}
        to_keep = needed.intersection(unchanging)
        to_send = needed - (to_keep & self._kept)
        allocations = [
            Allocation(address, len(memory), address in to_send, address in to_keep)
            for address, memory in memories.items()
        ]
        contents = [memory for address, memory in memories.items() if address in to_send]
        try:
            self._pipe.send(LaunchRequest(pickled_launch, allocations))
            for memory in contents:
                for chunk in memory.split(CHUNK_BYTES):
                    self._buffer[: len(chunk)].copy_(chunk)
                    self._pipe.send("filled")
                    self._pipe.recv()  # "emptied"
            self._kept |= to_keep
            self._pipe.recv()  # "started"
        except (EOFError, OSError):
            raise SandboxUnavailable(f"its worker ended with {self._await_exit().cause}") from None

    def _await_launch(self) -> tuple[Outcome | None, bool]:
        """Return any failure, and whether it may be chance: a time-out, or a kill from outside."""
        if not self._pipe.poll(seconds := settings.launch_seconds()):
            limit = f"{seconds:g} s (AUTOTUNE_LAUNCH_SECONDS)"
            return Outcome("timeout", f"one launch took more than {limit}"), True
        try:
            return self._pipe.recv(), False
        except (EOFError, OSError):
            worker_exit = self._await_exit()
            return Outcome("aborted", worker_exit.cause), worker_exit.how == "killed"

    def _await_exit(self) -> WorkerExit:
        while self._key in SANDBOX_SERVER.pending:
            SANDBOX_SERVER.collect(1)
        return SANDBOX_SERVER.exits.pop(self._key, WorkerExit("killed", cause="its server's death"))


def serve(backend: SandboxDevice, client: Connection) -> None:
    """Serve launch requests. A `set` of addresses ends a search, and names the copies to keep."""
    backend.attach()
    # Load the checking kernels now, while the caller is still compiling.
    _margins_are_intact(_allocate_with_margins(0, backend.device))
    buffer = _map_buffer(recv_handle(client))
    kept: dict[int, torch.Tensor] = {}
    while True:
        while isinstance(message := client.recv(), LaunchRequest):
            client.send(_try_launch(message, backend, client, buffer, kept))
        kept = {address: kept[address] for address in message}
        torch.cuda.empty_cache()
        if not client.poll(IDLE_SECONDS):
            return
        client.recv()  # "wake"


def _try_launch(
    request: LaunchRequest,
    backend: SandboxDevice,
    client: Connection,
    buffer: torch.Tensor,
    kept: dict[int, torch.Tensor],
) -> Outcome | None:
    copies = {}
    for allocation in request.allocations:
        if allocation.is_kept and not allocation.has_contents:
            memory = kept[allocation.address]
        else:
            memory = _allocate_with_margins(allocation.size, backend.device)
        copies[allocation.address] = memory
        if allocation.is_kept:
            kept[allocation.address] = memory
        if allocation.has_contents:
            for chunk in memory[_MARGIN_BYTES:-_MARGIN_BYTES].split(CHUNK_BYTES):
                client.recv()  # "filled"
                chunk.copy_(buffer[: len(chunk)])
                client.send("emptied")
    load, arguments = _ViewUnpickler(request.pickled_launch, copies).load()
    run = load()
    client.send("started")  # A worker that dies sooner says nothing about the config.
    try:
        run(*arguments)
        error = backend.fatal_error()
    except Exception as raised:
        error = describe_error(raised)
    if error is not None:
        return Outcome("aborted", error)
    if not all(map(_margins_are_intact, copies.values())):
        return Outcome("wrong", "it writes outside the tensors that it is given")
    return None


class _ViewPickler(KernelPickler):
    """Pickles each tensor as a view of an allocation, without its data."""

    def persistent_id(self, value: object) -> tuple[object, ...] | None:
        if not isinstance(value, torch.Tensor):
            return None
        address = value.untyped_storage().data_ptr()
        return address, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()


class _ViewUnpickler(pickle.Unpickler):
    """Rebuilds each tensor as the same view of the worker's copy of its allocation."""

    def __init__(self, data: bytes, copies: dict[int, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._copies = copies

    def persistent_load(self, view: Any) -> torch.Tensor:
        address, dtype, offset, shape, strides = view
        memory = self._copies[address]
        offset += _MARGIN_BYTES // dtype.itemsize
        tensor = memory.new_empty(0, dtype=dtype)
        return tensor.set_(memory.untyped_storage(), offset, shape, strides)


def _map_buffer(file: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(file, CHUNK_BYTES), dtype=torch.uint8)


def _allocate_with_margins(size: int, device: str) -> torch.Tensor:
    return torch.full((size + 2 * _MARGIN_BYTES,), _MARGIN_FILL, dtype=torch.uint8, device=device)


def _margins_are_intact(memory: torch.Tensor) -> bool:
    margins = torch.cat([memory[:_MARGIN_BYTES], memory[-_MARGIN_BYTES:]])
    return bool((margins == _MARGIN_FILL).all())
