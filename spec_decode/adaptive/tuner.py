"""The draft length that tunes itself: a draft is made when the time it is expected to save exceeds the time it takes.

A token is worth the time that one now takes on average. Maximising tokens less their cost at that rate maximises the
rate itself (Dinkelbach's method), and the rate then moves with what is achieved.
"""

from collections.abc import Sequence

from surefoot.spec_decode.adaptive.cost_model import PassCost
from surefoot.spec_decode.chain import Candidate, Chain
from surefoot.spec_decode.drafters.base import Drafting
from surefoot.spec_decode.proposer import Load, Result, Round, SequenceView

_PROBE_SHARE = 0.01  # of the time
_FIRST_TIMINGS = 3  # of the drafter, which are made on credit
_LIKELIEST_SEQUEL = 0.85


class _Mean:
    def __init__(self, value: float, rate: float = 0.05) -> None:
        self.value, self._rate, self._count = value, rate, 1

    def add(self, value: float) -> None:
        self._count += 1
        self.value += (value - self.value) * max(self._rate, 1 / self._count)


class Tuner:
    """What is known of this device and this traffic. It lasts as long as the engine."""

    def __init__(self, knee: float, drafter_size: float) -> None:
        """Two first guesses: see `PassCost`, and the cost of the drafter as a share of the target's."""
        self.target, self.drafter = PassCost(knee), PassCost(knee)
        self._drafter_size = drafter_size
        # For a sequence in a round.
        self.drafts, self.accepted, self.asks = _Mean(0), _Mean(0), _Mean(0)
        self.drafting_seconds = _Mean(0)
        self.guessing_seconds = _Mean(0)  # for each token, on the host
        # What the drafter would save in a round if it had no backlog; for free text, and under a grammar.
        self.offer_gains = {False: _Mean(0), True: _Mean(0)}
        self.reply_length = _Mean(64, rate=0.1)
        self.credit = 0.0  # seconds that may go on a probe

    def clock(self, load: Load, seconds: float) -> None:
        self.target.observe(load, seconds)
        self.credit += _PROBE_SHARE * seconds
        if not self.drafter.timings:
            self.drafter.scale_like(self.target, self._drafter_size)

    def clock_drafter(self, passes: Sequence[Load], seconds: float) -> None:
        """Passes that were timed together share the time as they were expected to."""
        expected = [self.drafter.seconds(*load) for load in passes]
        for load, share in zip(passes, expected, strict=True):
            self.drafter.observe(load, seconds * share / sum(expected))

    def note_round(self, judged: Sequence[tuple[Chain, Result]], passes: Sequence[Load], host_seconds: float) -> None:
        count, drafts = len(judged), sum(chain.length for chain, _ in judged)
        self.drafts.add(drafts / count)
        self.accepted.add(sum(result.accepted for _, result in judged) / count)
        for chain, _ in judged:
            self.offer_gains[chain.seat.reply.sampling.constrained].add(chain.offer_gain)
        self.asks.add(sum(load.sequences for load in passes) / count)
        # By the model rather than the clock, to leave out backlogs; and a first round's set-up is no measure.
        asking = sum(self.drafter.seconds(load.sequences + load.drafts, *load[1:]) for load in passes)
        self.guessing_seconds.add(min(host_seconds / (drafts + count), 3 * self.guessing_seconds.value + 1e-4))
        self.drafting_seconds.add((asking + self.guessing_seconds.value * drafts) / count)

    def repays(self, reply: SequenceView, backlog: int) -> bool:
        """Whether the drafter should read a backlog, such as the prompt, which serves every round that is left."""
        written, usual = len(reply.tokens) - reply.sampling.prompt_length, self.reply_length.value
        left = min(reply.max_length - len(reply.tokens), max(usual - written, written / 2, usual / 4))
        gain = self.offer_gains[reply.sampling.constrained].value * left / (1 + self.accepted.value)
        return gain > backlog * self.drafter.row_seconds


