"""The problem that a call poses: the identity under which its results are stored.

A problem holds all that could change which config wins or is correct: the key, the tensors' dtypes
and layouts, the arguments that select code, the code itself, the GPU, Triton and the timer.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterator
from typing import Any

import triton
from msgspec import structs

from autotune.checking.tensors import is_leaf, layout_of, tensor_of, tensors_in, walk
from autotune.device.timing import CustomTimer, GraphTimer
from autotune.device.triton_api import compiler_switches
from autotune.fingerprint import fingerprint, methods
from autotune.space.values import encode
from autotune.store.records import Problem, Record
from autotune.store.store import Store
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


def record_for(bound: BoundCall, problem: Problem, store: Store) -> Record:
    """Return the problem's own record or, if that has no winner, an older one for the same call.

    Older records describe a call in other detail, and so have other ids. One rule finds them all:
    a record matches if everything that it states is true of the call. Its winner is checked before
    it serves, because the record does not say on what it has passed.
    """
    own = store.load(problem)
    if own.results:
        return own
    others = [
        record
        for summary in store.summaries(problem.kernel)
        if (summary.problem.key, summary.problem.variant) == (problem.key, problem.variant)
        and (record := summary.record())
        and record.results
    ]
    if not others:
        return own
    # The caller's text is never stored now, but an older record may state it.
    with_text = dataclasses.replace(bound, call=dataclasses.replace(bound.call, words=None))
    truth = structs.replace(problem_of(with_text), variant=problem.variant)
    matches = [record.problem for record in others if _is_true(record, truth, bound)]
    return store.load(min(matches, key=truth.distance)) if matches else own


def _is_true(record: Record, truth: Problem, bound: BoundCall) -> bool:
    """Whether a record's identity agrees with `truth` on every field that the record has."""
    stated = record.problem
    if record.has_full_identity:
        return stated == truth
    shared = ("regime", "check", "device", "arch", "cu_count", "triton")
    return (
        all(getattr(stated, name) == getattr(truth, name) for name in shared)
        and stated.operands.items() <= truth.operands.items()
        and stated.constants.items() <= truth.constants.items()
        and stated.code in (truth.code, bound.tunable.shallow_code)
        and truth.timer.startswith(stated.timer)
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
