"""LoRA adapters that peft has saved, against peft's own results."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from surefoot import LLM, ModelError, SamplingParams
from surefoot.engine.models.weights.opening import open_checkpoint
from surefoot.kernels.quantization import QuantizedMatrix
from tests import ON_GPU
from tests.helpers import mock_hub, tiny
from tests.helpers.logits import target_logits
from tests.helpers.quantized_checkpoints import AWQ, edit_json, edit_tensors, pack_awq, save_quantized

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = torch.arange(40) * 7 + 3
TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True, "mlp_bias": True}
VOCAB_LAYERS = ["embed_tokens", "lm_head"]
MODULE = "base_model.model.model.layers.1.self_attn.q_proj"
# The family, its config, and the adapter's.
CASES = {
    "all linear layers": ("llama", {}, {"target_modules": "all-linear"}),
    "rsLoRA and patterns": (
        "qwen3",
        {},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2, r"0\.self_attn.q_proj": 6}, "alpha_pattern": {"q_proj": 3}},
    ),
    "DoRA": ("llama", {}, {"use_dora": True, "target_modules": "all-linear"}),
    "some layers": ("mistral", {}, {"layers_to_transform": [1]}),
    "trained biases": ("llama", BIASED, {"bias": "all"}),
    "lora_bias": ("llama", BIASED, {"lora_bias": True}),
    "embedding and lm_head": ("llama", {}, {"target_modules": VOCAB_LAYERS}),
    "saved modules": ("llama", {}, {"modules_to_save": [*VOCAB_LAYERS, "input_layernorm"]}),
    "tied": ("llama", TIED, {}),
    "tied, saved embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied, saved lm_head": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "kept tied, saved": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "gpt2": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "gemma 3": ("gemma3_text", {"head_dim": 16}, {"modules_to_save": ["lm_head"]}),
}
# peft's merge adds these updates to the one tied matrix, and warns that it then differs from the trained model.
UNTYING_CASES = {
    "tied, lm_head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied, embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied, both": ("llama", TIED, {"target_modules": VOCAB_LAYERS}),
    "kept tied": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "gemma 3, both": ("gemma3_text", {"head_dim": 16}, {"target_modules": VOCAB_LAYERS}),
}


def train(base, folder, vocab_size=None, **settings):
    """Saves an adapter of the model in `base` with random values, and returns peft's model."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**(defaults | settings))).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def check_logits(name, model, **options):
    with LLM(str(name), **options) as llm:
        assert_close(target_logits(llm, TOKENS, 23), model(TOKENS[None]).logits[0], atol=5e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES | UNTYING_CASES)
def test_logits_agree_with_peft(tmp_path, tokenizer, name):
    family, config, settings = (CASES | UNTYING_CASES)[name]
    if ON_GPU and family in ("gpt2", "gemma3_text"):
        pytest.skip("there the tests ask for batch_invariant, which these models refuse")
    base = tiny.save(tmp_path / "base", tiny.random_model(len(tokenizer), family, **config), tokenizer)
    model = train(base, tmp_path / "adapter", **settings)
    check_logits(tmp_path / "adapter", model.merge_and_unload() if name in CASES else model)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("llama", TIED), ("gemma3_text", {"head_dim": 16})])
def test_added_tokens_and_a_template_of_its_own(tmp_path, family, config):
    if ON_GPU and family != "llama":
        pytest.skip("there the tests ask for batch_invariant, which these models refuse")
    tokenizer = tiny.byte_tokenizer()
    base = tiny.save(tmp_path / "base", tiny.random_model(len(tokenizer), family, **config), tokenizer)
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = "{{ messages[0].content }}<|end|>"
    model = train(base, tmp_path / "adapter", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path / "adapter")
    check_logits(tmp_path / "adapter", model)
    assert open_checkpoint(tmp_path / "adapter").eos_ids == {tiny.EOS, len(tokenizer) - 1}
    [result] = LLM(str(tmp_path / "adapter")).chat(tiny.user("a"), SamplingParams(max_tokens=1))
    assert result.prompt_token_ids == tokenizer.encode("a<|end|>")


