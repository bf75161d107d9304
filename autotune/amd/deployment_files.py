"""The files that tell a workload which hipBLASLt solution to run for each GEMM.

In every format, a row maps a key to a solution's index, and an environment variable names the
file. `DeploymentFile` holds what the formats share. hipBLASLt's own override file and the results
file of PyTorch's TunableOp follow it here. aiter's table is in `aiter.py`.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.amd.hipblaslt import ROCM_6_4, ROCM_7, Library
from autotune.amd.race import Race, Solution
from autotune.errors import InputError, warn
from autotune.files import read_text, write_atomically
from autotune.inputs.bench_text import OVERRIDE_COLUMNS, parse_bench_rows, row_demand
from autotune.inputs.gemm import DATATYPES, Gemm, datatype_on
from autotune.inputs.logs import parse_tunableop_row, plain_tunableop_row
from autotune.programs import run_tool
from autotune.targets import MIB

MAX_FILE_BYTES = 32 * MIB
OVERRIDE_VARIABLE = "HIPBLASLT_TUNING_OVERRIDE_FILE"
OVERRIDE_HEADING = "Git Version:"
TUNABLEOP_VARIABLE = "PYTORCH_TUNABLEOP_FILENAME"

_ASK_TORCH = "import json, torch; print(json.dumps(dict(torch.cuda.tunable.get_validators())))"


class UnsupportedGemm(Exception):
    """The format has no way to name this GEMM."""


@dataclass(frozen=True)
class Line:
    """A piece of a file's text, which is kept as it is. Only a row has the other fields."""

    text: str
    key: Hashable = None
    gemm: Gemm | None = None
    index: int | None = None
    """None unless the row names a hipBLASLt solution."""
    kernel: str = ""
    """The name that the library expects at that index, if the row gives one."""


class DeploymentFile(ABC):
    """A file in memory. Each format is built from a path and its text, which is empty if new."""

    path: Path
    lines: list[Line]

    @abstractmethod
    def key(self, gemm: Gemm) -> Hashable:
        """Return what the file's reader looks the GEMM up by, or raise `UnsupportedGemm`.

        No format's key holds all of a GEMM, so several GEMMs can share one.
        """

    @abstractmethod
    def rows_for(self, race: Race, winner: Solution) -> list[Line]:
        """Return the rows that deploy a winner. The last is the winner's own."""

    def mismatch(self, library: Library) -> str | None:
        """Say why this library's indices do not belong here, if the file records a build."""
        return None

    def holds(self, gemm: Gemm, winner: Solution) -> bool:
        """Tell whether the GEMM has a row for the winner, and none for another solution."""
        rows = self._rows_of(gemm)
        is_renamed = winner.kernel and any(row.kernel not in ("", winner.kernel) for row in rows)
        return {row.index for row in rows} == {winner.index} and not is_renamed

    def objection(self, gemm: Gemm, replace: bool) -> str | None:
        """Say why a new row for the GEMM must stay out, if it must."""
        if not replace and self._rows_of(gemm):
            return "the file has another row for it; --replace would drop that"
        return None

    def _rows_of(self, gemm: Gemm) -> list[Line]:
        key = self.key(gemm)
        return [line for line in self.lines if line.key == key]

    def add(self, race: Race, winner: Solution) -> Line:
        """Add a winner in place of any row with its key, and return its row."""
        added = self.rows_for(race, winner)
        keys = {row.key for row in added}
        self.lines = [line for line in self.lines if line.key not in keys] + added
        return added[-1]

    def text(self) -> str:
        text = "".join(line.text.rstrip("\r\n") + "\n" for line in self.lines)
        if len(text.encode()) > MAX_FILE_BYTES:
            raise InputError(f"{self.path} would pass the limit of {MAX_FILE_BYTES // MIB} MiB")
        return text

    def save(self) -> None:
        write_atomically(self.path, self.text())


