"""From a model's config or a server's log to the tuned files that the server would read.

The tuned files that aiter's Triton GEMMs look for, by their paths within its `configs`.

The tuned files that SGLang looks for when it serves a model with its default options.

The tuned files that vLLM looks for when it serves a model.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from autotune.errors import InputError, unknown, warn
from autotune.files import log_pieces
from autotune.inputs.lists import read_model
from autotune.inputs.models import Model, Quantisation, Scheme
from autotune.servers.files import (
    ANY_DEVICE,
    Deployment,
    FileNames,
    Mixture,
    TunedFile,
    device_in,
    files_named_in,
    merged,
    moe_dtype,
    server_of,
)

_VLLM_MOE_DTYPES = {
    **{
        each: each
        for each in (None, "float32", "fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16")
    },
    "int8_w8a8": None,
}
_LEAST_BLOCK = 32


def vllm_files(served: Deployment) -> Iterator[TunedFile]:
    device = re.sub(r"[\s/]+", "_", served.device)
    yield from _moe(
        served, FileNames("NVIDIA_H200" if "H200" in device.split("_") else device, ",")
    )
    yield from FileNames(device, ",").block_fp8(served, served.model.projections())


def _moe(served: Deployment, names: FileNames) -> Iterator[TunedFile]:
    model = served.model
    for scheme in served.expert_schemes():
        if (dtype := moe_dtype(served, scheme)) not in _VLLM_MOE_DTYPES:
            served.leave_out_experts(scheme, "vLLM")
            continue
        experts = model.experts()
        if served.is_expert_parallel:  # If they do not divide, the first GPUs hold one more.
            counts = {-(-experts.number // model.tp), experts.number // model.tp} - {0}
            N = experts.width
        else:
            counts, N = {experts.number}, model.shard(experts.width, "columns of an expert")
        fitted = scheme and replace(scheme, block=_fitted_block(scheme, N, model.hidden))
        mixture = Mixture(N, fitted, experts.number)
        for E in sorted(counts):
            yield names.moe((E, N, model.hidden, experts.topk), _VLLM_MOE_DTYPES[dtype], mixture)


def _fitted_block(scheme: Scheme, N: int, K: int) -> tuple[int, int] | None:
    """vLLM makes blocks smaller where they do not divide a GPU's share of an expert."""
    if scheme.block is None or not any(N % size for size in scheme.block):
        return scheme.block
    size = math.gcd(*scheme.block, N, K)
    return (size, size) if size >= _LEAST_BLOCK else scheme.block


_SGLANG_MOE_DTYPES = (None, "float32", "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16")


def sglang_files(served: Deployment) -> Iterator[TunedFile]:
    names, model = FileNames(served.device.replace(" ", "_"), ", "), served.model
    fused = int(_fuses_shared_expert(served))
    for scheme in served.expert_schemes():
        if (dtype := moe_dtype(served, scheme)) not in _SGLANG_MOE_DTYPES:
            served.leave_out_experts(scheme, "SGLang")
            continue
        experts = model.experts()
        if served.is_expert_parallel:
            E, N = model.shard(experts.number, "experts"), experts.width
        else:
            E, N = experts.number, model.shard(experts.width, "columns of an expert")
        mixture = Mixture(N, scheme, experts.number + fused, fused)
        if dtype == "int4_w4a16":
            N //= 2  # It counts bytes.
        per_channel = scheme is not None and scheme.is_per_channel and scheme.quantises_inputs
        sizes = E + fused, N, model.hidden, experts.topk + fused
        yield names.moe(sizes, dtype, mixture, per_channel)
    dense = (each for each in model.projections() if not (fused and each.name.startswith("shared")))
    yield from names.block_fp8(served, dense)


def _fuses_shared_expert(served: Deployment) -> bool:
    """Whether the shared expert runs as one more routed one."""
    if not (layers := served.model.sparse_layers):
        return False
    experts, schemes = served.model.experts(), served.expert_schemes()
    is_alike = served.quantisation.schemes("shared_down_proj", layers) == schemes
    if experts.shared_width != experts.width or not is_alike:
        return False
    is_nvidia, is_whole = "NVIDIA" in served.device, not served.is_expert_parallel
    match served.model.config.family:
        case "deepseek_v3" | "deepseek_v32" | "glm_moe_dsa":
            is_int4 = any(each and each.weights == "int4" for each in schemes)
            return experts.number == 256 and not is_int4 and (is_whole or not is_nvidia)
        case "glm4_moe":
            return is_whole or not is_nvidia
        case "glm4_moe_lite":
            return is_whole and is_nvidia
        case family:
            return family == "qwen3_next" and is_nvidia


