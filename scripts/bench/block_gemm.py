"""The bundled block-scaled GEMM beside vLLM's Triton kernel, with the configs that vLLM ships.

Run as `python -m scripts.bench.block_gemm SHAPES...`, where vLLM is installed.
"""

import statistics
import sys
from importlib import import_module
from typing import Any

from autotune.inputs.reading import shapes_from
from scripts.bench.gemm import replayed_speedup


def main(shapes: list[str]) -> None:
    vllm = import_module("vllm.model_executor.layers.quantization.utils.fp8_utils")

    def by_vllm(operation: Any) -> object:
        *operands, block, _, dtype = operation.arms["triton"].args
        return vllm.w8a8_triton_block_scaled_mm(*operands, [*block], dtype)

    speedups = []
    for shape in shapes_from(shapes, None, None, None):
        if vllm.get_w8a8_block_fp8_configs(shape.sizes["N"], shape.sizes["K"], 128, 128) is None:
            sys.exit(f"vLLM ships no configs for {shape} on this GPU")
        us, speedup = replayed_speedup("block_gemm", shape.sizes, by_vllm)
        speedups.append(speedup)
        print(f"{shape}: {speedup:.3f}x of {us:6.1f} us", flush=True)
    print(f"{statistics.geometric_mean(speedups):.3f}x, at worst {min(speedups):.3f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