@pytest.mark.slow
def test_on_a_quantized_base(tmp_path, tokenizer, caplog):
    base, _ = save_quantized(tmp_path, tokenizer, AWQ, pack_awq)
    model = train(tmp_path / "dense", tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(base))
    check_logits(tmp_path / "adapter", model, kernels="reference", device="cpu")
    assert "the matrices that the adapter changes run as float32" in caplog.text
    weights = open_checkpoint(tmp_path / "adapter").weights
    assert isinstance(weights.load("model.layers.0.self_attn.k_proj.weight"), QuantizedMatrix)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "granite"])
def test_beside_whole_weights(tmp_path, tokenizer, caplog, family):
    if ON_GPU and family != "llama":
        pytest.skip("there the tests ask for batch_invariant, which these models refuse")
    model = train(tiny.save(tmp_path, tiny.random_model(len(tokenizer), family), tokenizer), tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="./moved")
    check_logits(tmp_path, model)
    assert "holds a model and an adapter" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="needs a GPU for each rank")
def test_on_two_ranks_and_as_a_drafter(tmp_path, target):
    model = train(target, tmp_path, target_modules="all-linear", use_dora=True)
    check_logits(tmp_path, model, tensor_parallel_size=2, speculative_config={"model": str(tmp_path)})


@pytest.fixture
def adapter(tmp_path, target):
    """An adapter of one matrix, written without peft, which is slow to import."""
    folder = tmp_path / "adapter"
    folder.mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": target, "r": 2, "lora_alpha": 4}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"{MODULE}.lora_A.weight": torch.ones(2, 48), f"{MODULE}.lora_B.weight": torch.ones(48, 2)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def check_is_merged(name, target):
    tensor = "model.layers.1.self_attn.q_proj.weight"
    assert_close(open_checkpoint(name).weights.load(tensor), load_file(Path(target, "model.safetensors"))[tensor] + 4)


def test_from_the_hub(tmp_path, monkeypatch, adapter, target):
    with mock_hub.serve(monkeypatch, adapter, tmp_path / "cache") as hub:
        hub.failing.add("adapter_config.json")
        with pytest.raises(ModelError, match=r"adapter_config\.json is not in the cache"):
            open_checkpoint(mock_hub.NAME)
        hub.failing.clear()
        check_is_merged(mock_hub.NAME, target)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        check_is_merged(mock_hub.NAME, target)


def test_a_base_on_the_hub_at_a_revision(tmp_path, monkeypatch, adapter, target):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=mock_hub.NAME, revision="older")
    with mock_hub.serve(monkeypatch, target, tmp_path / "cache"):
        check_is_merged(adapter, target)
    assert [path.name for path in tmp_path.glob("cache/*/refs/*")] == ["older"]


@pytest.mark.parametrize("is_marked", [False, True], ids=["never asked", "known to lack"])
@pytest.mark.parametrize("fault", ["offline", "failing", "gated"])
def test_a_cached_model_loads_at_once_and_quietly(tmp_path, monkeypatch, target, caplog, fault, is_marked):
    with mock_hub.serve(monkeypatch, target, tmp_path / "cache") as hub:
        names = open_checkpoint(mock_hub.NAME).weights.names
        if not is_marked:
            [mark] = tmp_path.glob("cache/*/.no_exist/*/adapter_config.json")
            mark.unlink()
        hub.asked.clear()
        caplog.clear()
        hub.failing.add("*")
        hub.is_gated = fault == "gated"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
        assert open_checkpoint(mock_hub.NAME).weights.names == names
    assert hub.asked.count("adapter_config.json") <= 1
    assert not [record for record in caplog.records if record.name == "surefoot"]


def test_an_adapter_added_to_a_cached_repository_applies_to_the_base_that_it_names(
    tmp_path, monkeypatch, adapter, target
):
    served = Path(shutil.copytree(target, tmp_path / "served"))
    edit_tensors(served / "model.safetensors", {"model.layers.1.self_attn.q_proj.weight": lambda weight: weight + 4})
    with mock_hub.serve(monkeypatch, served, tmp_path / "cache"):
        assert open_checkpoint(mock_hub.NAME).weights.names
        shutil.copytree(adapter, served, dirs_exist_ok=True)
        assert open_checkpoint(mock_hub.NAME).adapter is not None
        check_is_merged(mock_hub.NAME, target)


