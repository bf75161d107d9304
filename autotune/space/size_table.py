"""Tables of configs by batch size, as servers keep them in JSON files.

A file names its entries in one of two ways, and a `SizeRule` says which entry serves a batch.
`Nearest` is vLLM's and SGLang's rule, for names such as "64". `Bounds` is aiter's, for names such
as "M_LEQ_64". A decorator's `baseline=`, `autotune model` and `autotune export` all read tables by
these rules, and `editing_tables` is the only writer of their files.

To be changed, a file's content is parsed into a `SizeTable`, whose keys are plain batch sizes.
"""

import itertools
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from autotune.errors import InputError
from autotune.files import locked, read_text, write_together
from autotune.space.values import Data

SizeTable = dict[int, Data]
"""Entries by key. An entry is a config, and its key is the batch size that it is timed at."""

ENTRY_NAME = re.compile(r"(M_[LG]EQ_)?\d+|any")
VERSION_KEY = "triton_version"
"""The one name in a file that is no entry. Only vLLM's loader of MoE files accepts it."""
MAX_FILE_BYTES = 8 * 2**20


class Reach(Struct, frozen=True):
    """The range of batch sizes that one entry serves. `high` is None if there is no limit."""

    low: int
    high: int | None

    def __contains__(self, tokens: int) -> bool:
        return self.low <= tokens <= (self.high or tokens)

    def __str__(self) -> str:
        if self.high is None:
            return f"{self.low} and more"
        return str(self.low) if self.low == self.high else f"{self.low} to {self.high}"

    def cut(self, last: int, toward: int) -> tuple["Reach", "Reach"]:
        """Split into the part that ends at `last` and the part beyond it, which holds `toward`."""
        if toward < last:
            return Reach(last, self.high), Reach(self.low, last - 1)
        return Reach(self.low, last), Reach(last + 1, self.high)


