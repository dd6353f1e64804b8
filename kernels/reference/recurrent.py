"""The short convolution and the gated delta rule, in plain torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.kernels.paging import BLOCK_SIZE, NO_SNAPSHOT
from surefoot.kernels.recurrent import L2_NORM_EPS, DeltaRule, ShortConv
from surefoot.kernels.reference.layers import rms_norm
from surefoot.kernels.types import PagedBatch


class ReferenceShortConv(ShortConv):
    def __call__(self, x: Tensor, batch: PagedBatch) -> Tensor:
        spec = self.spec
        input_gates, output_gates, values = x.chunk(3, dim=1)
        positions = batch.positions[:, None] + torch.arange(1 - self.taps, 1, device=x.device)  # [tokens, taps]
        blocks = batch.table(spec.uses_window_table)[batch.slots[:, None], positions.clamp(min=0) // BLOCK_SIZE]
        offsets = positions % BLOCK_SIZE
        self.inputs[blocks[:, -1], offsets[:, -1]] = input_gates * values
        inputs = torch.where(positions[..., None] >= 0, self.inputs[blocks, offsets], 0)
        convolved = (inputs * spec.weight).sum(1)
        return output_gates * (convolved if spec.bias is None else convolved + spec.bias)


class _Sequences(NamedTuple):
    """Where each sequence of a pass is. Every field is [sequences]."""

    slots: Tensor  # padding has the spare one
    first_rows: Tensor
    starts: Tensor  # the position of its first row
    ends: Tensor
    saved: Tensor  # the position of its state before the pass
    confirmed: Tensor  # and after it


class ReferenceDeltaRule(DeltaRule):
    """Steps all the sequences together, as often as any of them could need. A state is [heads, key_dim, value_dim]."""

    def __call__(self, x: Tensor, batch: PagedBatch) -> Tensor:
        spec = self.spec
        gates, new_inputs = x.split([spec.output_width, spec.ring_width], dim=1)
        seqs = self._locate(batch)
        states = torch.where(seqs.starts[:, None] == 0, 0, self.states[seqs.slots])
        taps = torch.arange(1 - spec.taps, 1, device=x.device)
        spare_row = len(x)
        out = x.new_zeros((spare_row + 1, spec.value_heads, spec.value_dim))
        self.states[seqs.slots] = states
        for step in range(spec.max_unconfirmed + max(batch.query_bounds, default=0)):
            positions = seqs.saved + step
            inputs = self._inputs_at(positions[:, None] + taps, new_inputs, seqs)
            states, outputs = self._step(states, inputs)
            is_new = (positions >= seqs.starts) & (positions < seqs.ends)
            out[torch.where(is_new, seqs.first_rows + positions - seqs.starts, spare_row)] = outputs
            self._save(states, inputs, positions, seqs, batch)

        last = seqs.ends[:, None] + torch.arange(-spec.ring_length, 0, device=x.device)
        self.ring[seqs.slots[:, None], last % spec.ring_length] = self._ring_rows(last, new_inputs, seqs)
        self.saved_positions[seqs.slots] = seqs.confirmed
        return rms_norm(out[:spare_row], spec.norm).flatten(1) * functional.silu(gates)

    def _locate(self, batch: PagedBatch) -> _Sequences:
        lengths = batch.query_start.diff()
        first_rows = batch.query_start[:-1].clamp(max=len(batch.positions) - 1)
        slots = torch.where(lengths > 0, batch.slots[first_rows].clamp(max=self.num_states), self.num_states)
        starts = torch.where(slots < self.num_states, batch.positions[first_rows], 0)
        ends = torch.where(slots < self.num_states, starts + lengths, 0)
        saved = torch.where(starts == 0, 0, self.saved_positions[slots])
        confirmed = ends if batch.confirmed_lengths is None else batch.confirmed_lengths.minimum(ends)
        return _Sequences(slots, first_rows, starts, ends, saved, confirmed.maximum(saved))

    def _ring_rows(self, positions: Tensor, new_inputs: Tensor, seqs: _Sequences) -> Tensor:
        """[sequences, n] -> [sequences, n, ring_width]: the pass's own rows, and before its start the ring's."""
        offsets = positions - seqs.starts[:, None]
        new = new_inputs[(seqs.first_rows[:, None] + offsets).clamp(0, len(new_inputs) - 1)]
        return torch.where(
            offsets[..., None] >= 0, new, self.ring[seqs.slots[:, None], positions % self.spec.ring_length]
        )

    def _inputs_at(self, positions: Tensor, new_inputs: Tensor, seqs: _Sequences) -> Tensor:
        """As `_ring_rows`, with zeros before position 0."""
        return torch.where(positions[..., None] >= 0, self._ring_rows(positions, new_inputs, seqs), 0)

    def _step(self, states: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Takes one token of each sequence, from [sequences, taps, ring_width]. Returns the states and the outputs."""
        spec = self.spec
        key_width = spec.key_heads * spec.key_dim
        convolved = functional.silu((inputs[..., : spec.conv_channels] * spec.conv).sum(1))
        queries, keys, values = convolved.split([key_width, key_width, spec.output_width], dim=1)
        queries = self._for_each_value_head(queries) / math.sqrt(spec.key_dim)
        keys = self._for_each_value_head(keys)
        values = values.unflatten(1, (spec.value_heads, -1))
        b, a = inputs[:, -1, spec.conv_channels :].chunk(2, dim=1)

        decays = torch.exp(spec.decay_rates * functional.softplus(a + spec.decay_biases))
        states = states.view(-1, spec.value_heads, spec.key_dim, spec.value_dim) * decays[..., None, None]
        deltas = (values - (keys[..., None] * states).sum(2)) * b.sigmoid()[..., None]
        states = states + keys[..., None] * deltas[:, :, None]
        return states.flatten(1), (queries[..., None] * states).sum(2)

    def _for_each_value_head(self, heads: Tensor) -> Tensor:
        """[sequences, key_heads * key_dim] -> [sequences, value_heads, key_dim], each of length 1."""
        spec = self.spec
        heads = heads.unflatten(1, (spec.key_heads, -1))
        heads = heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + L2_NORM_EPS)
        group = spec.value_heads // spec.key_heads
        return heads.repeat(1, group, 1) if spec.tiles_key_heads else heads.repeat_interleave(group, dim=1)

    def _save(self, states: Tensor, inputs: Tensor, positions: Tensor, seqs: _Sequences, batch: PagedBatch) -> None:
        """Saves the states whose last token, at `positions`, is confirmed, and takes the snapshots that are due."""
        is_confirmed = positions < seqs.confirmed
        self.states[torch.where(is_confirmed, seqs.slots, self.num_states)] = states
        if batch.snapshot_table is None:
            return
        snapshots = batch.snapshot_table[seqs.slots, torch.where(is_confirmed, positions // BLOCK_SIZE, 0)]
        is_due = is_confirmed & (positions % BLOCK_SIZE == BLOCK_SIZE - 1) & (snapshots != NO_SNAPSHOT)
        snapshots = torch.where(is_due, snapshots, len(self.snapshot_states) - 1)
        self.snapshot_states[snapshots] = states
        self.snapshot_inputs[snapshots] = inputs[:, 1:, : self.spec.conv_channels]
