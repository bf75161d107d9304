"""Compiles a kernel's configs for a target, with no GPU, to see what would be dropped and why.

Host code that was written for a GPU has to run for that. `without_memory` lets it run anywhere, by
moving its tensors to torch's meta device and computing only the values that the host reads.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from autotune.checking.tensors import Observer
from autotune.device.backend import CompileOnly
from autotune.device.binary import ScaledDot
from autotune.device.triton_api import KernelSource
from autotune.errors import InputError
from autotune.search.bench import Status
from autotune.space.domain import SCAN_LIMIT, Domain, ProductDomain
from autotune.space.values import Point, changes, show
from autotune.targets import MIB, Target
from autotune.tuning.builder import Build, Builder
from autotune.tuning.call import BoundCall, bind, with_config
from autotune.tuning.tunable import Call, Tunable

DEFAULT_LIMIT = 256
_LATE_KNOBS = ("waves_per_eu", "maxnreg")
"""These only steer register allocation, so no other knob depends on them."""
MAX_COMPUTED_BYTES = 256 * MIB
"""A router's inputs are smaller than this. The experts' weights, which no host reads, are not."""


@dataclass(frozen=True)
class ProbedConfig:
    """One config, compiled and never run. With several kernels, each figure is the largest."""

    config: triton.Config
    point: Point
    status: Status
    reason: str = ""
    lds_bytes: int | None = None
    registers: int | None = None
    spills: int | None = None
    matrix_instruction: str | None = None
    load_bytes: int | None = None
    scaled_dot: ScaledDot | None = None
    sources: Sequence[KernelSource] = field(default=(), repr=False, compare=False)
    """Its kernels, if they all compiled and fit."""


@dataclass(frozen=True)
class ProbedKnob:
    """What moving one knob from the start config did, alone or with others."""

    kind: Literal["pinned", "never read", "real"]
    values: list[Any]
    """The values worth searching. One that is merely too large may fit once other knobs move."""
    reason: str = ""


class Probe(list[ProbedConfig]):
    """The configs of one probe, with what they show together."""

    def __init__(self, configs: Iterable[ProbedConfig], bound: BoundCall, builder: Builder) -> None:
        super().__init__(configs)
        self.kernel = bound.tunable.name
        self.target = bound.backend.target
        self.space, self.domain = bound.options.space, bound.domain
        self.rule_shares = bound.domain.rule_shares()
        self.inert_knobs = builder.inert_knobs()
        self.knobs: dict[str, ProbedKnob] = {}
        """This is filled only by a probe of the knobs."""


def probe(
    tunable: Tunable,
    call: Call,
    target: Target,
    limit: int | None = None,
    knobs: bool = False,
    config: Mapping[str, str] | None = None,
) -> Probe:
    """Compile a whole list, or the `limit` allowed configs of a space nearest to its start.

    With `knobs`, compile the start and every config that differs from it in one knob. A value that
    fails or changes nothing is then tried with others. `config` is what `--config` names.
    """
    is_on_gpu = any(tensor.is_cuda for tensor in call.tensors.values())
    backend = CompileOnly(target)
    with backend.selected(), nullcontext() if is_on_gpu else without_memory():
        bound = with_config(bind(tunable, call, backend), config)
        domain, builder = bound.domain, Builder(bound)
        moves = _single_moves(domain) if knobs else {}
        moved = itertools.chain.from_iterable(moves.values())
        points = [domain.start, *moved] if knobs else nearest_points(domain, limit)
        builds = builder.build(list(domain.allowed(points)))
        if knobs and (failure := builds[domain.start].failure):
            raise InputError(
                f"knobs are moved from the start config, which fails: {failure.reason}"
            )
        builds |= _joint_moves(builder, domain, moves, builds)
    configs = (
        _probed(point, builds[point])
        if (reason := domain.rejection(point)) is None
        else ProbedConfig(bound.config(point), point, "pruned", reason)
        for point in dict.fromkeys(points)
    )
    found = Probe(configs, bound, builder)
    found.knobs = {axis: _knob(axis, domain.start, moves[axis], builds) for axis in moves}
    return found


def nearest_points(domain: Domain, limit: int | None) -> list[Point]:
    """Return the first `limit` allowed points, with the rejected ones that come among them."""
    points = domain.points()
    if isinstance(domain, ProductDomain):
        limit = limit or DEFAULT_LIMIT
        if domain.size <= SCAN_LIMIT and not any(domain.allowed(domain.points())):
            return list(points)
        points = domain.around(domain.start, limit=max(SCAN_LIMIT, 16 * limit))
    chosen: list[Point] = []
    allowed = 0
    for point in points:
        allowed += domain.rejection(point) is None
        if limit is not None and allowed > limit:
            break
        chosen.append(point)
    return chosen


def _single_moves(domain: Domain) -> dict[str, list[Point]]:
    if not isinstance(domain, ProductDomain):
        raise InputError("moving one knob at a time needs a space, not a list of configs")
    return {
        axis: [Point({**domain.start, axis: value}) for value in values]
        for axis, values in domain.axes.items()
        if len(values) > 1
    }


def _joint_moves(
    builder: Builder,
    domain: Domain,
    moves: Mapping[str, list[Point]],
    builds: Mapping[Point, Build],
) -> dict[Point, Build]:
    """Build the configs that could show a value to work, or a knob to be read, only with others.

    Such a value is paired with each other move. Knobs with failing values are also moved all at
    once, since a layout may need both its warps and its tile.
    """
    start = domain.start
    singles = [(axis, point) for axis in moves for point in moves[axis] if point != start]
    failing = [(axis, point) for axis, point in singles if _is_broken(builds.get(point))]
    unread = [move for move in singles if not _is_read(move[0], start, moves[move[0]], builds)]
    points = [
        Point({**point, other: partner[other]})
        for (axis, point), (other, partner) in itertools.product(failing + unread, singles)
        if other not in (axis, *_LATE_KNOBS)
    ]
    for point in itertools.islice(domain.around(start, [*dict(failing)]), DEFAULT_LIMIT):
        if any(point.data[axis] == move.data[axis] for axis, move in failing):
            points.append(point)
    joint = builder.build(list(domain.allowed(points)))
    mended = filter(None, (_partner(axis, move, joint) for axis, move in failing))
    points = [Point({**point, axis: move[axis]}) for point in mended for axis, move in unread]
    return joint | builder.build(list(domain.allowed(points)))


def _partner(axis: str, move: Point, builds: Mapping[Point, Build]) -> Point | None:
    """Return the first config that works with the value that a move gives its axis."""
    alike = (point for point in builds if point.data[axis] == move.data[axis])
    return next((point for point in alike if not _is_broken(builds[point])), None)


def _knob(axis: str, start: Point, moves: list[Point], builds: Mapping[Point, Build]) -> ProbedKnob:
    if not _is_read(axis, start, moves, builds):
        return ProbedKnob("never read", [start[axis]])
    values, reason = [], ""
    for move in moves:
        if not _is_broken(builds.get(move)):
            values.append(move[axis])
        elif partner := _partner(axis, move, builds):
            values.append(move[axis])
            needs = show(changes(move.data, partner.data))
            reason = f"{show({axis: move.data[axis]})} works with {needs}"
        elif not reason and (failure := builds[move].failure):
            reason = failure.reason
    return ProbedKnob("real" if values[1:] else "pinned", values, reason)


def _is_read(axis: str, start: Point, moves: list[Point], builds: Mapping[Point, Build]) -> bool:
    """Whether setting a knob back to the start's value changes any config, or may do so."""
    code = {point: build.identity for point, build in builds.items()}
    return code[start] is None or any(
        code.get(point) != code.get(Point({**point, axis: start[axis]}))
        for point in (*moves, *builds)
    )


