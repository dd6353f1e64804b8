"""Files that llama.cpp's own converter makes from tiny checkpoints, against transformers.

SUREFOOT_LLAMA_CPP_SOURCE names llama.cpp's source folder. With -s, each case prints its largest logit difference.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from surefoot.engine.models.gguf.header import read_header
from tests.engine.models.gguf import family_files
from tests.helpers import tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("SUREFOOT_LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's source"),
]

FUSED = [f"{name} (fused)" for name in ("Mixtral", "Qwen3.5-MoE", "Gemma 4, MoE", "gpt-oss", "LFM2-MoE")]
MULTIMODAL = {"Qwen3-VL": "qwen3_vl", "Qwen3-VL-MoE": "qwen3_vl_moe"}
CASES = [*family_files.CONFIGS, *FUSED, *MULTIMODAL, "Qwen3.5 (MTP)", "Qwen3.5-MoE (MTP)", "gpt-oss (MXFP4)"]


def multimodal_model(vocab_size, model_type):
    text_config = {
        **{"vocab_size": vocab_size, "hidden_size": 48, "intermediate_size": 76, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256},
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]},
    }
    if model_type.endswith("moe"):
        text_config |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    vision_config = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    vision_config["deepstack_visual_indexes"] = [0]
    config = transformers.AutoConfig.for_model(model_type, text_config=text_config, vision_config=vision_config)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    return tiny.perturb(model, 0.25)


def add_mtp_layer(weights, config):
    """A copy of the layer that has attention."""
    config["mtp_num_hidden_layers"] = 1
    hidden_size = config["hidden_size"]
    for name in [name for name in weights if ".layers.1." in name]:
        weights[f"mtp.layers.0.{name.partition('.layers.1.')[2]}"] = weights[name].clone()
    weights["mtp.fc.weight"] = torch.ones(hidden_size, 2 * hidden_size)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        weights[f"mtp.{name}.weight"] = torch.ones(hidden_size)


def pack_experts(weights, config, model):
    """Gives the checkpoint random experts in MXFP4, and the model their values."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config["quantization_config"] = {"quant_method": "mxfp4"}
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weights.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(122, 125, blocks.shape[:3], dtype=torch.uint8)
            weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def save_checkpoint(folder, case, tokenizer):
    name, _, variant = case.removesuffix(")").partition(" (")
    if name in MULTIMODAL:
        model = multimodal_model(len(tokenizer), MULTIMODAL[name])
    else:
        model = family_files.random_model(len(tokenizer), name)
    tiny.save(folder, model, tokenizer)
    weights = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    if name == "Qwen3-VL-MoE":  # the converter takes only the published layout
        weights |= {name: values.mT.contiguous() for name, values in weights.items() if ".experts." in name}
    if variant == "MTP":
        add_mtp_layer(weights, config)
    if variant == "MXFP4":
        pack_experts(weights, config, model)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(scope="module")
def converted(tmp_path_factory, tokenizer):
    """By case, the file and the model that it was made from."""
    results = {}
    runs = []
    for case in CASES:
        folder = tmp_path_factory.mktemp("checkpoint")
        path = folder / "model.gguf"
        results[case] = path, save_checkpoint(folder, case, tokenizer)
        runs.append([str(folder), "--outfile", str(path), "--outtype", "f32"])
        if case in FUSED:
            runs[-1].append("--fuse-qkv")
        if case in ("Qwen3.5-MoE (fused)", "Gemma 4, MoE (fused)"):  # the converter refuses it for the others
            runs[-1].append("--fuse-gate-up-exps")
        if case.startswith("Qwen3.5") and "MTP" not in case:
            runs[-1].append("--no-mtp")
    script = Path(__file__).with_name("convert.py")
    command = [sys.executable, script, os.environ["SUREFOOT_LLAMA_CPP_SOURCE"], json.dumps(runs)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return results


@pytest.mark.parametrize("case", CASES)
def test_the_converters_file_gives_the_same_logits(converted, case):
    error = family_files.logit_error(*converted[case])
    print(f"{case}: {error:.1e}")
    assert error < family_files.TOLERANCE


@pytest.mark.parametrize("name", family_files.CONFIGS)
def test_the_other_tests_files_have_the_converters_tensors(converted, name):
    path, model = converted[name]
    ours = family_files.model_tensors(model)
    stored = read_header(path).tensors
    if "blk.0.ffn_gate_up_exps.weight" in stored:
        family_files.fuse(ours, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", dim=1)
    assert ours.keys() == stored.keys()
    for stored_name, tensor in stored.items():
        values = torch.from_numpy(tensor.map_rows().copy()).view(torch.float32)
        torch.testing.assert_close(values.flatten(), ours[stored_name].flatten(), msg=stored_name)
