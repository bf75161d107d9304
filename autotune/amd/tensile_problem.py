"""The GPU that a kernel is generated for: a whole part, or one partition of it.

The matrix instruction, whose nine numbers say how a tile is shared among waves.

A kernel's problem type: read from the prefix of its name, or fitted to a GEMM.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from autotune import targets as rocm
from autotune.errors import InputError, unknown
from autotune.inputs.gemm import Gemm, on_device
from autotune.targets import family_of, target_named

ProblemType = dict[str, Any]

_ONE = r"[FB]8N?|[FB]6|F4|I8|[SDCZHBI]"
_INPUT = rf"F8B8N?|B8F8N?|4xi8|{_ONE}"
_LAYOUT = re.compile(r"Cijk_A(ilk|lik)_B(ljk|jlk)_")
# Without an output and a compute type, ROCm 6 runs on into the flags: `SB` is fp32 with beta.
_TYPES = (
    re.compile(
        rf"(?:(?P<DataTypeA>{_ONE})(?P<DataTypeB>{_ONE})_)?(?P<DataType>{_INPUT})"
        rf"_?(?P<DestDataType>{_ONE})(?P<ComputeDataType>[SI])(?=_|$)"
    ),
    re.compile(rf"(?P<DataType>{_INPUT})"),
)
_IMPLIED = {"I8": "I8 I", "B8": "B S", "B8N": "B S", "B8F8": "B S", "B8F8N": "B S"}
"""The output and compute types that a name omits, where they are not the input's."""

_PLAIN: ProblemType = {
    "UseBias": 0,
    "Activation": False,
    "UseScaleAB": "",
    "UseScaleCD": False,
    "UseScaleAlphaVec": 0,
    "SupportUserArgs": False,
}
_EPILOGUE = {
    *_PLAIN,
    *("BiasDataTypeList", "BiasSrc", "ActivationType", "ActivationComputeDataType"),
    *("ActivationNoGuard", "UseE", "DataTypeE", "Gradient", "OutputAmaxD", "GroupedGemm"),
}


def _activation(kind: str, datatype: str | None, no_guard: str | None) -> ProblemType:
    fields = {"Activation": True, "ActivationType": "all" if kind == "A" else "hipblaslt_all"}
    return fields | _given(ActivationComputeDataType=datatype, ActivationNoGuard=bool(no_guard))


def _bias(types: str | None) -> ProblemType:
    return {"UseBias": 1} | _given(BiasDataTypeList=re.findall(_ONE, types or ""))


def _given(**fields: Any) -> ProblemType:
    return {name: value for name, value in fields.items() if value}


_FEATURES: dict[str, Callable[..., ProblemType]] = {
    "MX": lambda: {"F32XdlMathOp": "X"},
    rf"MX([AB])({_ONE}|E\d\w*?)B(\d+)": lambda side, _, block: {f"MXBlock{side}": int(block)},
    "ST([AB])": lambda side: {f"SwizzleTensor{side}": True},
    "B(Bias)?(H)?": lambda bias, wide: (
        {"UseBeta": True} | _given(UseBias=int(bool(bias)), HighPrecisionAccumulate=bool(wide))
    ),
    "H": lambda: {"HighPrecisionAccumulate": True},
    # ROCm 7 writes a bias's types and a gradient's source as bare words. Only a gradient's
    # kernel goes on with `Grad`, or has no activation.
    r"(?:BiasSrc|Bias_(?![ABD]_(?:H?A_|S_|S$)))([ABD])": lambda source: (
        _bias(None) | {"BiasSrc": source, "Gradient": True}
    ),
    r"Bias(?:_?((?:[SDHI]|B)+))?(?:_([ABD])(?!_[SHBID](?:NG)?(?:_|$)))?": lambda types, source: (
        _bias(types) | _given(BiasSrc=source, Gradient=bool(source))
    ),
    "FD(N|MN)": lambda dimensions: {"FactorDim": 1 + len(dimensions)},
    rf"(Aux|Grad)({_ONE})?": lambda kind, datatype: (
        {"UseE": True} | _given(Gradient=kind == "Grad", DataTypeE=datatype)
    ),
    "AmaxD": lambda: {"OutputAmaxD": True},
    r"SP([AB])(?:ML\d+)?": lambda side: {"Sparse": 1 + "AB".index(side)},
    "GG": lambda: {"GroupedGemm": True},
    "GB": lambda: {"StridedBatched": False},
    r"(H?A)(?:_?([SHBID]))?(NG)?": _activation,
    "SAB(V)?": lambda vector: {"UseScaleAB": "Vector" if vector else "Scalar"},
    "SCD": lambda: {"UseScaleCD": True},
    "SAV": lambda: {"UseScaleAlphaVec": 1},
    "UserArgs": lambda: {"SupportUserArgs": True},
}


