"""The `tensile` commands: decode a solution's name, pin it, tune from it, deploy and confirm."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from filelock import FileLock, Timeout

from autotune import settings
from autotune.amd import tensile_deploy, tensile_runner
from autotune.amd.hipblaslt import KERNELS_VARIABLE, BenchProgram
from autotune.amd.race import Race, race_gemm
from autotune.amd.tensile_deploy import WINNER_FILE, TensileWinner
from autotune.amd.tensile_names import Decoded, arch_of, decode, describe
from autotune.amd.tensile_problem import arch_named, find_part
from autotune.amd.tensile_runner import RUN_SECONDS, Runner, RunSetup, Tree, is_config, pin_starts
from autotune.amd.tensile_search import ROUNDS, WINNER_CONFIG, Rounds, Trajectory, search_kernel
from autotune.cli import arguments
from autotune.cli.gemm_views import gemm_json
from autotune.cli.hipblaslt import GemmJob, RunFlags, RunSeconds
from autotune.cli.view import View, display
from autotune.errors import InputError, TuningError, unknown_name
from autotune.files import IsOurs, decode_text, require_folder, require_ours, write_atomically
from autotune.inputs.bench_text import PROGRAM, parse_command
from autotune.inputs.gemm import Demand
from autotune.inputs.reading import demands_from
from autotune.jobs.run import run_job
from autotune.search.verdict import Gain
from autotune.space.values import Point, show
from autotune.store.store import Store, write_file
from autotune.targets import find_rocm_program, rocm_gpu_at
from autotune.terminal import duration, print_json, print_text, progress, say

MAX_NAMES_BYTES = 32 * 2**20
_RESULTS: dict[str, IsOurs] = {
    WINNER_CONFIG: is_config,
    WINNER_FILE: lambda text: text.startswith('{\n  "format":') and '"objection":' in text,
    "advice.txt": lambda text: text.startswith(("To deploy it, ", "Do not deploy this kernel")),
}
"""How to recognise the files that a search writes into its folder, where the user's may be too."""

Searches = Annotated[list[Path], typer.Argument(metavar="FOLDER...", help="`tune`'s output.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Where to write it.")]
Force = Annotated[bool, typer.Option("--force", help="Take winners that were advised against.")]
Searched = tuple[Demand, Trajectory]

tensile = typer.Typer(help="Generate new kernels for hipBLASLt.", rich_markup_mode=None)


@tensile.command("decode")
def decode_names(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Or - to read lines.")],
    arch: arguments.Arch = None,
    logic: arguments.Logic = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show only how the names differ.")] = False,
    json: arguments.Json = False,
) -> None:
    """Show the parameters in solutions' names."""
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
    columns = {field: [fields.get(field) for fields in given] for field in chain(*given)}
    differences = {field: row for field, row in columns.items() if row.count(row[0]) < len(row)}
    rows = [
        {"parameter": field} | {f"name {i}": value for i, value in enumerate(values, 1)}
        for field, values in differences.items()
    ]
    display(json, differences, View(rows=rows), "They differ in nothing that their names give.")


@dataclass(frozen=True)
class PinFlags:
    """The GEMM, the GPU and the TensileLite that a solution is pinned for."""

    source: arguments.OneGemm = None
    bench_command: arguments.BenchCommand = None
    problem: arguments.Rank = 1
    tp: arguments.Tp = None
    batch: arguments.Batch = None
    lean: arguments.Lean = False
    arch: arguments.Arch = None
    partition: arguments.Partition = None
    cu_count: arguments.CuCount = None
    logic: arguments.Logic = None
    tree: arguments.TensileTree = None
    python: arguments.TreePython = sys.executable

    def demands(self) -> list[Demand]:
        """Return the GEMM of the rank `problem`, and those that rank below it."""
        if (self.source is None) == (self.bench_command is None):
            raise InputError("give one GEMM: a log, a list or MxNxK, or else --bench-command")
        if self.source is None:
            demands = [parse_command(str(self.bench_command))]
        else:
            demands = demands_from([self.source], self.tp, self.batch)
        if self.problem > len(demands):
            raise InputError(f"there is no problem {self.problem}: there are {len(demands)}")
        return demands[self.problem - 1 :]

    def find_tree(self) -> Tree | None:
        return Tree(self.tree, self.python) if self.tree else None

    def pin(
        self, names: list[str], demand: Demand, race: Race | None = None, device: int = 0
    ) -> tuple[RunSetup, list[Point]]:
        """Pin the names, or else the race's best, for the GPU in the flags, the race or a name."""
        raced = [solution.name for solution in race.replayed if solution.name] if race else []
        if not (names := names or raced):
            raise InputError(f"name a solution with --start, or let {PROGRAM} race for one")
        arch, cu_count, product = self.arch, self.cu_count, race.library.device if race else ""
        if race is not None and not (arch or self.partition):
            arch, cu_count = race.library.gfx, cu_count or race.library.cu_count
        part = find_part(arch or arch_of(names[0]), self.partition, cu_count, device, product)
        draft = RunSetup(demand.gemm, {}, part, demand.workspace_bytes(), device)
        return pin_starts(names, draft, self.lean, self.logic, self.find_tree())