def test_a_leftover_config_is_no_adapter(tmp_path, target, caplog):
    whole = Path(shutil.copytree(target, tmp_path / "whole"))
    (whole / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    assert open_checkpoint(whole).adapter is None
    assert "its own weights run as they are" in caplog.text


def test_unsloths_marks(tmp_path, monkeypatch, adapter, target):
    marks = {"revision": "unsloth", "unsloth_training_method": "lora"}
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=mock_hub.NAME, **marks)
    with mock_hub.serve(monkeypatch, target, tmp_path / "cache"):
        check_is_merged(adapter, target)
    assert [path.name for path in tmp_path.glob("cache/*/refs/*")] == ["main"]


def test_a_base_that_cannot_be_used_says_where_to_name_another(tmp_path, adapter, target):
    bnb = Path(shutil.copytree(target, tmp_path / "bnb"))
    edit_json(bnb / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    for base in (str(bnb), "/trainer/models/base", "C:\\models\\base"):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(ModelError, match=r"; set base_model_name_or_path in its adapter_config\.json") as raised:
            open_checkpoint(adapter)
        assert "GGUF" not in str(raised.value)


def test_a_template_without_a_vocabulary(adapter):
    (adapter / "chat_template.jinja").write_text("mine")
    (adapter / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<s>"}))
    checkpoint = open_checkpoint(adapter)
    assert (checkpoint.tokenizer.chat_template, checkpoint.eos_ids) == ("mine", {0, tiny.EOS})


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_may_hold_only_tensors(tmp_path, adapter, target):
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    check_is_merged(adapter, target)
    torch.save({"x": MakesFolder(tmp_path / "made")}, adapter / "adapter_model.bin")
    with pytest.raises(ModelError, match="holds more than tensors"):
        open_checkpoint(adapter)
    assert not (tmp_path / "made").exists()


def test_an_adapter_is_never_left_out(tmp_path, adapter, target, heads):
    head = Path(shutil.copytree(heads["eagle"][0]["model"], tmp_path / "head"))
    shutil.copytree(adapter, head, dirs_exist_ok=True)
    (tmp_path / "bare").mkdir()
    shutil.copy(adapter / "adapter_config.json", tmp_path / "bare")
    with pytest.raises(ModelError, match=r"but no adapter_model\.safetensors"):
        LLM(str(tmp_path / "bare"))
    with pytest.raises(ModelError, match="has an adapter"):
        LLM(target, speculative_config={"method": "eagle", "model": str(head)})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter))
    with pytest.raises(ModelError, match="is an adapter too"):
        LLM(str(adapter))


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "the peft_type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, {}, "the task_type 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, {}, "the init_lora_weights 'pissa'"),
        ({"alora_invocation_tokens": [5]}, {}, "the alora_invocation_tokens [5]"),
        ({"layer_replication": [[0, 2]]}, {}, "the layer_replication"),
        ({"yet_to_be_invented": True}, {}, "the yet_to_be_invented True"),
        ({"rank_pattern": {"(": 2}}, {}, "is malformed"),
        ({"base_model_name_or_path": None}, {}, "names no base"),
        ({"base_model_name_or_path": "/no/such/base"}, {}, "cannot load the model '/no/such/base'"),
        ({"base_model_name_or_path": "base.gguf"}, {}, "is GGUF"),
        ({"r": 3}, {}, "call for floats of shape [3, 48]"),
        ({"r": 0}, {}, "the rank 0"),
        ({"use_dora": True}, {}, "lacks the tensor lora_magnitude_vector"),
        ({}, {f"{MODULE}.lora_magnitude_vector": torch.ones(48)}, "which its config does not use"),
        ({}, {f"{MODULE}.lora_B.weight": None}, "lacks the tensor lora_B"),
        ({}, {f"{MODULE}.lora_B.weight": lambda up: up / 0}, "not finite"),
        ({}, {f"{MODULE}.lora_E": torch.ones(2)}, "lora_E', which its base has no place for"),
        ({}, {"base_model.model.score.weight": torch.ones(2, 48)}, "score.weight', which its base has no place for"),
    ],
)
def test_refused_by_name(adapter, settings, tensors, message):
    edit_json(adapter / "adapter_config.json", **settings)
    edit_tensors(adapter / "adapter_model.safetensors", tensors)
    with pytest.raises(ModelError, match=re.escape(message)):
        LLM(str(adapter))
