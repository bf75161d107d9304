"""What a TensileLite kernel is generated for: a kind of GEMM, a matrix instruction and a GPU.

The problem type is all of a GEMM but its sizes: the layouts, the datatypes and the epilogue. A
kernel's name begins with it, as in `Cijk_Alik_Bljk_BBS_BH_Bias`. TensileLite writes a datatype as
a code: D, S, H and B are fp64, fp32, fp16 and bf16, I and I8 are integers, X is TF32, C and Z are
complex, and F8 and B8 are e4m3 and e5m2, to which an N is added for gfx942's FNUZ formats.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError, unknown_name
from autotune.inputs.gemm import Gemm, datatype_on
from autotune.targets import PRODUCTS, family_of, rocm_gpu_at, target_named

ProblemType = dict[str, Any]
"""Under TensileLite's own keys."""

_CODE = r"[FB]8N?|[FB]6|F4|I8|[SDCZHBI]"
_INPUT_CODE = rf"F8B8N?|B8F8N?|4xi8|{_CODE}"
_BYTES = {"D": 8, "C": 8, "Z": 16, "S": 4, "I": 4, "4xi8": 4, "H": 2, "B": 2}
# An operand's indices in memory order. `l` is summed over, and `k` is the batch.
_LAYOUT = re.compile(r"Cijk_A(ilk|lik)_B(ljk|jlk)_")
# Either the input, output and compute types, or the input's alone. After that one, a ROCm 6 name
# runs on into the features: `SB` is fp32 with beta.
_THREE_TYPES = re.compile(
    rf"(?:(?P<DataTypeA>{_CODE})(?P<DataTypeB>{_CODE})_)?(?P<DataType>{_INPUT_CODE})"
    rf"_?(?P<DestDataType>{_CODE})(?P<ComputeDataType>[SI])(?=_|$)"
)
_ONE_TYPE = re.compile(rf"(?P<DataType>{_INPUT_CODE})")
_IMPLIED_TYPES = {"I8": "I8 I", "B8": "B S", "B8N": "B S", "B8F8": "B S", "B8F8N": "B S"}
"""The output and compute types that a name omits, where they are not the input's."""

_NO_EPILOGUE: ProblemType = {
    "UseBias": 0,
    "Activation": False,
    "UseScaleAB": "",
    "UseScaleCD": False,
    "UseScaleAlphaVec": 0,
    "SupportUserArgs": False,
}
_EPILOGUE_DETAILS = {"BiasDataTypeList", "BiasSrc", "ActivationType", "DataTypeE"}
_EPILOGUE_EXTRAS = {"ActivationComputeDataType", "ActivationNoGuard", "UseE", "Gradient"}
_EPILOGUE = {*_NO_EPILOGUE, *_EPILOGUE_DETAILS, *_EPILOGUE_EXTRAS, "OutputAmaxD", "GroupedGemm"}


def _if_set(**fields: Any) -> ProblemType:
    return {name: value for name, value in fields.items() if value}


# The pattern of each word after the types, and the fields that its groups give. The first fits.
_FEATURES: dict[str, Callable[..., ProblemType]] = {
    "MX": lambda: {"F32XdlMathOp": "X"},
    rf"MX([AB])({_CODE}|E\d\w*?)B(\d+)": lambda side, _, block: {f"MXBlock{side}": int(block)},
    "ST([AB])": lambda side: {f"SwizzleTensor{side}": True},
    "B(Bias)?(H)?": lambda bias, wide: _if_set(
        UseBeta=True, UseBias=int(bool(bias)), HighPrecisionAccumulate=bool(wide)
    ),
    "H": lambda: {"HighPrecisionAccumulate": True},
    # ROCm 7 writes both a bias's types and a gradient's source as bare letters. Only a gradient's
    # kernel goes on with `Grad`, or has no activation.
    r"(?:BiasSrc|Bias_(?![ABD]_(?:H?A_|S_|S$)))([ABD])": lambda source: _if_set(
        UseBias=1, BiasSrc=source, Gradient=True
    ),
    r"Bias(?:_?([SDHIB]+))?(?:_([ABD])(?!_[SHBID](?:NG)?(?:_|$)))?": lambda types, source: _if_set(
        UseBias=1, BiasDataTypeList=list(types or ""), BiasSrc=source, Gradient=bool(source)
    ),
    "FD(N|MN)": lambda dimensions: {"FactorDim": 1 + len(dimensions)},
    rf"(Aux|Grad)({_CODE})?": lambda kind, datatype: _if_set(
        UseE=True, Gradient=kind == "Grad", DataTypeE=datatype
    ),
    "AmaxD": lambda: {"OutputAmaxD": True},
    r"SP([AB])(?:ML\d+)?": lambda side: {"Sparse": 1 + "AB".index(side)},
    "GG": lambda: {"GroupedGemm": True},
    "GB": lambda: {"StridedBatched": False},
    r"(H?A)(?:_?([SHBID]))?(NG)?": lambda kind, datatype, no_guard: _if_set(
        Activation=True,
        ActivationType="all" if kind == "A" else "hipblaslt_all",
        ActivationComputeDataType=datatype,
        ActivationNoGuard=bool(no_guard),
    ),
    "SAB(V)?": lambda vector: {"UseScaleAB": "Vector" if vector else "Scalar"},
    "SCD": lambda: {"UseScaleCD": True},
    "SAV": lambda: {"UseScaleAlphaVec": 1},
    "UserArgs": lambda: {"SupportUserArgs": True},
}


