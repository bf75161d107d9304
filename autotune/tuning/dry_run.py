"""A dry run of a call: what it would compile and launch."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autotune.backends.backend import Backend
from autotune.backends.binary import Binary
from autotune.backends.triton_api import Launch, Source
from autotune.checking.arguments import tensor_of, tensors_in
from autotune.fingerprint import digest, fingerprint, own_fingerprint
from autotune.space.keys import is_number
from autotune.space.values import Point, encode, text_of
from autotune.tuning.bound_call import BoundCall, bind
from autotune.tuning.rehearsal import Rehearsal, rehearse
from autotune.tuning.tunable import Call, Candidate, Tunable, constexprs_of

Interceptor = Callable[[Tunable, Call], Candidate | None]

INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)

_kernel_fingerprint = functools.lru_cache(maxsize=1024)(fingerprint)


@contextmanager
def calls_intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    """Let `interceptor` choose the config of every tuned call, or return None to skip the call."""
    token = INTERCEPTOR.set(interceptor)
    try:
        yield
    finally:
        INTERCEPTOR.reset(token)


def start_configs_used(backend: Backend) -> AbstractContextManager[None]:
    """For where nothing can be timed."""

    def start_config(tunable: Tunable, call: Call) -> Candidate:
        bound = bind(tunable, call, backend)
        return bound.candidate(bound.domain.start)

    return calls_intercepted(start_config)


@dataclass
class Trace:
    launches: list[tuple[Any, tuple[int, ...], dict[str, Any]]] = field(default_factory=list)
    """Each one's kernel, its grid, and its arguments other than tensors."""
    code: list[Source | Binary] = field(default_factory=list)
    """For each launch. Empty under the interpreter, which compiles nothing."""
    steps: list[Any] = field(default_factory=list)
    """Each launch's grid and each torch operation, with their run-time arguments."""
    is_partial: bool = False
    """Whether the host read data that a skipped step may have changed, and so may go otherwise."""

    @property
    def sources(self) -> list[Source]:
        return [code for code in self.code if isinstance(code, Source)]

    @property
    def specialisation(self) -> str:
        return digest([(source.kernel.__name__, source.key) for source in self.sources])

    @property
    def fingerprints(self) -> set[str]:
        return {_kernel_fingerprint(kernel) for kernel, _, _ in self.launches}

    def digests(self, bound: BoundCall, point: Point) -> tuple[str, str]:
        """What a check of this trace vouches for: its code at any size, and this very launch.

        They change with whatever the host code works out, wherever its constants are held.
        """
        passed = [value for value in bound.call.values.values() if is_number(value)]
        constexprs, numbers = set(), []
        for kernel, grid, values in self.launches:
            fixed = {name: values[name] for name in constexprs_of(kernel.fn) & values.keys()}
            constexprs.add(text_of([(n, v) for n, v in sorted(fixed.items()) if n not in point]))
            numbers.append([grid, [v for v in values.values() if is_number(v) and v not in passed]])
        code = digest([own_fingerprint(bound.call.grid), sorted(constexprs)])
        return code, digest([code, point.text, bound.sizes, encode(numbers)])


def dry_run(bound: BoundCall, host_code: Callable[[], object]) -> Trace:
    """Run host code with its launches, and its writes to the caller's tensors, left out."""
    runs: list[_DryRun] = []

    def new_run() -> _DryRun:
        runs.append(_DryRun(bound))
        return runs[-1]

    try:
        with start_configs_used(bound.backend):
            run = rehearse(new_run, host_code)[0]
    except Exception:
        if not (run := runs[0]).is_partial:  # With no device, it went on with made-up values.
            raise
    return replace(run.trace, is_partial=run.is_partial)


class _DryRun(Rehearsal):
    def __init__(self, bound: BoundCall) -> None:
        super().__init__(bound)
        self.trace = Trace()

    def on_launch(self, launch: Launch) -> None:
        super().on_launch(launch)
        arguments, extent = launch.arguments, launch.extent
        plain = {name: value for name, value in arguments.items() if _is_plain(value)}
        self.trace.launches.append((launch.kernel, extent, plain))
        if code := self.bound.backend.code_for(launch):
            values = [arguments[p.name] for p in launch.kernel.params if not p.is_constexpr]
            self.trace.code.append(code)
            self.trace.steps.append([extent, _geometry(values)])

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        self.trace.steps.append([str(operator), _geometry(list(given.values()))])
        return super().on_operation(operator, given, run)


def _is_plain(value: Any) -> bool:
    return type(value) is int or not (torch.is_tensor(value) or tensors_in(value))


def _geometry(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_geometry(item) for item in value]
    if (tensor := tensor_of(value)) is not None:
        return [str(tensor.dtype), list(tensor.shape), list(tensor.stride())]
    return encode(value)