class Nearest:
    """The nearest key serves. A tie goes to the first, so keys are written in ascending order."""

    usual_keys = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
    """The batch sizes that are tuned unless the user names others."""
    takes_any_key = True
    """Whether an entry's reach can end at any size."""

    def entry_for(self, tokens: int, table: SizeTable) -> Data:
        return table[self.key_for(tokens, table)]

    def key_for(self, tokens: float, keys: Iterable[int]) -> int:
        return min(keys, key=lambda key: abs(key - tokens))

    def reach(self, key: int, keys: Iterable[int]) -> Reach:
        halfway = {other: (key + other) // 2 for other in keys}
        low = max((size + 1 for other, size in halfway.items() if other < key), default=1)
        high = min((size for other, size in halfway.items() if other > key), default=None)
        return Reach(low, high)

    def keys_for(self, batches: Iterable[int], present: Iterable[int]) -> list[int]:
        """Return the keys of a file that has `present` now and is to be tuned for `batches`."""
        return sorted({*batches, *({*present} or self.usual_keys)})

    def tabulate(
        self, entry_at: Callable[[int], Data], keys: Collection[int], sizes: Iterable[int] = ()
    ) -> SizeTable:
        """Build a table that serves each batch as `entry_at` does.

        A change that is not halfway between two keys is marked by a pair, such as 64 and 65. If two
        neighbours among `keys` and `sizes` have the same entry, so must all between them.
        """
        ordered, needed = sorted(keys), {*keys}
        halfways = [[(low + high) // 2] for low, high in itertools.pairwise(ordered)]
        spans = itertools.pairwise(sorted({1, *keys, *sizes, 2 * ordered[-1]}))
        changes = (
            size for low, high in spans for size in _last_before_changes(entry_at, low, high)
        )
        for _, between_two_keys in itertools.groupby(changes, lambda M: bisect_right(ordered, M)):
            if (lasts := [*between_two_keys]) not in halfways:
                needed.update(lasts, (last + 1 for last in lasts))
        return {key: entry_at(key) for key in sorted(needed)}

    def parse(self, content: Data) -> SizeTable:
        return {int(name): entry for name, entry in content.items() if name != VERSION_KEY}

    def content_of(self, table: SizeTable) -> Data:
        return {str(key): entry for key, entry in table.items()}


def _last_before_changes(entry_at: Callable[[int], Data], low: int, high: int) -> Iterator[int]:
    """Find by bisection each size whose entry differs from the next size's."""
    if entry_at(low) == entry_at(high):
        return
    if high == low + 1:
        yield low
        return
    middle = (low + high) // 2
    yield from _last_before_changes(entry_at, low, middle)
    yield from _last_before_changes(entry_at, middle, high)


@dataclass(frozen=True)
class Bounds:
    """The least `M_LEQ_` bound that holds serves, or the greatest `M_GEQ_` one, or else `any`."""

    BOUNDS = (1, *(2**power for power in range(2, 14)))
    ANY = 2 * BOUNDS[-1]
    """The key that stands for all sizes above the last bound."""
    usual_keys = BOUNDS[:-1]
    takes_any_key = False

    bounds: tuple[int, ...] = BOUNDS
    """The bounds that a kernel looks for, in ascending order. It sees no other, not even 2."""

    def name_for(self, M: float, names: Collection[str]) -> str | None:
        """Return the name of the entry that serves M, if any does."""
        at_most = [f"M_LEQ_{bound}" for bound in self.bounds if bound >= M]
        at_least = [f"M_GEQ_{bound}" for bound in reversed(self.bounds) if bound <= M]
        return next((name for name in (*at_most, *at_least, "any") if name in names), None)

    def look_up(self, M: float, content: Mapping[str, Any]) -> Any:
        """Return the entry of a file's content that serves M, or None."""
        return content.get(self.name_for(M, content) or "")

    def narrowest(self, M: int, content: Data) -> tuple[str, Data]:
        """Return the name for an entry of M's own, and the neighbour that keeps it to M's range.

        The neighbour repeats what `content` gives the next range now.
        """
        if (self.name_for(M, content) or "").startswith("M_GEQ_"):
            name = f"M_GEQ_{max(bound for bound in self.bounds if bound <= M)}"
            side, edge = "M_GEQ", min((bound for bound in self.bounds if bound > M), default=None)
        else:
            name = next((f"M_LEQ_{bound}" for bound in self.bounds if bound >= M), "any")
            side, edge = "M_LEQ", max((bound for bound in self.bounds if bound < M), default=None)
        if edge is None or (entry := self.look_up(edge, content)) is None:
            return name, {}
        return name, {f"{side}_{edge}": entry}

    def entry_for(self, tokens: int, table: SizeTable) -> Data:
        return table[self.key_for(tokens, table)]

    def key_for(self, tokens: int, keys: Iterable[int]) -> int:
        return min((key for key in keys if tokens <= key), default=self.ANY)

    def reach(self, key: int, keys: Iterable[int]) -> Reach:
        low = max((other + 1 for other in keys if other < key), default=1)
        return Reach(low, None if key == self.ANY else key)

    def keys_for(self, batches: Iterable[int], present: Iterable[int]) -> list[int]:
        return [*self.bounds, self.ANY]

    def tabulate(
        self, entry_at: Callable[[int], Data], keys: Collection[int], sizes: Iterable[int] = ()
    ) -> SizeTable:
        """An `M_GEQ_` entry begins at its bound, so the sizes below that get a key of their own."""
        below = [key - 1 for key in self.bounds[1:] if entry_at(key - 1) != entry_at(key)]
        return {key: entry_at(key) for key in sorted([*self.bounds, self.ANY, *below])}

    def parse(self, content: Data) -> SizeTable:
        return self.tabulate(lambda M: content[self.name_for(M, content) or "any"], ())

    def content_of(self, table: SizeTable) -> Data:
        """A shape's file replaces aiter's default file whole, so it always gets `any`.

        An `M_LEQ_` entry hides every `M_GEQ_` one below it. There, a bound's range gets one entry.
        """
        ends = (key for key in self.bounds if self.entry_for(key + 1, table) != table[key])
        last_end = max(ends, default=0)
        begins = [key for key in self.bounds if key - 1 in table and key > last_end]
        at_most = [key for key in self.bounds if key < min(begins, default=self.ANY)]
        return {
            **{f"M_LEQ_{key}": table[key] for key in at_most},
            **{f"M_GEQ_{key}": table[key] for key in begins},
            "any": table[begins[0] - 1 if begins else self.ANY],
        }


SizeRule = Nearest | Bounds


def with_entry(
    rule: SizeRule, table: SizeTable, keys: Collection[int], entry: Data, reach: Reach
) -> SizeTable:
    """Return a table in which `entry` serves `reach` and no other batch size has changed."""

    def entry_at(tokens: int) -> Data:
        return entry if tokens in reach else rule.entry_for(tokens, table)

    edges = (end + step for end in (reach.low - 1, reach.high) if end for step in (0, 1))
    return rule.tabulate(entry_at, keys, [*table, *edges])


def look_up(content: Mapping[str, Any], size: float) -> Any:
    """Return the entry for a size, or None, by the rule that the table's `ENTRY_NAME`s suggest."""
    if by_key := {int(name): entry for name, entry in content.items() if name.isdecimal()}:
        return by_key[Nearest().key_for(size, by_key)]
    # A table does not say which of aiter's kernels it is for, so every bound that it has counts.
    bounds = sorted(int(name.rpartition("_")[2]) for name in content if name != "any")
    return Bounds(tuple(bounds)).look_up(size, content)


def read_json_table(path: Path) -> Data:
    """Return a file's content. An absent or empty file has no entries."""
    text = read_text(path, MAX_FILE_BYTES) if path.exists() else ""
    try:
        content = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is no table of configs")
    return content


@contextmanager
def editing_tables(*paths: Path) -> Iterator[dict[Path, Data]]:
    """Lock files and yield their contents by path. Then write all of that dict, or none of it."""
    with locked(*paths):
        contents = {path: read_json_table(path) for path in paths}
        yield contents
        texts = {path: _text_of(content) for path, content in contents.items()}
        if any(len(text) > MAX_FILE_BYTES for text in texts.values()):
            raise InputError(f"a table would pass the limit of {MAX_FILE_BYTES // 2**20} MiB")
        write_together(texts)


def _text_of(content: Data) -> str:
    """Put entries in the order that servers try them: by size, upper bounds first, `any` last."""

    def place(name: str) -> tuple[bool, bool, int]:
        size = re.search(r"\d{1,9}$", name)
        return name == "any", name.startswith("M_GEQ_"), int(size[0]) if size else 0

    return json.dumps({name: content[name] for name in sorted(content, key=place)}, indent=4) + "\n"