class AdaptivePolicy:
    """The tuner's policy for one round."""

    def __init__(self, tuner: Tuner, round_: Round, chains: Sequence[Chain], drafting: Drafting) -> None:
        self._tuner, self._load = tuner, round_.load
        count, drafts, target = round_.load.sequences, tuner.drafts.value, tuner.target
        lately = target.seconds(count * (1 + drafts), count, count * drafts) / count + tuner.drafting_seconds.value
        self._worth = min(lately / (1 + tuner.accepted.value), target.seconds(count, count) / count)
        self._rows: list[float] = []
        self._floor = tuner.drafter.seconds(0, 0)
        self._ask = (tuner.drafter.seconds(count, count) - self._floor) / count
        self._sequel = min(_LIKELIEST_SEQUEL, (tuner.accepted.value + 0.35) / (drafts + 0.5))
        self._sequel_cost = (self._ask + self._floor / count) * min(1, (tuner.asks.value + 0.1) / (drafts + 0.1))
        self._credit_after_probe = min(0, tuner.credit)
        self._probe = self._pick_probe(chains, drafting)

    def _row(self, offset: int) -> float:
        """What a draft at this offset adds to the step, if the others draft as much as they have lately."""
        (rows, count, _), tuner = self._load, self._tuner
        while len(self._rows) <= offset:
            more = len(self._rows) + (count - 1) * tuner.drafts.value
            before = tuner.target.seconds(rows + more, count, more)
            after = tuner.target.seconds(rows + more + 1, count, more + 1)
            self._rows.append(after - before + tuner.guessing_seconds.value)
        return self._rows[offset]

    def _pick_probe(self, chains: Sequence[Chain], drafting: Drafting) -> Chain | None:
        """What is not used is not measured, and would never be found to pay again. So a small share of the time goes
        on one draft against the odds, where it is cheapest."""
        served = [(drafting.backlog(c.owner), c) for c in chains if drafting.can_serve(c.owner, 0)]
        backlog, chain = min(served, key=lambda entry: entry[0], default=(None, chains[0]))
        cost = self._row(0) + (0 if backlog is None else self._tuner.drafter.seconds(backlog, 1))
        is_untried = backlog is not None and self._tuner.drafter.timings < _FIRST_TIMINGS
        if self._tuner.credit < cost and not is_untried:
            return None
        self._credit_after_probe = min(0, self._tuner.credit - cost)
        return chain

    def _gain(self, chain: Chain, chance: float) -> float:
        """Seconds saved by a next draft with this chance, and by those that it opens the way to."""
        value = chain.chance * chance * self._worth
        gain = value - self._row(chain.length)
        for row in map(self._row, range(chain.length + 1, chain.limit)):
            if (value := value * self._sequel) <= row + self._sequel_cost:
                break
            gain += value - row - self._sequel_cost
        return max(0, gain)

    def _offer_gain(self, chain: Chain, drafting: Drafting) -> float:
        """Over the free guess. The pass's fixed cost is left out, as the chains that ask share it."""
        guessed = chain.guess.chance if chain.guess else 0
        if (gain := self._gain(chain, guessed + (1 - guessed) * chain.skill)) <= 0:
            return 0
        gain -= self._gain(chain, guessed) + self._ask
        chain.offer_gain = max(chain.offer_gain, gain - self._floor / self._load.sequences)
        backlog = drafting.backlog(chain.owner)
        if self._tuner.repays(chain.seat.reply, backlog):
            return gain
        return gain - max(0, backlog - 1) * self._tuner.drafter.row_seconds

    def wants_offer(self, chain: Chain, drafting: Drafting) -> bool:
        is_telling = chain.guess is None or chain.guess.chance < 0.5
        return (chain is self._probe and is_telling) or self._offer_gain(chain, drafting) > 0

    def affords_pass(self, chains: Sequence[Chain], drafting: Drafting) -> bool:
        if self._probe in chains or sum(self._offer_gain(chain, drafting) for chain in chains) > self._floor:
            self._tuner.credit = self._credit_after_probe
            return True
        return False

    def keeps(self, chain: Chain, candidate: Candidate) -> bool:
        is_guess = chain.guess is not None and candidate.source == chain.guess.source
        if is_guess and candidate.token in chain.seat.reply.sampling.stop_ids:
            return False  # the pass that would accept it draws it anyway
        if chain.chance * candidate.chance * self._worth > self._row(chain.length):
            if not is_guess:
                self._probe = None
            return True
        if chain is self._probe:
            self._probe, self._tuner.credit = None, self._credit_after_probe
            return True
        return False
