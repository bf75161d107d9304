import pytest

from autotune.device.timing import Timer, WallClockTimer


@pytest.fixture
def timed_once(monkeypatch):
    """Repeats each arm's first sample under the interpreter, whose launches are slow."""

    def measure(timer, arms, samples):
        return {name: first * samples for name, first in Timer.measure(timer, arms, 1).items()}

    monkeypatch.setattr(WallClockTimer, "measure", measure)
