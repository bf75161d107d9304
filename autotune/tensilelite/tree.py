"""The user's TensileLite tree, which screens candidates before a run."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from autotune.errors import InputError, warn
from autotune.programs import run_tool
from autotune.space.values import Point
from autotune.tensilelite.config import RunSetup

_SCRIPT = Path(__file__).with_name("screen_script.py")
_SECONDS = 900


@dataclass(frozen=True)
class Screened:
    kernel: Point
    """Less the parameters that the tree does not have."""
    name: str | None = None
    reason: str | None = None


class Tree:
    def __init__(self, path: Path, python: str = sys.executable) -> None:
        homes = (path / "projects/hipblaslt/tensilelite", path / "tensilelite", path, path.parent)
        home = next((home for home in homes if (home / "Tensile" / "Common").is_dir()), None)
        if home is None or not path.exists():
            raise InputError(f"{path} is not a TensileLite of ROCm 7: it has no Tensile/Common/")
        self.home, self.python = home.absolute(), python

    @property
    def command(self) -> list[str]:
        return [self.python, str(self.home / "Tensile" / "bin" / "Tensile")]

    def require_loadable(self) -> None:
        self._ask({"kernels": []})

    def _ask(self, request: dict[str, Any]) -> Any:
        with TemporaryDirectory() as folder:
            exchange = Path(folder, "exchange.json")
            exchange.write_text(json.dumps(request))
            done = run_tool([self.python, _SCRIPT, self.home, exchange], _SECONDS)
            if done.failure:
                raise InputError(
                    f"{self.python} cannot load the TensileLite in {self.home} ({done.failure}); "
                    "name a Python that has its requirements and rocisa with --python"
                )
            return json.loads(exchange.read_text())

    def screen(self, setup: RunSetup, kernels: Sequence[Point]) -> list[Screened]:
        request = {"problem_type": setup.problem_type, "final_parameters": setup.final_parameters}
        answer = self._ask(request | {"isa": setup.part.isa, "kernels": [k.data for k in kernels]})
        if answer["trouble"]:
            warn(f"this tree can screen values only, not whole kernels: {answer['trouble']}")
        known = set(answer["known"])
        if lacking := sorted({name for kernel in kernels for name in kernel} - known):
            warn(f"this TensileLite is left without parameters that it lacks: {', '.join(lacking)}")
        return [
            Screened(
                Point({name: value for name, value in kernel.items() if name in known}),
                verdict.get("name"),
                verdict.get("reason"),
            )
            for kernel, verdict in zip(kernels, answer["verdicts"], strict=True)
        ]

    def distinct(self, setup: RunSetup, kernels: Sequence[Point]) -> list[Point]:
        """Those that it accepts, and of those that derive to one solution the first."""
        kept: dict[object, Point] = {}
        for each in self.screen(setup, kernels):
            if each.reason is None:
                kept.setdefault(each.name or each.kernel, each.kernel)
        return list(kept.values())
