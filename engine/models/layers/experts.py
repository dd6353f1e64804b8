"""A mixture of experts as a feed-forward part."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from surefoot.engine.models.layers.base import FeedForward
from surefoot.engine.models.layers.mlp import PROJ_NAMES, MLPNames
from surefoot.engine.models.layers.reader import LayerReader
from surefoot.engine.models.weights.safetensors_source import files_kept_open
from surefoot.engine.models.weights.source import WeightSource
from surefoot.kernels.experts import ExpertsSpec, ExpertWeights, Routing
from surefoot.kernels.op_types import ExpertsOp
from surefoot.kernels.types import SILU, Activation, Norm
from surefoot.kernels.weights import LinearWeight, to_dense


@dataclass(frozen=True)
class ExpertSettings:
    """What the experts of all of a model's layers have in common. `Routing` explains those of the same names."""

    num_experts: int
    top_k: int
    size: int  # the inner units of one expert
    uses_sigmoid: bool = False
    normalizes: bool = True
    shared_size: int = 0  # of `shared_expert`, which `shared_expert_gate` weights
    activation: Activation = SILU
    names: MLPNames = PROJ_NAMES  # where each expert has tensors of its own
    # Where they are stacked: whether each matrix is [inputs, outputs], with gates and values taking turns.
    is_interleaved: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.num_experts:
            raise ValueError(f"each token takes {self.top_k} of {self.num_experts} experts")


def read_experts(
    reader: LayerReader,
    prefix: str,
    norm: Norm,
    router_name: str = "gate",
    router_norm: Norm | None = None,
    selection_bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
) -> FeedForward:
    """The router and the `experts` under `prefix`. The router reads the experts' input, unless it has its own norm."""
    settings = reader.architecture.experts
    assert settings is not None
    routing = Routing(
        num_experts=settings.num_experts,
        top_k=settings.top_k,
        uses_sigmoid=settings.uses_sigmoid,
        normalizes=settings.normalizes,
        selection_bias=selection_bias,
        expert_scales=expert_scales,
        has_shared_expert=settings.shared_size > 0,
    )
    spec = ExpertsSpec(
        routing=routing,
        router=_read_router(reader, prefix, router_name, routing),
        router_norm=router_norm or norm,
        norm=norm,
        activation=settings.activation,
        held=reader.partition_experts(routing.num_logits),
        read_expert=partial(_read_expert, reader, prefix, settings),
    )
    with files_kept_open():
        return [ExpertsOp(reader.experts(spec), adds_residual=True)]


def _read_router(reader: LayerReader, prefix: str, name: str, routing: Routing) -> LinearWeight:
    """It is never quantized, as rounding would change which experts are chosen."""
    hidden_size = reader.architecture.hidden_size
    parts = [reader.weights.linear(f"{prefix}.{name}", routing.num_experts, hidden_size)]
    if routing.has_shared_expert:
        parts.append(reader.weights.linear(f"{prefix}.shared_expert_gate", 1, hidden_size))
    dtype = reader.dtype if all(isinstance(part.matrix, Tensor) for part in parts) else torch.float32
    return LinearWeight.concat([replace(part, matrix=to_dense(part.matrix).to(dtype)) for part in parts])


def _read_expert(reader: LayerReader, prefix: str, settings: ExpertSettings, expert: int) -> ExpertWeights:
    weights = reader.weights
    hidden_size = reader.architecture.hidden_size
    if expert == settings.num_experts:
        stored = _read_mlp(weights, f"{prefix}.shared_expert", settings.names, settings.shared_size, hidden_size)
    elif f"{prefix}.experts.gate_up_proj" in weights:
        stored = _read_stacked(weights, f"{prefix}.experts", settings, expert, hidden_size)
    else:
        stored = _read_mlp(weights, f"{prefix}.experts.{expert}", settings.names, settings.size, hidden_size)
    return ExpertWeights(*map(reader.convert, stored))


def _read_mlp(weights: WeightSource, prefix: str, names: MLPNames, size: int, hidden_size: int) -> ExpertWeights:
    return ExpertWeights(
        gate=weights.linear(f"{prefix}.{names.gate}", size, hidden_size),
        up=weights.linear(f"{prefix}.{names.up}", size, hidden_size),
        down=weights.linear(f"{prefix}.{names.down}", hidden_size, size),
    )


def _read_stacked(
    weights: WeightSource, prefix: str, settings: ExpertSettings, expert: int, hidden_size: int
) -> ExpertWeights:
    """One expert of the tensors `gate_up_proj` and `down_proj`, which hold them all."""

    def read(name: str, outputs: int, inputs: int) -> LinearWeight:
        shape = settings.num_experts, outputs, inputs
        transposed_shape = settings.num_experts, inputs, outputs
        stored_shape = weights.unchecked_tensor(name).shape
        if settings.is_interleaved or shape != stored_shape == transposed_shape:  # Qwen3-VL's files are transposed
            matrix = weights.tensor(name, *transposed_shape)[expert].T.contiguous()
        else:
            matrix = weights.tensor(name, *shape)[expert]
        has_bias = f"{name}_bias" in weights
        return LinearWeight(matrix, weights.tensor(f"{name}_bias", *shape[:2])[expert] if has_bias else None)

    gate_up = read(f"{prefix}.gate_up_proj", 2 * settings.size, hidden_size)
    rows = torch.arange(2 * settings.size)
    gate_rows, up_rows = rows.view(-1, 2).T if settings.is_interleaved else rows.view(2, -1)
    down = read(f"{prefix}.down_proj", hidden_size, settings.size)
    return ExpertWeights(gate_up.select_outputs(gate_rows), gate_up.select_outputs(up_rows), down)
