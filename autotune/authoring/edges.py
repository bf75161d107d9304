"""Winners at the end of an axis, where the space may have kept out something better."""

from collections.abc import Iterator, Sequence

from autotune.authoring.calls import TunedCall
from autotune.authoring.results import Finding
from autotune.search.verdict import LEAST_GAIN
from autotune.space.keys import is_number
from autotune.space.values import show
from autotune.store.knobs import Knob
from autotune.targets import AMD_KNOBS, MAX_THREADS


def edges_of(call: TunedCall, knobs: Sequence[Knob]) -> Iterator[Finding]:
    """Only where every other value that was timed lost. AMD's knobs are choices, not sizes."""
    axes, wave_size = call.bound.domain.axes, call.bound.backend.target.wave_size
    for knob in knobs:
        values, won = axes.get(knob.name, ()), call.point.get(knob.name)
        if knob.name in AMD_KNOBS or len(values) < 2 or not all(map(is_number, values)):
            continue
        if not is_number(won) or (best := knob.losses.get(show(won))) is None:
            continue
        loss = min(each for value, each in knob.losses.items() if value != show(won)) / best - 1
        may_grow = knob.name != "num_warps" or 2 * won * wave_size <= MAX_THREADS
        is_largest, is_smallest = won == max(values) and may_grow, won == min(values) and won > 1
        if loss > LEAST_GAIN and (is_largest or is_smallest):
            end, further = ("largest", "larger") if is_largest else ("smallest", "smaller")
            yield Finding(
                "edge",
                f"{knob.name}={won} is the {end} value of its axis, and the best config with any "
                f"other is {loss:.0%} slower. Add a {further} one, if the kernel allows it.",
            )
