"""The draft loop: grows every sequence's draft, from the lookup drafters where they suffice and else the drafter."""

from collections.abc import Sequence

from surefoot.kernels.runtime.transfer import is_free_to_read
from surefoot.sampling.batch import StepBatch
from surefoot.sampling.device_state import DeviceState
from surefoot.spec_decode.adaptive.acceptance import DrafterAttempt
from surefoot.spec_decode.adaptive.pass_timer import PassTimer
from surefoot.spec_decode.adaptive.policy import DraftPolicy
from surefoot.spec_decode.chain import Candidate, DraftChain
from surefoot.spec_decode.draft_buffer import NO_PROBS, DraftBuffer, DraftWrite
from surefoot.spec_decode.drafters.base import DraftSession
from surefoot.spec_decode.source_selection import best_lookup, choose_source
from surefoot.spec_decode.types import HostDraftToken
from surefoot.structured.tokens.bitmask import allows


class DraftBuilder:
    """Builds the drafts of one step.

    Each draft takes lookup tokens until it wants the drafter. One pass of the drafter then serves all the drafts that
    want it, whatever their lengths, and the loop repeats.

    Exactness rests on one rule: whether a draft goes on, and from which source, never depends on the token that the
    drafter drew. So `choose_source` and the policy are not shown that token.
    """

    def __init__(
        self,
        device_state: DeviceState,
        batch: StepBatch,
        drafts: DraftBuffer,
        session: DraftSession,
        policy: DraftPolicy,
    ) -> None:
        self._device_state = device_state
        self._batch = batch
        self._drafts = drafts
        self._session = session
        self._policy = policy
        self._source = session.drafter.source
        self.timer = PassTimer(device_state)

    def build(self, chains: Sequence[DraftChain]) -> None:
        """Grows the chains to their ends, and writes their tokens to the draft buffer."""
        while chains:
            for chain in chains:
                self._extend_from_lookup(chain)
            waiting = [chain for chain in chains if chain.is_open]
            served = self._schedule_drafter(waiting)
            self._extend_from_drafter([chain for chain in waiting if chain.seq_idx in served])
            for chain in waiting:
                if chain.seq_idx not in served:
                    self._append_or_close(chain, chain.lookup)
            chains = [chain for chain in waiting if chain.is_open]
        self._device_state.launcher.flush()
        self.timer.stop_if_launched()
        self._drafts.flush()

    def _extend_from_lookup(self, chain: DraftChain) -> None:
        """Appends lookup tokens until the chain closes or wants a token from the drafter."""
        while chain.is_open:
            self._inspect_next_position(chain)
            can_draw = chain.is_open and self._session.can_draw(chain.seq_idx, chain.length)
            if can_draw and self._policy.wants_drafter(chain):
                return
            self._append_or_close(chain, chain.lookup)

    def _inspect_next_position(self, chain: DraftChain) -> None:
        """Sets the chain's `mask` and `lookup`, or closes the chain if its grammar has ended."""
        masks = self._batch.masks
        chain.mask = None
        chain.lookup = None
        if chain.host_has_all_tokens and masks.has_matcher(chain.seq_idx):
            chain.mask = masks.compute_mask(chain.seq_idx, chain.length)
        if masks.has_ended(chain.seq_idx):
            chain.is_open = False
        elif chain.host_has_all_tokens:
            chain.lookup = best_lookup(chain)

    def _schedule_drafter(self, waiting: Sequence[DraftChain]) -> set[int]:
        """Returns the sequences that get a token from the drafter: all that need no pass, and the rest if one pays."""
        needing_run = [chain for chain in waiting if self._session.needs_run(chain.seq_idx, chain.length)]
        run_indices = [chain.seq_idx for chain in needing_run]
        served = {chain.seq_idx for chain in waiting}.difference(run_indices)
        if needing_run and self._policy.approves_run(needing_run):
            served.update(self._session.reserve_or_prefill(run_indices))
        return served

    def _extend_from_drafter(self, chains: Sequence[DraftChain]) -> None:
        """Draws one token for each chain, which the chain takes unless the lookup token is the better bet."""
        writes = []
        for chain in chains:
            keep_probs = self._session.drafter.samples_tokens and not chain.seq.sampling.coupled
            write = DraftWrite(chain.seq_idx, chain.length, keep_probs, self._reads_back(chain))
            if write.read_back:
                writes.append(write)
                continue
            self._decide(chain, None)  # the host will not see the draw, so it decides now
            took_drafter_token = chain.length > write.offset and chain.sources[-1] == self._source
            if took_drafter_token:
                writes.append(write)
        if not writes:
            return
        host_tokens = self._run_and_draw(writes)
        for chain in chains:
            if chain.seq_idx in host_tokens:
                self._take_read_back(chain, host_tokens[chain.seq_idx])

    def _run_and_draw(self, writes: Sequence[DraftWrite]) -> dict[int, HostDraftToken]:
        offsets = {write.seq_idx: write.offset for write in writes}
        to_run = {seq_idx: offset for seq_idx, offset in offsets.items() if self._session.needs_run(seq_idx, offset)}
        if to_run:
            self.timer.start()
        self._drafts.flush()
        if to_run:
            self.timer.add(self._session.run(to_run))
        host_tokens = self._drafts.write_from_device(self._batch, self._session.draw(offsets), writes)
        self.timer.stop_if_launched()
        return host_tokens

    def _reads_back(self, chain: DraftChain) -> bool:
        """Whether the host reads each of the drafter's tokens as it is drawn.

        On a GPU that is a sync, which is worth it only for a sequence whose grammar makes the host wait anyway.
        """
        if not chain.host_has_all_tokens:
            return False
        if is_free_to_read(self._device_state.device):
            return True
        return self._batch.masks.has_matcher(chain.seq_idx) and bool(chain.state.lookup_drafters)

    def _take_read_back(self, chain: DraftChain, drawn: HostDraftToken) -> None:
        if drawn.is_valid and (chain.mask is None or allows(chain.mask.mask, drawn.token)):
            self._decide(chain, drawn)
            return
        # A sampled token is drawn under the mask, so only a copied one can be illegal. Dropping that biases nothing.
        offset = chain.length
        attempt = DrafterAttempt(offset, self._source, (self._source, "nothing"), 0.0, None, True, _lookup_token(chain))
        chain.estimator.add_drafter_attempt(attempt)
        self._append_or_close(chain, chain.lookup)
        if drawn.is_valid and chain.length == offset:
            chain.sources.append(self._source)  # the statistics count it as drafted and rejected

    def _decide(self, chain: DraftChain, drawn: HostDraftToken | None) -> None:
        """Appends the drafter's token or the lookup token, or closes the chain. `drawn` is None if it is not read."""
        confidence = None if drawn is None else drawn.confidence
        top_token = None if drawn is None else drawn.top_token
        kind, chance = chain.estimator.estimate_drafter(self._source, confidence, chain.sources.count(self._source))
        chosen = choose_source(chain, Candidate(None, self._source, chance), confidence, top_token)
        was_chosen = chosen.source == self._source
        token = None if drawn is None else drawn.token
        attempt = DrafterAttempt(chain.length, self._source, kind, chance, token, was_chosen, _lookup_token(chain))
        chain.estimator.add_drafter_attempt(attempt)
        self._append_or_close(chain, chosen, drawn if was_chosen else None)

    def _append_or_close(
        self, chain: DraftChain, candidate: Candidate | None, drawn: HostDraftToken | None = None
    ) -> None:
        """Appends the candidate if the policy keeps it. `drawn` is its token, if that is the drafter's and was read."""
        if candidate is None or not self._policy.keeps(chain, candidate):
            chain.is_open = False
            return
        prob_row = NO_PROBS
        if drawn is not None:
            candidate = candidate._replace(token=drawn.token)
            prob_row = drawn.prob_row
        if candidate.token is not None:
            self._drafts.write_from_host(self._batch, chain.seq_idx, chain.length, candidate.token, prob_row)
        chain.append(candidate)


def _lookup_token(chain: DraftChain) -> int | None:
    return None if chain.lookup is None else chain.lookup.token
