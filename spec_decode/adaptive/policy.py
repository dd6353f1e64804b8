"""Policies for drafts that the host builds: how long each gets, and where the drafter is run.

A decision sees the draft so far and the sources' estimates for the next token. It never sees the token that the
drafter drew, so it cannot bias the reply.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from surefoot.sampling.batch import StepBatch
from surefoot.spec_decode.adaptive.tuner import Tuner, lookup_units
from surefoot.spec_decode.chain import Candidate, DraftChain
from surefoot.spec_decode.drafters.base import DraftSession
from surefoot.spec_decode.plan import DraftPlan

_SURE_ENOUGH = 0.9  # with a lookup token this likely, no further lookup drafter is asked
_SURE_LOOKUP = 0.98  # a lookup token this likely is as good as the drafter's, which saves a pass
_DOUBTFUL_LOOKUP = 0.5  # only below this does a probe say much about the drafter
_ANY_CHANCE = 0.05  # which nearly any lookup token has
_ASKS_PER_SEQ = 2  # of the lookup drafters in a step, as a rule
_FIRST_TIMINGS = 3  # of the drafter, which are taken even without credit for a probe
_MAX_LATER_ACCEPTANCE = 0.85


class DraftPolicy(ABC):
    """The decisions of one step."""

    def __init__(self) -> None:
        self.drafter_gains: dict[int, float] = {}
        """By seq_idx, the most seconds that a token from the drafter was expected to save, if that was worked out."""

    @abstractmethod
    def min_chance(self, chain: DraftChain) -> float:
        """The least chance at which the chain's next token might be kept. At 1 or more, the draft ends here."""

    def sure_enough(self, chain: DraftChain) -> float:
        """The chance of a lookup token at which no further lookup drafter is asked. At 0 or less, none is asked."""
        return _SURE_ENOUGH

    @abstractmethod
    def wants_drafter(self, chain: DraftChain) -> bool:
        """Whether the chain would gain from the drafter's next token, leaving aside the fixed cost of a pass."""

    @abstractmethod
    def approves_run(self, chains: Sequence[DraftChain]) -> bool:
        """Whether the chains that want the drafter gain enough together to pay for a pass."""

    @abstractmethod
    def keeps(self, chain: DraftChain, candidate: Candidate) -> bool:
        """Whether to append the candidate, rather than end the draft."""


class FixedLengthPolicy(DraftPolicy):
    """Makes every draft as long as its limit, if its sources can take it there."""

    def min_chance(self, chain: DraftChain) -> float:
        return 0

    def wants_drafter(self, chain: DraftChain) -> bool:
        return chain.lookup is None or chain.lookup.chance < _SURE_LOOKUP

    def approves_run(self, chains: Sequence[DraftChain]) -> bool:
        return True

    def keeps(self, chain: DraftChain, candidate: Candidate) -> bool:
        return True


