"""Running a task over items wherever there are GPUs, and saying how it goes."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from autotune.backends.helpers import stop_helpers
from autotune.campaign.local import LocalWorker, device_variables
from autotune.campaign.schedule import Done, schedule
from autotune.campaign.task import Item, Reply, Task, Value
from autotune.errors import AutotuneError, DeviceLost, InputError, TuningError
from autotune.terminal import progress


def run_campaign(
    task: Task[Item, Value],
    items: Sequence[Item],
    ray: str | None,
    show: Callable[[list[Value]], None],
) -> list[Value]:
    """The values in the items' order. Whatever ends the run, those so far are shown.

    An item that fails does not stop the others. Its error is raised at the end.
    """
    values: dict[int, Value] = {}
    errors: list[tuple[str, AutotuneError]] = []
    try:
        with closing(_finished(task, items, ray)) as finished:
            for number, (worker, position, reply) in enumerate(finished, 1):
                if reply.error is None:
                    values[position] = reply.value
                    task.receive(reply.value)
                elif len(items) == 1:
                    raise reply.error
                if worker:
                    progress(f"[{number}/{len(items)}] {items[position]} on {worker}")
                if reply.error is not None:
                    progress(f"  failed: {reply.error}")
                    errors.append((str(items[position]), reply.error))
    finally:
        if ordered := [values[index] for index in sorted(values)]:
            show(ordered)
    if errors:
        label, error = errors[0]
        kind = TuningError if values else type(error)
        raise kind(f"{len(errors)} of {len(items)} shapes failed; the first, {label}: {error}")
    return ordered


def _finished(
    task: Task[Any, Any], items: Sequence[Any], ray: str | None
) -> Generator[Done, None, None]:
    if ray is not None:
        if find_spec("ray") is None:
            raise InputError("--ray needs Ray: pip install ray")
        from autotune.campaign.cluster import cluster_workers

        with cluster_workers(ray, task, len(items)) as workers:
            progress(f"{len(items)} shapes for {len(workers)} GPUs of the cluster, once free")
            yield from schedule(task, items, workers)
        return
    task.check(items)
    devices = device_variables(task.gpus())[: len(items)] if len(items) > 1 else []
    if len(devices) > 1:
        stop_helpers()  # Each worker starts its own.
        progress(f"{len(items)} shapes on {len(devices)} GPUs")
        yield from schedule(task, items, [LocalWorker(task, d, len(devices)) for d in devices])
    else:
        yield from _in_this_process(task, items)


def _in_this_process(task: Task[Any, Any], items: Sequence[Any]) -> Generator[Done, None, None]:
    task.prepare()
    for index, item in enumerate(items):
        progress(f"[{index + 1}/{len(items)}] {item}")
        try:
            reply = Reply(task.run(item))
        except DeviceLost:
            raise
        except AutotuneError as error:
            reply = Reply(error=error)
        yield Done("", index, reply)
