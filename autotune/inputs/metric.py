"""Reading a figure, such as a step's time or a rate of tokens, from what a program prints."""

import math
import re
from decimal import Decimal, InvalidOperation
from typing import Literal

from autotune.errors import InputError, errors_at
from autotune.files import without_colours

Direction = Literal["lower", "higher"]

_RATE = r"\w*(?: ?/ ?| per )(?:s|secs?|second|min|minute)|[kmgtp]?flops|[qrtf]ps"
_TIME = r"[numµμ]?s(?:ecs?)?|(?:nano|micro|milli)?seconds?|min(?:ute)?s?"
_UNIT = rf"(?i:(?P<higher>{_RATE})|(?P<lower>{_TIME}))\b"


class Metric:
    """A regular expression whose first group is a figure. It learns the unit as it reads."""

    unit: str | None = None
    last_digit = math.inf
    """What a step of 1 in the last printed digit is worth."""

    def __init__(self, pattern: str, better: Direction | None = None) -> None:
        """By default, the figure's unit says whether lower or higher is `better`."""
        self.pattern, self.better, self._place = pattern, better, f"--metric '{pattern}'"
        try:
            self._regex = re.compile(pattern, re.MULTILINE)
        except (re.error, OverflowError) as error:
            raise InputError(f"{self._place} is no regular expression: {error}") from None
        if not self._regex.groups:
            raise InputError(rf"{self._place} needs a group around the figure, as in '([\d.]+) ms'")

    def read(self, output: str) -> list[float]:
        text = re.sub(r"\r\n?", "\n", without_colours(output))
        with errors_at(self._place):
            if not (matches := list(self._regex.finditer(text))):
                raise InputError("it matches nothing that the workload printed")
            numbers = [_number_in(match) for match in matches]
            for unit, direction in map(_unit_of, matches):
                if self.unit not in (None, unit):  # As when a progress bar turns it/s into s/it.
                    raise InputError(f"the figure's unit changed from {self.unit!r} to {unit!r}")
                self.unit, self.better = unit, self.better or direction
            if self.better is None:
                raise InputError("the figure has no unit of time or rate; add --better")
        steps = (10.0 ** int(number.as_tuple().exponent) for number in numbers)
        self.last_digit = min(self.last_digit, *steps)
        return list(map(float, numbers))


def _number_in(match: re.Match[str]) -> Decimal:
    text = match[1] or ""
    try:
        number = Decimal(re.sub(r",(?=\d{3}\b)", "", text))
        is_positive = 0 < float(number) < math.inf
    except (InvalidOperation, ValueError):
        is_positive = False
    if not is_positive:
        raise InputError(f"the figure {text[:40]!r} is no positive number")
    before, after = _around(match)
    # A comma that the expression itself matches separates two columns, and not thousands.
    comma_before = r"|\d,$" if match.start() == match.start(1) else ""
    comma_after = r"|,\d{3}\b" if match.end() == match.end(1) else ""
    if re.search(rf"(\d\.?|\de[-+]|\s-)${comma_before}", before) or re.match(
        rf"\.?\d|e[-+]?\d{comma_after}", after
    ):
        raise InputError(
            f"it takes {text!r}, which is part of a number, from {before + text + after!r}"
        )
    return number


def _unit_of(match: re.Match[str]) -> tuple[str, Direction | None]:
    """Find the unit in brackets before the figure, as in `TTFT (ms): 12.5`, or else after it."""
    before, after = _around(match)
    unit = re.search(rf"[(\[]{_UNIT}[)\]][\s:=]*$", before) or re.match(rf"\s*{_UNIT}", after)
    if unit is None:
        return "", None
    return (unit["lower"], "lower") if unit["lower"] else (unit["higher"], "higher")


def _around(match: re.Match[str]) -> tuple[str, str]:
    """Return the text on either side of the figure, within its line."""
    (start, end), text = match.span(1), match.string
    before, after = text[max(0, start - 60) : start], text[end : end + 30]
    return before.rpartition("\n")[2], after.partition("\n")[0]
