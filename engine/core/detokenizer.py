"""Incremental detokenization with stop strings, at a constant cost for each token."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Turns tokens' bytes into text. It holds back part of a character, and what may yet become a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = stops
        self._keep_stop = keep_stop
        self._num_held_chars = max(map(len, stops), default=1) - 1
        self._held = ""
        self._released: list[str] = []
        self._num_taken = 0  # of `_released`

    def push(self, token_bytes: bytes, may_stop: bool) -> str | None:
        """Adds a token. If it completes a stop string, cuts the text there and returns that string."""
        text = self._held + self._decoder.decode(token_bytes)
        matches = self._find_stops(text) if may_stop else []
        if matches:
            end, start, stop = min(matches)  # the first to be complete, however the text was split into tokens
            self._held = text[: end if self._keep_stop else start]
            return stop
        cut = max(0, len(text) - self._num_held_chars)
        self._released.append(text[:cut])
        self._held = text[cut:]
        return None

    def close(self) -> str:
        """Releases what was held back and returns the whole text. An unfinished character is dropped."""
        self._released.append(self._held)
        self._held = ""
        return "".join(self._released)

    def take(self) -> str:
        """Returns the text that has been released since the last call."""
        fresh = self._released[self._num_taken :]
        self._num_taken = len(self._released)
        return "".join(fresh)

    def _find_stops(self, text: str) -> list[tuple[int, int, str]]:
        """Returns (end, start, stop) for each stop string that ends in the new part of the text."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return matches
