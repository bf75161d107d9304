"""Deploying winners through aiter, AMD's library of operators for inference servers.

aiter's `tuned_gemm` looks each `x @ w.T` up in a CSV table, whose row names a backend and a
solution. Two of its habits shape this file. Naming a table replaces all that aiter ships, so ours
must take in their rows. And an M with no row is padded to one that has, so a new row needs guard
rows, which keep the smaller sizes on their present kernels (`_Weight`).

aiter itself is never imported, as that needs a GPU and starts a compilation.
"""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from autotune.amd.deployment_files import MAX_FILE_BYTES, DeploymentFile, Line, UnsupportedGemm
from autotune.amd.race import Race, Solution
from autotune.errors import InputError, warn
from autotune.files import read_text
from autotune.inputs.gemm import DATATYPES, Gemm, datatype_on
from autotune.inputs.rows import demand_of
from autotune.tables import csv_line

AITER_VARIABLE = "AITER_CONFIG_GEMM_BF16"
NAMING_AITER = "name the folder of the server's aiter with --aiter"
HEADER = (
    "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,"
    "libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw"
)

_KEY_COLUMNS = HEADER.lower().split(",")[:10]
_INTEGER_COLUMNS = ("cu_num", "m", "n", "k", "solidx", "splitk")
_FLAG_COLUMNS = ("bias", "scaleab", "bpreshuffle")
# aiter reads with pandas. One cell of another form turns its column to text, and no lookup matches.
_CELL_FORMS = {
    **dict.fromkeys(["cu_num", "m", "n", "k"], r"\d+"),
    **dict.fromkeys(_FLAG_COLUMNS, r"True|False|TRUE|FALSE|true|false"),
    **dict.fromkeys(["dtype", "outdtype"], r"torch\.\w+"),
    "gfx": r"gfx\w+",
    "libtype": r"[a-z\d_]+",
    "solidx": r"-?\d+",
}
_LARGEST_PADDED_M, _WIDE_N = 8192, 4096

Cells = Mapping[str, str]
"""A row's cells, by their columns' names in lower case."""


class _Row(NamedTuple):
    text: str
    cells: Cells
    """Empty for a damaged row."""

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(self.cells.get(name, "").lower() for name in _KEY_COLUMNS)


