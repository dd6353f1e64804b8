"""Runs any decoder that transformers has code for, as a `LanguageModel`."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from surefoot.engine.models.support import cannot_run_error
from surefoot.engine.models.transformers_backend.attention import (
    ATTN_IMPLEMENTATION,
    NO_ATTENTION_INTERFACE,
    AttentionLayers,
    ForwardContext,
    UnsupportedModelError,
)
from surefoot.engine.models.transformers_backend.invariance import BatchInvariantActivations
from surefoot.engine.models.transformers_backend.loading import load_pretrained, transformers_silenced
from surefoot.engine.models.transformers_backend.packing import WeightPacker
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.errors import ModelError, one_line
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import CacheCost, CacheSize, Restore
from surefoot.kernels.quantization import QuantSpec
from surefoot.kernels.types import Linear, Masks, Norm, PagedBatch
from surefoot.spec_decode.types import HiddenStateSink

_PROBE_TOKENS = 12  # they must fit in one block
# How far the probe's logits may be from transformers' own, as a share of their spread.
_TOLERANCE = 1e-3
_TOLERANCE_WITH_ROUNDED_ACTIVATIONS = 0.1


class TransformersDecoder:
    """A model's own code, with our attention and linear kernels inside it. The arguments are those of `Decoder`.

    The model is probed with a few tokens as it loads. `is_batch_invariant` tells whether they had the same bits
    however they were split into passes.
    """

    final_norm: Norm | None = None  # the model's code applies it

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        vocab_size: int,
        context_length: int,
        quant: QuantSpec | None,
    ) -> None:
        self.dtype = dtype
        self.vocab_size = vocab_size
        self.context_length = context_length
        self.quant = quant
        # The compiled kernels round activations to 8 bits for a checkpoint's quantized weights.
        has_16_bit_products = kernels.rounds_activations and dtype != torch.float32
        self._rounds_activations = has_16_bit_products or checkpoint.weights.is_quantized
        # A float32 cache makes the probe more exact, but a GPU may lack the shared memory to attend to one.
        probe_dtype = torch.float32 if kernels.device.type == "cpu" else dtype
        self._attention_layers = AttentionLayers(kernels, context_length, dtype, probe_dtype)
        with transformers_silenced():
            model, placeholders = load_pretrained(checkpoint, dtype)
            try:
                WeightPacker(kernels, dtype, quant, placeholders, checkpoint.adapter).pack(model)
                self._adopt(model, kernels)
            except (ModelError, torch.OutOfMemoryError, MemoryError):
                raise
            except UnsupportedModelError as error:
                raise cannot_run_error(checkpoint.name, checkpoint.raw_config, str(error)) from error
            except Exception as error:  # a model's code may fail in any way
                reason = f"its code fails on the paged kernels ({type(error).__name__}: {one_line(error)})"
                raise cannot_run_error(checkpoint.name, checkpoint.raw_config, reason) from error

    @torch.inference_mode()
    def _adopt(self, model: Any, kernels: Kernels) -> None:
        """Moves the model's attention onto the kernels, and probes it."""
        count = min(_PROBE_TOKENS, self.context_length)
        tokens = (torch.arange(count, device=kernels.device) * 37 + 11) % self.vocab_size  # any varied tokens will do
        expected = model(input_ids=tokens[None], use_cache=False).logits[0, :, : self.vocab_size]
        model.set_attn_implementation(ATTN_IMPLEMENTATION)
        self._split(model)
        self._probe(tokens, expected, kernels)

    def _split(self, model: Any) -> None:
        """Splits the model at its last hidden state, so that logits can be computed for only some of the rows."""
        children = model.named_children()
        name, body = next((name, child) for name, child in children if isinstance(child, transformers.PreTrainedModel))
        self._body = getattr(body, "decoder", body)
        self._top = copy.copy(model)
        self._top._modules = {**model._modules, name: _IdentityBody()}
        self.embedding: Linear = model.get_input_embeddings().weight.linear
        self.lm_head: Linear = model.get_output_embeddings().weight.linear

    def _probe(self, tokens: Tensor, expected: Tensor, kernels: Kernels) -> None:
        """Checks that the tokens, sent in two passes, give the logits of transformers' own attention.

        This catches a model in which something other than attention carries state from token to token.
        """
        hidden = self._forward_in_two_passes(tokens, split=len(tokens) // 2)
        if not self._attention_layers.cache_specs:
            raise UnsupportedModelError(NO_ATTENTION_INTERFACE)
        self.width = hidden.shape[1]
        tolerance = _TOLERANCE_WITH_ROUNDED_ACTIVATIONS if self._rounds_activations else _TOLERANCE
        spread = (expected - expected.mean(1, keepdim=True)).norm()
        error = (self.logits(hidden) - expected).norm() / spread
        if not error <= tolerance:  # so a NaN fails
            raise UnsupportedModelError("its logits change when its tokens come through the paged cache")
        # On a GPU, torch's sums in the model's norms may change their order at any number of rows.
        on_cpu = kernels.device.type == "cpu"
        self.is_batch_invariant = on_cpu and hidden.equal(self._forward_in_two_passes(tokens, split=1))

    def _forward_in_two_passes(self, tokens: Tensor, split: int) -> Tensor:
        slots = tokens.new_zeros(1)
        block_table = tokens.new_zeros((1, 1))
        hidden = []
        for start, end in ((0, split), (split, len(tokens))):
            batch = PagedBatch.of(block_table, slots, tokens.new_full((1,), start), [end - start], len(tokens))
            hidden.append(self.forward(tokens[start:end], batch))
        return torch.cat(hidden)

    @property
    def cache_cost(self) -> CacheCost:
        return self._attention_layers.cache_cost

    def allocate_cache(self, size: CacheSize) -> None:
        self._attention_layers.allocate_cache(size)

    def restore_states(self, restores: Sequence[Restore]) -> None:
        raise TypeError("a model with a recurrent state does not run on this backend")

    @torch.inference_mode()
    def forward(self, tokens: Tensor, batch: PagedBatch, sink: HiddenStateSink | None = None) -> Tensor:
        """[tokens] -> [tokens, width], after the final norm. The model sees all the sequences as one."""
        with BatchInvariantActivations():
            output = self._body(
                input_ids=tokens[None],
                position_ids=batch.positions[None],
                use_cache=False,
                output_hidden_states=sink is not None,
                surefoot_context=ForwardContext(self._attention_layers, batch, itertools.count()),
            )
        if sink is not None:
            sink.write([output.hidden_states[layer][0].contiguous() for layer in sink.aux_hidden_state_layers], batch)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    @torch.inference_mode()
    def logits(self, hidden: Tensor, wanted: Masks | None = None) -> Tensor:
        """Computes every logit, through the model's own code, which may scale or cap them."""
        logits: Tensor = self._top(inputs_embeds=hidden[None], use_cache=False).logits
        return logits[0, :, : self.vocab_size].contiguous()


class _BodyOutput:
    """Looks like a transformers `ModelOutput` that has only `last_hidden_state`."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getattr__(self, _: str) -> None:
        return None

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]


class _IdentityBody(nn.Module):
    """Stands in for a model's layers, so that `inputs_embeds` go straight to the lm_head."""

    def forward(self, *_: object, inputs_embeds: Tensor, **__: object) -> _BodyOutput:
        return _BodyOutput(inputs_embeds)

    decoder = forward  # OPT and models like it call `model.decoder` rather than `model`
