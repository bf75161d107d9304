"""The servers that are known, and the files that one of them needs for a model.

The files come from the model's config, or from the lines of a server's log that name missing ones.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from autotune.errors import InputError, unknown_name
from autotune.files import log_pieces
from autotune.inputs.lists import read_model
from autotune.inputs.models import Model, Quantisation
from autotune.servers.aiter import Aiter
from autotune.servers.server import ANY_DEVICE, Deployment, Server, TunedFile
from autotune.servers.vllm_sglang import FILE_NAME, Sglang, Vllm, files_named_in, server_that_logged

SERVERS: dict[str, Server] = {server.package: server for server in (Vllm(), Sglang(), Aiter())}

_MISS_MARKERS = ("Using default", "Using\N{NO-BREAK SPACE}default")
_MISS = re.compile(r"Using\sdefault.{0,16384}")


@dataclass(frozen=True)
class WantedFiles:
    """The files that a server needs. A model's files get their names once the GPU is known."""

    server: str
    source: Deployment | list[TunedFile]
    """A model, or the files that a log named."""
    only: str | None = None

    def __str__(self) -> str:
        return f"what {self.server} runs today"

    def files(self, device: str = ANY_DEVICE) -> list[TunedFile]:
        files = self.source
        if isinstance(files, Deployment):
            files = _files_of_model(SERVERS[self.server], files, device)
        chosen = [file for file in files if (self.only or "") in f"{file.op} {file.file}"]
        if files and not chosen:
            raise InputError(f"--only {self.only} matches none of {len(files)} files; see --list")
        return chosen

    def files_to_tune(self, device: str) -> list[TunedFile]:
        """Return the files for this GPU. Refuse a log from another, or one that lacks sizes."""
        files = self.files(device)
        # vLLM drops the rest of an H200's name.
        here = {re.sub(r"[\s/]+", "_", device), *re.findall("NVIDIA_H200", device)}
        for file in files if isinstance(self.source, list) else ():
            if file.E and not (file.K and file.topk):
                raise InputError("a log lacks some sizes of experts; add --hidden and --topk")
            if (name := FILE_NAME.match(file.file)) and name["device"] not in here:
                raise InputError(f"the log's GPU is {name['device']}, and this is {device}")
        return files


def _files_of_model(server: Server, deployment: Deployment, device: str) -> list[TunedFile]:
    """Projections of one shape share a file."""
    dtype = deployment.model.config.get("dtype")
    activations = dtype if dtype in ("float16", "float32") else "bfloat16"
    by_name: dict[str, TunedFile] = {}
    for file in server.files(deployment, device):
        first = by_name.get(file.file, file)
        names = tuple(dict.fromkeys(first.projections + file.projections))
        by_name[file.file] = structs.replace(first, projections=names, activations=activations)
    return list(by_name.values())


def config_in(source: Path) -> Path:
    """A model's folder stands for its config."""
    return source / "config.json" if source.is_dir() else source


def wanted_for_model(path: Path, server: str, tp: int, is_expert_parallel: bool) -> WantedFiles:
    if server not in SERVERS:
        raise InputError(unknown_name("server", server, SERVERS))
    if (config := read_model(path)) is None:
        raise InputError(
            f"{path} is no model's config.json, and no log with a line that says "
            "'Using default ... config'"
        )
    model = Model(config, tp)
    if is_expert_parallel and not model.sparse_layers:
        raise InputError(f"--ep is for a mixture of experts, and {path} has none")
    return WantedFiles(server, Deployment(model, Quantisation(config), is_expert_parallel))


def missed_in_log(path: Path, hidden: int | None, topk: int | None) -> WantedFiles | None:
    """Return the files for lack of which vLLM or SGLang used a default config, if there are any."""
    files, server = dict[str, TunedFile](), ""
    for piece in log_pieces(path, _MISS_MARKERS):
        for line in _MISS.findall(piece):
            for file in files_named_in(line):
                sized = structs.replace(file, K=hidden, topk=topk) if file.E else file
                files.setdefault(file.file, sized)
                server = server_that_logged(line)
    return WantedFiles(server, list(files.values())) if files else None