@tensile.command()
@arguments.with_flags
def pin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The solution's name.")],
    flags: PinFlags,
    output: Output = None,
    json: arguments.Json = False,
) -> None:
    """Print the TensileLite config that builds one solution."""
    destination = arguments.Destination(output, is_config) if output else None
    setup, starts = flags.pin([name], flags.demands()[0])
    config = setup.config(starts, logic=True)
    if destination:
        progress(f"wrote {destination.write(config)}")
    if json:
        print_json(yaml.safe_load(config))
    elif output is None:
        print_text(config)


@dataclass(frozen=True)
class TuneFlags:
    top: Annotated[
        int | None,
        typer.Option(
            min=1, help="This many GEMMs from --problem on, ranked by GPU time or else by calls."
        ),
    ] = None
    start: Annotated[list[str] | None, typer.Option(help="A solution's name to start at.")] = None
    skip: Annotated[list[str] | None, typer.Option(help=f"Rounds: {', '.join(ROUNDS)}.")] = None
    tensile: Annotated[str | None, typer.Option(help="The command, if not the tree's own.")] = None
    client: Annotated[Path | None, typer.Option(help="A prebuilt TensileLite client.")] = None


@dataclass
class TensileJob(GemmJob[Searched]):
    pinning: PinFlags
    tuning: TuneFlags
    rounds: list[str]

    writes_files = True

    def folder_of(self, demand: Demand) -> Path:
        # GEMMs of one size may differ in their types or layout, so the names take their ids.
        own = f"{_folder_name(demand)}-{demand.gemm.id[:6]}"
        return self.folder / own if self.tuning.top else self.folder

    def _find_tools(self) -> tuple[list[str], Path | None]:
        """Return TensileLite's command, and the client to name in it."""
        tree, client = self.pinning.find_tree(), self.tuning.client
        command = tensile_runner.find_command(self.tuning.tensile, tree)
        if tree and not self.tuning.tensile:  # Another launcher may bring its own client.
            client = tree.client(client)
        if client is not None and not (client.is_file() and os.access(client, os.X_OK)):
            raise InputError(f"there is no client to run at {client}")
        return command, client

    def prepare(self) -> None:
        self._find_tools()

    def run(self, item: Demand) -> Searched:
        race, device, pinning = None, self.flags.device or 0, self.pinning
        if self.flags.bench or find_rocm_program(PROGRAM):
            race, _ = race_gemm(item, BenchProgram(self.flags.bench, device), self.store)
        if (here := rocm_gpu_at(device)) and not pinning.arch and (pinning.partition or not race):
            pinning = replace(pinning, arch=here.arch)  # The start may be another GPU's kernel.
        setup, starts = pinning.pin(self.tuning.start or [], item, race, device)
        (command, client), retune = self._find_tools(), self.flags.retune or settings.retune()
        with self.holding(item) as folder:
            runner = Runner(command, setup, folder, self.seconds, client, retune)
            return item, search_kernel(runner, pinning.find_tree(), race, starts, self.rounds)

    def receive(self, value: Searched) -> None:
        demand, found = value
        folder, workspace = self.folder_of(demand), demand.workspace_bytes()
        write_atomically(folder / "advice.txt", "\n".join(found.advice(folder)) + "\n")
        winner = TensileWinner(
            found.winner, demand.gemm, workspace, found.part, found.logic, found.objection
        )
        write_file(folder / WINNER_FILE, winner)

    def write_configs(self, item: Demand) -> Iterator[dict[str, object]]:
        """Write each round's config as if the start stayed the best, and yield a summary of it."""
        races = [race for _, race in self.store.scan(Race) if race.gemm.id == item.gemm.id]
        if self.pinning.arch:
            races = [race for race in races if race.library.gfx == arch_named(self.pinning.arch)]
        last, device = max(races, key=lambda race: race.date, default=None), self.flags.device or 0
        setup, (start, *_) = self.pinning.pin(self.tuning.start or [], item, last, device)
        rounds = Rounds(setup, start, self.rounds, self.pinning.find_tree())
        with self.holding(item) as folder:
            for name in self.rounds:
                kernels, path = rounds.around(start, [name]), folder / f"{name}.yaml"
                require_ours(path, is_config)
                write_atomically(path, setup.config([start, *kernels]))
                counts = {"candidates": rounds.enumerated[name], "kept": len(kernels)}
                yield {"round": name, **counts, "config": str(path)}

    @contextmanager
    def holding(self, item: Demand) -> Iterator[Path]:
        """Make an item's folder, and keep every other search out of it."""
        (folder := self.folder_of(item)).mkdir(parents=True, exist_ok=True)
        for name, is_ours in _RESULTS.items():
            require_ours(folder / name, is_ours)
        try:
            lock = FileLock(folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"another search is running in {folder}") from None
        with lock:
            yield folder

    def files(self, item: Demand | None) -> Iterable[Path]:
        """List enough to resume and to deploy. The built kernels stay where they were made."""
        for pattern in (WINNER_CONFIG, "logic-*/*", "runs/*/*", "runs/*/out/3_LibraryLogic/*"):
            yield from self.folder_of(item).glob(pattern) if item else ()


