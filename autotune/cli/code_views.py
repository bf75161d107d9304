"""How `probe`, `explain` and `diff` show what was read from machine code."""

from typing import Any

from autotune.cli.view import (
    Row,
)
from autotune.jobs.results import (
    terms_for,
)


def code_cells(code: Any, arch: str) -> Row:
    """Return the figures that are read from the machine code of a launch or a probed config."""
    return {
        f">{terms_for(arch).memory}": code.lds_bytes,
        ">registers": code.registers,
        ">spills": code.spills,
        ">load bytes": code.load_bytes,
        "matrix instruction": code.matrix_instruction,
    }
