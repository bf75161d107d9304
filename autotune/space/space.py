"""`Space` and `Regime`, which a kernel's author declares in Python or in a YAML file.

`Space.bind` gives the domain for one call. `Starts` says where a search of that domain begins.
"""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from autotune.errors import InputError, closest_name, errors_at, unknown_name, warn
from autotune.files import read_text
from autotune.space.domain import ProductDomain, Rounds, named_rounds
from autotune.space.rules import (
    LAUNCH_RULES,
    Condition,
    Conditions,
    Rule,
    required_parameters,
    rules_from,
)
from autotune.space.values import (
    Data,
    Point,
    decode,
    distance,
    distinct,
    encode,
    is_number,
    show,
    text_of,
)
from autotune.tables import TextTable, parse_value
from autotune.targets import FACTS, KNOBS, Target, target_named
from autotune.yaml_files import Dumper, compose, construct, errors_located

if TYPE_CHECKING:
    import triton

MAX_SPACE_BYTES = 2**20
MAX_CELLS = 1_000_000
MAX_VALUES = 100_000
"""Limits on a space's YAML file and on its CSV file of starts."""

_FIELDS = ("axes", "constraints", "prefer", "rounds", "start")

Row = Mapping[str, Any]
Axes = Mapping[str, Sequence[Any]]
Propose = Callable[..., Iterable[Row]]

_KNOB_DEFAULTS = {
    "num_warps": 4,
    "num_ctas": 1,
    "maxnreg": None,
    "waves_per_eu": 0,
    "matrix_instr_nonkdim": 0,
    "kpack": 1,
}


