"""The tuned files that aiter's Triton GEMMs look for, by their paths within its `configs`."""

import re
from collections.abc import Iterator

from autotune.errors import InputError, warn
from autotune.servers.tuned_files import ANY_DEVICE, Deployment, TunedFile

_ARCHS = {r"MI3[02]\d|gfx942": "gfx942", r"MI35\d|gfx950": "gfx950", ANY_DEVICE: "<arch>"}


def tuned_files(served: Deployment) -> Iterator[TunedFile]:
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
