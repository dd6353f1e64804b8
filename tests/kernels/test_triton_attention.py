"""Attention's work lists, and its results at contexts that are too long to prefill in the interpreter."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from surefoot.kernels.op_types import LinearOp, MixerOp
from surefoot.kernels.paging import blocks_for
from surefoot.kernels.reference.ops import ReferenceKernels
from surefoot.kernels.triton import attention
from surefoot.kernels.triton.launch import IS_INTERPRETED, handled_by
from surefoot.kernels.triton.ops import TritonKernels
from surefoot.kernels.types import AttentionSpec, Norm, PagedBatch
from surefoot.kernels.weights import LinearWeight

DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")
NO_WINDOW = 1 << 17


def graph_batch(seqs, bound=None, padding_seqs=2, padding_rows=3, device=DEVICE):
    """A batch as a CUDA graph has it. `seqs` has each sequence's cached tokens, and its tokens in this pass."""
    rows = [(slot, cached + offset) for slot, (cached, tokens) in enumerate(seqs) for offset in range(tokens)]
    slots, positions = torch.tensor(rows + [(len(seqs), 0)] * padding_rows, device=device).T.contiguous()
    lengths = [tokens for _, tokens in seqs] + [0] * padding_seqs
    context = max(map(sum, seqs))
    blocks = torch.randperm((len(seqs) + 1) * blocks_for(context), generator=torch.Generator().manual_seed(0))
    query_start = torch.tensor([0, *accumulate(lengths)], device=device)
    bounds = (bound or len(slots),) * len(lengths)
    return PagedBatch(positions, slots, query_start, blocks.view(len(seqs) + 1, -1).to(device), bounds, context)


def plan(seqs, bound=None, heads=32, kv_heads=8, window=NO_WINDOW, batch_invariant=False):
    """The batch, and each tiling's work list with its filled items."""
    spec = AttentionSpec(heads, kv_heads, 128, torch.empty(0), window)
    batch = graph_batch(seqs, bound)
    work_lists = TritonKernels(DEVICE, batch_invariant).attention(spec, 1, torch.bfloat16).plan(batch)
    for work in work_lists:
        assert work.num_items <= len(work.items)
        assert work.num_merges <= len(work.merges)
    return batch, [(work, work.items[: work.num_items].tolist()) for work in work_lists]


@pytest.mark.parametrize(("beside", "bound"), [([], 1), ([(300, 5)], 17), ([(0, 449)], None)])
def test_one_long_sequence_among_short_ones_is_spread_over_many_programs(beside, bound):
    _, [(_, items), *_] = plan([(32_000, 1), *[(300, 1)] * 63, *beside], bound)
    items_by_slot = Counter(slot for _, _, slot, *_ in items)
    assert items_by_slot.pop(0) >= 40
    assert set(items_by_slot.values()) == {1}
    assert max(keys_end - keys_start for _, _, _, keys_start, keys_end, *_ in items) <= 1024


def test_a_mixed_step_lists_only_tiles_with_work_and_short_sequences_keep_small_tiles():
    _, [(short, short_items), (prefill, prefill_items)] = plan([(0, 449), *[(100, 1)] * 63])
    assert (short.tiling.rows, len(short_items)) == (32, 63)
    assert (prefill.tiling.rows, prefill.tiling.keys, len(prefill_items)) == (128, 64, 15)


def test_nothing_is_split_under_batch_invariance():
    _, [(work, items)] = plan([(32_000, 1), (5, 2)], batch_invariant=True)
    assert (len(items), len(work.merges)) == (2, 0)


@pytest.mark.parametrize("seed", range(8))
def test_each_row_gets_each_of_its_keys_once_and_partial_results_stay_in_their_buffer(seed):
    rng = random.Random(seed)
    group, kv_heads = rng.choice([(1, 32), (4, 8), (5, 8), (7, 1), (48, 1)])
    window = rng.choice([NO_WINDOW, NO_WINDOW, 4096, 100])
    lengths = rng.choices([0, 1, 1, 2, 5, 17, 32, 33, 150], k=rng.choice([2, 5, 12]))
    seqs = [(rng.choice([0, 70, 900, 9000, 60_000]), tokens) for tokens in [*lengths, 1]]
    check_plan(seqs, group, kv_heads, window)


@pytest.mark.slow
def test_a_plan_for_more_sequences_than_the_kernel_has_lanes():
    check_plan([(50_000 if seq_idx % 64 == 3 else seq_idx, 1 + seq_idx % 3) for seq_idx in range(140)], 4, 8, NO_WINDOW)


