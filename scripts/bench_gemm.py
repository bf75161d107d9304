"""A bundled GEMM from nothing compiled: time to tune, and speed beside the vendor library.

Run as `python -m scripts.bench_gemm KERNEL SHAPE... [OPTION...]`, as for `autotune tune`.
"""

import statistics
import sys
from typing import Any

from scripts.fresh import run_fresh

DATA_SHEETS = {"H200": (989, 4800), "H100 80GB": (989, 3350), "MI300X": (1307, 5300)}
"""Dense 16-bit TFLOPS, and GB/s."""


def roofline_share(tuned: dict[str, Any]) -> float:
    sheets = (sheet for name, sheet in DATA_SHEETS.items() if name in tuned["device"])
    tflops, gbps = next(sheets, (float("nan"),) * 2)
    tflops *= 2 if tuned["kernel"] == "scaled_gemm" else 1
    return float(max(tuned["tflops"] / tflops, tuned["gbps"] / gbps))


def main(arguments: list[str]) -> None:
    results, wall = run_fresh("-m", "autotune", "tune", *arguments, "--json")
    for tuned in results:
        library, shape = tuned["library"], "x".join(map(str, tuned["shape"].values()))
        print(
            f"{shape:>16}: {tuned['us']:7.1f} us against {library['baseline_us']:7.1f}, "
            f"{library['speedup']:.3f}x {library['verdict']:<6}; {roofline_share(tuned):4.0%} of "
            f"the roofline; searched in {tuned['seconds']:4.1f} s; {[*tuned['config'].values()]}"
        )
    speedups = [tuned["library"]["speedup"] for tuned in results]
    print(
        f"{' '.join(arguments)} on {results[0]['device']}: {wall:.1f} s for the whole command; "
        f"{statistics.geometric_mean(speedups):.3f}x the library (geomean), {min(speedups):.3f}x "
        f"at worst; {statistics.median(map(roofline_share, results)):.0%} of the roofline (median)"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
