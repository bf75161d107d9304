"""A comparison of Triton with the vendor library: as a table, as CSV and as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.campaign.standing import Standing, Venue
from autotune.files.delimited import csv_line
from autotune.files.text import write_atomically
from autotune.report.gemms import gemm_json, torch_shape
from autotune.search.verdict import spread
from autotune.space.values import show
from autotune.tensilelite.names import tile_of
from autotune.terminal import duration, print_table, say

_ARMS = ("triton", "library", "raced")
_CSV_PROBLEM = ("name", "M", "N", "K", "layout", "batch_count", "a_type", "bias_vector", "count")


def standing_json(standing: Standing) -> dict[str, Any]:
    return _problem(standing) | _figures(standing)


def _problem(standing: Standing) -> dict[str, Any]:
    return {"name": standing.name, **gemm_json(standing.gemm), "count": standing.count}


def _figures(standing: Standing) -> dict[str, Any]:
    figures: dict[str, Any] = {"status": standing.status, "winner": standing.winner}
    for name in _ARMS:
        arm, gain = standing.arm(name), standing.gain(name)
        figures |= {f"{name}_us": arm and arm.us, f"{name}_spread": arm and spread(arm.samples)}
        if name != "library":
            figures[f"{name}_speedup"] = gain and gain.speedup
            figures[f"{name}_verdict"] = gain and gain.verdict
    return figures | {
        "saved_us": standing.saved_us,
        "configs": standing.configs,
        "raced_index": standing.solution and standing.solution.index,
        "raced_tile": standing.solution and tile_of(standing.solution.name),
        "notes": standing.notes,
        "source": "interpreted" if standing.venue.is_interpreted else "device",
        "device": standing.venue.device,
    }


def write_csv(path: Path, standings: Sequence[Standing]) -> None:
    def row_of(standing: Standing) -> dict[str, Any]:
        problem = _problem(standing)
        configs, notes = "; ".join(map(show, standing.configs)), "; ".join(standing.notes)
        row = {name: problem[name] for name in _CSV_PROBLEM} | _figures(standing)
        return row | {"configs": configs, "notes": notes}

    rows = [row_of(standing) for standing in standings]
    lines = [csv_line(rows[0]), *(csv_line(map(_cell, row.values())) for row in rows)]
    write_atomically(path, "".join(lines))


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula is marked as text."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value


def label(standing: Standing) -> str:
    return f"{standing.name} {torch_shape(standing.gemm)} {standing.gemm.details}".strip()


def outcome(standing: Standing) -> str:
    names = [standing.venue.library if a.name == "library" else a.name for a in standing.leaders]
    return "tie: " * (len(names) > 1) + ", ".join(names) or standing.status


def savings(standings: Sequence[Standing]) -> str | None:
    if not (total := sum(each.default_us for each in standings)):
        return None
    saved = sum(each.saved_us for each in standings)
    return f"The winners save {duration(saved)} of {duration(total)} ({saved / total:.1%})."


def by_venue(standings: Sequence[Standing]) -> dict[Venue, list[Standing]]:
    venues = dict.fromkeys(each.venue for each in standings)
    return {venue: [each for each in standings if each.venue == venue] for venue in venues}


def provenance(venue: Venue) -> str:
    if venue.is_interpreted:
        return "INTERPRETED on the CPU; the times say nothing of a GPU"
    return f"{venue.device} ({venue.arch}, {venue.cu_count} CUs)"


def print_standings(standings: Sequence[Standing]) -> None:
    for venue, own in by_venue(standings).items():
        say(provenance(venue))
        _print_table(own, venue.library)


def _print_table(standings: Sequence[Standing], library: str) -> None:
    def time(standing: Standing, name: str) -> str | None:
        arm = standing.arm(name)
        return f"{duration(arm.us)} ({spread(arm.samples):.1%})" if arm else None

    arms = _ARMS if any(standing.arm("raced") for standing in standings) else _ARMS[:2]
    times = [f">{library if name == 'library' else name} (spread)" for name in arms]
    print_table(
        ["torch M x N x K", ">calls", *times, "triton vs default", "winner", ">saved"],
        (
            (
                *(label(each), f"{each.count:,}", *(time(each, name) for name in arms)),
                *(each.gain("triton"), outcome(each), duration(each.saved_us or None)),
            )
            for each in standings
        ),
    )
    if saved := savings(standings):
        say(saved)
    say()
    for each in standings:
        winners = [f"triton {show(config)}" for config in each.configs]
        if each.solution:
            winners.append(f"raced {each.solution.index} {tile_of(each.solution.name) or ''}")
        for line in [*winners, *each.notes]:
            say(f"{label(each)}: {line}")
