"""One sequence's sampling parameters, in the form that the engine uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from surefoot.kernels.types import Rule
from surefoot.sampling.params import SamplingParams


@dataclass(frozen=True)
class SamplingMetadata:
    """One sequence's `SamplingParams`, with defaults filled in and text resolved to token ids."""

    params: SamplingParams
    seed: int
    prompt_length: int
    rule: Rule = Rule.COUPLED  # how its drafts are verified
    stop_ids: Sequence[int] = ()
    min_tokens: int = 0
    constrained: bool = False  # whether it has a grammar or tools
    bad_words: Sequence[Sequence[int]] = ()

    @cached_property
    def coupled(self) -> bool:
        """Whether draft tokens are drawn with the same noise as the target's."""
        return self.rule == Rule.COUPLED

    @cached_property
    def penalties(self) -> tuple[float, float, float]:
        return self.params.repetition_penalty, self.params.frequency_penalty, self.params.presence_penalty

    @cached_property
    def has_penalties(self) -> bool:
        return self.penalties != (1, 0, 0)

    @cached_property
    def banned_ids(self) -> list[int]:
        """The bad words of one token, which are applied as a bias of -inf."""
        return [word[0] for word in self.bad_words if len(word) == 1]

    @cached_property
    def bad_phrases(self) -> list[Sequence[int]]:
        """The bad words of several tokens."""
        return [word for word in self.bad_words if len(word) > 1]

    @cached_property
    def max_bad_phrase_len(self) -> int:
        return max(map(len, self.bad_phrases), default=0)

    @cached_property
    def only_truncates(self) -> bool:
        """Whether the logits pipeline has nothing to do for it but its mask, temperature and truncation."""
        return self.fits_graphs and not (self.has_penalties or self.has_bias)

    @cached_property
    def fits_graphs(self) -> bool:
        """Whether the logits pipeline that graphs are captured with has all the parts that it needs."""
        return not (self.min_tokens or self.bad_phrases or self.params.logits_processors)

    @cached_property
    def has_bias(self) -> bool:
        return bool(self.params.logit_bias or self.params.allowed_token_ids or self.banned_ids)
