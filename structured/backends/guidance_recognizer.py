"""The llguidance backend's recognizer, which keeps the library's long calls out of a step.

A call cannot be interrupted, but the library gives up at limits on its work. So a reply starts under limits that take
tens of milliseconds to reach. If it reaches one, it moves to a parser with roomy limits, which runs only between steps.
"""

import time
from collections.abc import Callable, Sequence
from typing import cast

from surefoot.structured.backends.guidance_parser import GuidanceParser
from surefoot.structured.backends.interface import BatchRecognizer, MaskJob
from surefoot.structured.tokens.bitmask import Mask
from surefoot.structured.work_limit import checkpoint, may_defer, require_outside_step

_QUICK_SECONDS = 0.005
_FIRST_PATIENCE = 4


class GuidanceRecognizer(BatchRecognizer):
    """Has the same masks under either limits, and fails only at the roomy ones."""

    def __init__(self, new_tight: Callable[[], GuidanceParser], new_roomy: Callable[[], GuidanceParser]) -> None:
        self._new_tight = new_tight
        self._new_roomy = new_roomy
        self._parser = new_tight()
        self._unread: list[int] = []  # tokens that are known to be allowed, and that the parser has yet to consume
        self._num_quick = 0  # masks in a row under the roomy limits
        self._patience = _FIRST_PATIENCE  # how many of those lead back to the tight ones

    def compute_mask(self) -> Mask:
        parser = self._parser
        if parser.is_tight:
            mask = parser.compute_mask()
            if parser.is_tight:
                return mask
        self._catch_up()
        started = time.thread_time()
        mask = self._parser.compute_mask()
        self._num_quick = self._num_quick + 1 if time.thread_time() - started < _QUICK_SECONDS else 0
        if self._num_quick >= self._patience:
            self._try_tight_limits()
        return mask

    def consume_token(self, token: int) -> bool:
        parser = self._parser
        if parser.is_tight:
            is_allowed = parser.consume_token(token)
            if parser.is_tight:
                return is_allowed
        if may_defer():
            self._unread.append(token)
            return True
        self._catch_up()
        return self._parser.consume_token(token)

    def rollback(self, num_tokens: int) -> None:
        num_unread = min(num_tokens, len(self._unread))
        del self._unread[len(self._unread) - num_unread :]
        if num_tokens > num_unread:
            self._parser.rollback(num_tokens - num_unread)

    def count_allowed(self, tokens: list[int]) -> int:
        return self._parser.count_allowed(tokens) if self._parser.is_tight else 0

    @property
    def can_batch(self) -> bool:
        return self._parser.is_tight

    @staticmethod
    def compute_masks(jobs: Sequence[MaskJob], num_threads: int) -> list[Mask]:
        parsers = [cast(GuidanceRecognizer, job.recognizer)._parser for job in jobs]
        return GuidanceParser.compute_masks(parsers, [job.draft_tokens for job in jobs], num_threads)

    def _catch_up(self) -> None:
        """Brings a parser with roomy limits to the recognizer's position."""
        require_outside_step()
        if self._parser.has_given_up:
            roomy = self._new_roomy()
            self._unread[:0] = self._parser.tokens
            self._parser = roomy
        while self._unread:
            checkpoint()
            if not self._parser.consume_token(self._unread[0]):
                raise RuntimeError("it gave up on a token that its own mask allowed")
            del self._unread[0]

    def _try_tight_limits(self) -> None:
        """Goes back to them if they suffice for the text so far, so that the reply can have drafts again."""
        self._num_quick = 0
        self._patience *= 2
        tight = self._new_tight()
        for token in self._parser.tokens:
            checkpoint()
            if not tight.consume_token(token):
                return
        self._parser = tight
