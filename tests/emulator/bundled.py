"""The configs of the bundled kernels that are checked, and a small problem to check each on."""

import itertools
import random
from dataclasses import dataclass

import torch

from autotune.kernels import block_gemm, gemm, gluon_gemm, moe, mxfp4_gemm, scaled_gemm
from autotune.ops.operation import operations
from autotune.space.domain import to_config
from autotune.space.space import read_starts
from autotune.space.values import Point
from autotune.spaces import FOLDER
from autotune.targets import target_named
from tests.emulator.backend import Emulator
from tests.emulator.results import difference, result_with
from tests.emulator.wave import WAVE_SIZE
from tests.toys import meta

ARCHES = ("gfx942", "gfx950")
SPACES = {
    "gemm": gemm.SPACE,
    "scaled_gemm": scaled_gemm.SPACE,
    "gluon_gemm": gluon_gemm.gluon_gemm.space,
    "block_gemm": block_gemm.SPACE,
    "mxfp4_gemm": mxfp4_gemm.SPACE,
    "moe": moe.SPACE,
    "block_moe": moe.SPACE,
}
KERNELS = [pair for pair in itertools.product(SPACES, ARCHES) if pair != ("mxfp4_gemm", "gfx942")]

DECODE, PREFILL = 16, 4096
EDGES = {"even": (16, 0), "ragged": (16, 16), "unaligned": (5, 6)}
"""How far N passes a tile, and how far K stops short of a step. Triton compiles each apart."""
_GLUON_TILE = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4}
"""Its space holds others on purpose, and they abort the compiler."""
_MOST_LOADED, _MOST_LOADED_UNALIGNED = 256, 64
"""The elements of a thread in one step. With more, a compile can take minutes."""


@dataclass(frozen=True)
class Case:
    kernel: str
    arch: str
    point: Point
    edges: str

    def __str__(self):
        return "-".join(map(str, [self.kernel, self.arch, self.edges, *self.point.values()]))

    def operation(self, **options):
        """Its last tile each way and its last split are partial, and its pipeline fills."""
        knobs, (extra_columns, missing_depth) = self.point, EDGES[self.edges]
        stages, splits = knobs["num_stages"], knobs.get("SPLIT_K", 1)
        steps = stages + 1 if splits == 1 else max(2, stages) * splits - 1
        sizes = {
            "M": knobs["BLOCK_M"] + 3,
            "N": knobs["BLOCK_N"] + extra_columns,
            "K": knobs["BLOCK_K"] * steps - missing_depth * (2 if "fp4" in self.kernel else 1),
        }
        if "moe" in self.kernel:  # The average expert then has a little more than one tile.
            sizes |= {"M": 3 * sizes["M"] // 2, "E": 3, "topk": 2}
        torch.manual_seed(0)
        with Emulator(target_named(self.arch)).selected():  # The GPU decides the fp8 format.
            return operations()[self.kernel](**sizes, device="cpu", **options)

    def difference(self, operation=None, edit=str):
        """How the emulated result differs from the reference, if it does."""
        target, operation = target_named(self.arch), operation or self.operation()
        with Emulator(target, edit).selected():
            return difference(result_with(operation, to_config(self.point, target)), operation)


def small_case(kernel, arch, **knobs):
    tile = {"BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_K": 128, "num_warps": 2, "num_stages": 2}
    return Case(kernel, arch, Point(tile | knobs), "ragged")


def domain(kernel, arch, M=PREFILL, N=4096, K=4096):
    """What a search would be offered for a layer of a real model."""
    weights = meta(1, dtype=torch.int8 if kernel == "block_moe" else torch.bfloat16)
    others = {"B": 1, "describable": False, "block_n": 128, "block_k": 128, "E": 8, "topk": 2}
    arguments = {"M": M, "N": N, "K": K, "w1": weights, "w2": weights, **others}
    return SPACES[kernel].bind(target_named(arch), arguments)


def starts(kernel, arch):
    """Where the searches for a decode and a prefill call begin."""
    points = dict.fromkeys(domain(kernel, arch, M).start for M in (DECODE, PREFILL))
    return [Case(kernel, arch, *each) for each in zip(points, ("ragged", "even"), strict=False)]


def listed_starts(kernel, arch, count=None):
    """The configs in the space's file of starts: all, or a random few."""
    if not (path := FOLDER / f"{kernel}_starts.csv").exists():
        return []
    rows = [row for row in read_starts(path, {"BLOCK_M"}) if row["arch"] == arch]
    rows = rows if count is None else random.Random(0).sample(rows, count)

    def point_of(row):
        return domain(kernel, arch, **{name: row[name] for name in "MNK" if name in row}).find(row)

    points = dict.fromkeys(map(point_of, rows))
    return [Case(kernel, arch, *each) for each in zip(points, itertools.cycle(("even", "ragged")))]


def sample(kernel, arch, count):
    """Random configs that keep the space's rules of thumb, since few others fit in the LDS."""

    def drawn(M):
        space = domain(kernel, arch, M)
        points = space.sample(2000, seed=ARCHES.index(arch))
        if kernel == "gluon_gemm":
            points = (Point({**point, **_GLUON_TILE}) for point in points)
        for point in space.allowed(points):
            if not space.broken_preferences(point) and _loaded_by_a_thread(point) <= _MOST_LOADED:
                yield point

    in_turns = itertools.chain.from_iterable(zip(drawn(DECODE), drawn(PREFILL), strict=False))
    cases = {}
    for point, edges in zip(in_turns, itertools.cycle(reversed(EDGES))):
        if edges != "unaligned" or _loaded_by_a_thread(point) <= _MOST_LOADED_UNALIGNED:
            cases.setdefault(point, Case(kernel, arch, point, edges))
        if len(cases) == count:
            break
    return list(cases.values())


def _loaded_by_a_thread(point):
    tiles = (point["BLOCK_M"] + point["BLOCK_N"]) * point["BLOCK_K"]
    return tiles // (WAVE_SIZE * point["num_warps"])
