"""Rules: conditions on a config, a call and a target, as Python functions or safe expressions.

`Solver` finds the configs that rules allow, where those are too rare to be met by chance.
"""

import ast
import inspect
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import simpleeval

from autotune.errors import InputError, describe_error, errors_at, unknown_name
from autotune.fingerprint import fingerprint
from autotune.space.values import cdiv, next_pow2
from autotune.targets import MAX_THREADS

Condition = str | Callable[..., object]
Conditions = Mapping[str, Condition] | Iterable[Condition]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "cdiv": cdiv,
    "max": max,
    "min": min,
    "next_pow2": next_pow2,
}
TENSOR_ATTRIBUTES = ("shape", "ndim", "itemsize")
MAX_EXPRESSION_LENGTH = 1000

_SYNTAX = (
    (ast.BoolOp | ast.BinOp | ast.UnaryOp | ast.Compare | ast.IfExp | ast.Call | ast.Subscript)
    | (ast.Name | ast.Constant | ast.Tuple | ast.List | ast.Attribute)
    | (ast.boolop | ast.operator | ast.unaryop | ast.cmpop | ast.Load)
)


class Rule:
    """A named condition. It reads the names that its text, or its parameters, mention."""

    def __init__(self, condition: Condition, name: str | None = None) -> None:
        self._test: Callable[..., object]
        self.text: str | None = None
        """The expression, unless the rule is a function."""
        if isinstance(condition, str):
            self.text, tree = _parse_expression(condition)
            self._test, self.reads = partial(_evaluate, self.text, tree), _names_in(tree)
            self.name = name or self.text
        elif callable(condition):
            self._test, self.reads = condition, required_parameters(condition)
            own_name = getattr(condition, "__name__", "<lambda>")
            anonymous = f"rule on {', '.join(self.reads)}"
            self.name = name or (anonymous if own_name == "<lambda>" else own_name)
        else:
            raise InputError(f"a rule is an expression or a function, not {condition!r}")

    @cached_property
    def code(self) -> str:
        """A text that changes when the rule is edited."""
        return self.text or fingerprint(self._test)

    def holds(self, scope: Mapping[str, Any]) -> bool:
        self.require(scope)
        try:
            return bool(self._test(**{name: scope[name] for name in self.reads}))
        except Exception as error:
            raise InputError(f"rule {self.name!r} failed: {describe_error(error)}") from error

    def decide(self, scope: Mapping[str, Any]) -> bool | None:
        """Return None if `scope` lacks a name that is needed. `False and M` does not need M."""
        if scope.keys() >= set(self.reads):
            return self.holds(scope)
        with suppress(Exception):
            return bool(self._test(**{name: scope[name] for name in self.reads if name in scope}))
        return None

    def require(self, names: Iterable[str]) -> None:
        """Refuse a rule that reads anything but `names`."""
        for name in self.reads:
            if name not in names:
                raise InputError(f"rule {self.name!r}: {unknown_name('name', name, names)}")


def rules_from(conditions: Conditions) -> tuple[Rule, ...]:
    """Make rules from one condition, a list of them, or a mapping of reasons to conditions."""
    if isinstance(conditions, Mapping):
        return tuple(Rule(condition, str(name)) for name, condition in conditions.items())
    if isinstance(conditions, str) or not isinstance(conditions, Iterable):
        return (Rule(conditions),)
    return tuple(Rule(condition) for condition in conditions)


