"""Finds the end of a reasoning model's thinking, wherever in a token or across tokens it falls."""

from collections.abc import Sequence


def scan_for(marker: bytes, text: bytes) -> tuple[bytes, bytes | None]:
    _, found, rest = text.partition(marker)
    if found:
        return b"", rest
    sizes = range(min(len(text), len(marker) - 1), 0, -1)
    return next((marker[:size] for size in sizes if text.endswith(marker[:size])), b""), None


class ReasoningEnd:
    def __init__(self, spelling: bytes, token_bytes: Sequence[bytes], tokens: Sequence[int]) -> None:
        """`tokens` is how the model would write it."""
        self.spelling = spelling
        self.tokens = tokens
        self._candidates = {token: raw for token, raw in enumerate(token_bytes) if self.spelling[-1] in raw[:-1]}

    def scan(self, matched: bytes, data: bytes) -> tuple[bytes, bytes | None]:
        """Given the part of the marker that the text ended with: the part that it ends with after `data`, and if the
        marker is complete, what follows it."""
        return scan_for(self.spelling, matched + data)

    def overhangs(self, matched: bytes) -> dict[int, bytes]:
        """The tokens that would complete the marker and go on past it, with what they add."""
        rests = {token: (matched + raw).partition(self.spelling)[2] for token, raw in self._candidates.items()}
        return {token: rest for token, rest in rests.items() if rest}
