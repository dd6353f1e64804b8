"""Reads the rows of a CSV or TSV file as a stream. The header says which delimiter it has."""

import csv
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from surefoot.engine.jobs.input_file import MARKDOWN_FENCE, NOT_TEXT_ADVICE, Entry, InputFile, is_decoded, stripped
from surefoot.errors import one_line

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a file of one column, whose texts may have bare commas
_MAX_LINES_ABOVE_HEADER = 50


@dataclass(frozen=True)
class _Header:
    line_number: int
    names: list[str]
    delimiter: str
    has_spaces: bool  # after each delimiter

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    def has(self, column: str) -> bool:
        return any(same_name(name, column) for name in self.names)

    def reader(self, lines: Iterable[str], strict: bool) -> Any:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.has_spaces, strict=strict)


def same_name(name: str, wanted: str) -> bool:
    """Whether a column or key is the wanted one, but for case and spaces round it."""
    return stripped(name).casefold() == wanted.strip().casefold()


def read_table_rows(source: InputFile, column: str, id_column: str) -> Iterator[Entry]:
    """Yields an entry for each row below the header, which is the first line to have `column`."""
    csv.field_size_limit(sys.maxsize)
    header = _find_header(source, column, id_column)
    with source.open() as text:
        row_lines: list[str] = []  # those that the reader took for its last row
        reader = header.reader(_recorded(islice(text, header.line_number, None), row_lines), strict=True)
        while True:
            place = f"line {header.line_number + reader.line_num + 1}"
            row_lines.clear()
            problem = None
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                cells, problem = _cells_despite_quotes(source, header, place, row_lines)
            names = [stripped(cell) for cell in cells]
            if any(names) and names not in (header.names, [MARKDOWN_FENCE]):  # files that were joined repeat the header
                yield _entry(place, header, cells, problem)


def _recorded(lines: Iterable[str], record: list[str]) -> Iterator[str]:
    for line in lines:
        record.append(line)
        yield line


def _find_header(source: InputFile, column: str, id_column: str) -> _Header:
    with source.open() as text:
        lines = list(islice(text, _MAX_LINES_ABOVE_HEADER))
    for number, line in enumerate(lines, 1):
        readings = [_as_header(number, line, delimiter) for delimiter in (_NO_DELIMITER, *_DELIMITERS)]
        with_column = [reading for reading in readings if reading.has(column)]
        if not with_column:
            continue
        header = max(with_column, key=lambda reading: len(reading.names))
        # Below a line as wide as itself, it may be a row that happens to have the column's name in a cell.
        widths_above = {_as_header(0, above, header.delimiter).width for above in lines[: number - 1]}
        if header.width in widths_above and not header.has(id_column):
            break
        if header.names.count(next(name for name in header.names if same_name(name, column))) > 1:
            raise source.error(f"has two columns named {column!r}; rename one")
        return header
    first_line = next(filter(None, map(stripped, lines)), None)
    if first_line is None:
        raise source.error("is empty; give a file with rows")
    advice = "name the column with --text-column, or add a header" if is_decoded(first_line) else NOT_TEXT_ADVICE
    raise source.error(f"has no column {column!r}: its first line is {one_line(first_line, 200)!r}; {advice}")


def _as_header(number: int, line: str, delimiter: str) -> _Header:
    [cells] = csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
    return _Header(number, [stripped(cell) for cell in cells], delimiter, has_spaces=f"{delimiter} " in line)


def _cells_despite_quotes(
    source: InputFile, header: _Header, place: str, lines: list[str]
) -> tuple[list[str], str | None]:
    """The cells of a row whose quotes break CSV's rules, and its problem if they cannot be trusted."""
    advice = 'put each such cell in quotes, and write a quote inside it as ""'
    if len(lines) > 1:  # the later lines may be rows of their own
        raise source.error(f"has a quote that opens in the row at {place} and does not close properly; {advice}")
    line = lines[0].rstrip("\n")
    if header.delimiter in ("\t", _NO_DELIMITER):  # such files are often written with no quoting at all
        return line.split(header.delimiter), None
    return next(header.reader([line], strict=False)), f"its quotes do not pair up; {advice}"


def _entry(place: str, header: _Header, cells: list[str], problem: str | None) -> Entry:
    num_columns = len(header.names)
    if problem is None and any(map(stripped, cells[num_columns:])):
        problem = (
            f"it has {len(cells)} cells and the header has {num_columns}; "
            f"put quotes round a cell that holds {header.delimiter!r}"
        )
    return Entry(place, dict(zip(header.names, cells, strict=False)), problem)
