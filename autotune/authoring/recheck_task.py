"""Rechecking the shipped winners that a workload uses for one shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec import structs

from autotune.authoring.calls import Stop, TunedCall, first_call, run_calls
from autotune.authoring.margins import TOLERANCE, lead_over_library
from autotune.authoring.results import Rechecked
from autotune.authoring.shipped import Shipped, shape_of
from autotune.authoring.task import AuthoringTask, Wanted
from autotune.authoring.updates import update_for
from autotune.authoring.winners import ShippedWinner, contenders
from autotune.errors import DeviceLost, InputError, TuningError
from autotune.inputs.shape import Shape
from autotune.store.records import Record
from autotune.store.store import Store
from autotune.targets import INTERPRETER
from autotune.tuning.bound_call import BoundCall


@dataclass
class ShapeRecheck:
    shape: Shape
    rows: list[Rechecked] = field(default_factory=list)
    called: set[str] = field(default_factory=set)
    """The tuned kernels that the workload called, shipped or not."""
    covered: set[str] = field(default_factory=set)
    superseded: set[str] = field(default_factory=set)
    """Like `covered`, the ids of records in the table."""
    updates: list[Record] = field(default_factory=list)
    error: str | None = None


@dataclass
class RecheckTask(AuthoringTask[ShapeRecheck]):
    table: Path = Path()
    shapes: Sequence[Shape] = ()
    are_named: bool = False
    """Shapes that are read from the table may be another workload's, and so need not work."""
    tolerance: float = TOLERANCE
    update: bool = False

    @cached_property
    def shipped(self) -> Shipped:
        return Shipped(self.table, self.backend.target)

    def check(self, items: Sequence[Shape]) -> None:
        super().check(items if self.are_named else ())

    def prepare(self) -> None:
        super().prepare()
        self.compile_ahead(self.shapes, self._contenders)

    def _contenders(self, shape: Shape) -> Wanted:
        if bound := first_call(self.workload, shape, self.backend):
            for record in self.shipped.records_for(bound)[:1]:
                yield bound, contenders(bound, record)[: None if self.target is None else 1]

    def receive(self, value: ShapeRecheck) -> None:
        for row in value.rows:
            Store().save(row)

    def examine(self, shape: Shape) -> ShapeRecheck:
        found, winners, library = ShapeRecheck(shape), list[ShippedWinner](), None

        def choose(bound: BoundCall) -> TunedCall:
            """Checked before the workload launches it, since it may crash."""
            found.called.add(bound.tunable.name)
            winner = ShippedWinner(bound, self.shipped)
            is_looked_up = winner.record is not None or bound.has_choice
            if (self.are_named and is_looked_up) or self._is_for(shape, winner.record):
                winners.append(winner)
            if (point := winner.check()) is None:
                raise Stop
            return TunedCall(bound, point)

        try:
            library = run_calls(self.workload, shape, self.backend, choose).library
        except InputError as error:
            if self.are_named or winners:
                raise
            found.error = str(error)
        library = None if self.backend.target is INTERPRETER else library
        for winner in winners:
            if self.target is None:
                winner.time(library, self.tolerance)
            row = self._row(shape, winner)
            found.covered |= winner.covers
            if self.update and not row.passes:
                row = self._updated(row, winner, library, found)
            found.rows.append(row)
        return found

    def _is_for(self, shape: Shape, record: Record | None) -> bool:
        """Another record's shape may lead to the same call, or to its bucket."""
        return record is not None and (shape_of(record, self.workload) or shape).text == shape.text

    def _row(self, shape: Shape, winner: ShippedWinner) -> Rechecked:
        return Rechecked(
            **self.labels(shape, winner.bound.tunable.name),
            table=str(self.table),
            key=winner.lookup.problem.key,
            config=winner.config,
            status=winner.status,
            reasons=winner.reasons,
            margins=winner.margins,
            launches=winner.launches,
            notes=winner.notes,
            passes=winner.status == "ok",
        )

    def _updated(
        self,
        row: Rechecked,
        winner: ShippedWinner,
        library: Callable[[], object] | None,
        found: ShapeRecheck,
    ) -> Rechecked:
        try:
            how, record = update_for(winner, library, self.given_for(found.shape))
        except DeviceLost:
            raise
        except TuningError as error:
            return structs.replace(row, reasons=[*row.reasons, f"it was not updated: {error}"])
        self.shipped.add(record)
        found.updates.append(record)
        if winner.record and winner.is_from_this_gpu:
            found.superseded.add(winner.record.problem.id)
        result, reasons = record.results[0], row.reasons
        # The table is then the best there is, and someone should still hear of the loss, once.
        lead = lead_over_library(winner.library_gain)
        if is_behind := result.library and not lead.holds(result.library, self.tolerance):
            reasons = [*reasons, "no config won back its margin over the library"]
        return structs.replace(
            row, update=how, updated_config=result.config, reasons=reasons, passes=not is_behind
        )
