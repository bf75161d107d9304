"""Reading the YAML that people write, and JSON through it, with the line of every fault.

`compose` parses text into a tree of nodes, within limits on size and depth, and `construct` turns
that tree into values. Numbers are read as a person means them. PyYAML alone follows YAML 1.1, where
`032` is 26, `1:30` is 90, `1e-5` is text and `[1,024]` is [1, 20].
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

MAX_VALUES = 500_000
MAX_DEPTH = 32
TOOL_FILE_LOADER = SafeLoader
"""The loader for files that tools write, with YAML's own rules for numbers."""

_JSON_SURROGATES = re.compile(r"(?i)(?<!\\)\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}")


def compose(text: str, max_values: int = MAX_VALUES) -> yaml.Node | None:
    """Return a document's tree, in which scalars are still the text that was typed."""
    text = text.expandtabs(2)  # YAML forbids the tabs that editors insert.
    # The way that JSON escapes an emoji is the one thing in JSON that YAML refuses.
    text = _JSON_SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    root = _Loader(text, max_values).get_single_node()
    pending, count = [(root, 0)], 0
    while pending:  # The limits are checked again, because aliases can expand without end.
        (node, depth), count = pending.pop(), count + 1
        _require_within_limits(depth, count, max_values)
        if isinstance(node, yaml.CollectionNode):
            _refuse_cut_numbers(node)
            pending += [(child, depth + 1) for child in _children(node)]
    return root


def construct(root: yaml.Node | None) -> Any:
    return root and _Loader("", MAX_VALUES).construct_document(root)


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


@contextmanager
def errors_located(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one line that names it."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = str(error.problem)
        if "nesting depth" in cause:  # The scanner reads ahead, and has its own limit.
            cause = f"nested more than {MAX_DEPTH} deep"
        elif (begun := error.context_mark) and f", line {begun.line + 1}" != line:
            cause += f", since line {begun.line + 1}"
        raise InputError(f"{path}{line}: {cause}") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}{',' if cause.startswith('line ') else ':'} {cause}") from None


class Dumper(yaml.SafeDumper):
    """Quotes any text that `construct` would take for a number."""


class _Loader(SafeLoader):
    """Checks the limits at each node, since composing recurses in C and could overflow."""

    def __init__(self, text: str, max_values: int) -> None:
        super().__init__(text)
        self._max_values, self._count, self._depth = max_values, 0, -1
        self.resolve = lru_cache(maxsize=2**12)(self.resolve)  # type: ignore[method-assign]

    def descend_resolver(self, current_node: object, current_index: object) -> None:
        is_key = isinstance(current_node, yaml.MappingNode) and current_index is None
        self._depth += 1
        self._count += 0 if is_key else 1
        _require_within_limits(self._depth, self._count, self._max_values)

    def ascend_resolver(self) -> None:
        self._depth -= 1

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        if re.fullmatch(r"[-+]?[\d_]+", node.value):
            return int(node.value.replace("_", ""))
        return str(node.value) if ":" in node.value else self.construct_yaml_int(node)

    def refuse_unclear_number(self, node: yaml.ScalarNode) -> NoReturn:
        raise InputError(
            f"line {line_of(node)}: {node.value} is ambiguous; write a number as plain digits, "
            "several in brackets, and text in quotes"
        )


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Loader.add_constructor("!unclear", _Loader.refuse_unclear_number)
for _tag, _pattern in (
    ("tag:yaml.org,2002:int", r"[-+]?0[\d_]+$"),
    ("tag:yaml.org,2002:float", r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"),
    ("!unclear", r"\d+(,\d+)+(\.\d+)?$|\d{1,3}([ '.]\d{3})+$"),
):
    for _side in (_Loader, Dumper):
        _side.add_implicit_resolver(_tag, re.compile(_pattern), list("-+.0123456789"))


def _require_within_limits(depth: int, count: int, max_values: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"nested more than {MAX_DEPTH} deep")
    if count > max_values:
        raise InputError(f"more than {max_values:,} values")


def _children(node: yaml.CollectionNode) -> list[yaml.Node]:
    """Return a collection's values. A repeated key, which YAML would drop, is refused."""
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    values = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"line {line_of(key)}: a key must be a name")
        if key.value in values:
            raise InputError(f"line {line_of(key)}: {key.value} is given twice")
        values[key.value] = value
    return list(values.values())


def _refuse_cut_numbers(node: yaml.CollectionNode) -> None:
    """Within brackets, the comma of 4,096 ends a value, which would silently give 4."""
    if not node.flow_style:
        return
    if isinstance(node, yaml.MappingNode):  # What is cut off becomes a key with no value.
        cut = [key for key, value in node.value if value.value == "" and _is_digit_group(key, 3)]
    else:
        pairs = list(itertools.pairwise(node.value))
        gaps = [right.start_mark.index - left.end_mark.index for left, right in pairs]
        # [64,128] is two numbers, but not in a list whose other commas have a space.
        is_spaced = max(gaps, default=0) > 1 and len(set(map(line_of, node.value))) == 1
        cut = [
            right
            for (left, right), gap in zip(pairs, gaps, strict=True)
            if gap == 1 and _is_digit_group(left, 1) and _is_digit_group(right, 3)
            if is_spaced or (right.value[0] == "0" and left.value[0] != "0")
        ]
    if cut:
        raise InputError(
            f"line {line_of(cut[0])}: a comma cuts off {cut[0].value}; write plain digits, with a "
            "space after each comma"
        )


def _is_digit_group(node: yaml.Node, least_digits: int) -> bool:
    is_plain = isinstance(node, yaml.ScalarNode) and not node.style
    return is_plain and least_digits <= len(node.value) <= 3 and node.value.isdecimal()
