"""The `tensile` commands: decode a solution's name, pin it, tune from it, deploy and confirm."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, starmap
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from autotune.amd.hipblaslt import KERNELS_VARIABLE, BenchProgram
from autotune.amd.tensile_deploy import (
    Confirmation,
    confirm_winner,
    find_library,
    merge_winners,
    read_winners,
)
from autotune.amd.tensile_names import Decoded, arch_of, decode, describe
from autotune.amd.tensile_problem import arch_named, find_part
from autotune.amd.tensile_rounds import ROUNDS, rounds_without
from autotune.amd.tensile_runner import LOGIC, RUN_SECONDS, Tree, is_config
from autotune.amd.tensile_search import WINNER_CONFIG, Trajectory, pin_starts
from autotune.cli import arguments
from autotune.cli.arguments import Destination
from autotune.cli.gemm_views import gemm_json
from autotune.cli.view import View, display
from autotune.errors import InputError, TuningError
from autotune.files import decode_text, require_folder
from autotune.inputs.gemm import Demand
from autotune.inputs.reading import demands_from_rank
from autotune.jobs.race import GemmFolder, Searched, TensileJob
from autotune.jobs.run import run_job
from autotune.search.verdict import Gain
from autotune.space.values import encode, show
from autotune.store.store import Store
from autotune.terminal import duration, print_json, print_text, progress, say

MAX_NAMES_BYTES = 32 * 2**20

Searches = Annotated[
    list[Path], typer.Argument(metavar="FOLDER...", help="The output of `tensile tune`.")
]
RunSeconds = Annotated[float, typer.Option(min=0.1, help="The limit of one run.")]
OutputFolder = Annotated[Path, typer.Option("--output", "-o", help="A folder.")]
Force = Annotated[
    bool, typer.Option("--force", help="Also take winners that were advised against.")
]

tensile = typer.Typer(
    help="Read, pin, tune and deploy TensileLite's kernels.", rich_markup_mode=None
)


@tensile.command("decode")
def decode_names(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Or - to read lines.")],
    arch: arguments.Arch = None,
    logic: arguments.Logic = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show only how the names differ.")] = False,
    json: arguments.Json = False,
) -> None:
    """Read solution names to their problem types and parameters."""
    texts = [text for name in names for text in (_names_on_stdin() if name == "-" else [name])]
    arch = arch and arch_named(arch)
    if logic is not None and not logic.exists():
        raise InputError(f"there are no logic files at {logic}")
    if not texts or (diff and len(texts) < 2):
        raise InputError("give two names or more" if diff else "there are no names to read")
    decoded, refusals, listed = [], [], []
    for text in texts:
        try:
            decoded.append(decode(text, arch, logic))
            listed.append(_decoded_json(decoded[-1]))
        except InputError as error:
            refusals.append(f"{text[:60]}: {error}")
            listed.append({"name": text, "error": str(error)})
    if refusals and (diff or not (decoded or json)):
        raise InputError(refusals[0])
    if diff:
        _display_differences(decoded, json)
    else:
        refused = View(notes=[f"REFUSED: {refusal}" for refusal in refusals])
        display(json, listed, chain(map(_decoded_view, decoded), [refused]))


def _names_on_stdin() -> list[str]:
    if len(data := sys.stdin.buffer.read(MAX_NAMES_BYTES + 1)) > MAX_NAMES_BYTES:
        raise InputError(f"the names are larger than the limit of {MAX_NAMES_BYTES // 2**20} MiB")
    lines = map(str.strip, decode_text(data).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _decoded_json(decoded: Decoded) -> dict[str, Any]:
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


def _decoded_view(decoded: Decoded) -> View:
    fields = decoded.problem_type | dict(sorted(decoded.parameters.items()))
    return View(
        intro=[decoded.name, describe(decoded.parameters)],
        rows=[{"parameter": name, "value": show(value)} for name, value in fields.items()],
        notes=[f"PARTIAL: {caveat}" for caveat in decoded.caveats],
    )


def _display_differences(names: Sequence[Decoded], json: bool) -> None:
    given = [
        name.problem_type | name.parameters | dict.fromkeys(name.unknown, "unknown")
        for name in names
    ]
    differences, rows = {}, []
    for field in dict.fromkeys(chain(*given)):
        values = [fields.get(field) for fields in given]
        if any(value != values[0] for value in values):
            differences[field] = values
            cells = {
                f"name {i}": None if value is None else show(encode(value))
                for i, value in enumerate(values, 1)
            }
            rows.append({"parameter": field, **cells})
    display(json, differences, View(rows=rows), "They differ in nothing that their names give.")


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


@tensile.command()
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
    seconds: RunSeconds = RUN_SECONDS,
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
    else:  # GEMMs of one size may differ in their types or layout, so the names take their ids.
        folder = output or Path()
        items = [
            GemmFolder(demand, f"{_folder_name(demand)}-{demand.gemm.id[:6]}") for demand in demands
        ]
    job = TensileJob(
        folder=folder,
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

    def show_results(results: list[Searched]) -> None:
        searches = [(item.demand, folder / item.subfolder, found) for item, found in results]
        listed = list(starmap(_trajectory_json, searches))
        display(json, listed if top else listed[0], starmap(_trajectory_view, searches))

    if dry_run:
        written = [summary for item in items for summary in job.write_configs(item)]
        columns = ["round", ">candidates", ">kept", "config"]
        rows = [{column: summary[column.lstrip(">")] for column in columns} for summary in written]
        display(json, written, View(title="DRY RUN: nothing was built or timed", rows=rows))
        return
    with ExitStack() as held:
        for item in items if ray else ():  # A cluster's workers lock only their own copies.
            held.enter_context(job.holding(item))
        run_job(job, items, show_results, ray)


def _folder_name(demand: Demand) -> str:
    return "tensile-{M}x{N}x{K}".format(**demand.gemm.torch_sizes)


def _trajectory_json(demand: Demand, folder: Path, found: Trajectory) -> dict[str, Any]:
    return {
        **gemm_json(demand.gemm),
        **{name: value for name, value in vars(found).items() if name != "part"},
        **vars(found.part),
        "config": str(folder / WINNER_CONFIG),
        "logic": found.logic and str(folder / found.logic),
        "deploy": found.objection is None,
        "advice": found.advice(folder),
    }


def _trajectory_view(demand: Demand, folder: Path, found: Trajectory) -> View:
    rows = [
        {
            "round": step.round,
            ">candidates": step.candidates,
            ">timed": step.timed,
            ">best": duration(step.us),
            "": "adopted" if step.adopted else "",
            "kernel": step.kernel,
        }
        for step in found.steps
    ]
    notes = [
        *_gain_lines(found.gain, *found.against_library),
        *found.doubts,
        *(f"{step.round}: {note}" for step in found.steps for note in step.notes),
        *found.notes,
        f"winner: {found.winner}",
        f"config: {folder / WINNER_CONFIG}",
        f"logic: {folder / found.logic if found.logic else 'none'}",
        "",
        *found.advice(folder),
    ]
    return View(intro=[str(demand), str(found.part)], rows=rows, notes=notes)


def _gain_lines(*gains: Gain | None) -> Iterator[str]:
    for gain in filter(None, gains):
        baseline = f"{gain.baseline} ({duration(gain.baseline_us)})"
        yield f"against the {baseline}: {gain}, noise {gain.noise:.1%}"


@tensile.command()
def deploy(
    searches: Searches,
    tree: Annotated[Path, typer.Option(help="The tensilelite folder of your hipBLASLt's source.")],
    python: arguments.TreePython = sys.executable,
    logic: Annotated[
        Path | None, typer.Option(help="hipBLASLt's asm_full, if it is not beside the tree.")
    ] = None,
    output: OutputFolder = Path("tuned-hipblaslt"),
    force: Force = False,
    json: arguments.Json = False,
) -> None:
    """Merge winners into hipBLASLt's logic, and print the steps that build a library of it."""
    (winners, arch), source = read_winners(searches, force), Tree(tree, python)
    if (shipped := logic or source.logic) is None:
        raise InputError(f"there is no {LOGIC} beside {source.home}; name it with --logic")
    require_folder(output)
    new_logic, built = output.absolute() / "logic", output.absolute() / "build"
    build = [*source.command("create-library"), new_logic, built, "HIP", "--architecture", arch]
    check = ["autotune", "tensile", "confirm", *winners, "--library", built]
    if force:
        check.append("--force")
    steps = {"build": shlex.join(map(str, build)), "confirm": shlex.join(map(str, check))}
    listed, lines = [], []
    for winner, file, is_new in merge_winners(winners, source, shipped, new_logic):
        placed = {"winner": winner.name, "file": str(file), "new_file": is_new}
        listed.append(gemm_json(winner.gemm) | placed)
        lines.append(f"{winner.gemm}: {'added as' if is_new else 'merged into'} {file}")
    lines += [
        f"The logic is in {new_logic}. The next steps need your ROCm.",
        "1. Build the library. It compiles every kernel of this GPU, so it is slow:",
        f"  {steps['build']}",
        "2. On the GPU, race it against the library in use:",
        f"  {steps['confirm']}",
    ]
    display(json, {"logic": str(new_logic), "merged": listed, **steps}, View(notes=lines))


