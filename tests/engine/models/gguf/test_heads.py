"""MTP heads and assistants in GGUF files must draft as their safetensors do."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from surefoot import LLM, ModelError, OptionError
from surefoot.engine.models.generated import heads
from tests.engine.models.gguf import family_files
from tests.helpers import tiny
from tests.helpers.head_oracles import edit_config
from tests.helpers.proposers import first_logits

MTP = {"method": "mtp"}
MTP_SETTINGS = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def assert_draft_alike(first, second):
    torch.testing.assert_close(first_logits(*first), first_logits(*second), atol=2e-3, rtol=0)


def with_tensors(model, tensors):
    """Stands in for the model, with other tensors."""
    return SimpleNamespace(config=model.config, model=model.model, state_dict=lambda: tensors)


def mtp_tensors(model):
    weights = {name.removeprefix("mtp."): weight for name, weight in heads.mtp_weights(model).items()}
    outer = {
        f"blk.3.nextn.{new}.weight": weights.pop(f"{old}.weight") + ("norm" in old) for old, new in MTP_NAMES.items()
    }
    layer = with_tensors(model, {f"model.{name}": weight for name, weight in weights.items()})
    return outer | {
        name.replace("blk.0.", "blk.3."): values for name, values in family_files.model_tensors(layer).items()
    }


def save_qwen(folder, name, tokenizer):
    model = family_files.random_model(len(tokenizer), name)
    original = tiny.save(folder / "original", model, tokenizer)
    heads.add_mtp_head(Path(original), model)
    return model, original


def save_gemma(folder, name, tokenizer):
    model = family_files.random_model(len(tokenizer), name)
    assistant = heads.random_assistant(model)
    tiny.save(folder / "assistant", assistant, tokenizer)
    return model, assistant, (tiny.save(folder / "original", model, tokenizer), {"model": folder / "assistant"})


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5-MoE"])
def test_an_mtp_head_inside_the_file_or_beside_it(tmp_path, tokenizer, name, caplog):
    model, original = save_qwen(tmp_path, name, tokenizer)
    tensors = family_files.model_tensors(model)
    mtp = mtp_tensors(model)
    whole = family_files.save(tmp_path / "whole.gguf", model, tokenizer, MTP_SETTINGS, tensors | mtp)
    stripped = family_files.save(tmp_path / "stripped.gguf", model, tokenizer, MTP_SETTINGS, tensors)
    only_mtp = mtp | {"token_embd.weight": tensors["token_embd.weight"]}
    beside = family_files.save(tmp_path / "mtp-model.gguf", model, tokenizer, MTP_SETTINGS, only_mtp)

    for target, config in [(whole, MTP), (stripped, {"model": beside}), (original, MTP | {"model": whole})]:
        assert_draft_alike((target, config), (original, MTP))
    LLM(stripped)
    assert "MTP" not in caplog.text
    LLM(whole)
    assert "drafting with the MTP head" in caplog.text
    with pytest.raises(ModelError, match='give the method "mtp"'):
        LLM(stripped, speculative_config=tiny.drafting(beside))
    with pytest.raises(ModelError, match="has no MTP head"):
        LLM(stripped, speculative_config=MTP)


def test_a_quantized_mtp_head_stays_packed(tmp_path, tokenizer):
    model = family_files.random_model(len(tokenizer), "Qwen3.5", hidden_size=64)
    mtp = mtp_tensors(model)
    packed, exact = dict(mtp), dict(mtp)
    for name, values in mtp.items():
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            blocks = gguf.quantize(values.numpy(), Type.Q4_0)
            packed[name], exact[name] = (blocks, Type.Q4_0), torch.from_numpy(gguf.dequantize(blocks, Type.Q4_0))
    tensors = family_files.model_tensors(model)
    paths = [
        family_files.save(tmp_path / f"{name}.gguf", model, tokenizer, MTP_SETTINGS, tensors | head)
        for name, head in (("packed", packed), ("exact", exact))
    ]
    logits = [first_logits(path, MTP, kernels="reference", dtype="float32") for path in paths]
    torch.testing.assert_close(*logits, atol=2e-3, rtol=0)
    with pytest.raises(OptionError, match="quantized already"):
        LLM(paths[0], speculative_config=MTP | {"quantization": "int8"})


def test_an_assistant(tmp_path, tokenizer):
    model, assistant, original = save_gemma(tmp_path, "Gemma 4, small", tokenizer)
    weights = assistant.state_dict()
    tensors = {f"nextn.{name}": weights.pop(name) for name in ("pre_projection.weight", "post_projection.weight")}
    layers = SimpleNamespace(config=assistant.config.text_config, model=assistant.model, state_dict=lambda: weights)
    settings = {"embedding_length_out": 48, "nextn_predict_layers": 4}
    tensors |= family_files.model_tensors(layers)
    path = family_files.save(tmp_path / "mtp-a.gguf", layers, tokenizer, settings, tensors, "gemma4-assistant")
    assert_draft_alike((family_files.save(tmp_path / "a.gguf", model, tokenizer), {"model": path}), original)
    with pytest.raises(ModelError, match="assistant, not a model"):
        LLM(path)


@pytest.mark.slow
@pytest.mark.skipif("SUREFOOT_LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's source")
def test_the_files_of_llama_cpps_converter(tmp_path, tokenizer):
    _, qwen = save_qwen(tmp_path / "qwen", "Qwen3.5-MoE", tokenizer)
    edit_config(qwen, lambda config: config | {"mtp_num_hidden_layers": 1})
    *_, gemma = save_gemma(tmp_path / "gemma", "Gemma 4, MoE", tokenizer)
    whole, beside, assistant = (tmp_path / f"{name}.gguf" for name in ("whole", "beside", "assistant"))
    runs = [[qwen, whole], [gemma[1]["model"], assistant], [qwen, beside, "--mtp"]]
    runs = [[str(folder), "--outfile", str(path), "--outtype", "f32", *flags] for folder, path, *flags in runs]
    script = Path(__file__).with_name("convert.py")
    subprocess.run([sys.executable, script, os.environ["SUREFOOT_LLAMA_CPP_SOURCE"], json.dumps(runs)], check=True)
    assert_draft_alike((whole, MTP), (qwen, MTP))
    assert_draft_alike((qwen, {"model": beside}), (qwen, MTP))
    assert_draft_alike((gemma[0], {"model": assistant}), gemma)
