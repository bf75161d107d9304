"""The problem that a call poses: the key under which its results are stored."""

from collections import defaultdict
from typing import Any

import triton

from autotune.errors import InputError, one_line, warn
from autotune.fingerprint import fingerprint
from autotune.runtime.offer import Offer
from autotune.runtime.options import Options
from autotune.runtime.tensors import layout_of, tensors_in
from autotune.runtime.timer import timer_name
from autotune.space.keys import is_number
from autotune.space.values import canonical, encode
from autotune.store.records import Problem

WIDE_RANGE = 8
"""Sizes this many times apart seldom share a best config."""
CHURN = 24
"""More values of one key than powers of two would give."""


def check_digest(options: Options) -> str:
    chosen = options.check if isinstance(options.check, bool) else tuple(options.check)
    return fingerprint((options.reference, chosen, options.tolerance))


def problem_of(offer: Offer, options: Options, check: str) -> Problem:
    subject, call, target = offer.subject, offer.call, offer.target
    keyed = [name for name in options.key if name in call.named]
    return Problem(
        kernel=subject.name,
        key={name: _key_value(name, call.named[name], options) for name in keyed},
        regime=offer.domain.regime,
        operands={name: layout_of(tensor) for name, tensor in call.tensors.items()},
        constants={
            name: encode(value)
            for name, value in call.named.items()
            if name not in keyed
            and name not in options.tuned_names
            and not any(tensors_in(value))
            and (name in subject.constexprs or _selects_code(value))
        },
        code=subject.code,
        check=check,
        device=target.name,
        arch=target.arch,
        cu_count=target.cu_count,
        triton=triton.__version__,
        timer=timer_name(target, options.do_bench),
    )


def _selects_code(value: Any) -> bool:
    """Flags, names and dtypes do. Numbers vary freely, and other objects have no lasting name."""
    data = encode(value)
    return isinstance(data, bool | str | None) or (
        isinstance(data, dict) and "object" not in data and "float" not in data
    )


def _key_value(name: str, value: Any, options: Options) -> Any:
    if bucket := options.bucket_functions.get(name):
        try:
            value = bucket(value)
        except Exception as error:
            raise InputError(f"cannot bucket {name}={value!r}: {one_line(error)}") from error
    shapes = [list(tensor.shape) for _, tensor in tensors_in(value)]
    return shapes or encode(value)


class KeyWatch:
    """Warns, once for each argument, of a key that is too coarse or too fine for the calls seen."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[str, str], tuple[float, float]] = {}
        self._raced: defaultdict[str, set[str]] = defaultdict(set)
        self._reported: set[str] = set()

    def see(self, offer: Offer, problem: Problem, raced: bool) -> None:
        self._see_sizes(offer, problem)
        for name, value in problem.key.items() if raced else ():
            self._raced[name].add(canonical(value))
            if len(self._raced[name]) > CHURN and name not in self._reported:
                self._reported.add(name)
                warn(
                    f"{problem.kernel} has been tuned for more than {CHURN} values of {name}; "
                    f"buckets={{{name!r}: 'pow2'}} would bound that"
                )

    def _see_sizes(self, offer: Offer, problem: Problem) -> None:
        tensors = offer.call.tensors.values()
        # What matches no tensor's extent is a seed, an offset or a stride.
        extents = {size for tensor in tensors for size in (*tensor.shape, tensor.numel())}
        for name, value in offer.call.named.items():
            if name in problem.key or name in self._reported or "stride" in name.lower():
                continue
            if not is_number(value) or value < 1 or value not in extents:
                continue
            low, high = self._ranges.get((problem.id, name), (value, value))
            low, high = self._ranges[problem.id, name] = min(low, value), max(high, value)
            if high >= WIDE_RANGE * low:
                self._reported.add(name)
                warn(
                    f"{problem.kernel}: {name} ranges from {low} to {high} but is not in key, so "
                    f"one config serves all those sizes; add it, with buckets={{{name!r}: 'pow2'}} "
                    "to bound retuning"
                )