def read_prefix(prefix: str) -> tuple[ProblemType, list[str]]:
    """The problem type, and the words that are not understood."""
    layout = _LAYOUT.match(prefix)
    types = layout and next(filter(None, (t.match(prefix, layout.end()) for t in _TYPES)), None)
    if not layout or not types:
        raise InputError(f"{prefix[:60]!r} is not the layout and types of a GEMM")
    math = types["DataType"]
    output, compute = _IMPLIED.get(math, f"{math} {math}").split()
    problem: ProblemType = {"OperationType": "GEMM", "Batched": True}
    problem |= {"TransposeA": layout[1] == "lik", "TransposeB": layout[2] == "jlk"}
    problem |= {"DataType": math, "DestDataType": output, "ComputeDataType": compute}
    problem |= _given(**types.groupdict())
    problem |= {"UseBeta": False, "HighPrecisionAccumulate": False, **_PLAIN}
    rest, unknown = prefix[types.end() :], []
    while rest := rest.removeprefix("_"):
        for pattern, fields in _FEATURES.items():
            if match := re.match(rf"(?:{pattern})(?=_|$)", rest):
                problem |= fields(*match.groups())
                rest = rest[match.end() :]
                break
        else:
            word, _, rest = rest.partition("_")
            unknown.append(word)
    if dimensions := problem.pop("FactorDim", None):
        problem |= {name: dimensions for name in ("UseBias", "UseScaleAlphaVec") if problem[name]}
    return problem, unknown


def spelt_for(arch: str, problem: ProblemType) -> ProblemType:
    """With ROCm 7's type names. ROCm 6 called gfx942's own 8-bit floats by the standard ones'."""

    def spelt(name: str, value: Any) -> Any:
        is_fp8 = "DataType" in name and re.fullmatch(r"([FB]8)+", str(value))
        return f"{value}N" if is_fp8 and arch.startswith("gfx94") else value

    return {name: spelt(name, value) for name, value in problem.items()}


def stored_types(problem: ProblemType) -> list[str]:
    """How A, B and the output lie in memory."""
    math = problem["DataType"]
    pair = re.fullmatch(r"([FB]8)([FB]8)(N?)", math)
    usual = {"A": pair[1] + pair[3], "B": pair[2] + pair[3]} if pair else {"A": math, "B": math}
    a, b = (problem.get(f"DataType{side}", usual[side]) for side in "AB")
    return [a, b, problem["DestDataType"]]


def fitted(problem: ProblemType, gemm: Gemm, arch: str, lean: bool = False) -> ProblemType:
    """A kernel's problem type for this GEMM: as it is, or with only the epilogue that it needs."""
    problem, needs = spelt_for(arch, problem), _epilogue_of(gemm, arch)
    if gemm.scale_block:
        raise InputError("TensileLite takes no float32 scales for blocks")
    if gemm.is_mx or gemm.is_grouped:
        raise InputError("MX and grouped GEMMs cannot be pinned")
    layout = "".join("NT"[problem[f"Transpose{side}"]] for side in "AB")
    asked = [on_device(name, arch).tensile for name in (gemm.a_type, gemm.b_type, gemm.d_type)]
    core = {
        "the layout": (layout, gemm.transA + gemm.transB),
        "the types": (",".join(stored_types(problem)), ",".join(asked)),
        "TF32": ("F32XdlMathOp" in problem, gemm.compute_type == "xf32_r"),
        **{
            f"a swizzled {side}": (f"SwizzleTensor{side}" in problem, f"swizzle{side}" in gemm.more)
            for side in "AB"
        },
    }
    for what, (has, wants) in core.items():
        if has != wants:
            raise InputError(f"the kernel and the GEMM differ in {what}: {has} against {wants}")
    if lean:
        return {n: v for n, v in problem.items() if n not in _EPILOGUE} | _PLAIN | needs
    details = ("BiasDataTypeList", "ActivationType", "DataTypeE", "BiasSrc")
    if lacking := [name for name in needs if name not in details and not problem.get(name)]:
        raise InputError(f"the GEMM needs {lacking[0]}, which the kernel lacks; --lean adds it")
    return problem


