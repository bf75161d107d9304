"""Letting the exceptions of a program's signal handlers through a search.

A search catches many errors, and takes them for a config's or a file's. A handler can raise at any
of those places, and its exception belongs to the program.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class _Carried(BaseException):
    """Takes a handler's exception past every `except Exception`."""


class _Handler:
    is_carrying = False

    def __init__(self, programs: Callable[[int, FrameType | None], Any]) -> None:
        self.programs = programs

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.programs(number, frame)
        except Exception as error:
            if _Handler.is_carrying:
                raise _Carried(error) from None
            raise


# A fork never returns to the frame that would unwrap an exception.
os.register_at_fork(after_in_child=lambda: setattr(_Handler, "is_carrying", False))


@contextmanager
def handlers_heard() -> Iterator[None]:
    if _Handler.is_carrying or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in range(1, signal.NSIG)}
    wrapped = {
        number: _Handler(handler)
        for number, handler in handlers.items()
        if callable(handler) and handler is not signal.default_int_handler
    }
    try:
        _Handler.is_carrying = True
        for number, wrapper in wrapped.items():
            signal.signal(number, wrapper)
        yield
    except _Carried as carried:
        raise carried.args[0] from None
    finally:
        _Handler.is_carrying = False
        for number, wrapper in wrapped.items():
            if id(signal.getsignal(number)) == id(wrapper):  # Or the program has set another.
                signal.signal(number, wrapper.programs)
