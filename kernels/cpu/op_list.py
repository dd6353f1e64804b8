"""The loop over a model's ops, in C."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.kernels.cpu.bindings import MatrixStruct, OpKind, OpStruct, address, check_status
from surefoot.kernels.cpu.experts import CpuExperts
from surefoot.kernels.cpu.linear import CpuLinear
from surefoot.kernels.cpu.mixers import CpuMixer
from surefoot.kernels.cpu.op_structs import batch_struct, layer_input_struct, norm_struct
from surefoot.kernels.mixed import StackedLinear
from surefoot.kernels.op_types import ExpertsOp, ForkOp, JoinOp, LayerInputOp, LinearOp, MixerOp, NormOp, Op
from surefoot.kernels.types import Linear, PagedBatch


def _parts(linear: Linear) -> Sequence[Linear]:
    return linear.parts if isinstance(linear, StackedLinear) else [linear]


class CpuOpList:
    """An `OpList` that runs in one C call. In a small model, calling the ops from Python takes as long as they do."""

    def __init__(self, library: ctypes.CDLL, ops: Sequence[Op]) -> None:
        self._library = library
        self._owners: list[object] = list(ops)  # of the memory that the structs point to
        self._structs = (OpStruct * len(ops))()
        for index, op in enumerate(ops):
            self._structs[index] = self._op_struct(op, input_width=self._structs[index - 1].width)

    @staticmethod
    def can_run(op: Op) -> bool:
        """False for an op that has Python in it, such as the all-reduce of tensor parallelism."""
        match op:
            case LinearOp():
                return all(isinstance(part, CpuLinear) for part in _parts(op.linear))
            case ExpertsOp():
                return isinstance(op.experts, CpuExperts)
            case MixerOp():
                return isinstance(op.mixer, CpuMixer)
        return True

    def __call__(self, x: Tensor, residual: Tensor, batch: PagedBatch, start: int, end: int) -> Tensor:
        out = residual.clone()
        status = self._library.sf_run_ops(
            address(out),
            address(x),
            ctypes.byref(self._structs, start * ctypes.sizeof(OpStruct)),
            end - start,
            ctypes.byref(batch_struct(batch, x.shape[0])),
            torch.get_num_threads(),
        )
        check_status(status)
        return out

    def _op_struct(self, op: Op, input_width: int) -> OpStruct:
        match op:
            case LinearOp():
                return self._linear_struct(op)
            case ExpertsOp():
                assert isinstance(op.experts, CpuExperts)
                return op.experts.op(op.adds_residual)
            case MixerOp():
                assert isinstance(op.mixer, CpuMixer)
                return op.mixer.op
            case NormOp():
                return norm_struct(op)
            case LayerInputOp():
                return layer_input_struct(op, input_width)
            case ForkOp():
                return OpStruct(OpKind.FORK, input_width)
            case JoinOp():
                return OpStruct(OpKind.JOIN, input_width)

    def _linear_struct(self, op: LinearOp) -> OpStruct:
        structs = [part.struct for part in _parts(op.linear) if isinstance(part, CpuLinear)]
        matrices = (MatrixStruct * len(structs))(*structs)
        self._owners.append(matrices)
        return OpStruct(
            kind=OpKind.LINEAR,
            width=sum(matrix.outputs for matrix in structs),
            layer=ctypes.addressof(matrices),
            num_matrices=len(matrices),
            norm=address(op.norm.weight) if op.norm else None,
            norm_eps=op.norm.eps if op.norm else 0.0,
            adds_residual=op.adds_residual,
        )
