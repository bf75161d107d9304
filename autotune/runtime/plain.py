"""Serving the launches of plain kernels, which have no tuner, once `patch` has reached them.

Each launch follows the `_Plan` for its signature, which is a few changes to its arguments, or none.
A plan is *reviewed* when it is new, and again whenever something is left to do: a check that had to
wait for real data, or under `--all` a search that `shares` finds to be worth its time. Whatever
goes wrong in a review, the program gets its own launch.

A launch that a bundled space ties to the next is reviewed at that next launch, when both are known.
So its first launch is the program's own, and it is changed only once the second has been seen.
"""

import functools
import math
import sys
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import triton
from torch import compiler

from autotune import settings
from autotune.device.backend import current_backend
from autotune.device.triton_api import LAUNCH_RECEIVER, is_launchable
from autotune.errors import (
    AutotuneError,
    DeviceLost,
    InputError,
    TuningError,
    describe_error,
    without_advice,
)
from autotune.runtime.adopted import note_choice
from autotune.runtime.checks import can_check_more, check_again
from autotune.runtime.dispatch import (
    BY_DIVISORS,
    MOST_REMEMBERED_CALLS,
    Signature,
    announce,
    signal_errors_raised,
)
from autotune.runtime.lookup import PROCESS_BEGAN, Choice, Finder, Policy, ProcessCache, record_for
from autotune.runtime.patch import note_once
from autotune.runtime.resolve import resolve
from autotune.runtime.shares import Threshold, Usage, is_warming_up
from autotune.space.knobs import NamedKnob
from autotune.space.values import decode, show
from autotune.store.records import Record
from autotune.store.store import Store
from autotune.tuning.bench import IS_TRYING
from autotune.tuning.call import BoundCall, problem_of
from autotune.tuning.own_launch import (
    GRID,
    Axes,
    OwnLaunch,
    PlainKernel,
    gives_blank_result,
    has_room_for_trials,
    why_untunable,
)

_NOT_WORTH_IT = "too small a share of the time to repay a search, or launched only once or twice"
_MADE_UP = (
    "launched only in a graph or a warm-up; tune on real requests, with graphs off "
    "(vLLM's --enforce-eager, SGLang's --disable-cuda-graph)"
)
_BLANK = "gave only zeros or NaN, which would hide a fault; tune on real inputs"
_NO_ROOM = "the GPU has no room for copies of the outputs; tune with a smaller cache or batch"
_OTHER_VERSION = "the bundled space was written for other versions, so its constexprs stay"

_FROZEN = Policy("frozen")


def server_for(fn: Any) -> "Server | None":
    """Return what serves the launches of `fn[grid]`, or None if they need nothing from us."""
    inner = fn
    while type(inner) is triton.runtime.Heuristics:
        inner = inner.fn
    if not is_launchable(inner) or str(inner.fn.__module__).startswith("autotune."):
        return None
    server = Server(PlainKernel(fn))
    return server if server.has_work or server.kernel.may_follow else None


@dataclass
class _Plan:
    """How to serve all launches with one signature."""

    changes: dict[str, Any] = field(default_factory=dict)
    usage: Usage | None = None
    """Set while its key may yet be tuned."""
    launches: int = 0
    """Counts its real launches, for as long as anything is left to do."""
    next_review: float = 0

    def review_later(self) -> None:
        """Reviews that keep finding the same obstacle come ever more seldom."""
        self.next_review = min(self.next_review, 2 * self.launches + 1)


class _Leader(NamedTuple):
    """A launch that is waiting for the one that is tied to it."""

    server: "Server"
    launch: OwnLaunch
    plan: _Plan
    changes: dict[str, Any]
    """Those of its changes that the next launch must get too."""

    def abandon(self) -> None:
        name, reason = self.server.kernel.name, "the kernel that is tied to it did not follow"
        if self.changes:
            raise TuningError(
                f"{name} ran with {show(self.changes)}, and {reason}; "
                f"`autotune cache clear {name}` forgets those values"
            )
        note_once(name, "own", problem=name, reason=reason)


class _Thread(threading.local):
    leader: _Leader | None = None


_THREAD = _Thread()


