"""Checks a backend's short convolution and delta rule against the reference backend, which runs on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.layer_checks import REFERENCE, assert_near
from surefoot.engine.selfcheck.passes import Passes, in_one_pass, random_rows, run_passes
from surefoot.engine.selfcheck.random_inputs import copy_to
from surefoot.kernels.base import Kernels
from surefoot.kernels.paging import BLOCK_SIZE, NO_SNAPSHOT
from surefoot.kernels.recurrent import DeltaRuleSpec, ShortConvSpec
from surefoot.kernels.types import Norm, PagedBatch

_NUM_STATES = 2
_PAD_SLOT = _NUM_STATES + 1
_MAX_UNCONFIRMED = 4
_TAPS = 4


class _DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiles_key_heads: bool = False


class _Entry(NamedTuple):
    """One sequence's share of a pass."""

    slot: int
    start: int
    end: int
    confirmed: int | None = None  # either all the entries of a pass have this, or none has
    rejected: int = 0  # draft tokens that follow `end`, and that the next pass replaces


# Slot 0's first block ends in a draft, so its snapshot is taken a pass later, from the ring. Slot 1 starts with nothing
# confirmed, and later replays the most tokens that it may.
_DRAFTING_PASSES = (
    (_Entry(0, 0, 13, confirmed=13), _Entry(1, 0, 1, confirmed=0, rejected=2)),
    (_Entry(1, 1, 4, confirmed=0), _Entry(0, 13, 17, confirmed=14, rejected=1)),
    (_Entry(0, 17, 18, confirmed=18, rejected=2), _Entry(1, 4, 5, confirmed=99)),
    (_Entry(0, 18, 19),),
)
_SEQ_LENGTHS = (19, 5)  # of those two slots


def _check_short_conv(kernels: Kernels, is_invariant: bool, taps: int, channels: int, is_plain: bool) -> None:
    """Unless it `is_plain`, the layer has a bias, and its blocks are freed behind it."""
    tensors = torch.randn(taps, channels), None if is_plain else torch.randn(channels)
    passes = [[15, 1], [1, 0], [3, 1], [1, 2]]
    inputs = random_rows(passes, 3 * channels)

    def run(backend: Kernels, passes: Passes) -> Tensor:
        weight, bias = copy_to(tensors, backend.device)
        make_mixer = partial(backend.short_conv, ShortConvSpec(weight, bias, uses_window_table=not is_plain))
        return run_passes(backend, make_mixer, passes, inputs, as_graph=True, freed_behind=None if is_plain else taps)

    actual = run(kernels, passes)
    assert_near(actual, run(REFERENCE, passes), torch.float32)
    if is_invariant:
        expect(run(kernels, in_one_pass(passes)).equal(actual), "the same bits however the tokens were batched")


def _random_delta_spec(shape: _DeltaShape, device: torch.device) -> DeltaRuleSpec:
    """The same spec on every device."""
    generator = torch.Generator().manual_seed(0)

    def uniform(*size: int) -> Tensor:
        return torch.rand(size, generator=generator).to(device)

    return DeltaRuleSpec(
        **shape._asdict(),
        conv=2 * uniform(_TAPS, 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim) - 1,
        decay_rates=-uniform(shape.value_heads) / 2,
        decay_biases=uniform(shape.value_heads) - 2,
        norm=Norm(uniform(shape.value_dim) + 0.5, 1e-3),
        max_unconfirmed=_MAX_UNCONFIRMED,
    )


