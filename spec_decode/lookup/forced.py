"""Jump-forward drafting: text that the grammar forces, the rest of a choice, and the stop token.

It reads only the masks, so it works for any grammar. It is the one lookup drafter that needs masks before the forward
pass, and the verifier then reuses them.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from surefoot.spec_decode.lookup.base import LookupToken, Run
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.structured.draft_masks import DraftMasks
from surefoot.structured.matcher import Matcher, TokenMask
from surefoot.structured.tokens.bitmask import allowed_tokens, allows

_MAX_NONZERO_WORDS = 48  # in a bitmask; with more, the grammar leaves the choice open
_LOOKAHEAD_TOKENS = 2
_MAX_STOP_TOKENS = 3  # to propose at once
_MAX_CHOICES = 4  # larger numbers of choices share one kind of evidence

_FORCED_STOP_PRIOR = 0.97
_OPTIONAL_STOP_PRIOR = 0.1
_FORCED_TOKEN_PRIOR = 0.95
_LAST_FORCED_TOKEN_PRIOR = 0.8


class ForcedDrafter:
    """Proposes a token wherever the mask leaves few ways to go on, and the stop tokens wherever the reply may end."""

    def __init__(
        self, matcher: Matcher, tokenizer: CanonicalTokenizer, may_force: Callable[[Sequence[int]], bool] | None = None
    ) -> None:
        """Where `may_force(draft_tokens)` is false, another drafter knows the text, so no mask is computed."""
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._may_force = may_force
        self._token_bytes = matcher.vocabulary.token_bytes

    def lookup(self, draft_tokens: Sequence[int], max_len: int, grammar: DraftMasks | None) -> Iterator[Run]:
        if grammar is None or (self._may_force is not None and not self._may_force(draft_tokens)):
            return
        mask = grammar.next_mask()
        if mask is None:
            return
        branches = self._branches(mask)
        if mask.may_stop:
            must_stop = branches == []
            is_likely = must_stop or self._matcher.has_closed_calls
            prior = _FORCED_STOP_PRIOR if is_likely else _OPTIONAL_STOP_PRIOR
            for rank, token in enumerate(self._matcher.options.stop_ids[:_MAX_STOP_TOKENS]):
                yield [LookupToken(token, "grammar", ("end", rank, must_stop, is_likely), prior)]
        if branches:
            yield [self._follow_longest_branch(branches, mask)]

    def _follow_longest_branch(self, branches: list[int], mask: TokenMask) -> LookupToken:
        """Proposes the canonical first token of the text that starts with the longest branch."""
        longest = max(branches, key=lambda token: len(self._token_bytes[token]))
        text, ends_at_choice = self._forced_text(longest)
        canonical = self._tokenizer.first_token(text)
        token = canonical if canonical is not None and allows(mask.mask, canonical) else longest
        # The last token of forced text is in doubt: the model may write a longer one that runs into what follows.
        is_last = ends_at_choice and self._token_bytes[token] == text
        prior = _LAST_FORCED_TOKEN_PRIOR if is_last else _FORCED_TOKEN_PRIOR
        num_choices = min(len(branches) + 1 if mask.may_stop else len(branches), _MAX_CHOICES)
        return LookupToken(token, "grammar", ("forced", num_choices, is_last), prior / num_choices)

    def _branches(self, mask: TokenMask) -> list[int] | None:
        """Returns one token for each different way to go on, or None if the mask allows many tokens.

        Those are the allowed tokens that are not a prefix of another allowed token. Stop tokens are left out.
        """
        if np.count_nonzero(mask.mask) > _MAX_NONZERO_WORDS:
            return None
        token_bytes = self._token_bytes
        stop_ids = self._matcher.options.stop_ids
        allowed = sorted(
            (token_bytes[token], token)
            for token in allowed_tokens(mask.mask)
            if token < len(token_bytes) and token not in stop_ids
        )
        # In sorted order, a prefix comes just before a text that starts with it.
        neighbours = pairwise([*allowed, (b"", 0)])
        return [token for (text, token), (next_text, _) in neighbours if not next_text.startswith(text)]

    def _forced_text(self, token: int) -> tuple[bytes, bool]:
        """Returns the token's text with what the grammar forces after it, and whether a choice follows that.

        Looks a few tokens ahead, and leaves the matcher where it was.
        """
        matcher = self._matcher
        text = self._token_bytes[token]
        branches = None
        num_consumed = 0
        try:
            for _ in range(_LOOKAHEAD_TOKENS):
                if not matcher.consume_token(token):
                    break
                num_consumed += 1
                branches = self._branches(matcher.compute_mask())
                if branches is None or len(branches) != 1:
                    break
                [token] = branches
                text += self._token_bytes[token]
        finally:
            matcher.rollback(num_consumed)
        return text, branches is None or len(branches) > 1
