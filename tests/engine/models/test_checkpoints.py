"""Checkpoints that are unusual or incomplete."""

import base64
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers.models.auto import tokenization_auto

from surefoot import LLM, ModelError, SamplingParams
from tests.helpers import tiny

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
MISTRAL_TEMPLATE = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"


def save_tekken(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"Hi"]
    size = len(SPECIAL_TOKENS) + len(pieces)
    tekken = {
        "config": {
            "pattern": r"\w+|\W",
            "num_vocab_tokens": len(pieces),
            "default_vocab_size": size,
            "default_num_special_tokens": len(SPECIAL_TOKENS),
            "version": "v3",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(SPECIAL_TOKENS)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return size


def test_a_checkpoint_with_only_tekken_json(tmp_path):
    size = save_tekken(tmp_path)
    tiny.random_model(size, "mistral", bos_token_id=1, eos_token_id=2).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(MISTRAL_TEMPLATE)
    llm = LLM(tmp_path)
    params = SamplingParams(structured_outputs={"choice": ["yes"]})
    [chatted], [continued] = llm.chat(tiny.user("Hi"), params), llm.generate("Hi", params)
    assert (chatted.prompt_token_ids, continued.prompt_token_ids) == ([1, 3, size - 1, 4], [1, size - 1])
    assert (chatted.outputs[0].text, chatted.outputs[0].token_ids[-1]) == ("yes", 2)


def test_mistral_commons_tokenizer_is_never_chosen(tmp_path, tokenizer, monkeypatch):
    """transformers chooses it for a folder with tekken.json, if the package is installed."""
    from transformers.integrations.mistral import tokenizer as mistral_integration

    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(mistral_integration, "is_mistral_common_available", lambda: True)
    save_tekken(tmp_path)
    llm = LLM(tiny.save(tmp_path, tiny.random_model(len(tokenizer), "mistral"), tokenizer))
    assert llm.get_tokenizer().get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize("family", ["llama", pytest.param("phi3", marks=pytest.mark.slow)])
def test_a_drafter_with_fewer_rows_than_the_target_has_ids(tmp_path, family):
    tokenizer = tiny.byte_tokenizer()
    num_rows = len(tokenizer)
    tokenizer.add_tokens([f"<new{index}>" for index in range(40)])  # more than a word of a mask
    model = tiny.random_model(len(tokenizer), family, pad_token_id=0)
    target = tiny.save(tmp_path / "target", model, tokenizer)
    model.resize_token_embeddings(num_rows)
    drafter = tiny.save(tmp_path / "drafter", model, tokenizer)
    requests = [
        SamplingParams(max_tokens=40, seed=1),
        SamplingParams(max_tokens=40, temperature=0, logit_bias={num_rows + 1: 2}),
        SamplingParams(max_tokens=8, seed=2, allowed_token_ids=[num_rows, num_rows + 39]),
        SamplingParams(max_tokens=40, seed=3, structured_outputs={"regex": "([a-z]{2}<new3[0-9]>){4}"}),
    ]
    prompts = ["the <new39> cat"] * len(requests)
    expected = LLM(target, speculative_config="off").generate(prompts, requests)
    results = LLM(target, speculative_config=tiny.drafting(drafter, 3)).generate(prompts, requests)
    assert [each.outputs[0].token_ids for each in results] == [each.outputs[0].token_ids for each in expected]
    assert max(results[0].outputs[0].token_ids) >= num_rows
    assert all(result.speculation.accepted > 0 and result.error is None for result in results)


@pytest.mark.parametrize("is_drafter", [False, True], ids=["target", "drafter"])
@pytest.mark.parametrize("name", ["model.embed_tokens", "lm_head", "model.norm", "model.layers.1.self_attn.k_proj"])
def test_a_missing_tensor_is_named(tmp_path, target, name, is_drafter):
    folder = Path(shutil.copytree(target, tmp_path / "model"))
    tensors = load_file(Path(target, "model.safetensors"))
    del tensors[f"{name}.weight"]
    save_file(tensors, folder / "model.safetensors")
    model, options = (target, {"speculative_config": tiny.drafting(folder)}) if is_drafter else (folder, {})
    with pytest.raises(ModelError, match=f"lacks the tensor '{name}.weight'"):
        LLM(model, **options)


def test_a_missing_bias_is_named(tmp_path, tokenizer):
    model = tiny.random_model(len(tokenizer), "qwen2")
    model.model.layers[1].self_attn.k_proj.bias = None
    with pytest.raises(ModelError, match=r"lacks the tensor 'model\.layers\.1\.self_attn\.k_proj\.bias'"):
        LLM(tiny.save(tmp_path, model, tokenizer))
