"""A DSpark head, which is trained on the blocks of many drafts at once.

A draft's block has a row for each of its steps: the anchor, which is the token that the draft starts from, and then
mask tokens. The rows attend to each other, and to the target's aux hidden states before the anchor. A Markov head adds
what the token before each step tells, and a confidence head estimates the step's acceptance.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.spec_decode.training.batch import TrainingBatch
from surefoot.spec_decode.training.head import MIN_CHANNEL_RMS, GatedMlp, TargetParts, TrainableHead, apply_rope
from surefoot.spec_decode.training.labels import FORBIDDEN_LOGIT, target_distribution
from surefoot.spec_decode.training.settings import DSPARK_BLOCK_SIZE

_NUM_LAYERS = 2
_MLP_RATIO = 1  # of its inner units to the hidden size
_MAX_MARKOV_RANK = 256
_STEP_DECAY = 4.0  # step k has the weight exp(-k / this)
_DRAFTS_PER_EXAMPLE = 16  # in an update; neighbouring drafts predict mostly the same tokens
_SAMPLED_COLUMNS = 1024  # of the draft vocabulary, beside the tokens that occur in a batch


class _Blocks(NamedTuple):
    """Some of a batch's drafts."""

    drafts: Tensor  # [blocks] indices into the batch's drafts, in ascending order
    counts: list[int]  # of each example
    anchor_positions: Tensor  # [blocks]


class _Attention(nn.Module):
    def __init__(self, target: TargetParts) -> None:
        super().__init__()
        self._head_dim = target.head_dim
        self._num_kv_heads = target.num_kv_heads
        hidden_size = target.hidden_size
        self.q_proj = nn.Linear(hidden_size, target.num_heads * target.head_dim, bias=False)
        self.k_proj = nn.Linear(hidden_size, target.num_kv_heads * target.head_dim, bias=False)
        self.v_proj = nn.Linear(hidden_size, target.num_kv_heads * target.head_dim, bias=False)
        self.o_proj = nn.Linear(target.num_heads * target.head_dim, hidden_size, bias=False)
        self.q_norm = nn.RMSNorm(target.head_dim, target.norm_eps)
        self.k_norm = nn.RMSNorm(target.head_dim, target.norm_eps)

    def forward(self, x: Tensor, context: Tensor, batch: TrainingBatch, blocks: _Blocks) -> Tensor:
        """Maps [blocks * block size, hidden] to the same. `context` is [the batch's rows, hidden]."""
        positions = (blocks.anchor_positions[:, None] + torch.arange(DSPARK_BLOCK_SIZE, device=x.device)).flatten()
        queries = apply_rope(self.q_norm(self._heads(self.q_proj(x))), positions)
        block_rows = [count * DSPARK_BLOCK_SIZE for count in blocks.counts]
        examples = zip(
            queries.split(block_rows),
            self._keys_and_values(context, batch.positions).split(batch.row_counts),
            self._keys_and_values(x, positions).split(block_rows),
            blocks.anchor_positions.split(blocks.counts),
            strict=True,
        )
        return torch.as_tensor(self.o_proj(torch.cat([_attend(*example) for example in examples])))

    def _keys_and_values(self, x: Tensor, positions: Tensor) -> Tensor:
        """[rows, 2, kv_heads, head_dim]"""
        keys = apply_rope(self.k_norm(self._heads(self.k_proj(x))), positions)
        return torch.stack([keys, self._heads(self.v_proj(x))], dim=1)

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, self._head_dim)).float()


def _attend(queries: Tensor, context_kv: Tensor, block_kv: Tensor, anchor_positions: Tensor) -> Tensor:
    """One example's attention: [block rows, heads, head_dim] -> [block rows, heads * head_dim]."""
    device = queries.device
    block_of_row = torch.arange(len(queries), device=device) // DSPARK_BLOCK_SIZE
    sees_context = torch.arange(len(context_kv), device=device) < anchor_positions[block_of_row, None]
    is_visible = torch.cat([sees_context, block_of_row[:, None] == block_of_row], dim=1)
    keys, values = torch.cat([context_kv, block_kv]).permute(1, 2, 0, 3)[:, None]  # [1, kv_heads, rows, head_dim] each
    output = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys, values, is_visible, enable_gqa=True
    )
    return output[0].transpose(0, 1).flatten(1)


