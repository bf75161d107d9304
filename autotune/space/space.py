"""`Space` and `Regime`: what a kernel's author declares."""

import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.errors import InputError, closest, errors_at, unknown
from autotune.space.product_domain import ProductDomain
from autotune.space.rounds import Rounds, named_rounds
from autotune.space.rules import LAUNCH_RULES, Condition, Conditions, Rule, rules_from
from autotune.space.starts import Propose, Starts
from autotune.space.values import distinct, encode, show, text_of
from autotune.space.yaml_file import read_space
from autotune.targets import FACTS, KNOBS, Target, target_named

if TYPE_CHECKING:
    import triton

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
        self.axes = {axis: _values(axis, v) for axis, v in _mapping("axes", axes).items()}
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
        rounds: Groups of axes that are searched together. Other axes are grouped by their names.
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
        starts: Iterable[Mapping[str, Any]] = (),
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
        self.axis_names = tuple(dict.fromkeys(a for part in self._parts for a in part.axes))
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
            return cls(
                **fields,
                regimes=[Regime(name, **r) for name, r in regimes.items()],
                propose=propose,
            )

    def _check_mentions(self, part: Regime) -> None:
        for axis in itertools.chain(part.start, *part.rounds.values()):
            if axis not in self.axis_names:
                raise InputError(unknown("axis", axis, self.axis_names))
        for axis, value in part.start.items():
            owners = self._parts if part is self._base else (part,)
            allowed = [(self._base.axes | owner.axes).get(axis, ()) for owner in owners]
            if not any(_among(value, values) for values in allowed):
                raise InputError(f"the start's {axis}={show(encode(value))} is not on that axis")
        if tuned := set(part.when.reads) & set(self.axis_names):
            raise InputError(f"regime {part.name!r} is chosen before {min(tuned)} has a value")

    def values_of(self, axis: str) -> list[Any]:
        """An axis's values in all regimes."""
        return [value for part in self._parts for value in part.axes.get(axis, ())]

    @property
    def rules(self) -> list[Rule]:
        return [rule for p in self._parts for rule in (p.when, *p.constraints, *p.prefer)]

    def check_names(self, arguments: Collection[str], tunable: Collection[str] | None) -> None:
        """Refuse misspelt names. `tunable` is what may be an axis, or None if anything may."""
        for axis in self.axis_names:
            if tunable is not None and axis not in tunable:
                raise InputError(unknown("knob", axis, tunable))
        if tunable is None:
            self._check_knob_spelling()
        for rule in self.rules:
            rule.require([*self.axis_names, *arguments, *FACTS, *_KNOB_DEFAULTS, "num_stages"])
        self._starts.require([*arguments, *FACTS])

    def _check_knob_spelling(self) -> None:
        # With no kernel to ask, only a near miss is safe to refuse: NUM_WARPS may be a parameter.
        for axis in self.axis_names:
            if axis not in KNOBS and axis.islower() and closest(axis, KNOBS, cutoff=0.8):
                raise InputError(unknown("knob", axis, KNOBS))

    def bind(
        self, target: Target, arguments: Mapping[str, Any], declared: Collection[str] = ()
    ) -> ProductDomain:
        """The points open to one call. Knobs that the kernel has `declared` stay on any target."""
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
            constraints=applicable(itertools.chain(LAUNCH_RULES, *(p.constraints for p in parts))),
            preferences=applicable(itertools.chain(*(part.prefer for part in parts))),
            scope=scope,
            rounds=self._base.rounds | regime.rounds,
            start={axis: value for axis, value in start if _among(value, axes.get(axis, ()))},
            starts=self._starts.nearest_first(scope),
            proposed=partial(self._starts.proposed, scope),
            regime=regime.name if self.regimes else None,
        )

    def configs(
        self, target: str | Target | None = None, /, **arguments: Any
    ) -> Sequence["triton.Config"]:
        """Every allowed config, for plain `triton.autotune`: a list, or past 200,000 a sequence.

        The target defaults to the current GPU. Rules that need an argument which is not given
        are skipped, and the regimes that remain possible are joined.
        """
        from autotune.space.all_configs import all_configs

        self._check_knob_spelling()
        if target is None:  # By name, since this layer must not import the backends.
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
    """An axis's distinct values. A lone value pins the axis."""
    if not isinstance(axis, str) or not axis.isidentifier():
        raise InputError(f"{axis!r} cannot name an axis")
    if isinstance(given, set | frozenset):
        given = sorted(given, key=lambda v: (0, v, "") if isinstance(v, int) else (1, 0, repr(v)))
    lone = isinstance(given, str) or not isinstance(given, Iterable)
    values = distinct([given] if lone else given)
    if not values:
        raise InputError(f"axis {axis} has no values")
    for value in map(encode, values):
        if axis in KNOBS and type(value) is not int and (axis, value) != ("maxnreg", None):
            raise InputError(f"{axis} takes whole numbers, not {value!r}")
    # numpy's integers are not Triton's.
    return tuple(v.item() if type(v).__module__ == "numpy" else v for v in values)


def _among(value: Any, values: Iterable[Any]) -> bool:
    return text_of(value) in map(text_of, values)
