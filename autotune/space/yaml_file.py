"""A space's YAML file: read to the arguments of `Space` and `Regime`, or written."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import InputError, unknown, warn
from autotune.files.text import read_text
from autotune.files.yaml_nodes import compose, construct, errors_located
from autotune.files.yaml_numbers import Dumper
from autotune.space.product_domain import ProductDomain
from autotune.space.rules import LAUNCH_RULES, Rule
from autotune.space.starts import read_starts
from autotune.space.values import decode, encode

MAX_BYTES = 2**20
MAX_VALUES = 100_000

_FIELDS = ("axes", "constraints", "prefer", "rounds", "start")


def read_space(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The space's own fields, and each regime's by name."""
    text = read_text(path, MAX_BYTES)
    with errors_located(path):
        document = construct(compose(text, MAX_VALUES))
        fields = _section("a space", document, (*_FIELDS, "regimes", "starts"))
        regimes = fields.pop("regimes", {})
        if not isinstance(regimes, dict):
            raise InputError("regimes must be a mapping of names to regimes")
        regimes = {
            str(name): _section(f"regime {name!r}", regime, (*_FIELDS, "when"))
            for name, regime in regimes.items()
        }
    if isinstance(starts := fields.get("starts"), str):
        sections = [each.get("axes") for each in (fields, *regimes.values())]
        axes = {axis for each in sections if isinstance(each, dict) for axis in each}
        fields["starts"] = read_starts(path.parent / starts, axes)
    return fields, regimes


def space_text(domain: ProductDomain, narrowed: Mapping[str, Sequence[Any]]) -> str:
    """The space that one call saw, with the `narrowed` axes in place of its own."""
    axes = {axis: encode(list(values)) for axis, values in {**domain.axes, **narrowed}.items()}
    for axis, values in axes.items():
        try:
            decode(values)
        except InputError:
            raise InputError(f"the values of {axis} cannot be written as YAML") from None
    fields = {
        "axes": axes,
        "constraints": _expressions(domain.constraints),
        "prefer": _expressions(domain.preferences),
        "rounds": {n: [a for a in group if a in axes] for n, group in domain.given_rounds.items()},
        "start": domain.start.data,
    }
    return _dumped({name: field for name, field in fields.items() if field})


def is_space_text(text: str) -> bool:
    """Whether `space_text` made it: it starts every axis, and has no layout of a person's."""
    with suppress(yaml.YAMLError, LookupError, TypeError, ValueError):
        fields = construct(compose(text, MAX_VALUES))
        return {*fields["start"]} == {*fields["axes"]} and _dumped(fields) == text
    return False


def _dumped(fields: Mapping[str, Any]) -> str:
    return yaml.dump(fields, Dumper=Dumper, default_flow_style=None, sort_keys=False)


def _expressions(rules: Sequence[Rule]) -> dict[str, str]:
    for rule in rules:
        if rule.text is None:
            warn(f"rule {rule.name!r} is a Python function, so it is left out of the YAML")
    return {rule.name: rule.text for rule in rules if rule.text and rule not in LAUNCH_RULES}


def _section(what: str, data: Any, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise InputError(f"{what} must be a mapping with fields such as 'axes'")
    for field in data:
        if field not in known:
            raise InputError(unknown("field", field, known))
    fields = {field: value for field, value in data.items() if value is not None}
    if isinstance(fields.get("when"), bool):
        fields["when"] = str(fields["when"])
    if isinstance(fields.get("axes"), dict):
        fields["axes"] = {axis: _axis(axis, values) for axis, values in fields["axes"].items()}
    if isinstance(fields.get("start"), dict):
        fields["start"] = {axis: decode(value) for axis, value in fields["start"].items()}
    return fields


def _axis(axis: str, values: Any) -> tuple[Any, ...]:
    if values is None:
        return ()
    if isinstance(values, str) and "," in values:
        raise InputError(f"put the values of {axis} in brackets: [{values}]")
    return tuple(map(decode, values if isinstance(values, list) else [values]))
