import sys
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from autotune.cli import arguments
from autotune.cli.destination import Destination
from autotune.cli.tensile_deploy import confirm, deploy
from autotune.cli.tensile_tune import tune
from autotune.errors import InputError
from autotune.files.text import decode_text
from autotune.inputs.arguments import demands_from_rank
from autotune.report.tensile import decoded_json, differences, print_decoded, print_differences
from autotune.tensilelite.config import is_config
from autotune.tensilelite.names import Decoded, arch_of
from autotune.tensilelite.parts import arch_named, find_part
from autotune.tensilelite.starts import pin_starts, read_name
from autotune.tensilelite.tree import Tree
from autotune.terminal import print_json, print_text, progress, say

MAX_NAMES_BYTES = 32 * 2**20

app = typer.Typer(help="Read, pin, tune and deploy TensileLite's kernels.", rich_markup_mode=None)


@app.command()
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


@app.command()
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


app.command()(tune)
app.command()(deploy)
app.command()(confirm)
