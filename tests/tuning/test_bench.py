from types import SimpleNamespace

import pytest
import torch

from autotune import autotune
from autotune.checking.tensors import record_launches
from autotune.device.backend import current_backend
from autotune.tuning.bench import checked_arms, launches_made
from autotune.tuning.call import bind
from tests.support import DEVICE
from tests.toys import blocks, double, over

pytestmark = pytest.mark.launches


@autotune(blocks(128, 64, 32) + blocks(256, FAULT="edge"))
def counted_double(x, y, counter, config):
    counter.calls += 1
    double[over(len(x))](x, y, len(x), **config.kwargs)


@pytest.fixture
def bound():
    x, y = torch.ones(100, device=DEVICE), torch.zeros(100, device=DEVICE)
    tunable = counted_double.tunable
    return bind(tunable, tunable.call((x, y, SimpleNamespace(calls=0)), {}), current_backend())


def test_only_right_configs_get_an_arm(bound):
    points = list(bound.domain.points())
    with checked_arms(bound, points) as bench:
        assert [point["BLOCK"] for point in points if not bench.arm(point)] == [256]


def test_a_call_that_is_kept_is_restored_to_its_present_state(bound):
    start, counter = bound.domain.start, bound.call.arguments["counter"]
    for calls in range(2):
        with checked_arms(bound, [start]) as bench:
            bench.arm(start).run()
        assert counter.calls == calls
        bound.launch(bound.candidate(start))


def test_launches_can_be_listed_without_their_effects(bound):
    start = bound.domain.start
    (made,) = launches_made(bound, start)
    assert bound.call.arguments["counter"].calls == 0
    with record_launches() as recorded:
        bound.launch(bound.candidate(start))
    assert [launch.arguments["BLOCK"] for launch in (made, *recorded)] == [start["BLOCK"]] * 2
    assert not bound.call.arguments["y"].any()
