"""The path of every launch, which begins at `Dispatcher.dispatch`.

A call that was seen before costs one dictionary lookup, by its `Signature`. Any other call goes to
`resolve`, and the `LaunchPlan` that comes of it is remembered.
"""

import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from itertools import chain
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import triton
from torch import Tensor, compiler

from autotune import settings
from autotune.checking.tensors import is_leaf, tensor_of, walk
from autotune.device.backend import current_backend
from autotune.device.triton_api import LAUNCH_RECEIVER, as_triton_error, autotuning_listener
from autotune.errors import TuningError, advise
from autotune.fingerprint import Names, words_in
from autotune.runtime.attributes import (
    Attributes,
    CacheKey,
    CacheSlot,
    Traceable,
    hashable,
    timings_of,
)
from autotune.runtime.checks import can_check_more, inputs_may_be_better
from autotune.runtime.lookup import Choice, Policy, ProcessCache
from autotune.runtime.resolve import refuse_if_wrong, resolve
from autotune.runtime.static import recorded
from autotune.space.values import canonical, is_number, show
from autotune.store.records import Problem, SearchResult
from autotune.store.store import Store
from autotune.tuning.call import BoundCall, bind, point_of
from autotune.tuning.rehearsal import CALL_WATCHER, INTERCEPTOR, calls_intercepted
from autotune.tuning.tunable import Call, Candidate, Launcher, Tunable, names_read

MOST_REMEMBERED_CALLS = 2**12
EVERY_CALL_UNTIL = 64
"""Looking at a call's data waits for the GPU, and a bias may be zero for ever. So after this
many calls, the gap between looks grows to the same fraction of the calls so far."""

_GEOMETRY = {"shape", "size", "stride", "numel", "len", "dim", "ndim", "nbytes", "is_contiguous"}


@dataclass(slots=True)
class LaunchPlan:
    """How to serve all calls with one signature."""

    config: triton.Config
    launch: Launcher
    is_current: Callable[[], bool]
    """Whether the program has left alone the attributes that led to the config."""


class Decision(NamedTuple):
    """The config for one new call."""

    candidate: Candidate
    choice: Choice | None = None
    """None where there was nothing to choose from. So is `bound`."""
    bound: BoundCall | None = None

    @property
    def lasts(self) -> bool:
        return self.choice is None or not self.choice.is_provisional


