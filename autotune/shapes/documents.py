"""Shapes in YAML or JSON: lists of them, groups that share fields, or a model's config."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from autotune.errors import InputError
from autotune.nested import compose, faults_located, line_of
from autotune.shapes.entry import Entry, entry_of, field_name, typed_pairs
from autotune.shapes.models import Serving, is_model, model_entries

Fields = dict[str, str]

_NULL = "tag:yaml.org,2002:null"
_LISTS = ("shapes", "gemms", "problems")


def document_entries(path: Path, text: str, serving: Serving) -> Iterator[Entry]:
    if re.match(r"\s*\{.*\} *\n\s*\{", text):  # JSON Lines.
        text = re.sub(r"(?m)^ *\{", "- {", text)
    with faults_located(path):
        root = compose(text)
    if isinstance(root, yaml.MappingNode) and is_model(key.value for key, _ in root.value):
        yield from model_entries(path, text, serving)
    elif root is not None:
        yield from _Walk(path).entries(root, {})


class _Walk:
    def __init__(self, path: Path) -> None:
        self._path = path

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path}, line {line_of(node)}"

    def entries(self, node: yaml.Node, shared: Fields) -> Iterator[Entry]:
        if isinstance(node, yaml.MappingNode):
            yield from self._mapping(node, shared)
        elif isinstance(node, yaml.ScalarNode):
            if node.tag != _NULL:
                yield self._entry(node, shared, typed_pairs(node.value, self._where(node)))
        elif _is_numbers(node):
            sizes = [item.value for item in node.value]
            if len(sizes) != 3 or any(size.startswith("0") for size in sizes):
                raise InputError(f"{self._where(node)}: [{', '.join(sizes)[:60]}] is not [M, N, K]")
            yield self._entry(node, shared, list(zip("MNK", sizes, strict=True)))
        else:
            for item in node.value:
                yield from self.entries(item, shared)

    def _mapping(self, node: yaml.MappingNode, shared: Fields) -> Iterator[Entry]:
        """A shape's own fields, or else named groups beside the fields that they share."""
        with faults_located(self._path):
            yaml.constructor.SafeConstructor().flatten_mapping(node)
        values = {key.value: value for key, value in node.value}
        if stray := next(
            (name for name in values if name.isdigit() and _is_blank(values[name])), 0
        ):
            raise InputError(f"{self._where(node)}: a comma cuts off {stray}; write plain digits")
        has_sizes = any(
            field_name(name) in ("M", "N", "K") or _is_size(name, value)
            for name, value in values.items()
        )
        groups = {
            name: value for name, value in values.items() if _is_group(name, value, has_sizes)
        }
        own = [
            (name, _text(value))
            for name, value in values.items()
            if name not in groups and isinstance(value, yaml.ScalarNode)
        ]
        swept = {
            name: value
            for name, value in values.items()
            if name not in groups and not isinstance(value, yaml.ScalarNode)
        }
        if len(swept) > 1:
            raise InputError(
                f"{self._where(node)}: {' and '.join(swept)} are lists, which could be paired or "
                "crossed; give a list for one size only"
            )
        for step in [
            [(name, item.value)] for name, each in swept.items() for item in each.value
        ] or [[]]:
            entry = self._entry(node, shared, own + step)
            if not groups:
                yield entry
            for name, group in groups.items():
                label = "" if field_name(name).lower() in (*_LISTS, "shape") else name
                outer = entry.fields.get("name", "")
                yield from self.entries(group, entry.fields | {"name": f"{outer} {label}".strip()})

    def _entry(self, node: yaml.Node, shared: Fields, pairs: list[tuple[str, str]]) -> Entry:
        entry = entry_of(self._where(node), pairs)
        return Entry(entry.where, shared | entry.fields)


def _is_group(name: str, value: yaml.Node, has_sizes: bool) -> bool:
    """Whether a field holds shapes, rather than one size, or the values that a size takes."""
    if isinstance(value, yaml.ScalarNode):
        is_typed = re.fullmatch(r"\d[\d,.]*(?: *\D *\d[\d,.]*){2}|\w+ *=.*", value.value)
        is_typed = is_typed and re.search("[xX*=\N{MULTIPLICATION SIGN}]", value.value)
        return bool(is_typed) and field_name(name) not in ("name", "shape")
    return not (_is_numbers(value) and has_sizes and field_name(name) != "shape")


def _is_size(name: str, value: yaml.Node) -> bool:
    return _text(value).isdigit() and field_name(name) not in ("name", "count", "bias")


def _is_numbers(node: yaml.Node) -> bool:
    items = node.value if isinstance(node, yaml.SequenceNode) else []
    return bool(items) and all(re.fullmatch(r"[-\d,. _]+", _text(item)) for item in items)


def _is_blank(node: yaml.Node) -> bool:
    return bool(node.tag == _NULL)


def _text(node: yaml.Node) -> str:
    return node.value if isinstance(node, yaml.ScalarNode) and not _is_blank(node) else ""
