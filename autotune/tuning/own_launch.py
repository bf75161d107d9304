"""Makes a problem of a program's launch of a *plain* kernel, which is one that has no tuner.

Nobody has declared a space, a key or a reference for such a kernel, so the launch supplies them:

- The space is the launch options around the launch's own. A constexpr joins them only if `--knob`
  or a bundled space (`spaces.attention`) names it.
- The key is the size of the grid, and the kernel's integers in coarse buckets.
- The launch itself is the baseline and the reference.

Where a bundled space ties two kernels, the problem is both their launches, judged by the second's
outputs. `why_untunable` names the kernels whose meaning may depend even on their launch options.
"""

import ast
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import triton

from autotune.checking.checker import ALL_OUTPUTS
from autotune.checking.tensors import kernel_access, tensor_of, tensors_in, walk
from autotune.checking.trial_memory import room_needed
from autotune.device import triton_api
from autotune.device.backend import Backend
from autotune.errors import InputError, unknown_name
from autotune.fingerprint import CodeSummary, deep_fingerprint
from autotune.search.descent import Budget
from autotune.space.knobs import NamedKnob
from autotune.space.space import Space
from autotune.space.values import distinct, is_number, next_pow2
from autotune.spaces.attention import SPACES, space_for
from autotune.targets import KNOBS, Target
from autotune.tuning.bench import Trials
from autotune.tuning.builder import Builder
from autotune.tuning.call import BoundCall, bind
from autotune.tuning.tunable import (
    Call,
    Candidate,
    Launcher,
    Options,
    Tunable,
    TunableKernel,
    constexprs_of,
)

GRID = "grid"
"""The number of programs, in a key. No kernel can have a parameter of this name."""
QUERIES = "queries_per_sequence"

_LIMIT = Budget(configs=32, seconds=20)
"""A program has many keys. Too few warps for a large tile can take a minute to compile."""
_TIED = "then_"
"""Begins the names of a tied launch's arguments."""
_LARGEST_GRID = 4096
"""Past this many programs a GPU is full many times over, and more change little."""
_SIZE_BUCKETS = [8**power for power in range(8)]
_QUERY_BUCKETS = [1, 8]
_IS_NO_SIZE = re.compile("stride|seed|offset|philox|step", re.IGNORECASE)

_WARPS = [1, 2, 4, 8, 16]
_AMD_AXES = {
    "num_stages": [1, 2, 3],
    "waves_per_eu": [0, 1, 2, 3, 4],
    "matrix_instr_nonkdim": [0, 16, 32],
    "kpack": [1, 2],
}
_OTHER_AXES = {"num_stages": [1, 2, 3, 4, 5]}

Axes = Mapping[str, Sequence[Any]]


class OwnLaunch(NamedTuple):
    """One `kernel[grid](...)` of the program's."""

    fn: Any
    grid: Any
    arguments: dict[str, Any]
    """Its arguments and launch options by name, with defaults and what heuristics give."""

    def run(self, changes: Mapping[str, Any]) -> Any:
        return self.fn.run(grid=self.grid, warmup=False, **{**self.arguments, **changes})


