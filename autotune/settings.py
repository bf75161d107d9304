"""The environment variables that configure autotune. Each is read anew whenever it is needed."""

import math
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from autotune.errors import InputError

USAGE_LOG = "AUTOTUNE_USAGE_LOG"
"""Set by `autotune verify` for the workload that it runs."""
ALL, KNOBS = "AUTOTUNE_ALL", "AUTOTUNE_KNOBS"
"""Set by `autotune run` for `--all`, and with one `--knob` on each line."""
MOST_WORKERS = 32


def _flag(name: str) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text in ("1", "true", "on", "yes", "y"):
        return True
    if text in ("", "0", "false", "off", "no", "n"):
        return False
    raise InputError(f"{name} must be 1 or 0, not {text!r}")


def _positive(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"{name} must be a positive number, not {text!r}")


retune = partial(_flag, "AUTOTUNE_RETUNE")
frozen = partial(_flag, "AUTOTUNE_FROZEN")
tunes_all = partial(_flag, ALL)
printing = partial(_flag, "TRITON_PRINT_AUTOTUNING")
interpreting = partial(_flag, "TRITON_INTERPRET")
compile_seconds = partial(_positive, "AUTOTUNE_COMPILE_SECONDS", 60)
launch_seconds = partial(_positive, "AUTOTUNE_LAUNCH_SECONDS", 10)
shape_seconds = partial(_positive, "AUTOTUNE_SHAPE_SECONDS", 1800)
compile_gigabytes = partial(_positive, "AUTOTUNE_COMPILE_GB", 4)


def cache_dir() -> Path:
    if chosen := os.environ.get("AUTOTUNE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autotune"


def table() -> Path | None:
    chosen = os.environ.get("AUTOTUNE_TABLE")
    return Path(chosen).expanduser() if chosen else None


def usage_log() -> Path | None:
    return Path(os.environ[USAGE_LOG]) if USAGE_LOG in os.environ else None


def knobs() -> list[str]:
    return os.environ.get(KNOBS, "").splitlines()


def workers() -> int:
    """Return how many compiles this process runs at once, as its share of the machine."""
    share = cpu_allowance() / _positive("LOCAL_WORLD_SIZE", 1)
    return math.ceil(_positive("AUTOTUNE_WORKERS", min(share, MOST_WORKERS)))


def shared_workers() -> int | None:
    """Return how many compiles a machine's ranks run between them, or None if they do not share."""
    ranks = _positive("LOCAL_WORLD_SIZE", 1)
    is_shared = ranks > 1 and not os.environ.get("AUTOTUNE_WORKERS", "").strip()
    return math.ceil(min(cpu_allowance(), MOST_WORKERS * ranks)) if is_shared else None


CHECKED = (
    retune,
    frozen,
    printing,
    compile_seconds,
    launch_seconds,
    shape_seconds,
    compile_gigabytes,
    workers,
)
"""The readers that raise `InputError` for a bad value."""


def cpu_allowance(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """Return how many CPUs this process may use. A container's quota may be far below its cores."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such cgroup version, or a quota of "max".
            words = " ".join((cgroup / name).read_text() for name in files).split()
            quota, period = map(int, words)
            if quota > 0:
                return min(cores, quota / period)
    return cores
