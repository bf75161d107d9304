"""Which of a running program's launches are worth tuning: the real ones that take much time.

Each key has a `Usage`, which times a few of the program's own launches and counts the rest. Its
share is that time over a clock that runs while the program launches kernels, and so leaves out
loading, compiling, tuning and waiting for requests.
"""

import functools
import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from autotune.device.backend import Backend
from autotune.store.records import SearchResult

_LEAST_SHARE = 0.01
_LEAST_SPEEDUP = 1.03
_LEAST_US = 8
"""A launch this short is mostly the cost of launching, which no config changes."""
_HEAVIER = 3
"""A key is tuned again if its launches grow this many times longer than the one that was tuned."""
_WINDOW_US = 1e6
"""Shares are taken over this long, since a server goes through phases."""
_LONGEST_PAUSE_US = 1e4
_LEAST_LAUNCHES = 2
"""With fewer, the clock has not seen what the program does between a key's launches."""
_LONGEST_GAP = 128
"""The most launches of a key between two that are timed."""

_WARM_UP = re.compile(r"dummy|warm_?up|profile_run|^_?capture", re.IGNORECASE)
_makes_up_inputs = functools.lru_cache(maxsize=4096)(_WARM_UP.search)


def is_warming_up() -> bool:
    """Whether a function that makes up inputs is running. vLLM's and SGLang's say so by name."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _makes_up_inputs(frame.f_code.co_name):
        frame = frame.f_back
    return frame is not None


class _BusyClock:
    us = 0.0
    _last = math.inf

    def tick(self, launch_us: float) -> None:
        """Count a launch. The host may be far ahead of the GPU, or the GPU may wait for it."""
        now = time.perf_counter() * 1e6
        self.us += max(launch_us, min(now - self._last, _LONGEST_PAUSE_US))
        self._last = now


_CLOCK = _BusyClock()


@dataclass
class Threshold:
    """The share that a kernel's keys need. A kernel that keeps tying needs ever more."""

    share: float = _LEAST_SHARE

    def note_search(self, result: SearchResult) -> None:
        has_gained = result.gain is not None and result.gain.speedup >= _LEAST_SPEEDUP
        self.share = _LEAST_SHARE if has_gained else 2 * self.share


@dataclass
class Usage:
    """The real launches that have one key."""

    threshold: Threshold
    is_asked_for: bool = False
    """Whether the user has named the kernel, so that its first search needs no share."""
    launches: int = 0
    _us: float = 0
    """The shorter of the last two times, since a busy GPU can lengthen any one of them."""
    _latest_us: float = math.inf
    _next_timed: int = 0
    _spent_us: float = 0
    _since_us: float = 0
    _enough_us: float = _LEAST_US
    _put_off_until: float = 0
    _winner: SearchResult | None = None

    @property
    def is_worth_tuning(self) -> bool:
        has_share = self._spent_us >= self.threshold.share * min(_CLOCK.us, _WINDOW_US)
        is_costly = has_share and self._us >= self._enough_us and self.launches >= _LEAST_LAUNCHES
        return (is_costly or self.is_asked_for) and self.launches >= self._put_off_until

    def watch(self, launch: Callable[[], Any], backend: Backend) -> Any:
        """Make one of the program's launches, and count its time."""
        self.launches += 1
        if self.launches < self._next_timed:
            result = launch()
        else:
            self._next_timed = self.launches + min(1 + self.launches // 4, _LONGEST_GAP)
            with backend.timed(self._note_time):
                result = launch()
        _CLOCK.tick(self._us)
        if _CLOCK.us - self._since_us > _WINDOW_US:
            self._since_us, self._spent_us = _CLOCK.us, 0
        self._spent_us += self._us
        return result

    def _note_time(self, us: float) -> None:
        if us > 2 * self._latest_us:  # A second look shows whether the launches have grown.
            self._next_timed = 0
        self._us, self._latest_us = min(us, self._latest_us), us

    def put_off(self, for_good: bool = False) -> None:
        """Let as many launches pass again before the key is worth tuning."""
        self._put_off_until = math.inf if for_good else 2 * self.launches + 1

    def note_winner(self, winner: SearchResult) -> None:
        """From now on, only a far longer launch is worth tuning.

        A server keeps its lengths in tensors, so one key serves them all. The costliest choose.
        """
        if self._winner is None or self._winner.date != winner.date:
            # The launch that led to a second search must not also lead to a third.
            longest = max(winner.us, _LEAST_US, self._us if self._winner else 0)
            self._enough_us, self._us, self._latest_us = _HEAVIER * longest, winner.us, winner.us
            self._winner, self.is_asked_for = winner, False
