"""The loop over a model's ops, in Python."""

from collections.abc import Sequence

from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.op_types import (
    ExpertsOp,
    ForkOp,
    JoinOp,
    LayerInputOp,
    LinearOp,
    MixerOp,
    NormOp,
    Op,
    adds_residual,
)
from surefoot.kernels.types import PagedBatch


class ReferenceOpList:
    """An `OpList` that calls each op from Python, so it can run the ops of any backend."""

    def __init__(self, kernels: Kernels, ops: Sequence[Op]) -> None:
        self._kernels = kernels
        self._ops = list(ops)

    def __call__(self, x: Tensor, residual: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        aside = residual
        for op in self._ops[start:end]:
            added = residual if adds_residual(op) else None
            match op:
                case LinearOp():
                    x = op.linear(x, op.norm, added)
                case ExpertsOp():
                    x = op.experts(x, added)
                case MixerOp():
                    x = op.mixer(x, batch)
                case NormOp():
                    x = self._kernels.rms_norm(x, op.norm, added, op.scale)
                case LayerInputOp():
                    assert batch.layer_inputs is not None
                    x = self._kernels.gate(x, batch.layer_inputs[op.layer], op.activation)
                case ForkOp():
                    aside = x
                    x = residual
                case JoinOp():
                    x = aside + x
            if added is not None:
                residual = x
        return residual
