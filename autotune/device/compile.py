"""Compiling in parallel into Triton's disk cache, where a later launch finds the binaries.

Pickling jit functions by value, so that a worker needs neither their file nor their module.

That serves notebooks and closures, and it keeps workers from running a user's script again.

What a compile made: its resources, and a digest that is equal for equal machine code.
"""

import ast
import builtins
import functools
import hashlib
import io
import pickle
import re
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Literal, TypeVar

import cloudpickle
import triton

from autotune import settings
from autotune.device import triton_api
from autotune.device.fork_server import COMPILE_SERVER, Ending, Job, Turn, own_environment
from autotune.device.triton_api import Source
from autotune.errors import advise, one_line
from autotune.fingerprint import dotted_names, is_library, scope_of
from autotune.programs import new_lock
from autotune.search.bench import Outcome

_MATRIX = re.compile(
    r"\b(v_(?:mfma|wmma|smfmac)_\w+|(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*)"
)
_LOAD = re.compile(r"\b(?:global|buffer|flat)_load_(\w+)")
_PTX_LOAD = re.compile(r"\bld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_PTX_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global.*\], (\w+)")

_DOT = re.compile(r"\b(?:tt\.dot|ttng\.warp_group_dot|ttng\.tc_gen5_mma)\b")
_SCALED_DOT = re.compile(r"\b(?:tt\.dot|ttng\.tc_gen5_mma)_scaled\b")

Item = TypeVar("Item")
ScaledDot = Literal["native", "emulated"]


@dataclass(frozen=True)
class Binary:
    """Of one that cannot fit the GPU, only `lds_bytes` may be known."""

    lds_bytes: int
    digest: str = ""
    registers: int | None = None
    spills: int | None = None
    matrix_instruction: str | None = None
    load_bytes: int | None = None
    """What a thread fetches with the commonest global load. None where TMA moves the data."""
    scaled_dot: ScaledDot | None = None
    """What became of `tl.dot_scaled`, if the kernel has it."""
    has_dot: bool = False
    warps: int | None = None
    waves_per_simd: int | None = None
    """AMD's compiler's occupancy, which leaves LDS out."""


def summarise(compiled: Any) -> Binary:
    """Read a `CompiledKernel`. It need not be loaded, so no GPU is needed."""
    asm, metadata = compiled.asm, compiled.metadata
    assembly = asm.get("amdgcn") or asm.get("ptx") or ""
    usage = assembly if "hsaco" in asm else _cubin_usage(compiled.kernel)
    stack_bytes = _figure(r"STACK:(\d+)", usage)
    spills = _figure(r"\.vgpr_spill_count:\s*(\d+)", usage)
    launch = [getattr(metadata, name, None) for name in _LAUNCH_SETTINGS]
    return Binary(
        digest=hashlib.sha256(
            _loaded_sections(compiled.kernel) + repr(launch).encode()
        ).hexdigest(),
        lds_bytes=metadata.shared,
        registers=_figure(r"(?:\.vgpr_count|REG):\s*(\d+)", usage),
        spills=spills if stack_bytes is None else stack_bytes // 4,
        matrix_instruction=_commonest(_MATRIX.findall(assembly)),
        load_bytes=_commonest(_load_widths(assembly)),
        scaled_dot=_scaled_dot(asm.get("ttir", ""), asm.get("ttgir", "")),
        has_dot=bool(_DOT.search(asm.get("ttir", ""))),
        warps=metadata.num_warps,
        waves_per_simd=_figure(r"; Occupancy: (\d+)", assembly),
    )


def _scaled_dot(written: str, lowered: str) -> ScaledDot | None:
    """Where no instruction fits, Triton silently widens the operands and uses a plain dot."""
    if not _SCALED_DOT.search(written):
        return None
    has_new_dot = _DOT.search(lowered) and not _DOT.search(written)
    return "emulated" if has_new_dot or not _SCALED_DOT.search(lowered) else "native"


_LAUNCH_SETTINGS = ("shared", "num_warps", "num_ctas", "launch_cooperative_grid", "launch_pdl")


def _commonest(items: list[Item]) -> Item | None:
    return next((item for item, _ in Counter(items).most_common(1)), None)