class AiterFile(DeploymentFile):
    """A table as one GPU sees it. Rows for other GPUs are kept, and not looked at."""

    def __init__(
        self,
        path: Path,
        text: str,
        gfx: str = "",
        cu_count: int | None = None,
        replaced: Sequence[Path] = (),
        padded: bool = False,
    ) -> None:
        """Take in the rows of the `replaced` tables. If `padded`, new rows get no guards."""
        self.path, self._gfx, self._cu_count, self._is_padded = path, gfx, cu_count or 0, padded
        self._gpu = {"gfx": gfx, "cu_num": str(cu_count or "")}
        own_columns, rows = _read_table(path, text)
        others = [_read_table(other, read_text(other, MAX_FILE_BYTES)) for other in replaced]
        # aiter's columns have changed several times, so those of the files are followed.
        names = [*own_columns, *(name for columns, _ in others for name in columns)]
        self._columns = {name.lower(): name for name in names or HEADER.split(",")}
        if len(self._columns) != len(own_columns):
            rows = [self._row_of(row.cells) if row.cells else row for row in rows]
        by_key = {row.key: row for row in rows}
        taken = [self._row_of(row.cells) for _, theirs in others for row in theirs if row.cells]
        hidden = sum(by_key.get(row.key, row).cells != row.cells for row in taken)
        gained = [row for row in taken if by_key.setdefault(row.key, row) is row]
        if gained and hidden:  # aiter has been upgraded since this file was written.
            warn(
                f"{hidden} row(s) of {path} hide one of aiter's with the same key; to start "
                "from aiter's, export to a new file"
            )
        rows += gained
        self._by_weight: defaultdict[Hashable, dict[int, Cells]] = defaultdict(dict)
        self.lines = [Line(csv_line(self._columns.values())), *map(self._register, rows)]

    def _row_of(self, given: Mapping[str, object]) -> _Row:
        """Lay cells out in this table's columns, and fill the rest with what aiter assumes."""
        gfx = "gfx950" if str(given.get("cu_num")) == "256" else "gfx942"
        filled = {"gfx": gfx, **dict.fromkeys(_FLAG_COLUMNS, False), **given}
        cells = {name: str(filled.get(name, 0)) for name in self._columns}
        return _Row(csv_line(cells.values()), cells)

    def _register(self, row: _Row) -> Line:
        """File a row under its weight and its M, if this GPU would use it."""
        if any(ours and row.cells.get(name, ours) != ours for name, ours in self._gpu.items()):
            return Line(row.text)
        try:
            demand = demand_of(row.cells)
            M, weight = key = self.key(demand.gemm)
        except (InputError, UnsupportedGemm):
            return Line(row.text)
        self._by_weight[weight][M] = row.cells
        return Line(row.text, key, demand.gemm, demand.index)

    def key(self, gemm: Gemm) -> tuple[int, Hashable]:
        return gemm.torch_sizes["M"], tuple(self._weight_cells(gemm).items())

    def _weight_cells(self, gemm: Gemm) -> dict[str, object]:
        dtype, output = (datatype_on(name, self._gfx).torch for name in (gemm.a_type, gemm.d_type))
        is_linear = gemm.torch_layout == "NT" and gemm.is_packed and gemm.batch_count == 1
        is_plain = (gemm.alpha, gemm.beta, gemm.activation_type) == (1, 0, "none")
        is_plain &= not (gemm.is_mx or gemm.more.keys() - {"swizzleA"})
        if not (is_linear and is_plain and dtype and output and gemm.a_type == gemm.b_type):
            raise UnsupportedGemm("aiter takes only a plain, unsliced `x @ w.T` of one input type")
        if "swizzleA" in gemm.more and "bpreshuffle" not in self._columns:
            raise UnsupportedGemm("this table has no column for shuffled weights")
        return {
            "n": gemm.torch_sizes["N"],
            "k": gemm.k,
            "dtype": f"torch.{dtype}",
            "outdtype": f"torch.{output}",
            "bias": gemm.bias_vector,
            "scaleab": bool(gemm.scaleA or gemm.scaleB),
            "bpreshuffle": "swizzleA" in gemm.more,
        }

    def objection(self, gemm: Gemm, replace: bool) -> str | None:
        M, key = self.key(gemm)
        rows = self._by_weight[key]
        present = _Weight(gemm, self._gfx, self._cu_count).kernel(M, rows)
        # These two run hipBLASLt's default, which is all that a race's winner has beaten.
        if not replace and present not in (_TORCH, _HEURISTIC):
            if (libtype := present.libtype) != "hipblaslt":
                return f"aiter runs its {libtype} kernel, which was not raced; --replace hides that"
            if M in rows:
                return super().objection(gemm, replace)
        if self._guards(gemm) is None:
            return "aiter would run it for other M too, untimed; --padded allows that"
        return None

    def rows_for(self, race: Race, winner: Solution) -> list[Line]:
        gemm, us = race.gemm, winner.us or 1
        cells = {"libtype": "hipblaslt", "solidx": winner.index, "kernelname": winner.name}
        cells |= dict.fromkeys(["us", "soltimes"], round(us, 4))  # The column was renamed.
        cells["tflops"] = round(gemm.work.flops / us / 1e6, 2)
        cells["bw"] = round(gemm.work.bytes / us / 1e3, 2)
        shared = self._weight_cells(gemm) | self._gpu
        rows = [*sorted((self._guards(gemm) or {}).items()), (gemm.torch_sizes["M"], cells)]
        return [self._register(self._row_of({**shared, **own, "m": M})) for M, own in rows]

    def _guards(self, gemm: Gemm) -> dict[int, Cells] | None:
        M, key = self.key(gemm)
        rows = dict(self._by_weight[key])
        if M in rows and rows[M]["libtype"] == "hipblaslt":
            del rows[M]  # The index that is being replaced may be another build's, so none copy it.
        return {} if self._is_padded else _Weight(gemm, self._gfx, self._cu_count).guards(M, rows)


