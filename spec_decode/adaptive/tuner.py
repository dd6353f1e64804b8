"""Keeps the running measurements from which `AdaptivePolicy` chooses draft lengths."""

from collections.abc import Mapping, Sequence

from surefoot.sampling.batch import SequenceView
from surefoot.spec_decode.adaptive.cost_model import PassCost
from surefoot.spec_decode.chain import DraftChain
from surefoot.spec_decode.types import DraftResult, PassSize

_PROBE_SHARE = 0.01  # of the target's time, which may be spent on drafts that are not expected to pay


class _MovingAverage:
    """A plain mean of the first values, which becomes an exponential moving average."""

    def __init__(self, value: float, rate: float = 0.05) -> None:
        self.value = value
        self._rate = rate
        self._count = 1

    def add(self, value: float) -> None:
        self._count += 1
        self.value += (value - self.value) * max(self._rate, 1 / self._count)


class Tuner:
    """What has been measured of this device and this traffic. It lasts as long as the engine."""

    def __init__(self, knee: float, drafter_size_ratio: float) -> None:
        """Both arguments are first guesses: `PassCost`'s knee, and the drafter's cost as a share of the target's."""
        self.target_cost = PassCost(knee)
        self.drafter_cost = PassCost(knee)
        self._drafter_size_ratio = drafter_size_ratio

        # Averages for one sequence in one step:
        self.draft_len = _MovingAverage(0)
        self.num_accepted = _MovingAverage(0)
        self.num_drafter_runs = _MovingAverage(0)
        self.drafting_seconds = _MovingAverage(0)
        # The seconds that the drafter would save if its KV cache were up to date; by whether there is a grammar.
        self.drafter_gain = {False: _MovingAverage(0), True: _MovingAverage(0)}

        self.host_seconds_per_token = _MovingAverage(0)  # for lookups and masks
        self.reply_length = _MovingAverage(64, rate=0.1)
        self.probe_credit = 0.0  # seconds

    def record_target_time(self, size: PassSize, seconds: float) -> None:
        self.target_cost.observe(size, seconds)
        self.probe_credit += _PROBE_SHARE * seconds
        if not self.drafter_cost.num_timings:
            self.drafter_cost.scale_like(self.target_cost, self._drafter_size_ratio)

    def record_drafter_time(self, passes: Sequence[PassSize], seconds: float) -> None:
        """Shares one timing among its passes, in proportion to what each was expected to take."""
        expected = [self.drafter_cost.seconds(*size) for size in passes]
        for size, share in zip(passes, expected, strict=True):
            self.drafter_cost.observe(size, seconds * share / sum(expected))

    def record_drafts(
        self,
        verified: Sequence[tuple[DraftChain, DraftResult]],
        drafter_gains: Mapping[int, float],
        drafter_passes: Sequence[PassSize],
        host_seconds: float,
    ) -> None:
        """Updates the averages with one step's drafts."""
        num_seqs = len(verified)
        num_draft_tokens = sum(chain.length for chain, _ in verified)
        self.draft_len.add(num_draft_tokens / num_seqs)
        self.num_accepted.add(sum(result.num_accepted for _, result in verified) / num_seqs)
        self.num_drafter_runs.add(sum(size.num_seqs for size in drafter_passes) / num_seqs)
        for chain, _ in verified:
            self.drafter_gain[chain.seq.sampling.constrained].add(drafter_gains.get(chain.seq_idx, 0.0))

        # Capped, since a sequence's first step also indexes its prompt.
        cap = 3 * self.host_seconds_per_token.value + 1e-4
        self.host_seconds_per_token.add(min(host_seconds / (num_draft_tokens + num_seqs), cap))
        # From the cost model rather than the clock, to leave out rows that only fill the drafter's KV cache.
        drafter_seconds = sum(
            self.drafter_cost.seconds(size.num_seqs + size.num_draft_tokens, size.num_seqs, size.num_draft_tokens)
            for size in drafter_passes
        )
        self.drafting_seconds.add((drafter_seconds + self.host_seconds_per_token.value * num_draft_tokens) / num_seqs)

    def prefill_pays(self, seq: SequenceView, num_tokens: int | None = None) -> bool:
        """Whether the steps that a sequence has left would repay the drafter for prefilling `num_tokens`.

        By default those are all the tokens that the drafter's KV cache lacks.
        """
        if num_tokens is None:
            num_tokens = len(seq.tokens) - seq.num_draft_computed_tokens
        generated = len(seq.tokens) - seq.sampling.prompt_length
        typical = self.reply_length.value
        tokens_left = max(typical - generated, generated / 2, typical / 4)
        tokens_left = min(tokens_left, seq.max_length - len(seq.tokens))
        gain = self.drafter_gain[seq.sampling.constrained].value * tokens_left / (1 + self.num_accepted.value)
        return gain > num_tokens * self.drafter_cost.row_seconds
