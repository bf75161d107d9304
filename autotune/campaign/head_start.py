"""What a tuning command does before it loads Triton, so as to end sooner."""

import gc
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module

from autotune import settings
from autotune.backends.helpers import start_helpers
from autotune.store.records import Record
from autotune.store.store import Store


def start_helpers_if_needed(
    kernel: str, shapes: Iterable[Mapping[str, int]], retune: bool, isolate: bool
) -> None:
    """Start them while torch loads, if the store's file names show that there will be a search."""
    if settings.frozen():
        return
    names = " ".join(path.name for path in Store().paths(Record.PATTERN))
    # The bundled kernels' keys hold N and K as they are. A user's key could be anything.
    exact = [] if ":" in kernel else [s for s in shapes if s.keys() >= {"N", "K"}]
    is_new = not names or any("N={N},K={K}".format(**sizes) not in names for sizes in exact)
    if retune or settings.retune() or (is_new and not settings.table()):
        start_helpers(isolate)


def load_torch_beside_helpers(isolate: bool) -> None:
    """For a command that is all but sure to compile."""
    start_helpers(isolate)
    load_torch()


def load_torch() -> None:
    """Keep torch's objects out of garbage collection: scanning them slows tuning and the exit.

    Triton must load later. Its bindings report as leaks whatever is not collected at exit.
    """
    import_module("torch")
    if "triton" not in sys.modules:
        gc.freeze()
