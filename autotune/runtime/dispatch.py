"""The fast path: from a call's arguments to a known config."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import triton
from torch import compiler

from autotune.device.backend import Backend
from autotune.device.gpu import current_backend
from autotune.device.triton_api import LAUNCH_RECEIVER, also_tritons, autotuning_listener
from autotune.errors import TuningError
from autotune.fingerprint import words_in
from autotune.runtime.attributes import Attributes, Entry
from autotune.runtime.checks import handlers_heard, watched
from autotune.runtime.resolve import Answer, Tuner
from autotune.runtime.signatures import DIVISORS, MAGNITUDE, Detail, Signatures
from autotune.runtime.static import recorded
from autotune.runtime.traceable import Traceable
from autotune.tuning.dry_run import INTERCEPTOR, calls_intercepted
from autotune.tuning.options import names_read
from autotune.tuning.search import SearchOptions
from autotune.tuning.tunable import Call, Launcher, Tunable

MAX_REMEMBERED_CALLS = 2**12
_GEOMETRY = {"shape", "size", "stride", "numel", "len", "dim", "ndim", "nbytes", "is_contiguous"}

Known = tuple[triton.Config, Launcher, Callable[[], bool]]
"""A config, its launcher, and whether the attributes that led to it are unedited."""


class Dispatcher:
    """Serves the calls of one kernel or function."""

    def __init__(self, tunable: Tunable, owner: Any) -> None:
        """`owner` is what the program holds, with the attributes of Triton's tuner."""
        self.tunable, self.owner = tunable, owner
        self.tuner = Tuner()
        self._attributes = Attributes(owner, tunable)
        self._repeated: dict[Hashable, Known] = {}
        self._latest: triton.Config | None = None
        self._thread = threading.local()
        self._detail = self._detail_of(tunable)
        self._signatures = Signatures(tunable.parameters, self._detail)
        self.dispatch = self._dispatcher(self._signatures)
        self.traceable = Traceable(tunable, self.dispatch)

    @property
    def best_config(self) -> triton.Config | None:
        """The config of this thread's last call, or of any thread's if this one has made none."""
        return getattr(self._thread, "latest", self._latest)

    def take_edits(self) -> None:
        """Go on with the owner's `configs` and `keys`, if the program has changed them."""
        if edits := self._attributes.edits():
            buckets = self.tunable.options.buckets
            kept = {name: buckets[name] for name in self.owner.keys if name in buckets}
            self.tunable = self.tunable.with_options(**edits, buckets=kept)
            self._attributes.accept(self.tunable)
            self._detail.exact |= self._detail_of(self.tunable).exact
            self._signatures.reset()
            self._repeated.clear()
            self.traceable = Traceable(self.tunable, self.dispatch)

    @staticmethod
    def _detail_of(tunable: Tunable) -> Detail:
        """A seed or a length outside the key must not make every call a new one."""
        options = tunable.options
        exact = {*options.key, *tunable.constexprs, *tunable.launch_options}
        exact.update(names_read(options.baseline_function, tunable.parameters))
        exact.update(*(rule.reads for rule in options.space.rules) if options.space else ())
        exact |= words_in((*options.prune_configs_by.values(),)) & {*tunable.parameters}
        exact.update(tunable.parameters if options.static else ())
        integers = DIVISORS if options.reference or tunable.has_host_code else MAGNITUDE
        # A kernel is told its sizes and strides as numbers. Only host code can ask a tensor.
        asks_tensors = words_in((*tunable.heuristics.values(),)) & _GEOMETRY
        geometry = tunable.kernel is None or tunable.has_wrapper or bool(asks_tensors)
        return Detail(exact, integers, geometry, lambda: tunable.names)

    def _dispatcher(self, signatures: Signatures) -> Callable[..., Any]:
        """Every launch comes through here, so a repeated call costs one lookup and little else.

        It is a closure because a method's attribute lookups show in a launch's host time.
        """
        recall, interceptor, thread = self._repeated.get, INTERCEPTOR.get, self._thread

        def dispatch(grid: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Dynamo skips a frame that names no part of torch and is passed no tensor, as a
            # method's may be. It would then compile our own code, frame by frame.
            if compiler.is_dynamo_compiling():
                from autotune.runtime.dynamo import traced_call

                return traced_call(self.traceable, self.dispatch, args, kwargs, grid)
            signature = signatures.sign(args, kwargs)
            known = recall(signature)
            if known is None or interceptor() is not None or not known[2]():
                with handlers_heard():
                    known = self._choose(args, kwargs, grid, signature)
                if known is None:
                    return None
            config, launch, _ = known
            thread.latest = self._latest = config
            return launch(args, kwargs, grid)

        return dispatch

    def _choose(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, signature: Hashable
    ) -> Known | None:
        self.take_edits()
        tunable = self.tunable
        if interceptor := INTERCEPTOR.get():
            with calls_intercepted(None):
                chosen = interceptor(tunable, call := tunable.call(args, kwargs, grid))
            return (chosen.config, tunable.launcher(chosen, call), bool) if chosen else None
        call = tunable.call(args, kwargs, grid)
        entry = self._attributes.entry_for(tunable, call)
        with LAUNCH_RECEIVER.set(None):  # This may be a call within another's trial.
            answer = self._answer(call, entry)
        config, launch = answer.candidate.config, tunable.launcher(answer.candidate, call)
        if tunable.options.static and config.pre_hook is None and current_backend().compiles:
            launch = recorded(launch, call)
        if answer.choice is not None and answer.choice.flaws:
            launch = watched(launch, tunable, answer.choice, self._dispatch_afresh)
        known = config, launch, self._attributes.watch(entry, config)
        if answer.lasts:
            if len(self._repeated) >= MAX_REMEMBERED_CALLS:
                self._repeated.clear()
            self._repeated[signature] = known
        return known

    def _answer(self, call: Call, entry: Entry) -> Answer:
        backend = current_backend()
        if entry.is_pinned:
            pinned = self.tunable.as_called(entry.config, call)
            return Answer(self.tunable.candidate(pinned, backend.target))
        try:
            answer = self._serve(call, entry, backend)
        except TuningError as error:
            raise also_tritons(error) from None
        self._publish(answer, entry)
        return answer

    def _serve(self, call: Call, entry: Entry, backend: Backend) -> Answer:
        how = SearchOptions(retune=entry.cleared is not None, stale_until=entry.cleared)
        return self.tuner.serve(self.tunable, call, backend, how)

    def _publish(self, answer: Answer, entry: Entry) -> None:
        is_new_key = entry.config is None
        if answer.lasts and not answer.is_follower:
            self._attributes.publish(entry, answer.candidate.config)
        if (choice := answer.choice) and choice.result and (is_new_key or choice.lookup == "raced"):
            self._show_timings(answer, entry, choice.result.seconds, choice.lookup == "hit")

    def _show_timings(self, answer: Answer, entry: Entry, seconds: float, is_hit: bool) -> None:
        owner = self.owner
        owner.configs_timings, owner.bench_time = answer.timings(), seconds
        if listener := autotuning_listener():
            listener(
                fn=self.tunable.kernel or self.tunable.function,
                key=entry.key,
                best_config=answer.candidate.config,
                configs_timings=owner.configs_timings,
                duration=None if is_hit else seconds,
                cache_hit=is_hit,
            )

    def _dispatch_afresh(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
        self._repeated.clear()
        return self.dispatch(grid, *args, **kwargs)
