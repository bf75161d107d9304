"""What a search did on a recorded landscape.

What a probe found.

Tuning results, fresh or stored.

Why a search dropped configs.
"""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins

from autotune.inputs.shape import Shape
from autotune.search.replay import Replay
from autotune.space.values import changes, encode, show
from autotune.store.misses import Use
from autotune.store.records import Measurement, Problem, Record, Result
from autotune.targets import peak_rates
from autotune.terminal import duration, print_table, say

if TYPE_CHECKING:
    from autotune.jobs.tune import TunedShape
    from autotune.tuning.probe import Probe


STATUSES = {
    "duplicate": "the same code as another",
    "too_large": "too large for the GPU",
    "compile_error": "did not compile",
    "launch_error": "did not launch",
    "aborted": "crashed",
    "timeout": "ran out of time",
    "wrong": "gave a wrong result",
    "pruned": "ruled out",
}


@dataclass(frozen=True)
class Drop:
    cause: str
    count: int
    example: Measurement


def drops_of(record: Record) -> list[Drop]:
    """The configs that have no time, grouped by reasons that differ only in their numbers."""
    groups: defaultdict[tuple[str, str], list[Measurement]] = defaultdict(list)
    for each in record.measurements:
        if each.status != "ok":
            wording = "" if each.same_as else re.sub(r"-?\d[\d,.]*|nan", "", each.reason)
            groups[each.status, wording].append(each)
    drops = [Drop(STATUSES.get(s, s), len(group), group[0]) for (s, _), group in groups.items()]
    return sorted(drops, key=lambda drop: -drop.count)


COMPUTE_BOUND = 100
"""Operations per byte above which a rate is given in TFLOPS rather than GB/s."""


_INTERNAL = ("space", "specialisation", "kernels", "shape")


def source_of(problem: Problem) -> str:
    return "interpreted" if problem.is_interpreted else "device"


def provenance(problem: Problem) -> str:
    if source_of(problem) == "interpreted":
        return f"INTERPRETED by Triton {problem.triton} on the CPU; the times say nothing of a GPU"
    compiler = f"Triton {problem.triton}" + f" with {show(problem.switches or {})}" * bool(
        problem.switches
    )
    return f"{problem.device} ({problem.arch}, {problem.cu_count} CUs), {compiler}"


def _rates(tuned: "TunedShape") -> dict[str, float | None]:
    """One beyond the peak is left out: it counts work that was not done, as for idle experts."""
    problem, work, us = tuned.problem, tuned.work, tuned.result.us or math.inf
    rates = {"tflops": work.flops / us / 1e6, "gbps": work.bytes / us / 1e3}
    peaks = peak_rates(problem.arch, problem.device, work.operand_bits)
    return {
        name: rate if source_of(problem) == "device" and 0 < rate <= peak else None
        for (name, rate), peak in zip(rates.items(), peaks, strict=True)
    }


def _rate(tuned: "TunedShape") -> str | None:
    rates = _rates(tuned)
    if rates["tflops"] and tuned.work.flops > COMPUTE_BOUND * tuned.work.bytes:
        return f"{rates['tflops']:.1f} TFLOPS"
    return f"{rates['gbps']:.0f} GB/s" if rates["gbps"] else None


def tuned_json(tuned: "TunedShape") -> dict[str, Any]:
    result = {k: v for k, v in to_builtins(tuned.result).items() if k not in _INTERNAL}
    return {
        "kernel": tuned.problem.kernel,
        "shape": tuned.shape.sizes,
        "regime": tuned.problem.regime,
        "source": source_of(tuned.problem),
        "device": tuned.problem.device,
        "triton": tuned.problem.triton,
        "raced": tuned.is_fresh,
        **_rates(tuned),
        **result,
        "name": tuned.shape.name,
    }


