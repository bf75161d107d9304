"""Records all that a workload does on the device, so that `diff` can compare it and replay it.

A *step* is one launch or one torch operation. Random draws are *setup*, and so are the torch
operations that both versions apply alike to setup. Every other step is *work*. Only work is timed,
by a replay on one stream, so nothing that the host code caches or overlaps can shorten a time.
"""

import copy
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from autotune.checking.checker import RETURNED, given_tolerance
from autotune.checking.tensors import (
    LiveTensors,
    Observer,
    allocation_of,
    argument_of,
    kernel_access,
    rebased,
    tensor_of,
    tensors_in,
    whole_allocation,
)
from autotune.device.backend import Backend
from autotune.device.triton_api import LAUNCH_RECEIVER, Launch
from autotune.fingerprint import EVERY_FIELD, digest
from autotune.tuning.rehearsal import CALL_WATCHER
from autotune.tuning.tunable import Call, Launcher, Options

_DRAWS = re.compile(r"rand.*|normal|.*_")
"""Of the operators that use a generator, these do nothing but make random numbers."""
_NEVER_SETUP = re.compile(r"(?<!scaled_)mm$|convolution|attention")
"""Our fp8 operations try `_scaled_mm` once while they make their inputs."""
_READS_ONLY_A_SHAPE = re.compile(r"_like$|^new_")
_DELAY_CYCLES = 10**8
"""About 50 ms. A stream that is held up this long is still busy when the workload returns."""

