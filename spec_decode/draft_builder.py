"""Grows the chains of one round, from the free sources where they will do and from the drafter where they will not."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from surefoot.kernels.runtime.memory import Stopwatch, is_free_to_read, upload
from surefoot.spec_decode import draft_tokens
from surefoot.spec_decode.adaptive.policy import Policy
from surefoot.spec_decode.chain import Candidate, Chain
from surefoot.spec_decode.device_state import DeviceState
from surefoot.spec_decode.drafters.base import Drafting
from surefoot.spec_decode.proposer import PAD_INDEX, Draft, Load, Review, Round
from surefoot.structured.tokens.bitmask import allows


class Timing(NamedTuple):
    """Passes of the drafter that were launched together."""

    loads: list[Load]
    stopwatch: Stopwatch


class DraftBuilder:
    """Chains move at their own pace: each takes free guesses until it wants the drafter, and one pass then serves all
    that do."""

    def __init__(
        self, round_: Round, device_state: DeviceState, policy: Policy, drafting: Drafting, source: str
    ) -> None:
        self._round, self._device_state, self._policy, self._drafting, self._source = (
            round_,
            device_state,
            policy,
            drafting,
            source,
        )
        self.timings: list[Timing] = []
        self._queued: Timing | None = None
        self._unstaged: list[tuple[int, int, int]] = []  # slot, offset, token
        self._law_rows: dict[tuple[int, int], int] = {}
        self._laws_written = 0
        self._asked_at: dict[int, int] = {}

    def build(self, chains: Sequence[Chain], review: Review) -> Draft:
        growing = list(chains)
        while growing:
            wanting = [chain for chain in growing if self._guess_until_wanting(chain)]
            served: set[int] = set()
            if wanting and self._policy.affords_pass(wanting, self._drafting):
                served = set(self._drafting.prepare([chain.owner for chain in wanting]))
            if served:
                self._ask([chain for chain in wanting if chain.owner in served])
            for chain in (chain for chain in wanting if chain.owner not in served):
                self._settle(chain, chain.guess)
            growing = [chain for chain in wanting if chain.is_open]
        return self._draft(chains, review)

    def _guess_until_wanting(self, chain: Chain) -> bool:
        """False if the chain ends first."""
        drafting = self._drafting
        while chain.is_open:
            chain.look()
            can_ask = chain.is_open and drafting.can_serve(chain.owner, chain.length)
            if can_ask and self._policy.wants_offer(chain, drafting):
                return True
            self._settle(chain, chain.guess)
        return False

    def _settle(self, chain: Chain, candidate: Candidate | None) -> bool:
        """Drafts the candidate, or else ends the chain."""
        if candidate is None or not self._policy.keeps(chain, candidate):
            chain.is_open = False
            return False
        if candidate.token is not None:
            self._round.masks.give(chain.owner, candidate.token)
            self._unstaged.append((chain.seat.slot, chain.length, candidate.token))
        chain.append(candidate)
        return True

    def _stage(self) -> None:
        if self._unstaged:
            self._device_state.launcher.flush()
            self._device_state.state.stage(*upload(self._unstaged, self._device_state.state.device).unbind(1))
            self._unstaged.clear()

    def _ask(self, chains: Sequence[Chain]) -> None:
        """A chain that the host does not watch takes the offer or leaves it before it is made."""
        offsets = {chain: chain.length for chain in chains}
        watched = {chain for chain in chains if self._is_watched(chain)}
        if not (chains := [chain for chain in chains if chain in watched or self._take(chain, None)]):
            return
        device_state, places = self._device_state, {chain.owner: offsets[chain] for chain in chains}
        self._note_pass(places)
        self._stage()
        offer = self._drafting.offer(list(places), list(places.values()))

        draft_prob_rows = [self._law_row_for(chain) for chain in chains]
        unread = device_state.padded(self._round, [PAD_INDEX if chain in watched else chain.owner for chain in chains])
        table = zip_longest(
            device_state.slots(self._round, unread), [places.get(i, 0) for i in unread], draft_prob_rows, fillvalue=0
        )
        handling = draft_tokens.Handling(len(watched) < len(chains), any(draft_prob_rows), bool(watched))
        sight = device_state.launcher.run(
            draft_tokens.keep, (device_state, handling), offer, list(table), eager=offer.is_ready
        )
        if any(map(self._round.masks.is_constrained, unread)):
            self._round.masks.push(sight.value.tokens, unread)
        seen = draft_tokens.read(sight.value) if watched else []
        self._close_timing()
        for row, chain in enumerate(chains):
            if (chain not in watched or self._take(chain, seen[row])) and draft_prob_rows[row]:
                self._law_rows[chain.owner, offsets[chain]] = draft_prob_rows[row]

    def _note_pass(self, places: dict[int, int]) -> None:
        guessed = sum(offset - self._asked_at.get(owner, -1) - 1 for owner, offset in places.items())
        rows = sum(max(1, self._drafting.backlog(owner)) for owner in places) + guessed
        self._asked_at |= places
        self._queued = self._queued or Timing([], Stopwatch(self._device_state.state.device))
        self._queued.loads.append(Load(rows, len(places), guessed))

    def _close_timing(self) -> None:
        if self._queued is not None and self._device_state.launcher.is_idle:
            self._queued.stopwatch.stop()
            self.timings.append(self._queued)
            self._queued = None

    def _law_row_for(self, chain: Chain) -> int:
        if chain.seat.reply.sampling.coupled or not self._device_state.capacity.drawn_drafts:
            return 0
        self._laws_written += 1
        return self._laws_written

    def _is_watched(self, chain: Chain) -> bool:
        """Whether the host reads each offer as it is drawn. On a device that runs by itself that is a wait, which only
        a sequence that the host must follow anyway is worth."""
        is_followed = self._round.masks.is_constrained(chain.owner) and bool(chain.track.guessers)
        return chain.is_known and (is_free_to_read(self._device_state.state.device) or is_followed)

    def _take(self, chain: Chain, seen: draft_tokens.Seen | None) -> bool:
        """Whether the offer became the chain's next token."""
        if seen is None:
            chosen = chain.weigh(self._source, None, None, False)
        elif seen.is_valid and (chain.position is None or allows(chain.position.mask, seen.token)):
            agrees = chain.guess is not None and chain.guess.token == seen.likeliest
            chosen = chain.weigh(self._source, seen.token, seen.confidence, agrees)
        else:  # a draw is masked, so only a certain token can be illegal, and dropping that biases nothing
            chain.miss(self._source)
            if not self._settle(chain, chain.guess) and seen.is_valid:
                chain.sources.append(self._source)
            return False
        return self._settle(chain, chosen) and chosen.source == self._source

    def _draft(self, chains: Sequence[Chain], review: Review) -> Draft:
        self._device_state.launcher.flush()
        self._close_timing()
        self._stage()
        bounds, sources = [0] * len(self._round.seats), [list[str]() for _ in self._round.seats]
        for chain in chains:
            bounds[chain.owner], sources[chain.owner] = chain.length, chain.sources
        return Draft(bounds, self._law_rows, sources, review)