_ARCHS = {r"MI3[02]\d|gfx942": "gfx942", r"MI35\d|gfx950": "gfx950", ANY_DEVICE: "<arch>"}


def aiter_files(served: Deployment) -> Iterator[TunedFile]:
    model = served.model
    arch = next((a for name, a in _ARCHS.items() if re.search(name, served.device, re.I)), None)
    if arch is None:
        raise InputError(f"aiter's files are for gfx942 and gfx950, and {served.device} is neither")
    if model.sparse_layers:
        warn(f"{model.config.path}: its routed experts are left out: they are no Triton GEMM")
    for (name, N, K, _), scheme in served.stored([*model.projections(), *model.head()]):
        ending = f"N={N}-K={K}.json"
        if scheme is None:
            yield TunedFile("gemm", f"gemm/{arch}-GEMM-A16W16-{ending}", N, K, projections=(name,))
        elif scheme.weights == "fp8" and scheme.block:
            file = f"gemm/{arch}-GEMM-A8W8_BLOCKSCALE-{ending}"
            yield TunedFile("block_fp8", file, N, K, block_shape=scheme.block, projections=(name,))
        elif scheme.weights == "mxfp4" and arch != "gfx942":
            file = f"{arch}/triton/gemm/gemm_afp4wfp4/GEMM-AFP4WFP4-{ending}"
            yield TunedFile("mxfp4", file, N, K, projections=(name,))
        else:
            warn(
                f"{model.config.path}: its {scheme.weights} projections are left out: only 16-bit, "
                "block fp8 and, on gfx950, MXFP4 are listed for aiter"
            )


SERVERS = {"vllm": vllm_files, "sglang": sglang_files, "aiter": aiter_files}

_MARKERS = ("Using default", "Using\N{NO-BREAK SPACE}default")
_MISS = re.compile(r"Using\sdefault.{0,16384}")


@dataclass(frozen=True)
class Wanted:
    """The files that a server needs. Their names may wait for the name of its GPU."""

    server: str
    source: Deployment | list[TunedFile]
    only: str | None = None

    def __str__(self) -> str:
        return f"what {self.server} runs today"

    def files(self, device: str = ANY_DEVICE) -> list[TunedFile]:
        files = self._all_files(device)
        chosen = [each for each in files if (self.only or "") in f"{each.op} {each.file}"]
        if files and not chosen:
            raise InputError(f"--only {self.only} matches none of {len(files)} files; see --list")
        return chosen

    def files_to_tune(self, device: str) -> list[TunedFile]:
        files = self.files(device)
        # vLLM drops the rest of an H200's name.
        here = {re.sub(r"[\s/]+", "_", device), *re.findall("NVIDIA_H200", device)}
        for each in files if isinstance(self.source, list) else ():
            if device_in(each.file) not in here:
                raise InputError(f"the log's GPU is {device_in(each.file)}, and this is {device}")
        return files

    def require_sizes(self) -> None:
        if isinstance(self.source, list) and any(
            f.E and not (f.K and f.topk) for f in self.files()
        ):
            raise InputError("a log gives no MoE's hidden size or topk; add --hidden and --topk")

    def _all_files(self, device: str) -> list[TunedFile]:
        if isinstance(self.source, list):
            return self.source
        dtype = self.source.model.config.get("dtype")
        activations = dtype if dtype in ("float16", "float32") else "bfloat16"
        files = SERVERS[self.server](replace(self.source, device=device))
        return merged(structs.replace(each, activations=activations) for each in files)


def config_in(source: Path) -> Path:
    """A model's folder stands for its config."""
    return source / "config.json" if source.is_dir() else source


def missed_in_log(path: Path, hidden: int | None = None, topk: int | None = None) -> Wanted | None:
    """The files for lack of which vLLM or SGLang used a default config, if there are any."""
    files, server = dict[TunedFile, None](), ""
    for piece in log_pieces(path, _MARKERS):
        for line in _MISS.findall(piece):
            for file in files_named_in(line):
                files[structs.replace(file, K=hidden, topk=topk) if file.E else file] = None
                server = server_of(line)
    return Wanted(server, merged(files)) if files else None


def wanted_for_model(path: Path, server: str, tp: int, is_expert_parallel: bool) -> Wanted:
    if server not in SERVERS:
        raise InputError(unknown("server", server, SERVERS))
    if (config := read_model(path)) is None:
        raise InputError(
            f"{path} is no model's config.json, and no log with a line that says "
            "'Using default ... config'"
        )
    model = Model(config, tp)
    if is_expert_parallel and not model.sparse_layers:
        raise InputError(f"--ep is for a mixture of experts, and {path} has none")
    return Wanted(server, Deployment(model, Quantisation(config), is_expert_parallel, ANY_DEVICE))
