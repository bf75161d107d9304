"""How many programs a config launches, found without compiling or running anything."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from autotune.backends.triton_api import Launch
from autotune.space.values import Point, canonical
from autotune.targets import KNOBS
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.dry_run import start_configs_used
from autotune.tuning.rehearsal import Rehearsal, Stop, rehearse


class ProgramCounter:
    """Counts the grid of the first launch that takes a tuned parameter, or else of the first."""

    def __init__(self, bound: BoundCall) -> None:
        self._bound = bound
        self._counts: dict[str, int | None] = {}

    def __call__(self, points: Sequence[Point]) -> list[int | None]:
        """None where the host code fails, or computes something before it launches."""
        # Compiler knobs seldom change a grid, and multiply the number of points many times over.
        texts = [canonical({a: v for a, v in p.data.items() if a not in KNOBS}) for p in points]
        new = {text: p for text, p in zip(texts, points, strict=True) if text not in self._counts}
        if new:
            with self._bound.host_state.restored(), start_configs_used(self._bound.backend):
                self._counts |= {text: self._count(point) for text, point in new.items()}
        return [self._counts[text] for text in texts]

    def _count(self, point: Point) -> int | None:
        bound, run = self._bound, partial(self._bound.launch, self._bound.candidate(point))
        with suppress(Exception):
            return rehearse(partial(_UntilLaunch, bound, point), run)[0].programs
        return None


class _UntilLaunch(Rehearsal):
    """It computes nothing, so it is quick, and adds nothing to a graph that is being captured."""

    def __init__(self, bound: BoundCall, point: Point) -> None:
        super().__init__(bound, fill=None)
        self._axes = point.keys()
        self.programs: int | None = None

    def undone(self) -> ExitStack:
        """Reading the generators' states is slow, so the counter does that once for many runs."""
        (undo := ExitStack()).callback(self.bound.host_state.restore)
        return undo

    def on_launch(self, launch: Launch) -> None:
        super().on_launch(launch)
        is_tuned = not self._axes.isdisjoint(launch.kernel.arg_names)
        if is_tuned or self.programs is None:
            self.programs = launch.programs
        if is_tuned:
            raise Stop

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if self.touches_no_data(operator):
            return run()
        # These are such as `out.zero_()`, and a server's sort of tokens by expert.
        if len(self.outputs(operator, given)) == 1 or not operator._schema.returns:
            return self.skip(operator, given, run)
        raise Stop
