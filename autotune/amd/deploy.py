"""From races to a workload that runs their winners, in three steps.

`capture` runs a workload with hipBLASLt's log on, to learn its GEMMs and the solutions that serve
them. `select_races` and `export_winners` put stored winners into deployment files. `engagements`
compares a second capture with those files, because a library ignores a bad row silently.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from msgspec import Struct

from autotune import settings
from autotune.amd import deployment_files as formats
from autotune.amd.aiter import AITER_VARIABLE, AiterFile
from autotune.amd.deployment_files import MAX_FILE_BYTES, DeploymentFile, UnsupportedGemm
from autotune.amd.hipblaslt import KERNELS_VARIABLE, BenchProgram, Library, named_kernel_folder
from autotune.amd.race import RACES, Race, Solution, without_stale
from autotune.errors import InputError, warn
from autotune.files import locked, read_text, write_together
from autotune.inputs.gemm import Demand, Gemm
from autotune.inputs.logs import read_logs
from autotune.programs import Transcript, run_workload
from autotune.store.store import Store, read_if_usable, write_file
from autotune.targets import rocm_gpu_at
from autotune.terminal import progress

# Bit 32 logs a bench command for each call, and bit 2 its workspace size. The shorter summary of
# bit 64 is written only at a normal exit, which a server's workers seldom reach.
_LOG_MASK = 32 | 2
_LAST_EXPORT = f"{RACES}/last_export.json"

Outcome = Literal["written", "already there", "kept", "collision", "unfit", "no gain", "not raced"]
FileFormat = Callable[[Path, str], DeploymentFile]


def capture(
    command: Sequence[str],
    environment: Mapping[str, str],
    kept_in: Path | None = None,
    transcript: Transcript | None = None,
) -> tuple[list[Demand], int | None]:
    """Run a workload, and return its GEMMs and its status. Its logs stay if `kept_in` a folder."""
    with nullcontext(kept_in) if kept_in else TemporaryDirectory(prefix="autotune-") as folder:
        # %i becomes the process id. Without it, ranks would overwrite each other's log.
        logging = {"HIPBLASLT_LOG_MASK": str(_LOG_MASK), "HIPBLASLT_LOG_FILE": f"{folder}/%i.log"}
        environment = {**environment, **logging}
        environment.pop("HIPBLASLT_LOG_LEVEL", None)  # Any level, even 0, cancels the mask.
        status = run_workload(command, environment, transcript)
        return read_logs(sorted(Path(folder).iterdir())), status


class SelectedRaces(NamedTuple):
    """The races to export, all from one library, and the wanted GEMMs that have none."""

    library: Library
    races: list[Race]
    unraced: list[Gemm]


def select_races(
    store: Store, gemms: Sequence[Gemm], build: str | None, bench: BenchProgram | None
) -> SelectedRaces:
    """Select the current races of some GEMMs, or of all if none is given."""
    wanted, stored = {gemm.id: gemm for gemm in gemms}, []
    for path, race in store.scan(Race):
        if not str(path).startswith(f"{store.root / race.stem}."):  # Its index is for another.
            warn(f"cannot use {path}: its GEMM or build is not the one that it is named for")
        elif (not gemms or race.gemm.id in wanted) and (build or "") in str(race.library):
            stored.append(race)
    if not stored:
        raise InputError(f"no such race is stored in {store.root}; run `autotune race` first")
    races, known = without_stale(stored, bench), {race.gemm.id: race.gemm for race in stored}
    raced = {race.gemm.id for race in races}
    if stale := known.keys() - raced:
        message = (
            f"hipBLASLt was rebuilt, so the races of {len(stale)} GEMM(s) are stale and left out; "
            f"race them again, or give the --bench and the {KERNELS_VARIABLE} that they had"
        )
        if not races:
            raise InputError(message)
        warn(message)
    library, *others = libraries = dict.fromkeys(race.library for race in races)
    if others:
        raise InputError(f"choose with --build among {'; '.join(map(str, libraries))}")
    # Races may be exported on another machine than their own, so these are only warnings.
    if bench and not bench.library.is_rebuild_of(library):
        warn(f"the races ran on {library}, and their indices do not fit {bench.library} here")
    elif not (bench or library.is_committed or named_kernel_folder()):
        warn(f"{library} may have been rebuilt since the races; give --bench to check")
    unraced = [gemm for gemm in (wanted or known).values() if gemm.id not in raced]
    return SelectedRaces(library, races, unraced)


@dataclass(frozen=True)
class Placement:
    """What an export did about one GEMM."""

    gemm: Gemm
    outcome: Outcome
    index: int | None = None
    reason: str = ""

    @property
    def is_deployed(self) -> bool:
        return self.outcome in ("written", "already there")


class _LastExport(Struct):
    """Lets `verify` catch the commonest fault: a workload that was never told of the file."""

    path: str


def export_winners(
    selected: SelectedRaces, paths: Sequence[Path], file_format: FileFormat, replace: bool
) -> list[Placement]:
    """Add the winners to all of the files or to none."""
    placements, changed = [], {}
    with locked(*paths):
        for path in paths:
            before = read_text(path, MAX_FILE_BYTES) if path.exists() else ""
            file = file_format(path, before)
            placements += (placed := _place_all(file, selected, replace))
            if any(placement.is_deployed for placement in placed) and file.text() != before:
                changed[path] = file.text()
        write_together(changed)
    for path in changed:
        progress(f"wrote {path}")
    if any(placement.is_deployed for placement in placements):
        with suppress(OSError):
            write_file(settings.cache_dir() / _LAST_EXPORT, _LastExport(str(paths[0].absolute())))
    return [*dict.fromkeys(placements)]  # Several devices' files mostly say the same.


def _place_all(file: DeploymentFile, selected: SelectedRaces, replace: bool) -> list[Placement]:
    if cause := file.mismatch(selected.library):
        raise InputError(f"{cause}, but the races' indices are only for {selected.library}")
    winners = [(race.gemm, race.winner) for race in selected.races]
    winners += [(gemm, None) for gemm in selected.unraced]
    by_key: defaultdict[Hashable, list[tuple[Gemm, Solution | None]]] = defaultdict(list)
    for gemm, winner in winners:
        with suppress(UnsupportedGemm):
            by_key[file.key(gemm)].append((gemm, winner))

    def place(race: Race) -> Placement:
        gemm, winner = race.gemm, race.adopted
        if winner is None:
            return Placement(gemm, "no gain", reason=race.decision)
        try:
            key = file.key(gemm)
        except UnsupportedGemm as cause:
            return Placement(gemm, "unfit", winner.index, str(cause))
        # A row must not also serve a GEMM on which its solution was never timed or checked.
        for other, theirs in by_key[key]:
            if theirs is None or theirs.index != winner.index:
                wish = f"wants solution {theirs.index}" if theirs else "has no winner"
                reason = f"the file cannot tell it from {other}, which {wish}"
                return Placement(gemm, "collision", winner.index, reason)
        if file.holds(gemm, winner):
            return Placement(gemm, "already there", winner.index)
        if objection := file.objection(gemm, replace):
            return Placement(gemm, "kept", winner.index, objection)
        file.add(race, winner)
        is_usual = (gemm.alpha, gemm.beta) == (1, 0)
        caveat = "" if is_usual else "the row also serves every other alpha and beta, unchecked"
        return Placement(gemm, "written", winner.index, caveat)

    placements = [place(race) for race in selected.races]
    return placements + [Placement(gemm, "not raced") for gemm in selected.unraced]


def exported_files(named: Sequence[Path], command: Sequence[str]) -> list[DeploymentFile]:
    """Open the files named, else those in the workload's environment, else the last export."""
    if paths := named or _named_by_variables(command):
        return [_open(path) for path in paths]
    last = read_if_usable(settings.cache_dir() / _LAST_EXPORT, _LastExport)
    return [_open(Path(last.path))] if last and Path(last.path).exists() else []


