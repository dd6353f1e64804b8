"""Routing and a mixture of experts, in plain torch."""

import torch
from torch import Tensor

from surefoot.kernels.base import Kernels
from surefoot.kernels.experts import SIGMOID_SUM_EPS, ExpertsSpec, Routing
from surefoot.kernels.types import Linear


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """`Kernels.route`."""
    routed = logits[:, : routing.num_experts]
    scores = routed.sigmoid() if routing.uses_sigmoid else routed.softmax(1)
    ranks = routed if routing.selection_bias is None else scores + routing.selection_bias
    ids = ranks.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    weights = scores.gather(1, ids)
    if routing.normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + SIGMOID_SUM_EPS * routing.uses_sigmoid)
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[ids]
    if routing.has_shared_expert:
        ids = torch.cat([ids, ids.new_full((len(ids), 1), routing.num_experts)], dim=1)
        weights = torch.cat([weights, logits[:, routing.num_experts :].sigmoid()], dim=1)
    return ids, weights


class LoopedExperts:
    """An `Experts` that calls a backend's linear layers for one expert after another, so it takes any weights.

    With `gathers_rows`, an expert runs only on the rows that chose it, which gives shapes that depend on values.
    Otherwise every expert runs on every row.
    """

    def __init__(self, kernels: Kernels, spec: ExpertsSpec, gathers_rows: bool) -> None:
        self._kernels = kernels
        self._routing = spec.routing
        self._router_norm = spec.router_norm
        self._norm = spec.norm
        self._gathers_rows = gathers_rows
        self._router = kernels.linear(spec.router)
        self._experts: dict[int, tuple[Linear, Linear]] = {}
        for expert in spec.held:
            gate, up, down = spec.read_expert(expert)
            self._experts[expert] = kernels.gated_linear(up, gate, spec.activation), kernels.single_linear(down)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        ids, weights = self._kernels.route(self._router(x, self._router_norm), self._routing)
        outputs = x.new_zeros((*ids.shape, x.shape[1]))  # [rows, num_chosen, hidden]
        if self._gathers_rows:
            for expert in self._experts.keys() & ids.flatten().tolist():
                rows, places = (ids == expert).nonzero().unbind(1)
                outputs[rows, places] = self._run(expert, x[rows])
        else:
            for expert in self._experts:
                outputs = torch.where((ids == expert)[..., None], self._run(expert, x)[:, None], outputs)
        total = torch.zeros_like(x)
        for output, weight in zip(outputs.unbind(1), weights.unbind(1), strict=True):
            total += output * weight[:, None]
        return total if residual is None else residual + total

    def _run(self, expert: int, x: Tensor) -> Tensor:
        gate_up, down = self._experts[expert]
        return down(gate_up(x, self._norm))
