"""A winner whose check was inconclusive is checked again, on the next call that can."""

from typing import Any

from autotune.backends.backend import Backend
from autotune.backends.current import current_backend
from autotune.backends.triton_api import LAUNCH_RECEIVER
from autotune.checking.inconclusive import flaw_of
from autotune.runtime.choice import Choice
from autotune.store.records import EMPTY
from autotune.tuning.bound_call import bind
from autotune.tuning.trials import Trials
from autotune.tuning.tunable import Call, Launcher, Tunable

EVERY_CALL_UNTIL = 64
"""Looking at a call's data waits for the GPU, and a bias may be zero for ever. So after this
many calls, the gap between looks grows to the same fraction of the calls so far."""


def can_check_more(tunable: Tunable, call: Call, backend: Backend, choice: Choice) -> bool:
    """Whether this call's data lacks one of the stored flaws, and has no new one."""
    if not choice.flaws or backend.is_capturing():
        return False
    inputs = {name: flaw_of(call.tensors[name]) for name in choice.flaws if name in call.tensors}
    remaining = {name for name, flaw in inputs.items() if flaw}
    if remaining == choice.flaws.keys() or (
        remaining == inputs.keys() and EMPTY in inputs.values()
    ):
        return False
    trials = Trials(bind(tunable, call, backend))
    with trials.open():
        return remaining | {*trials.flaws(trials.builder.trace(choice.point))} < {*choice.flaws}


def watched(launch: Launcher, tunable: Tunable, choice: Choice, look_up: Launcher) -> Launcher:
    """Launches as `launch` does, until a call can check the choice. That one goes to `look_up`."""
    calls, due = 0, 2  # The first call is the one that made the choice.

    def launch_or_look_up(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
        nonlocal calls, due
        if (calls := calls + 1) >= due and not (backend := current_backend()).is_capturing():
            due = calls + 1 + calls // EVERY_CALL_UNTIL
            with LAUNCH_RECEIVER.set(None):
                can_check = can_check_more(
                    tunable, tunable.call(args, kwargs, grid), backend, choice
                )
            if can_check:
                return look_up(args, kwargs, grid)
        return launch(args, kwargs, grid)

    return launch_or_look_up
