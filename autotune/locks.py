"""Locks that a fork of this process can still take."""

import os
import threading
from weakref import WeakSet

_LOCKS: "WeakSet[threading.RLock]" = WeakSet()


def new_lock() -> "threading.RLock":
    """A reentrant lock. A fork frees it, unless the thread that forked is the one that holds it."""
    _LOCKS.add(lock := threading.RLock())
    return lock


def _free_locks_of_lost_threads() -> None:
    for lock in _LOCKS:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_free_locks_of_lost_threads)
