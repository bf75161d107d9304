"""The views and the JSON of results that involve the vendor's library.

First come a workload's GEMMs on their way through hipBLASLt: listed, raced, exported and verified.
Then come Triton's comparisons with the library, which can also be written as CSV.
"""

import json
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from autotune.amd.deploy import Engagement, Placement
from autotune.amd.race import Race, Solution
from autotune.amd.tensile_names import solution_tile
from autotune.cli.view import (
    Marked,
    Row,
    Time,
    View,
    grouped,
    json_fields,
    print_view,
    provenance,
    source_of,
)
from autotune.inputs.gemm import Demand, Gemm
from autotune.jobs.results import StoredComparison
from autotune.search.verdict import Gain
from autotune.space.values import show
from autotune.tables import csv_line
from autotune.terminal import csv_cell, duration, print_text


def gemm_json(gemm: Gemm) -> dict[str, Any]:
    return {**msgspec.to_builtins(gemm), **gemm.torch_sizes, "layout": gemm.torch_layout}


def result_json(result: Race | Placement | Engagement) -> dict[str, Any]:
    return gemm_json(result.gemm) | json_fields(result, but=["gemm"])


def _gemm_cells(gemm: Gemm, name: str = "") -> Row:
    return {
        "library m x n x k": _library_shape(gemm),
        "torch M x N x K": _torch_shape(gemm),
        "details": f"{name} {gemm.details}".strip(),
    }


def _library_shape(gemm: Gemm) -> str:
    return f"{gemm.m}x{gemm.n}x{gemm.k} {gemm.transA}{gemm.transB}"


def _torch_shape(gemm: Gemm) -> str:
    return f"{gemm.n}x{gemm.m}x{gemm.k} {gemm.torch_layout}"


def display_demands(demands: Sequence[Demand], as_json: bool) -> None:
    """Print a workload's GEMMs, of which there may be very many."""
    if as_json:
        # The standard library indents in Python, which would take longer than all the rest.
        compact = json.dumps([_demand_json(demand) for demand in demands])
        print_text(msgspec.json.format(compact, indent=2) + "\n")
        return
    is_timed = any(demand.gpu_us for demand in demands)
    rows = [
        {
            **({">GPU time": duration(demand.gpu_us)} if is_timed else {}),
            ">calls": f"{demand.count:,}",
            **_gemm_cells(demand.gemm, demand.name),
            "solution": ", ".join(map(str, demand.ran)) or None,
        }
        for demand in demands
    ]
    print_view(View(rows=rows))


def _demand_json(demand: Demand) -> dict[str, Any]:
    calls = {"count": demand.count, "solution_index": demand.index, "workspace": demand.workspace}
    return {"name": demand.name, **gemm_json(demand.gemm), **calls, "gpu_us": demand.gpu_us}


def race_views(races: Iterable[Race]) -> Iterator[View]:
    """Yield a table for each build of the library."""
    for group in grouped(races, lambda race: race.library):
        yield View(
            title="hipBLASLt's races",
            where=str(group[0].library),
            rows=[_race_row(race) for race in group],
            notes=[
                f"{_library_shape(race.gemm)} {race.gemm.details}: {note}"
                for race in group
                for note in _race_notes(race)
            ],
        )


def _race_row(race: Race) -> Row:
    def time(solution: Solution | None) -> Time | str | None:
        if solution and solution.us:
            return Time(solution.us, solution.spread)
        return "wrong" if solution and solution.fault else None

    raced_us = race.challenger and race.challenger.raced_us
    claim = f"{race.gain.baseline_us / raced_us:.2f}x" if race.gain and raced_us else None
    return {
        **_gemm_cells(race.gemm),
        ">default": race.default and race.default.index,
        ">time": time(race.default),
        ">challenger": race.challenger and race.challenger.index,
        ">its time": time(race.challenger),
        "replayed": race.gain,
        ">in the race (inflated)": claim,
        "decision": race.decision,
    }


def _race_notes(race: Race) -> Iterator[str]:
    tiles = [
        f"{role}: {tile}"
        for role, solution in [("default", race.default), ("challenger", race.challenger)]
        if solution and (tile := solution_tile(solution.name))
    ]
    if tiles:
        yield "; ".join(tiles)
    yield from race.notes
    if wrong := [solution for solution in race.others if solution.fault]:
        yield f"{len(wrong)} fast solution(s) failed; {wrong[0].index}: {wrong[0].fault}"


def race_json(race: Race) -> dict[str, Any]:
    return result_json(race) | {
        "default_index": race.default and race.default.index,
        "winner_index": race.winner and race.winner.index,
        "winner_tile": race.winner and solution_tile(race.winner.name),
        "verdict": race.gain.verdict if race.gain else race.decision,
    }


def placement_view(placements: Sequence[Placement]) -> View:
    rows = [
        {
            **_gemm_cells(placement.gemm),
            ">solution": placement.index,
            "outcome": placement.outcome,
            "note": placement.reason,
        }
        for placement in placements
    ]
    return View(rows=rows)


def engagement_view(engagements: Sequence[Engagement]) -> View:
    rows, uncalled = [], Counter[object]()
    for engagement in engagements:
        if engagement.status == "not called":
            uncalled[engagement.file] += 1
            continue
        ran = ", ".join(f"{index} ({calls})" for index, calls in engagement.ran.items())
        rows.append(
            {
                **_gemm_cells(engagement.gemm),
                ">exported": engagement.exported,
                "ran (calls)": ran or None,
                "status": "IGNORED" if engagement.status == "ignored" else engagement.status,
            }
        )
    notes = [f"{file}: {count} row(s) were never called for" for file, count in uncalled.items()]
    return View(rows=rows, notes=notes)


