"""The rules by which arguments that are not JSON are translated into it: for each place, the texts that mean something.

`ArgumentReader` applies them. They check little, as the tool's JSON grammar checks their result.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

import regex

from surefoot.structured.tools.formats import ArgumentFormat
from surefoot.structured.tools.value_types import ANY_TYPE, ArgumentTypes, ValueType

_CACHED_SYNTAXES = 1024
_ANY_ARGUMENTS = ArgumentTypes()
_KEYWORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_PYTHON_QUOTES = ('"', "'")
# After a backslash, and in JSON. The digits of \u and \x follow as ordinary text. JSON has no \U, so the
# masks forbid it. Any other backslash is itself.
_ESCAPES = {**{letter: "\\" + letter for letter in '"\\ntrbfuU'}, "'": "'", "/": "/", "x": "\\u00"}
_SCALAR_PATTERNS = {
    "number": rb"-?(?:0|[1-9]\d{0,30})(?:\.\d{1,30})?(?:[eE][-+]?\d{1,3})?",
    "boolean": rb"[tT]rue|[fF]alse",
    "null": rb"null|None",
}
_GAPS = ("", " ", "\n", "\n\n", " \n", "\r\n", "\n\t", "\n ", "\n  ", "\n    ")
_TAG_THEN_TAG = re.compile(r"(\s*)(<[^<>]*>)(\s*)(<.*)", re.DOTALL)


class Place(Enum):
    START = auto()
    KEY_START = auto()  # in a nested object with bare keys, after a brace or a comma
    SPACED_KEY = auto()  # at the start of a key, which a space may come before
    KEY = auto()
    VALUE = auto()  # at the start of a value that may be a string without quotes
    STRING = auto()
    LITERAL = auto()  # in or after any other value, outside its strings
    END = auto()


class Move(NamedTuple):
    """What a text stands for, and where it leads."""

    json: str
    place: Place
    quote: str = ""  # that of the string which it leads into
    reread: str = ""  # the end of the text, which was only looked at and is read again from `place`


class Rules:
    """The moves of one place. Of two texts that mean the same, the template's comes first."""

    def __init__(self, moves: dict[str, Move], default: Move | None = None) -> None:
        self.moves = {text.encode(): move for text, move in moves.items()}
        self.texts = tuple(self.moves)
        self.default = default  # taken, without reading anything, before a text that has no move
        self.pattern = re.compile(b"|".join(map(re.escape, self.texts)))
        self._starts = {text[:end] for text in self.texts for end in range(1, len(text))}
        self._longest = max(map(len, self.texts))

    def __eq__(self, other: object) -> bool:
        """Rules with the same texts split any text alike, so they share what is known about the vocabulary."""
        return isinstance(other, Rules) and self.texts == other.texts

    def __hash__(self) -> int:
        return hash(self.texts)

    def is_start(self, text: bytes) -> bool:
        """Whether the text may yet become that of a move."""
        return text in self._starts

    def starts_at_end(self, text: bytes) -> Iterator[bytes]:
        """The ends of the text that may yet become that of a move, the longest first."""
        return filter(self.is_start, (text[start:] for start in range(max(0, len(text) - self._longest), len(text))))


