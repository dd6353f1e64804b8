"""The EAGLE-1/2 and EAGLE-3 network: a layer or two that draft from the target's inner states.

Row i pairs the feature of position i with token i + 1, and predicts token i + 2. For confirmed positions the feature
comes from the target; past them, from the head's own previous row.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.eagle.checkpoint import HeadCheckpoint
from surefoot.engine.models.hidden_states import PagedHiddenStates
from surefoot.engine.models.layers import LayerReader, kv_block_bytes
from surefoot.errors import ModelError
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.types import Attention, Linear, Masks, Norm, PagedBatch

_ROWS_COMPARED_AT_ONCE = 1024
_FLOAT16_STEP = 2.0**-24  # what a float16 copy of bfloat16 weights may lose near zero


class EagleHead:
    def __init__(
        self, checkpoint: HeadCheckpoint, target: LanguageModel, kernels: Kernels, as_int8: bool = False
    ) -> None:
        checkpoint.check_tensors()
        config, shape = checkpoint.config, checkpoint.architecture
        self.taps: Sequence[int] = checkpoint.taps
        self.context_length = target.context_length  # the head's config gives only the length that it was trained at
        self.dtype = target.dtype
        self.vocab_size = target.vocab_size
        self.width = shape.hidden_size
        self._kernels = kernels
        # A residual stream has outliers past float16's range.
        self._feature_dtype = torch.bfloat16 if self.dtype == torch.float16 else self.dtype

        reader = LayerReader(checkpoint, shape, kernels, self.dtype, self.context_length, as_int8)
        is_eagle3 = checkpoint.method == "eagle3"
        first, *later = checkpoint.layer_names
        self._reduce = _TapFusion(checkpoint, reader) if config.fuses_taps else _FinalOutput(target.final_norm)
        self._join = _Eagle3Join(checkpoint, reader) if is_eagle3 else _EagleJoin(checkpoint, reader)
        self._layers = [reader.layer(first, 0, bare_inputs=self._join.width)]
        self._layers += [reader.layer(name, index) for index, name in enumerate(later, start=1)]
        self._final_norm = reader.norm("norm", self.width) if is_eagle3 else None
        self._feedback_norm = self._final_norm if config.norm_output else None
        self._embedding = _embedding(checkpoint, target, reader)
        self._output, ids = _output_layer(checkpoint, target, reader)
        self._target_ids = None if ids is None else ids.to(kernels.device)
        checkpoint.check_all_read()
        self.allocate_cache(0)

    @property
    def block_bytes(self) -> int:
        features = BLOCK_SIZE * self.width * self._feature_dtype.itemsize
        return kv_block_bytes(self._kernels, self._layers, self.dtype) + features

    def allocate_cache(self, num_blocks: int) -> None:
        self._features = PagedHiddenStates(num_blocks, self.width, self._feature_dtype, self._kernels.device)
        self._attentions: list[Attention] = [
            self._kernels.attention(layer.attention_spec, num_blocks, self.dtype) for layer in self._layers
        ]

    def write(self, tapped: Sequence[Tensor], batch: PagedBatch) -> None:
        """Keeps the feature of each position in a pass of the target."""
        self._features.write(self._reduce(tapped), batch)

    def features(self, batch: PagedBatch) -> Tensor:
        """[rows, width]: what `note` kept for these positions."""
        return self._features.read(batch)

    def forward(self, tokens: Tensor, features: Tensor, batch: PagedBatch) -> Tensor:
        """[rows], [rows, width] -> [rows, width]. The row at position i takes token i + 1 and the feature of i."""
        x, residual = self._join(self._embedding.embed(tokens.contiguous()), features.contiguous())
        for layer, attention in zip(self._layers, self._attentions, strict=True):
            x = residual = layer.forward(x, residual, attention, batch)
        return x

    def feedback(self, hidden: Tensor) -> Tensor:
        """What stands in for the feature of the next position, which the target has not reached."""
        return _normed(hidden, self._feedback_norm)

    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        """[rows, width] -> [rows, vocab_size], by the target's ids. Tokens that the head cannot draft get -inf."""
        logits = self._output(hidden.contiguous(), self._final_norm, None, wanted if self._target_ids is None else None)
        if self._target_ids is None:
            return logits
        return logits.new_full((len(logits), self.vocab_size), -math.inf).index_copy_(1, self._target_ids, logits)


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


class _FinalOutput:
    """The feature of EAGLE-1/2, and of an EAGLE-3 head without taps."""

    def __init__(self, final_norm: Norm | None) -> None:
        self._norm = final_norm

    def __call__(self, tapped: Sequence[Tensor]) -> Tensor:
        return _normed(tapped[0], self._norm)


