"""A dense MLP as a feed-forward part."""

from typing import NamedTuple

from surefoot.engine.models.layers.base import FeedForward
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.op_types import LinearOp
from surefoot.kernels.types import SILU, Activation, Norm


class MLPNames(NamedTuple):
    """Of a gated MLP's three layers."""

    gate: str
    up: str
    down: str


PROJ_NAMES = MLPNames("gate_proj", "up_proj", "down_proj")
NUMBERED_NAMES = MLPNames("w1", "w3", "w2")


def read_gated_mlp(
    reader: LayerReader,
    prefix: str,
    input_norm: Norm | None,
    size: int,
    activation: Activation = SILU,
    names: MLPNames = PROJ_NAMES,
) -> FeedForward:
    """down(activation(gate(x)) * up(x)), with `size` inner units."""
    hidden_size = reader.architecture.hidden_size
    units = reader.partition_units(size)
    up = reader.column_parallel(f"{prefix}.{names.up}", units, hidden_size)
    gate = reader.column_parallel(f"{prefix}.{names.gate}", units, hidden_size)
    gate_up = reader.kernels.gated_linear(up, gate, activation)
    down = reader.row_parallel(f"{prefix}.{names.down}", hidden_size, units)
    return [LinearOp(gate_up, input_norm), LinearOp(down, adds_residual=True)]
