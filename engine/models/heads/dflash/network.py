"""The network of DFlash, DSpark and DFlash2, which drafts a block of tokens in one pass.

Its KV cache has a context row for each position that the target has run, made straight from the target's aux hidden
states. A block is the last confirmed token, the anchor, followed by mask tokens. Its rows attend to the context and to
each other. Their own keys and values are overwritten by the context of the target's next pass.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.engine.models.base import LanguageModel
from surefoot.engine.models.heads.dflash.checkpoint import DFlashCheckpoint
from surefoot.engine.models.heads.dflash.convolution import ConvolvedLayerStack
from surefoot.engine.models.heads.dflash.token_heads import CandidateSelector, ConfidenceHead, MarkovHead
from surefoot.engine.models.heads.vocabulary import DraftVocab, read_embedding, read_lm_head
from surefoot.engine.models.layers.attention import QK_NORM_NAMES, AttentionSettings, SelfAttention, read_kv
from surefoot.engine.models.layers.base import DecoderLayer
from surefoot.engine.models.layers.cache import KVCacheSpec
from surefoot.engine.models.layers.mlp import read_gated_mlp
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.layers.stack import LocalLayerStack
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import CacheCost, CacheSize
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.types import Attention, Linear, Masks, Norm, PagedBatch
from surefoot.spec_decode.types import BlockShape, DraftLogits


class DFlashHead:
    """A `BlockNetwork` with its KV cache. It is also the `HiddenStateSink` of the target's passes."""

    def __init__(
        self, checkpoint: DFlashCheckpoint, target: LanguageModel, kernels: Kernels, quant: QuantSpec | None = None
    ) -> None:
        checkpoint.check_tensors()
        self._config = config = checkpoint.config
        self._kernels = kernels
        self.aux_hidden_state_layers = checkpoint.aux_layers
        self.block = BlockShape(config.block_size, config.num_draft_tokens)
        self.width = config.architecture.hidden_size
        num_positions = target.context_length + config.block_size  # a block may reach past the context
        reader = LayerReader(checkpoint.weights, config.architecture, kernels, target.dtype, quant, num_positions)

        fc_name, context_norm_name = checkpoint.context_names
        self._fc = reader.linear(fc_name, self.width, len(checkpoint.aux_layers) * config.target_hidden_size)
        self._context_norm = reader.norm(context_norm_name, self.width)
        self._context_projections = _read_context_projections(checkpoint, reader)
        self._stack = _read_stack(checkpoint, reader)
        self._final_norm = reader.norm("norm", self.width)

        self._vocab = DraftVocab(checkpoint, target.vocab_size, kernels.device)
        self.draft_vocab_size = self._vocab.size
        self.embedding = read_embedding(checkpoint, target, reader)
        self._mask_embedding = checkpoint.mask_embedding().to(kernels.device)
        self.lm_head = read_lm_head(checkpoint, target, reader, self._vocab)

        self._markov_head = MarkovHead(checkpoint, reader, self._vocab) if checkpoint.is_dspark else None
        markov_rank = self._markov_head.rank if self._markov_head else 0
        self._confidence_head = (
            ConfidenceHead(checkpoint, reader, markov_rank) if checkpoint.has_confidence_head else None
        )
        self._selector = CandidateSelector(checkpoint, reader, target.vocab_size) if checkpoint.is_dflash2 else None
        checkpoint.check_all_read()

    @property
    def cache_cost(self) -> CacheCost:
        return self._stack.cache_cost

    def allocate_cache(self, size: CacheSize) -> None:
        self._stack.allocate_cache(size)
        self._cache_fillers: list[Attention] = []
        for layer, cache in zip(self._stack.layers, self._stack.caches, strict=True):
            spec = layer.mixer.cache_spec
            assert isinstance(spec, KVCacheSpec)
            self._cache_fillers.append(cache.sharing_cache(replace(spec.attention, heads=0)))

    def write(self, aux_hidden_states: Sequence[Tensor], batch: PagedBatch) -> None:
        """Caches the context row of each position in a pass of the target."""
        context = self._fc(torch.cat(list(aux_hidden_states), dim=1))
        for projection, fill_cache in zip(self._context_projections, self._cache_fillers, strict=True):
            fill_cache(projection(context, self._context_norm), batch)

    def forward(self, anchors: Tensor, batch: PagedBatch) -> Tensor:
        """[seqs] -> [seqs, draft tokens, width]: the hidden state from which each position's token is predicted."""
        x = self._mask_embedding.repeat(len(anchors), self.block.num_rows, 1)
        x[:, 0] = self.embedding.embed(anchors)
        x = x.flatten(0, 1) * self._config.embedding_scale
        hidden = self._kernels.rms_norm(self._stack(x, batch, 0, len(self._stack.layers)), self._final_norm)
        return hidden.view(len(anchors), self.block.num_rows, -1)[:, -self.block.num_tokens :]

    def base_logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] -> [rows, draft_vocab_size]"""
        logits = self.lm_head(hidden)
        if self._config.logit_scale != 1:
            logits *= self._config.logit_scale
        if self._config.logit_soft_cap is not None:
            self._kernels.soft_cap(logits, self._config.logit_soft_cap)
        return logits

    def logits(self, hidden: Tensor, base_logits: Tensor, previous_tokens: Tensor, masks: Masks | None) -> DraftLogits:
        """Finishes one row for each sequence, now that the token before it is known. It may change `base_logits`."""
        embedded = None
        if self._markov_head is not None:
            embedded = self._markov_head.embed(previous_tokens)
            base_logits = self._markov_head.add_bias(base_logits, embedded)
        logits = self._vocab.by_target_ids(base_logits)
        if self._selector is not None:
            logits = self._selector(logits, hidden, previous_tokens, masks)
        return DraftLogits(logits, None if self._confidence_head is None else self._confidence_head(hidden, embedded))


def _attention_settings(checkpoint: DFlashCheckpoint, index: int) -> AttentionSettings:
    return replace(
        checkpoint.architecture.attention_settings(index),
        qk_norm_names=QK_NORM_NAMES,
        rotates_adjacent_dims=checkpoint.config.rotates_adjacent_dims,
        is_causal=index in checkpoint.config.causal_layers,
    )


def _read_context_projections(checkpoint: DFlashCheckpoint, reader: LayerReader) -> list[Linear]:
    """Each layer's keys and values again, without its queries."""
    hidden_size = checkpoint.architecture.hidden_size
    return [
        reader.kernels.stacked_linear(
            read_kv(reader, f"{prefix}.self_attn", _attention_settings(checkpoint, index), hidden_size)
        )
        for index, prefix in enumerate(checkpoint.layer_prefixes)
    ]


def _read_stack(checkpoint: DFlashCheckpoint, reader: LayerReader) -> LocalLayerStack:
    """Qwen3's layers. In DFlash2, the convolutions around them apply the norms."""
    arch = checkpoint.architecture

    def norm(name: str) -> Norm | None:
        return None if checkpoint.is_dflash2 else reader.norm(name, arch.hidden_size)

    layers = []
    for index, prefix in enumerate(checkpoint.layer_prefixes):
        settings = _attention_settings(checkpoint, index)
        attention = SelfAttention(reader, f"{prefix}.self_attn", settings, norm(f"{prefix}.input_layernorm"))
        mlp = read_gated_mlp(
            reader, f"{prefix}.mlp", norm(f"{prefix}.post_attention_layernorm"), arch.intermediate_size
        )
        layers.append(DecoderLayer(attention, mlp))
    if checkpoint.is_dflash2:
        return ConvolvedLayerStack(reader, checkpoint.config, layers, checkpoint.layer_prefixes)
    return LocalLayerStack(reader.kernels, layers)
