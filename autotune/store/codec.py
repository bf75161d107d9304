"""The format of every stored file: JSON with a format number, laid out for people to read.

A stored class's fields are its file's keys. So a new field needs a default, and a renamed one
keeps its key with `msgspec.field(name=...)`. Any other change needs a new format and a migration.
Impossible figures are refused by `msgspec.Meta` bounds, or by the class's `validate` method.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from autotune.errors import InputError, StoreError, warn
from autotune.files import read_bytes, write_atomically

FORMAT = 1
OPENING = f'{{\n  "format": {FORMAT},\n'
MAX_FILE_BYTES = 256 * 2**20

DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    msgspec.ValidationError,
)
"""What decoding or using a damaged value may raise."""

Content = TypeVar("Content")
ObjectHook = Callable[[dict[str, Any]], object]


class _Header(msgspec.Struct):
    format: object = None


def read_file(path: Path, kind: type[Content]) -> Content:
    return parse_file(path, read_bytes(path, MAX_FILE_BYTES), kind)


def read_if_usable(path: Path, kind: type[Content]) -> Content | None:
    """Return None if there is no such file. A file that cannot be read also gets a warning."""
    try:
        return read_file(path, kind)
    except (StoreError, InputError) as error:
        if path.exists():
            warn(f"{error}; the file is kept")
        return None


def write_file(path: Path, content: object) -> None:
    """Write a file atomically, unless it could not be read again."""
    text = layout({"format": FORMAT, **msgspec.to_builtins(content)}) + "\n"
    if len(text) > MAX_FILE_BYTES:
        raise StoreError(f"{path} would be {larger_than(MAX_FILE_BYTES)}")
    try:
        decode(text.encode(), type(content))
    except DAMAGE as error:
        raise StoreError(f"{path} could not be read again ({error})") from None
    write_atomically(path, text)


def larger_than(limit: int) -> str:
    return f"larger than the limit of {limit // 2**20:,} MiB"


def parse_file(
    path: Path, data: bytes, kind: type[Content], object_hook: ObjectHook | None = None
) -> Content:
    with damage_named(path):
        is_as_written = data.startswith(OPENING.encode())  # That saves a pass over the file.
        number = FORMAT if is_as_written else decode(data, _Header, object_hook).format
        if type(number) is not int:
            raise ValueError("it has no format number")
        if number > FORMAT:
            raise StoreError(
                f"cannot use {path}: it has format {number} and this release reads up to "
                f"{FORMAT}; upgrade autotune to use it"
            )
        return decode(data, kind, object_hook)


@contextmanager
def damage_named(what: object) -> Iterator[None]:
    """Turn any sign of damage into a StoreError that names the file or record."""
    try:
        yield
    except DAMAGE as error:
        raise StoreError(f"cannot use {what}: it is damaged ({error})") from None


def decode(
    data: bytes | msgspec.Raw, kind: type[Content], object_hook: ObjectHook | None = None
) -> Content:
    """Decode JSON, and check its types and figures."""
    try:
        content = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeError):
        # The slower parser takes a byte-order mark, and says on which line the damage is.
        # It is told to read NaN as text, which no figure accepts.
        parsed = json.loads(bytes(data), parse_constant=str, object_hook=object_hook)
        content = msgspec.convert(parsed, kind)
    if validate := getattr(content, "validate", None):
        validate()
    return content


def layout(data: Any, indent: str = "") -> str:
    """Return JSON with one measurement or round to a line."""
    inner = indent + "  "
    if isinstance(data, list) and data and isinstance(data[0], dict):
        return "[\n" + ",\n".join(inner + layout(item, inner) for item in data) + f"\n{indent}]"
    if isinstance(data, dict) and data.keys() & {"format", "problem", "kernel", "trajectory"}:
        lines = [f"{inner}{json.dumps(name)}: {layout(data[name], inner)}" for name in data]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    return json.dumps(data)