def print_tuned(tuned: Sequence["TunedShape"]) -> None:
    several = len({each.problem.kernel for each in tuned}) > 1

    def label(each: "TunedShape") -> str:
        return f"{each.problem.kernel} " * several + str(each.shape)

    heading = min((each.result.against for each in tuned), default="start")

    def gain(result: Result) -> str:
        other = f" (vs {result.against})" * (result.against != heading)
        return f"{result.gain}{other}" if result.gain else "start fails"

    for line in dict.fromkeys(provenance(each.problem) for each in tuned):
        say(line)
    print_table(
        [
            "shape",
            ">time",
            ">spread",
            ">rate",
            f"vs {heading}",
            ">library",
            "vs library",
            ">tuned in",
        ],
        (
            (
                label(each),
                duration(each.result.us),
                f"{each.result.spread:.1%}",
                _rate(each),
                gain(each.result),
                duration(each.result.library.baseline_us if each.result.library else None),
                each.result.library,
                f"{each.result.seconds:.1f} s" if each.is_fresh else "stored",
            )
            for each in tuned
        ),
    )
    say()
    print_table(["shape", "winner"], ((label(each), show(each.result.config)) for each in tuned))
    for each in tuned:
        for note in each.result.remarks:
            say(f"{label(each)}: {note}")


def record_json(record: Record) -> dict[str, Any]:
    return {"source": source_of(record.problem), **to_builtins(record)}


def summary_json(record: Record) -> dict[str, Any]:
    result = record.results[0] if record.results else None
    return {
        "source": source_of(record.problem),
        **to_builtins(record.problem),
        "version": record.problem.version,
        "date": result and result.date,
        "is_shortlist": bool(result and result.is_shortlist),
        "config": result and result.config,
        "us": result and result.us,
        "measurements": len(record.measurements),
    }


def print_summaries(summaries: Sequence[dict[str, Any]]) -> None:
    print_table(
        ["kernel", "version", "key", "device", "triton", "tuned (UTC)", ">time", "winner"],
        (
            (
                summary["kernel"],
                summary["version"],
                show(summary["key"]),
                summary["device"],
                summary["triton"],
                summary["date"] and summary["date"][:16].replace("T", " "),
                duration(summary["us"]),
                "unfinished"
                if summary["config"] is None
                else show(summary["config"]) + " (of a shortlist)" * summary["is_shortlist"],
            )
            for summary in _by_version(summaries)
        ),
    )


def _by_version(summaries: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A version's records together, and the version that was tuned last at the end."""
    by_date = sorted(summaries, key=lambda each: each["date"] or "")
    latest = {each["code"]: place for place, each in enumerate(by_date)}
    return sorted(summaries, key=lambda each: (each["kernel"], latest[each["code"]]))


def print_record(record: Record) -> None:
    problem = record.problem
    say(f"{problem.kernel} {show(problem.key | problem.constants)}: {provenance(problem)}")
    say("; ".join(f"{name}: {layout}" for name, layout in problem.operands.items()))
    for result in record.results[:1]:
        gain = f"against the {result.against}, {result.gain or 'which fails'}"
        say(f"winner: {show(result.config)}")
        say(f"{duration(result.us)}, spread {result.spread:.1%}; {gain}")
        for note in result.remarks:
            say(note)
        say()
        print_table(
            ["round", ">tried", ">time", "incumbent"],
            (
                (step.name, step.tried, duration(step.us), step.best and show(step.best))
                for step in result.trajectory
            ),
        )
    say()
    ordered = sorted(record.measurements, key=lambda m: (m.time is None, m.time, m.status))
    print_table(
        ["config", "status", ">time", "reason"],
        ((show(m.config), m.status, duration(m.time), m.reason) for m in ordered),
    )


_LOOKUPS = {
    "hit": "hit",
    "raced": "missed, then tuned",
    "predicted": "MISSED, used a predicted config",
    "nearest": "MISSED, used the nearest winner",
    "untuned": "MISSED, ran untuned",
    "triton": "left to Triton's tuner",
}


def use_json(use: Use) -> dict[str, Any]:
    return {**to_builtins(use), "hit": use.lookup == "hit"}


def print_uses(uses: Sequence[Use]) -> None:
    print_table(
        ["kernel", "key", "device", "lookup", "config"],
        (
            (use.kernel, show(use.key), use.device, _LOOKUPS[use.lookup], show(use.config))
            for use in sorted(uses, key=lambda use: use.kernel)
        ),
    )
    misses = (f"{u.kernel} {show(u.key)} missed because {u.reason}" for u in uses if u.reason)
    for line in dict.fromkeys(misses):
        say(line)


_FIGURES = ("lds_bytes", "registers", "spills", "load_bytes", "matrix_instruction")
_EMULATED = "dot_scaled is emulated"


def probe_json(shape: Shape, probe: "Probe") -> dict[str, Any]:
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
            {"config": record.point.data}
            | {
                name: getattr(record, name)
                for name in ("status", "reason", *_FIGURES, "scaled_dot")
            }
            for record in probe
        ],
    }


