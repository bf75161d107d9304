"""The servers that are known, and the files that one of them needs for a model.

The files come from the model's config, or from the lines of a server's log that name missing ones.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec import structs

from autotune.errors import InputError, unknown_name, warn
from autotune.inputs.lists import read_model
from autotune.inputs.misses import BLOCK_FP8, FILE_NAME, Miss, name_left_out, read_misses
from autotune.inputs.models import Model
from autotune.servers.aiter import Aiter, gemm_file
from autotune.servers.server import ANY_DEVICE, Server, TunedFile
from autotune.servers.vllm_sglang import Sglang, Vllm, file_named

SERVERS: dict[str, Server] = {server.package: server for server in (Vllm(), Sglang(), Aiter())}


@dataclass(frozen=True)
class WantedFiles:
    """The files that a server needs, which get their names once the GPU is known."""

    server: str
    named_for: Callable[[str], Iterable[TunedFile]]
    activations: str = "bfloat16"
    only: str | None = None

    def __str__(self) -> str:
        return f"what {self.server} runs today"

    def files(self, device: str = ANY_DEVICE, arch: str | None = None) -> list[TunedFile]:
        """Projections of one shape share a file."""
        by_name: dict[str, TunedFile] = {}
        for file in self.named_for(device):
            first = by_name.get(file.file, file)
            names = tuple(dict.fromkeys(first.projections + file.projections))
            gpu = arch or (name["device"] if (name := FILE_NAME.match(file.file)) else device)
            read, reason = SERVERS[self.server].caveat(file, gpu) or ("yes", None)
            dtype = "float32" if file.dtype == "float32" else self.activations
            by_name[file.file] = structs.replace(
                first, projections=names, activations=dtype, read=read, reason=reason
            )
        only = self.only or ""
        chosen = [file for file in by_name.values() if only in f"{file.op} {file.file}"]
        if by_name and not chosen:
            raise InputError(f"--only {only} matches none of {len(by_name)} files; see --list")
        return chosen

    def files_to_tune(self, device: str, arch: str) -> Iterator[TunedFile]:
        """Pass over what is not read, unless `only` chose it. Refuse a log from another GPU."""
        # vLLM drops the rest of an H200's name.
        here = {re.sub(r"[\s/]+", "_", device), *re.findall("NVIDIA_H200", device)}
        for file in self.files(device, arch):
            if file.E and not (file.K and file.topk):
                raise InputError("a log lacks some sizes of experts; add --hidden and --topk")
            if (name := FILE_NAME.match(file.file)) and name["device"] not in here:
                raise InputError(f"the log's GPU is {name['device']}, and this is {device}")
            if file.read == "no" and not self.only:
                warn(f"files are left out, unless --only chooses them: {file.reason}")
                continue
            if file.reason:
                warn(file.reason)
            yield file


def config_in(source: Path) -> Path:
    """A model's folder stands for its config."""
    return source / "config.json" if source.is_dir() else source


def wanted_for_model(path: Path, server: str, tp: int, is_expert_parallel: bool) -> WantedFiles:
    if server not in SERVERS:
        raise InputError(unknown_name("server", server, SERVERS))
    if (config := read_model(path)) is None:
        raise InputError(
            f"{path} is no model's config.json, and no log with a line that says "
            "'Using default ... config' or 'not found tuned config'"
        )
    model = Model(config, tp, is_expert_parallel)
    if is_expert_parallel and not model.experts:
        raise InputError(f"--ep is for a mixture of experts, and {path} has none")
    return WantedFiles(server, partial(SERVERS[server].files, model), model.dtype)


def missed_in_log(
    path: Path, server: str | None, hidden: int | None, topk: int | None
) -> WantedFiles | None:
    """Return the files for lack of which a server used a default config, if it logged any."""
    if not (misses := read_misses(path)):
        return None

    def file_for(miss: Miss, device: str = ANY_DEVICE) -> TunedFile | None:
        if miss.kernel.endswith("a8w8_blockscale_tuned_gemm.csv"):
            N, K = (int(dict(miss.fields)[size]) for size in "nk")
            return gemm_file("block_fp8", N, K, device, block_shape=(128, 128))
        file = file_named(miss.file, miss.server) if miss.kernel in ("MoE", BLOCK_FP8) else None
        return structs.replace(file, K=hidden, topk=topk) if file and file.E else file

    tunable = [miss for miss in misses if file_for(miss)]
    # SGLang copied some of vLLM's lines, so any line of its own decides.
    logged = {miss.server for miss in tunable or misses}
    server = server if server in logged else min(logged, key=["sglang", "vllm", "aiter"].index)
    ours = [miss for miss in tunable if (miss.server == "aiter") == (server == "aiter")]
    others = sorted({*misses} - {*ours})
    name_left_out(path, others, f"no file for {server} tunes them; `autotune race` takes GEMMs")
    return WantedFiles(server, lambda device: filter(None, (file_for(m, device) for m in ours)))
