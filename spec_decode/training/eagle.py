"""An EAGLE-3 head (arXiv 2503.01840), which is unrolled on its own outputs for training."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot.spec_decode.training.batch import TrainingBatch
from surefoot.spec_decode.training.head import MIN_CHANNEL_RMS, GatedMlp, TargetParts, TrainableHead, apply_rope
from surefoot.spec_decode.training.labels import FORBIDDEN_LOGIT, target_distribution

_STEP_DISCOUNT = 0.8  # a later draft token counts for less


class _KeysValues(NamedTuple):
    keys: Tensor  # [rows or drafts, kv_heads, head_dim]
    values: Tensor  # the same


class _Attention(nn.Module):
    """Grouped-query attention for one step of all the drafts. Its input is an embedding beside a hidden state."""

    def __init__(self, target: TargetParts) -> None:
        super().__init__()
        self._head_dim = target.head_dim
        self._num_kv_heads = target.num_kv_heads
        hidden_size = target.hidden_size
        self.q_proj = nn.Linear(2 * hidden_size, target.num_heads * target.head_dim, bias=False)
        self.k_proj = nn.Linear(2 * hidden_size, target.num_kv_heads * target.head_dim, bias=False)
        self.v_proj = nn.Linear(2 * hidden_size, target.num_kv_heads * target.head_dim, bias=False)
        self.o_proj = nn.Linear(target.num_heads * target.head_dim, hidden_size, bias=False)

    def keys_and_values(self, x: Tensor, positions: Tensor) -> _KeysValues:
        keys = self._apply_rope(self.k_proj(x), positions)
        values = self.v_proj(x).unflatten(1, (-1, self._head_dim)).float()
        return _KeysValues(keys, values)

    def forward(
        self, x: Tensor, positions: Tensor, batch: TrainingBatch, context: _KeysValues, drafted: list[_KeysValues]
    ) -> Tensor:
        """Maps [drafts, 2 * hidden] to [drafts, hidden].

        Under one softmax, a draft attends to its example's rows of `context` up to the row that it starts at, and to
        its own row in each of `drafted`, which has an entry for each step after the first.
        """
        queries = self._apply_rope(self.q_proj(x), positions).unflatten(1, (self._num_kv_heads, -1))
        queries = queries / math.sqrt(self._head_dim)  # [drafts, kv_heads, group, head_dim]
        step_scores = [(queries * step.keys[:, :, None]).sum(3, keepdim=True) for step in drafted]
        no_scores = queries[..., :0]  # gives the shape when `drafted` is empty
        drafted_scores = torch.cat([no_scores, *step_scores], dim=3)  # [drafts, kv_heads, group, len(drafted)]

        examples = zip(
            queries.split(batch.draft_counts),
            drafted_scores.split(batch.draft_counts),
            context.keys.split(batch.row_counts),
            context.values.split(batch.row_counts),
            strict=True,
        )
        attended = [_attend_to_context(*example) for example in examples]
        output = torch.cat([from_context for from_context, _ in attended])
        drafted_weights = torch.cat([weights for _, weights in attended])
        for weights, step in zip(drafted_weights.unbind(3), drafted, strict=True):
            output = output + weights[..., None] * step.values[:, :, None]
        return torch.as_tensor(self.o_proj(output.flatten(1)))

    def _apply_rope(self, x: Tensor, positions: Tensor) -> Tensor:
        """Maps [rows, heads * head_dim] to [rows, heads, head_dim]."""
        return apply_rope(x.unflatten(1, (-1, self._head_dim)), positions)


def _attend_to_context(queries: Tensor, drafted_scores: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the softmax for one example, over its rows and `drafted_scores` together.

    Returns the weighted sum of the rows' values, and the weights that are left for the drafted steps.
    """
    num_draft_tokens = len(queries)
    num_rows = len(keys)
    # [drafts, rows]; the last draft starts at the last row but one.
    is_future = torch.ones(num_draft_tokens, num_rows, dtype=torch.bool, device=keys.device).triu(
        num_rows - num_draft_tokens
    )
    # s: drafts, h: KV heads, g: the query heads of a group, r: rows, d: head_dim
    scores = torch.einsum("shgd,rhd->shgr", queries, keys).masked_fill(is_future[:, None, None], -math.inf)
    weights = torch.cat([scores.float(), drafted_scores], dim=3).softmax(3)
    return torch.einsum("shgr,rhd->shgd", weights[..., :num_rows], values), weights[..., num_rows:]


