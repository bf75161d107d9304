"""The tuned files that a server looks for."""

from collections.abc import Sequence

from autotune.servers.tuned_files import TunedFile
from autotune.terminal import print_table, say


def print_tuned_files(files: Sequence[TunedFile], server: str) -> None:
    if not files:
        say(f"{server} reads no tuned file for this model. `autotune compare` takes its GEMMs.")
        return
    print_table(
        ["op", ">E", ">topk", ">N", ">K", "for", "file"],
        ((f.op, f.E, f.topk, f.N, f.K, ", ".join(f.projections) or None, f.file) for f in files),
    )