class _Layer(nn.Module):
    def __init__(self, target: TargetParts) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(target.hidden_size, target.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(target.hidden_size, target.norm_eps)
        self.self_attn = _Attention(target)
        self.mlp = GatedMlp(target.hidden_size, _MLP_RATIO * target.hidden_size)


class _MarkovNetwork(nn.Module):
    """Stands in for the Markov head's two tables in training, so that what it learns of one token carries to others."""

    def __init__(self, target: TargetParts, rank: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(target.hidden_size, target.norm_eps)
        self.gate_proj = nn.Linear(target.hidden_size, rank, bias=False)
        self.up_proj = nn.Linear(target.hidden_size, rank, bias=False)
        self.down_proj = nn.Linear(rank, target.hidden_size, bias=False)  # to what the lm_head reads

    def forward(self, embedded: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, rank]: their rows of the first table."""
        x = self.norm(embedded.float())
        return torch.as_tensor(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class TrainableDSparkHead(TrainableHead):
    """A few of Qwen3's layers, with a Markov head and a confidence head.

    Three parts have a form that trains better, until `finish` folds them into the format's own tensors.
    """

    batch_size = 4
    trained_steps = DSPARK_BLOCK_SIZE

    def __init__(self, target: TargetParts, draft_vocab: Tensor) -> None:
        super().__init__(target, draft_vocab)
        self._target = target
        hidden_size = target.hidden_size
        aux_width = len(target.aux_hidden_state_layers) * hidden_size
        self._markov_rank = min(_MAX_MARKOV_RANK, hidden_size)
        self.fc = nn.Linear(aux_width, hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden_size, target.norm_eps)
        self.layers = nn.ModuleList(_Layer(target) for _ in range(_NUM_LAYERS))
        self.norm = nn.RMSNorm(hidden_size, target.norm_eps)
        self.norm.weight.data.copy_(target.final_norm)
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(hidden_size + self._markov_rank, 1)})

        # The three parts:
        self.aux_scales: nn.Parameter | None = nn.Parameter(torch.ones(aux_width), requires_grad=False)
        self.markov_network: _MarkovNetwork | None = _MarkovNetwork(target, self._markov_rank)
        # Multiplies what each layer adds, which would otherwise drown the embeddings.
        self._residual_scale = float(target.embedding[draft_vocab].float().square().mean().sqrt())
        self.markov_head = nn.ModuleDict()

    @torch.no_grad()
    def calibrate(self, batch: TrainingBatch) -> None:
        """Scales the aux hidden states. It uses the replies' rows, as a prompt's first one dwarfs all others."""
        assert self.aux_scales is not None
        aux = batch.aux_hidden_states[batch.input_rows[:, 0]].float()  # [drafts, layers, hidden]
        channel_rms = aux.square().mean(0).sqrt()
        floor = MIN_CHANNEL_RMS * channel_rms.square().mean(1, keepdim=True).sqrt()
        self.aux_scales.copy_(1 / channel_rms.maximum(floor).flatten())

    def loss(self, batch: TrainingBatch, generator: torch.Generator) -> Tensor:
        """Cross-entropy, and the confidence's against the two distributions' overlap, for a sample of the drafts."""
        blocks = _sample_blocks(batch, generator)
        in_reply = batch.in_reply[blocks.drafts]
        hidden = self._run_blocks(batch, blocks)[in_reply]  # [rows, hidden], as are those below
        label_rows = batch.label_rows[blocks.drafts][in_reply]
        previous_tokens = batch.tokens[batch.input_rows[blocks.drafts][in_reply]]
        assert self.markov_network is not None
        markov = self.markov_network(self.embedding[previous_tokens]).float()

        top_columns, target_probs = target_distribution(self.draft_vocab, batch)
        columns, log_weights = _sample_columns(self.draft_vocab, top_columns, batch.tokens, generator)
        output = hidden + self.markov_network.down_proj(markov)
        logits = functional.linear(output.to(self.lm_head.dtype), self.lm_head[columns]).float() + log_weights
        forbidden = batch.forbidden(self.draft_vocab[columns])[batch.bitmask_indices[label_rows]]
        logprobs = logits.masked_fill(forbidden, FORBIDDEN_LOGIT).log_softmax(1)
        top_logprobs = logprobs.gather(1, torch.searchsorted(columns, top_columns[label_rows]))
        target_probs = target_probs[label_rows]
        token_losses = -(target_probs * top_logprobs).sum(1)

        overlap = target_probs.minimum(top_logprobs.detach().exp()).sum(1)
        confidence = self.confidence_head["proj"](torch.cat([hidden, markov], dim=1))[:, 0].float()
        confidence_losses = functional.binary_cross_entropy_with_logits(confidence, overlap, reduction="none")
        weights = (-in_reply.nonzero()[:, 1] / _STEP_DECAY).exp()
        return ((token_losses + confidence_losses) * weights).sum() / weights.sum()

    def unroll(self, batch: TrainingBatch) -> Iterator[Tensor]:
        """Runs every draft's block, and adds the Markov head's bias step by step. `finish` must come first."""
        hidden = self._run_blocks(batch, _blocks_of(batch, [torch.arange(count) for count in batch.draft_counts]))
        for step, rows in enumerate(batch.input_rows.unbind(1)):
            bias = self.markov_head["markov_w2"](self.markov_head["markov_w1"](batch.tokens[rows]))
            yield functional.linear(hidden[:, step].to(self.lm_head.dtype), self.lm_head).float() + bias

    @torch.no_grad()
    def finish(self) -> None:
        assert self.aux_scales is not None
        self.fc.weight *= self.aux_scales
        self.aux_scales = None

        for layer in self._layers():
            layer.self_attn.o_proj.weight *= self._residual_scale
            layer.mlp.down_proj.weight *= self._residual_scale
        self._residual_scale = 1.0

        assert self.markov_network is not None
        rows = torch.cat([self.markov_network(chunk) for chunk in self.embedding.split(4096)])
        projection = nn.Linear(self._markov_rank, len(self.draft_vocab), bias=False, device=rows.device)
        projection.weight.copy_(self.lm_head.float() @ self.markov_network.down_proj.weight)
        self.markov_head.update({"markov_w1": nn.Embedding.from_pretrained(rows), "markov_w2": projection})
        self.markov_network = None

    def saved_config(self) -> dict[str, Any]:
        return {
            "architectures": ["DSparkDraftModel"],
            "speculators_model_type": "dspark",
            "transformer_layer_config": {
                "model_type": "qwen3",
                "num_hidden_layers": _NUM_LAYERS,
                "intermediate_size": _MLP_RATIO * self._target.hidden_size,
            },
            "aux_hidden_state_layer_ids": list(self._target.aux_hidden_state_layers),
            "block_size": DSPARK_BLOCK_SIZE,
            "mask_token_id": self._target.mask_token_id,
            "sample_from_anchor": True,
            "markov_rank": self._markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }

    def _run_blocks(self, batch: TrainingBatch, blocks: _Blocks) -> Tensor:
        """[blocks, block size, hidden], after the final norm."""
        aux = batch.aux_hidden_states.flatten(1).float()
        context = self.hidden_norm(self.fc(aux if self.aux_scales is None else aux * self.aux_scales).float())
        tokens = batch.tokens.new_full((len(blocks.drafts), DSPARK_BLOCK_SIZE), self._target.mask_token_id)
        tokens[:, 0] = batch.tokens[batch.input_rows[blocks.drafts, 0]]
        x = self.embedding[tokens.flatten()].float()
        for layer in self._layers():
            x = x + self._residual_scale * layer.self_attn(layer.input_layernorm(x), context, batch, blocks)
            x = x + self._residual_scale * layer.mlp(layer.post_attention_layernorm(x))
        return torch.unflatten(self.norm(x), 0, tokens.shape)

    def _layers(self) -> list[_Layer]:
        return [layer for layer in self.layers if isinstance(layer, _Layer)]


def _sample_blocks(batch: TrainingBatch, generator: torch.Generator) -> _Blocks:
    chosen = [
        torch.randperm(count, generator=generator)[:_DRAFTS_PER_EXAMPLE].sort().values for count in batch.draft_counts
    ]
    return _blocks_of(batch, chosen)


def _blocks_of(batch: TrainingBatch, chosen: list[Tensor]) -> _Blocks:
    """`chosen` has the indices of some drafts within each example."""
    firsts = accumulate(batch.draft_counts, initial=0)
    drafts = torch.cat([first + indices for first, indices in zip(firsts, chosen, strict=False)]).to(
        batch.tokens.device
    )
    # A row of the batch has the token that follows its position.
    return _Blocks(drafts, list(map(len, chosen)), batch.positions[batch.input_rows[drafts, 0]] + 1)


def _sample_columns(
    draft_vocab: Tensor, top_columns: Tensor, tokens: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Chooses the columns for a sampled softmax, which saves most of the lm_head's arithmetic.

    Returns them in ascending order, with the logarithm of how many columns each stands for. The target's likeliest
    tokens, and all that the batch contains, stand for themselves.
    """
    is_kept = torch.isin(draft_vocab, tokens)
    is_kept[top_columns] = True
    others = (~is_kept).nonzero()[:, 0]
    sampled = others[torch.randperm(len(others), generator=generator)[:_SAMPLED_COLUMNS].to(others.device)]
    columns = torch.cat([is_kept.nonzero()[:, 0], sampled]).sort().values
    return columns, ~is_kept[columns] * math.log(max(1, len(others) / _SAMPLED_COLUMNS))
