"""Running `hipblaslt-bench`, the program that lists, times and checks hipBLASLt's solutions.

The library numbers its solutions, and a caller can ask for one by that index. Indices change with
every build and GPU, so each result carries the `Library` on which it was measured.
"""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from autotune.errors import InputError, warn
from autotune.fingerprint import digest
from autotune.inputs.bench_text import PROGRAM, BenchRow, arguments_of, failure_in, parse_bench_rows
from autotune.inputs.gemm import OPERAND_TYPES, Gemm, datatype_on
from autotune.programs import environment_without, run_tool
from autotune.targets import MIB, family_of, find_rocm_program, rocm_gpu_at

RUN_SECONDS = 1800.0
KERNELS_VARIABLE = "HIPBLASLT_TENSILE_LIBPATH"
"""Makes hipBLASLt load its solutions from another folder than the installed one."""
HOW_TO_GET_BENCH = (
    "ROCm 7 installs it in /opt/rocm/bin with hipBLASLt's benchmarks component (on Debian, the "
    "package libhipblaslt1-bench); otherwise build it with `./install.sh -c -a gfx942` in "
    "projects/hipblaslt of ROCm/rocm-libraries, at your ROCm's tag, and name it with --bench"
)

ROCM_6_4, ROCM_7 = 1200, 100_000  # hipBLASLt's own version numbers in those releases.
_LARGEST_ROTATION = 2047 * MIB  # One more overflows in the bench, and turns rotation off.
# A tuning file turns a replay into a search, and an override file changes the default.
_IGNORED_VARIABLES = ("HIPBLASLT_TUNING_", "HIPBLASLT_LOG_", "HIPBLASLT_BENCH_")
# An older bench can do without these options: its timing is cruder, or its default is the same.
_OPTIONAL = {"use_gpu_timer", "skip_slow_solution_ratio"}
_OPTIONAL |= {"any_stride", "scale_type", "aux_type", "api_method", "bias_source"}
_RESULT_LINE = re.compile(
    r"transA,|[NTC], *[NTC],|--Solution |Winner:|Is supported |Needed block |Device ID |version:"
)


@dataclass(frozen=True)
class Library:
    """One build of hipBLASLt on one GPU."""

    version: int
    git: str
    """Empty for a build outside git. Every edit of one commit has the same `HASH-dirty`."""
    arch: str
    """The architecture with its features, as in `gfx942:sramecc+:xnack-`."""
    device: str
    cu_count: int | None = None
    kernels: str = ""
    """A digest of the files that hold the solutions. It is empty if they were not found."""

    @property
    def id(self) -> str:
        """Stored races are filed under this digest of the fields that are known."""
        fields = asdict(self)
        if not self.kernels:
            del fields["kernels"]
        return digest(fields)[:8]

    @property
    def gfx(self) -> str:
        return self.arch.partition(":")[0]

    @property
    def is_committed(self) -> bool:
        return bool(self.git) and not self.git.endswith("-dirty")

    def with_kernels(self, kernels: str) -> "Library":
        return replace(self, kernels=kernels)

    def has_git_version(self, git: str) -> bool:
        """Compare git versions loosely: tools abbreviate the hash, and torch drops `-dirty`."""
        ours, theirs = self.git.removesuffix("-dirty"), git.removesuffix("-dirty")
        if not (ours and theirs) or (self.is_committed and git.endswith("-dirty")):
            return self.git == git
        return ours.startswith(theirs) or theirs.startswith(ours)

    def is_rebuild_of(self, other: "Library") -> bool:
        """Tell whether this may be `other` built again, with or without edits."""
        is_same = (self.version, self.gfx) == (other.version, other.gfx)
        return is_same and self.git in (other.git, f"{other.git}-dirty")

    def options_for(self, gemm: Gemm) -> dict[str, str]:
        """Describe a GEMM in this build's words. Before ROCm 7, no type's name has `_fnuz`."""
        options = gemm.options()
        for operand in OPERAND_TYPES:
            name = datatype_on(getattr(gemm, operand), self.gfx).name
            options[operand] = name if self.version >= ROCM_7 else name.replace("_fnuz", "")
        return options

    def __str__(self) -> str:
        gpu = f"{self.gfx}, {self.cu_count} CUs" if self.cu_count else self.gfx
        git = self.git or "no git version"
        build = f"{git}, kernels {self.kernels}" if self.kernels else git
        return f"hipBLASLt {self.version} ({build}) on {self.device or 'a GPU'} ({gpu})"


