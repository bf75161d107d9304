"""Trial launches of one call: their outputs are checked, and their effects undone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from autotune.backends.timing import Arm
from autotune.backends.triton_api import LAUNCH_RECEIVER, Launch
from autotune.checking.arguments import argument_of, returned_tensors
from autotune.checking.checker import RETURNED, Checker, Observation, load_checking_kernels
from autotune.checking.inconclusive import Inputs
from autotune.checking.saved_tensors import Output, SavedTensors
from autotune.checking.tensors import copy_of
from autotune.errors import AutotuneError, DeviceLost, advise, one_line
from autotune.search.bench import Outcome
from autotune.space.values import Point
from autotune.store.records import EMPTY
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.builder import Build, Builder
from autotune.tuning.first_launch import FirstLaunch, Refused
from autotune.tuning.hooks import Hooks
from autotune.tuning.isolation import Isolation
from autotune.tuning.options import call_by_name


class Trials:
    def __init__(self, bound: BoundCall, recompile: bool = False) -> None:
        self._bound, self._options = bound, bound.options
        self._tensors = tensors = bound.call.tensors
        self._saved = SavedTensors(tensors, bound.backend.has_room)
        self._isolation: Isolation | None = None
        self.hooks = Hooks(bound)
        self._inputs = Inputs(self._saved.restore)
        self._vetted: set[int] = set()
        # Neither may refer back to this. A cycle would keep the caller's tensors alive.
        self.builder = Builder(bound, self.hooks.launch, recompile)
        self.checker = Checker(
            tensors, bound.options.check, bound.options.tolerance, self._inputs.hold_nan
        )

    @contextmanager
    def open(self, isolate: bool = False) -> Iterator[None]:
        """However this ends, all that the caller can see is left as it was found."""
        backend, state = self._bound.backend, self._bound.host_state
        with torch.no_grad(), LAUNCH_RECEIVER.installed():
            self._isolation = Isolation(backend) if isolate and backend.can_isolate else None
            try:
                for path, tensor in self._tensors.items():
                    load_checking_kernels(tensor.dtype, tensor.device)
                    if argument_of(path) in self._options.protected:
                        self._saved.save(tensor)
                yield
            finally:
                if self._isolation is not None:
                    self._isolation.close()
                if backend.fatal_error() is None:
                    self._finish()
                state.restore()

    def _finish(self) -> None:
        try:
            self.hooks.reset()
        finally:
            self._saved.restore(oversized_too=True)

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
                outputs = self.checker.expect(partial(call_by_name, options.reference, call.named))
            for tensor in outputs:
                self._saved.save(tensor)

    def _restore(self, keep_new: bool = False) -> None:
        self._saved.restore()
        self._bound.host_state.restore(keep_new)

    def arm(self, build: Build) -> Arm:
        return Arm(
            partial(self.hooks.launch, build.candidate), partial(self._restore, keep_new=True)
        )

    def first_launch(self, point: Point, build: Build) -> Outcome | None:
        """Launch a build, and hand its outputs to the checker. Returns why it failed, if it did."""
        failure = None
        try:
            if self._options.check is False:
                self._run_observed(build)
            else:
                instructions = [binary.matrix_instruction for binary in build.binaries]
                self.checker.submit(point, partial(self._observe, build), instructions)
        except Refused as refused:
            failure = refused.failure
        except AutotuneError:
            raise
        except OutOfResources as error:
            failure = Outcome("too_large", one_line(error))
        except Exception as error:
            failure = Outcome("launch_error", one_line(error))
        if (fatal := self._bound.backend.fatal_error()) is not None:
            raise DeviceLost(
                f"{point} broke this process's GPU context ({fatal}); the next run will skip "
                "it, and isolate=True survives such configs"
            )
        return failure

    def _run_observed(self, build: Build) -> tuple[FirstLaunch, dict[str, torch.Tensor]]:
        def vet(launch: Launch) -> Outcome | None:
            failure = self.builder.compile_unforeseen(launch) if build.trace.is_partial else None
            if failure is None and self._isolation and id(build) not in self._vetted:
                return self._isolation.vet(launch, self._saved.unwritten_allocations())
            return failure

        self._restore()
        observer = FirstLaunch(self._bound, self._saved, vet)
        with self._bound.host_state.restored():
            returned = observer.run(partial(self.hooks.launch, build.candidate))
            copies = {n: copy_of(t) for n, t in returned_tensors(returned, RETURNED).items()}
        self._vetted.add(id(build))
        return observer, copies

    def _observe(self, build: Build) -> Observation:
        observer, returned = self._run_observed(build)
        read, written = (
            self._saved.overlapping(observer.read),
            self._saved.names_of(observer.written),
        )
        outputs = self._saved.take_outputs(
            partial(self.hooks.launch, build.candidate), written - read
        )
        for name, tensor in returned.items():
            outputs[name] = Output(tensor, torch.ones_like(tensor, dtype=torch.bool))
        self._inputs.read |= {n: self._tensors[n] for n in self._saved.names_of(observer.read)}
        return Observation(outputs, observer.overruns)

    def outputs(self, build: Build) -> dict[str, Output]:
        """What one launch of a build leaves in the tensors that it writes or returns."""
        return self._observe(build).outputs

    def doubts(self, point: Point) -> list[str]:
        doubts = self.checker.doubts(point)
        doubts |= dict.fromkeys(self._saved.oversized, "the GPU has no room to compare it")
        return [f"{name} is unchecked: {doubt}" for name, doubt in doubts.items()]

    def flaws(self, build: Build) -> dict[str, str]:
        """What about this call's data keeps a check of a build from being conclusive."""
        empty = {name: EMPTY for name, tensor in self._tensors.items() if not tensor.numel()}
        if self._options.check is False or not self._tensors:
            return empty
        try:
            outputs = self.outputs(build)
        except AutotuneError:
            raise
        except (Refused, Exception):  # That the build fails on this data is conclusive.
            return empty
        return empty | ({} if self._saved.oversized else self._inputs.flaws(outputs))
