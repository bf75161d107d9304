"""Reading a solution's name: `<problem type>_MT<tile>_MI<instruction>_SN_<parameters>`.

Stream-K's parameters, which the newest releases rename. All of them take the old names.

TensileLite's solution parameters. A name abbreviates each to its capital letters.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune.amd.tensile_problem import (
    Instruction,
    ProblemType,
    depths,
    instruction_for,
    is_rdna,
    read_prefix,
)
from autotune.errors import InputError
from autotune.files import uncoloured
from autotune.space.values import Point

Parameters = dict[str, Any]

AUTO = -1
"""Asks TensileLite to derive the value."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


LAUNCH = _words("""
    GlobalSplitU GlobalSplitUCoalesced GlobalSplitUWorkGroupMappingRoundRobin StaggerU
    StaggerUMapping StaggerUStride WorkGroupMapping WorkGroupMappingXCC WorkGroupMappingXCCGroup
""")
"""Launch arguments, which a solution's name has and its kernel's name lacks."""

ALWAYS_NAMED = _words("""
    1LDSBuffer ActivationFuncCall AssertFree0ElementMultiple AssertFree1ElementMultiple
    AssertSummationElementMultiple ClusterLocalRead ConvertAfterDS DirectToVgprA DirectToVgprB
    ExpandPointerSwap ForceDisableShadowInit GlobalReadPerMfma GlobalReadVectorWidthA
    GlobalReadVectorWidthB GlobalSplitUAlgorithm GroupLoadStore InnerUnroll LdsBlockSizePerPadA
    LdsBlockSizePerPadB LdsBlockSizePerPadMetadata LdsPadA LdsPadB LdsPadMetadata
    LocalReadVectorWidth LocalWritePerMfma MIArchVgpr MaxOccupancy NonTemporal NonTemporalA
    NonTemporalB NonTemporalC NonTemporalD NonTemporalMetadata NumElementsPerBatchStore
    NumLoadsCoalescedA NumLoadsCoalescedB OptNoLoadLoop PrefetchGlobalRead PrefetchLocalRead
    PreloadKernArgs ScheduleIterAlg SourceSwap StorePriorityOpt StoreRemapVectorWidth StoreSyncOpt
    StoreVectorWidth StreamK StreamKXCCMapping TransposeLDS UnrollLoopSwapGlobalReadOrder
    Use64bShadowLimit UseInstOffsetForGRO UseSgprForGRO VectorStore VectorWidthA VectorWidthB
    WaveSeparateGlobalReadA WaveSeparateGlobalReadB WavefrontSize WorkGroup
""")
"""From ROCm 7 every name lists these, whether or not they are at their default."""

_NAMED_LATER = _words("""
    AdaptiveGemm AdaptiveGemmGSUA AdaptiveGemmNTAB BufferLoad BufferStore ClusterDim
    CompactLoopStore DirectToLdsA DirectToLdsB DirectToLdsMetadata DirectToVgprMXSA DirectToVgprMXSB
    DirectToVgprSparseMetadata DtlPlusLdsBuf ExtraLatencyForLR ExtraMiLatencyLeft HalfPLR
    InitCIterWmma LDSTrInst LdsBlockSizePerPadMXSA LdsBlockSizePerPadMXSB LdsPadMXSA LdsPadMXSB
    MXLoadInst MXScaleFormat MinGRIncPerMfma NonTemporalE NonTemporalMXSA NonTemporalMXSB
    NonTemporalWS NonVolatile NonVolatileA NonVolatileB NonVolatileC NonVolatileD NonVolatileE
    NonVolatileMXSA NonVolatileMXSB NonVolatileMetadata NonVolatileWS PrefetchAcrossPersistent
    PrefetchGL2 ScheduleGROverBarrier SpaceFillingAlgo StreamKFixupTreeReduction StreamKForceDPOnly
    StreamKWorkStealing SuppressNoLoadLoop SwInstructionPrefetch SwapGlobalReadOrder TDMInst
    TDMIterateMode TDMSplit TailloopInNll TemporalHint TemporalHintA TemporalHintB TemporalHintC
    TemporalHintD TemporalHintE TemporalHintMXSA TemporalHintMXSB TemporalHintMetadata
    TemporalHintWS TransposeLDSMetadata Use64bShadowLimitMX UseDualFMAC UsePLRPack UseSubtileImpl
""")

