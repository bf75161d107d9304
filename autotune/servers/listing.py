"""From a model's config or a server's log to the tuned files that the server would read."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from autotune.errors import InputError, unknown
from autotune.files.text import log_pieces
from autotune.inputs.models.model import Model
from autotune.inputs.models.quantisation import Quantisation
from autotune.inputs.nested_lists import read_model
from autotune.servers import aiter, sglang, vllm
from autotune.servers.file_names import device_in, files_named_in, server_of
from autotune.servers.tuned_files import ANY_DEVICE, Deployment, TunedFile, merged

SERVERS = {"vllm": vllm.tuned_files, "sglang": sglang.tuned_files, "aiter": aiter.tuned_files}

_MARKERS = ("Using default", "Using\N{NO-BREAK SPACE}default")
_MISS = re.compile(r"Using\sdefault.{0,16384}")


@dataclass(frozen=True)
class Wanted:
    """The files that a server needs. Their names may wait for the name of its GPU."""

    server: str
    source: Deployment | list[TunedFile]
    only: str | None = None

    def __str__(self) -> str:
        return f"what {self.server} runs today"

    def files(self, device: str = ANY_DEVICE) -> list[TunedFile]:
        files = self._all_files(device)
        chosen = [each for each in files if (self.only or "") in f"{each.op} {each.file}"]
        if files and not chosen:
            raise InputError(f"--only {self.only} matches none of {len(files)} files; see --list")
        return chosen

    def files_to_tune(self, device: str) -> list[TunedFile]:
        files = self.files(device)
        # vLLM drops the rest of an H200's name.
        here = {re.sub(r"[\s/]+", "_", device), *re.findall("NVIDIA_H200", device)}
        for each in files if isinstance(self.source, list) else ():
            if device_in(each.file) not in here:
                raise InputError(f"the log's GPU is {device_in(each.file)}, and this is {device}")
        return files

    def require_sizes(self) -> None:
        if isinstance(self.source, list) and any(
            f.E and not (f.K and f.topk) for f in self.files()
        ):
            raise InputError("a log gives no MoE's hidden size or topk; add --hidden and --topk")

    def _all_files(self, device: str) -> list[TunedFile]:
        if isinstance(self.source, list):
            return self.source
        dtype = self.source.model.config.get("dtype")
        activations = dtype if dtype in ("float16", "float32") else "bfloat16"
        files = SERVERS[self.server](replace(self.source, device=device))
        return merged(structs.replace(each, activations=activations) for each in files)


def config_in(source: Path) -> Path:
    """A model's folder stands for its config."""
    return source / "config.json" if source.is_dir() else source


def missed_in_log(path: Path, hidden: int | None = None, topk: int | None = None) -> Wanted | None:
    """The files for lack of which vLLM or SGLang used a default config, if there are any."""
    files, server = dict[TunedFile, None](), ""
    for piece in log_pieces(path, _MARKERS):
        for line in _MISS.findall(piece):
            for file in files_named_in(line):
                files[structs.replace(file, K=hidden, topk=topk) if file.E else file] = None
                server = server_of(line)
    return Wanted(server, merged(files)) if files else None


def wanted_for_model(path: Path, server: str, tp: int, is_expert_parallel: bool) -> Wanted:
    if server not in SERVERS:
        raise InputError(unknown("server", server, SERVERS))
    if (config := read_model(path)) is None:
        raise InputError(
            f"{path} is no model's config.json, and no log with a line that says "
            "'Using default ... config'"
        )
    model = Model(config, tp)
    if is_expert_parallel and not model.sparse_layers:
        raise InputError(f"--ep is for a mixture of experts, and {path} has none")
    return Wanted(server, Deployment(model, Quantisation(config), is_expert_parallel, ANY_DEVICE))
