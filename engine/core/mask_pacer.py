"""Makes sequences with slow masks sit out steps, so that the others keep their pace."""

import time
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from surefoot.cgroups import num_usable_cores
from surefoot.engine.core.scheduler import Scheduler
from surefoot.engine.core.sequence import SequenceState
from surefoot.structured.matcher import Matcher
from surefoot.structured.matching.sliced_job import SlicedJob
from surefoot.structured.matching.threads import THREADS

_SLOW_SECONDS = 0.002  # a sequence whose masks usually take longer is paced
_NO_DRAFTS_SECONDS = 0.015  # and past this it gets no drafts, as each draft token needs a mask
_TIME_SHARE = 0.15  # that all paced sequences' masks get between them, while others are running
_STEP_SECONDS = 0.04  # that they may add to one step
_SLICE_SECONDS = 0.02  # that one mask runs for between two steps
_MAX_SLICED_JOBS = 256  # each has a thread, which is nearly always paused
_IDLE_WAIT_SECONDS = 0.02


@dataclass
class _Account:
    """A paced sequence's mask time. It runs while it has credit."""

    matcher: Matcher
    max_draft_len: int  # as it was before pacing
    billed_seconds: float
    credit: float = 0.0
    turn_time: float = 0.0  # of its latest turn, so that those with equal credit take turns


