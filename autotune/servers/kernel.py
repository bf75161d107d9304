"""A server's kernel for one tuned file, and the choice of the configs that become its entries.

`ServerKernel` is a function that the search can tune. It joins a layer from `autotune.ops`, which
has the inputs and the reference, to the server's adapter, which runs them.

A search times one batch size, the entry's key, but the server will give that entry a whole range of
sizes: its reach. So `Selection` times the finalists at the key and near both ends of the reach,
with a cold cache and a warm one. A config is chosen only if, on fresh samples, it wins somewhere
and loses nowhere. It has two incumbents to beat: what the server runs `today`, and what the output
file already `held`.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import triton
from msgspec import structs
from triton.runtime.errors import OutOfResources

from autotune.device.backend import Backend
from autotune.device.sandbox import mark_constant
from autotune.device.timing import Timer
from autotune.errors import InputError
from autotune.kernels.quantisation import MX_BLOCK
from autotune.ops.gemms import LinearLayer
from autotune.ops.moe import SKEWS, MoeLayer
from autotune.search.descent import Budget
from autotune.search.verdict import Gain, judge
from autotune.servers.listing import SERVERS
from autotune.servers.output import Cache, EntryResult, EntryTiming
from autotune.servers.server import TunedFile
from autotune.space.domain import to_config
from autotune.space.size_table import Reach, SizeTable
from autotune.space.space import Space
from autotune.space.values import Data, Point
from autotune.spaces import FOLDER
from autotune.tuning.bench import FEWEST_CONFIRMATIONS, KernelBench, checked_arms
from autotune.tuning.call import BoundCall, bind, point_of
from autotune.tuning.tunable import Options, TunableFunction

FINALISTS = 4
"""This many of the fastest configs are timed again, and the fastest of as many different tiles."""
QUICK_US = 50
"""A quicker layer gets twice the finalists, since the search is less sure of their order."""
COMPARISON_US = 1.5e4
"""Slow layers get fewer samples, to keep one comparison near this long."""
WARM_CALLS, WARM_US = 10, 500
"""The servers' own scripts replay graphs of ten calls. Slow layers get fewer."""
ROUNDING_IN_8_BITS = 0.125
"""Rounding both GEMMs' inputs to fp8 moves the experts' result by about 0.05 of its norm."""
PLAIN_ENTRY = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}


