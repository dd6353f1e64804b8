"""Turns the forecast for a JSON reply into tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from surefoot.spec_decode.lookup.base import LookupToken
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.spec_decode.lookup.json.cursor import Cursor, Layout, Phase
from surefoot.spec_decode.lookup.json.forecast import forecast
from surefoot.spec_decode.lookup.json.prompt_values import Piece, PromptValues
from surefoot.structured.json_schema.outline import Outline
from surefoot.structured.matcher import Matcher, TokenMask
from surefoot.structured.tools.reader import CallPhase, CallReader, Part

_REACH = 5  # bytes; a token depends on the text after it, as far as a longer one might have reached


class _Place(NamedTuple):
    cursor: Cursor | None  # None outside JSON
    thinking: bytes | None  # the part of the reasoning marker that the text ends with; None once it has passed
    reader: CallReader | None  # if the reply may call tools


def _start_of(outline: Outline | None) -> Cursor | None:
    return None if outline is None else Cursor(outline, Layout(), outline[0])


class JsonDrafter:
    def __init__(
        self, tokens: Sequence[int], prompt_length: int, matcher: Matcher, spelling: CanonicalTokenizer
    ) -> None:
        self._tokens, self._read, self._calls = tokens, prompt_length, matcher.calls
        self._spelling, self._marker, self._bytes = spelling, matcher.options.marker, matcher.vocabulary.token_bytes
        self._values = PromptValues(b"".join(matcher.vocabulary.spellings[t] or b"\n" for t in tokens[:prompt_length]))
        start = _Place(_start_of(matcher.outline), b"" if self._marker else None, self._calls and self._calls.start)
        self._places = [self._after(start, matcher.opening)]  # the confirmed text's, then one for each draft
        self._drafts: list[int] = []

    def _after(self, place: _Place, data: bytes) -> _Place:
        cursor, thinking, reader = place
        if thinking is not None and self._marker is not None:
            thinking, answer = self._marker.scan(thinking, data)
            if answer is None:
                return place._replace(thinking=thinking)
            data = answer
        if reader is None or self._calls is None:
            return _Place(cursor and cursor.after(data), None, None)
        parts: list[Part] = []
        reader = reader.after(data, parts)
        for tool, text, is_new_call in parts:
            cursor = _start_of(self._calls.outlines[tool]) if is_new_call and tool is not None else cursor
            cursor = cursor and cursor.after(text)
        return _Place(cursor, None, reader)

    def _place(self, drafts: Sequence[int]) -> _Place:
        if not drafts:
            place, new = self._places[0], self._tokens[self._read :]
            for at, token in enumerate(new):
                is_known = self._drafts[: at + 1] == new[: at + 1]
                place = self._places[at + 1] if is_known else self._after(place, self._bytes[token])
            self._places, self._drafts, self._read = [place], [], len(self._tokens)
        for token in drafts[len(self._drafts) :]:
            self._places.append(self._after(self._places[-1], self._bytes[token]))
            self._drafts.append(token)
        return self._places[-1]

    def _cursor(self, place: _Place) -> Cursor | None:
        is_in_json = place.reader is None or place.reader.phase in (CallPhase.ARGUMENTS, CallPhase.ANSWER)
        return place.cursor if is_in_json and place.thinking is None else None

    def misses_forced_text(self) -> bool:
        """At the place that it last guessed for: between calls, or in a free string, where a pattern or format may
        force text that the outline does not know of."""
        place = self._places[-1]
        if (cursor := self._cursor(place)) is None:
            return place.thinking is None
        return cursor.phase is Phase.REST_OF_STRING and not cursor.value.literals

    def lookup(self, draft_tokens: Sequence[int], mask: TokenMask | None) -> Iterator[LookupToken]:
        place = self._place(draft_tokens)
        if (cursor := self._cursor(place)) is not None:
            for first in forecast(cursor, self._values):
                if guess := self._guess(cursor, first, (place.reader and place.reader.heads.ending) or b""):
                    yield guess

    guesses = lookup  # TEMPORARY ALIAS

    def _guess(self, cursor: Cursor, first: Piece, ending: bytes) -> LookupToken | None:
        """`ending` is what follows the JSON."""
        pieces, text, stand_in = [first], first.text, b""
        while len(text) < _REACH or pieces[-1].text[-1:] in b'" ':
            cursor = cursor.after(pieces[-1].text)
            if not ((following := forecast(cursor, self._values)) and following[0].text):
                stand_in = b"0" if cursor.phase is Phase.VALUE else b"x" if cursor.frames or cursor.text else b""
                text += b"" if stand_in else ending
                break
            pieces.append(following[0])
            text += following[0].text
            if len(text) - len(first.text) >= _REACH:
                break
        if (token := self._spelling.first_token(text + stand_in)) is None or len(self._bytes[token]) > len(text):
            return None
        # A token is as doubtful as the pieces that it touches. Where it ends also depends on the next one.
        evidence, prior, left = [], 0.99, len(self._bytes[token])
        for piece in pieces:
            if left < 0 or (left == 0 and text[len(self._bytes[token]) - 1] not in b'" '):
                break
            if piece.evidence is not None and (left or piece.source == "grammar"):
                evidence.append(piece.evidence)
                prior *= piece.prior
            left -= len(piece.text)
        return LookupToken(token, first.source, tuple(evidence[:3]), prior)
