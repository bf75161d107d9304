"""Trial launches of one call: their outputs are checked, and the caller sees none of them.

One run of a call's host code, whose launches and torch operations write the trials' memory.

Trying launches in the sandbox, where an illegal access or an endless kernel does no harm.

Trial launches between the decorator's `pre_hook` and `post_hook`, as Triton makes them.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.errors import OutOfResources

from autotune.checking.access import access
from autotune.checking.checker import RETURNED, Checker, Inputs, Observation, load_checking_kernels
from autotune.checking.closeness import nudges
from autotune.checking.observer import HostState, Observer, record_launches
from autotune.checking.tensors import (
    LiveTensors,
    allocation_of,
    argument_of,
    copy_of,
    returned_tensors,
    tensors_in,
    whole_allocation,
)
from autotune.checking.trial_memory import Output, TrialMemory
from autotune.device import compile as pickling
from autotune.device.backend import Backend
from autotune.device.fork_server import SANDBOX_SERVER
from autotune.device.sandbox import Sandbox, Unavailable, as_view
from autotune.device.timing import Arm
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch
from autotune.errors import AutotuneError, DeviceLost, TuningError, advise, one_line, warn
from autotune.search.bench import Outcome
from autotune.space.values import Point
from autotune.store.records import EMPTY
from autotune.tuning.builder import Build, Builder
from autotune.tuning.call import BoundCall
from autotune.tuning.dry_run import dry_run, start_configs_used
from autotune.tuning.options import call_by_name
from autotune.tuning.tunable import Candidate


class Hooks:
    def __init__(self, bound: BoundCall, state: HostState | None = None) -> None:
        self._bound, self._state = bound, state or bound.snapshot()
        self._pre_hook, self._post_hook = bound.options.pre_hook, bound.options.post_hook
        self._last: Candidate | None = None

    def launch(self, bound: BoundCall, candidate: Candidate) -> Any:
        """`bound` is the call, perhaps with other tensors."""
        self._last = candidate
        self._call(self._pre_hook, bound)
        try:
            result = bound.launch(candidate)
        except Exception as error:
            self._call(self._post_hook, bound, exception=error)
            raise
        self._call(self._post_hook, bound, exception=None)
        return result

    def tell_failure(self, candidate: Candidate, error: Exception) -> None:
        """For a config that is known to fail, and so is never launched."""

        def call_both() -> None:
            self._call(self._pre_hook, self._bound)
            self._call(self._post_hook, self._bound, exception=error)

        if self._post_hook is not None:
            self._last = candidate
            dry_run(self._bound, self._state, call_both)  # Nothing protects what they may write.

    def reset(self, bound: BoundCall) -> None:
        """After the last trial."""
        self._call(self._pre_hook, bound, reset_only=True)

    def _call(self, hook: Callable[..., object] | None, bound: BoundCall, **more: object) -> None:
        if hook is not None and self._last is not None:
            call = bound.call
            hook(bound.tunable.hook_arguments(call.args, call.kwargs, self._last), **more)


_idle: list[Sandbox] = []
"""Searches often come in a row, and a new GPU context takes seconds."""


class Isolation:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        while _idle and not _idle[-1].wake(backend):
            _idle.pop()
        self._sandbox: Sandbox | None = _idle.pop() if _idle else Sandbox(SANDBOX_SERVER, backend)

    def close(self) -> None:
        if self._sandbox is not None:
            self._sandbox.rest()
            _idle.append(self._sandbox)

    def vet(self, launch: Launch, unchanging: Collection[int]) -> Outcome | None:
        """Why a launch must not be made. The `unchanging` allocations are sent only once."""
        if self._sandbox is None:
            return None
        arguments = launch.arguments
        reads = (access(launch.kernel, arguments) or [arguments])[0]
        read = tensors_in([arguments[name] for name in reads]).values()
        memories = {allocation_of(t): whole_allocation(t) for t in tensors_in(arguments).values()}
        try:
            if any(memory.device.type != self._backend.device for memory in memories.values()):
                raise Unavailable("it has tensors on another device")
            pickled = self._pickled(launch)
            return self._sandbox.try_launch(
                pickled, memories, {*map(allocation_of, read)}, unchanging
            )
        except Unavailable as error:
            self._sandbox.stop()
            self._sandbox = None
            warn(f"{launch.kernel.__name__} is tuned without isolation: {error}")
            return None

    def _pickled(self, launch: Launch) -> bytes:
        if (load := self._backend.loader_for(launch)) is None:
            raise Unavailable("this launch cannot be rebuilt in another process")
        try:
            return pickling.dumps((load, list(launch.arguments.values())), as_view)
        except Exception as error:
            raise Unavailable(one_line(error)) from error


Vet = Callable[[Launch], Outcome | None]
"""Says why a launch must not be made."""


class Refused(BaseException):
    """Unwinds a tuned function past its own handlers, from a launch that must not happen."""

    def __init__(self, failure: Outcome) -> None:
        self.failure = failure


class CopiesDropped(BaseException):
    """Unwinds a run that began on private copies, and has to begin again without them."""


class Redirecting(Observer):
    """Gives each launch and torch operation the private copies of the tensors that have one."""

    def __init__(self, memory: TrialMemory, fill: float | None = None) -> None:
        super().__init__(fill)
        self.memory = memory
        self.has_redirected = False
        self._pass_on = LAUNCH_RECEIVER.get() or Launch.run

    def on_launch(self, launch: Launch) -> Any:
        return self._pass_on(self.redirected(launch))

    def redirected(self, launch: Launch) -> Launch:
        kwargs = {name: self._redirect(value) for name, value in launch.kwargs.items()}
        return replace(launch, args=self._redirect(launch.args), kwargs=kwargs)

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        # A view of the caller's tensor stays one, and is redirected where it is used.
        if self.touches_no_data(operator) or torch.Tag.inplace_view in operator.tags:
            return run()
        moved = {name: self._redirect(value) for name, value in given.items()}
        pairs = zip(tree_leaves(moved), tree_leaves(given), strict=True)
        originals = {id(new): old for new, old in pairs}
        return tree_map_only(torch.Tensor, lambda made: originals.get(id(made), made), run(moved))

    def _redirect(self, value: Any) -> Any:
        moved = self.memory.redirect(value)
        self.has_redirected |= moved is not value
        return moved


class FirstRun(Redirecting):
    """Also notes what a config reads and writes, and protects each tensor before it is written."""

    def __init__(self, memory: TrialMemory, live: LiveTensors, vet: Vet) -> None:
        super().__init__(memory, fill=float("nan"))  # New memory may hold the last right answer.
        self._live, self._vet = live, vet
        self.read: list[torch.Tensor] = []
        self.written: list[torch.Tensor] = []
        self.launches: list[Launch] = []

    def on_launch(self, launch: Launch) -> Any:
        arguments = launch.arguments
        if found := access(launch.kernel, arguments):
            reads, writes = ([arguments[name] for name in names] for names in found)
        else:
            reads = writes = self._reached_by_address(launch)
        self._note(reads, writes)
        self.launches.append(launch := self.redirected(launch))
        if failure := self._vet(launch):
            raise Refused(failure)
        return launch.run()

    def _reached_by_address(self, launch: Launch) -> list[Any]:
        memory, had_copies = self.memory, bool(self.memory.copies)
        memory.stop_copying()
        if had_copies:
            raise CopiesDropped
        for name, tensor in self._live.addressed_by(launch.arguments).items():
            if self.callers(tensor) and not memory.names_of([tensor]):
                memory.named[name] = tensor
            self._note(tensor, tensor)
        return [launch.arguments, memory.named]

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if torch.Tag.inplace_view in operator.tags:
            for tensor in self.callers(self.outputs(operator, given)):
                self.memory.save_shape(tensor)
        elif not self.touches_no_data(operator):
            self._note(given, self.outputs(operator, given))
        return super().on_operation(operator, given, run)

    def _note(self, reads: Any, writes: Any) -> None:
        self.read += self.callers(reads)
        read = {tensor.untyped_storage().data_ptr() for tensor in self.read}
        for tensor in self.callers(writes):
            self.written.append(tensor)
            self.memory.save(tensor, is_read=tensor.untyped_storage().data_ptr() in read)


class Trials:
    def __init__(
        self, bound: BoundCall, recompile: bool = False, state: HostState | None = None
    ) -> None:
        self.state = state or bound.snapshot()
        self._bound, self._options = bound, bound.options
        self._memory = TrialMemory(bound.call.tensors, bound.backend.has_room)
        if bound.options.in_place:
            self._memory.stop_copying()
        self._live = LiveTensors()
        self._isolation: Isolation | None = None
        self._inputs = Inputs(self._memory.reset)
        self._redirects: dict[int, bool] = {}
        """By id, the builds that have run, and whether each needs more than its arguments moved."""
        self._on_copies: tuple[int, BoundCall] = (0, bound)
        # None of these may refer back to this object. A cycle would keep the tensors alive.
        self.hooks = Hooks(bound, self.state)
        self.builder = Builder(bound, partial(self.hooks.launch, bound), recompile, self.state)
        self.checker = Checker(
            bound.call, bound.options.check, bound.options.tolerance, self._inputs.hold_nan
        )

    @contextmanager
    def open(self, isolate: bool = False) -> Iterator[None]:
        """However this ends, all that the caller can see is left as it was found."""
        backend, state = self._bound.backend, self.state
        with torch.no_grad(), LAUNCH_RECEIVER.installed():
            self._isolation = Isolation(backend) if isolate else None
            try:
                for path, tensor in self._bound.call.tensors.items():
                    load_checking_kernels(tensor.dtype, tensor.device)
                    # A function may write these in ways that no observer sees, even in a dry run.
                    is_protected = argument_of(path) in self._options.protected
                    if is_protected and self._bound.tunable.kernel is None:
                        self._memory.save(tensor, in_place=True)
                yield
            finally:
                if self._isolation is not None:
                    self._isolation.close()
                if backend.fatal_error() is None:
                    self._finish()
                state.restore()

    def _finish(self) -> None:
        try:
            if self._options.pre_hook is not None:
                self._first_run(self.hooks.reset, vet=lambda _: None)
        finally:
            self._memory.reset(is_final=True)

    def run_reference(self) -> None:
        """On the untouched arguments."""
        options, call = self._options, self._bound.call
        for name in options.reset_to_zero:
            if name in call.tensors and call.tensors[name].any():
                advise(
                    f"{self._bound.tunable.name}: {name} is in reset_to_zero but arrives non-zero; "
                    "it is restored between trials and never zeroed, so zero it before each call"
                )
        if options.reference is not None:
            with self.state.restored():
                self.checker.expect(partial(call_by_name, options.reference, call.named))

    def _private_call(self) -> BoundCall:
        """The call with private copies among its arguments, so that its launches need no help."""
        if self._on_copies[0] != (count := len(self._memory.copies)):
            given = self._bound.call.named
            moved = {n: self._memory.redirect(v) for n, v in given.items() if _is_replaceable(v)}
            self._on_copies = count, self._bound.with_arguments(moved)
        return self._on_copies[1]

    def _reset(self, keep_new: bool = False) -> None:
        self._memory.reset()
        self.state.restore(keep_new)

    def arm(self, build: Build) -> Arm:
        """For a build that has had its first launch."""
        return Arm(partial(self._launch_again, build), partial(self._reset, keep_new=True))

    def _launch_again(self, build: Build) -> Any:
        launch = partial(self.hooks.launch, self._private_call(), build.candidate)
        return Redirecting(self._memory).run(launch) if self._redirects[id(build)] else launch()

    def first_launch(self, point: Point, build: Build) -> Outcome | None:
        """Launch a build, and hand its outputs to the checker. Returns why it failed, if it did."""
        failure = None
        try:
            if self._options.check is False:
                self._run(build)
            else:
                self.checker.submit(point, _instructions(build), self)
        except Refused as refused:
            failure = refused.failure
        except OutOfResources as error:
            failure = Outcome("too_large", one_line(error))
        except Exception as error:
            if isinstance(error, AutotuneError) or self._bound.tunable.must_raise(error):
                raise
            failure = Outcome("launch_error", one_line(error))
        if (fatal := self._bound.backend.fatal_error()) is not None:
            raise DeviceLost(
                f"{point} broke this process's GPU context ({fatal}); the next run will skip "
                "it, and isolate=True survives such configs"
            )
        return failure

    def _run(self, build: Build) -> tuple[FirstRun, dict[str, torch.Tensor]]:
        vetted: set[object] = set()

        def vet(launch: Launch) -> Outcome | None:
            if (
                identity := _identity(launch)
            ) in vetted:  # Triton's own tuner repeats its launches.
                return None
            vetted.add(identity)
            failure = self.builder.compile_unforeseen(launch) if build.trace.is_partial else None
            if failure is None and self._isolation and id(build) not in self._redirects:
                return self._isolation.vet(launch, self._memory.unwritten_allocations())
            return failure

        run, returned = self._first_run(partial(self.hooks.launch, candidate=build.candidate), vet)
        self._redirects[id(build)] = run.has_redirected
        return run, returned

    def _first_run(
        self, host_code: Callable[[BoundCall], Any], vet: Vet
    ) -> tuple[FirstRun, dict[str, torch.Tensor]]:
        """Run until all that is written was private from the start. Also copies what is returned.

        Code that no observer sees, such as an extension's, reads only the copies that it is given.
        """
        while True:
            self._reset()
            for tensor in self.checker.expected_arguments:
                self._memory.save(tensor)
            run, copies = FirstRun(self._memory, self._live, vet), len(self._memory.copies)
            with suppress(CopiesDropped), self.state.restored():
                returned = _results(run.run(partial(host_code, self._private_call())), self._memory)
                if len(self._memory.copies) == copies:
                    return run, returned

    def observe(self, point: Point) -> Observation:
        """What one launch of a built point leaves in the tensors that it writes or returns."""
        return self._observe(self.builder.builds[point])

    def _observe(self, build: Build) -> Observation:
        memory, (run, returned) = self._memory, self._run(build)
        again = partial(self._launch_again, build)
        outputs, overruns = memory.take_outputs(again, run.written, run.read)
        for name, tensor in returned.items():
            outputs[name] = Output(tensor, torch.ones_like(tensor, dtype=torch.bool))
        self._inputs.read |= {name: memory.named[name] for name in memory.names_of(run.read)}
        return Observation(outputs, overruns)

    def nudged(self, point: Point | None) -> Iterator[dict[str, torch.Tensor]]:
        """A point's outputs, or the reference's for None, on several sets of nudged inputs."""
        twin, builds = Trials(self._bound, state=self.state), self.builder.builds
        given = self._bound.call.tensors
        floats = (
            name for name in given if name in self._inputs.read and given[name].is_floating_point()
        )
        inputs = [*map(twin._memory.private_elements, floats)]
        if point is not None:
            twin._run(builds[point])  # To find what else it writes.
        instructions = [name for build in builds.values() for name in _instructions(build)]
        editable = [tensor for tensor in inputs if tensor is not None]
        try:
            for nudge in nudges(editable, instructions):
                twin._reset()
                nudge()
                yield twin._outputs_as_is(None if point is None else builds[point])
        finally:
            twin._memory.reset(is_final=True)

    def _outputs_as_is(self, build: Build | None) -> dict[str, torch.Tensor]:
        memory, reference = self._memory, self._options.reference
        with self.state.restored():
            if build is None:
                assert reference is not None
                run = partial(call_by_name, reference, self._private_call().call.named)
                return self.checker.by_output(Redirecting(memory).run(run))
            returned = _results(self._launch_again(build), memory)
        return {name: memory.redirect(tensor) for name, tensor in memory.named.items()} | returned

    def launches(self, point: Point) -> list[Launch]:
        """Those that a point really makes."""
        return self._run(self.builder.trace(point))[0].launches

    def doubts(self, point: Point) -> list[str]:
        doubts = self.checker.doubts(point)
        doubts |= dict.fromkeys(self._memory.oversized, "the GPU has no room to compare it")
        return [f"{name} is unchecked: {doubt}" for name, doubt in doubts.items()]

    def flaws(self, build: Build) -> dict[str, str]:
        """What about this call's data keeps a check of a build from being conclusive."""
        tensors = self._bound.call.tensors
        empty = {name: EMPTY for name, tensor in tensors.items() if not tensor.numel()}
        if self._options.check is False or not tensors:
            return empty
        try:
            outputs = self._observe(build).outputs
        except Refused:  # That the build fails on this data is conclusive.
            return empty
        except Exception as error:
            if isinstance(error, AutotuneError) or self._bound.tunable.must_raise(error):
                raise
            return empty
        return empty | ({} if self._memory.oversized else self._inputs.flaws(outputs))


