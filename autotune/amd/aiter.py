"""Deploying winners through aiter, AMD's library of operators for inference servers.

aiter's `tuned_gemm` looks each `x @ w.T` up in a CSV table, whose row names a backend and a
solution. Two of its habits shape this file. Naming a table replaces all that aiter ships, so ours
must take in their rows (`AiterTable`). And an M with no row is padded to one that has, so a new
row needs guard rows, which keep the smaller sizes on their present kernels (`Weight`).

aiter itself is never imported, as that needs a GPU and starts a compilation.
"""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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

Cells = dict[str, str]
"""A row's cells, by their columns' names in lower case."""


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
        others = [AiterTable(other, read_text(other, MAX_FILE_BYTES)) for other in replaced]
        self._table = AiterTable(path, others[0].header if others and not text.strip() else text)
        own_rows = len(self._table.rows)
        hidden = sum(map(self._table.take, others))
        self.has_gained_rows = len(self._table.rows) > own_rows
        if self.has_gained_rows and hidden:
            warn(
                f"{hidden} row(s) of {path} hide one of aiter's with the same key; to start "
                "from aiter's, export to a new file"
            )
        self._by_weight: defaultdict[Hashable, dict[int, Cells]] = defaultdict(dict)
        self.lines = [Line(self._table.header), *map(self._register, self._table.rows)]

    def _register(self, row: "AiterRow") -> Line:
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
            raise UnsupportedGemm(
                "aiter's table holds only plain `x @ w.T` of one input type, unsliced"
            )
        if "swizzleA" in gemm.more and "bpreshuffle" not in self._table.columns:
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
        present = Weight(gemm, self._gfx, self._cu_count).kernel(M, _kernels_in(rows))
        # These two run hipBLASLt's default, which is all that a race's winner has beaten.
        if not replace and present not in (_TORCH, _HEURISTIC):
            if present.libtype != "hipblaslt":
                return (
                    f"aiter runs its {present.libtype} kernel for it, which was not raced; "
                    "--replace would hide that"
                )
            if M in rows:
                return super().objection(gemm, replace)
        if self._guards(gemm) is None:
            return "aiter would run it for other M too, untimed; --padded allows that"
        return None

    def rows_for(self, race: Race, winner: Solution) -> list[Line]:
        gemm, us = race.gemm, winner.us or 1
        cells = self._weight_cells(gemm) | self._gpu | {"m": gemm.torch_sizes["M"]}
        cells |= {"libtype": "hipblaslt", "solidx": winner.index, "kernelname": winner.name}
        cells |= dict.fromkeys(["us", "soltimes"], round(us, 4))  # The column was renamed.
        cells["tflops"] = round(gemm.work.flops / us / 1e6, 2)
        cells["bw"] = round(gemm.work.bytes / us / 1e3, 2)
        rows = [*(self._guards(gemm) or ()), cells]
        return [self._register(self._table.row_of(row)) for row in rows]

    def _guards(self, gemm: Gemm) -> list[Mapping[str, object]] | None:
        """Return the guard rows that a new row for this GEMM needs, or None if none would do."""
        if self._is_padded:
            return []
        (M, key), weight = self.key(gemm), Weight(gemm, self._gfx, self._cu_count)
        rows = dict(self._by_weight[key])
        if M in rows and rows[M]["libtype"] == "hipblaslt":
            del rows[M]  # The index that is being replaced may be another build's, so none copy it.
        if (sizes := weight.sizes_to_guard(M, _kernels_in(rows))) is None:
            return None

        def guard(size: int) -> Mapping[str, object]:
            serving = (rows[tried] for tried in weight.sizes_tried(size) if tried in rows)
            default = self._weight_cells(gemm) | self._gpu | weight.default(size)._asdict()
            cells: Mapping[str, object] = next(serving, default)
            return {**cells, "m": size}

        return [guard(size) for size in sizes]


class AiterKernel(NamedTuple):
    """The cells of a row that decide what runs, under their columns' names."""

    libtype: str
    solidx: str
    splitk: str = "0"
    kernelname: str = "default"


_TORCH, _HEURISTIC = AiterKernel("torch", "0"), AiterKernel("hipblaslt", "-1")
_SKINNY, _TRITON = AiterKernel("skinny", "2"), AiterKernel("triton", "0")
_SHUFFLED = AiterKernel("asm", "0")
"""The default for shuffled weights. aiter passes it no name and no split, which no row can say."""


def _kernels_in(rows: Mapping[int, Cells]) -> dict[int, AiterKernel]:
    return {
        M: AiterKernel(**{name: cells[name] for name in AiterKernel._fields if name in cells})
        for M, cells in rows.items()
    }


