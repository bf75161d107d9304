"""PyTorch TunableOp's file of results.

hipBLASLt's own override file, which `HIPBLASLT_TUNING_OVERRIDE_FILE` names.

What the formats share: lines that are kept as they are, and a key that hides part of a GEMM.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.amd.hipblaslt import Library
from autotune.amd.race import Race, Solution
from autotune.errors import InputError, warn
from autotune.files import read_text, write_atomically
from autotune.inputs.bench_text import OVERRIDE_COLUMNS, parse_rows
from autotune.inputs.gemm import DATATYPES, Gemm, on_device
from autotune.inputs.logs import plain_row, read_rows
from autotune.programs import run_tool
from autotune.targets import MIB

MAX_FILE_BYTES = 32 * 2**20


class Unsupported(Exception):
    """The format has no way to name this GEMM."""


@dataclass(frozen=True)
class Line:
    """A row, or any other text of the file."""

    text: str
    key: Hashable = None
    gemm: Gemm | None = None
    index: int | None = None
    """None unless it names a hipBLASLt solution."""
    kernel: str = ""
    """The name that the library expects at that index, if the row has one."""


class DeploymentFile(ABC):
    path: Path
    lines: list[Line]
    has_gained_rows = False
    """From other files, so that it is worth writing even with no new winner."""

    @abstractmethod
    def key(self, gemm: Gemm) -> Hashable:
        """What the file's reader looks a GEMM up by. Raises `Unsupported` if it never would."""

    @abstractmethod
    def row(self, race: Race, winner: Solution) -> str: ...

    @abstractmethod
    def mismatch(self, library: Library) -> str | None:
        """Why indices from this library do not belong in this file, if they do not."""

    def holds(self, gemm: Gemm, winner: Solution) -> bool:
        """Whether the GEMM has a row, and none that names another solution."""
        key = self.key(gemm)
        rows = [each for each in self.lines if each.key == key]
        is_renamed = winner.kernel and any(row.kernel not in ("", winner.kernel) for row in rows)
        return {row.index for row in rows} == {winner.index} and not is_renamed

    def objection(self, gemm: Gemm, replace: bool) -> str | None:
        """Why a new row for the GEMM must stay out, if it must."""
        key = self.key(gemm)
        if not replace and any(each.key == key for each in self.lines):
            return "the file has another row for it; --replace would drop that"
        return None

    def add(self, race: Race, winner: Solution) -> Line:
        """Add a row, in place of any with its key."""
        added = Line(self.row(race, winner), self.key(race.gemm), race.gemm, winner.index)
        self.lines = [*(each for each in self.lines if each.key != added.key), added]
        return added

    def text(self) -> str:
        text = "".join(each.text.rstrip() + "\n" for each in self.lines)
        if len(text.encode()) > MAX_FILE_BYTES:
            raise InputError(f"{self.path} would pass the limit of {MAX_FILE_BYTES // 2**20} MiB")
        return text

    def save(self) -> None:
        write_atomically(self.path, self.text())


OVERRIDE_VARIABLE = "HIPBLASLT_TUNING_OVERRIDE_FILE"
FIRST_LINE = "Git Version:"

_PIECES = re.compile(r"(?m)^ *transA,.*\n.*|^.+")


