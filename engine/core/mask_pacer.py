"""Makes sequences with slow masks sit out steps, so that the others keep their pace."""

import os
import time
from concurrent import futures
from dataclasses import dataclass

from surefoot.engine.core.scheduler import Scheduler
from surefoot.engine.core.sequence import SequenceState
from surefoot.structured.matcher import Matcher
from surefoot.structured.tokens.bitmask import Mask

_SLOW_SECONDS = 0.002  # a sequence whose masks usually take longer is paced
_NO_DRAFTS_SECONDS = 0.015  # and past this it gets no drafts, as each draft token needs a mask
_TIME_SHARE = 0.15  # that all paced sequences' masks get between them, while others are running
_STEP_SECONDS = 0.1  # that they may add to one step
_IDLE_WAIT_SECONDS = 0.02


@dataclass
class _Account:
    """A paced sequence's mask time. It runs while it has credit."""

    matcher: Matcher
    max_draft_len: int  # as it was before pacing
    billed_seconds: float
    credit: float = 0.0


class MaskPacer:
    """Decides before each step which slow sequences take part, and fails those that are past the limit."""

    def __init__(self, scheduler: Scheduler[SequenceState], max_mask_seconds: float) -> None:
        self.held: list[SequenceState] = []
        """Sequences whose mask came too late for their step. They are out of the scheduler until it is ready."""
        self._scheduler = scheduler
        self._max_mask_seconds = max_mask_seconds
        self._max_background_masks = max(1, (os.cpu_count() or 1) // 4)
        self._accounts: dict[SequenceState, _Account] = {}
        self._last_time = time.monotonic()

    def hold(self, seq: SequenceState) -> None:
        """Preempts a sequence whose mask was late, as the device has gone on without a valid token for it."""
        self._scheduler.remove(seq)
        self.held.append(seq)

    def pace(self) -> list[SequenceState]:
        """Sets `sits_out` for the next step. Returns the sequences that it has failed."""
        now = time.monotonic()
        elapsed = now - self._last_time
        self._last_time = now
        self._update_accounts()
        if not self._accounts:
            return []
        failed = [seq for seq, account in self._accounts.items() if self._is_past_limit(account.matcher)]
        for seq in failed:
            seq.fail(
                f"a mask took over max_mask_seconds={self._max_mask_seconds:g}; make the grammar less ambiguous, or "
                "raise that limit"
            )
            self._scheduler.remove(seq)
            del self._accounts[seq]
        self._settle_accounts(elapsed)
        self._give_turns()
        for seq in self.held:
            if not (seq.sits_out or seq.is_finished):
                self._scheduler.waiting.appendleft(seq)
        self.held = [seq for seq in self.held if seq.sits_out and not seq.is_finished]
        return failed

    def wait_for_a_mask(self) -> None:
        """Keeps the loop from spinning while background masks are all that there is to do."""
        if jobs := self._running_jobs():
            futures.wait(jobs, _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)

    def _update_accounts(self) -> None:
        """Opens an account for each sequence that has become slow, and closes those of the others."""
        slow = {seq: seq.matcher for seq in self._scheduler.running if seq.matcher and _is_slow(seq.matcher)}
        slow |= {seq: seq.matcher for seq in self.held if seq.matcher and not seq.is_finished}
        for seq in self._accounts.keys() - slow.keys():
            seq.sits_out = False
            seq.max_draft_len = self._accounts.pop(seq).max_draft_len
        for seq, matcher in slow.items():
            if seq not in self._accounts:
                self._accounts[seq] = _Account(matcher, seq.max_draft_len, matcher.mask_timer.total_seconds)
        if not slow:
            self.held = []

    def _is_past_limit(self, matcher: Matcher) -> bool:
        if matcher.background is not None and matcher.background.is_overdue:
            return True
        return matcher.mask_timer.last_seconds > self._max_mask_seconds

    def _settle_accounts(self, elapsed: float) -> None:
        has_neighbours = any(seq not in self._accounts for seq in self._scheduler.running)
        for account in self._accounts.values():
            total_seconds = account.matcher.mask_timer.total_seconds
            account.credit += _TIME_SHARE * elapsed / len(self._accounts) - (total_seconds - account.billed_seconds)
            account.billed_seconds = total_seconds
            lowest = account.credit if has_neighbours else 0  # with nobody to hurt, its debt is forgiven
            account.credit = min(max(account.credit, lowest), _STEP_SECONDS)

    def _give_turns(self) -> None:
        seconds_left = _STEP_SECONDS
        for seq, account in sorted(self._accounts.items(), key=lambda each: -each[1].credit):
            usual_seconds = account.matcher.mask_timer.usual_seconds
            background = account.matcher.background
            if background is not None and background.needs_head_start:
                may_start = account.credit >= 0 and not (background.has_mask or background.is_busy)
                has_all_tokens = seq.slot is None or not seq.num_inflight_tokens
                if may_start and has_all_tokens and len(self._running_jobs()) < self._max_background_masks:
                    background.start_mask()
                seq.sits_out = not (background.has_mask and has_all_tokens)
                seq.max_draft_len = 0
            else:
                seq.sits_out = account.credit < 0 or seconds_left <= 0
                seq.max_draft_len = 0 if usual_seconds > _NO_DRAFTS_SECONDS else account.max_draft_len
                seconds_left -= 0 if seq.sits_out else usual_seconds * (1 + seq.max_draft_len)

    def _running_jobs(self) -> list[futures.Future[Mask]]:
        backgrounds = [account.matcher.background for account in self._accounts.values()]
        return [each.job for each in backgrounds if each is not None and each.job is not None and each.is_busy]


def _is_slow(matcher: Matcher) -> bool:
    needs_head_start = matcher.background is not None and matcher.background.needs_head_start
    return needs_head_start or matcher.mask_timer.usual_seconds > _SLOW_SECONDS
