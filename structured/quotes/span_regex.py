"""The JSON strings that quote a source, as a regex whose states are made as they are reached."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from surefoot.structured.json_schema.shapes import QuoteRule
from surefoot.structured.quotes.extents import Extents, find_extents
from surefoot.structured.quotes.source import Positions, Source
from surefoot.structured.regex.cached_property import cached_property
from surefoot.structured.regex.char_ranges import Ranges
from surefoot.structured.regex.json_text import json_string
from surefoot.structured.regex.regex import EPSILON, NOTHING, Regex
from surefoot.structured.work_limit import checkpoint

_MAX_PLACES_WITHOUT_NUMPY = 24
_MAX_CHAR_BYTES = 4
_BEFORE_OPENING_QUOTE = -1


class SpanRegex(Regex):
    """The rest of a quote's JSON text, closing quote included, given the text so far. It never lacks a match.

    It holds the places in the source where the text so far occurs. It is not interned, and must be kept out of any
    cache that outlives the request.
    """

    kind = "spans"
    args = ()
    parts = ()
    is_classical = False
    has_complement = False
    min_length = 1

    def __init__(self, source: Source, extents: Extents, starts: Positions, depth: int, pattern: Regex | None) -> None:
        self._source = source
        self._extents = extents
        self._starts = starts
        self._depth = depth  # the bytes written since the opening quote
        self._pattern = pattern  # for the rest of the JSON text
        self._derivatives = {}
        self._first_matches: list[str] = []

    @classmethod
    def of(cls, source: Source, rule: QuoteRule) -> "SpanRegex | None":
        """The regex for a whole quote, or None if no span meets the rule."""
        extents = find_extents(source, rule)
        pattern = None if rule.pattern is None else json_string(rule.pattern, True)
        return cls(source, extents, extents.starts, _BEFORE_OPENING_QUOTE, pattern) if len(extents.starts) else None

    @property
    def is_at_start(self) -> bool:
        """Whether nothing of the span has been written. Every quote passes through here, so it is worth caching."""
        return self._depth <= 0

    def derivative(self, char: str) -> Regex:
        if not self.is_at_start:
            return self._after_char(char)
        if char not in self._derivatives:
            self._derivatives[char] = self._after_char(char)
        return self._derivatives[char]

    def after(self, text: str) -> Regex:
        """The derivative by several characters."""
        rest: Regex = self
        while text and isinstance(rest, SpanRegex):
            length = 1 if rest.is_at_start else text.find('"') % (len(text) + 1) or 1  # a quote is taken alone
            rest = rest.derivative(text[0]) if length == 1 else rest._within(text[:length])
            text = text[length:]
        return NOTHING if text else rest

    def _after_char(self, char: str) -> Regex:
        if self._depth == _BEFORE_OPENING_QUOTE:
            return self._moved(self._starts, char, 1) if char == '"' else NOTHING
        return EPSILON if char == '"' and self._may_close() else self._within(char)

    def _within(self, text: str) -> Regex:
        """The derivative by text that does not end the string."""
        data = text.encode()
        starts = self._starts_followed_by(data)
        return self._moved(starts, text, len(data)) if len(starts) else NOTHING

    def _moved(self, starts: Positions, text: str, num_bytes: int) -> "SpanRegex":
        pattern = self._pattern
        if pattern is not None:
            for char in text:
                pattern = pattern.derivative(char)
        return SpanRegex(self._source, self._extents, starts, self._depth + num_bytes, pattern)

    def _starts_followed_by(self, data: bytes) -> Positions:
        starts = self._starts
        if not data:
            return starts
        longest = self._extents.longest
        depth = self._depth
        length = depth + len(data)
        if len(starts) <= _MAX_PLACES_WITHOUT_NUMPY:
            json = self._source.json
            kept = [at for at in starts.tolist() if json.startswith(data, at + depth) and longest.item(at) >= length]
            return starts if len(kept) == len(starts) else np.array(kept, np.intp)
        for index, byte in enumerate(data):
            starts = starts[self._source.json_array[depth + index :].take(starts, mode="clip") == byte]
            if not len(starts):
                break
        starts = starts[longest.take(starts) >= length]
        return self._starts if len(starts) == len(self._starts) else starts

    def _may_close(self) -> bool:
        if self._pattern is not None and not self._pattern.matches('"'):
            return False
        depth = self._depth
        next_end = self._source.next_end
        shortest = self._extents.shortest
        places = self._starts[:_MAX_PLACES_WITHOUT_NUMPY].tolist()
        if any(next_end.item(at + depth) == at + depth and shortest.item(at) <= depth for at in places):
            return True
        others = self._starts[_MAX_PLACES_WITHOUT_NUMPY:]
        if not len(others):
            return False
        return bool(((next_end[depth:].take(others) == others + depth) & (shortest.take(others) <= depth)).any())

    def continuations(self, partial_char: bytes, max_bytes: int) -> set[bytes]:
        """Each way that the spans go on after the start of a character, which may be empty, up to so many bytes."""
        starts = self._starts_followed_by(partial_char)
        depth = self._depth + len(partial_char)
        json = self._source.json
        longest = self._extents.longest
        limit = depth + max_bytes
        if len(starts) <= _MAX_PLACES_WITHOUT_NUMPY:
            return {json[at + depth : at + min(limit, longest.item(at))] for at in starts.tolist()}
        lengths = np.minimum(longest.take(starts), limit) - depth
        return self._source.distinct_slices(starts + depth, lengths)

    def next_chars(self, partial_char: bytes = b"") -> list[str]:
        """The characters that may come next and start with these bytes, in order. A closing quote is not one."""
        texts = (partial_char + data for data in self.continuations(partial_char, _MAX_CHAR_BYTES))
        return sorted({text.decode(errors="ignore")[0] for text in texts if text})

    @property
    def transitions(self) -> dict[Regex, Ranges]:
        chars = ['"'] if self._depth == _BEFORE_OPENING_QUOTE else ['"', *self.next_chars()]
        transitions: dict[Regex, Ranges] = {}
        for char in dict.fromkeys(chars):
            checkpoint()
            transitions[self.derivative(char)] = ((ord(char), ord(char)),)
        transitions.pop(NOTHING, None)
        return transitions

    @cached_property
    def shortest_match(self) -> str | None:
        return next(self._matches_by_length())

    def short_matches(self) -> Iterator[str]:
        """All the matches, shortest first."""
        num_yielded = 0
        while True:
            count = 4 * num_yielded + 1
            if len(self._first_matches) < count:
                self._first_matches = list(islice(self._matches_by_length(), count))
            matches = self._first_matches[:count]
            yield from matches[num_yielded:]
            if len(matches) < count:
                return
            num_yielded = count

    def _matches_by_length(self) -> Iterator[str]:
        """Moves the end of each place's span on, always taking the nearest ends first."""
        if self._depth == _BEFORE_OPENING_QUOTE:
            inside = self._moved(self._starts, '"', 1)
            yield from ('"' + match for match in inside._matches_by_length())
            return
        next_end = self._source.next_end
        starts = self._starts
        lengths = next_end[starts + np.maximum(self._extents.shortest[starts], self._depth)] - starts
        while len(starts):
            checkpoint()
            length = int(lengths.min())
            is_nearest = lengths == length
            nearest = starts[is_nearest]
            endings = self._source.distinct_slices(nearest + self._depth, lengths[is_nearest] - self._depth)
            for ending in sorted(endings):
                match = ending.decode() + '"'
                if self._pattern is None or self._pattern.matches(match):
                    yield match
            lengths[is_nearest] = next_end[nearest + length + 1] - nearest
            goes_on = lengths <= self._extents.longest[starts]
            starts = starts[goes_on]
            lengths = lengths[goes_on]

    @cached_property
    def longest_ending(self) -> float:
        """For the regex of a whole quote: a bound on the bytes of `shortest_match`, for it and all its derivatives."""
        source = self._source
        if source.json_array.max() > 0xF0:  # as in `COMMON_BYTES`
            return math.inf
        bound = int(self._extents.longest.max())
        if self._pattern is None:
            ends = source.offsets[source.may_end]
            bound = min(bound, max(int(self._extents.shortest.max()), int(np.diff(ends, prepend=0).max())))
        return bound + len('""')