class Dispatcher:
    """Serves the calls of one kernel or function."""

    def __init__(self, tunable: Tunable, owner: Any) -> None:
        """`owner` is the object that the program holds, with the attributes of Triton's tuner."""
        self.owner, self.cached = owner, ProcessCache()
        self._attributes = Attributes(owner)
        self._key_warnings = _KeyWarnings()
        self._latest: triton.Config | None = None
        self._thread = threading.local()
        self._begin_with(tunable)

    def _begin_with(self, tunable: Tunable) -> None:
        self.tunable, self.traceable = tunable, Traceable(tunable, self.dispatch)
        self._attributes.accept(tunable)
        self._signature = self._signature_for(tunable)
        self._plans: dict[Hashable, LaunchPlan] = {}

    def dispatch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Dynamo skips a frame that names no part of torch and is passed no tensor, as a method's
        # may be. It would then compile our own code, frame by frame. So `compiler` is named here.
        if compiler.is_dynamo_compiling():
            from autotune.runtime.dynamo import traced_call

            return traced_call(self.traceable, args, kwargs, grid)
        if INTERCEPTOR.get() is not None:
            return self._intercept(args, kwargs, grid)
        signature = self._signature.of(args, kwargs)
        plan = self._plans.get(signature)
        if plan is None or not plan.is_current():
            with self._choosing():
                self.take_edits()
                call = self.tunable.call(args, kwargs, grid)
                slot = self._attributes.slot_for(self.tunable, call)
                decision = self._pinned(call, slot) if slot.is_pinned else self._choose(call, slot)
                plan = self._plan(decision, call, slot, signature)
        self._thread.latest = self._latest = plan.config
        return plan.launch(args, kwargs, grid)

    @property
    def best_config(self) -> triton.Config | None:
        """The config of this thread's last call, or of any thread's if this one has made none."""
        return getattr(self._thread, "latest", self._latest)

    def take_edits(self) -> None:
        """Go on with the owner's `configs` and `keys`, if the program has changed them."""
        if edits := self._attributes.edits():
            buckets = self.tunable.options.buckets
            kept = {name: buckets[name] for name in self.owner.keys if name in buckets}
            self._begin_with(self.tunable.with_options(**edits, buckets=kept))

    @staticmethod
    def _signature_for(tunable: Tunable) -> "Signature":
        """Count only what could change the choice. A seed must not make every call a new one."""
        options = tunable.options
        exact = {*options.key, *tunable.constexprs, *tunable.launch_options}
        exact.update(names_read(options.baseline_function, tunable.parameters))
        exact |= words_in(tuple(options.prune_configs_by.values())) & set(tunable.parameters)
        for rule in options.space.rules if options.space else ():
            exact.update(rule.reads)
        if options.static:
            exact.update(tunable.parameters)
        integers = BY_DIVISORS if options.reference or tunable.has_host_code else BY_MAGNITUDE
        # A kernel is told its sizes and strides as numbers. Only host code can ask a tensor.
        asks_tensors = words_in(tuple(tunable.heuristics.values())) & _GEOMETRY
        geometry = tunable.kernel is None or tunable.has_wrapper or bool(asks_tensors)
        return Signature(tunable.parameters, exact, integers, geometry, lambda: tunable.names)

    @contextmanager
    def _choosing(self) -> Iterator[None]:
        # This may be a call within another kernel's trial, whose launches go to a receiver.
        with signal_errors_raised(), LAUNCH_RECEIVER.set(None):
            try:
                yield
            except TuningError as error:
                raise as_triton_error(error) from None

    def _intercept(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
        """Let a command or a dry run choose the config, or skip the launch."""
        interceptor = INTERCEPTOR.get()
        assert interceptor is not None
        with signal_errors_raised(), calls_intercepted(None):
            self.take_edits()
            call = self.tunable.call(args, kwargs, grid)
            if (candidate := interceptor(self.tunable, call)) is None:
                return None
        launch = self.tunable.launcher(candidate, call)
        self._thread.latest = self._latest = candidate.config
        if watch := CALL_WATCHER.get():
            return watch(self.tunable.options, call, launch, args, kwargs, grid)
        return launch(args, kwargs, grid)

    def _pinned(self, call: Call, slot: CacheSlot) -> Decision:
        """Take the config that the program has put in `cache`, with no timing and no check."""
        config = self.tunable.as_called(slot.config, call)
        return Decision(self.tunable.candidate(config, current_backend().target))

    def _choose(self, call: Call, slot: CacheSlot) -> Decision:
        tunable, backend = self.tunable, current_backend()
        if len(tunable.options.configs) == 1 and tunable.options.baseline is None:
            (config,) = tunable.configs_for(call)
            if point_of(config).text not in self._ever_rejected:
                tunable.refuse_tuned_arguments(call)
                return Decision(tunable.candidate(config, backend.target))
        bound = bind(tunable, call, backend)
        if bound.has_choice:
            policy = Policy(retune=slot.cleared is not None, stale_until=slot.cleared)
            choice = resolve(bound, Store(), policy, self.cached)
            decision = Decision(bound.candidate(choice.point), choice, bound)
        else:
            if bound.domain.start.text in self._ever_rejected:
                refuse_if_wrong(bound, Store())
            decision = Decision(bound.candidate(bound.domain.start))
        is_new_key = slot.config is None
        if decision.lasts:
            self._attributes.publish(slot, decision.candidate.config)
        if decision.choice is not None:
            self._report(bound, decision.choice, slot.key, is_new_key)
        return decision

    @cached_property
    def _ever_rejected(self) -> set[str]:
        """A call's only config needs no lookup, unless the store has something against it."""
        return {text for stored in Store().summaries(self.tunable.name) for text in stored.rejected}

    def _report(
        self, bound: BoundCall, choice: Choice, key: CacheKey | None, is_new_key: bool
    ) -> None:
        """Tell the program of a choice, through warnings and in the ways of Triton's tuner."""
        result, was_tuned = choice.result, choice.was_tuned
        self._key_warnings.see(bound.call, choice.problem, was_tuned)
        if result is None or not (was_tuned or is_new_key):
            return
        if was_tuned:
            announce(self.tunable, choice.problem, result)
        self.owner.configs_timings = timings = timings_of(bound, choice.record)
        self.owner.bench_time = result.seconds
        if listener := autotuning_listener():
            listener(
                fn=self.tunable.kernel or self.tunable.function,
                key=key,
                best_config=bound.config(choice.point),
                configs_timings=timings,
                duration=result.seconds if was_tuned else None,
                cache_hit=not was_tuned,
            )

    def _plan(
        self, decision: Decision, call: Call, slot: CacheSlot, signature: Hashable
    ) -> LaunchPlan:
        """Build the launcher for a decision, and remember it for calls with the same signature."""
        tunable, config = self.tunable, decision.candidate.config
        launch = tunable.launcher(decision.candidate, call)
        if tunable.options.static and config.pre_hook is None and current_backend().compiles:
            launch = recorded(launch, call)
        if decision.choice is not None and decision.choice.flaws:
            launch = self._until_checkable(launch, decision.choice)
        plan = LaunchPlan(config, launch, self._attributes.watch(slot, config))
        if decision.lasts:
            if len(self._plans) >= MOST_REMEMBERED_CALLS:
                self._plans.clear()
            self._plans[signature] = plan
        return plan

    def _until_checkable(self, launch: Launcher, choice: Choice) -> Launcher:
        """Wrap the launcher of an inconclusive choice, to resolve again once the data is better."""
        tunable, point, flaws = self.tunable, choice.point, choice.flaws
        calls, due = 0, 2  # The first call is the one that made the choice.

        def launch_or_resolve(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
            nonlocal calls, due
            calls += 1
            if calls >= due and not (backend := current_backend()).is_capturing():
                due = calls + 1 + calls // EVERY_CALL_UNTIL
                call = tunable.call(args, kwargs, grid)
                with signal_errors_raised(), LAUNCH_RECEIVER.set(None):
                    can_check = inputs_may_be_better(call, flaws) and can_check_more(
                        bind(tunable, call, backend), point, flaws
                    )
                if can_check:
                    self._plans.clear()
                    return self.dispatch(grid, *args, **kwargs)
            return launch(args, kwargs, grid)

        return launch_or_resolve


class IntegerClasses(dict[int, Hashable]):
    """Maps an integer to what counts about it. Looking one up is quicker than calling Python."""

    def __init__(self, classify: Callable[[int], Hashable]) -> None:
        self._classify = classify

    def __missing__(self, number: int) -> Hashable:
        if len(self) >= MOST_REMEMBERED_CALLS:
            self.clear()
        self[number] = found = self._classify(number)
        return found


BY_SPECIALISATION = IntegerClasses(lambda number: (number == 1, number % 16 == 0))
"""All that Triton's compiler is told about an integer."""
BY_MAGNITUDE = IntegerClasses(lambda number: (number.bit_length(), number % 16 == 0))
BY_DIVISORS = IntegerClasses(lambda number: (number.bit_length(), number & -number))
"""An integer's magnitude, and the largest power of two that divides it."""


@dataclass
class Signature:
    """Reduces a call to a hashable value. Calls with equal values can share a plan."""

    parameters: Sequence[str]
    exact: set[str]
    """The arguments whose very values, shapes and strides count."""
    integers: IntegerClasses
    """What counts about any other integer."""
    geometry: bool = False
    """Whether the shapes and strides of all tensors count."""
    names: Callable[[], Names] = frozenset
    """The attributes that count in an object."""

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """Every launch pays for this, so the commonest arguments do without `_summary`."""
        exact, integers = self.exact, self.integers
        parts: list[Hashable] = [len(args), *kwargs]
        positional = zip(self.parameters, args)  # noqa: B905 (a keyword makes it slower)
        for name, value in chain(positional, kwargs.items()) if kwargs else positional:
            if type(value) is int:
                parts.append(value if name in exact else integers[value])
            elif type(value) is Tensor:
                layout = (value.shape, value.stride()) if self.geometry or name in exact else None
                parts.append((value.dtype, value.data_ptr() & 15, value.get_device(), layout))
            else:
                parts.append(self._summary(value, name in exact))
        return tuple(parts)

    def _summary(self, value: Any, exact: bool) -> Hashable:
        """Return all about an argument that could change the key, a rule's answer or the code."""
        if value is None or type(value) is str:
            return value
        if type(value) is bool:  # It would equal a number.
            return bool, value
        if isinstance(value, Tensor):
            geometry = (value.shape, value.stride()) if exact or self.geometry else None
            # Without the alignment, a newly misaligned call would compile at its launch, unchecked.
            return value.dtype, value.data_ptr() & 15, value.get_device(), geometry
        if isinstance(value, float):
            return (float, repr(value)) if exact else float
        if isinstance(value, Enum):  # It may equal a number, or another's member.
            return id(type(value)), value
        if type(value) is int or isinstance(value, np.integer):
            return value if exact else self.integers[int(value)]
        if isinstance(value, tuple | list):
            return tuple([self._summary(item, exact) for item in value])
        if (tensor := tensor_of(value)) is not None and is_leaf(value):
            return self._summary(tensor, exact)
        if isinstance(value, FunctionType) and not (value.__closure__ or value.__defaults__):
            return value.__code__
        if is_leaf(value):
            return hashable(value)
        members = list(walk(value, "", self.names()))
        parts = [(path, self._member_summary(member, exact)) for path, member in members]
        is_key = exact and all(tensor_of(member) is None for _, member in members)
        return *parts, hashable(value) if is_key else None

    def _member_summary(self, value: Any, exact: bool) -> Hashable:
        """Summarise one step of a walk. A container's own members are later steps."""
        if is_leaf(value):
            return self._summary(value, exact)
        if isinstance(value, partial):
            return self._summary((value.func, value.args, value.keywords), exact)
        tensor = tensor_of(value)
        return id(type(value)), None if tensor is None else self._summary(tensor, exact)


WIDE_RANGE = 8
"""Sizes this many times apart seldom share a best config."""
MANY_VALUES = 24
"""More values of one key than powers of two would give."""


class _KeyWarnings:
    """Warns, once for each argument, of a key that is too coarse or too fine for the calls seen."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[str, str], tuple[float, float]] = {}
        self._tuned: defaultdict[str, set[str]] = defaultdict(set)
        self._reported: set[str] = set()

    def see(self, call: Call, problem: Problem, was_tuned: bool) -> None:
        self._see_sizes(call, problem)
        for name, value in problem.key.items() if was_tuned else ():
            self._tuned[name].add(canonical(value))
            if len(self._tuned[name]) > MANY_VALUES and name not in self._reported:
                self._reported.add(name)
                advise(
                    f"{problem.kernel} has been tuned for more than {MANY_VALUES} values of "
                    f"{name}; buckets={{{name!r}: 'pow2'}} would bound that"
                )

    def _see_sizes(self, call: Call, problem: Problem) -> None:
        tensors = call.tensors.values()
        # A number that matches no tensor's extent is a seed, an offset or a stride.
        extents = {size for tensor in tensors for size in (*tensor.shape, tensor.numel())}
        for name, value in call.arguments.items():
            if name in problem.key or name in self._reported or "stride" in name.lower():
                continue
            if not is_number(value) or value < 1 or value not in extents:
                continue
            low, high = self._ranges.get((problem.id, name), (value, value))
            low, high = self._ranges[problem.id, name] = min(low, value), max(high, value)
            if high >= WIDE_RANGE * low:
                self._reported.add(name)
                advise(
                    f"{problem.kernel}: {name} ranges from {low} to {high} but is not in key, so "
                    f"one config serves all those sizes; add it, with buckets={{{name!r}: 'pow2'}} "
                    "to bound retuning"
                )


def announce(tunable: Tunable, problem: Problem, result: SearchResult) -> None:
    # An idle knob is for the space's author to remove, which a bundled kernel's caller cannot do.
    is_bundled = str(tunable.function.__module__).startswith("autotune.kernels")
    for note in result.notes + ([] if is_bundled else result.knob_notes):
        advise(f"{problem.kernel}: {note} (see `autotune cache show {problem.kernel}`)")
    if settings.printing():
        gain = result.gain
        verdict = f", {gain.speedup:.2f}x the {result.against}: {gain.verdict}" if gain else ""
        print(
            f"autotune: {problem.kernel} {show(problem.key)} on {problem.device}: tried "
            f"{result.tried} configs in {result.seconds:.1f} s; best config selected: "
            f"{show(result.config)} ({result.us:.1f} us{verdict})"
        )


@contextmanager
def signal_errors_raised() -> Iterator[None]:
    """Make sure that an exception from one of the program's signal handlers reaches the program.

    A search catches many errors, and blames a config or a file for them. A handler can raise at any
    of those places.
    """
    process: int | None = os.getpid()

    class Carried(BaseException):
        """Takes an exception past every `except Exception`, and past any nested block."""

    def carry(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except Exception as error:
            if os.getpid() != process:  # Nothing would unwrap it in a fork, or after the block.
                raise
            raise Carried(error) from None

    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in range(1, signal.NSIG) if is_main}
    wrappers = {
        number: partial(carry, handler)
        for number, handler in handlers.items()
        if callable(handler) and handler is not signal.default_int_handler
    }
    try:
        for number, wrapper in wrappers.items():
            signal.signal(number, wrapper)
        yield
    except Carried as carried:
        raise carried.args[0] from None
    finally:
        process = None
        for number, wrapper in wrappers.items():
            if signal.getsignal(number) is wrapper:  # Or the program has set another.
                signal.signal(number, handlers[number])
