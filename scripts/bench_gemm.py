"""The bundled GEMM from nothing compiled: time to tune, and speed beside the vendor library.

Run as `python -m scripts.bench_gemm [MxNxK...]`.
"""

import sys

from scripts.fresh import run_fresh


def main(shapes: list[str]) -> None:
    for shape in shapes or ["2048x2048x2048", "16x8192x4096"]:
        (tuned,), wall = run_fresh("-m", "autotune", "tune", "gemm", shape, "--json")
        library = tuned["library"]
        print(
            f"{shape} on {tuned['device']}: {wall:.1f} s for the whole command, "
            f"{tuned['seconds']:.1f} s for {tuned['tried']} configs; {tuned['us']:.1f} us against "
            f"the library's {library['baseline_us']:.1f} us, {library['speedup']:.3f}x "
            f"({library['verdict']}); {tuned['config']}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
