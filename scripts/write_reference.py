"""Rewrite the generated parts of docs/reference.md. Run it as `python -m scripts.write_reference`.

Each part lies between `<!-- generated:NAME -->` and `<!-- end -->`. The rest of the page is kept.
"""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from autotune import settings
from autotune.cli.main import build_app
from autotune.runtime.decorator import autotune

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

# The source gives the variables' names and numeric defaults. A new one needs a line here.
VARIABLES = {
    "AUTOTUNE_CACHE_DIR": "The store. By default `autotune` in `$XDG_CACHE_HOME` or `~/.cache`.",
    "AUTOTUNE_TABLE": "A table to read winners from.",
    "AUTOTUNE_RETUNE": "With 1, each key is tuned again, once, and failed configs are retried.",
    "AUTOTUNE_FROZEN": "With 1, nothing is tuned.",
    "AUTOTUNE_WORKERS": "Compiles at once. By default the CPUs, shared among the ranks that "
    f"`LOCAL_WORLD_SIZE` counts, and at most {settings.MOST_WORKERS}.",
    "AUTOTUNE_COMPILE_SECONDS": "The time limit of one compile.",
    "AUTOTUNE_COMPILE_GB": "The memory limit of one compile.",
    "AUTOTUNE_LAUNCH_SECONDS": "The time limit of one isolated launch.",
    "AUTOTUNE_SHAPE_SECONDS": "The time limit of one shape, with several GPUs.",
    "TRITON_PRINT_AUTOTUNING": "With 1, each search prints its winner.",
    "TRITON_INTERPRET": "With 1, kernels run on the CPU. Those winners never serve a GPU.",
}


def describe_decorator() -> Iterator[str]:
    parameters = inspect.signature(autotune).parameters.values()
    signature = ", ".join(f"{parameter.name}={parameter.default!r}" for parameter in parameters)
    summary, _, arguments = inspect.cleandoc(autotune.__doc__ or "").partition("\nArgs:\n")
    yield f"`@autotune({signature})`\n"
    yield summary
    for name, text in re.findall(r"(?m)^    (\w+): (.*(?:\n        .*)*)", arguments):
        yield f"- `{name}`: {_one_line(text)}"


def describe_variables() -> Iterator[str]:
    read = re.findall(r'"((?:AUTOTUNE|TRITON)_\w+)"(?:, (\d+)\))?', inspect.getsource(settings))
    for name, default in sorted(dict(read).items()):
        if name not in (settings.USAGE_LOG, settings.ALL, settings.KNOBS):  # Commands set these.
            yield f"- `{name}`: {VARIABLES[name]}" + (f" By default {default}." if default else "")


def describe_commands() -> Iterator[str]:
    """List each command. A flag that several describe alike is described once, at the end."""
    commands = dict(_leaves("autotune", typer.main.get_command(build_app(""))))
    counts = Counter(_flag(option) for leaf in commands.values() for option in _options(leaf))
    shared: dict[str, str] = {}
    for (names, text), count in counts.most_common():
        if count > 1:
            shared.setdefault(names, text)

    for name, command in commands.items():
        flags = [_flag(option) for option in _options(command)]
        common = [names for names, text in flags if shared.get(names) == text]
        also = f" Shared flags: `{' '.join(common)}`." if common else ""
        yield f"**`{_usage(name, command)}`** {_one_line(command.help)}{also}\n"
        if own := [f"- `{names}`: {text}" for names, text in flags if names not in common]:
            yield "\n".join(own) + "\n"
    yield "### Shared flags\n"
    yield from (f"- `{names}`: {text}" for names, text in sorted(shared.items()))


def _leaves(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name.removeprefix("autotune "), command
    for word, child in getattr(command, "commands", {}).items():
        yield from _leaves(f"{name} {word}", child)


def _is_option(parameter: Any) -> bool:
    return bool(parameter.opts[0].startswith("-"))


def _options(command: Any) -> list[Any]:
    return [option for option in filter(_is_option, command.params) if option.opts != ["--json"]]


def _flag(option: Any) -> tuple[str, str]:
    """Return an option's names, and its help with any default."""
    text = _one_line(option.help or "")
    if option.default == sys.executable:
        text += " By default this one."
    elif option.default is not None and not isinstance(option.default, bool):
        text += f" By default {str(option.default).removesuffix('.0')}."
    return "/".join([*option.opts, *option.secondary_opts]), text


def _usage(name: str, command: Any) -> str:
    arguments, required = [], []
    for parameter in command.params:
        value = parameter.metavar or parameter.name.upper()
        if not _is_option(parameter):
            arguments.append(value if parameter.required or parameter.metavar else f"[{value}]")
        elif parameter.required:
            required.append(f"{parameter.opts[0]} {value}")
    return " ".join([name, *arguments, *required])


def _one_line(text: str) -> str:
    return " ".join(text.split())


def refreshed(page: str) -> str:
    """Return the page with each generated part as the source now gives it."""
    parts = {
        "decorator": describe_decorator,
        "commands": describe_commands,
        "variables": describe_variables,
    }
    for name, describe in parts.items():
        marker = f"<!-- generated:{name} -->\n"
        before, rest = page.split(marker)
        after = rest[rest.index("<!-- end -->") :]
        page = "\n".join([before + marker, *describe(), "", after])
    return page


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
