"""Adds up the GPU time of each kernel in a process, for `autotune profile`.

Each Python process of the workload loads this file by its path, so it needs only the standard
library. Nothing starts until the process initialises the GPU, so it may fork as freely as before.

A thread then runs torch's profiler, which sees the kernels of all threads and those within graphs.
It does so in short windows, and saves the totals after each. So memory stays bounded, and a process
that is killed loses only its last window. To restart the profiler while another thread is calling
the GPU can crash the process, so a window ends only once the program has been brought to rest.
"""

import _thread
import atexit
import functools
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

WINDOW_SECONDS = 2.0
LONGEST_WAIT_SECONDS = 30.0
"""How long the program waits for the thread, which a hung GPU would hold for ever."""
LONGEST_PAUSE_SECONDS = 2.0
PROBE_SECONDS = 0.01
MOST_VALUES = 8
"""How many values of a constexpr are kept."""


def record(folder: str, when_imported: Callable[[str, Callable[[Any], None]], None]) -> None:
    recorder = _Recorder(folder)
    when_imported("torch.cuda", recorder.watch_gpu)
    when_imported("torch.autograd.profiler", recorder.give_way_to_profiler)
    when_imported("triton.compiler.compiler", recorder.watch_triton)


class _Pause:
    """Holds the main thread between two of its Python statements, by way of a simulated signal."""

    _SIGNAL = signal.SIGRTMAX - 1

    def __init__(self) -> None:
        self._until, self._is_held = 0.0, False
        with suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(self._SIGNAL, self._hold)

    def _hold(self, number: int, frame: object) -> None:
        # It takes no lock, since the code that it interrupts may have that.
        self._is_held = True
        while time.monotonic() < self._until:
            time.sleep(PROBE_SECONDS / 5)
        self._is_held = False

    @contextmanager
    def requested(self) -> Iterator[None]:
        self._until = time.monotonic() + LONGEST_PAUSE_SECONDS
        _thread.interrupt_main(self._SIGNAL)  # type: ignore[arg-type]
        try:
            yield
        finally:
            self._until = 0

    def comes_to_rest(self) -> bool:
        """Wait until no thread uses a CPU. The main one may be idle, or within a long call."""
        chances = 5
        while chances and time.monotonic() < self._until - LONGEST_PAUSE_SECONDS / 2:
            chances -= self._is_held
            before = time.process_time()
            time.sleep(PROBE_SECONDS)
            if time.process_time() - before < PROBE_SECONDS / 4:
                return True
        return False


