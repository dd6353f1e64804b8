"""The proposer: what the model runner asks for drafts."""

import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from surefoot.kernels.runtime.device import Stopwatch
from surefoot.sampling.batch import SequenceView, StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.adaptive.acceptance import AcceptanceRates, SequenceAcceptance
from surefoot.spec_decode.adaptive.pass_timer import TimedPasses
from surefoot.spec_decode.adaptive.policy import AdaptivePolicy, DraftPolicy, FixedLengthPolicy
from surefoot.spec_decode.adaptive.tuner import Tuner
from surefoot.spec_decode.chain import DraftChain, SequenceDraftState
from surefoot.spec_decode.draft_buffer import DraftBuffer
from surefoot.spec_decode.draft_builder import DraftBuilder
from surefoot.spec_decode.drafters.base import Drafter, DraftSession
from surefoot.spec_decode.lookup.factory import LookupFactory
from surefoot.spec_decode.types import DraftResult, PassSize

_TEMPERATURE_BANDS = (0, 0.4, 0.8, 1.2)  # acceptance rates are measured apart for each


class _DraftingRecord(NamedTuple):
    """How a step's drafts were made, kept until the target's results arrive."""

    chains: Sequence[DraftChain]
    session: DraftSession
    policy: DraftPolicy
    drafter_passes: Sequence[PassSize]
    host_seconds: float  # spent outside the drafter's passes


class Proposal(NamedTuple):
    """What the host knows of a step's drafts, by seq_idx. Their tokens and probabilities are in the `DraftBuffer`."""

    lens: Sequence[int]  # upper bounds: the device cuts a draft short at a token that was not valid
    sources: Sequence[Sequence[str]]  # of each token, and of a last one that the grammar refused
    record: _DraftingRecord | None = None

    @classmethod
    def empty(cls, num_seqs: int) -> Self:
        return cls([0] * num_seqs, [()] * num_seqs)


class Proposer:
    """Combines the lookup drafters with one drafter on the device.

    With a tuner, each draft is as long as is expected to pay. Without one, it is as long as the scheduler allows.
    """

    def __init__(
        self, device_state: DeviceState, lookup_factory: LookupFactory, drafter: Drafter, tuner: Tuner | None
    ) -> None:
        self.lookup_factory = lookup_factory
        self.drafter = drafter
        self.tuner = tuner
        self._device_state = device_state
        self._states: WeakKeyDictionary[SequenceView, SequenceDraftState] = WeakKeyDictionary()
        self._rates: defaultdict[tuple[bool, int], AcceptanceRates] = defaultdict(AcceptanceRates)
        self._unread_timings: deque[TimedPasses] = deque()  # of the drafter; the device may not have finished them

    def prefill(self, batch: StepBatch, seq_indices: Sequence[int]) -> None:
        """Lets the drafter prefill these sequences along with the target.

        A prompt that is not expected to repay its cost is left until a draft needs it, which may be never.
        """
        if self.tuner is not None:
            seq_indices = [i for i in seq_indices if self.tuner.prefill_pays(batch.entries[i].seq)]
        stopwatch = Stopwatch(self._device_state.device)
        warmup_events = self._device_state.warmup_events
        num_rows = self.drafter.prefill(batch, seq_indices)
        if num_rows:
            self._keep_timings([TimedPasses([PassSize(num_rows, 0)], stopwatch.stop())], warmup_events)

    def propose(self, batch: StepBatch, drafts: DraftBuffer) -> Proposal:
        """Writes a draft to `drafts` for each sequence that the scheduler gave room for one."""
        started = time.perf_counter()
        warmup_events = self._device_state.warmup_events
        chains = [
            DraftChain(seq_idx, entry, self._state_of(entry.seq))
            for seq_idx, entry in enumerate(batch.entries)
            if entry.max_draft_len
        ]
        session = self.drafter.begin(batch)
        policy = FixedLengthPolicy() if self.tuner is None else AdaptivePolicy(self.tuner, batch, chains, session)
        builder = DraftBuilder(self._device_state, batch, drafts, session, policy)
        builder.build(chains)

        lens = [0] * len(batch.entries)
        sources: list[Sequence[str]] = [()] * len(batch.entries)
        for chain in chains:
            lens[chain.seq_idx] = chain.length
            sources[chain.seq_idx] = chain.sources
        timings = builder.timer.timings
        self._keep_timings(timings, warmup_events)
        passes = [size for timing in timings for size in timing.sizes]
        host_seconds = time.perf_counter() - started - sum(timing.stopwatch.host_seconds for timing in timings)
        return Proposal(lens, sources, _DraftingRecord(chains, session, policy, passes, host_seconds))

    def record_results(self, proposal: Proposal, results: Mapping[int, DraftResult]) -> None:
        """Learns from what the target accepted. Call it before the sequences take their new tokens.

        `results` is by seq_idx, and lacks any sequence that has left since the step was launched.
        """
        record = proposal.record
        if record is None:
            return
        verified = []
        for chain in record.chains:
            result = results.get(chain.seq_idx)
            if result is not None:
                chain.estimator.learn(chain.sources[: chain.length], result)
                record.session.on_verified(chain.seq_idx, result)
                verified.append((chain, result))
        if self.tuner is not None and verified:
            self.tuner.record_drafts(verified, record.policy.drafter_gains, record.drafter_passes, record.host_seconds)

    def record_step_time(self, size: PassSize, seconds: float) -> None:
        """Tells the tuner how long the target's part of a step took, and any drafter timings that have arrived."""
        if self.tuner is None:
            return
        self.tuner.record_target_time(size, seconds)
        while self._unread_timings and self._unread_timings[0].stopwatch.has_stopped:
            sizes, stopwatch = self._unread_timings.popleft()
            self.tuner.record_drafter_time(sizes, stopwatch.seconds)

    def on_finish(self, seq: SequenceView) -> None:
        """Learns from a sequence that a step has ended. An aborted sequence does not come here."""
        self._states.pop(seq, None)
        self.lookup_factory.remember(seq)
        if self.tuner is not None:
            self.tuner.reply_length.add(len(seq.tokens) - seq.sampling.prompt_length)

    def _state_of(self, seq: SequenceView) -> SequenceDraftState:
        state = self._states.get(seq)
        if state is None:
            sampling = seq.sampling
            rates = self._rates[sampling.constrained, bisect_left(_TEMPERATURE_BANDS, sampling.params.temperature)]
            acceptance = SequenceAcceptance(rates, self.drafter.prior_acceptance, sampling.coupled)
            state = self._states[seq] = SequenceDraftState(self.lookup_factory.for_sequence(seq), acceptance)
        return state

    def _keep_timings(self, timings: Sequence[TimedPasses], warmup_events_before: int) -> None:
        if self.tuner is not None and self._device_state.warmup_events == warmup_events_before:
            self._unread_timings += timings
