"""Keeps the running measurements from which the planner chooses modes, and the policy draft lengths."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from surefoot.sampling.batch import SequenceView
from surefoot.spec_decode.adaptive.averages import LinearCost, MovingAverage
from surefoot.spec_decode.adaptive.cost_model import PassCost
from surefoot.spec_decode.chain import DraftChain
from surefoot.spec_decode.plan import Group
from surefoot.spec_decode.types import BlockShape, DraftResult, StepTimes

_TOKEN_PROBE_SHARE = 0.01  # of the target's time, which may be spent on draft tokens that are not expected to pay
_SEQS_OF_FULL_WEIGHT = 16  # a step of more sequences than this moves an average no further
_LOOKUP_UNITS_PER_SEQ = 8
_NUM_RATED_OFFSETS = 4  # later offsets of a draft share the last rate


def lookup_units(num_seqs: float, num_draft_tokens: float) -> float:
    """The size of the lookup drafters' work. Most of it is finding a run, of which one more token costs little."""
    return _LOOKUP_UNITS_PER_SEQ * num_seqs + num_draft_tokens


class HostStats:
    """What drafting on the host has given one group, for each sequence in a step. The first guesses are hopeful."""

    def __init__(self, group: Group) -> None:
        num_accepted = 1.0 if any(group) else 0.5
        self.draft_len = MovingAverage(2 * num_accepted, rate=0.02)
        self.num_accepted = MovingAverage(num_accepted, rate=0.02)
        self.num_drafter_runs = MovingAverage(0, rate=0.02)
        self.num_drafter_passes = MovingAverage(0, rate=0.02)  # in the step, which the sequences share
        # The same for draws that needed no pass, as an earlier one had predicted their offset.
        self.num_further_draws = MovingAverage(0, rate=0.02)
        self.num_further_rounds = MovingAverage(0, rate=0.02)


class DeviceStats:
    """How often the drafter's unmasked token is accepted at each offset, if those before it were."""

    def __init__(self, prior: float) -> None:
        self._rates = [MovingAverage(prior, rate=0.01) for _ in range(_NUM_RATED_OFFSETS)]

    def expected_accepted(self, draft_len: int) -> float:
        total = 0.0
        chance = 1.0
        for offset in range(draft_len):
            chance *= self._rates[min(offset, _NUM_RATED_OFFSETS - 1)].value
            total += chance
        return total

    def observe(self, drafts: Sequence[tuple[int, int]]) -> None:
        """Takes the length of each of a step's drafts, and how many of its tokens were accepted."""
        hits = [0] * _NUM_RATED_OFFSETS
        trials = [0] * _NUM_RATED_OFFSETS
        for draft_len, num_accepted in drafts:
            for offset in range(min(draft_len, num_accepted + 1)):
                index = min(offset, _NUM_RATED_OFFSETS - 1)
                hits[index] += offset < num_accepted
                trials[index] += 1
        for rate, num_hits, num_trials in zip(self._rates, hits, trials, strict=True):
            if num_trials:
                rate.add(num_hits / num_trials, min(num_trials, _SEQS_OF_FULL_WEIGHT))


