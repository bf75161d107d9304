"""From a model's config or a server's log to the tuned files that the server would read."""

import re
from pathlib import Path

from autotune.errors import InputError, unknown
from autotune.files.text import open_text, uncoloured
from autotune.inputs.lists import read_model
from autotune.inputs.models.model import Model
from autotune.inputs.models.quantisation import Quantisation
from autotune.servers import aiter, sglang, vllm
from autotune.servers.file_names import files_named_in
from autotune.servers.tuned_files import ANY_DEVICE, Deployment, TunedFile, merged

SERVERS = {"vllm": vllm.tuned_files, "sglang": sglang.tuned_files, "aiter": aiter.tuned_files}

_MISS = re.compile(r"Using\sdefault")
_LONGEST_LINE = 2**14


def missed_in_log(path: Path) -> list[TunedFile]:
    """The files for lack of which vLLM or SGLang used a default config."""
    with open_text(path) as file:
        lines = iter(lambda: file.readline(_LONGEST_LINE), "")
        misses = (uncoloured(line) for line in lines if _MISS.search(line))
        return merged(each for line in misses for each in files_named_in(line))


def wanted_for_model(
    path: Path, server: str, tp: int, is_expert_parallel: bool, device: str | None
) -> list[TunedFile]:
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
    named = ANY_DEVICE if device is None else device
    served = Deployment(model, Quantisation(config), is_expert_parallel, named)
    return merged(SERVERS[server](served))
