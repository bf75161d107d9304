"""Racing a rebuilt library, to see that it picks a winner, which is right and faster.

Merging winners into the shipped logic, in a folder of its own. The checkout is only read.

What a finished search leaves in its folder, for deploying and confirming its kernel.
"""

import os
import random
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import yaml
from msgspec import Struct

from autotune.amd.hipblaslt import VARIABLE as LIBRARY_PATH
from autotune.amd.hipblaslt import BenchProgram
from autotune.amd.race import FINAL_REPLAYS, Race, Solution, race_gemm
from autotune.amd.tensile_config import with_header_for
from autotune.amd.tensile_names import decode
from autotune.amd.tensile_problem import Part
from autotune.amd.tensile_runner import Tree
from autotune.amd.tensile_search import changes
from autotune.errors import InputError, TuningError
from autotune.files import read_text, write_atomically
from autotune.inputs.gemm import Demand, Gemm
from autotune.programs import run_tool
from autotune.search.verdict import Gain, judge
from autotune.store.codec import read_file, write_file
from autotune.yaml_files import LOADER

_FILE = "winner.json"


class Winner(Struct, frozen=True):
    name: str
    gemm: Gemm
    workspace: int
    part: Part
    logic: str | None
    """Its logic file, relative to the folder."""
    objection: str | None
    """Why it should not be deployed."""


def write_winner(folder: Path, winner: Winner) -> None:
    write_file(folder / _FILE, winner)


def read_winners(folders: list[Path]) -> dict[Path, Winner]:
    """By their own folders. Each that is named is one search's, or holds several."""
    winners: dict[Path, Winner] = {}
    for folder in folders:
        if not (found := [*folder.glob(_FILE)] or sorted(folder.glob(f"*/{_FILE}"))):
            raise InputError(
                f"{folder} holds no finished search ({_FILE}); run `tensile tune` with it as "
                "--output, which reuses the runs that are there"
            )
        winners |= {path.parent.resolve(): read_file(path, Winner) for path in found}
    return winners


_SECONDS = 3600
_MARK = ".autotune"
"""Shows that a folder of logic is ours to replace."""
_HEADER_BYTES = 2**15
_SOLUTIONS = re.compile(r"(?m)^(- - |Solutions:|DefaultSolution:)")


class Merged(NamedTuple):
    winner: Winner
    file: Path
    """Below the folder of logic."""
    is_new: bool
    """Whether no file had its problem type."""


def merge(winners: Mapping[Path, Winner], tree: Tree, shipped: Path, logic: Path) -> list[Merged]:
    """Fill `logic` with what is shipped for this GPU, and the winners. It is all or nothing."""
    if logic.exists() and not (logic / _MARK).exists():
        raise InputError(f"{logic} was not made by `tensile deploy`; name another --output")
    if logic.resolve().is_relative_to(shipped.resolve()):
        raise InputError(f"--output must lie outside {shipped}")
    logic.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".merging-", dir=logic.parent) as scratch:
        draft = Path(scratch, "logic")
        for schedule in {winner.part.schedule for winner in winners.values()}:
            if not (shipped / schedule).is_dir():
                raise InputError(f"{shipped} has no {schedule}/; name asm_full with --logic")
            shutil.copytree(shipped / schedule, draft / schedule, copy_function=_link)
        (draft / _MARK).touch()
        merged = [_merge_one(folder, winner, tree, draft) for folder, winner in winners.items()]
        if logic.exists():
            logic.rename(Path(scratch, "earlier"))
        draft.rename(logic)
    return merged


def _link(source: str, target: str) -> None:
    """One GPU's logic is too large to copy for the sake of a file or two."""
    Path(target).symlink_to(Path(source).resolve())


def _merge_one(search: Path, winner: Winner, tree: Tree, logic: Path) -> Merged:
    if winner.logic is None:
        raise InputError(f"the search in {search} has no logic file")
    ours, part = search / winner.logic, winner.part.as_known_to(logic)
    text = with_header_for(part, read_text(ours))
    if (problem_type := _problem_type(ours)) is None:
        raise InputError(f"{ours} is not a logic file")
    (folder := _equality_folder(logic, part)).mkdir(parents=True, exist_ok=True)
    if target := _counterpart(folder, problem_type, winner):
        text = _merged_by(tree, target, text)
        target.unlink()  # Or the write would follow the link into the checkout.
    path = target or folder / ours.name
    while target is None and path.exists():
        path = path.with_stem(f"{path.stem}_tuned")
    write_atomically(path, text)
    return Merged(winner, path.relative_to(logic), target is None)


def _equality_folder(logic: Path, part: Part) -> Path:
    """Some releases have no folder for the part below its schedule's."""
    own, flat = logic / part.logic_folder, logic / part.schedule / "Equality"
    return flat if part.is_flagship and flat.is_dir() and not own.parent.is_dir() else own


def _counterpart(folder: Path, ours: dict[str, Any], winner: Winner) -> Path | None:
    """The file for this problem type. Its name need not be ours, as spellings have changed."""

    def has_our_type(path: Path) -> bool:
        theirs = _problem_type(path)
        return theirs is not None and all(ours.get(n, v) == v for n, v in theirs.items())

    gemm = winner.gemm
    size = re.compile(rf"\[{gemm.m}, {gemm.n}, {gemm.batch_count}, {gemm.k}[],]".encode())
    # Of several, one that lists the size: its entry would otherwise stay, and compete with ours.
    fitting = filter(has_our_type, sorted(folder.glob("*.yaml")))
    return max(fitting, key=lambda path: bool(size.search(path.read_bytes())), default=None)


