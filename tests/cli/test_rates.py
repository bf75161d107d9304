import pytest

from autotune.cli.tune import tuned_json, tuned_views
from autotune.cli.view import display
from autotune.inputs.rows import Shape
from autotune.jobs.tune import TunedShape
from autotune.targets import Work
from tests.support import a_problem, a_record


@pytest.mark.parametrize(
    ("device", "work", "tflops", "gbps", "shown"),
    [
        ("MI300X", Work(bytes=4e7), None, 4000, "4000 GB/s"),
        ("MI300X", Work(bytes=24e7), None, None, None),
        ("MI300X", Work(bytes=5.8e7), None, None, None),
        ("MI325X", Work(bytes=5.8e7), None, 5800, "5800 GB/s"),
        ("MI300X", Work(2e10, operand_bits=8), 2000, None, "2000.0 TFLOPS"),
        ("MI300X", Work(2e10), None, None, None),
    ],
)
def test_no_rate_is_beyond_the_hardwares_peak(capsys, device, work, tflops, gbps, shown):
    problem = a_problem(device=device)
    result = a_record(problem).results[0]
    tuned = TunedShape(Shape({"M": 1}), problem, result, {}, work, True)
    assert (tuned_json(tuned)["tflops"], tuned_json(tuned)["gbps"]) == (tflops, gbps)
    display(False, None, tuned_views([tuned]))
    table = capsys.readouterr().out
    assert shown in table if shown else "GB/s" not in table and "TFLOPS" not in table
