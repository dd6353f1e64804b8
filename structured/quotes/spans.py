"""Says where in the source each quote of a reply is."""

import json
import re
from collections.abc import Iterator, Mapping

from surefoot.structured.guard.parser import ShapeParser
from surefoot.structured.json_schema.pointers import json_pointer
from surefoot.structured.quotes.source import Source
from surefoot.structured.quotes.span_regex import SpanRegex

Span = tuple[int, int]

# A whole string, the quotation mark of one that was cut short, or punctuation.
_PIECE = re.compile(r'"(?:[^"\\]++|\\.)*+"|["\[\]{},:]', re.DOTALL)


class Quotes:
    """The quotes of one request. `parsers` has that of each tool with quotes by name, and the answer's under None."""

    def __init__(self, source: Source, parsers: Mapping[str | None, ShapeParser]) -> None:
        self.source = source
        self.parsers = parsers

    def spans(self, json_text: str, tool_name: str | None = None) -> dict[str, Span]:
        """The span of each quote in a reply or a call's arguments, by its JSON pointer. The text may be cut short.

        A value that occurs several times in the source gets its first span.
        """
        parser = self.parsers.get(tool_name)
        if parser is None:
            return {}
        spans = {}
        state = parser.start()
        num_parsed = 0
        for pointer, string in _string_values(json_text):
            closing_quote = string.end() - 1
            after = parser.consume_text(state, json_text[num_parsed:closing_quote])
            if after is None:
                break
            state = after
            num_parsed = closing_quote
            is_quote = any(isinstance(rest, SpanRegex) and rest.matches('"') for _, rest in state.candidates)
            if is_quote and (span := self.source.find(json.loads(string[0]))) is not None:
                spans[pointer] = span
        return spans


def _string_values(json_text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Each whole string that is not a key, with its JSON pointer."""
    path: list[str | int] = []
    is_key_next = False
    for piece in _PIECE.finditer(json_text):
        text = piece[0]
        if text == '"' or (text in "]}," and not path):
            return
        if text in "[{":
            path.append(0 if text == "[" else "")
        elif text in "]}":
            path.pop()
        elif text == ",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else ""
        elif is_key_next:
            path[-1] = json.loads(text, strict=False)
        elif text != ":":
            yield json_pointer("", *path), piece
        is_key_next = text in "{," and isinstance(path[-1], str)