def required_parameters(function: Callable[..., object]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    by_name = {inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY}
    if any(parameter.kind not in by_name for parameter in parameters):
        raise InputError("a rule's function names what it reads, as in `lambda BLOCK_M, M: ...`")
    return tuple(parameter.name for parameter in parameters if parameter.default is parameter.empty)


def _parse_expression(text: str) -> tuple[str, ast.expr]:
    """Return an expression's usual spelling and its tree. Only arithmetic and the like passes."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise InputError(f"a rule is longer than {MAX_EXPRESSION_LENGTH} characters")
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval").body
        spelling = ast.unparse(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"rule {text!r} is not an expression") from None
    with errors_at(f"rule {text!r}"):
        for node in ast.walk(tree):
            if not isinstance(node, _SYNTAX):
                raise InputError(f"{type(node).__name__} syntax is not allowed")
            if isinstance(node, ast.Call) and ast.unparse(node.func) not in FUNCTIONS:
                raise InputError(unknown_name("function", ast.unparse(node.func), FUNCTIONS))
            if isinstance(node, ast.Attribute) and node.attr not in TENSOR_ATTRIBUTES:
                raise InputError(unknown_name("attribute", node.attr, TENSOR_ATTRIBUTES))
    return spelling, tree


def _names_in(tree: ast.expr) -> tuple[str, ...]:
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    read = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in called]
    return tuple(dict.fromkeys(node.id for node in read))


def _evaluate(text: str, tree: ast.expr, /, **names: Any) -> object:
    evaluator = _THREAD.evaluator
    evaluator.names = names
    try:
        return evaluator.eval(text, previously_parsed=tree)
    finally:
        evaluator.names = {}  # They may be the caller's tensors.


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > 64 or abs(base) > 2**64:
        raise OverflowError("the power is too large")
    return operator.pow(base, exponent)


class _PerThread(threading.local):
    """One evaluator for each thread: it holds the names being read, and is slow to build."""

    def __init__(self) -> None:
        bounded = {ast.Pow: _power, ast.LShift: lambda value, bits: value * _power(2, bits)}
        operators = simpleeval.DEFAULT_OPERATORS | bounded
        self.evaluator = simpleeval.EvalWithCompoundTypes(operators, dict(FUNCTIONS))


_THREAD = _PerThread()

LAUNCH_RULES = rules_from(
    {
        "num_warps is a power of two": "num_warps == next_pow2(num_warps)",
        f"at most {MAX_THREADS} threads": f"num_warps * wave_size <= {MAX_THREADS}",
    }
)
"""Every space has these constraints, since no GPU can launch a config that breaks them."""


STEPS = 100_000
MOST_STEPS = 2_000_000
"""The solver gets the larger limit if each rule's combinations could all be tried within it."""


class GaveUp(Exception):
    """The steps ran out, so more may be allowed than was found."""


class Solver:
    """A backtracking search, which gives values one by one to the axes that rules read."""

    def __init__(
        self, axes: Mapping[str, Sequence[Any]], rules: Sequence[Rule], scope: Mapping[str, Any]
    ) -> None:
        self._axes = axes
        self._scope = {name: value for name, value in scope.items() if name not in axes}
        self._readers = {axis: [rule for rule in rules if axis in rule.reads] for axis in axes}
        self._rules = rules
        self._order: list[str] = []
        self._shared: list[list[int]] = []
        """For each depth, the earlier depths whose values some unfinished rule still reads."""
        self._dead_ends: set[tuple[int, ...]] = set()
        widest = max(map(self._open_combinations, rules), default=1)
        self._steps = MOST_STEPS if widest <= MOST_STEPS / 2 else STEPS
        while unfinished := [*filter(self._open_axes, rules)]:
            read = {name for rule in unfinished for name in rule.reads}
            self._shared.append([at for at, axis in enumerate(self._order) if axis in read])
            self._order.append(self._open_axes(min(unfinished, key=self._open_combinations))[0])

    def _open_axes(self, rule: Rule) -> list[str]:
        return [name for name in rule.reads if name in self._axes and name not in self._order]

    def _open_combinations(self, rule: Rule) -> int:
        return math.prod(len(self._axes[axis]) for axis in self._open_axes(rule))

    def solutions(self) -> Iterator[dict[str, Any]]:
        """Yield solutions in the order of the axes' values. A rule that raises is passed over."""
        if self._may_hold(self._rules):
            yield from self._extend(())

    def _extend(self, places: tuple[int, ...]) -> Iterator[dict[str, Any]]:
        if (depth := len(places)) == len(self._order):
            yield {axis: self._scope[axis] for axis in self._order}
            return
        if (state := (depth, *(places[at] for at in self._shared[depth]))) in self._dead_ends:
            return
        axis, is_dead = self._order[depth], True
        for place, value in enumerate(self._axes[axis]):
            self._scope[axis], self._steps = value, self._steps - 1
            if self._steps < 0:
                raise GaveUp
            if self._may_hold(self._readers[axis]):
                for solution in self._extend((*places, place)):
                    is_dead = False
                    yield solution
        del self._scope[axis]
        if is_dead:
            self._dead_ends.add(state)

    def _may_hold(self, rules: Sequence[Rule]) -> bool:
        for rule in rules:
            try:
                if rule.decide(self._scope) is False:
                    return False
            except InputError:  # An earlier rule may guard it, as against a division by 0.
                continue
        return True
