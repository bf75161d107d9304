"""The bench that times a Triton kernel on a device."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from triton.runtime.errors import OutOfResources

from autotune import settings
from autotune.errors import AutotuneError, DeviceLost, one_line
from autotune.runtime.builder import Build, Builder
from autotune.runtime.compiler.binary import Failure
from autotune.runtime.compiler.pool import POOL
from autotune.runtime.device import has_gpu
from autotune.runtime.offer import Offer
from autotune.runtime.options import Options, call_by_name
from autotune.runtime.timer import Timed, Timer, make_timer
from autotune.runtime.trials import Trials
from autotune.search.bench import ROUND_SIZE, Outcome
from autotune.space.values import Point
from autotune.targets import INTERPRETER

HOPELESS = 1.5
"""A config this many times slower than the best after one sample gets no more."""
CONFIRMATION_US = 2e5
"""Slow kernels get fewer samples, to keep a confirmation near this long."""
FEWEST_CONFIRMATIONS = 11
LIST_BATCH = 128
"""Where all will be tried, there is nothing to learn from pausing often."""


class KernelBench:
    def __init__(
        self,
        offer: Offer,
        options: Options,
        recompile: bool = False,
        watch: Callable[[Point], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`watch` is entered around each point's first launch."""
        self._is_raced_whole = options.is_raced_whole
        self._watch = watch
        if offer.target is not INTERPRETER:
            POOL.start()
        self.trials = Trials(offer, options)
        self.builder = Builder(offer, self.trials.launch, recompile)
        self.timer: Timer = make_timer(offer.target, options.do_bench)
        self._timed: dict[Point, Timed] = {}
        self._last_us: dict[Point, float] = {}
        self._failed: dict[Point, Outcome] = {}
        self._fastest_possible = 0.0
        if options.work is not None and options.do_bench is None:
            work = call_by_name(options.work, offer.call.named)
            self._fastest_possible = offer.target.fastest_possible_us(work)

    @contextmanager
    def open(self) -> Iterator["KernelBench"]:
        """However this ends, the caller's tensors are left as they were found."""
        with torch.no_grad():
            try:
                self.trials.prepare()
                yield self
            except BaseException:
                if _device_error() is None:
                    self.trials.finish()
                raise
            self.trials.finish()

    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        """The first candidates to be compiled. The next few go on compiling during the round."""
        if self._is_raced_whole:
            return list(itertools.islice(candidates, LIST_BATCH))
        count = min(most, ROUND_SIZE)
        window = [incumbent, *itertools.islice(candidates, min(most, count + settings.workers()))]
        ready = self.builder.compile_ahead(
            [point for point in window if point not in self._failed], count + 1, deadline
        )
        return [point for point in window[1:] if point in ready or point in self._failed][:count]

    def sweep(self, points: Sequence[Point], deadline: float) -> dict[Point, Outcome]:
        points = self._admit(points, deadline)
        samples = self._measure(points, 1)
        best = min((min(times) for times in samples.values()), default=0)
        hopeful = [p for p in samples if samples[p][0] <= HOPELESS * best or p == points[0]]
        if more := self.timer.sweep_samples - 1:
            for point, times in self._measure(hopeful, more, warm=True).items():
                samples[point] += times
        return self._outcomes(points, samples)

    def confirm(self, points: Sequence[Point]) -> dict[Point, Outcome]:
        pass_us = sum(self._last_us.get(point, 0) for point in points)
        affordable = max(FEWEST_CONFIRMATIONS, int(CONFIRMATION_US / (pass_us or 1)))
        return self.measure(points, min(self.timer.confirm_samples, affordable))

    def measure(self, points: Sequence[Point], samples: int) -> dict[Point, Outcome]:
        points = self._admit(points, float("inf"))
        return self._outcomes(points, self._measure(points, samples))

    def against(
        self, rival: Callable[[], object], points: Sequence[Point]
    ) -> tuple[Outcome, dict[Point, Outcome]]:
        """Time something else, such as a library call, in turns with the points."""
        points = self._admit(points, float("inf"))
        timed: dict[Point | None, Timed] = {None: Timed(rival)}
        timed |= {point: self._timed[point] for point in points if self.failure(point) is None}
        self.timer.warm_up(timed[None])
        samples = self.timer.measure(timed, self.timer.confirm_samples)
        ours = {point: times for point, times in samples.items() if point is not None}
        return Outcome(samples=samples[None]), self._outcomes(points, ours)

    def _admit(self, points: Sequence[Point], deadline: float) -> list[Point]:
        """Build and check the points that are new, and return those that are ready."""
        builds = self.builder.build([p for p in points if p not in self._failed], deadline)
        for point, build in builds.items():
            if point in self._timed:
                continue
            if point != points[0] and time.monotonic() > deadline:
                break
            if build.failure is not None:
                status, reason = build.failure.status, build.failure.reason
                self._failed[point] = Outcome(status, reason, same_as=build.same_as)
                continue
            with self._watch(point):
                failure = self._first_launch(point, build)
            if failure is None:
                self._timed[point] = self.trials.timed(build)
            else:
                self._failed[point] = Outcome(failure.status, failure.reason)
        return [point for point in points if point in self._timed or point in self._failed]

    def _first_launch(self, point: Point, build: Build) -> Failure | None:
        try:
            failure = self.trials.first_launch(point, build)
        except AutotuneError:
            raise
        except OutOfResources as error:
            failure = Failure("too_large", one_line(error))
        except Exception as error:
            failure = Failure("launch_error", one_line(error))
        if (fatal := _device_error()) is not None:
            raise DeviceLost(
                f"{point} broke this process's GPU context ({fatal}); the next run will skip "
                "it, and isolate=True survives such configs"
            )
        return failure

    def exclude(self, failures: Mapping[Point, Outcome]) -> None:
        """Take these points' failures as known, and neither compile nor launch them."""
        self._failed |= failures

    def hear(self, witnesses: Sequence[Point]) -> None:
        """Let points vote on the right answer without timing them."""
        self._admit(witnesses, float("inf"))

    def failure(self, point: Point) -> Outcome | None:
        """Why a point that was tried is out. Later votes can still turn against it."""
        if point not in self._failed and (fault := self.trials.fault(point)):
            return Outcome("wrong", fault)
        return self._failed.get(point)

    def _measure(
        self, points: Sequence[Point], samples: int, warm: bool = False
    ) -> dict[Point, tuple[float, ...]]:
        timed = {point: self._timed[point] for point in points if self.failure(point) is None}
        if timed and not warm:
            self.timer.warm_up(next(iter(timed.values())))
        return self.timer.measure(timed, samples)

    def _outcomes(
        self, points: Sequence[Point], samples: Mapping[Point, tuple[float, ...]]
    ) -> dict[Point, Outcome]:
        for point, times in samples.items():
            self._last_us[point] = median = statistics.median(times)
            if median < self._fastest_possible:
                least = f"the {self._fastest_possible:.1f} us that the hardware's peak allows"
                self._failed[point] = Outcome("wrong", f"took {median:.1f} us, less than {least}")
        return {point: self.failure(point) or Outcome(samples=samples[point]) for point in points}


def _device_error() -> str | None:
    """The error that an illegal access leaves behind, after which nothing more can run."""
    try:
        if has_gpu():
            torch.cuda.current_stream().synchronize()
    except RuntimeError as error:
        return one_line(error)
    return None
