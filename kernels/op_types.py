"""The ops that a model's layers are made of. They form a chain, in which each reads the result of the one before."""

from typing import NamedTuple, Protocol

from torch import Tensor

from surefoot.kernels.experts import Experts
from surefoot.kernels.types import Activation, Linear, Norm, PagedBatch


class Mixer(Protocol):
    """An op that reads earlier tokens from a cache of its own: `Attention`, `ShortConv` or `DeltaRule`."""

    def __call__(self, x: Tensor, batch: PagedBatch, /) -> Tensor: ...


class LinearOp(NamedTuple):
    linear: Linear
    norm: Norm | None = None  # applied to the input
    adds_residual: bool = False  # the output is added to the residual stream, and the sum is the op's result


class ExpertsOp(NamedTuple):
    """A mixture of experts, which norms its own input."""

    experts: Experts
    adds_residual: bool = False


class MixerOp(NamedTuple):
    mixer: Mixer


class NormOp(NamedTuple):
    """An RMS norm by itself, as Gemma has after each half of a layer."""

    norm: Norm
    adds_residual: bool = False
    scale: float = 1.0  # multiplies the result, and so the whole residual stream if that is added


class LayerInputOp(NamedTuple):
    """Uses its input to gate `PagedBatch.layer_inputs[layer]`."""

    layer: int
    activation: Activation


class ForkOp(NamedTuple):
    """Sets the last result aside for `JoinOp`. Its own result is the residual stream, which starts a second branch."""


class JoinOp(NamedTuple):
    """Adds what `ForkOp` set aside."""


Op = LinearOp | ExpertsOp | MixerOp | NormOp | LayerInputOp | ForkOp | JoinOp


def adds_residual(op: Op) -> bool:
    return isinstance(op, LinearOp | ExpertsOp | NormOp) and op.adds_residual


class OpList(Protocol):
    """Runs a chain of ops. A linear op that adds the residual must not read it too, as it would overwrite its input."""

    def __call__(self, x: Tensor, residual: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        """Runs the ops from `start` up to `end`, the first on `x`. Returns the new [tokens, hidden] residual stream."""
