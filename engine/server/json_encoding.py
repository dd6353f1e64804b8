"""JSON and server-sent events as the server writes them.

A large value is never built whole. Its long lists are made an item at a time, while its text is written in pieces.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

DONE_EVENT = "data: [DONE]\n\n"

# It writes ASCII, so that no character of a reply can pass for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
to_json = _ENCODER.encode


class SharedItems:
    """Items that several `LazyList`s hold. Each is encoded once, and its text is kept."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._unencoded = map(to_json, items)
        self._texts: list[str] = []

    def texts(self) -> Iterator[str]:
        yield from self._texts
        for text in self._unencoded:
            self._texts.append(text)
            yield text


class LazyList:
    """A JSON array of the items of its parts, which are made as they are written. The items are plain JSON values."""

    def __init__(self, *parts: Iterable[Any] | SharedItems) -> None:
        self._parts = parts

    def pieces(self) -> Iterator[str]:
        yield "["
        separator = ""
        for part in self._parts:
            for text in part.texts() if isinstance(part, SharedItems) else map(to_json, part):
                yield separator + text
                separator = ","
        yield "]"


class RawJson(NamedTuple):
    """A value that is already JSON text."""

    text: str


def json_pieces(value: Any) -> Iterator[str]:
    """Yields the text of a value that may hold `LazyList`s and `RawJson`.

    An iterator is an array whose items may hold them too.
    """
    if isinstance(value, LazyList):
        yield from value.pieces()
    elif isinstance(value, RawJson):
        yield value.text
    elif isinstance(value, dict):
        yield from object_pieces(value.items())
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from json_pieces(item)
        yield "]"
    else:
        yield to_json(value)


def object_pieces(fields: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """Yields the text of an object. Each field is asked for only once the one before it has been written."""
    yield "{"
    for index, (name, value) in enumerate(fields):
        yield f"{',' if index else ''}{to_json(name)}:"
        yield from json_pieces(value)
    yield "}"


def data_event(json_text: str) -> str:
    return f"data: {json_text}\n\n"


def named_event(event: dict[str, Any]) -> str:
    """A server-sent event that is named after its `type`, as in the Responses and Messages APIs."""
    return f"event: {event['type']}\n" + data_event("".join(json_pieces(event)))


def count_events(body: bytes) -> int:
    """The number of events that end in this part of a stream."""
    return body.count(b"\n\n")
