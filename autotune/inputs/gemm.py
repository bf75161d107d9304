"""How often a workload asks for each GEMM, and which solutions served it.

The values of a list's `quant` field, as the library's types and scale modes.

A GEMM as hipBLASLt sees it. Fields are named as `hipblaslt-bench`'s options are.

The library is column-major, so torch swaps the operands: its A is torch's second, m is torch's N
and n is torch's M.

hipBLASLt's element types, and what torch, TunableOp and TensileLite call them.
"""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from autotune.errors import InputError, unknown
from autotune.fingerprint import digest
from autotune.targets import MIB, Work


@dataclass(frozen=True)
class Datatype:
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

COMPUTE_TYPES = ("f32_r", "xf32_r", "f64_r", "i32_r", "f16_r", "f32_f16_r", "f32_bf16_r")

_SHORT_NAMES = {
    spelling: f"f{bits}_r"
    for bits in (8, 16, 32, 64)
    for spelling in (f"fp{bits}", f"fp{bits}_r", f"f{bits}")
} | {"bf16": "bf16_r"}
BY_ANY_NAME = _SHORT_NAMES | {
    spelling.lower(): datatype.name
    for datatype in DATATYPES.values()
    for spelling in (datatype.name, datatype.torch, datatype.tunableop)
    if spelling
}


def library_name(name: str) -> str | None:
    """The library's name for `bf16`, `torch.bfloat16`, `BFloat16` or `bf16_r`."""
    return BY_ANY_NAME.get(name.lower().removeprefix("torch."))


def on_device(name: str, arch: str) -> Datatype:
    """What a logged type is. Up to ROCm 6.4, `f8_r` also stood for gfx942's own FNUZ format."""
    is_fnuz = arch.startswith("gfx94") and name in ("f8_r", "bf8_r")
    return DATATYPES[name.replace("_r", "_fnuz_r") if is_fnuz else name]


LAYOUTS = ("NT", "NN", "TN", "TT")
"""How torch's `a @ b` is stored: N by rows, T by columns. NT is `x @ w.T`, a linear layer."""

TENSOR_SCALE, ROW_SCALE, MX_SCALE = 1, 2, 3
"""Scale modes. 0 is none, and those above 3 are MX with other blocks, types or layouts."""
SCALE_BLOCK = "scale_block"
"""Our own option, such as `128x128`, since hipBLASLt has no mode for blocks with float32 scales."""

_SCALE_MODES = {"s": 1, "v": 2, "true": 1, "false": 0}
OPERAND_TYPES = ("a_type", "b_type", "c_type", "d_type")

_ID_FIELDS = (
    *(
        "m",
        "n",
        "k",
        "lda",
        "ldb",
        "ldc",
        "ldd",
        "transA",
        "transB",
        "batch_count",
        "alpha",
        "beta",
    ),
    *("stride_a", "stride_b", "stride_c", "stride_d", *OPERAND_TYPES, "compute_type"),
    *("scaleA", "scaleB", "scaleC", "scaleD", "bias_vector", "activation_type", "more"),
)
"""Format 1's. Stored files are named by the id, so a new option belongs in `more`."""
_ID_VALUES = attrgetter(*(name for name in _ID_FIELDS if name != "more"))


