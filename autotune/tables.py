"""Tables as spreadsheets, terminals, Markdown, numpy and pandas leave them.

Finding a table's header, and with it the delimiter, among titles and comments.

Telling a row of totals by its numbers. Its label is not enough: a kernel may be called `sum`.

Rows whose cells are set apart by spaces, as a terminal, pandas or numpy prints them.

The cells of delimited text: the values that they hold, and how a row of them is written.
"""

import csv
import io
import itertools
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any
from unicodedata import normalize

from autotune.errors import InputError, warn
from autotune.files import numbered_lines

_YES, _NO = ("true", "yes", "y", "1", "1.0"), ("false", "no", "n", "0", "0.0", "")


def parse_size(text: str, where: str) -> int:
    """A positive whole number, also as a spreadsheet writes it: `4,096` or `4096.0`."""
    text = text.strip()
    if text.isdecimal() and len(text) <= 18 and int(text):
        return int(text)
    if not text:
        raise InputError(f"{where}: it has no value")
    # numpy writes every digit, but a spreadsheet rounds what it shows as 1.64E+04.
    power = re.fullmatch(r"\d\.?(\d{0,30})[eE]\+?(\d\d?)", text)
    if power and len(power[1]) >= int(power[2]) and (number := Decimal(text)) == int(number):
        return parse_size(str(int(number)), where)
    if re.fullmatch(r"[1-9]\d{0,2}\.000|[\d.,]+[eE]\+?\d+", text):
        raise InputError(f"{where}: {text!r} is ambiguous; write the size as plain digits")
    grouped = re.fullmatch(r"([1-9]\d{0,2}([,.' _\u202f])\d{3}(?:\2\d{3})*)(?:[.,]0{1,2})?", text)
    plain = re.fullmatch(r"(\d{1,18})(?:[.,]0+)?", text)
    if (match := grouped or plain) and (size := int(re.sub(r"\D", "", match[1]))):
        return size
    raise InputError(f"{where}: {text!r} is not a positive whole number")


def parse_value(cell: str) -> Any:
    """A number, a boolean, None or text. What is in single quotes is text."""
    if len(cell) > 1 and cell[0] == cell[-1] == "'":
        return cell[1:-1]
    with suppress(ValueError):
        if math.isfinite(number := float(cell)):
            return int(number) if number.is_integer() else number
    return {"true": True, "false": False, "none": None}.get(cell.lower(), cell)


