"""Reads rows of JSON as a stream: JSON Lines, one array, or objects that span several lines."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from surefoot.engine.jobs.input_file import MARKDOWN_FENCE, NOT_TEXT_ADVICE, Entry, InputFile, is_decoded, stripped
from surefoot.errors import OptionError, one_line

_CHUNK_CHARS = 1 << 16
_COMMENT_STARTS = ("#", "//", MARKDOWN_FENCE)
_DECODER = json.JSONDecoder(strict=False)  # which allows a bare tab in a string
_NOT_BETWEEN_VALUES = re.compile(r"[^\s,\ufeff\x1a]")
# An array of objects or strings, or an object whose first key is on a later line.
_MULTI_LINE_START = re.compile(r'\s*(\[\s*([{"]|\]\s*$)|\{[ \t]*\n)')


def starts_as_json(source: InputFile) -> bool:
    with source.open() as text:
        return re.match(r'\s*(\[\s*)?\{\s*"', text.read(_CHUNK_CHARS)) is not None


def read_json_rows(source: InputFile, key_for_strings: str | None = None) -> Iterator[Entry]:
    """Yields an entry for each value. One that is a string is put under `key_for_strings`, if that is given."""
    with source.open() as text:
        is_multi_line = _MULTI_LINE_START.match(text.read(_CHUNK_CHARS))
    with source.open() as text:
        if is_multi_line:
            for number, value in enumerate(_Values(source, text), 1):
                yield _entry(f"row {number}", value, key_for_strings)
        else:
            for number, line in enumerate(map(stripped, text), 1):
                if line and not line.startswith(_COMMENT_STARTS):
                    yield _line_entry(f"line {number}", line, key_for_strings)


def _line_entry(place: str, line: str, key_for_strings: str | None) -> Entry:
    try:
        entry = _entry(place, _DECODER.decode(line.removesuffix(",")), key_for_strings)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else one_line(error)
        return Entry(place, problem=f"it is not valid JSON ({reason}); correct it")
    if not is_decoded(line):
        return Entry(place, entry.values, f"it has bytes that are not UTF-8; {NOT_TEXT_ADVICE}")
    return entry


def _entry(place: str, value: Any, key_for_strings: str | None) -> Entry:
    if isinstance(value, str) and key_for_strings is not None:
        return Entry(place, {key_for_strings: value})
    if not isinstance(value, dict):
        return Entry(place, problem="it is not a JSON object; write one for each row")
    return Entry(place, value)


class _Values:
    """The items of one array, or values that follow each other. Past a mistake, no row's start can be found."""

    def __init__(self, source: InputFile, text: IO[str]) -> None:
        self._source = source
        self._text = text
        self._buffer = ""
        self._position = 0
        self._num_dropped_lines = 0

    def __iter__(self) -> Iterator[Any]:
        end_mark = ""
        if self._peek() == "[":
            end_mark = "]"
            self._position += 1
        while self._peek() != end_mark:
            yield self._decode()
        self._position += len(end_mark)
        if self._peek():
            raise self._error("more follows the array; give one array, or an object on each line")

    def _peek(self) -> str:
        """Skips to the next value, and returns its first character. That is empty at the end of the file."""
        while (found := _NOT_BETWEEN_VALUES.search(self._buffer, self._position)) is None:
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def _decode(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except (ValueError, RecursionError) as error:
                if not self._read_more():
                    reason = error.msg if isinstance(error, json.JSONDecodeError) else one_line(error)
                    raise self._error(f"{reason}; correct it") from None
                continue
            if end < len(self._buffer) or not self._read_more():  # a number may go on
                self._position = end
                return value

    def _read_more(self) -> bool:
        """Drops what has been read, and at least doubles the rest. At the end of the file it changes nothing."""
        more = self._text.read(max(_CHUNK_CHARS, len(self._buffer) - self._position))
        if more:
            self._num_dropped_lines += self._buffer.count("\n", 0, self._position)
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)

    def _error(self, problem: str) -> OptionError:
        line_number = 1 + self._num_dropped_lines + self._buffer.count("\n", 0, self._position)
        return self._source.error(f"is not valid JSON in the row that starts at line {line_number}: {problem}")
