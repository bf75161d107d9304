"""The bench that turns a kernel's configs into times or failures.

Each config is built, launched once to be checked, and only then timed. The search drives the
bench through `take`, `sweep` and `confirm`, which `search.bench.Bench` describes. Code that
already knows which configs it wants opens one with `checked_arms`.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

from autotune import settings
from autotune.device.timing import Arm, CustomTimer, Timer
from autotune.device.triton_api import triton_error_for
from autotune.search.bench import ROUND_SIZE, Figures, Outcome
from autotune.space.values import Point
from autotune.tuning.builder import ProgramCounter
from autotune.tuning.call import BoundCall
from autotune.tuning.trials import Trials

SLOW_FACTOR = 1.5
"""A config this many times slower than the best after one sample gets no more."""
CONFIRMATION_US = 2e5
"""Slow kernels get fewer samples, to keep a confirmation near this long."""
FEWEST_CONFIRMATIONS = 11
LIST_BATCH = 128
"""When all configs will be tried, small batches gain nothing."""


@contextmanager
def checked_arms(
    bound: BoundCall, points: Sequence[Point] = (), isolate: bool = False
) -> Iterator["KernelBench"]:
    """Open a bench on which `points` have been compiled and checked, and so can be timed."""
    with KernelBench(bound).open(isolate) as bench:
        bench.check(points)
        if bench.arms:  # Undo the last trial, since another bench may now save the same tensors.
            next(iter(bench.arms.values())).prepare()
        yield bench


class KernelBench:
    def __init__(
        self,
        bound: BoundCall,
        recompile: bool = False,
        watch: Callable[[Point], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`watch` is entered around each point's first launch, which may kill the process."""
        self._bound, self._watch = bound, watch
        self.trials = Trials(bound, recompile)
        self.builder = self.trials.builder
        self.count_programs = ProgramCounter(bound, self.trials.state)
        self.arms: dict[Point, Arm] = {}
        """The points that have been launched. The vote may still hold that one is wrong."""
        self._failed: dict[Point, Outcome] = {}
        self._last_us: dict[Point, float] = {}
        self._fastest_possible = 0.0
        if bound.options.work is not None and bound.options.do_bench is None:
            self._fastest_possible = bound.backend.target.fastest_possible_us(bound.work)

    @cached_property
    def timer(self) -> Timer:
        options, backend = self._bound.options, self._bound.backend
        if options.graph_calls:
            return backend.new_graph_timer(options.graph_calls)
        return CustomTimer(options.do_bench) if options.do_bench else backend.new_timer()

    @contextmanager
    def open(self, isolate: bool = False, is_suspect: bool = False) -> Iterator["KernelBench"]:
        """If a config `is_suspect` of having killed a process, even the interpreter isolates."""
        with self.trials.open(is_suspect or (isolate and self._bound.backend.can_isolate)):
            self.trials.run_reference()
            yield self

    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        """Return the candidates that compile first. The next few compile during the round."""
        if self._bound.options.tries_all:
            return list(itertools.islice(candidates, LIST_BATCH))
        count = min(most, ROUND_SIZE)
        window = list(itertools.islice(candidates, min(most, count + settings.workers())))
        wanted = [point for point in (incumbent, *window) if point not in self._failed]
        ready = self.builder.compile_ahead(wanted, count + 1, deadline)
        return [point for point in window if point in ready or point in self._failed][:count]

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        """Time each point once, and then the incumbent and the promising ones a few times more."""
        points = self.check(points, deadline)
        samples = self._sample(points, 1)
        limit = SLOW_FACTOR * min((min(times) for times in samples.values()), default=0)
        close = [point for point in samples if samples[point][0] <= limit or point == points[0]]
        if more := self.timer.sweep_samples - 1:
            for point, times in self._sample(close, more, is_warm=True).items():
                samples[point] += times
        return self._outcomes(points, samples)

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        pass_us = sum(self._last_us.get(point, 0) for point in points)
        affordable = max(FEWEST_CONFIRMATIONS, int(CONFIRMATION_US / (pass_us or 1)))
        return self.measure(points, min(self.timer.confirm_samples, affordable))

    def measure(self, points: Sequence[Point], samples: int) -> dict[Point, Outcome]:
        points = self.check(points)
        return self._outcomes(points, self._sample(points, samples))

    def check(self, points: Sequence[Point], deadline: float = math.inf) -> list[Point]:
        """Build and check the points that are new. Returns all but those that missed `deadline`."""
        wanted = [point for point in points if point not in self._failed]
        for point, build in self.builder.build_each(wanted, deadline):
            if point in self.arms or (point != points[0] and time.monotonic() > deadline):
                continue
            if build.failure:
                self._failed[point] = build.failure
                # If the host code raised, the hooks have seen that already, in the dry run.
                if not build.error and (error := self._tritons_error(point)):
                    self.trials.hooks.tell_failure(build.candidate, error)
                continue
            with self._watch(point):
                if failure := self.trials.first_launch(point, build):
                    self._failed[point] = failure
                else:
                    self.arms[point] = self.trials.arm(build)
        return [point for point in points if point in self.arms or point in self._failed]

    def exclude(self, failures: Mapping[Point, Outcome]) -> None:
        """Take these points' failures as known, and neither compile nor launch them."""
        self._failed |= failures

    def failure(self, point: Point) -> Outcome | None:
        """Return why a point that was tried is out. Later votes can change the answer."""
        if point not in self._failed and (fault := self.trials.checker.fault(point)):
            return Outcome("wrong", fault)
        return self._failed.get(point)

    def arm(self, point: Point) -> Arm | None:
        """Return a checked point's arm, or None if it failed. A duplicate gets its original's."""
        if (failure := self.failure(point)) is None:
            return self.arms[point]
        return self.arm(failure.same_as) if failure.same_as else None

    def errors(self) -> list[Exception]:
        """Return what Triton would have raised for the configs that cannot be built or launched."""
        return list(filter(None, map(self._tritons_error, self._failed)))

    def _tritons_error(self, point: Point) -> Exception | None:
        if (build := self.builder.builds.get(point)) and build.error:
            return build.error
        return triton_error_for(self._failed[point], self._bound.backend.target.lds_bytes)

    def _sample(
        self, points: Sequence[Point], count: int, is_warm: bool = False
    ) -> dict[Point, tuple[float, ...]]:
        arms = {point: self.arms[point] for point in points if self.failure(point) is None}
        if arms and not is_warm:
            self.timer.warm_up(next(iter(arms.values())))
        return self.timer.measure(arms, count)

    def _outcomes(
        self, points: Sequence[Point], samples: Mapping[Point, tuple[float, ...]]
    ) -> dict[Point, Outcome]:
        for point, times in samples.items():
            self._last_us[point] = median = statistics.median(times)
            if median < self._fastest_possible:  # It cannot have done all its work.
                least = f"the {self._fastest_possible:.1f} us that the hardware's peak allows"
                self._failed[point] = Outcome("wrong", f"took {median:.1f} us, less than {least}")
        return {
            point: replace(
                self.failure(point) or Outcome(samples=samples[point]), figures=self._figures(point)
            )
            for point in points
        }

    def _figures(self, point: Point) -> Figures:
        (programs,) = self.count_programs([point])
        if (build := self.builder.builds.get(point)) is None:
            return Figures(programs)
        return Figures(programs, build.largest("lds_bytes"), build.largest("registers") or None)
