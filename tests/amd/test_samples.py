"""Real output of hipBLASLt, torch, aiter and vLLM. It is other projects', so it lies outside."""

import gzip
import json

import pytest

from autotune.amd.aiter import AiterFile
from autotune.amd.deployment_files import OverrideFile, TunableOpFile
from autotune.amd.hipblaslt import BenchOutput
from autotune.errors import InputError
from autotune.files import read_text
from autotune.inputs.bench_text import failure_in, parse_bench_rows, parse_command, row_demand
from autotune.inputs.reading import read_demands
from autotune.space.size_table import read_json_table
from tests.support import outside_data

# The number of GEMMs and of calls, then the most called GEMM and the solution that served it.
READ = {
    "aiter/bf16_untuned_gemm.csv": (10, 10, "m=256 n=64 k=5120 TN bf16->f32", None),
    "aiter/dsv4_bf16_tuned_gemm.csv": (21, 21, "m=64 n=1 k=7168 TN bf16", None),
    "aiter/tuned_gemm_2025-08_hipblaslt.csv": (12, 13, "m=13312 n=128 k=16384 TN bf16", None),
    "bench/docs-layout_three-solutions.txt": (
        1,
        1,
        "m=64 n=64 k=1024 NN f32 alpha 1.1 beta 0.9",
        49257,
    ),
    "bench/docs-layout_winner_tuning-mode.txt": (
        1,
        1,
        "m=64 n=64 k=1024 NN f32 alpha 1.1 beta 0.9",
        49257,
    ),
    "bench/heuristic_v100200_gfx950_plain.txt": (1, 1, "m=128256 n=32768 k=8192 TN bf16", 302128),
    "bench/heuristic_v100200_gfx950_rotating-ignored.txt": (
        1,
        1,
        "m=21888 n=4096 k=2048 TN bf16",
        302128,
    ),
    "bench/heuristic_v100200_gfx950_rotating.txt": (1, 1, "m=2048 n=4096 k=10944 TN bf16", 302128),
    "bench/outputs_gfx950.jsonl.gz": (161, 166, "m=4096 n=4096 k=4096 TN bf16", None),
    "bench/rows_2024-10_freq-all.txt": (1, 1, "m=16 n=16 k=4096 TN bf16", None),
    "bench/rows_2024-10_freq.txt": (1, 1, "m=16 n=16 k=4096 TN bf16", None),
    "bench/rows_2024-10_verify.txt": (1, 1, "m=128 n=128 k=128 NN f32", None),
    "bench/winner_fragment_gfx1151.txt": (1, 1, "m=16384 n=16384 k=512 TN f32", 3081),
    "logs/mask128_late.yaml": (1, 1, "m=128 n=128 k=128 NN f32 beta 1", 80226),
    "logs/mask32_6.3-style_batched.log": (20, 20, "m=1 n=200 k=24 TN f32 batch 800", None),
    "logs/mask32_6.3-style_qwen3-32b.log": (13, 26, "m=1280 n=1 k=5120 NN bf16", None),
    "logs/mask32_fp8_bias-and-mixed.log": (
        2,
        2,
        "m=4096 n=24576 k=1024 TN f8->f16 bias scales",
        None,
    ),
    "logs/mask34_7.x_qwen25-bias.log": (1, 1, "m=10240 n=16384 k=8192 TN bf16 bias", 441281),
    "logs/mask64_empty-keys_llama31-8b.yaml": (15, 15480, "m=14336 n=32768 k=4096 NN bf16", None),
    "logs/mask64_late.yaml": (1, 1, "m=128 n=128 k=128 NN f32 beta 1", 80226),
    "override/gfx950_de5c1aebb6.txt": (12, 12, "m=32 n=32768 k=2880 TN bf16->f32", 303082),
    "override/gfx950_fa9cdd18.txt": (20, 20, "m=32 n=32768 k=2880 TN bf16->f32", 24641),
    "tunableop/results_torch2.4_gfx942.csv": (20, 20, "m=32000 n=64 k=8192 TN f16", 12683),
    "tunableop/results_torch2.9_gfx1151.csv": (100, 100, "m=512 n=784 k=512 TT f32", None),
    "tunableop/results_torch2.9_gfx1201.csv": (35, 35, "m=152064 n=3 k=5120 TN f16", 85530),
    "tunableop/untuned_torch2.9.csv": (1, 1, "m=1024 n=1024 k=1024 NN f32", None),
}
REFUSED = {
    "bench/all_banner-only_v100201_gfx1201.txt": "ends before any result",
    "bench/failure_no-kernels_2023_gfx906.txt": "failed run: No paths matched",
    "bench/verify_nan_v1200_gfx1201.txt": "failed run: its error against the CPU is nan",
}


def sample(name):
    return outside_data(f"hipblaslt/{name}")


def test_every_sample_has_a_test():
    files = {str(path.relative_to(sample(""))) for path in sample("").rglob("*.*")}
    assert {name for name in files if not name.endswith((".md", ".json"))} == {*READ, *REFUSED}


@pytest.mark.parametrize("name", READ)
def test_a_sample_is_read(name):
    demands = read_demands(sample(name))
    calls = sum(demand.count for demand in demands)
    assert (len(demands), calls, str(demands[0].gemm), demands[0].index) == READ[name]


@pytest.mark.parametrize("name", REFUSED)
def test_a_record_of_a_failure_is_refused(name):
    with pytest.raises(InputError, match=REFUSED[name]):
        read_demands(sample(name))


def test_the_trace_gives_the_workspace():
    assert read_demands(sample("logs/mask34_7.x_qwen25-bias.log"))[0].workspace == 79691776


def test_every_rows_rate_agrees_with_its_sizes_and_time():
    rows = [r for path in sample("bench").glob("*.txt") for r in parse_bench_rows(read_text(path))]
    assert len(rows) == 13
    for row in rows:
        gflops = row_demand(row.cells).gemm.work.flops / row.us / 1e3
        assert gflops == pytest.approx(float(row.cells["hipblaslt-Gflops"]), rel=1e-3)


def test_real_commands_and_their_output_name_one_gemm():
    with gzip.open(sample("bench/outputs_gfx950.jsonl.gz")) as file:
        runs = [json.loads(line) for line in file]
    assert len(runs) == 166
    for run in runs:
        text = run["stdout"]
        output = BenchOutput(text, parse_bench_rows(text), failure_in(text))
        (row,) = output.rows
        assert row_demand(row.cells).gemm.id == parse_command(run["command"]).gemm.id
        assert output.library().gfx == "gfx950" and output.failure is None
        assert f"--Solution index: {row.index}\n" in run["stdout"] and row.name.count("Cijk") == 1


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [("override/*", OverrideFile), ("tunableop/*", TunableOpFile), ("aiter/[dt]*.csv", AiterFile)],
)
def test_a_deployment_file_is_written_back_as_it_was_and_its_keys_are_ours(pattern, kind, tmp_path):
    for path in sample("").glob(pattern):
        file = kind(tmp_path / "copy", read_text(path))
        file.save()
        assert file.path.read_text() == read_text(path)
        rows = [entry for entry in file.lines if entry.gemm]
        assert len(rows) == sum(demand.count for demand in read_demands(path))
        assert all(file.key(entry.gemm) == entry.key for entry in rows)


def test_tables_of_triton_configs_are_read_as_such():
    paths = list(sample("").rglob("*.json"))
    assert len(paths) == 5
    for path in paths:
        assert all("BLOCK_SIZE_M" in config for config in read_json_table(path).values())
        with pytest.raises(InputError, match="a Triton kernel's configs"):
            read_demands(path)