class OverrideFile(DeploymentFile):
    def __init__(self, path: Path, text: str, library: Library | None = None) -> None:
        if library is not None and not library.reads_overrides:
            raise InputError(f"{library} reads no override file: that came with ROCm 6.4")
        if library is not None and not text.strip():
            text = f"{FIRST_LINE} {library.git}"
        if not (version := re.match(rf"\s*{FIRST_LINE} *(\S*)", text)):
            raise InputError(f"{path} is no override file: it does not begin {FIRST_LINE!r}")
        self.path, self.git = path, version[1]
        self._is_rocm_7 = library.is_rocm_7 if library else "transA," in text
        self._archs = set(re.findall(r",(gfx[0-9a-f]+)", text))
        lines = "\n".join(filter(str.strip, text.lstrip().splitlines()))
        self.lines = [self._line(piece) for piece in _PIECES.findall(lines)]

    def _line(self, text: str) -> Line:
        try:
            (row,) = parse_rows(text)
            return Line(text, self.key(row.gemm), row.gemm, row.index, row.kernel)
        except (ValueError, Unsupported):  # The library skips such lines too.
            return Line(text)

    def key(self, gemm: Gemm) -> Hashable:
        if not self._is_rocm_7 and gemm.compute_type not in DATATYPES:
            raise Unsupported(f"ROCm 6.4 cannot read the compute type {gemm.compute_type} from it")
        types = [gemm.a_type, gemm.c_type, *[gemm.b_type] * self._is_rocm_7]
        sizes = (gemm.batch_count, gemm.m, gemm.n, gemm.k, gemm.transA != "N", gemm.transB != "N")
        return (*sizes, gemm.compute_type, *(name.replace("_fnuz", "") for name in types))

    def row(self, race: Race, winner: Solution) -> str:
        gemm, library, us = race.gemm, race.library, winner.us or 1
        cells: dict[str, object] = {"bias_type": gemm.d_type, **library.options_for(gemm)}
        cells |= {"bias_vector": int(gemm.bias_vector), "us": f"{us:.6g}"}
        cells |= {"hipblaslt-Gflops": f"{gemm.work.flops / us / 1e3:.6g}"}
        cells |= {"hipblaslt-GB/s": f"{gemm.work.bytes / 2**30 / us * 1e6:.6g}"}
        cells |= {"solution_index": winner.index, "gcnArchName": library.arch}
        cells |= {"CUs": library.cu_count or 0}
        cells |= {"kernel_name": winner.kernel}
        # Later builds use a row only while its index has this name. Earlier ones skip the column.
        header = OVERRIDE_COLUMNS + ",kernel_name" * bool(self._is_rocm_7 and winner.kernel)
        values = ",".join(str(cells.get(column, 0)) for column in header.split(","))
        # ROCm 7 reads only the row that follows a header.
        return f"    {header}\n    {values}" if self._is_rocm_7 else f"    {values}"

    def mismatch(self, library: Library) -> str | None:
        if self.git != library.git:  # The library compares them letter for letter.
            return f"{self.path} is for build {self.git or 'with no git version'}"
        if others := self._archs - {library.gfx}:
            return f"{self.path} is for {min(others)}"
        return None

    def text(self) -> str:
        """Earlier builds look for the space after the colon, even if no version follows it."""
        return super().text().replace(f"{FIRST_LINE}\n", f"{FIRST_LINE} \n", 1)


TUNABLEOP_VARIABLE = "PYTORCH_TUNABLEOP_FILENAME"

Validators = Mapping[str, str]
"""The versions that a file must name, or torch ignores all of it."""

_ASK_TORCH = "import json, torch; print(json.dumps(dict(torch.cuda.tunable.get_validators())))"


class TunableOpFile(DeploymentFile):
    def __init__(self, path: Path, text: str, validators: Validators | None = None) -> None:
        """`validators` are those of the torch that will read it."""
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
        self.lines = [Line(*row) for row in read_rows(text)]

    @property
    def workspace(self) -> int:
        """What this torch lends the library, unless `HIPBLASLT_WORKSPACE_SIZE` is set."""
        return (76 if self._torch >= (2, 6) else 32) * MIB

    def key(self, gemm: Gemm) -> Hashable:
        return signature(gemm, self.validators.get("GCN_ARCH_NAME", ""), self._torch)

    def row(self, race: Race, winner: Solution) -> str:
        gemm = race.gemm
        if race.workspace > self.workspace:
            warn(
                f"{gemm} was raced with {race.workspace // MIB} MiB of workspace and torch lends "
                f"{self.workspace // MIB}; set HIPBLASLT_WORKSPACE_SIZE={race.workspace // 1024}"
            )
        layout = f"{gemm.transA}{gemm.transB}_" if self._torch < (2, 7) else ""
        milliseconds = (winner.us or 0) / 1000
        return f"{self.key(gemm)},Gemm_Hipblaslt_{layout}{winner.index},{milliseconds:.6g}"

    def mismatch(self, library: Library) -> str | None:
        version = self.validators.get("HIPBLASLT_VERSION")
        arch = self.validators.get("GCN_ARCH_NAME", "").partition(":")[0]
        if version is None:
            return "the target torch has no hipBLASLt"
        number, _, git = version.partition("-")
        is_same = library.is_build(git) and (git or number == str(library.version))
        if is_same and arch == library.gfx:
            return None
        return f"the target torch has hipBLASLt {version} on {arch}"


