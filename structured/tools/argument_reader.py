"""Translates a call's arguments into JSON as they are written, by the rules of an `ArgumentSyntax`."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.structured.matching.roles import Role
from surefoot.structured.tools.argument_syntax import ArgumentSyntax, Move, Place, Rules

NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_CONTAINER_TYPES = {b"[": "array", b"{": "object"}


def escaped(text: bytes) -> bytes:
    """The text as it stands between the quotes of a JSON string. It may start or end within a character."""
    return NEEDS_ESCAPE.sub(lambda match: json.dumps(match[0].decode())[1:-1].encode(), text)


class Translation(NamedTuple):
    reader: "ArgumentReader"
    json: bytes
    rest: bytes  # what has not been read: in the end, the text past the arguments


class ArgumentReader(NamedTuple):
    """An immutable position in a call's arguments. The opening brace of their JSON is taken as written."""

    syntax: ArgumentSyntax
    place: Place = Place.START
    quote: str = ""  # of the open string
    brackets: bytes = b""  # those that are open within the value, outermost first
    held: bytes = b""  # text whose meaning depends on what follows
    key: bytes | None = None  # the key so far, while it may be one whose type the schema gives

    @property
    def rules(self) -> Rules:
        return self.syntax.rules(self.place, self.quote, self.brackets[-1:])

    @property
    def is_in_text(self) -> bool:
        """Whether any text may come next, as in a key or a string, and only some has a meaning of its own."""
        return self.place in (Place.STRING, Place.KEY, Place.SPACED_KEY)

    @property
    def role(self) -> Role:
        if self.place is Place.LITERAL:
            return Role.BARE
        return Role.STRING if self.place is Place.STRING and not self.held else Role.STRUCTURE

    def read(self, data: bytes) -> Translation | None:
        """Reads until `data` or the arguments end. Returns None if the text breaks the format."""
        reader = self._replace(held=b"") if self.held else self
        text = self.held + data
        translated = b""
        while text and reader.place is not Place.END:
            if reader.is_in_text:
                step: Translation | None = reader._read_text(text)
            elif reader.place is Place.VALUE:
                step = reader._read_start_of_value(text)
            else:
                step = reader._read_move(text)
            if step is None:
                return None
            reader = step.reader
            translated += step.json
            text = step.rest
        return Translation(reader, translated, text)

    def readings(self) -> list[bytes]:
        """The JSON that the held text may turn out to stand for. The reply can go on only if one of these is valid."""
        if not self.held:
            return [b""]
        if self.place is Place.VALUE:
            as_string = self._move(Move('"', Place.STRING), self.held)
            as_literal = self._move(Move("", Place.LITERAL), self.held)
            steps = ((start, start.reader.read(start.rest)) for start in (as_string, as_literal))
            return [start.json + end.json + text for start, end in steps if end for text in end.reader.readings()]
        as_text = [escaped(self.held)] if self.is_in_text else []
        finished = (step for _, step in self.completions())
        return as_text + [step.json + text for step in finished for text in step.reader.readings()]

    def completions(self) -> Iterator[tuple[bytes, Translation]]:
        """Each text that would complete a move from here, with the result of reading it."""
        rules = self.rules
        starts = list(rules.starts_at_end(self.held)) if self.is_in_text and self.held else [self.held]
        for start in starts:
            for text in rules.texts:
                step = self.read(text[len(start) :]) if text.startswith(start) else None
                if step is not None:
                    yield text[len(start) :], step

    def as_text(self) -> Translation | None:
        """Where ordinary text would lead: to a key or a string, with nothing held. None if it may not come here."""
        reader = self._replace(held=b"")
        if self.is_in_text:
            return Translation(reader._with_text(self.held), escaped(self.held), b"")
        default = Move('"', Place.STRING) if self.place is Place.VALUE else self.rules.default
        if default is None:
            return None
        start = reader._move(default, b"")
        return Translation(start.reader._with_text(self.held), start.json + escaped(self.held), b"")

    def _read_text(self, text: bytes) -> Translation:
        if self.place is Place.SPACED_KEY:
            return Translation(self._replace(place=Place.KEY), b"", text.removeprefix(b" "))
        rules = self.rules
        match = rules.pattern.search(text)
        if match is None:
            held = next(rules.starts_at_end(text), b"")
            content = text[: len(text) - len(held)]
            return Translation(self._with_text(content)._replace(held=held), escaped(content), b"")
        content = text[: match.start()]
        step = self._with_text(content)._move(rules.moves[match[0]], text[match.end() :])
        return step._replace(json=escaped(content) + step.json)

    def _read_move(self, text: bytes) -> Translation | None:
        rules = self.rules
        match = rules.pattern.match(text)
        if match is not None:
            return self._move(rules.moves[match[0]], text[match.end() :])
        if rules.is_start(text):
            return Translation(self._replace(held=text), b"", b"")
        return None if rules.default is None else self._move(rules.default, text)

    def _read_start_of_value(self, text: bytes) -> Translation:
        """Settles whether a value is a string. It is one unless it reads as another type that the schema allows."""
        value_type = self.syntax.type_of(self.key)
        is_literal = _CONTAINER_TYPES.get(text[:1]) in value_type.types
        match = self.syntax.scalar_pattern(value_type).match(text, partial=True)
        if match is not None:
            if match.partial:
                return Translation(self._replace(held=text), b"", b"")
            is_literal = self.syntax.is_literal(match[1].decode(), value_type)
        return self._move(Move("", Place.LITERAL) if is_literal else Move('"', Place.STRING), text)

    def _with_text(self, text: bytes) -> "ArgumentReader":
        if self.place is Place.SPACED_KEY and text:
            return self._replace(place=Place.KEY)
        if self.key is None or not text:
            return self
        key = self.key + text
        return self._replace(key=key if self.syntax.may_become_named_key(key) else None)

    def _move(self, move: Move, rest: bytes) -> Translation:
        translated = move.json.encode()
        place = move.place
        brackets = self.brackets
        if not self.is_in_text:
            if translated in _CONTAINER_TYPES:
                brackets += translated
            elif translated in (b"]", b"}"):
                brackets = brackets[:-1]
        key = None
        if place is Place.KEY and self.syntax.is_typed_by_schema:
            key = b""
        elif place is Place.VALUE:
            types = self.syntax.type_of(self.key).types
            if "string" not in types:
                place = Place.LITERAL
            elif len(types) == 1:
                place = Place.STRING
                translated += b'"'
            else:
                key = self.key
        reader = ArgumentReader(self.syntax, place, move.quote, brackets, b"", key)
        return Translation(reader, translated, move.reread.encode() + rest)
