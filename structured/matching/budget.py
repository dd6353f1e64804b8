"""The token budget of `on_length="close"`, under which a reply must be complete by its last token."""

from typing import NamedTuple

from surefoot.errors import GrammarError
from surefoot.structured.guard.guard import RemainingBudget
from surefoot.structured.tokens.minimal_tokenizer import MinimalTokenizer


class TokenBudget(NamedTuple):
    """The most tokens that a sequence may generate. The guard keeps to it by masking tokens that leave too few."""

    max_tokens: int
    minimal_tokenizer: MinimalTokenizer  # counts the tokens that a closing text takes

    def left_after(self, num_tokens: int) -> RemainingBudget:
        """What is left once so many tokens have been generated, in the form that the guard takes."""
        return RemainingBudget(self.minimal_tokenizer, self.max_tokens - num_tokens)

    def check_room_for(self, shortest_reply: bytes, num_reserved: int) -> None:
        """Raises `GrammarError` unless the shortest reply fits, together with `num_reserved` other tokens."""
        tokens = self.minimal_tokenizer.encode(shortest_reply)
        if tokens is None:
            raise GrammarError("the tokens allowed cannot spell the schema's shortest reply; allow more of them")
        num_needed = len(tokens) + num_reserved
        if num_needed > self.max_tokens:
            raise GrammarError(
                f"the shortest reply that fits the schema takes {num_needed} tokens, and there is room for "
                f"{self.max_tokens}; raise max_tokens or shorten the prompt"
            )
