"""Print the project's requirements that are missing or too old, other than torch and Triton."""

import re
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path


def numbers(release: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", release)[:3]]


def is_met(requirement: str) -> bool:
    name, _, least = requirement.partition(">=")
    try:
        return name in ("torch", "triton") or numbers(version(name)) >= numbers(least)
    except PackageNotFoundError:
        return False


# Python 3.10 has no TOML parser, and nothing is installed yet.
project = (Path(__file__).parents[1] / "pyproject.toml").read_text()
for group in ("dependencies", *sys.argv[1:]):
    (listed,) = re.findall(rf"(?ms)^{group} = \[(.*?)\]", project)
    for requirement in re.findall(r'"(.+?)"', listed):
        if not is_met(requirement):
            print(requirement)
