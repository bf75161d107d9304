"""Notes each tuned file that this process opens. `sitecustomize` loads it for `autotune verify`."""

from __future__ import annotations

import os
import sys

_LOG = os.environ["AUTOTUNE_OPENED_LOG"]


def _note_opened(event: str, arguments: tuple[object, ...]) -> None:
    if event == "open" and "N=" in (name := str(arguments[0])) and name.endswith(".json"):
        try:
            log = os.open(_LOG, os.O_WRONLY | os.O_APPEND)
        except OSError:  # The log is gone if this process has outlived `verify`.
            return
        os.write(log, os.fsencode(os.path.abspath(name)) + b"\0")
        os.close(log)


sys.addaudithook(_note_opened)
