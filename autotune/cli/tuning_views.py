"""The views and the JSON of what commands find out about a Triton kernel.

In order, these are the results of `tune`, `probe`, `replay`, `explain` and `recheck`.
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from autotune.cli.view import (
    COMPILED_ONLY,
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
from autotune.inputs.rows import Shape
from autotune.jobs.results import (
    Explanation,
    Margin,
    Rechecked,
    ShapeResult,
    terms_for,
)
from autotune.search.replay import Replay
from autotune.space.values import changes, encode, show
from autotune.targets import peak_rates
from autotune.terminal import duration

if TYPE_CHECKING:  # These load torch and Triton.
    from autotune.jobs.tune import TunedShape
    from autotune.tuning.probe import Probe

COMPUTE_BOUND = 100
"""The operations per byte above which a rate is shown in TFLOPS rather than GB/s."""
_WHY_EMULATED = (
    "tl.dot_scaled fell back to bf16. Only gfx950 and Blackwell have scaled instructions, and "
    "gfx950's take a tile of at least 16x16x128, or 32x32x64 with matrix_instr_nonkdim=32."
)


def _code_cells(code: Any, arch: str) -> Row:
    """Return the figures that are read from the machine code of a launch or a probed config."""
    return {
        f">{terms_for(arch).memory}": code.lds_bytes,
        ">registers": code.registers,
        ">spills": code.spills,
        ">load bytes": code.load_bytes,
        "matrix instruction": code.matrix_instruction,
    }


def tuned_views(shapes: Sequence["TunedShape"]) -> Iterator[View]:
    """Yield a table of the winners' times, and then one of their configs."""
    has_several_kernels = len({tuned.problem.kernel for tuned in shapes}) > 1
    times: list[Row] = []
    winners: list[Row] = []
    notes = []
    for tuned in shapes:
        result, library = tuned.result, tuned.result.library
        label = f"{tuned.problem.kernel} {tuned.shape}" if has_several_kernels else str(tuned.shape)
        times.append(
            {
                "shape": label,
                ">time": Time(result.us, result.spread),
                ">rate": _rate_text(tuned),
                f"vs {result.against}": result.gain or "start fails",
                ">library": library and duration(library.baseline_us),
                "vs library": library,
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


def probe_views(shape: Shape, probe: "Probe") -> Iterator[View]:
    """Yield what the rules removed, how each config compiled, and what each knob does."""
    shares, arch = probe.rule_shares, probe.target.arch
    regime = f", regime {probe.domain.regime}" if probe.domain.regime else ""
    estimated = "" if shares.exact else " (estimated from a sample)"
    rules = {rule: share for rule, share in shares.removed.items() if share}
    yield View(
        title=f"{probe.kernel} {shape.text} for {arch}{regime}",
        where=COMPILED_ONLY,
        intro=[f"Rules remove {shares.removed_share:.1%} of {shares.size:,} points{estimated}."],
        rows=[{">removed": f"{share:.1%}", "rule": rule} for rule, share in rules.items()],
    )
    if not probe:
        return

    first, notes = probe[0].point.data, []
    if emulated := sum(probed.scaled_dot == "emulated" for probed in probe):
        notes.append(f"In {emulated} config(s) {_WHY_EMULATED}")
    if not probe.knobs:
        notes += [f"{knob} never changed the code" for knob in probe.inert_knobs]
    statuses = Counter(probed.status for probed in probe).most_common()
    yield View(
        intro=[f"The first row is {show(first)}. The others show how they differ."],
        rows=[
            {
                "config": show(changes(first, probed.point.data)) or "first",
                "status": probed.status,
                **_code_cells(probed, arch),
                "reason": probed.reason
                or ("dot_scaled is emulated" if probed.scaled_dot == "emulated" else ""),
            }
            for probed in probe
        ],
        summary=", ".join(f"{count} {status}" for status, count in statuses),
        notes=notes,
    )
    yield View(
        rows=[
            {
                "knob": axis,
                "is": knob.kind,
                "values to search": show(encode(knob.values)),
                "reason": knob.reason,
            }
            for axis, knob in probe.knobs.items()
        ]
    )


def probe_json(shape: Shape, probe: "Probe") -> dict[str, Any]:
    fields = "status reason lds_bytes registers spills load_bytes matrix_instruction scaled_dot"
    return {
        "kernel": probe.kernel,
        "shape": shape.sizes,
        "source": "compile-only",
        "target": probe.target.arch,
        "regime": probe.domain.regime,
        "points": probe.rule_shares.size,
        "removed": probe.rule_shares.removed,
        "removed_is_exact": probe.rule_shares.exact,
        "inert_knobs": probe.inert_knobs,
        "knobs": {
            axis: {"kind": knob.kind, "values": encode(knob.values), "reason": knob.reason}
            for axis, knob in probe.knobs.items()
        },
        "configs": [
            {"config": probed.point.data} | {name: getattr(probed, name) for name in fields.split()}
            for probed in probe
        ],
    }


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


def explanation_views(explanations: Sequence[Explanation]) -> Iterator[View]:
    """Yield each winner's launches, the knobs that mattered, and then the findings."""
    for explanation in explanations:
        terms = terms_for(explanation.arch)
        yield View(
            title=f"What limits {explanation.kernel} at {explanation.label}",
            where=provenance(explanation),
            intro=[Marked(show(explanation.config), "code"), _time_and_roofline(explanation)],
            rows=[
                {
                    "launch": launch.kernel,
                    ">time": duration(launch.us),
                    ">programs": f"{launch.programs:,}",
                    ">last wave": launch.code and f"{launch.last_wave} of {explanation.cu_count}",
                    f">programs per {terms.unit}": launch.occupancy,
                    "capped by": terms.memory if launch.capped_by == "LDS" else launch.capped_by,
                    **_code_cells(launch, explanation.arch),
                }
                for launch in explanation.launches
            ],
        )
        knobs, heading = [], "the best config with each other value is slower by"
        for knob in explanation.knobs:
            best, *others = knob.losses
            losses = ", ".join(f"{value}: {knob.losses[value] - 1:.0%}" for value in others)
            knobs.append({"knob": knob.name, "best": best, heading: losses})
        yield View(rows=knobs)
        findings = [finding.text for finding in explanation.findings]
        if not findings and any(launch.code for launch in explanation.launches):
            findings = ["No spills, idle waves, unaligned loads or winners at an edge were found."]
        yield View(intro=findings, notes=[f"Note: {note}" for note in explanation.notes])


def _time_and_roofline(explanation: Explanation) -> str:
    time, roofline = duration(explanation.us), explanation.roofline
    if roofline is None:
        return time or ""
    limit, least = f"the {roofline.bound} roofline", duration(roofline.least_us)
    if roofline.share is None:
        return f"{time or 'Not timed'}; {limit} is {least}"
    return f"{time}, which is {roofline.share:.0%} of {limit} ({least})"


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
