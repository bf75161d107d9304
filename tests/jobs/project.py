"""An author's files, in a git repository, and a GPU on which their times are dictated."""

import subprocess
from pathlib import Path

import pytest

from tests.stand_ins.backends import PricedSingly, priced_mi355
from tests.support import INTERPRETED

KERNEL = """
import torch, triton, triton.language as tl
from autotune import Space, autotune
from constants import COST, FACTOR

@triton.jit
def scale(x, y, n, FACTOR: tl.constexpr, COST: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, FACTOR * tl.load(x + offsets, offsets < n), offsets < n)

@autotune(space=Space({"BLOCK": [16, 32, 64, 128], "num_warps": [1, 2, 4]}), key=["n"])
def scaled(x, y, n, config):
    scale[triton.cdiv(n, config.kwargs["BLOCK"]),](x, y, n, FACTOR, COST, **config.all_kwargs())

def run(n, device):
    x = torch.rand(n, device=device) + 1
    scaled(x, torch.empty_like(x), n)
    return lambda: 2 * x
"""
PRICED = pytest.mark.skipif(not INTERPRETED, reason="its times are made up")
RUN = "scale.py:run"
WITH_REFERENCE = 'key=["n"]', 'key=["n"], reference=lambda x: {"y": 2 * x}'


class Project:
    """The largest `BLOCK` with one warp is fastest, unless `slowed` says otherwise."""

    def __init__(self):
        Path("scale.py").write_text(KERNEL)
        Path("constants.py").write_text("COST, FACTOR = 1.0, 2\n")
        self.speed, self.library_us = 1.0, 12.0
        self.slowed = {}
        """Factors, by `BLOCK`."""
        self.timed = []
        self.gpu = priced_mi355(self._price, PricedSingly)

    def _price(self, launched):
        if not launched:
            return self.library_us / self.speed
        self.timed.append(launched)
        us = (8 + 256 / launched["BLOCK"] + launched.get("num_warps", 4) / 2) * launched["COST"]
        return us * self.slowed.get(launched["BLOCK"], 1) / self.speed

    def configs_timed(self, **having):
        matching = (each for each in self.timed if having.items() <= dict(each).items())
        return {(each["BLOCK"], each["num_warps"]) for each in matching}

    def edit(self, old, new, file="scale.py"):
        text = Path(file).read_text()
        assert old in text
        Path(file).write_text(text.replace(old, new))

    def set(self, cost=1.0, factor=2):
        Path("constants.py").write_text(f"COST, FACTOR = {cost}, {factor}\n")

    def commit(self):
        for command in ("init -q", "add scale.py constants.py", "commit -qm edit"):
            git(*command.split())


def git(*arguments):
    identity = "-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"
    return subprocess.check_output(["git", *identity, *arguments], text=True)
