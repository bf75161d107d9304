"""From a solution's name back to the parameters that generate it.

hipBLASLt tells us no more about a solution than its name, but that lists most of its parameters:

    Cijk_Alik_Bljk_BBS_BH _MT128x64x32 _MI16x16x1 _SN _GSU1_GSUAMB_MIWT4_2_WGMXCCn1
    the problem type      tile, DepthU instruction    a token for each other parameter

A token is the capitals of a parameter's name, and then its value: `n` is a minus, `p` is a decimal
point, `_` joins a list, and a word keeps only its capitals. `decode` reads a name, `complete` fills
its gaps from hipBLASLt's logic files, and `pinned` turns it into input for TensileLite.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import shorten
from typing import Any

import yaml

from autotune.amd.tensile_problem import (
    MatrixInstruction,
    ProblemType,
    instruction_depths,
    instruction_for,
    is_rdna,
    read_prefix,
    spelt_for,
)
from autotune.errors import InputError, warn
from autotune.files import read_text, without_colours
from autotune.yaml_files import TOOL_FILE_LOADER

Parameters = dict[str, Any]

AUTO = -1
"""As a parameter's value, this asks TensileLite to derive one."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


LAUNCH = _words("""
    GlobalSplitU GlobalSplitUCoalesced GlobalSplitUWorkGroupMappingRoundRobin StaggerU
    StaggerUMapping StaggerUStride WorkGroupMapping WorkGroupMappingXCC WorkGroupMappingXCCGroup
""")
"""Launch arguments. A solution's name has them, and its kernel's name, in a profile, does not."""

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

_SOMETIMES_NAMED = _words("""
    ActivationAlt ActivationFused AdaptiveGemm AdaptiveGemmGSUA AdaptiveGemmNTAB
    AssertAIGreaterThanEqual AssertAILessThanEqual BufferLoad BufferStore ClusterDim
    CompactLoopStore DebugStreamK DepthU DirectToLds DirectToLdsA DirectToLdsB DirectToLdsMetadata
    DirectToVgprMXSA DirectToVgprMXSB DirectToVgprSparseMetadata DtlPlusLdsBuf ExtraLatencyForLR
    ExtraMiLatencyLeft GlobalReadVectorWidth HalfPLR ISA InitCIterWmma InterleaveAlpha Kernel
    KernelLanguage LDSTrInst LdsBlockSizePerPadMXSA LdsBlockSizePerPadMXSB LdsPadMXSA LdsPadMXSB
    LocalSplitU MIWaveTile MXLoadInst MXScaleFormat MagicDivAlg MatrixInstruction MaxLDS
    MbskPrefetchMethod MbskPrefetchOpt MinGRIncPerMfma NoReject NonTemporalE NonTemporalMXSA
    NonTemporalMXSB NonTemporalWS NonVolatile NonVolatileA NonVolatileB NonVolatileC NonVolatileD
    NonVolatileE NonVolatileMXSA NonVolatileMXSB NonVolatileMetadata NonVolatileWS
    PrefetchAcrossPersistent PrefetchGL2 ScheduleGROverBarrier ScheduleGlobalRead ScheduleLocalWrite
    SpaceFillingAlgo StreamKAtomic StreamKFixupTreeReduction StreamKForceDPOnly StreamKWorkStealing
    SuppressNoLoadLoop SwInstructionPrefetch SwapGlobalReadOrder TDMInst TDMIterateMode TDMSplit
    TailloopInNll TemporalHint TemporalHintA TemporalHintB TemporalHintC TemporalHintD TemporalHintE
    TemporalHintMXSA TemporalHintMXSB TemporalHintMetadata TemporalHintWS ThreadTile
    TransposeLDSMetadata Use64bShadowLimitMX UseCustomMainLoopSchedule UseDualFMAC UsePLRPack
    UseSubtileImpl VectorAtomicWidth VectorWidth WaveSplitK WorkGroupReduction
""")

