"""The constexprs that `autotune run --all` may change in the servers' attention kernels.

Whether a constexpr is free to change can only be learnt by reading the kernel and its caller. So
each space lists the versions on which `tests/servers/test_attention_spaces.py` has
passed, and applies to no other. That test names the digests of a new version.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Arguments = Mapping[str, Any]
Axes = dict[str, list[int]]


@dataclass(frozen=True)
class Tie:
    """A second kernel that reads the first one's partial results, and must get the same values."""

    kernel: str
    knobs: tuple[str, ...]
    when: Callable[[Arguments], bool]
    """Whether a launch of the first kernel is followed by one of the second."""


@dataclass(frozen=True)
class AttentionSpace:
    package: str
    kernels: tuple[str, ...]
    versions: Mapping[str, str]
    """By the digest of a kernel's source, the releases that have it. A tied kernel's count too."""
    axes: Callable[[Arguments], Axes]
    """Gives the values to try for a launch. The launch's own are always added."""
    constraints: Mapping[str, str] = field(default_factory=dict)
    starts: Callable[[Arguments], list[dict[str, int]]] = lambda arguments: []
    """Gives the changes to a launch that are likeliest to win."""
    tie: Tie | None = None
    queries: Callable[[Arguments], int] = lambda arguments: 1
    """Gives the tokens per sequence, where one kernel serves both decode and prefill."""


_TILES = [16, 32, 64, 128]


def _queries(arguments: Arguments) -> int:
    return int(len(arguments["query_ptr"]) // max(1, arguments["num_seqs"]))


def _unified_axes(arguments: Arguments, may_grow_rows: bool) -> Axes:
    """The caller sizes its grid for `BLOCK_Q` queries a program, so that may grow and not shrink.

    The programs that are then left over find no queries, and return at once.
    """
    smallest = 32 if arguments["key_cache_ptr"].itemsize == 1 else 16  # What fp8 dots need.
    may_grow_rows = may_grow_rows and _queries(arguments) > 1
    rows = [count for count in _TILES if may_grow_rows and count > arguments["BLOCK_M"]]
    return {
        "TILE_SIZE": [tile for tile in _TILES if tile >= smallest],
        "BLOCK_M": rows,
        "BLOCK_Q": [count // arguments["num_queries_per_kv"] for count in rows],
    }


def _vllm_axes(arguments: Arguments) -> Axes:
    if arguments["USE_TD"]:  # A descriptor's tile must lie within one block of the cache.
        return {}
    # Without a causal mask, the window of a program's first query is applied to all its queries.
    is_causal = arguments["USE_CAUSAL"] and not arguments["USE_PER_SEQ_CAUSAL"]
    is_plain = is_causal and not (arguments["USE_MM_PREFIX"] or arguments["USE_R_SWA"])
    return _unified_axes(arguments, may_grow_rows=is_plain and not arguments["IS_3D"])


def _aiter_axes(arguments: Arguments) -> Axes:
    if arguments["SHUFFLED_KV_CACHE"]:  # The cache is laid out in tiles.
        return {}
    axes = _unified_axes(arguments, may_grow_rows="NUM_SEGMENTS_PER_SEQ" not in arguments)
    # A tile of exactly one block is loaded with no mask, stale slots included.
    return axes | {"TILE_SIZE": [t for t in axes["TILE_SIZE"] if t != arguments["BLOCK_SIZE"]]}


def _unified_starts(arguments: Arguments) -> list[dict[str, int]]:
    heads = arguments["num_queries_per_kv"]
    starts = [{"TILE_SIZE": tile, "num_stages": stages} for tile in (128, 64) for stages in (2, 3)]
    return starts + [
        {"BLOCK_M": rows, "BLOCK_Q": rows // heads, "TILE_SIZE": tile, "num_warps": rows // 16}
        for rows in (64, 128)
        for tile in (64, 128)
    ]


_UNIFIED_CONSTRAINTS = {
    "a program's rows are its queries' heads": "BLOCK_Q == BLOCK_M // num_queries_per_kv",
    # The block table is read with no mask, a tile at a time.
    "a tile ends within its row of the block table": (
        "TILE_SIZE <= 32 or block_table_stride * BLOCK_SIZE % TILE_SIZE == 0"
    ),
    # More than that spills, and takes very long to compile.
    "a thread holds at most 256 of the sums": (
        "BLOCK_M * (HEAD_SIZE_PADDED + TILE_SIZE) <= 256 * num_warps * wave_size"
    ),
}

SPACES = [
    AttentionSpace(
        "vllm",
        ("kernel_unified_attention",),
        versions={
            "013f08801866b954": "0.26 to 0.29",
            "a00d0a0e5c5f783b": "0.30",
            "d29038584ba2865b": "0.31",
            "2ac047932230ee85": "0.32",
            "af16f5a336fec4a1": "0.33 and 0.34",
            "ab537d2085993e8a": "0.35",
            "fdbf36884eeb7f60": "0.36",
            "daf26efd2161e45d": "reduce_segments, 0.26 to 0.32",
            "c39456936c24ff2b": "reduce_segments, 0.33 and 0.34",
            "44dc6784bfd91043": "reduce_segments, 0.35 and 0.36",
        },
        axes=_vllm_axes,
        constraints=_UNIFIED_CONSTRAINTS,
        starts=_unified_starts,
        tie=Tie("reduce_segments", ("TILE_SIZE",), lambda arguments: arguments.get("IS_3D", False)),
        queries=_queries,
    ),
    AttentionSpace(
        "aiter",
        ("kernel_unified_attention_2d", "kernel_unified_attention_3d"),
        versions={
            "2538c7c67f807f55": "2d, commit e4048607",
            "43fa08a905362b0b": "3d, commit e4048607",
            "9d071f8924057bda": "reduce_segments, commit e4048607",
        },
        axes=_aiter_axes,
        constraints=_UNIFIED_CONSTRAINTS,
        starts=_unified_starts,
        tie=Tie(
            "reduce_segments",
            ("TILE_SIZE",),
            lambda arguments: arguments.get("NUM_SEGMENTS_PER_SEQ", 1) > 1,
        ),
        queries=_queries,
    ),
    # SGLang's splits go by `MIN_BLOCK_KV` and its grids by `BLOCK_M`, so only the keys' tile moves.
    AttentionSpace(
        "sglang.kernels.ops.attention.decode_attention",
        ("_fwd_kernel_stage1", "_fwd_grouped_kernel_stage1"),
        versions={"963b1e132d2064b3": "1.0.1", "c135fd8779134d63": "grouped, 1.0.1"},
        axes=lambda arguments: {"BLOCK_N": _TILES},
    ),
    AttentionSpace(
        "sglang.kernels.ops.attention.extend_attention",
        ("_fwd_kernel",),
        versions={"029686739e0f4ebe": "1.0.1"},
        axes=lambda arguments: {"BLOCK_N": _TILES, "BLOCK_N_PREFIX": _TILES},
    ),
]


def space_for(module: str, kernel: str) -> AttentionSpace | None:
    """Return the space that was written for some version of a kernel."""
    for space in SPACES:
        if kernel in space.kernels and f"{module}.".startswith(f"{space.package}."):
            return space
    return None
