"""Checking a config before it serves a call that is unlike those on which it has passed.

A stored winner was checked on one call. A later call may come after an edit that the problem's
identity does not show, take another path through the kernel, have a size of another kind, or have
data that tells more. A prediction was checked on no call of its problem. Nothing is timed here.

Letting the exceptions of a program's signal handlers through a search.

A search catches many errors, and takes them for a config's or a file's. A handler can raise at any
of those places, and its exception belongs to the program.
"""

import itertools
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import FrameType
from typing import Any

import torch
from msgspec import structs

from autotune.checking.checker import NAN, flaw_of
from autotune.device.gpu import current_backend
from autotune.device.triton_api import LAUNCH_RECEIVER
from autotune.errors import TuningError, advise, without_advice
from autotune.runtime.lookup import Choice, Variant
from autotune.space.keys import cdiv
from autotune.space.values import QUORUM, Point, canonical, tile_of
from autotune.store.records import EMPTY, Record, Result
from autotune.store.store import Store
from autotune.tuning.bench import KernelBench
from autotune.tuning.builder import Builder
from autotune.tuning.call import BoundCall, bind
from autotune.tuning.problem import problem_of
from autotune.tuning.trials import Trials
from autotune.tuning.tunable import Call, Launcher, Tunable


class _Carried(BaseException):
    """Takes a handler's exception past every `except Exception`."""


class _Handler:
    is_carrying = False

    def __init__(self, programs: Callable[[int, FrameType | None], Any]) -> None:
        self.programs = programs

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.programs(number, frame)
        except Exception as error:
            if _Handler.is_carrying:
                raise _Carried(error) from None
            raise


# A fork never returns to the frame that would unwrap an exception.
os.register_at_fork(after_in_child=lambda: setattr(_Handler, "is_carrying", False))


@contextmanager
def handlers_heard() -> Iterator[None]:
    if _Handler.is_carrying or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in range(1, signal.NSIG)}
    wrapped = {
        number: _Handler(handler)
        for number, handler in handlers.items()
        if callable(handler) and handler is not signal.default_int_handler
    }
    try:
        _Handler.is_carrying = True
        for number, wrapper in wrapped.items():
            signal.signal(number, wrapper)
        yield
    except _Carried as carried:
        raise carried.args[0] from None
    finally:
        _Handler.is_carrying = False
        for number, wrapper in wrapped.items():
            if id(signal.getsignal(number)) == id(wrapper):  # Or the program has set another.
                signal.signal(number, wrapper.programs)


EVERY_CALL_UNTIL = 64
"""Looking at a call's data waits for the GPU, and a bias may be zero for ever. So after this
many calls, the gap between looks grows to the same fraction of the calls so far."""
MOST_STAND_INS = 32
"""How many other configs are considered where one fails."""
_MOST_LAUNCHES = 4
"""How many different launches at the tuned sizes are checked. A seed makes each one different."""
_ALIGNMENT = 16

Traits = set[Hashable]
"""What about a call could bring out a fault, such as a size that a tile does not divide."""


@dataclass
class _Evidence:
    """What this process has seen of one config, with one set of constexprs."""

    passed: Traits = field(default_factory=set)
    failed: Traits = field(default_factory=set)
    inconclusive: Traits = field(default_factory=set)
    flaws: dict[str, str] = field(default_factory=dict)
    """What was wrong with the data on which the `inconclusive` traits passed."""
    launches: set[str] = field(default_factory=set)
    """The digests of its first few launches at the tuned sizes. Each counts as a trait."""

    def add_pass(self, traits: Traits, flaws: dict[str, str]) -> None:
        (self.inconclusive if flaws else self.passed).update(traits)
        self.flaws = flaws or self.flaws


class Checks:
    """A check is due only for a call with a trait that none has had, so there are few of them."""

    def __init__(self) -> None:
        self._evidence: defaultdict[Hashable, _Evidence] = defaultdict(_Evidence)

    def checked(
        self, bound: BoundCall, choice: Choice, record: Record, may_tune: bool
    ) -> Choice | Variant:
        """The choice or a stand-in that passes, or else the name of a variant to tune."""
        options = bound.options
        can_check = options.check is not False and bound.backend.device != "meta"
        if not can_check or (choice.result is None and options.reference is None):
            return choice
        with suppress(torch.OutOfMemoryError):  # A server may have left no room for a check.
            return _CallCheck(bound, choice, record, may_tune, self._evidence).run()
        return choice


