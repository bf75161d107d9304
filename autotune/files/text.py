"""Reading text however it was saved."""

import gzip
import io
import math
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

import chardet

from autotune.errors import InputError

MAX_BYTES = 256 * 2**20
LONGEST_ENTRY = 2**16

_PIECE = 2**22
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252")
_CODE_FENCE = re.compile(r"(?m)^```\w* *$")
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_LINE = re.compile(r".*\n|.+")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A stream of a file that may be too large to hold, gzipped or plain."""
    with _open_bytes(path) as file:
        yield io.TextIOWrapper(file, _encoding(file.peek(2**12)), errors="replace")


def log_pieces(path: Path, markers: Collection[str]) -> Iterator[str]:
    """A log of any size, without colours, in pieces that end with a line unless that is very long.

    A small gzipped file or a device can hold text without end. So a file that shows none of the
    `markers` within MAX_BYTES, or its size on the disk, is no log, and is read no further.
    """
    with open_text(path) as file:
        room: float = max(MAX_BYTES, path.stat().st_size)
        while room > 0 and (piece := file.read(_PIECE) + file.readline(LONGEST_ENTRY)):
            if room < math.inf:
                room = math.inf if any(each in piece for each in markers) else room - len(piece)
            yield uncoloured(piece)


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """A file's text: gzipped or plain, in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    text = decode_text(read_bytes(path, limit))
    if "\0" in text:
        raise InputError(f"{path} is not a text file in UTF-8, UTF-16 or Windows-1252")
    return text


def read_bytes(path: Path, limit: int) -> bytes:
    """A file's content, gzipped or plain. Unless it is a pipe, it is measured before it is held."""
    with _open_bytes(path) as file:
        if path.is_file():
            file.seek(limit)
            if not file.read(1):
                file.seek(0)
                return file.read()
        elif len(data := file.read(limit + 1)) <= limit:
            return data
    raise InputError(f"{path} is larger than the limit of {limit // 2**20} MiB")


def decode_text(data: bytes) -> str:
    text = data.decode(_encoding(data), errors="replace")
    return tidied(text.replace("\r\n", "\n").replace("\r", "\n"))


def tidied(text: str) -> str:
    """Without what text gains when it is copied from a terminal, a web page or a chat."""
    text = uncoloured(text).replace("\xa0", " ").rstrip("\x1a")
    return _CODE_FENCE.sub("", text) if text.lstrip().startswith("```") else text


def uncoloured(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """One at a time, so that a limit can stop the reader before they are all in memory."""
    return enumerate((line[0].rstrip("\n") for line in _LINE.finditer(text)), 1)


@contextmanager
def _open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def _encoding(data: bytes) -> str:
    detect = partial(chardet.detect, include_encodings=_ENCODINGS, compat_names=False)
    # Text with a damaged character still has its byte-order mark.
    name = detect(data, max_bytes=len(data) + 1)["encoding"] or detect(data[:2])["encoding"]
    return name if name in ("utf-16", "cp1252") else "utf-8-sig"