class OverrideFile(DeploymentFile):
    """hipBLASLt's own file: its git version, and then rows like the bench's.

    ROCm 6.4 reads bare rows by position. ROCm 7 reads only a row that follows a header.
    """

    def __init__(self, path: Path, text: str, library: Library | None = None) -> None:
        if library is not None and library.version < ROCM_6_4:
            raise InputError(f"{library} reads no override file: that came with ROCm 6.4")
        if library is not None and not text.strip():
            text = f"{OVERRIDE_HEADING} {library.git}"
        if not (version := re.match(rf"\s*{OVERRIDE_HEADING} *(\S*)", text)):
            raise InputError(f"{path} is no override file: it does not begin {OVERRIDE_HEADING!r}")
        self.path, self._git = path, version[1]
        self._is_rocm_7 = library.version >= ROCM_7 if library else "transA," in text
        self._archs = set(re.findall(r",(gfx[0-9a-f]+)", text))
        rest = "\n".join(filter(None, map(str.rstrip, text[version.end() :].splitlines())))
        rows = re.findall(r"(?m)^ *transA,.*\n.*|^.+", rest)  # A header is one piece with its row.
        # Earlier builds look for the space after the colon, even if no version follows it.
        self.lines = [Line(f"{OVERRIDE_HEADING} {self._git}"), *map(self._parse, rows)]

    def _parse(self, text: str) -> Line:
        try:
            (row,) = parse_bench_rows(text)
            gemm = row_demand(row.cells).gemm
            return Line(text, self.key(gemm), gemm, row.index, row.kernel)
        except (ValueError, UnsupportedGemm):  # The library skips such lines too.
            return Line(text)

    def key(self, gemm: Gemm) -> Hashable:
        types = [gemm.a_type, gemm.c_type]
        if self._is_rocm_7:
            types.append(gemm.b_type)
        elif gemm.compute_type not in DATATYPES:
            raise UnsupportedGemm(f"ROCm 6.4 cannot read the compute type {gemm.compute_type}")
        sizes = (gemm.batch_count, gemm.m, gemm.n, gemm.k, gemm.transA != "N", gemm.transB != "N")
        return sizes, gemm.compute_type, tuple(name.replace("_fnuz", "") for name in types)

    def rows_for(self, race: Race, winner: Solution) -> list[Line]:
        gemm, library, us = race.gemm, race.library, winner.us or 1
        cells = {
            "bias_type": gemm.d_type,
            **library.options_for(gemm),
            "bias_vector": int(gemm.bias_vector),
            "hipblaslt-Gflops": f"{gemm.work.flops / us / 1e3:.6g}",
            "hipblaslt-GB/s": f"{gemm.work.bytes / 2**30 / us * 1e6:.6g}",
            "us": f"{us:.6g}",
            "solution_index": winner.index,
            "gcnArchName": library.arch,
            "CUs": library.cu_count or 0,
            "kernel_name": winner.kernel,
        }
        header = OVERRIDE_COLUMNS
        if self._is_rocm_7 and winner.kernel:
            header += ",kernel_name"  # Later builds use the row only while the index has this name.
        values = ",".join(str(cells.get(column, 0)) for column in header.split(","))
        text = f"    {header}\n    {values}" if self._is_rocm_7 else f"    {values}"
        return [Line(text, self.key(gemm), gemm, winner.index)]

    def mismatch(self, library: Library) -> str | None:
        if self._git != library.git:  # The library compares them letter for letter.
            return f"{self.path} is for build {self._git or 'with no git version'}"
        if others := self._archs - {library.gfx}:
            return f"{self.path} is for {min(others)}"
        return None


class TunableOpFile(DeploymentFile):
    """torch's file of tuned GEMMs, whose rows are `operator,sizes,solution,milliseconds`.

    It opens with validators: the versions of torch and ROCm's libraries, and the architecture.
    Unless all of them match its own, torch ignores the file.
    """

    def __init__(self, path: Path, text: str, validators: Mapping[str, str] | None = None) -> None:
        """`validators` are those of the torch that will read the file."""
        if validators and not text.strip():
            text = "\n".join(f"Validator,{name},{value}" for name, value in validators.items())
        self.path, self.validators = path, validators_in(text)
        if validators and (differences := self.validators.items() ^ validators.items()):
            name = min(differences)[0]
            raise InputError(
                f"{path} has {name} {self.validators.get(name, 'unset')} and the target torch "
                f"has {validators.get(name, 'none')}, so torch would ignore it; use a new file"
            )
        version = re.findall(r"\d+", self.validators.get("PT_VERSION", "2.7"))
        self._torch = tuple(map(int, version[:2]))
        rows = map(plain_tunableop_row, filter(str.strip, text.splitlines()))
        self.lines = [*map(self._parse, rows)]

    def _parse(self, text: str) -> Line:
        demand, key = parse_tunableop_row(text), ",".join(text.split(",")[:2])
        return Line(text, key, demand.gemm, demand.index) if demand else Line(text)

    def key(self, gemm: Gemm) -> str:
        return signature(gemm, self.validators.get("GCN_ARCH_NAME", ""), self._torch)

    def rows_for(self, race: Race, winner: Solution) -> list[Line]:
        gemm, lent_mib = race.gemm, 76 if self._torch >= (2, 6) else 32
        if race.workspace > lent_mib * MIB:
            warn(
                f"{gemm} was raced with {race.workspace // MIB} MiB of workspace and torch lends "
                f"{lent_mib}; set HIPBLASLT_WORKSPACE_SIZE={race.workspace // 1024}"
            )
        layout = f"{gemm.transA}{gemm.transB}_" if self._torch < (2, 7) else ""
        key, milliseconds = self.key(gemm), (winner.us or 0) / 1000
        text = f"{key},Gemm_Hipblaslt_{layout}{winner.index},{milliseconds:.6g}"
        return [Line(text, key, gemm, winner.index)]

    def mismatch(self, library: Library) -> str | None:
        version = self.validators.get("HIPBLASLT_VERSION")
        arch = self.validators.get("GCN_ARCH_NAME", "").partition(":")[0]
        if version is None:
            return "the target torch has no hipBLASLt"
        number, _, git = version.partition("-")
        is_same = library.has_git_version(git) and (git or number == str(library.version))
        if is_same and arch == library.gfx:
            return None
        return f"the target torch has hipBLASLt {version} on {arch}"


