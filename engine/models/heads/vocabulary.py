"""A head's embedding and lm_head, which are the target's where they can be, and its draft vocabulary."""

import math

import torch
from torch import Tensor

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.errors import ModelError
from surefoot.kernels.types import Linear
from surefoot.kernels.weights import Matrix, to_dense

EMBEDDING = "embed_tokens.weight"
_LM_HEAD = "lm_head.weight"
_ROWS_COMPARED_AT_ONCE = 1024
_FLOAT16_ROUNDING = 2.0**-24  # what a float16 copy of bfloat16 weights may lose near zero


class DraftVocab:
    """The tokens that a head can draft. The rows that only pad its lm_head are left out."""

    def __init__(self, checkpoint: HeadCheckpoint, vocab_size: int, device: torch.device) -> None:
        ids = checkpoint.target_token_ids()
        self._is_token = ids < vocab_size
        if not self._is_token.any():
            raise ModelError(f"the head {checkpoint.name!r} drafts no token that the tokenizer has; use another head")
        self.is_whole = ids[:vocab_size].equal(torch.arange(vocab_size))
        """Whether it has every token, in the target's order."""
        self._token_ids = ids[self._is_token].to(device)
        self._vocab_size = vocab_size
        self.size = len(self._token_ids)

    def token_rows(self, matrix: Matrix) -> Matrix:
        """[stored draft vocab, inputs] -> [size, inputs]"""
        return matrix[: self.size] if self.is_whole else matrix[self._is_token.nonzero()[:, 0]]

    def by_target_ids(self, draft_logits: Tensor) -> Tensor:
        """[rows, size] -> [rows, vocab]. Tokens that the head cannot draft get -inf."""
        if self.is_whole:
            return draft_logits
        logits = draft_logits.new_full((len(draft_logits), self._vocab_size), -math.inf)
        return logits.index_copy_(1, self._token_ids, draft_logits)


def embedding_matrix(checkpoint: HeadCheckpoint) -> Matrix:
    """[vocab, hidden]: the head's own, or the target's if it has none and is as wide."""
    arch = checkpoint.architecture
    if _is_as_wide_as_target(checkpoint) and EMBEDDING not in checkpoint.weights:
        return checkpoint.target.embedding_matrix()
    return checkpoint.weights.matrix(EMBEDDING, arch.vocab_size, arch.hidden_size)


def read_embedding(checkpoint: HeadCheckpoint, target: LanguageModel, reader: LayerReader) -> Linear:
    """Shares the target's embedding if the head has none, or has only a copy of it."""
    can_share = _is_as_wide_as_target(checkpoint)
    if can_share and EMBEDDING not in checkpoint.weights:
        return target.embedding
    matrix = embedding_matrix(checkpoint)[: target.vocab_size]
    if can_share and _is_copy(matrix, checkpoint.target.embedding_matrix()[: target.vocab_size]):
        return target.embedding
    return reader.vocab_layer(matrix)


def read_lm_head(checkpoint: HeadCheckpoint, target: LanguageModel, reader: LayerReader, vocab: DraftVocab) -> Linear:
    """Shares the target's lm_head if the head has the same weights, and would store them in the same way."""
    if not (vocab.is_whole and _is_as_wide_as_target(checkpoint)):
        return reader.vocab_layer(_own_lm_head(checkpoint, vocab))
    target_matrix = checkpoint.target.lm_head_matrix()[: vocab.size]
    is_stored_alike = reader.quant == target.quant or not isinstance(target_matrix, Tensor)
    # On the transformers backend, the target's lm_head keeps its padding rows.
    can_share = is_stored_alike and checkpoint.target.is_native
    if _LM_HEAD not in checkpoint.weights:
        return target.lm_head if can_share else reader.vocab_layer(target_matrix)
    matrix = _own_lm_head(checkpoint, vocab)
    return target.lm_head if can_share and _is_copy(matrix, target_matrix) else reader.vocab_layer(matrix)


def vocab_weights_beyond_file(checkpoint: HeadCheckpoint) -> int:
    """How many more weights a draft token reads than the head's file has.

    It reads the target's lm_head if the file has none, and only one row of an embedding that the file has.
    """
    arch = checkpoint.architecture
    has_lm_head = any(name.endswith((_LM_HEAD, f"model.{EMBEDDING}")) for name in checkpoint.weights.names)
    return arch.vocab_size * arch.hidden_size * ((not has_lm_head) - (EMBEDDING in checkpoint.weights))


def _own_lm_head(checkpoint: HeadCheckpoint, vocab: DraftVocab) -> Matrix:
    stored = checkpoint.weights.matrix(_LM_HEAD, checkpoint.draft_vocab_size, checkpoint.architecture.hidden_size)
    return vocab.token_rows(stored)


def _is_as_wide_as_target(checkpoint: HeadCheckpoint) -> bool:
    return checkpoint.architecture.hidden_size == checkpoint.target.dims.hidden_size


def _is_copy(matrix: Matrix, original: Matrix) -> bool:
    """Whether a matrix is the original, in its own dtype. It stops at the first few rows that differ."""
    for start in range(0, matrix.shape[0], _ROWS_COMPARED_AT_ONCE):
        rows = slice(start, start + _ROWS_COMPARED_AT_ONCE)
        values = to_dense(matrix[rows])
        difference = values.float() - to_dense(original[rows]).to(values.dtype).float()
        if not difference.abs_().max() <= _FLOAT16_ROUNDING:  # so a NaN counts as a difference
            return False
    return True