class ServerKernel:
    def __init__(
        self,
        server: str,
        file: TunedFile,
        backend: Backend,
        space: Space | None = None,
        isolate: bool | None = None,
    ) -> None:
        self.server, self.backend, self.name = SERVERS[server], backend, f"{server}_{file.op}"
        self.layer = layer = _layer_for(file, backend.device)
        self.adapter = adapter = self.server.adapters[file.op](self.server, file, layer)
        self.entry_today = functools.cache(lambda M: adapter.entry_today(M))
        self._fixed, self._trusted = adapter.fixed_knobs(), dict[int, Data]()
        self.sizes = {"N": layer.N, "K": layer.K, "block_k": (file.block_shape or (0, 0))[1]}
        """The search's key, less M. A `block_k` of 0 means that no step along K has two scales."""
        self.variations = 1
        """How many calls, each with other data, it takes to time the layer once."""
        quantisation = f"{file.activations}, blocks of {file.block_shape}"
        if isinstance(layer, MoeLayer):
            self.sizes |= {"E": layer.E, "topk": layer.topk, "among": layer.among}
            self.variations, quantisation = len(SKEWS), f"{layer.scheme}, {layer.shared} shared"
            quantisation += "" if layer.is_gated else ", ungated"
            for weights in layer.weights:
                mark_constant(weights.values)
        self._labels = {"op": file.op, "version": self.server.version, "quantisation": quantisation}

        def tuned(
            inputs: Any,
            op: str,
            version: str,
            quantisation: str,
            M: int,
            N: int,
            K: int,
            block_k: int,
            E: int = 1,
            topk: int = 1,
            among: int = 1,
            *,
            config: triton.Config,
        ) -> Any:
            """The labels and sizes are here only for the store's key and the space's rules."""
            return adapter.run(inputs, self.entry_of(point_of(config)))

        def reference(inputs: Any) -> Any:
            return self._reference(inputs)

        # A stored problem knows autotune's own functions by their qualified names, so these are
        # part of the store's format. They stay, though `Experts` and `Projection` were renamed.
        tuned.__name__, tuned.__qualname__ = self.name, "ServerKernel.__init__.<locals>.tuned"
        reference.__qualname__ = "Experts.reference" if file.op == "moe" else "Projection.reference"
        options = Options(
            space=space or Space.load(FOLDER / adapter.space),
            key=["M", *self.sizes],
            reference=reference,
            tolerance=layer.tolerance,
            isolate=bool(isolate),
            baseline=self.entry_today,
            # A graph's first call finds the cache cold, and at least one more finds it warm.
            graph_calls=max(2, self.variations),
        )
        self._tunable = TunableFunction(tuned, options)
        self._tunable.constexprs |= {*self._labels}  # The store keeps no other text.

    def _reference(self, inputs: Any) -> Any:
        """Servers round experts' inputs to 8 bits in their own ways, and float32 does not.

        So there a config is held to today's, which rounds alike, once that is seen to be sound.
        """
        layer = self.layer
        if not (isinstance(layer, MoeLayer) and layer.scheme and layer.scheme.quantises_inputs):
            return layer.reference(inputs)
        if (tokens := len(inputs.x)) in self._trusted:
            return self.adapter.run(inputs, self._trusted[tokens])
        exact = layer.reference(inputs)
        for entry in (self.entry_today(tokens), PLAIN_ENTRY):
            with suppress(OutOfResources):
                served: Any = self.adapter.run(inputs, entry)
                if (served - exact).norm() <= ROUNDING_IN_8_BITS * exact.norm():
                    self._trusted[tokens] = entry
                    return served
        return exact

    def bound(self, tokens: int, budget: Budget | None = None) -> BoundCall:
        """Return a call of the kernel on fresh inputs for a batch."""
        tunable = self._tunable.with_options(budget=budget)
        call = tunable.call((self.layer.inputs(tokens), *self._labels.values(), tokens), self.sizes)
        return bind(tunable, call, self.backend)

    def point_of(self, entry: Data) -> Point:
        """Convert a file's entry to a config, with Triton's defaults for what it leaves out."""
        varied = {name: value for name, value in entry.items() if name not in self._fixed}
        return point_of(to_config(Point(varied), self.backend.target))

    def entry_of(self, point: Point) -> Data:
        return point.data | self._fixed


def _layer_for(file: TunedFile, device: str) -> LinearLayer | MoeLayer:
    dtype, K, mixture = getattr(torch, file.activations), file.K or 0, file.mixture
    if file.op != "moe":
        return LinearLayer(file.op, file.N, K, device, dtype, file.block_shape or (1, MX_BLOCK))
    assert mixture and file.E and file.topk
    if file.topk > mixture.among:
        raise InputError(f"topk is {file.topk}, and {file.file} has fewer experts")
    N, scheme, among, *more = structs.astuple(mixture)
    return MoeLayer(file.E, N, K, file.topk, among, device, dtype, scheme, *more)


