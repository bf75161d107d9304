from pathlib import Path

import pytest
import torch

from autotune.tuning.probe import without_memory
from tests.support import write

ROUTED = """
    import torch
    from autotune import autotune
    from tests.toys import blocks, double, over

    LIBRARY = torch.library.Library("third_party", "FRAGMENT")
    LIBRARY.define("align(Tensor ids, Tensor(a!) padded) -> ()")
    LIBRARY.impl("align", lambda ids, padded: None, "CUDA")

    @autotune(blocks(64, 128))
    def experts(x, ids, config):
        torch.ops.third_party.align(ids, torch.empty(8, device="cuda"))
        counts = ids.new_zeros(4).scatter_add_(0, ids, torch.ones_like(ids))
        assert counts.tolist() == ids.bincount(minlength=4).tolist() and counts.sum() == len(ids)
        rows = x[ids == counts.argmax().item()]
        assert len(ids) / 4 <= len(rows) < len(ids)
        double[over(rows.numel())](rows, rows, rows.numel(), **config.all_kwargs())

    def workload(tokens, device):
        x = torch.randn(tokens, 32, device=device)
        ids = (x @ torch.randn(32, 4, device="cuda")).argmax(1)
        assert ids.cpu().unique().numel() > 1
        experts(x, ids)
"""


@pytest.mark.compiles
def test_a_workload_that_routes_on_the_host_is_probed(cli):
    write(Path("routed.py"), ROUTED)
    (probe,) = cli.json("probe", "routed.py:workload", "tokens=64")
    assert [(row["status"], row["reason"]) for row in probe["configs"]] == [("ok", "")] * 2
    assert all(row["registers"] for row in probe["configs"])


def test_the_host_reads_the_values_that_a_gpu_would_hold():
    with without_memory():
        ids = torch.tensor([2, 0, 2, 1], device="cuda")
        ids[1:3] += 1
        places = (ids == 1).nonzero()
        assert places.is_meta and places.flatten().tolist() == [1, 3]
        ids.mul_(2)
        assert ids.cpu().tolist() == [4, 2, 6, 2] and ids.unique().sum().item() == 12
        assert torch.arange(4).cuda().repeat_interleave(ids).shape == (14,)


def test_what_comes_of_a_huge_tensor_is_zeros_and_costs_nothing():
    with without_memory():
        weights = torch.ones(2**20, 2**20, device="cuda")
        assert weights.sum().item() == 0
        with pytest.raises(RuntimeError, match="same reduction dim"):
            weights @ weights[1:]
