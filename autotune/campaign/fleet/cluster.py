"""A Ray actor for each GPU of a cluster. Each keeps a store of its own, in a temporary folder."""

import logging
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from autotune import settings
from autotune.campaign.fleet import parcels
from autotune.campaign.fleet.parcels import Ledger, Parcel
from autotune.campaign.fleet.schedule import Worker
from autotune.campaign.fleet.task import Reply, Task, answer
from autotune.errors import DeviceLost, InputError, one_line

_PATIENCE_SECONDS = 5
_OWN_TO_A_MACHINE = ("AUTOTUNE_CACHE_DIR", "AUTOTUNE_TABLE", "AUTOTUNE_WORKERS", settings.USAGE_LOG)


@contextmanager
def cluster_workers(address: str, task: Task[Any, Any], most: int) -> Iterator[list[Worker]]:
    with redirect_stdout(sys.stderr):  # Ray prints its own news there, from a thread.
        _connect(address)
        try:
            if not (gpus := int(ray.cluster_resources().get("GPU", 0))):
                raise InputError(f"the Ray cluster at {address} has no GPUs")
            ledger = Ledger()
            yield [RayWorker(task, ledger) for _ in range(min(gpus, most))]
        finally:
            ray.shutdown()


def _connect(address: str) -> None:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port is not None:  # Ray would try again for minutes.
            socket.create_connection((parts.hostname, parts.port), _PATIENCE_SECONDS).close()
        elif address not in ("auto", "local"):
            raise ValueError("give auto, HOST:PORT or ray://HOST:PORT")
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot reach Ray at {address}: {cause}") from None


class RayWorker:
    def __init__(self, task: Task[Any, Any], ledger: Ledger) -> None:
        self.name = "a Ray worker"
        self._task = task
        self._ledger = ledger
        self._actor: Any = None

    def start(self) -> Reply:
        ours = {n: v for n, v in os.environ.items() if n.startswith("AUTOTUNE_")}
        variables = {name: ours[name] for name in ours.keys() - _OWN_TO_A_MACHINE}
        table = path.read_bytes() if (path := settings.table()) else None
        self._seen = 0
        self._actor = ray.remote(_Outpost).options(num_gpus=1, num_cpus=0).remote()
        try:
            self.name = ray.get(self._actor.settle.remote(replace(self._task), variables, table))
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{cause}; each node needs this release of autotune") from None
        return self.run(None)

    def run(self, item: Any) -> Reply:
        task = self._task
        news, self._seen = self._ledger.since(self._seen)
        luggage = parcels.pack_luggage(task.folder, task.luggage(item))
        try:
            reply: Reply
            reply, results, written = ray.get(self._actor.run.remote(item, news, luggage))
        except RayError as error:
            raise DeviceLost(one_line(error)) from None
        self._ledger.enter(results)
        parcels.unpack(task.folder, written)
        return reply

    def stop(self) -> None:
        if (actor := self._actor) is not None:
            with suppress(RayError):
                ray.get(actor.leave.remote(), timeout=1)
            ray.kill(actor)


class _Outpost:
    def settle(self, task: Task[Any, Any], variables: dict[str, str], table: bytes | None) -> str:
        """Returns the worker's name."""
        self._home = Path(tempfile.mkdtemp(prefix="autotune-"))
        self._callers_folder = task.folder
        self._task = replace(task, folder=self._home / "files")
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
        os.environ.update(variables, AUTOTUNE_CACHE_DIR=str(self._home / "store"))
        os.environ["LOCAL_WORLD_SIZE"] = str(int(node["Resources"]["GPU"]))
        if table is not None:
            parcels.unpack(self._home, {"table": table})
            os.environ["AUTOTUNE_TABLE"] = str(self._home / "table")
        return f"{node['NodeManagerHostname']} GPU {ray.get_gpu_ids()[0]}"

    def run(self, item: Any, news: Parcel, luggage: Parcel) -> tuple[Reply, Parcel, Parcel]:
        """A reply, with the results that were stored and the files that were written."""
        task, store = self._task, settings.cache_dir()
        parcels.unpack(store, news)
        parcels.unpack(task.folder, luggage)
        before = parcels.stored_files().items()
        reply = answer(task, item)
        if reply.error:  # It should name the caller's file, and not this copy.
            cause = str(reply.error).replace(str(task.folder), str(self._callers_folder))
            reply = replace(reply, error=type(reply.error)(cause))
        changed = dict(parcels.stored_files().items() - before)
        written = task.luggage(item) if task.writes_files else ()
        return reply, parcels.pack(store, changed), parcels.pack_luggage(task.folder, written)

    def leave(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)
