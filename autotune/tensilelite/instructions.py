"""The matrix instruction, whose nine numbers say how a tile is shared among waves."""

import re
from typing import NamedTuple

from autotune.tensilelite.problem_type import ProblemType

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
