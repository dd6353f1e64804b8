"""A file of each newer architecture against transformers, and what such files are refused for."""

import functools

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from surefoot import LLM, ModelError
from surefoot.bench.common.model_size import model_size
from surefoot.engine.models.gguf.header import StoredTensor
from surefoot.engine.models.weights.opening import open_checkpoint, open_weights
from surefoot.kernels.quantization import QuantizedMatrix
from tests.engine.models.gguf import family_files
from tests.engine.models.gguf.family_files import TOLERANCE, fuse, logit_error, model_tensors
from tests.helpers import gguf_files


@pytest.fixture(scope="module")
def models(tokenizer):
    """Gives a family's model by name. Tests share it, so they must not change it."""
    return functools.cache(lambda name: family_files.random_model(len(tokenizer), name))


@pytest.fixture
def write(tmp_path, tokenizer):
    return lambda model, name="a.gguf", **changes: family_files.save(tmp_path / name, model, tokenizer, **changes)


@pytest.mark.parametrize("name", family_files.CONFIGS)
def test_logits_match_transformers(models, write, name):
    assert logit_error(write(models(name)), models(name)) < TOLERANCE


@pytest.mark.parametrize("architecture", ["qwen3vl", "qwen3vlmoe"])
def test_the_text_part_of_qwen3_vl(models, write, tokenizer, architecture):
    if architecture == "qwen3vl":
        model = gguf_files.wide_model(len(tokenizer), "qwen3", num_hidden_layers=1)
    else:
        model = models("Qwen3-MoE")
    settings = {"n_deepstack_layers": 3, "rope.dimension_sections": [2, 2, 2, 0]}
    assert logit_error(write(model, settings=settings, architecture=architecture), model) < TOLERANCE


