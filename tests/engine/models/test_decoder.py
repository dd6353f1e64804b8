"""Our own decoder against transformers, for every family in the registry."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from surefoot import LLM, ModelError, SamplingParams
from surefoot.engine.models.decoder import Decoder
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
from surefoot.engine.models.registry import FAMILIES
from surefoot.kernels.cpu.bindings import runnable_builds
from tests.helpers import internals, tiny
from tests.helpers.logits import target_logits, transformers_logits

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT_ROPE = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
WINDOW_FROM_SECOND_LAYER = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
CASES = {
    "llama": ("llama", {}),
    "llama, tied, biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama 3 rope": ("llama", {"rope_parameters": {**LLAMA_3, **SHORT_ROPE}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
    "mistral": ("mistral", {"sliding_window": 19, "head_dim": 16}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2, window": ("qwen2", WINDOW_FROM_SECOND_LAYER),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3, yarn": ("qwen3", {"head_dim": 8, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **SHORT_ROPE}}),
}
VARIANTS = {
    **TINY_FAMILIES,
    "Qwen3-MoE, not normalized, with a dense layer": TINY_FAMILIES["Qwen3-MoE"]
    | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "Qwen3.5, yarn": TINY_FAMILIES["Qwen3.5"]
    | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "partial_rotary_factor": 0.5, **SHORT_ROPE}},
    "Gemma 3, only windows": TINY_FAMILIES["Gemma 3"] | {"layer_types": ["sliding_attention"] * 2},
    "Gemma 4, unified": {"family": "gemma4_unified_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": 19},
    "LFM2-MoE, no bias": TINY_FAMILIES["LFM2-MoE"] | {"use_expert_bias": False, "norm_topk_prob": False},
}
CASES |= {name: (settings["family"], settings) for name, settings in VARIANTS.items()}


def test_every_family_has_a_case():
    """The two that are only ever a text part are in test_multimodal.py."""
    assert {family for family, _ in CASES.values()} == set(FAMILIES) - {"qwen3_vl_text", "qwen3_vl_moe_text"}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_logits_agree_with_transformers(tmp_path, tokenizer, name):
    family, settings = CASES[name]
    model = tiny.random_model(len(tokenizer), **{**settings, "family": family})
    model.set_attn_implementation("eager")  # the only one that caps scores
    folder = tiny.save(tmp_path, model, tokenizer, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    tokens = torch.randint(0, len(tokenizer), (100,))
    expected = transformers_logits(model, tokens)
    for kernels in (*runnable_builds(), "reference"):
        llm = LLM(folder, kernels=kernels)
        assert isinstance(internals.target_model(llm), Decoder)
        assert_close(target_logits(llm, tokens, 23), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.005)])
@torch.no_grad()
def test_16_bit_checkpoints_stay_16_bit(tmp_path, tokenizer, dtype, tolerance):
    folder = tiny.save(tmp_path, tiny.random_model(len(tokenizer)).to(dtype), tokenizer)
    tokens = torch.randint(0, len(tokenizer), (60,))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens[None]).logits[0]
    narrow = LLM(folder)
    wide = LLM(folder, dtype="float32")
    assert_close(target_logits(wide, tokens, 60), expected, atol=2e-4, rtol=0)
    assert 0 < (target_logits(narrow, tokens, 60) - expected).abs().mean() < tolerance  # only the cache is rounded
    assert (
        internals.target_model(narrow).cache_cost.block_bytes * 2 == internals.target_model(wide).cache_cost.block_bytes
    )


@pytest.mark.real_model
@torch.no_grad()
def test_smollm2_agrees_with_transformers():
    llm = LLM(tiny.SMOL, dtype="float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    [result] = llm.chat(tiny.user("Why is the sky blue?"), SamplingParams(temperature=0, max_tokens=24))
    prompt = torch.tensor([result.prompt_token_ids])
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=24)[0]
    assert result.prompt_token_ids + result.outputs[0].token_ids == tokens.tolist()
    assert result.outputs[0].text == llm.get_tokenizer().decode(result.outputs[0].token_ids)
    assert_close(target_logits(llm, tokens, 17), model(tokens[None]).logits[0], atol=5e-4, rtol=0)


def test_every_eos_id_of_the_generation_config_stops(tmp_path, tokenizer):
    folder = tiny.save(tmp_path, tiny.random_model(len(tokenizer)), tokenizer)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, 70, 80]}))
    llm = LLM(folder)
    for token in (tiny.EOS, 70, 80):
        output = tiny.reply_of(llm.generate("hi", SamplingParams(logit_bias={token: 100}, max_tokens=5)))
        assert (output.token_ids, output.text, output.finish_reason) == ([token], "", "stop")
        params = SamplingParams(logit_bias={token: 100}, structured_outputs={"regex": "[0-9]{3}"})
        assert tiny.reply_of(llm.generate("hi", params)).token_ids[3:] == [token]


@pytest.mark.parametrize("constraint", [None, {"json": tiny.SMALL_PET}])
@torch.no_grad()
def test_logits_past_the_tokenizer_are_never_sampled(tmp_path, tokenizer, drafter, constraint):
    model = tiny.random_model(len(tokenizer) + 83)
    model.lm_head.weight[len(tokenizer) :] *= 50
    assert model(torch.tensor([tokenizer.encode("hi")])).logits[0, -1].argmax() >= len(tokenizer)
    llm = LLM(tiny.save(tmp_path, model, tokenizer), speculative_config=tiny.drafting(drafter))  # which is unpadded
    [result] = llm.generate("hi", SamplingParams(seed=1, n=4, max_tokens=40, structured_outputs=constraint))
    assert all(0 <= token < len(tokenizer) for output in result.outputs for token in output.token_ids)
    assert result.speculation.drafted > 0


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("Qwen3-MoE", {"num_experts_per_tok": 7}, "each token takes 7 of 6 experts"),
        ("Mixtral", {"sliding_window": -4}, "sliding window is below 1"),
        ("Qwen3.5", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 2.0}}, "rotates 64 of 32"),
        ("Qwen3.5", {"linear_num_key_heads": 0}, "modulo by zero"),
        ("Qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
    ],
)
def test_a_config_that_cannot_be_is_refused_without_the_weights(tmp_path, family_model, name, changes, cause):
    shutil.copytree(family_model(name), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path)


@torch.no_grad()
def test_suppressed_tokens_are_never_written(tmp_path, tokenizer):
    model = tiny.random_model(len(tokenizer), **TINY_FAMILIES["Gemma 3"])
    prompt = torch.tensor([[40, 41, 42]])
    unsuppressed = model.generate(prompt, do_sample=False, max_new_tokens=8)[0, 3:].tolist()
    model.generation_config.suppress_tokens = unsuppressed[:2]
    expected = model.generate(prompt, do_sample=False, max_new_tokens=8)[0, 3:].tolist()
    llm = LLM(tiny.save(tmp_path, model, tokenizer))
    assert tiny.reply_of(llm.generate([40, 41, 42], SamplingParams(temperature=0, max_tokens=8))).token_ids == expected
    assert expected != unsuppressed
