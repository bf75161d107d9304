"""The tuned calls that a workload makes for a shape, kept so that they can be launched again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.backends.backend import Backend
from autotune.backends.triton_api import LAUNCH_RECEIVER, Launch
from autotune.errors import AutotuneError
from autotune.inputs.shape import Shape
from autotune.ops.workload import Workload
from autotune.space.values import Point, canonical
from autotune.store.records import Record
from autotune.tuning.bench import KernelBench
from autotune.tuning.bound_call import BoundCall
from autotune.tuning.problem import problem_of


@dataclass(frozen=True)
class TunedCall:
    bound: BoundCall
    point: Point
    record: Record | None = None
    """Of the search that chose the point, if one did."""


@dataclass
class Run:
    calls: list[TunedCall] = field(default_factory=list)
    """One of each problem and size, in their order."""
    library: Callable[[], object] | None = None
    launched: set[str] = field(default_factory=set)
    """The names of all the kernels, tuned or not."""


class Stop(BaseException):
    """Ends a workload early, past its own handlers."""


def run_calls(
    workload: Workload, shape: Shape, backend: Backend, choose: Callable[[BoundCall], TunedCall]
) -> Run:
    """`choose` may raise `Stop`."""
    run, chosen = Run(), dict[str, TunedCall]()

    def choose_once(bound: BoundCall) -> Point:
        if (identity := problem_of(bound).id + canonical(bound.sizes)) not in chosen:
            with LAUNCH_RECEIVER.set(None):
                chosen[identity] = call = choose(bound)
            # A copy, since the original remembers the state from before the launch.
            run.calls.append(replace(call, bound=replace(bound)))
        return chosen[identity].point

    def note(launch: Launch) -> Any:
        run.launched.add(launch.kernel.__name__)
        return None if backend.device == "meta" else launch.run()

    with suppress(Stop), LAUNCH_RECEIVER.set(note):
        returned = workload.run(shape, backend, choose_once)
        # The library does the work of the whole function, so it is no rival to one call of several.
        run.library = returned if callable(returned) and len(run.calls) == 1 else None
    return run


def first_call(workload: Workload, shape: Shape, backend: Backend) -> BoundCall | None:
    """Nothing tuned is launched. What fails here is reported when the shape's turn comes."""
    calls: list[BoundCall] = []

    def stop(bound: BoundCall) -> TunedCall:
        calls.append(bound)
        raise Stop

    with suppress(AutotuneError):
        run_calls(workload, shape, backend, stop)
    return next(iter(calls), None)


@contextmanager
def checked(
    bound: BoundCall, points: Sequence[Point], isolate: bool = False
) -> Iterator[KernelBench]:
    """A bench that has checked some points. It restores the host's state as that is now."""
    with KernelBench(replace(bound)).open(isolate) as bench:
        bench.check(points)
        for arm in [*bench.arms.values()][:1]:
            arm.prepare()  # Another bench may be about to save the same tensors.
        yield bench


def without_check(bound: BoundCall) -> BoundCall:
    """For timing what has been checked already, on the workload's own tensors."""
    timed = bound.tunable.with_options(check=False, reference=None, in_place=True)
    return replace(bound, tunable=timed)
