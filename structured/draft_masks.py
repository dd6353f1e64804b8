"""Follows one sequence's draft through its grammar, for one step."""

from collections.abc import Sequence

from surefoot.structured.backends.interface import MaskJob
from surefoot.structured.matcher import Matcher, TokenMask
from surefoot.structured.matching.roles import Role
from surefoot.structured.matching.slow_masks import MASK_SECONDS, MIN_MASK_SECONDS
from surefoot.structured.tokens.bitmask import Mask, allows

_STEP_SECONDS = 0.05


class MaskTimeBudget:
    """The time that one step's slow masks have between them. Once it is spent, a mask is soon late."""

    def __init__(self) -> None:
        self.mask_seconds = MASK_SECONDS
        """What the next mask may take."""
        self._seconds_left = _STEP_SECONDS

    def charge(self, seconds: float) -> None:
        if seconds > MIN_MASK_SECONDS:
            self._seconds_left -= seconds - MIN_MASK_SECONDS
            self.mask_seconds = min(MASK_SECONDS, max(MIN_MASK_SECONDS, self._seconds_left))


class DraftMasks:
    """The masks along a draft. Computing them advances the matcher into the draft, until `rollback`."""

    def __init__(self, matcher: Matcher, time_budget: MaskTimeBudget | None = None) -> None:
        self.matcher = matcher
        self._time_budget = time_budget or MaskTimeBudget()
        self.draft: list[int] = []  # the draft tokens that have reached the host
        self.masks: list[TokenMask] = []  # by offset: masks[j] is for the token after j draft tokens
        self.roles: list[Role] = []  # by offset, if penalties exempt structure
        self._num_consumed = 0  # of the draft tokens, by the matcher
        self._has_ended = False  # at a stop token or a forbidden token; nothing after that can be accepted

    def lacks(self, offset: int) -> bool:
        """Whether the mask at `offset` has yet to be computed."""
        return len(self.masks) <= offset and not self._has_ended

    def mask_at(self, offset: int) -> TokenMask | None:
        """The mask at `offset`, computed with those before it if need be. None if the draft ends before there."""
        matcher = self.matcher
        while self.lacks(offset) and self._advance_to(len(self.masks)):
            self.masks.append(matcher.mask_timer.measure(self._compute_mask))
            self._time_budget.charge(matcher.mask_timer.last_seconds)
            if matcher.mask_timer.last_own_seconds > MASK_SECONDS:  # a library's call has no checkpoints
                matcher.slow_masks.note_slow_work()
            if matcher.options.exempts_structure:
                self.roles.append(matcher.role)
        return self.masks[offset] if offset < len(self.masks) else None

    def next_mask(self) -> TokenMask | None:
        """The mask after the whole draft, with the matcher moved there. None if the draft has ended."""
        token_mask = self.mask_at(len(self.draft))
        return token_mask if token_mask is not None and self._advance_to(len(self.draft)) else None

    def count_allowed(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` may follow the draft. It computes no mask, so without one it refuses a stop token."""
        if self._has_ended:
            return 0
        if len(self.masks) > len(self.draft):
            is_allowed = allows(self.masks[len(self.draft)].mask, tokens[0])
            if not is_allowed or len(tokens) == 1 or tokens[0] in self.matcher.options.stop_ids:
                return int(is_allowed)
        unconsumed = self.draft[self._num_consumed :]
        return max(0, self.matcher.count_allowed([*unconsumed, *tokens]) - len(unconsumed))

    def forbids(self, offset: int, token: int) -> bool:
        """Whether a mask that has been computed forbids the token."""
        return offset < len(self.masks) and not allows(self.masks[offset].mask, token)

    def batch_job(self, offset: int) -> MaskJob | None:
        """The job that would give the missing masks up to `offset`. None if they must be computed singly."""
        recognizer = self.matcher.batch_recognizer
        if recognizer is None or not self.matcher.mask_timer.is_quick:
            return None
        if not self.lacks(offset) or not self._advance_to(len(self.masks)):
            return None
        return MaskJob(recognizer, self.matcher.grammar_prefix(self.draft[self._num_consumed : offset]))

    def take_batch_result(self, masks: Mask, seconds_per_mask: float) -> None:
        """Keeps the masks of a `batch_job`, [masks, words], as far as the draft keeps to them."""
        num_before = len(self.masks)
        self.matcher.ban_stop_tokens(masks)
        for mask in masks:
            offset = len(self.masks)
            self.masks.append(TokenMask(mask))
            if offset < len(self.draft) and not allows(mask, self.draft[offset]):
                self._has_ended = True
                break
        self.matcher.mask_timer.add(len(self.masks) - num_before, seconds_per_mask, is_shared=True)

    def rollback(self) -> None:
        """Takes the matcher back to the start of the draft."""
        if self._num_consumed:
            self.matcher.rollback(self._num_consumed)
            self._num_consumed = 0

    def _compute_mask(self) -> TokenMask:
        return self.matcher.compute_mask(self._time_budget.mask_seconds)

    def _advance_to(self, end: int) -> bool:
        """Moves the matcher past the first `end` draft tokens. Returns False if the draft ends before there."""
        matcher = self.matcher
        for offset in range(self._num_consumed, end):
            token = self.draft[offset]
            if token in matcher.options.stop_ids or self.forbids(offset, token) or not matcher.consume_token(token):
                self._has_ended = True
                return False
            self._num_consumed += 1
        return True