@dataclass(frozen=True)
class BatchTimes:
    """Configs that were timed in turns at one batch size. Those that failed are left out."""

    tokens: int
    today: Point
    """What the installed server runs now."""
    held: Point
    """What our output file holds from an earlier run, or else `today`."""
    samples: dict[Cache, dict[Point, Sequence[float]]]

    def ran(self, point: Point) -> bool:
        return point in self.samples["cold"]

    def loses(self, point: Point, *rivals: Point) -> bool:
        """Whether a config failed, or is slower with either cache than an incumbent or a rival."""
        others = {self.today, self.held, *rivals}
        return not self.ran(point) or any(self._is(point, "slower", other) for other in others)

    def beats(self, point: Point, rival: Point) -> bool:
        """Whether a config is faster with either cache. One that ran beats one that failed."""
        return self._is(point, "faster", rival) if self.ran(rival) else self.ran(point)

    def trials(self, point: Point) -> list[EntryTiming]:
        return [
            EntryTiming(self.tokens, cache, median(us[point]), _gain(us, point, self.today))
            for cache, us in self.samples.items()
            if point in us
        ]

    def log_time(self, point: Point) -> float:
        return sum(math.log(median(us[point])) for us in self.samples.values())

    def _is(self, point: Point, verdict: str, rival: Point) -> bool:
        gains = (_gain(us, point, rival) for us in self.samples.values())
        return any(gain and gain.verdict == verdict for gain in gains)


def _gain(us: dict[Point, Sequence[float]], point: Point, rival: Point) -> Gain | None:
    return judge(us[point], us[rival], "today") if point in us and rival in us else None


