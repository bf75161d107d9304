"""A tuned file's entries by batch size, and the two rules by which servers look them up."""

import itertools
import json
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from autotune.errors import InputError
from autotune.files.text import read_text
from autotune.files.writing import write_atomically
from autotune.space.keys import aiters_entry
from autotune.space.values import Data

Entry = Data
Table = dict[int, Entry]
"""By the batch size that each entry is timed at."""

MAX_FILE_BYTES = 8 * 2**20

VERSION_KEY = "triton_version"
"""Only vLLM's loader of MoE files takes it. It crashes the others."""


class Reach(Struct, frozen=True):
    """The batch sizes that get one entry."""

    low: int
    high: int | None
    """None if there is no limit."""

    def __contains__(self, tokens: int) -> bool:
        return self.low <= tokens <= (self.high or tokens)

    def __str__(self) -> str:
        if self.high is None:
            return f"{self.low} and more"
        return str(self.low) if self.low == self.high else f"{self.low} to {self.high}"

    def cut(self, last: int, toward: int) -> tuple["Reach", "Reach"]:
        """The part that ends at `last`, and the part beyond it, which holds `toward`."""
        if toward < last:
            return Reach(last, self.high), Reach(self.low, last - 1)
        return Reach(self.low, last), Reach(last + 1, self.high)


class Rule(ABC):
    usual_keys: tuple[int, ...]
    takes_any_key: bool
    """Whether an entry's reach can end at any size."""

    @abstractmethod
    def key_for(self, tokens: int, keys: Iterable[int]) -> int:
        """The key whose entry a batch gets."""

    @abstractmethod
    def reach(self, key: int, keys: Iterable[int]) -> Reach: ...

    @abstractmethod
    def keys_for(self, batches: Iterable[int], present: Iterable[int]) -> list[int]:
        """All the keys of a file that is to have entries for these batches."""

    @abstractmethod
    def parse(self, content: Mapping[str, Entry]) -> Table: ...

    @abstractmethod
    def layout(self, table: Table) -> dict[str, Entry]: ...

    def entry_for(self, tokens: int, table: Table) -> Entry:
        return table[self.key_for(tokens, table)]

    def tabulate(
        self, entry_at: Callable[[int], Entry], keys: Collection[int], sizes: Iterable[int] = ()
    ) -> Table:
        """A table that gives each batch what `entry_at` does, with these keys and any it needs.

        Between two of the keys and `sizes` that have one entry, there must be no other.
        """
        return {key: entry_at(key) for key in keys}

    def with_entry(self, table: Table, keys: Collection[int], entry: Entry, reach: Reach) -> Table:
        """The table in which no batch size outside the reach has changed."""

        def entry_at(tokens: int) -> Entry:
            return entry if tokens in reach else self.entry_for(tokens, table)

        edges = (end + step for end in (reach.low - 1, reach.high) if end for step in (0, 1))
        return self.tabulate(entry_at, keys, [*table, *edges])


