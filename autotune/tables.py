"""Tables of text, as spreadsheets, terminals, Markdown, numpy and pandas leave them.

`find_header` finds the header among titles and comments, and with it the delimiter. A `TextTable`
yields the rows below, and refuses one whose cells may have moved to the wrong columns. The `parse_`
functions at the end read the value in one cell.
"""

import csv
import io
import itertools
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from autotune.errors import InputError, warn
from autotune.files import numbered_lines

MAX_TITLE_LINES = 50
MAX_HEADER_LENGTH = 100_000
MAX_COLUMNS = 5000

_BOX_BARS = re.compile("[\u2502\u2503\u2551]")
_RULE = re.compile(r"[-=:+|,;\s\u2500-\u257f]*")
_COMMENT = re.compile(r"\s*(?:#+(?: |$)|//)")
_TRAILING_COMMENT = re.compile(r'(?<=\w) {1,99}# \w[^"|]{0,1000}$')
_NUMBER = re.compile(r"\d[\d.,eE+]*")
_WORD = re.compile(r'"[^"]*"|\S+')
_PHRASE = re.compile(r"\S+(?: \S+)*")
_EMPHASIS = re.compile(r"(\*\*|__|`)(.+)\1")
_FRAME_SIZE = re.compile(r"\[\d+ rows x \d+ columns\]\s*")
_REMARK_COLUMN = re.compile(r"(?i)notes?|comments?|remarks?|description")
_TOTALS_LABEL = re.compile(r"(?i)((grand |sub-?)?totals?|sum):?")

_IsHeader = Callable[[list[str]], bool]
_NumberedCells = Iterator[tuple[int, list[str]]]


class TableHeader(NamedTuple):
    line: int
    text: str
    delimiter: str
    """A space stands for columns that are aligned with any number of spaces."""
    first_row: str = ""


def find_header(text: str, is_header: _IsHeader) -> TableHeader | None:
    """Return the last line above the first number whose names satisfy `is_header`.

    Failing that, the header is a comment just above a row of as many numbers, as numpy writes it.
    """
    found, comment, above, titles = None, None, "", 0
    for number, line in numbered_lines(text):
        if _RULE.fullmatch(line := _BOX_BARS.sub("|", line)):
            continue
        is_marked = line.lstrip().startswith("#")  # As in #M,N,K, but also in #,M,N,K.
        is_comment = _COMMENT.match(line) or (is_marked and found)
        # A name may hold a #, so one begins a comment only if the rest is a header too.
        readings = () if is_comment else (_TRAILING_COMMENT.sub("", line), line)
        if header := next(_headers_among(number, readings, is_header), None):
            found = header
        elif is_marked or is_comment:
            comment = number, line
            continue
        elif found and re.search(r'(?<![^\s,;|"])\d', line):
            return found._replace(first_row=line)
        elif comment and (header := _header_in_comment(*comment, above, line, is_header)):
            return header
        comment, above, titles = None, line, titles + 1
        if titles == MAX_TITLE_LINES:
            break
    return found


def _headers_among(
    number: int, readings: Iterable[str], is_header: _IsHeader
) -> Iterator[TableHeader]:
    """Yield each reading of a line that its commonest delimiter splits into a header."""
    for line in dict.fromkeys(readings):
        delimiter = max(",;\t|", key=line.count)
        if delimiter not in line and " " in line.strip():
            delimiter = " "
        if line.count('"') % 2 == 0:  # Otherwise it is part of a cell that has several lines.
            names = [name for name in map(_column_name, _split(line, delimiter)) if name]
            if names and is_header(names):
                yield TableHeader(number, line, delimiter)


