"""On a CPU, limits the prefill and the drafts that share a step with a streamed reply, so that it keeps its pace.

Every row of a step delays every sequence in it. Time is counted here in bare steps: what a step would take with only
the next token of each decoding sequence. Prefill and drafts each earn credit in every step, and spend it on rows.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import chain, islice
from math import inf
from typing import NamedTuple

from surefoot.engine.core.scheduler import ScheduledSequence, Scheduler
from surefoot.engine.core.sequence import SequenceState
from surefoot.spec_decode.adaptive.cost_model import PassCost
from surefoot.spec_decode.types import PassSize

_PREFILL_SHARE = 0.45  # of a bare step, which each request with a prompt to compute earns in a step
_PREFILL_BURST = 16.0  # bare steps of credit that can be saved, so that a short prompt goes at full speed
_MAX_STEP_SECONDS = 0.15  # up to which prefill may fill a step
_MAX_STEP_RATIO = 4.0  # or up to this many bare steps if that is longer, as smaller chunks would waste time

_PACE_KEPT = 0.8  # by the slowest stream beside others' drafts, as a share of one token in each bare step
_DRAFT_BURST = 4.0  # bare steps
_FIRST_TOKENS_PER_STEP = 2.0  # a hopeful guess, so that only a stream that goes on gaining nothing limits drafts
_TOKENS_PER_STEP_RATE = 1 / 16  # of the moving average

_MAX_ROWS = 1 << 16  # more than a step holds
_MAX_COUNTED_WAITING = 256  # sequences; the length of a step is the tighter limit long before
_FIRST_KNEE = 6.0  # see `PassCost`
# A layer's weights take about 24 * width**2 operations a row, and its attention 4 * width for each earlier position.
_POSITIONS_PER_WIDTH = 6
_PROMPT_LOGPROBS_COST = 1.3  # of a row's lm_head and ranking, as a share of its layers' cost in a small model


class StepAllowance(NamedTuple):
    """What a step may hold beside the next token of each decoding sequence."""

    prefill_cost: float = inf  # in the units of `StreamPacer.row_cost`
    draft_len: int = _MAX_ROWS  # for each sequence


class StreamPacer:
    """Times the steps that streamed replies are in, and sets each step's allowance. Other steps have no limit."""

    def __init__(self, scheduler: Scheduler[SequenceState], width: int, limits_drafts: bool) -> None:
        """`width` is that of the target's hidden states. Drafts of a length that the user has set are not limited."""
        self._limits_drafts = limits_drafts
        self._scheduler = scheduler
        self._positions_per_row = _POSITIONS_PER_WIDTH * width
        self._cost = PassCost(_FIRST_KNEE)  # of a whole step, with its rows weighted by `row_cost`
        self._prefill_credit = _PREFILL_BURST
        self._draft_credit = _DRAFT_BURST
        self._tokens_per_step: dict[SequenceState, float] = {}  # of each stream
        self._lengths: dict[SequenceState, int] = {}  # of each stream, before its last step

    def has_streams(self) -> bool:
        """Whether a streamed reply is being decoded. Any thread may ask."""
        return any(seq.is_streamed and _is_decoding(seq) for seq in list(self._scheduler.running))

    def row_cost(self, seq: SequenceState) -> float:
        """The cost of one of the sequence's rows where it now is. A row at the start of a plain prompt costs 1."""
        scoring = 0 if seq.prompt_logprobs_start is None else _PROMPT_LOGPROBS_COST
        return 1 + seq.start_bound / self._positions_per_row + scoring

    def next_allowance(self) -> StepAllowance:
        """Adds the next step's earnings to the credits, and returns what they can pay for."""
        self._follow_streams([seq for seq in self._scheduler.running if seq.is_streamed and _is_decoding(seq)])
        if not self._lengths:
            self._prefill_credit = _PREFILL_BURST
            self._draft_credit = _DRAFT_BURST
            return StepAllowance()
        decoding = [seq for seq in self._scheduler.running if _is_decoding(seq)]
        bare = PassSize(round(sum(map(self.row_cost, decoding))), len(decoding))
        return StepAllowance(self._prefill_allowance(bare), self._draft_allowance(bare))

    def record_step(self, entries: Sequence[ScheduledSequence[SequenceState]], seconds: float) -> None:
        """Learns from a step's time, and takes its prefill and its drafts out of the credits."""
        if not any(entry.seq.is_streamed for entry in entries):
            return
        decoding = [entry for entry in entries if not entry.is_prefill]
        bare_rows = sum(self.row_cost(entry.seq) for entry in decoding)
        prefill_rows = sum(entry.num_tokens * self.row_cost(entry.seq) for entry in entries if entry.is_prefill)
        num_draft_tokens = sum(entry.max_draft_len for entry in entries)
        num_rows = round(bare_rows + prefill_rows + num_draft_tokens)
        self._cost.observe(PassSize(num_rows, sum(entry.samples for entry in entries), num_draft_tokens), seconds)
        if decoding:
            bare = PassSize(round(bare_rows), len(decoding))
            prefill_steps = self._added_steps(bare, prefill_rows, 0)
            # A lone sequence's drafts delay nobody else.
            draft_steps = self._added_steps(bare, num_draft_tokens, num_draft_tokens) if len(decoding) > 1 else 0
            # Debts need bounds: one row of prefill always runs, and every sequence may spend all of the draft credit.
            self._prefill_credit = max(-_PREFILL_BURST, self._prefill_credit - prefill_steps)
            # Drafts get only the time that prefill leaves.
            self._draft_credit = max(-_DRAFT_BURST, self._draft_credit - draft_steps - prefill_steps)

    def _follow_streams(self, streams: Sequence[SequenceState]) -> None:
        """Updates the average number of tokens that each stream gains in a step."""
        averages = {}
        for seq in streams:
            average = self._tokens_per_step.get(seq, _FIRST_TOKENS_PER_STEP)
            if num_new := len(seq.tokens) - self._lengths.get(seq, len(seq.tokens)):
                average += _TOKENS_PER_STEP_RATE * (num_new - average)
            averages[seq] = average if seq.max_draft_len else 1.0
        self._tokens_per_step = averages
        self._lengths = {seq: len(seq.tokens) for seq in streams}

    def _prefill_allowance(self, bare: PassSize) -> float:
        scheduler = self._scheduler
        seqs = chain(scheduler.running, islice(scheduler.waiting, _MAX_COUNTED_WAITING))
        num_requests = len({id(seq.request) for seq in seqs if seq.slot is None or seq.is_prefilling})
        self._prefill_credit = min(self._prefill_credit + _PREFILL_SHARE * max(1, num_requests), _PREFILL_BURST)
        if not num_requests:
            return inf
        longest_step = max(_MAX_STEP_SECONDS / self._cost.seconds(*bare), _MAX_STEP_RATIO)
        allowed = min(self._prefill_credit, longest_step - 1)
        return max(1, _most_rows(allowed, lambda num_rows: self._added_steps(bare, num_rows, 0)))

    def _draft_allowance(self, bare: PassSize) -> int:
        earned = min(self._tokens_per_step.values()) / _PACE_KEPT - 1
        self._draft_credit = min(self._draft_credit + earned, _DRAFT_BURST)
        if bare.num_seqs == 1 or not self._limits_drafts:
            return _MAX_ROWS
        # Few sequences have a long draft in any one step, so each may use all the credit. A debt is repaid later.
        return _most_rows(self._draft_credit, lambda num_rows: self._added_steps(bare, num_rows, num_rows))

    def _added_steps(self, bare: PassSize, num_rows: float, num_draft_tokens: int) -> float:
        """The time that these rows add to a bare step, as a multiple of it."""
        seconds = self._cost.seconds(bare.num_rows + num_rows, bare.num_seqs, num_draft_tokens)
        return seconds / self._cost.seconds(*bare) - 1


def _most_rows(allowed_steps: float, added_steps: Callable[[int], float]) -> int:
    """The most rows that add no more than the allowed time."""
    return bisect_right(range(1, _MAX_ROWS), allowed_steps, key=added_steps)


def _is_decoding(seq: SequenceState) -> bool:
    return not (seq.is_prefilling or seq.sits_out)
