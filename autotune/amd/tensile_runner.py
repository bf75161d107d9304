"""Having TensileLite build and time a list of kernels.

TensileLite is a Python program. It reads a YAML config, generates and assembles every kernel that
the config describes, and has a C++ program, its client, check and time them on the GPU.

`RunSetup` writes such configs, `Runner` runs them and reuses finished runs, and `read_timings`
reads the results. `Tree` is the user's copy of TensileLite, whose layout varies between releases.
`pin_starts` turns solutions' names into a setup and its kernels.
"""

import csv
import json
import math
import os
import re
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import yaml
from msgspec import Struct

from autotune.amd.tensile_names import LOOSE_TYPES, TYPES, Decoded, Types, decode, pinned, typed
from autotune.amd.tensile_problem import Part, ProblemType, bias_type, fitted
from autotune.errors import InputError, warn
from autotune.files import read_text, write_atomically
from autotune.fingerprint import digest
from autotune.inputs.gemm import TORCH_WORKSPACE, Gemm
from autotune.programs import MAX_RESULT_BYTES, run_tool
from autotune.space.values import Point
from autotune.store.records import require_positive
from autotune.store.store import read_if_usable, write_file
from autotune.tables import parse_float
from autotune.targets import MIB, family_of, rocm_gpu_at
from autotune.terminal import progress

RUN_SECONDS = 3600.0
LOGIC = "library/src/amd_detail/rocblaslt/src/Tensile/Logic/asm_full"
"""The shipped logic files, within a checkout of hipBLASLt."""

_ROTATED_MIB = 512
_CHECKED_PRODUCTS = 2**31
"""What the client's CPU reference may cost. A larger GEMM is checked at a spread of elements."""
_LOG_ROW = r"run,problem-progress,|\d+,\d+/\d+,\d+/\d+,"
_CLIENT = "build_tmp/tensilelite/client/tensilelite-client"
_SCRIPTS = {
    "run": ("bin/Tensile",),
    "merge-library": ("bin/TensileMergeLibrary", "Utilities/merge.py"),
    "create-library": ("bin/TensileCreateLibrary",),
}
"""The newest releases' subcommands, and the scripts that earlier ones have in their place."""


