"""aiter's Triton GEMMs in 16 bits, block-scaled fp8 and MXFP4: their files and their adapter.

Each GEMM has a family of files within aiter's `configs` folder: a default, and one file for each
tuned shape, which replaces the default whole. A family lies either in `gemm/`, with the
architecture in each name, or in a folder of its own.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import ClassVar
from unittest import mock

from autotune.errors import InputError, warn
from autotune.servers.server import ANY_DEVICE, Adapter, Deployment, Server, TunedFile
from autotune.space.size_table import Bounds, SizeTable
from autotune.space.values import Data
from autotune.targets import Target

_FAMILIES = {"gemm": "GEMM-A16W16", "block_fp8": "GEMM-A8W8_BLOCKSCALE", "mxfp4": "GEMM-AFP4WFP4"}
_ARCHS = {r"MI3[02]\d|gfx942": "gfx942", r"MI35\d|gfx950": "gfx950", ANY_DEVICE: "<arch>"}
_LOOKUP = ".ops.triton.utils.gemm_config_utils"


def snake_case(family: str) -> str:
    """Return the name that aiter gives to a family's function, module and folder."""
    return family.lower().replace("-", "_")


def _path(op: str, arch: str, N: int, K: int, has_own_folder: bool) -> str:
    family = _FAMILIES[op]
    prefix = f"{arch}/triton/gemm/{snake_case(family)}/" if has_own_folder else f"gemm/{arch}-"
    return f"{prefix}{family}-N={N}-K={K}.json"


class AiterGemm(Adapter):
    space = "aiter_gemm.yaml"

    def __post_init__(self) -> None:
        find, name = self.server.find, snake_case(_FAMILIES[self.file.op])
        self._multiply = find(f".ops.triton.gemm.basic.{name}:{name}", "dtype", "config")
        self._module, self._operator = find(f".ops.triton.gemm.basic.{name}:"), f"{name}_"
        self._add_split_k = find(f"{_LOOKUP}:compute_splitk_params")

    def run(self, inputs: Iterable[object], entry: Data) -> object:
        config = dict(entry)  # aiter edits the config that it is given.
        if self.file.op == "gemm":  # For 16 bits, aiter's own lookup does this.
            config = self._add_split_k(config, self.layer.K)
        with self._without_operator():
            operands = (operand for operand in inputs if operand is not None)
            return self._multiply(*operands, dtype=self.layer.dtype, config=config)

    def _without_operator(self) -> AbstractContextManager[object]:
        """Call the function behind a torch operator, whose allocations a search could not see."""
        import torch

        if not hasattr(torch.ops.aiter, self._operator):
            return nullcontext()
        # One function serves all devices, so any dispatch key leads to it.
        on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        function = partial(getattr(torch.ops.aiter, self._operator).default.redispatch, on_cpu)
        return mock.patch.object(self._module, self._operator, function)

    def table_today(self) -> SizeTable:
        found = {key: self._look_up(key) for key in self.server.rule.keys_for((), ())}
        has_file = any(is_tuned for _, is_tuned in found.values())
        return {key: entry for key, (entry, _) in found.items()} if has_file else {}

    def entry_today(self, tokens: int) -> Data:
        return self._look_up(tokens)[0]

    def _look_up(self, tokens: int) -> tuple[Data, bool]:
        look_up = self.server.find(f"{_LOOKUP}:get_gemm_config", "config_name", "M", "N", "K")
        entry, is_tuned = look_up(_FAMILIES[self.file.op], tokens, self.layer.N, self.layer.K)
        return entry, is_tuned

    def path(self) -> str:
        """The file must lie beside its family's default, wherever the installed aiter has that."""
        path = partial(_path, self.file.op, self.server.device_name(), self.layer.N, self.layer.K)
        default = (self._configs() / path(has_own_folder=True)).with_name("DEFAULT.json")
        return path(has_own_folder=default.exists())

    def destination(self) -> Path:
        return self._configs() / self.path()

    def _configs(self) -> Path:
        return Path(self.server.find(".ops.triton.utils.core:AITER_TRITON_CONFIGS_PATH"))


class Aiter(Server):
    package, known_version = "aiter", "of August 2026"
    device_function = ".ops.triton.utils._triton.arch_info:get_arch"
    rule = Bounds()
    adapters: ClassVar = dict.fromkeys(_FAMILIES, AiterGemm)

    def files(self, deployment: Deployment, device: str) -> Iterator[TunedFile]:
        model, source = deployment.model, deployment.model.config.path
        arch = next((_ARCHS[gpu] for gpu in _ARCHS if re.search(gpu, device, re.I)), None)
        if arch is None:
            raise InputError(f"aiter's files are for gfx942 and gfx950, and {device} is neither")
        if model.sparse_layers:
            warn(f"{source}: its routed experts are left out: they are no Triton GEMM")
        projections = [*model.projections(), *model.head()]
        for (name, N, K, _), scheme in deployment.with_schemes(projections):
            if scheme is None:
                file = _path("gemm", arch, N, K, has_own_folder=False)
                yield TunedFile("gemm", file, N, K, projections=(name,))
            elif scheme.weights == "fp8" and (block := scheme.block):
                file = _path("block_fp8", arch, N, K, has_own_folder=False)
                yield TunedFile("block_fp8", file, N, K, block_shape=block, projections=(name,))
            elif scheme.weights == "mxfp4" and arch != "gfx942":
                file = _path("mxfp4", arch, N, K, has_own_folder=True)
                yield TunedFile("mxfp4", file, N, K, projections=(name,))
            else:
                warn(
                    f"{source}: its {scheme.weights} projections are left out: only 16-bit, "
                    "block fp8 and, on gfx950, MXFP4 are listed for aiter"
                )

    def other_backend(self, op: str, target: Target) -> str | None:
        if op == "block_fp8" and target.arch != "gfx942":
            return "with this file, vLLM moves from aiter's CK kernel to this one; compare them"
        return "a server may run aiter's CK, assembly or hipBLASLt kernel in place of this one"
