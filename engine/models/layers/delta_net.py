"""The gated delta net as a token mixer."""

from dataclasses import dataclass

from surefoot.engine.models.layers.cache import StateCacheSpec
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.op_types import LinearOp, MixerOp, Op
from surefoot.kernels.recurrent import DeltaRule, DeltaRuleSpec
from surefoot.kernels.types import Norm


@dataclass(frozen=True)
class DeltaNetSettings:
    """`DeltaRuleSpec` explains them."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiles_key_heads: bool = False


class GatedDeltaNet:
    """From the tensors that Qwen3.5 has under `prefix`. A rank takes whole key heads, with their value heads."""

    def __init__(self, reader: LayerReader, prefix: str, settings: DeltaNetSettings, input_norm: Norm) -> None:
        arch = reader.architecture
        heads, key_heads = reader.partition_heads(settings.value_heads, settings.key_heads, 1)
        value_dims, _ = reader.partition_heads(settings.value_heads, settings.key_heads, settings.value_dim)
        _, key_dims = reader.partition_heads(settings.value_heads, settings.key_heads, settings.key_dim)
        channels = key_dims.join(key_dims, value_dims)
        outputs = {"z": value_dims, "qkv": channels, "b": heads, "a": heads}
        weights = [
            reader.column_parallel(f"{prefix}.in_proj_{name}", dims, arch.hidden_size) for name, dims in outputs.items()
        ]
        self.input_norm = input_norm
        self.input = reader.kernels.stacked_linear(weights)
        self.output = reader.row_parallel(f"{prefix}.out_proj", arch.hidden_size, value_dims)
        spec = DeltaRuleSpec(
            key_heads=len(key_heads.indices),
            value_heads=len(heads.indices),
            key_dim=settings.key_dim,
            value_dim=settings.value_dim,
            conv=reader.conv_weight(f"{prefix}.conv1d", channels, settings.taps),
            decay_rates=-reader.vector(f"{prefix}.A_log", *heads).exp(),
            decay_biases=reader.vector(f"{prefix}.dt_bias", *heads),
            norm=Norm(reader.vector(f"{prefix}.norm.weight", settings.value_dim), arch.norm_eps),  # with no offset
            tiles_key_heads=settings.tiles_key_heads,
            max_unconfirmed=reader.cache_use.max_unconfirmed,
        )
        self.cache_spec = StateCacheSpec(spec)

    def ops(self, cache: DeltaRule) -> list[Op]:
        return [LinearOp(self.input, self.input_norm), MixerOp(cache), LinearOp(self.output, adds_residual=True)]
