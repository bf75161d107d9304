"""`python -m autotune.device FD MODULE:FUNCTION [--detach]` calls a function on a connection."""

import os
import signal
import sys
from multiprocessing.connection import Connection
from pkgutil import resolve_name

signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignoring it is inherited, and would break `wait`.
if "--detach" in sys.argv and os.fork():
    os._exit(0)
resolve_name(sys.argv[2])(Connection(int(sys.argv[1])))