def launches_made(bound: BoundCall, point: Point) -> list[Launch]:
    """Return the launches that a config makes for a call, without changing the caller's state."""
    trials = Trials(bound)
    if bound.backend.device != "meta":
        with trials.open():
            return trials.launches(point)
    if failure := Builder(bound).build([point])[point].failure:
        raise TuningError(f"{bound.tunable.name} fails with {point}: {failure.reason}")
    with trials.state.restored(), start_configs_used(bound.backend), record_launches() as launches:
        trials.hooks.launch(bound, bound.candidate(point))
    return launches


def _instructions(build: Build) -> list[str | None]:
    return [binary.matrix_instruction for binary in build.binaries]


def _identity(launch: Launch) -> object:
    values = (*launch.args, *launch.kwargs.values())
    return id(launch.kernel), *(v.data_ptr() if torch.is_tensor(v) else id(v) for v in values)


def _results(returned: Any, memory: TrialMemory) -> dict[str, torch.Tensor]:
    tensors = returned_tensors(returned, RETURNED)
    return {name: copy_of(memory.redirect(tensor)) for name, tensor in tensors.items()}


def _is_replaceable(argument: Any) -> bool:
    """Whether host code could not tell a redirected argument from the real one.

    It could if it appends to a list, or reads a tensor's gradient or attributes.
    """
    if isinstance(argument, tuple):
        return all(map(_is_replaceable, argument))
    if isinstance(argument, torch.Tensor):
        return type(argument) is torch.Tensor and not (argument.requires_grad or vars(argument))
    return not isinstance(argument, list)
