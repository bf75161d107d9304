"""Putting winners into a deployment file, and checking that a workload then runs them.

Finding the deployment files that a workload is meant to use.

Running a workload with hipBLASLt's log on.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from msgspec import Struct

from autotune import settings
from autotune import targets as rocm
from autotune.amd import aiter
from autotune.amd import deployment_files as override
from autotune.amd import deployment_files as tunableop
from autotune.amd import hipblaslt as kernel_files
from autotune.amd.deployment_files import MAX_FILE_BYTES, DeploymentFile, Unsupported
from autotune.amd.hipblaslt import BenchProgram, Library
from autotune.amd.race import RACES, Race, Solution, warn_if_unchecked, without_stale
from autotune.errors import InputError, warn
from autotune.files import locked, read_text, write_together
from autotune.inputs.gemm import Demand, Gemm
from autotune.inputs.logs import read_logs
from autotune.programs import run_workload
from autotune.store.codec import read_if_usable, write_file
from autotune.store.store import Store

# Commands, and the trace for its workspace size. Mask 64 is written only at a normal exit, which
# a server's workers seldom reach.
_MASK = 32 | 2


@dataclass(frozen=True)
class Capture:
    demands: list[Demand]
    status: int | None
    """The workload's, or None if the user stopped it."""
    logs: int
    """How many of its processes opened a log."""

    @property
    def why_empty(self) -> str:
        if self.status:
            return f"the workload failed with exit status {self.status} before any GEMM"
        if self.logs:
            return (
                "hipBLASLt was loaded but logged no GEMM: it may be older than ROCm 6.1, or the "
                "GEMMs went to Triton, rocBLAS or aiter's own kernels"
            )
        return (
            "no process called hipBLASLt: it needs an AMD GPU, torch may need "
            "TORCH_BLAS_PREFER_HIPBLASLT=1, and the environment does not reach into a container, "
            "sudo or another machine"
        )


def capture(command: Sequence[str], environment: Mapping[str, str] = os.environ) -> Capture:
    with TemporaryDirectory(prefix="autotune-") as folder:
        return capture_into(Path(folder), command, environment)


def capture_into(
    folder: Path, command: Sequence[str], environment: Mapping[str, str] = os.environ
) -> Capture:
    """Leaves each process's own log in the folder."""
    # Any level, even 0, cancels the mask. Without %i, ranks would overwrite each other.
    logging = {"HIPBLASLT_LOG_MASK": str(_MASK), "HIPBLASLT_LOG_FILE": f"{folder}/%i.log"}
    inherited = {name: v for name, v in environment.items() if name != "HIPBLASLT_LOG_LEVEL"}
    status = run_workload(command, inherited | logging)
    logs = sorted(folder.iterdir())
    return Capture(read_logs(logs), status, len(logs))


_NETWORK_FILE_SYSTEMS = re.compile(r"nfs.*|cifs|smb.*|lustre|gpfs|ceph|beegfs|wekafs|9p|fuse\..*")


class _LastExport(Struct):
    path: str


def _note() -> Path:
    return settings.cache_dir() / RACES / "last_export.json"


def remember_export(path: Path) -> None:
    """So that `verify` can catch the commonest fault: a workload that was never told of it."""
    with suppress(OSError):
        write_file(_note(), _LastExport(str(path.absolute())))


def exported_files(named: Sequence[Path], command: Sequence[str]) -> list[DeploymentFile]:
    """Those named, else those in the workload's environment, else the one exported last."""
    environment = dict(os.environ) | dict(word.partition("=")[::2] for word in command)
    paths = [Path(path) for path in environment.get(aiter.VARIABLE, "").split(":") if path]
    if name := environment.get(override.OVERRIDE_VARIABLE):
        paths.append(Path(name))
    if name := environment.get(tunableop.TUNABLEOP_VARIABLE):
        paths.append(tunableop.device_path(Path(name), 0))
    for absent in (path for path in paths if not (named or path.exists())):
        warn(f"the environment names {absent}, which does not exist")
    return [_open(path) for path in named or [*filter(Path.exists, paths)] or _last_export()]


def _last_export() -> list[Path]:
    last = read_if_usable(_note(), _LastExport)
    return [Path(last.path)] if last and Path(last.path).exists() else []


def _open(path: Path) -> DeploymentFile:
    text = read_text(path, MAX_FILE_BYTES)
    if text.lstrip().startswith(override.FIRST_LINE):
        return override.OverrideFile(path, text)
    if tunableop.validators_in(text):
        return tunableop.TunableOpFile(path, text)
    if "solidx" in text:
        gpu = rocm.gpu_at(0)
        return aiter.AiterFile(path, text, *((gpu.arch, gpu.cu_count) if gpu else ("", None)))
    raise InputError(f"{path} is no override file, TunableOp results file or table of aiter's")


def network_file_system(path: Path, mounts: Path = Path("/proc/mounts")) -> str | None:
    """The kind of file system that a path lies on, if that is reached over a network."""
    with suppress(OSError):
        table = [line.split() for line in mounts.read_text(errors="replace").splitlines()]
        kinds = {Path(fields[1].replace(r"\040", " ")): fields[2] for fields in table}
        kind = next((kinds[each] for each in path.resolve().parents if each in kinds), "")
        return kind if _NETWORK_FILE_SYSTEMS.fullmatch(kind) else None
    return None


Placed = Literal["written", "already there", "kept", "collision", "unfit", "no gain", "not raced"]

