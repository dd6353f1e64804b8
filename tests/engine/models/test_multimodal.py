"""A multimodal checkpoint runs its text part, and reads nothing else."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close

from surefoot import LLM
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from surefoot.engine.models.registry import MULTIMODAL_TYPES
from surefoot.engine.models.weights.checkpoint import Checkpoint
from tests.helpers import tiny
from tests.helpers.logits import target_logits, transformers_logits

TOKENS = torch.arange(40, 90)
MROPE = {"head_dim": 16, "rope_parameters": {"rope_theta": 500.0, "mrope_section": [4, 2, 2]}}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
CASES = {
    "mistral3": ({"family": "mistral", "head_dim": 16}, VISION | {"head_dim": 8}),
    "qwen3_vl": ({"family": "qwen3_vl_text", **MROPE}, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (
        {**TINY_FAMILIES["Qwen3-MoE"], "family": "qwen3_vl_moe_text", **MROPE},
        QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (TINY_FAMILIES["Qwen3.5"], QWEN_VISION),
    "qwen3_5_moe": (TINY_FAMILIES["Qwen3.5-MoE"], QWEN_VISION),
    "gemma3": (TINY_FAMILIES["Gemma 3"], VISION),
    "gemma4": (TINY_FAMILIES["Gemma 4, small"], VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "gemma4_unified": ({"family": "gemma4_unified_text", "head_dim": 16, "global_head_dim": 32}, None),
    "lfm2_vl": (TINY_FAMILIES["LFM2"], VISION),
}
TEXT_SIZES = {"hidden_size": 48, "intermediate_size": 76, "num_attention_heads": 4, "num_key_value_heads": 2}


@torch.no_grad()
def multimodal_model(model_type, vocab_size):
    text, vision = CASES[model_type]
    text = {"num_hidden_layers": 2, "max_position_embeddings": 256, "vocab_size": vocab_size, **TEXT_SIZES, **text}
    text["model_type"] = text.pop("family")
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.2)
    return model


def test_every_type_has_a_case():
    assert set(CASES) == MULTIMODAL_TYPES


@pytest.mark.parametrize("model_type", CASES)
@torch.no_grad()
def test_logits_agree_with_transformers(tmp_path, tokenizer, model_type):
    model = multimodal_model(model_type, len(tokenizer))
    folder = tiny.save(tmp_path, model, tokenizer)
    assert Checkpoint(folder).is_native
    assert_close(target_logits(LLM(folder), TOKENS, 23), transformers_logits(model, TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
@torch.no_grad()
def test_the_other_parts_shards_are_not_needed(tmp_path, tokenizer, prefix):
    model = multimodal_model("gemma3", len(tokenizer))
    model.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    template = tmp_path / "chat_template.jinja"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    text = {prefix + name: weight for name, weight in model.model.language_model.state_dict().items()}
    save_file(text | {"multi_modal_projector.weight": torch.zeros(1000, 1000)}, tmp_path / "text.safetensors")
    weight_map = dict.fromkeys(text, "text.safetensors") | {"vision_tower.weight": "absent.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    assert Checkpoint(tmp_path).weights.nbytes == sum(weight.nbytes for weight in text.values())
    llm = LLM(tmp_path)
    assert llm.get_tokenizer().chat_template == tokenizer.chat_template
    assert_close(target_logits(llm, TOKENS, 23), model(TOKENS[None]).logits[0], atol=2e-4, rtol=0)


@torch.no_grad()
def test_an_adapter_changes_the_text_part(tmp_path, tokenizer):
    import peft

    model = multimodal_model("gemma3", len(tokenizer))
    model.name_or_path = tiny.save(tmp_path / "base", model, tokenizer)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert any("vision_tower" in name for name in peft.get_peft_model_state_dict(adapted))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    logits = target_logits(LLM(tmp_path / "adapter"), TOKENS, 23)
    assert_close(logits, adapted(TOKENS[None]).logits[0], atol=2e-4, rtol=0)
    assert (logits - target_logits(LLM(tmp_path / "base"), TOKENS, 23)).abs().max() > 0.1