def _named_by_variables(command: Sequence[str]) -> list[Path]:
    # The command may set variables itself, as in `env NAME=VALUE python serve.py`.
    environment = dict(os.environ) | dict(word.partition("=")[::2] for word in command)
    paths = [Path(path) for path in environment.get(AITER_VARIABLE, "").split(":") if path]
    if name := environment.get(formats.OVERRIDE_VARIABLE):
        paths.append(Path(name))
    if name := environment.get(formats.TUNABLEOP_VARIABLE):
        paths.append(formats.tunableop_path(Path(name), 0))
    for absent in (path for path in paths if not path.exists()):
        warn(f"the environment names {absent}, which does not exist")
    return [path for path in paths if path.exists()]


def _open(path: Path) -> DeploymentFile:
    text = read_text(path, MAX_FILE_BYTES)
    if text.lstrip().startswith(formats.OVERRIDE_HEADING):
        return formats.OverrideFile(path, text)
    if formats.validators_in(text):
        return formats.TunableOpFile(path, text)
    if "solidx" in text:
        gpu = rocm_gpu_at(0)
        return AiterFile(path, text, gpu.arch, gpu.cu_count) if gpu else AiterFile(path, text)
    raise InputError(f"{path} is no override file, TunableOp results file or table of aiter's")


@dataclass(frozen=True)
class Engagement:
    """An exported row, beside what a workload ran for its GEMM."""

    file: str
    gemm: Gemm
    exported: int
    ran: dict[int, int]
    """The number of calls, by solution index."""
    status: Literal["engaged", "ignored", "not logged", "not called"]


def engagements(files: Iterable[DeploymentFile], demands: Sequence[Demand]) -> Iterator[Engagement]:
    for file in files:
        calls = defaultdict(list)
        for demand in demands:
            with suppress(UnsupportedGemm):
                calls[file.key(demand.gemm)].append(demand)
        rows = defaultdict(list)  # A key may have several rows, for several GPUs or as fallbacks.
        for line in file.lines:
            if line.gemm and line.index is not None:
                rows[line.key].append((line.gemm, line.index))
        for key, listed in rows.items():
            (gemm, exported), path = listed[-1], str(file.path)
            if not calls[key]:
                yield Engagement(path, gemm, exported, {}, "not called")
            for demand in calls[key]:
                if not demand.ran:
                    yield Engagement(path, demand.gemm, exported, {}, "not logged")
                elif demand.ran.keys() <= {index for _, index in listed}:
                    yield Engagement(path, demand.gemm, exported, dict(demand.ran), "engaged")
                else:
                    yield Engagement(path, demand.gemm, exported, dict(demand.ran), "ignored")
