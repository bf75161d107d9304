"""What an operation is, and where the bundled ones are found."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from typing import Any, ClassVar

import torch

from autotune import ops
from autotune.backends.timing import Arm
from autotune.checking.closeness import describe, mismatches, tolerance_for
from autotune.errors import one_line

_BY_NAME: dict[str, type["Operation"]] = {}


class Operation(ABC):
    """The inputs of one computation. A subclass in any file of this package is a `KERNEL`."""

    name: ClassVar[str]
    calls_blas: ClassVar[bool] = False
    """Whether its `library` arm goes to hipBLASLt or cuBLAS, rather than to a kernel of torch's."""
    tolerance: ClassVar[float | None] = None
    """In place of the one that the result's dtype suggests."""
    out: torch.Tensor
    """Where the arms may write their result."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _BY_NAME[cls.name] = cls

    from_sizes: ClassVar[Callable[..., Any]]
    """A class method that makes the inputs. Its parameters are a workload's: sizes, `device`..."""

    @abstractmethod
    def arms(self) -> dict[str, Callable[[], object]]:
        """The ways to compute it. `triton` calls tuned kernels, and `library` is the baseline."""

    @abstractmethod
    def reference(self) -> torch.Tensor: ...

    def faults(self, arms: dict[str, Arm]) -> dict[str, str]:
        """Why arms are wrong. What one leaves unwritten stays NaN."""
        expected, faults = self.reference(), {}
        tolerance = self.tolerance or tolerance_for(self.out.dtype, [], ["tf32"])
        for name, arm in arms.items():
            self.out.fill_(float("nan") if self.out.is_floating_point() else -1)
            arm.prepare()
            try:
                result = arm.run()
            except RuntimeError as error:  # As when TunableOp does not know a solution.
                faults[name] = one_line(error)
                continue
            result = self.out if result is None else result
            if not isinstance(result, torch.Tensor) or result.shape != expected.shape:
                faults[name] = f"it returns no tensor of shape {list(expected.shape)}"
            elif (wrong := mismatches(result, expected, tolerance)).any():
                faults[name] = describe(result, expected, wrong)
        return faults


def operations() -> dict[str, type[Operation]]:
    for module in pkgutil.iter_modules(ops.__path__):
        import_module(f"{ops.__name__}.{module.name}")
    return _BY_NAME
