"""Finds a fixed text in a stream of tokens, wherever it falls within a token or across tokens."""

from collections.abc import Sequence


def scan_for(marker: bytes, text: bytes) -> tuple[bytes, bytes | None]:
    """Returns `(b"", rest)` if the marker occurs in the text, where `rest` is what follows it.

    Otherwise returns `(partial, None)`, where `partial` is the longest start of the marker that the text ends with.
    """
    _, found, rest = text.partition(marker)
    if found:
        return b"", rest
    for length in range(min(len(text), len(marker) - 1), 0, -1):
        if text.endswith(marker[:length]):
            return marker[:length], None
    return b"", None


class Marker:
    """A text that changes which tokens may follow, such as `<tool_call>`.

    It keeps no state. `partial` is the start of the marker that the text so far ends with.
    """

    def __init__(self, text: bytes, token_bytes: Sequence[bytes]) -> None:
        self.text = text
        # Only a token that has the marker's last byte before its own last byte can cross the marker's end.
        self._may_cross = {token: raw for token, raw in enumerate(token_bytes) if text[-1] in raw[:-1]}

    def crossing_tokens(self, partial: bytes) -> dict[int, bytes]:
        """The tokens that would complete the marker and go on past it, each with its bytes past the marker."""
        rests = {token: (partial + raw).partition(self.text)[2] for token, raw in self._may_cross.items()}
        return {token: rest for token, rest in rests.items() if rest}
