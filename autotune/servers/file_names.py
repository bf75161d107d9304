"""The names that vLLM and SGLang give their tuned files, which differ in little but a space."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from autotune.inputs.models.model import Projection
from autotune.inputs.models.quantisation import Scheme
from autotune.servers.tuned_files import Deployment, TunedFile

_NAME = re.compile(
    r"(?<![^/\s])(?:E=(?P<E>\d{1,9}),)?N=(?P<N>\d{1,9})(?:,K=(?P<K>\d{1,9}))?,device_name=[^,/]*?"
    r"(?:,dtype=(?P<dtype>\w+?))?(?:,block_shape=\[(?P<n>\d{1,9}), ?(?P<k>\d{1,9})\])?"
    r"(?:,per_channel_quant=True)?(?P<down>_down)?\.json"
)


@dataclass(frozen=True)
class FileNames:
    device: str
    comma: str
    """Between a block's two sizes."""

    def moe(
        self,
        E: int,
        N: int,
        K: int,
        topk: int,
        dtype: str | None,
        block: tuple[int, int] | None,
        is_per_channel: bool = False,
    ) -> TunedFile:
        name = f"E={E},N={N},{self._ending(dtype, block)}"
        name += ",per_channel_quant=True" if is_per_channel else ""
        return TunedFile("moe", f"{name}.json", N, K, E, topk, dtype, block, ("experts",))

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
        if not match["down"] and (E or K):
            block = (n, k) if n and k else None
            sizes = int(match["N"]), K, E, None
            yield TunedFile("moe" if E else "block_fp8", match[0], *sizes, match["dtype"], block)
