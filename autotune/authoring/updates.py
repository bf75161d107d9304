"""A record to ship in place of one that no longer serves."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec import structs

from autotune.authoring.shortlist import among
from autotune.authoring.winners import ShippedWinner
from autotune.campaign.triton_task import show_round
from autotune.campaign.tune_task import timed_again
from autotune.runtime.choice import Choice
from autotune.space.values import Data
from autotune.store.records import Record
from autotune.store.store import Store
from autotune.tuning.search import Search, SearchOptions


class Update(NamedTuple):
    how: Literal["carried", "raced"]
    record: Record


def update_for(old: ShippedWinner, library: Callable[[], object] | None, shape: Data) -> Update:
    """A winner that only missed is carried: it is timed with its runners-up, and no others."""
    bound, problem, store = old.bound, old.lookup.problem, Store()
    space = bound.domain.outline()
    is_same_space = old.result is not None and old.result.space == space
    is_sound = old.status == "missed" and bool(old.usable)
    is_carried = is_sound and is_same_space and old.is_from_this_gpu
    searched = among(bound, [point.data for point in old.usable]) if is_carried else bound
    if old.record is not None:
        _keep(old.record, store)
    with store.lock(problem):
        record = store.load(problem)
        result = record.result_for(space, bound.baseline_data)
        is_own = old.record is not None and old.record.problem == problem
        is_unusable = result is not None and bound.find(result.config) is None
        if retune := is_unusable or (is_own and old.status != "missed"):
            # Times from before the regression would give the new winner false margins.
            record.measurements = [each for each in record.measurements if not each.us]
        if retune or result is None:
            Search(searched, store, record, SearchOptions(retune, on_round=show_round)).run()
            result = record.results[0]
    winner = bound.find(result.config)
    assert winner is not None
    result = timed_again(bound, Choice(winner, problem, "raced"), result, library)
    name = old.result.name if old.result else None
    result = structs.replace(result, space=space, shape=shape, name=name)
    with store.editing(problem) as stored:  # The store goes before a table, so they must agree.
        stored.adopt(result)
    return Update(
        "carried" if is_carried else "raced", Record(problem, [result], record.measurements)
    )


def _keep(shipped: Record, store: Store) -> None:
    """It is about to leave the table, and the search starts from it."""
    with store.lock(shipped.problem):
        if store.find(Record, shipped.stem) is None:
            store.save(shipped)
