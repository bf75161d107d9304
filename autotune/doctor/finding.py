"""One thing that the doctor saw."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "note", "problem"]
    """A note limits what can be done here. A problem breaks tuning, or spoils its times."""
    text: str
    remedy: str = ""
