"""The vendor library as torch calls it: by its own choice, or with a raced winner deployed.

What an operation is, and where the bundled ones are found.
"""

import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from torch.cuda import tunable

from autotune import ops
from autotune.amd import deployment_files as override
from autotune.amd.deployment_files import TunableOpFile, Unsupported
from autotune.amd.hipblaslt import BenchProgram, working_bench
from autotune.amd.race import Race, without_stale
from autotune.checking.closeness import describe, mismatches, tolerance_for
from autotune.device.timing import Arm
from autotune.errors import one_line
from autotune.inputs.gemm import Gemm
from autotune.store.store import Store
from autotune.targets import Target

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


def forget_deployments() -> None:
    """The default must be the library's own pick. Call this before torch touches the GPU."""
    for name in list(os.environ):
        if name.startswith("PYTORCH_TUNABLEOP_") or name == override.OVERRIDE_VARIABLE:
            del os.environ[name]


class Vendor:
    def __init__(self, target: Target) -> None:
        self.name = {"amd": "hipBLASLt", "nvidia": "cuBLAS"}.get(target.vendor, "torch on the CPU")
        self._target = target
        self._races = list(Store().select(Race).values())
        if target.vendor == "amd":
            torch.backends.cuda.preferred_blas_library("hipblaslt")

    @cached_property
    def _bench(self) -> BenchProgram | None:
        return working_bench(None)

    @contextmanager
    def deployed(self, gemm: Gemm | None) -> Iterator[tuple[Race | None, str | None]]:
        """Hand a GEMM's adopted winner to TunableOp. Yields its race, or why there is none."""
        races = [race for race in self._races if gemm and race.gemm.id == gemm.id]
        if not races or self._target.vendor != "amd":
            yield None, None
            return
        with TemporaryDirectory() as folder:
            try:
                yield self._deploy(races, Path(folder, "results.csv"))
            finally:
                use_deployed(False)

    def _deploy(self, races: list[Race], path: Path) -> tuple[Race | None, str | None]:
        tunable.tuning_enable(False)
        tunable.set_filename(str(path))  # Or torch would read a file in the current folder.
        validators: Any = tunable.get_validators()  # Torch annotates one row, and returns many.
        file = TunableOpFile(path, "", dict(validators))
        cu_counts = (None, self._target.cu_count)
        ours = [
            r for r in races if not file.mismatch(r.library) and r.library.cu_count in cu_counts
        ]
        if not ours:
            return None, f"it was raced on {races[0].library}, which this torch does not run"
        if not (ours := without_stale(ours, self._bench)):
            return None, "hipBLASLt was rebuilt after its race"
        race = max(ours, key=lambda each: each.date)
        if race.adopted is None:
            return None, f"its race ended in: {race.decision}"
        try:
            row = file.add(race, race.adopted).text
        except Unsupported as cause:
            return None, str(cause)
        file.save()
        tunable.read_file(str(path))
        loaded: Any = tunable.get_results()
        # Torch keeps the first row that it has read for a signature.
        if row.split(",")[:3] not in [list(result[:3]) for result in loaded]:
            return None, "TunableOp did not take its raced winner"
        return race, None


def use_deployed(is_on: bool) -> None:
    tunable.enable(is_on)