_SELDOM_NAMED = _words("""
    ActivationAlt ActivationFused AssertAIGreaterThanEqual AssertAILessThanEqual DebugStreamK DepthU
    DirectToLds GlobalReadVectorWidth ISA InterleaveAlpha Kernel KernelLanguage LocalSplitU
    MIWaveTile MagicDivAlg MatrixInstruction MaxLDS MbskPrefetchMethod MbskPrefetchOpt NoReject
    ScheduleGlobalRead ScheduleLocalWrite StreamKAtomic ThreadTile UseCustomMainLoopSchedule
    VectorAtomicWidth VectorWidth WaveSplitK WorkGroupReduction
""")

KNOWN = (*LAUNCH, *ALWAYS_NAMED, *_NAMED_LATER, *_SELDOM_NAMED)

NEW_NAMES = _words("PersistentXCCMapping TileProcessingStrategy WorkAssignment WorkQueueStealing")
"""The newest releases' for Stream-K. They are read, and never written."""

_SWITCHES = _words("""
    ActivationAlt ActivationFuncCall ActivationFused BufferLoad BufferStore ConvertAfterDS
    DirectToVgprA DirectToVgprB DirectToVgprSparseMetadata ExpandPointerSwap ForceDisableShadowInit
    GlobalSplitUCoalesced GlobalSplitUWorkGroupMappingRoundRobin GroupLoadStore LDSTrInst MIArchVgpr
    NoReject PreloadKernArgs SourceSwap StorePriorityOpt SuppressNoLoadLoop Use64bShadowLimit
    WaveSplitK WorkGroupReduction
""")
LATER_SWITCHES = _words("""
    CompactLoopStore DirectToVgprMXSA DirectToVgprMXSB TDMSplit TailloopInNll Use64bShadowLimitMX
    UseDualFMAC UseSubtileImpl
""")

Types = Mapping[str, type]

TYPES: Types = dict.fromkeys([*_SWITCHES, *LATER_SWITCHES], bool) | {"GlobalReadPerMfma": float}
"""The numbers that are not integers. Since June 2026, a run aborts on 1 for `True` or for 1.0."""

LENGTHS = {
    "MIWaveTile": 2,
    "ThreadTile": 2,
    "ClusterDim": 2,
    "WorkGroup": 3,
    "MatrixInstruction": 4,
}

WORDS = {
    "GlobalSplitUAlgorithm": ("SingleBuffer", "MultipleBuffer", "MultipleBufferSingleKernel"),
    "KernelLanguage": ("Assembly",),
    "MXLoadInst": ("BufferLoad",),
    "MXScaleFormat": ("NoSwizzle",),
    "TileProcessingStrategy": ("None", "DataParallel", "StreamK"),
    "WorkAssignment": ("StaticGrid", "DynamicWorkQueue", "Hybrid"),
}

_BLOCK_SIZES = (0, 64, 128, 256, 512, 1024, 2048)
LEGAL_INPUTS = {
    "StaggerUStride": (16, 32, 64, 128, 256, 512, 1024, 2048),
    **{f"LdsBlockSizePerPad{operand}": _BLOCK_SIZES for operand in ("A", "B", "Metadata")},
    **{f"LdsPad{operand}": (0, 1, 2, 3, 4, 8, 16, 32, 48, 64) for operand in "AB"},
    **{f"VectorWidth{operand}": (1, 2, 3, 4, 6, 8) for operand in "AB"},
    "StoreVectorWidth": (1, 2, 3, 4, 6, 8),
}
"""TensileLite derives other values too, and prints them, but aborts if it is given one."""


def typed(parameters: Mapping[str, Any], types: Types = TYPES) -> Parameters:
    """Equal values, of the exact types. Names show no types, and logic files mix them."""

    def exact(name: str, value: Any) -> Any:
        if not isinstance(value, int | float):
            return value
        converted = types.get(name, int if isinstance(value, bool) else type(value))(value)
        return converted if converted == value else value

    return {name: exact(name, value) for name, value in parameters.items()}


