"""rocBLAS's files and hipBLASLt's trace. These are synthetic, laid out as the libraries write."""

import pytest

from autotune.errors import AutotuneWarning, InputError
from autotune.inputs.bench_text import parse_logged_rocblas
from autotune.inputs.gemm import torch_gemm
from autotune.inputs.reading import demands_from, shapes_from
from tests.stand_ins.hipblaslt_workload import line
from tests.support import write

LINEAR = torch_gemm(8, 64, 32)
TYPES = ", ".join(f'{operand}_type: "bf16_r"' for operand in "abcd")
PROFILE = (
    f'- {{ rocblas_function: "rocblas_gemm_ex", atomics_mode: atomics_allowed, {TYPES}, '
    "compute_type: \"f32_r\", transA: 'T', transB: 'N', M: 64, N: 8, K: 32, alpha: 1.0, lda: 32, "
    "ldb: 32, beta: 0.0, ldc: 64, ldd: 64, algo: 0, solution_index: 12, flags: none, "
    "call_count: 5 }\n"
)
BATCHED = (
    "-f gemm_strided_batched_ex --transposeA T --transposeB N -m 64 -n 8 -k 32 --alpha 1 "
    "--a_type bf16_r --lda 32 --stride_a 2048 --b_type bf16_r --ldb 32 --stride_b 256 --beta 0 "
    "--c_type bf16_r --ldc 64 --stride_c 512 --d_type bf16_r --ldd 64 --stride_d 512 "
    "--batch_count 12 --compute_type f32_r --algo 0 --solution_index 0 --flags 0"
)
RESULTS = (
    "transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us\nT,N,{},8,32,1,32,0,32,64, 9, 4\n"
)


def trace(types=("R_16BF",) * 4, compute="32F", epilogue="DEFAULT", batch=""):
    sizes = [(32, 64), (32, 8), (64, 8), (64, 8)]
    operands = " ".join(
        f"{name}=0x7f00 {name}desc=[type={type} rows={rows} cols={cols} ld={rows}"
        + (f" batch_count={batch} batch_stride={rows * cols} batch_mode=0]" if batch else "]")
        for name, type, (rows, cols) in zip("ABCD", types, sizes, strict=True)
    )
    return (
        f"[2026-01-02 03:04:05][HIPBLASLT][7][Trace][rocblaslt_matmul] {operands} "
        f"computeDesc=[computeType=COMPUTE_{compute} scaleType=R_32F transA=OP_T transB=OP_N "
        f"epilogue=EPILOGUE_{epilogue} biasPointer=0x0] workSpace=0x7f00 workSpaceSizeInBytes=4096 "
        "alpha=1 beta=0 stream=0 \n"
    )


def test_a_profile_is_in_the_librarys_terms_and_its_solution_is_not_hipblaslts(read, tmp_path):
    (demand,) = read(PROFILE)
    assert (demand.gemm, demand.count, demand.index) == (LINEAR, 5, None)
    as_block_yaml = "- " + PROFILE.strip("-{} \n").replace(", ", "\n  ")
    assert read(as_block_yaml) == [demand]
    (shape,) = shapes_from([str(write(tmp_path / "profile", PROFILE))], None, None, None)
    assert shape.sizes == {"M": 8, "N": 64, "K": 32}
    assert shape.settings == {"layout": "NT", "dtype": "bfloat16"}


def test_a_functions_name_gives_its_type_and_other_functions_are_counted(read):
    entry = "- {{ rocblas_function: \"rocblas_{}\", transA: 'N', transB: 'N', M: 4, N: 2, K: 8 }}\n"
    with pytest.warns(AutotuneWarning, match="1 because rocblas_sgemv is no GEMM"):
        found = read("".join(map(entry.format, ["sgemm", "dgemm_64", "sgemv"])))
    assert [demand.gemm.types for demand in found] == ["f32", "f64"]


def test_commands_are_counted_and_may_be_typed(read):
    (demand,) = read(f"loading\n./rocblas-bench {BATCHED}\n" * 3)
    assert (demand.gemm, demand.count) == (torch_gemm(8, 64, 32, batch_count=12), 3)
    (typed,) = demands_from(["rocblas-bench -f gemm --transposeA T -m 64 -n 8 -k 32"], None, None)
    assert typed.gemm == torch_gemm(8, 64, 32, "fp32")


def test_a_command_that_is_cut_short_never_passes_for_another_gemm():
    wanted, refused = parse_logged_rocblas(BATCHED), 0
    for end in range(len(BATCHED)):
        try:
            assert parse_logged_rocblas(BATCHED[:end]) == wanted, BATCHED[:end]
        except InputError:
            refused += 1
    assert refused > BATCHED.index("--compute_type")


def test_a_result_has_the_type_of_its_own_command_or_the_users(read):
    run = "$ rocblas-bench -f gemm -r d --transposeA T -m 64 -n 8 -k 32\n" + RESULTS.format(64)
    assert read(run)[0].gemm == torch_gemm(8, 64, 32, "fp64")
    assert read(RESULTS.format(64), dtype="bf16")[0].gemm == LINEAR
    with pytest.raises(InputError, match="line 5: the row names no type"):
        read(run + RESULTS.format(48))
    with pytest.raises(InputError, match="line 3: it has 11 cells"):
        read(run.replace("T,N,", "T,"))


def test_results_may_name_their_function_end_in_commas_and_hold_other_functions(read):
    header, row = RESULTS.format(64).splitlines()
    gemv = "transA,M,N,alpha,lda,rocblas-Gflops,us\nN,8,8,1,8, 9, 4\n"
    text = f"{gemv}function,{header},\ngemm_ex,{row}, \n{gemv}"
    assert [demand.gemm for demand in read(text, dtype="bf16")] == [LINEAR]


@pytest.mark.parametrize(
    ("options", "gemm"),
    [
        ({}, LINEAR),
        ({"batch": 3}, torch_gemm(8, 64, 32, batch_count=3)),
        (
            {"epilogue": "GELU_BIAS"},
            torch_gemm(8, 64, 32, bias_vector=True, activation_type="gelu"),
        ),
    ],
)
def test_trace_lines_are_counted(read, options, gemm):
    (demand,) = read(trace(**options) + trace(**options).replace("0x7f00", "0x7e00"))
    assert (demand.gemm, demand.count, demand.workspace) == (gemm, 2, 4096)


def test_what_a_trace_line_lacks_is_said(read):
    with pytest.warns(AutotuneWarning, match="how 8-bit operands are scaled"):
        (demand,) = read(trace(("R_8I", "R_8I", "Invalid", "Invalid"), "32I"))
    assert demand.gemm.types == "i8->i32"
    with pytest.warns(AutotuneWarning, match="1 because it is cut short; 1 because 'NEW'"):
        assert read(trace()[:-20] + "\n" + trace(epilogue="NEW") + trace())[0].count == 1


def test_a_call_that_has_a_command_is_not_counted_again_for_its_trace(read):
    assert [(d.count, d.index) for d in read(trace() + line(64, 8, 32, 7))] == [(1, 7)]
