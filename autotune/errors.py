"""The errors and the warning that users see, and helpers for wording them."""

import difflib
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_QUIET = ContextVar("is_quiet", default=False)


class AutotuneError(Exception):
    """A fault that the message explains without a traceback."""


class InputError(AutotuneError, ValueError):
    """A space, file, argument or setting cannot be used as given."""


class StoreError(AutotuneError):
    """A stored file is damaged, or comes from a newer release."""


class TuningError(AutotuneError, RuntimeError):
    """No config can serve a call."""


class DeviceLost(TuningError):
    """A config has left the GPU unusable for the rest of this process."""


class AutotuneWarning(UserWarning):
    """Tuning went on, but something deserves the user's attention."""


def warn(message: str) -> None:
    """Warn, pointing at the nearest caller outside autotune and Triton."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("autotune", "triton"):
            break
        level += 1
    warnings.warn(message, AutotuneWarning, stacklevel=level)


def advise(message: str) -> None:
    """Warn of something that only a kernel's author can act on, except under `without_advice`."""
    if not _IS_QUIET.get():
        warn(message)


@contextmanager
def without_advice() -> Iterator[None]:
    token = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Begin the message of any InputError with the file, line or argument that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def closest_name(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known name that `name` most likely misspells."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    """Return a message about an unknown name, with a suggestion or else the choices."""
    choices = list(known)
    if match := closest_name(str(name), choices):
        return f"unknown {what} {name!r}; did you mean {match!r}?"
    return f"unknown {what} {name!r}" + (f"; choose from {', '.join(choices)}" if choices else "")


def describe_error(error: BaseException) -> str:
    """Return the type of an exception's root cause, and the first line of its message."""
    while error.__cause__ is not None:
        error = error.__cause__
    # Triton's CompilationError quotes source before its message, and keeps the message apart.
    text = str(getattr(error, "error_message", None) or error).strip()
    return type(error).__name__ + (f": {text.splitlines()[0]}" if text else "")
