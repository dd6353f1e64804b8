"""A dense MLP as a feed-forward part."""

from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.types import LinearOp, Norm, Op


class GatedMLP:
    """SwiGLU: down(silu(gate(x)) * up(x)), from the tensors `gate_proj`, `up_proj` and `down_proj` under `prefix`."""

    def __init__(self, reader: LayerReader, prefix: str, input_norm: Norm) -> None:
        arch = reader.architecture
        units = reader.partition_units(arch.intermediate_size)
        up = reader.column_parallel(f"{prefix}.up_proj", units, arch.hidden_size)
        gate = reader.column_parallel(f"{prefix}.gate_proj", units, arch.hidden_size)
        self.input_norm = input_norm
        self.gate_up = reader.kernels.gated_linear(up, gate)
        self.down = reader.row_parallel(f"{prefix}.down_proj", arch.hidden_size, units)

    def ops(self) -> list[Op]:
        return [LinearOp(self.gate_up, self.input_norm), LinearOp(self.down, adds_residual=True)]
