"""Whether each gain that `explain` prints holds when its change is applied.

Run as `python -m scripts.bench.advice` on a GPU. Four kernels are explained at a poor config, so
that there is advice to give. Each change is then timed beside that config on new tensors, in this
process, which is not the one that gave the advice. The status is 1 if a gain does not hold.
"""

import sys
import time
from collections.abc import Iterator
from typing import Any

from autotune.device.backend import current_backend
from autotune.device.timing import compare
from autotune.jobs import calls
from autotune.jobs.job import TuneOptions
from autotune.jobs.workload import Workload
from autotune.search.verdict import Gain, judge
from autotune.space.values import show, show_value
from autotune.tuning.bench import checked_arms
from autotune.tuning.call import with_config
from scripts.bench.fresh import CHECKOUT, run_fresh

CASES = [
    ("scripts/bench/plain_gemm.py:run", "4096x4096x4096", "ROWS=64,COLUMNS=64,num_warps=4"),
    ("scripts/bench/attention.py:run", "heads=32,tokens=2048,context=2048", "QUERIES=32,KEYS=32"),
    ("examples/attention.py:run", "heads=32,tokens=4096", "BLOCK_M=32,BLOCK_N=32,num_stages=1"),
    ("examples/split_k.py:run", "16x1024x16384", "SPLIT_K=2,BLOCK_N=64,BLOCK_K=64"),
]
LAST_START_SECONDS = 135
SLACK = 0.02
"""The share by which a speed-up may fall short of the printed one, beyond the noise of both."""


def applied(kernel: str, shape: str, explanation: Any) -> Iterator[tuple[Any, Gain]]:
    """Yield each piece of advice in an explanation's JSON, with the gain that it gives now."""
    workload, backend = Workload(kernel, TuneOptions()), current_backend()
    for finding in explanation["findings"]:
        if finding["change"] is None:
            continue
        bound = calls.first_call(workload, calls.read_shapes(shape)[0], backend)
        assert bound is not None
        before, after = (
            with_config(bound, {knob: show_value(config[knob]) for knob in config}).domain.start
            for config in (explanation["config"], explanation["config"] | finding["change"])
        )
        with checked_arms(bound, [before, after]) as bench:
            arms = {"before": bench.arms[before], "after": bench.arms[after]}
            old, new = compare(arms, backend.new_timer()).arms
        yield finding, judge(new.samples, old.samples)


def holds(printed: Any, found: Gain) -> bool:
    least = printed["speedup"] / (1 + SLACK + printed["noise"] + found.noise)
    return found.verdict == "faster" and bool(found.speedup >= least)


def main() -> int:
    began, verdicts = time.perf_counter(), []
    for kernel, shape, config in CASES:
        if time.perf_counter() - began > LAST_START_SECONDS:
            print(f"{kernel}: left out, for lack of time")
            continue
        command = "-m", "autotune", "explain", kernel, shape, "--config", config, "--json"
        (explanation,), seconds = run_fresh(*command)
        print(f"{kernel} with {show(explanation['config'])}, explained in {seconds:.0f} s")
        print(f"  {'; '.join(explanation['notes'])}", flush=True)
        for finding, gain in applied(str(CHECKOUT / kernel), shape, explanation):
            verdicts.append(holds(finding["gain"], gain))
            verdict = "holds" if verdicts[-1] else "DOES NOT HOLD"
            print(f"  {finding['text']} Applied: {gain}. It {verdict}.", flush=True)
    seconds = time.perf_counter() - began
    print(f"{sum(verdicts)} of {len(verdicts)} printed gains hold, in {seconds:.0f} s")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
