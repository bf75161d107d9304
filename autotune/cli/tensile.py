"""Decoded names, the trajectory of a TensileLite search, and the deployment of its winner."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from autotune.amd.hipblaslt import VARIABLE as LIBRARY_PATH
from autotune.amd.tensile_config import is_config
from autotune.amd.tensile_deploy import (
    Confirmation,
    Merged,
    Winner,
    find_library,
    merge,
    read_winners,
)
from autotune.amd.tensile_deploy import confirm as confirm_winner
from autotune.amd.tensile_names import Decoded, arch_of, describe
from autotune.amd.tensile_problem import Part, arch_named, find_part
from autotune.amd.tensile_rounds import ROUNDS, rounds_without
from autotune.amd.tensile_runner import LOGIC, SECONDS, Tree
from autotune.amd.tensile_search import RoundConfig, Trajectory, advice, pin_starts, read_name
from autotune.cli import arguments
from autotune.cli.arguments import Destination
from autotune.cli.gemm_views import gemm_json
from autotune.errors import InputError, TuningError, warn
from autotune.files import decode_text, require_folder
from autotune.inputs.gemm import Demand
from autotune.inputs.reading import demands_from_rank
from autotune.jobs.race import GemmFolder, Searched, TensileTask
from autotune.jobs.run import run_campaign
from autotune.space.values import encode, show
from autotune.terminal import duration, print_json, print_table, print_text, progress, say


def decoded_json(decoded: Decoded) -> dict[str, Any]:
    return {
        "name": decoded.name,
        "arch": decoded.arch,
        "problem_type": decoded.problem_type,
        "parameters": decoded.parameters,
        "partial": decoded.is_partial,
        "missing": [name for names in decoded.missing.values() for name in names],
        "unknown_tokens": decoded.unknown,
        "caveats": decoded.caveats,
    }


def print_decoded(decoded: Decoded) -> None:
    say(decoded.name)
    say(describe(decoded.parameters))
    fields = decoded.problem_type | dict(sorted(decoded.parameters.items()))
    print_table(["parameter", "value"], ((name, show(value)) for name, value in fields.items()))
    for caveat in decoded.caveats:
        say(f"PARTIAL: {caveat}")
    say()


def differences(names: Sequence[Decoded]) -> dict[str, list[Any]]:
    """Each field on which they differ, with None where a name does not give it."""
    fields = [d.problem_type | d.parameters | dict.fromkeys(d.unknown, "unknown") for d in names]
    rows = {name: [each.get(name) for each in fields] for own in fields for name in own}
    return {name: row for name, row in rows.items() if any(value != row[0] for value in row)}


def print_differences(names: Sequence[Decoded]) -> None:
    if not (rows := differences(names)):
        say("They differ in nothing that their names give.")
        return
    print_table(
        ["parameter", *(f"name {number}" for number in range(1, len(names) + 1))],
        (
            (name, *(None if value is None else show(encode(value)) for value in row))
            for name, row in rows.items()
        ),
    )


def trajectory_json(trajectory: Trajectory, part: Part) -> dict[str, Any]:
    paths = {"config": str(trajectory.config), "logic": trajectory.logic and str(trajectory.logic)}
    verdict = {"deploy": trajectory.objection is None, "advice": advice(trajectory, part)}
    return vars(trajectory) | vars(part) | paths | verdict


def print_trajectory(trajectory: Trajectory, part: Part) -> None:
    say(str(part))
    print_table(
        ["round", ">candidates", ">timed", ">best", "", "kernel"],
        (
            (s.round, s.candidates, s.timed, duration(s.us), "adopted" * s.adopted, s.kernel)
            for s in trajectory.steps
        ),
    )
    say()
    for each in filter(None, [trajectory.gain, *trajectory.against_library]):
        noise = f"noise {each.noise:.1%}"
        say(f"against the {each.baseline} ({duration(each.baseline_us)}): {each}, {noise}")
    in_rounds = [f"{step.round}: {note}" for step in trajectory.steps for note in step.notes]
    for note in [*trajectory.doubts, *in_rounds, *trajectory.notes]:
        say(note)
    say(f"winner: {trajectory.winner}")
    say(f"config: {trajectory.config}")
    say(f"logic: {trajectory.logic or 'none'}")
    for line in ["", *advice(trajectory, part)]:
        say(line)


def merged_json(merged: Merged) -> dict[str, Any]:
    where = {"file": str(merged.file), "new_file": merged.is_new}
    return gemm_json(merged.winner.gemm) | {"winner": merged.winner.name} | where


def print_merged(merged: Sequence[Merged], logic: Path, build: str, confirm: str) -> None:
    for each in merged:
        say(f"{each.winner.gemm}: {'added as' if each.is_new else 'merged into'} {each.file}")
    say(f"The logic is in {logic}. The next steps need your ROCm.")
    say("1. Build the library. It compiles every kernel of this GPU, so it is slow:")
    say(f"  {build}")
    say("2. On the GPU, race it against the library in use:")
    say(f"  {confirm}")


def confirmation_json(confirmation: Confirmation, library: Path) -> dict[str, Any]:
    default = confirmation.race.default
    return gemm_json(confirmation.winner.gemm) | {
        "winner": confirmation.winner.name,
        "library": str(library),
        "default": default and default.name,
        "default_index": default and default.index,
        "gain": confirmation.gain,
        "confirmed": confirmation.objection is None,
        "objection": confirmation.objection,
    }


def print_confirmation(confirmation: Confirmation) -> None:
    say(str(confirmation.winner.gemm))
    if gain := confirmation.gain:
        noise = f"noise {gain.noise:.1%}"
        say(f"against the {gain.baseline} ({duration(gain.baseline_us)}): {gain}, {noise}")
    if confirmation.objection:
        say(f"NOT CONFIRMED: {confirmation.objection}")
    else:
        say("confirmed: the library picks it, it agrees with the CPU, and it is faster")
    say()


def tune(
    source: arguments.OneGemm = None,
    bench_command: arguments.BenchCommand = None,
    problem: arguments.Rank = 1,
    top: Annotated[
        int | None, typer.Option(min=1, help="This many GEMMs from there, each in its own folder.")
    ] = None,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    start: Annotated[
        list[str] | None, typer.Option(help="A solution's name. By default, a race's best.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(ROUNDS)}.")] = None,
    lean: arguments.Lean = False,
    tree: arguments.TensileTree = None,
    python: arguments.TreePython = sys.executable,
    tensile: Annotated[str | None, typer.Option(help="The command, if not the tree's own.")] = None,
    client: Annotated[Path | None, typer.Option(help="A prebuilt TensileLite client.")] = None,
    bench: arguments.BenchPath = None,
    logic: arguments.Logic = None,
    arch: arguments.Arch = None,
    partition: arguments.Partition = None,
    cu_count: arguments.CuCount = None,
    device: arguments.Device = None,
    workspace: arguments.Workspace = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="The limit of one run.")] = SECONDS,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder. By default tensile-MxNxK.")
    ] = None,
    retune: arguments.Retune = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only write the rounds' configs, with no GPU.")
    ] = False,
    ray: arguments.Ray = None,
    json: arguments.Json = False,
) -> None:
    """Generate a faster kernel for a GEMM, in six rounds. Run it again to resume."""
    demands = demands_from_rank(source, bench_command, problem, tp, batch)[: top or 1]
    if start and len(demands) > 1:
        raise InputError("--start names a solution of one GEMM, and --top asks for several")
    if top is None:
        folder, items = output or Path(_folder_name(demands[0])), [GemmFolder(demands[0], ".")]
    else:  # GEMMs of one size may differ in their types or layout.
        folder = output or Path()
        items = [GemmFolder(each, f"{_folder_name(each)}-{each.gemm.id[:6]}") for each in demands]
    task = TensileTask(
        folder,
        starts=start,
        rounds=rounds_without(skip or []),
        lean=lean,
        tree=tree,
        python=python,
        command=tensile,
        client=client,
        bench=bench,
        logic=logic,
        arch=arch,
        partition=partition,
        cu_count=cu_count,
        device=arguments.device_from(device, ray),
        workspace=arguments.workspace_from(workspace),
        seconds=seconds,
        retune=retune,
    )

    def show(results: list[Searched]) -> None:
        if json:
            listed = [
                gemm_json(each.item.demand.gemm) | trajectory_json(each.within(folder), each.part)
                for each in results
            ]
            print_json(listed if top else listed[0])
            return
        for each in results:
            say(str(each.item.demand))
            print_trajectory(each.within(folder), each.part)

    if dry_run:
        _show_configs([config for item in items for config in task.write_configs(item)], json)
        return
    with ExitStack() as held:
        for item in items if ray else ():  # A cluster's workers hold only their own copies.
            held.enter_context(task.holding(item))
        run_campaign(task, items, ray, show)


def _folder_name(demand: Demand) -> str:
    return "tensile-{M}x{N}x{K}".format(**demand.gemm.torch_sizes)


def _show_configs(written: list[RoundConfig], json: bool) -> None:
    if json:
        print_json([each._asdict() for each in written])
    else:
        say("DRY RUN: nothing was built or timed")
        print_table(["round", ">candidates", ">kept", "config"], written)


Searches = Annotated[
    list[Path], typer.Argument(metavar="FOLDER...", help="The output of `tensile tune`.")
]
Force = Annotated[
    bool, typer.Option("--force", help="Also take winners that were advised against.")
]


def deploy(
    searches: Searches,
    tree: Annotated[Path, typer.Option(help="The tensilelite folder of your hipBLASLt's source.")],
    python: arguments.TreePython = sys.executable,
    logic: Annotated[
        Path | None, typer.Option(help="hipBLASLt's asm_full, if it is not beside the tree.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder.")] = Path(
        "tuned-hipblaslt"
    ),
    force: Force = False,
    json: arguments.Json = False,
) -> None:
    """Merge winners into hipBLASLt's logic, and print the steps that build a library of it."""
    winners, source = _chosen(searches, force), Tree(tree, python)
    if (shipped := logic or source.logic) is None:
        raise InputError(f"there is no {LOGIC} beside {source.home}; name it with --logic")
    require_folder(output)
    merged_logic, built = output.absolute() / "logic", output.absolute() / "build"
    build = [*source.command("create-library"), merged_logic, built, "HIP"]
    build += ["--architecture", _arch_of(winners)]
    check = ["autotune", "tensile", "confirm", *winners, "--library", built, *["--force"] * force]
    steps = {"build": shlex.join(map(str, build)), "confirm": shlex.join(map(str, check))}
    merged = merge(winners, source, shipped, merged_logic)
    if json:
        print_json({"logic": str(merged_logic), "merged": [*map(merged_json, merged)], **steps})
    else:
        print_merged(merged, merged_logic, **steps)