class _Kernel(NamedTuple):
    """The cells of a row that decide what runs, under their columns' names."""

    libtype: str
    solidx: str
    splitk: str = "0"
    kernelname: str = "default"


_TORCH, _HEURISTIC = _Kernel("torch", "0"), _Kernel("hipblaslt", "-1")
_SKINNY, _TRITON = _Kernel("skinny", "2"), _Kernel("triton", "0")
_SHUFFLED = _Kernel("asm", "0")
"""The default for shuffled weights. aiter passes it no name and no split, which no row can say."""


class _Weight(NamedTuple):
    """aiter's choice of kernel at each M, for the weight matrix of `gemm`. `rows` are by M."""

    gemm: Gemm
    gfx: str
    cu_count: int

    def row(self, M: int, rows: Mapping[int, Cells]) -> Cells:
        found = (rows[size] for size in self.sizes_tried(M) if size in rows)
        return next(found, self.default(M)._asdict())

    def kernel(self, M: int, rows: Mapping[int, Cells]) -> _Kernel:
        cells = self.row(M, rows)
        return _Kernel(**{name: cells[name] for name in _Kernel._fields if name in cells})

    def sizes_tried(self, M: int) -> tuple[int, int, int]:
        """Return M and the two padded sizes, in the order in which aiter looks them up."""
        step = 16 if M <= 256 else 32 if M <= 1024 else 64 if M <= 4096 else 128
        is_capped = M > _LARGEST_PADDED_M and self.gemm.torch_sizes["N"] > _WIDE_N
        coarse = _LARGEST_PADDED_M if is_capped else 1 << (M - 1).bit_length()
        return M, -(-M // step) * step, coarse

    def default(self, M: int) -> _Kernel:
        """Return what aiter runs if it finds no row."""
        gemm, N, K = self.gemm, self.gemm.torch_sizes["N"], self.gemm.k
        if "swizzleA" in gemm.more:
            return _HEURISTIC if self.gfx == "gfx942" else _SHUFFLED
        if DATATYPES[gemm.a_type].bits != 16:
            return _TORCH
        most_n = self.cu_count * (2 if M == 1 else 1)
        most_k = 9216 if M <= 4 else 5120 if M <= 8 else 256 if M <= 16 else 0
        is_skinny = K % 8 == 0 and most_n >= N and most_k >= K
        if is_skinny and self.gfx in ("gfx90a", "gfx942", "gfx950"):
            return _SKINNY
        return _TRITON if self.gfx == "gfx1250" and not (gemm.scaleA or gemm.scaleB) else _TORCH

    def guards(self, M: int, rows: Mapping[int, Cells]) -> dict[int, Cells] | None:
        """Return the rows that keep other sizes' kernels once M has a new one, if any rows can."""
        if M == _LARGEST_PADDED_M and self.gemm.torch_sizes["N"] > _WIDE_N:
            return None  # aiter rounds every larger size down to this one.
        if M not in self.sizes_tried(M - 1):
            return {}
        smaller = range(M - 1, M // 2 if M > 16 else 0, -1)  # Above 16, padding at most doubles.
        padded = [size for size in smaller if M in self.sizes_tried(size)]
        after = {**rows, M: {"libtype": "hipblaslt", "solidx": "new"}}
        guards = {}
        for size in padded:  # Downwards, as a guard at a padded size covers those below it.
            if (before := self.kernel(size, rows)).libtype == "flydsl":
                return None  # Where FlyDSL is absent, aiter passes over its rows and may reach M.
            if before != self.kernel(size, after):
                if before == _SHUFFLED:
                    return None
                guards[size] = after[size] = self.row(size, rows)
        return guards


def _read_table(path: Path, text: str) -> tuple[list[str], list[_Row]]:
    """Return a table's columns and its rows, and warn of any that would upset aiter."""
    numbered = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not numbered:
        return [], []
    names = [name.strip() for name in _split(numbered[0][1])]
    columns = [name.lower() for name in names]
    if missing := sorted({"m", "n", "k", "libtype", "solidx"} - {*columns}):
        raise InputError(f"aiter could not read {path}: its first line has no column {missing[0]}")
    rows, faults = [], []
    firsts: dict[tuple[str, ...], tuple[int, _Row]] = {}
    for number, line in numbered[1:]:
        try:
            row = _Row(line, _cells_of(line, columns))
            first_number, first = firsts.setdefault(row.key, (number, row))
            # Before it had this column, aiter allowed several rows with one key.
            if first.cells != row.cells and "bpreshuffle" in columns:
                faults.append(f"line {number} has the key of line {first_number}")
        except ValueError as fault:
            row = _Row(line, {})
            faults.append(f"line {number} {fault}")
        rows.append(row)
    if faults:
        warn(f"aiter may fail on {path}, which has {len(faults)} damaged row(s): {faults[0]}")
    return names, rows


def _cells_of(line: str, columns: Sequence[str]) -> Cells:
    if len(texts := _split(line)) != len(columns):
        raise ValueError(f"has {len(texts)} cells, and the header {len(columns)}")
    cells = dict(zip(columns, texts, strict=True))
    # pandas strips only numbers, and writes 256.0 in a column of integers that has a blank.
    for name in cells.keys() & _INTEGER_COLUMNS:
        cells[name] = cells[name].strip().removesuffix(".0")
    for name, form in _CELL_FORMS.items():
        if name in cells and not re.fullmatch(form, cells[name], re.ASCII):
            raise ValueError(f"has {cells[name][:40]!r} as its {name}")
    return cells


def _split(line: str) -> list[str]:
    try:
        return next(csv.reader([line]))
    except csv.Error:
        return [line]


def find_aiter(named: Path | None) -> Path | None:
    """Find aiter's package: the folder named, the one within that checkout, or this Python's."""
    spec = None if named else find_spec("aiter")
    parents = [named] if named else map(Path, (spec and spec.submodule_search_locations) or ())
    for parent in parents:
        for folder in (parent / "aiter", parent):
            if (folder / "configs").is_dir() or triton_configs(folder).is_dir():
                return folder
    if named is not None:
        raise InputError(f"{named} is not aiter's folder: it has no configs")
    return None


def triton_configs(package: Path) -> Path:
    return package / "ops" / "triton" / "configs"


def tables_replaced_by(out: Path, package: Path | None) -> list[Path]:
    """Return the tables that aiter reads today, and will not once the variable names `out`."""
    named = [Path(name) for name in os.environ.get(AITER_VARIABLE, "").split(":") if name]
    tables = [path for path in named if path.exists() and path.resolve() != out.resolve()]
    if package and not tables:
        configs = package / "configs"
        main = [configs / "bf16_tuned_gemm.csv", configs / "tuned_gemm.csv"]  # Its earlier name.
        by_model = sorted(configs.glob("model_configs/*bf16_tuned_gemm*.csv"))
        tables = [path for path in main if path.is_file()][:1]
        tables += [path for path in by_model if "untuned" not in path.name]
    sglang = find_spec("sglang")
    for folder in (sglang and sglang.submodule_search_locations) or ():
        # Its rows hold only for some builds of aiter and ROCm, so they cannot be copied.
        if not named and any(Path(folder).glob("srt/utils/aiter_tuned_configs/bf16/*.csv")):
            warn(f"SGLang drops its own rows once {AITER_VARIABLE} is set; compare with `verify`")
    if not tables:
        warn(
            f"aiter's own tables were not found, so a server that is given {out} loses every row "
            f"of theirs that it lacks; {NAMING_AITER}, and export to a new file"
        )
    return tables