class MaskPacer:
    """Decides before each step which slow sequences take part, and fails those that are past the limit."""

    def __init__(self, scheduler: Scheduler[SequenceState], max_mask_seconds: float) -> None:
        self.held: list[SequenceState] = []
        """Sequences whose mask came too late for their step. They are out of the scheduler until it is ready."""
        self._scheduler = scheduler
        self._max_mask_seconds = max_mask_seconds
        self._max_background_masks = max(1, num_usable_cores() // 4)
        self._accounts: dict[SequenceState, _Account] = {}
        self._cancelled_jobs: list[SlicedJob[Any]] = []  # each keeps a core until its library call returns
        self._last_time = time.monotonic()
        self._has_run_a_slice = False  # before this step

    def hold(self, seq: SequenceState) -> None:
        """Preempts a sequence whose mask was late, as the device has gone on without a valid token for it."""
        self._scheduler.remove(seq)
        self.held.append(seq)

    def pace(self) -> list[SequenceState]:
        """Sets `sits_out` for the next step. Returns the sequences that it has failed."""
        now = time.monotonic()
        elapsed = now - self._last_time
        self._last_time = now
        self._has_run_a_slice = False
        self._cancelled_jobs = [job for job in self._cancelled_jobs if job.is_running]
        self._update_accounts()
        if not self._accounts:
            return []
        failed = {seq: why for seq, account in self._accounts.items() if (why := self._failure(account.matcher))}
        for seq, why in failed.items():
            seq.fail(why)
            self._scheduler.remove(seq)
            self._cancel_job(self._accounts.pop(seq).matcher)
        self._settle_accounts(elapsed)
        self._give_turns()
        for seq in self.held:
            if not (seq.sits_out or seq.is_finished):
                self._scheduler.waiting.appendleft(seq)
        self.held = [seq for seq in self.held if seq.sits_out and not seq.is_finished]
        return list(failed)

    def wait_for_a_mask(self) -> None:
        """Keeps the loop from spinning while background masks are all that there is to do."""
        if self._has_run_a_slice:
            return
        jobs = self._background_jobs() + [job.future for job in self._sliced_jobs() if job.is_running]
        if jobs:
            futures.wait(jobs, _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        elif self._accounts and THREADS.is_full:
            time.sleep(_IDLE_WAIT_SECONDS)

    def _update_accounts(self) -> None:
        """Opens an account for each sequence that has become slow, and closes those of the others."""
        slow = {seq: seq.matcher for seq in self._scheduler.running if seq.matcher and _is_slow(seq.matcher)}
        slow |= {seq: seq.matcher for seq in self.held if seq.matcher and not seq.is_finished}
        for seq in self._accounts.keys() - slow.keys():
            seq.sits_out = False
            account = self._accounts.pop(seq)
            seq.max_draft_len = account.max_draft_len
            if seq.is_finished:
                self._cancel_job(account.matcher)
        for seq, matcher in slow.items():
            if seq not in self._accounts:
                self._accounts[seq] = _Account(matcher, seq.max_draft_len, matcher.mask_timer.total_seconds)
        if not slow:
            self.held = []

    def _cancel_job(self, matcher: Matcher) -> None:
        matcher.slow_masks.cancel()
        if matcher.slow_masks.job is not None:
            self._cancelled_jobs.append(matcher.slow_masks.job)

    def _failure(self, matcher: Matcher) -> str | None:
        """Why the sequence must fail, if it must."""
        background = matcher.background
        if background is not None and background.is_starved:
            return "other requests' masks held every thread for too long; try again later"
        job = matcher.slow_masks.job
        seconds = matcher.mask_timer.last_seconds if job is None else job.cpu_seconds
        if seconds > self._max_mask_seconds or (background is not None and background.is_overdue):
            return (
                f"a mask took over max_mask_seconds={self._max_mask_seconds:g}; make the grammar less ambiguous, or "
                "raise that limit"
            )
        return None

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
        for seq, account in sorted(self._accounts.items(), key=lambda each: (-each[1].credit, each[1].turn_time)):
            matcher = account.matcher
            has_turn = account.credit >= 0 and seconds_left > 0
            if has_turn:
                account.turn_time = self._last_time
            if _needs_head_start(matcher):
                has_all_tokens = seq.slot is None or not seq.num_inflight_tokens
                if has_turn and has_all_tokens and not _has_mask(matcher):
                    seconds_left -= self._work_ahead(matcher, min(seconds_left, _SLICE_SECONDS))
                seq.sits_out = not (has_all_tokens and _has_mask(matcher))
                seq.max_draft_len = 0
            else:
                usual_seconds = matcher.mask_timer.usual_seconds
                seq.sits_out = not has_turn
                seq.max_draft_len = 0 if usual_seconds > _NO_DRAFTS_SECONDS else account.max_draft_len
                seconds_left -= 0 if seq.sits_out else usual_seconds * (1 + seq.max_draft_len)

    def _work_ahead(self, matcher: Matcher, seconds: float) -> float:
        """Works on the next mask for up to `seconds`, or has another thread start on it. Returns the time it took."""
        started = time.monotonic()
        background = matcher.background
        job = matcher.slow_masks.job
        if job is None and background is not None and background.needs_head_start and not background.has_mask:
            # Masks whose replies have ended count too, as they cannot be stopped. But they must not block all others.
            has_room = THREADS.num_late_masks < self._max_background_masks or not self._background_jobs()
            if has_room and not background.is_busy:
                background.start_mask()
        elif self._may_run_slice(job):
            matcher.slow_masks.run_slice(seconds)
            self._has_run_a_slice = True
        return time.monotonic() - started

    def _may_run_slice(self, job: SlicedJob[Any] | None) -> bool:
        """Whether to go on with the job, or to start one. Any slice may end in a library call that keeps a core."""
        if job is not None and (job.is_running or job.future.done()):
            return not job.is_running
        jobs = self._sliced_jobs()
        has_core = sum(each.is_running for each in jobs) < self._max_background_masks
        return has_core and (job is not None or len(jobs) < _MAX_SLICED_JOBS)

    def _sliced_jobs(self) -> list[SlicedJob[Any]]:
        jobs = [job for account in self._accounts.values() if (job := account.matcher.slow_masks.job)]
        return jobs + self._cancelled_jobs

    def _background_jobs(self) -> list[futures.Future[Any]]:
        backgrounds = [account.matcher.background for account in self._accounts.values()]
        return [each.job for each in backgrounds if each is not None and each.job is not None and each.is_busy]


def _needs_head_start(matcher: Matcher) -> bool:
    """Whether its next mask is to be computed before the step that needs it."""
    background = matcher.background
    return matcher.slow_masks.needs_head_start or (background is not None and background.needs_head_start)


def _has_mask(matcher: Matcher) -> bool:
    """Whether the slow parts of its next mask are ready."""
    if matcher.slow_masks.ready is not None:
        return True
    return not matcher.slow_masks.needs_head_start and matcher.background is not None and matcher.background.has_mask


def _is_slow(matcher: Matcher) -> bool:
    return _needs_head_start(matcher) or matcher.mask_timer.usual_seconds > _SLOW_SECONDS
