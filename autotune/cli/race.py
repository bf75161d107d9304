from typing import Annotated

import typer

from autotune import settings
from autotune.cli import arguments
from autotune.errors import TuningError
from autotune.hipblaslt.bench import SECONDS, Bench
from autotune.hipblaslt.race import race_gemm
from autotune.report.gemms import print_races, race_json
from autotune.report.terminal import print_json, progress
from autotune.targets import MIB


def race(
    sources: arguments.Gemms,
    bench: arguments.BenchPath = None,
    dtype: arguments.ListDtype = "bf16",
    layout: arguments.ListLayout = "NT",
    top: arguments.Top = None,
    workspace: arguments.Workspace = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="The limit of one run.")] = SECONDS,
    device: arguments.Device = 0,
    retune: arguments.Retune = False,
    json: arguments.Json = False,
) -> None:
    """Race hipBLASLt's solutions for each GEMM, then check and replay the best."""
    demands = arguments.demands_from(sources, dtype, layout)[:top]
    tool = Bench(bench, device, seconds)
    limit = None if workspace is None else workspace * MIB
    results = []
    for number, demand in enumerate(demands, 1):
        progress(f"[{number}/{len(demands)}] {demand.gemm}")
        result, is_fresh = race_gemm(
            demand, tool, limit, retune or settings.retune(), lambda step: progress(f"  {step}")
        )
        progress(f"  {result.decision}" + " (stored)" * (not is_fresh))
        results.append((demand, result, is_fresh))
    if json:
        print_json([race_json(r) | {"count": d.count, "raced": fresh} for d, r, fresh in results])
    else:
        print_races([result for _, result, _ in results])
    if all(result.decision == "failed" for _, result, _ in results):
        raise TuningError(f"no race could be decided: {results[0][1].notes[-1]}")
