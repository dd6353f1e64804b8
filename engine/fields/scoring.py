"""Turns the evidence for each token into a confidence for each value, and finds where the model was overridden.

Tokens do not end where values do: `":"` ends a key and also chooses a string over null, and `",` ends a string and
also goes on to the next key. So a rival is judged by where its text would first differ from the reply's.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.engine.fields.evidence import TokenEvidence
from surefoot.engine.fields.json_layout import JsonLayout, ValueSpan

_WHITESPACE = b" \t\n\r"
_NUMBER_BYTES = b"0123456789.eE+-"
_NO_TEXT = b"\0"  # stands for a token without text, which agrees with nothing


class PlacedToken(NamedTuple):
    """A generated token, and the bytes of the reply that it wrote."""

    start: int
    end: int
    evidence: TokenEvidence


class _Comparison(NamedTuple):
    """How a token's text compares with the reply, if whitespace between lexemes is left out."""

    position: int  # of the first byte that differs, or else just past the last that matches
    differs: bool


class Scorer:
    """Scores the values of one JSON document. `tokens` are in the order of the text."""

    def __init__(self, layout: JsonLayout, tokens: Sequence[PlacedToken], token_bytes: Sequence[bytes]) -> None:
        self._layout = layout
        self._tokens = tokens
        self._token_bytes = token_bytes

    def confidence(self, value: ValueSpan) -> float:
        """The probability that the model, left to itself, would have written this value here.

        It covers the punctuation and whitespace before the value, as the choice between a value and null may be made
        there. For a container that holds anything, it covers only the choice to open it.
        """
        end = value.start + 1 if value.children else value.end
        # A number goes on until a token ends it.
        last_byte = end if value.is_number else end - 1
        first = bisect_right(self._tokens, value.lead, key=lambda token: token.end)
        last = bisect_right(self._tokens, last_byte, key=lambda token: token.start)
        confidence = 1.0
        for token in self._tokens[first:last]:
            confidence *= self._agreement(token, value.lead, end)
        return confidence

    def overridden_values(self, root: ValueSpan) -> set[ValueSpan]:
        """The values in which a forbidden first choice of the model would have changed more than whitespace."""
        first = bisect_left(self._tokens, root.lead, key=lambda token: token.end)
        last = bisect_right(self._tokens, root.end, key=lambda token: token.start)
        overridden = set()
        for token in self._tokens[first:last]:
            if token.evidence.forbidden is None:
                continue
            comparison = self._compare(token.evidence.forbidden, token.start)
            owner = self._layout.owner_at(comparison.position)
            if comparison.differs and owner is not None:
                overridden.add(owner)
        return overridden

    def _agreement(self, token: PlacedToken, start: int, end: int) -> float:
        """The probability of the tokens that would write the same as this one between `start` and `end`.

        A rival that differs before `start` says nothing about this value, and is left out of the total.
        """
        evidence = token.evidence
        reached = min(end, self._compare(evidence.token, token.start).position)
        agreeing = evidence.probability
        unrelated = 0.0
        for rival, probability in evidence.rivals:
            position, differs = self._compare(rival, token.start)
            if position >= end or (position >= reached and not differs):
                agreeing += probability
            elif position < start and differs:
                unrelated += probability
        return agreeing / max(agreeing, 1 - unrelated) if agreeing else 0.0

    def _compare(self, token: int, position: int) -> _Comparison:
        """Compares a token's text with the reply from `position` on."""
        layout = self._layout
        text = layout.text
        is_spaced = False
        for byte in self._token_bytes[token] or _NO_TEXT:
            if not layout.is_within_lexeme(position):
                if byte in _WHITESPACE:
                    is_spaced = True
                    continue
                if byte in _NUMBER_BYTES and not is_spaced and self._ends_number(position):
                    return _Comparison(position - 1, differs=True)
                while position < len(text) and text[position] in _WHITESPACE:
                    position += 1
            if position >= len(text) or text[position] != byte:
                return _Comparison(position, differs=True)
            position += 1
            is_spaced = False
        return _Comparison(position, differs=False)

    def _ends_number(self, position: int) -> bool:
        before = self._layout.owner_at(position - 1)
        return before is not None and before.is_number and before.end == position
