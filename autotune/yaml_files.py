"""Reading YAML, and JSON through it, within limits and with the line of every fault.

Numbers in YAML as a person means them.

PyYAML follows YAML 1.1, where `032` is 26, `1:30` is 90, `1e-5` is text and `[1,024]` is [1, 20].
"""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import yaml

from autotune.errors import InputError

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader

_INT, _FLOAT, _UNCLEAR = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float", "!unclear"
_ALSO_NUMBERS = {
    _INT: r"[-+]?0[\d_]+$",
    _FLOAT: r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$",
    _UNCLEAR: r"\d+(,\d+)+(\.\d+)?$|\d{1,3}([ '.]\d{3})+$",
}


class Loader(SafeLoader):
    pass


class Dumper(yaml.SafeDumper):
    """It quotes the text that `Loader` would take for a number."""


def _whole(loader: Loader, node: yaml.ScalarNode) -> int | str:
    if re.fullmatch(r"[-+]?[\d_]+", node.value):
        return int(node.value.replace("_", ""))
    return str(node.value) if ":" in node.value else loader.construct_yaml_int(node)


def _unclear(loader: Loader, node: yaml.ScalarNode) -> NoReturn:
    raise InputError(
        f"line {node.start_mark.line + 1}: {node.value} is ambiguous; write a number as plain "
        "digits, several in brackets, and text in quotes"
    )


for _tag, _pattern in _ALSO_NUMBERS.items():
    for _side in (Loader, Dumper):
        _side.add_implicit_resolver(_tag, re.compile(_pattern), list("-+.0123456789"))
Loader.add_constructor(_INT, _whole)
Loader.add_constructor(_UNCLEAR, _unclear)


def refuse_cut_numbers(node: yaml.CollectionNode) -> None:
    """Within brackets, the comma of 4,096 ends a value."""
    if not node.flow_style:
        return
    if isinstance(node, yaml.MappingNode):  # What is cut off becomes a key with no value.
        cut = [key for key, value in node.value if value.value == "" and _is_digits(key, 3)]
    else:
        pairs = list(itertools.pairwise(node.value))
        gaps = [right.start_mark.index - left.end_mark.index for left, right in pairs]
        # [64,128] is two numbers, but not in a list whose other commas have a space.
        is_spaced = max(gaps, default=0) > 1 and len({n.start_mark.line for n in node.value}) == 1
        cut = [
            right
            for (left, right), gap in zip(pairs, gaps, strict=True)
            if gap == 1 and _is_digits(left, 1) and _is_digits(right, 3)
            if is_spaced or (right.value[0] == "0" and left.value[0] != "0")
        ]
    if cut:
        raise InputError(
            f"line {cut[0].start_mark.line + 1}: a comma cuts off {cut[0].value}; write plain "
            "digits, with a space after each comma"
        )


def _is_digits(node: yaml.Node, least: int) -> bool:
    is_plain = isinstance(node, yaml.ScalarNode) and not node.style
    return is_plain and least <= len(node.value) <= 3 and node.value.isdecimal()


MAX_VALUES = 500_000
MAX_DEPTH = 32

_SURROGATES = re.compile(r"(?i)(?<!\\)\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}")
"""How JSON escapes an emoji, which is the one thing in it that YAML refuses."""
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
"""For files that tools write, with YAML's own rules for numbers."""


@contextmanager
def errors_located(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one line that names it."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "nesting depth" in str(error.problem):  # The scanner reads ahead, and has its own limit.
            raise InputError(f"{path}{line}: nested more than {MAX_DEPTH} deep") from None
        if (begun := error.context_mark) and f", line {begun.line + 1}" != line:
            raise InputError(
                f"{path}{line}: {error.problem}, since line {begun.line + 1}"
            ) from None
        raise InputError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}{',' if cause.startswith('line ') else ':'} {cause}") from None


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def compose(text: str, max_values: int = MAX_VALUES) -> yaml.Node | None:
    """A document's tree, in which scalars are still the text that was typed."""
    text = text.expandtabs(2)  # YAML forbids the tabs that editors insert.
    text = _SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    root = _LimitedLoader(text, max_values).get_single_node()
    _check(root, max_values)
    return root


class _LimitedLoader(Loader):
    """It checks the limits at each node, since composing recurses, in C."""

    def __init__(self, text: str, max_values: int) -> None:
        super().__init__(text)
        self._max_values, self._count, self._depth = max_values, 0, -1
        self.resolve = lru_cache(maxsize=2**12)(self.resolve)  # type: ignore[method-assign]

    def descend_resolver(self, current_node: object, current_index: object) -> None:
        self._depth += 1
        self._count += not (isinstance(current_node, yaml.MappingNode) and current_index is None)
        _require_within(self._depth, self._count, self._max_values)

    def ascend_resolver(self) -> None:
        self._depth -= 1


def construct(root: yaml.Node | None) -> Any:
    return root and Loader("").construct_document(root)


def _check(root: yaml.Node | None, max_values: int) -> None:
    """Refuse repeated keys, which YAML silently drops, and aliases that expand without end."""
    pending, count = [(root, 0)], 0
    while pending:
        (node, depth), count = pending.pop(), count + 1
        _require_within(depth, count, max_values)
        if isinstance(node, yaml.SequenceNode):
            refuse_cut_numbers(node)
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            refuse_cut_numbers(node)
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise InputError(f"line {line_of(key)}: a key must be a name")
                if key.value in seen:
                    raise InputError(f"line {line_of(key)}: {key.value} is given twice")
                seen.add(key.value)
                pending.append((value, depth + 1))


def _require_within(depth: int, count: int, max_values: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"nested more than {MAX_DEPTH} deep")
    if count > max_values:
        raise InputError(f"more than {max_values:,} values")
