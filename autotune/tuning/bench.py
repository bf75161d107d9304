"""Turns the configs of one call into times or failures, in a way that the caller sees none of.

A `KernelBench` builds each config, launches it to have it checked, and only then times it. The
search drives it through the methods that `search.bench.Bench` describes. Code that already knows
which configs it wants opens one with `checked_arms`.

`Trials` makes the launches. A config's first trial runs under `ProtectedRun`, which passes it a
private copy of whatever it is about to write, and the `Checker` judges what it leaves there. Timed
trials get those copies as their arguments, so that most need no observer. With isolation, each
launch of a first trial is first made in a sandbox, since an illegal access would end this process.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from triton.runtime.errors import OutOfResources

from autotune import settings
from autotune.checking.checker import RETURNED, Checker, flaws_in, load_checking_kernels
from autotune.checking.closeness import nudges
from autotune.checking.tensors import (
    LiveTensors,
    allocation_of,
    argument_of,
    copy_of,
    kernel_access,
    record_launches,
    tensors_in,
)
from autotune.checking.trial_memory import (
    CopiesDropped,
    HostState,
    Observation,
    Output,
    ProtectedRun,
    Redirecting,
    Refused,
    TrialMemory,
    Vet,
)
from autotune.device.sandbox import Sandbox, SandboxUnavailable
from autotune.device.timing import Arm, CustomTimer, Timer
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch, triton_error_for
from autotune.errors import AutotuneError, DeviceLost, TuningError, advise, warn
from autotune.fingerprint import EVERY_FIELD
from autotune.search.bench import ROUND_SIZE, Figures, Outcome
from autotune.space.values import Point
from autotune.store.records import CRASHES, EMPTY
from autotune.tuning.builder import Build, Builder, dry_run, failure_from
from autotune.tuning.call import BoundCall
from autotune.tuning.rehearsal import ProgramCounter, start_configs_used
from autotune.tuning.tunable import Candidate, call_by_name

SLOW_FACTOR = 1.5
"""A config this many times slower than the best after one sample gets no more."""
CONFIRMATION_US = 2e5
"""Slow kernels get fewer samples, to keep a confirmation near this long."""
FEWEST_CONFIRMATIONS = 11
SMALL_BUDGET = 48
"""With a budget of fewer configs, the likeliest are worth waiting for."""
LIST_BATCH = 128
"""When all configs will be tried, small batches gain nothing."""

IS_TRYING = ContextVar("is_trying", default=False)
"""Whether this thread's launches are trials, and not the program's own."""

Result = TypeVar("Result")
_Tensors = dict[str, torch.Tensor]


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
        may_give_up: bool = False,
    ) -> None:
        """`watch` is entered around each point's first launch, which may kill the process.

        A bench that `may_give_up` does not wait for compiles that are sure to spill heavily.
        """
        self._bound, self._watch, self._may_give_up = bound, watch, may_give_up
        self.trials = Trials(bound, recompile)
        self.builder = self.trials.builder
        self.count_programs = ProgramCounter(bound, self.trials.state)
        self.arms: dict[Point, Arm] = {}
        """The points that have been launched. The vote may still hold that one is wrong."""
        self.failed: dict[Point, Outcome] = {}
        """The points that are out for good. One that is put here is never compiled or launched."""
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
        bound = self._bound
        can_isolate = bound.backend.can_isolate or bool(bound.options.named_knobs)
        with self.trials.open(is_suspect or (isolate and can_isolate)):
            self.trials.run_reference()
            if bound.options.trusts_baseline and (baseline := bound.baseline):
                self.check([baseline])
                if failure := self.failure(baseline):
                    raise TuningError(f"its own launch cannot be repeated: {failure.reason}")
            yield self

    def take(
        self, incumbent: Point, candidates: Iterator[Point], most: int, deadline: float
    ) -> list[Point]:
        """Return the candidates that compile first. The next few compile during the round.

        With a small budget, wait for the likeliest candidates, except the slowest to compile.
        """
        if (options := self._bound.options).tries_all:
            return list(itertools.islice(candidates, LIST_BATCH))
        count = min(most, ROUND_SIZE)
        window = list(itertools.islice(candidates, min(most, count + settings.workers())))
        wanted = [point for point in (incumbent, *window) if point not in self.failed]
        is_small = options.budget and (options.budget.configs or math.inf) < SMALL_BUDGET
        likeliest = wanted[: count + 1] if is_small else []
        ready = self.builder.compile_ahead(wanted, count + 1, deadline, likeliest)
        return [point for point in window if point in ready or point in self.failed][:count]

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
        wanted = [point for point in points if point not in self.failed]
        for point, build in self.builder.build_each(wanted, deadline):
            if point in self.arms or (point != points[0] and time.monotonic() > deadline):
                continue
            self._check_one(point, build)
            gives_up = self._may_give_up and build.is_short_of_registers
            if gives_up and not self.failure(self.original(point)):
                others = [other for other in wanted if other != self._bound.baseline]
                self.builder.give_up_on_fewer_warps(build, others)
        return [point for point in points if point in self.arms or point in self.failed]

    def _check_one(self, point: Point, build: Build) -> None:
        if dependence := self._dependence(point):
            self.failed[point] = dependence
        elif build.failure:
            self.failed[point] = build.failure
            # If the host code raised, the hooks have seen that already, in the dry run.
            if not build.error and (error := self._tritons_error(point)):
                self.trials.tell_failure(build.candidate, error)
        else:
            with self._watch(point):
                launched = self.trials.first_launch(point, build)
            if isinstance(launched, Arm):
                self.arms[point] = launched
            else:
                self.failed[point] = launched

    def failure(self, point: Point) -> Outcome | None:
        """Return why a point that was tried is out. Later trials can change the answer."""
        return self._own_failure(point) or self._dependence(point)

    def _dependence(self, point: Point) -> Outcome | None:
        """Rule out a point that changes named knobs on which the program has been seen to depend.

        If one value of a knob gives a wrong result, another may be right only for today's data.
        """
        if not (changed := self._changed_knobs(point)):
            return None
        for other in (*self.arms, *self.failed):
            failure, blamed = self._own_failure(other), self._changed_knobs(other)
            if failure and failure.status in ("wrong", *CRASHES) and blamed and blamed <= changed:
                names = " and ".join(sorted(blamed))
                return Outcome("pruned", f"the program depends on {names}: {other} fails")
        return None

    def _changed_knobs(self, point: Point) -> set[str]:
        own = self._bound.baseline or point
        return {name for name in self._bound.options.named_knobs if point[name] != own[name]}

    def _own_failure(self, point: Point) -> Outcome | None:
        if point not in self.failed and (fault := self.trials.checker.fault(point)):
            return Outcome("wrong", fault)
        return self.failed.get(point)

    def arm(self, point: Point) -> Arm | None:
        """Return a checked point's arm, or None if it failed. A duplicate gets its original's."""
        original = self.original(point)
        return None if self.failure(original) else self.arms[original]

    def original(self, point: Point) -> Point:
        """Return the earlier point that has the same code, or else the point itself."""
        failure = self.failed.get(point)
        return (failure and failure.same_as) or point

    def errors(self) -> list[Exception]:
        """Return what Triton would have raised for the configs that cannot be built or launched."""
        return list(filter(None, map(self._tritons_error, self.failed)))

    def _tritons_error(self, point: Point) -> Exception | None:
        if (build := self.builder.builds.get(point)) and build.error:
            return build.error
        return triton_error_for(self.failed[point], self._bound.backend.target.lds_bytes)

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
                self.failed[point] = Outcome("wrong", f"took {median:.1f} us, less than {least}")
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


class Trials:
    """The trials of one call. They must all be made inside `open`."""

    def __init__(
        self, bound: BoundCall, recompile: bool = False, state: HostState | None = None
    ) -> None:
        self._bound, self._options = bound, bound.options
        self.state = state or bound.snapshot()
        self._memory = TrialMemory(bound.call.tensors, bound.backend.has_room)
        if bound.options.in_place:
            self._memory.stop_copying()
        self.inputs = self._memory.inputs.keys()  # A live view of the names that trials have read.
        self._live = LiveTensors()
        self._sandbox: Sandbox | None = None
        self._needs_observer: dict[Candidate, bool] = {}
        """For each config that has run, whether it writes more than its replaceable arguments."""
        self._call_on_copies, self._copies_in_call = bound, 0
        # Neither of these may refer back to this object. A cycle would keep the tensors alive.
        self.builder = Builder(bound, recompile, self.state)
        options = bound.options
        self.checker = Checker(
            self._memory, options.check, options.tolerance, trusts_first=options.trusts_baseline
        )

    @contextmanager
    def open(self, isolate: bool = False) -> Iterator[None]:
        """Restore all that the caller can see, however the block ends.

        The one exception is a tensor that the kernel only writes, if the GPU had no room to copy
        it. The winner's real launch overwrites that, as under Triton's tuner.
        """
        backend = self._bound.backend
        with torch.no_grad(), LAUNCH_RECEIVER.installed():
            self._sandbox = Sandbox.acquire(backend) if isolate else None
            token = IS_TRYING.set(True)
            try:
                for path, tensor in self._bound.call.tensors.items():
                    load_checking_kernels(tensor.dtype, tensor.device)
                    # A function may write these in ways that no observer sees, even in a dry run.
                    is_protected = argument_of(path) in self._options.protected
                    if is_protected and self._bound.tunable.kernel is None:
                        self._memory.save(tensor, in_place=True)
                yield
            finally:
                if self._sandbox is not None:
                    self._sandbox.release()
                if backend.fatal_error() is None:
                    self._finish()
                self.state.restore()
                IS_TRYING.reset(token)

    def _finish(self) -> None:
        """Make the call of `pre_hook` that follows the last trial, and restore the tensors."""
        hook, last = self._options.pre_hook, next(reversed(self._needs_observer), None)
        try:
            if hook and last:
                self._run_protected(lambda bound: bound.call_hook(hook, last, reset_only=True))
        finally:
            self._memory.reset(is_final=True)

    def tell_failure(self, candidate: Candidate, error: Exception) -> None:
        """Show the hooks the error of a config that is known to fail, and so is never launched."""

        def call_both(candidate: Candidate) -> None:
            self._bound.call_hook(self._options.pre_hook, candidate)
            self._bound.call_hook(self._options.post_hook, candidate, exception=error)

        if self._options.post_hook is not None:  # Only a dry run protects what they write.
            dry_run(self._bound, self.state, candidate, call_both)

    def run_reference(self) -> None:
        """Give the checker the reference's outputs. This must come before any trial."""
        options, call = self._options, self._bound.call
        for name in options.reset_to_zero:
            if name in call.tensors and call.tensors[name].any():
                advise(
                    f"{self._bound.tunable.name}: {name} is in reset_to_zero but arrives non-zero; "
                    "it is restored between trials and never zeroed, so zero it before each call"
                )
        if options.reference is not None:
            with self.state.restored():
                self.checker.expect(partial(self._reference_outputs, self._bound))

    def _reference_outputs(self, bound: BoundCall) -> _Tensors:
        assert self._options.reference is not None
        returned = call_by_name(self._options.reference, bound.call.arguments)
        named = returned if isinstance(returned, Mapping) else {RETURNED: returned}
        return {
            self._bound.call.stored_path(path): tensor
            for name, value in named.items()
            for path, tensor in tensors_in(value, name, EVERY_FIELD).items()
        }

    def first_launch(self, point: Point, build: Build) -> Arm | Outcome:
        """Launch a build, and hand its outputs to the checker. Returns its arm, or its failure."""
        trial: Callable[[], object] = partial(self._run, build)
        if self._options.check is not False:
            instructions = build.matrix_instructions
            trial = partial(self.checker.submit, point, instructions, self.observe, self._nudged)
        result = self._or_failure(trial)
        if (fatal := self._bound.backend.fatal_error()) is not None:
            raise DeviceLost(
                f"{point} broke this process's GPU context ({fatal}); the next run will skip "
                "it, and isolate=True survives such configs"
            )
        arm = Arm(partial(self._launch_again, build), partial(self._reset, keep_new=True))
        return result if isinstance(result, Outcome) else arm

    def _or_failure(self, trial: Callable[[], Result]) -> Result | Outcome:
        """Return a trial's result, or its error if that is the config's fault.

        From Python 3.12 on, an error that a `contextmanager` swallows ends up in a reference cycle,
        which would keep the caller's tensors alive.
        """
        try:
            return trial()
        except Refused as refused:
            failure: Outcome = refused.args[0]
            return failure
        except Exception as error:
            is_ours = isinstance(error, AutotuneError) and not isinstance(error, OutOfResources)
            if is_ours or self._bound.tunable.must_raise(error):
                raise
            return failure_from(error, "launch_error")

    def observe(self, point: Point) -> Observation:
        """Return what one launch of a built point leaves in the tensors it writes or returns."""
        return self._observe(self.builder.builds[point])

    def doubts(self, point: Point) -> list[str]:
        """Return a note on each of a point's outputs that could not be checked."""
        doubts = self.checker.doubts(point)
        doubts |= dict.fromkeys(self._memory.oversized, "the GPU has no room to compare it")
        return [f"{name} is unchecked: {doubt}" for name, doubt in doubts.items()]

    def flaws(self, build: Build) -> dict[str, str]:
        """Return what about this call's data keeps a check of a build from being conclusive."""
        tensors = self._bound.call.tensors
        empty = {name: EMPTY for name, tensor in tensors.items() if not tensor.numel()}
        if self._options.check is False or not tensors:
            return empty
        seen = self._or_failure(partial(self._observe, build))
        # That the build fails on this data is conclusive.
        if isinstance(seen, Outcome) or self._memory.oversized:
            return empty
        return empty | flaws_in(self._memory, seen.outputs)

    def _observe(self, build: Build) -> Observation:
        run, returned = self._run(build)
        seen = self._memory.take_outputs(partial(self._launch_again, build), run.written, run.read)
        for name, tensor in returned.items():
            seen.outputs[name] = Output(tensor, torch.ones_like(tensor, dtype=torch.bool))
        return seen

    def _run(self, build: Build) -> tuple[ProtectedRun, _Tensors]:
        """Run a build under `ProtectedRun`. Return that observer and the returned tensors."""
        vetted: set[object] = set()
        is_new = build.candidate not in self._needs_observer

        def vet(launch: Launch) -> Outcome | None:
            identity = _identity(launch)
            if identity in vetted:  # Triton's own tuner, inside a function, repeats its launches.
                return None
            vetted.add(identity)
            if build.is_partial and (failure := self.builder.compile_unforeseen(launch)):
                return failure
            return self._try_in_sandbox(launch) if is_new else None

        host_code = partial(BoundCall.launch_between_hooks, candidate=build.candidate)
        run, returned = self._run_protected(host_code, vet)
        self._needs_observer[build.candidate] = run.has_redirected
        return run, returned

    def _run_protected(
        self, host_code: Callable[[BoundCall], Any], vet: Vet = lambda launch: None
    ) -> tuple[ProtectedRun, _Tensors]:
        """Repeat a run until all that it writes was private from its start.

        Code that no observer sees, such as an extension's, reads only the copies that it is given.
        """
        memory = self._memory
        while True:
            self._reset()
            for tensor in self.checker.expected_arguments:
                memory.save(tensor)
            run, copies = ProtectedRun(memory, self._live, vet), len(memory.copies)
            with suppress(CopiesDropped), self.state.restored():
                returned = self._copy_result(run.run(partial(host_code, self._private_call())))
                if len(memory.copies) == copies:
                    return run, returned

    def _try_in_sandbox(self, launch: Launch) -> Outcome | None:
        if self._sandbox is None:
            return None
        arguments = launch.arguments
        found = kernel_access(launch.kernel, arguments)
        read = tensors_in([arguments[name] for name in found.reads] if found else arguments)
        addresses = set(map(allocation_of, read.values()))
        try:
            return self._sandbox.vet(launch, addresses, self._memory.unwritten_allocations())
        except SandboxUnavailable as error:
            self._sandbox = None
            if self._options.named_knobs:
                raise TuningError(f"its knobs cannot be tried in isolation: {error}") from None
            warn(f"{launch.kernel.__name__} is tuned without isolation: {error}")
            return None

    def _launch_again(self, build: Build) -> Any:
        launch = partial(self._private_call().launch_between_hooks, build.candidate)
        if self._needs_observer[build.candidate]:
            return Redirecting(self._memory).run(launch)
        return launch()

    def _private_call(self) -> BoundCall:
        """Return the call with private copies in place of the arguments that can be replaced."""
        if self._copies_in_call != (count := len(self._memory.copies)):
            moved = {
                name: self._memory.redirect(value)
                for name, value in self._bound.call.arguments.items()
                if _is_replaceable(value)
            }
            self._call_on_copies, self._copies_in_call = self._bound.with_arguments(moved), count
        return self._call_on_copies

    def _reset(self, keep_new: bool = False) -> None:
        self._memory.reset()
        self.state.restore(keep_new)

    def _copy_result(self, returned: Any) -> _Tensors:
        tensors = tensors_in(returned, RETURNED, EVERY_FIELD)
        return {name: copy_of(self._memory.redirect(tensor)) for name, tensor in tensors.items()}

    def _nudged(self, point: Point | None) -> Iterator[_Tensors]:
        """Yield a point's outputs, or for None the reference's, on several sets of nudged inputs.

        Nudging needs private copies of the inputs too, so it has a memory of its own.
        """
        twin, builds = Trials(self._bound, state=self.state), self.builder.builds
        copies = [
            twin._memory.private_elements(name)
            for name, tensor in self._bound.call.tensors.items()
            if name in self._memory.inputs and tensor.is_floating_point()
        ]
        if point is not None:
            twin._run(builds[point])  # This finds and protects what it writes.
        instructions = [name for build in builds.values() for name in build.matrix_instructions]
        try:
            for nudge in nudges([copy for copy in copies if copy is not None], instructions):
                twin._reset()
                nudge()
                yield twin._outputs_without_reset(None if point is None else builds[point])
        finally:
            twin._memory.reset(is_final=True)

    def _outputs_without_reset(self, build: Build | None) -> _Tensors:
        memory = self._memory
        with self.state.restored():
            if build is None:
                reference = partial(self._reference_outputs, self._private_call())
                return dict(Redirecting(memory).run(reference))
            returned = self._copy_result(self._launch_again(build))
        return {name: memory.redirect(tensor) for name, tensor in memory.named.items()} | returned


def launches_made(bound: BoundCall, point: Point) -> list[Launch]:
    """Return the launches that a config makes for a call, without changing the caller's state."""
    trials = Trials(bound)
    if bound.backend.runs:
        with trials.open():
            run, _ = trials._run(trials.builder.trace(point))
        return run.launches
    if failure := Builder(bound).build([point])[point].failure:
        raise TuningError(f"{bound.tunable.name} fails with {point}: {failure.reason}")
    with trials.state.restored(), start_configs_used(bound.backend), record_launches() as launches:
        bound.launch_between_hooks(bound.candidate(point))
    return launches


def _identity(launch: Launch) -> object:
    values = (*launch.args, *launch.kwargs.values())
    places = (value.data_ptr() if torch.is_tensor(value) else id(value) for value in values)
    return id(launch.kernel), *places


def _is_replaceable(argument: Any) -> bool:
    """Return whether host code could not tell a redirected argument from the real one.

    It could if it appends to a list, or reads a tensor's gradient or attributes.
    """
    if isinstance(argument, tuple):
        return all(map(_is_replaceable, argument))
    if isinstance(argument, torch.Tensor):
        return type(argument) is torch.Tensor and not (argument.requires_grad or vars(argument))
    return not isinstance(argument, list)