@dataclass(frozen=True)
class Gemm:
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
        """The same for one GEMM, whichever kind of log or list it came from."""
        return digest({name: getattr(self, name) for name in (*_ID_FIELDS, *self._fields_in_use)})

    @property
    def identity(self) -> Hashable:
        """Equal where `id` is, and much quicker to make."""
        in_use = [getattr(self, name) for name in self._fields_in_use]
        return _ID_VALUES(self), *in_use, *sorted(self.more.items())

    @property
    def _fields_in_use(self) -> list[str]:
        return ["bias_type", "bias_source"] * self.bias_vector + ["aux_type"] * (
            "use_e" in self.more
        )

    def resized(self, M: int, N: int, K: int) -> "Gemm":
        """The same kind of GEMM with other sizes, in torch's terms, and packed operands."""
        sizes = {"m": N, "n": M, "k": K, "transA": self.transA, "transB": self.transB}
        return replace(self, **_packed(sizes | {"batch_count": self.batch_count}))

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
    def is_grouped(self) -> bool:
        return "grouped_gemm" in self.more

    @property
    def work(self) -> Work:
        a, b, d = (DATATYPES[name].bits for name in (self.a_type, self.b_type, self.d_type))
        # An operand with no batch stride is shared by the whole batch.
        copies_a, copies_b = (self.batch_count if s else 1 for s in (self.stride_a, self.stride_b))
        outputs = self.m * self.n * self.batch_count
        bits = self.k * (self.m * a * copies_a + self.n * b * copies_b) + outputs * d
        return Work(2 * outputs * self.k, bits / 8, min(a, b))

    @property
    def is_packed(self) -> bool:
        """Whether no operand is a slice of a wider one."""
        return (self.lda, self.ldb, self.ldc, self.ldd) == tuple(self.least_leading.values())

    @property
    def least_leading(self) -> dict[str, int]:
        return _least_leading(self.m, self.n, self.k, self.transA, self.transB)

    @property
    def features(self) -> list[str]:
        """What it does beyond one plain product."""
        present = {
            f"batch {self.batch_count}": self.batch_count > 1,
            f"alpha {self.alpha:g}": self.alpha != 1,
            f"beta {self.beta:g}": self.beta != 0,
            "bias": self.bias_vector,
            self.activation_type: self.activation_type != "none",
            "MX" if self.is_mx else "scales": any(
                (self.scaleA, self.scaleB, self.scaleC, self.scaleD)
            ),
            f"{self.more.get(SCALE_BLOCK)} scales": SCALE_BLOCK in self.more,
            f"compute {self.compute_type}": self.compute_type != _usual_compute(self.a_type),
        }
        rare = ["grouped"] if self.is_grouped else [n for n in self.more if n != SCALE_BLOCK]
        return [feature for feature, is_set in present.items() if is_set] + rare

    @property
    def types(self) -> str:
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
        """The inverse of `gemm_from`. Options at their default are left out where that is safe."""
        optional = {f"scale{x}" for x in "ABCD"} | {"bias_vector", "any_stride"}
        optional |= {"scale_type", "bias_type", "aux_type"}
        values = {
            name: _text(value)
            for name, value in asdict(self).items()
            if name != "more" and (value or name not in optional)
        }
        return values | self.more


_KINDS = {each.name: each.type for each in fields(Gemm) if each.name != "more"}


def gemm_from(options: Mapping[str, Any]) -> Gemm:
    """A GEMM from the bench's options. What they leave out is filled in as the bench would."""
    texts = {name: _text(value) for name, value in options.items()}
    precision = texts.pop("precision", "f16_r")
    texts = dict.fromkeys(OPERAND_TYPES, precision) | texts
    if missing := [size for size in "mnk" if size not in texts]:
        raise InputError(f"it has no size {missing[0]}")
    given: dict[str, Any] = {"transA": "N", "transB": "N", "batch_count": 1}
    given |= {name: _value(name, text) for name, text in texts.items() if name in _KINDS}
    given.setdefault("compute_type", _usual_compute(given["a_type"]))
    given = _packed(given)
    if given.get("bias_vector"):
        given.setdefault("bias_type", given["d_type"])
    more = {name: text for name, text in texts.items() if name not in _KINDS and _is_set(text)}
    return Gemm(**given, more=more)


def torch_gemm(
    M: int, N: int, K: int, dtype: str = "bf16", layout: str = "NT", **options: Any
) -> Gemm:
    """What the library is asked for when torch multiplies `a[M, K] @ b[K, N]`."""
    if layout.upper() not in LAYOUTS:
        raise InputError(unknown("layout", layout, LAYOUTS))
    trans_b, trans_a = list(layout.upper())
    sizes = {"m": N, "n": M, "k": K, "transA": trans_a, "transB": trans_b}
    return gemm_from(sizes | {"precision": dtype} | options)


def _packed(given: dict[str, Any]) -> dict[str, Any]:
    """With the leading dimensions and strides that are not given at their least."""
    m, n, k, trans_a, trans_b = given["m"], given["n"], given["k"], given["transA"], given["transB"]
    given = _least_leading(m, n, k, trans_a, trans_b) | given
    if given["batch_count"] > 1:
        columns = {"a": m if trans_a != "N" else k, "b": k if trans_b != "N" else n, "c": n, "d": n}
        for operand, count in columns.items():
            given.setdefault(f"stride_{operand}", given[f"ld{operand}"] * count)
    return given


def _least_leading(m: int, n: int, k: int, trans_a: str, trans_b: str) -> dict[str, int]:
    lda, ldb = m if trans_a == "N" else k, k if trans_b == "N" else n
    return {"lda": lda, "ldb": ldb, "ldc": m, "ldd": m}


