"""Gemma 4's per-layer embeddings: each layer gets a small vector for each token, besides the residual stream."""

from torch import Tensor

from surefoot.engine.models.layers.base import FeedForward, with_output_norm
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.kernels.op_types import LayerInputOp, LinearOp, Op
from surefoot.kernels.types import GELU_TANH


class PerLayerEmbeddings:
    """A `LayerInputs`. Each vector mixes an embedding of its own with a projection of the token's main embedding."""

    def __init__(self, reader: LayerReader, width: int, num_rows: int, vocab_size: int) -> None:
        """The table has `num_rows`, of which the first `vocab_size` are read."""
        arch = reader.architecture
        total_width = arch.num_layers * width
        self._kernels = reader.kernels
        self._width = width
        self._hidden_size = arch.hidden_size
        table = reader.weights.matrix("model.embed_tokens_per_layer.weight", num_rows, total_width)
        self._table = reader.vocab_layer(table[:vocab_size])
        self._projection = reader.linear("model.per_layer_model_projection", total_width, arch.hidden_size)
        self._norm = reader.norm("model.per_layer_projection_norm", width)

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """[tokens], [tokens, hidden] -> [layers, tokens, width]"""
        looked_up = self._table.embed(tokens).view(-1, self._width) * self._width**0.5
        projected = self._projection(embedded).view(-1, self._width) * self._hidden_size**-0.5
        mixed = self._kernels.rms_norm(projected, self._norm, looked_up, scale=0.5**0.5)
        return mixed.view(len(tokens), -1, self._width).transpose(0, 1).contiguous()


def read_layer_input_block(reader: LayerReader, prefix: str, index: int, width: int) -> FeedForward:
    """The end of layer `index`, which gates its vectors by the residual stream, and adds their projection to it."""
    hidden_size = reader.architecture.hidden_size
    ops: list[Op] = [
        LinearOp(reader.linear(f"{prefix}.per_layer_input_gate", width, hidden_size)),
        LayerInputOp(index, GELU_TANH),
        LinearOp(reader.linear(f"{prefix}.per_layer_projection", hidden_size, width)),
    ]
    return with_output_norm(ops, reader.norm(f"{prefix}.post_per_layer_input_norm", hidden_size))