def check_plan(seqs, group, kv_heads, window):
    batch, work_lists = plan(seqs, heads=group * kv_heads, kv_heads=kv_heads, window=window)
    positions, slots = batch.positions.tolist(), batch.slots.tolist()
    spans = defaultdict(list)
    for work, items in work_lists:
        written = defaultdict(set)
        for first_row, end_row, slot, keys_start, keys_end, splits, partial_base in items:
            assert 0 < end_row - first_row <= work.tiling.rows
            for row in range(first_row, end_row):
                token = row // group
                assert slot == slots[token]
                if keys_start < keys_end:
                    spans[row].append((keys_start, keys_end))
                if splits > 1:
                    written[token].add(partial_base + token * splits)
        merges = work.merges[: work.num_merges].tolist()
        assert written == {token: set(range(first, first + count)) for token, first, count in merges}
        partials = [partial for token_partials in written.values() for partial in token_partials]
        assert sorted(partials) == list(range(len(partials)))
        assert len(partials) <= len(work.partial_outputs)
    assert sorted(spans) == list(range(batch.query_start[-1] * group))
    for row, row_spans in spans.items():
        position = positions[row // group]
        row_spans.sort()
        assert row_spans[0][0] <= max(0, position - window + 1)
        assert row_spans[-1][1] > position
        assert all(before[1] == after[0] for before, after in pairwise(row_spans))


def prefilled(kernels, seqs, window, bound=None, sinks=None):
    """A layer whose cache has random keys and values, and its arguments for one pass."""
    batch = graph_batch(seqs, bound, device=kernels.device)
    generator = torch.Generator().manual_seed(0)
    angles = torch.rand(batch.context_bound, 8, generator=generator).to(kernels.device) * 6
    spec = AttentionSpec(3, 1, 16, torch.cat([angles.cos(), angles.sin()], 1), window)
    if sinks is not None:
        spec = replace(spec, sinks=torch.tensor(sinks, device=kernels.device))
    layer = kernels.attention(spec, batch.block_table.numel(), torch.float16)
    for cache in (layer._keys, layer._values):  # with one KV head, both backends have the same layout
        cache.copy_(2 * torch.randn(cache.numel(), generator=generator).view(cache.shape))
    qkv = torch.randn(len(batch.positions), 5 * 16, generator=generator).to(kernels.device)
    return layer, qkv, batch


def attend(*arguments):
    layer, qkv, batch = prefilled(*arguments)
    return layer(qkv, batch)[: batch.query_start[-1]].float().cpu()


@pytest.mark.parametrize(
    ("seqs", "bound", "window"),
    [
        pytest.param([(2300, 1), (5, 1)], 1, NO_WINDOW, id="more splits than a merge reads at once"),
        pytest.param([(380, 12), (0, 0), (130, 2)], 17, NO_WINDOW, id="drafts in two tiles"),
        pytest.param([(900, 9), (40, 1)], 17, 130, id="a window"),
        pytest.param([(3, 1), (1100, 45), (300, 2)], None, NO_WINDOW, id="split prefill tiles"),
        pytest.param([(700, 45)], None, 300, id="prefill tiles between a window's edge and the diagonal"),
    ],
)
def test_long_contexts_match_the_reference(seqs, bound, window):
    expected = attend(ReferenceKernels(torch.device("cpu")), seqs, window, bound)
    assert_close(attend(TritonKernels(DEVICE, False), seqs, window, bound), expected, atol=6e-3, rtol=3e-3)


def test_a_sink_counts_once_in_a_row_whose_keys_are_split():
    arguments = [(300, 1), (5, 1)], NO_WINDOW, 1, [9.0, 12.0, -200.0]  # the first two take much of their softmax
    expected = attend(ReferenceKernels(torch.device("cpu")), *arguments)
    assert_close(attend(TritonKernels(DEVICE, False), *arguments), expected, atol=6e-3, rtol=3e-3)


def test_a_program_takes_several_items_when_the_grid_is_capped(monkeypatch):
    seqs = [(300, 2), (9, 1), (140, 1)]
    expected = attend(TritonKernels(DEVICE, False), seqs, NO_WINDOW)
    monkeypatch.setattr(attention, "_MAX_PROGRAMS", 2)
    monkeypatch.setattr("surefoot.kernels.triton.attention_merge._MAX_PROGRAMS", 1)
    assert attend(TritonKernels(DEVICE, False), seqs, NO_WINDOW).equal(expected)


@pytest.mark.parametrize("window", [NO_WINDOW, 150])
def test_an_invariant_row_has_the_same_bits_in_a_prefill_chunk_and_alone(window):
    """The chunk crosses a boundary between key tiles, so a tile that is masked for the chunk is not for the row."""
    layer, qkv, batch = prefilled(TritonKernels(DEVICE, True), [(5, 2), (300, 35)], window)
    in_chunk = layer(qkv, batch)
    for row in (slice(20, 21), slice(22, 23)):
        alone = PagedBatch.of(batch.block_table, batch.slots[row], batch.positions[row], [1], batch.context_bound)
        assert layer(qkv[row], alone).equal(in_chunk[row])


@pytest.mark.parametrize(
    ("bound", "batch_invariant", "plans", "per_layer"),
    [(1, False, 1, 10), (17, False, 1, 10), (99, False, 2, 12), (99, True, 1, 9)],
)
def test_a_pass_is_planned_once_and_adds_each_residual_in_a_norm(bound, batch_invariant, plans, per_layer):
    meta = torch.device("meta")
    kernels = TritonKernels(meta, batch_invariant)
    norm = Norm(torch.empty(64, device=meta), 1e-5)
    spec = AttentionSpec(2, 1, 32, torch.empty(128, 32, device=meta), 128)
    square, tall = (LinearWeight(torch.empty(outputs, 64, dtype=torch.bfloat16)) for outputs in (64, 128))
    layer = [
        LinearOp(kernels.linear(tall), norm),
        MixerOp(kernels.attention(spec, 8, torch.bfloat16)),
        LinearOp(kernels.linear(square), adds_residual=True),
        LinearOp(kernels.linear(square, square), norm),
        LinearOp(kernels.linear(square), adds_residual=True),
    ]
    batch = graph_batch([(0, bound)], bound, device=meta)
    x = torch.empty(len(batch.positions), 64, device=meta)
    launches = []
    with handled_by(launches.append):
        kernels.op_list(layer * 3)(x, x, batch, 0, 15)
    counts = Counter(launch.kernel.__name__ for launch in launches)
    assert counts.pop("attention_plan_kernel") == plans
    library_gemms = 0 if batch_invariant else 4
    assert counts.total() == 3 * (per_layer - library_gemms)
    norms = [launch for launch in launches if launch.kernel.__name__ == "rms_norm_kernel"]
    assert [launch.arguments[norms[0].kernel.arg_names.index("adds_residual")] for launch in norms] == [0] + [1] * 5