def _usual_compute(input_type: str) -> str:
    return {"f64_r": "f64_r", "i8_r": "i32_r"}.get(input_type, "f32_r")


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def _is_set(text: str) -> bool:
    return text.lower() != "false" and bool(text.strip("0."))


def _value(name: str, text: str) -> Any:
    kind = _KINDS[name]
    if kind is bool:
        return _is_set(text)
    if kind is not str:
        return _number(name, text)
    if name in OPERAND_TYPES:
        if (datatype := library_name(text)) is None:
            raise InputError(unknown("datatype", text, DATATYPES))
        return datatype
    if name == "compute_type":
        compute = text.removeprefix("c_").replace("_fast", "")  # As masks 64 and 128 spell it.
        if compute not in COMPUTE_TYPES:
            raise InputError(unknown("compute type", text, COMPUTE_TYPES))
        return compute
    if name in ("transA", "transB"):
        if text.upper() not in ("N", "T", "C"):
            raise InputError(f"{name} must be N or T, not {text!r}")
        return text.upper()
    # The library prints words such as "non-supported type" for a type that is not set.
    is_optional_type = name in ("bias_type", "aux_type", "scale_type")
    return (library_name(text) or "") if is_optional_type else text


def _number(name: str, text: str) -> float:
    if name.startswith("scale") and text in _SCALE_MODES:
        return _SCALE_MODES[text]
    is_real = _KINDS[name] is float
    least = -math.inf if is_real else int(name in ("m", "n", "batch_count"))
    try:
        number = float(text) if is_real else int(text)
        if least <= number and abs(number) < 2**63:
            return number
    except ValueError:
        pass
    raise InputError(f"{name} cannot be {text[:40]!r}")


NVFP4_SCALE = 6

QUANTS = {
    "fp8": ("f8_r", TENSOR_SCALE),
    "fp8_row": ("f8_r", ROW_SCALE),
    "mxfp8": ("f8_r", MX_SCALE),
    "mxfp4": ("f4_r", MX_SCALE),
    "nvfp4": ("f4_r", NVFP4_SCALE),
    "int8": ("i8_r", 0),
}
"""Beside these, `fp8_NxK` has a scale for each N x K block of the weights."""


def quant_options(quant: str) -> dict[str, object]:
    """Options for `gemm_from`. They leave the result's type alone, unless it must be int32."""
    if block := re.fullmatch(r"fp8_([1-9]\d{0,8}x[1-9]\d{0,8})", name := quant.lower()):
        return {"a_type": "f8_r", "b_type": "f8_r", SCALE_BLOCK: block[1]}
    if name not in QUANTS:
        raise InputError(unknown("quant", quant, [*QUANTS, "fp8_128x128"]))
    operands, mode = QUANTS[name]
    sums = {"c_type": "i32_r", "d_type": "i32_r"} if name == "int8" else {}
    return {"a_type": operands, "b_type": operands, "scaleA": mode, "scaleB": mode, **sums}


TORCH_WORKSPACE = 76 * MIB


@dataclass(frozen=True)
class Demand:
    gemm: Gemm
    count: int = 1
    ran: Counter[int] = field(default_factory=Counter)
    """Calls by solution index, where the source says."""
    workspace: int | None = None
    """The bytes that the caller lent the library."""
    name: str = ""
    gpu_us: float | None = None
    """The time of all its calls, where the source is a trace."""

    @classmethod
    def once(cls, gemm: Gemm, index: int | None) -> "Demand":
        return cls(gemm, 1, Counter({} if index is None else {index: 1}))

    @property
    def index(self) -> int | None:
        """The solution that served it most."""
        return max(self.ran, key=self.ran.__getitem__, default=None)

    def workspace_bytes(self, chosen: int | None = None) -> int:
        """The workspace to time it with: the one chosen, else the caller's, else torch's."""
        return next(size for size in (chosen, self.workspace, TORCH_WORKSPACE) if size is not None)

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
    """One for each GEMM: by GPU time where that is known, and then by calls."""
    merged: dict[Hashable, Demand] = {}
    for demand in demands:
        key = demand.gemm.identity
        merged[key] = merged[key] + demand if key in merged else demand
    return sorted(merged.values(), key=lambda demand: (-(demand.gpu_us or 0), -demand.count))
