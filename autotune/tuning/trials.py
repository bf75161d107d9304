"""Really launches the configs of one call, in such a way that the caller sees none of it.

A config's first trial runs under `_FirstRun`, which sees each launch and torch operation just
before it happens. It has `TrialMemory` make a private copy of whatever is about to be written, and
passes that copy instead. The `Checker` then judges what the trial left there. Later trials, which
are timed, get the copies as their arguments, so that most need no observer at all.

With isolation, each launch of a first trial is made in a sandbox process before it is made here,
since an illegal access or an endless kernel would end this one.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.errors import OutOfResources

from autotune.checking.checker import (
    RETURNED,
    Checker,
    Observation,
    ReadInputs,
    load_checking_kernels,
)
from autotune.checking.closeness import nudges
from autotune.checking.observer import Observer, kernel_access, record_launches
from autotune.checking.tensors import (
    LiveTensors,
    allocation_of,
    argument_of,
    copy_of,
    returned_tensors,
    tensors_in,
    whole_allocation,
)
from autotune.checking.trial_memory import HostState, Output, TrialMemory
from autotune.device.sandbox import Sandbox, SandboxUnavailable
from autotune.device.timing import Arm
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch
from autotune.errors import AutotuneError, DeviceLost, TuningError, advise, describe_error, warn
from autotune.search.bench import Outcome
from autotune.space.values import Point
from autotune.store.records import EMPTY
from autotune.tuning.builder import Build, Builder
from autotune.tuning.call import BoundCall
from autotune.tuning.dry_run import dry_run, start_configs_used
from autotune.tuning.tunable import Candidate, call_by_name

_Tensors = dict[str, torch.Tensor]
_Vet = Callable[[Launch], Outcome | None]
"""Says why a launch must not be made."""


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
        self._live = LiveTensors()
        self._inputs = ReadInputs(self._memory)
        self._sandbox: Sandbox | None = None
        self._needs_observer: dict[Candidate, bool] = {}
        """For each config that has run, whether it writes more than its replaceable arguments."""
        self._call_on_copies, self._copies_in_call = bound, 0
        # None of these may refer back to this object. A cycle would keep the tensors alive.
        self.hooks = _Hooks(bound, self.state)
        self.builder = Builder(bound, partial(self.hooks.launch, bound), recompile, self.state)
        options = bound.options
        self.checker = Checker(bound.call.tensors, options.check, options.tolerance, self._inputs)

    @contextmanager
    def open(self, isolate: bool = False) -> Iterator[None]:
        """However the block ends, all that the caller can see is left as it was found."""
        backend = self._bound.backend
        with torch.no_grad(), LAUNCH_RECEIVER.installed():
            self._sandbox = backend.open_sandbox() if isolate else None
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

    def _finish(self) -> None:
        try:
            if self._options.pre_hook is not None:
                self._run_protected(self.hooks.reset, vet=lambda launch: None)
        finally:
            self._memory.reset(is_final=True)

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
        returned = call_by_name(self._options.reference, bound.call.named)
        named = returned if isinstance(returned, Mapping) else {RETURNED: returned}
        return {
            self._bound.call.stored_path(path): tensor
            for name, value in named.items()
            for path, tensor in returned_tensors(value, name).items()
        }

    def first_launch(self, point: Point, build: Build) -> Outcome | None:
        """Launch a build, and hand its outputs to the checker. Returns why it could not run."""
        failure = None
        try:
            if self._options.check is False:
                self._run(build)
            else:
                self.checker.submit(point, build.matrix_instructions, self.observe, self._nudged)
        except _Refused as refused:
            failure = refused.failure
        except OutOfResources as error:
            failure = Outcome("too_large", describe_error(error))
        except Exception as error:
            if self._must_raise(error):
                raise
            failure = Outcome("launch_error", describe_error(error))
        if (fatal := self._bound.backend.fatal_error()) is not None:
            raise DeviceLost(
                f"{point} broke this process's GPU context ({fatal}); the next run will skip "
                "it, and isolate=True survives such configs"
            )
        return failure

    def _must_raise(self, error: Exception) -> bool:
        return isinstance(error, AutotuneError) or self._bound.tunable.must_raise(error)

    def arm(self, build: Build) -> Arm:
        """Return what a timer needs to launch a build, which must have had its first launch."""
        return Arm(partial(self._launch_again, build), partial(self._reset, keep_new=True))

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
        try:
            outputs = self._observe(build).outputs
        except _Refused:  # That the build fails on this data is conclusive.
            return empty
        except Exception as error:
            if self._must_raise(error):
                raise
            return empty
        return empty | ({} if self._memory.oversized else self._inputs.flaws(outputs))

    def _observe(self, build: Build) -> Observation:
        memory = self._memory
        run, returned = self._run(build)
        again = partial(self._launch_again, build)
        outputs, overruns = memory.take_outputs(again, run.written, run.read)
        for name, tensor in returned.items():
            outputs[name] = Output(tensor, torch.ones_like(tensor, dtype=torch.bool))
        self._inputs.tensors |= {name: memory.named[name] for name in memory.names_of(run.read)}
        return Observation(outputs, overruns)

    def _run(self, build: Build) -> tuple["_FirstRun", _Tensors]:
        """Run a build under `_FirstRun`. Returns that observer, and the tensors that it returns."""
        vetted: set[object] = set()
        is_new = build.candidate not in self._needs_observer

        def vet(launch: Launch) -> Outcome | None:
            identity = _identity(launch)
            if identity in vetted:  # Triton's own tuner, inside a function, repeats its launches.
                return None
            vetted.add(identity)
            if build.trace.is_partial and (failure := self.builder.compile_unforeseen(launch)):
                return failure
            return self._try_in_sandbox(launch) if is_new else None

        host_code = partial(self.hooks.launch, candidate=build.candidate)
        run, returned = self._run_protected(host_code, vet)
        self._needs_observer[build.candidate] = run.has_redirected
        return run, returned

    def _run_protected(
        self, host_code: Callable[[BoundCall], Any], vet: _Vet
    ) -> tuple["_FirstRun", _Tensors]:
        """Repeat a run until all that it writes was private from its start.

        Code that no observer sees, such as an extension's, reads only the copies that it is given.
        """
        memory = self._memory
        while True:
            self._reset()
            for tensor in self.checker.expected_arguments:
                memory.save(tensor)
            run, copies = _FirstRun(memory, self._live, vet), len(memory.copies)
            with suppress(_CopiesDropped), self.state.restored():
                returned = self._copy_result(run.run(partial(host_code, self._private_call())))
                if len(memory.copies) == copies:
                    return run, returned

    def _try_in_sandbox(self, launch: Launch) -> Outcome | None:
        if self._sandbox is None:
            return None
        arguments = launch.arguments
        found = kernel_access(launch.kernel, arguments)
        read = tensors_in([arguments[name] for name in found.reads] if found else arguments)
        tensors = tensors_in(arguments).values()
        memories = {allocation_of(tensor): whole_allocation(tensor) for tensor in tensors}
        unchanging = self._memory.unwritten_allocations()
        try:
            addresses = set(map(allocation_of, read.values()))
            return self._sandbox.vet(launch, memories, addresses, unchanging)
        except SandboxUnavailable as error:
            self._sandbox = None
            warn(f"{launch.kernel.__name__} is tuned without isolation: {error}")
            return None

    def _launch_again(self, build: Build) -> Any:
        launch = partial(self.hooks.launch, self._private_call(), build.candidate)
        if self._needs_observer[build.candidate]:
            return _Redirecting(self._memory).run(launch)
        return launch()

    def _private_call(self) -> BoundCall:
        """Return the call with private copies in place of the arguments that can be replaced."""
        if self._copies_in_call != (count := len(self._memory.copies)):
            moved = {
                name: self._memory.redirect(value)
                for name, value in self._bound.call.named.items()
                if _is_replaceable(value)
            }
            self._call_on_copies, self._copies_in_call = self._bound.with_arguments(moved), count
        return self._call_on_copies

    def _reset(self, keep_new: bool = False) -> None:
        self._memory.reset()
        self.state.restore(keep_new)

    def _copy_result(self, returned: Any) -> _Tensors:
        tensors = returned_tensors(returned, RETURNED)
        return {name: copy_of(self._memory.redirect(tensor)) for name, tensor in tensors.items()}

    def _nudged(self, point: Point | None) -> Iterator[_Tensors]:
        """Yield a point's outputs, or for None the reference's, on several sets of nudged inputs.

        Nudging needs private copies of the inputs too, so it has a memory of its own.
        """
        twin, builds = Trials(self._bound, state=self.state), self.builder.builds
        copies = [
            twin._memory.private_elements(name)
            for name, tensor in self._bound.call.tensors.items()
            if name in self._inputs.tensors and tensor.is_floating_point()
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
                return dict(_Redirecting(memory).run(reference))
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
        trials.hooks.launch(bound, bound.candidate(point))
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


class _Refused(BaseException):
    """Unwinds a tuned function past its own handlers, from a launch that must not happen."""

    def __init__(self, failure: Outcome) -> None:
        self.failure = failure


class _CopiesDropped(BaseException):
    """Unwinds a run that began on private copies, and has to begin again without them."""


class _Redirecting(Observer):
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
        # An operation in place returns its argument, and the host code must get the original back.
        pairs = zip(tree_leaves(moved), tree_leaves(given), strict=True)
        originals = {id(new): old for new, old in pairs}
        return tree_map_only(torch.Tensor, lambda made: originals.get(id(made), made), run(moved))

    def _redirect(self, value: Any) -> Any:
        moved = self.memory.redirect(value)
        self.has_redirected |= moved is not value
        return moved


class _FirstRun(_Redirecting):
    """Also notes what a config reads and writes, and protects each tensor before it is written."""

    def __init__(self, memory: TrialMemory, live: LiveTensors, vet: _Vet) -> None:
        super().__init__(memory, fill=float("nan"))  # New memory may hold the last right answer.
        self._live, self._vet = live, vet
        self.read: list[torch.Tensor] = []
        self.written: list[torch.Tensor] = []
        self.launches: list[Launch] = []

    def on_launch(self, launch: Launch) -> Any:
        arguments = launch.arguments
        if found := kernel_access(launch.kernel, arguments):
            reads = [arguments[name] for name in found.reads]
            self._protect(reads, writes=[arguments[name] for name in found.writes])
        else:
            self._protect_everything(arguments)
        launch = self.redirected(launch)
        self.launches.append(launch)
        if failure := self._vet(launch):
            raise _Refused(failure)
        return launch.run()

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if torch.Tag.inplace_view in operator.tags:
            for tensor in self.callers(self.outputs(operator, given)):
                self.memory.save_shape(tensor)
        elif not self.touches_no_data(operator):
            self._protect(reads=given, writes=self.outputs(operator, given))
        return super().on_operation(operator, given, run)

    def _protect(self, reads: Any, writes: Any) -> None:
        self.read += self.callers(reads)
        read = {tensor.untyped_storage().data_ptr() for tensor in self.read}
        for tensor in self.callers(writes):
            self.written.append(tensor)
            self.memory.save(tensor, is_read=tensor.untyped_storage().data_ptr() in read)

    def _protect_everything(self, arguments: Mapping[str, Any]) -> None:
        """Prepare for a kernel that writes through raw addresses, where no copy can stand in."""
        memory, had_copies = self.memory, bool(self.memory.copies)
        memory.stop_copying()
        if had_copies:
            raise _CopiesDropped
        for name, tensor in self._live.addressed_by(arguments).items():
            if self.callers(tensor) and not memory.names_of([tensor]):
                memory.named[name] = tensor
            self._protect(reads=tensor, writes=tensor)
        everything = [arguments, memory.named]
        self._protect(reads=everything, writes=everything)


class _Hooks:
    """Calls the decorator's `pre_hook` and `post_hook` around trials, as Triton's tuner does."""

    def __init__(self, bound: BoundCall, state: HostState) -> None:
        self._bound, self._state = bound, state
        self._pre_hook, self._post_hook = bound.options.pre_hook, bound.options.post_hook
        self._last: Candidate | None = None

    def launch(self, bound: BoundCall, candidate: Candidate) -> Any:
        """Launch between the hooks. `bound` is the call, perhaps on private copies."""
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
        """Show the hooks the error of a config that is known to fail, and so is never launched."""

        def call_both() -> None:
            self._call(self._pre_hook, self._bound)
            self._call(self._post_hook, self._bound, exception=error)

        if self._post_hook is not None:
            self._last = candidate
            dry_run(self._bound, self._state, call_both)  # Nothing else protects what they write.

    def reset(self, bound: BoundCall) -> None:
        """Make the call of `pre_hook` that follows the last trial."""
        self._call(self._pre_hook, bound, reset_only=True)

    def _call(self, hook: Callable[..., object] | None, bound: BoundCall, **more: object) -> None:
        if hook is not None and self._last is not None:
            call = bound.call
            hook(bound.tunable.hook_arguments(call.args, call.kwargs, self._last), **more)