@tensile.command()
def confirm(
    searches: Searches,
    library: Annotated[Path, typer.Option(help="The folder that the library was built into.")],
    bench: arguments.BenchPath = None,
    device: arguments.Device = None,
    force: Force = False,
    json: arguments.Json = False,
) -> None:
    """Race a rebuilt library, to see that it picks each winner, and that each is faster."""
    winners, arch = read_winners(searches, force)
    rebuilt, in_use, store = find_library(library, arch), BenchProgram(bench, device or 0), Store()
    results = [
        confirm_winner(winner, rebuilt, in_use, store, progress) for winner in winners.values()
    ]
    listed = (_confirmation_json(result, rebuilt) for result in results)
    display(json, listed, map(_confirmation_view, results))
    if failed := sum(result.objection is not None for result in results):
        raise TuningError(f"{failed} of {len(results)} winners are not confirmed")
    if not json:
        say()
        say(f"To use the library: export {KERNELS_VARIABLE}={shlex.quote(str(rebuilt))}")
        say("Its indices differ, so race and export again any GEMM that a file selects by index.")


def _confirmation_json(confirmation: Confirmation, library: Path) -> dict[str, Any]:
    winner, default, objection, gain = confirmation
    return gemm_json(winner.gemm) | {
        "winner": winner.name,
        "library": str(library),
        "default": default and default.name,
        "default_index": default and default.index,
        "gain": gain,
        "confirmed": objection is None,
        "objection": objection,
    }


def _confirmation_view(confirmation: Confirmation) -> View:
    verdict = "confirmed: the library picks it, it agrees with the CPU, and it is faster"
    if confirmation.objection:
        verdict = f"NOT CONFIRMED: {confirmation.objection}"
    return View(notes=[str(confirmation.winner.gemm), *_gain_lines(confirmation.gain), verdict])