def signature(gemm: Gemm, arch: str = "", torch: tuple[int, ...] = (2, 7)) -> str:
    """A row's first two fields, as that release of torch writes them."""
    a, b, d = (on_device(name, arch).tunableop for name in (gemm.a_type, gemm.b_type, gemm.d_type))
    is_scaled = bool(gemm.scaleA or gemm.scaleB)
    is_batched = gemm.batch_count > 1 or gemm.stride_c > 0  # Only `bmm` passes batch strides.
    if gemm.more or gemm.is_mx or None in (a, b, d) or not (is_scaled or a == b == d):
        raise Unsupported(f"TunableOp has no operator for {gemm.details}")
    if is_batched and (is_scaled or gemm.bias_vector):
        raise Unsupported("TunableOp has no batched operator with a bias or scales")
    if gemm.bias_vector and not is_scaled and torch < (2, 5):
        raise Unsupported("TunableOp takes a bias only from torch 2.5")
    layout = gemm.transA + gemm.transB
    sizes = f"{layout.lower()}_{gemm.m}_{gemm.n}_{gemm.k}" + f"_B_{gemm.batch_count}" * is_batched
    if torch >= (2, 7):
        sizes += f"_ld_{gemm.lda}_{gemm.ldb}_{gemm.ldc}"
        if is_scaled:
            bias = on_device(gemm.bias_type, arch).tunableop if gemm.bias_vector else None
            sizes += f"_rw_{int(gemm.scaleA == gemm.scaleB == 2)}_bias_{bias}"
    if is_scaled:  # Its types are in torch's order, though its sizes are in the library's.
        return f"ScaledGemmTunableOp_{b}_{a}_{d}_{layout},{sizes}"
    op = "GemmStridedBatched" if is_batched else "GemmAndBias" if gemm.bias_vector else "Gemm"
    return f"{op}TunableOp_{'tf32' if gemm.compute_type == 'xf32_r' else a}_{layout},{sizes}"


def validators_in(text: str) -> dict[str, str]:
    rows = (plain_row(line).split(",") for line in text.splitlines())
    return {row[1]: row[2] for row in rows if row[0] == "Validator" and len(row) > 2}


def read_validators(path: Path) -> Validators:
    if validators := validators_in(read_text(path, MAX_FILE_BYTES)):
        return validators
    raise InputError(f"{path} has no Validator lines; give a results file that torch wrote")


def ask_validators(python: str) -> Validators:
    done = run_tool([python, "-c", _ASK_TORCH], 300)
    if done.failure or not (answer := re.search(r"(?m)^\{.+\}$", done.output)):
        raise InputError(
            f"{python} gave no TunableOp validators ({done.failure or 'it printed none'}); name "
            "the workload's Python with --python, or a file that its torch wrote with --validators"
        )
    return dict(json.loads(answer[0]))


def device_path(name: Path, device: int) -> Path:
    """The file that torch opens for a device, given `PYTORCH_TUNABLEOP_FILENAME`."""
    if "%d" in str(name):
        return Path(str(name).replace("%d", str(device), 1))
    stem, dot, suffix = str(name).rpartition(".")
    return Path(f"{stem}{device}.{suffix}" if dot else f"{name}{device}")