class Tuner:
    """What has been measured of this device, this host and this traffic. It lasts as long as the engine."""

    def __init__(
        self, knee: float, drafter_size_ratio: float, drafter_acceptance: float, block: BlockShape | None = None
    ) -> None:
        """`block` is the drafter's. The rest are first guesses: `PassCost`'s knee, and the drafter's cost and rate."""
        self.block = block
        self.target_cost = PassCost(knee)
        self.drafter_cost = PassCost(knee)
        self._drafter_size_ratio = drafter_size_ratio
        self.draw_cost = LinearCost(10e-6, fixed_units=4)  # on the device, of a round without a pass, by the sequences

        # The host's own time:
        self.step_cost = LinearCost(10e-6, fixed_units=30)  # by the sequences plus their new tokens; all but the below
        self.mask_cost = LinearCost(40e-6)  # by the verifier's constrained rows
        self.round_cost = LinearCost(8e-6, fixed_units=30)  # of launching the drafter and drawing, by the sequences
        self.lookup_cost = LinearCost(8e-6)  # by `lookup_units`

        self.host_stats: dict[Group, HostStats] = {}
        self.device_stats: defaultdict[Group, DeviceStats] = defaultdict(lambda: DeviceStats(drafter_acceptance))
        # The seconds a step that the drafter would save a sequence if its KV cache were up to date.
        self.drafter_gain: defaultdict[Group, MovingAverage] = defaultdict(lambda: MovingAverage(0))
        self.num_accepted = MovingAverage(0)  # by a sequence in a step that drafts, in either mode
        self.reply_length = MovingAverage(64, rate=0.1)
        self.probe_credit = 0.0  # seconds

    def expect_experts(self, target_share: float, drafter_share: float) -> None:
        """Takes each network's `PassCost.active_share`."""
        self.target_cost.active_share = target_share
        self.drafter_cost.active_share = drafter_share

    def drafter_pass_seconds(self, num_seqs: float) -> float:
        """The device's time for a pass of the drafter that has nothing to catch up on, and for its first draws."""
        return self.drafter_cost.seconds(num_seqs * (self.block.num_rows if self.block else 1), num_seqs)

    def host_stats_of(self, group: Group) -> HostStats:
        if group not in self.host_stats:
            self.host_stats[group] = HostStats(group)
        return self.host_stats[group]

    def record_step(self, times: StepTimes, drafting_seconds: float) -> None:
        """Takes a step's timings. `drafting_seconds` is the part of the host's time that went on drafts."""
        size = times.size
        self.target_cost.observe(size, times.target_seconds)
        self.probe_credit += _TOKEN_PROBE_SHARE * times.target_seconds
        if not self.drafter_cost.num_timings:
            self.drafter_cost.scale_like(self.target_cost, self._drafter_size_ratio)
        if times.num_masks:
            self.mask_cost.observe(times.num_masks, times.mask_seconds)
        if size.num_rows == size.num_seqs + size.num_draft_tokens:  # admitting a request costs the same in any mode
            other_seconds = times.host_seconds - times.mask_seconds - drafting_seconds
            self.step_cost.observe(size.num_seqs + times.num_tokens, max(0, other_seconds))

    def record_host_drafts(
        self, verified: Sequence[tuple[DraftChain, DraftResult]], drafter_gains: Mapping[int, float]
    ) -> None:
        """Updates each group's averages with the drafts that the host built in one step."""
        by_group: defaultdict[Group, list[tuple[DraftChain, DraftResult]]] = defaultdict(list)
        for chain, result in verified:
            by_group[chain.state.group].append((chain, result))
        for group, drafts in by_group.items():
            stats = self.host_stats_of(group)
            num_seqs = len(drafts)
            weight = min(num_seqs, _SEQS_OF_FULL_WEIGHT)
            runs = [chain.num_drafter_runs for chain, _ in drafts]
            num_accepted = sum(result.num_accepted for _, result in drafts) / num_seqs
            stats.draft_len.add(sum(chain.length for chain, _ in drafts) / num_seqs, weight)
            stats.num_accepted.add(num_accepted, weight)
            stats.num_drafter_runs.add(sum(runs) / num_seqs, weight)
            stats.num_drafter_passes.add(max(runs), weight)
            draws = [chain.num_further_draws for chain, _ in drafts]
            stats.num_further_draws.add(sum(draws) / num_seqs, weight)
            stats.num_further_rounds.add(max(draws), weight)
            gain = sum(drafter_gains.get(chain.seq_idx, 0.0) for chain, _ in drafts) / num_seqs
            self.drafter_gain[group].add(gain, weight)
            self.num_accepted.add(num_accepted)

    def record_device_drafts(self, group: Group, drafts: Sequence[tuple[int, int]]) -> None:
        """Takes the length of each draft that the device built for a group, and how much of it was accepted."""
        self.device_stats[group].observe(drafts)
        self.num_accepted.add(sum(num_accepted for _, num_accepted in drafts) / len(drafts))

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
        gain = self.drafter_gain[Group.of(seq)].value * tokens_left / (1 + self.num_accepted.value)
        return gain > num_tokens * self.drafter_cost.row_seconds