class _Recorder:
    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, ""
        self._saved: dict[str, Any] = {"times": {}, "triton": {}, "device": "", "gap": ""}
        """What `inputs.profile` reads as a `_Recording`."""
        self._thread: threading.Thread | None = None
        self._pid = self._captures = 0
        self._is_ending, self._is_steady = threading.Event(), threading.Event()
        """The profiler is steady unless one window is giving way to the next."""
        self._is_steady.set()
        self._pause = _Pause()

    def watch_gpu(self, cuda: Any) -> None:
        cuda._lazy_call(self._start)
        _call_first(cuda.CUDAGraph, "capture_begin", self._begin_capture)
        capture_end = cuda.CUDAGraph.capture_end

        def end_capture(graph: Any) -> None:
            try:
                capture_end(graph)
            finally:
                self._captures -= 1

        cuda.CUDAGraph.capture_end = end_capture

    def _begin_capture(self, *_: object) -> None:
        self._captures += 1  # No window ends until the capture does: waiting would break it.
        self._is_steady.wait(LONGEST_WAIT_SECONDS)

    def give_way_to_profiler(self, profiler: Any) -> None:
        """A process can have only one profiler, and the program's own comes first."""

        def give_way(*_: object) -> None:
            self._saved["gap"] = "it started torch's profiler itself"
            self._finish()

        _call_first(profiler, "_prepare_profiler", give_way)

    def watch_triton(self, compiler: Any) -> None:
        _call_first(compiler.CompiledKernel, "_init_handles", self._note_loaded)

    def _note_loaded(self, binary: Any) -> None:
        with suppress(AttributeError):  # A binary from a file of IR has no jit function.
            if binary.module is not None:
                return
            parameters = [given for given in binary.src.fn.params if given.is_constexpr]
            blank = {"kind": _kind_of_launch(binary.src.fn), "constexprs": {}}
            constexprs = self._saved["triton"].setdefault(binary.name, blank)["constexprs"]
            for parameter in parameters:
                value = binary.src.constants.get((parameter.num,))
                value = getattr(value, "value", value)  # It may be wrapped as a `tl.constexpr`.
                values = constexprs.setdefault(parameter.name, [])
                # Only integers are kept, since text may be the caller's data.
                if isinstance(value, int) and value not in values and len(values) < MOST_VALUES:
                    values.append(value)

    def _start(self) -> None:
        """This runs within torch's initialisation of the GPU, and must not make that fail."""
        self._pid = os.getpid()
        self._path = os.path.join(self._folder, f"{self._pid}-{time.time_ns()}")
        if self._is_ending.is_set():
            self._save()
            return
        with self._failure_saved():
            self._start_thread()

    @contextmanager
    def _failure_saved(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(f"autotune: the profiler failed: {error}", file=sys.stderr)
            self._saved["gap"] = f"the profiler failed with {type(error).__name__}"
            self._save()
        finally:
            self._is_steady.set()

    def _start_thread(self) -> None:
        autograd = sys.modules["torch"].autograd
        config = autograd.profiler.profile(use_kineto=True).config()
        options = config, {autograd.ProfilerActivity.CUDA}
        autograd._prepare_profiler(*options)  # The first time, torch wants this thread to do it.
        self._thread = threading.Thread(target=self._record, args=options, daemon=True)
        self._is_steady.clear()
        self._thread.start()
        self._is_steady.wait(LONGEST_WAIT_SECONDS)
        atexit.register(self._finish)
        # That is how a fork by `multiprocessing` ends.
        _call_first(os, "_exit", self._finish_regardless)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            with suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGTERM, self._terminate)

    def _record(self, *options: object) -> None:
        autograd = sys.modules["torch"].autograd
        with self._failure_saved():
            autograd._enable_profiler(*options)
            self._is_steady.set()
            while not self._is_ending.wait(WINDOW_SECONDS):
                self._add(self._next_window(options))
            self._wait_for_gpus()
            self._add(self._end_window())

    def _next_window(self, options: tuple[object, ...]) -> Any:
        """Restart the profiler and return what it has seen, or None if that is not safe now."""
        autograd = sys.modules["torch"].autograd
        with self._pause.requested():
            if not self._pause.comes_to_rest():
                return None
            self._is_steady.clear()
            try:
                if self._captures:
                    return None
                self._wait_for_gpus()
                window = self._end_window()
                autograd._prepare_profiler(*options)
                autograd._enable_profiler(*options)
                return window
            finally:
                self._is_steady.set()

    def _end_window(self) -> Any:
        try:
            return sys.modules["torch"].autograd._disable_profiler()
        except RuntimeError:  # Older versions of torch fail an assertion on the odd window.
            self._saved["gap"] = "torch's profiler failed on a few seconds of it"
            return None

    def _wait_for_gpus(self) -> None:
        """The profiler drops the kernels that have not finished when it stops."""
        torch = sys.modules["torch"]
        # Waiting for a GPU that the program does not use would take memory there.
        used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
        for device in [] if self._captures else used:
            with suppress(RuntimeError):  # The program's own fault, which it will also be told of.
                self._saved["device"] = torch.cuda.get_device_name(device)
                torch.cuda.synchronize(device)

    def _add(self, window: Any) -> None:
        on_gpu = sys.modules["torch"].autograd.DeviceType.CUDA
        for event in window.events() if window else ():
            if event.device_type() == on_gpu:
                total = self._saved["times"].setdefault(event.name(), [0, 0.0])
                total[0] += 1
                total[1] += event.duration_ns() / 1000
        self._save()

    def _save(self) -> None:
        with suppress(OSError):  # The folder is gone if this process has outlived `profile`.
            with open(self._path, "w") as file:
                file.write(json.dumps(self._saved))
            os.replace(self._path, f"{self._path}.json")

    def _finish(self, *_: object) -> None:
        if self._pid in (0, os.getpid()):  # A fork has none of its parent's threads.
            self._is_ending.set()
            if self._thread:
                self._thread.join(LONGEST_WAIT_SECONDS)

    def _finish_regardless(self, *_: object) -> None:
        """A fork that a Ctrl-C kept from its `os._exit` would go on to run its parent's code."""
        with suppress(BaseException):
            self._finish()

    def _terminate(self, number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        self._finish()
        os.kill(os.getpid(), number)


def _kind_of_launch(kernel: Any) -> str:
    """Tell by the callers of a Triton kernel's first launch which tuner it has, if any."""
    modules = set()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        # Triton's `Heuristics` shares a module with its tuner.
        if module != "triton.runtime.autotuner" or hasattr(frame.f_locals.get("self"), "configs"):
            modules.add(module)
    if "torch._inductor.runtime.triton_heuristics" in modules:
        return "inductor"
    if modules & {"triton.runtime.autotuner", "autotune.runtime.adopted"}:
        return "triton-tuner"
    if "autotune.runtime.dispatch" in modules and "autotune.runtime.plain" not in modules:
        return "triton-decorated"
    return "gluon-plain" if getattr(kernel, "is_gluon", bool)() else "triton-plain"


def _call_first(owner: object, name: str, first: Callable[..., None]) -> None:
    """Have a library's function call `first` with its positional arguments, before it runs."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first(*args)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)
