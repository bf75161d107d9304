"""Lets the Python files of a real vLLM, SGLang or aiter run without their compiled parts.

    python -m tests.stand_ins.bare_servers vllm autotune model config.json -o configs

What follows the server's name is a module and its arguments. With no GPU, the server is told that
it has the one of `--target`, or else a gfx950.
"""

import os
import runpy
import sys
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

from autotune.device.backend import CompileOnly
from autotune.device.triton_api import DRIVER
from autotune.servers.listing import SERVERS
from autotune.targets import target_named
from tests.stand_ins import compiled_ops

DEVICE_NAMES = {"gfx942": "AMD Instinct MI300X", "gfx950": "AMD Instinct MI355X"}


def _stub_if_missing(package, *modules):
    """For what a server imports, and its kernels do not use."""
    if find_spec(package) is None:
        for name in (package, *(f"{package}.{module}" for module in modules)):
            sys.modules[name] = MagicMock(__path__=[], __spec__=MagicMock(), __name__=name)


def vllm(arch):
    _stub_if_missing("llguidance", "hf", "torch")
    _stub_if_missing("xgrammar")
    sys.modules["vllm._C_stable_libtorch"] = ModuleType("vllm._C_stable_libtorch")
    if torch.cuda.is_available():
        with suppress(ImportError):
            import_module("vllm._moe_C_stable_libtorch")
    print("stand-ins for", *compiled_ops.register(), file=sys.stderr)
    if not torch.cuda.is_available():
        _pretend_vllm_platform(arch)


def _pretend_vllm_platform(arch):
    os.environ["HIP_VISIBLE_DEVICES"] = ""  # Or vLLM replaces Triton with a placeholder.
    gpu = SimpleNamespace(gcnArchName=arch, multi_processor_count=256, total_memory=2**37)
    with patch("torch.cuda.get_device_properties", return_value=gpu):
        rocm = import_module("vllm.platforms.rocm")

    class Platform(rocm.RocmPlatform):
        device_type, dispatch_key = "cpu", "CPU"
        get_device_name = staticmethod(lambda device=0: DEVICE_NAMES[arch])
        num_compute_units = staticmethod(lambda device=0: gpu.multi_processor_count)
        get_device_total_memory = staticmethod(lambda device=0: gpu.total_memory)
        device_count = staticmethod(lambda: 8)

    import_module("vllm.platforms")._current_platform = Platform()
    torch.accelerator.empty_cache = lambda: None


def sglang(arch):
    """With no GPU only, where it takes torch's activation and sums with Triton."""
    compiled_ops.register()
    utilities = import_module("sglang.srt.utils")
    utilities.get_device_name = lambda device=0: DEVICE_NAMES[arch]
    layer = import_module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe")
    layer._has_vllm_ops = False
    if arch == "gfx942":
        fp8 = import_module("sglang.kernels.ops.quantization.fp8_kernel")
        quantise = partial(fp8._per_token_group_quant_8bit_raw, dtype=torch.float8_e4m3fnuz)
        kernels = import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels")
        kernels.per_token_group_quant_fp8 = quantise

    def align(ids, block, experts):
        length = ids.numel() + (experts + 1) * (block - 1)
        made = [ids.new_empty(size) for size in (length, -(-length // block), 1)]
        torch.ops._moe_C.moe_align_block_size(ids, experts, block, *made, None, None)
        return made

    layer.moe_align_block_size = align


def aiter(arch):
    with DRIVER.set(CompileOnly(target_named(arch)).driver()):
        SERVERS["aiter"].device_name()


if __name__ == "__main__":
    server = sys.argv.pop(1)
    sys.modules["kernels"] = None  # Or transformers takes the checkout's folder for its own.
    # Without this, a torchvision that was built for another torch can still be imported.
    sys.modules["torchvision._meta_registrations"] = ModuleType("unused")
    wanted = sys.argv[sys.argv.index("--target") + 1] if "--target" in sys.argv else "gfx950"
    with redirect_stdout(sys.stderr):  # As `Server.find` does, or vLLM would log to stdout.
        {"vllm": vllm, "sglang": sglang, "aiter": aiter}[server](wanted)
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
