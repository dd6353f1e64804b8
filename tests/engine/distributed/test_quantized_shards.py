"""Tensor parallelism on models that are stored quantized."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from surefoot import LLM, OptionError
from surefoot.engine.distributed.shard import ShardConfig, ShardReader
from surefoot.engine.models.weights.opening import open_checkpoint
from surefoot.kernels.reference.ops import ReferenceKernels
from tests import ON_GPU
from tests.helpers import gguf_files
from tests.helpers.logits import target_logits
from tests.helpers.quantized_checkpoints import AWQ, pack_awq, save_quantized

TOKENS = torch.arange(30) * 7
needs_cpu_ranks = pytest.mark.skipif(ON_GPU, reason="needs a GPU for each rank")


@pytest.fixture(scope="module")
def awq(tmp_path_factory, tokenizer):
    """Its heads are 8 wide, so its four heads can be cut in two but not in four."""
    return save_quantized(tmp_path_factory.mktemp("awq"), tokenizer, AWQ, pack_awq, head_dim=8)[0]


def shard_reader(folder, rank, world_size):
    checkpoint = open_checkpoint(folder)
    config = ShardConfig(world_size, folder, checkpoint.architecture, "reference", False, torch.float32, None, 16)
    group = SimpleNamespace(rank=rank, world_size=world_size)
    return ShardReader(config, checkpoint.weights, ReferenceKernels(torch.device("cpu")), group)


@pytest.mark.parametrize(
    ("size", "shares"),
    [
        (14336, [7168, 7168]),
        (11008, [2816, 2816, 2816, 2560]),
        (1536, [384] * 4),  # blocks of 256 would give two ranks twice as much as the others
        (160, [80, 80]),
        (40, [32, 8]),
    ],
)
def test_an_mlp_is_cut_between_the_largest_blocks_that_leave_it_about_even(awq, size, shares):
    parts = [shard_reader(awq, rank, len(shares)).partition_units(size).indices for rank in range(len(shares))]
    assert [len(part) for part in parts] == shares
    assert torch.cat(parts).equal(torch.arange(size))


@pytest.mark.slow
@needs_cpu_ranks
def test_a_cut_that_no_format_can_take_is_refused(awq):
    with pytest.raises(OptionError, match=r"size=4 gives a rank 8 inputs of the quantized '\S+o_proj'.*; lower it$"):
        LLM(str(awq), tensor_parallel_size=4)


@pytest.mark.slow
@needs_cpu_ranks
def test_two_ranks_run_a_gguf_file_of_every_type_as_one_does(tmp_path, tokenizer):
    """Attention's output is cut inside its blocks of 256, and the MLP between them."""
    model = gguf_files.wide_model(len(tokenizer), intermediate_size=512)
    path = gguf_files.save(tmp_path / "model.gguf", model, tokenizer, gguf_files.PACKED_TYPES)
    with torch.no_grad():
        exact = model(TOKENS[None]).logits[0]
    one = target_logits(LLM(path, dtype="float32"), TOKENS, 30)
    with LLM(path, dtype="float32", tensor_parallel_size=2) as llm:
        two = target_logits(llm, TOKENS, 30)
        assert target_logits(llm, TOKENS, 7).equal(two)
    assert (two - exact).norm() < 1.2 * (one - exact).norm() + 1e-4 * exact.norm()  # both round their activations
    with LLM(path, dtype="float32", tensor_parallel_size=2, kernels="reference") as llm:
        assert_close(target_logits(llm, TOKENS, 30), exact, atol=1e-3, rtol=0)


def test_a_quantized_source_can_be_sent_to_another_rank(awq):
    """An adapter's base travels this way."""
    weights = open_checkpoint(awq).weights
    name = "model.layers.0.mlp.down_proj.weight"
    assert pickle.loads(pickle.dumps(weights)).load(name).dequantize().equal(weights.load(name).dequantize())
