"""The event timer's logic, on a simulated GPU that runs its queue behind the host."""

from collections import Counter

import pytest

from autotune.device.timing import GRAPH_CALL, Arm, EventTimer, GraphTimer

CYCLES_PER_US = 1000


class SimulatedGpu:
    def __init__(self):
        self.host_us = self.busy_until = 0.0
        self.is_cache_warm = False
        self.launched, self.spins = [], []
        self.timer = EventTimer(lambda: Event(self), self.spin, self.flush)

    def enqueue(self, us):
        self.busy_until = max(self.busy_until, self.host_us) + us

    def spin(self, cycles):
        self.spins.append(cycles)
        self.enqueue(cycles / CYCLES_PER_US)

    def flush(self):
        self.is_cache_warm = False

    def kernel(self, name, us, host_us=1, waits=False):
        def launch():
            self.host_us = max(self.host_us, self.busy_until * waits) + host_us
            self.launched.append(name)
            self.enqueue(us / 2 if self.is_cache_warm else us)
            self.is_cache_warm = True

        return launch


class Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def record(self):
        self._gpu.enqueue(0)
        self.us = self._gpu.busy_until

    def query(self):
        return self._gpu.host_us >= self.us

    def synchronize(self):
        self._gpu.host_us = max(self._gpu.host_us, self.us)

    def elapsed_time(self, end):
        return (end.us - self.us) / 1000


@pytest.fixture
def gpu():
    return SimulatedGpu()


def test_a_sample_is_cold_and_holds_neither_the_hosts_time_nor_the_preparation(gpu):
    arm = Arm(gpu.kernel("slow to launch", 10, host_us=700), gpu.kernel("restore", 500))
    assert gpu.timer.measure({0: arm}, 20)[0] == pytest.approx([10] * 20)
    assert Counter(gpu.launched)["slow to launch"] > 20  # Some were thrown away.


def test_every_pass_times_each_arm_once_in_a_new_order(gpu):
    arms = {name: Arm(gpu.kernel(name, us)) for name, us in zip("abcd", (1, 2, 3, 4), strict=True)}
    samples = gpu.timer.measure(arms, 30)
    passes = [tuple(gpu.launched[start : start + 4]) for start in range(0, 120, 4)]
    assert {tuple(sorted(order)) for order in passes} == {tuple("abcd")} and len(set(passes)) > 5
    assert [samples[name] for name in "ad"] == [pytest.approx([us] * 30) for us in (1, 4)]


def test_a_function_that_waits_for_the_gpu_is_still_timed(gpu):
    (samples,) = gpu.timer.measure({0: Arm(gpu.kernel("waits", 10, waits=True))}, 3).values()
    assert samples == pytest.approx([11] * 3)


def test_one_slow_launch_does_not_lengthen_all_later_samples(gpu):
    gpu.timer.measure({0: Arm(gpu.kernel("slow", 1, host_us=2000))}, 1)
    gpu.timer.measure({0: Arm(gpu.kernel("quick", 1))}, 300)
    assert gpu.spins[-1] == gpu.spins[0] < max(gpu.spins)


def test_a_warm_up_lasts_as_long_as_the_gpu_was_idle_up_to_a_limit(gpu, monkeypatch):
    monkeypatch.setattr("autotune.device.timing.time.perf_counter", lambda: gpu.host_us / 1e6)
    monkeypatch.setattr(EventTimer, "_busy_at", -1.0)
    arm, launches = Arm(gpu.kernel("a millisecond", 1000)), []
    for idle_ms in (1000, 0, 5, 1000):
        gpu.host_us += 1000 * idle_ms
        gpu.launched.clear()
        gpu.timer.warm_up(arm)
        launches.append(len(gpu.launched))
    assert launches == [20, 1, 5, 20]


@pytest.mark.parametrize(
    ("calls", "is_warm", "us"), [(1, False, 40), (2, False, 30), (4, True, 20)]
)
def test_a_graph_is_captured_once_and_a_sample_is_one_calls_share(calls, is_warm, us):
    gpu, recorded = SimulatedGpu(), []
    kernel = gpu.kernel("k", 40)

    def capture(host_code):
        recorded.clear()
        host_code()
        return lambda: [kernel() for _ in recorded]

    events = EventTimer(lambda: Event(gpu), gpu.spin, (lambda: None) if is_warm else gpu.flush)
    arm = Arm(lambda: recorded.append(GRAPH_CALL.get()))
    samples = GraphTimer(events, capture, calls, is_warm).measure({"k": arm}, 3)
    assert samples["k"] == pytest.approx([us] * 3)
    assert recorded == ([0] * calls if is_warm else [*range(calls)])
