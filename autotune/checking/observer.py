"""Running host code while seeing each of its launches and torch operations."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.backends.triton_api import LAUNCH_RECEIVER, Launch, ThreadOverride
from autotune.checking import mx
from autotune.checking.arguments import tensors_in
from autotune.checking.tensors import allocation_of, bits

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

_EVAL_FRAME = "torch._dynamo.eval_frame"
_RUNS_EAGERLY: ThreadOverride = ThreadOverride(
    lambda: sys.modules[_EVAL_FRAME],
    "_callback_from_stance",
    lambda original: lambda callback: None if _RUNS_EAGERLY.get() else original(callback),
)
"""As `torch.compiler.set_stance("force_eager")`, for one thread. Compiled code would write memory
unseen, and Dynamo would give up for good on a function that it first met under an observer."""


class Observer(TorchDispatchMode):
    """Memory that the observed run did not allocate is the caller's, wherever it is held."""

    def __init__(self, fill: float | None) -> None:
        """Unless `fill` is None, new floating-point memory gets it, and other new memory zeros."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._fill = fill
        self._allocated: set[int] = set()

    def on_launch(self, launch: Launch) -> Any:
        raise NotImplementedError

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        """`given` holds the operator's arguments by name. `run` may be given others."""
        raise NotImplementedError

    def run(self, host_code: Callable[[], Any]) -> Any:
        # On a GPU, a backward pass would launch from another thread, which has no receiver.
        in_this_thread = torch.autograd.set_multithreading_enabled(False)
        eagerly = _RUNS_EAGERLY.set(_EVAL_FRAME in sys.modules or None)
        with in_this_thread, eagerly, LAUNCH_RECEIVER.set(self.on_launch), self:
            return host_code()

    def callers(self, value: Any) -> list[torch.Tensor]:
        """Those of the tensors in a value that are the caller's."""
        return [t for t in tensors_in(value).values() if allocation_of(t) not in self._allocated]

    @staticmethod
    def outputs(operator: Any, given: dict[str, Any]) -> list[Any]:
        """The arguments that an operator writes to."""
        formals = operator._schema.arguments
        return [given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]

    @staticmethod
    def touches_no_data(operator: Any) -> bool:
        return bool(operator.is_view) or operator.overloadpacket.__name__ in _ALLOCATORS

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first operation spends seconds on importing Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if LAUNCH_RECEIVER.get() != self.on_launch:  # It is our own work, or a nested search's.
            return func(*args, **kwargs)
        positional = [formal.name for formal in func._schema.arguments[: len(args)]]
        given = dict(zip(positional, args, strict=True)) | kwargs

        def run(values: Mapping[str, Any] = given) -> Any:
            return func(*map(values.get, positional), **{name: values[name] for name in kwargs})

        name = func.overloadpacket.__name__
        # `torch.tensor` hands its new memory to `lift_fresh`.
        old = {allocation_of(t) for t in tensors_in(given).values() if name != "lift_fresh"}
        result = self.on_operation(func, given, run)
        self._allocated |= {*map(allocation_of, tensors_in(result).values())} - old
        if name in _ALLOCATORS and self._fill is not None:
            _fill(result, self._fill)
        return result


def _fill(tensor: torch.Tensor, value: float) -> None:
    if tensor.dtype in mx.DTYPES:  # All ones are NaN as a scale, and -6 as e2m1, which has no NaN.
        bits(tensor).fill_(-1 if value else 0)
    else:
        tensor.fill_(value if tensor.is_floating_point() else 0)