def _load_widths(assembly: str) -> list[int]:
    if "cp.async.bulk.tensor" in assembly:  # The few other loads would mislead.
        return []
    return [
        *map(_load_width, _LOAD.findall(assembly)),
        *(int(count or 1) * int(bits) // 8 for count, bits in _PTX_LOAD.findall(assembly)),
        *(int(size, 0) for size in _PTX_COPY.findall(assembly)),
    ]


def _load_width(kind: str) -> int:
    """From the end of a load's name: `dwordx4` or `ushort` on CDNA, `b128` or `u16` on RDNA."""
    if words := re.search(r"dword(?:x(\d))?", kind):
        return 4 * int(words[1] or 1)
    if bits := re.search(r"[biu](\d+)", kind):
        return int(bits[1]) // 8
    return 1 if "byte" in kind else 2


def _figure(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    return int(match[1]) if match else None


def _cubin_usage(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file, suppress(OSError, RuntimeError):
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return ""


def _loaded_sections(elf: bytes) -> bytes:
    """Code and constants, without debug lines. On AMD the constants hold `waves_per_eu`."""
    program_bits, allocated = 1, 2
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, entries = struct.unpack_from("<HH", elf, 0x3A)
    sections = (
        struct.unpack_from("<4xIQ8xQQ", elf, table + i * entry_size) for i in range(entries)
    )
    return b"".join(
        elf[offset : offset + size]
        for kind, flags, offset, size in sections
        if kind == program_bits and flags & allocated
    )


def dumps(value: object, persistent_id: Callable[[object], object] | None = None) -> bytes:
    """Pickle a value that may hold jit functions. Plain `pickle.loads` reads it back."""
    buffer = io.BytesIO()
    _Pickler(buffer, persistent_id).dump(value)
    return buffer.getvalue()


class _PartialModule(dict[str, Any]):
    """The members of a user's module that a kernel names. Importing the rest could load torch."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleType, (self.name,), dict(self)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, identify: Callable[[object], object] | None) -> None:
        self._identify = identify
        super().__init__(file)

    def persistent_id(self, value: object) -> object:
        return self._identify(value) if self._identify else None

    def reducer_override(self, value: Any) -> Any:
        if not triton_api.is_jit(value):
            return super().reducer_override(value)
        function = value.fn
        home = sys.modules.get(function.__module__)
        if is_library(function.__module__) and getattr(home, function.__name__, None) is value:
            return getattr, (home, function.__name__)
        definition = (function.__code__, function.__defaults__, function.__kwdefaults__)
        state = (triton_api.portable_state(value), _names_used(value), *definition)
        # The state is set once the object exists, so kernels may call each other in a cycle.
        return object.__new__, (type(value),), state, None, None, _rebuild


@functools.lru_cache(maxsize=1024)
def _paths_in(source: str) -> tuple[tuple[str, ...], ...]:
    return tuple(dict.fromkeys(dotted_names(ast.parse(source))))


def _names_used(kernel: Any) -> dict[str, Any]:
    scope = scope_of(kernel.fn)
    local = {*kernel.fn.__code__.co_varnames}
    used: dict[str, Any] = {"__name__": kernel.fn.__module__}
    for path in _paths_in(kernel.src):
        source, copy = scope, used
        for name in path:
            if name not in source:
                break
            value = source[name]
            if not isinstance(value, ModuleType) or is_library(value.__name__):
                # A parameter may share its name with a global tensor, which must stay behind.
                if copy is not used or name not in local or type(value).__name__ == "constexpr":
                    copy[name] = value
                break
            source, copy = vars(value), copy.setdefault(name, _PartialModule(value.__name__))
    return used


def _rebuild(kernel: Any, state: tuple[dict[str, Any], dict[str, Any], CodeType, Any, Any]) -> None:
    fields, names, code, defaults, keyword_defaults = state
    closure = tuple(CellType(names.get(name)) for name in code.co_freevars)
    function = FunctionType(code, names | {"__builtins__": builtins}, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    function.__qualname__ = fields["__qualname__"]
    triton_api.restore_state(kernel, fields, function)


class CompilePool:
    def __init__(self) -> None:
        self.compiled: dict[Hashable, Binary | Outcome] = {}
        """By source id. A process compiles a source once, whether that works or fails."""
        self._server = COMPILE_SERVER
        self._unpicklable: set[Hashable] = set()
        self._retried: set[Hashable] = set()
        self._lock = new_lock()

    def start(self) -> None:
        """Let the server start up while the caller has other things to do."""
        with self._lock:
            self._server.connection()

    def compile(
        self,
        sources: Iterable[Source],
        lds_bytes: int,
        is_enough: Callable[[], bool] = lambda: False,
        recompile: bool = False,
    ) -> None:
        """Compile sources in their order, until that `is_enough` or none is left.

        What is under way by then goes on in the background, for a later call to collect.
        """
        wanted = {source.id: source for source in sources}
        environment = own_environment() | ({"TRITON_ALWAYS_COMPILE": "1"} if recompile else {})
        with self._lock:
            if not (self._server.is_running or recompile):
                self._load_cached(wanted.values())
            while todo := [each for key, each in wanted.items() if key not in self.compiled]:
                self._collect(0)
                self._submit(todo, lds_bytes, environment)
                if is_enough():
                    break
                if local := next((each for each in todo if each.id in self._unpicklable), None):
                    advise(
                        f"{local.kernel.__name__} uses something that cannot be sent to a worker, "
                        "so it is compiled in this process, one config at a time and with no "
                        "protection from crashes"
                    )
                    self.compiled[local.id] = _compile(local)
                    continue
                # Fill Triton's caches here while waiting: loading the binaries needs them too.
                with suppress(Exception):
                    triton_api.prepare_to_compile(todo[0].target)
                self._collect(0.1)

    def cancel(self) -> None:
        """End all that is under way."""
        with self._lock:
            for key in list(self._server.pending):
                self._server.cancel(key)

    def _load_cached(self, sources: Iterable[Source]) -> None:
        """So that a process whose kernels are all compiled never starts the server."""
        with suppress(Exception):  # A worker will say what is wrong.
            for source in (source for source in sources if source.id not in self.compiled):
                if (cached := source.compile(only_if_cached=True)) is None:
                    return
                self.compiled[source.id] = summarise(cached)

    def _submit(self, todo: list[Source], lds_bytes: int, environment: dict[str, str]) -> None:
        server, shared = self._server, settings.shared_workers()
        workers = min(shared, settings.MOST_WORKERS) if shared else settings.workers()
        limits = (settings.compile_seconds(), settings.compile_gigabytes(), workers)
        for source in todo:
            # A short queue keeps the workers busy, and does not hold up what is wanted next.
            if len(server.pending) >= 1.5 * workers:
                return
            known = (self.compiled, self._unpicklable, server.pending, server.endings)
            if any(source.id in each for each in known):
                continue
            try:
                call = partial(_compile_pickled, dumps(source), source.target, lds_bytes)
            except Exception:
                self._unpicklable.add(source.id)
                continue
            prepare = partial(triton_api.prepare_to_compile, source.target)
            # A rank that waits for another's compile then finds it in Triton's cache.
            turn = Turn(shared, str(source.id)) if shared else None
            server.submit(source.id, Job(call, prepare, *limits, environment, turn=turn))

    def _collect(self, seconds: float) -> None:
        self._server.collect(0 if self._server.endings else seconds)
        while self._server.endings:
            key, ending = self._server.endings.popitem()
            if ending.how in ("killed", "out of time") and key not in self._retried:
                self._retried.add(key)  # It may have been chance.
            elif ending.how == "returned" and ending.value is None:
                self._unpicklable.add(key)
            else:
                self.compiled[key] = _result_of(ending)


def _result_of(ending: Ending) -> Binary | Outcome:
    if ending.how == "out of time":
        limit = f"{settings.compile_seconds():g} s (AUTOTUNE_COMPILE_SECONDS)"
        return Outcome("timeout", f"the compile took more than {limit}")
    if ending.how == "out of memory":
        limit = f"{settings.compile_gigabytes():g} GB of memory (AUTOTUNE_COMPILE_GB)"
        return Outcome("aborted", f"the compile took more than {limit}")
    made: Binary | Outcome = ending.value or Outcome("aborted", ending.cause)
    if isinstance(made, Outcome) and made.status == "compile_error" and ending.cause:
        # MLIR says only that a pass failed; it prints why.
        return replace(made, reason=f"{made.reason} ({ending.cause})")
    return made


def _compile_pickled(source: bytes, target: object, lds_bytes: int) -> Binary | Outcome | None:
    """In a worker. None means that the kernel could not be rebuilt there."""
    triton_api.become_compile_worker(target, lds_bytes)
    with suppress(Exception):
        return _compile(pickle.loads(source))
    return None


def _compile(source: Source) -> Binary | Outcome:
    try:
        return summarise(source.compile())
    except triton_api.TooLarge as error:
        return Binary(lds_bytes=error.args[0])
    except Exception as error:
        return Outcome("compile_error", one_line(error))


POOL = CompilePool()