def engagement_json(engagement: Engagement) -> dict[str, Any]:
    return result_json(engagement) | {"hit": engagement.status == "engaged"}


def comparison_views(comparisons: Sequence[StoredComparison]) -> Iterator[View]:
    """Yield a table for each kernel, library and GPU."""
    return map(_comparison_view, grouped(comparisons, lambda comparison: comparison.setup))


def _comparison_view(comparisons: Sequence[StoredComparison]) -> View:
    setup, arms = comparisons[0].setup, _arm_names(comparisons, "triton", "library")
    shown_as = {arm: arm for arm in arms} | {"library": setup.library}
    has_names = any(comparison.name for comparison in comparisons)
    shape_column = "torch M x N x K" if comparisons[0].gemm else "shape"

    def row_of(comparison: StoredComparison) -> Row:
        search = next(iter(comparison.problems), None)
        times = {arm.name: Time(arm.us, arm.spread) for arm in comparison.arms}
        leaders = ", ".join(shown_as[arm.name] for arm in comparison.leaders)
        winner = f"tie: {leaders}" if comparison.winner == "tie" else leaders
        return {
            **({"name": comparison.name} if has_names else {}),
            shape_column: Marked(_shape_text(comparison), search=search),
            ">calls": f"{comparison.count:,}",
            **{f">{shown_as[arm]}": times.get(arm) for arm in arms},
            "triton vs default": comparison.gain("triton"),
            "winner": winner or comparison.status,
            ">saved": duration(comparison.saved_us or None),
        }

    summary = tally(comparison.gain("triton") for comparison in comparisons)
    if total := sum(comparison.default_us for comparison in comparisons):
        saved = sum(comparison.saved_us for comparison in comparisons)
        summary += (
            f" The winners save {duration(saved)} of {duration(total)} ({saved / total:.1%})."
        )
    return View(
        title=f"Triton against {setup.library}",
        where=f"{setup.kernel}, {provenance(setup)}",
        rows=[row_of(comparison) for comparison in comparisons],
        summary=summary.strip(),
        notes=[
            f"{comparison.name} {_shape_text(comparison)}: {remark}".lstrip()
            for comparison in comparisons
            for remark in [*_winning_kernels(comparison), *comparison.remarks]
        ],
    )


def _winning_kernels(comparison: StoredComparison) -> Iterator[str]:
    yield from (f"triton {show(config)}" for config in comparison.configs)
    if raced := comparison.solution:
        yield f"raced {raced.index} {solution_tile(raced.name) or ''}"


def tally(gains: Iterable[Gain | None]) -> str:
    """Give the mean speed-up, and a count of each verdict."""
    if not (known := [gain for gain in gains if gain]):
        return ""
    mean = statistics.geometric_mean(gain.speedup for gain in known)
    count = Counter(gain.verdict for gain in known)
    verdicts = f"{count['faster']} faster, {count['tie']} tied, {count['slower']} slower"
    average = f"{mean:.2f}x faster" if mean >= 1 else f"{1 / mean:.2f}x slower"
    return f"On average, Triton is {average} than the library: {verdicts}."


def _arm_names(comparisons: Sequence[StoredComparison], *always: str) -> list[str]:
    timed = [arm.name for comparison in comparisons for arm in comparison.arms]
    return list(dict.fromkeys([*always, *timed]))


def _shape_text(comparison: StoredComparison) -> str:
    gemm = comparison.gemm
    return f"{_torch_shape(gemm)} {gemm.details}" if gemm else show(comparison.shape)


def comparison_json(
    comparison: StoredComparison, gemm_fields: Sequence[str] | None = None
) -> dict[str, Any]:
    """Return a flat mapping. If `gemm_fields` is given, a GEMM's other fields are left out."""
    sizes = gemm_json(comparison.gemm) if comparison.gemm else comparison.shape
    if comparison.gemm and gemm_fields:
        sizes = {name: sizes[name] for name in gemm_fields}
    fields = {"name": comparison.name, **sizes, "count": comparison.count}
    fields |= {"status": comparison.status, "winner": comparison.winner}
    for name in _arm_names([comparison], "triton", "library", "raced"):
        arm, gain = comparison.arm(name), comparison.gain(name)
        fields |= {f"{name}_us": arm and arm.us, f"{name}_spread": arm and arm.spread}
        if name != "library":
            fields[f"{name}_speedup"] = gain and gain.speedup
            fields[f"{name}_verdict"] = gain and gain.verdict
    return fields | {
        "saved_us": comparison.saved_us,
        "configs": comparison.configs,
        "raced_index": comparison.solution and comparison.solution.index,
        "raced_tile": comparison.solution and solution_tile(comparison.solution.name),
        "notes": comparison.notes,
        "source": source_of(comparison.setup),
        "device": comparison.setup.device,
    }


def comparisons_csv(comparisons: Sequence[StoredComparison]) -> str:
    def cell(value: object) -> object:
        if isinstance(value, str):
            return csv_cell(value)
        return round(value, 4) if isinstance(value, float) else value

    gemm_fields = ("M", "N", "K", "layout", "batch_count", "a_type", "bias_vector")
    rows = [
        comparison_json(comparison, gemm_fields)
        | {
            "configs": "; ".join(map(show, comparison.configs)),
            "notes": "; ".join(comparison.notes),
        }
        for comparison in comparisons
    ]
    columns = View(rows=rows).columns
    lines = [csv_line(cell(row.get(column)) for column in columns) for row in rows]
    return csv_line(map(cell, columns)) + "".join(lines)


def is_comparisons_csv(text: str) -> bool:
    """Return whether the text is a table that `compare --csv` wrote."""
    return ",count,status,winner,triton_us," in text.partition("\n")[0]
