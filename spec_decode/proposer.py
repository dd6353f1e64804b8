"""The proposer: what the model runner asks for drafts."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from surefoot.kernels.runtime.inputs import PAD_INDEX
from surefoot.sampling.batch import SequenceView, StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.adaptive.acceptance import AcceptanceRates, SequenceAcceptance
from surefoot.spec_decode.adaptive.planner import Load, Planner
from surefoot.spec_decode.adaptive.policy import AdaptivePolicy, FixedLengthPolicy
from surefoot.spec_decode.adaptive.tuner import Tuner, lookup_units
from surefoot.spec_decode.chain import DraftChain, SequenceDraftState
from surefoot.spec_decode.draft_buffer import DraftBuffer
from surefoot.spec_decode.draft_builder import DraftBuilder
from surefoot.spec_decode.draft_rounds import DraftRounds, RoundTiming
from surefoot.spec_decode.drafters.base import Drafter, DraftSession
from surefoot.spec_decode.lookup.factory import LookupFactory
from surefoot.spec_decode.plan import NO_PLAN, RESTING, DraftPlan, Group, Mode
from surefoot.spec_decode.types import DraftResult, PassSize, StepTimes

_TEMPERATURE_BANDS = (0, 0.4, 0.8, 1.2)  # acceptance rates are measured apart for each


@dataclass
class Proposal:
    """What the host knows of a step's drafts. Their tokens and probabilities are in the `DraftBuffer`."""

    # By seq_idx:
    lens: list[int]  # upper bounds: the device cuts a draft short at a token that was not valid
    sources: list[Sequence[str]]  # of each token, and of a last one that the grammar refused

    # For the proposer to learn from, once the target's results arrive:
    session: DraftSession | None = None
    chains: Sequence[DraftChain] = ()  # the drafts that the host built
    drafter_gains: Mapping[int, float] = field(default_factory=dict)
    device_groups: Mapping[int, Group] = field(default_factory=dict)  # by seq_idx, for drafts that the device built
    rounds: list[RoundTiming] = field(default_factory=list)
    lookup_seconds: float = 0.0
    host_seconds: float = 0.0
    wants_times: bool = False  # of the step; not while the planner rests, as learning from them takes time too

    @classmethod
    def empty(cls, num_seqs: int) -> "Proposal":
        return cls([0] * num_seqs, [()] * num_seqs)


