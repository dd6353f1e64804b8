"""Lets a draft model draft for a target that has more token ids than it has rows, as Gemma 3 1B does for 4B."""

from torch import Tensor
from torch.nn.functional import pad

from surefoot.engine.models.base import LanguageModel
from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.types import Masks, PagedBatch
from surefoot.structured.tokens.bitmask import mask_words

# Far below any real logit. It is finite, so there is still a distribution where a mask allows only such tokens.
_MISSING_LOGIT = -1e4


class WidenedModel:
    """A draft model with the target's vocabulary size. An id that it lacks is read as its last, and gets no weight.

    That changes only what is drafted. The verifier is given the same probabilities, so the output stays exact.
    """

    def __init__(self, model: LanguageModel, vocab_size: int) -> None:
        self.context_length = model.context_length
        self.width = model.width
        self._model = model
        self._num_missing = vocab_size - model.vocab_size

    @property
    def cache_cost(self) -> CacheCost:
        return self._model.cache_cost

    def allocate_cache(self, size: CacheSize) -> None:
        self._model.allocate_cache(size)

    def forward(self, tokens: Tensor, batch: PagedBatch) -> Tensor:
        return self._model.forward(tokens.clamp(max=self._model.vocab_size - 1), batch)

    def logits(self, hidden: Tensor, wanted: Masks | None) -> Tensor:
        if wanted is not None:
            wanted = Masks(wanted.words[:, : mask_words(self._model.vocab_size)].contiguous(), wanted.rows)
        return pad(self._model.logits(hidden, wanted), (0, self._num_missing), value=_MISSING_LOGIT)
