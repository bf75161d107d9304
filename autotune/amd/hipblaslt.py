"""Driving `hipblaslt-bench`. Every command is built afresh from the GEMM, and runs on its own.

The files of solutions that a build loads. They decide its indices, and its version does not.

The build and GPU that a solution index belongs to. On any other it names something else.
"""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autotune import targets as rocm
from autotune.errors import InputError, warn
from autotune.fingerprint import digest
from autotune.inputs.bench_text import PROGRAM, Row, arguments_of, failure_in, parse_rows
from autotune.inputs.gemm import OPERAND_TYPES, Gemm, on_device
from autotune.programs import environment_without, run_tool
from autotune.targets import MIB, family_of

_ROCM_6_4, _ROCM_7 = 1200, 100_000
_DIRTY = "-dirty"


@dataclass(frozen=True)
class Library:
    version: int
    git: str
    """Empty for a build outside git. Every edit of one commit has the same `HASH-dirty`."""
    arch: str
    """With its features, as in `gfx942:sramecc+:xnack-`."""
    device: str
    cu_count: int | None = None
    kernels: str = ""
    """A digest of the files that hold its solutions, if they were found."""

    @property
    def id(self) -> str:
        """Stored races are filed under it. With no `kernels`, it must stay as it was released."""
        names = ["version", "git", "arch", "device", "cu_count", *["kernels"] * bool(self.kernels)]
        return digest({name: getattr(self, name) for name in names})[:8]

    @property
    def gfx(self) -> str:
        return self.arch.partition(":")[0]

    @property
    def is_committed(self) -> bool:
        """Whether its git version names all of its source."""
        return bool(self.git) and not self.git.endswith(_DIRTY)

    @property
    def reads_overrides(self) -> bool:
        return self.version >= _ROCM_6_4

    @property
    def is_rocm_7(self) -> bool:
        return self.version >= _ROCM_7

    def options_for(self, gemm: Gemm) -> dict[str, str]:
        types = {name: self._spelling(getattr(gemm, name)) for name in OPERAND_TYPES}
        return gemm.options() | types

    def _spelling(self, datatype: str) -> str:
        """A type as this build names it. ROCm 7 first gave the FNUZ formats names of their own."""
        name = on_device(datatype, self.gfx).name
        return name if self.is_rocm_7 else name.replace("_fnuz", "")

    def is_build(self, git: str) -> bool:
        """Whether a git version is this build's. Tools abbreviate it, and torch drops `-dirty`."""
        ours, theirs = (each.removesuffix(_DIRTY) for each in (self.git, git))
        if not (ours and theirs) or (self.is_committed and git.endswith(_DIRTY)):
            return self.git == git
        return ours.startswith(theirs) or theirs.startswith(ours)

    def is_rebuild_of(self, other: "Library") -> bool:
        """Whether this may be the other built again, with or without edits."""
        is_same = (self.version, self.gfx) == (other.version, other.gfx)
        return is_same and self.git in (other.git, other.git + _DIRTY)

    def __str__(self) -> str:
        gpu = ", ".join([self.gfx, *[f"{self.cu_count} CUs"] * bool(self.cu_count)])
        build = (self.git or "no git version") + f", kernels {self.kernels}" * bool(self.kernels)
        return f"hipBLASLt {self.version} ({build}) on {self.device or 'a GPU'} ({gpu})"


VARIABLE = "HIPBLASLT_TENSILE_LIBPATH"

_BESIDE_THE_LIBRARY = ("../Tensile/library", "library", "hipblaslt/library")
_CODE_OBJECTS = (".co", ".hsaco")


def named_folder() -> Path | None:
    return Path(name) if (name := os.environ.get(VARIABLE)) else None


def kernels_loaded_by(program: str | None, gfx: str) -> str:
    """A digest that copies of the files share. It is empty if they cannot be found."""
    if (folder := named_folder() or (_folder_of(program) if program else None)) is None:
        return ""
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    ours = [name for name in names if gfx in name or "gfx" not in name]
    try:
        return digest({name: _summary(folder / name) for name in ours} or str(folder))[:8]
    except OSError as error:
        raise InputError(f"cannot read hipBLASLt's {error.filename}: {error.strerror}") from None


def _folder_of(program: str) -> Path | None:
    linked = re.search(r"libhipblaslt\.so\S* => (/.*) \(0x", run_tool(["ldd", program], 60).output)
    if linked is None:
        return None
    folders = (Path(linked[1]).parent / each for each in _BESIDE_THE_LIBRARY)
    return next(filter(Path.is_dir, folders), None)


