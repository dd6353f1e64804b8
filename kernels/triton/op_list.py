"""Runs a model's ops on the Triton kernels, with the savings that need a view of more than one op."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from surefoot.kernels.op_types import ExpertsOp, ForkOp, JoinOp, LayerInputOp, LinearOp, Mixer, MixerOp, NormOp, Op
from surefoot.kernels.triton.activations import gate
from surefoot.kernels.triton.attention import TritonAttention
from surefoot.kernels.triton.attention_plan import WorkList
from surefoot.kernels.triton.experts import TritonExperts
from surefoot.kernels.triton.linear import TritonLinear
from surefoot.kernels.triton.norm import add_norm
from surefoot.kernels.types import PagedBatch


class TritonOpList:
    """An `OpList` that leaves each residual add to the next op's norm, and plans attention once for all layers.

    An op may wrap one of ours, as tensor parallelism's do. It is then simply called.
    """

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = list(ops)

    def __call__(self, x: Tensor, residual: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        plans: dict[Hashable, list[WorkList]] = {}
        aside = residual
        owes_add = False  # whether the last op's result is x + residual, which has not been computed yet
        for op in self._ops[start:end]:
            if owes_add and (fused := _run_after_add(op, x, residual)) is not None:
                x, residual = fused
            else:
                if owes_add:
                    x = residual = x + residual
                match op:
                    case LinearOp():
                        x = op.linear(x, op.norm)
                    case ExpertsOp():
                        x = op.experts(x)
                    case MixerOp():
                        x = _mix(op.mixer, x, batch, plans)
                    case NormOp(adds_residual=True):
                        x = residual = add_norm(x, op.norm, residual, op.scale)
                    case NormOp():
                        x = add_norm(x, op.norm, None, op.scale)
                    case LayerInputOp():
                        assert batch.layer_inputs is not None
                        x = gate(x, batch.layer_inputs[op.layer], op.activation)
                    case ForkOp():
                        aside = x
                        x = residual
                    case JoinOp():
                        x = aside + x
            owes_add = isinstance(op, LinearOp | ExpertsOp) and op.adds_residual
        return x + residual if owes_add else residual


def _run_after_add(op: Op, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor] | None:
    """Returns op(x + residual) and x + residual, or None unless the op starts with a norm that can do the add."""
    if isinstance(op, LinearOp) and isinstance(op.linear, TritonLinear) and op.norm is not None:
        return op.linear.after_add(x.float(), residual, op.norm)
    if isinstance(op, ExpertsOp) and isinstance(op.experts, TritonExperts):
        return op.experts.after_add(x.float(), residual)
    return None


def _mix(mixer: Mixer, x: Tensor, batch: PagedBatch, plans: dict[Hashable, list[WorkList]]) -> Tensor:
    """Runs a mixer. Attention takes its plan from `plans`, to which it adds one if none fits."""
    if not isinstance(mixer, TritonAttention):
        return mixer(x, batch)
    if mixer.plan_key not in plans:
        plans[mixer.plan_key] = mixer.plan(batch)
    return mixer.run(x, batch, plans[mixer.plan_key])
