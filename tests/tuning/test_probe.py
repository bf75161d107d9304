from pathlib import Path

import pytest
import torch
import triton

from autotune import Space, autotune
from autotune.targets import target_named
from tests.support import CHECKOUT
from tests.toys import blocks, double, meta, over, plain_gemm

pytestmark = pytest.mark.compiles

TILE = {"BM": 128, "BN": 128, "BK": 64}


def gemm_arguments(M=4096):
    return meta(M, 4096), meta(4096, 4096), meta(M, 4096), M, 4096, 4096


def probe_double(target="gfx942", grid=(1,), **candidates):
    x = torch.empty(4096)
    return autotune(**candidates)(double).probe(x, x, 4096, grid=grid, target=target)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("gfx942", "v_mfma_f32_32x32x8_bf16"),
        ("gfx950", "v_mfma_f32_32x32x16_bf16"),
        ("gfx90a", "v_mfma_f32_32x32x8bf16_1k"),
        ("gfx1100", "v_wmma_f32_16x16x16_bf16"),
        ("gfx1201", "v_wmma_f32_16x16x16_bf16"),
        ("sm_90", "wgmma.mma_async"),
    ],
)
def test_every_target_compiles_with_no_gpu(target, instruction):
    config = triton.Config({"BM": 64, "BN": 64, "BK": 32, "waves_per_eu": 1}, num_stages=2)
    (record,) = autotune([config])(plain_gemm).probe(*gemm_arguments(), target=target)
    assert (record.config, record.status, record.spills) == (config, "ok", 0)
    assert record.matrix_instruction.startswith(instruction)
    assert record.lds_bytes > 0 and record.registers > 0


def test_the_compiler_has_the_last_word_on_lds():
    configs = [triton.Config(TILE, num_warps=8, num_stages=stages) for stages in (3, 4)]
    fits, too_large = autotune(configs)(plain_gemm).probe(*gemm_arguments(), target="gfx942")
    # Tile bytes times stages would have dropped the first, which fills the LDS exactly.
    assert (fits.status, fits.lds_bytes) == ("ok", 65536)
    assert (too_large.status, too_large.lds_bytes) == ("too_large", 98304)
    assert "98,304" in too_large.reason


def test_the_same_code_is_a_duplicate_and_an_idle_knob_is_named():
    probe = probe_double(space=Space({"BLOCK": [256, 512], "num_stages": [1, 2]}))
    assert sorted(record.status for record in probe) == ["duplicate"] * 2 + ["ok"] * 2
    assert probe.inert_knobs == ["num_stages"]


def test_waves_per_eu_is_no_duplicate_though_the_instructions_are_equal():
    probe = probe_double(space=Space({"BLOCK": [256], "waves_per_eu": [1, 2]}))
    assert [record.status for record in probe] == ["ok", "ok"]


def test_a_knob_that_only_changes_the_grid_is_no_duplicate():
    configs = [triton.Config({"BLOCK": 256, "FAULT": name}) for name in ("a", "bb")]
    assert probe_double(configs=configs)[1].status == "duplicate"
    assert probe_double(configs=configs, grid=lambda meta: (len(meta["FAULT"]),))[1].status == "ok"


def test_a_function_whose_host_code_differs_is_no_duplicate():
    @autotune(space=Space({"PAD": [0, 1], "UNUSED": [0, 1]}))
    def padded(x, config):
        x = torch.nn.functional.pad(x, (0, 16))[:-16] if config.kwargs["PAD"] else x
        double[over(64)](x, x, 64, BLOCK=64)

    assert padded.probe(torch.empty(64), target="gfx942").inert_knobs == ["UNUSED"]


def test_every_dropped_config_has_its_reason():
    configs = [*blocks(48, 64, 128), triton.Config({"BLOCK": 64}, num_warps=32)]
    pruning = {"early_config_prune": lambda cs, _, **__: [c for c in cs if c is not configs[2]]}
    records = {id(r.config): r for r in probe_double(configs=configs, prune_configs_by=pruning)}
    found = [records[id(config)] for config in configs]
    assert [record.status for record in found] == ["compile_error", "ok", "pruned", "pruned"]
    assert "power of 2" in found[0].reason
    assert [record.reason for record in found[2:]] == ["prune_configs_by", "at most 1024 threads"]


