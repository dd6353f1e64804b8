"""Parses a large JSON text a piece at a time.

`json.loads` holds the GIL until it is done, which for 4 MiB of short keys or numbers stops every stream for 0.3 s.
Here the standard parser still reads every key and scalar, but is given only a piece of a long array or object at once.
"""

import json
import re
from collections.abc import Callable
from typing import Any

_PIECE_CHARS = 16 << 10  # about 1 ms of work
_DECODER = json.JSONDecoder()
_CLOSERS = {"[": "]", "{": "}"}
_SPACE = re.compile(r"[ \t\n\r]*")


def loads_in_pieces(body: bytes, between_pieces: Callable[[], None]) -> Any:
    """Returns what `json.loads` would, or raises `JSONDecodeError` where it would."""
    return _Parser(body.decode(json.detect_encoding(body), "surrogatepass"), between_pieces).parse()


class _Parser:
    def __init__(self, text: str, between_pieces: Callable[[], None]) -> None:
        self._text = text
        self._between_pieces = between_pieces
        self._position = 0
        self._piece_end = 0  # the next piece starts at the first item from here on

    def parse(self) -> Any:
        value = self._read_value()
        if self._peek():
            raise self._error("Extra data")
        return value

    def _read_value(self) -> Any:
        opener = self._peek()
        if opener not in _CLOSERS:
            return self._read_scalar()
        self._position += 1
        container: Any = [] if opener == "[" else {}
        if self._take(_CLOSERS[opener]):
            return container
        while True:
            if opener == "[":
                container += self._read_piece(opener) or [self._read_value()]
            else:
                container |= self._read_piece(opener) or {self._read_key(): self._read_value()}
            if self._take(_CLOSERS[opener]):
                return container
            if not self._take(","):
                raise self._error("Expecting ',' delimiter")

    def _read_piece(self, opener: str) -> Any:
        """If a piece is due, reads the items before its last comma as a container of their own.

        That text parses only if the comma is one of this container's. If it does not, nothing is read, and the piece's
        items are read one by one.
        """
        start = self._position
        if start < self._piece_end:
            return None
        self._between_pieces()
        self._piece_end = start + _PIECE_CHARS
        comma = self._text.rfind(",", start, self._piece_end)
        try:
            items = _DECODER.decode(opener + self._text[start : max(start, comma)] + _CLOSERS[opener])
        except json.JSONDecodeError:
            return None
        if items:
            self._position = self._piece_end = comma
        return items

    def _read_key(self) -> Any:
        if self._peek() != '"':
            raise self._error("Expecting property name enclosed in double quotes")
        key = self._read_scalar()
        if not self._take(":"):
            raise self._error("Expecting ':' delimiter")
        return key

    def _read_scalar(self) -> Any:
        value, self._position = _DECODER.raw_decode(self._text, self._position)
        return value

    def _peek(self) -> str:
        """Skips whitespace, and returns the next character, or nothing at the end."""
        space = _SPACE.match(self._text, self._position)
        assert space is not None
        self._position = space.end()
        return self._text[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        is_next = self._peek() == character
        self._position += is_next
        return is_next

    def _error(self, message: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(message, self._text, self._position)
