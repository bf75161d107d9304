"""This has moved to `checker`."""

from autotune.checking.checker import differences as differences
