"""Running a task over items wherever there are GPUs, and saying how it goes."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from autotune.campaign.fleet.local import LocalWorker, device_variables
from autotune.campaign.fleet.schedule import Report, schedule
from autotune.campaign.fleet.task import Item, Outcome, Reply, Task
from autotune.errors import AutotuneError, DeviceLost, InputError, TuningError
from autotune.terminal import progress


def conduct(
    task: Task[Item, Outcome],
    items: Sequence[Item],
    ray: str | None,
    show: Callable[[list[Outcome]], None],
) -> list[Outcome]:
    """The outcomes in the items' order. Whatever ends the run, those so far are shown.

    An item that fails does not stop the others. Its error is raised at the end.
    """
    outcomes: dict[int, Outcome] = {}
    errors: list[tuple[str, AutotuneError]] = []
    try:
        with closing(_reports(task, items, ray)) as reports:
            for number, report in enumerate(reports, 1):
                assert report.index is not None
                label, error = task.label(items[report.index]), report.reply.error
                if error is None:
                    outcomes[report.index] = report.reply.outcome
                    task.receive(report.reply.outcome)
                elif len(items) == 1:
                    raise error
                if report.worker:
                    progress(f"[{number}/{len(items)}] {label} on {report.worker}")
                if error is not None:
                    progress(f"  failed: {error}")
                    errors.append((label, error))
    finally:
        if ordered := [outcomes[index] for index in sorted(outcomes)]:
            show(ordered)
    if errors:
        label, error = errors[0]
        kind = TuningError if outcomes else type(error)
        raise kind(f"{len(errors)} of {len(items)} shapes failed; the first, {label}: {error}")
    return ordered


def _reports(
    task: Task[Any, Any], items: Sequence[Any], ray: str | None
) -> Generator[Report, None, None]:
    if ray is not None:
        if find_spec("ray") is None:
            raise InputError("--ray needs Ray: pip install ray")
        from autotune.campaign.fleet.cluster import cluster_workers

        with cluster_workers(ray, task, len(items)) as workers:
            progress(f"{len(items)} shapes for {len(workers)} GPUs of the cluster, once free")
            yield from schedule(task, items, workers)
        return
    task.check(items)
    devices = device_variables(task.gpus())[: len(items)] if len(items) > 1 else []
    if len(devices) > 1:
        progress(f"{len(items)} shapes on {len(devices)} GPUs")
        yield from schedule(task, items, [LocalWorker(task, d, len(devices)) for d in devices])
    else:
        yield from _in_this_process(task, items)


def _in_this_process(task: Task[Any, Any], items: Sequence[Any]) -> Generator[Report, None, None]:
    task.prepare()
    for index, item in enumerate(items):
        progress(f"[{index + 1}/{len(items)}] {task.label(item)}")
        try:
            reply = Reply(task.run(item))
        except DeviceLost:
            raise
        except AutotuneError as error:
            reply = Reply(error=error)
        yield Report("", index, reply)