@dataclass(frozen=True)
class Weight:
    """aiter's choice of kernel at each M, for the weight matrix of `gemm`. `rows` are by M."""

    gemm: Gemm
    gfx: str
    cu_count: int

    def kernel(
        self, M: int, rows: Mapping[int, AiterKernel], has_flydsl: bool = True
    ) -> AiterKernel:
        """Return what aiter runs. It passes over a FlyDSL row unless FlyDSL is installed."""
        found = (rows[size] for size in self.sizes_tried(M) if size in rows)
        usable = (kernel for kernel in found if has_flydsl or kernel.libtype != "flydsl")
        return next(usable, self.default(M))

    def sizes_tried(self, M: int) -> tuple[int, int, int]:
        """Return M and the two padded sizes, in the order in which aiter looks them up."""
        step = 16 if M <= 256 else 32 if M <= 1024 else 64 if M <= 4096 else 128
        is_capped = M > _LARGEST_PADDED_M and self.gemm.torch_sizes["N"] > _WIDE_N
        coarse = _LARGEST_PADDED_M if is_capped else 1 << (M - 1).bit_length()
        return M, -(-M // step) * step, coarse

    def default(self, M: int) -> AiterKernel:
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

    def sizes_to_guard(self, M: int, rows: Mapping[int, AiterKernel]) -> list[int] | None:
        """Return the sizes that need a row to keep their kernel once M has a new one.

        Returns None if no rows can keep every size as it is.
        """
        if M == _LARGEST_PADDED_M and self.gemm.torch_sizes["N"] > _WIDE_N:
            return None  # aiter rounds every larger size down to this one.
        if M not in self.sizes_tried(M - 1):
            return []
        smaller = range(M - 1, M // 2 if M > 16 else 0, -1)  # Above 16, padding at most doubles.
        padded = [size for size in smaller if M in self.sizes_tried(size)]
        after = {**rows, M: AiterKernel("hipblaslt", "new")}
        guards = {}
        for size in padded:  # Downwards, as a guard at a padded size covers those below it.
            if (before := self.kernel(size, rows)) != self.kernel(size, after):
                guards[size] = after[size] = before
        is_same = all(
            self.kernel(size, rows, has_flydsl=False) == self.kernel(size, after, has_flydsl=False)
            for size in padded
        )
        return sorted(guards) if is_same and _SHUFFLED not in guards.values() else None


class AiterRow(NamedTuple):
    text: str
    cells: Cells
    """Empty for a damaged row."""

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(self.cells.get(name, "").lower() for name in _KEY_COLUMNS)


class AiterTable:
    """A table's text. aiter's columns have changed several times, so the file's are followed."""

    def __init__(self, path: Path, text: str) -> None:
        numbered = [(i, line) for i, line in enumerate(text.splitlines(), 1) if line.strip()]
        (_, self.header), *lines = numbered or [(1, HEADER)]
        self.columns = [name.strip().lower() for name in _split(self.header)]
        if missing := sorted({"m", "n", "k", "libtype", "solidx"} - {*self.columns}):
            raise InputError(
                f"aiter could not read {path}: its first line, split at commas, lacks {missing[0]}"
            )
        self.rows = list(self._read(path, lines))

    def _read(self, path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[AiterRow]:
        faults = []
        firsts: dict[tuple[str, ...], tuple[int, AiterRow]] = {}
        for number, line in lines:
            try:
                row = AiterRow(line, self._cells_of(line))
            except ValueError as fault:
                faults.append(f"line {number} {fault}")
                yield AiterRow(line, {})
                continue
            first_number, first = firsts.setdefault(row.key, (number, row))
            # Before it had this column, aiter allowed several rows with one key.
            if first.cells != row.cells and "bpreshuffle" in self.columns:
                faults.append(f"line {number} has the key of line {first_number}")
            yield row
        if faults:
            more = f", and {len(faults) - 1} more row(s) are damaged" if len(faults) > 1 else ""
            warn(f"{path}: {faults[0]}{more}; aiter may fail on the file, or miss all its rows")

    def _cells_of(self, line: str) -> Cells:
        if len(texts := _split(line)) != len(self.columns):
            raise ValueError(f"has {len(texts)} cells, and the header {len(self.columns)}")
        cells = dict(zip(self.columns, texts, strict=True))
        # pandas strips only numbers, and writes 256.0 in a column of integers that has a blank.
        for name in cells.keys() & _INTEGER_COLUMNS:
            cells[name] = cells[name].strip().removesuffix(".0")
        for name, form in _CELL_FORMS.items():
            if name in cells and not re.fullmatch(form, cells[name], re.ASCII):
                raise ValueError(f"has {cells[name][:40]!r} as its {name}")
        return cells

    def row_of(self, given: Mapping[str, object]) -> AiterRow:
        """Lay cells out in this table's columns, and fill the rest with what aiter assumes."""
        gfx = "gfx950" if str(given.get("cu_num")) == "256" else "gfx942"
        filled = {"gfx": gfx, **dict.fromkeys(_FLAG_COLUMNS, False), **given}
        cells = {name: str(filled.get(name, 0)) for name in self.columns}
        return AiterRow(csv_line(cells.values()).rstrip("\n"), cells)

    def take(self, other: "AiterTable") -> int:
        """Add the columns and keys that this table lacks. Returns how many shared keys differ."""
        for name in map(str.strip, _split(other.header)):
            if name.lower() not in self.columns:
                self.header = f"{self.header.rstrip()},{name}"
                self.columns.append(name.lower())
                self.rows = [self.row_of(row.cells) if row.cells else row for row in self.rows]
        ours, differing = {row.key: row for row in self.rows}, 0
        for row in (self.row_of(theirs.cells) for theirs in other.rows if theirs.cells):
            if (present := ours.setdefault(row.key, row)) is row:
                self.rows.append(row)
            differing += present.cells != row.cells
        return differing


def _split(line: str) -> list[str]:
    try:
        return next(csv.reader([line]))
    except csv.Error:
        return [line]


def find_aiter(named: Path | None) -> Path | None:
    """Find aiter's package: the folder named, the one within that checkout, or this Python's."""
    if named is None:
        spec = find_spec("aiter")
        parents = [*map(Path, (spec and spec.submodule_search_locations) or ())]
    else:
        parents = [named]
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
    if not tables:
        warn(
            f"aiter's own tables were not found, so a server that is given {out} loses every row "
            f"of theirs that it lacks; {NAMING_AITER}, and export to a new file"
        )
    return tables
