"""Checks the bundled attention spaces on the servers' real kernels, at awkward lengths.

ATTENTION_SOURCES lists folders that hold a `vllm`, `sglang` or `aiter`, as PYTHONPATH would. The
servers need not be installed: only their attention files are run.
"""

import enum
import itertools
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import triton
import triton.language as tl

from autotune.checking.tensors import record_launches
from autotune.device.backend import current_backend
from autotune.fingerprint import deep_fingerprint
from autotune.space.values import Point, tile_of
from autotune.tuning.bench import checked_arms
from autotune.tuning.own_launch import PlainKernel, gives_blank_result, why_untunable
from tests.support import DEVICE

pytestmark = pytest.mark.launches

SOURCES = list(filter(None, os.environ.get("ATTENTION_SOURCES", "").split(os.pathsep)))
HEAD, BLOCK, LONGEST = 32, 16, 640
REAL_FILES = ("unified_attention", "attention_helpers", "decode_attention", "extend_attention")
NO = MagicMock(return_value=False)
FACTS = {
    "tl": tl,
    "triton": triton,
    "KVQuantMode": enum.IntEnum(
        "KVQuantMode", "NONE A INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD", start=0
    ),
    "current_platform": SimpleNamespace(
        fp8_dtype=lambda: torch.float8_e4m3fn,
        **dict.fromkeys(["is_device_capability_family", "is_rocm", "is_xpu", "is_cuda"], NO),
    ),
    "VLLM_BATCH_INVARIANT": False,
    "e4m3_dtype": torch.float8_e4m3fn,
    "make_kernel_repr": lambda name, keys: None,
    "get_num_sms": lambda: 4,
    "get_arch": lambda: SimpleNamespace(name="gfx942", is_rdna=False),
    "get_device_core_count": lambda device=0: 4,
    "current_arch": lambda: MagicMock(is_cuda=False, is_hip=False),
    "unpack_aux_tensors": lambda *given: (None, 0, 0, 0),
    **dict.fromkeys(["is_hip", "is_gfx95_supported", "is_gfx1250_supported"], NO),
}
"""What the attention files ask of the rest of their servers."""


class OnlyAttention:
    """Imports a server's attention files, and stands in for all its other modules."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in ("vllm", "sglang", "aiter"):
            return None
        if name.endswith(REAL_FILES) and "gluon" not in name:
            return spec_from_file_location(name, self._folder / f"{name.replace('.', '/')}.py")
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], **FACTS)

    def exec_module(self, module):
        pass


@pytest.fixture(params=SOURCES)
def load(request, monkeypatch):
    def load(name):
        if not Path(request.param, f"{name.replace('.', '/')}.py").exists():
            pytest.skip(f"{request.param} has no {name}")
        return import_module(name)

    before = set(sys.modules)
    monkeypatch.setattr(sys, "meta_path", [OnlyAttention(request.param), *sys.meta_path])
    torch.manual_seed(0)
    yield load
    for name in set(sys.modules) - before:
        if name.startswith(("vllm", "sglang", "aiter")):
            del sys.modules[name]


def normal(*shape):
    """Large enough that attention is far from uniform, so that a misplaced key shows."""
    return 1.5 * torch.randn(shape, device=DEVICE, dtype=torch.float16)


def whole(values):
    return torch.tensor(list(values), device=DEVICE, dtype=torch.int32)


def starts(counts):
    return whole(itertools.accumulate(counts, initial=0))


def check_every_tile(host_code):
    """Check all the tiles of the first launch's space beside that launch."""
    with record_launches() as made:
        host_code()
    kernel = PlainKernel(made[0].kernel)
    launches = [kernel.own_launch(made[0].grid, made[0].args, made[0].kwargs)]
    if kernel.leads(launches[0]):
        second = PlainKernel(made[1].kernel)
        assert kernel.is_followed_by(second)
        launches.append(second.own_launch(made[1].grid, made[1].args, made[1].kwargs))
        kernel = PlainKernel(kernel.fn, second.fn)
    is_listed, kernel.fits_space = kernel.fits_space, True
    assert why_untunable(kernel, launches[0]) is None
    bound = kernel.bind(launches, current_backend(), {})
    assert not gives_blank_result(bound)
    allowed = bound.domain.allowed(bound.domain.points())
    points = list({Point({**bound.baseline, **tile_of(point.data)}) for point in allowed})
    with checked_arms(bound, points) as bench:
        failures = {point: bench.failure(point) for point in points if bench.failure(point)}
    assert not {point: why for point, why in failures.items() if why.status == "wrong"}
    assert len(points) - len(failures) >= 3
    digests = [deep_fingerprint(launch.fn).source_digest for launch in launches]
    assert is_listed, f"the space is right here, but does not list {digests}"