KNOWN = (*LAUNCH, *ALWAYS_NAMED, *_SOMETIMES_NAMED)

_NEW_NAMES = _words("PersistentXCCMapping TileProcessingStrategy WorkAssignment WorkQueueStealing")
"""Stream-K's parameters in the newest releases, which still accept the old ones as input."""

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
LOOSE_TYPES: Types = dict.fromkeys(_SWITCHES, bool) | {"GlobalReadPerMfma": int}
"""These suit a TensileLite from before that check, and build the same kernels."""

LENGTHS = dict.fromkeys(["MIWaveTile", "ThreadTile", "ClusterDim"], 2)
LENGTHS |= {"WorkGroup": 3, "MatrixInstruction": 4}
WORDS = {
    "GlobalSplitUAlgorithm": ("SingleBuffer", "MultipleBuffer", "MultipleBufferSingleKernel"),
    "KernelLanguage": ("Assembly",),
    "MXLoadInst": ("BufferLoad",),
    "MXScaleFormat": ("NoSwizzle",),
    "TileProcessingStrategy": ("None", "DataParallel", "StreamK"),
    "WorkAssignment": ("StaticGrid", "DynamicWorkQueue", "Hybrid"),
}


# A name lists these, but a config that does is refused.
_DERIVED = _words("""
    DirectToLdsA DirectToLdsB GlobalReadVectorWidth ISA Kernel LocalSplitU MIWaveTile MacroTile0
    MacroTile1 VectorAtomicWidth VectorWidth
""")
# TensileLite derives other values for these too, and prints them, but aborts if it is given one.
_PAD_BLOCKS = (0, 64, 128, 256, 512, 1024, 2048)
_LEGAL_INPUTS = {
    "StaggerUStride": (16, 32, 64, 128, 256, 512, 1024, 2048),
    **{f"LdsBlockSizePerPad{operand}": _PAD_BLOCKS for operand in ("A", "B", "Metadata")},
    **dict.fromkeys(["LdsPadA", "LdsPadB"], (0, 1, 2, 3, 4, 8, 16, 32, 48, 64)),
    **dict.fromkeys(["VectorWidthA", "VectorWidthB", "StoreVectorWidth"], (1, 2, 3, 4, 6, 8)),
}

_RENAMED = {"PersistentXCCMapping": "StreamKXCCMapping", "WorkQueueStealing": "StreamKWorkStealing"}
_STREAM_K_MODES = {"StaticGrid": 3, "DynamicWorkQueue": 4, "Hybrid": 5}
_INSTRUCTION_K = "MatrixInstK"


def _capitals(name: str) -> str:
    return "".join(filter(str.isupper, name))


_NAME = re.compile(
    r"(?P<prefix>Cijk_\w+?)_MT(?P<tile>\d{1,4}x\d{1,4})x(?P<depth>\d{1,4})"
    r"(?:_MI(?P<shape>\d{1,3}(?:x\d{1,3}){2,3}))?(?P<schedule>_CMS)?_SN(?P<tokens>(?:_\w*)?)"
)
_CUSTOM_TUNING = re.compile(r"\s*\(Custom tuning: GSU: (\d{1,4}), WGM: (-?\d{1,4})\)$")
_NUMBER = r"n?\d{1,9}(?:p\d\d)?"
# A numeric token's key is its whole run of capitals, so that SKWS0 is never taken for SK.
_NUMERIC_TOKEN = re.compile(rf"(1LDSB|AF[01]EM|[A-Z]+)({_NUMBER}(?:_{_NUMBER})*)")
_WORD_TOKENS = {_capitals(name + word): (name, word) for name in WORDS for word in WORDS[name]}
_FREE_MULTIPLES = ["AssertFree0ElementMultiple", "AssertFree1ElementMultiple"]
_BY_KEY = {_capitals(name): name for name in (*KNOWN, *_NEW_NAMES)} | {"AFEM": "AFEM"}
_BY_KEY |= {"1LDSB": "1LDSBuffer", "AF0EM": _FREE_MULTIPLES[0], "AF1EM": _FREE_MULTIPLES[1]}


