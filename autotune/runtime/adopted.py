"""Launches of Triton's own `Autotuner` under the patch."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from torch import compiler

from autotune.device import triton_api
from autotune.device import triton_api as wrapped_timer
from autotune.device.backend import Backend
from autotune.device.gpu import current_backend
from autotune.errors import DeviceLost, InputError, one_line, without_advice
from autotune.runtime import summary
from autotune.runtime.attributes import Entry
from autotune.runtime.dispatch import Dispatcher, Known
from autotune.runtime.resolve import Answer
from autotune.runtime.signatures import SPECIALISATION, Detail
from autotune.store.misses import Use, note_use
from autotune.tuning.dry_run import INTERCEPTOR
from autotune.tuning.options import Options
from autotune.tuning.tunable import Call, Kernel, Tunable

_ADOPTED = "_autotune_dispatcher"


class _LeftToTriton(Exception):
    """Nothing has been launched, and the caller's tensors are as they were."""


def launch(
    tuner: Any, tritons_run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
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
            adopted = _adopt(tuner)
        result = adopted.dispatch(own.pop("grid"), *args, **own)
    except _LeftToTriton as left:
        reason = str(left)
    else:
        tuner.best_config = adopted.best_config
        return result
    _note_left(tuner.base_fn.__name__, reason)
    return tritons_run(tuner, *args, **kwargs)


@functools.cache
def _note_left(kernel: str, reason: str) -> None:
    summary.note(kernel, "triton", reason=reason)
    note_use(Use(kernel, {}, "", "triton", {}))


def _adopt(tuner: Any) -> "_Adopted":
    try:
        with without_advice():
            adopted = _Adopted(_kernel_of(tuner), tuner)
    except Exception as error:
        raise _LeftToTriton(_reason(error)) from None
    setattr(tuner, _ADOPTED, adopted)
    return adopted


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else one_line(error)


def _kernel_of(tuner: Any) -> Kernel:
    current_backend()  # It refuses a device that we do not know.
    if replaced := triton_api.replaced_methods(tuner):
        raise InputError(f"its tuner has a {replaced[0]} of its own")
    pruning = {"early_config_prune": tuner.early_config_prune, "perf_model": tuner.perf_model}
    pruning = {name: function for name, function in pruning.items() if function}
    timer = triton_api.given_timer(tuner)
    options = Options(
        configs=list(tuner.configs),
        key=list(tuner.keys),
        prune_configs_by=pruning | ({"top_k": tuner.configs_top_k} if tuner.perf_model else {}),
        reset_to_zero=tuner.reset_to_zero,
        restore_value=tuner.restore_value,
        pre_hook=tuner.pre_hook if tuner.user_defined_pre_hook else None,
        post_hook=tuner.post_hook if tuner.user_defined_post_hook else None,
        do_bench=None if wrapped_timer.wraps_default(timer) else timer,
    )
    kernel = Kernel(tuner.fn, options)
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
        self._firsts: dict[Hashable, tuple[Answer, Callable[[], bool]]] = {}
        """By key, the first call's answer, and whether what led to it is unedited."""

    @staticmethod
    def _detail_of(tunable: Tunable) -> Detail:
        exact = {*tunable.options.key, *tunable.constexprs, *tunable.launch_options}
        return Detail(exact, SPECIALISATION)

    def _serve(self, call: Call, entry: Entry, backend: Backend) -> Answer:
        key = entry.key, backend.target, *map(call.kwargs.get, self.tunable.launch_options)
        first, is_unedited = self._firsts.get(key, (None, bool))
        if first is not None and is_unedited():
            self.tunable.refuse_tuned_arguments(call)
            return self.tuner.serve_as_before(first, call, backend)
        answer = self._inside_timer(functools.partial(super()._serve, call, entry, backend))
        if answer.lasts and entry.key is not None:
            watch = self._attributes.watch(entry, answer.candidate.config)
            self._firsts[key] = answer.without_arguments(), watch
        return answer

    def _choose(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, signature: Hashable
    ) -> Known | None:
        """What Triton's tuner then picks lands in `cache`, and serves that key from then on."""
        if INTERCEPTOR.get():  # A command asked for this very kernel, so it must hear of errors.
            return super()._choose(args, kwargs, grid, signature)
        try:
            with without_advice():
                return super()._choose(args, kwargs, grid, signature)
        except DeviceLost:
            raise
        except Exception as error:
            if self.tunable.must_raise(error):
                raise
            raise _LeftToTriton(_reason(error)) from None

    def _answer(self, call: Call, entry: Entry) -> Answer:
        # Triton resets the outputs for a key's first launch, and a program may depend on that.
        options, is_first = self.tunable.options, entry.key is not None and entry.config is None
        for name in options.reset_to_zero if is_first and not options.pre_hook else ():
            if name in call.tensors:
                call.tensors[name].detach().zero_()
        answer = super()._answer(call, entry)
        if is_first and options.pre_hook:
            arguments = self.tunable.hook_arguments(call.args, call.kwargs, answer.candidate)
            options.pre_hook(arguments, reset_only=True)
        return answer

    def _inside_timer(self, work: Callable[[], Answer]) -> Answer:
        timer = triton_api.given_timer(self.owner)
        if timer is None or self.tunable.options.do_bench is not None:
            return work()
        return wrapped_timer.run_inside(timer, work)

    def _publish(self, answer: Answer, entry: Entry) -> None:
        super()._publish(answer, entry)
        if (choice := answer.choice) is None:
            return
        details: dict[str, object] = {"problem": choice.problem.id}
        if choice.lookup == "raced" and (result := choice.result):
            wrong = sum(
                each.status == "wrong" for each in self.tuner.record_of(choice).measurements
            )
            speedup = result.gain and result.gain.speedup
            details |= {"seconds": result.seconds, "speedup": speedup, "wrong": wrong}
        summary.note(self.tunable.name, choice.lookup, **details)
