"""A user's program whose stored identity has since gained parts. Its code must not be edited."""

import enum
from dataclasses import dataclass

import torch
import triton

from autotune import autotune
from tests.release.program import double

KERNELS = {"double": double}


class Plan(enum.Enum):
    TILED, WHOLE = range(2)


@dataclass
class Weights:
    x: torch.Tensor


def run(plan, do_bench):
    """Return the BLOCK that is launched. A narrow one is wrong for `Plan.WHOLE`."""

    @autotune(
        [triton.Config({"BLOCK": block}) for block in (16, 128)],
        reference=lambda weights: {"y": 2 * weights.x},
        do_bench=do_bench,
    )
    def planned(weights, y, plan, tags, config):
        programs = 1 if plan is Plan.WHOLE else triton.cdiv(100, config.kwargs["BLOCK"])
        KERNELS["double"][programs,](weights.x, y, None, 100, **config.kwargs)

    planned(Weights(torch.ones(100)), y := torch.zeros(100), plan, ["exact"])
    assert y.eq(2).all()
    return planned.best_config.kwargs["BLOCK"]