def capitals(name: str) -> str:
    return "".join(filter(str.isupper, name))


_RENAMED = {"PersistentXCCMapping": "StreamKXCCMapping", "WorkQueueStealing": "StreamKWorkStealing"}
_MODES = {"StaticGrid": 3, "DynamicWorkQueue": 4, "Hybrid": 5}
_IN_EVERY_RELEASE = (0, 3)
_RETIRED = (1, 2)


def with_old_names(parameters: Parameters) -> Parameters:
    old = {name: value for name, value in parameters.items() if name not in _RENAMED}
    old |= {was: parameters[name] for name, was in _RENAMED.items() if name in parameters}
    strategy = old.pop("TileProcessingStrategy", None)
    assignment = old.pop("WorkAssignment", "StaticGrid")
    if strategy == "None":
        return old | dict.fromkeys(["StreamK", "StreamKForceDPOnly", *_RENAMED.values()], 0)
    if strategy is None or assignment not in _MODES:
        return old
    is_data_parallel = strategy == "DataParallel"
    return old | {"StreamK": _MODES[assignment], "StreamKForceDPOnly": int(is_data_parallel)}


def with_known_modes(kernels: Iterable[Point], printed: Point | None = None) -> list[Point]:
    """Those that will not abort a run, when there is no tree to ask.

    `printed` is pinned from a name that this TensileLite gave, which shows its age: modes 1 and 2
    were retired after names began to list StreamKForceDPOnly.
    """
    is_old = printed is not None and "StreamKForceDPOnly" not in printed
    modes = (*_IN_EVERY_RELEASE, *_RETIRED) if is_old else _IN_EVERY_RELEASE
    incumbent, *others = kernels
    known = {*modes, incumbent.get("StreamK", 0)}
    return [incumbent, *(kernel for kernel in others if kernel.get("StreamK", 0) in known)]


_NAME = re.compile(
    r"(?P<prefix>Cijk_\w+?)_MT(?P<tile>\d{1,4}x\d{1,4})x(?P<depth>\d{1,4})"
    r"(?:_MI(?P<shape>\d{1,3}(?:x\d{1,3}){2,3}))?(?P<schedule>_CMS)?_SN(?P<tokens>(?:_\w*)?)"
)
_CUSTOM_TUNING = re.compile(r"\s*\(Custom tuning: GSU: (\d{1,4}), WGM: (-?\d{1,4})\)$")
_NUMBER = r"n?\d{1,9}(?:p\d\d)?"
# A numeric token's key is its whole run of capitals, so that SKWS0 is never taken for SK.
_NUMERIC = re.compile(rf"(1LDSB|AF[01]EM|[A-Z]+)({_NUMBER}(?:_{_NUMBER})*)")
_FREE_MULTIPLES = ["AssertFree0ElementMultiple", "AssertFree1ElementMultiple"]
_BY_KEY = {capitals(n): n for n in (*KNOWN, *NEW_NAMES) if n not in _FREE_MULTIPLES}
_BY_KEY |= {"1LDSB": "1LDSBuffer", "AF0EM": _FREE_MULTIPLES[0], "AF1EM": _FREE_MULTIPLES[1]}
_WORDS = {capitals(name + word): (name, word) for name, words in WORDS.items() for word in words}

DEPTH = "MatrixInstK"


@dataclass(frozen=True)
class Decoded:
    name: str
    arch: str | None
    problem_type: ProblemType
    parameters: Parameters
    missing: dict[str, list[str]] = field(default_factory=dict)
    """Parameters that the name does not settle, by the reason why."""
    unknown: list[str] = field(default_factory=list)

    @property
    def is_partial(self) -> bool:
        return bool(self.missing or self.unknown)

    @property
    def caveats(self) -> list[str]:
        def some(names: list[str]) -> str:
            return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)

        unknown = [f"unknown tokens: {', '.join(self.unknown)}"] * bool(self.unknown)
        return [f"{why}: {some(names)}" for why, names in self.missing.items()] + unknown


