"""Runs the lookups of a real aiter from its source, as importing it needs a GPU and compiles."""

import ast
import copy
import functools
import itertools
import json
import logging
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch

from autotune.amd.aiter import AITER_VARIABLE


def padded_m(M, N, K, level):
    """A stand-in for `get_padded_m`, which is compiled."""
    if level == 1:
        return 8192 if M > 8192 and N > 4096 else next(2**n for n in range(40) if 2**n >= M)
    step = next(s for most, s in [(256, 16), (1024, 32), (4096, 64), (M, 128)] if most >= M)
    return M + -M % step


@functools.cache
def _parsed(path):
    return ast.parse(path.read_text()).body


def _definitions(path, **scope):
    """The file's undecorated or cached functions, its classes and its literal constants."""
    scope |= {"os": os, "functools": functools, "logger": logging.Logger("aiter", logging.ERROR)}
    for node in _parsed(path):
        is_literal = isinstance(node, ast.Assign) and isinstance(
            node.value, ast.Constant | ast.Tuple
        )
        is_plain = isinstance(node, ast.FunctionDef | ast.ClassDef) and all(
            "lru_cache" in ast.unparse(each) for each in node.decorator_list
        )
        if is_literal or is_plain:
            future = ast.parse("from __future__ import annotations").body
            exec(compile(ast.Module([*future, node], []), path, "exec"), scope)
    return scope


def merged_table(package, scratch):
    """The table that aiter makes for itself when no variable is set. It works on a copy."""
    configs = shutil.copytree(package / "configs", scratch / "aiter/configs")
    source = (package / "jit/core.py").read_text()
    (scratch / "core.py").write_text(re.sub(r'"/\w+/aiter_configs/?"', repr(str(scratch)), source))
    core = _definitions(scratch / "core.py", AITER_ROOT_DIR=scratch)
    core["mp_lock"] = lambda lock, write: write()
    main = str(configs / "bf16_tuned_gemm.csv")
    return Path(core["AITER_CONFIG"]().get_config_file(AITER_VARIABLE, main, "bf16_tuned_gemm"))


def table_lookup(package, table, gfx, cu_count, has_flydsl):
    """`get_GEMM_A16W16_config`, on one GPU and with one table."""
    import pandas

    catalogue = SimpleNamespace(get_flydsl_splitk_hgemm_kernel_params=lambda name: {})
    scope = _definitions(
        package / "tuned_gemm.py",
        pd=pandas,
        torch=torch,
        aiter=SimpleNamespace(ops=SimpleNamespace(flydsl=SimpleNamespace(gemm_kernels=catalogue))),
        dtypes=SimpleNamespace(fp16=torch.float16, bf16=torch.bfloat16, fp32=torch.float32),
        AITER_CONFIGS=SimpleNamespace(AITER_CONFIG_GEMM_BF16_FILE=str(table)),
        AITER_LOG_TUNED_CONFIG=False,
        get_gfx=lambda: gfx,
        get_cu_num=lambda: cu_count,
        get_padded_m=padded_m,
        is_flydsl_available=lambda: has_flydsl,
    )
    return scope["get_GEMM_A16W16_config"]


def triton_lookup(package, configs, arch):
    """`get_gemm_config`, on one GPU and with one folder of configs."""
    utilities = package / "ops/triton/utils"
    core = _definitions(utilities / "core.py", json=json)
    scope = _definitions(
        utilities / "gemm_config_utils.py",
        copy=copy,
        itertools=itertools,
        arch_info=SimpleNamespace(get_arch=lambda: arch),
        AITER_TRITON_CONFIGS_PATH=str(configs),
        USE_LRU_CACHE=False,
        load_config_json=core["load_config_json"],
    )
    return scope["get_gemm_config"]


def own_bounds(package):
    """The bounds that kernels pass to `get_gemm_config`, by the name of their configs."""
    sources = (path.read_text() for path in (package / "ops/triton").rglob("*gemm*/**/*.py"))
    trees = (ast.parse(source) for source in sources if "get_gemm_config(" in source)
    return {
        call.args[0].value: ast.literal_eval(keyword.value)
        for tree in trees
        for call in ast.walk(tree)
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "get_gemm_config"
        for keyword in call.keywords
        if keyword.arg == "bounds"
    }