def _is_broken(build: Build | None) -> bool:
    """A config that is too large, or slow to compile, is not: other knobs can shrink it."""
    return bool(build and build.failure and build.failure.status in ("aborted", "compile_error"))


def _probed(point: Point, build: Build) -> ProbedConfig:
    dots = {binary.scaled_dot for binary in build.binaries}
    return ProbedConfig(
        build.candidate.config,
        point,
        status=build.failure.status if build.failure else "ok",
        reason=build.failure.reason if build.failure else "",
        lds_bytes=build.largest("lds_bytes"),
        registers=build.largest("registers"),
        spills=build.largest("spills"),
        matrix_instruction=next(filter(None, build.matrix_instructions), None),
        load_bytes=build.largest("load_bytes"),
        scaled_dot="emulated" if "emulated" in dots else next(filter(None, dots), None),
        sources=build.sources if build.failure is None or build.failure.same_as else (),
    )


@contextmanager
def without_memory() -> Iterator[None]:
    """Run code for a GPU on the meta device. A nested use knows the outer one's values."""
    if any(isinstance(mode, _LazyValues) for mode in _get_current_dispatch_mode_stack()):
        yield
    else:
        with OnMeta(), _LazyValues():
            yield


class OnMeta(TorchFunctionMode):
    """Sends tensors meant for a GPU to the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "meta" if is_gpu else value

        if func is torch.Tensor.cuda:
            return args[0].to("meta")
        kwargs = {name: moved(value) for name, value in (kwargs or {}).items()}
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            # Make it on the CPU first, or its values would be lost.
            return func(*args, **kwargs | {"device": None}).to("meta")
        return func(*map(moved, args), **kwargs)


class _Deferred(NamedTuple):
    """An operation that has run only on the meta device."""

    operator: Any
    arguments: Any
    result: Any


class _LazyValues(TorchDispatchMode):
    """Notes how each meta tensor was made, and computes on the CPU those that the host reads.

    What cannot be computed, such as the output of a kernel, holds zeros: they are safe as indices.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._order = itertools.count()
        self._writers: defaultdict[torch.UntypedStorage, dict[int, _Deferred]] = defaultdict(dict)
        self._cpu_memory: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation spends seconds on importing Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = _views((args, kwargs))
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            has_no_kernel = isinstance(error, NotImplementedError)
            if has_no_kernel and not func._schema.returns:  # Skip it, as a kernel's launch is.
                return None
            needs_values = has_no_kernel or "meta" in str(error).lower()
            if not (needs_values and _storages(arguments) and _is_small(arguments)):
                raise
            return self._run_now(func, args, kwargs)
        if not (Observer.touches_no_data(func) or torch.Tag.inplace_view in func.tags):
            deferred, number = _Deferred(func, arguments, _views(result)), next(self._order)
            for storage in _storages(deferred.result):
                self._writers[storage][number] = deferred
        return result

    def _run_now(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on real values, and put its new tensors back on the meta device."""
        views = _views((args, kwargs))
        self._compute(_storages(views))
        on_cpu = self._on_cpu(views)
        pairs = zip(tree_leaves(on_cpu), tree_leaves((args, kwargs)), strict=True)
        originals = {id(twin): original for twin, original in pairs}

        def placed(tensor: torch.Tensor) -> Any:
            if id(tensor) in originals or str(kwargs.get("device")) == "cpu":
                return originals.get(id(tensor), tensor)
            copy = torch.ops.aten._to_copy.default
            return self.__torch_dispatch__(copy, (), (tensor,), {"device": torch.device("meta")})

        return tree_map_only(torch.Tensor, placed, operator(*on_cpu[0], **on_cpu[1]))

    def _compute(self, storages: list[torch.UntypedStorage]) -> None:
        """Run the deferred operations that these storages depend on, each once and in order."""
        needed: dict[int, _Deferred] = {}
        while storages:
            for number, deferred in self._writers.pop(storages.pop(), {}).items():
                if number not in needed and _is_small(deferred):
                    needed[number] = deferred
                    storages += _storages(deferred)
        for number in sorted(needed):
            operator, (args, kwargs), results = self._on_cpu(needed[number])
            with suppress(RuntimeError):  # The CPU lacks some operators and types.
                made = operator(*args, **kwargs)
                for result, values in zip(tree_leaves(results), tree_leaves(made), strict=True):
                    result.copy_(values)

    def _on_cpu(self, views: Any) -> Any:
        def moved(value: Any) -> Any:
            if not _is_meta(value):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            if (storage := value.untyped_storage()) not in self._cpu_memory:
                zeros = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu")
                self._cpu_memory[storage] = zeros.untyped_storage()
            empty = torch.empty(0, dtype=value.dtype, device="cpu")
            place = value.storage_offset(), value.shape, value.stride()
            return empty.set_(self._cpu_memory[storage], *place)

        return tree_map(moved, views)


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _views(values: Any) -> Any:
    """Replace each meta tensor by a view, which keeps its shape whatever becomes of the tensor."""
    return tree_map_only(_is_meta, torch.Tensor.detach, values)


def _storages(views: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(views) if _is_meta(leaf)]


def _is_small(views: Any) -> bool:
    return all(storage.nbytes() <= MAX_COMPUTED_BYTES for storage in _storages(views))
