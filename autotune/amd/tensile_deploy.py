"""From a search's winner to a hipBLASLt that runs it.

A search leaves a `TensileWinner` in its folder. `merge_winners` adds winners to a copy of
hipBLASLt's logic files, from which the user builds a new folder of kernels. `confirm_winner` then
races that library, to see that it picks the winner, and that the winner is right and faster.
"""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import yaml
from msgspec import Struct

from autotune.amd.hipblaslt import KERNELS_VARIABLE, BenchProgram
from autotune.amd.race import Race, Solution, race_gemm, replay_in_turns
from autotune.amd.tensile_names import decode
from autotune.amd.tensile_problem import Part
from autotune.amd.tensile_runner import RUN_SECONDS, Tree
from autotune.errors import InputError, TuningError, warn
from autotune.files import read_text, write_atomically
from autotune.inputs.gemm import Demand, Gemm
from autotune.programs import run_tool
from autotune.search.verdict import Gain, judge
from autotune.store.store import Store, read_file
from autotune.terminal import progress
from autotune.yaml_files import TOOL_FILE_LOADER

WINNER_FILE = "winner.json"

_MARK = ".autotune"  # This file shows that a folder of logic files is ours to replace.
_HEADER_BYTES = 2**15


class TensileWinner(Struct, frozen=True):
    name: str
    gemm: Gemm
    workspace: int
    part: Part
    logic: str | None
    """Its logic file, relative to the search's folder."""
    objection: str | None
    """The reason not to deploy it."""


def read_winners(folders: list[Path], force: bool) -> tuple[dict[Path, TensileWinner], str]:
    """Return the winners to deploy, by their searches' folders, and their one architecture.

    Each folder is one search's, or holds several. `force` overrules a search's objection.
    """
    winners: dict[Path, TensileWinner] = {}
    for folder in folders:
        if not (found := [*folder.glob(WINNER_FILE)] or sorted(folder.glob(f"*/{WINNER_FILE}"))):
            raise InputError(
                f"{folder} holds no finished search ({WINNER_FILE}); run `tensile tune` with it as "
                "--output, which reuses the runs that are there"
            )
        winners |= {path.parent.resolve(): read_file(path, TensileWinner) for path in found}
    refused = [folder for folder, winner in winners.items() if winner.objection and not force]
    reasons = [f"{folder} is left out: {winners.pop(folder).objection}" for folder in refused]
    if not winners:
        raise InputError(f"{reasons[0]}; --force takes it all the same")
    for reason in reasons:
        warn(reason)
    arch, *others = sorted({winner.part.arch for winner in winners.values()})
    if others:
        raise InputError(f"the winners are for {arch} and {others[0]}; make a library for each")
    return winners, arch


def merge_winners(
    winners: Mapping[Path, TensileWinner], tree: Tree, shipped: Path, logic: Path
) -> list[tuple[Path, bool]]:
    """Fill `logic` with the winners and their GPU's shipped files, entirely or not at all.

    Returns each winner's file within `logic`, and whether no shipped file had its problem type.
    """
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
    """Link in place of copying, as one GPU's logic files are large and few of them change."""
    Path(target).symlink_to(Path(source).resolve())


def _merge_one(search: Path, winner: TensileWinner, tree: Tree, logic: Path) -> tuple[Path, bool]:
    if winner.logic is None:
        raise InputError(f"the search in {search} has no logic file")
    ours, part = search / winner.logic, winner.part.as_known_to(logic)
    text = part.with_header(read_text(ours))
    if (problem_type := _problem_type(ours)) is None:
        raise InputError(f"{ours} is not a logic file")
    folder, flat = logic / part.logic_folder, logic / part.schedule / "Equality"
    if part.is_flagship and flat.is_dir() and not folder.parent.is_dir():
        folder = flat  # Some releases have no folder for the part below its schedule's.
    folder.mkdir(parents=True, exist_ok=True)
    if target := _counterpart(folder, problem_type, winner.gemm):
        text = _merged_by(tree, target, text)
        target.unlink()  # Otherwise the write would follow the link into the checkout.
    path = target or folder / ours.name
    while target is None and path.exists():
        path = path.with_stem(f"{path.stem}_tuned")
    write_atomically(path, text)
    return path.relative_to(logic), target is None