class _Layer(nn.Module):
    """Holds the decoder layer's parameters. `TrainableEagleHead.unroll` runs them."""

    def __init__(self, target: TargetParts) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(target.hidden_size, target.norm_eps)
        self.hidden_norm = nn.RMSNorm(target.hidden_size, target.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(target.hidden_size, target.norm_eps)
        self.self_attn = _Attention(target)
        self.mlp = GatedMlp(target.hidden_size, target.intermediate_size)


class TrainableEagleHead(TrainableHead):
    """One decoder layer over the target's aux hidden states and the next token's embedding."""

    batch_size = 8
    trained_steps = 4

    def __init__(self, target: TargetParts, draft_vocab: Tensor) -> None:
        super().__init__(target, draft_vocab)
        self._target = target
        hidden_size = target.hidden_size
        num_aux_layers = len(target.aux_hidden_state_layers)
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden_size, target.norm_eps) for _ in range(num_aux_layers))
        self.fc = nn.Linear(num_aux_layers * hidden_size, hidden_size, bias=False)
        self.layers = nn.ModuleList([_Layer(target)])
        self.norm = nn.RMSNorm(hidden_size, target.norm_eps)
        self.norm.weight.data.copy_(target.final_norm)

    @torch.no_grad()
    def calibrate(self, batch: TrainingBatch) -> None:
        norms = [*self.fc_norm, self._only_layer().input_layernorm]
        inputs = [*batch.aux_hidden_states.unbind(1), self.embedding[batch.tokens]]
        for norm, x in zip(norms, inputs, strict=True):
            assert isinstance(norm, nn.RMSNorm)
            channel_rms = norm(x.float()).square().mean(0).sqrt()
            norm.weight.div_(channel_rms.clamp(min=MIN_CHANNEL_RMS))

    def loss(self, batch: TrainingBatch, generator: torch.Generator) -> Tensor:
        """Cross-entropy, as a weighted mean over the unrolled steps."""
        columns, target_probs = target_distribution(self.draft_vocab, batch)
        forbidden = batch.forbidden(self.draft_vocab)
        step_weights = [_STEP_DISCOUNT**step for step in range(batch.label_rows.shape[1])]
        total = batch.top_logprobs.new_zeros(())
        for step, logits in enumerate(self.unroll(batch)):
            label_rows = batch.label_rows[:, step]
            logprobs = logits.masked_fill(forbidden[batch.bitmask_indices[label_rows]], FORBIDDEN_LOGIT).log_softmax(1)
            losses = -(target_probs[label_rows] * logprobs.gather(1, columns[label_rows])).sum(1)  # [drafts]
            total = total + step_weights[step] * (losses * batch.in_reply[:, step]).mean()
        return total / sum(step_weights)

    def unroll(self, batch: TrainingBatch) -> Iterator[Tensor]:
        """A step takes the hidden state of the step before.

        Only the replies' rows go through the whole layer. The prompts' rows just supply keys and values.
        """
        layer = self._only_layer()
        aux = [norm(x.float()) for norm, x in zip(self.fc_norm, batch.aux_hidden_states.unbind(1), strict=True)]
        embedded = layer.input_layernorm(self.embedding[batch.tokens].float())  # [rows, hidden]
        hidden = layer.hidden_norm(self.fc(torch.cat(aux, dim=1)).float())  # [rows, hidden]
        context = layer.self_attn.keys_and_values(torch.cat([embedded, hidden], dim=1), batch.positions)

        hidden = hidden[batch.input_rows[:, 0]]  # [drafts, hidden]
        drafted: list[_KeysValues] = []
        for step, rows in enumerate(batch.input_rows.unbind(1)):
            x = torch.cat([embedded[rows], hidden], dim=1)
            positions = batch.positions[rows]
            if step > 0:  # the first step's keys and values are in `context`
                drafted.append(layer.self_attn.keys_and_values(x, positions))
            hidden = hidden + layer.self_attn(x, positions, batch, context, drafted)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            yield nn.functional.linear(self.norm(hidden).to(self.lm_head.dtype), self.lm_head).float()
            hidden = layer.hidden_norm(hidden)

    def saved_config(self) -> dict[str, Any]:
        return {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": {
                "model_type": "llama",
                "num_hidden_layers": 1,
                "intermediate_size": self._target.intermediate_size,
            },
            "eagle_aux_hidden_state_layer_ids": list(self._target.aux_hidden_state_layers),
            "fc_norm": True,
            "norm_before_residual": True,
            "norm_output": False,
        }

    def _only_layer(self) -> _Layer:
        layer = self.layers[0]
        assert isinstance(layer, _Layer)
        return layer