def test_a_triton_without_the_private_hook_falls_back_on_warmup(monkeypatch):
    monkeypatch.setattr("autotune.device.triton_api._uncompiled_twin", lambda kernel: kernel)
    probe = probe_double(space=Space({"BLOCK": [256], "num_stages": [1, 2]}))
    assert [record.status for record in probe] == ["ok", "duplicate"]


def test_a_scaled_dot_that_fell_back_to_bf16_is_named(cli):
    axes = "{BLOCK_M: [32], BLOCK_N: [32], BLOCK_K: [64, 128], matrix_instr_nonkdim: [16]}"
    Path("space.yaml").write_text(f"axes: {axes}")
    command = ["probe", "mxfp4_gemm", "32x32x256", "--target", "gfx950", "--space", "space.yaml"]
    (probe,) = cli.json(*command)
    found = {row["config"]["BLOCK_K"]: row["scaled_dot"] for row in probe["configs"]}
    assert found == {64: "emulated", 128: "native"}
    assert "In 1 config(s) tl.dot_scaled fell back to bf16" in cli(*command).out


@pytest.mark.parametrize(
    ("target", "instructions"),
    [("gfx950", {"amdgcn": "v_mfma"}), ("sm_90", {"ptx": "wgmma", "sass": "HGMMA"})],
)
def test_a_named_config_is_dumped_and_an_edited_listing_is_kept(cli, target, instructions):
    kernel, config = f"{CHECKOUT}/scripts/bench/plain_gemm.py:run", "ROWS=64,COLUMNS=32,num_warps=4"
    command = "probe", kernel, "64x64x512", "--target", target, "--config", config, "--dump", "a/b"
    ((row,),) = (probe["configs"] for probe in cli.json(*command))
    files = {path.suffix[1:]: path for path in Path("a/b").glob("multiply_tile.ROWS=64,*")}
    assert files.keys() == {"ttgir", *instructions} and row["config"]["COLUMNS"] == 32
    assert all(text in files[kind].read_text() for kind, text in instructions.items())
    assert "tensor<64x32xf32" in files["ttgir"].read_text()
    files["ttgir"].write_text("edited")
    cli(*command)
    assert files["ttgir"].read_text() == "edited"
    assert "leaves --knobs" in cli(*command, "--knobs", status=2).err


GLUON = """
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from autotune import Regime, Space, autotune

LAYOUTS = [gl.BlockedLayout([4], [64], [warps], [0]) for warps in (4, 8, 2)]
SPACE = Space(
    {"LAYOUT": LAYOUTS, "num_warps": [4, 8], "FAR": [0, 1]},
    regimes=[Regime("few", "n < 100", {"FAR": [0, 2]}), Regime("huge", "n > 10000")],
)

@autotune(space=SPACE, key=["n"])
@gluon.jit
def copy(x, y, n, LAYOUT: gl.constexpr, FAR: gl.constexpr):
    offsets = gl.arange(0, 2048, LAYOUT)
    if FAR == 1 and gl.num_warps() == 8:
        offsets += 2048
    gl.store(y + offsets, gl.load(x + offsets, offsets < n), offsets < n)

def run(n, device):
    copy[1,](torch.empty(n, device=device), torch.empty(n, device=device), n)
"""


def test_narrowing_keeps_values_that_work_only_together_in_every_regime(cli):
    Path("copying.py").write_text(GLUON)
    command = "probe", "copying.py:run", "n=64", "n=4096", "--narrow", "narrow.yaml"
    few, _ = cli.json(*command)
    assert "works with LAYOUT=" in few["knobs"]["num_warps"]["reason"]
    space = Space.load("narrow.yaml")

    def kept(n):
        axes = space.bind(target_named("gfx942"), {"n": n}).axes
        return (
            [layout.warps_per_cta[0] for layout in axes["LAYOUT"]],
            axes["num_warps"],
            axes["FAR"],
        )

    assert kept(64) == ([4, 8], (4, 8), (0,))
    assert kept(4096) == ([4, 8], (4, 8), (0, 1))  # Only the eight warps' code reads FAR.
    assert kept(20000) == ([4, 8, 2], (4, 8), (0, 1))  # No shape reached this regime.
    assert "replaced the earlier" in cli(*command).err