@pytest.mark.parametrize("name", ["Mixtral", "Qwen3.5-MoE", "Gemma 4, MoE", "gpt-oss"])
def test_fused_tensors(models, write, name):
    tensors = model_tensors(models(name))
    fuse(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    fuse(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    fuse(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    fuse(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", dim=1)
    tensors |= {name: values.flatten() for name, values in tensors.items() if "ffn_gate_inp_shexp" in name}
    assert logit_error(write(models(name), tensors=tensors), models(name)) < TOLERANCE


def test_older_files_of_mixtral_store_each_expert(models, write):
    tensors = model_tensors(models("Mixtral"))
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{expert}"): matrix for expert, matrix in enumerate(tensors.pop(name))}
    assert logit_error(write(models("Mixtral"), tensors=tensors), models("Mixtral")) < TOLERANCE


def test_older_files_of_qwen3_5_give_an_interval(models, write):
    settings = {"attention.recurrent_layers": None, "full_attention_interval": 2}
    checkpoint = open_checkpoint(write(models("Qwen3.5"), settings=settings))
    assert checkpoint.architecture.attention_layers == {1}


def test_mxfp4_experts_stay_packed_and_are_mapped_one_at_a_time(write, tokenizer, tmp_path, monkeypatch):
    model = family_files.random_model(len(tokenizer), "gpt-oss")
    rng = np.random.default_rng(0)
    packed = {}
    for index, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        gate_up = experts.gate_up_proj.data
        for kind, weight in {
            "gate": gate_up[..., ::2],
            "up": gate_up[..., 1::2],
            "down": experts.down_proj.data,
        }.items():
            _, inputs, outputs = weight.shape
            blocks = np.stack([gguf_files.random_blocks(rng, Type.MXFP4, outputs, inputs) for _ in weight])
            weight.copy_(torch.from_numpy(gguf.dequantize(blocks, Type.MXFP4)).mT)
            packed[f"blk.{index}.ffn_{kind}_exps.weight"] = blocks, Type.MXFP4
    path = write(model, tensors=model_tensors(model) | packed)
    mapped_shapes = []
    map_rows = StoredTensor.map_rows
    monkeypatch.setattr(StoredTensor, "map_rows", lambda self: mapped_shapes.append(self.shape) or map_rows(self))
    assert logit_error(path, model) < TOLERANCE
    assert max(map(len, mapped_shapes)) == 2

    weights = open_weights(tmp_path / "a.gguf")  # as the other tensor-parallel ranks do
    assert isinstance(weights.load("model.layers.1.mlp.experts.3.gate_proj.weight"), QuantizedMatrix)
    assert weights.dtype == torch.bfloat16


def test_mtp_layers_are_skipped_and_take_no_memory(models, write):
    model = models("Qwen3.5-MoE")
    tensors = model_tensors(model)
    mtp = {name.replace("blk.1.", "blk.3."): values for name, values in tensors.items() if name.startswith("blk.1.")}
    mtp["blk.3.nextn.eh_proj.weight"] = torch.ones(48, 96)
    settings = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
    path = write(model, settings=settings, tensors=tensors | mtp)
    assert logit_error(path, model) < TOLERANCE
    stripped = write(model, "stripped.gguf", settings=settings)
    assert open_checkpoint(path).weights.nbytes == open_checkpoint(stripped).weights.nbytes
    assert model_size(path).bytes_read_per_token == model_size(stripped).bytes_read_per_token

    only_mtp = mtp | {"token_embd.weight": tensors["token_embd.weight"]}
    with pytest.raises(ModelError, match="holds only MTP layers"):
        LLM(write(model, "mtp.gguf", settings=settings, tensors=only_mtp))


def test_gemma_4_lists_only_the_rotated_pairs(models, write):
    architecture = open_checkpoint(write(models("Gemma 4, MoE"))).architecture
    assert (len(architecture.rope.frequencies), len(architecture.window_rope.frequencies)) == (4, 8)


@pytest.mark.parametrize(("name", "num_layers"), [("Gemma 2", 46), ("Gemma 3", 62)])
def test_the_largest_gemmas_scale_queries_by_their_width(models, write, name, num_layers):
    tensors = model_tensors(models(name))
    tensors |= {f"blk.{layer}.attn_norm.weight": torch.ones(48) for layer in range(num_layers)}
    path = write(models(name), settings={"block_count": num_layers}, tensors=tensors)
    assert open_checkpoint(path).architecture.attention_scale == (48 / 4) ** -0.5


@pytest.mark.parametrize(("name", "dtype"), [("Gemma 2", torch.bfloat16), ("LFM2", torch.float16)])
def test_a_quantized_gemma_runs_in_bfloat16(models, write, name, dtype):
    quantized = {"blk.0.ffn_up.weight": (np.zeros((4, 34), np.uint8), Type.Q8_0)}
    assert open_checkpoint(write(models(name), tensors=model_tensors(models(name)) | quantized)).stored_dtype == dtype


def test_the_benchmarks_count_only_what_a_token_reads(models, write):
    model = models("LFM2-MoE")
    counts = {name: values.numel() for name, values in model_tensors(model).items()}
    size = model_size(write(model))
    assert size.num_weights == sum(count // 3 if "_exps" in name else count for name, count in counts.items())
    assert size.bytes_read_per_token == 4 * size.num_weights
    assert (size.kv_bytes_per_token, size.query_dims) == (2 * 2 * 24, 48)

    size = model_size(write(models("Gemma 4, small"), "gemma.gguf"))
    assert size.num_weights < size.weight_bytes / 4 - 512 * 48  # the per-layer embeddings are only looked up
    assert (size.kv_bytes_per_token, size.query_dims) == (2 * 2 * (32 + 64), 2 * (64 + 128))


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "cause"),
    [
        ("Qwen3-MoE", {"expert_gating_func": 2}, {}, "'expert_gating_func' = 2"),
        ("Qwen3-MoE", {"expert_group_count": 2}, {}, "'expert_group_count' = 2"),
        ("Qwen3-MoE", {"expert_weights_scale": 2.5}, {}, "'expert_weights_scale' = 2.5"),
        ("Qwen3-MoE", {"expert_used_count": 7}, {}, "takes 7 of its 6 experts"),
        ("Qwen3-MoE", {"expert_count": 5}, {}, "does not fit its experts"),
        ("Qwen3-MoE", {}, {"blk.0.ffn_down_exps.scale": torch.ones(6)}, "the tensor 'blk.0.ffn_down_exps.scale'"),
        ("Mixtral", {"expert_weights_norm": False}, {}, "'expert_weights_norm' = False"),
        ("Mixtral", {}, {"blk.0.ffn_up_shexp.weight": torch.ones(8, 48)}, "the tensor 'blk.0.ffn_up_shexp.weight'"),
        ("Ministral 3", {"expert_count": 4}, {}, "'expert_count' = 4"),
        ("Qwen3.5", {"rope.dimension_count": 7}, {}, "rope.dimension_count of 7"),
        ("Qwen3.5", {"ssm.state_size": 2**30}, {}, "does not fit its heads"),
        ("Qwen3.5", {"attention.recurrent_layers": [True]}, {}, "its attention.recurrent_layers is"),
        ("Qwen3.5", {"nextn_predict_layers": 3}, {}, "its nextn_predict_layers is 3"),
        ("Qwen3.5", {}, {"blk.0.ssm_a": torch.ones(4)}, "'blk.0.ssm_a' is not negative"),
        ("Qwen3.5", {}, {"blk.0.ssm_beta_alpha.weight": torch.ones(8, 48)}, "the tensor 'blk.0.ssm_beta_alpha"),
        ("Gemma 2", {"rope.freq_base_swa": 7.0}, {}, "rope.freq_base_swa"),
        ("Gemma 3", {"attn_logit_softcapping": 50.0}, {}, "'attn_logit_softcapping' = 50"),
        ("Gemma 3", {}, {"rope_freqs.weight": torch.ones(8)}, "the tensor 'rope_freqs.weight'"),
        ("Gemma 4, small", {"attention.head_count_kv": [2, 2, 1, 2]}, {}, "head_count_kv that differs"),
        ("Gemma 4, small", {"rope.dimension_count_swa": 8}, {}, "rope.dimension_count_swa"),
        ("Gemma 4, small", {"embedding_length_per_layer_input": 0}, {}, "embedding_length_per_layer_input is 0"),
        ("Gemma 4, MoE", {}, {"rope_freqs.weight": torch.tensor([1e30, 1.0] * 8)}, "does not rotate the first pairs"),
        ("gpt-oss", {"rope.freq_base_swa": 7.0}, {}, "rope.freq_base_swa"),
        ("LFM2", {"attention.sliding_window": 8}, {}, "'attention.sliding_window' = 8"),
        ("LFM2", {}, {"dense_2.weight": torch.ones(8, 48)}, "the tensor 'dense_2.weight'"),
        ("LFM2-MoE", {"expert_gating_func": 1}, {}, "'expert_gating_func' = 1"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(models, write, name, settings, tensors, cause):
    path = write(models(name), settings=settings, tensors=model_tensors(models(name)) | tensors)
    with pytest.raises(ModelError, match=cause):
        LLM(path)