def _summary(path: Path) -> int | str:
    """Code objects come to gigabytes and hold no index, so their sizes stand for them."""
    if path.suffix in _CODE_OBJECTS:
        return path.stat().st_size
    return hashlib.sha256(path.read_bytes()).hexdigest()


SECONDS = 1800.0

HOW_TO_GET = (
    "ROCm 7 installs it in /opt/rocm/bin with hipBLASLt's benchmarks component (on Debian, the "
    "package libhipblaslt1-bench); otherwise build it with `./install.sh -c -a gfx942` in "
    "projects/hipblaslt of ROCm/rocm-libraries, at your ROCm's tag, and name it with --bench"
)

# A tuning file turns a replay into a search, and an override file changes the default.
_IGNORED_VARIABLES = ("HIPBLASLT_TUNING_", "HIPBLASLT_LOG_", "HIPBLASLT_BENCH_")
# Without these a measurement is cruder, or the library picks the same by itself.
_OPTIONAL = {
    *("use_gpu_timer", "skip_slow_solution_ratio", "any_stride", "scale_type", "aux_type"),
    *("api_method", "bias_source"),
}
_RESULTS = re.compile(
    r"transA,|[NTC], *[NTC],|--Solution |Winner:|Is supported |Needed block |Device ID |version:"
)
_LARGEST_ROTATION = 2047 * MIB  # One more overflows in the bench, and turns rotation off.


@dataclass(frozen=True)
class Run:
    """What one run of the program printed."""

    library: Library | None
    memory: float | None
    """The device's, in bytes."""
    offered: int | None
    rotated_copies: int | None
    rows: list[Row]
    failure: str | None
    timed_out: bool = False


def parse_output(text: str, device: int | None = None) -> Run:
    def found(pattern: str) -> str | None:
        return match[1] if (match := re.search(pattern, text)) else None

    number = r"\d+" if device is None else device
    gpu = re.search(rf"Device ID {number} :(.*?)(gfx\S+)\s+(?:with ([\d.]+) GB)?", text)
    version, git = found(r"hipBLASLt version: (\d+)"), found(r"hipBLASLt git version: *(\S*)")
    offered, copies = found(r"Is supported (\d+)"), found(r"Needed block count: (\d+)")
    return Run(
        Library(int(version), git or "", gpu[2], gpu[1].strip()) if version and gpu else None,
        float(gpu[3]) * 1e9 if gpu and gpu[3] else None,
        int(offered) if offered else None,
        int(copies) if copies else None,
        parse_rows(text),
        failure_in(text),
    )


def _has_result(lines: str) -> bool:
    return bool(_RESULTS.search(lines) or failure_in(lines))


def find_bench(path: Path | None) -> str:
    if path is None:
        if found := rocm.find_program(PROGRAM):
            return found
        raise InputError(f"{PROGRAM} was not found. {HOW_TO_GET}")
    program = path / PROGRAM if path.is_dir() else path
    if program.is_file() and os.access(program, os.X_OK):
        return str(program.absolute())
    if len(path.parts) == 1 and (found := rocm.find_program(str(path))):
        return found
    raise InputError(f"there is no {PROGRAM} to run at {path}. {HOW_TO_GET}")