@dataclass
class _CallCheck:
    _bound: BoundCall
    _choice: Choice
    _record: Record
    _may_tune: bool
    _evidence: Mapping[Hashable, _Evidence]

    @cached_property
    def _bench(self) -> KernelBench:
        return KernelBench(_without_hooks(self._bound))

    @cached_property
    def _is_at_tuned_sizes(self) -> bool:
        return self._choice.result is not None and self._choice.result.sizes == self._bound.sizes

    def run(self) -> Choice | Variant:
        choice = self._choice
        if checked := self._check(choice.point):
            return checked
        _, variant = self._digests(choice.point)
        # At the sizes where it won, only a change of code can fail it, and that changes times too.
        if self._may_tune and self._is_at_tuned_sizes:
            return variant
        failure = self._bench.failure(choice.point)
        what = "the stored winner" if choice.result else "the untimed pick"
        fault = f"{self._bound.tunable.name}: {what} {choice.point} fails for this call"
        fault += f" ({failure.reason})" if failure else ""
        if stand_in := next(filter(None, map(self._check, self._others())), None):
            if failure:  # Otherwise an earlier call has said so.
                advise(f"{fault}; using {stand_in.point}")
            return stand_in
        if self._may_tune:
            return variant
        raise TuningError(f"{fault}, and so do the configs that could stand in")

    def _others(self) -> list[Point]:
        """The runners-up, and then the configs near the start."""
        bound, rejected = self._bound, self._record.rejected()
        near = bound.domain.allowed(bound.domain.around(bound.domain.start))
        timed = filter(None, map(bound.find, self._record.runners_up()))
        points = (p for p in itertools.chain(timed, near) if p.text not in rejected)
        others = (point for point in points if point != self._choice.point)
        return [*dict.fromkeys(itertools.islice(others, MOST_STAND_INS))]

    def _digests(self, point: Point) -> tuple[str, str]:
        return Builder(self._bound).trace(point).trace.digests(self._bound, point)

    def _check(self, point: Point) -> Choice | None:
        """None if the point fails. It is launched only where what is known does not settle that."""
        bound, choice = self._bound, replace(self._choice, point=point)
        code, launch = self._digests(point)
        kind_of_call = structs.replace(problem_of(bound), key={}).id
        evidence = self._evidence[kind_of_call, point.text, code]
        if self._is_at_tuned_sizes and len(evidence.launches) < _MOST_LAUNCHES:
            evidence.launches.add(launch)
        traits: Traits = _traits(bound, point) if bound.options.reference else {code}
        traits |= {launch} & evidence.launches
        if not (new := traits - evidence.passed):
            return replace(choice, flaws={})
        if self._search_vouches(point, code, launch, new):
            evidence.add_pass(traits, choice.flaws)
            return choice
        if new & evidence.failed:
            return None
        if new <= evidence.inconclusive and not can_check_more(bound, point, evidence.flaws):
            return replace(choice, flaws=evidence.flaws)
        if bound.backend.is_capturing():  # A graph's inputs have no values yet.
            return replace(choice, is_unchecked=True)
        passes, flaws = self._launch(point)
        if not passes:
            evidence.failed |= new
            return None
        evidence.add_pass(traits, flaws)
        if choice.result is not None and not (flaws or choice.flaws):
            self._remember(choice.result, point, code, launch)
        return replace(choice, flaws=flaws)

    def _search_vouches(self, point: Point, code: str, launch: str, new: Traits) -> bool:
        """Whether the search, or a check that was stored with it, has covered this call."""
        bound, choice = self._bound, self._choice
        stored = (choice.result and choice.result.checked) or ()
        # Where nothing is tuned, a vote is worth its compiles only if the code has changed.
        is_code_enough = not (self._may_tune or bound.options.reference or launch in new)
        is_covered = launch in stored or (is_code_enough and code in stored)
        if choice.lookup == "raced" and point == choice.point:
            return True
        return is_covered and not can_check_more(bound, point, choice.flaws)

    def _launch(self, point: Point) -> tuple[bool, dict[str, str]]:
        """Whether a point passes on this call's data, and what makes that inconclusive."""
        bench, has_reference = self._bench, self._bound.options.reference is not None
        others = [] if has_reference else [*dict.fromkeys([self._choice.point, *self._others()])]
        with bench.open():
            bench.check(voters := [point, *_few_tiles(others, but_not=point)])
            if any(map(bench.failure, voters)) or bench.trials.doubts(point):
                bench.check(others)  # A few voters do not settle a disagreement.
            failure = bench.failure(point)
            if failure and failure.status not in ("wrong", "duplicate"):
                return False, {}
            flaws = bench.trials.flaws(bench.builder.builds[point])
        # Where the inputs hold NaN, as a server's dummy ones may, right configs can fail too.
        is_garbage = any(flaws.get(name) == NAN for name in self._bound.call.tensors)
        return is_garbage or not bench.failure((failure and failure.same_as) or point), flaws

    def _remember(self, result: Result, point: Point, code: str, launch: str) -> None:
        """In the store, so that the next process need not check again."""
        digests = [code] if point.data == result.config else []
        digests += [launch] if self._is_at_tuned_sizes else []
        if not {*digests} <= {*(result.checked or ())}:
            Store().note_checked(self._choice.problem, result, digests)


