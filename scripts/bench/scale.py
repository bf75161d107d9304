"""What ten times the shapes and stored results cost. The times that it tunes on are made up.

Run as `python -m scripts.bench.scale [SHAPES]`. It needs no GPU.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median

import triton

from autotune.runtime.decorator import TunedFunction, autotune
from autotune.space.space import Space
from scripts.bench.fresh import CHECKOUT

_latest = [0.0]


def _made_up_time(run: Callable[[], object], quantiles: object) -> float:
    run()
    return _latest[0]


@autotune(
    space=Space({axis: range(8) for axis in "ABCD"}), key=["M"], budget=100, do_bench=_made_up_time
)
def idle(M: int, config: triton.Config) -> None:
    _latest[0] = 1 + sum((value - M % 8) ** 2 for value in config.kwargs.values())


def workload(M: int) -> None:
    idle(M)


def cost(arguments: list[str], environment: dict[str, str]) -> tuple[float, float]:
    """Seconds, and the peak memory in MiB."""
    began, quiet = time.perf_counter(), subprocess.DEVNULL
    command = [sys.executable, "-m", "autotune", *arguments]
    process = subprocess.Popen(command, env=environment, cwd=CHECKOUT, stdout=quiet, stderr=quiet)
    peak_kib = 0
    while process.poll() is None:  # Its rusage would count this process's memory as well.
        status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
        peak_kib = int(status[0]) if status else peak_kib
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - began, peak_kib / 1024


def measure(shapes: int, folder: Path) -> dict[str, tuple[float, float]]:
    environment = os.environ | {"AUTOTUNE_CACHE_DIR": f"{folder}/store", "TRITON_INTERPRET": "1"}
    (folder / "few.txt").write_text("\n".join(f"M={M + 1}" for M in range(shapes)))
    tune = ["tune", f"{__file__}:workload", f"{folder}/few.txt", "--no-isolate"]
    commands = {
        "tune": tune,
        "tune again": tune,
        "report": ["report", "-o", f"{folder}/report.html"],
    }
    return {name: cost(arguments, environment) for name, arguments in commands.items()}


def launch_us(shapes: int, folder: Path) -> Callable[[], float]:
    """A timer of one call, in a kernel that has met all the shapes."""
    os.environ.update(AUTOTUNE_CACHE_DIR=f"{folder}/store", TRITON_INTERPRET="1")
    kernel = TunedFunction(idle.tunable)
    for M in range(shapes):
        kernel(M + 1)
    return lambda: timeit.timeit(lambda: kernel(1), number=1000) * 1e3


def main(shapes: int) -> None:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        sizes = [(shapes, Path(small)), (10 * shapes, Path(large))]
        usual, tenfold = (measure(*each) for each in sizes)
        timers = [launch_us(*each) for each in sizes]
    print(f"{shapes} shapes against {10 * shapes}")
    for name, (seconds, memory) in usual.items():
        more_seconds, more_memory = tenfold[name]
        print(
            f"{name}: {seconds:.1f} s and {more_seconds:.1f} s ({more_seconds / seconds:.1f}x); "
            f"{memory:.0f} MiB and {more_memory:.0f} MiB ({more_memory / memory:.1f}x)"
        )
    turns = [[timer() for timer in timers] for _ in range(50)]
    print("A tuned call: {:.2f} us and {:.2f} us".format(*map(median, zip(*turns, strict=True))))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40)