def _counterpart(folder: Path, ours: dict[str, Any], gemm: Gemm) -> Path | None:
    """Find the shipped file for a problem type by its header, as files' names have changed."""

    def has_our_type(path: Path) -> bool:
        theirs = _problem_type(path)
        return theirs is not None and all(ours[key] == theirs[key] for key in ours.keys() & theirs)

    size = re.compile(rf"\[{gemm.m}, {gemm.n}, {gemm.batch_count}, {gemm.k}[],]".encode())
    # Prefer a file that lists the size. Its entry would otherwise stay, and compete with ours.
    fitting = filter(has_our_type, sorted(folder.glob("*.yaml")))
    return max(fitting, key=lambda path: bool(size.search(path.read_bytes())), default=None)


def _problem_type(path: Path) -> dict[str, Any] | None:
    """Read only a logic file's header, since the whole can take a minute to parse."""
    with path.open(errors="replace") as file:
        header = re.split(r"(?m)^(- - |Solutions:|DefaultSolution:)", file.read(_HEADER_BYTES))[0]
    try:
        data = yaml.load(header, TOOL_FILE_LOADER)
        return dict(data["ProblemType"] if isinstance(data, dict) else data[4]) or None
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        return None


def _merged_by(tree: Tree, shipped: Path, addition: str) -> str:
    """Run TensileLite's merge on copies, since it pairs files by name and may rewrite them."""
    with TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in ("Equality", "addition", "merged")]
        for folder in folders:
            folder.mkdir()
        base, added, result = (folder / shipped.name for folder in folders)
        shutil.copyfile(shipped, base)
        added.write_text(addition)
        # The scores in the two files come from different machines, so they must not decide.
        command = [*tree.command("merge-library"), *map(str, folders), "--force_merge", "true"]
        done = run_tool(command, RUN_SECONDS)
        if done.failure or not result.is_file():
            said = " ".join(done.errors.split())[-300:]
            cause = done.failure or "it wrote no file"
            raise TuningError(f"TensileLite cannot merge into {shipped.name} ({cause}): {said}")
        return result.read_text()


def find_library(folder: Path, arch: str) -> Path:
    """Find the folder with a built library's index, at any depth that some release has used."""
    for place in (folder, folder / "library", folder / arch, folder / "library" / arch):
        if any(place.glob(f"TensileLibrary*_{arch}.*")):
            return place.resolve()
    raise InputError(
        f"{folder} holds no library for {arch} (TensileLibrary_lazy_{arch}.dat); "
        "build it with the command that `tensile deploy` prints"
    )


class Confirmation(NamedTuple):
    default: Solution | None
    """The rebuilt library's own pick, which should be the winner."""
    objection: str | None
    gain: Gain | None = None
    """That pick against the best solution of the library in use."""


def confirm_winner(
    winner: TensileWinner, library: Path, in_use: BenchProgram, store: Store
) -> Confirmation:
    if in_use.kernel_folder and in_use.kernel_folder.resolve() == library:
        raise InputError(f"unset {KERNELS_VARIABLE}, to have another library to compare with")
    if in_use.library.gfx != winner.part.arch:
        raise InputError(f"the kernel is for {winner.part}, but this GPU is {in_use.library.gfx}")
    demand = Demand(winner.gemm, workspace=winner.workspace)
    rebuilt = BenchProgram(Path(in_use.program), in_use.device, kernel_folder=library)
    race, _ = race_gemm(demand, rebuilt, store, retune=True)
    pick = race.default
    if objection := _objection(winner, race):
        return Confirmation(pick, objection)
    best = race_gemm(demand, in_use, store)[0].winner
    if not (pick and best and best.us):
        return Confirmation(pick, "the library in use has nothing to compare it with")

    progress("  replaying the two libraries in turns")
    new, old = (rebuilt, pick.index), (in_use, best.index)
    samples, faults = replay_in_turns(winner.gemm, winner.workspace, [new, old], best.us)
    for (_, index), fault in faults.items():
        raise TuningError(f"solution {index} fails: {fault}")
    gain = judge(samples[new], samples[old], "best of the library in use")
    objection = None if gain.verdict == "faster" else f"it does not beat the {gain.baseline}"
    return Confirmation(pick, objection, gain)


def _objection(winner: TensileWinner, race: Race) -> str | None:
    def is_winner(solution: Solution) -> bool:
        # Merging and building name a solution afresh, so its parameters are compared.
        try:
            return not decode(solution.name).changes_from(decode(winner.name))
        except InputError:
            return False

    if race.default is None:
        return f"the rebuilt library could not be raced: {race.notes[-1]}"
    if is_winner(race.default):
        return race.default.fault and f"it fails in hipblaslt-bench: {race.default.fault}"
    if race.adopted and is_winner(race.adopted):
        return "it wins the race, but is not the library's own pick; select it with `export`"
    return f"the rebuilt library picks another solution, {race.default.name or race.default.index}"