class _DeltaRunner:
    """Runs passes through one delta rule. Slot 0 takes snapshot 1 at the end of its first block."""

    def __init__(self, kernels: Kernels, shape: _DeltaShape) -> None:
        self._kernels = kernels
        self.layer = kernels.delta_rule(_random_delta_spec(shape, kernels.device), _NUM_STATES, num_snapshots=2)
        self._snapshot_table = torch.full((_PAD_SLOT + 1, 2), NO_SNAPSHOT, device=kernels.device)
        self._snapshot_table[0, 0] = 1

    def run(self, passes: Sequence[Sequence[_Entry]], inputs: Sequence[Tensor]) -> Tensor:
        """Returns the outputs of the tokens that were not rejected, slot after slot. `inputs` has each slot's."""
        outputs: list[list[Tensor]] = [[] for _ in inputs]
        for entries in passes:
            chunks = [inputs[entry.slot][entry.start : entry.end] for entry in entries]
            for entry, output in zip(entries, self._run_pass(entries, chunks), strict=False):
                outputs[entry.slot].append(output[: entry.end - entry.start])
        return torch.cat([output for of_slot in outputs for output in of_slot])

    def _run_pass(self, entries: Sequence[_Entry], chunks: Sequence[Tensor]) -> Sequence[Tensor]:
        """A backend that supports padding also gets a sequence without a state, one without rows, and a spare row."""
        width = chunks[0].shape[1]
        rows = [torch.cat([x, torch.randn(entry.rejected, width)]) for entry, x in zip(entries, chunks, strict=True)]
        num_spare = int(self._kernels.supports_padding)
        if self._kernels.supports_padding:
            entries = [*entries, _Entry(_PAD_SLOT, 0, 2, confirmed=2), _Entry(0, 0, 0, confirmed=0)]
            rows += [torch.randn(2, width), torch.empty(0, width)]
        lengths = [len(x) for x in rows]
        tokens = [(entry.slot, entry.start + i) for entry, x in zip(entries, rows, strict=True) for i in range(len(x))]

        as_tensor = partial(torch.tensor, device=self._kernels.device)
        slots, positions = as_tensor(tokens + [(_PAD_SLOT, 0)] * num_spare).T.contiguous()
        table = self._snapshot_table
        bounds = [length + num_spare for length in lengths]
        batch = PagedBatch(positions, slots, as_tensor([0, *accumulate(lengths)]), table, bounds, 2 * BLOCK_SIZE)
        if entries[0].confirmed is not None:
            confirmed = as_tensor([entry.confirmed for entry in entries])
            batch = replace(batch, confirmed_lengths=confirmed, snapshot_table=table)
        out = self.layer(torch.cat([*rows, torch.randn(num_spare, width)]).to(self._kernels.device), batch).cpu()
        expect(out.isfinite().all(), "finite outputs, for padding too")
        return list(out.split([*lengths, num_spare]))


def _check_delta_rule(kernels: Kernels, is_invariant: bool, shape: _DeltaShape) -> None:
    """Runs rejected drafts, and a sequence that goes on from a snapshot. The reference runs each sequence at once."""
    runner = _DeltaRunner(kernels, shape)
    spec = runner.layer.spec
    inputs = [torch.randn(length, spec.output_width + spec.ring_width) for length in _SEQ_LENGTHS]
    at_once = [[_Entry(slot, 0, length, confirmed=length) for slot, length in enumerate(_SEQ_LENGTHS)]]
    expected = _DeltaRunner(REFERENCE, shape).run(at_once, inputs)
    tail = slice(BLOCK_SIZE, _SEQ_LENGTHS[0])

    def resume_in_other_slot() -> Tensor:
        slots, snapshots, positions = torch.tensor([[1], [1], [tail.start]], device=kernels.device)
        runner.layer.restore(slots, snapshots, positions)
        return runner.run([[_Entry(1, tail.start, tail.stop)]], inputs[::-1])

    drafted = runner.run(_DRAFTING_PASSES, inputs)
    assert_near(drafted, expected, torch.float32)
    assert_near(resume_in_other_slot(), expected[tail], torch.float32)
    if is_invariant:  # in slots that have been used, and with a snapshot from the middle of a pass
        runner.layer.snapshot_states.zero_()
        runner.layer.snapshot_inputs.zero_()
        expect(runner.run(at_once, inputs).equal(drafted), "the same bits however the tokens were batched")
        expect(resume_in_other_slot().equal(drafted[tail]), "the same bits after a snapshot")


def recurrent_checks(kernels: Kernels, is_invariant: bool) -> Iterator[Check]:
    """With `is_invariant`, the checks also require a row to have the same bits in any batch."""
    check_conv = partial(_check_short_conv, kernels, is_invariant)
    yield Check("short convolution, plain", partial(check_conv, taps=4, channels=5, is_plain=True))
    yield Check("short convolution, a bias and freed blocks", partial(check_conv, taps=3, channels=130, is_plain=False))

    shapes = {
        "odd sizes": _DeltaShape(1, 2, 70, 19),
        "neighbours share a key head": _DeltaShape(2, 4, 4, 4),
        "tiled key heads": _DeltaShape(2, 4, 4, 4, tiles_key_heads=True),
    }
    if not kernels.is_interpreted:
        shapes["heads of 128"] = _DeltaShape(2, 6, 128, 128)
    for name, shape in shapes.items():
        yield Check(f"delta rule, {name}", partial(_check_delta_rule, kernels, is_invariant, shape))
