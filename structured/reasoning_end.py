"""The marker that ends a model's reasoning."""

from collections.abc import Sequence

from surefoot.structured.tokens.marker import Marker


class ReasoningEnd(Marker):
    """A marker such as `</think>`, with the tokens that the model would write it in, so that it can be forced."""

    def __init__(self, text: bytes, token_bytes: Sequence[bytes], tokens: Sequence[int]) -> None:
        super().__init__(text, token_bytes)
        self.tokens = tokens
