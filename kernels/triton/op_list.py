"""Runs a model's ops on the Triton kernels, with the savings that need a view of more than one op."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from surefoot.kernels.op_types import LinearOp, MixerOp, Op
from surefoot.kernels.triton.attention import TritonAttention
from surefoot.kernels.triton.attention_plan import WorkList
from surefoot.kernels.triton.linear import TritonLinear
from surefoot.kernels.types import Attention, PagedBatch


class TritonOpList:
    """An `OpList` that leaves each residual add to the next op's norm, and plans attention once for all layers.

    An op may wrap one of ours, as tensor parallelism's do. It is then simply called.
    """

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = list(ops)

    def __call__(self, x: Tensor, residual: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        plans: dict[Hashable, list[WorkList]] = {}
        owes_add = False  # whether the last op's result is x + residual, which has not been computed yet
        for op in self._ops[start:end]:
            if owes_add and isinstance(op, LinearOp) and isinstance(op.linear, TritonLinear) and op.norm is not None:
                x, residual = op.linear.after_add(x.float(), residual, op.norm)
            else:
                if owes_add:
                    x = residual = x + residual
                x = _attend(op.mixer, x, batch, plans) if isinstance(op, MixerOp) else op.linear(x, op.norm)
            owes_add = isinstance(op, LinearOp) and op.adds_residual
        return x + residual if owes_add else residual


def _attend(attention: Attention, qkv: Tensor, batch: PagedBatch, plans: dict[Hashable, list[WorkList]]) -> Tensor:
    """Runs attention on a plan from `plans`, to which it adds one if none fits."""
    if not isinstance(attention, TritonAttention):
        return attention(qkv, batch)
    if attention.plan_key not in plans:
        plans[attention.plan_key] = attention.plan(batch)
    return attention.run(qkv, batch, plans[attention.plan_key])
