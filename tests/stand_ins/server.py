"""The names that the adapter expects of vLLM, with small kernels behind them."""

import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl

from autotune.kernels.moe import moe

DEVICE_NAME = "AMD_Instinct_MI355X"
MOE = "vllm.model_executor.layers.fused_moe"
FP8 = "vllm.model_executor.layers.quantization.utils.fp8_utils"
DEFAULT = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}


@triton.jit
def block_gemm(
    a,
    b,
    a_scales,
    b_scales,
    c,
    M,
    N,
    K,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
):
    """With a GROUP_SIZE_M of 13, it is wrong for more than 16 rows."""
    rows = tl.program_id(0) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)[:, None]
    columns = tl.program_id(1) * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)[None, :]
    total, depths = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32), tl.arange(0, BLOCK_SIZE_K)
    for start in range(0, K, BLOCK_SIZE_K):
        left = tl.load(a + rows % M * K + start + depths[None, :])
        right = tl.load(b + columns % N * K + start + depths[:, None])
        scales = tl.load(a_scales + (rows % M * K + start) // 128)
        total += (
            tl.dot(left, right)
            * scales
            * tl.load(b_scales + (columns % N // 128 * K + start) // 128)
        )
    if GROUP_SIZE_M == 13:
        total *= rows < 16
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


class Vllm:
    def __init__(self, folder, monkeypatch):
        """Its shipped files are in `folder/configs`."""
        self.shipped, self._monkeypatch = folder / "configs", monkeypatch
        self.shipped.mkdir(parents=True)
        self._module("vllm", __version__="0.0")
        self._module("vllm.utils.platform_utils", get_device_name_as_file_name=lambda: DEVICE_NAME)
        self._package = self._module(MOE, _config=None)
        self.moe = self._module(
            f"{MOE}.fused_moe",
            get_moe_configs=self._moe_table,
            try_get_optimal_moe_config=self._moe_entry,
        )
        for name in ("activation", "prepare_finalize", "config"):
            monkeypatch.setitem(sys.modules, f"{MOE}.{name}", config := MagicMock())
        config.FUSED_MOE_UNQUANTIZED_CONFIG = {}
        config.FusedMoEQuantConfig.make = lambda *types, **scales: scales
        self._module(f"{MOE}.experts.triton_moe", TritonExperts=lambda sizes, scales: scales)
        self._module(
            f"{MOE}.modular_kernel", FusedMoEKernel=self._kernel, current_workspace_manager=0
        )
        method = SimpleNamespace(_maybe_pad_weight=lambda method, weight: weight)
        self._module(f"{MOE}.unquantized_fused_moe_method", UnquantizedFusedMoEMethod=method)
        self.fp8 = self._module(
            FP8,
            __file__=str(folder / "fp8_utils.py"),
            _maybe_pad_fp8_weight=lambda weight: weight,
            get_w8a8_block_fp8_configs=lambda N, K, block_n, block_k: self._table(f"N={N},K={K},"),
            w8a8_triton_block_scaled_mm=self._block_gemm,
        )

    def _module(self, name, **members):
        vars(module := module_from_spec(ModuleSpec(name, None, is_package=True))).update(members)
        self._monkeypatch.setitem(sys.modules, name, module)
        return module

    def _table(self, beginning):
        for path in self.shipped.glob(f"{beginning}*"):
            return {int(key): entry for key, entry in json.loads(path.read_text()).items()}
        return None

    def _moe_table(self, E, N, dtype, block_n, block_k):
        return self._table(f"E={E},N={N},")

    def _moe_entry(self, w1_shape, w2_shape, top_k, dtype, M, block_shape):
        table = self.moe.get_moe_configs(w2_shape[0], w2_shape[2], dtype, 0, 0)
        return _nearest(table, M) if table else DEFAULT | {"SPLIT_K": 1}

    def _block_gemm(self, A, B, As, Bs, block_size, output_dtype):
        (M, K), N = A.shape, len(B)
        table = self.fp8.get_w8a8_block_fp8_configs(N, K, *block_size)
        entry, C = _nearest(table, M) if table else DEFAULT, A.new_empty(M, N, dtype=output_dtype)
        grid = triton.cdiv(M, entry["BLOCK_SIZE_M"]), triton.cdiv(N, entry["BLOCK_SIZE_N"])
        block_gemm[grid](A.float(), B.float(), As, Bs, C, M, N, K, **entry)
        return C

    def _kernel(self, prepare, scales):
        def apply(
            x, w1, w2, weights, ids, activation, among, expert_map, apply_router_weight_on_input
        ):
            self._package._config = self._moe_entry(w1.shape, w2.shape, 0, None, len(x), None)
            given = {name: scales.get(name) for name in ("w1_scale", "w2_scale")}
            return self._fused_experts(x, w1, w2, weights, ids, expert_map=expert_map, **given)

        return SimpleNamespace(apply=apply)

    def _fused_experts(self, x, w1, w2, weights, ids, expert_map, w1_scale, w2_scale):
        (M, topk), (E, K, N) = ids.shape, w2.shape
        experts, pairs = (ids if expert_map is None else expert_map[ids]).flatten().sort()
        bounds = torch.searchsorted(experts, torch.arange(E + 1, device=x.device).int())
        tile = {f"BLOCK_{size}": self._package._config[f"BLOCK_SIZE_{size}"] for size in "MNK"}
        tensors = x, w1, w2, w1_scale, w2_scale, weights, ids, pairs, bounds
        return moe.fn(*tensors, M, E, N, K, topk, config=triton.Config(tile, num_stages=2))


def _nearest(table, M):
    return table[min(table, key=lambda key: abs(key - M))]
