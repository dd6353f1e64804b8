"""The proposer: any free sources and one drafter, at a fixed length or one that tunes itself."""

import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from surefoot.kernels.runtime.memory import Stopwatch
from surefoot.spec_decode.adaptive.acceptance import Acceptance
from surefoot.spec_decode.adaptive.policy import FixedLength
from surefoot.spec_decode.adaptive.tuner import AdaptivePolicy, Tuner
from surefoot.spec_decode.chain import Chain, Track
from surefoot.spec_decode.device_state import DeviceState
from surefoot.spec_decode.draft_builder import DraftBuilder, Timing
from surefoot.spec_decode.drafters.base import Drafter
from surefoot.spec_decode.lookup.factory import LookupFactory
from surefoot.spec_decode.proposer import BatchEntry, Draft, Load, Proposer, Result, Round, SequenceView

_TEMPERATURES = (0, 0.4, 0.8, 1.2)


class Combiner(Proposer):
    def __init__(
        self, device_state: DeviceState, guessers: LookupFactory, drafter: Drafter, tuner: Tuner | None
    ) -> None:
        self.guessers, self.drafter, self.tuner = guessers, drafter, tuner
        self._device_state = device_state
        self._tracks: WeakKeyDictionary[SequenceView, Track] = WeakKeyDictionary()
        self._acceptances: defaultdict[tuple[bool, int], Acceptance] = defaultdict(Acceptance)
        self._timings: deque[Timing] = deque()

    def propose(self, round_: Round) -> Draft:
        started, drafter, tuner = time.perf_counter(), self.drafter, self.tuner
        chains = [
            Chain(round_, owner, self._track(seat.reply), drafter.prior)
            for owner, seat in enumerate(round_.seats)
            if round_.limits[owner]
        ]
        drafting, warmup_events = drafter.begin(round_), self._device_state.warmup_events
        policy = AdaptivePolicy(tuner, round_, chains, drafting) if tuner else FixedLength()
        builder = DraftBuilder(round_, self._device_state, policy, drafting, drafter.source)

        def review(results: Sequence[Result | None]) -> None:
            judged = [(chain, result) for chain in chains if (result := results[chain.owner]) is not None]
            for chain, result in judged:
                chain.learn(result)
                drafting.settle(chain.owner, result)
            if tuner is not None and judged:
                tuner.note_round(judged, [load for loads, _ in builder.timings for load in loads], host_seconds)

        draft = builder.build(chains, review)
        host_seconds = time.perf_counter() - started - sum(watch.host_seconds for _, watch in builder.timings)
        if tuner is not None and self._device_state.warmup_events == warmup_events:
            self._timings += builder.timings
        return draft

    def _track(self, reply: SequenceView) -> Track:
        if (track := self._tracks.get(reply)) is None:
            regime = reply.sampling.constrained, bisect_left(_TEMPERATURES, reply.sampling.params.temperature)
            track = self._tracks[reply] = Track(self.guessers.for_reply(reply), self._acceptances[regime])
        return track

    def prefill(self, prefills: Sequence[BatchEntry], length_bound: int) -> None:
        """A drafter that is not expected to repay a prompt waits until a draft is wanted of it, which may be never."""
        if (tuner := self.tuner) is not None:
            prefills = [
                s for s in prefills if tuner.repays(s.reply, len(s.reply.tokens) - s.reply.num_draft_computed_tokens)
            ]
        stopwatch, warmup_events = Stopwatch(self._device_state.state.device), self._device_state.warmup_events
        rows = self.drafter.prefill(prefills, length_bound)
        if rows and tuner is not None and self._device_state.warmup_events == warmup_events:
            self._timings.append(Timing([Load(rows, 0)], stopwatch.stop()))

    def clock(self, load: Load, seconds: float) -> None:
        if self.tuner is not None:
            self.tuner.clock(load, seconds)
            while self._timings and self._timings[0].stopwatch.has_stopped:
                loads, stopwatch = self._timings.popleft()
                self.tuner.clock_drafter(loads, stopwatch.seconds)

    def retire(self, reply: SequenceView) -> None:
        """For a reply that has ended by itself."""
        self._tracks.pop(reply, None)
        self.guessers.remember(reply)
        if self.tuner is not None:
            self.tuner.reply_length.add(len(reply.tokens) - reply.sampling.prompt_length)
