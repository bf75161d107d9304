"""Searches that are put off while their configs compile, so that many kernels compile at once.

A program shows its next kernel only after this one is launched. So the launch takes a config that
was quick to compile and has passed the check, and the search runs later, on a copy of the call.
"""

import atexit
import contextvars
import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from autotune import settings
from autotune.backends.compile_pool import POOL
from autotune.checking.judges import QUORUM
from autotune.errors import DeviceLost, warn
from autotune.runtime import summary
from autotune.runtime.tuner import SEARCHING
from autotune.space.values import Point, text_of
from autotune.store.records import Problem
from autotune.store.store import Store
from autotune.tuning import call_copy
from autotune.tuning.bench import KernelBench
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.builder import Builder

MEMORY_SHARE = 1 / 16
"""Of the device's free memory, which all copies together may take."""


@dataclass(frozen=True)
class _Search:
    problem: Problem
    launched: Point
    """The config that the call was given meanwhile."""
    copied_bytes: int
    sources: frozenset[object]
    run: Callable[[], None]

    @property
    def is_compiled(self) -> bool:
        return self.sources <= POOL.compiled.keys()


class DeferredSearches:
    def __init__(self) -> None:
        self._searches: dict[str, _Search] = {}
        self._kernels: set[str] = set()
        self._seconds_searching = 0.0
        atexit.register(self._finish_at_exit)
        os.register_at_fork(after_in_child=self._searches.clear)

    def defer(
        self, bound: BoundCall, problem: Problem, search: Callable[[BoundCall], None]
    ) -> Point | None:
        """A config to launch now, or None if the caller is to search at once.

        `search` is called later, with a copy of the call.
        """
        with SEARCHING:
            if problem.id in self._searches:  # The program has begun to repeat itself.
                self.finish()
                return None
            self._kernels.add(problem.kernel)  # A program of one kernel would gain nothing.
            if len(self._kernels) == 1 or not self._can_defer(bound, problem):
                return None
            began = time.monotonic() - self._seconds_searching
            point = self._defer(call_copy.with_grids_recorded(bound), problem, search)
            seconds = time.monotonic() - self._seconds_searching - began
            summary.note(problem.kernel, "waited", seconds=seconds)
            return point

    def finish(self) -> None:
        with SEARCHING:
            while self._searches:
                self._run(self._compiled() or next(iter(self._searches.values())))

    def _can_defer(self, bound: BoundCall, problem: Problem) -> bool:
        if settings.undeferred() or not bound.backend.compiles or not call_copy.can_copy(bound):
            return False
        store, held = Store(), sum(search.copied_bytes for search in self._searches.values())
        return (
            bound.backend.has_room(int((held + call_copy.bytes_to_copy(bound.call)) / MEMORY_SHARE))
            # Only a search takes account of what is known to be wrong or to crash.
            and not (store.load(problem).measurements or store.crashed_config(problem))
        )

    def _defer(
        self, bound: BoundCall, problem: Problem, search: Callable[[BoundCall], None]
    ) -> Point | None:
        store, points = Store(), list(bound.domain.allowed(bound.domain.points()))
        if len(points) <= QUORUM:
            return None
        bench = KernelBench(bound, watch=lambda point: store.launching(problem, point.data))
        builder = bench.builder
        builds = [*map(builder.trace, points)]
        if any(build.failure or build.trace.is_partial for build in builds):
            return None
        voters = _voters(bound, points, builder)
        builder.compile_until(voters, lambda: True)
        builder.compile_in_background(points)
        self._search_while_compiling(builder, voters)
        if all(map(builder.is_compiled, points)):
            return None
        with store.lock(problem):
            # Another rank may have searched meanwhile.
            if store.load(problem).results or not _agree(bench, voters):
                return None
        copy = call_copy.copied(bound)
        self._searches[problem.id] = _Search(
            problem,
            voters[0],
            call_copy.bytes_to_copy(copy.call),
            frozenset(source.id for build in builds for source in build.trace.sources),
            functools.partial(contextvars.copy_context().run, _on_its_device, search, copy),
        )
        _finish_before_captures()
        if torch._C._current_graph_task_id() != -1:  # A training step ends with its backward pass.
            torch.autograd.Variable._execution_engine.queue_callback(self.finish)
        return voters[0]

    def _search_while_compiling(self, builder: Builder, points: Sequence[Point]) -> None:
        """Run the searches whose configs are compiled, until these points' are."""
        while True:
            builder.compile_until(points, lambda: self._compiled() is not None)
            if all(map(builder.is_ready, points)) or (ready := self._compiled()) is None:
                return
            self._run(ready)

    def _compiled(self) -> _Search | None:
        return next((search for search in self._searches.values() if search.is_compiled), None)

    def _run(self, search: _Search) -> None:
        began, problem = time.monotonic(), search.problem
        del self._searches[problem.id]
        try:
            search.run()
        except DeviceLost:
            self._searches.clear()
            raise
        except Exception:
            return  # It is not this caller's fault. The kernel's next call searches again.
        finally:
            self._seconds_searching += time.monotonic() - began
        failure = Store().load(problem).rejected().get(search.launched.text)
        if failure is not None and failure.status == "wrong":
            warn(
                f"{problem.kernel} was launched once with {search.launched}, which the whole list "
                f"has since outvoted ({failure.reason}); AUTOTUNE_NO_DEFER=1 waits for that vote"
            )

    def _finish_at_exit(self) -> None:
        if not hasattr(sys, "last_value"):  # After an error or Ctrl-C, the user wants to leave.
            with suppress(KeyboardInterrupt):
                self.finish()


def _voters(bound: BoundCall, points: Sequence[Point], builder: Builder) -> list[Point]:
    """The configs that compile soonest, with different tiles: those of one tile err alike."""
    by_cost = sorted(points, key=builder.compile_cost)
    tiles: dict[object, Point] = {}
    shapes: dict[object, Point] = {}
    for point in by_cost:
        config = bound.config(point)
        tiles.setdefault(tile := text_of(config.kwargs), point)
        shapes.setdefault((tile, config.num_warps), point)
    return [*dict.fromkeys([*tiles.values(), *shapes.values(), *by_cost])][:QUORUM]


def _agree(bench: KernelBench, voters: Sequence[Point]) -> bool:
    with bench.open():
        bench.check(voters)
        return not any(bench.failure(point) or bench.trials.doubts(point) for point in voters)


def _on_its_device(search: Callable[[BoundCall], None], bound: BoundCall) -> None:
    with torch.cuda.device_of(next(iter(bound.call.tensors.values()))):
        search(bound)


@functools.cache
def _finish_before_captures() -> None:
    """Nothing can be timed during a capture, and the graph would keep its config for good."""
    begin = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        DEFERRED.finish()
        begin(*args, **kwargs)

    torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign]


DEFERRED = DeferredSearches()
