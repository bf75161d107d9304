"""The two ways in which a launch can end early."""

import pytest


class Unsupported(pytest.fail.Exception):
    """The emulator's own gap, which fails the test until `instructions` fills it.

    It is no `Exception`, so the tuner cannot take it for a config's failure and go on.
    """

    def __init__(self, what):
        super().__init__(f"the emulator lacks {what}")


class KernelFault(RuntimeError):
    """The kernel's doing: an access out of bounds, or a loop with no end."""