class BenchProgram:
    def __init__(self, path: Path | None = None, device: int = 0, seconds: float = SECONDS) -> None:
        self.program = find_bench(path)
        self.device = device
        self.seconds = seconds

    @cached_property
    def library(self) -> Library:
        library, gpu = self._banner.library, rocm.gpu_at(self.device)
        assert library is not None
        library = replace(library, kernels=kernels_loaded_by(self.program, library.gfx))
        is_same = gpu is not None and gpu.arch == library.gfx
        return replace(library, cu_count=gpu.cu_count) if gpu and is_same else library

    @cached_property
    def _banner(self) -> Run:
        run = self._run(dict.fromkeys("mnk", 128))
        if run.library is None:
            raise InputError(
                f"{self.program} does not work here: {run.failure or 'it has no banner'}"
            )
        return run

    @cached_property
    def _takes_value(self) -> dict[str, bool]:
        """This build's options. Its version number does not tell which it has."""
        text = run_tool(
            [self.program, "--help"], 60, environment_without(*_IGNORED_VARIABLES)
        ).output
        lines = re.findall(r"(?m)^(--\w+(?: \|--?\w+)*)( <value>)?", text)
        return {name: bool(value) for names, value in lines for name in re.findall(r"\w+", names)}

    def default(self, gemm: Gemm, workspace: int) -> Run:
        """A short run of the solution that the library picks by itself."""
        return self._solve(gemm, workspace, algo_method="heuristic", iters=10, cold_iters=3)

    def race(self, gemm: Gemm, workspace: int, us: float) -> Run:
        """Time every solution briefly, in one process. `us` is about what one call takes.

        Unlike `--algo_method all`, the heuristic keeps to the workspace limit in ROCm 6.4, and
        accepts MX. So `all` is only for a build whose heuristic will not list the rest.
        """
        timing = self._timing(gemm, workspace, math.ceil(2_000 / us))
        timing["skip_slow_solution_ratio"] = 0.5
        run = self._solve(gemm, workspace, algo_method="heuristic", requested_solution=-1, **timing)
        if max(len(run.rows), run.offered or 0) > 1 or gemm.is_mx or run.timed_out:
            return run
        wider = self._solve(gemm, workspace, algo_method="all", **timing)
        return wider if len(wider.rows) > len(run.rows) else run

    def replay(self, gemm: Gemm, workspace: int, index: int, us: float) -> Run:
        timing = self._timing(gemm, workspace, math.ceil(100_000 / us))
        return self._solve(gemm, workspace, algo_method="index", solution_index=index, **timing)

    def verify(self, gemm: Gemm, workspace: int, index: int) -> Run:
        """Check one solution against the CPU. In a race, it could pass on another's output."""
        once = {"iters": 1, "cold_iters": 1, "verify": "true"}
        return self._solve(gemm, workspace, algo_method="index", solution_index=index, **once)

    def name_at(self, gemm: Gemm, workspace: int, index: int) -> str | None:
        """The solution that this build has at an index, if it can run the GEMM."""
        once = {"iters": 1, "cold_iters": 1}
        run = self._solve(gemm, workspace, algo_method="index", solution_index=index, **once)
        return next((row.name for row in run.rows if row.index == index), None)

    def _timing(self, gemm: Gemm, workspace: int, iterations: int) -> dict[str, object]:
        """Rotate over twice the last-level cache, and iterate enough to visit every copy."""
        size = gemm.work.bytes
        # The bench gives every copy a workspace of its own.
        affordable = (self._banner.memory or 64e9) / 4 / (size + workspace)
        cache = family_of(self.library.gfx).cache_bytes
        rotating = int(min(max(2 * cache, 512 * MIB), _LARGEST_ROTATION, affordable * size) / MIB)
        iterations = max(10, min(iterations, 10_000), math.ceil(rotating * MIB / size))
        options = {"rotating": rotating, "iters": iterations, "cold_iters": iterations}
        return options | {"use_gpu_timer": "true"}

    def _solve(self, gemm: Gemm, workspace: int, **how: object) -> Run:
        options: dict[str, object] = {
            **self.library.options_for(gemm),
            "workspace": workspace,
            **how,
        }
        if gemm.batch_count > 1:
            options["any_stride"] = "true"  # Or a broadcast operand's stride is raised.
        run = self._run(self._understood(options | {"print_kernel_info": "true"}))
        return run if run.rows or run.failure else replace(run, failure="it printed no result")

    def _understood(self, options: Mapping[str, object]) -> dict[str, object]:
        """Options as this build spells them. One that it lacks would end the run."""
        known = self._takes_value
        if "solution_index" not in known:  # Its help has some other form.
            return dict(options)
        kept: dict[str, object] = {}
        for name, value in options.items():
            if name in ("scaleC", "scaleD") and name not in known:
                warn(f"this {PROGRAM} has no --{name}, so GEMMs are raced without that scale")
            elif name in ("scaleA", "scaleB") and value == "1" and not known.get(name, True):
                kept[name] = "true"
            elif name in ("scaleA", "scaleB") and not self.library.reads_overrides:
                kept[name] = {"1": "s", "2": "v"}.get(str(value), str(value))
            elif name in known or name not in _OPTIONAL:
                kept[name] = value
        return kept

    def _run(self, options: Mapping[str, object]) -> Run:
        arguments = arguments_of({**options, **({"device": self.device} if self.device else {})})
        environment = environment_without(*_IGNORED_VARIABLES)
        done = run_tool([self.program, *arguments], self.seconds, environment, None, _has_result)
        # A killed run can stop in the middle of a number.
        printed = done.output if done.status == 0 else done.output.rpartition("\n")[0]
        run = parse_output(f"{printed}\n{done.errors}", self.device)
        return replace(run, failure=run.failure or done.failure, timed_out=done.status is None)


def working_bench(path: Path | None) -> BenchProgram | None:
    """For a command that can do without one. If one is named, it must work."""
    try:
        bench = BenchProgram(path, seconds=120)
        _ = bench.library
    except InputError:
        if path is not None:
            raise
        return None
    return bench