def _epilogue_of(gemm: Gemm, arch: str) -> ProblemType:
    needs = _given(
        UseScaleAB=["", "Scalar", "Vector"][min(2, max(gemm.scaleA, gemm.scaleB))],
        UseScaleCD=bool(gemm.scaleC or gemm.scaleD),
        UseScaleAlphaVec=int("scaleAlpha_vector" in gemm.more),
        OutputAmaxD="amaxD" in gemm.more,
        Gradient="gradient" in gemm.more,
        UseE="use_e" in gemm.more,
    )
    if gemm.bias_vector:
        needs |= {"UseBias": 1, "BiasDataTypeList": [bias_type(gemm, arch)]}
        needs |= _given(BiasSrc="Gradient" in needs and gemm.bias_source.upper())
    if gemm.activation_type != "none" or "UseE" in needs:
        needs |= {"Activation": True, "ActivationType": "hipblaslt_all"}
    if "UseE" in needs and gemm.aux_type:
        needs["DataTypeE"] = on_device(gemm.aux_type, arch).tensile
    return needs


def bias_type(gemm: Gemm, arch: str) -> str:
    return on_device(gemm.bias_type or gemm.d_type, arch).tensile


# The depths of the 16x16 instruction, the usual one first. The 32x32 one is half as deep.
_DEPTHS = {
    "gfx90": {"H": [16], "B": [16, 8], "S": [4], "D": [4], "I8": [16]},
    "gfx94": {"H": [16], "B": [16], "S": [4], "D": [4], "X": [8], "I8": [32], "F8": [32]},
    "gfx95": {"H": [32, 16], "B": [32, 16], "S": [4], "D": [4], "X": [32, 8]}
    | {"I8": [64, 32], "F8": [128, 32], "F4": [128]},
}
_BYTES = {"D": 8, "C": 8, "Z": 16, "S": 4, "I": 4, "4xi8": 4, "H": 2, "B": 2}


