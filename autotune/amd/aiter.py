"""aiter's table of tuned GEMMs, which `AITER_CONFIG_GEMM_BF16` names.

The text of aiter's tables of tuned GEMMs, and the merge that aiter makes of several.

How aiter's `tuned_gemm` picks a kernel for each M of one weight, and how to leave that alone.

Finding an installed aiter's files. It is never imported, as that needs a GPU and compiles.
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

from autotune.amd.deployment_files import MAX_FILE_BYTES, DeploymentFile, Line, Unsupported
from autotune.amd.hipblaslt import Library
from autotune.amd.race import Race, Solution
from autotune.errors import InputError, warn
from autotune.files import read_text
from autotune.inputs.gemm import DATATYPES, Gemm, on_device
from autotune.inputs.lists import demand_of
from autotune.tables import csv_line

HOW_TO_NAME = "name the folder of the server's aiter with --aiter"


def find_aiter(named: Path | None) -> Path | None:
    """The package's folder: the one named, or the one in a checkout, or else this Python's."""
    if named is None:
        spec = find_spec("aiter")
        folders = [Path(each) for each in (spec and spec.submodule_search_locations) or ()]
    else:
        folders = [named]
    for folder in (each for parent in folders for each in (parent / "aiter", parent)):
        if (folder / "configs").is_dir() or triton_configs(folder).is_dir():
            return folder
    if named is not None:
        raise InputError(f"{named} is not aiter's folder: it has no configs")
    return None


def gemm_tables(package: Path) -> list[Path]:
    """The tables that `tuned_gemm` merges when no variable names others."""
    configs = package / "configs"
    main = (configs / name for name in ("bf16_tuned_gemm.csv", "tuned_gemm.csv"))  # Its old name.
    models = sorted(configs.glob("model_configs/*bf16_tuned_gemm*.csv"))
    return [*filter(Path.is_file, main)][:1] + [p for p in models if "untuned" not in p.name]


def triton_configs(package: Path) -> Path:
    return package / "ops" / "triton" / "configs"


class Kernel(NamedTuple):
    """The cells of a row that decide what runs. Each field is named for its column."""

    libtype: str
    solidx: str
    splitk: str = "0"
    kernelname: str = "default"
    """A row that only spells out aiter's default says so here."""


TORCH, HEURISTIC = Kernel("torch", "0"), Kernel("hipblaslt", "-1")
SKINNY, TRITON = Kernel("skinny", "2"), Kernel("triton", "0")
SHUFFLED = Kernel("asm", "0")
"""aiter passes it no name and no split, which a row cannot say."""

LIBRARY_DEFAULTS = (TORCH, HEURISTIC)
"""These run the solution that a race's winner has beaten."""

_LAST_PADDING, _WIDE = 8192, 4096


