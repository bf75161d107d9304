import io
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune.amd import tensile_names as known
from autotune.amd.tensile_names import complete, decode
from autotune.amd.tensile_problem import read_prefix
from autotune.errors import AutotuneWarning, InputError
from tests.amd.tensile_records import a_name, records
from tests.stand_ins.naming import PREFIX, name_of
from tests.support import outside_data

ROCM_6 = f"{PREFIX}_MT64x32x128_MI16x16x1_SN_GSU2_MIWT2_1_WGM8"
TYPE_CODES = ["S", "D", "C", "Z", "H", "4xi8", "I", "B", "I8", "I64", "X"]
TYPE_CODES += ["F8", "B8", "F8B8", "B8F8"] * 2


@pytest.mark.parametrize(
    ("file", "count"),
    [
        ("solutions.jsonl.gz", 1444),
        ("solutions-regenerated.jsonl.gz", 473),
        ("solutions-gfx950-upstream.jsonl", 4),
    ],
)
def test_real_names_decode_to_their_true_values(file, count):
    flaws = ("stale", "prefix_conflicts", "unknown_tokens")
    clean = [r for r in records(file) if r["style"] != "custom" and not any(map(r.get, flaws))]
    assert len(clean) == count
    for record in clean:
        decoded, true = decode(record["name"], record["arch"]), record["expected"]
        if true.get("MIBlock"):
            tiling = [*true["MIWaveTile"], *true["MIWaveGroup"]]
            true["MatrixInstruction"] = [*true["MIBlock"][:5], *tiling]
        checked = {*record.get("named", ()), *(decoded.parameters.keys() & true.keys())}
        assert {n: decoded.parameters[n] for n in checked} == {n: true[n] for n in checked}
        assert not decoded.unknown and (decoded.is_partial or record["style"] == "fixed")
        for name in ("DataType", "DestDataType", "ComputeDataType"):
            code = TYPE_CODES[record["problem_type"][name]]
            assert decoded.problem_type[name].removesuffix("N") == code
        for name in ("TransposeA", "TransposeB", "UseBias"):
            assert decoded.problem_type[name] == record["problem_type"][name]


def test_every_other_real_name_is_read_or_refused_with_a_reason():
    names = outside_data("tensilelite/names-wild.txt").read_text().split()
    for record in records("solutions.jsonl.gz"):
        names += filter(None, [record["name"], record["kernel_name"]])
    for name in names:
        try:
            assert decode(name).parameters["DepthU"] > 0
        except InputError as error:
            assert "custom kernel" in str(error) or "hash" in str(error), name


@st.composite
def kernels(draw):
    m, k, blocks = draw(st.sampled_from([(16, 16, 1), (32, 8, 1), (16, 4, 4), (4, 4, 16)]))
    blocks_m, tile, wave = draw(st.sampled_from([1, blocks])), st.integers(1, 16), [1, 2, 4]
    waves_m = draw(st.sampled_from(wave)) if blocks_m == blocks else 1
    waves_n, local_split = draw(st.sampled_from(wave)), draw(st.sampled_from(wave))
    numbers = st.integers(-1024, 4096) | st.sampled_from([0.05, 0.5, 1.25])
    special = {*known.LENGTHS, *known.WORDS, "ISA", "DepthU", "Kernel", "LocalSplitU"}
    special.add("SpaceFillingAlgo")
    names = draw(st.sets(st.sampled_from(sorted(set(known.KNOWN) - special))))
    names |= {"AssertFree0ElementMultiple", "AssertFree1ElementMultiple"}
    return {name: draw(numbers) for name in sorted(names)} | {
        "MatrixInstruction": [m, m, k, blocks, blocks_m, draw(tile), draw(tile), waves_m, waves_n],
        "WorkGroup": [m * blocks_m * waves_m, 64 * waves_n // (m * blocks_m), local_split],
        "GlobalSplitUAlgorithm": draw(st.sampled_from(known.WORDS["GlobalSplitUAlgorithm"])),
        "DepthU": k * local_split * draw(st.integers(1, 8)),
        "ISA": [9, 4, 2],
    }


@given(kernels())
def test_parameters_survive_a_name(kernel):
    decoded = decode(name_of(kernel))
    assert {name: decoded.parameters[name] for name in kernel} == kernel
    assert decoded.parameters["LocalSplitU"] == kernel["WorkGroup"][2] and not decoded.unknown


@given(st.integers(0, 600), st.integers(0, 20), st.text("_0nxpMIT9", max_size=4))
def test_a_damaged_name_raises_nothing_unexpected(start, length, insert):
    name = a_name()
    try:
        assert decode(name[:start] + insert + name[start + length :]).parameters
    except InputError as error:
        assert str(error)


@pytest.mark.parametrize("token", ["SKZZ0", "AFEM8", "GSUM", "WG32", "SK3_1", "TPSZ", "WGM4"])
def test_an_unknown_token_is_reported_and_changes_nothing(token):
    decoded = decode(f"{ROCM_6}_{token}")
    assert decoded.unknown == [token] and decoded.parameters == decode(ROCM_6).parameters


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        (a_name(ISA=[9, 4, 2]), None),
        (a_name(), "MatrixInstK"),
        (a_name(DepthU=48), None),
        (a_name(ISA=[9, 4, 2]).replace("_WGM8", ""), "WorkGroupMapping"),
        (ROCM_6, "PrefetchGlobalRead"),
    ],
    ids=["whole", "two depths", "one depth fits", "a kernel's", "ROCm 6"],
)
def test_what_a_name_cannot_settle_is_listed(cli, name, missing):
    (row,) = cli.json("tensile", "decode", name)
    assert row["partial"] == bool(missing) and (missing in row["missing"] or not missing)