class BenchOutput(NamedTuple):
    """What one run printed. Only a row shows success, as many failures exit with status 0."""

    text: str
    rows: list[BenchRow]
    failure: str | None
    timed_out: bool = False

    def number_after(self, words: str) -> int | None:
        return int(match[1]) if (match := re.search(rf"{words} (\d+)", self.text)) else None

    def library(self, device: int = 0) -> Library | None:
        """Read the banner, which shows neither the CU count nor the kernels."""
        version = self.number_after("hipBLASLt version:")
        git = re.search(r"hipBLASLt git version: *(\S*)", self.text)
        gpu = re.search(rf"Device ID {device} :(.*?)(gfx\S+)\s", self.text)
        if version is None or gpu is None:
            return None
        return Library(version, git[1] if git else "", gpu[2], gpu[1].strip())

    def row_for(self, index: int) -> BenchRow | None:
        rows = (row for row in self.rows if row.index == index)
        return None if self.failure else next(rows, None)


class BenchProgram:
    """`hipblaslt-bench` on one GPU. Each method starts a process, with a command built afresh."""

    def __init__(
        self,
        path: Path | None = None,
        device: int = 0,
        seconds: float = RUN_SECONDS,
        kernel_folder: Path | None = None,
    ) -> None:
        """Find the program, and learn its library from the banner of a trial run."""
        if path is not None and path.exists():
            path = (path / PROGRAM if path.is_dir() else path).absolute()
        if not (program := find_rocm_program(str(path or PROGRAM))):
            raise InputError(f"{path or PROGRAM} was not found, or cannot run. {HOW_TO_GET_BENCH}")
        self.program, self.device, self.seconds = program, device, seconds
        self.kernel_folder = kernel_folder or named_kernel_folder()
        self._environment = environment_without(*_IGNORED_VARIABLES)
        if self.kernel_folder:
            self._environment[KERNELS_VARIABLE] = str(self.kernel_folder)

        banner = self._run(dict.fromkeys("mnk", 128))
        if (library := banner.library(device)) is None:
            raise InputError(f"{program} does not work here: {banner.failure or 'no banner'}")
        gpu, folder = rocm_gpu_at(device), self.kernel_folder or _installed_kernel_folder(program)
        cu_count = gpu.cu_count if gpu and gpu.arch == library.gfx else None
        kernels = kernels_digest(folder, library.gfx)
        self.library = replace(library, cu_count=cu_count, kernels=kernels)
        memory = re.search(rf"Device ID {device} :.*\s+with ([\d.]+) GB", banner.text)
        self._device_bytes = float(memory[1] if memory else 64) * 1e9

    def default(self, gemm: Gemm, workspace: int) -> BenchOutput:
        """Briefly time the solution that the library picks by itself."""
        return self._solve(gemm, workspace, algo_method="heuristic", iters=10, cold_iters=3)

    def race(self, gemm: Gemm, workspace: int, us: float) -> BenchOutput:
        """Briefly time every solution. `us` is roughly what one call takes.

        Unlike `--algo_method all`, the heuristic keeps to the workspace limit in ROCm 6.4, and
        accepts MX types. So `all` is only for a build whose heuristic will not list the rest.
        """
        timing = self._timing(gemm, workspace, math.ceil(2_000 / us))
        timing["skip_slow_solution_ratio"] = 0.5
        run = self._solve(gemm, workspace, algo_method="heuristic", requested_solution=-1, **timing)
        offered = run.number_after("Is supported") or 0
        if max(len(run.rows), offered) > 1 or gemm.is_mx or run.timed_out:
            return run
        wider = self._solve(gemm, workspace, algo_method="all", **timing)
        return wider if len(wider.rows) > len(run.rows) else run

    def replay(self, gemm: Gemm, workspace: int, index: int, us: float) -> BenchOutput:
        """Time one solution for about 0.1 s. The bench gives one mean, and no spread."""
        timing = self._timing(gemm, workspace, math.ceil(100_000 / us))
        return self._solve(gemm, workspace, algo_method="index", solution_index=index, **timing)

    def run_once(self, gemm: Gemm, workspace: int, index: int, **options: str) -> BenchOutput:
        """Run one solution, to learn its name or, with `verify`, its error against the CPU."""
        once = {"iters": 1, "cold_iters": 1, **options}
        return self._solve(gemm, workspace, algo_method="index", solution_index=index, **once)

    def _timing(self, gemm: Gemm, workspace: int, iterations: int) -> dict[str, object]:
        """Return options that time with a cold cache, by rotating among copies of the operands.

        The copies fill twice the last-level cache, and the iterations suffice to visit them all.
        """
        size = gemm.work.bytes
        affordable = self._device_bytes / 4 / (size + workspace)  # Each copy has its own workspace.
        cache = family_of(self.library.gfx).cache_bytes
        rotating = int(min(max(2 * cache, 512 * MIB), _LARGEST_ROTATION, affordable * size) / MIB)
        iterations = max(10, min(iterations, 10_000), math.ceil(rotating * MIB / size))
        options = {"rotating": rotating, "iters": iterations, "cold_iters": iterations}
        return options | {"use_gpu_timer": "true"}

    def _solve(self, gemm: Gemm, workspace: int, **method: object) -> BenchOutput:
        options = self.library.options_for(gemm) | {"workspace": workspace, **method}
        if gemm.batch_count > 1:
            options["any_stride"] = "true"  # Otherwise the bench raises a broadcast stride.
        run = self._run(self._adapted(options | {"print_kernel_info": "true"}))
        return run if run.rows or run.failure else run._replace(failure="it printed no result")

    def _adapted(self, options: Mapping[str, object]) -> Mapping[str, object]:
        """Spell options as this build does, since an unknown one would end the run."""
        known = self._takes_value
        if "solution_index" not in known:  # Its help has a form that we cannot read.
            return options
        kept: dict[str, object] = {}
        for name, value in options.items():
            if name in ("scaleC", "scaleD") and name not in known:
                warn(f"this {PROGRAM} has no --{name}, so GEMMs are raced without that scale")
            elif name in ("scaleA", "scaleB") and value == "1" and not known.get(name, True):
                kept[name] = "true"  # A bare switch, up to ROCm 6.2.
            elif name in ("scaleA", "scaleB") and self.library.version < ROCM_6_4:
                kept[name] = {"1": "s", "2": "v"}.get(str(value), str(value))  # Scalar or vector.
            elif name in known or name not in _OPTIONAL:
                kept[name] = value
        return kept

    @cached_property
    def _takes_value(self) -> dict[str, bool]:
        """This build's options, from its help. Its version number does not tell which it has."""
        text = run_tool([self.program, "--help"], 60, self._environment).output
        lines = re.findall(r"(?m)^(--\w+(?: \|--?\w+)*)( <value>)?", text)
        return {name: bool(value) for names, value in lines for name in re.findall(r"\w+", names)}

    def _run(self, options: Mapping[str, object]) -> BenchOutput:
        if self.device:
            options = {**options, "device": self.device}
        command = [self.program, *arguments_of(options)]
        done = run_tool(command, self.seconds, self._environment, has_result=_has_result)
        # A killed run can stop in the middle of a number.
        printed = done.output if done.status == 0 else done.output.rpartition("\n")[0]
        text = f"{printed}\n{done.errors}"
        failure = failure_in(text) or done.failure
        return BenchOutput(text, parse_bench_rows(text), failure, timed_out=done.status is None)


