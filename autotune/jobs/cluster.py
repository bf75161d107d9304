"""Runs a job on a Ray cluster, with an actor for each GPU.

The machines share no disk. Each actor keeps a store and a copy of the job's files in a temporary
folder. With every item it is sent the results that it has not yet seen, and it sends back the ones
that it stored. Workers therefore resume the caller's searches, and warm-start each other's.
"""

import logging
import math
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayError

from autotune import settings
from autotune.amd.race import Race
from autotune.device.triton_api import compiler_switches
from autotune.errors import DeviceLost, InputError, describe_error
from autotune.files import file_version, write_atomically
from autotune.jobs.job import Job, Reply, Worker, reply_to
from autotune.store.records import Record
from autotune.store.store import Store

Files = dict[str, bytes]
"""The contents of files, by their path within a folder."""
Versions = dict[Path, object]
"""The version of the file of each search and race in a store."""

MAX_JOB_BYTES = 256 * 2**20
_CONNECT_SECONDS = 5
_VISIBILITY = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_LOCAL_VARIABLES = ("AUTOTUNE_CACHE_DIR", "AUTOTUNE_TABLE", "AUTOTUNE_WORKERS", settings.USAGE_LOG)
# A busy actor is killed with no chance to clean up, so this script removes the actor's folder when
# its input closes. It runs in the background, since Ray kills an actor's own children.
_CLEANER = 'exec 3<&0; (read -r _ <&3; rm -rf "$0") &'


@contextmanager
def cluster_workers(address: str, job: Job[Any, Any], most: int) -> Iterator[list[Worker]]:
    """Connect to a cluster, and yield a worker for each of its GPUs, up to `most`."""
    with redirect_stdout(sys.stderr):  # Ray prints its own messages there, from a thread.
        _connect(address)
        try:
            if not (gpus := int(ray.cluster_resources().get("GPU", 0))):
                raise InputError(f"the Ray cluster at {address} has no GPUs")
            yield [RayWorker(job) for _ in range(min(gpus, most))]
        finally:
            ray.shutdown()


def _connect(address: str) -> None:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port is not None:  # Ray would try again for minutes.
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
        elif address not in ("auto", "local"):
            raise ValueError("give auto, HOST:PORT or ray://HOST:PORT")
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot reach Ray at {address}: {cause}") from None


class RayWorker:
    """The caller's end of an actor."""

    name = "a Ray worker"
    _actor: Any = None

    def __init__(self, job: Job[Any, Any]) -> None:
        self._job = job

    def start(self) -> Reply:
        self.stop()
        ours = {name for name in os.environ if name.startswith("AUTOTUNE_")}
        forwarded = ours.difference(_LOCAL_VARIABLES).union(compiler_switches())
        variables = {name: os.environ[name] for name in forwarded}
        table = path.read_bytes() if (path := settings.table()) else None
        self._sent: Versions = {}
        self._actor = ray.remote(_Actor).options(num_gpus=1, num_cpus=0).remote()
        try:
            self.name = ray.get(self._actor.set_up.remote(replace(self._job), variables, table))
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{cause}; each node needs this release of autotune") from None
        return self.run(None)

    def run(self, item: Any) -> Reply:
        job, store = self._job, self._job.store
        unseen, self._sent = _stored_since(self._sent, store)
        files = _pack(job.folder, job.files(item))
        try:
            reply: Reply
            running = self._actor.run.remote(item, unseen, files)
            reply, results, written = ray.get(running, timeout=job.time_limit)
        except GetTimeoutError:
            raise job.timed_out() from None
        except RayError as error:
            raise DeviceLost(describe_error(error)) from None
        with tempfile.TemporaryDirectory() as folder, store.failures_warned():
            _unpack((received := Store(Path(folder))).root, results)
            for _, race in received.scan(Race):
                store.write(race)
            for _, record in received.scan(Record):
                store.merge(record)
        _unpack(job.folder, written)
        return reply

    def stop(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)


class _Actor:
    def __init__(self) -> None:
        # Ray can be told to leave all GPUs visible. Hide the others before a job is unpickled.
        own = str(ray.get_gpu_ids()[0])
        if own not in map(os.environ.get, ("ROCR_VISIBLE_DEVICES", *_VISIBILITY)):
            os.environ.update(dict.fromkeys(_VISIBILITY, own))

    def set_up(self, job: Job[Any, Any], variables: dict[str, str], table: bytes | None) -> str:
        """Give the job a temporary folder and the caller's settings. Return this worker's name."""
        home = Path(tempfile.mkdtemp(prefix="autotune-"))
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER, home], stdin=subprocess.PIPE, start_new_session=True
        )
        self._callers_folder = job.folder
        self._job = replace(job, folder=home / "files")
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
        for name in compiler_switches():  # The caller could not find results made with other ones.
            del os.environ[name]
        os.environ.update(variables, AUTOTUNE_CACHE_DIR=str(home / "store"))
        os.environ["LOCAL_WORLD_SIZE"] = str(int(node["Resources"]["GPU"]))
        if table is not None:
            _unpack(home, {"table": table})
            os.environ["AUTOTUNE_TABLE"] = str(home / "table")
        return f"{node['NodeManagerHostname']} GPU {ray.get_gpu_ids()[0]}"

    def run(self, item: Any, unseen: Files, files: Files) -> tuple[Reply, Files, Files]:
        """Return an item's reply, the results that it stored and the files that it wrote."""
        job, store = self._job, self._job.store
        _unpack(store.root, unseen)
        _unpack(job.folder, files)
        before = _versions(store)
        reply = reply_to(job, item)
        if reply.error:  # The message should name the caller's file, and not this copy.
            cause = str(reply.error).replace(str(job.folder), str(self._callers_folder))
            reply = replace(reply, error=type(reply.error)(cause))
        written = job.files(item) if job.writes_files else ()
        return reply, _stored_since(before, store)[0], _pack(job.folder, written)


def _versions(store: Store) -> Versions:
    paths = (*store.paths(Record.PATTERN), *store.paths(Race.PATTERN))
    return {path: file_version(path) for path in paths}


def _stored_since(before: Versions, store: Store) -> tuple[Files, Versions]:
    now = _versions(store)
    return _pack(store.root, dict(now.items() - before.items()), math.inf), now


def _pack(folder: Path, paths: Iterable[Path], limit: float = MAX_JOB_BYTES) -> Files:
    files = [path for path in paths if path.is_file()]
    if sum(path.stat().st_size for path in files) > limit:
        raise InputError(f"the files to send from {folder} exceed {limit // 2**20} MiB")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def _unpack(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content)
