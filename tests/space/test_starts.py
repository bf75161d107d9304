import pytest
import torch

from autotune import Regime, Space, autotune
from autotune.errors import InputError
from autotune.space.space import read_space
from autotune.spaces import FOLDER
from autotune.targets import target_named
from tests.support import Clock, write
from tests.toys import double, run_double

AXES = {"BLOCK": [16, 32, 64, 128, 256]}
ROWS = [
    {"arch": "gfx942", "M": 16, "BLOCK": 16},
    {"arch": "gfx942", "M": 256, "BLOCK": 128},
    {"arch": "gfx942", "M": 4096, "BLOCK": 256},
    {"arch": "gfx950", "M": 256, "BLOCK": 32},
]


def starts(space, arch, **arguments):
    return [point["BLOCK"] for point in space.bind(target_named(arch), arguments).starts]


def test_the_nearest_allowed_row_for_the_gpu_is_the_start_and_the_spaces_own_comes_last():
    space = Space(AXES, constraints=["BLOCK <= M"], starts=ROWS)
    assert starts(space, "gfx942", M=2000) == [256, 128, 16, 64]
    assert starts(space, "gfx942", M=100) == [16, 64]
    assert starts(space, "sm_90", M=256) == [64]


def test_a_file_of_starts_lies_beside_its_space(tmp_path):
    write(tmp_path / "won.csv", "# Ours\ndtype;M;BLOCK\ntorch.float16;;32\n;8;128\n")
    space = Space.load(write(tmp_path / "s.yaml", f"axes: {AXES}\nstarts: won.csv"))
    assert starts(space, "gfx942", M=4096, dtype=torch.float16) == [32, 128, 64]
    assert starts(space, "gfx942", M=4096, dtype=torch.float32) == [128, 64]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M,BLOK\n8,128", r"no header row with an axis of the space \(BLOCK\)"),
        ("M,BLOCK", "holds no configs"),
        ("M;BLOCK\n2.880;128", r"line 2: M is '2\.880'"),
        ("M;BLOCK\n2,880;128", "line 2: M is '2,880'"),
        ("M,BLOCK\n8,128\n16,n/a", "line 3: BLOCK is 'n/a'"),
    ],
)
def test_a_bad_file_of_starts_is_refused_with_its_cause(tmp_path, text, message):
    write(tmp_path / "won.csv", text)
    with pytest.raises(InputError, match=message):
        Space.load(write(tmp_path / "s.yaml", f"axes: {AXES}\nstarts: won.csv"))


def test_a_misspelt_name_is_refused():
    with pytest.raises(InputError, match="starts: unknown name 'BLOK'"):
        autotune(space=Space(AXES, starts=[{"n": 1, "BLOK": 16}]))(double)
    with pytest.raises(InputError, match="list of mappings"):
        Space(AXES, starts="won.csv")


@pytest.mark.launches
def test_a_search_tries_the_starts_first():
    space = Space(AXES, starts=[{"n": 128, "BLOCK": 16}, {"n": 1, "BLOCK": 256}])
    clock = Clock()
    assert run_double(autotune(space=space, key=["n"], budget=2, **clock.options)(double)) == 256
    assert clock.values() == {16, 256}


@pytest.mark.parametrize("name", ["gemm", "scaled_gemm"])
def test_a_bundled_space_starts_at_the_config_that_amd_ships_for_the_shape(name):
    space, (fields, _) = Space.load(FOLDER / f"{name}.yaml"), read_space(FOLDER / f"{name}.yaml")
    rows = [row for row in fields["starts"] if "N" in row]
    assert len(rows) >= 30
    for row in rows:
        sizes = {size: row[size] for size in "MNK"}
        start = space.bind(target_named(row["arch"]), {"B": 1, **sizes}).start
        assert all(row.get(axis, value) == value for axis, value in start.items()), row


def test_proposed_configs_come_first_and_only_where_they_fit():
    def propose(M, cu_count):
        yield from ({"BLOCK": size} for size in (7, M // 8, cu_count - 48, 2 * M))
        yield {"BLOCK": 32, "OTHER": 1}

    regimes = [Regime("tiny", "M < 2", {"OTHER": [1]})]
    space = Space(AXES, starts=ROWS[:1], regimes=regimes, propose=propose)
    assert starts(space, "gfx942", M=1024)[:2] == [128, 256]
    assert 32 not in starts(space, "gfx942", M=1024)
    with pytest.raises(InputError, match="propose: unknown axis 'BLOK'"):
        starts(Space(AXES, propose=lambda: [{"BLOK": 16}]), "gfx942")
