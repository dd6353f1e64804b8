"""GGUF's block types against the gguf package's own, and whole models against transformers."""

from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from surefoot import LLM, ModelError, OptionError, SamplingParams
from surefoot.engine.config import EngineConfig
from surefoot.engine.models.gguf import blocks
from surefoot.engine.models.weights.opening import open_checkpoint
from surefoot.engine.startup import model_loader
from surefoot.kernels.quantization import QuantizedMatrix
from surefoot.kernels.select import select_kernels
from tests.helpers import gguf_files, internals, tiny
from tests.helpers.logits import target_logits

TOKENS = torch.randint(256, (40,), generator=torch.Generator().manual_seed(0))


def assert_same_logits(path, model):
    llm = LLM(path, dtype="float32", kernels="reference", device="cpu", speculative_config="off", num_kv_blocks=16)
    with torch.no_grad():
        expected = model(TOKENS[None]).logits[0]
    torch.testing.assert_close(target_logits(llm, TOKENS, 17), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", gguf_files.PACKED_TYPES, ids=lambda kind: kind.name)
def test_any_bytes_unpack_to_the_makers_values_bit_for_bit(kind, monkeypatch):
    monkeypatch.setattr(blocks, "_CHUNK_WEIGHTS", 7 * 256)  # which divides neither a row nor the matrix
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rows = np.random.default_rng(0).integers(0, 256, (100, 768 // block_size * block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(rows, kind))
    matrix = blocks.unpack_matrix(blocks.BLOCK_TYPES[kind], rows, torch.float16)
    values = matrix.dequantize()
    assert values.isnan().equal(expected.isnan())
    assert values.nan_to_num().view(torch.int32).equal(expected.nan_to_num().view(torch.int32))
    assert matrix.integers.min() == matrix.spec.min_integer
    assert matrix.integers.max() == matrix.spec.min_integer + 2**matrix.spec.bits - 1


def test_every_type_stays_packed_and_gives_the_dequantized_models_logits(packed):
    path, model = packed
    weights = open_checkpoint(path).weights
    matrices = [weights.load(name) for name, weight in model.named_parameters() if weight.dim() == 2]
    assert all(isinstance(matrix, QuantizedMatrix) for matrix in matrices)
    assert len({matrix.spec for matrix in matrices}) == len(gguf_files.PACKED_TYPES)
    assert_same_logits(path, model)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
YARN_SETTINGS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {"expert_count": 0}),
        ("llama", {"rope_parameters": LINEAR}, {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}),
        ("llama", {"rope_parameters": LINEAR}, {"rope.scale_linear": 2.0}),
        ("llama", {}, {"rope.scaling.type": "none", "rope.scaling.factor": 2.0}),
        ("mistral", {"sliding_window": 9, "head_dim": 16}, {"attention.sliding_window": 9}),
        ("qwen2", {"rope_parameters": YARN}, YARN_SETTINGS | {"use_parallel_residual": True}),
        (
            "qwen3",
            {"head_dim": 20, "rope_parameters": YARN | {"beta_fast": 4.0}},
            YARN_SETTINGS | {"rope.scaling.yarn_attn_factor": 0.878, "rope.scaling.yarn_beta_fast": 4.0},
        ),
    ],
)
def test_families_and_settings(tmp_path, tokenizer, family, config, settings):
    model = tiny.random_model(len(tokenizer), family, **config)
    metadata = {f"{family.replace('mistral', 'llama')}.{key}": value for key, value in settings.items()}
    types = Type.F32, Type.F16, Type.BF16
    assert_same_logits(gguf_files.save(tmp_path / "a.gguf", model, tokenizer, types, metadata), model)


def test_llama3s_scaling_comes_from_a_tensor(tmp_path, tokenizer):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    model = tiny.random_model(len(tokenizer), rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **scaling})
    divisors = 500 ** -(torch.arange(6) / 6) / model.model.rotary_emb.inv_freq
    assert divisors.max() > 7
    tensors = {"rope_freqs.weight": gguf_files.vector(divisors)}
    assert_same_logits(gguf_files.save(tmp_path / "a.gguf", model, tokenizer, tensors=tensors), model)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_fused_projections(tmp_path, tokenizer, family):
    model = gguf_files.wide_model(len(tokenizer), family, attention_bias=True, num_hidden_layers=1)
    tensors = gguf_files.model_tensors(model, [Type.Q4_K])
    for suffix in ("weight", "bias"):
        parts = [tensors.pop(f"blk.0.attn_{part}.{suffix}") for part in "qkv"]
        tensors[f"blk.0.attn_qkv.{suffix}"] = np.concatenate([rows for rows, _ in parts]), parts[0][1]
    metadata = gguf_files.model_metadata(model.config) | gguf_files.tokenizer_metadata(tokenizer)
    assert_same_logits(gguf_files.write(tmp_path / "a.gguf", metadata, tensors, family), model)


