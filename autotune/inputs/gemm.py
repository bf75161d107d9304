"""A GEMM as hipBLASLt sees it, and how often a workload asks for it.

`Gemm`'s fields are named as hipblaslt-bench's options are, and `gemm_from` builds one from such
options. The library is column-major, so torch swaps the operands: the library's A is torch's second
operand, its m is torch's N, and its n is torch's M. Capital letters always mean torch's sizes.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from autotune.errors import InputError, unknown_name
from autotune.fingerprint import digest
from autotune.targets import MIB, Work

LAYOUTS = ("NT", "NN", "TN", "TT")
"""How torch's `a @ b` is stored: N by rows, T by columns. NT is `x @ w.T`, a linear layer."""
OPERAND_TYPES = ("a_type", "b_type", "c_type", "d_type")
COMPUTE_TYPES = ("f32_r", "xf32_r", "f64_r", "i32_r", "f16_r", "f32_f16_r", "f32_bf16_r")
ACTIVATIONS = ("none", "relu", "gelu", "swish", "clamp", "sigmoid")
TENSOR_SCALE, ROW_SCALE, MX_SCALE, NVFP4_SCALE = 1, 2, 3, 6
"""The library's scale modes. 0 is none, and all from 3 up are MX with some block or layout."""
SCALE_BLOCK = "scale_block"
"""Our own option, such as `128x128`, since hipBLASLt has no mode for blocks with float32 scales."""
QUANTS = {
    "fp8": ("f8_r", TENSOR_SCALE),
    "fp8_row": ("f8_r", ROW_SCALE),
    "mxfp8": ("f8_r", MX_SCALE),
    "mxfp4": ("f4_r", MX_SCALE),
    "nvfp4": ("f4_r", NVFP4_SCALE),
    "int8": ("i8_r", 0),
}
"""The operands' type and scale mode for each value of a list's `quant`, besides `fp8_NxK`."""
TORCH_WORKSPACE = 76 * MIB


@dataclass(frozen=True)
class Datatype:
    """One of hipBLASLt's element types, and what torch, TunableOp and TensileLite call it."""

    name: str
    bits: int
    torch: str | None
    tunableop: str | None
    tensile: str
    tolerance: float
    """The relative error, in the Frobenius norm, of a right result that was rounded to it."""


DATATYPES = {
    datatype.name: datatype
    for datatype in (
        Datatype("f64_r", 64, "float64", "double", "D", 1e-10),
        Datatype("f32_r", 32, "float32", "float", "S", 1e-4),
        Datatype("f16_r", 16, "float16", "Half", "H", 5e-3),
        Datatype("bf16_r", 16, "bfloat16", "BFloat16", "B", 2e-2),
        Datatype("i32_r", 32, "int32", None, "I", 1e-4),
        Datatype("i8_r", 8, "int8", None, "I8", 1e-2),
        Datatype("f8_r", 8, "float8_e4m3fn", "Float8_e4m3fn", "F8", 0.125),
        Datatype("bf8_r", 8, "float8_e5m2", "Float8_e5m2", "B8", 0.25),
        Datatype("f8_fnuz_r", 8, "float8_e4m3fnuz", "Float8_e4m3fnuz", "F8N", 0.125),
        Datatype("bf8_fnuz_r", 8, "float8_e5m2fnuz", "Float8_e5m2fnuz", "B8N", 0.25),
        Datatype("f6_r", 6, None, None, "F6", 0.25),
        Datatype("bf6_r", 6, None, None, "B6", 0.25),
        Datatype("f4_r", 4, "float4_e2m1fn_x2", None, "F4", 0.5),
    )
}
_SHORT_NAMES = {"bf16": "bf16_r"} | {
    spelling: f"f{bits}_r"
    for bits in (8, 16, 32, 64)
    for spelling in (f"fp{bits}", f"fp{bits}_r", f"f{bits}")
}
_LIBRARY_NAMES = _SHORT_NAMES | {
    spelling.lower(): datatype.name
    for datatype in DATATYPES.values()
    for spelling in (datatype.name, datatype.torch, datatype.tunableop)
    if spelling
}


def library_type_name(name: str) -> str | None:
    """Return the library's name for a type such as `bf16`, `torch.bfloat16` or `BFloat16`."""
    return _LIBRARY_NAMES.get(name.lower().removeprefix("torch."))


