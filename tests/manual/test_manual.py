import sys

import pytest

from tests.manual.transcripts import EXAMPLES, TRANSCRIBED, Shell, follow, stable_parts

pytestmark = pytest.mark.manual

INTERPRETED = {"amd_gemm.py": "prefill: BLOCK_M", "attention.py": "BLOCK_M"}
"""The examples that no page runs, with what each prints."""


@pytest.mark.parametrize("page", TRANSCRIBED, ids=lambda page: page.name)
def test_a_page_shows_what_its_commands_print(page, tmp_path):
    """`python -m tests.manual.transcripts PAGE` brings a page up to date."""
    assert stable_parts(follow(page, Shell(tmp_path))) == stable_parts(page.read_text())


@pytest.mark.parametrize("example", INTERPRETED)
def test_an_example_tunes_under_the_interpreter(example, tmp_path):
    assert INTERPRETED[example] in Shell(tmp_path).run(f"TRITON_INTERPRET=1 python {example}")


def test_the_example_gemm_can_be_compared_with_the_library(tmp_path):
    compare = "autotune compare 16x32x32 --kernel amd_gemm.py:matmul --dtype fp16 --budget 1"
    assert "16x32x32" in Shell(tmp_path).run(f"TRITON_INTERPRET=1 {compare}")


def test_the_hipblaslt_example_deploys_the_faster_solution(bench, tmp_path):
    bench.behave(tflops={300100: 0.001, 300200: 0.002})
    shell = Shell(tmp_path)
    workload = f"{sys.executable} -m tests.stand_ins.hipblaslt_workload 32 16 32 3"
    shell.run(f"TRITON_INTERPRET=1 sh hipblaslt.sh {workload}")
    assert "300200" in (shell.folder / "tuned.txt").read_text()


def test_every_example_is_run():
    commands = [
        line
        for page in TRANSCRIBED
        for line in page.read_text().splitlines()
        if line.startswith("$ ")
    ]
    for example in {path.name for path in EXAMPLES.glob("*.*")} - {*INTERPRETED, "hipblaslt.sh"}:
        assert any(command.endswith(f"python {example}") for command in commands), example
