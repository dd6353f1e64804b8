"""LFM2's gated short convolution as a token mixer."""

from surefoot.engine.models.layers.cache import ConvCacheSpec
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.op_types import LinearOp, MixerOp, Op
from surefoot.kernels.recurrent import ShortConv, ShortConvSpec
from surefoot.kernels.types import Norm


class GatedShortConv:
    """From the tensors `in_proj`, `conv` and `out_proj` under `prefix`."""

    def __init__(self, reader: LayerReader, prefix: str, taps: int, input_norm: Norm) -> None:
        hidden_size = reader.architecture.hidden_size
        channels = reader.partition_units(hidden_size)
        projected = reader.column_parallel(f"{prefix}.in_proj", channels.join(channels, channels), hidden_size)
        self.input_norm = input_norm
        self.input = reader.kernels.single_linear(projected)
        self.output = reader.row_parallel(f"{prefix}.out_proj", hidden_size, channels)
        bias_name = f"{prefix}.conv.bias"
        spec = ShortConvSpec(
            weight=reader.conv_weight(f"{prefix}.conv", channels, taps),
            bias=reader.vector(bias_name, *channels) if bias_name in reader.weights else None,
            uses_window_table=reader.frees_blocks_behind(taps),
        )
        self.cache_spec = ConvCacheSpec(spec)

    def ops(self, cache: ShortConv) -> list[Op]:
        return [LinearOp(self.input, self.input_norm), MixerOp(cache), LinearOp(self.output, adds_residual=True)]
