"""Trial launches of one call: their outputs are checked, and the caller sees none of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from autotune.backends.timing import Arm
from autotune.backends.triton_api import LAUNCH_RECEIVER, Launch
from autotune.checking.addresses import LiveTensors
from autotune.checking.arguments import argument_of, returned_tensors
from autotune.checking.checker import RETURNED, Checker, Observation, load_checking_kernels
from autotune.checking.inconclusive import Inputs
from autotune.checking.rounding import nudges
from autotune.checking.tensors import copy_of
from autotune.checking.trial_memory import Output, TrialMemory
from autotune.errors import AutotuneError, DeviceLost, advise, one_line
from autotune.search.bench import Outcome
from autotune.space.values import Point
from autotune.store.records import EMPTY
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.builder import Build, Builder
from autotune.tuning.hooks import Hooks
from autotune.tuning.isolation import Isolation
from autotune.tuning.options import call_by_name
from autotune.tuning.trial_run import CopiesDropped, FirstRun, Redirecting, Refused, Vet


class Trials:
    def __init__(self, bound: BoundCall, recompile: bool = False) -> None:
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
        self.hooks = Hooks(bound)
        self.builder = Builder(bound, partial(self.hooks.launch, bound), recompile)
        self.checker = Checker(
            bound.call, bound.options.check, bound.options.tolerance, self._inputs.hold_nan
        )

    @contextmanager
    def open(self, isolate: bool = False) -> Iterator[None]:
        """However this ends, all that the caller can see is left as it was found."""
        backend, state = self._bound.backend, self._bound.host_state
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
            with self._bound.host_state.restored():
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
        self._bound.host_state.restore(keep_new)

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
            with suppress(CopiesDropped), self._bound.host_state.restored():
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
        twin, builds = Trials(self._bound), self.builder.builds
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
        with self._bound.host_state.restored():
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