def confirm(
    searches: Searches,
    library: Annotated[Path, typer.Option(help="The folder that the library was built into.")],
    bench: arguments.BenchPath = None,
    device: arguments.Device = None,
    force: Force = False,
    json: arguments.Json = False,
) -> None:
    """Race a rebuilt library, to see that it picks each winner, and that each is faster."""
    winners = _chosen(searches, force)
    found = find_library(library, _arch_of(winners))
    results = [confirm_winner(w, found, bench, device or 0, progress) for w in winners.values()]
    if json:
        print_json([confirmation_json(each, found) for each in results])
    else:
        for each in results:
            print_confirmation(each)
    if failed := sum(each.objection is not None for each in results):
        raise TuningError(f"{failed} of {len(results)} winners are not confirmed")
    if not json:
        say(f"To use the library: export {LIBRARY_PATH}={shlex.quote(str(found))}")
        say("Its indices differ, so race and export again any GEMM that a file selects by index.")


def _chosen(searches: list[Path], force: bool) -> dict[Path, Winner]:
    winners = read_winners(searches)
    refused = {f: w.objection for f, w in winners.items() if w.objection and not force}
    reasons = [f"{folder} is left out: {why}" for folder, why in refused.items()]
    if len(refused) == len(winners):
        raise InputError(f"{reasons[0]}; --force takes it all the same")
    for reason in reasons:
        warn(reason)
    return {folder: winner for folder, winner in winners.items() if folder not in refused}


