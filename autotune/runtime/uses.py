"""Telling `autotune verify` what served a call, and why its key missed."""

from autotune import settings
from autotune.runtime.choice import Choice
from autotune.store.misses import why_missed
from autotune.store.store import Store
from autotune.store.usage import Use, note_use


def note_choice(choice: Choice) -> None:
    if settings.usage_log():  # Finding the reason reads all of the kernel's records.
        problem, reason = choice.problem, None if choice.lookup == "hit" else _reason(choice)
        note_use(
            Use(
                problem.kernel,
                problem.key,
                problem.device,
                choice.lookup,
                choice.point.data,
                reason,
            )
        )


def _reason(choice: Choice) -> str:
    problem, store = choice.problem, Store()
    stored = store.summaries(problem.kernel)
    if choice.lookup != "raced" or choice.result is None:
        return why_missed(problem, stored)
    # The store now holds the search that the miss led to.
    if settings.retune():
        return "AUTOTUNE_RETUNE is set"
    if sum(not result.is_shortlist for result in store.load(problem).results) > 1:
        return "its space, list of configs or baseline has changed"
    if [step.name for step in choice.result.trajectory].count("final") > 1:
        return "its budget has grown"
    return why_missed(problem, [each for each in stored if each.problem != problem])
