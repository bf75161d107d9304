"""How `probe`, `explain` and `diff` show what was read from machine code."""

from typing import Any

from autotune.cli.view import Row
from autotune.jobs.results import LaunchFigures, terms_for
from autotune.space.values import Data


def code_cells(code: Any, arch: str) -> Row:
    """Return the figures that are read from the machine code of a launch or a probed config."""
    return {
        f">{terms_for(arch).memory}": code.lds_bytes,
        ">registers": code.registers,
        ">spills": code.spills,
        ">load bytes": code.load_bytes,
        "matrix instruction": code.matrix_instruction,
    }


def code_figures(launch: LaunchFigures, arch: str) -> Data:
    """Name all that is known of a launch's code, in the vendor's words."""
    terms = terms_for(arch)
    loop = launch.main_loop or {}
    figures = {
        "registers": launch.registers,
        "VGPRs": launch.vgprs,
        "AGPRs": launch.agprs,
        "SGPRs": launch.sgprs,
        "spills": launch.spills,
        terms.memory: launch.lds_bytes,
        f"programs per {terms.unit}": launch.occupancy,
        "capped by": launch.capped_by and in_vendors_words(launch.capped_by, arch),
        "load bytes": launch.load_bytes,
        "matrix instruction": launch.matrix_instruction,
        **{f"main loop: {in_vendors_words(kind, arch)}": count for kind, count in loop.items()},
    }
    return {name: value for name, value in figures.items() if value is not None}


def in_vendors_words(text: str, arch: str) -> str:
    return text.replace("LDS", terms_for(arch).memory) if arch.startswith("sm_") else text