def test_other_types_are_expanded_with_one_warning_that_gives_the_memory(tmp_path, tokenizer, caplog):
    model = gguf_files.wide_model(len(tokenizer), num_hidden_layers=1)
    types = Type.Q4_K, Type.IQ2_XXS, Type.IQ3_S, Type.TQ2_0
    assert_same_logits(gguf_files.save(tmp_path / "a.gguf", model, tokenizer, types), model)
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    expanded_bytes = 4 * sum(weight.numel() for index, weight in enumerate(matrices) if index % 4)
    [warning] = caplog.messages
    assert "IQ2_XXS, IQ3_S, TQ2_0" in warning
    assert f"to {expanded_bytes / 1e6:.1f} MB of float32" in warning


def test_the_dtype_is_the_files_own_or_else_float16(packed, tmp_path, tokenizer):
    assert internals.target_model(LLM(packed[0])).dtype == torch.float16
    for kind, dtype in {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}.items():
        path = gguf_files.save(tmp_path / f"{kind.name}.gguf", tiny.random_model(len(tokenizer)), tokenizer, [kind])
        assert open_checkpoint(path).stored_dtype == dtype


def test_int8_rounds_a_file_of_floats_and_refuses_a_quantized_one(packed, save, target):
    from_file, from_folder = (target_logits(LLM(name, quantization="int8"), TOKENS, 40) for name in (save(), target))
    assert from_file.equal(from_folder)
    with pytest.raises(OptionError, match=r"quantized already.*remove quantization$"):
        LLM(packed[0], quantization="int8")
    with pytest.raises(OptionError, match="remove quantization from speculative_config"):
        LLM(target, speculative_config=tiny.drafting(packed[0], quantization="int8"))


def test_packed_weights_count_at_their_own_size_whatever_the_dtype(packed, tmp_path, tokenizer, monkeypatch):
    path, model = packed
    file_bytes = Path(path).stat().st_size
    monkeypatch.setattr(model_loader, "free_bytes", lambda _: 1.05 * file_bytes)  # K-quants grow a little
    LLM(path, dtype="float32")
    monkeypatch.setattr(model_loader, "free_bytes", lambda _: file_bytes)
    with pytest.raises(ModelError, match="is free"):
        LLM(path)

    dense = open_checkpoint(tiny.save(tmp_path, model, tokenizer))
    dense_bytes = 4 * model.num_parameters()
    config = EngineConfig(speculative_config=tiny.drafting(path))
    loader = model_loader.ModelLoader(
        select_kernels(torch.device("cpu"), "reference", False), config, len(tokenizer), 256
    )
    assert loader.drafter_size_ratio(open_checkpoint(path), dense) == pytest.approx(file_bytes / dense_bytes, rel=0.03)


@pytest.mark.skipif(not psutil.LINUX, reason="lists the process's mappings")
def test_the_file_does_not_stay_mapped(packed, save):
    paths = packed[0], save()
    engines = [LLM(path) for path in paths]
    assert not {mapping.path for mapping in psutil.Process().memory_maps()} & set(paths), engines


def test_q2_k_is_counted_at_its_size_in_memory(tmp_path, tokenizer):
    path = gguf_files.save(tmp_path / "a.gguf", gguf_files.wide_model(len(tokenizer)), tokenizer, [Type.Q2_K])
    stored_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors if tensor.tensor_type == Type.Q2_K)
    assert open_checkpoint(path).weights.packed_nbytes == stored_bytes * 100 / 84 > 0


def test_a_files_suppressed_tokens_are_never_written(save):
    params = SamplingParams(logit_bias={70: 100}, max_tokens=3)
    assert tiny.reply_of(LLM(save()).generate("hi", params)).token_ids == [70] * 3
    path = save(metadata={"tokenizer.ggml.suppress_tokens": [70]})
    assert 70 not in tiny.reply_of(LLM(path).generate("hi", params)).token_ids