class Nearest(Rule):
    """vLLM's and SGLang's. A tie goes to the first key, so keys are written in ascending order."""

    usual_keys = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
    takes_any_key = True

    def key_for(self, tokens: int, keys: Iterable[int]) -> int:
        return min(keys, key=lambda key: abs(key - tokens))

    def reach(self, key: int, keys: Iterable[int]) -> Reach:
        halfway = {other: (key + other) // 2 for other in keys}
        low = max((size + 1 for other, size in halfway.items() if other < key), default=1)
        high = min((size for other, size in halfway.items() if other > key), default=None)
        return Reach(low, high)

    def tabulate(
        self, entry_at: Callable[[int], Entry], keys: Collection[int], sizes: Iterable[int] = ()
    ) -> Table:
        """An entry changes halfway between two keys, or else between a pair that is one apart."""
        ordered = sorted(keys)
        halfways = [[(low + high) // 2] for low, high in itertools.pairwise(ordered)]
        spans = itertools.pairwise(sorted({1, *keys, *sizes, 2 * ordered[-1]}))
        changes = (size for span in spans for size in _last_before_changes(entry_at, *span))
        gaps = ([*gap] for _, gap in itertools.groupby(changes, lambda M: bisect_right(ordered, M)))
        pairs = (
            size + step for gap in gaps if gap not in halfways for size in gap for step in (0, 1)
        )
        return {key: entry_at(key) for key in sorted({*keys, *pairs})}

    def keys_for(self, batches: Iterable[int], present: Iterable[int]) -> list[int]:
        return sorted({*batches, *({*present} or self.usual_keys)})

    def parse(self, content: Mapping[str, Entry]) -> Table:
        return {int(name): entry for name, entry in content.items()}

    def layout(self, table: Table) -> dict[str, Entry]:
        return {str(key): table[key] for key in sorted(table)}


def _last_before_changes(entry_at: Callable[[int], Entry], low: int, high: int) -> Iterator[int]:
    """Each size whose entry is not the next size's, found by bisection."""
    if entry_at(low) == entry_at(high):
        return
    if high == low + 1:
        yield low
        return
    middle = (low + high) // 2
    yield from _last_before_changes(entry_at, low, middle)
    yield from _last_before_changes(entry_at, middle, high)


class Bounds(Rule):
    """aiter's: the least `M_LEQ_` bound that holds, the greatest `M_GEQ_` one, or else `any`."""

    BOUNDS = (1, *(2**power for power in range(2, 14)))
    """It looks at no other bound, not even 2."""
    ANY = 2 * BOUNDS[-1]
    usual_keys = BOUNDS[:-1]
    takes_any_key = False

    def key_for(self, tokens: int, keys: Iterable[int]) -> int:
        return min((key for key in keys if tokens <= key), default=self.ANY)

    def reach(self, key: int, keys: Iterable[int]) -> Reach:
        low = max((other + 1 for other in keys if other < key), default=1)
        return Reach(low, None if key == self.ANY else key)

    def keys_for(self, batches: Iterable[int], present: Iterable[int]) -> list[int]:
        return [*self.BOUNDS, self.ANY]

    def tabulate(
        self, entry_at: Callable[[int], Entry], keys: Collection[int], sizes: Iterable[int] = ()
    ) -> Table:
        """An `M_GEQ_` entry begins at its bound, so the sizes below that get a key of their own."""
        below = [key - 1 for key in self.BOUNDS[1:] if entry_at(key - 1) != entry_at(key)]
        return {key: entry_at(key) for key in sorted([*self.keys_for((), ()), *below])}

    def parse(self, content: Mapping[str, Entry]) -> Table:
        return self.tabulate(lambda M: content[aiters_entry(content, M, self.BOUNDS) or "any"], ())

    def layout(self, table: Table) -> dict[str, Entry]:
        """A shape's file replaces the default one whole, so it must have `any`.

        An `M_LEQ_` entry hides every `M_GEQ_` one below it. There, a bound's range gets one entry.
        """
        ends = (key for key in self.BOUNDS if self.entry_for(key + 1, table) != table[key])
        last_end = max(ends, default=0)
        begins = [key for key in self.BOUNDS if key - 1 in table and key > last_end]
        at_most = [key for key in self.BOUNDS if key < min(begins, default=self.ANY)]
        return {
            **{f"M_LEQ_{key}": table[key] for key in at_most},
            **{f"M_GEQ_{key}": table[key] for key in begins},
            "any": table[begins[0] - 1 if begins else self.ANY],
        }


@dataclass(frozen=True)
class TableFile:
    table: Table
    triton: str | None = None
    """The version that it says it was tuned with."""

    @classmethod
    def read(cls, path: Path, rule: Rule) -> "TableFile":
        """An absent file has no entries."""
        content = read_json_table(path)
        version = content.pop(VERSION_KEY, None)
        try:
            table = rule.parse(content) if content else {}
        except ValueError:
            raise InputError(f"{path} has a key that is no batch size") from None
        except KeyError:
            raise InputError(f"{path} has no entry for some batch sizes, and no `any`") from None
        for key, entry in table.items():
            if key < 1 or not isinstance(entry, dict) or "BLOCK_SIZE_M" not in entry:
                raise InputError(f"{path}: the entry for {key} is no config for a batch size")
            for name, size in entry.items():
                if name.startswith("BLOCK_SIZE_") and type(size) is not int:
                    raise InputError(f"{path}: the entry for {key} has {size!r} as its {name}")
        return cls(table, None if version is None else str(version))

    def write(self, path: Path, rule: Rule) -> None:
        version = {VERSION_KEY: self.triton} if self.triton else {}
        write_atomically(path, json_table_text({**version, **rule.layout(self.table)}))


def read_json_table(path: Path) -> Data:
    text = read_text(path, MAX_FILE_BYTES) if path.exists() else ""
    try:
        content = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is no table of configs")
    return content


def json_table_text(content: Data) -> str:
    text = json.dumps(content, indent=4) + "\n"
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"a table would pass the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return text
