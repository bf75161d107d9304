"""A shape as a workload takes it: sizes by name.

One shape as a list gives it, with its fields still as text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from unicodedata import normalize

from autotune.errors import InputError, warn
from autotune.inputs.gemm import DATATYPES, Demand
from autotune.space.values import show
from autotune.tables import parse_size, parse_switch

TIMES = "[xX*\N{MULTIPLICATION SIGN}]"

_SYNONYMS = {
    **dict.fromkeys(["calls", "call_count"], "count"),
    **dict.fromkeys(["label", "layer_name"], "name"),
    **dict.fromkeys(["data_type", "datatype", "in_dtype", "input_dtype", "torch_dtype"], "dtype"),
    **dict.fromkeys(["out_dtype", "output_dtype"], "outdtype"),
    **dict.fromkeys(["has_bias", "use_bias"], "bias"),
    "mxnxk": "shape",
}
_FIXED_NAMES = ("name", "count", "shape", "dtype", "outdtype", "quant", "layout", "bias")
_NO_VALUE = ("NaN", "nan", "<NA>")
"""How pandas prints an empty cell."""


@dataclass(frozen=True)
class Entry:
    where: str
    """The file and line, for messages."""
    fields: dict[str, str]


@lru_cache(maxsize=2**12)
def field_name(typed: str) -> str:
    """The fields that mean something here have one spelling. Others are the user's to spell."""
    plain = typed.lower().replace(" ", "_")
    plain = _SYNONYMS.get(plain, plain)
    return plain.upper() if plain in ("m", "n", "k") else plain if plain in _FIXED_NAMES else typed


def entry_of(where: str, pairs: Iterable[tuple[str, str]]) -> Entry:
    """A field called `shape` may hold all the sizes, as they are typed on the command line."""
    fields: dict[str, str] = {}
    for typed, text in pairs:
        is_whole = field_name(typed) == "shape" and text
        for name, value in typed_pairs(text, where) if is_whole else [(typed, text)]:
            if (name := field_name(name)) in fields:
                raise InputError(f"{where}: {name} is given twice")
            fields[name] = "" if value in _NO_VALUE else " ".join(normalize("NFC", value).split())
    return Entry(where, fields)


def typed_entry(text: str) -> Entry:
    return entry_of(f"shape {text!r}", typed_pairs(text, "shape"))


def typed_pairs(text: str, where: str) -> list[tuple[str, str]]:
    """`16x8192x4096` or `M=16,N=8192`."""
    if "=" in text:
        before, *parts = re.split(r"(?:^|[,;\s]+)([^\W\d]\w*)\s*=\s*", text.strip(",; "))
        if not before and all(value and "=" not in value for value in parts[1::2]):
            return list(zip(parts[::2], parts[1::2], strict=True))
    elif len(sizes := re.split(TIMES, text)) == 3:
        if "," in sizes[2] and re.search(r"\d{4}", text):  # It may be followed by a count.
            raise InputError(f"{where}: {sizes[2]!r} is ambiguous; write the size as plain digits")
        return list(zip("MNK", sizes, strict=True))
    raise InputError(f"{where}: {text!r} is neither MxNxK nor NAME=SIZE,NAME=SIZE")


_SETTINGS = ("dtype", "layout", "bias")


@dataclass(frozen=True)
class Shape:
    sizes: dict[str, int]
    name: str = ""
    settings: dict[str, str | bool] = field(default_factory=dict)
    """The `dtype`, `layout` and `bias` that its list gives it."""

    def __str__(self) -> str:
        return f"{self.name} {self.text}".strip()

    @property
    def text(self) -> str:
        return show(self.sizes | self.settings)


def parse_shape(text: str) -> Shape:
    entry = typed_entry(text)
    return _shape(entry, [name for name in entry.fields if _may_be_size(name)])


def shapes_of(entries: Sequence[Entry], source: object) -> list[Shape]:
    """A field is a size if any entry has a number there. The rest are remarks."""
    filled = [(name, text) for entry in entries for name, text in entry.fields.items() if text]
    sizes = {name for name, text in filled if text[0].isdigit() or name in ("M", "N", "K")}
    for name in dict.fromkeys(name for name, _ in filled):
        if name == "quant" and name not in sizes:
            warn(f"{source}: its quantisation is ignored, since the kernel sets the types")
        elif _may_be_size(name) and name not in sizes:
            warn(f"{source}: column {name} holds no sizes, so it is ignored")
    sizes = set(filter(_may_be_size, sizes))
    return [_shape(entry, [name for name in entry.fields if name in sizes]) for entry in entries]


def shapes_of_demands(demands: Sequence[Demand], source: object) -> list[Shape]:
    """The library's GEMMs in torch's terms, as a list would give them."""
    shapes = []
    for demand in demands:
        gemm, datatype = demand.gemm, DATATYPES[demand.gemm.a_type]
        sizes = gemm.torch_sizes | ({"batch": gemm.batch_count} if gemm.batch_count > 1 else {})
        settings: dict[str, str | bool] = {"layout": gemm.torch_layout}
        if datatype.bits > 8:
            settings["dtype"] = str(datatype.torch)
        if gemm.bias_vector:
            settings["bias"] = True
        shapes.append(Shape(sizes, demand.name, settings))
    if not all("dtype" in shape.settings for shape in shapes):
        warn(f"{source}: its quantisation is ignored, since the kernel sets the types")
    return shapes


def _may_be_size(name: str) -> bool:
    return name not in ("name", "count", *_SETTINGS)


def _shape(entry: Entry, names: list[str]) -> Shape:
    fields = entry.fields
    if fields.get("batch") == "" and "M" in fields:
        names = [name for name in names if name != "batch"]
    if not names:
        raise InputError(f"{entry.where}: there are no sizes")
    ordered = [name for name in "MNK" if name in names] + names
    sizes = {name: parse_size(fields[name], f"{entry.where}, column {name}") for name in ordered}
    settings: dict[str, str | bool] = {n: fields[n] for n in ("dtype", "layout") if fields.get(n)}
    if parse_switch(fields.get("bias", ""), f"{entry.where}, column bias"):
        settings["bias"] = True
    return Shape(sizes, fields.get("name", ""), settings)