def _arch_of(winners: dict[Path, Winner]) -> str:
    arch, *others = sorted({winner.part.arch for winner in winners.values()})
    if others:
        raise InputError(f"the winners are for {arch} and {others[0]}; make a library for each")
    return arch


MAX_NAMES_BYTES = 32 * 2**20

tensile = typer.Typer(
    help="Read, pin, tune and deploy TensileLite's kernels.", rich_markup_mode=None
)


@tensile.command()
def decode(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Or - to read lines.")],
    arch: arguments.Arch = None,
    logic: arguments.Logic = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show only how the names differ.")] = False,
    json: arguments.Json = False,
) -> None:
    """Read solution names to their problem types and parameters."""
    texts = [text for name in names for text in (_lines() if name == "-" else [name])]
    gpu = arch and arch_named(arch)
    if logic is not None and not logic.exists():
        raise InputError(f"there are no logic files at {logic}")
    read: list[Decoded | dict[str, Any]] = []
    for text in texts:
        try:
            read.append(read_name(text, gpu, logic))
        except InputError as error:
            read.append({"name": text, "error": str(error)})
    decoded = [each for each in read if isinstance(each, Decoded)]
    refusals = [f"{e['name'][:60]}: {e['error']}" for e in read if isinstance(e, dict)]
    if not texts or (diff and len(texts) < 2):
        raise InputError("give two names or more" if diff else "there are no names to read")
    if refusals and (diff or not (decoded or json)):
        raise InputError(refusals[0])
    if json:
        listed = [decoded_json(each) if isinstance(each, Decoded) else each for each in read]
        print_json(differences(decoded) if diff else listed)
    elif diff:
        print_differences(decoded)
    else:
        for each in decoded:
            print_decoded(each)
        for refusal in refusals:
            say(f"REFUSED: {refusal}")