class Selection(ExitStack):
    """Chooses entries after one search. It keeps each batch size's inputs until it is closed."""

    def __init__(self, kernel: ServerKernel, held: SizeTable, problem: str, us: float) -> None:
        """`problem` is the search's id, and `us` is its winner's time."""
        super().__init__()
        self._kernel, self._held, self._problem = kernel, held, problem
        self._benches: dict[int, KernelBench] = {}
        cold_calls, warm_calls = kernel.variations, max(1, min(WARM_CALLS, int(WARM_US / us)))
        self._timers: dict[Cache, tuple[Timer, float]] = {
            "cold": (kernel.backend.new_graph_timer(cold_calls), cold_calls * us),
            "warm": (kernel.backend.new_graph_timer(warm_calls, is_warm=True), 2 * warm_calls * us),
        }
        """Each timer, with the microseconds that one of its samples costs."""

    def select(self, key: int, reach: Reach, candidates: Sequence[Point]) -> list[EntryResult]:
        """Select a config for the key, and then any for the parts of its reach that it leaves."""
        sizes = [key, *ends_of(key, reach)]
        for_key, for_all = self._best(sizes, candidates)
        if not self._kernel.server.rule.takes_any_key:
            for_key = for_all
        fresh = [self._time(tokens, [for_key, for_all]) for tokens in sizes]
        whole = self._judged(for_all, reach, fresh)
        rival = for_all if whole.is_new else fresh[0].held
        if fresh[0].beats(for_key, rival) and not fresh[0].loses(for_key, rival):
            return self._divide(for_key, [for_all] if whole.is_new else [], reach, fresh) or [whole]
        return [whole]

    def _best(self, sizes: Sequence[int], candidates: Sequence[Point]) -> tuple[Point, Point]:
        """Return the fastest config at the key, and the fastest of those that lose at no size.

        The key is the first size, and counts as much as both ends together.
        """
        incumbents = (point for tokens in sizes for point in self._incumbents(tokens))
        costs, leaders = dict.fromkeys([*candidates, *incumbents], 0.0), []
        _, held = self._incumbents(sizes[0])
        for tokens in sizes:
            times, weight = self._time(tokens, costs), 2 if tokens == sizes[0] else 1
            survivors = (point for point in costs if not times.loses(point))
            costs = {point: costs[point] + weight * times.log_time(point) for point in survivors}
            leaders.append(min(costs, key=costs.__getitem__, default=held))
        return leaders[0], leaders[-1]

    def _judged(self, point: Point, reach: Reach, fresh: Sequence[BatchTimes]) -> EntryResult:
        """A config gets a reach if it wins at some size and loses at none. Else the held stays."""
        wins = any(times.beats(point, times.held) for times in fresh)
        is_new, key = wins and not any(times.loses(point) for times in fresh), fresh[0].tokens
        entry = self._kernel.entry_of(point) if is_new else self._held_entry(key)
        trials = []
        for times in fresh:
            trials += times.trials(point if is_new else times.held)
        return EntryResult(key, entry, is_new, trials, self._problem, reach if is_new else None)

    def _divide(
        self, point: Point, rivals: list[Point], reach: Reach, fresh: Sequence[BatchTimes]
    ) -> list[EntryResult]:
        """Give the key to a config that is the best there, but slower at an end of the reach.

        Toward that end it reaches halfway if it still holds there. The rest is left to the winner
        for the whole reach, which `rivals` has if there is one. A config that fails gets no entry.
        """
        at_key, *at_ends = fresh
        key, served, rest = at_key.tokens, [at_key], []
        for at_end in at_ends:
            if not at_end.loses(point, *rivals):
                served.append(at_end)
                continue
            halfway = _toward(key, key + int((at_end.tokens - key) / 2))
            between = at_key if halfway == key else self._time(halfway, [point, *rivals])
            if not (at_end.ran(point) and between.ran(point)):
                return []
            holds = not between.loses(point, *rivals)
            last = halfway if holds else key
            if last != key:
                served.append(between)
            reach, beyond = reach.cut(last, toward=at_end.tokens)
            for rival in rivals:
                rest.append(self._judged(rival, beyond, [at_end] if holds else [at_end, between]))
        selected = self._judged(point, reach, served)
        return [selected, *(other for other in rest if other.is_new)] if selected.is_new else []

    def _held_entry(self, tokens: int) -> Data:
        kernel, held = self._kernel, self._held
        return kernel.server.rule.entry_for(tokens, held) if held else kernel.entry_today(tokens)

    def _incumbents(self, tokens: int) -> tuple[Point, Point]:
        today, held = self._kernel.entry_today(tokens), self._held_entry(tokens)
        return self._kernel.point_of(today), self._kernel.point_of(held)

    def _time(self, tokens: int, points: Iterable[Point]) -> BatchTimes:
        """Time some configs and the incumbents. Those with the same code are timed once."""
        if tokens not in self._benches:
            # The search has launched all but the incumbents' neighbours, so none is isolated.
            self._benches[tokens] = self.enter_context(checked_arms(self._kernel.bound(tokens)))
        bench, (today, held) = self._benches[tokens], self._incumbents(tokens)
        bench.check(everyone := [*dict.fromkeys([today, held, *points])])
        arms = {point: arm for point in everyone if (arm := bench.arm(point))}
        distinct, times = {arm: arm for arm in arms.values()}, BatchTimes(tokens, today, held, {})
        for cache, (timer, sample_us) in self._timers.items():
            affordable = int(COMPARISON_US / (sample_us * max(1, len(distinct))))
            count = min(timer.confirm_samples, max(FEWEST_CONFIRMATIONS, affordable))
            if distinct:  # The check has launched every arm, so only the GPU needs a warm-up.
                timer.warm_up(next(iter(distinct)))
            samples = timer.measure(distinct, count)
            times.samples[cache] = {point: samples[arm] for point, arm in arms.items()}
        return times


def ends_of(key: int, reach: Reach) -> list[int]:
    """Return a size near each end of a key's reach. An open end is tried at twice the key."""
    return [_toward(key, end) for end in (reach.low, reach.high or 2 * key) if end != key]


def _toward(key: int, end: int) -> int:
    """Move from the key to near `end`, staying as divisible, or Triton would compile again."""
    moves = (int((end - key) / step) * step for step in (math.gcd(key, 16), math.gcd(key, 2), 1))
    return key + next(filter(None, moves), 0)


def finalists(fastest: Sequence[Point], us: float) -> list[Point]:
    """Take several tiles, because configs with one tile tend to lose at the same end of a reach."""
    count = 2 * FINALISTS if us < QUICK_US else FINALISTS
    by_tile: dict[object, Point] = {}
    for point in fastest:
        by_tile.setdefault((point.get("BLOCK_SIZE_M"), point.get("BLOCK_SIZE_N")), point)
    return [*fastest[:count], *[*by_tile.values()][:count]]
