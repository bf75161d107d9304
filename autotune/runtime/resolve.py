"""From a call to its config: the one path for tuning, frozen calls and predictions.

`resolve` looks the call up (`lookup`), searches on a miss (`tuning.search`) or else falls back, and
has the config checked on this call if no earlier check covers it (`checks`).
"""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from autotune import settings
from autotune.errors import TuningError, advise
from autotune.programs import fork_safe_lock
from autotune.runtime.checks import can_check_more, check_choice
from autotune.runtime.lookup import Choice, Finder, Miss, Policy, ProcessCache, record_for
from autotune.search.descent import Round
from autotune.space.values import show
from autotune.store.misses import LookupKind, Use, note_use, why_missed
from autotune.store.records import Problem, Record
from autotune.store.store import Store
from autotune.terminal import duration, printable
from autotune.tuning.call import BoundCall, problem_of
from autotune.tuning.search import forget_inconclusive, lapsed, search

# Two searches at once would share the GPU, and spoil each other's times.
_ONE_SEARCH = fork_safe_lock()

_FALLBACKS: dict[LookupKind, str] = {
    "predicted": "a config predicted from the nearest stored results",
    "nearest": "the nearest stored config",
    "untuned": "an untuned config",
}


def resolve(
    bound: BoundCall, store: Store, policy: Policy, cached: ProcessCache, keep: Choice | None = None
) -> Choice:
    """Return the config for a call. It may take several searches, if its problem has variants.

    Args:
        policy: AUTOTUNE_FROZEN, or the capture of a graph, turns "tune" into "frozen".
        keep: An earlier call's stored choice, which this call also gets unless it fails here.
    """
    if policy.may_tune and (settings.frozen() or bound.backend.is_capturing()):
        policy = replace(policy, mode="frozen")
    elif policy.may_tune and (policy.recompile or settings.retune()):
        policy = replace(policy, retune=True)
    resolution = _Resolution(bound, store, policy, cached, keep=keep)
    while isinstance(found := resolution.attempt(), Miss):
        with resolution.claim(found.problem) as record:
            if record is not None:
                with _progress(record.problem, policy) as on_round:
                    search(bound, store, record, policy.retune, policy.recompile, on_round)
    # Finding the reason for a miss reads all of the kernel's records, so it is done only on demand.
    if policy.mode != "predict" and settings.usage_log():
        problem, config = found.problem, found.point.data
        reason = None if found.lookup == "hit" else _reason_for_miss(found, store)
        note_use(Use(problem.kernel, problem.key, problem.device, found.lookup, config, reason))
    return found


@contextmanager
def _progress(problem: Problem, policy: Policy) -> Iterator[Callable[[Round], None]]:
    """Show a search on one line of a terminal, and erase it afterwards. A log gets nothing."""
    if policy.on_round is not None or not (sys.stderr and sys.stderr.isatty()):
        yield policy.on_round or (lambda step: None)
        return
    title, tried = f"autotune: tuning {problem.kernel} {show(problem.key)}".strip(), 1  # The start.

    def on_round(step: Round) -> None:
        nonlocal tried
        tried += step.tried
        best = f", the best takes {duration(step.us)}" if step.us else ""
        _rewrite_line(f"{title}: {tried} configs tried{best}")

    _rewrite_line(title)
    try:
        yield on_round
    finally:
        _rewrite_line("")


def _rewrite_line(text: str) -> None:
    # The cursor returns to the line's beginning, so that a warning is printed over the text.
    with suppress(OSError):
        width = shutil.get_terminal_size().columns - 1
        print(f"\x1b[K{printable(text)[:width]}", end="\r", file=sys.stderr, flush=True)


