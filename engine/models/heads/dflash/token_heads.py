"""The small heads that DSpark and DFlash2 run at each draw. They tell a row which token was drafted before it."""

import math

import torch
from torch import Tensor

from surefoot.engine.models.heads.dflash.checkpoint import DFlashCheckpoint
from surefoot.engine.models.heads.vocabulary import DraftVocab
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.types import Linear, Masks


class MarkovHead:
    """DSpark's bias on the logits: a matrix of low rank, with a row for each previous token."""

    def __init__(self, checkpoint: DFlashCheckpoint, reader: LayerReader, vocab: DraftVocab) -> None:
        weights = checkpoint.weights
        embedding_name = "markov_head.markov_w1.weight"
        self.rank = checkpoint.config.markov_rank or weights.unchecked_tensor(embedding_name).shape[-1]
        self._embedding = reader.vocab_layer(
            weights.matrix(embedding_name, checkpoint.architecture.vocab_size, self.rank)
        )
        projection = weights.matrix("markov_head.markov_w2.weight", checkpoint.draft_vocab_size, self.rank)
        self._projection = reader.vocab_layer(vocab.token_rows(projection))

    def embed(self, previous_tokens: Tensor) -> Tensor:
        """[rows] -> [rows, rank]"""
        return self._embedding.embed(previous_tokens)

    def add_bias(self, draft_logits: Tensor, embedded: Tensor) -> Tensor:
        return self._projection(embedded, residual=draft_logits)


class ConfidenceHead:
    """DSpark's estimate of the chance that a row's token is accepted, if those before it are."""

    def __init__(self, checkpoint: DFlashCheckpoint, reader: LayerReader, markov_rank: int) -> None:
        name = "confidence_head.proj"
        hidden_size = checkpoint.architecture.hidden_size
        self._reads_markov = (
            markov_rank > 0 and checkpoint.weights.unchecked_tensor(f"{name}.weight").numel() > hidden_size
        )
        weight = checkpoint.weights.tensor(f"{name}.weight", 1, hidden_size + markov_rank * self._reads_markov)
        self._weight = weight[0].to(reader.kernels.device, torch.float32, copy=True)
        self._bias = reader.vector(f"{name}.bias", 1)

    def __call__(self, hidden: Tensor, markov_embedded: Tensor | None) -> Tensor:
        """[rows, hidden], [rows, rank] -> [rows]"""
        if self._reads_markov and markov_embedded is not None:
            hidden = torch.cat([hidden, markov_embedded], dim=1)
        return ((hidden * self._weight).sum(1) + self._bias).sigmoid()


class CandidateSelector:
    """DFlash2's head: keeps a row's likeliest tokens, and scores how well each follows the previous token."""

    def __init__(self, checkpoint: DFlashCheckpoint, reader: LayerReader, vocab_size: int) -> None:
        config = checkpoint.config
        arch = checkpoint.architecture

        def codebook(name: str) -> Linear:
            name = f"candidate_selector.{name}_codebook"
            stored_name = f"{name}.weight" if f"{name}.weight" in checkpoint.weights else name
            return reader.vocab_layer(checkpoint.weights.matrix(stored_name, arch.vocab_size, config.selector_rank))

        self._kernels = reader.kernels
        self._top_k = min(config.selector_top_k, vocab_size)
        self._predecessors = codebook("predecessor")
        self._successors = codebook("successor")
        self._projection = reader.linear("candidate_selector.hidden_projection", config.selector_rank, arch.hidden_size)

    def __call__(self, logits: Tensor, hidden: Tensor, previous_tokens: Tensor, masks: Masks | None) -> Tensor:
        """Rescores [rows, vocab] logits in place, and sets all but the candidates' to -inf.

        The grammar's masks come first, so that no candidate's place goes to a forbidden token.
        """
        if masks is not None:
            self._kernels.mask(logits, *masks)
        scores, candidates = logits.topk(self._top_k)  # [rows, top_k]
        queries = self._predecessors.embed(previous_tokens) * self._projection(hidden)  # [rows, rank]
        keys = self._successors.embed(candidates.flatten()).unflatten(0, candidates.shape)  # [rows, top_k, rank]
        scores += (keys * queries[:, None]).sum(2)
        return logits.fill_(-math.inf).scatter_(1, candidates, scores)