class ArgumentSyntax:
    """The rules for one tool's arguments. `followers` are the characters that may come straight after them."""

    def __init__(self, form: ArgumentFormat, types: ArgumentTypes, followers: str) -> None:
        self.form = form
        self.rules = functools.cache(self._rules)
        self.scalar_pattern = functools.cache(self._scalar_pattern)
        self.is_typed_by_schema = not form.quote and form.string_assign is None
        self._types = types
        self._followers = followers
        self._type_by_key = {key.encode(): value_type for key, value_type in types.by_key}
        self._space = "" if form.has_bare_keys else " "

    def type_of(self, key: bytes | None) -> ValueType:
        return self._type_by_key.get(key or b"") or self._types.other or ANY_TYPE

    @staticmethod
    def is_literal(text: str, value_type: ValueType) -> bool:
        """Whether a scalar's text stands for a number, a boolean or null, where it could also be a string."""
        return text not in value_type.listed_strings and value_type.allows_scalar(_KEYWORDS.get(text, text))

    def may_become_named_key(self, start: bytes) -> bool:
        return any(key.startswith(start) for key in self._type_by_key)

    def _rules(self, place: Place, quote: str, bracket: bytes) -> Rules:
        """`bracket` is the innermost that is open within the value, if any."""
        form = self.form
        start_key = Move('"', Place.KEY)
        if place is Place.START:
            moves = {form.empty.lstrip(): Move("}", Place.END)}
            return Rules({form.first.lstrip(): start_key} | moves) if form.first else Rules(moves, start_key)
        if place is Place.KEY_START:
            return Rules(
                {"}": Move("}", Place.LITERAL), form.quote: Move('"', Place.STRING, form.quote)},
                start_key._replace(place=Place.SPACED_KEY),
            )
        if place is Place.KEY or place is Place.SPACED_KEY:
            return Rules(self._key_ends())
        if place is Place.STRING:
            return Rules(self._string_moves(quote, is_nested=bool(bracket)))
        return Rules(self._value_moves() | (self._nested_moves(bracket) if bracket else self._value_ends()))

    def _key_ends(self) -> dict[str, Move]:
        form = self.form
        colon = '":' + self._space
        value = Move(colon, Place.VALUE if self.is_typed_by_schema else Place.LITERAL)
        moves = dict.fromkeys(_with_other_spacing(form.assign), value)
        if form.string_assign is not None:
            return {form.string_assign: Move(colon + '"', Place.STRING)} | moves
        return moves

    def _value_moves(self) -> dict[str, Move]:
        form = self.form
        moves = {char: Move(char, Place.LITERAL) for char in "0123456789.eE+-["}
        moves["{"] = Move("{", Place.KEY_START if form.has_bare_keys else Place.LITERAL)
        moves |= {word: Move(json, Place.LITERAL) for word, json in _KEYWORDS.items()}
        quotes = [form.quote] if form.has_bare_keys else sorted(_PYTHON_QUOTES, key=lambda quote: quote != form.quote)
        return moves | {quote: Move('"', Place.STRING, quote) for quote in quotes}

    def _nested_moves(self, bracket: bytes) -> dict[str, Move]:
        moves = {char: Move(char, Place.LITERAL) for char in "]},: \n\t"}
        if self.form.has_bare_keys and bracket == b"{":
            moves[","] = Move(",", Place.KEY_START)
        return moves

    def _value_ends(self) -> dict[str, Move]:
        """The texts that may follow an argument's value."""
        form = self.form
        key = Move(f',{self._space}"', Place.KEY if form.first else Place.SPACED_KEY)
        moves = dict.fromkeys(_with_other_spacing(form.between.rstrip(" ")), key)
        return moves | dict.fromkeys(_with_other_spacing(form.last), Move("}", Place.END))

    def _string_moves(self, quote: str, is_nested: bool) -> dict[str, Move]:
        end = Move('"', Place.LITERAL)
        if self.form.has_bare_keys:
            return {quote: end}
        if not quote:
            return {text: end._replace(reread=text) for text in self._unquoted_string_ends()}
        if is_nested or self.form.has_escapes or not self.form.quote:
            escapes = {"\\" + char: Move(json, Place.STRING, quote) for char, json in _ESCAPES.items()}
            return {quote: end} | escapes
        # With no escapes a string may hold its own quote, so only what follows the quote shows that it has ended.
        return {quote + text: end._replace(reread=text) for text in self._texts_after_a_value()}

    def _unquoted_string_ends(self) -> Iterable[str]:
        """The tag after a value and the start of the next tag. So a string may hold the first tag, on its own.

        The rest of the next tag is not part of the end, or a tag that the schema forbids would pass as more string.
        """
        for text in self._value_ends():
            match = _TAG_THEN_TAG.fullmatch(text)
            yield text if match is None else text[: match.start(4) + 1]

    def _texts_after_a_value(self) -> list[str]:
        form = self.form
        comma = form.between.rstrip()
        keys = [f"{comma}{space}{key}{form.assign}" for space in (" ", "") for key, _ in self._types.by_key]
        last = [form.last + follower for follower in self._followers] or [form.last]
        return [*last, *keys] if self._types.other is None else [*last, comma + " "]

    def _scalar_pattern(self, value_type: ValueType) -> "regex.Pattern[bytes]":
        """Matches a value that might be a string, but reads as one of the other types, together with its end."""
        ends = b"|".join(re.escape(text.encode()) for text in self._unquoted_string_ends())
        scalars = [pattern for name, pattern in _SCALAR_PATTERNS.items() if name in value_type.types]
        return regex.compile(b"(%s)(?:%s)" % (b"|".join(scalars) or b"(?!)", ends))


_cached_syntax = functools.lru_cache(_CACHED_SYNTAXES)(ArgumentSyntax)


def argument_syntax(form: ArgumentFormat, types: ArgumentTypes = _ANY_ARGUMENTS, followers: str = "") -> ArgumentSyntax:
    """Returns one object for all the tools that read alike, so that they share the masks' tables."""
    if form.has_escapes or form.has_bare_keys or form.string_assign:  # the text alone shows where each string is
        return _cached_syntax(form, _ANY_ARGUMENTS, "")
    return _cached_syntax(form, types, followers)


def _with_other_spacing(tags: str) -> list[str]:
    """Two tags as the template writes them, and with other whitespace between them."""
    match = _TAG_THEN_TAG.fullmatch(tags)
    if match is None:
        return [tags]
    before, first, between, second = match.groups()
    return [start + first + gap + second for start in (before, "") for gap in (between, *_GAPS)]