def datatype_on(name: str, arch: str) -> Datatype:
    """Return what a logged type is on a GPU. Up to ROCm 6.4, `f8_r` also meant gfx942's FNUZ."""
    is_fnuz = arch.startswith("gfx94") and name in ("f8_r", "bf8_r")
    return DATATYPES[name.replace("_r", "_fnuz_r") if is_fnuz else name]


@dataclass(frozen=True)
class Gemm:
    """Stored files are named by a digest of these fields, so a new option belongs in `more`."""

    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    ldd: int
    transA: str = "N"
    transB: str = "N"
    batch_count: int = 1
    stride_a: int = 0
    stride_b: int = 0
    stride_c: int = 0
    stride_d: int = 0
    alpha: float = 1.0
    beta: float = 0.0
    a_type: str = "f16_r"
    b_type: str = "f16_r"
    c_type: str = "f16_r"
    d_type: str = "f16_r"
    compute_type: str = "f32_r"
    scale_type: str = ""
    scaleA: int = 0
    scaleB: int = 0
    scaleC: int = 0
    scaleD: int = 0
    bias_vector: bool = False
    bias_source: str = "d"
    bias_type: str = ""
    activation_type: str = "none"
    aux_type: str = ""
    api_method: str = "c"
    any_stride: bool = False
    more: dict[str, str] = field(default_factory=dict, hash=False)
    """Rare options that are set, such as `swizzleA`. A switch has the value `true`."""

    @cached_property
    def id(self) -> str:
        """A digest that is the same for one GEMM, whichever kind of log or list it came from."""
        of_bias = ["bias_type", "bias_source"] if self.bias_vector else []
        names = _ALWAYS_IN_ID + of_bias + (["aux_type"] if "use_e" in self.more else [])
        return digest({name: getattr(self, name) for name in (*names, "more")})

    @property
    def torch_sizes(self) -> dict[str, int]:
        return {"M": self.n, "N": self.m, "K": self.k}

    @property
    def torch_layout(self) -> str:
        return self.transB + self.transA

    @property
    def is_mx(self) -> bool:
        return max(self.scaleA, self.scaleB) >= MX_SCALE

    @property
    def scale_block(self) -> tuple[int, int] | None:
        sizes = re.fullmatch(r"(\d+)x(\d+)", self.more.get(SCALE_BLOCK, ""))
        return (int(sizes[1]), int(sizes[2])) if sizes else None

    @property
    def is_deployable(self) -> bool:
        return not (self.is_grouped or self.is_mx or self.scale_block)

    @property
    def is_grouped(self) -> bool:
        return "grouped_gemm" in self.more

    @property
    def work(self) -> Work:
        a_bits, b_bits = DATATYPES[self.a_type].bits, DATATYPES[self.b_type].bits
        # An operand with no batch stride is shared by the whole batch.
        a_size = self.m * self.k * (self.batch_count if self.stride_a else 1)
        b_size = self.n * self.k * (self.batch_count if self.stride_b else 1)
        outputs = self.m * self.n * self.batch_count
        bits = a_size * a_bits + b_size * b_bits + outputs * DATATYPES[self.d_type].bits
        return Work(2 * outputs * self.k, bits / 8, min(a_bits, b_bits))

    @property
    def least_leading(self) -> dict[str, int]:
        """The leading dimensions that the operands would have if they were packed."""
        return _least_leading(vars(self))

    @property
    def is_packed(self) -> bool:
        """Whether no operand is a slice of a wider one."""
        return (self.lda, self.ldb, self.ldc, self.ldd) == tuple(self.least_leading.values())

    @property
    def features(self) -> list[str]:
        """Words for all that it does beyond one plain product."""
        has_scales = any((self.scaleA, self.scaleB, self.scaleC, self.scaleD))
        present = {
            f"batch {self.batch_count}": self.batch_count > 1,
            f"alpha {self.alpha:g}": self.alpha != 1,
            f"beta {self.beta:g}": self.beta != 0,
            "bias": self.bias_vector,
            self.activation_type: self.activation_type != "none",
            "MX" if self.is_mx else "scales": has_scales,
            f"{self.more.get(SCALE_BLOCK)} scales": SCALE_BLOCK in self.more,
            f"compute {self.compute_type}": self.compute_type != _usual_compute(self.a_type),
        }
        usual = [feature for feature, is_set in present.items() if is_set]
        rare = [name for name in self.more if name != SCALE_BLOCK]
        return usual + (["grouped"] if self.is_grouped else rare)

    @property
    def types(self) -> str:
        """The types in short, such as `bf16` or `f8->bf16`."""
        inputs = dict.fromkeys([self.a_type, self.b_type])
        output = "" if list(inputs) == [self.d_type] else f"->{self.d_type}"
        return f"{'*'.join(inputs)}{output}".replace("_r", "")

    @property
    def details(self) -> str:
        slices = [] if self.is_packed else [f"ld {self.lda},{self.ldb},{self.ldd}"]
        return " ".join([self.types, *self.features, *slices])

    def __str__(self) -> str:
        return f"m={self.m} n={self.n} k={self.k} {self.transA}{self.transB} {self.details}"

    def options(self) -> dict[str, str]:
        """Return the options from which `gemm_from` would build this GEMM."""
        values = {name: getattr(self, name) for name in _FIELD_TYPES}
        given = (name for name in values if values[name] or not _OMITTED_IF_UNSET.fullmatch(name))
        return {name: _option_text(values[name]) for name in given} | self.more


