"""Self-attention as a token mixer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.engine.models.layers.base import with_output_norm
from surefoot.engine.models.layers.cache import KVCacheSpec, SharedKVCacheSpec
from surefoot.engine.models.layers.reader import LayerReader, Partition
from surefoot.engine.models.rope import Rope
from surefoot.kernels.op_types import LinearOp, MixerOp, Op
from surefoot.kernels.types import Attention, AttentionSpec, Norm
from surefoot.kernels.weights import LinearWeight


@dataclass(frozen=True)
class AttentionSettings:
    """What sets one layer's attention apart. `AttentionSpec` explains those that have no comment here."""

    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None
    rotates_first_dims: bool = False  # partial RoPE pairs the first dimensions with each other, and not across halves
    rotates_adjacent_dims: bool = False  # RoPE pairs each even dimension with the next
    is_causal: bool = True
    qk_norm_names: tuple[str, str] | None = None  # given if each query and key head is normed
    output_name: str = "o_proj"
    norms_values: bool = False
    scale: float | None = None
    query_scales: Tensor | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    has_output_gate: bool = False  # in `q_proj`, each head's queries are followed by its gates
    values_are_keys: bool = False  # `k_proj` gives the values too
    kv_source_layer: int | None = None  # the earlier layer whose keys and values it reads, having none of its own


QK_NORM_NAMES = ("q_norm", "k_norm")


class SelfAttention:
    """Grouped-query attention with RoPE, from the tensors `q_proj`, `k_proj`, `v_proj` and `o_proj` under `prefix`.

    `inputs` is the width that Q, K and V read, where it is not the hidden size.
    """

    def __init__(
        self,
        reader: LayerReader,
        prefix: str,
        settings: AttentionSettings,
        input_norm: Norm | None,
        output_norm: Norm | None = None,
        inputs: int | None = None,
    ) -> None:
        arch = reader.architecture
        query_dims, kv_dims = reader.partition_heads(arch.heads, settings.kv_heads, settings.head_dim)
        self.input_norm = input_norm
        self.output_norm = output_norm
        self.qkv = reader.kernels.stacked_linear(_read_qkv(reader, prefix, settings, inputs or arch.hidden_size))
        self.output = reader.row_parallel(f"{prefix}.{settings.output_name}", arch.hidden_size, query_dims)
        spec = _read_spec(reader, prefix, settings, query_dims, kv_dims)
        source_layer = settings.kv_source_layer
        self.cache_spec = (
            KVCacheSpec(spec, reader.dtype) if source_layer is None else SharedKVCacheSpec(spec, source_layer)
        )

    def ops(self, cache: Attention) -> list[Op]:
        ops: list[Op] = [LinearOp(self.qkv, self.input_norm), MixerOp(cache), LinearOp(self.output, adds_residual=True)]
        return ops if self.output_norm is None else with_output_norm(ops, self.output_norm)


def _dim_order(settings: AttentionSettings) -> Tensor:
    """The order of a query or key head's dimensions in which the kernels rotate the right pairs.

    Reordering both alike leaves every score as it was.
    """
    dims = torch.arange(settings.head_dim)
    if settings.rotates_adjacent_dims:
        return dims.view(-1, 2).T.flatten()
    if not settings.rotates_first_dims:
        return dims
    pairs = len(settings.rope.frequencies)
    unrotated = dims[2 * pairs :].view(2, settings.head_dim // 2 - pairs)
    return torch.cat([dims[: 2 * pairs].view(2, pairs), unrotated], dim=1).flatten()


def _select_dims(weight: LinearWeight, head_width: int, dims: Tensor) -> LinearWeight:
    """Takes these outputs of each head."""
    if dims.equal(torch.arange(head_width)):
        return weight
    return weight.select_outputs(torch.arange(weight.outputs).view(-1, head_width)[:, dims].flatten())


def _read_qkv(reader: LayerReader, prefix: str, settings: AttentionSettings, inputs: int) -> list[LinearWeight]:
    """The projections, in the order of `AttentionSpec.input_heads`."""
    heads = reader.architecture.heads
    head_dim = settings.head_dim
    query_width = head_dim * (1 + settings.has_output_gate)
    query_dims, _ = reader.partition_heads(heads, settings.kv_heads, query_width)

    query = reader.column_parallel(f"{prefix}.q_proj", query_dims, inputs)
    weights = [_select_dims(query, query_width, _dim_order(settings))]
    if settings.has_output_gate:
        weights.insert(0, _select_dims(query, query_width, torch.arange(head_dim, query_width)))
    if settings.kv_source_layer is None:
        weights += read_kv(reader, prefix, settings, inputs)
    return weights


def read_kv(reader: LayerReader, prefix: str, settings: AttentionSettings, inputs: int) -> list[LinearWeight]:
    """The projections of the keys and of the values."""
    _, kv_dims = reader.partition_heads(reader.architecture.heads, settings.kv_heads, settings.head_dim)
    key = reader.column_parallel(f"{prefix}.k_proj", kv_dims, inputs)
    value = key if settings.values_are_keys else reader.column_parallel(f"{prefix}.v_proj", kv_dims, inputs)
    return [_select_dims(key, settings.head_dim, _dim_order(settings)), value]


def _read_spec(
    reader: LayerReader, prefix: str, settings: AttentionSettings, query_dims: Partition, kv_dims: Partition
) -> AttentionSpec:
    head_dim = settings.head_dim
    device = reader.kernels.device
    own_heads = query_dims.indices[::head_dim] // head_dim
    reuses_kv = settings.kv_source_layer is not None

    def head_norm(name: str) -> Norm:
        weight, eps = reader.norm(f"{prefix}.{name}", head_dim)
        return Norm(weight[_dim_order(settings).to(device)], eps)

    names = settings.qk_norm_names
    return AttentionSpec(
        heads=len(own_heads),
        kv_heads=len(kv_dims.indices) // head_dim,
        head_dim=head_dim,
        rope=reader.rope_table(settings.rope),
        window=settings.window or reader.context_length,
        query_norm=head_norm(names[0]) if names else None,
        key_norm=head_norm(names[1]) if names and not reuses_kv else None,
        norms_values=settings.norms_values,
        scale=settings.scale,
        query_scales=None if settings.query_scales is None else settings.query_scales.to(device),
        soft_cap=settings.soft_cap,
        sinks=reader.vector(f"{prefix}.sinks", reader.architecture.heads, own_heads) if settings.has_sinks else None,
        has_output_gate=settings.has_output_gate,
        reuses_kv=reuses_kv,
        uses_window_table=reader.frees_blocks_behind(settings.window),
        is_causal=settings.is_causal,
    )
