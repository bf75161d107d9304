"""The names that vLLM and SGLang give their tuned files, which differ in little but a space.

The files of tuned configs that a server looks for.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, structs

from autotune.errors import warn
from autotune.inputs.models import USUAL_GROUP_SIZE, Model, Projection, Quantisation, Scheme

ANY_DEVICE = "<device>"


class Mixture(Struct, frozen=True):
    """What a file's name leaves unsaid about a GPU's experts."""

    width: int
    scheme: Scheme | None
    among: int
    """How many experts the router chooses from, on all GPUs."""
    shared: int = 0
    """How many of them take every token."""


class TunedFile(Struct, frozen=True):
    op: Literal["moe", "block_fp8", "mxfp4", "gemm"]
    file: str
    N: int
    K: int | None
    """A log does not give a mixture of experts' K, which is the hidden size, or its `topk`."""
    E: int | None = None
    topk: int | None = None
    dtype: str | None = None
    block_shape: tuple[int, int] | None = None
    projections: tuple[str, ...] = ()
    mixture: Mixture | None = None
    activations: str = "bfloat16"


@dataclass(frozen=True)
class Deployment:
    model: Model
    quantisation: Quantisation
    is_expert_parallel: bool
    device: str

    def stored(
        self, projections: Iterable[Projection]
    ) -> Iterator[tuple[Projection, Scheme | None]]:
        for each in projections:
            for scheme in self.quantisation.schemes(each.name, each.layers):
                yield each, scheme

    def expert_schemes(self) -> list[Scheme | None]:
        layers = self.model.sparse_layers
        return self.quantisation.schemes("experts", layers) if layers else []

    def leave_out_experts(self, scheme: Scheme | None, server: str) -> None:
        weights = scheme.weights if scheme else "unquantised"
        path = self.model.config.path
        warn(f"{path}: its {weights} experts are left out: {server} has no tuned file for them")


def merged(files: Iterable[TunedFile]) -> list[TunedFile]:
    """Projections of one shape share a file."""
    by_name: dict[str, TunedFile] = {}
    for each in files:
        first = by_name.get(each.file, each)
        names = tuple(dict.fromkeys(first.projections + each.projections))
        by_name[each.file] = structs.replace(first, projections=names)
    return list(by_name.values())


_NAME = re.compile(
    r"(?<![^/\s])(?:E=(?P<E>\d{1,9}),)?N=(?P<N>\d{1,9})(?:,K=(?P<K>\d{1,9}))?,device_name=(?P<device>[^,/]*?)"
    r"(?:,dtype=(?P<dtype>\w+?))?(?:,block_shape=\[(?P<n>\d{1,9}), ?(?P<k>\d{1,9})\])?"
    r"(?P<per_channel>,per_channel_quant=True)?(?P<down>_down)?\.json"
)


@dataclass(frozen=True)
class FileNames:
    device: str
    comma: str
    """Between a block's two sizes."""

    def moe(
        self,
        sizes: tuple[int, int, int, int],
        dtype: str | None,
        mixture: Mixture,
        is_per_channel: bool = False,
    ) -> TunedFile:
        """The sizes are E, N, K and topk."""
        (E, N, K, topk), block = sizes, mixture.scheme.block if mixture.scheme else None
        name = f"E={E},N={N},{self._ending(dtype, block)}"
        name += ",per_channel_quant=True" if is_per_channel else ""
        return TunedFile("moe", f"{name}.json", N, K, E, topk, dtype, block, ("experts",), mixture)

    def block_fp8(self, served: Deployment, among: Iterable[Projection]) -> Iterator[TunedFile]:
        """Other dense layers run in a vendor's library."""
        for (name, N, K, _), scheme in served.stored(among):
            if scheme and scheme.weights == "fp8" and scheme.quantises_inputs and scheme.block:
                file = f"N={N},K={K},{self._ending('fp8_w8a8', scheme.block)}.json"
                yield TunedFile(
                    "block_fp8", file, N, K, None, None, "fp8_w8a8", scheme.block, (name,)
                )

    def _ending(self, dtype: str | None, block: tuple[int, int] | None) -> str:
        parts = [f"device_name={self.device}", dtype and f"dtype={dtype}"]
        parts.append(block and f"block_shape=[{block[0]}{self.comma}{block[1]}]")
        return ",".join(filter(None, parts))


def moe_dtype(served: Deployment, scheme: Scheme | None) -> str | None:
    """Such as `fp8_w8a8` or `int4_w4a16`."""
    if scheme is None:
        return "float32" if served.model.config.get("dtype") == "float32" else None
    return f"{scheme.weights}_w{scheme.weights[-1:]}a{8 if scheme.quantises_inputs else 16}"


def files_named_in(line: str) -> Iterator[TunedFile]:
    """A second GEMM's own file is optional, so it is passed over."""
    for match in _NAME.finditer(line):
        E, K, n, k = (int(match[name]) if match[name] else None for name in "EKnk")
        N, dtype, block = int(match["N"]), match["dtype"], (n, k) if n and k else None
        if match["down"]:
            continue
        if E:
            scheme = _scheme_named(dtype, block, bool(match["per_channel"]))
            counts_bytes = dtype == "int4_w4a16" and server_of(line) == "sglang"
            mixture = Mixture(2 * N if counts_bytes else N, scheme, E)
            activations = "float32" if dtype == "float32" else "bfloat16"
            yield TunedFile("moe", match[0], N, K, E, None, dtype, block, (), mixture, activations)
        elif K:
            yield TunedFile("block_fp8", match[0], N, K, None, None, dtype, block)


def device_in(name: str) -> str | None:
    return match["device"] if (match := _NAME.match(name)) else None


def server_of(line: str) -> str:
    """Whose log a line about a missing file is from."""
    return "sglang" if re.search(r"MoE\skernel|block_shape=\[\d+, ", line) else "vllm"


def _scheme_named(
    dtype: str | None, block: tuple[int, int] | None, is_per_channel: bool
) -> Scheme | None:
    if dtype is None or dtype == "float32":
        return None
    weights = dtype.partition("_")[0]
    group_size = USUAL_GROUP_SIZE if weights == "int4" else None
    return Scheme(weights, dtype.endswith("a8"), block, is_per_channel, group_size)
