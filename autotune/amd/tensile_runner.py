"""Running TensileLite: each time in a fresh folder, under a limit, and reusing finished runs.

What a run measured, from its CSV and its log.

The user's TensileLite tree: where its tools are, and which candidates it accepts.
"""

import csv
import itertools
import json
import math
import os
import re
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from msgspec import Struct

from autotune import targets as rocm
from autotune.amd.tensile_config import RunSetup
from autotune.amd.tensile_names import LATER_SWITCHES, TYPES, Types, typed
from autotune.errors import InputError, warn
from autotune.files import read_text, write_atomically
from autotune.fingerprint import digest
from autotune.programs import MAX_RESULT_BYTES, run_tool
from autotune.space.values import Point
from autotune.store.codec import read_if_usable, write_file
from autotune.store.records import require_positive
from autotune.tables import number_in

LOGIC = "library/src/amd_detail/rocblaslt/src/Tensile/Logic/asm_full"

Tool = Literal["run", "merge-library", "create-library"]
"""As the newest releases name them. Earlier ones have a script for each."""

_SCRIPTS: dict[Tool, tuple[str, ...]] = {
    "run": ("bin/Tensile",),
    "merge-library": ("bin/TensileMergeLibrary", "Utilities/merge.py"),
    "create-library": ("bin/TensileCreateLibrary",),
}
_CLIENT = "build_tmp/tensilelite/client/tensilelite-client"
_SCRIPT = Path(__file__).with_name("tensile_screen.py")
_SECONDS = 900


@dataclass(frozen=True)
class Screened:
    kernel: Point
    """Less the parameters that the tree does not have."""
    name: str | None = None
    reason: str | None = None


class Tree:
    def __init__(self, path: Path, python: str = sys.executable) -> None:
        homes = (path / "projects/hipblaslt/tensilelite", path / "tensilelite", path, path.parent)
        packages = (home / name for home in homes for name in ("tensilelite", "Tensile"))
        package = next((p for p in packages if (p / "Common/ValidParameters.py").is_file()), None)
        if package is None or not path.exists():
            raise InputError(
                f"{path} is not a TensileLite of ROCm 7 or later: it has no "
                "Common/ValidParameters.py in a package named tensilelite or Tensile"
            )
        self.package, self.python = package.absolute(), python
        self.home = self.package.parent

    @property
    def logic(self) -> Path | None:
        """The shipped logic files, if the tree lies in a checkout of hipBLASLt."""
        folder = self.home.resolve().parent / LOGIC
        return folder if folder.is_dir() else None

    def command(self, tool: Tool) -> list[str]:
        for script in _SCRIPTS[tool]:
            if (self.package / script).is_file():
                return [self.python, str(self.package / script)]
        if not (self.package / "__main__.py").is_file():
            raise InputError(f"{self.package} has neither {_SCRIPTS[tool][0]} nor __main__.py")
        paths = os.pathsep.join(filter(None, [str(self.home), os.environ.get("PYTHONPATH")]))
        return ["env", f"PYTHONPATH={paths}", self.python, "-m", self.package.name, tool]

    def client(self, given: Path | None) -> Path | None:
        """The client to name in a run. None if the tree builds its own, or is bound to one."""
        if not self._mentions("--prebuilt-client", "Tensile.py", "tensilelite.py"):
            if given is not None:
                bind = [self.python, "-m", "tensilelite_configure_client", "--client"]
                raise InputError(
                    "this TensileLite takes no client as an argument; drop --client, and run "
                    f"`{shlex.join([*bind, str(given.absolute())])}`"
                )
            return None
        if given is not None or (self.home / _CLIENT).is_file():
            return given or self.home / _CLIENT
        if self._mentions("invoke build-client", "ClientWriter.py"):
            raise InputError(
                f"this TensileLite has no client yet; run `cd {shlex.quote(str(self.home))} && "
                "invoke build-client`, or name one with --client"
            )
        return None

    def _mentions(self, text: str, *modules: str) -> bool:
        """Its version number stays the same through such changes, so its source is searched."""
        paths = (self.package / module for module in modules)
        return any(path.is_file() and text.encode() in path.read_bytes() for path in paths)

    @cached_property
    def types(self) -> Types:
        """Ours, but where the tree insists on another. Some have changed between releases."""
        numbers = {kind.__name__: kind for kind in (bool, int, float)}
        listed = self._ask({"kernels": []})["types"].items()
        theirs = {
            name: numbers[only] for name, (only, *more) in listed if only in numbers and not more
        }
        return {**TYPES, **theirs}

    def require_loadable(self) -> None:
        self._ask({"kernels": []})

    def _ask(self, request: dict[str, Any]) -> Any:
        with TemporaryDirectory() as folder:
            exchange = Path(folder, "exchange.json")
            exchange.write_text(json.dumps(request))
            done = run_tool([self.python, _SCRIPT, self.package, exchange], _SECONDS)
            if done.failure:
                raise InputError(
                    f"{self.python} cannot load the TensileLite in {self.home} ({done.failure}); "
                    "name a Python that has its requirements and rocisa with --python"
                )
            return json.loads(exchange.read_text())

    def screen(self, setup: RunSetup, kernels: Sequence[Point]) -> list[Screened]:
        request = {"problem_type": setup.problem_type, "final_parameters": setup.final_parameters}
        written = [typed(kernel.data, setup.types) for kernel in kernels]
        answer = self._ask(request | {"isa": setup.part.isa, "kernels": written})
        if answer["trouble"]:
            warn(f"this tree can screen values only, not whole kernels: {answer['trouble']}")
        known = set(answer["known"])
        if lacking := sorted({name for kernel in kernels for name in kernel} - known):
            warn(f"this TensileLite is left without parameters that it lacks: {', '.join(lacking)}")
        return [
            Screened(
                Point({name: value for name, value in kernel.items() if name in known}),
                verdict.get("name"),
                verdict.get("reason"),
            )
            for kernel, verdict in zip(kernels, answer["verdicts"], strict=True)
        ]

    def distinct(self, setup: RunSetup, kernels: Sequence[Point]) -> list[Point]:
        """Those that it accepts, and of those that derive to one solution the first."""
        kept: dict[object, Point] = {}
        for each in self.screen(setup, kernels):
            if each.reason is None:
                kept.setdefault(each.name or each.kernel, each.kernel)
        return list(kept.values())


