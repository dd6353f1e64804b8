"""llguidance's parser state for one sequence, under one set of limits on its work."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise

import llguidance
import numpy as np
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from surefoot.structured.tokens.bitmask import Mask, allows, mask_words, set_bit

_DEAD_END = "NoExtension"  # starts the error for a position where no token fits


@functools.cache
def _executor(num_threads: int) -> llguidance.LLExecutor:
    return llguidance.LLExecutor(num_threads)


def error_message(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().replace("<non-verbose/>", "")


class GuidanceParser:
    """Wraps an `LLMatcher`, and rebuilds it from the consumed tokens after an error.

    An `LLMatcher` never leaves its error state, but the error may lie past a draft token that will be rejected.

    It also caches its last mask by the number of lexemes and the lexer's state, and a rollback does not clear that. On
    another path it could return the mask of a rejected draft. So the cache is renewed where the two paths part.

    Under tight limits an error is no verdict on the grammar. The parser then gives up, its latest answer means nothing,
    and all that it still does is roll back its `tokens`.
    """

    def __init__(self, initial: llguidance.LLMatcher, end_token: int, is_tight: bool) -> None:
        self.is_tight = is_tight
        """Whether it has tight limits, and has kept within them."""
        self.has_given_up = False
        self.tokens: list[int] = []
        self._initial = initial
        self._end_token = end_token
        self._matcher = initial.deep_copy()
        self._masked_length = 0  # the number of tokens after which the last mask was computed
        self._masked_ahead: list[int] = []  # those of them that lie past the current position

    def compute_mask(self) -> Mask:
        self._record_mask_after([])
        mask = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.uint32)
        if self._matcher.is_error():  # the mask then allows only the end token, which would pass for a normal stop
            message = error_message(self._matcher)
            self._recover_from_error()
            if not (message.startswith(_DEAD_END) or self.has_given_up):
                raise RuntimeError(message)
            mask[:] = 0  # no token spells what must come next
        elif allows(mask, self._end_token) and not self._matcher.is_accepting():
            set_bit(mask, self._end_token, False)  # a Lark grammar can ask for any token, which includes this one
        return mask

    def consume_token(self, token: int) -> bool:
        if self._masked_ahead and self._masked_ahead[0] != token:
            self._record_mask_after([])
            self._matcher.compute_bitmask()
            self._recover_from_error()
        if self.has_given_up or self._matcher.try_consume_tokens([token]) != 1:
            self._recover_from_error()
            return False
        del self._masked_ahead[:1]
        self.tokens.append(token)
        return True

    def rollback(self, num_tokens: int) -> None:
        length = len(self.tokens) - num_tokens
        self._masked_ahead[:0] = self.tokens[length : self._masked_length]
        del self.tokens[length:]
        if not (self.has_given_up or self._matcher.rollback(num_tokens)):  # some Lark options rule it out
            self._rebuild()

    def count_allowed(self, tokens: list[int]) -> int:
        num_allowed = self._matcher.validate_tokens(tokens)
        return 0 if self._recover_from_error() else num_allowed

    @staticmethod
    def compute_masks(parsers: Sequence["GuidanceParser"], drafts: Sequence[list[int]], num_threads: int) -> list[Mask]:
        """As `BatchRecognizer.compute_masks`."""
        starts = [0, *accumulate(1 + len(draft) for draft in drafts)]
        end_token = parsers[0]._end_token
        end_word, end_bit = divmod(end_token, 32)
        masks = np.empty((starts[-1], mask_words(end_token + 1)), np.uint32)
        masks[:, end_word] = 1 << end_bit  # marks the rows that the library leaves out, as it does once a text is done

        # The library has one call for matchers with a draft, and one for those without.
        with_draft = []
        without_draft = []
        for parser, draft, start in zip(parsers, drafts, starts, strict=False):
            parser._record_mask_after(draft)
            if draft:
                with_draft.append((parser._matcher, start, draft))
            else:
                without_draft.append((parser._matcher, start))
        if with_draft:
            fill_next_token_bitmask_par_with_draft_tokens(_executor(num_threads), with_draft, masks.view(np.int32))
        if without_draft:
            fill_next_token_bitmask_par(_executor(num_threads), without_draft, masks.view(np.int32))

        allows_end = (masks[:, end_word] >> end_bit & 1).tolist()
        results = []
        for parser, (start, end) in zip(parsers, pairwise(starts), strict=True):
            if parser._recover_from_error():
                end = start
            elif 1 in allows_end[start:end]:
                end = allows_end.index(1, start)
            results.append(masks[start:end])
        return results

    def _record_mask_after(self, draft_tokens: list[int]) -> None:
        self._masked_length = len(self.tokens) + len(draft_tokens)
        self._masked_ahead = list(draft_tokens)

    def _recover_from_error(self) -> bool:
        """Rebuilds the matcher, or gives up, if it is in its error state. Returns whether it was."""
        if not self._matcher.is_error():
            return False
        if self.is_tight and not error_message(self._matcher).startswith(_DEAD_END):
            self.is_tight = False
            self.has_given_up = True
        if not self.has_given_up:
            self._rebuild()
        return True

    def _rebuild(self) -> None:
        self._matcher = self._initial.deep_copy()
        self._matcher.consume_tokens(self.tokens)
