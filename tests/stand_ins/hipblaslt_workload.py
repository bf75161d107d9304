"""A stand-in for a program that calls hipBLASLt: `M N K CALLS` in the library's terms.

It logs as ROCm 7 does, and looks its GEMM up in the override file.
"""

import os
import sys
from pathlib import Path

LINE = (
    "hipblaslt-bench --api_method c -m {m} -n {n} -k {k} --lda {k} --ldb {k} --ldc {m} --ldd {m}  "
    "--stride_a 0 --stride_b 0 --stride_c 0 --stride_d 0  --alpha 1.000000 --beta 0.000000 "
    "--transA T --transB N --batch_count 1 --scaleA 0 --scaleB 0 {more} --a_type bf16_r "
    "--b_type bf16_r --c_type bf16_r --d_type bf16_r --scale_type f32_r --bias_type bf16_r   "
    "--compute_type f32_r --algo_method index --solution_index {index} --activation_type none "
    "--any_stride --rotating 0 --cold_iters 0 --iters 0\n"
)


def line(m, n, k, index=300100, more=""):
    return LINE.format(m=m, n=n, k=k, index=index, more=more)


def overridden_index(m, n, k):
    path = os.environ.get("HIPBLASLT_TUNING_OVERRIDE_FILE")
    first, *lines = Path(path).read_text().splitlines() if path else [""]
    for header, values in zip(lines[::2], lines[1::2], strict=True):
        row = dict(zip(header.strip().split(","), values.strip().split(","), strict=True))
        if first == "Git Version: ab12cd34" and [row[size] for size in "mnk"] == [m, n, k]:
            return row["solution_index"]
    return 300100


if __name__ == "__main__":
    *sizes, calls = sys.argv[1:]
    print("not a result")
    mask = 0 if "HIPBLASLT_LOG_LEVEL" in os.environ else int(os.getenv("HIPBLASLT_LOG_MASK", 0))
    trace = "[HIPBLASLT][Trace][rocblaslt_matmul] workSpaceSizeInBytes=33554432 alpha=1\n"
    text = trace * bool(mask & 2) + line(*sizes, overridden_index(*sizes)) * bool(mask & 32)
    if mask:
        log = os.environ["HIPBLASLT_LOG_FILE"].replace("%i", str(os.getpid()), 1)
        Path(log).write_text(text * int(calls))
