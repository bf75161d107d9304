"""Real searches of `families.py` with nothing stored or compiled, judged by the recorded timings.

Run as `python -m scripts.bench.cold_search BUDGET` on an H200. Unlike in a replay, the order in
which compiles finish has a say in which configs are tried.
"""

import os
import re
import statistics
import sys
import tempfile
import time
from importlib import reload
from pathlib import Path

from autotune.device.backend import current_backend
from autotune.search.descent import Budget
from autotune.search.replay import read_landscape, scored
from autotune.space.values import Point
from autotune.store.records import Record
from autotune.store.store import Store
from scripts.bench import families

DATA = Path(__file__).parent / "data"


def search(family: str, problem: str, budget: int) -> Point:
    kernel = problem.split()[0]
    sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", problem)}
    current_backend().compile_pool.compiled.clear()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ |= {"AUTOTUNE_CACHE_DIR": folder, "TRITON_CACHE_DIR": f"{folder}/triton"}
        dispatcher = getattr(reload(families), kernel)._dispatcher
        dispatcher.tunable = dispatcher.tunable.with_options(budget=Budget(budget))
        getattr(families, family)(**sizes, device=current_backend().device)
        (record,) = Store().select(Record).values()
    return Point(record.results[0].config)


def main(budget: int) -> None:
    ratios = []
    for family in ("norm", "scan", "experts", "decode"):
        for problem, recording in read_landscape(DATA / f"{family}_H200.csv.gz").items():
            began, pick = time.perf_counter(), search(family, problem, budget)
            score = scored(problem, recording, pick, descent=None)
            ratios.append(score.time / score.best_time)
            print(f"{problem}: {ratios[-1]:.3f}x in {time.perf_counter() - began:.1f} s, {pick}")
    print(f"{statistics.geometric_mean(ratios):.3f}x the best, and {max(ratios):.3f}x at worst")


if __name__ == "__main__":
    main(int(sys.argv[1]))
