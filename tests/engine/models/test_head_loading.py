"""Where DFlash and MTP heads and assistants are read from, in what formats, and what is refused."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from surefoot import LLM, ModelError, OptionError, SamplingParams
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.models.heads.dflash.config import DFlashConfig
from surefoot.engine.models.heads.eagle.config import EagleConfig, check_supported_head
from surefoot.engine.models.heads.kinds import kind_from_config
from surefoot.engine.models.support import ModelDims
from surefoot.kernels.types import Rule
from tests.helpers import internals, tiny
from tests.helpers.head_oracles import edit_config, edit_weights
from tests.helpers.proposers import first_logits
from tests.helpers.quantized_checkpoints import GPTQ, pack_gptq

GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)


@pytest.fixture
def copied(headed, tmp_path):
    """As `headed`, but copies that a test may change. The third result is the folder that has the head."""

    def copy(kind):
        target, config = headed(kind)
        folder = shutil.copytree(config.get("model", target), tmp_path / "copy")
        return (target, config | {"model": folder}, folder) if "model" in config else (folder, dict(config), folder)

    return copy


@pytest.mark.parametrize("kind", tiny.HEAD_KINDS)
def test_a_head_is_rounded_to_int8_when_asked(headed, kind):
    target, config = headed(kind)
    exact, rounded = (first_logits(target, config | {"quantization": choice})[0] for choice in ("none", "int8"))
    assert 0 < (exact - rounded)[exact.argmax()].abs() < 0.3


@pytest.mark.parametrize("kind", tiny.HEAD_KINDS)
def test_a_head_that_is_stored_quantized_equals_its_dequantized_copy(copied, kind):
    target, config, folder = copied(kind)
    weights = load_file(folder / "model.safetensors")
    names = [
        name for name in weights if name.endswith(("_proj.weight", "fc.weight")) and (kind != "mtp" or "mtp." in name)
    ]
    packable = [name for name in names if not any(size % 8 for size in weights[name].shape)]
    packed = {name: pack_gptq(weights[name], group_size=16) for name in packable}
    assert len(packed) >= 4
    edit_weights(folder, lambda stored: stored | {name: exact for name, (_, exact) in packed.items()})
    expected = first_logits(target, config)

    parts = {name.removesuffix("weight") + part: tensor for name in packed for part, tensor in packed[name][0].items()}
    edit_weights(folder, lambda stored: stored | dict.fromkeys(packed) | parts)
    edit_config(folder, lambda stored: stored | {"quantization_config": GPTQ | {"group_size": 16}})
    torch.testing.assert_close(first_logits(target, config, kernels="reference"), expected, atol=0.02, rtol=0)
    with pytest.raises(OptionError, match="quantized already"):
        LLM(target, speculative_config=config | {"quantization": "int8"})


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark", "assistant"])
def test_the_method_may_be_left_out_and_a_wrong_one_is_named(headed, kind):
    target, config = headed(kind)
    assert first_logits(target, {"model": config["model"]}).equal(first_logits(target, config))
    right = "mtp" if kind == "assistant" else "dflash"
    for method in {"draft_model", "eagle3", "mtp", "dflash"} - {right}:
        with pytest.raises(ModelError, match=f'give the method "{right}", not "{method}"'):
            LLM(target, speculative_config=config | {"method": method})


def test_a_model_is_not_a_dflash_head(target):
    with pytest.raises(ModelError, match=r'not a DFlash or DSpark head.*"draft_model"'):
        LLM(target, speculative_config={"method": "dspark", "model": target})


def test_auto_takes_the_checkpoints_own_head_and_says_so(headed, family_model, caplog):
    target, _ = headed("mtp")
    llm = LLM(target, speculative_config={"num_speculative_tokens": 3})
    assert "drafting with the MTP head" in caplog.text
    assert llm.generate([5, 6], GREEDY)[0].speculation.drafted_by_source["model"] > 0
    assert internals.proposer(LLM(target)).drafter.source == "model"

    caplog.clear()
    for model, speculative in [(target, "off"), (target, {"use_mtp": False}), (family_model("Qwen3.5"), "auto")]:
        LLM(model, speculative_config=speculative)
    assert "MTP" not in caplog.text


def test_auto_goes_on_without_a_head_that_is_broken(copied, caplog):
    target, config, folder = copied("mtp")
    edit_weights(folder, lambda weights: weights | {"mtp.norm.weight": None})
    with pytest.raises(ModelError, match=r"lacks the tensor 'norm\.weight'"):
        LLM(target, speculative_config=config)
    assert tiny.reply_of(LLM(target).generate([5, 6], GREEDY)).finish_reason == "length"
    assert "speculating without the MTP head" in caplog.text


def test_auto_goes_on_without_a_head_that_leaves_no_room_for_the_context(headed, caplog):
    target, config = headed("mtp")
    block_bytes = internals.runner(LLM(target, speculative_config="off")).cache_cost.block_bytes
    options = {"max_model_len": 64, "kv_cache_memory_bytes": 4 * block_bytes}
    with pytest.raises(OptionError, match="less than a context of 64"):
        LLM(target, speculative_config=config, **options)
    assert internals.proposer(LLM(target, **options)).drafter.source == "ngram"
    assert "without the MTP head" in caplog.text


def test_auto_verifies_its_heads_drafts_by_the_rule_that_accepts_most(headed, family_model):
    for model, rule in [(headed("mtp")[0], Rule.BLOCK), (family_model("Qwen3.5"), Rule.COUPLED)]:
        [seq] = internals.engine(LLM(model)).add(EncodedPrompt(None, [5, 6]), SamplingParams())
        assert seq.sampling.rule == rule


def test_an_assistant_is_not_a_target(headed):
    with pytest.raises(ModelError, match="assistant, not a model"):
        LLM(headed("assistant")[1]["model"])


def test_an_mtp_head_comes_from_a_shard_of_its_own_or_from_another_copy(copied, family_model):
    target, config, folder = copied("mtp")
    expected = first_logits(target, config)
    weights = load_file(folder / "model.safetensors")
    shards = {name: "mtp.safetensors" if name.startswith("mtp.") else "rest.safetensors" for name in weights}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in shards if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert first_logits(target, config).equal(expected)

    (folder / "rest.safetensors").unlink()
    assert first_logits(family_model("Qwen3.5"), config | {"model": folder}).equal(expected)


def test_mtp_is_refused_where_there_is_no_such_head(headed, family_model, target):
    for model, config, cause in [
        (family_model("Qwen3.5"), {}, "has no MTP head"),
        (target, {}, "only for Qwen3.5"),
        (family_model("Gemma 4, small"), {}, "add its assistant"),
        (family_model("Qwen3.5"), {"model": target}, "another model .* num_hidden_layers is 2, not 3"),
        (target, headed("assistant")[1], "another model .* for Gemma 4"),
        (family_model("Gemma 4, MoE"), headed("assistant")[1], "another model .* 2 KV heads of 32, not 1 of 32"),
    ]:
        with pytest.raises(ModelError, match=cause):
            LLM(model, speculative_config={"method": "mtp"} | config)


def test_an_assistant_is_refused_under_tensor_parallelism(tmp_path, tokenizer):
    _, target, config = tiny.save_with_head(tmp_path, "assistant", tokenizer, hidden_size_per_layer_input=0)
    with pytest.raises(OptionError, match="reads the target's KV cache"):
        LLM(target, speculative_config=config, tensor_parallel_size=2)


TENSOR_FAULTS = [
    ("dflash", {"layers.0.self_attn.k_norm.weight": None}, "lacks the tensor .*k_norm"),
    ("dflash", {"layers.1.mlp.up_proj.weight": torch.ones(76, 48)}, "no place for the tensor 'layers.1"),
    ("dflash", {"fc.weight": torch.ones(48, 144)}, r"'fc.weight' .* shape \[48, 96\]"),
    ("dflash", {"layers.0.mlp_conv.base_kernel": torch.ones(2, 2, 48)}, "no place for the tensor .*mlp_conv"),
    ("dspark", {"markov_head.markov_w2.weight": None}, "lacks the tensor .*markov_w2"),
    ("dspark", {"markov_head.markov_w1.weight": None, "markov_head.markov_w2.weight": None}, "lacks the tensor"),
    ("dspark", {"confidence_head.proj.bias": None}, "lacks the tensor .*proj.bias"),
    ("dspark", {"markov_head.gate_proj.weight": torch.ones(8, 56)}, "no place for the tensor .*gate_proj"),
    ("dflash2", {"candidate_selector.successor_codebook": None}, "lacks the tensor .*successor_codebook"),
    ("dflash2", {"layers.0.attention_conv.base_kernel": None}, "lacks the tensor .*attention_conv"),
    ("mtp", {"mtp.layers.0.self_attn.q_norm.weight": None}, "lacks the tensor .*q_norm"),
    ("mtp", {"mtp.extra.weight": torch.ones(4)}, "no place for the tensor 'extra.weight'"),
    ("mtp", {"mtp.layers.1.mlp.up_proj.weight": torch.ones(76, 48)}, "several layers"),
    ("assistant", {"post_projection.weight": None}, "lacks the tensor 'post_projection"),
    ("assistant", {"model.layers.0.self_attn.k_proj.weight": torch.ones(32, 24)}, "no place for the tensor"),
    ("assistant", {"masked_embedding.token_ordering": torch.zeros(296).long()}, "each token once"),
]


@pytest.mark.parametrize(("kind", "tensors", "cause"), TENSOR_FAULTS)
def test_missing_and_unused_tensors_are_refused(copied, kind, tensors, cause):
    target, config, folder = copied(kind)
    edit_weights(folder, lambda weights: weights | tensors)
    with pytest.raises(ModelError, match=cause):
        LLM(target, speculative_config=config)


CONFIG_FAULTS = [
    ("dflash", {"hidden_size": 64}, "another model .* width 64, not 48"),
    ("dflash", {"vocab_size": 400}, "another model .* 400 tokens"),
    ("dflash", {"num_target_layers": 36}, "another model .* 36 layers, not 2"),
    ("dflash", {"target_layer_ids": [0, 2]}, "another depth"),
    ("dflash", {"surefoot_target_fingerprint": "0123"}, "another model .* other weights"),
    ("dflash", {"surefoot_format_version": 2}, "upgrade surefoot"),
    ("dflash", {"mask_token_id": None}, "a whole number for mask_token_id"),
    ("dflash", {"mask_token_id": 296}, "an id below 296"),
    ("dflash", {"block_size": 1}, "room for 1 to 64"),
    ("dflash", {"output_multiplier": "2"}, "a number from 0 up"),
    ("dflash", {"dflash_config": {"use_swa": True, "swa_window_size": 3}}, "shorter than its block"),
    ("dflash", {"dflash_config": {"projector_type": "domino"}}, "projector_type 'domino'"),
    ("dflash", {"speculators_model_type": "xpress"}, "speculators_model_type 'xpress'"),
    ("dspark", {"markov_head_type": "rnn"}, "markov_head_type 'rnn'"),
    ("dspark", {"model_type": "deepseek_v4"}, "model_type 'deepseek_v4'"),
    ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "Gemma 4's layers"),
    ("assistant", {"backbone_hidden_size": 64}, "another model .* width 64, not 48"),
    ("assistant", {"num_centroids": 7}, "centroids do not fit"),
    ("assistant", {"text_config": 5}, "cannot read the config"),
]


@pytest.mark.parametrize(("kind", "changes", "cause"), CONFIG_FAULTS)
def test_a_wrong_config_is_refused_without_the_weights(copied, kind, changes, cause):
    target, config, folder = copied(kind)
    (folder / "model.safetensors").unlink()
    edit_config(folder, lambda stored: stored | changes)
    with pytest.raises(ModelError, match=cause):
        LLM(target, speculative_config=config)


@pytest.mark.parametrize("content", [{"embedding": Path("an object")}, {"embedding": torch.ones(7)}, [1]])
def test_a_mask_file_must_hold_just_an_embedding(copied, content):
    target, config, folder = copied("dflash")
    torch.save(content, folder / "mask_embedding.pt")
    with pytest.raises(ModelError, match=r"mask_embedding\.pt.*download it again"):
        LLM(target, speculative_config=config)


FOLDER = os.environ.get("SUREFOOT_DRAFTER_CONFIGS")
REFUSED = {"domino": "projector_type 'domino'", "peagle": "P-EAGLE"}


@pytest.mark.parametrize("path", sorted(Path(FOLDER).glob("*.json")) if FOLDER else [], ids=lambda path: path.stem)
def test_a_published_config_parses_or_is_refused_by_name(path):
    """SUREFOOT_DRAFTER_CONFIGS names a folder of them, such as SpecForge's `configs`, with the kind in each name."""
    raw = json.loads(path.read_text())

    def parse():
        if kind_from_config(raw) == "dflash":
            return DFlashConfig.parse(path.stem, raw, None, ModelDims(raw["vocab_size"], raw["hidden_size"], 99, 99))
        check_supported_head(path.stem, raw)
        return EagleConfig.parse(path.stem, raw, kind_from_config(raw), None, target_depth=99)

    if cause := next((cause for word, cause in REFUSED.items() if word in path.stem), None):
        with pytest.raises(ModelError, match=cause):
            parse()
        return
    config = parse()
    assert config.architecture.hidden_size == raw["hidden_size"]
    assert isinstance(config, DFlashConfig) == ("dflash" in path.stem or "dspark" in path.stem)
    nested = raw.get("dflash_config") or raw.get("eagle_config") or {}
    outputs = nested.get("target_layer_ids") or nested.get("eagle_aux_hidden_state_layer_ids") or []
    assert config.aux_layers == tuple(layer + 1 for layer in outputs)
    if isinstance(config, DFlashConfig):
        assert config.num_draft_tokens == raw["block_size"] - ("dflash" in path.stem)
