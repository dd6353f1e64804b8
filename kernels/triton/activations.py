"""Elementwise kernels: the gate of an MLP, and the soft cap of logits."""

import torch
import triton.language as tl
from torch import Tensor

from surefoot.kernels.triton.arithmetic import downcast, program_id64, tanh
from surefoot.kernels.triton.launch import ceil_div, launch, specializing
from surefoot.kernels.types import Activation

_LANES = 1024


@specializing("out", "gates", "values", "width", "stride", "first_value")
def gate_kernel(
    out: tl.tensor,  # [rows, width]
    gates: tl.tensor,  # [rows, stride]
    values: tl.tensor,  # [rows, stride]
    width: tl.tensor,
    stride: tl.tensor,
    first_value: tl.tensor,  # the column of `values` at which they start
    slope: tl.tensor,  # this and the next three are the fields of Activation
    cubic: tl.tensor,
    limit: tl.tensor,
    offset: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Applies gates to values, for part of a row."""
    row = program_id64(0)
    cols = tl.program_id(1) * LANES + tl.arange(0, LANES)
    gate = tl.load(gates + row * stride + cols, cols < width, 0.0)
    value = tl.load(values + row * stride + first_value + cols, cols < width, 0.0)
    # A GPU's minimum and maximum would turn a NaN into the limit.
    gate = tl.where(gate > limit, limit, gate)
    value = tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))
    gated = gate * tl.sigmoid(gate * (slope + cubic * gate * gate)) * (value + offset)
    tl.store(out + row * width + cols, downcast(gated, out), cols < width)


@specializing("logits", "vocab")
def soft_cap_kernel(logits: tl.tensor, vocab: tl.tensor, cap: tl.tensor, LANES: tl.constexpr) -> None:
    """Caps part of a row in place."""
    cols = tl.program_id(1) * LANES + tl.arange(0, LANES)
    pointers = logits + program_id64(0) * vocab + cols
    tl.store(pointers, cap * tanh(tl.load(pointers, cols < vocab, 0.0) / cap), cols < vocab)


def _gate(out: Tensor, gates: Tensor, values: Tensor, first_value: int, activation: Activation) -> Tensor:
    rows, width = out.shape
    launch(
        gate_kernel,
        (rows, ceil_div(width, _LANES)),
        *(out, gates, values, width, gates.shape[1], first_value, *map(float, activation)),
        LANES=_LANES,
    )
    return out


def gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """`Kernels.gate`."""
    gates = gates.float().contiguous()
    return _gate(torch.empty_like(gates), gates, values.float().contiguous(), 0, activation)


def gate_halves(gate_up: Tensor, width: int, activation: Activation, dtype: torch.dtype) -> Tensor:
    """Returns [rows, width] in `dtype`. A row of `gate_up` has `width` gates, the values they gate, and any padding."""
    return _gate(gate_up.new_empty((len(gate_up), width), dtype=dtype), gate_up, gate_up, width, activation)


def soft_cap(logits: Tensor, cap: float) -> None:
    """`Kernels.soft_cap`."""
    rows, vocab = logits.shape
    launch(soft_cap_kernel, (rows, ceil_div(vocab, _LANES)), logits, vocab, float(cap), LANES=_LANES)