def parse_switch(text: str, where: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise InputError(f"{where}: {text!r} is neither True nor False")
    return text.lower() in _YES


def parse_keyword(text: str) -> str:
    """In lower case and plain letters, without the spaces or the full stop that typing adds."""
    return normalize("NFKC", text).lower().strip(" .")


def number_in(cell: str) -> float | None:
    """A cell of a tool's output, where `nan` is a number and other words are not."""
    try:
        return float(cell)
    except ValueError:
        return None


def csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(cells)  # So that both are quoted in a cell.
    return line.getvalue().removesuffix("\r\n") + "\n"


_WORD = re.compile(r'"[^"]*"|\S+')
_PHRASE = re.compile(r"\S+(?: \S+)*")
_COMMENT = re.compile(r"\s# .*")

Span = tuple[int, int]


def words_of(line: str) -> list[str]:
    return [word.strip('"') for word in _WORD.findall(line)]


class AlignedColumns:
    """A cell may be blank or have two words, so counting words is not enough to place them."""

    def __init__(self, header: str, first_row: str) -> None:
        self._is_padded = "  " in header.strip()
        first = self._words(first_row)
        has_long_names = self._is_padded and len(first) < len(words_of(header))
        names = list((_PHRASE if has_long_names else _WORD).finditer(header))
        self.header = [name[0].strip('"') for name in names]
        self._spans = [name.span() for name in names]
        has_extra_number = len(first) > len(names) and first[0][0].isdecimal()
        if has_extra_number and first[0].end() < self._spans[0][0]:  # The index of a data frame.
            self.header.insert(0, "")
            self._spans.insert(0, (0, 1))

    def cells(self, line: str) -> list[str] | None:
        """None if they cannot be placed with certainty."""
        words = self._words(line)
        is_full = len(words) == len(self.header)
        if is_full and "  " not in line.rstrip():
            return [word[0].strip('"') for word in words]
        if placed := self._by_position(line[: words[-1].end()]):
            return placed
        return [word[0].strip('"') for word in words] if is_full and self._is_apart(words) else None

    @staticmethod
    def _words(line: str) -> list[re.Match[str]]:
        return list(_WORD.finditer(line if '"' in line else _COMMENT.sub("", line)))

    def _by_position(self, line: str) -> list[str] | None:
        """Each cell begins or ends where its column's name does."""
        cells = [""] * len(self.header)
        for start, end in self._cell_spans(line):
            columns = self._under((start, end))
            if len(columns) != 1 or cells[columns[0]]:
                return None
            if start != self._spans[columns[0]][0] and end != self._spans[columns[0]][1]:
                return None
            cells[columns[0]] = line[start:end].strip('"')
        return cells

    def _cell_spans(self, line: str) -> Iterator[Span]:
        """Words that one space joins are one cell, unless they reach under several names."""
        for phrase in _PHRASE.finditer(line):
            start = phrase.start()
            if self._is_padded and len(self._under(phrase.span())) > 1:
                for word in _WORD.finditer(line, *phrase.span()):
                    if self._under(word.span()):
                        yield start, word.end()
                        start = word.end() + 1
            if start < phrase.end():
                yield start, phrase.end()

    def _under(self, span: Span) -> range:
        """The columns whose names it overlaps."""
        first = bisect_right(self._spans, span[0], key=itemgetter(1))
        return range(first, bisect_left(self._spans, span[1], key=itemgetter(0)))

    def _is_apart(self, words: Sequence[re.Match[str]]) -> bool:
        """Whether each word is a cell, in a row that has one for each column."""
        if not self._is_padded:
            return True
        first, (second_start, second_end) = words[0], self._spans[1]
        if first.start() == second_start or (first.start() and first.end() == second_end):
            return False
        # After text, one space ends a cell only if the text leaves no room for more.
        return all(
            right.start() - left.end() > 1 or left[0][0].isdigit() or left.end() >= start - 1
            for left, right, (start, _) in zip(words, words[1:], self._spans[1:], strict=False)
        )


_LABEL = re.compile(r"(?i)((grand |sub-?)?totals?|sum):?")


class Totals:
    def __init__(self) -> None:
        self._rows = 0
        self._section: list[list[str]] = []
        """The rows since the last totals. They are added up only when a label asks for it."""
        self._section_sums: Counter[int] = Counter()
        self._sums: Counter[int] = Counter()

    def is_total(self, cells: list[str], is_complete: bool) -> bool:
        """To be asked of each row in turn."""
        label = next(filter(None, cells), "")
        if _LABEL.fullmatch(label) and self._rows and self._sums_up(cells, label, is_complete):
            self._section_sums.clear()
            return True
        self._rows += 1
        self._section.append(cells)
        return False

    def _sums_up(self, cells: list[str], label: str, is_complete: bool) -> bool:
        for row in self._section:
            self._sums.update(numbers := _numbers(row))
            self._section_sums.update(numbers)
        self._section.clear()
        own = _numbers(cells)
        if not is_complete and 2 * len(own) < len(self._sums):  # Too few numbers for a row.
            return True
        if self._rows == 1 and label.lower() == "sum":  # Two kernels may well share their sizes.
            return False
        return any(
            all(math.isclose(number, sums[column], rel_tol=1e-4) for column, number in own.items())
            for sums in (self._sums, self._section_sums)
        )


def _numbers(cells: list[str]) -> dict[int, float]:
    numbers = (number_in(re.sub(r"[, ']", "", cell)) for cell in cells)
    return {column: number for column, number in enumerate(numbers) if number is not None}


MAX_TITLE_LINES = 50
MAX_HEADER_LENGTH = 100_000

BARS = re.compile("[\u2502\u2503\u2551]")
COMMENT = re.compile(r"\s*(?:#+(?: |$)|//)")
TRAILING_COMMENT = re.compile(r'(?<=\w) {1,99}# \w[^"|]{0,1000}$')
RULE = re.compile(r"[-=:+|,;\s\u2500-\u257f]*")
NUMBER = re.compile(r"\d[\d.,eE+]*")

_DELIMITERS = ",;\t|"
_EMPHASIS = re.compile(r"(\*\*|__|`)(.+)\1")
_ROW_NUMBERS = re.compile(r"#|Unnamed: \d+")


@dataclass(frozen=True)
class Header:
    line: int
    text: str
    delimiter: str
    first_row: str = ""


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> Header | None:
    """The last line above the first number whose names satisfy `is_header`.

    Failing that, it is a comment just above a row of as many numbers, as numpy writes it.
    """
    found, comment, above, titles = None, None, "", 0
    for number, line in numbered_lines(text):
        if RULE.fullmatch(line := BARS.sub("|", line)):
            continue
        is_marked = line.lstrip().startswith("#")  # As in #M,N,K, but also in #,M,N,K.
        header = (
            None
            if COMMENT.match(line) or (is_marked and found)
            else _header(number, line, is_header)
        )
        if header:
            found = header
        elif is_marked or COMMENT.match(line):
            comment = number, line
            continue
        elif found and re.search(r'(?<![^\s,;|"])\d', line):
            return replace(found, first_row=line)
        elif comment and (commented := _commented_header(*comment, above, line, is_header)):
            return commented
        comment, above, titles = None, line, titles + 1
        if titles == MAX_TITLE_LINES:
            break
    return found


def _header(number: int, line: str, is_header: Callable[[list[str]], bool]) -> Header | None:
    # A name may hold a #, so one begins a comment only if the rest is a header too.
    for text in dict.fromkeys([TRAILING_COMMENT.sub("", line), line]):
        if delimiter := _delimiter(text, is_header):
            return Header(number, text, delimiter)
    return None


def _delimiter(line: str, is_header: Callable[[list[str]], bool]) -> str | None:
    """The line's commonest delimiter, if that splits it into a header."""
    if line.count('"') % 2:  # It is a part of a cell that has several lines.
        return None
    delimiter = max(_DELIMITERS, key=line.count)
    if delimiter not in line and " " in line.strip():
        delimiter = " "
    names = [
        name for name in column_names(split_cells(line[:MAX_HEADER_LENGTH], delimiter)) if name
    ]
    return delimiter if names and is_header(names) else None


def _commented_header(
    number: int, comment: str, above: str, row: str, is_header: Callable[[list[str]], bool]
) -> Header | None:
    # In an aligned table, the mark may instead head a column of row numbers.
    for line in (comment.replace("#", " ", 1), comment):
        if delimiter := _delimiter(line, is_header):
            names, cells, earlier = (
                split_cells(text[:MAX_HEADER_LENGTH], delimiter) for text in (line, row, above)
            )
            numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
            if len(earlier) != len(names) == len(cells) and numbers >= min(3, len(names)):
                return Header(number, line, delimiter, row)
    return None


def split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return words_of(line)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def column_names(cells: list[str]) -> list[str]:
    return ["" if _ROW_NUMBERS.fullmatch(name) else name for name in map(unemphasised, cells)]


def unemphasised(cell: str) -> str:
    return match[2] if (match := _EMPHASIS.fullmatch(cell)) else cell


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
