"""A mixture of experts: routing, two grouped GEMMs with a gate between them, and each row's weighted sum.

The shared expert takes every row, so it runs as an ordinary MLP, and may have any size and format.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.experts import ExpertsSpec, IrregularExpertsError
from surefoot.kernels.triton.activations import gate_halves
from surefoot.kernels.triton.arithmetic import program_id64
from surefoot.kernels.triton.expert_gemm import ExpertStack
from surefoot.kernels.triton.expert_tiles import NOT_HELD, list_tiles
from surefoot.kernels.triton.launch import ceil_div, launch, specializing
from surefoot.kernels.triton.norm import rms_norm
from surefoot.kernels.triton.routing import route
from surefoot.kernels.types import Linear
from surefoot.kernels.weights import LinearWeight

# The rows of a tile. With only two sizes to choose from, the smallest and the largest pass meet every build.
_SMALL_TILE = 16
_LARGE_TILE = 64
_INVARIANT_TILE = 32
_SUM_LANES = 512


@specializing("out", "outputs", "shared_outputs", "width", "stride")
def sum_experts_kernel(
    out: tl.tensor,  # [rows, width]
    outputs: tl.tensor,  # [rows, TOP_K, stride]
    shared_outputs: tl.tensor,  # [rows, width], or None
    ids: tl.tensor,  # [rows, CHOSEN]
    weights: tl.tensor,  # [rows, CHOSEN]
    stack_indices: tl.tensor,  # [experts] int32
    width: tl.tensor,
    stride: tl.tensor,
    TOP_K: tl.constexpr,
    CHOSEN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Adds up part of one row's weighted experts, in the order in which they were chosen."""
    row = program_id64(0)
    cols = tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros([LANES], tl.float32)
    for place in tl.static_range(TOP_K):
        is_held = tl.load(stack_indices + tl.load(ids + row * CHOSEN + place)) != NOT_HELD
        output = tl.load(outputs + (row * TOP_K + place) * stride + cols, is_held & (cols < width), 0.0)
        total += output * tl.load(weights + row * CHOSEN + place)
    if shared_outputs is not None:
        shared_output = tl.load(shared_outputs + row * width + cols, cols < width, 0.0)
        total += shared_output * tl.load(weights + row * CHOSEN + TOP_K)
    tl.store(out + row * width + cols, total, cols < width)


def _read_stacks(spec: ExpertsSpec, experts: Sequence[int], device: torch.device) -> list[ExpertStack]:
    """The stack of the experts' gate and up matrices, and that of their down matrices."""
    stacks: list[ExpertStack] = []
    for index, expert in enumerate(experts):
        weights = spec.read_expert(expert)
        if not weights.is_regular:
            raise IrregularExpertsError
        matrices = LinearWeight.concat([weights.gate, weights.up]), weights.down
        stacks = stacks or [ExpertStack(matrix, len(experts), device) for matrix in matrices]
        for stack, matrix in zip(stacks, matrices, strict=True):
            stack.put(index, matrix)
    return stacks


class TritonExperts:
    """An `Experts` that reads only the experts in use. Its routed experts must all have one size and format."""

    def __init__(self, kernels: Kernels, spec: ExpertsSpec) -> None:
        self._routing = routing = spec.routing
        self._norm = spec.norm
        self._activation = spec.activation
        self._batch_invariant = kernels.is_batch_invariant
        routed = [expert for expert in spec.held if expert < routing.num_experts]
        if not routed:
            raise IrregularExpertsError
        self._num_stacked = len(routed)
        self._gate_up, self._down = _read_stacks(spec, routed, kernels.device)
        stack_indices = torch.full((routing.num_experts,), NOT_HELD.value, dtype=torch.int32)
        stack_indices[routed] = torch.arange(len(routed), dtype=torch.int32)
        self._stack_indices = stack_indices.to(kernels.device)

        self._router = kernels.linear(spec.router)
        shares_input = spec.router_norm is spec.norm and spec.router.matrix.dtype == self._gate_up.dtype
        self._router_norm = None if shares_input else spec.router_norm
        self._shared: tuple[Linear, Linear] | None = None
        if routing.num_experts in spec.held:
            gate, up, down = spec.read_expert(routing.num_experts)
            self._shared = kernels.gated_linear(up, gate, spec.activation), kernels.single_linear(down)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self._mix(*rms_norm(x.contiguous(), None, self._norm, self._gate_up.dtype))
        return y if residual is None else y.add_(residual)

    def after_add(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns experts(x + residual) and x + residual. The norm's kernel does the add."""
        normed, total = rms_norm(x.contiguous(), residual.contiguous(), self._norm, self._gate_up.dtype)
        return self._mix(normed, total), total

    def _mix(self, normed: Tensor, x: Tensor) -> Tensor:
        top_k = self._routing.top_k
        logits = self._router(normed) if self._router_norm is None else self._router(x, self._router_norm)
        ids, weights = route(logits, self._routing)
        tiles = list_tiles(ids, top_k, self._stack_indices, self._num_stacked, self._tile_rows(len(x)))
        gate_up = self._gate_up.multiply(normed, tiles, pairs_per_row=top_k)
        units = gate_halves(gate_up, self._down.inputs, self._activation, self._down.dtype)
        outputs = self._down.multiply(units, tiles, pairs_per_row=1)

        shared_outputs = None
        if self._shared is not None:
            shared_gate_up, shared_down = self._shared
            shared_outputs = shared_down(shared_gate_up(normed))
        out = torch.empty_like(x)
        rows, width = out.shape
        launch(
            sum_experts_kernel,
            (rows, ceil_div(width, _SUM_LANES)),
            *(out, outputs, shared_outputs, ids, weights, self._stack_indices, width, outputs.shape[1]),
            TOP_K=top_k,
            CHOSEN=self._routing.num_chosen,
            LANES=_SUM_LANES,
        )
        return out

    def _tile_rows(self, rows: int) -> int:
        if self._gate_up.dtype == torch.float32:  # a larger tile would spill registers
            return _SMALL_TILE
        if self._batch_invariant:
            return _INVARIANT_TILE
        pairs_per_expert = rows * self._routing.top_k / self._routing.num_experts
        return _SMALL_TILE if pairs_per_expert <= _SMALL_TILE else _LARGE_TILE
