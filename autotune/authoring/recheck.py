"""Whether a shipped table's winners are still found, and still compile, fit, agree and win."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autotune import settings
from autotune.authoring.margins import TOLERANCE
from autotune.authoring.recheck_task import RecheckTask, ShapeRecheck
from autotune.authoring.results import Rechecked
from autotune.authoring.shipped import replace_records, shape_of
from autotune.authoring.task import Shapes, read_shapes, workload_options
from autotune.campaign.run import run_campaign
from autotune.campaign.triton_task import locate_kernel
from autotune.errors import InputError
from autotune.files.writing import require_writable
from autotune.inputs.shape import Shape
from autotune.search.descent import Budget
from autotune.space.space import Space
from autotune.store.store import Store
from autotune.store.table import read_table, read_whole_table
from autotune.targets import Target, target_named


def recheck(
    kernel: str,
    table: str | os.PathLike[str],
    shapes: Shapes | None = None,
    *,
    update: bool = False,
    tolerance: float = TOLERANCE,
    target: str | None = None,
    space: Space | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    budget: Budget | int | None = None,
    isolate: bool = True,
    show: Callable[[list[Rechecked]], None] = lambda found: None,
) -> list[Rechecked]:
    """Check each of a table's winners for a kernel. There is a regression unless each `passes`.

    Args:
        kernel: A bundled kernel, or `FILE.py:FUNCTION`.
        shapes: By default, all that the table was tuned for.
        update: Replace the table's records that do not pass, racing only those that need it.
        tolerance: The share of a stored margin that may be lost, beyond the noise.
        target: An architecture to compile for. Nothing then runs, and no GPU is needed.
        show: Is given the shapes that were done, even if an error or Ctrl-C follows.
    """
    if not 0 <= tolerance < 1:
        raise InputError(f"the tolerance is a share such as 0.03, not {tolerance}")
    path, named = Path(table), read_shapes(shapes) if shapes else None
    if update:
        _require_updatable(path, target)
    options = workload_options(space, dtype, layout, budget, isolate)
    gpus = _gpus_of(path, target_named(target)) if target else [None]
    rows: list[Rechecked] = []
    try:
        for gpu in gpus:
            task = RecheckTask(*locate_kernel(kernel), options, target=gpu, table=path)
            task.tolerance, task.update, task.are_named = tolerance, update, named is not None
            task.shapes = named or _shapes_in_table(task)
            _run(task, rows)
    finally:
        if rows:
            show(rows)
    return rows


def _require_updatable(path: Path, target: str | None) -> None:
    if target:
        raise InputError("an update needs times, and nothing runs with a target")
    if settings.frozen():
        raise InputError("an update needs tuning, which AUTOTUNE_FROZEN forbids")
    read_whole_table(path)
    require_writable(path)


def _gpus_of(table: Path, target: Target) -> Sequence[Target | None]:
    """A key holds the GPU's model and CUs, so each that the table has is compiled for."""
    problems = (record.problem for record in read_table(table).values())
    gpus = dict.fromkeys((p.device, p.cu_count) for p in problems if p.arch == target.arch)
    return [replace(target, name=name, cu_count=cu_count) for name, cu_count in gpus] or [target]


def _shapes_in_table(task: RecheckTask) -> list[Shape]:
    shapes = filter(None, (shape_of(record, task.workload) for record in task.shipped.records))
    if distinct := {shape.text: shape for shape in shapes}:
        return [*distinct.values()]
    raise InputError(
        f"{task.table} shows no shape that {task.workload_name} takes; name the shapes"
    )


def _run(task: RecheckTask, rows: list[Rechecked]) -> None:
    """What was done is added to `rows`, and to the table, however the run ends."""

    def keep(found: list[ShapeRecheck]) -> None:
        rows.extend(row for each in found for row in each.rows)
        if updates := {record.problem.id: record for each in found for record in each.updates}:
            replace_records(task.table, updates, {id for each in found for id in each.superseded})

    found = run_campaign(task, task.shapes, None, keep)
    unreached = [] if task.are_named else [*_unreached(task, found)]
    for row in unreached:
        Store().save(row)
    if not unreached and not any(each.rows for each in found):
        called = ", ".join(sorted({name for each in found for name in each.called}))
        raise InputError(f"{task.table} has no winners of {called}" if called else found[0].error)
    rows += unreached


def _unreached(task: RecheckTask, found: Sequence[ShapeRecheck]) -> Iterator[Rechecked]:
    """A winner that could not be checked must not pass for one that was."""
    called = {name for each in found for name in each.called}
    covered = {id for each in found for id in each.covered}
    errors = {each.shape.text: each.error for each in found}
    for record in task.shipped.records:
        if record.kernel in called and record.problem.id not in covered:
            shape = shape_of(record, task.workload)
            error = errors[shape.text] if shape else None
            yield Rechecked(
                **task.labels(shape or Shape(record.problem.key), record.kernel),
                table=str(task.table),
                key=record.problem.key,
                config=record.results[0].config,
                status="unreached",
                reasons=[
                    error or "no shape that the table shows leads to this call; name the shapes"
                ],
                passes=False,
            )
