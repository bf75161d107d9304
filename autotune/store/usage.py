"""The log by which `autotune verify` learns which configs a workload's processes really used."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from autotune import settings
from autotune.space.values import Data

Lookup = Literal["hit", "raced", "predicted", "nearest", "untuned", "triton"]
"""`verify --json` prints these. There, "raced" means tuned by this call, and "triton" left to
Triton's own tuner."""


@dataclass(frozen=True)
class Use:
    kernel: str
    key: Data
    device: str
    lookup: Lookup
    """All but a hit are misses."""
    config: Data
    reason: str | None = None
    """Why it missed."""

    @property
    def is_tuned(self) -> bool:
        return self.lookup in ("hit", "raced")


def note_use(use: Use) -> None:
    # The log is gone if this process has outlived `verify`.
    if (path := settings.usage_log()) and path.exists():
        with path.open("ab", buffering=0) as log:  # One write, so that ranks do not interleave.
            log.write(json.dumps(asdict(use)).encode() + b"\n")


def read_uses(path: Path) -> list[Use]:
    """The distinct uses, in the order in which they first happened."""
    lines = dict.fromkeys(path.read_text().splitlines(keepends=True))
    return [Use(**json.loads(line)) for line in lines if line.endswith("\n")]