@dataclass(frozen=True)
class Decoded:
    name: str
    arch: str | None
    problem_type: ProblemType
    parameters: Parameters
    missing: dict[str, list[str]]
    """The parameters that the name does not settle, under the reason why."""
    unknown: list[str]
    """The tokens that are not understood."""

    @property
    def is_partial(self) -> bool:
        return bool(self.missing or self.unknown)

    @property
    def caveats(self) -> list[str]:
        doubts = self.missing | ({"unknown tokens": self.unknown} if self.unknown else {})
        return [f"{reason}: {shorten(', '.join(names), 160)}" for reason, names in doubts.items()]

    def changes_from(self, asked: "Decoded") -> str:
        """List how two names differ in what both give. Empty means they can be one solution's."""
        names = (self.parameters.keys() & asked.parameters.keys()) | {"UseCustomMainLoopSchedule"}
        # A name's k is only a guess, and its tile shows in other parameters too.
        return ", ".join(
            f"{name} {new} for {old}"
            for name in sorted(names - {"MatrixInstruction", "ISA"})
            if (new := self.parameters.get(name, 0)) != (old := asked.parameters.get(name, 0))
        )


def decode(text: str, arch: str | None = None, logic: Path | None = None) -> Decoded:
    """Read a name, as pasted from any tool. `arch` and `logic` supply what it leaves out."""
    label = r"(?i)^-*(solution|kernel)[ _]?name(min)?:"
    name = re.sub(label, "", without_colours(text).strip()).strip(" \t'\"`,")
    match = _match(_CUSTOM_TUNING.sub("", name).removesuffix(".kd"))
    problem, unknown_words = read_prefix(match["prefix"])
    parameters, unknown_tokens = _read_tokens(match["tokens"])
    if match["schedule"]:
        parameters["UseCustomMainLoopSchedule"] = 1
    if tuning := _CUSTOM_TUNING.search(name):  # A caller's overrides, in which 0 means none.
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
    decoded = Decoded(name, arch, problem, parameters, missing, unknown_words + unknown_tokens)
    return complete(decoded, logic) if logic and decoded.is_partial else decoded


def _match(name: str) -> re.Match[str]:
    if name.startswith("Custom") or "_shortname" in name:
        raise InputError("it is a custom kernel: hand-written assembly, whose name is free text")
    if name.endswith("="):
        raise InputError("it is a file's name, whose end is a hash; use the solution's own name")
    if not (match := _NAME.fullmatch(name)):
        raise InputError("it is not a whole solution name, such as Cijk_..._MT64x64x32_..._SN_...")
    return match


def _read_tokens(text: str) -> tuple[Parameters, list[str]]:
    parameters: Parameters = {}
    unknown = []
    tokens = re.findall(rf"[^_]+(?:_{_NUMBER}(?=_|$))*", text)
    # Two parameters shorten to AFEM. Only their order tells them apart, so one alone is unknown.
    is_paired = sum(token.startswith("AFEM") for token in tokens) == 2
    multiples = iter(_FREE_MULTIPLES if is_paired else [])
    for token in tokens:
        name, value = _read_token(token)
        if name == "AFEM":
            name = next(multiples, None)
        if name is None or name in parameters:
            unknown.append(token)
        else:
            parameters[name] = value
    # The newest releases' kernel names give this as 1 for any fixed value.
    is_kernel_name = "TileProcessingStrategy" in parameters and "WorkGroupMapping" not in parameters
    if is_kernel_name and parameters.get("WorkGroupMappingXCC") == 1:
        del parameters["WorkGroupMappingXCC"]
    return typed(_with_old_names(parameters)), unknown


