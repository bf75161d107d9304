"""Tuned Triton configs, written by `autotune export python`, which replaces this file."""

import bisect
import functools
import math
import warnings
from typing import Any

import triton
import triton.language as tl

# (kernel, architecture, compute units, GPU): (the buckets of sizes, [(a call, its winner), ...])
WINNERS: dict[tuple[str, str, int, str], Any] = {}


def config(kernel: str, /, **key: Any) -> triton.Config:
    """Return the winner on this GPU for a call, as in `config("scale", n=n, dtype=x.dtype)`.

    Sizes that were never tuned get the nearest winner, unchecked and with a warning. A kernel, an
    architecture, a dtype or a flag that was never tuned raises LookupError.
    """
    driver = None if triton.knobs.runtime.interpret else triton.runtime.driver.active
    gpu = _gpu(driver, driver.get_current_device()) if driver else ("interpreter", 0, "")
    winner = _winner(kernel, gpu, *((name, _plain(value)) for name, value in key.items()))
    values = {name: getattr(tl, v["dtype"]) if type(v) is dict else v for name, v in winner.items()}
    options = values.keys() & {"num_warps", "num_stages", "num_ctas", "maxnreg"}
    return triton.Config(values, **{name: values.pop(name) for name in options})


@functools.cache
def _gpu(driver: Any, index: int) -> tuple[str, int, str]:
    arch = driver.get_current_target().arch
    device = driver.get_device_interface().get_device_properties(index)
    return f"sm_{arch}" if type(arch) is int else arch, device.multi_processor_count, device.name


@functools.lru_cache(maxsize=4096)
def _winner(kernel: str, gpu: tuple[str, int, str], *pairs: tuple[str, Any]) -> Any:
    key = dict(pairs)
    # The most similar GPU comes first. Under the interpreter, any GPU's configs will do.
    tables = [each for each in WINNERS if each[0] == kernel and gpu[0] in (each[1], "interpreter")]
    for table in sorted(tables, key=lambda each: (abs(each[2] - gpu[1]), each[3] != gpu[2])):
        buckets, rows = WINNERS[table]
        if rows := [row for row in rows if _distance(row[0], key, {}) < math.inf]:
            break
    else:
        raise LookupError(f"{kernel} has no winner on {gpu[0]} for {key}")
    for name in {name for tuned, _ in rows for name in tuned} - key.keys():
        if len(values := {tuned.get(name) for tuned, _ in rows}) > 1:
            raise TypeError(f"the winner of {kernel} depends on {name}, which is one of {values}")
    rows.sort(key=lambda row: (_distance(row[0], key, buckets), _distance(row[0], key, {})))
    tuned, winner = rows[0]
    if _distance(tuned, key, buckets):
        warnings.warn(f"{kernel} is untuned at these sizes, and runs as for {tuned}", stacklevel=3)
    return winner


def _distance(tuned: dict[str, Any], key: dict[str, Any], buckets: dict[str, Any]) -> float:
    """Count the doublings between two calls' sizes. Calls that differ otherwise are unlike."""
    total = 0.0
    for name in (name for name in tuned.keys() & key.keys() if tuned[name] != key[name]):
        sizes, bucket = (tuned[name], key[name]), buckets.get(name)
        if not all(type(size) in (int, float) for size in sizes):
            return math.inf
        bounds = [2**power for power in range(64)] if bucket == "pow2" else bucket
        if not bounds or len({bisect.bisect_left(bounds, size) for size in sizes}) > 1:
            total += math.log2(max(sizes) / min(sizes)) if min(sizes) > 0 else 64
    return total


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, tl.dtype):
        return value.codegen_name()
    if hasattr(value, "stride"):
        by_columns = value.ndim == 2 and 1 not in value.shape and value.stride(0) < value.stride(1)
        return f"{_plain(value.dtype)} {value.ndim}D {'column' if by_columns else 'row'}-major"
    return getattr(value, "__name__", None) or str(value).removeprefix("torch.")
