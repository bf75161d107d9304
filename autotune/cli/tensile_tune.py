import sys
from pathlib import Path
from typing import Annotated

import typer
from filelock import FileLock, Timeout

from autotune import rocm, settings
from autotune.cli import arguments
from autotune.errors import InputError
from autotune.files import write_atomically
from autotune.hipblaslt.bench import Bench
from autotune.hipblaslt.commands import PROGRAM
from autotune.hipblaslt.demand import Demand
from autotune.hipblaslt.race import race_gemm
from autotune.hipblaslt.results import Race, stored_races
from autotune.report.tensile import advice, print_trajectory, show_step, trajectory_json
from autotune.report.terminal import print_json, print_table, progress, say
from autotune.targets import MIB
from autotune.tensilelite.names import arch_of
from autotune.tensilelite.parts import arch_named, find_part
from autotune.tensilelite.rounds import ROUNDS, rounds_without
from autotune.tensilelite.runner import SECONDS, Runner, find_command
from autotune.tensilelite.starts import pin_starts
from autotune.tensilelite.tree import Tree
from autotune.tensilelite.tune import RoundConfig, Tuning, write_rounds


def tune(
    source: arguments.OneGemm = None,
    bench_command: arguments.BenchCommand = None,
    problem: arguments.Rank = 1,
    start: Annotated[
        list[str] | None, typer.Option(help="A solution's name. By default, a race's best.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(ROUNDS)}.")] = None,
    lean: arguments.Lean = False,
    tree: arguments.TensileTree = None,
    python: arguments.TreePython = sys.executable,
    tensile: Annotated[
        str | None, typer.Option(help="The command, if not the tree's bin/Tensile.")
    ] = None,
    client: Annotated[Path | None, typer.Option(help="A prebuilt TensileLite client.")] = None,
    bench: arguments.BenchPath = None,
    logic: arguments.Logic = None,
    arch: arguments.Arch = None,
    partition: arguments.Partition = None,
    cu_count: arguments.CuCount = None,
    device: arguments.Device = 0,
    workspace: arguments.Workspace = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="The limit of one run.")] = SECONDS,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder. By default tensile-MxNxK.")
    ] = None,
    retune: arguments.Retune = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only write the rounds' configs, with no GPU.")
    ] = False,
    json: arguments.Json = False,
) -> None:
    """Generate a faster kernel for one GEMM, in six rounds. Run it again to resume."""
    demand = arguments.one_demand(source, bench_command, problem)
    rounds = rounds_without(skip or [])
    gemm, limit = demand.gemm, demand.lent(None if workspace is None else workspace * MIB)
    folder = output or Path("tensile-{M}x{N}x{K}".format(**gemm.torch_sizes))
    own_tree = Tree(tree, python) if tree else None
    if dry_run:
        runner, race = None, _stored_race(demand, arch)
    else:
        command, afresh = find_command(tensile, own_tree), retune or settings.retune()
        runner = Runner(command, folder, seconds, client, afresh, progress)
        race = _race(demand, bench, device, limit)
    if not (names := start or (race and [each.name for each in race.replayed if each.name])):
        raise InputError(f"name a solution with --start, or let {PROGRAM} race for one (--bench)")
    if race is not None and not (arch or partition):
        arch, cu_count = race.library.gfx, cu_count or race.library.cu_count
    here = None if dry_run else rocm.gpu_at(device)
    arch = arch or (here.arch if here else arch_of(names[0]))
    part = find_part(arch, partition, cu_count, device)
    study, starts = pin_starts(
        names, gemm, part, workspace=limit, device=device, lean=lean, logic=logic, tree=own_tree
    )
    folder.mkdir(parents=True, exist_ok=True)
    if runner is None:
        _show_configs(write_rounds(study, starts[0].kernel, rounds, own_tree, folder), json)
        return
    tuning = Tuning(study, runner, own_tree, race, folder)
    try:
        with FileLock(folder / ".lock", timeout=0):
            trajectory = tuning.run(starts, rounds, show_step)
    except Timeout:
        raise InputError(f"another search is running in {folder}") from None
    write_atomically(folder / "advice.txt", "\n".join([*advice(trajectory, part), ""]))
    if json:
        print_json(trajectory_json(trajectory, part))
    else:
        print_trajectory(trajectory, part)


def _race(demand: Demand, bench: Path | None, device: int, workspace: int) -> Race | None:
    if bench is None and rocm.find_program(PROGRAM) is None:
        return None
    return race_gemm(demand, Bench(bench, device), workspace, report=progress)[0]


def _stored_race(demand: Demand, arch: str | None) -> Race | None:
    races = [race for race in stored_races().values() if race.gemm.id == demand.gemm.id]
    fitting = [race for race in races if not arch or race.library.gfx == arch_named(arch)]
    return max(fitting, key=lambda race: race.date, default=None)


def _show_configs(written: list[RoundConfig], json: bool) -> None:
    if json:
        print_json([each._asdict() for each in written])
    else:
        say("DRY RUN: nothing was built or timed")
        print_table(["round", ">candidates", ">kept", "config"], written)