def _read_token(token: str) -> tuple[str | None, Any]:
    if isa := re.fullmatch(r"ISA(\d{1,2})(\d)([\da-f])", token):
        return "ISA", [int(isa[1]), int(isa[2]), int(isa[3], 16)]
    if not (match := _NUMERIC_TOKEN.fullmatch(token)):
        return _WORD_TOKENS.get(token, (None, None))
    name = _BY_KEY.get(match[1], "")
    texts = match[2].replace("n", "-").replace("p", ".").split("_")
    values = [float(text) if "." in text else int(text) for text in texts]
    if name == "SpaceFillingAlgo":  # A list of any length.
        return name, values
    if not name or name in (*WORDS, "ISA") or len(values) != LENGTHS.get(name, 1):
        return None, None
    if name not in LENGTHS:
        return name, values[0]
    are_sizes = all(type(size) is int and size > 0 for size in values)
    return (name, values) if are_sizes else (None, None)


def _with_old_names(parameters: Parameters) -> Parameters:
    """Translate the newest releases' Stream-K parameters into those that every release takes."""
    old = {name: value for name, value in parameters.items() if name not in _RENAMED}
    old |= {was: parameters[name] for name, was in _RENAMED.items() if name in parameters}
    strategy = old.pop("TileProcessingStrategy", None)
    mode = _STREAM_K_MODES.get(old.pop("WorkAssignment", "StaticGrid"))
    if strategy == "None":
        return old | dict.fromkeys(["StreamK", "StreamKForceDPOnly", *_RENAMED.values()], 0)
    if strategy is None or mode is None:
        return old
    return old | {"StreamK": mode, "StreamKForceDPOnly": int(strategy == "DataParallel")}


def _unnamed(parameters: Parameters, arch: str | None) -> dict[str, list[str]]:
    """List the parameters that a name omits. They are unknown, and not at their defaults."""
    launch = [name for name in LAUNCH if name not in parameters]
    others = [name for name in ALWAYS_NAMED if name not in parameters]
    # ROCm 6 names only what differs among the solutions that were built together.
    if not {"ISA", "InnerUnroll", "MaxOccupancy"} <= parameters.keys():
        return {"a ROCm 6 name, or a cut one, leaves out": others + launch}
    if arch == "gfx950" and "LDSTrInst" not in parameters:
        others.append("LDSTrInst")
    reasons = {"a kernel's name leaves out": launch, "this release's names leave out": others}
    return {reason: names for reason, names in reasons.items() if names}


