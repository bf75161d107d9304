"""Real solutions with their true parameters. They are another project's, so they lie outside."""

import json

from autotune.amd.tensile_names import ALWAYS_NAMED, LAUNCH, decode
from autotune.amd.tensile_problem import spelt_for, stored_types
from autotune.files import read_text
from autotune.inputs.gemm import DATATYPES, gemm_from
from tests.stand_ins.naming import name_of, with_new_stream_k
from tests.support import outside_data


def records(name):
    return [
        json.loads(line) for line in read_text(outside_data(f"tensilelite/{name}")).splitlines()
    ]


def gemm_for(name, arch="gfx942", m=1024, n=512, k=8192):
    """A GEMM that the named kernel can serve."""
    problem = spelt_for(arch, decode(name, arch).problem_type)
    by_code = {datatype.tensile: datatype.name for datatype in DATATYPES.values()}
    a, b, d = (by_code[code] for code in stored_types(problem))
    options = {"m": m, "n": n, "k": k, "a_type": a, "b_type": b, "c_type": d, "d_type": d}
    options |= {f"trans{side}": "NT"[problem[f"Transpose{side}"]] for side in "AB"}
    return gemm_from(options | ({"compute_type": "xf32_r"} if "F32XdlMathOp" in problem else {}))


def a_name(newest=False, **changes):
    """A made-up ROCm 7 name for `x @ w.T` in bf16, on gfx950 unless it is changed."""
    kernel = dict.fromkeys([*ALWAYS_NAMED, *LAUNCH, "LDSTrInst"], 0)
    kernel |= {name: 1 for name in kernel if "Width" in name or "Multiple" in name}
    kernel |= {"MatrixInstruction": [16, 16, 32, 1, 1, 2, 2, 2, 2], "WorkGroup": [32, 8, 1]}
    kernel |= {"ISA": [9, 5, 0], "DepthU": 64, "WavefrontSize": 64, "LocalReadVectorWidth": 8}
    kernel |= {"GlobalSplitU": 1, "GlobalSplitUAlgorithm": "MultipleBuffer", "LdsPadA": 8}
    kernel |= {"WorkGroupMapping": 8, "WorkGroupMappingXCC": 1, "WorkGroupMappingXCCGroup": -1}
    return name_of(with_new_stream_k(kernel | changes) if newest else kernel | changes)