def read_prefix(prefix: str) -> tuple[ProblemType, list[str]]:
    """Return the problem type that a name begins with, and the words that are not understood."""
    layout = _LAYOUT.match(prefix)
    start = layout.end() if layout else 0
    types = _THREE_TYPES.match(prefix, start) or _ONE_TYPE.match(prefix, start)
    if not layout or not types:
        raise InputError(f"{prefix[:60]!r} is not the layout and types of a GEMM")
    math = types["DataType"]
    output, compute = _IMPLIED_TYPES.get(math, f"{math} {math}").split()
    problem: ProblemType = {"OperationType": "GEMM", "Batched": True}
    problem |= {"TransposeA": layout[1] == "lik", "TransposeB": layout[2] == "jlk"}
    problem |= {"DataType": math, "DestDataType": output, "ComputeDataType": compute}
    problem |= _if_set(**types.groupdict())
    problem |= {"UseBeta": False, "HighPrecisionAccumulate": False, **_NO_EPILOGUE}
    rest, unknown_words = prefix[types.end() :], []
    while rest := rest.removeprefix("_"):
        for pattern, fields in _FEATURES.items():
            if match := re.match(rf"(?:{pattern})(?=_|$)", rest):
                problem |= fields(*match.groups())
                rest = rest[match.end() :]
                break
        else:
            word, _, rest = rest.partition("_")
            unknown_words.append(word)
    if dimensions := problem.pop("FactorDim", None):  # Along which a vector runs: 2 is N, 3 both.
        problem |= {name: dimensions for name in ("UseBias", "UseScaleAlphaVec") if problem[name]}
    return problem, unknown_words


def spelt_for(arch: str, problem: ProblemType) -> ProblemType:
    """Use ROCm 7's codes. ROCm 6 wrote gfx942's FNUZ formats without their N."""

    def spelt(name: str, value: Any) -> Any:
        is_fp8 = "DataType" in name and re.fullmatch(r"([FB]8)+", str(value))
        return f"{value}N" if is_fp8 and arch.startswith("gfx94") else value

    return {name: spelt(name, value) for name, value in problem.items()}


def stored_types(problem: ProblemType) -> list[str]:
    """Return the types of A, B and the output in memory, which need not be the type multiplied."""
    math = problem["DataType"]
    pair = re.fullmatch(r"([FB]8)([FB]8)(N?)", math)
    a, b = (pair[1] + pair[3], pair[2] + pair[3]) if pair else (math, math)
    return [problem.get("DataTypeA", a), problem.get("DataTypeB", b), problem["DestDataType"]]


def bytes_of(datatype: str) -> int:
    return _BYTES.get(datatype, 1)


def bias_type(gemm: Gemm, arch: str) -> str:
    return datatype_on(gemm.bias_type or gemm.d_type, arch).tensile


def fitted(problem: ProblemType, gemm: Gemm, arch: str, lean: bool = False) -> ProblemType:
    """Check that a problem type can serve a GEMM. If `lean`, give it just the epilogue needed."""
    problem, needs = spelt_for(arch, problem), _epilogue_of(gemm, arch)
    if gemm.is_mx or gemm.is_grouped or gemm.scale_block:
        raise InputError("no kernel is pinned for a grouped GEMM, or one with scales for blocks")
    layout = "".join("NT"[problem[f"Transpose{side}"]] for side in "AB")
    types = [datatype_on(name, arch).tensile for name in (gemm.a_type, gemm.b_type, gemm.d_type)]
    for aspect, has, wants in [
        ("the layout", layout, gemm.transA + gemm.transB),
        ("the types", ",".join(stored_types(problem)), ",".join(types)),
        ("TF32", "F32XdlMathOp" in problem, gemm.compute_type == "xf32_r"),
        ("a swizzled A", "SwizzleTensorA" in problem, "swizzleA" in gemm.more),
        ("a swizzled B", "SwizzleTensorB" in problem, "swizzleB" in gemm.more),
    ]:
        if has != wants:
            raise InputError(f"the kernel and the GEMM differ in {aspect}: {has} against {wants}")
    if lean:
        core = {name: value for name, value in problem.items() if name not in _EPILOGUE}
        return core | _NO_EPILOGUE | needs
    for name in needs:
        if name not in _EPILOGUE_DETAILS and not problem.get(name):
            raise InputError(f"the GEMM needs {name}, which the kernel lacks; --lean adds it")
    return problem


