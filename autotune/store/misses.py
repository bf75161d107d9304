"""Why a problem has no stored winner, and the log that tells `autotune verify` of each lookup.

A miss is explained by how its problem differs from the most similar one that has a winner.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from autotune import settings
from autotune.space.values import Data, show
from autotune.store.records import Problem, RecordSummary

LookupKind = Literal["hit", "raced", "predicted", "nearest", "untuned", "triton"]
"""Where a call's config came from. "raced" means tuned by this call, the next three are
fallbacks, and "triton" means left to Triton's own tuner."""


def why_missed(problem: Problem, stored: Collection[RecordSummary]) -> str:
    """Explain a miss, given the summaries of all the kernel's records."""
    if own := [summary for summary in stored if summary.problem == problem]:
        if not any(record.is_tuned for summary in own if (record := summary.record())):
            return "its search never finished, or tried only a diff's shortlist"
        if all(summary.winner is None for summary in own):
            return "its winner was found wrong, or is only a baseline"
    tuned = [summary.problem for summary in stored if summary.winner is not None]
    if not tuned:
        return "the kernel has no stored winners"
    if not (same_key := [other for other in tuned if other.key == problem.key]):
        nearest = min(tuned, key=problem.distance)
        return f"this key was never tuned, and the nearest tuned key is {show(nearest.key)}"
    fewest: list[str] = min((differences(other, problem) for other in same_key), key=len)
    return ", and ".join(fewest)


def differences(stored: Problem, wanted: Problem) -> list[str]:
    """Say what keeps a stored problem's winner from serving another with the same key."""
    is_same_gpu = _gpu(stored) == _gpu(wanted)
    causes = {
        f"it was tuned on {_gpu(stored)}, and this is {_gpu(wanted)}": not is_same_gpu,
        f"it was tuned with Triton {stored.triton}, and this is {wanted.triton}": (
            stored.triton != wanted.triton
        ),
        f"the kernel has been edited, from version {stored.version} to {wanted.version}": (
            stored.code != wanted.code
        ),
        "its reference, check or tolerance has changed": stored.check != wanted.check,
        # Another GPU has another timer and regime anyway.
        f"it was timed by {stored.timer!r}": is_same_gpu and stored.timer != wanted.timer,
        f"it was tuned in regime {stored.regime}": is_same_gpu and stored.regime != wanted.regime,
    }
    found = [cause for cause, holds in causes.items() if holds]
    for field in ("operands", "constants", "switches"):
        found += _changed(getattr(stored, field) or {}, getattr(wanted, field) or {})
    if not found and stored.variant != wanted.variant:
        return ["what was tuned in its bucket cannot serve this call"]
    return found or ["its space or list of configs has changed"]


def _gpu(problem: Problem) -> str:
    if problem.is_interpreted:
        return "the interpreter"
    units = "SMs" if problem.arch.startswith("sm_") else "compute units"
    return f"{problem.device or problem.arch} ({problem.cu_count} {units})"


def _changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def cause(name: str) -> str:
        old, new = (show([side.get(name, "unset")])[1:-1] for side in (before, now))
        return f"{name} has been edited" if old == new else f"{name} was {old} and is now {new}"

    return [cause(name) for name in {**before, **now} if before.get(name) != now.get(name)]


@dataclass(frozen=True)
class Use:
    """One lookup by one of a workload's processes."""

    kernel: str
    key: Data
    device: str
    lookup: LookupKind
    config: Data
    reason: str | None = None
    """Why it missed. Every lookup but a hit is a miss."""

    @property
    def is_tuned(self) -> bool:
        return self.lookup in ("hit", "raced")


def note_use(use: Use) -> None:
    # The log is gone if this process has outlived `verify`.
    if (path := settings.usage_log()) and path.exists():
        with path.open("ab", buffering=0) as log:  # One write, so that ranks do not interleave.
            log.write(json.dumps(asdict(use)).encode() + b"\n")


def read_uses(path: Path) -> list[Use]:
    """Return the distinct uses, in the order in which they first happened."""
    lines = dict.fromkeys(path.read_text().splitlines(keepends=True))
    return [Use(**json.loads(line)) for line in lines if line.endswith("\n")]
