"""`autotune run --knob`, with which a user lets us change one constexpr of a kernel."""

import re
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.tables import parse_value

_SYNTAX = re.compile(r"\s*([\w.]+)\s*:\s*(\w+)\s*(?:=(.*))?")


class NamedKnob(NamedTuple):
    kernel: str
    """The kernel's name, perhaps after the last parts of its module's."""
    name: str
    values: list[Any]
    """The values to try. If there are none, they follow from the program's own."""

    @classmethod
    def parse(cls, text: str) -> "NamedKnob":
        if (match := _SYNTAX.fullmatch(text)) is None:
            raise InputError(f"--knob takes KERNEL:NAME or KERNEL:NAME=V,V..., not {text!r}")
        kernel, name, listed = match.groups()
        cells = [] if listed is None else [cell.strip() for cell in listed.split(",")]
        if not all(cells):
            raise InputError(f"--knob {text!r} has an empty value")
        return cls(kernel, name, list(map(parse_value, cells)))

    def is_for(self, module: str, kernel: str) -> bool:
        return f".{module}.{kernel}".endswith(f".{self.kernel}")

    def values_beside(self, own: Any) -> list[Any]:
        """Return the values to try in place of the one that the program passes."""
        where = f"--knob {self.kernel}:{self.name}"
        if not self.values and type(own) is int and own > 0:
            return [value for value in (own // 4, own // 2, own * 2, own * 4) if value]
        if not self.values:
            raise InputError(f"{where} needs a list of values, since the program passes {own!r}")
        for value in self.values:
            if type(own) in (int, bool) and type(value) is not type(own):
                raise InputError(f"{where}: the program passes {own!r}, and {value!r} is unlike it")
        return self.values
