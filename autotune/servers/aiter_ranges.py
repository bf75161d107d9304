"""Putting winners into one of aiter's Triton config files, and leaving all other sizes alone.

A shape's file replaces the default one whole, so it has to repeat what aiter runs today.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError, warn
from autotune.hipblaslt.aiter_package import HOW_TO_NAME, triton_configs
from autotune.servers.tables import Bounds, read_json_table
from autotune.space.keys import aiters_entry
from autotune.space.values import Data

_FILE_NAME = re.compile(
    r"(?P<arch>gfx\w+-)?(?P<family>.*?)(?P<batch>-B=\d+)?(?P<sizes>-\w+=.*)?(\.json)?"
)
_OWN_BOUNDS = {
    "GEMM-AFP4WFP4_PRESHUFFLED": (31, *Bounds.BOUNDS[1:]),
    "BATCHED_GEMM-AFP4WFP4": (320, *Bounds.BOUNDS[1:]),
    "GEMM-A16W16-gated": (64, 128, 256, 512, 2048),
    "FF-A16W16-fused": (4, 8, 64, 4096),
}
"""The kernels that look at other bounds than the usual ones."""


@dataclass(frozen=True)
class Ranges:
    """A file's entries, as one kernel looks them up."""

    entries: Data
    bounds: tuple[int, ...]

    def name_serving(self, M: int) -> str | None:
        return aiters_entry(self.entries, M, self.bounds)

    def entry_serving(self, M: int) -> object:
        return self.entries.get(self.name_serving(M) or "")

    def narrowest(self, M: int) -> tuple[str, Data]:
        """The name for M's own entry, and the entry beside it that stops it serving more sizes."""
        if (self.name_serving(M) or "").startswith("M_GEQ_"):
            name = f"M_GEQ_{max(bound for bound in self.bounds if bound <= M)}"
            side, edge = "M_GEQ", min((b for b in self.bounds if b > M), default=None)
        else:
            name = next((f"M_LEQ_{bound}" for bound in self.bounds if bound >= M), "any")
            side, edge = "M_LEQ", max((b for b in self.bounds if b < M), default=None)
        if edge is None or (entry := self.entry_serving(edge)) is None:
            return name, {}
        return name, {f"{side}_{edge}": entry}

    def with_configs(self, configs: Mapping[int, Data], path: Path) -> Data:
        """Of the configs for one range, the largest size's is taken."""
        entries = dict(self.entries)
        for M in configs:
            entries |= self.narrowest(M)[1]
        entries |= {self.narrowest(M)[0]: configs[M] for M in sorted(configs)}
        if configs and self.name_serving(Bounds.ANY) is None:
            warn(
                f"aiter's default for {path.name} was not found, so sizes that were not tuned get "
                f"another's winner, which can be far slower; {HOW_TO_NAME}, give the file the name "
                "that aiter looks for, and export it anew"
            )
            entries.setdefault("any", configs[max(configs)])
        return {name: entries[name] for name in sorted(entries, key=_place_of)}


def ranges_today(path: Path, arch: str, package: Path | None) -> tuple[Ranges, Ranges]:
    """What aiter runs for a file's shape, and its default for all shapes. Both may be empty."""
    name = _FILE_NAME.fullmatch(path.name)
    assert name is not None
    bounds = tuple(sorted(_OWN_BOUNDS.get(name["family"], Bounds.BOUNDS)))
    default_name = f"{name['arch']}{name['family']}.json" if name["arch"] else "DEFAULT.json"
    folders = [path.parent, *(_folders(path, name, arch, package) if package else ())]
    folder = next((each for each in folders if (each / default_name).exists()), path.parent)
    default = _read(folder / default_name) if name["sizes"] else {}
    shapes = [path, *(each / path.name for each in folders if (each / default_name).exists())]
    shapes.append(folder / path.name.replace(name["batch"] or "", ""))
    return Ranges(next(filter(None, map(_read, shapes)), default), bounds), Ranges(default, bounds)


def _folders(path: Path, name: re.Match[str], arch: str, package: Path) -> list[Path]:
    """Where aiter keeps such a file. Only its older layout has the architecture in the name."""
    configs, is_gluon = triton_configs(package), "gluon" in path.parts[-4:]
    if name["arch"]:
        return [configs / "gemm" / "gluon"] * is_gluon + [configs / "gemm"]
    family = name["family"].lower().replace("-", "_")
    backends = ["gluon"] if is_gluon else ["triton", "gluon"]
    return [configs / arch / backend / "gemm" / family for backend in backends]


def _read(path: Path) -> Data:
    entries = read_json_table(path)
    for name, entry in entries.items():
        if re.fullmatch(r"M_[LG]EQ_\d+|any", name) and not isinstance(entry, dict):
            raise InputError(f"{path}: its {name} is no config")
    return entries


def _place_of(name: str) -> tuple[int, int]:
    if match := re.fullmatch(r"M_([LG])EQ_(\d{1,9})", name):
        return "LG".index(match[1]), int(match[2])
    return 2, 0