def signature(gemm: Gemm, arch: str = "", torch: tuple[int, ...] = (2, 7)) -> str:
    """Return a TunableOp row's operator and sizes, as that release of torch writes them."""
    types = (gemm.a_type, gemm.b_type, gemm.d_type)
    a, b, d = (datatype_on(name, arch).tunableop for name in types)
    is_scaled = bool(gemm.scaleA or gemm.scaleB)
    is_batched = gemm.batch_count > 1 or gemm.stride_c > 0  # Only `bmm` passes batch strides.
    if gemm.more or gemm.is_mx or None in (a, b, d) or not (is_scaled or a == b == d):
        raise UnsupportedGemm(f"TunableOp has no operator for {gemm.details}")
    if is_batched and (is_scaled or gemm.bias_vector):
        raise UnsupportedGemm("TunableOp has no batched operator with a bias or scales")
    if gemm.bias_vector and not is_scaled and torch < (2, 5):
        raise UnsupportedGemm("TunableOp takes a bias only from torch 2.5")
    layout = gemm.transA + gemm.transB
    sizes = f"{layout.lower()}_{gemm.m}_{gemm.n}_{gemm.k}"
    if is_batched:
        sizes += f"_B_{gemm.batch_count}"
    if torch >= (2, 7):
        sizes += f"_ld_{gemm.lda}_{gemm.ldb}_{gemm.ldc}"
        if is_scaled:
            bias = datatype_on(gemm.bias_type, arch).tunableop if gemm.bias_vector else None
            sizes += f"_rw_{int(gemm.scaleA == gemm.scaleB == 2)}_bias_{bias}"
    if is_scaled:  # Its types are in torch's order, though its sizes are in the library's.
        return f"ScaledGemmTunableOp_{b}_{a}_{d}_{layout},{sizes}"
    op = "GemmStridedBatched" if is_batched else "GemmAndBias" if gemm.bias_vector else "Gemm"
    return f"{op}TunableOp_{'tf32' if gemm.compute_type == 'xf32_r' else a}_{layout},{sizes}"


def validators_in(text: str) -> dict[str, str]:
    rows = (plain_tunableop_row(line).split(",") for line in text.splitlines())
    return {row[1]: row[2] for row in rows if row[0] == "Validator" and len(row) > 2}


def find_validators(results: Path | None, python: str) -> dict[str, str]:
    """Read a torch's validators from a results file that it wrote, or else ask its Python."""
    if results is not None:
        if validators := validators_in(read_text(results, MAX_FILE_BYTES)):
            return validators
        raise InputError(f"{results} has no Validator lines; give a results file that torch wrote")
    done = run_tool([python, "-c", _ASK_TORCH], 300)
    if done.failure or not (answer := re.search(r"(?m)^\{.+\}$", done.output)):
        raise InputError(
            f"{python} gave no TunableOp validators ({done.failure or 'it printed none'}); name "
            "the workload's Python with --python, or a file that its torch wrote with --validators"
        )
    return dict(json.loads(answer[0]))


def tunableop_path(name: Path, device: int) -> Path:
    """Return the file that torch opens for a device, given `PYTORCH_TUNABLEOP_FILENAME`."""
    if "%d" in str(name):
        return Path(str(name).replace("%d", str(device), 1))
    stem, dot, suffix = str(name).rpartition(".")
    return Path(f"{stem}{device}.{suffix}" if dot else f"{name}{device}")
