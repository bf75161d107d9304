"""A Ray actor for each GPU of a cluster. Each keeps a store of its own, in a temporary folder.

Carrying stored results and a task's files between machines that share no disk.
"""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayError

from autotune import settings
from autotune.amd.race import Race
from autotune.device.triton_api import compiler_switches
from autotune.errors import DeviceLost, InputError, one_line
from autotune.files import write_atomically
from autotune.jobs.job import Reply, Task, Worker, reply_to
from autotune.store.records import Record
from autotune.store.store import Store

Files = dict[str, bytes]
"""Contents, by their path within a folder."""

MAX_TASK_BYTES = 256 * 2**20


def pack(folder: Path, paths: Iterable[Path], limit: float = MAX_TASK_BYTES) -> Files:
    files = [path for path in paths if path.is_file()]
    if sum(path.stat().st_size for path in files) > limit:
        raise InputError(f"the files to send from {folder} exceed {limit // 2**20} MiB")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def unpack(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content)


def stored_files(store: Store) -> dict[Path, int]:
    """The store's results, with the time at which each was written."""
    paths = (*store.paths(Record.PATTERN), *store.paths(Race.PATTERN))
    return {path: path.stat().st_mtime_ns for path in paths}


class SharedResults:
    """All that the caller's store held, and then each result that comes back to it.

    Workers are sent what they have not yet seen, so they resume, and warm-start each other.
    """

    def __init__(self) -> None:
        self._store = store = Store()
        self._files = list(pack(store.root, stored_files(store), float("inf")).items())
        self._lock = threading.Lock()

    def since(self, seen: int) -> tuple[Files, int]:
        with self._lock:
            return dict(self._files[seen:]), len(self._files)

    def add(self, results: Files) -> None:
        with self._lock:
            self._files += results.items()
        with TemporaryDirectory() as folder, self._store.failures_warned():
            unpack(Path(folder), results)
            for race in Store(Path(folder)).select(Race).values():
                self._store.write(race)
            for record in Store(Path(folder)).select(Record).values():
                self._store.merge(record)


_CONNECT_SECONDS = 5
# Its input ends when the actor dies, which a busy actor does with no chance to clean up. It runs
# in the background, since Ray kills an actor's own children.
_CLEANER = 'exec 3<&0; (read -r _ <&3; rm -rf "$0") &'
_VISIBILITY = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_LOCAL_VARIABLES = ("AUTOTUNE_CACHE_DIR", "AUTOTUNE_TABLE", "AUTOTUNE_WORKERS", settings.USAGE_LOG)


@contextmanager
def cluster_workers(address: str, task: Task[Any, Any], most: int) -> Iterator[list[Worker]]:
    with redirect_stdout(sys.stderr):  # Ray prints its own messages there, from a thread.
        _connect(address)
        try:
            if not (gpus := int(ray.cluster_resources().get("GPU", 0))):
                raise InputError(f"the Ray cluster at {address} has no GPUs")
            shared = SharedResults()
            yield [RayWorker(task, shared) for _ in range(min(gpus, most))]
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
    def __init__(self, task: Task[Any, Any], shared: SharedResults) -> None:
        self.name = "a Ray worker"
        self._task = task
        self._shared = shared
        self._actor: Any = None

    def start(self) -> Reply:
        ours = {n: v for n, v in os.environ.items() if n.startswith("AUTOTUNE_")}
        variables = {name: ours[name] for name in ours.keys() - _LOCAL_VARIABLES}
        variables |= {name: os.environ[name] for name in compiler_switches()}
        table = path.read_bytes() if (path := settings.table()) else None
        self._seen = 0
        self._actor = ray.remote(_Actor).options(num_gpus=1, num_cpus=0).remote()
        try:
            self.name = ray.get(self._actor.set_up.remote(replace(self._task), variables, table))
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{cause}; each node needs this release of autotune") from None
        return self.run(None)

    def run(self, item: Any) -> Reply:
        task = self._task
        unseen, self._seen = self._shared.since(self._seen)
        files = pack(task.folder, task.files(item))
        try:
            reply: Reply
            running = self._actor.run.remote(item, unseen, files)
            reply, results, written = ray.get(running, timeout=task.time_limit)
        except GetTimeoutError:
            raise task.timed_out() from None
        except RayError as error:
            raise DeviceLost(one_line(error)) from None
        self._shared.add(results)
        unpack(task.folder, written)
        return reply

    def stop(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)


class _Actor:
    def __init__(self) -> None:
        """Ray can be told to leave all GPUs visible. This runs before any task is unpickled."""
        own = str(ray.get_gpu_ids()[0])
        if own not in map(os.environ.get, ("ROCR_VISIBLE_DEVICES", *_VISIBILITY)):
            os.environ.update(dict.fromkeys(_VISIBILITY, own))

    def set_up(self, task: Task[Any, Any], variables: dict[str, str], table: bytes | None) -> str:
        """Returns the worker's name."""
        self._home = Path(tempfile.mkdtemp(prefix="autotune-"))
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER, self._home], stdin=subprocess.PIPE, start_new_session=True
        )
        self._callers_folder = task.folder
        self._task = replace(task, folder=self._home / "files")
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
        for name in compiler_switches():  # The caller could not find results made with other ones.
            del os.environ[name]
        os.environ.update(variables, AUTOTUNE_CACHE_DIR=str(self._home / "store"))
        os.environ["LOCAL_WORLD_SIZE"] = str(int(node["Resources"]["GPU"]))
        if table is not None:
            unpack(self._home, {"table": table})
            os.environ["AUTOTUNE_TABLE"] = str(self._home / "table")
        return f"{node['NodeManagerHostname']} GPU {ray.get_gpu_ids()[0]}"

    def run(self, item: Any, unseen: Files, files: Files) -> tuple[Reply, Files, Files]:
        """A reply, with the results that were stored and the files that were written."""
        task, store = self._task, Store()
        unpack(store.root, unseen)
        unpack(task.folder, files)
        before = stored_files(store).items()
        reply = reply_to(task, item)
        if reply.error:  # It should name the caller's file, and not this copy.
            cause = str(reply.error).replace(str(task.folder), str(self._callers_folder))
            reply = replace(reply, error=type(reply.error)(cause))
        changed = dict(stored_files(store).items() - before)
        written = task.files(item) if task.writes_files else ()
        return reply, pack(store.root, changed, float("inf")), pack(task.folder, written)