class Server:
    """Serves the launches of one plain kernel."""

    def __init__(self, kernel: PlainKernel) -> None:
        self.kernel, self._fn = kernel, kernel.fn
        self._tied_to = functools.cache(functools.partial(PlainKernel, kernel.fn))
        knobs = map(NamedKnob.parse, settings.knobs())
        self._knobs = [knob for knob in knobs if knob.is_for(kernel.module, kernel.name)]
        for knob in self._knobs:
            note_once(kernel.name, "named", named=knob.kernel)
        self._may_tune = bool(settings.tunes_all() or self._knobs) and not settings.frozen()
        stored = Store().summaries(kernel.name)
        self._has_records = any(GRID in summary.problem.key for summary in stored)
        self.has_work = bool(self._may_tune or self._has_records or self._knobs)
        self._signature = Signature(kernel.parameters, set(kernel.constexprs), BY_DIVISORS)
        self._plans: dict[Hashable, _Plan] = {}
        self._usages: dict[str, Usage] = {}
        self._threshold = Threshold()
        self._cached = ProcessCache()

    def launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compiler.is_dynamo_compiling():
            from autotune.runtime.dynamo import between_graphs

            return between_graphs(self.launch, grid, *args, **kwargs)
        run = functools.partial(self._fn.run, *args, grid=grid, warmup=False, **kwargs)
        if IS_TRYING.get() or LAUNCH_RECEIVER.get():  # A tuned function is being tuned.
            return run()
        kernel, leader, _THREAD.leader = self.kernel, _THREAD.leader, None
        own = kernel.own_launch(grid, args, kwargs)
        if leader and leader.server.kernel.is_followed_by(kernel):
            leader.server._review_if_due(leader.plan, [leader.launch, own])
            return own.run(leader.changes) if leader.changes else run()
        if leader:
            leader.abandon()

        sizes = map(BY_DIVISORS.__getitem__, kernel.sizes_of(own).values())
        signature = self._signature.of(args, kwargs), *sizes
        if (plan := self._plans.get(signature)) is None:
            if len(self._plans) >= MOST_REMEMBERED_CALLS:
                self._plans.clear()
            plan = self._plans[signature] = _Plan(next_review=0 if self.has_work else math.inf)
        if kernel.leads(own):
            _THREAD.leader = _Leader(self, own, plan, kernel.tied_values(plan.changes))
        else:
            self._review_if_due(plan, [own])
        if plan.changes:
            run = functools.partial(own.run, plan.changes)
        if plan.usage is not None and _has_real_inputs():
            return plan.usage.watch(run, current_backend())
        return run()

    def _review_if_due(self, plan: _Plan, launches: Sequence[OwnLaunch]) -> None:
        if plan.next_review == math.inf and plan.usage is None:
            return
        is_real = _has_real_inputs()
        plan.launches += is_real
        is_worth_tuning = is_real and plan.usage is not None and plan.usage.is_worth_tuning
        if plan.launches < plan.next_review and not is_worth_tuning:
            return
        named = self._named_axes(launches[0])
        plan.changes, plan.usage, plan.next_review = {}, None, math.inf
        with signal_errors_raised(), without_advice():
            try:
                self._review(plan, self._bind(launches, named), is_real)
            except DeviceLost:
                raise
            except Exception as error:
                plan.changes, plan.usage, plan.next_review = {}, None, math.inf
                reason = str(error) if isinstance(error, AutotuneError) else describe_error(error)
                note_once(self.kernel.name, "own", problem=self.kernel.name, reason=reason)

    def _named_axes(self, launch: OwnLaunch) -> Axes:
        try:
            return self.kernel.named_axes(launch, self._knobs)
        except InputError as error:  # Our command line is at fault, and not the program.
            print(f"autotune: {error}", file=sys.stderr)
            raise SystemExit(2) from None

    def _bind(self, launches: Sequence[OwnLaunch], named: Axes) -> BoundCall:
        """A stored winner keeps the axes that it was tuned on, so `--knob` need not be repeated."""
        kernel, backend = self.kernel, current_backend()
        if reason := why_untunable(kernel, launches[0]):
            raise TuningError(reason)
        kernel = self._tied_to(launches[1].fn) if launches[1:] else kernel
        if kernel.space and not kernel.fits_space:
            note_once(kernel.name, "note", reason=_OTHER_VERSION)
        bound = kernel.bind(launches, backend, named)
        results = record_for(bound, problem_of(bound), Store()).results
        if not results or (named and self._may_tune):
            return bound
        axes = results[0].space["axes"]
        return kernel.bind(launches, backend, {name: decode(axes[name]) for name in axes})

    def _review(self, plan: _Plan, bound: BoundCall, is_real: bool) -> None:
        store, obstacle = Store(), _MADE_UP
        if is_real:
            obstacle = "" if has_room_for_trials(bound) else _NO_ROOM
        if obstacle:
            bound = replace(bound, defers_checks=True)
            plan.review_later()
        if self._may_tune:
            plan.usage = self._tune_if_due(bound, store, obstacle)
        if self._has_records:
            self._serve(plan, bound, store)

    def _tune_if_due(self, bound: BoundCall, store: Store, obstacle: str) -> Usage | None:
        """Search if this launch deserves it. Return its key's usage, unless that is done with."""
        found = Finder(bound, store, Policy(retune=settings.retune()), self._cached).find()
        usage = self._usages.setdefault(found.problem.id, Usage(self._threshold, bool(self._knobs)))
        policy, has_better_data = Policy(), False
        if isinstance(found, Choice) and (winner := found.result):
            self._has_records = True
            has_better_data = can_check_more(bound, found.point, found.flaws)
            if not has_better_data:
                # A second search would forget which named knobs the program depends on.
                if winner.date < PROCESS_BEGAN or bound.options.named_knobs:
                    return None
                usage.note_winner(winner)
                policy = Policy(retune=True, stale_until=winner.date)

        if obstacle == _MADE_UP and usage.launches:
            return usage
        if obstacle != _MADE_UP and (has_better_data or usage.is_worth_tuning):
            obstacle = obstacle or (_BLANK if gives_blank_result(bound) else "")
            if not obstacle:
                usage.put_off(for_good=True)  # A search that fails is not repeated.
                self._search(bound, store, policy)
            usage.put_off()
        reason = obstacle or _NOT_WORTH_IT
        note_once(self.kernel.name, "own", problem=found.problem.id, reason=reason)
        return usage

    def _search(self, bound: BoundCall, store: Store, policy: Policy) -> None:
        choice = resolve(bound, store, policy, self._cached)
        if choice.was_tuned and choice.result:
            self._threshold.note_search(choice.result)
            announce(bound.tunable, choice.problem, choice.result)
            note_choice(choice)
        self._has_records = True
        self._drop_harmful_knobs(bound, choice.record)
        self._review_all_again()

    def _drop_harmful_knobs(self, bound: BoundCall, record: Record) -> None:
        """A knob that has broken one key is not tried on others, where it may be right by luck."""
        own, named = bound.baseline_data or {}, bound.options.named_knobs
        for failure in record.rejected().values():
            changed = [name for name in named if failure.config.get(name, own[name]) != own[name]]
            if len(changed) == 1:
                self._knobs = [knob for knob in self._knobs if knob.name != changed[0]]
                reason = f"the program depends on {changed[0]}, so that stays as it is"
                note_once(self.kernel.name, "note", reason=reason)

    def _serve(self, plan: _Plan, bound: BoundCall, store: Store) -> None:
        """Give a plan its key's stored winner, if there is one and it passes its checks."""
        had_winner = isinstance(Finder(bound, store, _FROZEN, self._cached).find(), Choice)
        choice, own = resolve(bound, store, _FROZEN, self._cached), bound.baseline
        if choice.result or not self._may_tune:
            note_choice(choice)
        if choice.result is None or own is None:
            if had_winner:
                self._drop_harmful_knobs(bound, choice.record)
                self._review_all_again()
            return
        changes = {name: value for name, value in choice.point.items() if value != own[name]}
        has_new_flaw = choice.flaws.keys() - (choice.result.flaws or ())
        is_checked = not (choice.is_provisional or has_new_flaw)
        if choice.flaws or not is_checked:
            plan.review_later()
        # Nobody has vouched for a named knob. The run that tunes one only goes on checking it.
        if changes.keys().isdisjoint(bound.options.named_knobs):
            plan.changes = changes
        elif choice.result.date < PROCESS_BEGAN:
            plan.changes = changes if is_checked else {}
        elif bound.can_check:
            check_again(bound, choice, store, self._cached)
            self._drop_harmful_knobs(bound, choice.record)
            plan.review_later()

    def _review_all_again(self) -> None:
        for plan in self._plans.values():
            plan.next_review = 0


def _has_real_inputs() -> bool:
    return not (current_backend().is_capturing() or is_warming_up())
