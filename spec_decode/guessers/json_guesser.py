"""Turns the forecast for a JSON reply into tokens."""

from collections.abc import Iterator, Sequence

from surefoot.spec_decode.guessers.guess import Guess
from surefoot.spec_decode.guessers.json_cursor import Cursor, Layout, Phase
from surefoot.spec_decode.guessers.json_forecast import forecast
from surefoot.spec_decode.guessers.json_values import Piece, PromptValues
from surefoot.spec_decode.guessers.spelling import Spelling
from surefoot.structured.json_schema.outline import Outline
from surefoot.structured.matcher import Matcher, Position

_REACH = 5  # bytes; a token depends on the text after it, as far as a longer one might have reached

_Place = tuple[Cursor, bytes | None]
"""With the part of the reasoning marker that the text ends with, or None once the thinking is over."""


class JsonGuesser:
    def __init__(
        self, tokens: Sequence[int], prompt_length: int, matcher: Matcher, outline: Outline, spelling: Spelling
    ) -> None:
        self._tokens, self._read = tokens, prompt_length
        self._spelling, self._marker, self._bytes = spelling, matcher.terms.marker, matcher.vocabulary.token_bytes
        self._values = PromptValues(b"".join(matcher.vocabulary.spellings[t] or b"\n" for t in tokens[:prompt_length]))
        start = Cursor(outline, Layout(), outline[0]), b"" if self._marker else None
        self._places = [self._after(start, matcher.opening)]  # the confirmed text's, then one for each draft
        self._drafts: list[int] = []

    def _after(self, place: _Place, data: bytes) -> _Place:
        cursor, thinking = place
        if thinking is None or self._marker is None:
            return cursor.after(data), None
        thinking, answer = self._marker.scan(thinking, data)
        return (cursor, thinking) if answer is None else (cursor.after(answer), None)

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

    def is_in_free_string(self) -> bool:
        """At the place that it last guessed for. A pattern or format may force text there, unknown to the outline."""
        cursor, _ = self._places[-1]
        return cursor.phase is Phase.REST_OF_STRING and not cursor.value.literals

    def guesses(self, drafts: Sequence[int], position: Position | None) -> Iterator[Guess]:
        cursor, thinking = self._place(drafts)
        for first in forecast(cursor, self._values) if thinking is None else ():
            if guess := self._guess(cursor, first):
                yield guess

    def _guess(self, cursor: Cursor, first: Piece) -> Guess | None:
        pieces, text, stand_in = [first], first.text, b""
        while len(text) < _REACH or pieces[-1].text[-1:] in b'" ':
            cursor = cursor.after(pieces[-1].text)
            if not ((following := forecast(cursor, self._values)) and following[0].text):
                stand_in = b"0" if cursor.phase is Phase.VALUE else b"x" if cursor.frames or cursor.text else b""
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
        return Guess(token, first.source, tuple(evidence[:3]), prior)
