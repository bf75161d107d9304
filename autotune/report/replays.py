"""What a search did on a recorded landscape."""

import statistics
from collections.abc import Sequence
from typing import Any

from autotune.search.replay import Replay
from autotune.terminal import duration, print_table, say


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
