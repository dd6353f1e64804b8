"""What the benchmarks work out about a GGUF file: its size, its float32 baseline, and the time to a first token."""

import math
import os
import sys
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from surefoot import GenerationError, ModelError
from surefoot.bench.common.model_size import model_size
from surefoot.bench.growth import time_start
from surefoot.bench.peer_logprobs import Reply, dequantized_logprobs, llama_cpp_logprobs
from surefoot.bench.rounding import kl_divergence

VOCAB = 96
HIDDEN = 64
Q8_0 = gguf.GGMLQuantizationType.Q8_0
REPLIES = [Reply([5, 6, 7], [8, 9]), Reply([10], [11, 12, 13])]


def write_llama(path, is_tied=True, rope_scaling=None):
    """Writes a Q8_0 file, and returns the same model with its weights rounded alike."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=is_tied,
        initializer_range=0.3,
        dtype=torch.float16,
    )
    network = transformers.LlamaForCausalLM(config).float()
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_context_length(64)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(96)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(VOCAB)
    if rope_scaling:
        writer.add_rope_scaling_type(rope_scaling)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, parameter in network.named_parameters():
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if parameter.ndim == 1:
            writer.add_tensor(gguf_name, parameter.data.numpy())
            continue
        blocks = gguf.quantize(parameter.data.numpy(), Q8_0)
        parameter.data = torch.from_numpy(gguf.dequantize(blocks, Q8_0))
        if "q_proj" in name or "k_proj" in name:  # GGUF pairs each head's rows for RoPE
            blocks = blocks.reshape(-1, 2, config.head_dim // 2, blocks.shape[1]).swapaxes(1, 2).reshape(blocks.shape)
        writer.add_tensor(gguf_name, blocks, raw_dtype=Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return network


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_file_has_the_size_of_its_checkpoint_in_fewer_bytes(tmp_path, is_tied):
    path = tmp_path / "model.gguf"
    write_llama(path, is_tied).config.save_pretrained(tmp_path)
    original = model_size(str(tmp_path))
    norm_weights = 5 * HIDDEN
    assert model_size(str(path)) == original._replace(
        weight_bytes=path.stat().st_size,
        bytes_read_per_token=(original.num_weights - norm_weights) // 32 * 34 + 4 * norm_weights,
    )


@pytest.mark.parametrize("content", [None, b"", b"not a GGUF file", b"GGUF\x03\0\0\0"])
def test_an_unreadable_file_gets_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=r"model\.gguf.*; "):
        model_size(str(tmp_path / "model.gguf"))


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_baseline_is_the_rounded_model_before_each_token_of_the_replies(tmp_path, is_tied):
    network = write_llama(tmp_path / "model.gguf", is_tied)
    prefixes = [[5, 6, 7], [5, 6, 7, 8], [10], [10, 11], [10, 11, 12]]
    expected = torch.stack([network(torch.tensor([prefix])).logits[0, -1].log_softmax(0) for prefix in prefixes])
    torch.testing.assert_close(dequantized_logprobs(tmp_path / "model.gguf", REPLIES), expected, atol=1e-4, rtol=0)


def test_a_baseline_that_would_lose_its_rope_scaling_is_refused(tmp_path):
    write_llama(tmp_path / "model.gguf", rope_scaling=gguf.RopeScalingType.LINEAR)
    with pytest.raises(ModelError, match="ignores the RoPE scaling"):
        dequantized_logprobs(tmp_path / "model.gguf", REPLIES)


def test_the_divergence_is_from_the_baseline_and_normalizes_both():
    [divergence] = kl_divergence(torch.tensor([[0.25, 0.25]]).log(), torch.tensor([[0.1, 0.3]]).log())
    assert divergence == pytest.approx(0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75))


@pytest.mark.slow
@pytest.mark.skipif("SUREFOOT_LLAMA_CPP" not in os.environ, reason="needs build/bin/llama-server and 135M.gguf there")
def test_llama_cpps_logprobs_line_up_with_the_baseline():
    folder = Path(os.environ["SUREFOOT_LLAMA_CPP"])
    replies = [Reply([504, 3575, 282], [4649, 314, 7042]), Reply([10813], [242, 220, 30])]
    top = llama_cpp_logprobs(folder / "build/bin/llama-server", folder / "135M.gguf", replies)
    baseline = dequantized_logprobs(folder / "135M.gguf", replies).gather(1, top.token_ids)
    assert kl_divergence(baseline, top.logprobs).max() < 1e-3


@pytest.mark.slow
def test_a_start_has_the_memory_of_the_command_and_needs_a_token():
    usual = time_start([sys.executable, "-c", "print('a'); exit(1)"])
    assert 0 < usual.first_token_seconds <= usual.exit_seconds
    size = usual.peak_bytes + 20_000_000
    assert time_start([sys.executable, "-c", f"print(len(b'a' * {size}))"]).peak_bytes >= size
    with pytest.raises(GenerationError, match="status 1: no such model"):
        time_start([sys.executable, "-c", "exit('no such model')"])
