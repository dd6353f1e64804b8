"""Self-attention as a token mixer."""

from surefoot.engine.models.layers.cache import KVCacheSpec
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.types import Attention, AttentionOp, AttentionSpec, LinearOp, Norm, Op


class SelfAttention:
    """Grouped-query attention with RoPE, from the tensors `q_proj`, `k_proj`, `v_proj` and `o_proj` under `prefix`.

    `window` is the sliding window, if any. With `qk_norm`, each query and key head is normed by `q_norm` or `k_norm`
    before RoPE. `inputs` is the width that Q, K and V read, where it is not the hidden size.
    """

    def __init__(
        self,
        reader: LayerReader,
        prefix: str,
        input_norm: Norm | None,
        window: int | None = None,
        qk_norm: bool = False,
        inputs: int | None = None,
    ) -> None:
        arch = reader.architecture
        inputs = inputs or arch.hidden_size
        query_dims, kv_dims = reader.partition_heads(arch.heads, arch.kv_heads, arch.head_dim)
        query = reader.column_parallel(f"{prefix}.q_proj", query_dims, inputs)
        key = reader.column_parallel(f"{prefix}.k_proj", kv_dims, inputs)
        value = reader.column_parallel(f"{prefix}.v_proj", kv_dims, inputs)
        self.input_norm = input_norm
        self.qkv = reader.kernels.stacked_linear([query, key, value])
        self.output = reader.row_parallel(f"{prefix}.o_proj", arch.hidden_size, query_dims)
        spec = AttentionSpec(
            heads=query.outputs // arch.head_dim,
            kv_heads=key.outputs // arch.head_dim,
            head_dim=arch.head_dim,
            rope=reader.rope_table,
            window=window or len(reader.rope_table),
            query_norm=reader.norm(f"{prefix}.q_norm", arch.head_dim) if qk_norm else None,
            key_norm=reader.norm(f"{prefix}.k_norm", arch.head_dim) if qk_norm else None,
        )
        self.cache_spec = KVCacheSpec(spec, reader.dtype)

    def ops(self, cache: Attention) -> list[Op]:
        return [LinearOp(self.qkv, self.input_norm), AttentionOp(cache), LinearOp(self.output, adds_residual=True)]
