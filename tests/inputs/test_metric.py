from statistics import median

import pytest

from autotune.errors import InputError
from autotune.inputs.metric import Metric


@pytest.mark.parametrize(
    ("line", "value", "better"),
    [
        ("step: 12.5 ms a step", 12.5, "lower"),
        ("step: 3s/it", 3, "lower"),
        ("step: 1.5e-3 seconds", 0.0015, "lower"),
        ("step: \x1b[32m7\x1b[0m µs\r\n", 7, "lower"),
        ("step: 1,234.5 tok/s", 1234.5, "higher"),
        ("step: 9 samples per second", 9, "higher"),
        ("step: 610 TFLOPS", 610, "higher"),
        ("Mean TTFT (ms):    41.2", 41.2, "lower"),
        ("Output token throughput (tok/s):  800", 800, "higher"),
        ("step: 90 ms\nstep: 10 ms\nstep: 11 ms", 11, "lower"),
    ],
)
def test_the_unit_says_which_way_is_better(line, value, better):
    metric = Metric(r": +([\d.,e-]+)")
    assert (median(metric.read(line)), metric.better) == (value, better)


@pytest.mark.parametrize(
    ("pattern", "output", "cause"),
    [
        ("(", "", "no regular expression"),
        (r"\d+ ms", "5 ms", "needs a group"),
        (r"(\d+) ms", "5 s", "matches nothing"),
        *((r"(\S+) ms", f"{text} ms", "no positive number") for text in ("0", "-1", "nan", "inf")),
        (r"(\S+) ms", "1,5 ms", "no positive number"),
        (r"(\d+)? ms", "fast ms", "no positive number"),
        (r"(\d+) ms", "12.5 ms", "part of a number"),
        (r"took.*([\d.]+) ms", "took 125 ms", "part of a number"),
        (r"([\d.]+) tok", "1,234.5 tok/s", "part of a number"),
        (r"took ([\d.]+)", "took 1.5e-3 s", "part of a number"),
        (r"(\d+) samples", "5 samples", "add --better"),
        (r"(\d+)(?:it/s|s/it)", "2it/s\r3s/it", "unit changed"),
    ],
)
def test_a_figure_that_could_mislead_is_refused(pattern, output, cause):
    with pytest.raises(InputError, match=cause):
        Metric(pattern).read(output)


def test_a_column_of_a_table_is_no_part_of_a_number():
    assert Metric(r"^64,([\d.]+),", "higher").read("64,125,300") == [125]
