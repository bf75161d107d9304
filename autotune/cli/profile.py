"""`autotune profile`: where a program's GPU time goes, and which command can tune each kernel."""

import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from autotune.cli import arguments
from autotune.cli.view import Marked, Row, View, display
from autotune.errors import InputError, TuningError
from autotune.inputs.profile import KernelTime, Kind, Profile, profile_trace, profile_workload
from autotune.store.store import Store
from autotune.terminal import duration

MOST_ROWS = 20
WIDEST_NAME = 60

_KINDS: dict[Kind, tuple[str, str | None]] = {
    "triton-tuner": ("Triton, with a tuner", "autotune run"),
    "triton-plain": ("Triton, no tuner", "autotune run --all"),
    "triton-decorated": ("Triton, our decorator", "its decorator"),
    "triton-by-name": ("Triton, by its name", "autotune run --all"),
    "gluon-plain": ("Gluon, no tuner", None),
    "inductor": ("Inductor's", None),
    "vendor-gemm": ("vendor GEMM", None),
    "other": ("other", None),
}
"""How each kind is shown, and what tunes it."""


def profile(
    workload: Annotated[
        list[str],
        typer.Argument(metavar="TRACE | -- CMD...", help="A trace of torch's, or the workload."),
    ],
    json: arguments.Json = False,
) -> None:
    """Show where a program's GPU time goes, and what can tune each kernel."""
    first, status = workload[0], None
    if is_trace := _is_trace(first):
        if workload[1:]:
            raise InputError(f"{first} is no program; give one trace, or a command after --")
        found = profile_trace(Path(first))
    else:
        found, status = profile_workload(workload)
    total = sum(timed.us for timed in found.kernels)
    if total:
        Store().save(found)
        listed = [
            structs.asdict(timed) | {"share": timed.us / total, "tuned_by": _tuned_by(timed)}
            for timed in found.kernels
        ]
        display(json, listed, profile_view(found))
    if status:
        raise TuningError(f"the workload failed with exit status {status}")
    if is_trace and not total:
        raise InputError(f"{first} has no GPU kernels; record a trace with ProfilerActivity.CUDA")
    if not total:
        no_gpu = "none of its processes used a GPU through torch, on Python 3.10 or later"
        unseen = "the profiler saw none, and KINETO_LOG_LEVEL=2 may show why"
        cause = ", ".join(found.gaps) or (unseen if found.device else no_gpu)
        raise TuningError(f"no kernel of the workload was recorded: {cause}")


def _is_trace(word: str) -> bool:
    is_only_a_file = Path(word).exists() and not shutil.which(word)
    return is_only_a_file or word.endswith((".json", ".gz"))  # It may be executable, or absent.


def _tuned_by(timed: KernelTime) -> str | None:
    is_hipblaslts = timed.kind == "vendor-gemm" and "Cijk_" in timed.kernel
    return "autotune race" if is_hipblaslts else _KINDS[timed.kind][1]


def profile_view(found: Profile) -> View:
    total = sum(timed.us for timed in found.kernels)
    shown, rest = found.kernels[:MOST_ROWS], found.kernels[MOST_ROWS:]
    shares = defaultdict[str | None, float](float)
    for timed in found.kernels:
        shares[_tuned_by(timed)] += timed.us / total
    reach = [f"{share:.0%} can be tuned by {name}" for name, share in shares.items() if name]

    def row_of(timed: KernelTime) -> Row:
        return {
            ">share": f"{timed.us / total:.1%}",
            ">time": duration(timed.us),
            ">calls": timed.calls,
            "kind": _KINDS[timed.kind][0],
            "tuned by": _tuned_by(timed),
            "kernel": Marked(_short_name(timed.kernel), "code"),
        }

    notes = [f"A process was not recorded in full: {cause}." for cause in found.gaps]
    if rest:
        notes.append(f"{len(rest)} more take {sum(timed.us for timed in rest) / total:.1%}.")
    if "autotune run --all" in shares:  # Only a launch shows all that `why_untunable` asks.
        notes.append("`run --all` leaves alone, and names, kernels with locks, waits or assembly.")
    if any(timed.kind == "triton-by-name" for timed in found.kernels):
        notes.append(
            "A trace holds only names. `autotune profile -- CMD` sees tuners and constexprs."
        )
    return View(
        title=f"{duration(total)} of GPU time in {len(found.kernels)} kernel(s)",
        where=f"{found.device or 'from a trace'}, {found.date[:10]}",
        rows=[row_of(timed) for timed in shown],
        summary="; ".join([*reach, f"{shares[None]:.0%} is out of our reach."]),
        notes=notes + [_constexprs(timed) for timed in shown if timed.constexprs],
    )


def _short_name(name: str) -> str:
    name = re.sub(r"^void |\(anonymous namespace\)::|at::native::", "", name)
    return name if len(name) <= WIDEST_NAME else f"{name[: WIDEST_NAME - 3]}..."


def _constexprs(timed: KernelTime) -> str:
    listed = (
        f"{name}={','.join(map(str, values))}" if values else name
        for name, values in timed.constexprs.items()
    )
    return f"Constexprs of {timed.kernel}: {' '.join(listed)}"
