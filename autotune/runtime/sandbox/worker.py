"""The process that launches. Its parent holds torch but no GPU, so a new one is quick to fork."""

import io
import os
import pickle
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import torch
import triton

from autotune.errors import one_line
from autotune.runtime.compiler import triton_api
from autotune.runtime.compiler.binary import Failure
from autotune.runtime.compiler.pool import Key, key_of
from autotune.runtime.processes import adopt_environment, die_with_parent
from autotune.runtime.sandbox.staging import Staging

STARTED = "started"
"""Sent just before a launch. A worker that dies sooner says nothing about the config."""
REST, WAKE = "rest", "wake"
REST_SECONDS = 10
"""How long a worker keeps its GPU context between races."""

_GUARD_BYTES = 2**20
_GUARD_FILL = 0xA5

_loaded: dict[Key, Any] = {}


@dataclass(frozen=True)
class Storage:
    """One of the caller's allocations, of which the worker makes a private copy."""

    address: int
    size: int
    has_contents: bool
    """Whether its bytes follow the request. They do not if they are unread, or already sent."""
    is_kept: bool


@dataclass(frozen=True)
class Request:
    launch: bytes
    """The source, grid and arguments, pickled with tensors as views of `storages`."""
    storages: list[Storage]
    seconds: float


def main() -> None:
    control = Connection(int(sys.argv[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    parent = os.getppid()
    with suppress(EOFError, ConnectionError):
        while os.getppid() == parent:
            if not control.poll(0.5):
                continue
            device, environment = control.recv()
            handles = client, log, shared = [recv_handle(control) for _ in range(3)]
            if os.fork() == 0:
                try:
                    _become_worker(log, environment)
                    _serve(Connection(client), shared, device)
                except Exception as error:
                    print(one_line(error), flush=True)
                finally:
                    os._exit(0)
            for handle in handles:
                os.close(handle)


def _become_worker(log: int, environment: dict[str, str]) -> None:
    die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream in (1, 2):
        os.dup2(log, stream)
    adopt_environment(environment)


def _serve(client: Connection, shared: int, device: int) -> None:
    torch.cuda.set_device(device)
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))
    # All of this is slow the first time, and the caller is still compiling.
    triton_api.prepare_to_compile(triton.runtime.driver.active.get_current_target())
    _is_intact(_guarded(0))
    staging = Staging(shared, client)
    while True:
        _serve_race(client, staging)
        torch.cuda.empty_cache()
        if not client.poll(REST_SECONDS) or client.recv() != WAKE:
            return


def _serve_race(client: Connection, staging: Staging) -> None:
    kept: dict[int, torch.Tensor] = {}
    while (request := client.recv()) != REST:
        copies = {}
        for storage in request.storages:
            known = kept.get(storage.address)
            memory = copies[storage.address] = _guarded(storage.size) if known is None else known
            if storage.has_contents:
                staging.receive(memory[_GUARD_BYTES : _GUARD_BYTES + storage.size])
            if storage.is_kept:
                kept[storage.address] = memory
        client.send(_launch(client, request, copies))


def _launch(
    client: Connection, request: Request, copies: dict[int, torch.Tensor]
) -> Failure | None:
    source, grid, arguments = _Unpickler(request.launch, copies).load()
    if (key := key_of(source)) not in _loaded:
        _loaded[key] = source.compile()
    run = _loaded[key][grid]
    client.send(STARTED)
    # The alarm ends this process even while it waits inside the driver.
    signal.setitimer(signal.ITIMER_REAL, request.seconds)
    try:
        run(*arguments)
        torch.cuda.synchronize()
    except Exception as error:
        return Failure("aborted", one_line(error))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    if all(map(_is_intact, copies.values())):
        return None
    return Failure("wrong", "it writes outside the tensors that it is given")


def _guarded(size: int) -> torch.Tensor:
    """Memory between two margins, which show the overruns that are too short to fault."""
    return torch.full((size + 2 * _GUARD_BYTES,), _GUARD_FILL, dtype=torch.uint8, device="cuda")


def _is_intact(memory: torch.Tensor) -> bool:
    margins = torch.cat([memory[:_GUARD_BYTES], memory[-_GUARD_BYTES:]])
    return bool((margins == _GUARD_FILL).all())


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, copies: dict[int, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._copies = copies

    def persistent_load(self, view: Any) -> torch.Tensor:
        address, dtype, offset, shape, strides = view
        memory = self._copies[address]
        tensor = memory.new_empty(0, dtype=dtype)
        offset += _GUARD_BYTES // dtype.itemsize
        return tensor.set_(memory.untyped_storage(), offset, shape, strides)
