"""Compiling in worker processes, and reading what the compiler made. None of it needs torch."""
