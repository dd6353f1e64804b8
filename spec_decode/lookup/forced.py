"""Guesses from the masks alone, so for any grammar: text that it forces, the rest of a choice, and the end."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from surefoot.spec_decode.lookup.base import Guess
from surefoot.spec_decode.lookup.canonical_tokenizer import CanonicalTokenizer
from surefoot.structured.matcher import Matcher, TokenMask
from surefoot.structured.tokens.bitmask import allows, members

_FEW = 48  # words of a mask that have a bit set; with more, the grammar leaves the choice open
_LOOK_AHEAD = 2  # tokens


class ForcedDrafter:
    def __init__(
        self, matcher: Matcher, spelling: CanonicalTokenizer, reads_text: Callable[[], bool] = lambda: True
    ) -> None:
        """Where not `reads_text`, another guesser knows the text better, and this one guesses only the end."""
        self._matcher, self._spelling, self._reads_text = matcher, spelling, reads_text

    def guesses(self, drafts: Sequence[int], position: TokenMask | None) -> Iterator[Guess]:
        reads_text = self._reads_text()
        if position is None or not (reads_text or position.may_stop):
            return
        branches = self._branches(position)
        if position.may_stop:
            for rank, token in enumerate(self._matcher.options.stop_ids[:3]):
                yield Guess(token, "grammar", ("end", rank, branches == []), 0.97 if branches == [] else 0.1)
        if branches and reads_text:
            longest = max(branches, key=lambda token: len(self._matcher.vocabulary.token_bytes[token]))
            text, is_open_ended = self._text_from(longest)
            usual = self._spelling.first_token(text)
            token = usual if usual is not None and allows(position.mask, usual) else longest
            # A last token is in doubt: a longer one may take in the start of what follows the forced text.
            is_last = is_open_ended and self._matcher.vocabulary.token_bytes[token] == text
            ways = min(len(branches) + position.may_stop, 4)
            yield Guess(token, "grammar", ("forced", ways, is_last), (0.8 if is_last else 0.95) / ways)

    def _branches(self, position: TokenMask) -> list[int] | None:
        """The allowed tokens that no longer one begins with, stop tokens aside. None if there are many."""
        if np.count_nonzero(position.mask) > _FEW:
            return None
        spellings, stop_ids = self._matcher.vocabulary.token_bytes, self._matcher.options.stop_ids
        allowed = sorted((spellings[t], t) for t in members(position.mask) if t < len(spellings) and t not in stop_ids)
        return [token for (own, token), (after, _) in pairwise([*allowed, (b"", 0)]) if not after.startswith(own)]

    def _text_from(self, token: int) -> tuple[bytes, bool]:
        """The token's text and what is forced after it, and whether the grammar then leaves a choice."""
        matcher, steps = self._matcher, 0
        text, branches = matcher.vocabulary.token_bytes[token], None
        try:
            while steps < _LOOK_AHEAD and matcher.consume_token(token):
                steps += 1
                if (branches := self._branches(matcher.compute_mask())) is None or len(branches) != 1:
                    break
                [token] = branches
                text += matcher.vocabulary.token_bytes[token]
        finally:
            matcher.rollback(steps)
        return text, branches is None or len(branches) > 1