@pytest.mark.parametrize(
    ("types", "fields"),
    [
        ("SB", {"DataType": "S", "UseBeta": True, "HighPrecisionAccumulate": False}),
        ("I8BH_HAI", {"ComputeDataType": "I", "DestDataType": "I8", "Activation": True}),
        ("F8B8S_BH", {"DataType": "F8", "DestDataType": "B8"}),
        ("F8B8BS_BH", {"DataType": "F8B8", "DestDataType": "B"}),
        ("F8NH_HHS_STA_BH", {"DataTypeA": "F8N", "DataType": "H", "SwizzleTensorA": True}),
        ("S_MX_B_Bias_A_S", {"F32XdlMathOp": "X", "ActivationType": "all", "UseBias": 1}),
        ("B_BS_BH_Bias_SB_HA_S_SABV", {"BiasDataTypeList": ["S", "B"], "UseScaleAB": "Vector"}),
        ("BBS_BH_Bias_B_HA_S", {"BiasDataTypeList": ["B"], "Gradient": None}),
        ("BBS_BH_Bias_B_SAV", {"BiasSrc": "B", "Gradient": True, "BiasDataTypeList": None}),
        ("HHS_BH_Bias_S_D_GradH_HA_SNG", {"BiasSrc": "D", "ActivationNoGuard": True}),
        ("HHS_BH_Bias_FDMN_SAV", {"UseBias": 3, "UseScaleAlphaVec": 3}),
    ],
)
def test_prefixes_of_both_generations(types, fields):
    problem, unknown = read_prefix(f"Cijk_Ailk_Bjlk_{types}")
    assert {name: problem.get(name) for name in fields} == fields and not unknown


def test_names_are_read_as_tools_print_them(cli, monkeypatch):
    text = (
        f"\ufeff    --Solution name:  {ROCM_6} (Custom tuning: GSU: 0, WGM: 4)\r\n\r\n"
        f'"{ROCM_6}.kd"\r\nCustom_{ROCM_6}\r\n{ROCM_6[:48]}abc-_=\r\n'
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    tuned, quoted, custom, hashed = cli.json("tensile", "decode", "-", "--arch", "MI355X")
    assert [tuned["parameters"][n] for n in ("GlobalSplitU", "WorkGroupMapping")] == [2, 4]
    assert quoted["parameters"]["MatrixInstruction"] == [16, 16, 32, 1, 1, 2, 1, 2, 2]
    assert "custom" in custom["error"] and "hash" in hashed["error"]
    assert "custom kernel" in cli("tensile", "decode", f"Custom_{ROCM_6}", status=2).err
    assert "PARTIAL: a ROCm 6 name" in cli("tensile", "decode", ROCM_6).out


def test_the_difference_between_two_names(cli):
    names = [a_name(), a_name(StreamK=3, DepthU=128)]
    assert cli.json("tensile", "decode", "--diff", *names) == {
        "StreamK": [0, 3],
        "DepthU": [64, 128],
    }
    assert "StreamK" in cli("tensile", "decode", "--diff", *names).out


def write_logic(folder, *changes, arch="gfx942"):
    solution = {"MIBlock": [16, 16, 16, 1, 1, 1], "MIWaveTile": [2, 1], "MIWaveGroup": [2, 2]}
    solution |= {"MacroTile0": 64, "MacroTile1": 32, "DepthU": 128, "GlobalSplitU": 2}
    solution |= {
        "WorkGroup": [32, 8, 2],
        "PrefetchGlobalRead": 2,
        "SolutionNameMin": ROCM_6 + "_K1",
    }
    solutions = [solution | change for change in changes]
    path = folder / f"{arch}_{PREFIX}.yaml"
    path.write_text(yaml.dump([{}, "schedule", arch, [], {}, solutions]))


def test_logic_files_complete_a_name_as_far_as_they_agree(tmp_path):
    write_logic(tmp_path, {}, {"GlobalSplitU": 4, "PrefetchGlobalRead": 1})
    write_logic(tmp_path, {"PrefetchGlobalRead": 0}, arch="gfx90a")
    whole = complete(decode(ROCM_6, "gfx942"), tmp_path)
    assert not whole.is_partial
    assert (whole.parameters["PrefetchGlobalRead"], whole.parameters["WorkGroup"][2]) == (2, 2)
    torn = complete(decode(ROCM_6), tmp_path)
    assert list(torn.missing.values()) == [["PrefetchGlobalRead"]]
    with pytest.warns(AutotuneWarning, match="no solution"):
        assert complete(decode(ROCM_6, "gfx950"), tmp_path).is_partial
    write_logic(tmp_path, {"CustomKernelName": "mine"})
    with pytest.raises(InputError, match="custom kernel"):
        complete(decode(ROCM_6, "gfx942"), tmp_path)


def test_a_real_logic_file_settles_k():
    (path,) = outside_data("tensilelite/run-gfx950").glob("gfx950_*.yaml")
    name = yaml.safe_load(path.read_text())[5][0]["KernelNameMin"]
    whole = complete(decode(name), path.parent)
    assert decode(name).is_partial and not whole.is_partial
    assert whole.parameters["MatrixInstruction"] == [16, 16, 32, 1, 1, 8, 8, 2, 2]
    assert whole.parameters["WorkGroupMappingXCC"] == 8


def test_a_name_pasted_from_a_terminal_may_be_coloured_but_not_wrapped():
    name = a_name()
    assert decode(f"\x1b[1m{name}\x1b[0m\n") == decode(name)
    with pytest.raises(InputError, match="not a whole solution name"):
        decode(f"{name[:160]}\n{name[160:]}")