def decode(text: str, arch: str | None = None) -> Decoded:
    """`arch` serves a name that does not give its own."""
    text = re.sub(r"(?<=\w)\\?\n\s*(?!Cijk)(?=\w)", "", uncoloured(text).strip())  # Wrapped.
    name = re.sub(r"(?i)^-*(solution|kernel)[ _]?name(min)?:", "", text).strip(" \t'\"`,")
    tuning = _CUSTOM_TUNING.search(name)
    match = _match(_CUSTOM_TUNING.sub("", name).removesuffix(".kd"))
    problem, unknown = read_prefix(match["prefix"])
    parameters, unknown_names = _read_tokens(match["tokens"])
    if match["schedule"]:
        parameters["UseCustomMainLoopSchedule"] = 1
    if tuning:  # Zero leaves the solution's own value.
        launch = zip(("GlobalSplitU", "WorkGroupMapping"), map(int, tuning.groups()), strict=True)
        parameters |= {parameter: value for parameter, value in launch if value}
    if "ISA" in parameters:
        arch = "gfx{}{}{:x}".format(*parameters["ISA"])
    missing = _unnamed(parameters, arch)
    tile = [int(size) for size in match["tile"].split("x")]
    parameters |= {"MacroTile0": tile[0], "MacroTile1": tile[1], "DepthU": int(match["depth"])}
    if "WorkGroup" in parameters:
        parameters["LocalSplitU"] = parameters["WorkGroup"][2]
    if match["shape"]:
        shape = [int(size) for size in match["shape"].split("x")]
        missing |= _add_instruction(parameters, shape, problem, arch)
    return Decoded(name, arch, problem, parameters, missing, unknown + unknown_names)


def _match(name: str) -> re.Match[str]:
    if name.startswith("Custom") or "_shortname" in name:
        raise InputError("it is a custom kernel: hand-written assembly, whose name is free text")
    if name.endswith("="):
        raise InputError("it is a file's name, whose end is a hash; use the solution's own name")
    if name.startswith("Cijk_") and "_SE_" in name:
        raise InputError("it is from rocBLAS's Tensile, which is another generator")
    if not (match := _NAME.fullmatch(name)):
        raise InputError("it is not a whole solution name, such as Cijk_..._MT64x64x32_..._SN_...")
    return match


def _read_tokens(text: str) -> tuple[Parameters, list[str]]:
    parameters: Parameters = {}
    unknown = []
    tokens = re.findall(rf"[^_]+(?:_{_NUMBER}(?=_|$))*", text)
    # Both multiples shorten to AFEM. Their order tells them apart, so one alone says nothing.
    is_paired = sum(token.startswith("AFEM") for token in tokens) == 2
    multiples = iter(_FREE_MULTIPLES * is_paired)
    for token in tokens:
        name, value = _read_token(token)
        if name == "AFEM":
            name = next(multiples, None)
        if name is None or name in parameters:
            unknown.append(token)
        else:
            parameters[name] = value
    if "WorkGroupMapping" not in parameters and "TileProcessingStrategy" in parameters:
        # The newest kernels' names show only whether it is derived, with 1 for any fixed value.
        parameters = {n: v for n, v in parameters.items() if (n, v) != ("WorkGroupMappingXCC", 1)}
    return typed(with_old_names(parameters)), unknown


def _read_token(token: str) -> tuple[str | None, Any]:
    if isa := re.fullmatch(r"ISA(\d{1,2})(\d)([\da-f])", token):
        return "ISA", [int(isa[1]), int(isa[2]), int(isa[3], 16)]
    if not (match := _NUMERIC.fullmatch(token)):
        return _WORDS.get(token, (None, None))
    name = "AFEM" if match[1] == "AFEM" else _BY_KEY.get(match[1], "")
    texts = match[2].replace("n", "-").replace("p", ".").split("_")
    values = [float(text) if "." in text else int(text) for text in texts]
    if name == "SpaceFillingAlgo":  # One order for each level.
        return name, values
    if not name or name in (*WORDS, "ISA") or len(values) != LENGTHS.get(name, 1):
        return None, None
    if name in LENGTHS:
        return (name, values) if all(type(v) is int and v > 0 for v in values) else (None, None)
    return name, values[0]