def _problem_type(path: Path) -> dict[str, Any] | None:
    """From the file's header, since the whole can take a minute to parse."""
    with path.open(errors="replace") as file:
        header = _SOLUTIONS.split(file.read(_HEADER_BYTES))[0]
    try:
        data = yaml.load(header, LOADER)
        return dict(data["ProblemType"] if isinstance(data, dict) else data[4]) or None
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        return None


def _merged_by(tree: Tree, shipped: Path, addition: str) -> str:
    """The tool pairs files by name and may rewrite them, so it gets copies."""
    with TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in ("Equality", "addition", "merged")]
        for folder in folders:
            folder.mkdir()
        base, added, result = (folder / shipped.name for folder in folders)
        shutil.copyfile(shipped, base)
        added.write_text(addition)
        # The scores in the two files come from different machines, so they must not decide.
        done = run_tool(
            [*tree.command("merge-library"), *folders, "--force_merge", "true"], _SECONDS
        )
        if done.failure or not result.is_file():
            said = " ".join(done.errors.split())[-300:]
            cause = done.failure or "it wrote no file"
            raise TuningError(f"TensileLite cannot merge into {shipped.name} ({cause}): {said}")
        return result.read_text()


@dataclass(frozen=True)
class Confirmation:
    winner: Winner
    race: Race
    """On the rebuilt library."""
    gain: Gain | None
    """Against the best solution of the library in use."""
    objection: str | None


def find_library(folder: Path, arch: str) -> Path:
    """Where the index lies, which is what the variable must name. Releases differ in its depth."""
    for each in (folder, folder / "library", folder / arch, folder / "library" / arch):
        if any(each.glob(f"TensileLibrary*_{arch}.*")):
            return each.resolve()
    raise InputError(
        f"{folder} holds no library for {arch} (TensileLibrary_lazy_{arch}.dat); "
        "build it with the command that `tensile deploy` prints"
    )


def confirm(
    winner: Winner, library: Path, bench: Path | None, device: int, report: Callable[[str], None]
) -> Confirmation:
    in_use = os.environ.get(LIBRARY_PATH)
    if in_use and Path(in_use).resolve() == library:
        raise InputError(f"unset {LIBRARY_PATH}, so that there is another library to compare with")
    demand = Demand(winner.gemm, workspace=winner.workspace)
    old_bench, new_bench = BenchProgram(bench, device), BenchProgram(bench, device)
    if old_bench.library.gfx != winner.part.arch:
        raise InputError(
            f"the kernel is for {winner.part}, but this GPU is {old_bench.library.gfx}"
        )
    with _loading(str(library)):
        race, _ = race_gemm(demand, new_bench, retune=True, report=report)
    if objection := _objection(winner, race):
        return Confirmation(winner, race, None, objection)
    before, _ = race_gemm(demand, old_bench, report=report)
    if before.winner is None or race.default is None:
        return Confirmation(winner, race, None, "the library in use has nothing to compare it with")

    report("replaying the two libraries in turns")
    sides = [(str(library), new_bench, race.default), (in_use, old_bench, before.winner)]
    samples: list[list[float]] = [[], []]
    for _ in range(FINAL_REPLAYS):
        for side in random.Random().sample(range(2), 2):
            path, program, solution = sides[side]
            with _loading(path):
                samples[side].append(_replay(program, winner, solution))
    gain = judge(samples[0], samples[1], "best of the library in use")
    objection = None if gain.verdict == "faster" else f"it does not beat the {gain.baseline}"
    return Confirmation(winner, race, gain, objection)


def _objection(winner: Winner, race: Race) -> str | None:
    if race.default is None:
        return f"the rebuilt library could not be raced: {race.notes[-1]}"
    if _is_named(race.default, winner.name):
        return race.default.fault and f"it fails in hipblaslt-bench: {race.default.fault}"
    if race.adopted and _is_named(race.adopted, winner.name):
        return "it wins the race, but is not the library's own pick; select it with `export`"
    return f"the rebuilt library picks another solution, {race.default.name or race.default.index}"


def _is_named(solution: Solution, name: str) -> bool:
    """Merging and building name a solution afresh, so its parameters are compared."""
    try:
        return not changes(decode(name), decode(solution.name))
    except InputError:
        return False


def _replay(bench: BenchProgram, winner: Winner, solution: Solution) -> float:
    assert solution.us is not None
    run = bench.replay(winner.gemm, winner.workspace, solution.index, solution.us)
    us = next((row.us for row in run.rows if row.index == solution.index), None)
    if run.failure or us is None:
        raise TuningError(f"solution {solution.index} fails: {run.failure or 'it has no time'}")
    return us


@contextmanager
def _loading(library: str | None) -> Iterator[None]:
    """The bench inherits the variable, and a race is filed under the library that it names."""
    before = os.environ.pop(LIBRARY_PATH, None)
    os.environ.update({LIBRARY_PATH: library} if library else {})
    try:
        yield
    finally:
        os.environ.pop(LIBRARY_PATH, None)
        os.environ.update({LIBRARY_PATH: before} if before else {})
