"""aiter's Triton GEMMs in 16 bits, block-scaled fp8 and MXFP4: their files and their adapter.

Each GEMM has a family of files within aiter's `configs` folder: a default, and one file for each
tuned shape, which replaces the default whole. A family has a folder of its own. Until August 2026,
some lay in `gemm/`, with the architecture in each name.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

from autotune.amd.aiter import triton_configs
from autotune.errors import InputError, warn
from autotune.inputs.models import Model
from autotune.servers.server import ANY_DEVICE, Adapter, Caveat, Server, TunedFile
from autotune.space.size_table import Bounds, SizeTable
from autotune.space.values import Data

_FAMILIES = {"gemm": "GEMM-A16W16", "block_fp8": "GEMM-A8W8_BLOCKSCALE", "mxfp4": "GEMM-AFP4WFP4"}
_ARCHS = {r"MI3[02]\d|gfx942": "gfx942", r"MI35\d|gfx950": "gfx950", ANY_DEVICE: "<arch>"}
_LOOKUP = ".ops.triton.utils.gemm_config_utils"
_VLLMS_16_BIT_SHAPES = {(5120, 2880), (2880, 4096), (128, 2880), (640, 2880), (2880, 512)}


def snake_case(family: str) -> str:
    """Return the name that aiter gives to a family's function, module and folder."""
    return family.lower().replace("-", "_")


def gemm_file(op: Any, N: int, K: int, device: str, **more: Any) -> TunedFile:
    arch = next((_ARCHS[gpu] for gpu in _ARCHS if re.search(gpu, device, re.I)), None)
    if arch is None:
        raise InputError(f"aiter's files are for gfx942 and gfx950, and {device} is neither")
    folder = f"{arch}/triton/gemm/{snake_case(_FAMILIES[op])}"
    return TunedFile(op, f"{folder}/{_FAMILIES[op]}-N={N}-K={K}.json", N, K, **more)


class AiterGemm(Adapter):
    space = "aiter_gemm.yaml"

    def __post_init__(self) -> None:
        find, name = self.server.find, snake_case(_FAMILIES[self.file.op])
        self._multiply = find(f".ops.triton.gemm.basic.{name}:{name}")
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
        look_up = self.server.find(f"{_LOOKUP}:get_gemm_config")
        entry, is_tuned = look_up(_FAMILIES[self.file.op], tokens, self.layer.N, self.layer.K)
        return entry, is_tuned

    def path(self) -> str:
        """The file must lie beside its family's default, wherever the installed aiter has that."""
        path = Path(self.file.file)
        has_own_folder = (self._configs() / path).with_name("DEFAULT.json").exists()
        return str(path) if has_own_folder else f"gemm/{path.parts[0]}-{path.name}"

    def destination(self) -> Path:
        return self._configs() / self.path()

    def _configs(self) -> Path:
        return triton_configs(Path(self.server.find(":__file__")).parent)


class Aiter(Server):
    package, known_version = "aiter", "of August 2026"
    version_module = "._version"
    device_function = ".ops.triton.utils._triton.arch_info:get_arch"
    rule = Bounds()
    adapters: ClassVar = dict.fromkeys(_FAMILIES, AiterGemm)

    def find(self, name: str) -> Any:
        os.environ.setdefault("AITER_TRITON_ONLY", "1")  # The rest of aiter needs ROCm to load.
        return super().find(name)

    def files(self, model: Model, device: str) -> Iterator[TunedFile]:
        if model.experts:
            warn(f"{model.config.path}: its routed experts are left out: they are no Triton GEMM")
        for name, N, K, scheme, _ in model.projections:
            file = partial(gemm_file, N=N, K=K, device=device, projections=(name,))
            if scheme is None:
                yield file("gemm")
            elif scheme.weights == "fp8" and scheme.block:
                yield file("block_fp8", block_shape=scheme.block)
            elif scheme.weights == "mxfp4" and "gfx942" not in file("mxfp4").file:
                yield file("mxfp4")
            else:
                warn(
                    f"{model.config.path}: its {scheme.weights} projections are left out: only "
                    "16-bit, block fp8 and, on gfx950, MXFP4 are listed for aiter"
                )

    def caveat(self, file: TunedFile, gpu: str) -> Caveat | None:
        if "gfx942" in file.file:
            return "no", "on gfx942, by default neither vLLM nor SGLang runs aiter's Triton GEMMs"
        if file.op == "gemm" and (file.N, file.K) not in _VLLMS_16_BIT_SHAPES:
            return "no", "servers run aiter's 16-bit Triton GEMM only for five shapes of gpt-oss"
        if file.op == "block_fp8":
            return "maybe", (
                "on gfx950 with aiter on, SGLang reads block-fp8 files for 13 shapes. Any file "
                "moves vLLM off aiter's CK kernel, which is not timed here, so use `verify`"
            )
        return "maybe", "only a server on gfx950 with aiter on runs aiter's Triton GEMMs"
