"""Recognising a call that was seen before."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from autotune.checking.tensors import is_leaf, tensor_of, walk
from autotune.device.gpu import has_mixed_gpus
from autotune.fingerprint import Names
from autotune.programs import new_lock
from autotune.space.values import text_of

MAX_CALL_SITES = 32

SPECIALISATION = "{0} == 1", "{0} & 15 == 0"
"""What Triton's compiler is told about an integer."""
MAGNITUDE = "{0}.bit_length()", "{0} & 15 == 0"
DIVISORS = "{0}.bit_length()", "{0} & -{0}"
"""Also which powers of two divide it."""

_tags = itertools.count()


@dataclass
class Detail:
    """How closely two calls must match to share a config."""

    exact: set[str]
    """The arguments whose very values, shapes and strides count."""
    integers: tuple[str, str]
    """Expressions for what counts about any other integer `{0}`."""
    geometry: bool = False
    """Whether the shapes and strides of all tensors count."""
    names: Callable[[], Names] = frozenset
    """The attributes that count in an object."""

    @cached_property
    def _of_integer(self) -> Callable[[int], Hashable]:
        return eval(f"lambda n: ({', '.join(self.integers).format('n')})")  # type: ignore[no-any-return]

    def summary(self, value: Any, exact: bool) -> Hashable:
        """All about an argument that could change the key, a rule's answer or the compiled code."""
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, Tensor):
            geometry = (value.shape, value.stride()) if exact or self.geometry else None
            return value.dtype, geometry, value.data_ptr() & 15, value.get_device()
        if type(value) is int or isinstance(value, np.integer):
            return value if exact else self._of_integer(int(value))
        if isinstance(value, float):
            return repr(value) if exact else "a float"
        if isinstance(value, tuple | list):
            return tuple([self.summary(item, exact) for item in value])
        if (tensor := tensor_of(value)) is not None and is_leaf(value):
            return self.summary(tensor, exact)
        if isinstance(value, Enum):  # One may equal a number, or a member of another.
            return type(value), value
        if isinstance(value, FunctionType) and not (value.__closure__ or value.__defaults__):
            return value.__code__
        if is_leaf(value):
            return hashable(value)
        held = [*walk(value, "", self.names())]
        parts = [(at, (self.summary if is_leaf(v) else self._opaque)(v, exact)) for at, v in held]
        is_key = exact and all(tensor_of(member) is None for _, member in held)
        return *parts, hashable(value) if is_key else None

    def _opaque(self, value: Any, exact: bool) -> Hashable:
        """What matters about a container or an object, other than its members."""
        if isinstance(value, partial):
            return self.summary((value.func, value.args, value.keywords), exact)
        tensor = tensor_of(value)
        return id(type(value)), None if tensor is None else self.summary(tensor, exact)


def hashable(value: Any) -> Hashable:
    # Hashed by identity, an object that is made anew for each call would never be recognised.
    hasher: object = type(value).__hash__
    return text_of(value) if hasher in (None, object.__hash__) else value


class _Site(NamedTuple):
    """How a call passes its arguments."""

    positional: int
    keywords: tuple[str, ...]


class _Branch(NamedTuple):
    """The code for one site. Its tag keeps its signatures apart from all others."""

    tag: int
    types: dict[int, type]
    """By position, for the arguments that have only ever had one."""
    source: str


class Signatures:
    """Gives equal signatures only to calls that can share a config and its launcher.

    Every launch pays for `sign`, so it is straight-line code, written for the call sites and the
    types seen so far. After `kernel[grid](x, n)` it reads:

        if len(args) == 2 and len(kwargs) == 0:
            [v0, v1] = args
            if type(v0) is type_7_0 and type(v1) is type_7_1:
                return 7, v0.dtype, v0.data_ptr() & 15, v1 == 1, v1 & 15 == 0
        return learn(args, kwargs)
    """

    def __init__(self, parameters: Sequence[str], detail: Detail) -> None:
        self._parameters, self._detail = parameters, detail
        self._branches: dict[_Site, _Branch] = {}
        self._lock = new_lock()
        self.sign: Callable[[tuple[Any, ...], dict[str, Any]], Hashable] = self._learn

    def reset(self) -> None:
        """After `exact` has grown."""
        with self._lock:
            self._branches.clear()
            self.sign = self._learn

    def _learn(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        site = _Site(len(args), tuple(sorted(kwargs)))
        types = dict(enumerate(map(type, (*args, *map(kwargs.get, site.keywords)))))
        with self._lock:
            if known := self._branches.get(site):
                types = dict(types.items() & known.types.items())
            elif len(self._branches) >= MAX_CALL_SITES:
                self._branches.clear()
            self._branches[site] = self._write(site, types)
            self.sign = sign = self._compile()
        return sign(args, kwargs)

    def _write(self, site: _Site, types: dict[int, type]) -> _Branch:
        tag = next(_tags)
        keywords = dict(enumerate(site.keywords, site.positional))
        names = dict(enumerate(self._parameters[: site.positional])) | keywords
        values = [f"v{index}" for index in range(site.positional + len(keywords))]
        is_site = [f"len(args) == {site.positional}", f"len(kwargs) == {len(keywords)}"]
        is_site += [f"{name!r} in kwargs" for name in site.keywords]
        has_types = [f"type(v{index}) is type_{tag}_{index}" for index in sorted(types)]
        facts = [
            fact.format(value)
            for index, value in enumerate(values)
            for fact in self._facts(
                types.get(index, object), names.get(index) in self._detail.exact
            )
        ]
        lines = [
            f"    if {' and '.join(is_site)}:",
            f"        [{', '.join(values[: site.positional])}] = args",
            *[f"        v{index} = kwargs[{name!r}]" for index, name in keywords.items()],
            f"        if {' and '.join(has_types) or True}:",
            f"            return {', '.join([str(tag), *facts])}",
        ]
        return _Branch(tag, types, "\n".join(lines))

    def _facts(self, kind: type, exact: bool) -> list[str]:
        """Expressions for what matters about an argument `{}` of a given type."""
        if issubclass(kind, Tensor):
            # Without the alignment, a newly misaligned call would compile here, unchecked.
            geometry = ["{}.shape", "{}.stride()"] if exact or self._detail.geometry else []
            device = ["{}.get_device()"] if has_mixed_gpus() else []
            return ["{}.dtype", "{}.data_ptr() & 15", *geometry, *device]
        if kind is type(None) or (kind is float and not exact):
            return []
        if kind is int and not exact:
            return [*self._detail.integers]
        return ["{}"] if kind in (int, float, bool, str) else [f"summary({{}}, {exact})"]

    def _compile(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Hashable]:
        scope: dict[str, Any] = {"summary": self._detail.summary, "learn": self._learn}
        for tag, types, _ in self._branches.values():
            scope |= {f"type_{tag}_{index}": kind for index, kind in types.items()}
        body = [branch.source for branch in self._branches.values()]
        source = "\n".join(["def sign(args, kwargs):", *body, "    return learn(args, kwargs)"])
        exec(compile(source, "<autotune signature>", "exec"), scope)
        return scope["sign"]  # type: ignore[no-any-return]
