"""Grows the chains of one round, from the free sources where they will do and from the drafter where they will not."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.kernels.memory import Download, Stopwatch, is_free_to_read, upload
from surefoot.sampling.state import SlotState
from surefoot.spec_decode.chain import Candidate, Chain
from surefoot.spec_decode.drafter import Drafting, Offer
from surefoot.spec_decode.policy import Policy
from surefoot.spec_decode.proposer import Draft, Load, Review, Round
from surefoot.structured.bits import allows


class _Seen(NamedTuple):
    """An offer to one chain, on the host."""

    token: int
    is_valid: bool
    confidence: float | None
    likeliest: int


class DraftBuilder:
    """Chains move at their own pace: each takes free guesses until it wants the drafter, and one pass then serves all
    that do."""

    def __init__(self, round_: Round, state: SlotState, policy: Policy, drafting: Drafting, source: str) -> None:
        self._round, self._state, self._policy, self._drafting, self._source = round_, state, policy, drafting, source
        self.passes: list[tuple[Load, Stopwatch]] = []  # the drafter's
        self._unstaged: list[tuple[int, int, int]] = []  # slot, offset, token
        self._laws: list[tuple[Tensor, Tensor]] = []  # [n, 2] owners and offsets, and the [n, vocab] q of each
        self._cuts: Tensor | None = None  # [sequences] where an offer that the host did not read was not valid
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
            slots, offsets, tokens = upload(self._unstaged, self._state.device).unbind(1)
            self._state.stage_at(slots, offsets, tokens)
            self._unstaged.clear()

    def _ask(self, chains: Sequence[Chain]) -> None:
        device, owners, offsets = self._state.device, [c.owner for c in chains], [c.length for c in chains]
        guessed = sum(chain.length - self._asked_at.get(chain.owner, -1) - 1 for chain in chains)
        rows = sum(max(1, self._drafting.backlog(owner)) for owner in owners) + guessed
        self._asked_at |= zip(owners, offsets, strict=True)

        stopwatch = Stopwatch(device)
        self._stage()
        offer = self._drafting.offer(owners, offsets)
        seen = self._read(offer) if any(map(self._is_watched, chains)) else None
        self.passes.append((Load(rows, len(chains), guessed), stopwatch.stop()))

        taken = [self._take(c, seen[row] if seen and self._is_watched(c) else None) for row, c in enumerate(chains)]
        places = list(zip(owners, offsets, strict=True))
        if blind := [row for row, chain in enumerate(chains) if taken[row] and not chain.is_known]:
            self._keep_unread(offer, blind, [places[row] for row in blind])
        drawn = [row for row, chain in enumerate(chains) if taken[row] and not chain.seat.reply.recipe.coupled]
        if drawn and offer.scores is not None:
            laws = offer.scores[upload(drawn, device)].softmax(1)
            self._laws.append((upload([places[row] for row in drawn], device), laws))

    def _is_watched(self, chain: Chain) -> bool:
        """Whether the host reads each offer as it is drawn. On a device that runs by itself that is a wait, which only
        a sequence that the host must follow anyway is worth."""
        is_followed = self._round.masks.is_constrained(chain.owner) and bool(chain.track.guessers)
        return chain.is_known and (is_free_to_read(self._state.device) or is_followed)

    def _read(self, offer: Offer) -> list[_Seen]:
        tokens, are_valid = Download(torch.stack([offer.tokens, offer.is_valid])).result().tolist()
        if offer.scores is None:
            return [_Seen(token, bool(valid), None, token) for token, valid in zip(tokens, are_valid, strict=True)]
        confidences, likeliest = (Download(part).result().tolist() for part in offer.scores.softmax(1).max(1))
        return list(map(_Seen, tokens, map(bool, are_valid), confidences, likeliest))

    def _take(self, chain: Chain, seen: _Seen | None) -> bool:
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

    def _keep_unread(self, offer: Offer, rows: list[int], places: list[tuple[int, int]]) -> None:
        device, slots = self._state.device, self._round.slots
        index, (owners, offsets) = upload(rows, device), upload(places, device).unbind(1)
        tokens = offer.tokens[index]
        self._state.stage_at(slots[owners], offsets, tokens)
        self._round.masks.push(tokens, [owner for owner, _ in places])
        if self._cuts is None:
            self._cuts = upload(self._round.limits, device)
        cuts = self._cuts[owners]
        self._cuts[owners] = torch.where(offer.is_valid[index], cuts, torch.minimum(cuts, offsets))

    def _draft(self, chains: Sequence[Chain], review: Review) -> Draft:
        self._stage()
        state, slots = self._state, self._round.slots
        bounds, sources = [0] * len(slots), [list[str]() for _ in self._round.seats]
        for chain in chains:
            bounds[chain.owner], sources[chain.owner] = chain.length, chain.sources
        if not any(bounds):
            return Draft.empty(slots, sources, review)
        lengths, tokens = upload(bounds, state.device), state.staged(slots, max(bounds))
        probabilities = None
        if self._laws:
            probabilities = torch.zeros((*tokens.shape, state.vocab_size), dtype=torch.float32, device=state.device)
            probabilities.scatter_(2, tokens[:, :, None], 1)
            for places, laws in self._laws:
                probabilities[places.unbind(1)] = laws
        return Draft(
            tokens,
            lengths if self._cuts is None else lengths.minimum(self._cuts),
            bounds,
            probabilities,
            sources,
            review,
        )
