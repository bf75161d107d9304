"""The old home of these names."""

from autotune.store.store import DAMAGE, read_file, read_if_usable, write_file

__all__ = ["DAMAGE", "read_file", "read_if_usable", "write_file"]