ParseFile = Callable[[Path, str], DeploymentFile]
"""Takes a path and the text that is there, which is empty for a new file."""

_Sharing = defaultdict[Hashable, list[tuple[Gemm, Solution | None]]]
"""The GEMMs behind each of a file's keys, with their winners."""


@dataclass(frozen=True)
class Placement:
    gemm: Gemm
    outcome: Placed
    index: int | None = None
    reason: str = ""


@dataclass(frozen=True)
class Selection:
    """The races to export, all from one library."""

    library: Library
    races: list[Race]
    unraced: list[Gemm]

    def export(
        self, paths: Sequence[Path], parse: ParseFile, replace: bool = False
    ) -> tuple[list[Placement], list[Path]]:
        """Add the winners to all of the files or to none. Also returns those that changed."""
        placements: dict[Placement, None] = {}  # Several devices' files mostly say the same.
        changed = {}
        with locked(*paths):
            for path in paths:
                file = parse(path, read_text(path, MAX_FILE_BYTES) if path.exists() else "")
                placed = self.place(file, replace)
                placements |= dict.fromkeys(placed)
                outcomes = {each.outcome for each in placed}
                if "written" in outcomes or ("already there" in outcomes and file.has_gained_rows):
                    changed[path] = file.text()
            write_together(changed)
        return [*placements], [*changed]

    def place(self, file: DeploymentFile, replace: bool = False) -> list[Placement]:
        """Add the adopted winners to a file's entries, and say what became of every GEMM."""
        if cause := file.mismatch(self.library):
            raise InputError(
                f"{cause}, but the races ran on {self.library}; an index means something else in "
                "every other build"
            )
        sharing: _Sharing = defaultdict(list)
        raced = [(race.gemm, race.winner) for race in self.races]
        for gemm, winner in [*raced, *((gemm, None) for gemm in self.unraced)]:
            with suppress(Unsupported):
                sharing[file.key(gemm)].append((gemm, winner))
        placements = [_place(file, race, sharing, replace) for race in self.races]
        return placements + [Placement(gemm, "not raced") for gemm in self.unraced]


def select_races(
    gemms: Sequence[Gemm] | None, build: str | None, bench: BenchProgram | None
) -> Selection:
    wanted = {gemm.id: gemm for gemm in gemms or ()}
    races = [r for r in _stored_races() if gemms is None or r.gemm.id in wanted]
    races = [race for race in races if (build or "") in str(race.library)]
    if not races:
        raise InputError(f"no such race is stored in {Store().root}; run `autotune race` first")
    wanted = wanted or {race.gemm.id: race.gemm for race in races}
    stored, races = {race.gemm.id for race in races}, without_stale(races, bench)
    raced = {race.gemm.id for race in races}
    stale = (
        f"hipBLASLt was rebuilt, so the races of {len(stored - raced)} GEMM(s) are stale and left "
        f"out; race them again, or give the --bench and the {kernel_files.VARIABLE} that they had"
    )
    if not races:
        raise InputError(stale)
    if stored - raced:
        warn(stale)
    libraries = list(dict.fromkeys(race.library for race in races))
    if len(libraries) > 1:
        raise InputError(f"choose with --build among {'; '.join(map(str, libraries))}")
    warn_if_unchecked(libraries[0], bench)
    return Selection(libraries[0], races, [g for id, g in wanted.items() if id not in raced])


def _stored_races() -> Iterator[Race]:
    """If a race's GEMM or build has changed since it was filed, its index is for another."""
    store = Store()
    for path, race in store.each(Race):
        if str(path).startswith(f"{store.root / race.stem}."):
            yield race
        else:
            warn(f"cannot use {path}: its GEMM or build is not the one that it is named for")


def _place(file: DeploymentFile, race: Race, sharing: _Sharing, replace: bool) -> Placement:
    gemm, winner = race.gemm, race.adopted
    if winner is None:
        return Placement(gemm, "no gain", reason=race.decision)
    try:
        key = file.key(gemm)
    except Unsupported as cause:
        return Placement(gemm, "unfit", winner.index, str(cause))
    # The row would also serve a GEMM on which its solution was never timed or checked.
    for other, theirs in sharing[key]:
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


@dataclass(frozen=True)
class Engagement:
    """An exported row, beside what a workload did."""

    file: str
    gemm: Gemm
    exported: int
    ran: dict[int, int]
    """Calls by solution index."""
    status: Literal["engaged", "ignored", "not logged", "not called"]


def engagements(files: Iterable[DeploymentFile], demands: Sequence[Demand]) -> Iterator[Engagement]:
    for file in files:
        calls = defaultdict(list)
        for demand in demands:
            with suppress(Unsupported):
                calls[file.key(demand.gemm)].append(demand)
        indices = defaultdict(set)  # A key may have several rows, for several GPUs or as fallbacks.
        rows = [(e.key, e.gemm, e.index) for e in file.lines if e.gemm and e.index is not None]
        for key, _, index in rows:
            indices[key].add(index)
        for key, gemm, index in {row[0]: row for row in rows}.values():
            if not calls[key]:
                yield Engagement(str(file.path), gemm, index, {}, "not called")
            for demand in calls[key]:
                call = (str(file.path), demand.gemm, index, dict(demand.ran))
                if not demand.ran:
                    yield Engagement(*call, "not logged")
                else:
                    yield Engagement(
                        *call, "engaged" if {*demand.ran} <= indices[key] else "ignored"
                    )
