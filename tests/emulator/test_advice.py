"""`explain` as on a GPU: real AMD code computes, and only the times are dictated."""

from pathlib import Path

import pytest

from autotune.targets import target_named
from tests.emulator.backend import Emulator
from tests.jobs.project import KERNEL
from tests.stand_ins.backends import PriceList

pytestmark = pytest.mark.compiles


class PricedEmulator(Emulator):
    def new_timer(self):
        return PriceList(lambda launched: 8 + 256 / launched["BLOCK"])


def test_a_timed_explanation_has_the_machine_code_and_the_advice(cli):
    kernel = KERNEL.replace("from constants import COST, FACTOR", "COST, FACTOR = 1, 2")
    Path("advised.py").write_text(kernel)
    with PricedEmulator(target_named("gfx942")).selected():
        (row,) = cli.json("explain", "advised.py:run", "n=128", "--config=BLOCK=128,num_warps=1")
    (launch,) = row["launches"]
    assert launch["vgprs"] > 0 and launch["capped_by"] == "warp slots" and not launch["main_loop"]
    idle, edge = row["findings"]
    assert (idle["cause"], edge["cause"], edge["change"]) == ("last wave", "edge", {"BLOCK": 256})
    assert edge["gain"]["speedup"] == pytest.approx(10 / 9, rel=0.003)