@dataclass(frozen=True)
class RunSetup:
    """What stays the same in every run for one GEMM, so that their times can be compared."""

    gemm: Gemm
    problem_type: ProblemType
    part: Part
    workspace: int = TORCH_WORKSPACE
    device: int = 0
    types: Types = field(default_factory=lambda: TYPES)

    def config(self, kernels: Sequence[Point], passes: int = 1, logic: bool = False) -> str:
        """Each pass times every kernel once. `logic` also asks for the fastest's logic file."""
        part, problem = self.part, dict(self.problem_type)
        if problem.get("UseBias") == 0:
            del problem["UseBias"]  # It would add bias types, and the logic could not be merged.
        group = {
            "ForkParameters": _fork_parameters([typed(kernel, self.types) for kernel in kernels]),
            "BenchmarkFinalParameters": self.final_parameters,
        }
        config: dict[str, Any] = {
            "GlobalParameters": self._global_parameters(passes),
            "BenchmarkProblems": [[problem, group]],
        }
        if logic:
            config["LibraryLogic"] = {
                "ScheduleName": part.schedule,
                "ArchitectureName": part.arch,
                "DeviceNames": part.devices,
                "LibraryType": "Equality",
            }
        heading = f"# {self.gemm}, on {part}.\n"
        if logic and not part.is_flagship:
            heading += "# TensileLite takes the CU count from rocminfo, or from the variable CU.\n"
        return heading + yaml.dump(config, Dumper=_Dumper, sort_keys=False, width=100)

    @property
    def final_parameters(self) -> list[dict[str, Any]]:
        """The run-time arguments to time the kernels with."""
        gemm, problem = self.gemm, self.problem_type
        leading = [] if gemm.is_packed else [gemm.ldd, gemm.ldc, gemm.lda, gemm.ldb]
        sizes = [gemm.m, gemm.n, gemm.batch_count, gemm.k, *leading]
        final: list[dict[str, Any]] = [{"ProblemSizes": [{"Exact": sizes}]}]
        if problem["UseBias"]:
            listed = problem.get("BiasDataTypeList", [problem["ComputeDataType"]])
            used = bias_type(gemm, self.part.arch) if gemm.bias_vector else listed[0]
            final.append({"BiasTypeArgs": [used]})
        if problem["Activation"]:
            activation = {"swish": "silu"}.get(gemm.activation_type, gemm.activation_type)
            final.append({"ActivationArgs": [[{"Enum": activation}]]})
        return final

    def _global_parameters(self, passes: int) -> dict[str, Any]:
        gemm, work = self.gemm, self.gemm.work
        # Enough launches to visit every rotated copy, and to last some milliseconds.
        quickest_us = max(5, family_of(self.part.arch).fastest_possible_us(work))
        wanted = max(2_000 / quickest_us, _ROTATED_MIB * MIB / work.bytes)
        launches = min(max(10, math.ceil(wanted)), 1000)
        is_small = work.flops / 2 <= _CHECKED_PRODUCTS
        zero, one = 0, 1  # TensileLite's codes for how data is initialised.
        return {
            "ISA": [self.part.isa],
            "Device": self.device,
            "KernelTime": True,
            "NumWarmups": launches,
            "EnqueuesPerSync": launches,
            "SyncsPerBenchmark": 1,
            "SleepPercent": 0,
            "SkipSlowSolutionRatio": 0.0,
            "RotatingBufferSize": _ROTATED_MIB,
            "MaxWorkspaceSize": self.workspace,
            "NumElementsToValidate": -1 if is_small else max(128, _CHECKED_PRODUCTS // gemm.k),
            "DataInitTypeAlpha": one,
            "DataInitTypeBeta": one if gemm.beta else zero,
            **{f"DataInitTypeScale{name}": one for name in ("A", "B", "C", "D", "AlphaVec")},
            "PrintSolutionRejectionReason": True,
            "UseEffLike": False,  # If on, it may run pip, and ask for the clock rate without end.
            "NumBenchmarks": passes,
        }


def is_config(text: str) -> bool:
    """Tell whether a text has the heading that `RunSetup.config` gives it."""
    return bool(re.match(r"# m=\d+ n=\d+ k=\d+ .*, on .*\.\n", text))


def _fork_parameters(kernels: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Describe exactly these kernels to TensileLite, which builds the product of all the entries.

    Each shared parameter is an entry with one value. The rest form one group of alternatives.
    """
    first = kernels[0]
    shared = [name for name in first if all(kernel.get(name) == first[name] for kernel in kernels)]
    fork: list[dict[str, Any]] = [{name: [first[name]]} for name in shared]
    if len(kernels) > 1:
        own = [{name: kernel[name] for name in kernel if name not in shared} for kernel in kernels]
        fork.append({"Groups": [own]})
    return fork


class _Dumper(yaml.SafeDumper):
    """Writes a list of values on one line, and no aliases, which TensileLite cannot read."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        node = super().represent_list(data)
        node.flow_style = not any(
            isinstance(item, yaml.MappingNode) or getattr(item, "flow_style", None) is False
            for item in node.value
        )
        return node


_Dumper.add_representer(list, _Dumper.represent_list)


@dataclass(frozen=True)
class Timings:
    us: dict[str, list[float]] = field(default_factory=dict)
    """Each solution's time in each pass, by its name."""
    faults: dict[str, str] = field(default_factory=dict)
    """The solutions that were wrong, or did not run, in any pass."""


class TensileRun(Struct, frozen=True):
    """The outcome of one run, which is stored in its folder."""

    timings: Timings
    failure: str | None
    stopped_at: float | None
    """The time limit, if that ended the run."""
    aborted: bool
    """Whether TensileLite's own Python raised before anything was timed."""

    def validate(self) -> None:
        for times in self.timings.us.values():
            require_positive("a time", min(times, default=0))


@dataclass
class Runner:
    """Makes the runs of one search, each in a numbered folder below `folder/runs`."""

    command: list[str]
    setup: RunSetup
    folder: Path
    seconds: float = RUN_SECONDS
    client: Path | None = None
    retune: bool = False
    count: int = 0

    def run(
        self, label: str, kernels: Sequence[Point], passes: int = 1, logic: bool = False
    ) -> tuple[TensileRun, Path]:
        """Return a run and its folder. A search is repeatable, so a resumed one finds its runs."""
        self.count += 1
        runs, prefix = self.folder.absolute() / "runs", f"{self.count:02}-{label}"
        config, gpu = self.setup.config(kernels, passes, logic), rocm_gpu_at(self.setup.device)

        def stem_of(config: str) -> str:
            return f"{prefix}-{digest([config, self.command, gpu and gpu.name])[:8]}"

        stem, stored = stem_of(config), {path.name for path in runs.glob(f"{prefix}-*")}
        if stored and stem not in stored:
            # A run whose config lacks exact types and a chip id matches on the rest of the config.
            part = replace(self.setup.part, chip_id=None)
            loose = replace(self.setup, types=LOOSE_TYPES, part=part).config(kernels, passes, logic)
            stem = stem_of(loose) if stem_of(loose) in stored else stem
        folder, latest, attempt = runs / stem, None, 0
        while folder.exists():
            attempt += 1
            latest, folder = folder, runs / f"{stem}.{attempt}"
        if latest and not self.retune and (run := read_if_usable(latest / "run.json", TensileRun)):
            # A run is repeated if it failed outright, or had less time than is allowed now.
            is_done = run.stopped_at >= self.seconds if run.stopped_at else run.timings.us
            if is_done:
                progress(f"  {stem}: done before")
                return run, latest
        progress(f"  {stem}: running")
        return self._launch(config, folder), folder

    def _launch(self, config: str, folder: Path) -> TensileRun:
        folder.mkdir(parents=True)
        write_atomically(folder / "config.yaml", config)
        # Without a client, an older TensileLite would build one again in each output folder.
        built = folder.parent.glob("*/out/0_Build/client/tensile*client")
        client = self.client or next(built, None)
        options = ["--prebuilt-client", str(client.absolute())] if client else []
        done = run_tool(
            [*self.command, folder / "config.yaml", folder / "out", *options],
            self.seconds,
            # Without CU it asks rocminfo, which may be absent, about a GPU that need not be ours.
            os.environ | {"CU": str(self.setup.part.cu_count), "PYTHONUNBUFFERED": "1"},
            log=folder / "tensile.log",
            has_result=re.compile(rf"(?m)^(?:{_LOG_ROW}|Traceback )").search,
        )
        tables = sorted((folder / "out").glob("1_BenchmarkProblems/*/Data/*Final.csv"))
        table = read_text(tables[0], MAX_RESULT_BYTES) if tables else ""
        timings, failure = read_timings(table, done.output), done.failure
        if not timings.us and (rejection := re.search(r"(?m)^reject: (.+)", done.output)):
            failure = f"{failure or 'nothing was timed'}; the first rejection: {rejection[1]}"
        aborted = not timings.us and "Traceback (most recent call last)" in done.output
        run = TensileRun(timings, failure, self.seconds if done.status is None else None, aborted)
        write_file(folder / "run.json", run)
        return run


def read_timings(table: str, log: str) -> Timings:
    """Read a run's CSV, or its log if that has more: the CSV grows only when a pass ends."""
    logged, faults = [], {}
    for row in _whole_rows(re.findall(rf"(?m)^(?:{_LOG_ROW}).*\n", log)):
        if {"solution", "validation", "time-us"} <= row.keys():
            logged.append((row["solution"], parse_float(row["time-us"])))
            if row["validation"] not in ("PASSED", "NO_CHECK"):
                faults[row["solution"]] = row["validation"]
    tabled = []
    for row in _whole_rows(table.splitlines(keepends=True)):
        flops = parse_float(row.get("TotalFlops", "")) or math.nan
        for name in (column for column in row if column.startswith("Cijk_")):
            gflops = parse_float(row[name])  # It is -1 for a solution that failed.
            tabled.append((name, flops / gflops / 1e3 if gflops else gflops))
    us = defaultdict(list)
    for name, time in max(tabled, logged, key=len):
        if time is None or not 0 <= time < math.inf:
            faults.setdefault(name, "no time")
        elif time:  # Zero means that it was skipped as slow.
            us[name].append(time)
    return Timings({name: times for name, times in us.items() if name not in faults}, faults)


def _whole_rows(lines: Iterable[str]) -> Iterator[dict[str, str]]:
    """Skip short rows, such as a skipped solution's or a killed run's last."""
    rows = csv.reader((line for line in lines if line.endswith("\n")), skipinitialspace=True)
    header = next(rows, [])
    for row in rows:
        if len(row) == len(header) and row != header:
            yield dict(zip(header, row, strict=True))


class Screened(NamedTuple):
    """What a tree makes of a kernel: the name that it would get, or the reason for refusing it."""

    kernel: Point
    """Without the parameters that the tree does not have."""
    name: str | None = None
    reason: str | None = None


class Tree:
    """TensileLite's source, and a Python that can run it."""

    def __init__(self, path: Path, python: str = sys.executable) -> None:
        homes = (path / "projects/hipblaslt/tensilelite", path / "tensilelite", path, path.parent)
        packages = (home / name for home in homes for name in ("tensilelite", "Tensile"))
        found = (folder for folder in packages if (folder / "Common/ValidParameters.py").is_file())
        package = next(found, None)
        if package is None or not path.exists():
            raise InputError(f"{path} is not a TensileLite of ROCm 7 or later")
        self.package, self.python = package.absolute(), python
        self.home = self.package.parent

    @property
    def logic(self) -> Path | None:
        """The shipped logic files, if the tree lies in a checkout of hipBLASLt."""
        folder = self.home.resolve().parent / LOGIC
        return folder if folder.is_dir() else None

    def command(self, tool: str) -> list[str]:
        for script in _SCRIPTS[tool]:
            if (self.package / script).is_file():
                return [self.python, str(self.package / script)]
        if not (self.package / "__main__.py").is_file():
            raise InputError(f"{self.package} has neither {_SCRIPTS[tool][0]} nor __main__.py")
        paths = os.pathsep.join(filter(None, [str(self.home), os.environ.get("PYTHONPATH")]))
        return ["env", f"PYTHONPATH={paths}", self.python, "-m", self.package.name, tool]

    def client(self, given: Path | None) -> Path | None:
        """Return the client to name in a run, or None if the tree builds or finds its own."""
        if not self._mentions("--prebuilt-client", "Tensile.py", "tensilelite.py"):
            if given is not None:
                raise InputError("this tree takes no --client; use tensilelite_configure_client")
            return None
        if given is not None or (self.home / _CLIENT).is_file():
            return given or self.home / _CLIENT
        if self._mentions("invoke build-client", "ClientWriter.py"):
            raise InputError(f"run `invoke build-client` in {self.home} first, or give --client")
        return None

    def _mentions(self, text: str, *modules: str) -> bool:
        """Search the source, since TensileLite's version number does not change with it."""
        paths = (self.package / module for module in modules)
        return any(path.is_file() and text.encode() in path.read_bytes() for path in paths)

    def types(self) -> Types:
        """`TYPES`, corrected where this tree insists on another type."""
        numbers = {("bool",): bool, ("int",): int, ("float",): float}
        allowed = self._ask({"kernels": []})["types"]
        sole = {name: numbers.get(tuple(kinds)) for name, kinds in allowed.items()}
        return {**TYPES, **{name: kind for name, kind in sole.items() if kind}}

    def screen(self, setup: RunSetup, kernels: Sequence[Point]) -> list[Screened]:
        """Ask about kernels before a run, in which a single illegal value would abort them all."""
        request = {"problem_type": setup.problem_type, "final_parameters": setup.final_parameters}
        written = [typed(kernel.data, setup.types) for kernel in kernels]
        answer = self._ask(request | {"isa": setup.part.isa, "kernels": written})
        if answer["trouble"]:
            warn(f"this tree can screen values only, not whole kernels: {answer['trouble']}")
        known = set(answer["known"])
        if lacking := sorted({name for kernel in kernels for name in kernel} - known):
            warn(f"this TensileLite is left without parameters that it lacks: {', '.join(lacking)}")
        return [
            Screened(Point({name: kernel[name] for name in kernel if name in known}), **verdict)
            for kernel, verdict in zip(kernels, answer["verdicts"], strict=True)
        ]

    def _ask(self, request: dict[str, Any]) -> Any:
        with TemporaryDirectory() as folder:
            # Python puts a script's folder on its path. Here, our aiter.py would hide the user's.
            script = shutil.copy(Path(__file__).with_name("tensile_screen.py"), folder)
            exchange = Path(folder, "exchange.json")
            exchange.write_text(json.dumps(request))
            done = run_tool([self.python, script, self.package, exchange], 900)
            if done.failure:
                raise InputError(
                    f"{self.python} cannot load the TensileLite in {self.home} ({done.failure}); "
                    "name a Python that has its requirements and rocisa with --python"
                )
            return json.loads(exchange.read_text())


def find_command(text: str | None, tree: Tree | None) -> list[str]:
    """Return the command that starts a run: the user's, the tree's, or the one on the PATH."""
    if text is None and tree is not None:
        return tree.command("run")
    is_newest = shutil.which("tensilelite") and not shutil.which("Tensile")
    text = text or ("tensilelite run" if is_newest else "Tensile")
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


def pin_starts(
    names: Sequence[str], draft: RunSetup, lean: bool, logic: Path | None, tree: Tree | None
) -> tuple[RunSetup, list[Point]]:
    """Pin those of the names that can be. The first of them gives `draft` its problem type."""
    if tree:
        draft = replace(draft, part=draft.part.as_known_to(tree.logic), types=tree.types())
    setup, arch, starts, refusals = None, draft.part.arch, [], []
    for name in names:
        try:
            decoded = decode(name, arch, logic)
            problem = fitted(decoded.problem_type, draft.gemm, arch, lean)
            proposed = setup or replace(draft, problem_type=problem)
            starts.append(_pin(decoded, proposed, tree))
            setup = proposed
        except InputError as error:
            refusals.append(f"cannot pin {name[:60]}...: {error}")
    if setup is None:
        raise InputError(refusals[0])
    for refusal in refusals:
        warn(refusal)
    return setup, starts


def _pin(decoded: Decoded, setup: RunSetup, tree: Tree | None) -> Point:
    kernel = Point(pinned(decoded, setup.part.arch))
    if tree is not None:
        ((kernel, built_name, reason),) = tree.screen(setup, [kernel])
        if reason:
            raise InputError(f"this TensileLite rejects it: {reason}")
        if built_name and (changes := decode(built_name).changes_from(decoded)):
            warn(f"this TensileLite derives another kernel from the pin: {changes}")
    if decoded.arch != setup.part.arch:
        warn(f"the kernel is for {decoded.arch}, and is pinned for {setup.part.arch}")
    if decoded.is_partial:
        warn(f"the pin may not be the very kernel ({'; '.join(decoded.caveats)}); try --logic")
    return kernel
