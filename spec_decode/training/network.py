"""An EAGLE-3 head as a torch module, unrolled for training. Its parameters have the speculators layout's names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from surefoot.spec_decode.training.batch import Batch

ROPE_THETA = 10_000.0


@dataclass(frozen=True)
class Target:
    """What a head takes from the model that it drafts for."""

    taps: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    norm_eps: float
    embedding: Tensor  # [vocab, hidden]
    output_layer: Tensor  # [vocab, hidden]
    final_norm: Tensor  # [hidden]


class _Attention(nn.Module):
    def __init__(self, target: Target, hidden: int) -> None:
        super().__init__()
        self._head_dim, self._kv_heads = target.head_dim, target.kv_heads
        self.q_proj = nn.Linear(2 * hidden, target.heads * target.head_dim, bias=False)
        self.k_proj = nn.Linear(2 * hidden, target.kv_heads * target.head_dim, bias=False)
        self.v_proj = nn.Linear(2 * hidden, target.kv_heads * target.head_dim, bias=False)
        self.o_proj = nn.Linear(target.heads * target.head_dim, hidden, bias=False)

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """[rows, heads head_dim] -> [rows, heads, head_dim]"""
        frequencies = ROPE_THETA ** -(torch.arange(0, self._head_dim, 2, device=x.device) / self._head_dim)
        angles = (positions[:, None] * frequencies)[:, None]
        first, second = x.unflatten(1, (-1, self._head_dim)).chunk(2, dim=2)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)

    def keys_and_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotated(self.k_proj(x), positions), self.v_proj(x).unflatten(1, (-1, self._head_dim)).float()

    def forward(self, x: Tensor, positions: Tensor, batch: Batch, cached: list[tuple[Tensor, Tensor]]) -> Tensor:
        """cached[0] is for all rows, of which a draft sees those up to its start. The others are its own steps."""
        queries = self._rotated(self.q_proj(x), positions).unflatten(1, (self._kv_heads, -1))
        queries = queries / math.sqrt(self._head_dim)  # [starts, kv_heads, group, head_dim]
        own_scores = [(queries * keys[:, :, None]).sum(3, keepdim=True) for keys, _ in cached[1:]]
        own = torch.cat([queries[..., :0], *own_scores], dim=3)
        mixed, own_weights = [], []
        for query, own_score, keys, values in zip(
            *(part.split(batch.start_counts) for part in (queries, own)),
            *(part.split(batch.row_counts) for part in cached[0]),
            strict=True,
        ):
            starts, rows = len(query), len(keys)
            later = torch.ones(starts, rows, dtype=torch.bool, device=x.device).triu(rows - starts)
            scores = torch.einsum("shgd,rhd->shgr", query, keys).masked_fill(later[:, None, None], -math.inf)
            weights = torch.cat([scores.float(), own_score], dim=3).softmax(3)
            mixed.append(torch.einsum("shgr,rhd->shgd", weights[..., :rows], values))
            own_weights.append(weights[..., rows:])
        result = torch.cat(mixed)
        for weight, (_, values) in zip(torch.cat(own_weights).unbind(3), cached[1:], strict=True):
            result = result + weight[..., None] * values[:, :, None]
        return torch.as_tensor(self.o_proj(result.flatten(1)))


class _Mlp(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(hidden, inner, bias=False), nn.Linear(hidden, inner, bias=False)
        self.down_proj = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)))


class _Layer(nn.Module):
    def __init__(self, target: Target, hidden: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(hidden, target.norm_eps)
        self.hidden_norm = nn.RMSNorm(hidden, target.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden, target.norm_eps)
        self.self_attn = _Attention(target, hidden)
        self.mlp = _Mlp(hidden, target.intermediate_size)


class Head(nn.Module):
    """The embedding and the output layer are the target's, and stay as they are: with little data, tokens that
    training never saw keep a meaning."""

    def __init__(self, target: Target, token_ids: Tensor) -> None:
        """`token_ids` is the draft vocabulary, ascending."""
        super().__init__()
        hidden = len(target.final_norm)
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, target.norm_eps) for _ in target.taps)
        self.fc = nn.Linear(len(target.taps) * hidden, hidden, bias=False)
        self.layers = nn.ModuleList([_Layer(target, hidden)])
        self.norm = nn.RMSNorm(hidden, target.norm_eps)
        self.norm.weight.data.copy_(target.final_norm)
        self.token_ids = nn.Buffer(token_ids, persistent=False)
        self.embedding = nn.Buffer(target.embedding, persistent=False)
        self.output_layer: Tensor = nn.Buffer(target.output_layer[token_ids], persistent=False)

    @torch.no_grad()
    def even_out(self, batch: Batch) -> None:
        """Starts the norms so that each input channel has unit size. In a trained model a few dwarf all the others."""
        layer = self.layers[0]
        assert isinstance(layer, _Layer)
        inputs = [*batch.features.unbind(1), self.embedding[batch.tokens]]
        for norm, x in zip([*self.fc_norm, layer.input_layernorm], inputs, strict=True):
            assert isinstance(norm, nn.RMSNorm)
            norm.weight.div_(norm(x.float()).square().mean(0).sqrt().clamp(min=0.05))

    def unrolled(self, batch: Batch) -> Iterator[Tensor]:
        """For each step, [starts, draft vocabulary] logits. Only the reply's rows go through the whole layer; those
        of the prompt are needed just for their keys and values."""
        layer = self.layers[0]
        assert isinstance(layer, _Layer)
        taps = [norm(tap.float()) for norm, tap in zip(self.fc_norm, batch.features.unbind(1), strict=True)]
        embedded = layer.input_layernorm(self.embedding[batch.tokens].float())
        hidden = layer.hidden_norm(self.fc(torch.cat(taps, dim=1)).float())
        cached = [layer.self_attn.keys_and_values(torch.cat([embedded, hidden], dim=1), batch.positions)]
        hidden = hidden[batch.rows[:, 0]]
        for step, rows in enumerate(batch.rows.unbind(1)):
            x, positions = torch.cat([embedded[rows], hidden], dim=1), batch.positions[rows]
            if step:
                cached.append(layer.self_attn.keys_and_values(x, positions))
            hidden = hidden + layer.self_attn(x, positions, batch, cached)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            yield nn.functional.linear(self.norm(hidden).to(self.output_layer.dtype), self.output_layer).float()
            hidden = layer.hidden_norm(hidden)
