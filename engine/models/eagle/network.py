"""The EAGLE-1/2 and EAGLE-3 network: a layer or two that draft from the target's hidden states.

Row i pairs the feature of position i with token i + 1, and predicts token i + 2. A feature is one vector of the head's
width. At a confirmed position it is made from the target's aux hidden states, and past those it is the head's own
output for the row before.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.eagle.checkpoint import EagleCheckpoint
from surefoot.engine.models.layers.attention import QK_NORM_NAMES, SelfAttention
from surefoot.engine.models.layers.base import DecoderLayer
from surefoot.engine.models.layers.cache import HiddenStateCacheSpec
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.layers.stack import LocalLayerStack
from surefoot.errors import ModelError
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.reference.layers import rms_norm
from surefoot.kernels.types import Linear, Masks, Norm, PagedBatch
from surefoot.kernels.weights import Matrix, to_dense

_ROWS_COMPARED_AT_ONCE = 1024
_FLOAT16_ROUNDING = 2.0**-24  # what a float16 copy of bfloat16 weights may lose near zero


class EagleHead:
    """An EAGLE head with its KV cache. It is also the `HiddenStateSink` of the target's passes."""

    def __init__(
        self, checkpoint: EagleCheckpoint, target: LanguageModel, kernels: Kernels, quant: QuantSpec | None = None
    ) -> None:
        checkpoint.check_tensors()
        config = checkpoint.config
        self.aux_hidden_state_layers: Sequence[int] = checkpoint.aux_layers
        self.context_length = target.context_length  # the head's config gives only the length that it was trained at
        self.dtype = target.dtype
        self.vocab_size = target.vocab_size
        self.width = config.architecture.hidden_size
        self._kernels = kernels
        # A residual stream has outliers past float16's range.
        feature_dtype = torch.bfloat16 if self.dtype == torch.float16 else self.dtype
        self._feature_cache_spec = HiddenStateCacheSpec(self.width, feature_dtype)

        reader = LayerReader(checkpoint.weights, config.architecture, kernels, self.dtype, quant, self.context_length)
        is_eagle3 = checkpoint.method == "eagle3"
        self._make_features = (
            _FusedAuxStates(checkpoint, reader) if config.uses_aux_hidden_states else _FinalOutput(target.final_norm)
        )
        self._make_input = _Eagle3Input(checkpoint, reader) if is_eagle3 else _EagleInput(reader)
        self._stack = LocalLayerStack(kernels, _read_layers(checkpoint, reader, self._make_input.width))
        self._final_norm = reader.norm("norm", self.width) if is_eagle3 else None
        self._feedback_norm = self._final_norm if config.norm_output else None
        self.embedding = _read_embedding(checkpoint, target, reader)
        self.lm_head, token_ids = _read_lm_head(checkpoint, target, reader)
        self._target_token_ids = None if token_ids is None else token_ids.to(kernels.device)
        checkpoint.check_all_read()
        self.allocate_cache(CacheSize(0))

    @property
    def cache_cost(self) -> CacheCost:
        """A block has the head's KV, and the features of its positions."""
        return self._stack.cache_cost + self._feature_cache_spec.cost(self._kernels)

    def allocate_cache(self, size: CacheSize) -> None:
        self._feature_cache = self._feature_cache_spec.allocate(self._kernels, size)
        self._stack.allocate_cache(size)

    def write(self, aux_hidden_states: Sequence[Tensor], batch: PagedBatch) -> None:
        """Stores the feature of each position in a pass of the target."""
        self._feature_cache.write(self._make_features(aux_hidden_states), batch)

    def features(self, batch: PagedBatch) -> Tensor:
        """[rows, width]: the features that `write` stored for these positions."""
        return self._feature_cache.read(batch)

    def forward(self, tokens: Tensor, features: Tensor, batch: PagedBatch) -> Tensor:
        """[rows], [rows, width] -> [rows, width]. The row at position i takes token i + 1 and the feature of i."""
        x, residual = self._make_input(self.embedding.embed(tokens.contiguous()), features.contiguous())
        return self._stack(x, batch, 0, len(self._stack.layers), residual)

    def feedback(self, hidden: Tensor) -> Tensor:
        """Turns the head's output into the feature of the next position, which the target has not reached."""
        return rms_norm(hidden, self._feedback_norm)

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        """[rows, width] -> [rows, vocab_size], by the target's ids. Tokens that the head cannot draft get -inf."""
        if self._target_token_ids is None:
            return self.lm_head(hidden.contiguous(), self._final_norm, wanted=wanted)
        draft_logits = self.lm_head(hidden.contiguous(), self._final_norm)
        logits = draft_logits.new_full((len(draft_logits), self.vocab_size), -math.inf)
        return logits.index_copy_(1, self._target_token_ids, draft_logits)


class _FinalOutput:
    """Makes the features of EAGLE-1/2, and of an EAGLE-3 head without aux hidden states: the target's normed output."""

    def __init__(self, final_norm: Norm | None) -> None:
        self._norm = final_norm

    def __call__(self, hidden_states: Sequence[Tensor]) -> Tensor:
        return rms_norm(hidden_states[0], self._norm)


