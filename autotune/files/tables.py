"""Tables as spreadsheets, terminals, Markdown, numpy and pandas leave them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path

from autotune.errors import InputError, warn
from autotune.files.aligned import AlignedColumns
from autotune.files.headers import (
    BARS,
    COMMENT,
    MAX_HEADER_LENGTH,
    NUMBER,
    RULE,
    TRAILING_COMMENT,
    Header,
    column_names,
    find_header,
    split_cells,
    unemphasised,
)
from autotune.files.text import numbered_lines
from autotune.files.totals import Totals

MAX_COLUMNS = 5000

_FRAME_SIZE = re.compile(r"\[\d+ rows x \d+ columns\]\s*")
_REMARKS = re.compile(r"(?i)notes?|comments?|remarks?|description")

Row = tuple[int, list[str]]
"""A row's line number and cells."""
IsWord = Callable[[str], object]


class Table:
    """The named columns of the rows below a header, without comments, rules, totals or blanks.

    A row that does not line up with the header is refused, unless that is harmless. The `required`
    columns, named in lower case, always hold a number, so no cell can be pushed into one unnoticed.
    A row may end before columns of text. For the name of a column that is known to be one,
    `words_of` gives a test of whether a cell is one of that column's own words.
    """

    def __init__(
        self,
        path: Path,
        text: str,
        header: Header,
        max_cells: int,
        required: Collection[str] = (),
        words_of: Callable[[str], IsWord | None] = lambda name: None,
    ) -> None:
        self._path, self._text, self._header, self._max_cells = path, text, header, max_cells
        pieces = header.text.split(header.delimiter.strip(" ") or None, MAX_COLUMNS)
        if len(pieces) > MAX_COLUMNS or len(header.text) > MAX_HEADER_LENGTH:
            raise InputError(
                f"{path}: its header is over the limit of {MAX_COLUMNS:,} columns or "
                f"{MAX_HEADER_LENGTH:,} characters"
            )
        is_aligned = header.delimiter == " "
        self._aligned = AlignedColumns(header.text, header.first_row) if is_aligned else None
        self._typed = (
            self._aligned.header if self._aligned else split_cells(header.text, header.delimiter)
        )
        self._all = column_names(self._typed)
        self._named = [index for index, name in enumerate(self._all) if name]
        self._required = [index for index in self._named if self._all[index].lower() in required]
        self._unnamed = [i for i, name in enumerate(self._typed) if not name and i > self._named[0]]
        self._words = {i: test for i in self._named if (test := words_of(self._all[i]))}
        self.names = [self._all[index] for index in self._named]
        if repeated := [name for name, times in Counter(self.names).items() if times > 1]:
            raise InputError(f"{path}: the header has two columns called {repeated[0]!r}")

    def __iter__(self) -> Iterator[Row]:
        totals, rows = Totals(), self._rows()
        first = list(itertools.islice(rows, 2))
        usual_width = min((len(cells) for _, cells in first), default=0)
        for count, (line, cells) in enumerate(itertools.chain(first, rows), 1):
            if count * len(self._all) > self._max_cells:
                raise InputError(
                    f"{self._path} has more than the limit of {self._max_cells:,} cells"
                )
            is_complete = self._is_complete(cells)
            if totals.is_total(cells, is_complete):
                if is_complete:
                    warn(f"{self._path}, line {line}: it adds up the rows above, so it is left out")
                continue
            if fault := self._fault(cells, usual_width):
                raise InputError(f"{self._path}, line {line}: {fault}")
            yield line, [cells[index] if index < len(cells) else "" for index in self._named]

    def _rows(self) -> Iterator[Row]:
        lines = itertools.islice(numbered_lines(self._text), self._header.line, None)
        content = (
            (number, "" if COMMENT.match(line) or RULE.fullmatch(line) else line)
            for number, line in lines
        )
        rows = self._aligned_rows(content, self._aligned) if self._aligned else self._csv(content)
        for line, cells in rows:
            filled = [cell for cell in cells if cell]
            if filled and not self._is_remark(filled) and cells != self._typed:
                yield line, cells

    def _is_remark(self, filled: list[str]) -> bool:
        """A comment that a spreadsheet has quoted, or one that has no space after its #."""
        if len(filled) == 1 and len(self.names) > 1:
            return filled[0].startswith("#")
        return 0 in self._required and filled[0].startswith("#") and filled[0][1:].isdecimal()

    def _aligned_rows(
        self, lines: Iterator[tuple[int, str]], columns: AlignedColumns
    ) -> Iterator[Row]:
        for number, line in lines:
            is_repeat = line.split() == self._header.text.split()
            if not line or is_repeat or _FRAME_SIZE.fullmatch(line):
                continue
            cells = columns.cells(line)
            if cells is None and not re.fullmatch(r"(?i)\s*(#|totals?:?\s+\S+\s*$).*", line):
                raise InputError(
                    f"{self._path}, line {number}: its cells do not line up with the header's "
                    f"{len(self.names)} columns; align them, or separate them with commas"
                )
            yield number, cells or []

    def _csv(self, lines: Iterator[tuple[int, str]]) -> Iterator[Row]:
        delimiter, begins = self._header.delimiter, self._header.line + 1
        has_bars = delimiter == "|"
        texts = (self._row_text(line) + "\n" for _, line in lines)
        reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                ends = self._header.line + reader.line_num
                if ends > begins and any(map(self._holds_a_row, cells)):
                    raise csv.Error("a quote opens here, and takes in the next row")
                cells = [cell.strip() for cell in cells]
                yield begins, [*map(unemphasised, cells)] if has_bars else cells
                begins = ends + 1
        except csv.Error as error:
            raise InputError(f"{self._path}, line {begins}: {error}") from None

    def _row_text(self, line: str) -> str:
        """Without a comment after its last number, and empty if it is prose around Markdown."""
        if self._header.delimiter == "|":
            line = BARS.sub("|", line)
            return line if re.search(r"[|\d]", line) else ""
        row = TRAILING_COMMENT.sub("", line) if " # " in line else line
        is_whole = row.count(self._header.delimiter) == len(self._all) - 1
        return row if is_whole and row[-1:].isdigit() else line

    def _holds_a_row(self, cell: str) -> bool:
        _, *later = cell.split("\n")
        return any(line.count(self._header.delimiter) >= len(self.names) - 1 for line in later)

    def _is_complete(self, cells: list[str]) -> bool:
        if self._required:
            return all(
                index < len(cells) and cells[index][:1].isdigit() for index in self._required
            )
        return all(index < len(cells) and cells[index] for index in self._named)

    def _fault(self, cells: list[str], usual_width: int) -> str | None:
        width = len(self._all)
        if len(cells) < width and (lacking := self._lacking(cells)):
            return f"fewer cells than the header has columns, so column {lacking} has none"
        # Empty cells at the end are harmless if a delimiter ends every row.
        is_stray = len(cells) == usual_width or self._named[-1] in self._required
        if len(cells) > width and (any(cells[self._named[-1] + 1 :]) or not is_stray):
            return "more cells than the header has columns"
        if self._header.delimiter == ",":
            for index in (index for index in self._required if 0 < index < len(cells)):
                if cells[index][:1] == "0" and re.fullmatch(
                    r"[1-9]\d{0,2},0\d\d", ",".join(cells[index - 1 : index + 1])
                ):
                    return f"a comma cuts off {cells[index]}; write plain digits"
        for cell in (cells[index] for index in self._unnamed if index < len(cells)):
            if NUMBER.fullmatch(cell):
                return f"{cell} stands in a column with no name"
        return None

    def _lacking(self, cells: list[str]) -> str | None:
        """A column that a short row cannot do without, as its cells may have moved left."""
        last = max(index for index, cell in enumerate(cells) if cell)
        # A word that another column takes has moved, unless its own column takes it too.
        takers = {index for index, is_word in self._words.items() if is_word(cells[last])}
        harmless = self._text_columns - (set() if last in takers else takers)
        absent = (self._all[i] for i in self._named if i > last and i not in harmless)
        return next((name for name in absent if not _REMARKS.fullmatch(name)), None)

    @cached_property
    def _text_columns(self) -> set[int]:
        """Those in which no row has a number."""
        text, numbers = {*self._words}, set[int]()
        for _, cells in itertools.islice(self._rows(), self._max_cells // len(self._all)):
            for index, cell in enumerate(cells):
                if cell:
                    (numbers if NUMBER.fullmatch(re.sub(r"[-' _]", "", cell)) else text).add(index)
        return text - numbers


def read_table(
    path: Path, text: str, is_header: Callable[[list[str]], bool], wanted: str, max_cells: int
) -> Table:
    if text.count("\n") > max_cells:  # Blank lines hold no cells, and would each be looked at.
        raise InputError(f"{path} has more than the limit of {max_cells:,} lines")
    if (header := find_header(text, is_header)) is None:
        raise InputError(f"{path}: found no header row with {wanted}")
    return Table(path, text, header, max_cells)