_FIELD_TYPES = {member.name: member.type for member in fields(Gemm) if member.name != "more"}
_OPTIONAL_TYPES = ("scale_type", "bias_type", "aux_type")
_NOT_ALWAYS = (*_OPTIONAL_TYPES, "api_method", "any_stride", "bias_source")
_ALWAYS_IN_ID = [name for name in _FIELD_TYPES if name not in _NOT_ALWAYS]
_OMITTED_IF_UNSET = re.compile(r"scale[A-D]|bias_vector|any_stride|(scale|bias|aux)_type")
_SCALE_MODES = {"s": TENSOR_SCALE, "v": ROW_SCALE, "true": TENSOR_SCALE, "false": 0}


@dataclass(frozen=True)
class Demand:
    """A GEMM, with how often a workload called it and which solutions served it."""

    gemm: Gemm
    count: int = 1
    ran: Counter[int] = field(default_factory=Counter)
    """The calls by solution index, where the source gives them."""
    workspace: int | None = None
    """The bytes that the caller lent the library."""
    name: str = ""
    gpu_us: float | None = None
    """The time of all its calls, where the source is a profiler's trace."""

    @classmethod
    def once(cls, gemm: Gemm, index: int | None) -> "Demand":
        return cls(gemm, 1, Counter({} if index is None else {index: 1}))

    @property
    def index(self) -> int | None:
        """The index of the solution that served it most often."""
        return max(self.ran, key=self.ran.__getitem__, default=None)

    def workspace_bytes(self) -> int:
        return TORCH_WORKSPACE if self.workspace is None else self.workspace

    def __str__(self) -> str:
        return f"{self.name} {self.gemm}".strip()

    def __add__(self, other: "Demand") -> "Demand":
        return replace(
            self,
            count=self.count + other.count,
            ran=self.ran + other.ran,
            workspace=other.workspace if self.workspace is None else self.workspace,
            name=self.name or other.name,
            gpu_us=(self.gpu_us or 0) + (other.gpu_us or 0) or None,
        )


def ranked(demands: Iterable[Demand]) -> list[Demand]:
    """Add up the demands for each GEMM, and sort them by GPU time and then by calls."""
    totals: dict[str, Demand] = {}
    for demand in demands:
        key = demand.gemm.id
        totals[key] = totals[key] + demand if key in totals else demand
    return sorted(totals.values(), key=lambda demand: (-(demand.gpu_us or 0), -demand.count))


