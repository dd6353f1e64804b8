"""Paged attention, the short convolution and the delta rule, on the compiled kernels. src/api.h gives the layouts."""

import copy
import ctypes

import torch
from torch import Tensor

from surefoot.kernels.cpu.bindings import (
    DTYPE_CODES,
    AttentionStruct,
    DeltaRuleStruct,
    OpKind,
    OpStruct,
    ShortConvStruct,
    address,
)
from surefoot.kernels.cpu.op_structs import batch_struct, run_op
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.recurrent import DeltaRule, DeltaRuleSpec, ShortConv, ShortConvSpec
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.types import Attention, AttentionSpec, PagedBatch

CPU = torch.device("cpu")


class CpuMixer:
    """A `Mixer` that is one op in C."""

    def _describe(self, library: ctypes.CDLL, kind: OpKind, width: int, struct: ctypes.Structure) -> None:
        self._library = library
        self._struct = struct
        self.op = OpStruct(kind, width, ctypes.addressof(struct))

    def __call__(self, x: Tensor, batch: PagedBatch) -> Tensor:
        return run_op(self._library, self.op, x, batch_struct(batch, len(x)))


class CpuAttention(CpuMixer):
    """An `Attention` whose values are cached in square tiles, so their head_dim is padded to whole tiles."""

    def __init__(self, library: ctypes.CDLL, spec: AttentionSpec, num_blocks: int, dtype: torch.dtype) -> None:
        value_tiles = -(-spec.head_dim // BLOCK_SIZE)
        self._keys = lazy_zeros((num_blocks, spec.kv_heads, spec.head_dim, BLOCK_SIZE), dtype, CPU)
        self._values = lazy_zeros((num_blocks, spec.kv_heads, value_tiles, BLOCK_SIZE, BLOCK_SIZE), dtype, CPU)
        self._use_spec(library, spec)

    def sharing_cache(self, spec: AttentionSpec) -> Attention:
        reader = copy.copy(self)
        reader._use_spec(self._library, spec)
        return reader

    def _use_spec(self, library: ctypes.CDLL, spec: AttentionSpec) -> None:
        self._spec = spec  # owns the memory that the struct points to
        any_norm = spec.query_norm or spec.key_norm
        struct = AttentionStruct(
            keys=self._keys.data_ptr(),
            values=self._values.data_ptr(),
            rope=address(spec.rope),
            query_norm=address(spec.query_norm.weight) if spec.query_norm else None,
            key_norm=address(spec.key_norm.weight) if spec.key_norm else None,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            window=spec.window,
            dtype=DTYPE_CODES[self._keys.dtype],
            norm_eps=any_norm.eps if any_norm else 0.0,
            rope_pairs=spec.rope.shape[1] // 2,
            scale=spec.score_scale,
            soft_cap=spec.soft_cap or 0.0,
            sinks=address(spec.sinks),
            query_scales=address(spec.query_scales),
            norms_values=spec.norms_values,
            has_output_gate=spec.has_output_gate,
            reuses_kv=spec.reuses_kv,
            uses_window_table=spec.uses_window_table,
            is_causal=spec.is_causal,
        )
        self._describe(library, OpKind.ATTENTION, spec.heads * spec.head_dim, struct)


class CpuShortConv(CpuMixer, ShortConv):
    def __init__(self, library: ctypes.CDLL, spec: ShortConvSpec, num_blocks: int) -> None:
        super().__init__(spec, num_blocks)
        struct = ShortConvStruct(
            inputs=address(self.inputs),
            weight=address(spec.weight),
            bias=address(spec.bias),
            taps=self.taps,
            channels=self.channels,
            uses_window_table=spec.uses_window_table,
        )
        self._describe(library, OpKind.SHORT_CONV, self.channels, struct)


class CpuDeltaRule(CpuMixer, DeltaRule):
    def __init__(
        self, library: ctypes.CDLL, spec: DeltaRuleSpec, state_floats: int, num_states: int, num_snapshots: int
    ) -> None:
        super().__init__(spec, state_floats, num_states, num_snapshots)
        struct = DeltaRuleStruct(
            states=address(self.states),
            saved_positions=address(self.saved_positions, torch.int64),
            ring=address(self.ring),
            snapshot_states=address(self.snapshot_states),
            snapshot_inputs=address(self.snapshot_inputs),
            conv=address(spec.conv),
            decay_rates=address(spec.decay_rates),
            decay_biases=address(spec.decay_biases),
            norm=address(spec.norm.weight),
            num_states=num_states,
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            taps=spec.taps,
            ring_length=spec.ring_length,
            tiles_key_heads=spec.tiles_key_heads,
            norm_eps=spec.norm.eps,
        )
        self._describe(library, OpKind.DELTA_RULE, spec.output_width, struct)