class Regime:
    """The candidates for one kind of call, such as decode.

    Its axes, rounds and start values replace the space's of the same name, and its rules add to
    the space's. The first regime whose `when` holds serves a call.
    """

    def __init__(
        self,
        name: str,
        when: Condition = "True",
        axes: Mapping[str, Iterable[Any]] | None = None,
        *,
        constraints: Conditions = (),
        prefer: Conditions = (),
        rounds: Rounds = (),
        start: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.when = Rule(when)
        self.axes = {axis: _values(axis, given) for axis, given in _mapping("axes", axes).items()}
        self.constraints = rules_from(constraints)
        self.prefer = rules_from(prefer)
        self.rounds = named_rounds(rounds)
        self.start = _mapping("start", start)


class Space:
    """The configs that a kernel may be tuned over, on any target.

    Args:
        axes: The values of each kernel parameter or compiler knob.
        constraints: Rules that every config keeps. They read axes, the call's arguments and the
            target's facts. In a mapping, the keys are the reasons shown for dropped configs.
        prefer: Rules of thumb. Configs that break them are tried last, never dropped.
        rounds: Groups of axes to search first, one group at a time. After that, any axis may move.
        start: The config to beat. An axis that it leaves out starts in the middle.
        regimes: Variations on the space for different kinds of call.
        starts: Configs that won elsewhere, each with the arguments and target facts that it won
            for. The nearest that a call allows replaces `start`, and the next are tried first.
        propose: Takes the call's arguments and the target's facts by name, and gives the configs
            that it expects to win, the likeliest first. They come before `starts`.
    """

    def __init__(
        self,
        axes: Mapping[str, Iterable[Any]] | None = None,
        *,
        constraints: Conditions = (),
        prefer: Conditions = (),
        rounds: Rounds = (),
        start: Mapping[str, Any] | None = None,
        regimes: Iterable[Regime] = (),
        starts: Iterable[Row] = (),
        propose: Propose | None = None,
    ) -> None:
        self._base = Regime(
            "default", axes=axes, constraints=constraints, prefer=prefer, rounds=rounds, start=start
        )
        self.regimes = tuple(regimes)
        if not all(isinstance(regime, Regime) for regime in self.regimes):
            raise InputError("regimes must be a list of Regime")
        if len({regime.name for regime in self.regimes}) < len(self.regimes):
            raise InputError("two regimes have the same name")
        self._parts = (*self.regimes, self._base)
        self.axis_names = tuple(dict.fromkeys(axis for part in self._parts for axis in part.axes))
        if not self.axis_names:
            raise InputError("a space needs at least one axis")
        for part in self._parts:
            self._check_mentions(part)
        self._starts = Starts(starts, self.axis_names, propose)

    @classmethod
    def load(cls, path: str | os.PathLike[str], propose: Propose | None = None) -> "Space":
        """Read a space from a YAML file."""
        fields, regimes = read_space(Path(path))
        with errors_at(path):
            built = [Regime(name, **regime) for name, regime in regimes.items()]
            return cls(**fields, regimes=built, propose=propose)

    def _check_mentions(self, part: Regime) -> None:
        for axis in itertools.chain(part.start, *part.rounds.values()):
            if axis not in self.axis_names:
                raise InputError(unknown_name("axis", axis, self.axis_names))
        for axis, value in part.start.items():
            owners = self._parts if part is self._base else (part,)
            allowed = [(self._base.axes | owner.axes).get(axis, ()) for owner in owners]
            if not any(_among(value, values) for values in allowed):
                raise InputError(f"the start's {axis}={show(encode(value))} is not on that axis")
        if tuned := set(part.when.reads) & set(self.axis_names):
            raise InputError(f"regime {part.name!r} is chosen before {min(tuned)} has a value")

    def values_of(self, axis: str) -> list[Any]:
        """Return an axis's values in all regimes."""
        return [value for part in self._parts for value in part.axes.get(axis, ())]

    @property
    def rules(self) -> list[Rule]:
        by_part = ((part.when, *part.constraints, *part.prefer) for part in self._parts)
        return list(itertools.chain(*by_part))

    def check_names(self, arguments: Collection[str], tunable: Collection[str] | None) -> None:
        """Refuse misspelt names. `tunable` lists the possible axes, or is None to allow any."""
        for axis in self.axis_names:
            if tunable is not None and axis not in tunable:
                raise InputError(unknown_name("knob", axis, tunable))
        if tunable is None:
            self._check_knob_spelling()
        for rule in self.rules:
            rule.require([*self.axis_names, *arguments, *FACTS, *_KNOB_DEFAULTS, "num_stages"])
        self._starts.require([*arguments, *FACTS])

    def _check_knob_spelling(self) -> None:
        # With no kernel to ask, only a near miss is safe to refuse: NUM_WARPS may be a parameter.
        for axis in self.axis_names:
            if axis not in KNOBS and axis.islower() and closest_name(axis, KNOBS, cutoff=0.8):
                raise InputError(unknown_name("knob", axis, KNOBS))

    def bind(
        self, target: Target, arguments: Mapping[str, Any], declared: Collection[str] = ()
    ) -> ProductDomain:
        """Return one call's domain. A knob that the target lacks stays only if `declared`."""
        scope = {**target.facts, **arguments}
        regime = next(part for part in self._parts if part.when.holds(scope))
        if not (regime.axes or self._base.axes):
            raise InputError("no regime suits this call, and the space has no axes of its own")
        return self._product(regime, target, arguments, declared)

    def _product(
        self,
        regime: Regime,
        target: Target,
        arguments: Mapping[str, Any],
        declared: Collection[str] = (),
        skip_undecidable: bool = False,
    ) -> ProductDomain:
        parts = dict.fromkeys((self._base, regime))
        constraints = [*LAUNCH_RULES, *(rule for part in parts for rule in part.constraints)]
        axes = {
            axis: values
            for axis, values in (self._base.axes | regime.axes).items()
            if axis in declared or not target.lacks(axis)
        }
        defaults = _KNOB_DEFAULTS | {"num_stages": target.default_stages}
        scope = {**defaults, **target.facts, **arguments}
        start = [*defaults.items(), *self._base.start.items(), *regime.start.items()]
        # A rule about an axis that only other regimes have says nothing about this one.
        absent = set(self.axis_names) - axes.keys() - scope.keys()

        def applicable(rules: Iterable[Rule]) -> list[Rule]:
            if skip_undecidable:
                return [rule for rule in rules if set(rule.reads) <= axes.keys() | scope.keys()]
            return [rule for rule in rules if absent.isdisjoint(rule.reads)]

        return ProductDomain(
            axes,
            constraints=applicable(constraints),
            preferences=applicable(rule for part in parts for rule in part.prefer),
            scope=scope,
            rounds=self._base.rounds | regime.rounds,
            start={axis: value for axis, value in start if _among(value, axes.get(axis, ()))},
            starts=self._starts.nearest_first(scope),
            proposed=partial(self._starts.proposed, scope, axes),
            regime=regime.name if self.regimes else None,
        )

    def narrowed_text(self, target: Target, kept: Sequence[tuple[ProductDomain, Axes]]) -> str:
        """Write the space as YAML. Each regime has the values that any of its calls has `kept`."""
        regimes = {}
        for part in self._parts:
            calls = [call for call in kept if call[0].regime in (part.name, None)]
            if calls:
                domain, narrowed = calls[0]
                union = {axis: [v for _, own in calls for v in own[axis]] for axis in narrowed}
                regimes[part] = _fields(domain, union, domain.start)
            elif part.axes or self._base.axes:
                whole = self._product(part, target, {}, self.axis_names)
                regimes[part] = _fields(whole, {}, whole.declared_start)
            if part.when.text == "True":  # No call reaches the later ones.
                break
        if len(regimes) > 1 and all(part.when.text for part in regimes):
            named = {part.name: {"when": part.when.text} | regimes[part] for part in regimes}
            return _dumped({"regimes": named})
        probed = [part for part in regimes if any(d.regime in (part.name, None) for d, _ in kept)]
        if len(probed) > 1:
            raise InputError("YAML cannot hold a regime's Python `when`, so narrow one at a time")
        return _dumped(regimes[probed[0]])

    def configs(
        self, target: str | Target | None = None, /, **arguments: Any
    ) -> Sequence["triton.Config"]:
        """Every allowed config, for plain `triton.autotune`: a list, or past 200,000 a sequence.

        The target defaults to the current GPU. Rules that need an argument which is not given
        are skipped, and the regimes that remain possible are joined.
        """
        from autotune.space.all_configs import all_configs

        self._check_knob_spelling()
        if target is None:  # By name, since this layer must not import `device`.
            target = import_module("autotune").current_target()
        target = target_named(target)
        scope = {**target.facts, **arguments}
        domains = []
        for regime in self._parts:
            if (holds := regime.when.decide(scope)) is not False:
                domains.append(self._product(regime, target, arguments, skip_undecidable=True))
            if holds:
                break
        return all_configs([domain for domain in domains if domain.axes], target)


def _mapping(what: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"{what} must be a mapping of names to values, not {given!r}")
    return dict(given or {})


def _values(axis: object, given: Any) -> tuple[Any, ...]:
    """Return an axis's distinct values. A lone value pins the axis."""
    if not isinstance(axis, str) or not axis.isidentifier():
        raise InputError(f"{axis!r} cannot name an axis")
    if isinstance(given, set | frozenset):
        given = sorted(
            given, key=lambda item: (0, item, "") if isinstance(item, int) else (1, 0, repr(item))
        )
    lone = isinstance(given, str) or not isinstance(given, Iterable)
    values = distinct([given] if lone else given)
    if not values:
        raise InputError(f"axis {axis} has no values")
    for value in map(encode, values):
        if axis in KNOBS and type(value) is not int and (axis, value) != ("maxnreg", None):
            raise InputError(f"{axis} takes whole numbers, not {value!r}")
    # numpy's integers are not Triton's.
    return tuple(item.item() if type(item).__module__ == "numpy" else item for item in values)


def _among(value: Any, values: Iterable[Any]) -> bool:
    return text_of(value) in map(text_of, values)


class Starts:
    """Where a search begins: at configs that won elsewhere, or that the space's author proposes.

    In each row, the axes make up a config. The other names are the arguments and the facts of the
    target for which that config won.
    """

    def __init__(self, rows: Iterable[Row], axes: Collection[str], propose: Propose | None) -> None:
        given = list(rows) if isinstance(rows, Iterable) else [rows]
        if not all(isinstance(row, Mapping) for row in given):
            raise InputError("starts must be a list of mappings of names to values")
        if not (propose is None or callable(propose)):
            raise InputError(f"propose must be a function, not {propose!r}")
        self._axes, self._propose = axes, propose
        self._reads = required_parameters(propose) if propose else ()
        self._rows = [
            (
                {name: encode(value) for name, value in row.items() if name in axes},
                {name: _plain(value) for name, value in row.items() if name not in axes},
            )
            for row in given
        ]
        self._names = list(dict.fromkeys(name for _, won_for in self._rows for name in won_for))

    def require(self, names: Collection[str]) -> None:
        """Refuse a name that is no axis and none of `names`."""
        for name in (*self._names, *self._reads):
            if name not in names:
                raise InputError(f"starts: {unknown_name('name', name, [*names, *self._axes])}")

    def proposed(self, scope: Mapping[str, Any], axes: Axes) -> Iterator[Data]:
        """Yield the author's proposals for a regime's axes, unless an argument is not known."""
        if self._propose is None or not scope.keys() >= {*self._reads}:
            return
        for config in self._propose(**{name: scope[name] for name in self._reads}):
            for name in config.keys() - {*self._axes}:
                raise InputError(f"propose: {unknown_name('axis', name, self._axes)}")
            if config.keys() <= axes.keys():
                yield Point(config).data

    def nearest_first(self, scope: Mapping[str, Any]) -> list[Data]:
        """List the configs that won for calls which differ from this one only in numbers."""
        here = {name: _plain(scope[name]) for name in self._names if name in scope}

        def suits(won_for: Mapping[str, Any]) -> bool:
            exact = (name for name in won_for if name in here and not is_number(won_for[name]))
            return all(won_for[name] == here[name] for name in exact)

        suitable = [row for row in self._rows if suits(row[1])]
        return [config for config, _ in sorted(suitable, key=lambda row: distance(row[1], here))]


def read_starts(path: Path, axes: set[str]) -> list[dict[str, Any]]:
    text = read_text(path, MAX_SPACE_BYTES)
    wanted = f"an axis of the space ({', '.join(sorted(axes))})"
    table = TextTable(path, text, lambda names: not axes.isdisjoint(names), wanted, MAX_CELLS)
    rows = {line: {name: cell for name, cell in cells.items() if cell} for line, cells in table}
    if not rows:
        raise InputError(f"{path} holds no configs")
    numeric = {name for row in rows.values() for name in row if row[name][0].isdigit()}
    for line, row in rows.items():
        for name, cell in row.items():
            # A spreadsheet may write 2880 as 2.880.
            is_unclear = parse_value(cell) == cell or re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell)
            if name in numeric and is_unclear:
                raise InputError(f"{path}, line {line}: {name} is {cell!r}, no plain number")
    return [{name: parse_value(cell) for name, cell in row.items()} for row in rows.values()]


