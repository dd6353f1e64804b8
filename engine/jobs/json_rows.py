"""Reads rows of JSON as a stream: JSON Lines, one array, or objects that span several lines."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from surefoot.engine.jobs.input_file import MARKDOWN_FENCE, NOT_TEXT_ADVICE, Entry, InputFile, is_decoded, stripped
from surefoot.errors import one_line

_CHUNK_CHARS = 1 << 16
_COMMENT_STARTS = ("#", "//", MARKDOWN_FENCE)
_BETWEEN_VALUES = re.compile(r"[\s,\[\]\ufeff\x1a]*")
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
            for number, value in enumerate(_read_values(source, text), 1):
                yield _entry(f"row {number}", value, key_for_strings)
        else:
            for number, line in enumerate(map(stripped, text), 1):
                if line and not line.startswith(_COMMENT_STARTS):
                    yield _line_entry(f"line {number}", line, key_for_strings)


def _line_entry(place: str, line: str, key_for_strings: str | None) -> Entry:
    try:
        entry = _entry(place, json.loads(line.removesuffix(","), strict=False), key_for_strings)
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


def _read_values(source: InputFile, text: IO[str]) -> Iterator[Any]:
    """Yields the items of an array, or values that follow each other. Past a mistake, no row's start can be found."""
    decoder = json.JSONDecoder(strict=False)
    buffer = ""
    position = 0
    num_dropped_lines = 0
    while True:
        position = _BETWEEN_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(buffer, position)
            if end == len(buffer) and (more := text.read(_CHUNK_CHARS)):  # a number may go on
                buffer += more
                continue
        except (ValueError, RecursionError) as error:
            num_dropped_lines += buffer.count("\n", 0, position)
            buffer = buffer[position:]
            if more := text.read(max(_CHUNK_CHARS, len(buffer))):
                buffer += more
                position = 0
                continue
            if not buffer:
                return
            reason = error.msg if isinstance(error, json.JSONDecodeError) else one_line(error)
            place = f"the row that starts at line {num_dropped_lines + 1}"
            raise source.error(f"is not valid JSON in {place} ({reason}); correct it") from None
        position = end
        yield value
