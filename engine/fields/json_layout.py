"""Finds where each value lies in JSON text that a grammar has allowed. The text may break off anywhere."""

import json
import re
from dataclasses import dataclass, field

from surefoot.structured.json_schema.pointers import json_pointer

_LEXEME = re.compile(rb'(?P<string>"(?:[^"\\]++|\\.?)*+(?P<closed>")?)|[{}\[\]:,]|[^\s"{}\[\]:,]+', re.DOTALL)
_WORDS = (b"true", b"false", b"null")


@dataclass(eq=False)
class ValueSpan:
    """One value's place in the text, in bytes."""

    pointer: str
    parent: "ValueSpan | None"
    lead: int  # the colon, comma or bracket before it; for the root, its own start
    start: int
    end: int
    first_byte: bytes
    is_complete: bool = False
    children: dict[str, "ValueSpan"] = field(default_factory=dict)  # by key or index; of a repeated key, the last

    @property
    def is_container(self) -> bool:
        return self.first_byte in b"{["

    @property
    def is_number(self) -> bool:
        return self.first_byte in b"-0123456789"

    def descendants(self) -> list["ValueSpan"]:
        """The value and all within it, in the order of the text."""
        found = [self]
        for value in found:  # the list grows during the loop
            found += value.children.values()
        return sorted(found, key=lambda value: value.start)


class JsonLayout:
    """The first JSON value in `text` from `start` on. `has_ended` says that nothing was to follow the text."""

    def __init__(self, text: bytes, start: int, has_ended: bool) -> None:
        self.text = text
        self.root: ValueSpan | None = None
        self._owners: dict[int, ValueSpan] = {}  # by the position of each byte of a lexeme
        self._lexeme_starts: set[int] = set()
        self._scan(start, has_ended)

    def owner_at(self, position: int) -> ValueSpan | None:
        """The innermost value that holds a byte. Keys and punctuation belong to their container."""
        return self._owners.get(position)

    def is_within_lexeme(self, position: int) -> bool:
        """Whether whitespace put before this byte would change a string, a number or a word."""
        return position in self._owners and position not in self._lexeme_starts

    def _scan(self, start: int, has_ended: bool) -> None:
        container: ValueSpan | None = None
        key: str | None = None  # of the next value, once it has been read
        lead = start
        for match in _LEXEME.finditer(self.text, start):
            lexeme = match[0]
            owner = container
            if container is not None and lexeme in b":,":
                lead = match.start()
            elif container is not None and lexeme in b"}]":
                container.end = match.end()
                container.is_complete = True
                container = container.parent
            elif container is not None and container.first_byte == b"{" and key is None:
                key = json.loads(lexeme) if match["closed"] else ""
            else:
                owner = self._add_value(container, key, lead, match, has_ended)
                key = None
                if owner.is_container:
                    container = owner
                    lead = match.start()
            assert owner is not None
            self._lexeme_starts.add(match.start())
            self._owners.update(dict.fromkeys(range(*match.span()), owner))
            if container is None:
                return

    def _add_value(
        self, parent: ValueSpan | None, key: str | None, lead: int, match: re.Match[bytes], has_ended: bool
    ) -> ValueSpan:
        value = ValueSpan("", parent, lead, match.start(), match.end(), match[0][:1])
        if value.is_container:
            value.end = len(self.text)
        elif value.is_number:
            value.is_complete = has_ended or match.end() < len(self.text)
        else:
            value.is_complete = bool(match["closed"]) or match[0] in _WORDS
        if parent is None:
            self.root = value
        else:
            step = str(len(parent.children)) if key is None else key
            value.pointer = json_pointer(parent.pointer, step)
            parent.children[step] = value
        return value