class Instruction(NamedTuple):
    m: int
    n: int
    k: int
    blocks: int
    blocks_m: int
    tile_m: int
    tile_n: int
    waves_m: int
    waves_n: int

    @property
    def macro_tile(self) -> tuple[int, int]:
        return (
            self.m * self.blocks_m * self.tile_m * self.waves_m,
            self.n * self.blocks // self.blocks_m * self.tile_n * self.waves_n,
        )

    def work_group(self, wave_size: int, local_split: int) -> list[int]:
        rows = self.m * self.blocks_m * self.waves_m
        return [rows, self.waves_m * self.waves_n * wave_size // rows, local_split]


def instruction_for(shape: list[int], wave_tile: list[int], tile: list[int]) -> Instruction | None:
    """From M, N, K and the blocks. None if no whole number of waves makes the macro tile."""
    (m, n, k, blocks), (tile_m, tile_n) = shape, wave_tile
    if min(*shape, *wave_tile, *tile) < 1:
        return None
    # However a config divides M between blocks and waves, TensileLite gives it to blocks first.
    blocks_m = max(1, min(tile[0] // (m * tile_m), blocks))
    waves_m = tile[0] // (m * blocks_m * tile_m)
    waves_n = tile[1] * blocks_m // (n * blocks * tile_n)
    instruction = Instruction(m, n, k, blocks, blocks_m, tile_m, tile_n, waves_m, waves_n)
    return instruction if list(instruction.macro_tile) == tile else None


def depths(arch: str, problem: ProblemType, side: int, blocks: int = 1) -> list[int]:
    """The values of K that a square instruction can have, the likeliest first."""
    math = problem.get("F32XdlMathOp") or problem["DataType"]
    math = re.sub(r"^([FB]8)+N?$", "F8", re.sub(r"^[FB]6$", "F4", math))
    if is_rdna(arch):
        return [16] * (side == 16)
    if blocks > 1:
        return [1 if math == "S" else 4]
    listed = _DEPTHS.get(arch[:5], {}).get(math, [])
    if arch == "gfx908" and math == "B":
        listed = [8]
    return [k * 16 // side for k in listed if side == 16 or (side == 32 and math != "D")]


def is_rdna(arch: str) -> bool:
    return re.fullmatch(r"gfx1\d{3}", arch) is not None


def bytes_of(datatype: str) -> int:
    return _BYTES.get(datatype, 1)


# Architecture and compute units.
_PARTS = {
    "MI210": ("gfx90a", 104),
    "MI250": ("gfx90a", 104),
    "MI250X": ("gfx90a", 110),
    "MI300A": ("gfx942", 228),
    "MI300X": ("gfx942", 304),
    "MI308X": ("gfx942", 80),
    "MI325X": ("gfx942", 304),
    "MI350X": ("gfx950", 256),
    "MI355X": ("gfx950", 256),
}
# hipBLASLt searches such a part's own logic first, and its architecture's only as a fallback.
_CHIP_IDS = {"MI355X": "75a3"}
_PARTITIONS = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4, "CPX": None}

# As the shipped logic files have them. A file that differs would not merge with those.
_SCHEDULES = {
    "gfx90a": ("aldebaran", ("0050", "0051", "0052", "0054", "0062", "7400", "740c")),
    "gfx942": ("aquavanjaram", ("0049", "0050")),
    "gfx950": ("gfx950", ("75a0",)),
    "gfx1100": ("navi31", ("73f0",)),
    "gfx1101": ("navi32", ("73f0",)),
    "gfx1102": ("navi33", ("73f0",)),
}


@dataclass(frozen=True)
class Part:
    arch: str
    cu_count: int
    chip_id: str | None = None
    """Only of a part that has its own logic folder."""

    @property
    def schedule(self) -> str:
        return _SCHEDULES.get(self.arch, (self.arch,))[0]

    @property
    def devices(self) -> list[str]:
        usual = _SCHEDULES.get(self.arch, ("", ["73f0"]))[1]
        return [f"Device {number}" for number in ([self.chip_id] if self.chip_id else usual)]

    @property
    def isa(self) -> list[int]:
        return [int(self.arch[3:-2]), int(self.arch[-2]), int(self.arch[-1], 16)]

    @property
    def chiplets(self) -> int:
        return replace(family_of(self.arch), cu_count=self.cu_count).chiplets

    @property
    def is_flagship(self) -> bool:
        return self.cu_count == family_of(self.arch).cu_count

    @property
    def logic_folder(self) -> str:
        """Where its tuned sizes go, below `Logic/asm_full`."""
        if self.chip_id:
            return f"{self.schedule}/{self.arch}_id{self.chip_id}/Equality"
        folders = {"gfx90a": f"{self.cu_count}CU/", "gfx950": "gfx950/"}
        folders["gfx942"] = "gfx942/" if self.is_flagship else f"gfx942_{self.cu_count}cu/"
        return f"{self.schedule}/{folders.get(self.arch, '')}Equality"

    def as_known_to(self, logic: Path | None) -> "Part":
        """Without its chip id if these logic files are from before parts had their own folders."""
        if logic is None or (logic / self.logic_folder).parent.is_dir():
            return self
        return replace(self, chip_id=None)

    def __str__(self) -> str:
        return f"{self.arch} with {self.cu_count} CUs"


def arch_named(name: str) -> str:
    """The architecture of `gfx942` or of `MI300X`."""
    text = name.strip().lower().partition(":")[0]
    if text.upper() in _PARTS:
        return _PARTS[text.upper()][0]
    if text in ("gfx908", "gfx940", "gfx941"):
        return text
    if not text.startswith("gfx"):
        raise InputError(unknown("GPU", name, [*_SCHEDULES, *_PARTS]))
    return target_named(text).arch


def find_part(
    name: str | None,
    partition: str | None = None,
    cu_count: int | None = None,
    device: int = 0,
    raced_on: str = "",
) -> Part:
    """What is not given comes from this machine's GPU, or else from the flagship part.

    `raced_on` is the product's name, as a race recorded it.
    """
    here = rocm.gpu_at(device)
    if not (name := name or (here.arch if here else None)):
        raise InputError("the GPU is not known here; name it with --arch, as gfx942 or MI300X")
    arch = arch_named(name)
    product = name if name.upper() in _PARTS else raced_on or (here.name if here else "")
    chip_id = _chip_id(arch, product)
    if here and here.arch == arch and name.upper() not in _PARTS and not partition:
        return Part(arch, cu_count or here.cu_count, chip_id)
    _, whole = _PARTS.get(name.upper(), (arch, family_of(arch).cu_count))
    chiplets = Part(arch, whole).chiplets
    mode = (partition or "SPX").upper()
    if mode not in _PARTITIONS:
        raise InputError(unknown("partition", partition, _PARTITIONS))
    if chiplets % (shares := _PARTITIONS[mode] or chiplets):
        raise InputError(f"{name} has no {mode} mode: its {chiplets} chiplet(s) do not divide so")
    return Part(arch, cu_count or whole // shares, chip_id)


def _chip_id(arch: str, product: str) -> str | None:
    named = (part for part in _CHIP_IDS if part in product.upper() and _PARTS[part][0] == arch)
    return _CHIP_IDS.get(next(named, ""))
