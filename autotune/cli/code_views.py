"""How `explain` and `diff` show what was read from machine code."""

from autotune.jobs.results import LaunchFigures, terms_for
from autotune.space.values import Data


def code_figures(launch: LaunchFigures, arch: str) -> Data:
    """Name all that is known of a launch's code, in the vendor's words."""
    terms, loop = terms_for(arch), launch.main_loop or {}
    lds = terms.memory if arch.startswith("sm_") else "LDS"
    figures = {
        "registers": launch.registers,
        "VGPRs": launch.vgprs,
        "AGPRs": launch.agprs,
        "SGPRs": launch.sgprs,
        "spills": launch.spills,
        terms.memory: launch.lds_bytes,
        f"programs per {terms.unit}": launch.occupancy,
        "capped by": launch.capped_by and launch.capped_by.replace("LDS", lds),
        "load bytes": launch.load_bytes,
        "matrix instruction": launch.matrix_instruction,
        **{f"main loop: {kind}".replace("LDS", lds): count for kind, count in loop.items()},
    }
    return {name: value for name, value in figures.items() if value is not None}
