"""The problem that a call poses: the identity under which its results are stored.

A problem holds all that could change which config wins or is correct: the key, the tensors' dtypes
and layouts, the arguments that select code, the code itself, the GPU, Triton and the timer.
"""

import enum
import functools
from collections.abc import Iterator
from typing import Any

import triton

from autotune.checking.tensors import is_leaf, layout_of, tensor_of, tensors_in, walk
from autotune.device.timing import CustomTimer, GraphTimer
from autotune.device.triton_api import compiler_switches
from autotune.fingerprint import fingerprint, methods
from autotune.space.values import encode
from autotune.store.records import Problem
from autotune.tuning.call import BoundCall


def problem_of(bound: BoundCall) -> Problem:
    tunable, call, target = bound.tunable, bound.call, bound.backend.target
    return Problem(
        kernel=tunable.name,
        key={name: _key_value(name, bound) for name in bound.options.key if name in call.named},
        regime=bound.domain.regime,
        operands={path: layout_of(tensor) for path, tensor in call.tensors.items()},
        constants=dict(_constants(bound)),
        code=tunable.code,
        check=bound.options.check_digest,
        device=target.name,
        arch=target.arch,
        cu_count=target.cu_count,
        triton=triton.__version__,
        timer=_timer_name(bound),
        switches=(compiler_switches() if bound.backend.compiles else None) or None,
    )


def _key_value(name: str, bound: BoundCall) -> Any:
    """Return a key argument's bucket or value. Tensors give their shapes."""
    value = bound.options.bucket_of(name, bound.call.named[name])
    shapes = [list(tensor.shape) for tensor in tensors_in(value, name, bound.call.names).values()]
    return shapes or encode(value)


def _timer_name(bound: BoundCall) -> str:
    if bound.options.graph_calls:
        return GraphTimer.name
    return CustomTimer.name if bound.options.do_bench else bound.backend.timer_name


def _constants(bound: BoundCall) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of all that selects code, however deep in an argument it lies."""
    call, options = bound.call, bound.options
    for name, argument in call.named.items():
        has_tensors = bool(call.tensors_of(name))
        if name in options.tuned_names or (name in options.key and not has_tensors):
            continue
        is_compiled_in = name in bound.tunable.compiled_in
        if call.is_data(argument) and not is_compiled_in:
            continue
        if argument is None or (name in bound.tunable.constexprs and not has_tensors):
            yield name, encode(argument)
            continue
        for path, value in walk(argument, name, call.names, call.words):
            if _selects_code(value) and (is_compiled_in or not call.is_data(value)):
                yield path, encode(value)
            elif isinstance(value, functools.partial):
                yield path, {"function": "partial", "code": fingerprint(value)}
            elif not is_leaf(value):
                for method, function in methods(type(value), call.names).items():
                    yield f"{path}.{method}", encode(function)


def _selects_code(value: Any) -> bool:
    """Flags, names, dtypes and functions select code. Numbers and tensors are data."""
    if isinstance(value, enum.Enum):
        return True
    if not is_leaf(value) or tensor_of(value) is not None:
        return False
    data = encode(value)
    is_named = isinstance(data, dict) and data.keys().isdisjoint({"object", "float"})
    return is_named or isinstance(data, bool | str)
