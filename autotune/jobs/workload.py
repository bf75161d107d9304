"""Workloads, and the base of the jobs that run them.

A workload is a function that makes inputs for a shape and calls tuned kernels on them. A job runs
it with those calls intercepted, and decides what happens at each: `tune` searches, `probe` only
takes note of the call, and `record` times every config.
"""

import importlib.util
import inspect
import math
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from autotune.checking.trial_memory import seeded
from autotune.device.backend import Backend, CompileOnly, current_backend
from autotune.errors import AutotuneError, InputError, describe_error, unknown_name, warn
from autotune.inputs.rows import Shape
from autotune.jobs.job import Gpus, Item, Job, TuneOptions, Value
from autotune.ops.operation import Arms, Operation, operations
from autotune.runtime.lookup import Choice, Policy, ProcessCache, start_that_fits
from autotune.runtime.patch import is_patched, patch_this_process
from autotune.runtime.resolve import resolve
from autotune.search.descent import Round
from autotune.space.values import Data, Point, show
from autotune.store.records import now
from autotune.terminal import duration, progress
from autotune.tuning.call import BoundCall, bind
from autotune.tuning.probe import without_memory
from autotune.tuning.rehearsal import calls_intercepted
from autotune.tuning.tunable import Call, Candidate, Tunable

Chooser = Callable[[BoundCall], Point | None]
"""Returns the config to launch for a tuned call, or None to skip the call."""

DTYPES = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "float32": torch.float32,
}
_CODE_PATTERNS = ("*.py", "*.yaml", "*.yml", "*starts.csv")


@dataclass
class WorkloadJob(Job[Item, Value]):
    """A job that runs Triton kernels on torch's GPUs. The defaults suit items that are shapes."""

    kernel: str
    """A bundled kernel, a server, or `FILE.py:FUNCTION`."""
    options: TuneOptions
    began: str = field(default_factory=now, kw_only=True)
    _cached: ProcessCache = field(default_factory=ProcessCache, init=False)

    def __post_init__(self) -> None:
        # The file's folder becomes the job's, which is what a worker elsewhere gets a copy of.
        file, colon, function = self.kernel.rpartition(":")
        if colon:
            self.folder /= Path(file).parent
            self.kernel = f"{Path(file).name}:{function}"

    @property
    def workload_name(self) -> str:
        return str(self.folder / self.kernel) if ":" in self.kernel else self.kernel

    @cached_property
    def workload(self) -> "Workload":
        return Workload(self.workload_name, self.options)

    @cached_property
    def backend(self) -> Backend:
        target = self.options.target
        return current_backend() if target is None else CompileOnly(target)

    def prepare(self) -> None:
        _ = self.workload, self.backend

    def cost(self, item: Item) -> float:
        return math.prod(item.sizes.values()) if isinstance(item, Shape) else 0

    def gpus(self) -> Gpus:
        count = torch.cuda.device_count() if self.options.target is None else 0
        return Gpus(count, is_amd=torch.version.hip is not None)

    def plan(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, Shape):
                self.workload.arguments(item)

    def files(self, item: Item | None) -> Iterable[Path]:
        """List the code and spaces beside the user's file, and in the packages there."""
        folders = [self.folder] if item is None and ":" in self.kernel else []
        for folder in folders:
            folders += [marker.parent for marker in folder.glob("*/__init__.py")]
            yield from (path for pattern in _CODE_PATTERNS for path in folder.glob(pattern))

    def allowed_seconds(self) -> float:
        budget = self.options.budget
        return budget.seconds if budget and budget.seconds else 0

    def winner_for(self, bound: BoundCall) -> Choice:
        """Return a call's stored winner, or tune the call now. A fallback is an error."""
        policy = Policy("tune", self.options.retune, self.options.recompile, show_round)
        choice = resolve(bound, self.store, policy, self._cached)
        if choice.result is None:
            key = show(choice.problem.key)
            raise InputError(f"{key} is not stored, and AUTOTUNE_FROZEN forbids tuning it")
        if choice.was_tuned:
            progress(f"  tried {choice.result.tried} configs in {choice.result.seconds:.1f} s")
        return choice

    def given_for(self, shape: Shape) -> Data:
        """Return all that the workload is told for a shape, in a form that the store can hold."""
        settings = {"dtype": self.options.dtype, "layout": self.options.layout}
        given = {name: value for name, value in settings.items() if value}
        return shape.sizes | given | shape.settings


def show_round(step: Round) -> None:
    if step.adopted and step.best:
        progress(f"  best so far: {duration(step.us)} with {show(step.best)}")