class Proposer:
    """Combines the lookup drafters with one drafter on the device, in the ways that its planner chooses."""

    def __init__(
        self,
        device_state: DeviceState,
        lookup_factory: LookupFactory,
        drafter: Drafter,
        tuner: Tuner,
        planner: Planner,
        is_fixed_length: bool,
    ) -> None:
        """At a fixed length, a draft is as long as the scheduler allows. Otherwise it is as long as should pay."""
        self.lookup_factory = lookup_factory
        self.drafter = drafter
        self.tuner = tuner
        self.planner = planner
        self._is_fixed_length = is_fixed_length
        self._timeline = device_state.timeline
        self._states: WeakKeyDictionary[SequenceView, SequenceDraftState] = WeakKeyDictionary()
        self._rates: defaultdict[tuple[bool, int], AcceptanceRates] = defaultdict(AcceptanceRates)

    def plan(self, decoding: Sequence[SequenceView]) -> DraftPlan:
        """Chooses how to draft for the sequences that are past their prefill, before the step is scheduled."""
        if self.planner.take_rest():
            return RESTING
        groups = Counter(Group.of(seq) for seq in decoding if seq.max_draft_len)
        return self.planner.plan(Load(groups, len(decoding))) if groups else NO_PLAN

    def propose(self, batch: StepBatch, drafts: DraftBuffer, plan: DraftPlan) -> Proposal:
        """Writes a draft to `drafts` for each sequence that the scheduler gave room for one."""
        started = self._timeline.host_clock()
        proposal = Proposal.empty(len(batch.entries))
        self._prefill(batch, proposal)
        by_mode: defaultdict[Mode, list[int]] = defaultdict(list)
        for seq_idx, entry in enumerate(batch.entries):
            if entry.max_draft_len:
                by_mode[plan.choice_for(entry.seq).mode].append(seq_idx)
        if by_mode:
            drafts.reset()
            proposal.session = self.drafter.begin(batch)
            rounds = DraftRounds(self._timeline, batch, drafts, proposal.session)
            if Mode.HOST in by_mode:
                self._draft_on_host(batch, by_mode[Mode.HOST], drafts, rounds, plan, proposal)
            if Mode.DEVICE in by_mode:
                self._draft_on_device(batch, by_mode[Mode.DEVICE], rounds, plan, proposal)
            proposal.rounds += rounds.timings
        proposal.wants_times = not plan.is_resting or bool(proposal.rounds)
        proposal.host_seconds = self._timeline.host_clock() - started
        return proposal

    def warm_up(self, batch: StepBatch, drafts: DraftBuffer, examples: Iterable[Sequence[int]]) -> None:
        """Launches the drafter's stages on padding alone, for passes with each of these query lengths."""
        for query_lens in examples:
            self.drafter.warm_up(batch, query_lens)
            if max(query_lens) == 1:
                padded = batch.pad([PAD_INDEX] * len(query_lens))
                call = self.drafter.begin(batch).draw(padded, padded.pad([], 0), masked=False)
                drafts.draw_and_write(call, padded, 0, keep_probs=[])

    def record_times(self, proposal: Proposal, times: StepTimes) -> None:
        """Gives the tuner a finished step's timings."""
        tuner = self.tuner
        tuner.record_step(times, proposal.host_seconds)
        for size, spans, _ in proposal.rounds:
            if size.num_rows:
                tuner.drafter_cost.observe(size, self._timeline.wait_for(spans))
            else:
                tuner.draw_cost.observe(size.num_seqs, self._timeline.wait_for(spans))
        if num_seqs := [timing.size.num_seqs for timing in proposal.rounds if timing.size.num_seqs]:
            seconds = proposal.host_seconds - proposal.lookup_seconds  # the drafter's prefill too
            tuner.round_cost.observe(sum(num_seqs) / len(num_seqs), seconds / len(num_seqs))
        if proposal.chains:
            units = lookup_units(len(proposal.chains), sum(chain.length for chain in proposal.chains))
            tuner.lookup_cost.observe(units, proposal.lookup_seconds)

    def record_results(self, proposal: Proposal, results: Mapping[int, DraftResult]) -> None:
        """Learns from what the target accepted. Call it before the sequences take their new tokens.

        `results` is by seq_idx, and lacks any sequence that has left since the step was launched.
        """
        if proposal.session is None:
            return
        verified = [(chain, results[chain.seq_idx]) for chain in proposal.chains if chain.seq_idx in results]
        for chain, result in verified:
            chain.estimator.learn(chain.sources[: chain.length], result, chain.grammar)
            proposal.session.on_verified(chain.seq_idx, result)
        self.tuner.record_host_drafts(verified, proposal.drafter_gains)

        by_group: defaultdict[Group, list[tuple[int, int]]] = defaultdict(list)
        for seq_idx, group in proposal.device_groups.items():
            if seq_idx in results:
                by_group[group].append((proposal.lens[seq_idx], results[seq_idx].num_accepted))
                proposal.session.on_verified(seq_idx, results[seq_idx])
        for group, drafts in by_group.items():
            self.tuner.record_device_drafts(group, drafts)

    def on_finish(self, seq: SequenceView) -> None:
        """Learns from a sequence that a step has ended. An aborted sequence does not come here."""
        if self._states.pop(seq, None) is not None:  # while the host does not draft, indexing replies would not pay
            self.lookup_factory.remember(seq)
        self.tuner.reply_length.add(len(seq.tokens) - seq.sampling.prompt_length)

    def _prefill(self, batch: StepBatch, proposal: Proposal) -> None:
        """Lets the drafter prefill along with the target.

        A prompt that is not expected to repay its cost is left until a draft needs it, which may be never.
        """
        seq_indices = [
            seq_idx
            for seq_idx, entry in enumerate(batch.entries)
            if entry.is_prefill and entry.seq.max_draft_len and self._prefill_pays(entry.seq)
        ]
        if seq_indices and (num_rows := self.drafter.prefill(batch, seq_indices)):
            proposal.rounds.append(RoundTiming(PassSize(num_rows, 0), self._timeline.lap(), 0.0))

    def _prefill_pays(self, seq: SequenceView, num_tokens: int | None = None) -> bool:
        return self._is_fixed_length or self.tuner.prefill_pays(seq, num_tokens)

    def _draft_on_host(
        self,
        batch: StepBatch,
        seq_indices: Sequence[int],
        drafts: DraftBuffer,
        rounds: DraftRounds,
        plan: DraftPlan,
        proposal: Proposal,
    ) -> None:
        started = self._timeline.host_clock()
        entries = batch.entries
        chains = [
            DraftChain(i, entries[i], self._state_of(entries[i].seq), batch.masks.seqs.get(i)) for i in seq_indices
        ]
        is_fixed = self._is_fixed_length
        policy = FixedLengthPolicy() if is_fixed else AdaptivePolicy(self.tuner, plan, batch, chains, rounds.session)
        DraftBuilder(drafts, rounds, policy).build(chains)
        for chain in chains:
            proposal.lens[chain.seq_idx] = chain.length
            proposal.sources[chain.seq_idx] = chain.sources
        proposal.chains = chains
        proposal.drafter_gains = policy.drafter_gains
        round_seconds = sum(timing.host_seconds for timing in rounds.timings)
        proposal.lookup_seconds = self._timeline.host_clock() - started - round_seconds

    def _draft_on_device(
        self, batch: StepBatch, seq_indices: Sequence[int], rounds: DraftRounds, plan: DraftPlan, proposal: Proposal
    ) -> None:
        """Drafts for the sequences whose tokens the drafter has mostly cached, or would be repaid for caching."""
        entries = batch.entries
        uncached = {seq_idx: rounds.session.num_uncached_tokens(seq_idx) for seq_idx in seq_indices}
        drafting = [
            seq_idx
            for seq_idx, num_tokens in uncached.items()
            if num_tokens <= 2 * (1 + entries[seq_idx].max_draft_len)  # what two steps add
            or self._prefill_pays(entries[seq_idx].seq, num_tokens)
        ]
        if not drafting:
            cheapest = min(uncached, key=uncached.__getitem__)
            if plan.choice_for(entries[cheapest].seq).is_probe:
                drafting = [cheapest]
                self.planner.charge(uncached[cheapest] * self.tuner.drafter_cost.row_seconds)
        lens = rounds.draft_unmasked({seq_idx: entries[seq_idx].max_draft_len for seq_idx in drafting})
        for seq_idx, length in lens.items():
            proposal.lens[seq_idx] = length
            proposal.sources[seq_idx] = [self.drafter.source] * length
        proposal.device_groups = {i: Group.of(entries[i].seq) for i, length in lens.items() if length}

    def _state_of(self, seq: SequenceView) -> SequenceDraftState:
        state = self._states.get(seq)
        if state is None:
            sampling = seq.sampling
            rates = self._rates[sampling.constrained, bisect_left(_TEMPERATURE_BANDS, sampling.params.temperature)]
            acceptance = SequenceAcceptance(rates, self.drafter.prior_acceptance, sampling.coupled)
            state = SequenceDraftState(Group.of(seq), self.lookup_factory.for_sequence(seq), acceptance)
            self._states[seq] = state
        return state