_SOUND = ("PASSED", "NO_CHECK")
_LOG_ROW = r"run,problem-progress,|\d+,\d+/\d+,\d+/\d+,"
_Sample = tuple[str, float | None]


@dataclass(frozen=True)
class Timings:
    us: dict[str, list[float]] = field(default_factory=dict)
    """By solution name, one for each pass."""
    faults: dict[str, str] = field(default_factory=dict)
    """Solutions that were wrong, or did not run, in any pass."""


def has_result(lines: str) -> bool:
    """Whether part of a log holds a timed solution, or the start of a Python error."""
    return re.search(rf"(?m)^(?:{_LOG_ROW}|Traceback )", lines) is not None


def read_timings(table: str, log: str) -> Timings:
    """The CSV gains a row only when a pass ends, so after a crash the log knows more."""
    logged = list(_log_rows(log))
    faults = {
        row["solution"]: row["validation"] for row in logged if row["validation"] not in _SOUND
    }
    from_log = [(row["solution"], number_in(row["time-us"])) for row in logged]
    us = defaultdict(list)
    for name, time in max(list(_table_samples(table)), from_log, key=len):
        if time is None or not 0 <= time < math.inf:
            faults.setdefault(name, "no time")
        elif time:  # Zero means that it was skipped as slow.
            us[name].append(time)
    return Timings({name: times for name, times in us.items() if name not in faults}, faults)


def _table_samples(table: str) -> Iterator[_Sample]:
    for row in _whole_rows(table.splitlines(keepends=True)):
        flops = number_in(row.get("TotalFlops", "")) or math.nan
        for name in filter(lambda column: column.startswith("Cijk_"), row):
            gflops = number_in(row[name])
            yield name, flops / gflops / 1e3 if gflops else gflops


def _log_rows(log: str) -> Iterator[dict[str, str]]:
    lines = re.findall(rf"(?m)^(?:{_LOG_ROW}).*\n", log)
    return (row for row in _whole_rows(lines) if {"solution", "validation", "time-us"} <= {*row})


def _whole_rows(lines: Iterable[str]) -> Iterator[dict[str, str]]:
    """A skipped solution's row is short, and a killed run's last one may be."""
    rows = csv.reader((line for line in lines if line.endswith("\n")), skipinitialspace=True)
    header = next(rows, [])
    return (
        dict(zip(header, row, strict=True))
        for row in rows
        if len(row) == len(header) and row != header
    )


SECONDS = 3600.0


class Run(Struct, frozen=True):
    timings: Timings
    failure: str | None
    stopped_at: float | None
    """The limit, if that ended it."""
    aborted: bool
    """Whether TensileLite's own Python raised before anything was timed."""

    def validate(self) -> None:
        for times in self.timings.us.values():
            require_positive("a time", min(times, default=0))


