"""The views and the JSON of what commands find out about a Triton kernel.

In order, these are the results of `tune`, `replay` and `recheck`.
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from autotune.cli.view import (
    REPLAY,
    Marked,
    Row,
    Time,
    View,
    json_fields,
    markdown,
    provenance,
    source_of,
)
from autotune.jobs.results import Margin, Rechecked, ShapeResult
from autotune.search.replay import Replay
from autotune.space.values import changes, show
from autotune.targets import peak_rates
from autotune.terminal import duration

if TYPE_CHECKING:  # These load torch and Triton.
    from autotune.jobs.tune import TunedShape

COMPUTE_BOUND = 100
"""The operations per byte above which a rate is shown in TFLOPS rather than GB/s."""


def tuned_views(shapes: Sequence["TunedShape"]) -> Iterator[View]:
    """Yield a table of the winners' times, and then one of their configs."""
    has_several_kernels = len({tuned.problem.kernel for tuned in shapes}) > 1
    names = dict.fromkeys(name for tuned in shapes for name in tuned.rivals) or ["library"]
    times: list[Row] = []
    winners: list[Row] = []
    notes = []
    for tuned in shapes:
        result, rivals = tuned.result, dict[str, object]()
        for name in names:
            gain = tuned.rivals.get(name)
            rivals |= {f">{name}": gain and duration(gain.baseline_us), f"vs {name}": gain}
        label = f"{tuned.problem.kernel} {tuned.shape}" if has_several_kernels else str(tuned.shape)
        times.append(
            {
                "shape": label,
                ">time": Time(result.us, result.spread),
                ">rate": _rate_text(tuned),
                f"vs {result.against}": result.gain or "start fails",
                **rivals,
                ">tuned in": f"{result.seconds:.1f} s" if tuned.is_fresh else "stored",
            }
        )
        winners.append({"shape": label, "winner": show(result.config)})
        notes += [f"{label}: {remark}" for remark in result.remarks]
    yield View(where=provenance(*(tuned.problem for tuned in shapes)), rows=times)
    yield View(rows=winners, notes=notes)


def tuned_json(tuned: "TunedShape") -> dict[str, Any]:
    return {
        "kernel": tuned.problem.kernel,
        "shape": tuned.shape.sizes,
        "regime": tuned.problem.regime,
        "source": source_of(tuned.problem),
        "device": tuned.problem.device,
        "triton": tuned.problem.triton,
        "raced": tuned.is_fresh,
        **_rates(tuned),
        **json_fields(tuned.result, but=("space", "specialisation", "kernels", "shape")),
        "name": tuned.shape.name,
        "rivals": tuned.rivals,
    }


def _rates(tuned: "TunedShape") -> dict[str, float | None]:
    """A rate above the GPU's peak is None: it counts work not done, such as an idle expert's."""
    problem, work, us = tuned.problem, tuned.work, tuned.result.us or math.inf
    rates = {"tflops": work.flops / us / 1e6, "gbps": work.bytes / us / 1e3}
    peaks = peak_rates(problem.arch, problem.device, work.operand_bits)
    return {
        name: rate if source_of(problem) == "device" and 0 < rate <= peak else None
        for (name, rate), peak in zip(rates.items(), peaks, strict=True)
    }


def _rate_text(tuned: "TunedShape") -> str | None:
    rates = _rates(tuned)
    if rates["tflops"] and tuned.work.flops > COMPUTE_BOUND * tuned.work.bytes:
        return f"{rates['tflops']:.1f} TFLOPS"
    return f"{rates['gbps']:.0f} GB/s" if rates["gbps"] else None


def replay_view(replays: Sequence[Replay]) -> View:
    ratios = [replay.time / replay.best_time for replay in replays]
    rows = [
        {
            "problem": replay.problem,
            ">tried": f"{replay.tried} of {replay.points}",
            ">time": duration(replay.time),
            "vs start": (replay.descent.gain or "start fails") if replay.descent else "predicted",
            ">over the best": f"{ratio:.3f}x",
            "pick": replay.pick,
        }
        for replay, ratio in zip(replays, ratios, strict=True)
    ]
    mean, worst = statistics.geometric_mean(ratios), max(ratios)
    summary = f"Picks take {mean:.3f}x the best recorded time (geomean), and {worst:.3f}x at worst."
    return View(where=REPLAY, rows=rows, summary=summary)


def replay_json(replay: Replay) -> dict[str, Any]:
    return {
        "problem": replay.problem,
        "source": "replay",
        "best": replay.pick.data,
        "tried": replay.tried,
        "points": replay.points,
        "us": replay.time,
        "best_recorded_us": replay.best_time,
        "trajectory": replay.descent.rounds if replay.descent else [],
    }


def recheck_view(winners: Sequence[Rechecked]) -> View:
    outcomes: Counter[str] = Counter(winner.status for winner in winners)
    outcomes.update(winner.update for winner in winners if winner.update)
    passed = sum(winner.passes for winner in winners)
    return View(
        title=f"Recheck of {winners[0].table}",
        where=provenance(*winners),
        rows=[_recheck_row(winner) for winner in winners],
        summary=f"{passed} of {len(winners)} pass ({counts_text(outcomes)})",
        notes=counted_notes(winners),
    )


def _recheck_row(winner: Rechecked) -> Row:
    def lead(margin: Margin | None) -> str | None:
        if margin is None:
            return None
        stored = f" (was {margin.stored:.2f}x)" if margin.stored else ""
        return f"{margin.now.speedup:.2f}x{stored}"

    library = next((margin for margin in winner.margins if margin.rival == "library"), None)
    runners_up = (margin for margin in winner.margins if margin is not library)
    closest = min(runners_up, key=lambda margin: (margin.holds, margin.now.speedup), default=None)
    status = ", ".join(filter(None, [winner.status, winner.update]))
    spills = [launch.spills for launch in winner.launches if launch.spills is not None]
    reasons = list(winner.reasons)
    if changed := show(changes(winner.config or {}, winner.updated_config or {})):
        reasons.append(f"the new winner has {changed}")
    return {
        "kernel": winner.kernel,
        "shape": winner.label,
        "status": status if winner.passes else Marked(status, "failed"),
        "vs runner-up": lead(closest),
        "vs library": lead(library),
        ">spills": sum(spills) if spills else None,
        "why": "; ".join(reasons),
    }


def recheck_markdown(winners: Sequence[Rechecked]) -> str:
    """Return a summary for a CI job, with the failures first."""
    return markdown(recheck_view(sorted(winners, key=lambda winner: winner.passes)))


def is_recheck_markdown(text: str) -> bool:
    """Return whether the text is a summary that `recheck` wrote, with nothing added to it."""
    table, note = r"\n.*\n\n(\| .*\n)+", r"\n?- For \d+ of .*\n"
    return bool(re.fullmatch(rf"## .*: \d+ of \d+ pass .*\n({table})+({note})*", text))


def counted_notes(results: Sequence[ShapeResult]) -> list[str]:
    notes = Counter(note for result in results for note in dict.fromkeys(result.notes))
    return [f"For {count} of {len(results)}: {note}" for note, count in notes.items()]


def counts_text(counts: Counter[Any]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
