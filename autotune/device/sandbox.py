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
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from autotune import settings
from autotune.device import triton_api
from autotune.device.backend import Backend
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


class LaunchRequest(NamedTuple):
    """Allocations are named by their addresses in the caller."""

    pickled_launch: bytes
    sizes: dict[int, int]
    """The allocations that the launch's tensors are views of."""
    to_send: list[int]
    """Those whose bytes follow the request. The others are never read, or a copy was kept."""
    to_keep: set[int]
    """Those whose copies also serve later launches."""


class Sandbox:
    """Owns one worker, and replaces it after each failure. A search must `release` it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._made_for = os.getpid(), backend, child_environment()
        self._start()  # The worker gets ready while the first batch compiles.

    @classmethod
    def acquire(cls, backend: Backend) -> "Sandbox":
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

    def _wake(self, backend: Backend) -> bool:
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

    def vet(self, launch: Launch, read: set[int], unchanging: set[int]) -> Outcome | None:
        """Try a launch in the worker. Return its failure, or None if it is safe to make here.

        Only the allocations in `read` are sent, and only once if they are also `unchanging`.
        After any exception, the sandbox is stopped.
        """
        try:
            pickled_launch, memories = self._pickle(launch)
            needed = {address for address in read & memories.keys() if len(memories[address])}
            sizes = {address: len(memory) for address, memory in memories.items()}
            for _ in range(2):
                to_keep = needed & unchanging
                to_send = list(needed - (to_keep & self._kept))
                self._send(LaunchRequest(pickled_launch, sizes, to_send, to_keep), memories)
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

    def _pickle(self, launch: Launch) -> tuple[bytes, dict[int, torch.Tensor]]:
        """Return a launch without its tensors' data, and the bytes of each of their allocations."""
        kernel = self._backend.code_for(launch) or launch.kernel
        pickler = _ViewPickler(pickled := io.BytesIO())
        try:
            pickler.dump((kernel, launch.extent, list(launch.arguments.values())))
        except Exception as error:
            raise SandboxUnavailable(describe_error(error)) from error
        memories = pickler.memories
        if any(memory.device.type != self._backend.device for memory in memories.values()):
            raise SandboxUnavailable("it has tensors on another device")
        if sum(map(len, memories.values())) > MAX_COPIED_BYTES:
            raise SandboxUnavailable(f"its tensors take more than {MAX_COPIED_BYTES // 2**30} GB")
        return pickled.getvalue(), memories

    def _send(self, request: LaunchRequest, memories: dict[int, torch.Tensor]) -> None:
        """Send a launch and its data, and wait until the worker is about to run it."""
        try:
            self._pipe.send(request)
            for address in request.to_send:
                for chunk in memories[address].split(CHUNK_BYTES):
                    self._buffer[: len(chunk)].copy_(chunk)
                    self._pipe.send("filled")
                    self._pipe.recv()  # "emptied"
            self._kept |= request.to_keep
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


def serve(backend: Backend, client: Connection) -> None:
    """Serve launch requests. A `set` of addresses ends a search, and names the copies to keep."""
    backend.attach()
    # Load the checking kernels now, while the caller is still compiling.
    _margins_are_intact(_allocate_with_margins(0, backend.device))
    buffer = _map_buffer(recv_handle(client))
    kept: dict[int, torch.Tensor] = {}
    loaded: dict[object, Any] = {}

    def try_launch(request: LaunchRequest) -> Outcome | None:
        reused = request.to_keep.difference(request.to_send)
        copies = {address: kept[address] for address in reused}
        for address in request.sizes.keys() - reused:
            copies[address] = _allocate_with_margins(request.sizes[address], backend.device)
        kept.update({address: copies[address] for address in request.to_keep})
        for address in request.to_send:
            for chunk in copies[address][_MARGIN_BYTES:-_MARGIN_BYTES].split(CHUNK_BYTES):
                client.recv()  # "filled"
                chunk.copy_(buffer[: len(chunk)])
                client.send("emptied")
        kernel, grid, arguments = _ViewUnpickler(request.pickled_launch, copies).load()
        if isinstance(kernel, triton_api.KernelSource):
            if kernel.id not in loaded:
                loaded[kernel.id] = kernel.compile()
            kernel = loaded[kernel.id]
        run = kernel[grid]
        client.send("started")  # A worker that dies sooner says nothing about the config.
        try:
            run(*arguments)
            if (error := backend.fatal_error()) is not None:
                return Outcome("aborted", error)
        except Exception as raised:
            return Outcome("aborted", describe_error(raised))
        if not all(map(_margins_are_intact, copies.values())):
            return Outcome("wrong", "it writes outside the tensors that it is given")
        return None

    while True:
        while isinstance(message := client.recv(), LaunchRequest):
            client.send(try_launch(message))
        kept = {address: kept[address] for address in message}
        torch.cuda.empty_cache()
        if not client.poll(IDLE_SECONDS):
            return
        client.recv()  # "wake"


class _ViewPickler(KernelPickler):
    """Pickles each tensor as a view of an allocation, and notes that allocation in `memories`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.memories: dict[int, torch.Tensor] = {}

    def persistent_id(self, value: object) -> tuple[object, ...] | None:
        if not isinstance(value, torch.Tensor):
            return None
        address = value.untyped_storage().data_ptr()
        self.memories[address] = value.new_empty(0, dtype=torch.uint8).set_(value.untyped_storage())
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
