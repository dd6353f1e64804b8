"""The host's draft loop: grows each draft from the lookup drafters where they suffice, and else from the drafter."""

from collections.abc import Sequence

from surefoot.spec_decode.adaptive.acceptance import DrafterAttempt
from surefoot.spec_decode.adaptive.policy import DraftPolicy
from surefoot.spec_decode.chain import Candidate, DraftChain
from surefoot.spec_decode.draft_buffer import NO_PROBS, DraftBuffer
from surefoot.spec_decode.draft_rounds import DraftRounds
from surefoot.spec_decode.source_selection import best_lookup, choose_source, weigh_against_lookup
from surefoot.spec_decode.types import HostDraftToken


class DraftBuilder:
    """Builds the drafts of one step.

    Each draft takes lookup tokens until it wants the drafter. One round of the drafter then serves all the drafts that
    want it, whatever their lengths, and the loop repeats.

    Exactness rests on one rule: whether a draft goes on, and from which source, never depends on the token that the
    drafter drew. So `choose_source` and the policy are not shown that token.
    """

    def __init__(self, drafts: DraftBuffer, rounds: DraftRounds, policy: DraftPolicy) -> None:
        self._drafts = drafts
        self._rounds = rounds
        self._session = rounds.session
        self._policy = policy
        self._source = rounds.session.drafter.source
        self._has_drafter = not rounds.session.drafter.is_fallback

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
        self._drafts.flush()

    def _extend_from_lookup(self, chain: DraftChain) -> None:
        """Appends lookup tokens until the chain closes or wants a token from the drafter."""
        while chain.is_open:
            min_chance = self._policy.min_chance(chain)
            if min_chance >= 1:
                chain.is_open = False
                return
            chain.lookup = best_lookup(chain, min_chance, self._policy.sure_enough(chain))
            can_draw = self._has_drafter and self._session.can_draw(chain.seq_idx, chain.length)
            if can_draw and self._policy.wants_drafter(chain):
                return
            self._append_or_close(chain, chain.lookup)

    def _schedule_drafter(self, waiting: Sequence[DraftChain]) -> set[int]:
        """Returns the sequences that get a token from the drafter: all that need no pass, and the rest if one pays."""
        needing_run = [chain for chain in waiting if self._session.needs_run(chain.seq_idx, chain.length)]
        run_indices = [chain.seq_idx for chain in needing_run]
        served = {chain.seq_idx for chain in waiting}.difference(run_indices)
        for chain in waiting:
            chain.num_further_draws += chain.seq_idx in served
        if needing_run and self._policy.approves_run(needing_run):
            served.update(self._session.reserve_or_prefill(run_indices))
            for chain in needing_run:
                chain.num_drafter_runs += chain.seq_idx in served
        return served

    def _extend_from_drafter(self, chains: Sequence[DraftChain]) -> None:
        """Draws one token for each chain, which the chain takes unless the lookup token is the better bet."""
        if not chains:
            return
        tokens = self._rounds.draw_masked({chain.seq_idx: chain.length for chain in chains})
        for chain, drawn in zip(chains, tokens, strict=True):
            if drawn.is_valid and self._is_legal(chain, drawn.token):
                self._choose(chain, drawn)
            else:
                self._do_without(chain, was_forbidden=drawn.is_valid)

    def _is_legal(self, chain: DraftChain, token: int) -> bool:
        """A sampled token is drawn under the mask, so only a copied one can be illegal. Dropping it biases nothing."""
        return chain.grammar is None or self._session.drafter.samples_tokens or chain.grammar.count_allowed([token]) > 0

    def _do_without(self, chain: DraftChain, was_forbidden: bool) -> None:
        """Goes on with the lookup token, as the drafter has no token that the grammar allows."""
        offset = chain.length
        attempt = DrafterAttempt(offset, self._source, (self._source, "nothing"), 0.0, None, True, _lookup_token(chain))
        chain.estimator.add_drafter_attempt(attempt)
        self._append_or_close(chain, chain.lookup)
        if was_forbidden and chain.length == offset:
            chain.sources.append(self._source)  # the statistics count it as drafted and rejected

    def _choose(self, chain: DraftChain, drawn: HostDraftToken) -> None:
        """Appends the drafter's token or the lookup token, or closes the chain."""
        source = self._source
        kind, chance = chain.estimator.estimate_drafter(
            source, drawn.confidence, drawn.acceptance, chain.sources.count(source)
        )
        kind, chance = weigh_against_lookup(chain, kind, chance, drawn.confidence, drawn.top_token)
        chosen = choose_source(chain, Candidate(None, source, chance), drawn.confidence, drawn.top_token)
        was_chosen = chosen.token is None
        attempt = DrafterAttempt(chain.length, source, kind, chance, drawn.token, was_chosen, _lookup_token(chain))
        chain.estimator.add_drafter_attempt(attempt)
        if not was_chosen:
            self._append_or_close(chain, chosen)
        elif self._policy.keeps(chain, chosen):
            self._append(chain, drawn.token, chosen, drawn.prob_row)
        else:
            chain.is_open = False

    def _append_or_close(self, chain: DraftChain, lookup: Candidate | None) -> None:
        """Appends a lookup token, if there is one and the policy keeps it."""
        if lookup is not None and lookup.token is not None and self._policy.keeps(chain, lookup):
            self._append(chain, lookup.token, lookup, NO_PROBS)
        else:
            chain.is_open = False

    def _append(self, chain: DraftChain, token: int, candidate: Candidate, prob_row: int) -> None:
        self._drafts.write_from_host(chain.slot, chain.length, token, prob_row)
        chain.append(token, candidate)


def _lookup_token(chain: DraftChain) -> int | None:
    return None if chain.lookup is None else chain.lookup.token
