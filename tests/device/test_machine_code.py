import pytest

from autotune.device.binary import Binary
from autotune.device.machine_code import main_loop, occupancy
from autotune.targets import KIB, target_named

PERSISTENT = """
.LBB0_1:                                ; The loop over tiles, with a peeled last step.
    buffer_load_dwordx4 v[0:3], v4, s[0:3], 0 offen
    s_branch .LBB0_3
.LBB0_2:                                ; The inner loop's end comes before its start.
    v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]
    s_cbranch_scc0 .LBB0_4
.LBB0_3:
    ds_read_b128 v[0:3], v5
    scratch_load_dword v6, off, off     ; 4-byte Folded Reload
    ; sched_barrier mask(0x00000000)
    s_waitcnt lgkmcnt(0)
    s_branch .LBB0_2
.LBB0_4:
    v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]
    v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]
    s_cbranch_scc1 .LBB0_1
    s_endpgm
"""
WAITS_APART = """
.L_x_0:
    /*0000*/       SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0 ;
    /*0010*/  @!P0 BRA `(.L_x_2) ;
.L_x_1:
    /*0020*/  @!PT LDS RZ, [RZ] ;
    /*0030*/       HGMMA.64x128x16.F32 R24, gdesc[UR8], R24, gsb0 ;
    /*0040*/       UTMALDG.2D [UR8], [UR4] ;
    /*0050*/   @P1 BRA `(.L_x_0) ;
    /*0060*/       STG.E.128 desc[UR4][R2.64], R4 ;
    /*0070*/       EXIT ;
.L_x_2:
    /*0080*/       SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R0 ;
    /*0090*/  @!P0 BRA `(.L_x_2) ;
    /*00a0*/       BRA `(.L_x_1) ;
.L_x_3:
    /*00b0*/       BRA `(.L_x_3);
"""


def test_the_main_loop_is_the_innermost_that_multiplies_wherever_its_blocks_lie():
    amd = {"matrix": 1, "LDS": 1, "memory": 0, "scratch": 1, "wait": 1, "other": 2}
    nvidia = {"matrix": 1, "LDS": 0, "memory": 1, "scratch": 0, "wait": 2, "other": 4}
    assert (main_loop(PERSISTENT), main_loop(WAITS_APART)) == (amd, nvidia)


def test_code_that_never_goes_back_has_no_main_loop():
    assert main_loop("    s_cbranch_scc1 .LBB0_1\n    s_nop 0\n.LBB0_1:\n    s_endpgm") is None


@pytest.mark.parametrize(
    ("arch", "warps", "registers", "lds_bytes", "expected"),
    [
        ("sm_90", 4, 24, 0, (16, "warp slots")),
        ("sm_90", 4, 32, 0, (16, "warp slots and registers")),
        ("sm_90", 8, 129, 0, (1, "registers")),
        ("sm_90", 4, 64, 113 * KIB, (2, "LDS")),
        ("sm_90", 4, 64, 114 * KIB, (1, "LDS")),
        ("gfx942", 4, 130, 0, (3, "registers")),
        ("gfx942", 4, 100, 32 * KIB, (2, "LDS")),
        ("gfx942", 4, 232, 24 * KIB, (2, "registers and LDS")),
        ("gfx1201", 4, 100, 0, None),
    ],
)
def test_occupancy_names_every_cap(arch, warps, registers, lds_bytes, expected):
    binary = Binary(lds_bytes, registers=registers, warps=warps)
    assert occupancy(binary, target_named(arch)) == expected


def test_scalar_registers_and_waves_per_eu_are_told_apart():
    binary, target = Binary(0, registers=40, warps=4), target_named("gfx950")
    assert occupancy(binary, target, sgprs=106) == (7, "SGPRs")
    assert occupancy(binary, target, sgprs=106, waves_per_eu=2) == (2, "waves_per_eu")
