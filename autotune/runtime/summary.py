"""The one summary of a patched program, with all of its processes.

The first patched process keeps a log in memory, so that nothing is left behind however it ends.
Its descendants reach the log through /proc. Like `patch`, this loads little.
"""

import atexit
import math
import os
import sys
from contextlib import suppress
from typing import Any

_LOG = "AUTOTUNE_SUMMARY_LOG"
_LOG_NAME = "autotune-summary"

Event = dict[str, Any]
"""One lookup, as `note` was told of it."""


_own_log: list[str] = []


def open_log() -> None:
    if not hasattr(os, "memfd_create"):  # Some of conda's Pythons lack it.
        return
    if (path := _log_path()) is None:
        _own_log[:] = [path := f"/proc/{os.getpid()}/fd/{os.memfd_create(_LOG_NAME)}"]
        atexit.register(_print, os.getpid())
    os.environ[_LOG] = path


def _log_path() -> str | None:
    """None once its owner has ended or closed it: the path may lead to another file by then."""
    for path in (*_own_log, os.environ.get(_LOG, "")):
        with suppress(OSError):
            if os.readlink(path).startswith(f"/memfd:{_LOG_NAME}"):
                return path
    return None


def note(kernel: str, lookup: str, **details: object) -> None:
    import json

    if path := _log_path():
        line = json.dumps({"kernel": kernel, "lookup": lookup, **details}) + "\n"
        with suppress(OSError), open(path, "ab", buffering=0) as log:
            log.write(line.encode())  # One write, so that ranks do not interleave.


def _print(owner: int) -> None:
    if os.getpid() != owner or (path := _log_path()) is None or not os.path.getsize(path):
        return
    import json

    with open(path) as log:
        totals = _totals([json.loads(line) for line in log if line.endswith("\n")])
    is_json = os.environ.get("AUTOTUNE_PATCH") == "json"
    with suppress(OSError, ValueError):  # The program may have closed stderr.
        print(json.dumps(totals) if is_json else _text(totals), file=sys.stderr)


def _totals(events: list[Event]) -> dict[str, Any]:
    def those(*lookups: str) -> list[Event]:
        return [event for event in events if event["lookup"] in lookups]

    def problems(*lookups: str) -> set[str]:
        return {event["problem"] for event in those(*lookups)}

    tuned = those("raced")
    speedups = [event["speedup"] for event in tuned if event["speedup"]]
    wrong: dict[str, int] = {}
    for event in tuned:
        wrong[event["kernel"]] = wrong.get(event["kernel"], 0) + event["wrong"]
    return {
        "kernels": len({event["kernel"] for event in events}),
        "tuned": len(tuned),
        "seconds": round(sum(event["seconds"] for event in tuned), 2),
        "stored": len(problems("hit") - problems("raced")),
        "missed": len(problems("predicted", "nearest", "untuned")),
        "speedup": math.prod(each ** (1 / len(speedups)) for each in speedups)
        if speedups
        else None,
        "wrong": {kernel: count for kernel, count in wrong.items() if count},
        "left_to_triton": {event["kernel"]: event["reason"] for event in those("triton")},
    }


def _text(totals: dict[str, Any]) -> str:
    lines = [
        "autotune: {kernels} kernel(s); {tuned} key(s) tuned in {seconds:.1f} s, "
        "{stored} found in the store".format(**totals)
    ]
    if totals["speedup"]:
        lines.append(
            f"winners run at {totals['speedup']:.2f}x their lists' first configs (geomean)"
        )
    if totals["missed"]:
        lines.append(
            f"{totals['missed']} key(s) missed while frozen or capturing a graph, and ran untimed"
        )
    if wrong := [f"{count} of {kernel}" for kernel, count in totals["wrong"].items()]:
        lines.append(f"configs rejected as wrong: {', '.join(wrong)}")
    lines += [f"left to Triton's tuner: {k}: {why}" for k, why in totals["left_to_triton"].items()]
    if totals["tuned"]:
        lines.append("`autotune report` has the details")
    return "\n  ".join(lines)