class _TapFusion:
    """The feature of EAGLE-3: taps x [rows, target's width] -> [rows, width]."""

    def __init__(self, checkpoint: HeadCheckpoint, reader: LayerReader) -> None:
        config, count = checkpoint.config, len(checkpoint.taps)
        width = config.target_hidden_size
        self._whole_norm = reader.norm("input_norm", count * width) if config.norm_before_fc else None
        self._tap_norms = [reader.norm(f"fc_norm.{tap}", width) for tap in range(count) if config.fc_norm]
        self._fc = reader.linear("fc", config.layers.hidden_size, count * width)

    def __call__(self, tapped: Sequence[Tensor]) -> Tensor:
        if not self._tap_norms:
            return self._fc(torch.cat(list(tapped), dim=1), self._whole_norm)
        if self._whole_norm is not None:
            tapped = _normed(torch.cat(list(tapped), dim=1), self._whole_norm).chunk(len(tapped), dim=1)
        return self._fc(torch.cat([_normed(*pair) for pair in zip(tapped, self._tap_norms, strict=True)], dim=1))


class _EagleJoin:
    """Gives the first layer its input, [rows, self.width], and its residual. EAGLE-1/2 projects the pair for both."""

    def __init__(self, checkpoint: HeadCheckpoint, reader: LayerReader) -> None:
        self.width = checkpoint.architecture.hidden_size
        self._fc = reader.linear("fc", self.width, 2 * self.width)

    def __call__(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(torch.cat([embedded, features], dim=1))
        return x, x


class _Eagle3Join:
    """EAGLE-3 lets attention read the pair side by side, and carries only the feature past it."""

    def __init__(self, checkpoint: HeadCheckpoint, reader: LayerReader) -> None:
        layer, hidden_size = checkpoint.layer_names[0], checkpoint.architecture.hidden_size
        self.width = 2 * hidden_size
        self._embedding_norm = reader.norm(f"{layer}.input_layernorm", hidden_size)
        self._feature_norm = reader.norm(f"{layer}.hidden_norm", hidden_size)
        self._norms_residual = checkpoint.config.norm_before_residual

    def __call__(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        normed = _normed(features, self._feature_norm)
        x = torch.cat([_normed(embedded, self._embedding_norm), normed], dim=1)
        return x, normed if self._norms_residual else features


def _embedding(checkpoint: HeadCheckpoint, target: LanguageModel, reader: LayerReader) -> Linear:
    shape, name = checkpoint.architecture, "embed_tokens.weight"
    can_share = shape.hidden_size == checkpoint.target.dims.hidden_size
    if can_share and name not in checkpoint.weight_files:
        return target.embedding
    weight = checkpoint.tensor(name, shape.vocab_size, shape.hidden_size)[: target.vocab_size]
    if can_share and _is_copy(weight, checkpoint.target.embedding_weight()[: target.vocab_size]):
        return target.embedding
    return reader.token_table(weight)


def _output_layer(
    checkpoint: HeadCheckpoint, target: LanguageModel, reader: LayerReader
) -> tuple[Linear, Tensor | None]:
    """The layer, and the target's id for each of its outputs, or None where those are all of them in order."""
    shape, name = checkpoint.architecture, "lm_head.weight"
    ids = checkpoint.target_ids()
    kept = ids < target.vocab_size  # the rest is padding past the tokenizer's end
    if not kept.any():
        raise ModelError(f"the head {checkpoint.name!r} drafts no token that the tokenizer has; use another head")
    is_whole = ids[: target.vocab_size].equal(torch.arange(target.vocab_size))
    can_share = is_whole and shape.hidden_size == checkpoint.target.dims.hidden_size
    is_stored_alike = reader.as_int8 == target.is_int8 and checkpoint.target.is_native  # else it keeps its padding
    if can_share and name not in checkpoint.weight_files:
        theirs = checkpoint.target.head_weight()[: target.vocab_size]
        return target.head if is_stored_alike else reader.token_table(theirs), None
    weight = checkpoint.tensor(name, len(ids), shape.hidden_size)
    if not is_whole:
        return reader.token_table(weight[kept]), ids[kept]
    weight = weight[: target.vocab_size]
    if can_share and is_stored_alike and _is_copy(weight, checkpoint.target.head_weight()[: target.vocab_size]):
        return target.head, None
    return reader.token_table(weight), None


def _is_copy(ours: Tensor, theirs: Tensor) -> bool:
    """Goes a slice at a time, so that weights that differ are told apart at once."""
    pairs = zip(ours.split(_ROWS_COMPARED_AT_ONCE), theirs.split(_ROWS_COMPARED_AT_ONCE), strict=True)
    return all(bool((one.float() - other.float()).abs_().max() <= _FLOAT16_STEP) for one, other in pairs)
