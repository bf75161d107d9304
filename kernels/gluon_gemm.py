"""A bf16 and fp16 `x @ w.T` in Gluon for gfx942 and gfx950, with hand-placed layouts.

Its load layout is written out basis by basis, which fixes the tile at 128x128x64 on four waves.
Other tiles abort the compiler. `autotune probe gluon_gemm --knobs` finds that out safely.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune.device.backend import current_target
from autotune.errors import InputError
from autotune.runtime.decorator import autotune
from autotune.space.space import Space
from autotune.spaces import FOLDER
from autotune.targets import INTERPRETER, Work

_MFMA_VERSIONS = {"gfx942": 3, "gfx950": 4}


@gluon.constexpr_function
def _load_layout(rows: int, depth: int) -> gl.DistributedLinearLayout:
    """Each lane loads 16 contiguous bytes, and eight lanes cover one row of the tile."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [32, 0], [64, 0]],
        lane_bases=[[0, 8], [0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[8, 0], [16, 0]],
        block_bases=[],
        shape=[rows, depth],
    )


@gluon.constexpr_function
def _mfma_layout(version: int, size: int) -> gl.amd.AMDMFMALayout:
    depth = (256 if version == 3 else 512) // size
    return gl.amd.AMDMFMALayout(version, [size, size, depth], True, warps_per_cta=[2, 2])


@gluon.jit
def _load_rows(
    matrix: gl.tensor,
    first_row: gl.tensor,
    first_column: gl.tensor,
    height: gl.tensor,
    K: gl.tensor,
    ROWS: gl.constexpr,
    BLOCK_K: gl.constexpr,
) -> gl.tensor:
    layout: gl.constexpr = _load_layout(ROWS, BLOCK_K)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    columns = first_column + gl.arange(0, BLOCK_K, gl.SliceLayout(0, layout))[None, :]
    return gl.load(matrix + rows * K + columns, (rows < height) & (columns < K), other=0.0)


@autotune(
    space=Space.load(FOLDER / "gluon_gemm.yaml"),
    key=["M", "N", "K"],
    buckets={"M": "pow2"},
    reference=lambda x, w: {"y": x.float() @ w.float().T},
    work=lambda x, w, y, M, N, K: Work(2 * M * N * K, x.nbytes + w.nbytes + y.nbytes),
)
@gluon.jit
def gluon_gemm(
    x: gl.tensor,
    w: gl.tensor,
    y: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    MFMA_VERSION: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    GROUP_M: gl.constexpr,
    MFMA_SIZE: gl.constexpr,
) -> None:
    per_group = GROUP_M * gl.cdiv(N, BLOCK_N)
    group_start = gl.program_id(0) // per_group * GROUP_M
    group_rows = gl.minimum(gl.cdiv(M, BLOCK_M) - group_start, GROUP_M)
    within = gl.program_id(0) % per_group
    row = (group_start + within % group_rows) * BLOCK_M
    column = within // group_rows * BLOCK_N

    mfma: gl.constexpr = _mfma_layout(MFMA_VERSION, MFMA_SIZE)
    total = gl.zeros((BLOCK_M, BLOCK_N), gl.float32, mfma)
    for depth in range(0, K, BLOCK_K):
        x_tile = _load_rows(x, row, depth, M, K, BLOCK_M, BLOCK_K)
        w_tile = _load_rows(w, column, depth, N, K, BLOCK_N, BLOCK_K).permute(1, 0)
        total = gl.amd.cdna3.mfma(
            gl.convert_layout(x_tile, gl.DotOperandLayout(0, mfma, k_width=8)),
            gl.convert_layout(w_tile, gl.DotOperandLayout(1, mfma, k_width=8)),
            total,
        )

    rows = row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, mfma))[:, None]
    columns = column + gl.arange(0, BLOCK_N, gl.SliceLayout(0, mfma))[None, :]
    gl.store(y + rows * N + columns, total.to(y.dtype.element_ty), (rows < M) & (columns < N))


def linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """`x @ w.T`, for contiguous matrices of under 2**31 elements."""
    arch = current_target().arch
    if current_target() is INTERPRETER:
        raise InputError("Triton's interpreter cannot run Gluon; `autotune probe` needs no GPU")
    if arch not in _MFMA_VERSIONS:
        raise InputError(f"the Gluon GEMM is for {' and '.join(_MFMA_VERSIONS)}, not {arch}")
    if x.ndim != 2 or w.ndim != 2 or x.shape[1] != w.shape[1]:
        raise InputError(f"cannot multiply {list(x.shape)} by the transpose of {list(w.shape)}")
    if x.dtype != w.dtype or x.dtype not in (torch.bfloat16, torch.float16):
        raise InputError(f"operands must be both bf16 or both fp16, not {x.dtype} and {w.dtype}")
    (M, K), N = x.shape, w.shape[0]
    if max(M * K, N * K, M * N) >= 2**31 or not (x.is_contiguous() and w.is_contiguous()):
        raise InputError("the Gluon GEMM takes contiguous matrices of under 2**31 elements")
    y = x.new_empty(M, N)

    def grid(meta: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(M, meta["BLOCK_M"]) * triton.cdiv(N, meta["BLOCK_N"]),)

    gluon_gemm[grid](x, w, y, M, N, K, _MFMA_VERSIONS[arch])
    return y
