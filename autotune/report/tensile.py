"""Decoded names, and the trajectory of a TensileLite search."""

from collections.abc import Sequence
from typing import Any

from autotune.space.values import encode, show
from autotune.tensilelite.names import Decoded, describe
from autotune.tensilelite.parts import Part
from autotune.tensilelite.trajectory import Trajectory, advice
from autotune.terminal import duration, print_table, say


def decoded_json(decoded: Decoded) -> dict[str, Any]:
    return {
        "name": decoded.name,
        "arch": decoded.arch,
        "problem_type": decoded.problem_type,
        "parameters": decoded.parameters,
        "partial": decoded.is_partial,
        "missing": [name for names in decoded.missing.values() for name in names],
        "unknown_tokens": decoded.unknown,
        "caveats": decoded.caveats,
    }


def print_decoded(decoded: Decoded) -> None:
    say(decoded.name)
    say(describe(decoded.parameters))
    fields = decoded.problem_type | dict(sorted(decoded.parameters.items()))
    print_table(["parameter", "value"], ((name, show(value)) for name, value in fields.items()))
    for caveat in decoded.caveats:
        say(f"PARTIAL: {caveat}")
    say()


def differences(names: Sequence[Decoded]) -> dict[str, list[Any]]:
    """Each field on which they differ, with None where a name does not give it."""
    fields = [d.problem_type | d.parameters | dict.fromkeys(d.unknown, "unknown") for d in names]
    rows = {name: [each.get(name) for each in fields] for own in fields for name in own}
    return {name: row for name, row in rows.items() if any(value != row[0] for value in row)}


def print_differences(names: Sequence[Decoded]) -> None:
    if not (rows := differences(names)):
        say("They differ in nothing that their names give.")
        return
    print_table(
        ["parameter", *(f"name {number}" for number in range(1, len(names) + 1))],
        (
            (name, *(None if value is None else show(encode(value)) for value in row))
            for name, row in rows.items()
        ),
    )


def trajectory_json(trajectory: Trajectory, part: Part) -> dict[str, Any]:
    paths = {"config": str(trajectory.config), "logic": trajectory.logic and str(trajectory.logic)}
    verdict = {"deploy": trajectory.objection is None, "advice": advice(trajectory, part)}
    return vars(trajectory) | vars(part) | paths | verdict


def print_trajectory(trajectory: Trajectory, part: Part) -> None:
    say(str(part))
    print_table(
        ["round", ">candidates", ">timed", ">best", "", "kernel"],
        (
            (s.round, s.candidates, s.timed, duration(s.us), "adopted" * s.adopted, s.kernel)
            for s in trajectory.steps
        ),
    )
    say()
    for each in filter(None, [trajectory.gain, *trajectory.against_library]):
        noise = f"noise {each.noise:.1%}"
        say(f"against the {each.baseline} ({duration(each.baseline_us)}): {each}, {noise}")
    in_rounds = [f"{step.round}: {note}" for step in trajectory.steps for note in step.notes]
    for note in [*trajectory.doubts, *in_rounds, *trajectory.notes]:
        say(note)
    say(f"winner: {trajectory.winner}")
    say(f"config: {trajectory.config}")
    say(f"logic: {trajectory.logic or 'none'}")
    for line in ["", *advice(trajectory, part)]:
        say(line)
