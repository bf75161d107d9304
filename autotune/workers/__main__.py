"""`python -m autotune.workers MODULE:FUNCTION FD` calls the function with that connection."""

import sys
from multiprocessing.connection import Connection
from pkgutil import resolve_name

resolve_name(sys.argv[1])(Connection(int(sys.argv[2])))
