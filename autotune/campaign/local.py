"""A worker process for each GPU of this machine. They share the store and Triton's cache."""

import os
import signal
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from autotune.campaign.task import Gpus, Reply, Task, reply_to
from autotune.errors import DeviceLost
from autotune.programs.stopping import unwinding_on_signals
from autotune.workers.process import Subprocess, die_with_parent

GRACE_SECONDS = 5
"""An interrupted search saves its last sweep, and does not blame the config that was running."""


def device_variables(gpus: Gpus) -> list[dict[str, str]]:
    """For each visible GPU, the variables that leave only it visible.

    HIP counts within what `ROCR_VISIBLE_DEVICES` leaves, so that one is kept as it is.
    """
    names = ["HIP_VISIBLE_DEVICES"] * gpus.is_amd + ["CUDA_VISIBLE_DEVICES"]
    chosen = next(filter(None, map(os.environ.get, names)), None)
    devices = chosen.split(",") if chosen else [*map(str, range(gpus.count))]
    return [dict.fromkeys(names, device.strip()) for device in devices[: gpus.count]]


class LocalWorker:
    def __init__(self, task: Task[Any, Any], variables: dict[str, str], peers: int) -> None:
        self.name = f"GPU {variables['CUDA_VISIBLE_DEVICES']}"
        self._task = task
        self._process = Subprocess(
            f"{__name__}:serve", variables | {"LOCAL_WORLD_SIZE": str(peers)}
        )

    def start(self) -> Reply:
        self._pipe = self._process.connection()
        return self._ask((Path.cwd(), replace(self._task)))

    def run(self, item: Any) -> Reply:
        return self._ask(item)

    def stop(self) -> None:
        self._process.interrupt(GRACE_SECONDS)

    def _ask(self, message: object) -> Reply:
        try:
            self._pipe.send_bytes(cloudpickle.dumps(message))
            if not self._pipe.poll(self._task.time_limit):
                self._process.stop()  # A kill, so that the next try skips the config that hung.
                raise self._task.timed_out()
            reply: Reply = self._pipe.recv()
        except (EOFError, OSError):
            raise DeviceLost(f"its process ended with {self._process.stop()}") from None
        return reply


def serve(caller: Connection) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with unwinding_on_signals(), suppress(EOFError, ConnectionError, KeyboardInterrupt):
        folder, task = caller.recv()
        os.chdir(folder)
        caller.send(reply_to(task, None))
        while True:
            caller.send(reply_to(task, caller.recv()))
