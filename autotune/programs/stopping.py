"""Ending one of our own processes on a signal, without leaving its temporary files."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP run every `finally`, as Ctrl-C does, and then end the process as usual.

    This is never for a user's program, whose signals are its own. Under `nohup` one stays ignored.
    """
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        # A signal often comes twice, and the second must not cut the cleaning short.
        if len(received) == 1 or sys.exc_info()[1] is None:
            raise SystemExit(128 + number)

    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
