"""Both exports, judged by the lookups of the aiter on Python's path. `-s` shows the counts."""

import csv
import itertools
import json
import random
import re
import shutil
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.amd.aiter import AITER_VARIABLE, find_aiter, triton_configs
from autotune.inputs.gemm import torch_gemm
from autotune.servers.output import for_aiter
from autotune.space.size_table import Bounds, read_json_table
from tests.amd import real_aiter
from tests.support import MI355, a_problem, a_race, a_record

AITER = find_aiter(None)
pytestmark = pytest.mark.skipif(AITER is None, reason="needs aiter's Python files and configs")

TUNED = (1, 4, 16, 24, 32, 48, 100, 128, 256, 288, 1024, 2048, 4096, 4224, 8192, 16384)
EDGES = {size + step for size in (*TUNED, *range(16, 8500, 64), 32768) for step in (-1, 0, 1)}
SIZES = sorted({*range(1, 300), *EDGES} - {0})


def what_runs(config):
    """The cells that aiter's call reads. Its torch, skinny and hipBLASLt calls read only two."""
    is_named = config["libtype"] in ("asm", "flydsl", "opus")
    names = ["libtype", "solidx", *["splitK", "kernelName"] * is_named]
    return [config[name] for name in names]


def sizes_by_gpu_and_weight(table):
    gpus = defaultdict(lambda: defaultdict(set))
    for row in csv.DictReader(table.read_text().splitlines()):
        bias, scaled, shuffled = (row[n] == "True" for n in ("bias", "scaleAB", "bpreshuffle"))
        weight = int(row["N"]), int(row["K"]), bias, row["dtype"], row["outdtype"], scaled, shuffled
        gpus[row["gfx"], int(row["cu_num"])][weight].add(int(row["M"]))
    for weights in gpus.values():
        for N in (128, 5000):  # aiter has no rows for these.
            weights[N, 248, False, "torch.bfloat16", "torch.bfloat16", False, False] = set()
    return gpus


def a_gemm(M, N, K, bias, dtype, output, scaled, shuffled):
    more = {"bias_vector": bias, "c_type": output, "d_type": output, "swizzleA": shuffled}
    return torch_gemm(M, N, K, dtype, scaleA=int(scaled), scaleB=int(scaled), **more)


@pytest.mark.parametrize("options", [[], ["--replace"]], ids=["plain", "replace"])
def test_the_table_changes_only_the_shapes_that_were_raced(cli, tmp_path, monkeypatch, options):
    pytest.importorskip("pandas")
    monkeypatch.delenv(AITER_VARIABLE, raising=False)
    table = real_aiter.merged_table(AITER, tmp_path)
    gpus, counts, chance = sizes_by_gpu_and_weight(table), Counter(), random.Random(0)
    winners = {}
    for (gfx, cu_count), weights in gpus.items():
        library = replace(MI355, arch=gfx, cu_count=cu_count)
        shapes = [(M, *weight) for weight in weights for M in chance.sample(TUNED, 3)]
        for index, shape in enumerate(shapes):
            a_race(a_gemm(*shape), index, library)
        for each in cli.json("export", "aiter", "out.csv", *options):
            counts[each["outcome"]] += 1
            if each["outcome"] == "written":
                winners[(gfx, cu_count), shapes[each["index"]]] = ["hipblaslt", each["index"]]
        cli("cache", "clear")

    for gpu, has_flydsl in itertools.product(gpus, [True, False]):
        before = real_aiter.table_lookup(AITER, table, *gpu, has_flydsl)
        after = real_aiter.table_lookup(AITER, "out.csv", *gpu, has_flydsl)
        for weight, shipped in gpus[gpu].items():
            for shape in ((M, *weight) for M in {*SIZES, *shipped}):
                winner = winners.get((gpu, shape))
                assert what_runs(after(*shape)) == (winner or what_runs(before(*shape))), shape
                counts["lookups of a winner" if winner else "lookups unchanged"] += 1
    rows = [len(Path(each).read_text().splitlines()) - 1 for each in (table, "out.csv")]
    print(dict(counts), "rows before and after:", rows)
    assert counts["written"] and counts["kept"]


def shapes_files(configs):
    """Each shape's file, and beside each default one for a shape that has none yet."""
    for path in sorted(each.relative_to(configs) for each in configs.rglob("gemm/**/*.json")):
        family = path.parent.name.upper().replace("_", "-", 1)
        stem = family if path.stem == "DEFAULT" else path.stem
        yield path if "=" in stem else path.with_stem(f"{stem}-N=8-K=8")


@pytest.mark.parametrize("is_replacing", [False, True], ids=["plain", "replace"])
def test_a_config_file_changes_only_the_ranges_that_were_tuned(tmp_path, is_replacing):
    shipped, installed = triton_configs(AITER), tmp_path / "configs"
    shutil.copytree(shipped, installed, copy_function=shutil.copyfile)
    own_bounds, counts, chance = real_aiter.own_bounds(AITER), Counter(), random.Random(0)
    for path in shapes_files(shipped):
        arch, tuned = re.search(r"gfx\w+", str(path))[0], chance.sample(TUNED, 3)
        winners = {M: a_record(a_problem(), TUNED_AT=M).results[0] for M in tuned}
        content, written = for_aiter(AITER, tmp_path / "out" / path, arch, winners, is_replacing)
        (installed / path).write_text(json.dumps(content))
        counts.update(files=1, written=len(written.written), kept=len(written.kept))

        family, sizes = re.fullmatch(r"(?:gfx\w+-)?(.*?)-(\w+=.*)", path.stem).groups()
        bounds, backend = own_bounds.get(family), "gluon" if "gluon" in path.parts else None
        ask = {"bounds": bounds, "specialized_filename": sizes, "backend": backend}
        before, after = (real_aiter.triton_lookup(AITER, f, arch) for f in (shipped, installed))
        for M in SIZES:
            config = after(family, M, **ask)[0]
            if tuned_at := config.get("TUNED_AT"):
                low, high = sorted([M, tuned_at])
                assert not any(low < edge < high for edge in bounds or Bounds.BOUNDS), (path, M)
            else:
                assert config == before(family, M, **ask)[0], (path, M)
                assert not (is_replacing and M in tuned), (path, M)
            counts["lookups of a winner" if tuned_at else "lookups unchanged"] += 1
    print(dict(counts))
    assert counts["lookups of a winner"]


def test_every_shipped_file_is_read_as_aiter_reads_it():
    shipped = triton_configs(AITER)
    for path in shapes_files(shipped):
        if not (content := read_json_table(shipped / path)).get("any"):
            continue
        family, sizes = re.fullmatch(r"(?:gfx\w+-)?(.*?)-(\w+=.*)", path.stem).groups()
        ask = {"specialized_filename": sizes, "backend": "gluon" if "gluon" in path.parts else None}
        look_up = real_aiter.triton_lookup(AITER, shipped, re.search(r"gfx\w+", str(path))[0])
        table = Bounds().parse(Bounds().content_of(Bounds().parse(content)))
        for M in (size + step for size in Bounds.BOUNDS for step in (-1, 0, 1)):
            assert Bounds().entry_for(M, table) == look_up(family, M, **ask)[0], (path, M)
