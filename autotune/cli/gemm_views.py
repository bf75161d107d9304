"""A comparison of Triton with the vendor library: as a table, as CSV and as JSON.

A workload's GEMMs, their races and their deployment.
"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import to_builtins

from autotune.amd.deploy import Engagement, Placement
from autotune.amd.race import Race, Solution
from autotune.amd.tensile_names import tile_of
from autotune.inputs.gemm import Demand, Gemm
from autotune.ops.comparison import Setup, StoredComparison
from autotune.space.values import show
from autotune.tables import csv_line
from autotune.targets import INTERPRETER
from autotune.terminal import duration, print_table, print_text, say, text_cell


def gemm_json(gemm: Gemm) -> dict[str, Any]:
    return {**to_builtins(gemm), **gemm.torch_sizes, "layout": gemm.torch_layout}


def _other_fields(result: Race | Placement | Engagement) -> dict[str, Any]:
    return {name: value for name, value in to_builtins(result).items() if name != "gemm"}


def demand_json(demand: Demand) -> dict[str, Any]:
    calls = {"count": demand.count, "solution_index": demand.index, "workspace": demand.workspace}
    return {"name": demand.name, **gemm_json(demand.gemm), **calls, "gpu_us": demand.gpu_us}


def print_demands_as_json(demands: Sequence[Demand]) -> None:
    # The standard library indents in Python, which for a long list takes longer than all the rest.
    print_text(msgspec.json.format(json.dumps([*map(demand_json, demands)]), indent=2) + "\n")


def torch_shape(gemm: Gemm) -> str:
    return f"{gemm.n}x{gemm.m}x{gemm.k} {gemm.torch_layout}"


def _library_shape(gemm: Gemm) -> str:
    return f"{gemm.m}x{gemm.n}x{gemm.k} {gemm.transA}{gemm.transB}"


_GEMM_COLUMNS = ["library m x n x k", "torch M x N x K", "details"]


def _gemm_cells(gemm: Gemm, name: str = "") -> list[str]:
    return [_library_shape(gemm), torch_shape(gemm), f"{name} {gemm.details}".strip()]


def print_demands(demands: Sequence[Demand]) -> None:
    is_timed = any(demand.gpu_us for demand in demands)
    print_table(
        [*[">GPU time"] * is_timed, ">calls", *_GEMM_COLUMNS, "solution"],
        (
            (
                *[duration(d.gpu_us)] * is_timed,
                *(f"{d.count:,}", *_gemm_cells(d.gemm, d.name), ", ".join(map(str, d.ran)) or None),
            )
            for d in demands
        ),
    )


def race_json(race: Race) -> dict[str, Any]:
    return {
        **gemm_json(race.gemm),
        "default_index": race.default and race.default.index,
        "winner_index": race.winner and race.winner.index,
        "winner_tile": race.winner and tile_of(race.winner.name),
        "verdict": race.gain.verdict if race.gain else race.decision,
        **_other_fields(race),
    }


def _time(solution: Solution | None) -> str | None:
    if solution is None or solution.us is None:
        return "wrong" if solution and solution.fault else None
    return f"{duration(solution.us)} ({solution.spread or 0:.1%})"


def _claim(race: Race) -> str | None:
    raced_us = race.challenger and race.challenger.raced_us
    return f"{race.gain.baseline_us / raced_us:.2f}x" if race.gain and raced_us else None


def print_races(races: Sequence[Race]) -> None:
    for library in dict.fromkeys(race.library for race in races):
        own = [race for race in races if race.library == library]
        say(str(library))
        print_table(
            [
                *_GEMM_COLUMNS,
                *(">default", ">time (spread)", ">challenger", ">time (spread)"),
                *("replayed", ">in the race (inflated)", "decision"),
            ],
            (
                (
                    *_gemm_cells(race.gemm),
                    *(race.default and race.default.index, _time(race.default)),
                    *(race.challenger and race.challenger.index, _time(race.challenger)),
                    *(race.gain, _claim(race), race.decision),
                )
                for race in own
            ),
        )
        for race in own:
            for remark in _remarks(race):
                say(f"{_library_shape(race.gemm)} {race.gemm.details}: {remark}")


def _remarks(race: Race) -> list[str]:
    named = (("default", race.default), ("challenger", race.challenger))
    tiles = [f"{role}: {tile}" for role, s in named if s and (tile := tile_of(s.name))]
    remarks = ["; ".join(tiles)] * bool(tiles) + race.notes
    if wrong := [solution for solution in race.others if solution.fault]:
        remarks.append(f"{len(wrong)} fast solution(s) failed; {wrong[0].index}: {wrong[0].fault}")
    return remarks


def placement_json(placement: Placement) -> dict[str, Any]:
    return gemm_json(placement.gemm) | _other_fields(placement)


def print_placements(placements: Sequence[Placement]) -> None:
    print_table(
        [*_GEMM_COLUMNS, ">solution", "outcome", "note"],
        ((*_gemm_cells(p.gemm), p.index, p.outcome, p.reason) for p in placements),
    )


def engagement_json(engagement: Engagement) -> dict[str, Any]:
    hit = {"hit": engagement.status == "engaged"}
    return gemm_json(engagement.gemm) | _other_fields(engagement) | hit


def print_engagements(engagements: Sequence[Engagement]) -> None:
    called = [each for each in engagements if each.status != "not called"]
    if called:
        print_table(
            [*_GEMM_COLUMNS, ">exported", "ran (calls)", "status"],
            (
                (
                    *_gemm_cells(each.gemm),
                    each.exported,
                    ", ".join(f"{index} ({calls})" for index, calls in each.ran.items()) or None,
                    each.status.upper() if each.status == "ignored" else each.status,
                )
                for each in called
            ),
        )
    for file, count in Counter(e.file for e in engagements if e.status == "not called").items():
        say(f"{file}: {count} row(s) were never called for")


_ARMS = ("triton", "library", "raced")
_CSV_PROBLEM = ("name", "M", "N", "K", "layout", "batch_count", "a_type", "bias_vector", "count")


def _is_interpreted(setup: Setup) -> bool:
    return setup.device == INTERPRETER.name


def arm_names(comparisons: Sequence[StoredComparison], *always: str) -> list[str]:
    return list(dict.fromkeys([*always, *(arm.name for each in comparisons for arm in each.arms)]))


def comparison_json(comparison: StoredComparison) -> dict[str, Any]:
    return _problem(comparison) | _figures(comparison)


def _problem(comparison: StoredComparison) -> dict[str, Any]:
    sizes = gemm_json(comparison.gemm) if comparison.gemm else comparison.shape
    return {"name": comparison.name, **sizes, "count": comparison.count}


def _figures(comparison: StoredComparison) -> dict[str, Any]:
    figures: dict[str, Any] = {"status": comparison.status, "winner": comparison.winner}
    for name in arm_names([comparison], *_ARMS):
        arm, gain = comparison.arm(name), comparison.gain(name)
        figures |= {f"{name}_us": arm and arm.us, f"{name}_spread": arm and arm.spread}
        if name != "library":
            figures[f"{name}_speedup"] = gain and gain.speedup
            figures[f"{name}_verdict"] = gain and gain.verdict
    return figures | {
        "saved_us": comparison.saved_us,
        "configs": comparison.configs,
        "raced_index": comparison.solution and comparison.solution.index,
        "raced_tile": comparison.solution and tile_of(comparison.solution.name),
        "notes": comparison.notes,
        "source": "interpreted" if _is_interpreted(comparison.setup) else "device",
        "device": comparison.setup.device,
    }


def csv_text(comparisons: Sequence[StoredComparison]) -> str:
    def row_of(comparison: StoredComparison) -> dict[str, Any]:
        problem = _problem(comparison)
        configs, notes = "; ".join(map(show, comparison.configs)), "; ".join(comparison.notes)
        row = {name: problem[name] for name in (_CSV_PROBLEM if comparison.gemm else problem)}
        row |= _figures(comparison)
        return row | {"configs": configs, "notes": notes}

    rows = [row_of(comparison) for comparison in comparisons]
    columns = dict.fromkeys(name for row in rows for name in row)
    lines = [
        csv_line(map(_cell, cells)) for cells in (columns, *(map(r.get, columns) for r in rows))
    ]
    return "".join(lines)


def is_csv_text(text: str) -> bool:
    return ",count,status,winner,triton_us," in text.partition("\n")[0]


def _cell(value: object) -> object:
    if isinstance(value, str):
        return text_cell(value)
    return round(value, 4) if isinstance(value, float) else value


def shape_text(comparison: StoredComparison) -> str:
    gemm = comparison.gemm
    return f"{torch_shape(gemm)} {gemm.details}" if gemm else show(comparison.shape)


def label(comparison: StoredComparison) -> str:
    return f"{comparison.name} {shape_text(comparison)}".strip()


def outcome(comparison: StoredComparison) -> str:
    names = [
        comparison.setup.library if a.name == "library" else a.name for a in comparison.leaders
    ]
    return "tie: " * (len(names) > 1) + ", ".join(names) or comparison.status


def savings(comparisons: Sequence[StoredComparison]) -> str | None:
    if not (total := sum(each.default_us for each in comparisons)):
        return None
    saved = sum(each.saved_us for each in comparisons)
    return f"The winners save {duration(saved)} of {duration(total)} ({saved / total:.1%})."


def by_setup(comparisons: Sequence[StoredComparison]) -> dict[Setup, list[StoredComparison]]:
    setups = dict.fromkeys(each.setup for each in comparisons)
    return {setup: [each for each in comparisons if each.setup == setup] for setup in setups}


def provenance(setup: Setup) -> str:
    if _is_interpreted(setup):
        return "INTERPRETED on the CPU; the times say nothing of a GPU"
    return f"{setup.device} ({setup.arch}, {setup.cu_count} CUs)"


def print_comparisons(comparisons: Sequence[StoredComparison]) -> None:
    for setup, own in by_setup(comparisons).items():
        say(provenance(setup))
        _print_table(own, setup.library)


def _print_table(comparisons: Sequence[StoredComparison], library: str) -> None:
    def time(comparison: StoredComparison, name: str) -> str | None:
        arm = comparison.arm(name)
        return f"{duration(arm.us)} ({arm.spread:.1%})" if arm else None

    arms = arm_names(comparisons, "triton", "library")
    times = [f">{library if name == 'library' else name} (spread)" for name in arms]
    print_table(
        [
            "torch M x N x K" if comparisons[0].gemm else "shape",
            ">calls",
            *times,
            "triton vs default",
            "winner",
            ">saved",
        ],
        (
            (
                *(label(each), f"{each.count:,}", *(time(each, name) for name in arms)),
                *(each.gain("triton"), outcome(each), duration(each.saved_us or None)),
            )
            for each in comparisons
        ),
    )
    if saved := savings(comparisons):
        say(saved)
    say()
    for each in comparisons:
        winners = [f"triton {show(config)}" for config in each.configs]
        if each.solution:
            winners.append(f"raced {each.solution.index} {tile_of(each.solution.name) or ''}")
        for line in [*winners, *each.notes]:
            say(f"{label(each)}: {line}")
