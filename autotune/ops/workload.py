"""A workload: a function that makes inputs for a shape and calls tuned kernels on them."""

import importlib.util
import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autotune.checking.observer import seeded
from autotune.device.backend import Backend
from autotune.errors import AutotuneError, InputError, one_line, unknown, warn
from autotune.inputs.shape import Shape
from autotune.ops.operation import Operation, operations
from autotune.runtime.lookup import start_that_fits
from autotune.runtime.patch import is_patched, patch_this_process
from autotune.space.values import Point
from autotune.tuning.call import BoundCall, bind
from autotune.tuning.dry_run import Interceptor, calls_intercepted
from autotune.tuning.probe import without_memory
from autotune.tuning.tunable import Call, Candidate, Tunable

Chooser = Callable[[BoundCall], Point | None]
"""Gives the config to launch for a tuned call, or None to skip the call."""

DTYPES = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "float32": torch.float32,
}


@dataclass
class Workload:
    name: str
    function: Callable[..., Any]
    """A user's, or an operation's `from_sizes`."""
    settings: dict[str, Any]
    """Arguments that serve the shapes which give none of their own, such as `dtype`."""
    overrides: dict[str, Any]
    """Decorator arguments to replace in the kernels that it calls, such as `space`."""

    def arguments(self, shape: Shape, device: str = "cuda") -> dict[str, Any]:
        """The function's arguments for a shape, whose sizes may be named in any letter case."""
        parameters = inspect.signature(self.function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        by_lowercase = {name.lower(): name for name in parameters}
        listed = {
            name: _dtype(str(value)) if name == "dtype" else value
            for name, value in shape.settings.items()
            if takes_any or name in by_lowercase
        }
        for name in shape.settings.keys() - listed.keys():
            warn(f"{self.name} takes no {name}, so the shapes' {name} is ignored")
        arguments: dict[str, Any] = {"device": device} if "device" in parameters else {}
        for given, value in (shape.sizes | self.settings | listed).items():
            name = given if given in parameters else by_lowercase.get(given.lower(), given)
            if name not in parameters and not takes_any:
                raise InputError(f"{self.name}: {unknown('argument', given, parameters)}")
            arguments[name] = value
        try:
            inspect.signature(self.function).bind(**arguments)
        except TypeError as error:
            raise InputError(f"{self.name} cannot take shape {shape}: {error}") from None
        return arguments

    def run(self, shape: Shape, backend: Backend, choose: Chooser) -> object:
        """Make a shape's inputs and call the kernels. Returns the library's call, if it has one."""
        arguments = self.arguments(shape, backend.device)

        def make_and_call() -> object:
            with seeded(backend.generators()):  # Two versions of a workload get the same inputs.
                if isinstance(made := self.function(**arguments), Operation):
                    (arms := made.arms())["triton"]()
                    return arms.get("library")
            return made

        return self.call(make_and_call, backend, choose)

    def call(self, host_code: Callable[[], object], backend: Backend, choose: Chooser) -> object:
        """Kernels under Triton's own tuner are chosen for if Triton is patched.

        So they are if the code calls none of ours, which takes a first run to tell. Beside ours,
        they may only make the inputs.
        """
        takes_adopted, calls = is_patched(), Counter[str]()

        def intercept(tunable: Tunable, call: Call) -> Candidate | None:
            if tunable.is_adopted and not takes_adopted:
                calls["untuned"] += 1
                return (bound := bind(tunable, call, backend)).candidate(start_that_fits(bound))
            calls["tuned"] += 1
            patch.close()  # Triton's tuner is left alone within our kernels' references and trials.
            if self.overrides:
                no_list = {"configs": ()} if "space" in self.overrides else {}
                tunable = tunable.with_options(**self.overrides, **no_list)
            point = choose(bound := bind(tunable, call, backend))
            return None if point is None else bound.candidate(point)

        with patch_this_process() as patch:
            with backend.selected(), _users_code(self.name), _intercepted(intercept, backend):
                returned = host_code()
            if calls["untuned"] and not calls["tuned"]:
                return self.call(host_code, backend, choose)  # Now with Triton patched.
        if not calls:
            raise InputError(f"{self.name} called nothing that is decorated with @autotune")
        return returned


@contextmanager
def _intercepted(interceptor: Interceptor, backend: Backend) -> Iterator[None]:
    placement = without_memory() if backend.device == "meta" else nullcontext()
    # On a GPU, a backward pass would run in another thread, which has no interceptor.
    in_this_thread = torch.autograd.set_multithreading_enabled(False)
    with in_this_thread, calls_intercepted(interceptor), placement:
        yield


def load_workload(
    name: str, dtype: str | None = None, layout: str | None = None, **overrides: Any
) -> Workload:
    """A bundled operation by name, or `FILE.py:FUNCTION`."""
    settings = {"dtype": None if dtype is None else _dtype(dtype), "layout": layout}
    if isinstance(baseline := overrides.get("baseline"), str):
        overrides["baseline"] = _find(baseline)
    return Workload(name, _find(name), _given(settings), _given(overrides))


def _dtype(name: str) -> torch.dtype:
    if (plain := name.lower().removeprefix("torch.")) not in DTYPES:
        raise InputError(unknown("dtype", name, DTYPES))
    return DTYPES[plain]


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _find(name: str) -> Callable[..., object]:
    file, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise InputError(f"name the function to call, as in {name}:FUNCTION")
    if not file:
        if name not in operations():
            raise InputError(unknown("kernel", name, [*operations(), "FILE.py:FUNCTION"]))
        return operations()[name].from_sizes
    members = vars(_import_file(Path(file)))
    functions = {n: member for n, member in members.items() if inspect.isfunction(member)}
    if function not in functions:
        raise InputError(f"{file}: {unknown('function', function, functions)}")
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
    """Keep its prints out of the results, and turn its exceptions into one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except AutotuneError:
        raise
    except Exception as error:
        file = Path(name.rpartition(":")[0] or name).absolute()
        frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == file]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise InputError(f"{name}{line}: {one_line(error)}") from error
