"""A workload: a function that makes inputs for a shape and calls tuned kernels on them."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autotune.errors import AutotuneError, InputError, one_line, unknown, warn
from autotune.inputs.shape import Shape
from autotune.runtime.subject import Call, Candidate
from autotune.runtime.tuned import Interceptor, calls_intercepted
from autotune.runtime.tuner import Tuner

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
    function: Callable[..., object]
    settings: dict[str, Any]
    """Arguments that serve the shapes which give none of their own, such as `dtype`."""
    overrides: dict[str, Any]
    """Decorator arguments to replace in the kernels that it calls, such as `space`."""
    _tuners: dict[Tuner, Tuner] = field(default_factory=dict)

    def arguments(self, shape: Shape, device: str) -> dict[str, Any]:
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

    def run(self, shape: Shape, device: str, interceptor: Interceptor) -> object:
        """Call the function, with its tuned calls going to `interceptor`."""
        arguments = self.arguments(shape, device)
        calls = 0

        def intercept(tuner: Tuner, call: Call) -> Candidate | None:
            nonlocal calls
            calls += 1
            return interceptor(self._overridden(tuner), call)

        placement = _WithoutMemory() if device == "meta" else nullcontext()
        with _users_code(self.name), calls_intercepted(intercept), placement:
            returned = self.function(**arguments)
        if not calls:
            raise InputError(f"{self.name} called nothing that is decorated with @autotune")
        return returned

    def _overridden(self, tuner: Tuner) -> Tuner:
        if not self.overrides:
            return tuner
        if tuner not in self._tuners:
            changes: dict[str, Any] = self.overrides | (
                {"configs": ()} if "space" in self.overrides else {}
            )
            self._tuners[tuner] = Tuner(tuner.subject, replace(tuner.options, **changes))
        return self._tuners[tuner]


def load_workload(
    name: str, dtype: str | None = None, layout: str | None = None, **overrides: Any
) -> Workload:
    """A bundled kernel by name, or `FILE.py:FUNCTION`."""
    settings = {"dtype": None if dtype is None else _dtype(dtype), "layout": layout}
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
        from autotune.kernels.workloads import WORKLOADS

        if name not in WORKLOADS:
            raise InputError(unknown("kernel", name, [*WORKLOADS, "FILE.py:FUNCTION"]))
        return WORKLOADS[name]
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


class _WithoutMemory(TorchFunctionMode):
    """Sends tensors meant for a GPU to the meta device, so a workload can be probed anywhere."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "meta" if is_gpu else value

        if func is torch.Tensor.cuda:
            return args[0].to("meta")
        return func(*map(moved, args), **{k: moved(v) for k, v in (kwargs or {}).items()})