class _FusedAuxStates:
    """Makes the features of EAGLE-3: projects several [rows, target's hidden] states to one [rows, width]."""

    def __init__(self, checkpoint: EagleCheckpoint, reader: LayerReader) -> None:
        config = checkpoint.config
        count = len(checkpoint.aux_layers)
        width = config.target_hidden_size
        self._joint_norm = reader.norm("input_norm", count * width) if config.norm_before_fc else None
        self._norms = [reader.norm(f"fc_norm.{index}", width) for index in range(count)] if config.fc_norm else []
        self._fc = reader.linear("fc", config.architecture.hidden_size, count * width)

    def __call__(self, hidden_states: Sequence[Tensor]) -> Tensor:
        if not self._norms:
            return self._fc(torch.cat(list(hidden_states), dim=1), self._joint_norm)
        if self._joint_norm is not None:
            joined = rms_norm(torch.cat(list(hidden_states), dim=1), self._joint_norm)
            hidden_states = joined.chunk(len(hidden_states), dim=1)
        normed = [rms_norm(state, norm) for state, norm in zip(hidden_states, self._norms, strict=True)]
        return self._fc(torch.cat(normed, dim=1))


class _EagleInput:
    """Makes the first layer's input and residual in EAGLE-1/2. Both are a projection of the embedding and feature."""

    def __init__(self, reader: LayerReader) -> None:
        self.width = reader.architecture.hidden_size
        self._fc = reader.linear("fc", self.width, 2 * self.width)

    def __call__(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(torch.cat([embedded, features], dim=1))
        return x, x


class _Eagle3Input:
    """The same in EAGLE-3. Attention reads the embedding and feature side by side, and the residual is the feature."""

    def __init__(self, checkpoint: EagleCheckpoint, reader: LayerReader) -> None:
        prefix = checkpoint.layer_prefixes[0]
        hidden_size = reader.architecture.hidden_size
        self.width = 2 * hidden_size
        self._embedding_norm = reader.norm(f"{prefix}.input_layernorm", hidden_size)
        self._feature_norm = reader.norm(f"{prefix}.hidden_norm", hidden_size)
        self._norm_before_residual = checkpoint.config.norm_before_residual

    def __call__(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        normed_features = rms_norm(features, self._feature_norm)
        x = torch.cat([rms_norm(embedded, self._embedding_norm), normed_features], dim=1)
        residual = normed_features if self._norm_before_residual else features
        return x, residual


def _read_layers(checkpoint: EagleCheckpoint, reader: LayerReader, input_width: int) -> list[DecoderLayer]:
    """Llama's layers, except that the first one's attention reads `input_width` numbers and has no norm."""
    arch = checkpoint.config.architecture
    layers = []
    for index, prefix in enumerate(checkpoint.layer_prefixes):
        is_first = index == 0
        attention = SelfAttention(
            reader,
            f"{prefix}.self_attn",
            replace(arch.attention_settings(index), qk_norm_names=QK_NORM_NAMES if checkpoint.has_qk_norm else None),
            input_norm=None if is_first else reader.norm(f"{prefix}.input_layernorm", arch.hidden_size),
            inputs=input_width if is_first else arch.hidden_size,
        )
        layers.append(DecoderLayer(attention, arch.read_feed_forward(reader, prefix, index)))
    return layers


def _read_embedding(checkpoint: EagleCheckpoint, target: LanguageModel, reader: LayerReader) -> Linear:
    """Shares the target's embedding if the head has none, or has only a copy of it."""
    name = "embed_tokens.weight"
    arch = checkpoint.config.architecture
    can_share = arch.hidden_size == checkpoint.target.dims.hidden_size
    if can_share and name not in checkpoint.weights:
        return target.embedding
    matrix = checkpoint.weights.matrix(name, arch.vocab_size, arch.hidden_size)[: target.vocab_size]
    if can_share and _is_copy(matrix, checkpoint.target.embedding_matrix()[: target.vocab_size]):
        return target.embedding
    return reader.vocab_layer(matrix)


def _read_lm_head(
    checkpoint: EagleCheckpoint, target: LanguageModel, reader: LayerReader
) -> tuple[Linear, Tensor | None]:
    """Returns the lm_head, and the target's token id for each of its outputs, or None if it has every token in order.

    The target's lm_head is shared where the head has the same weights and is to store them in the same way.
    """
    name = "lm_head.weight"
    hidden_size = checkpoint.config.architecture.hidden_size
    vocab_size = target.vocab_size
    ids = checkpoint.target_token_ids()
    is_token = ids < vocab_size  # the other rows are padding, past the tokenizer's last token
    if not is_token.any():
        raise ModelError(f"the head {checkpoint.name!r} drafts no token that the tokenizer has; use another head")
    if not ids[:vocab_size].equal(torch.arange(vocab_size)):
        return reader.vocab_layer(checkpoint.weights.matrix(name, len(ids), hidden_size)[is_token]), ids[is_token]

    has_target_shape = hidden_size == checkpoint.target.dims.hidden_size
    # On the transformers backend, the target's lm_head keeps its padding rows.
    can_share = has_target_shape and reader.quant == target.quant and checkpoint.target.is_native
    if has_target_shape and name not in checkpoint.weights:
        matrix = checkpoint.target.lm_head_matrix()[:vocab_size]
        is_shared = can_share
    else:
        matrix = checkpoint.weights.matrix(name, len(ids), hidden_size)[:vocab_size]
        is_shared = can_share and _is_copy(matrix, checkpoint.target.lm_head_matrix()[:vocab_size])
    return (target.lm_head if is_shared else reader.vocab_layer(matrix)), None


def _is_copy(matrix: Matrix, original: Matrix) -> bool:
    """Compares a few rows at a time, so that matrices that differ are told apart without reading them whole."""
    for start in range(0, matrix.shape[0], _ROWS_COMPARED_AT_ONCE):
        rows = slice(start, start + _ROWS_COMPARED_AT_ONCE)
        difference = to_dense(matrix[rows]).float() - to_dense(original[rows]).float()
        if not difference.abs_().max() <= _FLOAT16_ROUNDING:  # so a NaN counts as a difference
            return False
    return True
