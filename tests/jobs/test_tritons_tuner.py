"""A workload whose kernels are under `triton.autotune`, as a library's are."""

import sys
from pathlib import Path

import pytest
import torch
import triton

import autotune
from autotune.runtime.patch import patch_this_process
from tests.jobs.project import PRICED, RUN
from tests.support import DEVICE, write

LIBRARY = """
    import torch, triton, triton.language as tl
    from constants import COST, FACTOR

    @triton.jit
    def scale(x, y, n, FACTOR: tl.constexpr, COST: tl.constexpr, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + offsets, FACTOR * tl.load(x + offsets, offsets < n), offsets < n)

    @triton.jit
    def copy(x, y, n, COST: tl.constexpr, BLOCK: tl.constexpr):
        scale(x, y, n, 1, COST, BLOCK)

    def tuned(kernel, *blocks):
        return triton.autotune([triton.Config({"BLOCK": each}) for each in blocks], ["n"])(kernel)

    listed, lone = tuned(scale, 16, 64, 32), tuned(copy, 16)

    def launch(kernel, x, *constants):
        y, n = torch.empty_like(x), len(x)
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n, *constants)
        return y

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda context, x: launch(lone, x, COST))
        backward = staticmethod(lambda context, dy: launch(listed, dy, FACTOR, COST))

    def run(n, device):
        x = torch.rand(n, device=device, requires_grad=True)
        Scale.apply(x).backward(torch.rand(n, device=device))
"""
TOO_LARGE_FIRST = """
    import torch, triton, triton.language as tl

    @triton.autotune([triton.Config({"K": k}, num_warps=8) for k in (1024, 32)], [])
    @triton.jit
    def product(a, c, K: tl.constexpr):
        rows, depths = tl.arange(0, 64), tl.arange(0, K)
        left = tl.load(a + rows[:, None] * K + depths[None, :])
        right = tl.load(a + depths[:, None] * 64 + rows[None, :])
        tl.store(c + rows[:, None] * 64 + rows[None, :], tl.dot(left, right))

    def run(n, device):
        product[n,](*torch.empty(2, 2**16, device=device, dtype=torch.float16))
"""


@pytest.fixture
def library(project):
    write(Path("scale.py"), LIBRARY)
    tritons_run = triton.runtime.Autotuner.run
    yield project
    assert triton.runtime.Autotuner.run is tritons_run


@pytest.mark.launches
def test_a_backward_pass_is_tuned_too(library, command):
    assert [each["kernel"] for each in command.json("explain", RUN, "n=64")] == ["copy", "scale"]


@pytest.mark.launches
@PRICED
def test_an_edit_is_judged_on_the_same_inputs(library, command):
    library.commit()
    library.set(cost=1.2)
    [slower] = command.json("diff", f"HEAD:{RUN}", RUN, "n=64")
    assert (slower["verdict"], slower["outputs"]) == ("slower", "agree")
    assert [config["BLOCK"] for config in slower["new"]["configs"]] == [16, 64]
    library.set(factor=3)
    [wrong] = command.json("diff", f"HEAD:{RUN}", RUN, "n=64", status=1)
    assert wrong["verdict"] == "wrong"


@pytest.mark.launches
@PRICED
def test_a_patched_programs_table_is_rechecked(library, command, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    with patch_this_process():
        __import__("scale").run(64, DEVICE)
    command("cache", "export", "table.json")
    recheck = "recheck", RUN, "n=64", "--table", "table.json"
    assert "1 of 1 pass" in command(*recheck).out  # A lone config is in no table.
    library.slowed[64] = 3
    assert "1 slower" in command(*recheck, status=1).out


@pytest.mark.launches
@PRICED
def test_beside_our_kernels_it_only_makes_inputs(project, command, monkeypatch):
    write(Path("library.py"), LIBRARY)
    monkeypatch.delitem(sys.modules, "library", raising=False)
    made = "library.launch(library.listed, torch.rand(n, device=device), 1, 1.0)"
    project.edit("torch.rand(n, device=device)", made)
    project.edit("import torch,", "import library, torch,")
    assert [each["kernel"] for each in command.json("explain", RUN, "n=64")] == ["scaled"]
    assert not sys.modules.pop("library").listed.cache


@pytest.mark.launches
def test_a_backward_pass_stays_in_the_thread_that_is_watched(library, command):
    library.edit(
        "    x = torch.rand(",
        "    assert not torch._C._is_multithreading_enabled()\n    x = torch.rand(",
    )
    assert len(command.json("tune", RUN, "n=64")) == 2 and torch._C._is_multithreading_enabled()


@pytest.mark.compiles
def test_a_list_that_begins_too_large_for_the_target_is_still_explained(library):
    write(Path("scale.py"), TOO_LARGE_FIRST)
    [found] = autotune.explain(RUN, "n=304", target="gfx942")
    assert found.config["K"] == 32 and "the first config that fits" in found.notes[0]