class Workload:
    """A bundled operation's function, or a user's `FILE.py:FUNCTION`."""

    must_tune = True

    def __init__(self, name: str, options: TuneOptions) -> None:
        dtype = None if options.dtype is None else _dtype_named(options.dtype)
        baseline = options.baseline
        self.name = name
        self.settings = _without_none(dtype=dtype, layout=options.layout)
        """The function's arguments for the shapes that do not give their own."""
        self._overrides = _without_none(
            space=options.space,
            configs=None if options.space is None else (),
            budget=options.budget,
            isolate=options.isolate,
            baseline=_find_function(baseline) if isinstance(baseline, str) else baseline,
        )
        """These replace the decorator's arguments in each kernel that the function calls."""
        self.function = _find_function(name)

    def arguments(self, shape: Shape, device: str = "cuda") -> dict[str, Any]:
        """Return the function's arguments for a shape, whose sizes may be in any letter case."""
        signature = inspect.signature(self.function)
        parameters = signature.parameters
        takes_any = any(spec.kind is spec.VAR_KEYWORD for spec in parameters.values())
        by_lowercase = {name.lower(): name for name in parameters}
        values: dict[str, Any] = shape.sizes | self.settings
        for name, value in shape.settings.items():
            if takes_any or name in by_lowercase:
                values[name] = _dtype_named(str(value)) if name == "dtype" else value
            else:
                warn(f"{self.name} takes no {name}, so the shapes' {name} is ignored")
        arguments: dict[str, Any] = {"device": device} if "device" in parameters else {}
        for given in values:
            name = given if given in parameters else by_lowercase.get(given.lower(), given)
            if name not in parameters and not takes_any:
                raise InputError(f"{self.name}: {unknown_name('argument', given, parameters)}")
            arguments[name] = values[given]
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise InputError(f"{self.name} cannot take shape {shape}: {error}") from None
        return arguments

    def run(self, shape: Shape, backend: Backend, choose: Chooser) -> Arms:
        """Make a shape's inputs and call the kernels. Return their rivals' calls, by name."""
        returned = self.result_of(shape, backend, choose)
        named = returned if isinstance(returned, dict) else {"library": returned}
        return {str(name): call for name, call in named.items() if callable(call)}

    def result_of(self, shape: Shape, backend: Backend, choose: Chooser) -> object:
        arguments = self.arguments(shape, backend.device)

        def make_and_call() -> object:
            with seeded(backend.generators()):  # Two versions of a workload get the same inputs.
                returned = self.function(**arguments)
                if isinstance(returned, Operation):
                    returned = dict(returned.arms)
                    returned.pop("triton")()
            return returned

        return self.call(make_and_call, backend, choose)

    def call(self, host_code: Callable[[], object], backend: Backend, choose: Chooser) -> object:
        """Run some host code, and let `choose` pick the config for each of its tuned calls.

        Beside our own kernels, one under `triton.autotune` probably only makes inputs, so it gets
        its start config unless the user has patched Triton. If the code calls only such kernels,
        it is run a second time, and they are tuned.
        """
        tunes_tritons, calls = is_patched(), Counter[str]()

        def intercept(tunable: Tunable, call: Call) -> Candidate | None:
            if tunable.is_adopted and not tunes_tritons:
                calls["untuned"] += 1
                bound = bind(tunable, call, backend)
                return bound.candidate(start_that_fits(bound))
            if not backend.compiles and getattr(tunable.kernel, "is_gluon", bool)():
                raise InputError(
                    f"{tunable.name} is a Gluon kernel, which Triton's interpreter cannot run. "
                    "Unset TRITON_INTERPRET; with no GPU, `autotune probe` compiles it"
                )
            calls["tuned"] += 1
            patch.close()  # Triton's tuner is left alone within our kernels' references and trials.
            if self._overrides:
                tunable = tunable.with_options(**self._overrides)
            point = choose(bound := bind(tunable, call, backend))
            return None if point is None else bound.candidate(point)

        with patch_this_process() as patch:
            with (
                running_on(backend),
                _users_code(self.name),
                # On a GPU, a backward pass would run in another thread, which has no interceptor.
                torch.autograd.set_multithreading_enabled(False),
                calls_intercepted(intercept),
            ):
                returned = host_code()
            if calls["untuned"] and not calls["tuned"]:
                return self.call(host_code, backend, choose)  # `is_patched` is true in here.
        if not calls and self.must_tune:
            raise InputError(f"{self.name} called nothing that is decorated with @autotune")
        return returned


@contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    """Select a backend. If it only compiles, tensors meant for a GPU are made with no memory."""
    with backend.selected(), nullcontext() if backend.runs else without_memory():
        yield


def _dtype_named(name: str) -> torch.dtype:
    if (plain := name.lower().removeprefix("torch.")) not in DTYPES:
        raise InputError(unknown_name("dtype", name, DTYPES))
    return DTYPES[plain]


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _find_function(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise InputError(f"name the function to call, as in {name}:FUNCTION")
    if not file:
        if name not in operations():
            raise InputError(unknown_name("kernel", name, [*operations(), "FILE.py:FUNCTION"]))
        return operations()[name]
    functions = dict(inspect.getmembers(_import_file(Path(file)), inspect.isfunction))
    if function not in functions:
        raise InputError(f"{file}: {unknown_name('function', function, functions)}")
    return functions[function]


def _import_file(path: Path) -> object:
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_workload"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))  # As if it were run as a script.
    with _users_code(str(path)):
        spec.loader.exec_module(module)
    return module


@contextmanager
def _users_code(name: str) -> Iterator[None]:
    """Keep the user's prints out of the results, and turn the user's exceptions into one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except AutotuneError:
        raise
    except Exception as error:
        file = Path(name.rpartition(":")[0] or name).absolute()
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == file]
        where = f"{name}, line {lines[-1]}" if lines else name
        raise InputError(f"{where}: {describe_error(error)}") from error