def _epilogue_of(gemm: Gemm, arch: str) -> ProblemType:
    needs = _if_set(
        UseScaleAB=["", "Scalar", "Vector"][min(2, max(gemm.scaleA, gemm.scaleB))],
        UseScaleCD=bool(gemm.scaleC or gemm.scaleD),
        UseScaleAlphaVec=int("scaleAlpha_vector" in gemm.more),
        OutputAmaxD="amaxD" in gemm.more,
        Gradient="gradient" in gemm.more,
        UseE="use_e" in gemm.more,  # E is an auxiliary output: the result before its activation.
    )
    if gemm.bias_vector:
        needs |= {"UseBias": 1, "BiasDataTypeList": [bias_type(gemm, arch)]}
        needs |= _if_set(BiasSrc="Gradient" in needs and gemm.bias_source.upper())
    if gemm.activation_type != "none" or "UseE" in needs:
        needs |= {"Activation": True, "ActivationType": "hipblaslt_all"}
    if "UseE" in needs and gemm.aux_type:
        needs["DataTypeE"] = datatype_on(gemm.aux_type, arch).tensile
    return needs


class MatrixInstruction(NamedTuple):
    """TensileLite's parameter of this name, which says how a workgroup computes its macro tile.

    One instruction computes `blocks` products of m x n x k, of which `blocks_m` lie along M. A
    wave repeats it `tile_m` x `tile_n` times, and the workgroup has `waves_m` x `waves_n` waves.
    """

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
        """The tile of a workgroup: Triton's BLOCK_M and BLOCK_N."""
        return (
            self.m * self.blocks_m * self.tile_m * self.waves_m,
            self.n * self.blocks // self.blocks_m * self.tile_n * self.waves_n,
        )


