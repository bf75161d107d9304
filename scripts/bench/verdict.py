"""How often the verdict calls a tie a tie, and a kernel that is 5% slower a loss.

The slower kernel is the same GEMM with a longer K, chosen by a long run to cost as near 5% as
it can. Run as `python -m scripts.bench.verdict`.
"""

from collections import Counter

import torch

from autotune.device.backend import current_backend, current_target
from autotune.device.timing import Arm, Timer
from autotune.kernels.gemm import SPACE, gemm
from autotune.search.verdict import Gain, judge
from autotune.space.domain import to_config

TRIALS = 100
SLOWDOWN = 1.05
SHAPES = [(2048, 2048, 2048), (16, 8192, 4096), (4096, 8192, 4096)]


def start_config_on(M: int, N: int, K: int) -> Arm:
    a, w, c = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((M, K), (N, K), (M, N))
    )
    target = current_target()
    start = SPACE.bind(target, {"B": 1, "M": M, "N": N, "K": K, "describable": True}).start
    config, b = to_config(start, target), w.T
    return Arm(lambda: gemm.fn(a, b, c, None, 1, M, N, K, True, config))


def confirm(timer: Timer, candidate: Arm, incumbent: Arm, samples: int = 0) -> Gain:
    """What the descent does to a finalist."""
    timer.warm_up(incumbent)
    times = timer.measure({0: candidate, 1: incumbent}, samples or timer.confirm_samples)
    return judge(times[0], times[1])


def main() -> None:
    timer = current_backend().new_timer()
    print(current_target().name)
    for M, N, K in SHAPES:
        base = start_config_on(M, N, K)
        longer = [start_config_on(M, N, K + extra) for extra in range(64, K // 8 + 1, 64)]
        costs = {each: 1 / confirm(timer, each, base, 150).speedup for each in longer}
        slower = min(costs, key=lambda each: abs(costs[each] - SLOWDOWN))
        same = Counter(confirm(timer, Arm(base.run), base).verdict for _ in range(TRIALS))
        loses = Counter(confirm(timer, slower, base).verdict for _ in range(TRIALS))
        print(
            f"{M}x{N}x{K}: against itself {dict(same)}; "
            f"{costs[slower] - 1:.1%} slower {dict(loses)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
