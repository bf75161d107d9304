"""A comparison of Triton with the vendor library: as a table, as CSV and as JSON."""

from collections.abc import Sequence
from typing import Any

from autotune.files.delimited import csv_line
from autotune.ops.comparison import Setup, StoredComparison
from autotune.report.gemms import gemm_json, torch_shape
from autotune.space.values import show
from autotune.targets import INTERPRETER
from autotune.tensilelite.names import tile_of
from autotune.terminal import duration, print_table, say, text_cell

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