def paged(queries, lengths, heads, stale):
    """Return the arguments that vLLM's and aiter's `unified_attention` share."""
    per_row = LONGEST // BLOCK
    table = torch.randperm(len(lengths) * per_row, device=DEVICE).int().view(-1, per_row)
    keys, values = (normal(table.numel(), BLOCK, 1, HEAD) for _ in range(2))
    for row, length in zip(table, lengths, strict=True):
        slots = (row[:, None] * BLOCK + torch.arange(BLOCK, device=DEVICE)).flatten()
        for cache in (keys, values):
            cache.view(-1, HEAD)[slots[length:].long()] = stale
    query = normal(sum(queries), heads, HEAD)
    return {
        "q": query,
        "k": keys,
        "v": values,
        "out": torch.zeros_like(query),
        "cu_seqlens_q": starts(queries),
        "max_seqlen_q": max(queries),
        "block_table": table,
        "seqused_k": whole(lengths),
        "max_seqlen_k": max(lengths),
        "causal": True,
        "softmax_scale": HEAD**-0.5,
        "softcap": 0,
        **dict.fromkeys(["q_descale", "k_descale", "v_descale"]),
    }


STEPS = {
    "prefill beside decode": ([1, 37, 1, 9], [129, 37, 1, 150], 7, -1),
    "prefill in a window": ([21, 3], [160, 65], 8, 40),
    "decode": ([1, 1, 1], [1, 127, 257], 4, -1),
    "split decode": ([1, 1, 1], [17, 513, 639], 4, -1),
    "split decode in a window": ([1, 1], [130, 577], 4, 200),
}


@pytest.mark.parametrize("step", STEPS)
def test_vllm(load, step):
    attention = load("vllm.v1.attention.ops.triton_unified_attention").unified_attention
    queries, lengths, heads, window = STEPS[step]
    arguments = paged(queries, lengths, heads, stale=torch.nan)
    if "split" in step:
        sums = torch.zeros(2, 8, heads, 4, device=DEVICE)
        arguments |= {"seq_threshold_3D": 8, "num_par_softmax_segments": 4}
        arguments |= {"softmax_segm_max": sums[0], "softmax_segm_expsum": sums[1]}
        arguments["softmax_segm_output"] = torch.zeros(8, heads, 4, HEAD, device=DEVICE)
    check_every_tile(lambda: attention(**arguments, window_size=(window, 0)))


@pytest.mark.parametrize("step", STEPS)
def test_aiter(load, step):
    attention = load("aiter.ops.triton.attention.unified_attention").unified_attention
    queries, lengths, heads, window = STEPS[step]
    arguments = paged(queries, lengths, heads, stale=100)  # Its own launch would spread NaN.
    check_every_tile(lambda: attention(**arguments, window_size=(window, 0)))


def pooled(lengths):
    """Return SGLang's keys, values, and the starts and slots of each sequence."""
    slots = torch.randperm(LONGEST, device=DEVICE)[: sum(lengths)]
    return normal(LONGEST, 1, HEAD), normal(LONGEST, 1, HEAD), starts(lengths), slots


@pytest.mark.parametrize("heads", [1, 7])
def test_sglang_decode(load, heads):
    attention = load("sglang.kernels.ops.attention.decode_attention").decode_attention_fwd
    keys, values, *places = pooled([1, 97, 257])
    query, sums = normal(3, heads, HEAD), torch.zeros(3, heads, 4, device=DEVICE)
    partial = torch.zeros(3, heads, 4, HEAD, device=DEVICE)
    tensors = query, keys, values, query.clone(), *places, partial, sums, whole([1, 3, 4])
    check_every_tile(lambda: attention(*tensors, 4, HEAD**-0.5, 1.0, 1.0, enable_lean=False))


@pytest.mark.parametrize("window", [-1, 40])
def test_sglang_extend(load, window):
    attention = load("sglang.kernels.ops.attention.extend_attention").extend_attention_fwd
    keys, values, *places = pooled([0, 129, 31])
    query, new = normal(141, 1, HEAD), [normal(141, 1, HEAD) for _ in range(2)]
    tensors = query, *new, torch.zeros_like(query), keys, values, starts([131, 1, 9]), *places
    options = {"sliding_window_size": window}
    check_every_tile(lambda: attention(*tensors, None, True, None, 131, 1.0, 1.0, **options))