def _without_hooks(bound: BoundCall) -> BoundCall:
    """The tuner's hooks belong to searches. A call that is served runs without them."""
    with without_advice():
        return replace(bound, tunable=bound.tunable.with_options(pre_hook=None, post_hook=None))


def _few_tiles(points: Sequence[Point], but_not: Point) -> list[Point]:
    """Enough voters to outvote one config: the fastest and the slowest of the other tiles."""
    by_tile = {canonical(tile_of(point.data)): point for point in reversed(points)}
    by_tile.pop(canonical(tile_of(but_not.data)), None)
    tiles = [*by_tile.values()]
    voters = dict.fromkeys([*tiles[:1], *tiles[-1:], *points])
    return [point for point in voters if point != but_not][: QUORUM - 1]


def _traits(bound: BoundCall, point: Point) -> Traits:
    """For each size and each tile: whether the tile divides it, and how many tiles it takes."""
    tiles = [value for value in tile_of(point.data).values() if type(value) is int and value > 1]
    splits = {one * other for one, other in itertools.combinations(tiles, 2)}
    traits: Traits = {"any call"}
    for name, size in _numbers(bound.sizes):
        traits |= {(name, "remainder", step) for step in splits if size % step}
        traits |= {(name, "divides", step, size % step == 0) for step in (*tiles, _ALIGNMENT)}
        traits |= {(name, "takes", step, (cdiv(size, step) - 1).bit_length()) for step in tiles}
        traits.add((name, "is one", size == 1))
    return traits


def _numbers(sizes: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in sizes.items():
        if isinstance(value, list):
            yield from _numbers({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif type(value) is int:
            yield name, value


def can_check_more(bound: BoundCall, point: Point, flaws: Mapping[str, str]) -> bool:
    """Whether this call's data lacks one of the flaws, and has no new one."""
    if not flaws or bound.backend.is_capturing() or not _may_be_better(bound.call, flaws):
        return False
    with (trials := Trials(_without_hooks(bound))).open():
        return {*_remaining(bound.call, flaws), *trials.flaws(Builder(bound).trace(point))} < {
            *flaws
        }


def _remaining(call: Call, flaws: Mapping[str, str]) -> dict[str, str]:
    inputs = ((name, flaw_of(call.tensors[name])) for name in flaws if name in call.tensors)
    return {name: flaw for name, flaw in inputs if flaw}


def _may_be_better(call: Call, flaws: Mapping[str, str]) -> bool:
    """Judged by the inputs alone, which takes no launch."""
    remaining = _remaining(call, flaws)
    is_still_empty = remaining.keys() == flaws.keys() & call.tensors and EMPTY in remaining.values()
    return remaining.keys() != flaws.keys() and not is_still_empty


def watched(launch: Launcher, tunable: Tunable, choice: Choice, look_up: Launcher) -> Launcher:
    """Launches as `launch` does, until a call can check the choice. That one goes to `look_up`."""
    calls, due = 0, 2  # The first call is the one that made the choice.

    def launch_or_look_up(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
        nonlocal calls, due
        if (calls := calls + 1) >= due and not (backend := current_backend()).is_capturing():
            due = calls + 1 + calls // EVERY_CALL_UNTIL
            call = tunable.call(args, kwargs, grid)
            with handlers_heard(), LAUNCH_RECEIVER.set(None):
                can_check = _may_be_better(call, choice.flaws) and can_check_more(
                    bind(tunable, call, backend), choice.point, choice.flaws
                )
            if can_check:
                return look_up(args, kwargs, grid)
        return launch(args, kwargs, grid)

    return launch_or_look_up