Tensors = Mapping[str, torch.Tensor]
Moves = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""By the address of a recorded operation's result: that result, and a replay's in its place."""


@dataclass
class Stage:
    """What several runs have in common. Addresses move times, so they share their memory too."""

    backend: Backend
    shared: set[str | None] | None = None
    """The lineages that are setup. Until both versions have run, all are."""
    seed: int = 0
    memory: dict[str | None, torch.Tensor] = field(default_factory=dict)
    unread: set[str | None] = field(default_factory=set)
    """The origins of the buffers that both versions write, and neither reads."""

    def after(self, old: "Recording", new: "Recording") -> "Stage":
        """Return the stage for the next runs. If a version would be all setup, only draws are."""
        shared = (old.lineages & new.lineages) - {None}
        if shared in (old.lineages, new.lineages):
            shared = set()
        ours, theirs = ({b.origin for b in run.written if not b.is_read} for run in (old, new))
        return Stage(self.backend, shared, self.seed + 1, self.memory, (ours & theirs) - {None})


@dataclass(eq=False)
class Buffer:
    """One allocation. It is kept alive only from the time that work first touches it."""

    layout: tuple[Any, ...]
    lineage: str | None
    """A digest of the torch operations that gave it its values. None if work took part."""
    origin: str | None = None
    """The lineage with which setup allocated it."""
    is_random: bool = False
    name: str = ""
    tolerance: float | None = None
    is_read: bool = False
    is_used_up: bool = False
    """Whether it is scratch space, or a later step made something else of its last values."""
    is_output: bool = False
    """Whether a kernel or a tuned call wrote it for the workload."""
    outputs: list["Buffer"] = field(default_factory=list)
    """The outputs from which torch operations computed it."""
    tensor: Any = None
    before: Any = None
    """Its bytes before any work, or None if work made it."""
    after: Any = None

    @property
    def is_changed(self) -> bool:
        return self.after is not self.before

    @property
    def values(self) -> torch.Tensor:
        return self.within(self.after)

    def within(self, snapshot: torch.Tensor) -> torch.Tensor:
        return rebased(self.tensor, whole_allocation(self.tensor), snapshot)


class Recording(Observer):
    """One run of one version."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(fill=math.nan)
        self._stage, self._live = stage, LiveTensors()
        self._buffers = WeakKeyDictionary[torch.UntypedStorage, Buffer]()
        self._seen, self._open_calls = Counter[str](), 0
        self._device = torch.get_device_module(stage.backend.device)
        self._own_stream, self.other_streams = self._device.current_stream(), set[Any]()
        self.lineages: set[str | None] = set()
        self.steps: list[tuple[Callable[[Any], Any], Any, Tensors]] = []
        """For each step of work: a function that repeats it, its arguments, and what it made."""
        self.arguments: list[Any] = []
        self.touched: list[Buffer] = []
        self.written: list[Buffer] = []

    def on_launch(self, launch: Launch) -> Any:
        arguments, kernel, grid = launch.arguments, launch.kernel, launch.extent
        if access := kernel_access(kernel, arguments):
            reads, writes = (_tensors({n: arguments[n] for n in sorted(names)}) for names in access)
        else:
            reads = writes = _tensors(arguments | self._live.addressed_by(arguments))
        self.lineages.add(None)
        given = launch.args, launch.kwargs
        return self._work(lambda both: Launch(kernel, grid, *both).run(), given, reads, writes)

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        name, shared = operator.overloadpacket.__name__, self._stage.shared
        if self.touches_no_data(operator) and not operator.is_view:
            return self._made_by_setup(made := run(), repr(_geometry(made)))
        is_view = operator.is_view and not torch.is_inference_mode_enabled()  # There `to` may copy.
        if is_view or name == "record_stream" or torch.Tag.inplace_view in operator.tags:
            return run()
        reads = {} if _READS_ONLY_A_SHAPE.search(name) else _tensors(given)
        writes = _tensors({name: self.outputs(operator, given)})
        sources, targets = ([*map(self._buffer, each.values())] for each in (reads, writes))
        if is_seeded := torch.Tag.nondeterministic_seeded in operator.tags:
            self._reseed(given)
        if self._open_calls or any(buffer.tensor is not None for buffer in targets):
            lineage, is_draw = None, False
        else:
            is_draw = is_seeded and bool(_DRAWS.fullmatch(name))
            is_plain = all(buffer.lineage for buffer in sources) and not _NEVER_SETUP.search(name)
            inputs = [buffer.lineage for buffer in sources if not is_draw]
            settings = _each_tensor(given | {"generator": None}, _geometry)
            lineage = self._nth([name, inputs, settings]) if is_draw or is_plain else None
        if not is_draw:
            self.lineages.add(lineage)
            if lineage is None or (shared is not None and lineage not in shared):
                return self._work(run, given, reads, writes, name)
        is_random = is_draw or any(buffer.is_random for buffer in sources)
        for buffer in sources:
            buffer.is_read = True
        for buffer in targets:
            buffer.lineage, buffer.is_random = lineage, is_random
        return _each_tensor(run(), partial(self._made_by_setup, by=lineage, is_random=is_random))

    def on_call(self, options: Options, call: Call, launch: Launcher, *given: Any) -> Any:
        """Make a tuned call. Whatever it writes besides its checked outputs is scratch space."""
        if LAUNCH_RECEIVER.get() != self.on_launch:
            return launch(*given)
        with LAUNCH_RECEIVER.set(None):  # An extension may write these, unseen.
            paths = {self._touch(t, path): path for path, t in _tensors(call.tensors).items()}
        first = len(self.written)
        self._open_calls += 1
        returned = launch(*given)
        self._open_calls -= 1
        paths |= {self._buffer(t): path for path, t in _tensors({RETURNED: returned}).items()}
        for buffer in self.written[first:]:
            path = paths.get(buffer, "")
            is_checked = options.check is True or argument_of(path) in (options.check or ())
            buffer.is_output, buffer.name = bool(path) and is_checked, path
            buffer.tolerance = given_tolerance(options.tolerance, path)
            # A vote judges every output, and a reference may leave some out.
            buffer.is_used_up &= options.reference is not None
            buffer.is_used_up |= not buffer.is_output
        return returned

    def take(self, host_code: Callable[[], Any]) -> "Recording":
        """Run a workload. Its `results` are what it returns, or writes and makes no more use of."""
        (context := copy_context()).run(CALL_WATCHER.set, self.on_call)
        returned = context.run(self.run, host_code)
        self._stage.backend.fatal_error()  # This waits for the workload's own stream alone.
        self.is_unfinished = not all(stream.query() for stream in self.other_streams)
        self._device.synchronize()
        named = returned.values() if isinstance(returned, dict) else [returned]
        views = _tensors({RETURNED: None if any(map(callable, named)) else returned})  # No rivals.
        owners = {name: self._touch(view, name) for name, view in views.items()}
        for buffer in self.touched:
            memory, before = whole_allocation(buffer.tensor), buffer.before
            buffer.after = before if before is not None and memory.equal(before) else memory.clone()
        for buffer in owners.values():
            buffer.is_read, buffer.is_used_up = buffer.is_read or buffer not in self.written, True
        self.returned = [replace(owners[at], name=at, tensor=views[at].detach()) for at in views]
        self.results = self.returned + [
            b for b in self.touched if b.is_changed and not b.is_used_up
        ]
        return self

    def restore(self) -> None:
        for buffer in self.touched:
            if buffer.before is not None:
                whole_allocation(buffer.tensor).copy_(buffer.before)

    @torch.inference_mode()
    def replay(self) -> Moves:
        """Do the work again on the current stream, with none of the workload's host code."""
        moves: Moves = {}
        for repeat, given, made in self.steps:
            result = repeat(moved(given, moves))
            again = _tensors({"": result}) if made else {}
            moves |= {allocation_of(made[path]): (made[path], again[path]) for path in made}
        return moves

    def _work(
        self, run: Callable[[Any], Any], given: Any, reads: Tensors, writes: Tensors, name: str = ""
    ) -> Any:
        sources = [self._touch(tensor, path) for path, tensor in reads.items()]
        targets = [self._touch(tensor, path) for path, tensor in writes.items()]
        if (stream := self._device.current_stream()) != self._own_stream:
            self.other_streams.add(stream)
            if self._device is torch.cuda:
                torch.cuda._sleep(_DELAY_CYCLES)
        kept = _each_tensor(given, torch.Tensor.detach)  # The host code may yet reshape its own.
        results = _tensors({"": (result := run(given))}).items()
        made = {at: t.detach() for at, t in results if t.untyped_storage() not in self._buffers}
        self.steps.append((run, kept, made))
        self.arguments.append(_each_tensor(given, _geometry))
        for tensor in made.values():
            self.touched.append(buffer := self._buffer(tensor))
            buffer.tensor, buffer.name = tensor, name
            targets.append(buffer)
        tolerance = max(filter(None, (buffer.tolerance for buffer in sources)), default=None)
        outputs = [each for b in sources for each in ([b] if b.is_output else b.outputs)]
        is_reported = name == "_local_scalar_dense"  # As in a print of the largest error.
        for buffer in sources:
            buffer.is_read = True
            buffer.is_used_up |= bool(targets) or is_reported
        for buffer in outputs if is_reported else ():
            buffer.is_used_up = False
        for buffer in targets:
            # Beside its result, an operator may give statistics for its own backward pass.
            shape, first = buffer.tensor.shape, targets[0].tensor.shape
            buffer.is_used_up = bool(made) and (len(shape), shape[-1:]) != (len(first), first[-1:])
            buffer.lineage, buffer.tolerance = None, tolerance
            buffer.is_output |= not name
            buffer.outputs = [] if buffer.is_output else [*dict.fromkeys(outputs)]
        self.written += targets
        return result

    def _touch(self, tensor: torch.Tensor, name: str) -> Buffer:
        if (buffer := self._buffer(tensor)).tensor is None:
            (dtype, _, *place), memory = buffer.layout, whole_allocation(tensor)
            buffer.tensor = own = memory.new_empty(0, dtype=dtype)
            own.set_(memory.untyped_storage(), *place)
            if buffer.origin in self._stage.unread and own.is_floating_point() and own.itemsize > 1:
                # It may hold the right answer already. Kernels rely on callers for 0 and infinity.
                own.masked_fill_((own != 0) & own.isfinite(), torch.nan)
            buffer.name, buffer.before = name, memory.clone()
            self._stage.memory[buffer.origin] = memory
            self.touched.append(buffer)
        return buffer

    def _made_by_setup(self, tensor: torch.Tensor, by: str | None, is_random: bool = False) -> Any:
        """Note a new allocation, and move it to the memory that earlier runs had for it."""
        if _tensors({"": tensor}) and tensor.untyped_storage() not in self._buffers:
            origin, memory = self._nth([by, tensor.shape]), whole_allocation(tensor)
            if (earlier := self._stage.memory.get(origin)) is not None:
                tensor = rebased(tensor, memory, earlier.copy_(memory))
            buffer = self._buffer(tensor)
            buffer.lineage, buffer.origin, buffer.is_random = origin, origin, is_random
        return tensor

    def _buffer(self, tensor: torch.Tensor) -> Buffer:
        layout, is_on_host = _geometry(tensor), tensor.device.type != self._stage.backend.device
        unseen = Buffer(layout, lineage=repr(layout) if is_on_host else None)
        return self._buffers.setdefault(tensor.untyped_storage(), unseen)

    def _nth(self, description: object) -> str:
        """Return a digest that tells this description from its earlier occurrences."""
        self._seen[text := repr(description)] += 1
        return digest([text, self._seen[text]])

    def _reseed(self, given: Mapping[str, Any]) -> None:
        """Seed a draw by its size, so that other draws, and their order, do not change it."""
        size = given.get("size") or getattr(given.get("self"), "shape", ())
        seed = int(self._nth([self._stage.seed, math.prod(size)])[:8], 16)
        for generator in [given.get("generator"), *self._stage.backend.generators()]:
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)


def moved(value: Any, moves: Moves) -> Any:
    """Give a value the results of a replay's operations, in place of the recorded ones."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        pair = moves.get(allocation_of(tensor))
        return rebased(tensor, *pair) if pair else tensor

    return _each_tensor(value, move) if moves else value


def _each_tensor(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _each_tensor(item, change) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(_each_tensor(item, change) for item in value)
    if (tensor := tensor_of(value)) is None or tensor is value:
        return value if tensor is None else change(tensor)
    descriptor = copy.copy(value)
    descriptor.base = change(tensor)
    return descriptor


def _tensors(named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    found = (pair for name in named for pair in tensors_in(named[name], name, EVERY_FIELD).items())
    return {path: tensor for path, tensor in found if tensor.numel() and not tensor.is_meta}


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.storage_offset(), tensor.shape, tensor.stride()