def gemm_from(options: Mapping[str, Any]) -> Gemm:
    """Build a GEMM from the bench's options, and fill in what they omit as the bench would."""
    texts = {name: _option_text(value) for name, value in options.items()}
    precision = texts.pop("precision", "f16_r")
    texts = dict.fromkeys(OPERAND_TYPES, precision) | texts
    if missing := [size for size in "mnk" if size not in texts]:
        raise InputError(f"it has no size {missing[0]}")
    given: dict[str, Any] = {"transA": "N", "transB": "N", "batch_count": 1}
    more = {}
    for name, text in texts.items():
        if name in _FIELD_TYPES:
            given[name] = _parse_field(name, text)
        elif _is_set(text):
            more[name] = text
    given.setdefault("compute_type", _usual_compute(given["a_type"]))
    if given.get("bias_vector"):
        given.setdefault("bias_type", given["d_type"])
    given = _least_leading(given) | given
    if given["batch_count"] > 1:  # The strides that are not given are those of packed operands.
        a_columns = "k" if given["transA"] == "N" else "m"
        b_columns = "n" if given["transB"] == "N" else "k"
        for operand, columns in zip("abcd", (a_columns, b_columns, "n", "n"), strict=True):
            given.setdefault(f"stride_{operand}", given[f"ld{operand}"] * given[columns])
    return Gemm(**given, more=more)


def torch_gemm(
    M: int, N: int, K: int, dtype: str = "bf16", layout: str = "NT", **options: Any
) -> Gemm:
    """Return what the library is asked for when torch multiplies `a[M, K] @ b[K, N]`."""
    if layout.upper() not in LAYOUTS:
        raise InputError(unknown_name("layout", layout, LAYOUTS))
    trans_b, trans_a = list(layout.upper())
    sizes = {"m": N, "n": M, "k": K, "transA": trans_a, "transB": trans_b}
    return gemm_from(sizes | {"precision": dtype} | options)


def quant_options(quant: str) -> dict[str, object]:
    """Return the options for a value of `quant`. Only `int8` sets the type of the result."""
    if block := re.fullmatch(r"fp8_([1-9]\d{0,8}x[1-9]\d{0,8})", name := quant.lower()):
        return {"a_type": "f8_r", "b_type": "f8_r", SCALE_BLOCK: block[1]}
    if name not in QUANTS:
        raise InputError(unknown_name("quant", quant, [*QUANTS, "fp8_128x128"]))
    operands, mode = QUANTS[name]
    sums = {"c_type": "i32_r", "d_type": "i32_r"} if name == "int8" else {}
    return {"a_type": operands, "b_type": operands, "scaleA": mode, "scaleB": mode, **sums}


def _least_leading(given: Mapping[str, Any]) -> dict[str, int]:
    lda = given["m" if given["transA"] == "N" else "k"]
    ldb = given["k" if given["transB"] == "N" else "n"]
    return {"lda": lda, "ldb": ldb, "ldc": given["m"], "ldd": given["m"]}


def _usual_compute(input_type: str) -> str:
    return {"f64_r": "f64_r", "i8_r": "i32_r"}.get(input_type, "f32_r")


def _option_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def _is_set(text: str) -> bool:
    return text.lower() != "false" and bool(text.strip("0."))


def _parse_field(name: str, text: str) -> Any:
    if _FIELD_TYPES[name] is bool:
        return _is_set(text)
    if _FIELD_TYPES[name] is not str:
        return _parse_number(name, text)
    if name in OPERAND_TYPES:
        if (datatype := library_type_name(text)) is None:
            raise InputError(unknown_name("datatype", text, DATATYPES))
        return datatype
    if name == "compute_type":
        compute = text.removeprefix("c_").replace("_fast", "")  # As masks 64 and 128 spell it.
        if compute not in COMPUTE_TYPES:
            raise InputError(unknown_name("compute type", text, COMPUTE_TYPES))
        return compute
    if name in ("transA", "transB"):
        if text.upper() not in ("N", "T", "C"):
            raise InputError(f"{name} must be N or T, not {text!r}")
        return text.upper()
    # The library prints words such as "non-supported type" for a type that is not set.
    return (library_type_name(text) or "") if name in _OPTIONAL_TYPES else text


def _parse_number(name: str, text: str) -> float:
    if name.startswith("scale") and text in _SCALE_MODES:
        return _SCALE_MODES[text]
    is_real = _FIELD_TYPES[name] is float
    least = 1 if name in ("m", "n", "batch_count") else 0
    with suppress(ValueError):
        number = float(text) if is_real else int(text)
        if (is_real or number >= least) and abs(number) < 2**63:
            return number
    raise InputError(f"{name} cannot be {text[:40]!r}")
