"""Serving the launches of Triton's own `Autotuner`, once `patch` has replaced its `run`.

Each tuner is *adopted* at its first launch: its arguments become our options, and it gets a
dispatcher that keeps Triton's habits. Whatever we cannot serve is left to Triton's tuner.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import compiler

from autotune.device import triton_api
from autotune.device.backend import current_backend
from autotune.errors import DeviceLost, InputError, describe_error, without_advice
from autotune.runtime.attributes import CacheKey, CacheSlot
from autotune.runtime.dispatch import BY_SPECIALISATION, Decision, Dispatcher, Signature
from autotune.runtime.lookup import Choice, Policy
from autotune.runtime.patch import note_for_summary
from autotune.runtime.resolve import resolve
from autotune.store.misses import Use, note_use
from autotune.store.store import Store
from autotune.tuning.call import BoundCall
from autotune.tuning.tunable import Call, Options, Tunable, TunableKernel

_ADOPTED = "_autotune_dispatcher"


class _LeftToTriton(Exception):
    """Nothing has been launched, and the caller's tensors are as they were."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause) if isinstance(cause, InputError) else describe_error(cause))


def launch(
    tuner: Any, tritons_run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Stand in for `Autotuner.run`."""
    # Where Dynamo knows Triton, it takes the tuner into its graph and never gets here.
    if compiler.is_dynamo_compiling():
        from autotune.runtime.dynamo import between_graphs

        return between_graphs(launch, tuner, tritons_run, args, kwargs)
    if kwargs.get("warmup") or "grid" not in kwargs:
        return tritons_run(tuner, *args, **kwargs)
    own = kwargs.copy()
    own.pop("warmup", None)
    try:
        adopted = getattr(tuner, _ADOPTED, None)
        if adopted is None or adopted.owner is not tuner:  # A copy of a tuner has its original's.
            setattr(tuner, _ADOPTED, adopted := _adopt(tuner))
        result = adopted.dispatch(own.pop("grid"), *args, **own)
    except _LeftToTriton as left:
        reason = str(left)
    else:
        tuner.best_config = adopted.best_config
        return result
    # What Triton's tuner now picks lands in `cache`, and serves that key from then on.
    _note_left(tuner.base_fn.__name__, reason)
    return tritons_run(tuner, *args, **kwargs)


@functools.cache
def _note_left(kernel: str, reason: str) -> None:
    note_for_summary(kernel, "triton", reason=reason)
    note_use(Use(kernel, {}, "", "triton", {}))


def _adopt(tuner: Any) -> "_Adopted":
    try:
        with without_advice():
            return _Adopted(_kernel_of(tuner), tuner)
    except Exception as error:
        raise _LeftToTriton(error) from None


def _kernel_of(tuner: Any) -> TunableKernel:
    current_backend()  # It refuses a device that we do not know.
    if replaced := triton_api.replaced_methods(tuner):
        raise InputError(f"its tuner has a {replaced[0]} of its own")
    pruning = {"early_config_prune": tuner.early_config_prune, "perf_model": tuner.perf_model}
    pruning = {name: function for name, function in pruning.items() if function}
    timer = triton_api.custom_do_bench(tuner)
    options = Options(
        configs=list(tuner.configs),
        key=list(tuner.keys),
        prune_configs_by=pruning | ({"top_k": tuner.configs_top_k} if tuner.perf_model else {}),
        reset_to_zero=tuner.reset_to_zero,
        restore_value=tuner.restore_value,
        pre_hook=tuner.pre_hook if tuner.user_defined_pre_hook else None,
        post_hook=tuner.post_hook if tuner.user_defined_post_hook else None,
        do_bench=None if triton_api.wraps_default_timer(timer) else timer,
    )
    kernel = TunableKernel(tuner.fn, options)
    if not triton_api.is_launchable(kernel.kernel):
        raise InputError("it tunes something other than a jit function")
    if kernel.has_inner_tuner:
        raise InputError("it wraps another tuner")
    kernel.is_adopted = True
    return kernel


class _Adopted(Dispatcher):
    """As under Triton's tuner, the calls with one key get one config, and only the first is pruned.

    A backward pass may depend on that, to draw the random numbers that its forward pass drew.
    """

    def __init__(self, tunable: Tunable, owner: Any) -> None:
        super().__init__(tunable, owner)
        self._firsts: dict[Hashable, tuple[Decision, Callable[[], bool]]] = {}
        """By key, the first call's decision, and a test of whether what led to it is unedited."""

    @staticmethod
    def _signature_for(tunable: Tunable) -> Signature:
        exact = {*tunable.options.key, *tunable.constexprs, *tunable.launch_options}
        return Signature(tunable.parameters, exact, BY_SPECIALISATION)

    @contextmanager
    def _choosing(self) -> Iterator[None]:
        """Leave a call to Triton if we fail on it. The program's own errors are still raised."""
        with super()._choosing(), without_advice():
            try:
                yield
            except Exception as error:
                if isinstance(error, DeviceLost) or self.tunable.must_raise(error):
                    raise
                raise _LeftToTriton(error) from None

    def _choose(self, call: Call, slot: CacheSlot) -> Decision:
        tunable, options = self.tunable, self.tunable.options
        key = slot.key, current_backend().target, *map(call.kwargs.get, tunable.launch_options)
        if key in self._firsts:
            first, is_current = self._firsts[key]
            if is_current():
                return self._follow(first, call, slot)

        # Triton resets the outputs for a key's first launch, and a program may depend on that.
        is_new_key = slot.key is not None and slot.config is None
        if is_new_key and not options.pre_hook:
            for name in call.tensors.keys() & options.reset_to_zero:
                call.tensors[name].detach().zero_()
        decision = self._inside_timer(functools.partial(super()._choose, call, slot))
        if is_new_key and options.pre_hook:
            arguments = tunable.hook_arguments(call.args, call.kwargs, decision.candidate)
            options.pre_hook(arguments, reset_only=True)

        if decision.lasts and slot.key is not None:
            # The call's arguments are dropped, so that its tensors are not kept alive.
            bound = decision.bound and replace(decision.bound, call=tunable.call((), {}))
            is_current = self._attributes.watch(slot, decision.candidate.config)
            self._firsts[key] = decision._replace(bound=bound), is_current
        return decision

    def _follow(self, first: Decision, call: Call, slot: CacheSlot) -> Decision:
        """Give a call the config that its key's first call got, unless that fails for this one."""
        self.tunable.refuse_tuned_arguments(call)
        if first.choice is None or first.choice.result is None or first.bound is None:
            return first._replace(choice=None)
        bound = replace(first.bound, call=call, backend=current_backend())
        choice = resolve(bound, Store(), Policy(), self.cached, keep=first.choice)
        self._report(bound, choice, slot.key, is_new_key=False)
        return Decision(bound.candidate(choice.point), choice, bound)

    def _inside_timer(self, choose: Callable[[], Decision]) -> Decision:
        """Run a `do_bench` that only wraps the default timer once, around the whole search."""
        timer = triton_api.custom_do_bench(self.owner)
        if timer is None or self.tunable.options.do_bench is not None:
            return choose()
        return triton_api.run_inside_timer(timer, choose)

    def _report(
        self, bound: BoundCall, choice: Choice, key: CacheKey | None, is_new_key: bool
    ) -> None:
        super()._report(bound, choice, key, is_new_key)
        note_choice(choice)


def note_choice(choice: Choice) -> None:
    """Count a choice in the summary that the patch prints."""
    details: dict[str, object] = {"problem": choice.problem.id}
    if choice.was_tuned and (result := choice.result):
        wrong = len(choice.record.with_status("wrong"))
        speedup = result.gain and result.gain.speedup
        details |= {"seconds": result.seconds, "speedup": speedup, "wrong": wrong}
    note_for_summary(choice.problem.kernel, choice.lookup, **details)