def _lines() -> list[str]:
    if len(data := sys.stdin.buffer.read(MAX_NAMES_BYTES + 1)) > MAX_NAMES_BYTES:
        raise InputError(f"the names are larger than the limit of {MAX_NAMES_BYTES // 2**20} MiB")
    lines = map(str.strip, decode_text(data).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


@tensile.command()
def pin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The solution's name.")],
    source: arguments.OneGemm = None,
    bench_command: arguments.BenchCommand = None,
    problem: arguments.Rank = 1,
    tp: arguments.Tp = None,
    batch: arguments.Batch = None,
    lean: arguments.Lean = False,
    arch: arguments.Arch = None,
    partition: arguments.Partition = None,
    cu_count: arguments.CuCount = None,
    logic: arguments.Logic = None,
    tree: arguments.TensileTree = None,
    python: arguments.TreePython = sys.executable,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write it here.")] = None,
    json: arguments.Json = False,
) -> None:
    """Print the TensileLite config whose space is this one kernel."""
    destination = Destination(output, is_config) if output else None
    demand = demands_from_rank(source, bench_command, problem, tp, batch)[0]
    part = find_part(arch or arch_of(name), partition, cu_count)
    setup, (start,) = pin_starts(
        [name],
        demand.gemm,
        part,
        workspace=demand.workspace_bytes(),
        lean=lean,
        logic=logic,
        tree=Tree(tree, python) if tree else None,
    )
    config = setup.config([start], logic=True)
    if destination:
        progress(f"wrote {destination.write(config)}")
    if json:
        print_json(yaml.safe_load(config))
    elif output is None:
        print_text(config)


tensile.command()(tune)
tensile.command()(deploy)
tensile.command()(confirm)
