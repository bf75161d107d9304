"""Trial launches between the decorator's `pre_hook` and `post_hook`, as Triton makes them."""

from collections.abc import Callable
from typing import Any

from autotune.tuning.bound_call import BoundCall
from autotune.tuning.dry_run import dry_run
from autotune.tuning.tunable import Candidate


class Hooks:
    def __init__(self, bound: BoundCall) -> None:
        self._bound = bound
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
            dry_run(self._bound, call_both)  # Nothing protects what they may write.

    def reset(self, bound: BoundCall) -> None:
        """After the last trial."""
        self._call(self._pre_hook, bound, reset_only=True)

    def _call(self, hook: Callable[..., object] | None, bound: BoundCall, **more: object) -> None:
        if hook is not None and self._last is not None:
            call = bound.call
            hook(bound.tunable.hook_arguments(call.args, call.kwargs, self._last), **more)