def _unnamed(parameters: Parameters, arch: str | None) -> dict[str, list[str]]:
    """A parameter that is absent is not at its default: it is unknown."""
    launch = [name for name in LAUNCH if name not in parameters]
    others = [name for name in ALWAYS_NAMED if name not in parameters]
    if not {"ISA", "InnerUnroll", "MaxOccupancy"} <= parameters.keys():
        return {"a ROCm 6 name, or a cut one, leaves out": others + launch}
    if arch == "gfx950" and "LDSTrInst" not in parameters:
        others.append("LDSTrInst")
    reasons = {"a kernel's name leaves out": launch, "this release's names leave out": others}
    return {why: names for why, names in reasons.items() if names}


def _add_instruction(
    parameters: Parameters, shape: list[int], problem: ProblemType, arch: str | None
) -> dict[str, list[str]]:
    """Put the nine-element instruction among the parameters, and say what is in doubt."""
    m, n, *_, blocks = shape
    stated = parameters.pop("MatrixInstruction", shape)
    options = [stated[2]] if len(stated) == 4 else depths(arch or "gfx942", problem, m, blocks)
    depth = parameters["DepthU"] // parameters.get("LocalSplitU", 1)
    options = [k for k in options if k and depth % k == 0] or options
    if not options:
        raise InputError(f"{arch or 'gfx942'} has no {m}x{n} instruction for {problem['DataType']}")
    if "MIWaveTile" not in parameters and "ThreadTile" in parameters:
        rows, columns = parameters["ThreadTile"]  # The oldest names count columns, not tiles.
        parameters["MIWaveTile"] = [rows, columns // max(1, n)]
    if "MIWaveTile" not in parameters:
        raise InputError("it has no wave tile (MIWT), so it may be cut short")
    tile = [parameters["MacroTile0"], parameters["MacroTile1"]]
    instruction = instruction_for([m, n, options[0], blocks], parameters["MIWaveTile"], tile)
    if instruction is None:
        raise InputError("its macro tile is no multiple of its instruction and wave tile")
    parameters["MatrixInstruction"] = list(instruction)
    if arch is None and len(stated) < 4:
        return {"with no --arch, gfx942's is assumed for": [DEPTH]}
    choices = " or ".join(map(str, options))
    return {f"{options[0]} is a guess, of {choices}, for": [DEPTH]} if len(options) > 1 else {}


def wave_size(parameters: Parameters, arch: str) -> int:
    if "WavefrontSize" in parameters:
        return int(parameters["WavefrontSize"])
    if {"WorkGroup", "MatrixInstruction"} <= parameters.keys():
        (rows, columns, _), (*_, down, across) = (
            parameters[name] for name in ("WorkGroup", "MatrixInstruction")
        )
        return int(rows * columns // (down * across))
    return 32 if is_rdna(arch) else 64


def arch_of(name: str) -> str | None:
    return (
        match[1].replace("ISA", "gfx")
        if (match := re.search(r"_(ISA[\da-f]{3,4})_", name))
        else None
    )


def tile_of(name: str) -> str | None:
    """A solution in a few words, or None if its name does not tell."""
    try:
        return describe(decode(name).parameters)
    except InputError:
        return None


def describe(parameters: Parameters) -> str:
    words = []
    if "MatrixInstruction" in parameters:
        mi = Instruction(*parameters["MatrixInstruction"])
        rows, columns = mi.macro_tile
        words = [f"{mi.m}x{mi.n} instruction", f"{mi.waves_m}x{mi.waves_n} waves"]
    else:
        rows, columns = (parameters.get(f"MacroTile{side}", "?") for side in "01")
    split = {"GlobalSplitU": (0, 1), "StreamK": (0,)}
    words += [f"{n} {parameters[n]}" for n, off in split.items() if parameters.get(n, 0) not in off]
    return ", ".join([f"tile {rows}x{columns}x{parameters['DepthU']}", *words])