@dataclass
class _Resolution(Finder):
    """A walk through the store that may also launch the kernel, to check what it finds."""

    keep: Choice | None = None
    variant: Problem | None = None
    """Where the call is tuned apart, once the stored configs have failed their check."""

    def attempt(self) -> Choice | Miss:
        """Return the call's checked config, or the next problem to search for it."""
        if self.variant is not None:
            return self.find_variant(self.variant)
        found = self.find() if self.keep is None else self._kept(self.keep)
        if isinstance(found, Miss):
            if self.policy.may_tune:
                return found
            found = _fall_back(self, found.problem)
        if self.policy.mode == "predict":
            return found
        checked = check_choice(self.bound, found, self.store, self.cached, self.policy.may_tune)
        if isinstance(checked, Choice):
            return checked
        self.variant = checked
        return self.find_variant(checked)

    @contextmanager
    def claim(self, problem: Problem) -> Iterator[Record | None]:
        """Lock a problem and give its record, or None if another process has just tuned it."""
        assert problem.id not in self.settled, "a finished search has left no winner"
        with _ONE_SEARCH, self.store.lock(problem):
            if isinstance(miss := self.find_winner(problem), Miss):
                record = self.store.load(problem)
                if miss.flaws:
                    forget_inconclusive(record, miss.flaws)
                yield record
                self.cached.records[problem.id] = record
            else:
                yield None
        self.settled[problem.id] = "raced" if isinstance(miss, Miss) else "hit"

    def find_winner(self, problem: Problem) -> Choice | Miss | Problem:
        """A winner of inconclusive data counts as a miss, if this call's data would tell more."""
        found = super().find_winner(problem)
        if not (isinstance(found, Choice) and self.may_search(problem)):
            return found
        if can_check_more(self.bound, found.point, found.flaws):
            self.cached.records.pop(problem.id, None)  # Another process may have tuned it again.
            return Miss(problem, found.flaws)
        return found

    def _kept(self, earlier: Choice) -> Choice:
        assert earlier.result is not None
        found = self.usable_choice(earlier.record, earlier.result, earlier.point)
        return found if isinstance(found, Choice) else replace(earlier, lookup="hit")


def _fall_back(finder: Finder, problem: Problem) -> Choice:
    """Return the config for a miss that cannot be searched, and warn of the miss and its cause."""
    store, is_capturing = finder.store, finder.bound.backend.is_capturing()
    choice, is_prediction = finder.fallback(problem), finder.policy.mode == "predict"
    if is_prediction and choice is not None:
        return choice
    obstacle = "AUTOTUNE_FROZEN is set" if settings.frozen() else "a graph is being captured"
    operands = ", ".join(f"{name}: {layout}" for name, layout in problem.operands.items())
    switches = f" and {show(problem.switches)}" if problem.switches else ""
    places = " or ".join(str(place) for place in (store.root, settings.table()) if place)
    miss = (
        f"{problem.kernel} has no stored winner for {show(problem.key | problem.constants)} "
        f"({operands}) on {problem.device} with Triton {problem.triton}{switches} in "
        f"{places}, and {'this is a prediction' if is_prediction else obstacle}"
    )
    why = f"It missed because {why_missed(problem, store.summaries(problem.kernel))}"
    if choice is None:
        raise TuningError(f"{miss}; the configs that could stand in are known to fail. {why}")
    advise(f"{miss}; using {_FALLBACKS[choice.lookup]}, {choice.point}. {why}")
    return replace(choice, is_provisional=is_capturing)


def refuse_if_wrong(bound: BoundCall, store: Store) -> None:
    """For a call that has only one config: raise if the store knows that config to be wrong."""
    point, problem = bound.domain.start, problem_of(bound)
    record = record_for(bound, problem, store)
    failure = record.rejected().get(point.text)
    if failure is not None and failure.status == "wrong" and failure not in lapsed(bound, record):
        raise TuningError(
            f"{problem.kernel}: its only config, {point}, is stored as wrong for "
            f"{show(problem.key)} ({failure.reason}); `autotune cache clear` forgets that"
        )


def _reason_for_miss(choice: Choice, store: Store) -> str:
    problem = choice.problem
    stored = store.summaries(problem.kernel)
    if choice.result is None:
        return why_missed(problem, stored)
    # The store now holds the search that the miss led to.
    if settings.retune():
        return "AUTOTUNE_RETUNE is set"
    if sum(not result.is_shortlist for result in choice.record.results) > 1:
        return "its space, list of configs or baseline has changed"
    if [step.name for step in choice.result.trajectory].count("final") > 1:
        return "its budget has grown"
    return why_missed(problem, [summary for summary in stored if summary.problem != problem])