@dataclass(frozen=True)
class Weight:
    """All of aiter's key but M."""

    gfx: str
    cu_count: int
    N: int
    K: int
    is_16_bit: bool
    is_scaled: bool
    is_shuffled: bool

    def sizes_tried(self, M: int) -> tuple[int, int, int]:
        step = 16 if M <= 256 else 32 if M <= 1024 else 64 if M <= 4096 else 128
        is_capped = M > _LAST_PADDING and self.N > _WIDE
        return M, -(-M // step) * step, _LAST_PADDING if is_capped else 1 << (M - 1).bit_length()

    def default(self, M: int) -> Kernel:
        """What runs if no row is found."""
        if self.is_shuffled:
            return HEURISTIC if self.gfx == "gfx942" else SHUFFLED
        if self.gfx in ("gfx90a", "gfx942", "gfx950") and self._is_skinny(M):
            return SKINNY
        return TRITON if self.gfx == "gfx1250" and self.is_16_bit and not self.is_scaled else TORCH

    def _is_skinny(self, M: int) -> bool:
        most_n = self.cu_count * (2 if M == 1 else 1)
        most_k = 9216 if M <= 4 else 5120 if M <= 8 else 256 if M <= 16 else 0
        return self.is_16_bit and self.K % 8 == 0 and most_n >= self.N and most_k >= self.K

    def kernel(self, M: int, rows: Mapping[int, Kernel], has_flydsl: bool = True) -> Kernel:
        """aiter passes over a FlyDSL row unless FlyDSL is installed."""
        found = (rows[size] for size in self.sizes_tried(M) if size in rows)
        return next((k for k in found if has_flydsl or k.libtype != "flydsl"), self.default(M))

    def guards(self, M: int, rows: Mapping[int, Kernel]) -> dict[int, Kernel] | None:
        """Rows that keep every other size on its kernel once M has a new one. None if none can."""
        if M == _LAST_PADDING and self.N > _WIDE:  # Every larger size is rounded down to it.
            return None
        added = {M: Kernel("hipblaslt", "new")}
        after = {**rows, **added}
        sizes = self._sizes_padded_to(M)
        for size in sizes:  # Downwards, as a guard at a padded size covers those below it.
            if (before := self.kernel(size, rows)) != self.kernel(size, after):
                added[size] = after[size] = before
        is_same = all(
            self.kernel(size, rows, has_flydsl=False) == self.kernel(size, after, has_flydsl=False)
            for size in sizes
        )
        del added[M]
        return added if is_same and SHUFFLED not in added.values() else None

    def _sizes_padded_to(self, M: int) -> list[int]:
        """From the largest down. No padding more than doubles a size above 16."""
        if M not in self.sizes_tried(M - 1)[1:]:
            return []
        smaller = range(M - 1, M // 2 if M > 16 else 0, -1)
        return [size for size in smaller if M in self.sizes_tried(size)]


HEADER = (
    "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,"
    "libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw"
)
_KEY = HEADER.lower().split(",")[:10]
_WHOLE = ("cu_num", "m", "n", "k", "solidx", "splitk")
# One cell of another form makes pandas read its whole column as text, and no lookup then matches.
_FORMS = {
    **dict.fromkeys(["cu_num", "m", "n", "k"], r"\d+"),
    **dict.fromkeys(["bias", "scaleab", "bpreshuffle"], r"True|False|TRUE|FALSE|true|false"),
    **dict.fromkeys(["dtype", "outdtype"], r"torch\.\w+"),
    "gfx": r"gfx\w+",
    "libtype": r"[a-z\d_]+",
    "solidx": r"-?\d+",
}
_GFX_BY_CU_COUNT = {"256": "gfx950", "304": "gfx942", "80": "gfx942"}
"""What aiter assumes for a table from before it had that column."""


@dataclass(frozen=True)
class TableRow:
    text: str
    cells: dict[str, str]
    """By column, in lower case. A damaged row has none."""

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(self.cells.get(name, "").lower() for name in _KEY)


class Table:
    def __init__(self, path: Path, text: str) -> None:
        numbered = [each for each in enumerate(text.splitlines(), 1) if each[1].strip()]
        (_, self.header), *lines = numbered or [(1, HEADER)]
        self.path = path
        # They have changed several times, so the file's own are followed.
        self.columns = [name.strip().lower() for name in _cells(self.header)]
        if missing := sorted({"m", "n", "k", "libtype", "solidx"} - {*self.columns}):
            raise InputError(
                f"aiter could not read {path}: its first line, split at commas, lacks {missing[0]}"
            )
        self.rows = [*self._read(lines)]

    def _read(self, lines: Iterable[tuple[int, str]]) -> Iterator[TableRow]:
        columns, faults = self.columns, []
        firsts: dict[tuple[str, ...], tuple[int, TableRow]] = {}
        for number, line in lines:
            cells = _cells(line)
            row = TableRow(line, _by_column(columns, cells))
            if fault := _fault_in(row, len(cells), len(columns)):
                faults.append(f"line {number} {fault}")
                yield TableRow(line, {})
                continue
            first_number, first = firsts.setdefault(row.key, (number, row))
            # Releases from before this column took one of several rows with a key.
            if first.cells != row.cells and "bpreshuffle" in columns:
                faults.append(f"line {number} has the key of line {first_number}")
            yield row
        if faults:
            more = f", and {len(faults) - 1} more row(s) are damaged" * (len(faults) > 1)
            warn(
                f"{self.path}: {faults[0]}{more}; aiter may fail on the file, or miss all its rows"
            )

    def row_of(self, cells: Mapping[str, object]) -> TableRow:
        whole = {
            name: str(cells[name] if name in cells else _filler(name, cells))
            for name in self.columns
        }
        return TableRow(csv_line(whole.values()).rstrip("\n"), whole)

    def take(self, other: "Table") -> tuple[int, int]:
        """Add the rows whose keys this lacks. Returns how many, and how many of the rest differ."""
        for name in map(str.strip, _cells(other.header)):
            if name.lower() not in self.columns:
                self._add_column(name)
        ours = {row.key: row for row in self.rows}
        count, hidden = len(self.rows), 0
        for row in (self.row_of(each.cells) for each in other.rows if each.cells):
            if (present := ours.setdefault(row.key, row)) is row:
                self.rows.append(row)
            hidden += present.cells != row.cells
        return len(self.rows) - count, hidden

    def _add_column(self, name: str) -> None:
        self.header = f"{self.header.rstrip()},{name}"
        self.columns.append(name.lower())
        self.rows = [self.row_of(row.cells) if row.cells else row for row in self.rows]


def _cells(line: str) -> list[str]:
    try:
        return next(csv.reader([line]))
    except csv.Error:
        return [line]


def _by_column(columns: Iterable[str], cells: Iterable[str]) -> dict[str, str]:
    """pandas strips only numbers, and writes 256.0 in a column of whole ones that has a blank."""
    pairs = zip(columns, cells, strict=False)
    return {name: c.strip().removesuffix(".0") if name in _WHOLE else c for name, c in pairs}


def _fault_in(row: TableRow, cells: int, columns: int) -> str | None:
    if cells != columns:
        return f"has {cells} cells, and the header {columns}"
    for name, form in _FORMS.items():
        if name in row.cells and not re.fullmatch(form, row.cells[name], re.ASCII):
            return f"has {row.cells[name][:40]!r} as its {name}"
    return None


def _filler(column: str, cells: Mapping[str, object]) -> object:
    """For a column that a row's own table lacked."""
    if column == "gfx":
        return _GFX_BY_CU_COUNT.get(str(cells.get("cu_num")), "gfx942")
    return False if column in ("bias", "scaleab", "bpreshuffle") else 0


VARIABLE = "AITER_CONFIG_GEMM_BF16"


def tables_replaced_by(out: Path, package: Path | None) -> list[Path]:
    """What aiter reads today, and will no longer once the variable names `out`."""
    named = [Path(name) for name in os.environ.get(VARIABLE, "").split(":") if name]
    others = [path for path in named if path.exists() and path.resolve() != out.resolve()]
    if not (tables := others or (gemm_tables(package) if package else [])):
        warn(
            f"aiter's own tables were not found, so a server that is given {out} loses every row "
            f"of theirs that it lacks; {HOW_TO_NAME}, and export to a new file"
        )
    return tables


class AiterFile(DeploymentFile):
    def __init__(
        self,
        path: Path,
        text: str,
        gfx: str = "",
        cu_count: int | None = None,
        replaced: Sequence[Path] = (),
        padded: bool = False,
    ) -> None:
        """Rows for GPUs other than the one given are kept, and not looked at.

        The file takes in the tables that it has `replaced`. If `padded`, a new row also serves the
        sizes that aiter pads to its M.
        """
        self.path, self._gfx, self._cu_count, self._is_padded = path, gfx, cu_count or 0, padded
        self._gpu = {"gfx": gfx, "cu_num": str(cu_count or "")}
        others = [Table(each, read_text(each, MAX_FILE_BYTES)) for each in replaced]
        self._table = Table(path, others[0].header if others and not text.strip() else text)
        self._take(others)
        self._rows: defaultdict[Hashable, dict[int, TableRow]] = defaultdict(dict)
        """By weight, then by M."""
        self.lines = [Line(self._table.header), *map(self._enter, self._table.rows)]

    def _take(self, others: Sequence[Table]) -> None:
        counts = [self._table.take(other) for other in others]
        self.has_gained_rows = any(added for added, _ in counts)
        if self.has_gained_rows and (hidden := sum(differing for _, differing in counts)):
            warn(
                f"{hidden} row(s) of {self.path} hide one of aiter's with the same key; to start "
                "from aiter's, export to a new file"
            )

    def _enter(self, row: TableRow) -> Line:
        if any(ours and row.cells.get(name, ours) != ours for name, ours in self._gpu.items()):
            return Line(row.text)
        try:
            demand = demand_of(row.cells)
            M, weight = key = self.key(demand.gemm)
        except (InputError, Unsupported):
            return Line(row.text)
        self._rows[weight][M] = row
        return Line(row.text, key, demand.gemm, demand.index)

    def key(self, gemm: Gemm) -> tuple[int, Hashable]:
        return gemm.torch_sizes["M"], tuple(self._weight_cells(gemm).items())

    def _weight_cells(self, gemm: Gemm) -> dict[str, object]:
        dtype, output = (on_device(name, self._gfx).torch for name in (gemm.a_type, gemm.d_type))
        is_linear = gemm.torch_layout == "NT" and gemm.is_packed and gemm.batch_count == 1
        is_plain = (gemm.alpha, gemm.beta, gemm.activation_type) == (1, 0, "none")
        is_plain &= not (gemm.is_mx or gemm.more.keys() - {"swizzleA"})
        if not (is_linear and is_plain and dtype and output and gemm.a_type == gemm.b_type):
            raise Unsupported(
                "aiter's table holds only plain `x @ w.T` of one input type, unsliced"
            )
        if "swizzleA" in gemm.more and "bpreshuffle" not in self._table.columns:
            raise Unsupported("this table has no column for shuffled weights")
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
        M, weight = self.key(gemm)
        kernels = {size: _kernel_in(row) for size, row in self._rows[weight].items()}
        today = self._weight(gemm).kernel(M, kernels)
        if not replace and today not in LIBRARY_DEFAULTS:
            if today.libtype != "hipblaslt":
                return (
                    f"aiter runs its {today.libtype} kernel for it, which was not raced; "
                    "--replace would hide that"
                )
            if M in kernels:
                return super().objection(gemm, replace)
        if self._guards(gemm) is None:
            return "aiter would run it for other M too, untimed; --padded allows that"
        return None

    def add(self, race: Race, winner: Solution) -> Line:
        guards = [*map(self._enter, self._guards(race.gemm) or ())]
        added = self._enter(self._row(race, winner))
        keys = {line.key for line in (*guards, added)}
        self.lines = [*(line for line in self.lines if line.key not in keys), *guards, added]
        return added

    def _guards(self, gemm: Gemm) -> list[TableRow] | None:
        """Rows that keep the sizes which aiter pads to this GEMM's M on the kernels they have."""
        if self._is_padded:
            return []
        (M, key), weight = self.key(gemm), self._weight(gemm)
        # An index that is being replaced may be another build's, so it is not copied.
        rows = {
            size: row
            for size, row in self._rows[key].items()
            if size != M or row.cells["libtype"] != "hipblaslt"
        }
        guards = weight.guards(M, {size: _kernel_in(row) for size, row in rows.items()})
        if guards is None:
            return None

        def guard(size: int) -> TableRow:
            served_by = (rows[each].cells for each in weight.sizes_tried(size) if each in rows)
            default = self._weight_cells(gemm) | self._gpu | weight.default(size)._asdict()
            cells: Mapping[str, object] = next(served_by, default)
            return self._table.row_of({**cells, "m": size})

        return [*map(guard, sorted(guards))]

    def _weight(self, gemm: Gemm) -> Weight:
        return Weight(
            self._gfx,
            self._cu_count,
            gemm.torch_sizes["N"],
            gemm.k,
            is_16_bit=DATATYPES[gemm.a_type].bits == 16,
            is_scaled=bool(gemm.scaleA or gemm.scaleB),
            is_shuffled="swizzleA" in gemm.more,
        )

    def row(self, race: Race, winner: Solution) -> str:
        return self._row(race, winner).text

    def _row(self, race: Race, winner: Solution) -> TableRow:
        us, work = winner.us or 1, race.gemm.work
        cells = self._weight_cells(race.gemm) | self._gpu | {"m": race.gemm.torch_sizes["M"]}
        cells |= {"libtype": "hipblaslt", "solidx": winner.index, "kernelname": winner.name}
        cells |= dict.fromkeys(["us", "soltimes"], round(us, 4))
        cells |= {"tflops": round(work.flops / us / 1e6, 2), "bw": round(work.bytes / us / 1e3, 2)}
        return self._table.row_of(cells)

    def mismatch(self, library: Library) -> str | None:
        return None  # It records no build.


def _kernel_in(row: TableRow) -> Kernel:
    return Kernel(**{name: row.cells[name] for name in Kernel._fields if name in row.cells})
