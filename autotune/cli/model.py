from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import arguments
from autotune.errors import InputError, warn
from autotune.report.tuned_files import print_tuned_files
from autotune.servers.listing import missed_in_log, wanted_for_model
from autotune.terminal import print_json


def model(
    source: Annotated[
        Path, typer.Argument(help="A model's config.json or its folder, or a server's log.")
    ],
    server: Annotated[str, typer.Option("--for", help="vllm, sglang or aiter.")] = "vllm",
    tp: arguments.Tp = None,
    ep: Annotated[bool, typer.Option("--ep", help="Each GPU holds whole experts.")] = False,
    only_list: Annotated[bool, typer.Option("--list", help="Name the files; tune none.")] = False,
    device_name: Annotated[
        str | None, typer.Option(help="The GPU, as the server names it: AMD_Instinct_MI300X.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """List the tuned files that a server looks for when it serves a model."""
    if not only_list:
        raise InputError("this release does not tune a server's own kernels; add --list")
    path = source / "config.json" if source.is_dir() else source
    if files := missed_in_log(path):
        if tp or ep or device_name:
            warn(f"{path} is a log, whose files do not depend on --tp, --ep or --device-name")
    else:
        files = wanted_for_model(path, server, tp or 1, ep, device_name)
    if json:
        print_json(files)
    else:
        print_tuned_files(files, server)