@tensile.command()
@arguments.with_flags
def tune(
    pinning: PinFlags,
    tuning: TuneFlags,
    flags: RunFlags,
    seconds: RunSeconds = RUN_SECONDS,
    output: Output = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only write the configs.")] = False,
    json: arguments.Json = False,
) -> None:
    """Generate a faster kernel for a GEMM.

    It starts from a race's best solutions and writes into tensile-MxNxK, unless told otherwise.
    Run the same command again to resume.
    """
    demands = [*map(flags.with_workspace, pinning.demands()[: tuning.top or 1])]
    if tuning.start and len(demands) > 1:
        raise InputError("--start names a solution of one GEMM, and --top asks for several")
    skipped = [name.strip().lower() for names in tuning.skip or () for name in names.split(",")]
    if strange := [name for name in skipped if name not in ROUNDS]:
        raise InputError(unknown_name("round", strange[0], ROUNDS))
    rounds = [name for name in ROUNDS if name not in skipped]
    folder = output or Path("" if tuning.top else _folder_name(demands[0]))
    job = TensileJob(flags, seconds, pinning, tuning, rounds, folder=folder)
    if dry_run:
        written = [summary for demand in demands for summary in job.write_configs(demand)]
        display(json, written, View(title="DRY RUN: nothing was built or timed", rows=written))
        return

    def show_results(results: list[Searched]) -> None:
        searches = [(demand, job.folder_of(demand), found) for demand, found in results]
        listed = [_trajectory_json(*search) for search in searches]
        views = (_trajectory_view(*search) for search in searches)
        display(json, listed if tuning.top else listed[0], views)

    with ExitStack() as held:
        for demand in demands if flags.ray else ():  # A cluster's workers lock only their copies.
            held.enter_context(job.holding(demand))
        run_job(job, demands, show_results, flags.ray)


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
            "adopted": step.kernel if step.adopted else None,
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
        Path | None, typer.Option(help="The asm_full folder, if it is not beside the tree.")
    ] = None,
    output: Output = None,
    force: Force = False,
    json: arguments.Json = False,
) -> None:
    """Merge winners into hipBLASLt's logic, ready to build.

    It is written to tuned-hipblaslt by default.
    """
    (winners, arch), source = tensile_deploy.read_winners(searches, force), Tree(tree, python)
    if (shipped := logic or source.logic) is None:
        raise InputError(f"there is no Logic/asm_full beside {source.home}; name it with --logic")
    require_folder(output := output or Path("tuned-hipblaslt"))
    new_logic, built = output.absolute() / "logic", output.absolute() / "build"
    build = [*source.command("create-library"), new_logic, built, "HIP", "--architecture", arch]
    check = ["autotune", "tensile", "confirm", *winners, "--library", built]
    if force:
        check.append("--force")
    steps = {"build": shlex.join(map(str, build)), "confirm": shlex.join(map(str, check))}
    listed, lines = [], []
    merged = tensile_deploy.merge_winners(winners, source, shipped, new_logic)
    for winner, (file, is_new) in zip(winners.values(), merged, strict=True):
        placed = {"winner": winner.name, "file": str(file), "new_file": is_new}
        listed.append(gemm_json(winner.gemm) | placed)
        lines.append(f"{winner.gemm}: {'added as' if is_new else 'merged into'} {file}")
    lines += ["1. Build the library with your ROCm, which is slow:", f"  {steps['build']}"]
    lines += ["2. On the GPU, race it against the library in use:", f"  {steps['confirm']}"]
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
    """Check that a rebuilt library runs each winner faster."""
    winners, arch = tensile_deploy.read_winners(searches, force)
    rebuilt, in_use = tensile_deploy.find_library(library, arch), BenchProgram(bench, device or 0)
    listed, views = [], []
    for winner in winners.values():
        pick, objection, gain = tensile_deploy.confirm_winner(winner, rebuilt, in_use, Store())
        fields = gemm_json(winner.gemm) | {"winner": winner.name, "library": str(rebuilt)}
        fields |= {"default": pick and pick.name, "default_index": pick and pick.index}
        listed.append(fields | {"gain": gain, "confirmed": not objection, "objection": objection})
        verdict = f"NOT CONFIRMED: {objection}" if objection else "confirmed"
        views.append(View(notes=[str(winner.gemm), *_gain_lines(gain), verdict]))
    display(json, listed, views)
    if failed := sum(not result["confirmed"] for result in listed):
        raise TuningError(f"{failed} of {len(listed)} winners are not confirmed")
    if not json:
        say(f"To use the library: export {KERNELS_VARIABLE}={shlex.quote(str(rebuilt))}")
        say("Its indices differ, so race and export again any GEMM that a file selects by index.")
