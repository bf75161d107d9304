"""How fast, and in how much memory, a 1 GB log is read, beside `grep | sort | uniq -c`.

The log is synthetic: mask 34, with 2,000 distinct GEMMs. Run as `python -m scripts.bench.logs`.
"""

import random
import resource
import subprocess
import tempfile
import time

from autotune.inputs.bench_text import PROGRAM, arguments_of
from autotune.inputs.gemm import torch_gemm
from scripts.bench.fresh import run_fresh

SIZE = 10**9
GEMMS = 2000


def call(tokens: int) -> str:
    options = torch_gemm(tokens, 8192, 4096).options() | {"solution_index": "300100"}
    trace = f"[HIPBLASLT][Trace][rocblaslt_matmul] A={random.getrandbits(48):#x} {'.' * 400}"
    return f"{trace} workSpaceSizeInBytes=79691776 \n{PROGRAM} {' '.join(arguments_of(options))}\n"


def main() -> None:
    calls = [call(tokens + 1) for tokens in range(GEMMS)]
    with tempfile.NamedTemporaryFile("w") as log:
        written = 0
        while log.tell() < SIZE:
            log.writelines(random.choices(calls, k=1000))
            written += 1000
        log.flush()
        problems, seconds = run_fresh("-m", "autotune", "problems", log.name, "--json")
        assert sum(problem["count"] for problem in problems) == written
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        print(f"autotune problems: {SIZE / seconds / 1e6:.0f} MB/s, {peak:.0f} MiB at most")
        began = time.perf_counter()
        pipeline = f"grep -o '{PROGRAM}.*' {log.name} | LC_ALL=C sort | uniq -c"
        subprocess.run(pipeline, shell=True, check=True, stdout=subprocess.DEVNULL)
        print(f"grep | sort | uniq -c: {SIZE / (time.perf_counter() - began) / 1e6:.0f} MB/s")


if __name__ == "__main__":
    main()