def working_bench(path: Path | None) -> BenchProgram | None:
    """Find the bench for a command that can do without it. One that the user names must work."""
    with nullcontext() if path else suppress(InputError):
        return BenchProgram(path, seconds=120)
    return None


def _has_result(lines: str) -> bool:
    return bool(_RESULT_LINE.search(lines) or failure_in(lines))


def named_kernel_folder() -> Path | None:
    return Path(name) if (name := os.environ.get(KERNELS_VARIABLE)) else None


def _installed_kernel_folder(program: str) -> Path | None:
    """Find the solutions' files beside the `libhipblaslt.so` that a program links."""
    linked = re.search(r"libhipblaslt\.so\S* => (/.*) \(0x", run_tool(["ldd", program], 60).output)
    if linked is None:
        return None
    places = ("../Tensile/library", "library", "hipblaslt/library")
    return next(filter(Path.is_dir, (Path(linked[1]).parent / place for place in places)), None)


def kernels_digest(folder: Path | None, gfx: str) -> str:
    """Digest one architecture's solution files. They decide the indices; the version does not."""

    def summary(path: Path) -> int | str:
        # Code objects come to gigabytes and hold no index, so their sizes stand for them.
        is_code = path.suffix in (".co", ".hsaco")
        return path.stat().st_size if is_code else hashlib.sha256(path.read_bytes()).hexdigest()

    if folder is None:
        return ""
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    relevant = [name for name in names if gfx in name or "gfx" not in name]
    try:
        return digest({name: summary(folder / name) for name in relevant} or str(folder))[:8]
    except OSError as error:
        raise InputError(f"cannot read hipBLASLt's {error.filename}: {error.strerror}") from None
