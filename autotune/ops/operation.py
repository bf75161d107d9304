"""What an operation is, and the vendor library that it is compared with.

An `Operation` holds the arms that compute one result from the same inputs, and a reference.
`VendorLibrary` is the library as torch calls it: by its own choice of kernel, or with the winner of
a hipBLASLt race deployed through TunableOp.
"""

import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.cuda import tunable

from autotune import ops
from autotune.amd import deployment_files as override
from autotune.amd.deployment_files import TunableOpFile, UnsupportedGemm
from autotune.amd.hipblaslt import BenchProgram, working_bench
from autotune.amd.race import Race, without_stale
from autotune.checking.closeness import describe_mismatches, mismatches, tolerance_for
from autotune.device.timing import Arm
from autotune.errors import describe_error
from autotune.inputs.gemm import Gemm
from autotune.store.store import Store
from autotune.targets import Target

Arms = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Operation:
    arms: Arms
    """The ways to compute it. `triton` calls tuned kernels, and `library` is the baseline."""
    reference: Callable[[], torch.Tensor]
    out: torch.Tensor
    """Where the arms may write their result."""
    tolerance: float | None = None
    """The allowed relative error, if it is not the one that the result's dtype suggests."""

    def faults(self, arms: dict[str, Arm]) -> dict[str, str]:
        """Run each arm, and say why the wrong ones are wrong. An unwritten element is wrong."""
        expected, faults = self.reference(), {}
        tolerance = self.tolerance or tolerance_for(self.out.dtype, [], ["tf32"])
        for name, arm in arms.items():
            self.out.fill_(float("nan") if self.out.is_floating_point() else -1)
            arm.prepare()
            try:
                result = arm.run()
            except RuntimeError as error:  # As when TunableOp does not know a solution.
                faults[name] = describe_error(error)
                continue
            result = self.out if result is None else result
            if not isinstance(result, torch.Tensor) or result.shape != expected.shape:
                faults[name] = f"it returns no tensor of shape {list(expected.shape)}"
            elif (wrong := mismatches(result, expected, tolerance)).any():
                faults[name] = describe_mismatches(result, expected, wrong)
        return faults


def operations() -> dict[str, Callable[..., Operation]]:
    """Gather the `OPERATIONS` of this package's files. Each is a `KERNEL` for every command."""
    found: dict[str, Callable[..., Operation]] = {}
    for module in pkgutil.iter_modules(ops.__path__):
        found |= getattr(import_module(f"{ops.__name__}.{module.name}"), "OPERATIONS", {})
    return found


def forget_deployments() -> None:
    """Let the library pick its own kernels again. Call this before torch touches the GPU."""
    for name in list(os.environ):
        if name.startswith("PYTORCH_TUNABLEOP_") or name == override.OVERRIDE_VARIABLE:
            del os.environ[name]


class VendorLibrary:
    def __init__(self, target: Target, store: Store) -> None:
        self.name = {"amd": "hipBLASLt", "nvidia": "cuBLAS"}.get(target.vendor, "torch on the CPU")
        self._target = target
        self._races = list(store.select(Race).values())
        if target.vendor == "amd":
            torch.backends.cuda.preferred_blas_library("hipblaslt")

    @cached_property
    def _bench(self) -> BenchProgram | None:
        return working_bench(None)

    @contextmanager
    def deployed(self, gemm: Gemm | None) -> Iterator[tuple[Race | None, str | None]]:
        """Hand a GEMM's raced winner to TunableOp. Yield its race, or else why it was not."""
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
        ours = [race for race in races if race.library.cu_count in cu_counts]
        ours = [race for race in ours if not file.mismatch(race.library)]
        if not ours:
            return None, f"it was raced on {races[0].library}, which this torch does not run"
        if not (ours := without_stale(ours, self._bench)):
            return None, "hipBLASLt was rebuilt after its race"
        race = max(ours, key=lambda race: race.date)
        if race.adopted is None:
            return None, f"its race ended in: {race.decision}"
        try:
            row = file.add(race, race.adopted).text
        except UnsupportedGemm as cause:
            return None, str(cause)
        file.save()
        tunable.read_file(str(path))
        loaded: Any = tunable.get_results()
        # Torch keeps the first row that it has read for a signature.
        if row.split(",")[:3] not in [list(result[:3]) for result in loaded]:
            return None, "TunableOp did not take its raced winner"
        return race, None


def use_deployed(is_on: bool) -> None:
    """Switch between the deployed winner and the library's own pick."""
    tunable.enable(is_on)