def _why_emulated(arch: str) -> str:
    if arch == "gfx950":
        return (
            "the scaled instructions need operands of 8 bits or fewer, and a tile of at least "
            "16x16x128, or 32x32x64 with matrix_instr_nonkdim=32"
        )
    if arch in ("sm_100", "sm_120"):
        return "no scaled instruction takes this tile and these types"
    return f"{arch} has no scaled matrix instructions"


def print_probe(shape: Shape, probe: "Probe") -> None:
    shares = probe.rule_shares
    regime = f", regime {probe.domain.regime}" if probe.domain.regime else ""
    say(f"{probe.kernel} {shape.text} for {probe.target.arch}{regime}: COMPILED ONLY, nothing ran")
    estimated = "" if shares.exact else " (estimated from a sample)"
    say(f"Rules remove {shares.removed_share:.1%} of {shares.size:,} points{estimated}.")
    if shares.removed_share:
        rules = ((f"{share:.1%}", rule) for rule, share in shares.removed.items() if share)
        print_table([">removed", "rule"], rules)
    if not probe:
        return
    first = probe[0].point.data
    say()
    say(f"The first row is {show(first)}. The others show how they differ.")
    print_table(
        [
            "config",
            "status",
            ">LDS",
            ">registers",
            ">spills",
            ">load",
            "matrix instruction",
            "reason",
        ],
        (
            (
                show(changes(first, r.point.data)) or "first",
                r.status,
                *(getattr(r, name) for name in _FIGURES),
                r.reason or _EMULATED * (r.scaled_dot == "emulated"),
            )
            for r in probe
        ),
    )
    counts = Counter(record.status for record in probe)
    say(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    if emulated := sum(record.scaled_dot == "emulated" for record in probe):
        cause = _why_emulated(probe.target.arch)
        say(f"In {emulated} config(s) tl.dot_scaled fell back to bf16: {cause}.")
    if probe.knobs:
        say()
        knobs = (
            (axis, k.kind, show(encode(k.values)), k.reason) for axis, k in probe.knobs.items()
        )
        print_table(["knob", "is", "values to search", "reason"], knobs)
    else:
        for knob in probe.inert_knobs:
            say(f"{knob} never changed the code")
    say()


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


def print_replays(replays: Sequence[Replay]) -> None:
    say("REPLAY of recorded timings; nothing ran on a GPU")
    ratios = [replay.time / replay.best_time for replay in replays]
    print_table(
        ["problem", ">tried", ">time", "vs start", ">over the best", "pick"],
        (
            (
                replay.problem,
                f"{replay.tried} of {replay.points}",
                duration(replay.time),
                (replay.descent.gain or "start fails") if replay.descent else "predicted",
                f"{ratio:.3f}x",
                replay.pick,
            )
            for replay, ratio in zip(replays, ratios, strict=True)
        ),
    )
    mean = statistics.geometric_mean(ratios)
    say(
        f"Picks take {mean:.3f}x the best recorded time (geomean), and {max(ratios):.3f}x at worst."
    )