def _header_in_comment(
    number: int, comment: str, above: str, row: str, is_header: _IsHeader
) -> TableHeader | None:
    # In an aligned table, the # may instead head a column of row numbers.
    for header in _headers_among(number, (comment.replace("#", " ", 1), comment), is_header):
        names, cells, title = (_split(text, header.delimiter) for text in (header.text, row, above))
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
        if len(title) != len(names) == len(cells) and numbers >= min(3, len(names)):
            return header._replace(first_row=row)
    return None


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return [word.strip('"') for word in _WORD.findall(line[:MAX_HEADER_LENGTH])]
    reader = csv.reader([line[:MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _column_name(cell: str) -> str:
    """Return the name in a header's cell. A column of row numbers has none."""
    return "" if re.fullmatch(r"#|Unnamed: \d+", name := _unemphasised(cell)) else name


def _unemphasised(cell: str) -> str:
    return match[2] if (match := _EMPHASIS.fullmatch(cell)) else cell


class TextTable:
    """Yields each row's line number and its cells by the columns' names.

    Comments, rules, totals and blank rows are left out. A row that does not line up with the header
    is refused, unless that is harmless. The `numeric` columns, named in lower case, always hold a
    number, so no cell can be pushed into one unnoticed. A row may end before columns of text. For a
    column that is known to hold text, `word_test` gives a test for the words that belong there.
    """

    def __init__(
        self,
        path: Path,
        text: str,
        is_header: _IsHeader,
        wanted: str,
        max_cells: int,
        numeric: Collection[str] = (),
        word_test: Callable[[str], Callable[[str], object] | None] = lambda name: None,
    ) -> None:
        """`wanted` describes the header, for the error if there is none."""
        if text.count("\n") > max_cells:  # Blank lines hold no cells, and would each be looked at.
            raise InputError(f"{path} has more than the limit of {max_cells:,} lines")
        if (header := find_header(text, is_header)) is None:
            raise InputError(f"{path}: found no header row with {wanted}")
        self._path, self._text, self._header, self._max_cells = path, text, header, max_cells
        pieces = header.text.split(header.delimiter.strip(" ") or None, MAX_COLUMNS)
        if len(pieces) > MAX_COLUMNS or len(header.text) > MAX_HEADER_LENGTH:
            raise InputError(
                f"{path}: its header is over the limit of {MAX_COLUMNS:,} columns or "
                f"{MAX_HEADER_LENGTH:,} characters"
            )
        self._aligned = _AlignedColumns(header) if header.delimiter == " " else None
        cells = self._aligned.names if self._aligned else _split(header.text, header.delimiter)
        self._header_cells, self._width = cells, len(cells)
        self._named = {i: name for i, name in enumerate(map(_column_name, cells)) if name}
        self._unnamed = [i for i in range(min(self._named), len(cells)) if not cells[i]]
        self._numeric = [i for i, name in self._named.items() if name.lower() in numeric]
        self._word_tests = {i: test for i, name in self._named.items() if (test := word_test(name))}
        self.names = list(self._named.values())
        if repeated := [name for name, times in Counter(self.names).items() if times > 1]:
            raise InputError(f"{path}: the header has two columns called {repeated[0]!r}")

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        path, totals, rows = self._path, _Totals(), self._rows()
        first = list(itertools.islice(rows, 2))
        usual_width = min((len(cells) for _, cells in first), default=0)
        for count, (line, cells) in enumerate(itertools.chain(first, rows), 1):
            if count * self._width > self._max_cells:
                raise InputError(f"{path} has more than the limit of {self._max_cells:,} cells")
            padded = cells + [""] * (self._width - len(cells))
            if self._numeric:
                is_complete = all(padded[i][:1].isdigit() for i in self._numeric)
            else:
                is_complete = all(padded[i] for i in self._named)
            if totals.is_total(cells, is_complete):
                if is_complete:
                    warn(f"{path}, line {line}: it adds up the rows above, so it is left out")
            elif fault := self._width_fault(cells, usual_width) or self._shift_fault(cells):
                raise InputError(f"{path}, line {line}: {fault}")
            else:
                yield line, {name: padded[i] for i, name in self._named.items()}

    def _rows(self) -> _NumberedCells:
        """Yield every cell of each row that is no comment, rule, blank or repeated header."""
        below = itertools.islice(numbered_lines(self._text), self._header.line, None)
        lines = ("" if _COMMENT.match(line) or _RULE.fullmatch(line) else line for _, line in below)
        rows = self._aligned_rows(lines, self._aligned) if self._aligned else self._csv_rows(lines)
        for number, cells in rows:
            filled = [cell for cell in cells if cell]
            if filled and not self._is_comment(filled) and cells != self._header_cells:
                yield number, cells

    def _is_comment(self, filled: list[str]) -> bool:
        """Recognise a comment that a spreadsheet has quoted, or that has no space after its #."""
        if len(filled) == 1 and len(self.names) > 1:
            return filled[0].startswith("#")
        return 0 in self._numeric and filled[0].startswith("#") and filled[0][1:].isdecimal()

    def _aligned_rows(self, lines: Iterator[str], columns: "_AlignedColumns") -> _NumberedCells:
        for number, line in enumerate(lines, self._header.line + 1):
            if not line or line.split() == self._header.text.split() or _FRAME_SIZE.fullmatch(line):
                continue
            if cells := columns.cells(line):
                yield number, cells
            elif not re.fullmatch(r"(?i)\s*(#|totals?:?\s+\S+\s*$).*", line):
                raise InputError(
                    f"{self._path}, line {number}: its cells do not line up with the header's "
                    f"{len(self.names)} columns; align them, or separate them with commas"
                )

    def _csv_rows(self, lines: Iterator[str]) -> _NumberedCells:
        delimiter, begins = self._header.delimiter, self._header.line + 1
        texts = (self._without_prose(line) + "\n" for line in lines)
        reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                ends = self._header.line + reader.line_num
                if ends > begins:  # A quoted cell has several lines, of which none may be a row.
                    later = (line for cell in cells for line in cell.split("\n")[1:])
                    if any(line.count(delimiter) >= len(self.names) - 1 for line in later):
                        raise csv.Error("a quote opens here, and takes in the next row")
                cells = [cell.strip() for cell in cells]
                yield begins, list(map(_unemphasised, cells)) if delimiter == "|" else cells
                begins = ends + 1
        except csv.Error as error:
            raise InputError(f"{self._path}, line {begins}: {error}") from None

    def _without_prose(self, line: str) -> str:
        """Remove a comment after a row's last number, or a line of prose around Markdown."""
        if self._header.delimiter == "|":
            line = _BOX_BARS.sub("|", line)
            return line if re.search(r"[|\d]", line) else ""
        row = _TRAILING_COMMENT.sub("", line) if " # " in line else line
        is_whole = row.count(self._header.delimiter) == self._width - 1
        return row if is_whole and row[-1:].isdigit() else line

    def _width_fault(self, cells: list[str], usual_width: int) -> str | None:
        """Say why a row that is shorter or longer than the header cannot be trusted."""
        if len(cells) > self._width:
            # Empty cells at the end are harmless if a delimiter ends every row.
            is_usual = len(cells) == usual_width or max(self._named) in self._numeric
            if any(cells[max(self._named) + 1 :]) or not is_usual:
                return "more cells than the header has columns"
        elif len(cells) < self._width:
            last = max(i for i, cell in enumerate(cells) if cell)
            # A word that belongs in another column has moved left, unless it belongs here too.
            homes = {i for i, is_word in self._word_tests.items() if is_word(cells[last])}
            optional = self._text_columns if last in homes else self._text_columns - homes
            for i, name in self._named.items():
                if i > last and i not in optional and not _REMARK_COLUMN.fullmatch(name):
                    return f"fewer cells than the header has columns, so column {name} has none"
        return None

    def _shift_fault(self, cells: list[str]) -> str | None:
        """Say what shows that a comma within a number has pushed the later cells to the right."""
        for i in self._numeric if self._header.delimiter == "," else ():
            has_zero = 0 < i < len(cells) and cells[i][:1] == "0"
            if has_zero and re.fullmatch(r"[1-9]\d{0,2},0\d\d", f"{cells[i - 1]},{cells[i]}"):
                return f"a comma cuts off {cells[i]}; write plain digits"
        for i in self._unnamed:
            if i < len(cells) and _NUMBER.fullmatch(cells[i]):
                return f"{cells[i]} stands in a column with no name"
        return None

    @cached_property
    def _text_columns(self) -> set[int]:
        """The columns of text in which no row has a number."""
        text, numbers = set(self._word_tests), set[int]()
        for _, cells in itertools.islice(self._rows(), self._max_cells // self._width):
            for i, cell in enumerate(cells):
                if cell:
                    (numbers if _NUMBER.fullmatch(re.sub(r"[-' _]", "", cell)) else text).add(i)
        return text - numbers


class _AlignedColumns:
    """Places cells that only spaces set apart. A cell may be blank or have several words."""

    def __init__(self, header: TableHeader) -> None:
        self._is_padded = "  " in header.text.strip()
        first = self._words(header.first_row)
        has_long_names = self._is_padded and len(first) < len(_WORD.findall(header.text))
        names = list((_PHRASE if has_long_names else _WORD).finditer(header.text))
        self.names = [name[0].strip('"') for name in names]
        self._spans = [name.span() for name in names]
        has_extra_number = len(first) > len(names) and first[0][0].isdecimal()
        if has_extra_number and first[0].end() < self._spans[0][0]:  # The index of a data frame.
            self.names.insert(0, "")
            self._spans.insert(0, (0, 1))

    def cells(self, line: str) -> list[str] | None:
        """Return None if the cells cannot be placed with certainty."""
        words = self._words(line)
        one_each = [word[0].strip('"') for word in words] if len(words) == len(self.names) else None
        if one_each and "  " not in line.rstrip():
            return one_each
        if placed := self._by_position(line[: words[-1].end()]):
            return placed
        return one_each if one_each and self._are_separate_cells(words) else None

    @staticmethod
    def _words(line: str) -> list[re.Match[str]]:
        return list(_WORD.finditer(line if '"' in line else re.sub(r"\s# .*", "", line)))

    def _by_position(self, line: str) -> list[str] | None:
        """Place the cells if each begins or ends where one column's name does."""
        cells = [""] * len(self.names)
        for start, end in self._cell_spans(line):
            columns = self._columns_over(start, end)
            if len(columns) != 1 or cells[columns[0]]:
                return None
            if start != self._spans[columns[0]][0] and end != self._spans[columns[0]][1]:
                return None
            cells[columns[0]] = line[start:end].strip('"')
        return cells

    def _cell_spans(self, line: str) -> Iterator[tuple[int, int]]:
        """Words that one space joins are one cell, unless they reach under several names."""
        for phrase in _PHRASE.finditer(line):
            start = phrase.start()
            if self._is_padded and len(self._columns_over(*phrase.span())) > 1:
                for word in _WORD.finditer(line, *phrase.span()):
                    if self._columns_over(*word.span()):
                        yield start, word.end()
                        start = word.end() + 1
            if start < phrase.end():
                yield start, phrase.end()

    def _columns_over(self, start: int, end: int) -> range:
        first = bisect_right(self._spans, start, key=itemgetter(1))
        return range(first, bisect_left(self._spans, end, key=itemgetter(0)))

    def _are_separate_cells(self, words: Sequence[re.Match[str]]) -> bool:
        """Return whether each word is a cell, in a row that has one word for each column."""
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


class _Totals:
    """Tells a row of totals by its numbers. A label is not enough: a kernel may be called `sum`."""

    def __init__(self) -> None:
        self._row_count = 0
        self._unsummed: list[list[str]] = []  # Rows are added up only when a label asks for it.
        self._sums: Counter[int] = Counter()
        self._subtotals: Counter[int] = Counter()

    def is_total(self, cells: list[str], is_complete: bool) -> bool:
        """Judge the next row. Every row must be shown, in order."""
        label = next(filter(None, cells), "")
        if _TOTALS_LABEL.fullmatch(label) and self._row_count:
            for numbers in map(_numbers_by_column, self._unsummed):
                self._sums.update(numbers)
                self._subtotals.update(numbers)
            self._unsummed.clear()
            own = _numbers_by_column(cells)
            has_few_numbers = not is_complete and 2 * len(own) < len(self._sums)
            may_be_a_twin = self._row_count == 1 and label.lower() == "sum"  # With the same sizes.
            adds_up = any(
                all(math.isclose(own[i], sums[i], rel_tol=1e-4) for i in own)
                for sums in (self._sums, self._subtotals)
            )
            if has_few_numbers or (adds_up and not may_be_a_twin):
                self._subtotals.clear()
                return True
        self._row_count += 1
        self._unsummed.append(cells)
        return False


def _numbers_by_column(cells: list[str]) -> dict[int, float]:
    numbers = (parse_float(re.sub(r"[, ']", "", cell)) for cell in cells)
    return {i: number for i, number in enumerate(numbers) if number is not None}


def parse_size(text: str, where: str) -> int:
    """Parse a positive whole number, also as a spreadsheet writes it: `4,096` or `4096.0`."""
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
    """Parse a finite number, a boolean or None. Anything else, or in single quotes, is text."""
    if len(cell) > 1 and cell[0] == cell[-1] == "'":
        return cell[1:-1]
    if (number := parse_float(cell)) is not None and math.isfinite(number):
        return int(number) if number.is_integer() else number
    return {"true": True, "false": False, "none": None}.get(cell.lower(), cell)


def parse_switch(text: str, where: str) -> bool:
    is_on = text.lower() in ("true", "yes", "y", "1", "1.0")
    if not is_on and text.lower() not in ("false", "no", "n", "0", "0.0", ""):
        raise InputError(f"{where}: {text!r} is neither True nor False")
    return is_on


def parse_keyword(text: str) -> str:
    """Return a word in plain lower case, without the spaces or the full stop that typing adds."""
    return normalize("NFKC", text).lower().strip(" .")


def parse_float(cell: str) -> float | None:
    """Parse a cell of a tool's output, where `nan` is a number. Any other word gives None."""
    try:
        return float(cell)
    except ValueError:
        return None


def csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(cells)  # So a cell with \r or \n is quoted.
    return line.getvalue().removesuffix("\r\n") + "\n"
