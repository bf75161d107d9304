"""Comparing what a bundled operation computes with its reference."""

import torch

from autotune import current_target
from autotune.checking.closeness import describe_mismatches, mismatches
from autotune.checking.tensors import Observer
from autotune.kernels import moe
from autotune.tuning.rehearsal import calls_intercepted


class _NanInNewTensors(Observer):
    """New memory tends to hold the last right answer."""

    def __init__(self):
        super().__init__(fill=float("nan"))

    def on_launch(self, launch):
        return launch.run()

    def on_operation(self, operator, given, run):
        return run()


def result_with(operation, config):
    """Its tuned kernel is given this config, with no search."""
    run, target = operation.arms["triton"], current_target()
    operation.out.fill_(float("nan"))
    with calls_intercepted(lambda tunable, call: tunable.candidate(config, target)):
        return _NanInNewTensors().run(run)


def difference(result, operation):
    """None if the result is right. It allows less than the tuner does: only a few roundings."""
    expected, roundings = operation.reference(), 4 if operation.tolerance == moe.TOLERANCE else 1
    wrong = mismatches(result, expected, roundings * torch.finfo(result.dtype).eps)
    return describe_mismatches(result, expected, wrong) if wrong.any() else None
