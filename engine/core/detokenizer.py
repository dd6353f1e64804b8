"""Turns a reply's tokens into text as they come, at a constant cost for each."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Releases text only when it is final: never part of a character, nor what may yet become a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = stops
        self._keep_stop = keep_stop
        self._hold = max(map(len, stops), default=1) - 1
        self._held = ""
        self._released: list[str] = []
        self._taken = 0

    def push(self, token_bytes: bytes, may_stop: bool) -> str | None:
        """Adds a token. If it completes a stop string, cuts the text there and returns that string."""
        text = self._held + self._decoder.decode(token_bytes)
        found = []
        for stop in self._stops if may_stop else ():
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0:
                found.append((start + len(stop), start, stop))
        if found:
            end, start, stop = min(found)  # the first to be complete, however the text fell into tokens
            self._held = text[: end if self._keep_stop else start]
            return stop
        final = max(0, len(text) - self._hold)
        self._released.append(text[:final])
        self._held = text[final:]
        return None

    def close(self) -> str:
        """Releases what was held back and returns the whole text. An unfinished character is dropped."""
        self._released.append(self._held)
        self._held = ""
        return "".join(self._released)

    def take(self) -> str:
        """The text released since the last call."""
        fresh, self._taken = self._released[self._taken :], len(self._released)
        return "".join(fresh)
