"""The forms in which checkpoints store their experts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from surefoot import LLM, ModelError
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from surefoot.engine.models.weights.checkpoint import Checkpoint
from tests.helpers import tiny
from tests.helpers.logits import target_logits

TOKENS = torch.arange(40, 90)


def rewrite(folder, tensors, **config_changes):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config_changes))


def assert_same_model(folder, model):
    """The reference kernels multiply in floats. The compiled ones round a quantized layer's activations to 8 bits."""
    expected = model(TOKENS[None]).logits[0]
    assert_close(target_logits(LLM(folder, kernels="reference"), TOKENS, 23), expected, atol=2e-4, rtol=0)
    llm = LLM(folder)
    logits = target_logits(llm, TOKENS, 50)
    assert (logits - expected).abs().median() < 0.05
    assert target_logits(llm, TOKENS, 1).equal(logits)


@pytest.mark.parametrize("is_transposed", [False, True])
@torch.no_grad()
def test_stacked_experts(tmp_path, tokenizer, is_transposed):
    model = tiny.random_model(len(tokenizer), **TINY_FAMILIES["Qwen3-MoE"])
    tiny.save(tmp_path, model, tokenizer)
    tensors = model.state_dict()
    rewrite(
        tmp_path,
        {name: weight.mT if weight.ndim == 3 and is_transposed else weight for name, weight in tensors.items()},
    )
    assert_same_model(tmp_path, model)


@torch.no_grad()
def test_mxfp4_experts_stay_packed(tmp_path, tokenizer):
    model = tiny.random_model(len(tokenizer), **TINY_FAMILIES["gpt-oss"], hidden_size=64, intermediate_size=96)
    tiny.save(tmp_path, model, tokenizer)
    tensors = {}
    for name, weight in model.state_dict().items():
        if weight.ndim < 3:
            tensors[name] = weight
            continue
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    rewrite(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"})
    packed_bytes = sum(tensor.nbytes for tensor in tensors.values() if tensor.dtype == torch.uint8)
    assert Checkpoint(tmp_path).weights.packed_nbytes == packed_bytes
    assert_same_model(tmp_path, model)

    tensors["model.layers.1.mlp.experts.down_proj_scales"] = scales[:3]
    rewrite(tmp_path, tensors)
    with pytest.raises(ModelError, match=r"experts\.3\.down_proj.*lacks the tensor weight_scale"):
        LLM(tmp_path)


@pytest.mark.parametrize("quantized", [("gate_proj", "up_proj", "down_proj"), ("gate_proj",)])
@torch.no_grad()
def test_fp8_experts_in_one_format_or_in_two(tmp_path, tokenizer, quantized):
    model = tiny.random_model(len(tokenizer), **TINY_FAMILIES["Qwen3-MoE"])
    for weight in model.parameters():
        weight.copy_(weight.to(torch.float8_e4m3fn))
    tiny.save(tmp_path, model, tokenizer)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.split(".")[-2] in quantized]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.ones(1)
    layers = {"model.layers.0.mlp.experts": {"quant_algo": "FP8"}}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    rewrite(tmp_path, tensors, quantization_config=settings)
    assert_same_model(tmp_path, model)


def test_int8_rounds_the_experts(family_model):
    target = family_model("Qwen3.5-MoE")
    error = target_logits(LLM(target, quantization="int8"), TOKENS, 23) - target_logits(LLM(target), TOKENS, 23)
    assert 1e-3 < error.abs().median() < 0.15


def test_a_missing_expert_is_named(tmp_path, tokenizer):
    tiny.save(tmp_path, tiny.random_model(len(tokenizer), **TINY_FAMILIES["Mixtral"]), tokenizer)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    rewrite(tmp_path, tensors)
    with pytest.raises(ModelError, match=r"lacks the tensor '.*experts\.2\.w3\.weight'"):
        LLM(tmp_path)


def test_stacked_fp8_experts_are_refused_from_the_index(tmp_path, family_model):
    shutil.copytree(family_model("Qwen3-MoE"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    weight_map = {"model.layers.0.mlp.experts.gate_up_proj_scale_inv": "absent.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ModelError, match="has its experts stacked and quantized"):
        LLM(tmp_path)


@torch.no_grad()
def test_an_adapter_changes_mixtrals_router(tmp_path, tokenizer):
    model = tiny.random_model(len(tokenizer), **TINY_FAMILIES["Mixtral"])
    base = tiny.save(tmp_path / "base", model, tokenizer)
    down, up = torch.randn(2, 48), torch.randn(4, 2)
    model.model.layers[0].mlp.gate.weight += up @ down
    prefix = "base_model.model.model.layers.0.mlp.gate"
    save_file({f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": base}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_same_model(tmp_path, model)