def _add_instruction(
    parameters: Parameters, shape: list[int], problem: ProblemType, arch: str | None
) -> dict[str, list[str]]:
    """Add the whole `MatrixInstruction`, and return any doubt about k, which most names omit."""
    m, n, *_, blocks = shape
    stated = parameters.pop("MatrixInstruction", shape)
    assumed = arch or "gfx942"
    depths = [stated[2]] if len(stated) == 4 else instruction_depths(assumed, problem, m, blocks)
    wave_depth = parameters["DepthU"] // parameters.get("LocalSplitU", 1)
    depths = [k for k in depths if k and wave_depth % k == 0] or depths
    if not depths:
        raise InputError(f"{assumed} has no {m}x{n} instruction for {problem['DataType']}")
    if "MIWaveTile" not in parameters and "ThreadTile" in parameters:
        rows, columns = parameters["ThreadTile"]  # The oldest names count columns, not tiles.
        parameters["MIWaveTile"] = [rows, columns // max(1, n)]
    if "MIWaveTile" not in parameters:
        raise InputError("it has no wave tile (MIWT), so it may be cut short")
    tile, wave_tile = [parameters["MacroTile0"], parameters["MacroTile1"]], parameters["MIWaveTile"]
    parameters["MatrixInstruction"] = instruction_for([m, n, depths[0], blocks], wave_tile, tile)
    if arch is None and len(stated) < 4:
        return {"with no --arch, gfx942's is assumed for": [_INSTRUCTION_K]}
    return {f"the first of {depths} is guessed for": [_INSTRUCTION_K]} if len(depths) > 1 else {}


def complete(decoded: Decoded, logic: Path) -> Decoded:
    """Add the parameters on which all the solutions in the logic files that fit a name agree."""
    if not logic.exists():
        raise InputError(f"there are no logic files at {logic}")
    found = list(_solutions_fitting(decoded, logic))
    named = [(arch, solution) for arch, solution in found if _is_named(solution, decoded.name)]
    if not (found := named or found):
        warn(f"no solution in {logic} fits {decoded.name[:80]}...")
        return decoded
    if all(solution.get("CustomKernelName") for _, solution in found):
        raise InputError("the logic files show it to be a custom kernel: hand-written assembly")
    first, *others = (_parameters_of(solution) for _, solution in found)
    disputed = [name for name in first if any(other.get(name) != first[name] for other in others)]
    agreed = {name: value for name, value in first.items() if name not in disputed}
    # A parameter that the logic files do not list is no doubt: their release did not have it.
    doubts = [name for name in disputed if name not in decoded.parameters]
    if "MatrixInstruction" in disputed:
        doubts.append(_INSTRUCTION_K)
    archs = {arch for arch, _ in found}
    return replace(
        decoded,
        arch=decoded.arch or (archs.pop() if len(archs) == 1 else None),
        parameters=decoded.parameters | agreed,
        missing={f"{len(found)} solutions fit the name, and differ in": doubts} if doubts else {},
    )


def _solutions_fitting(decoded: Decoded, logic: Path) -> Iterator[tuple[str, Parameters]]:
    """Compare parameters, since a library's names need not be those in its logic files."""
    wanted = dict(decoded.parameters)
    instruction = wanted.pop("MatrixInstruction", [])
    tile = "_MT{MacroTile0}x{MacroTile1}x{DepthU}_".format(**wanted)
    for path in sorted(logic.rglob("*.yaml")) if logic.is_dir() else [logic]:
        if not _may_hold(path, decoded.problem_type) or tile not in (text := read_text(path)):
            continue
        arch = re.search(r"\bgfx[0-9a-f]+\b", text)
        if arch is None or decoded.arch not in (None, arch[0]):
            continue
        for solution in map(_with_old_names, _solutions_in(path, text, tile)):
            agrees = all(solution.get(name, value) == value for name, value in wanted.items())
            agrees &= solution.get("MIBlock", [])[:2] == instruction[:2]
            if agrees or _is_named(solution, decoded.name):  # A stored name can be out of date.
                yield arch[0], solution


def _may_hold(path: Path, problem: ProblemType) -> bool:
    """Judge a logic file by the problem type in its name, as there are too many to read."""
    try:
        theirs, _ = read_prefix(path.stem[path.stem.index("Cijk_") :])
    except ValueError:
        return True
    ours, theirs = spelt_for("gfx942", problem), spelt_for("gfx942", theirs)
    return all(ours[name] == theirs[name] for name in ("TransposeA", "TransposeB", "DataType"))


def _solutions_in(path: Path, text: str, tile: str) -> list[Parameters]:
    """Read a logic file, which is a list, or a map whose solutions omit their defaults."""
    # A file can take a minute to parse, so the few solutions with this tile are cut out first.
    pieces = re.split(r"\n[- ] - (?=\w+: )", text)[1:]
    blocks = [piece.partition("\n- ")[0] for piece in pieces if tile in piece]
    with suppress(yaml.YAMLError):  # That fails if one has an alias to another's values.
        if blocks and text.lstrip().startswith("-"):
            return [yaml.load("    " + block, TOOL_FILE_LOADER) for block in blocks]
    try:
        data = yaml.load(text, TOOL_FILE_LOADER)
        if isinstance(data, dict):
            return [data.get("DefaultSolution", {}) | solution for solution in data["Solutions"]]
        return [dict(solution) for solution in data[5]]
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        warn(f"{path} is skipped: it is not a logic file")
        return []


def _is_named(solution: Parameters, name: str) -> bool:
    return name in (solution.get("SolutionNameMin"), solution.get("KernelNameMin"))


def _parameters_of(solution: Parameters) -> Parameters:
    parameters = {name: solution[name] for name in KNOWN if name in solution}
    parameters.pop("MatrixInstruction", None)
    if solution.get("MIBlock") and "MIWaveGroup" in solution:
        tiling = [*solution["MIWaveTile"], *solution["MIWaveGroup"]]
        parameters["MatrixInstruction"] = [*solution["MIBlock"][:5], *tiling]
    return typed(parameters)


def pinned(decoded: Decoded, arch: str) -> Parameters:
    """Return the input from which TensileLite generates this one solution and no other."""
    given = decoded.parameters
    pin = {name: value for name, value in given.items() if name not in _DERIVED}
    for width in given.keys() & {"GlobalReadVectorWidth", "VectorWidth"}:  # Since split in two.
        pin = {f"{width}A": given[width], f"{width}B": given[width]} | pin
    if "DirectToLdsA" in given and "DirectToLds" not in given:
        sides = (bool(given["DirectToLdsA"]), bool(given.get("DirectToLdsB")))
        pin["DirectToLds"] = {(True, True): 1, (True, False): 2, (False, True): 3}.get(sides, 0)
    if "UsePLRPack" in given:  # Such a release has custom schedules, and would choose by itself.
        pin.setdefault("UseCustomMainLoopSchedule", 0)
    if {"WorkGroup", "MatrixInstruction"} <= given.keys():
        (rows, columns, _), (*_, waves_m, waves_n) = given["WorkGroup"], given["MatrixInstruction"]
        pin.setdefault("WavefrontSize", rows * columns // (waves_m * waves_n))
    pin.setdefault("WavefrontSize", 32 if is_rdna(arch) else 64)
    if "MatrixInstruction" in pin:
        pin.pop("ThreadTile", None)
    elif "ThreadTile" in pin and "WorkGroup" not in pin:
        rows, columns = pin["ThreadTile"]
        pin["WorkGroup"] = [given["MacroTile0"] // rows, given["MacroTile1"] // columns, 1]
    for name in pin.keys() & _LEGAL_INPUTS.keys():
        if pin[name] not in _LEGAL_INPUTS[name]:
            pin[name] = AUTO
    return typed(dict(sorted(pin.items())))


def typed(parameters: Mapping[str, Any], types: Types = TYPES) -> Parameters:
    """Give each number its exact type. Names show no types, and logic files mix them."""

    def exact(name: str, value: Any) -> Any:
        if not isinstance(value, int | float):
            return value
        converted = types.get(name, int if isinstance(value, bool) else type(value))(value)
        return converted if converted == value else value

    return {name: exact(name, value) for name, value in parameters.items()}


def arch_of(name: str) -> str | None:
    return f"gfx{isa[1]}" if (isa := re.search(r"_ISA([\da-f]{3,4})_", name)) else None


def solution_tile(name: str) -> str | None:
    """Describe a solution in a few words, or return None if its name cannot be read."""
    try:
        return describe(decode(name).parameters)
    except InputError:
        return None


def describe(parameters: Mapping[str, Any]) -> str:
    rows, columns, words = parameters.get("MacroTile0", "?"), parameters.get("MacroTile1", "?"), []
    if "MatrixInstruction" in parameters:
        instruction = MatrixInstruction(*parameters["MatrixInstruction"])
        rows, columns = instruction.macro_tile
        words.append(f"{instruction.m}x{instruction.n} instruction")
        words.append(f"{instruction.waves_m}x{instruction.waves_n} waves")
    for name, off in {"GlobalSplitU": (0, 1), "StreamK": (0,)}.items():
        if parameters.get(name, 0) not in off:
            words.append(f"{name} {parameters[name]}")
    return ", ".join([f"tile {rows}x{columns}x{parameters['DepthU']}", *words])
