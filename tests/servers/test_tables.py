import csv
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import Space
from autotune.servers.kernel import ends_of
from autotune.space.size_table import (
    Bounds,
    Nearest,
    Reach,
    editing_tables,
    read_json_table,
    with_entry,
)
from autotune.spaces import FOLDER
from autotune.targets import TARGETS, target_named
from tests.support import outside_data

KEYS = st.lists(st.integers(1, 300), min_size=1, max_size=8, unique=True).map(sorted)
SIZES = range(1, 650)


@given(KEYS, st.sampled_from([Nearest(), Bounds()]))
def test_an_entry_is_tried_only_at_sizes_that_it_serves(keys, rule):
    for key in keys:
        reach = rule.reach(key, keys)
        assert all(rule.key_for(size, keys) == key for size in ends_of(key, reach))
        assert all((size in reach) == (rule.key_for(size, keys) == key) for size in SIZES)


def test_the_ends_need_no_new_compile_where_that_can_be_avoided():
    assert ends_of(256, Reach(193, 384)) == [208, 384]
    assert ends_of(16, Reach(13, 20)) == [14, 20]
    assert ends_of(2, Reach(2, 3)) == [3]
    assert ends_of(4096, Reach(3585, None)) == [3600, 8192]


@given(KEYS, st.lists(st.tuples(st.integers(1, 400), st.none() | st.integers(0, 40)), max_size=4))
def test_a_written_entry_changes_its_reach_and_no_other_size(keys, spans):
    rule, table = Nearest(), {key: {"BLOCK_SIZE_M": key // 100} for key in keys}
    for place, (low, width) in enumerate(spans):
        reach, entry = Reach(low, None if width is None else low + width), {"new": place}
        expected = [entry if size in reach else rule.entry_for(size, table) for size in SIZES]
        table = with_entry(rule, table, keys, entry, reach)
        assert [rule.entry_for(size, table) for size in SIZES] == expected


def test_keys_are_added_only_where_an_entry_does_not_change_halfway():
    def stepped(tokens):
        return {"BLOCK_SIZE_M": 16 if tokens <= 24 else 32 if tokens <= 64 else 64}

    table = Nearest().tabulate(stepped, [16, 32, 64, 128])
    assert [*table] == [16, 32, 64, 65, 128]
    assert all(Nearest().entry_for(size, table) == stepped(size) for size in SIZES)


def test_aiters_file_gives_each_size_the_same_entry_after_a_rewrite(tmp_path):
    small, middle, large = ({"BLOCK_SIZE_M": size} for size in (16, 64, 256))
    table = Bounds().parse({"M_LEQ_8": small, "M_LEQ_24": large, "M_GEQ_512": large, "any": middle})
    with editing_tables(path := tmp_path / "a.json") as contents:
        contents[path] = Bounds().content_of(table)
    read = Bounds().parse(read_json_table(path))
    entries = [Bounds().entry_for(size, read) for size in (2, 8, 9, 24, 500, 513, 10**6)]
    assert entries == [small, small, middle, middle, middle, large, large]


AT_BOUNDS = [size + step for size in Bounds.BOUNDS for step in (-1, 0, 1) if size + step]
NAMES = st.sets(st.sampled_from([f"M_{side}EQ_{b}" for side in "LG" for b in (2, *Bounds.BOUNDS)]))


def as_aiter_serves(content, M):
    return content[Bounds().name_for(M, content)]


def test_a_lower_bound_serves_the_size_that_it_names():
    table = Bounds().parse({"M_GEQ_128": {"large": 1}, "any": {"small": 1}})
    assert [[*Bounds().entry_for(M, table)] for M in (127, 128)] == [["small"], ["large"]]


@given(NAMES, st.sampled_from(Bounds.BOUNDS))
def test_aiters_file_is_read_as_aiter_reads_it_and_a_winner_changes_only_its_reach(names, key):
    rule, content = Bounds(), {name: {"from": name} for name in [*names, "any"]}
    table, reach = rule.parse(content), rule.reach(key, Bounds.BOUNDS)
    rewritten = rule.content_of(with_entry(rule, table, table, {"new": 1}, reach))
    for M in AT_BOUNDS:
        before = as_aiter_serves(content, M)
        assert rule.entry_for(M, table) == as_aiter_serves(rule.content_of(table), M) == before
        if M in reach:
            assert as_aiter_serves(rewritten, M) == {"new": 1}
        elif key < M or M in Bounds.BOUNDS or not any("GEQ" in name for name in names):
            assert as_aiter_serves(rewritten, M) == before


@pytest.mark.parametrize(
    ("winners", "space"),
    [("moe", "server_moe"), ("block_fp8", "server_block_fp8"), ("amd_gemm", "aiter_gemm")],
)
def test_amds_published_winners_are_in_the_space(winners, space):
    with gzip.open(outside_data(f"serving/{winners}_winners.csv.gz"), "rt") as file:
        rows = [row for row in csv.DictReader(file) if _target(row)]
    loaded = Space.load(FOLDER / f"{space}.yaml")
    share = sum(_holds(loaded, row) for row in rows) / len(rows)
    print(f"{share:.1%} of {len(rows)}")
    assert share >= 0.95


@pytest.mark.parametrize(
    ("arch", "M", "block_k", "fewest"),
    [("sm_90", 8, 128, 8), ("sm_90", 16, 128, 16), ("sm_90", 4, 0, 16), ("gfx942", 4, 128, 16)],
)
def test_experts_get_tiles_of_8_rows_only_in_hoppers_block_fp8_decode(arch, M, block_k, fewest):
    sizes = {"M": M, "N": 256, "K": 7168, "E": 256, "topk": 8, "among": 256, "block_k": block_k}
    domain = Space.load(FOLDER / "server_moe.yaml").bind(target_named(arch), sizes)
    assert min(domain.axes["BLOCK_SIZE_M"]) == fewest


def _target(row):
    is_tuned = row["dtype"] != "a8w8" and row.get("preshuffled") != "1"
    names = {"gfx942": ("gfx942", "MI30", "MI325", "Radeon_Graphics"), "gfx950": ("gfx950", "MI35")}
    found = (arch for arch in names if any(name in row["device"] for name in names[arch]))
    return TARGETS.get(next(found, None)) if is_tuned else None


def _holds(space, row):
    op = {"afp4wfp4": "mxfp4", "a8w8_blockscale": "block_fp8"}.get(row["dtype"], "")
    block_k = 128 if op == "block_fp8" else int(row.get("block_k") or 0)
    sizes = {name: int(row.get(name) or 4096) for name in ("M", "N", "K", "E")}
    domain = space.bind(_target(row), sizes | {"op": op, "block_k": block_k, "topk": 8, "among": 8})
    config = {name: int(text) if text.isdigit() else text for name, text in row.items() if text}
    if row["source"] == "vllm" and "E" in row and block_k:  # Its launcher does this.
        config["BLOCK_SIZE_K"] = min(config["BLOCK_SIZE_K"], block_k)
    return domain.find(config) is not None
