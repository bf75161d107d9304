"""The kernels that a search may start from, pinned for one GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError, warn
from autotune.hipblaslt.gemm import Gemm
from autotune.hipblaslt.results import Race
from autotune.space.values import Point
from autotune.tensilelite.config import Study, pinned
from autotune.tensilelite.logic import complete
from autotune.tensilelite.names import Decoded, decode
from autotune.tensilelite.parts import Part
from autotune.tensilelite.problem_type import fitted
from autotune.tensilelite.tree import Tree


@dataclass(frozen=True)
class Start:
    decoded: Decoded
    kernel: Point


def raced_names(race: Race) -> list[str]:
    """The correct solutions that were replayed, the fastest first."""
    solutions = [s for s in (race.challenger, race.default, *race.others) if s and s.us]
    ranked = sorted(solutions, key=lambda solution: solution.us or 0)
    return list(dict.fromkeys(s.name for s in ranked if s.name and not s.fault))


def read_name(name: str, arch: str | None, logic: Path | None) -> Decoded:
    decoded = decode(name, arch)
    return complete(decoded, logic) if logic and decoded.is_partial else decoded


def pin_starts(
    names: Sequence[str],
    gemm: Gemm,
    part: Part,
    *,
    workspace: int,
    device: int = 0,
    lean: bool = False,
    logic: Path | None = None,
    tree: Tree | None = None,
) -> tuple[Study, list[Start]]:
    """The names that can be pinned. The first of them decides the problem type."""
    study, starts, refusals = None, [], []
    for name in names:
        try:
            decoded = read_name(name, part.arch, logic)
            problem = fitted(decoded.problem_type, gemm, part.arch, lean)
        except InputError as error:
            refusals.append(f"cannot pin {name[:60]}...: {error}")
            continue
        own = study or Study(gemm, problem, part, workspace, device)
        kernel = Point(pinned(decoded, part.arch))
        if tree is not None:
            (screened,) = tree.screen(own, [kernel])
            if screened.reason:
                refusals.append(f"this TensileLite rejects {name[:60]}...: {screened.reason}")
                continue
            kernel = screened.kernel
        study = own
        starts.append(Start(decoded, kernel))
    if study is None:
        raise InputError(
            refusals[0] if refusals else "the race left no named solution to start from"
        )
    for refusal in refusals:
        warn(refusal)
    for decoded in (start.decoded for start in starts):
        if decoded.arch != part.arch:
            warn(f"the kernel is for {decoded.arch}, and is pinned for {part.arch}")
        if decoded.is_partial:
            warn(f"the pin may not be the very kernel ({'; '.join(decoded.caveats)}); try --logic")
    return study, starts