def find_command(text: str | None, tree: Tree | None) -> list[str]:
    if text is None and tree is not None:
        return tree.command("run")
    text = text or ("tensilelite run" if _has_only_the_new_launcher() else "Tensile")
    try:
        program, *arguments = [text] if os.path.lexists(text) else shlex.split(text)
    except ValueError:
        raise InputError(f"cannot read the command {text!r}") from None
    if found := shutil.which(program):
        return [str(Path(found).absolute()), *arguments]
    raise InputError(
        f"{program} was not found. TensileLite is projects/hipblaslt/tensilelite in "
        "ROCm/rocm-libraries; name that folder with --tree, or its launcher with --tensile"
    )


def _has_only_the_new_launcher() -> bool:
    return shutil.which("tensilelite") is not None and shutil.which("Tensile") is None


def _in_format_1(config: str) -> str:
    """The same kernels as they were written before types were exact and MI355X had its own id."""
    switch = rf"\b((?:{'|'.join(LATER_SWITCHES)}): \[?)(true|false)"
    config = re.sub(switch, lambda match: match[1] + str(int(match[2] == "true")), config)
    config = re.sub(r"(GlobalReadPerMfma: \[?\d+)\.0\b", r"\1", config)
    return config.replace("[Device 75a3]", "[Device 75a0]")


class Runner:
    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        seconds: float = SECONDS,
        client: Path | None = None,
        retune: bool = False,
        report: Callable[[str], None] = lambda step: None,
    ) -> None:
        if client is not None and not (client.is_file() and os.access(client, os.X_OK)):
            raise InputError(f"there is no client to run at {client}")
        self._command = list(command)
        self._runs = folder.absolute() / "runs"
        self._seconds = seconds
        self._client = client
        self._retune = retune
        self._report = report
        self._numbers = itertools.count(1)

    def run(self, label: str, setup: RunSetup, config: str) -> tuple[Run, Path]:
        """A run and its folder. The search is repeatable, so a resumed one finds its runs."""
        gpu = rocm.gpu_at(setup.device)
        number = next(self._numbers)
        stem, former_stem = (
            f"{number:02}-{label}-{digest([text, self._command, gpu and gpu.name])[:8]}"
            for text in (config, _in_format_1(config))
        )
        if (self._runs / former_stem).exists():
            stem = former_stem
        attempts = (self._runs / (stem + f".{n}" * (n > 0)) for n in itertools.count())
        earlier = list(itertools.takewhile(Path.exists, attempts))
        if earlier and not self._retune and (finished := self._finished(earlier[-1])):
            self._report(f"  {stem}: done before")
            return finished, earlier[-1]
        folder = self._runs / (stem + f".{len(earlier)}" * bool(earlier))
        self._report(f"  {stem}: running")
        return self._launch(setup, config, folder), folder

    def _finished(self, folder: Path) -> Run | None:
        """What failed outright is tried again, since its cause may have been mended."""
        run = read_if_usable(folder / "run.json", Run)
        if run is not None and run.stopped_at is not None:
            return run if run.stopped_at >= self._seconds else None
        return run if run and run.timings.us else None

    def _launch(self, setup: RunSetup, config: str, folder: Path) -> Run:
        folder.mkdir(parents=True)
        write_atomically(folder / "config.yaml", config)
        # Without a client, an older TensileLite builds one into each output folder.
        client = self._client or next(self._runs.glob("*/out/0_Build/client/tensile*client"), None)
        arguments = [folder / "config.yaml", folder / "out"]
        options = ["--prebuilt-client", str(client.absolute())] if client else []
        done = run_tool(
            [*self._command, *arguments, *options],
            self._seconds,
            # Without CU it asks rocminfo, on no PATH, about a GPU that need not be this one.
            os.environ | {"CU": str(setup.part.cu_count), "PYTHONUNBUFFERED": "1"},
            folder / "tensile.log",
            has_result,
        )
        tables = sorted((folder / "out").glob("1_BenchmarkProblems/*/Data/*Final.csv"))
        timings = read_timings(
            read_text(tables[0], MAX_RESULT_BYTES) if tables else "", done.output
        )
        failure = done.failure
        if not timings.us and (rejection := re.search(r"(?m)^reject: (.+)", done.output)):
            failure = f"{failure or 'nothing was timed'}; the first rejection: {rejection[1]}"
        aborted = not timings.us and "Traceback (most recent call last)" in done.output
        run = Run(timings, failure, self._seconds if done.status is None else None, aborted)
        write_file(folder / "run.json", run)
        return run