def instruction_for(shape: list[int], wave_tile: list[int], tile: list[int]) -> list[int]:
    """Work out all nine numbers from the first four, the wave tile and the macro tile."""
    (m, n, k, blocks), (tile_m, tile_n) = shape, wave_tile
    if min(*shape, *wave_tile, *tile) >= 1:
        # However a config divides M between blocks and waves, TensileLite gives it to blocks first.
        blocks_m = max(1, min(tile[0] // (m * tile_m), blocks))
        waves_m = tile[0] // (m * blocks_m * tile_m)
        waves_n = tile[1] * blocks_m // (n * blocks * tile_n)
        numbers = [m, n, k, blocks, blocks_m, tile_m, tile_n, waves_m, waves_n]
        if list(MatrixInstruction(*numbers).macro_tile) == tile:
            return numbers
    raise InputError("its macro tile is no multiple of its instruction and wave tile")


# The k of the 16x16 instruction for each type, the usual one first. The 32x32 one's is half that.
_DEPTHS = {
    "gfx90": {"H": [16], "B": [16, 8], "S": [4], "D": [4], "I8": [16]},
    "gfx94": {"H": [16], "B": [16], "S": [4], "D": [4], "X": [8], "I8": [32], "F8": [32]},
    "gfx95": {"H": [32, 16], "B": [32, 16], "S": [4], "D": [4], "X": [32, 8]}
    | {"I8": [64, 32], "F8": [128, 32], "F4": [128]},
}


def instruction_depths(arch: str, problem: ProblemType, side: int, blocks: int = 1) -> list[int]:
    """Return the values of k that a `side` x `side` instruction can have, the likeliest first."""
    math = problem.get("F32XdlMathOp") or problem["DataType"]
    math = re.sub(r"^([FB]8)+N?$", "F8", re.sub(r"^[FB]6$", "F4", math))
    if is_rdna(arch):
        return [16] if side == 16 else []
    if blocks > 1:
        return [1 if math == "S" else 4]
    listed = [8] if (arch, math) == ("gfx908", "B") else _DEPTHS.get(arch[:5], {}).get(math, [])
    return [k * 16 // side for k in listed if side == 16 or (side == 32 and math != "D")]


def is_rdna(arch: str) -> bool:
    return re.fullmatch(r"gfx1\d{3}", arch) is not None


# Into how many devices each mode splits a GPU. CPX makes one of each chiplet.
_PARTITIONS = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4, "CPX": None}
# Each architecture's "schedule", which is a code name, and its PCI ids. A logic file that does not
# give them as the shipped files do would not merge with those.
_SCHEDULES = {
    "gfx90a": ("aldebaran", ("0050", "0051", "0052", "0054", "0062", "7400", "740c")),
    "gfx942": ("aquavanjaram", ("0049", "0050")),
    "gfx950": ("gfx950", ("75a0",)),
    "gfx1100": ("navi31", ("73f0",)),
    "gfx1101": ("navi32", ("73f0",)),
    "gfx1102": ("navi33", ("73f0",)),
}
_CHIP_IDS = {"MI355": "75a3", "MI350P": "75a8"}


@dataclass(frozen=True)
class Part:
    """A whole GPU or one partition of it, as hipBLASLt's logic files tell them apart.

    A logic file lists the solutions of one problem type on one part, and the sizes that each
    serves. The library is built from a folder of them, `Logic/asm_full`.
    """

    arch: str
    cu_count: int
    chip_id: str | None = None
    """Set for a product with logic files of its own, which hipBLASLt searches before the rest."""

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
        """The folder for its logic files of type Equality, whose entries serve one exact size."""
        if self.arch not in ("gfx942", "gfx950"):
            counted = f"{self.cu_count}CU/" if self.arch == "gfx90a" else ""
            return f"{self.schedule}/{counted}Equality"
        # A smaller part never looks in the whole GPU's files, and must not change them.
        chip = f"_id{self.chip_id}" if self.chip_id else ""
        counted = "" if self.is_flagship else f"_{self.cu_count}cu"
        return f"{self.schedule}/{self.arch}{chip}{counted}/Equality"

    def as_known_to(self, logic: Path | None) -> "Part":
        """Drop the chip id if these logic files have no folder for it."""
        if logic is None or (logic / self.schedule / f"{self.arch}_id{self.chip_id}").is_dir():
            return self
        return replace(self, chip_id=None)

    def with_header(self, logic: str) -> str:
        """Make a logic file's text name this part as the shipped files do, in either form.

        TensileLite writes the CU count as text. They have a number, or for the flagship none.
        """
        counted = f"{{Architecture: {self.arch}, CUCount: {self.cu_count}}}"
        arch, cu_count = (self.arch, "null") if self.is_flagship else (counted, self.cu_count)
        values = {
            r"(- )\{Architecture: \w+, CUCount: '\d+'\}": arch,
            r"(CUCount: )'\d+'": cu_count,
            r"(- |DeviceNames: )\[Device [^]]*\]": f"[{', '.join(self.devices)}]",
        }
        for line, value in values.items():
            logic = re.sub(f"(?m)^{line}$", rf"\g<1>{value}", logic, count=1)
        return logic

    def __str__(self) -> str:
        return f"{self.arch} with {self.cu_count} CUs"


def arch_named(name: str) -> str:
    """Return the architecture for a name such as `gfx942` or `MI300X`."""
    text = name.strip().lower().partition(":")[0]
    if text.upper() in PRODUCTS:
        return PRODUCTS[text.upper()][0]
    if text in ("gfx908", "gfx940", "gfx941"):
        return text
    if not text.startswith("gfx"):
        raise InputError(unknown_name("GPU", name, [*_SCHEDULES, *PRODUCTS]))
    return target_named(text).arch


def find_part(
    name: str | None,
    partition: str | None = None,
    cu_count: int | None = None,
    device: int = 0,
    raced_on: str = "",
) -> Part:
    """Complete what the user gave from this machine's GPU, or else from the flagship part.

    `raced_on` is the product's name, as a race recorded it.
    """
    here = rocm_gpu_at(device)
    if not (name := name or (here.arch if here else None)):
        raise InputError("the GPU is not known here; name it with --arch, as gfx942 or MI300X")
    arch, is_product = arch_named(name), name.upper() in PRODUCTS
    product = name if is_product else raced_on or (here.name if here else "")
    known = (chip for mark, chip in _CHIP_IDS.items() if mark in product.upper())
    chip_id = next(known, None) if arch == "gfx950" else None
    if here and here.arch == arch and not is_product and not partition:
        return Part(arch, cu_count or here.cu_count, chip_id)
    whole = Part(*PRODUCTS.get(name.upper(), (arch, family_of(arch).cu_count)))
    chiplets, mode = whole.chiplets, (partition or "SPX").upper()
    if mode not in _PARTITIONS:
        raise InputError(unknown_name("partition", partition, _PARTITIONS))
    if chiplets % (shares := _PARTITIONS[mode] or chiplets):
        raise InputError(f"{name} has no {mode} mode: its {chiplets} chiplet(s) do not divide so")
    return Part(arch, cu_count or whole.cu_count // shares, chip_id)
