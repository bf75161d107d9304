"""Starting the helper processes before torch loads, but only if there is sure to be a search."""

from collections.abc import Iterable, Mapping

from autotune import settings
from autotune.backends.helpers import start_helpers
from autotune.store.records import Record
from autotune.store.store import Store


def start_helpers_if_needed(
    kernel: str, shapes: Iterable[Mapping[str, int]], retune: bool, isolate: bool
) -> None:
    """In any other case they start at the first miss. Only the store's file names are read."""
    if settings.frozen():
        return
    names = " ".join(path.name for path in Store().paths(Record.PATTERN))
    # The bundled kernels' keys hold N and K as they are. A user's key could be anything.
    exact = [] if ":" in kernel else [s for s in shapes if s.keys() >= {"N", "K"}]
    is_new = not names or any("N={N},K={K}".format(**sizes) not in names for sizes in exact)
    if retune or settings.retune() or (is_new and not settings.table()):
        start_helpers(isolate)
