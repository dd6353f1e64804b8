"""The grouped product of experts: its tiles, what it reads, its builds and its fallback."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from surefoot.engine.selfcheck.expert_checks import ExpertsCase
from surefoot.kernels.experts import Routing
from surefoot.kernels.reference.experts import LoopedExperts
from surefoot.kernels.runtime.memory import lazy_zeros
from surefoot.kernels.select import pick_device
from surefoot.kernels.triton.expert_gemm import ExpertStack
from surefoot.kernels.triton.expert_tiles import ExpertTiles, list_tiles
from surefoot.kernels.triton.experts import TritonExperts
from surefoot.kernels.triton.launch import build_key, handled_by
from surefoot.kernels.triton.ops import TritonKernels
from surefoot.kernels.weights import LinearWeight

DEVICE = pick_device("auto")


@pytest.mark.parametrize(("rows", "num_experts", "top_k", "tile_rows"), [(1, 256, 8, 16), (270, 6, 2, 64)])
def test_each_held_pair_is_in_one_tile_and_an_unused_expert_has_none(rows, num_experts, top_k, tile_rows):
    ids = torch.rand(rows, num_experts, generator=torch.Generator().manual_seed(0)).argsort(1)[:, : top_k + 1]
    stack_indices = torch.tensor([expert // 2 if expert % 2 else -1 for expert in range(num_experts)]).int()
    tiles = list_tiles(ids.contiguous().to(DEVICE), top_k, stack_indices.to(DEVICE), num_experts // 2, tile_rows)
    filled = [tile for tile in zip(*(part.tolist() for part in tiles[:3]), strict=True) if tile[1]]
    listed = [(expert, pair) for expert, size, pairs in filled for pair in pairs[:size]]
    by_pair = stack_indices[ids[:, :top_k]].flatten()
    assert listed == sorted((expert, pair) for pair, expert in enumerate(by_pair.tolist()) if expert >= 0)
    assert len(filled) == (by_pair[by_pair >= 0].bincount() / tile_rows).ceil().sum()
    assert len(tiles.sizes) <= rows * top_k


def test_an_expert_past_32_bit_offsets_is_read():
    weight = LinearWeight(torch.randn(64, 32).half())
    stack = ExpertStack(weight, 1, DEVICE)
    last = 2**31 // weight.matrix.numel()
    stack._weights = lazy_zeros((last + 1, 64, 32), torch.float16, DEVICE)
    stack.put(last, weight)
    lists = (torch.tensor(values, dtype=torch.int32, device=DEVICE) for values in ([last], [1], [[0] * 16]))
    x = torch.randn(1, 32).half()
    out = stack.multiply(x.to(DEVICE), ExpertTiles(*lists, num_pairs=1), pairs_per_row=1)
    assert_close(out.cpu(), x.float() @ weight.matrix.float().T, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("batch_invariant", "num_gemm_builds"), [(False, 2), (True, 1)])
def test_the_smallest_and_the_largest_pass_meet_every_build(batch_invariant, num_gemm_builds):
    case = ExpertsCase(Routing(16, 2), torch.bfloat16, hidden_size=32, size=16)
    layer = TritonKernels(DEVICE, batch_invariant).experts(case.random_spec(DEVICE))

    def builds(*row_counts):
        keys = set()
        with handled_by(lambda launch: keys.add(build_key(launch))):
            for rows in row_counts:
                layer(torch.empty(rows, 32, device=DEVICE))
        return keys

    assert builds(2, 8, 16, 17, 128, 129, 300) <= builds(1, 1000)
    assert sum(name == "expert_gemm_kernel" for name, *_ in builds(1, 1000)) == num_gemm_builds


@pytest.mark.parametrize(
    ("odd_expert", "held", "expected"),
    [(3, range(4), TritonExperts), (1, range(4), LoopedExperts), (None, [3], LoopedExperts)],
    ids=["the shared expert differs", "a routed expert differs", "only the shared expert is held"],
)
def test_experts_that_cannot_be_stacked_run_one_by_one(odd_expert, held, expected):
    case = ExpertsCase(Routing(3, 1, has_shared_expert=True), held=held)
    spec = case.random_spec(DEVICE)
    odd = case._replace(formats=("q8_0",) * 3, shared_format="q8_0").random_spec(DEVICE)
    mixed = replace(spec, read_expert=lambda expert: (odd if expert == odd_expert else spec).read_expert(expert))
    assert type(TritonKernels(DEVICE, False).experts(mixed)) is expected
