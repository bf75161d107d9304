"""The two helper processes. Starting them needs neither torch nor Triton."""

from autotune import settings
from autotune.workers.jobs import ForkServer

COMPILE_SERVER = ForkServer("compile", "autotune.backends.triton_api:prepare_to_compile")
"""It loads Triton but not torch."""
SANDBOX_SERVER = ForkServer("sandbox", "autotune.backends.gpu:preload")
"""It loads torch but touches no GPU, so that its forks can."""


def start_helpers(isolate: bool) -> None:
    """Each takes seconds to load, which a caller can spend on loading torch itself."""
    if not settings.interpreting():
        for server in (COMPILE_SERVER, SANDBOX_SERVER)[: 1 + isolate]:
            server.connection()


def stop_helpers() -> None:
    for server in (COMPILE_SERVER, SANDBOX_SERVER):
        if server.is_running:
            server.stop()
