"""A mixture of experts on the compiled kernels."""

import ctypes

from torch import Tensor

from surefoot.kernels.cpu.bindings import (
    BatchStruct,
    ExpertsStruct,
    ExpertStruct,
    OpKind,
    OpStruct,
    RoutingStruct,
    address,
)
from surefoot.kernels.cpu.linear import CpuLinear
from surefoot.kernels.cpu.op_structs import run_op
from surefoot.kernels.experts import ExpertsSpec, IrregularExpertsError, Routing
from surefoot.kernels.runtime.memory import WeightArena


def routing_struct(routing: Routing) -> RoutingStruct:
    return RoutingStruct(
        num_experts=routing.num_experts,
        top_k=routing.top_k,
        uses_sigmoid=routing.uses_sigmoid,
        normalizes=routing.normalizes,
        has_shared_expert=routing.has_shared_expert,
        selection_bias=address(routing.selection_bias),
        expert_scales=address(routing.expert_scales),
    )


class CpuExperts:
    """An `Experts` that reads only the experts in use, each once. They may differ in size and format."""

    def __init__(self, library: ctypes.CDLL, spec: ExpertsSpec, use_bfloat16_pairs: bool) -> None:
        self._library = library
        self._hidden_size = spec.router.inputs
        router = CpuLinear(library, spec.router, None, use_bfloat16_pairs)
        self._owners: list[object] = [spec.routing, spec.router_norm, spec.norm, router]  # of what C points to
        self._experts = (ExpertStruct * spec.routing.num_logits)()
        gate_up_arena = WeightArena(len(spec.held))
        down_arena = WeightArena(len(spec.held))
        for expert in spec.held:
            weights = spec.read_expert(expert)
            if not weights.is_regular:
                raise IrregularExpertsError
            gate_up = CpuLinear(
                library, weights.up, weights.gate, use_bfloat16_pairs, spec.activation, gate_up_arena.allocate
            )
            down = CpuLinear(library, weights.down, None, use_bfloat16_pairs, allocate=down_arena.allocate)
            self._experts[expert] = ExpertStruct(gate_up.struct, down.struct)
            self._owners += [gate_up, down]
        self._struct = ExpertsStruct(
            routing=routing_struct(spec.routing),
            router=router.struct,
            experts=ctypes.addressof(self._experts),
            router_norm=address(spec.router_norm.weight),
            norm=address(spec.norm.weight),
            norm_eps=spec.norm.eps,
        )

    def op(self, adds_residual: bool) -> OpStruct:
        return OpStruct(OpKind.EXPERTS, self._hidden_size, ctypes.addressof(self._struct), adds_residual=adds_residual)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return run_op(self._library, self.op(residual is not None), x, BatchStruct(tokens=len(x)), residual)
