"""Describes a batch and the simplest ops to C, and runs one op by itself. src/api.h gives the layouts."""

import ctypes

import torch
from torch import Tensor, int64

from surefoot.kernels.cpu.bindings import ActivationStruct, BatchStruct, OpKind, OpStruct, address, check_status
from surefoot.kernels.op_types import LayerInputOp, NormOp
from surefoot.kernels.types import PagedBatch


def batch_struct(batch: PagedBatch, num_tokens: int) -> BatchStruct:
    return BatchStruct(
        address(batch.positions, int64),
        address(batch.slots, int64),
        address(batch.query_start, int64),
        address(batch.block_table, int64),
        num_tokens,
        len(batch.query_bounds),
        batch.block_table.shape[1],
        address(batch.table(is_windowed=True), int64),
        address(batch.confirmed_lengths, int64),
        address(batch.snapshot_table, int64),
        address(batch.layer_inputs),
    )


def norm_struct(op: NormOp) -> OpStruct:
    weight, eps = op.norm
    return OpStruct(
        OpKind.NORM, len(weight), norm=address(weight), norm_eps=eps, adds_residual=op.adds_residual, scale=op.scale
    )


def layer_input_struct(op: LayerInputOp, width: int) -> OpStruct:
    return OpStruct(OpKind.LAYER_INPUT, width, layer_index=op.layer, activation=ActivationStruct(*op.activation))


def run_op(library: ctypes.CDLL, op: OpStruct, x: Tensor, batch: BatchStruct, residual: Tensor | None = None) -> Tensor:
    """`residual` is given if the op adds one."""
    out = x.new_empty((len(x), op.width)) if residual is None else residual.clone()
    status = library.sf_run_op(address(out), address(x), ctypes.byref(op), ctypes.byref(batch), torch.get_num_threads())
    check_status(status)
    return out