class AdaptivePolicy(DraftPolicy):
    """Drafts a token when the time that it is expected to save exceeds the time that it takes.

    An accepted token saves the time that a token now takes on average. Maximising tokens less their cost at that rate
    maximises the rate itself (Dinkelbach's method), and the rate then follows what is achieved.

    A source that is never used is never measured, and would never be found to pay again. So a small share of the time
    goes on probes: single draft tokens that are not expected to pay.
    """

    def __init__(
        self, tuner: Tuner, plan: DraftPlan, batch: StepBatch, chains: Sequence[DraftChain], session: DraftSession
    ) -> None:
        super().__init__()
        self._tuner = tuner
        self._session = session
        self._num_rows = sum(entry.num_tokens for entry in batch.entries)  # of the target's pass, without drafts
        self._num_seqs = num_seqs = len(batch.sampled_indices)
        self._token_value = plan.seconds_per_token - tuner.step_cost.item_seconds  # any token must be handled
        self._verify_costs: list[float] = []  # by offset, filled as needed

        # A pass of the drafter costs a fixed time, plus a time for each sequence.
        self._fixed_run_cost = tuner.drafter_cost.seconds(0, 0) + tuner.round_cost.seconds(0)
        full_run_cost = tuner.drafter_pass_seconds(num_seqs) + tuner.round_cost.seconds(num_seqs)
        self._run_cost = (full_run_cost - self._fixed_run_cost) / num_seqs
        self._draw_cost = (tuner.draw_cost.seconds(num_seqs) + tuner.round_cost.seconds(num_seqs)) / num_seqs

        # What to expect of the draft tokens after the next one, from recent steps. The small terms are priors.
        group = chains[len(chains) // 2].state.group  # most often the commonest
        stats = tuner.host_stats_of(group)
        self._usual_draft_len = draft_len = stats.draft_len.value
        self._later_acceptance = min(_MAX_LATER_ACCEPTANCE, (stats.num_accepted.value + 0.35) / (draft_len + 0.5))
        num_draws = stats.num_drafter_runs.value + stats.num_further_draws.value
        draws_per_token = min(1, (num_draws + 0.1) / (draft_len + 0.1))
        later_draw_cost = self._draw_cost if tuner.block else self._run_cost + self._fixed_run_cost / num_seqs
        self._later_cost = later_draw_cost * draws_per_token

        self._ask_cost = tuner.lookup_cost.seconds(lookup_units(1, 0)) / _ASKS_PER_SEQ  # of one lookup drafter
        self._host_cost = tuner.lookup_cost.item_seconds  # of a draft token
        if group.is_constrained and not plan.masks_are_hidden:
            self._host_cost += tuner.mask_cost.item_seconds

        self._probe: DraftChain | None = None
        self._credit_after_spending = min(0, tuner.probe_credit)  # real drafting measures too, so it uses up the credit
        self._plan_probe(chains)

    def min_chance(self, chain: DraftChain) -> float:
        if chain is self._probe:
            return 0
        return self._verify_cost(chain.length) / max(chain.chance * self._token_value, 1e-12)

    def sure_enough(self, chain: DraftChain) -> float:
        # Another drafter can add at most the chance that the best token lacks, and that must pay for asking it.
        value = max(chain.chance * self._token_value, 1e-12)
        lowest = _ANY_CHANCE if chain.length == 0 else 0  # the planner has found that a first run pays
        return max(lowest, min(_SURE_ENOUGH, 1 - self._ask_cost / value))

    def wants_drafter(self, chain: DraftChain) -> bool:
        if chain is self._probe and (chain.lookup is None or chain.lookup.chance < _DOUBTFUL_LOOKUP):
            return True
        return self._drafter_gain(chain) > 0

    def approves_run(self, chains: Sequence[DraftChain]) -> bool:
        if self._probe in chains or sum(map(self._drafter_gain, chains)) > self._fixed_run_cost:
            self._tuner.probe_credit = self._credit_after_spending
            return True
        return False

    def keeps(self, chain: DraftChain, candidate: Candidate) -> bool:
        is_lookup = candidate.token is not None
        if is_lookup and candidate.token in chain.seq.sampling.stop_ids:
            return False  # the pass that would accept a stop token draws it anyway
        if chain.chance * candidate.chance * self._token_value > self._verify_cost(chain.length):
            if not is_lookup:
                self._probe = None  # the drafter is being measured anyway
            return True
        if chain is self._probe:
            self._probe = None
            self._tuner.probe_credit = self._credit_after_spending
            return True
        return False

    def _verify_cost(self, offset: int) -> float:
        """The seconds that a draft token at this offset adds to the step, if other drafts are as long as usual."""
        tuner = self._tuner
        while len(self._verify_costs) <= offset:
            num_draft_tokens = len(self._verify_costs) + (self._num_seqs - 1) * self._usual_draft_len
            before = tuner.target_cost.seconds(self._num_rows + num_draft_tokens, self._num_seqs, num_draft_tokens)
            after = tuner.target_cost.seconds(
                self._num_rows + num_draft_tokens + 1, self._num_seqs, num_draft_tokens + 1
            )
            self._verify_costs.append(after - before + self._host_cost)
        return self._verify_costs[offset]

    def _plan_probe(self, chains: Sequence[DraftChain]) -> None:
        """Picks the chain that is cheapest to probe, if there is credit for it."""
        tuner = self._tuner
        session = self._session
        drawable = [] if session.drafter.is_fallback else [each for each in chains if session.can_draw(each.seq_idx, 0)]
        probe = min(drawable, key=lambda chain: session.num_uncached_tokens(chain.seq_idx), default=chains[0])
        cost = self._verify_cost(0)
        if drawable:
            num_rows = tuner.block.num_rows if tuner.block else session.num_uncached_tokens(probe.seq_idx)
            cost += tuner.drafter_cost.seconds(num_rows, 1)
        needs_first_timings = bool(drawable) and tuner.drafter_cost.num_timings < _FIRST_TIMINGS
        if tuner.probe_credit >= cost or needs_first_timings:
            self._probe = probe
            self._credit_after_spending = min(0, tuner.probe_credit - cost)

    def _gain(self, chain: DraftChain, chance: float) -> float:
        """The seconds saved by a next token with this chance, and by the later tokens that it makes possible."""
        value = chain.chance * chance * self._token_value
        gain = value - self._verify_cost(chain.length)
        for offset in range(chain.length + 1, chain.max_draft_len):
            value *= self._later_acceptance
            cost = self._verify_cost(offset) + self._later_cost
            if value <= cost:
                break
            gain += value - cost
        return max(0, gain)

    def _drafter_gain(self, chain: DraftChain) -> float:
        """The seconds that the drafter's token saves over the lookup token, before the fixed cost of a pass."""
        lookup_chance = chain.lookup.chance if chain.lookup else 0
        gain = self._gain(chain, lookup_chance + (1 - lookup_chance) * chain.state.acceptance.drafter_rate)
        if gain <= 0:
            return 0
        gain -= self._gain(chain, lookup_chance)
        if not self._session.needs_run(chain.seq_idx, chain.length):  # an earlier pass has been paid for
            return gain - self._draw_cost
        gain -= self._run_cost
        net_gain = gain - self._fixed_run_cost / self._num_seqs
        self.drafter_gains[chain.seq_idx] = max(self.drafter_gains.get(chain.seq_idx, 0.0), net_gain)

        # Filling the drafter's KV cache is charged to this token, unless the rest of the reply will repay it.
        num_uncached = self._session.num_uncached_tokens(chain.seq_idx)
        if self._tuner.prefill_pays(chain.seq, num_uncached):
            return gain
        return gain - max(0, num_uncached - 1) * self._tuner.drafter_cost.row_seconds
