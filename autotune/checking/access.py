"""This has moved to `observer`."""

from autotune.checking.observer import access as access