def _plain(value: Any) -> float | str:
    """Turn all but numbers into text, since a file can give a dtype only as text."""
    return value if is_number(value) else str(value)


def read_space(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Read a YAML file to the arguments of `Space`, and those of each `Regime` by name."""
    text = read_text(path, MAX_SPACE_BYTES)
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
        declared = [section.get("axes") for section in (fields, *regimes.values())]
        axes = {axis for names in declared if isinstance(names, dict) for axis in names}
        fields["starts"] = read_starts(path.parent / starts, axes)
    return fields, regimes


def _fields(domain: ProductDomain, narrowed: Axes, start: Point) -> dict[str, Any]:
    """Give a domain's YAML fields, with only the `narrowed` values of the axes that it names."""
    axes = {
        axis: encode([value for value in values if _among(value, narrowed.get(axis, values))])
        for axis, values in domain.axes.items()
    }
    for axis, values in axes.items():
        try:
            decode(values)
        except InputError:
            raise InputError(f"the values of {axis} cannot be written as YAML") from None
    for rule in (*domain.constraints, *domain.preferences):
        if rule.text is None:
            warn(f"rule {rule.name!r} is a Python function, so it is left out of the YAML")
    constraints = [rule for rule in domain.constraints if rule not in LAUNCH_RULES]
    fields = {
        "axes": axes,
        "constraints": {rule.name: rule.text for rule in constraints if rule.text},
        "prefer": {rule.name: rule.text for rule in domain.preferences if rule.text},
        "rounds": {name: list(group) for name, group in domain.rounds.items()},
        "start": start.data,
    }
    return {name: field for name, field in fields.items() if field}


def is_space_text(text: str) -> bool:
    """Whether `narrowed_text` wrote this text, so that replacing it loses nothing of a person's."""
    with suppress(yaml.YAMLError, LookupError, TypeError, ValueError):
        fields = construct(compose(text, MAX_VALUES))
        parts = dict(fields["regimes"]).values() if "regimes" in fields else [fields]
        return (
            all({*part["start"]} == {*part["axes"]} for part in parts) and _dumped(fields) == text
        )
    return False


def _dumped(fields: Mapping[str, Any]) -> str:
    return yaml.dump(fields, Dumper=Dumper, default_flow_style=None, sort_keys=False)


def _section(what: str, data: Any, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise InputError(f"{what} must be a mapping with fields such as 'axes'")
    for field in data:
        if field not in known:
            raise InputError(unknown_name("field", field, known))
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