class PlainKernel(TunableKernel):
    """A call's keywords are a launch's arguments and sizes, and any tied launch's arguments."""

    is_adopted = True

    def __init__(self, fn: Any, tied: Any = None) -> None:
        super().__init__(fn, Options(configs=[triton.Config({})]))
        self.module, self.tied = str(self.function.__module__), tied
        self.space = space_for(self.module, self.name)
        self.constexprs |= triton_api.compiler_options()
        self.parameters = [*self.parameters, GRID, QUERIES]
        if tied is not None:
            self.parameters += [_TIED + name for name in tied.arg_names]
            self.constexprs |= {_TIED + name for name in constexprs_of(tied.fn)}

    @cached_property
    def summary(self) -> CodeSummary:
        return deep_fingerprint(self.fn if self.tied is None else (self.fn, self.tied))

    @cached_property
    def fits_space(self) -> bool:
        """Whether a bundled space was written for this very version of the source."""
        kernels = [self.fn] if self.tied is None else [self.fn, self.tied]
        digests = (deep_fingerprint(kernel).source_digest for kernel in kernels)
        return self.space is not None and all(digest in self.space.versions for digest in digests)

    @property
    def may_follow(self) -> bool:
        """Whether some bundled space ties a kernel of this name to another."""
        return any(space.tie and space.tie.kernel == self.name for space in SPACES)

    def leads(self, launch: OwnLaunch) -> bool:
        """Whether a tied launch will follow. That holds in any version, for `--knob`'s sake."""
        return bool(self.space and self.space.tie and self.space.tie.when(launch.arguments))

    def is_followed_by(self, other: "PlainKernel") -> bool:
        tie = self.space.tie if self.space else None
        return tie is not None and (other.module, other.name) == (self.module, tie.kernel)

    def own_launch(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OwnLaunch:
        arguments = {**self.defaults, **dict(zip(self.parameters, args, strict=False)), **kwargs}
        for name, heuristic in self.heuristics.items():
            arguments[name] = heuristic(arguments)
        return OwnLaunch(self.fn, grid, arguments)

    def sizes_of(self, launch: OwnLaunch) -> dict[str, int]:
        """Return the sizes that are none of a launch's arguments."""
        grid = launch.grid(launch.arguments) if callable(launch.grid) else launch.grid
        sizes = {GRID: int(math.prod(grid))}
        if self.space and self.fits_space:
            sizes[QUERIES] = self.space.queries(launch.arguments)
        return sizes

    def named_axes(self, launch: OwnLaunch, knobs: Sequence[NamedKnob]) -> Axes:
        """Return the values that `--knob` asks for, or raise if the kernel has no such knob."""
        free = (constexprs_of(self.function) | KNOBS) - self.heuristics.keys()
        for knob in knobs:
            if knob.name not in free:
                problem = unknown_name("constexpr", knob.name, sorted(free - KNOBS))
                if knob.name in self.heuristics:
                    problem = "its heuristics set that"
                raise InputError(f"--knob {knob.kernel}:{knob.name}: {problem}")
        own = {"num_warps": 4, "num_stages": 2} | launch.arguments
        return {knob.name: knob.values_beside(own.get(knob.name)) for knob in knobs}

    def bind(self, launches: Sequence[OwnLaunch], backend: Backend, given: Axes) -> BoundCall:
        """Pose a launch, and any tied to it, as a problem. `given` axes replace the usual ones."""
        first, *tied = launches
        keywords = first.arguments | self.sizes_of(first)
        check: bool | list[str] = True
        for launch in tied:
            keywords |= {_TIED + name: value for name, value in launch.arguments.items()}
            # The first kernel's partial results differ from tile to tile, and rightly so.
            check = sorted(_TIED + name for name in _written_by(launch.fn, launch.arguments))

        bundled = self.space.axes(first.arguments) if self.space and self.fits_space else {}
        axes = {**self._option_axes(first, backend.target), **bundled, **given}
        defaults = {"num_warps": 4, "num_stages": backend.target.default_stages}
        known = defaults | triton_api.default_knobs(backend.target) | first.arguments
        own = {name: known[name] for name in axes}
        buckets = self._buckets(keywords)
        tunable = self.with_options(
            configs=(),
            space=self._space_around(own, axes, first.arguments, is_bundled=bool(bundled)),
            key=list(buckets),
            buckets=buckets,
            check=check,
            baseline=own,
            trusts_baseline=True,
            named_knobs=[name for name in axes if name not in {*KNOBS, *bundled}],
            isolate=not KNOBS.issuperset(axes),
            limit=_LIMIT,
        )
        grids = tuple(launch.grid for launch in launches)
        return bind(tunable, tunable.call((), keywords, grids if tied else first.grid), backend)

    def _option_axes(self, launch: OwnLaunch, target: Target) -> Axes:
        own_warps = launch.arguments.get("num_warps", 4)
        warps = [count for count in _WARPS if own_warps / 4 <= count <= own_warps * 4]
        axes = {"num_warps": warps, **(_AMD_AXES if target.vendor == "amd" else _OTHER_AXES)}
        # An option that the kernel can read is a constexpr like any other.
        fixed = {*self.parameters, *self.heuristics}
        return {
            name: [] if name in fixed else values
            for name, values in axes.items()
            if not target.lacks(name)
        }

    def _space_around(
        self, own: dict[str, Any], axes: Axes, arguments: Mapping[str, Any], is_bundled: bool
    ) -> Space:
        values = {name: distinct([*axes[name], own[name]]) for name in axes}
        values = {name: sorted(v) if all(map(is_number, v)) else v for name, v in values.items()}
        if self.space is None or not is_bundled:
            return Space(values, start=own)
        starts = [own | changes for changes in ({}, *self.space.starts(arguments))]
        return Space(values, constraints=self.space.constraints, start=own, propose=lambda: starts)

    def _buckets(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        buckets: dict[str, Any] = {GRID: lambda count: next_pow2(min(count, _LARGEST_GRID))}
        if QUERIES in keywords:
            return buckets | {QUERIES: _QUERY_BUCKETS}
        run_time = (name for name in self.kernel.arg_names if name not in self.constexprs)
        sizes = (name for name in run_time if not _IS_NO_SIZE.search(name))
        return buckets | {name: _SIZE_BUCKETS for name in sizes if type(keywords[name]) is int}

    def refuse_tuned_arguments(self, call: Call) -> None:
        """The program passes its own values, which a config then replaces."""

    def candidate(self, config: triton.Config, target: Target) -> Candidate:
        candidate = Tunable.candidate(self, config, target)
        tuned = self.options.tuned_names
        return replace(candidate, options={name: candidate.options[name] for name in sorted(tuned)})

    def tied_values(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of a launch's changes that the tied launch must get too."""
        knobs = self.space.tie.knobs if self.space and self.space.tie else ()
        return {name: changes[name] for name in knobs if name in changes}

    def _launcher(self, candidate: Candidate, call: Call) -> Launcher:
        def launch(args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> None:
            first, *tied = self._launches(kwargs, grid)
            first.run(candidate.options)
            for second in tied:
                second.run(self.tied_values(candidate.options))

        return launch

    def _launches(self, keywords: Mapping[str, Any], grid: Any) -> list[OwnLaunch]:
        first = {name: value for name, value in keywords.items() if name not in (GRID, QUERIES)}
        if self.tied is None:
            return [OwnLaunch(self.fn, grid, first)]
        names = [name for name in first if name.startswith(_TIED)]
        second = {name.removeprefix(_TIED): first.pop(name) for name in names}
        return [OwnLaunch(self.fn, grid[0], first), OwnLaunch(self.tied, grid[1], second)]


def _written_by(kernel: Any, arguments: Mapping[str, Any]) -> set[str]:
    access = kernel_access(kernel, arguments)
    return access.writes if access else set(kernel.arg_names)


_HAZARDS = {
    "it has inline assembly": r"inline_asm",
    "it takes locks": r"atomic_cas|atomic_xchg|locks?|mutex|semaphores?",
    "it has barriers": r"m?barriers?|sync",
    "it may wait for other programs or ranks": (
        r"(?<!gdc_)wait|volatile|acquire|spin|signals?|symm_mem|(nv|roc)?shmem|multimem"
    ),
    "it asks how many warps it has": r"num_threads|num_warps|warp_specialize",
}
"""By reason, the words that show it in a kernel's names."""
_DETERMINISM_SWITCHES = ("VLLM_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE")


def why_untunable(kernel: PlainKernel, launch: OwnLaunch) -> str | None:
    """Return why a kernel's meaning may depend on its launch options, or trials could do harm."""
    arguments, summary = launch.arguments, kernel.summary
    # Winners differ from size to size, and so do the orders in which they sum.
    is_on = (os.environ.get(name, "").lower() in ("1", "true") for name in _DETERMINISM_SWITCHES)
    if any(is_on) or torch.are_deterministic_algorithms_enabled():
        return "the program asks for deterministic results"
    if getattr(kernel.kernel, "is_gluon", bool)():
        return "it is written in Gluon, whose layouts fix its warps"
    names = " ".join(word for word in summary.words if word.isidentifier() and word not in KNOBS)
    names += " " + " ".join(summary.names)
    for reason, pattern in _HAZARDS.items():
        if re.search(rf"(?<![a-z0-9])({pattern})(?![a-z0-9])", names, re.IGNORECASE):
            return reason
    if any(_spins(node) for tree in summary.definitions for node in ast.walk(tree)):
        return "it may wait for other programs or ranks"
    if arguments.get("launch_cooperative_grid") or arguments.get("num_ctas", 1) > 1:
        return "its programs run in step with each other"
    values = (value for _, value in walk(arguments))
    has_foreign = any(hasattr(value, "data_ptr") and tensor_of(value) is None for value in values)
    if has_foreign or kernel_access(kernel.kernel, arguments) is None:
        return "it writes to addresses that are not its tensors'"
    return None


def _spins(node: ast.AST) -> bool:
    """Whether a node is a loop that goes on until memory changes."""
    return isinstance(node, ast.While) and (
        "atomic_" in ast.unparse(node) or "load(" in ast.unparse(node.test)
    )


def has_room_for_trials(bound: BoundCall) -> bool:
    """Whether all that a call writes can be copied and compared. A server's cache may not be."""
    arguments = bound.call.arguments
    written = [arguments[name] for name in _written_by(bound.tunable.kernel, arguments)]
    return bound.backend.has_room(room_needed(tensors_in(written).values()))


def gives_blank_result(bound: BoundCall) -> bool:
    """Whether the program's own launch leaves only zeros or NaN, as it does on made-up inputs."""
    assert bound.baseline is not None
    with (trials := Trials(bound)).open():
        return ALL_OUTPUTS in trials.flaws(Builder(bound).trace(bound.baseline))
