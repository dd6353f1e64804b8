"""Holds format version 1 of a training folder, so that stored runs resume and stored heads load.

The names are written out here rather than imported, so that renaming one in the source fails a test.
"""

import json
import shutil
from unittest.mock import ANY

import pytest
import torch
from safetensors.torch import load_file

from surefoot.engine.cli.main import main
from tests.helpers import tiny
from tests.helpers.head_oracles import edit_weights
from tests.helpers.proposers import first_logits

NUM_OWN_PROMPTS = 8  # the eighth is held out
NUM_GENERATED_PROMPTS = 40  # the fortieth is held out
PROMPTS_DIGEST = "c540ff30f3702e52a60b3ebc8a7af9d09427cd70677123b91078165c331acba8"
PARAMETERS = {
    "fc.weight",
    "fc_norm.0.weight",
    "fc_norm.1.weight",
    "fc_norm.2.weight",
    "layers.0.hidden_norm.weight",
    "layers.0.input_layernorm.weight",
    "layers.0.mlp.down_proj.weight",
    "layers.0.mlp.gate_proj.weight",
    "layers.0.mlp.up_proj.weight",
    "layers.0.post_attention_layernorm.weight",
    "layers.0.self_attn.k_proj.weight",
    "layers.0.self_attn.o_proj.weight",
    "layers.0.self_attn.q_proj.weight",
    "layers.0.self_attn.v_proj.weight",
    "norm.weight",
}


@pytest.fixture(scope="module")
def folder(learnable_target, tmp_path_factory):
    """The output of a short run that kept its work."""
    rows = [
        {"messages": tiny.user(f"the cat {number}"), "schema": {"const": "red"}} for number in range(NUM_OWN_PROMPTS)
    ]
    output = tmp_path_factory.mktemp("run") / "head"
    prompts = output.with_name("prompts.jsonl")
    prompts.write_text("\n".join(map(json.dumps, rows)))
    assert train(learnable_target, output, prompts) == 0
    return output


def train(model, output, prompts, *flags):
    arguments = ["train-head", model, "--prompts", str(prompts), "--output", str(output), "--keep-work"]
    arguments += ["--generated", str(NUM_GENERATED_PROMPTS), "--max-tokens", "6", "--draft-vocab-size", "200"]
    return main([*arguments, "--epochs", "1", *flags])


def test_file_names(folder):
    assert {path.name for path in folder.iterdir()} == {"config.json", "model.safetensors", "held-out.jsonl", "work"}
    assert {path.name for path in (folder / "work").iterdir()} == {
        "progress.json",
        "fitting.safetensors",
        *(f"{number:08}.own.safetensors" for number in range(7)),
        "00000007.own-held-out.safetensors",
        *(f"{number:08}.generated.safetensors" for number in range(39)),
        "00000039.generated-held-out.safetensors",
    }


def test_progress_keys(folder):
    fingerprint = json.loads((folder / "config.json").read_text())["surefoot_target_fingerprint"]
    assert json.loads((folder / "work" / "progress.json").read_text()) == {
        "format_version": 1,
        "identity": {
            "model": fingerprint,
            "seed": 0,
            "set of prompts": PROMPTS_DIGEST,
            "max_tokens": 6,
            "draft_vocab_size": 200,
        },
        "recording": ANY,
    }


def test_example_tensors(folder):
    tensors = load_file(folder / "work" / "00000000.own.safetensors")
    length = len(tensors["tokens"])
    reply_length = len(tensors["mask_of"])
    num_masks = int(tensors["mask_of"].max()) + 1
    assert {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()} == {
        "tokens": (torch.int64, (length,)),
        "features": (torch.bfloat16, (length - 1, 3, 48)),
        "likeliest": (torch.int64, (reply_length, 16)),
        "logprobs": (torch.float32, (reply_length, 16)),
        "masks": (torch.int32, (num_masks, 10)),
        "mask_of": (torch.int64, (reply_length,)),
    }
    assert torch.equal(tensors["likeliest"][:, 0], tensors["tokens"][-reply_length:])


def test_checkpoint_tensors(folder):
    tensors = load_file(folder / "work" / "fitting.safetensors")
    optimizer_state = {f"{name}:{key}" for name in PARAMETERS for key in ("step", "exp_avg", "exp_avg_sq")}
    assert tensors.keys() == {"token_ids", "done", *PARAMETERS, *optimizer_state}
    num_updates, _seconds = tensors["done"].tolist()
    assert num_updates == 7  # 53 examples, the user's counting twice, in batches of 8


def test_eagle_head_tensors(folder):
    names = {*PARAMETERS, "embed_tokens.weight", "lm_head.weight", "d2t", "t2d"}
    assert load_file(folder / "model.safetensors").keys() == names


def test_an_eagle_head_that_was_saved_without_an_embedding_drafts_alike(folder, learnable_target, tmp_path):
    older = shutil.copytree(folder, tmp_path / "older", ignore=shutil.ignore_patterns("work"))
    edit_weights(older, lambda weights: weights | {"embed_tokens.weight": None})
    assert first_logits(learnable_target, {"model": older}).equal(first_logits(learnable_target, {"model": folder}))


def test_dspark_checkpoint_tensors(folder, learnable_target, tmp_path):
    shutil.copytree(folder / "work", tmp_path / "work")
    assert train(learnable_target, tmp_path, folder.with_name("prompts.jsonl"), "--method", "dspark") == 0
    layer = {name.removeprefix("layers.0.") for name in PARAMETERS if name.startswith("layers.0.")} - {
        "hidden_norm.weight"
    }
    layer |= {"self_attn.q_norm.weight", "self_attn.k_norm.weight"}
    names = {f"layers.{index}.{name}" for index in range(2) for name in layer}
    names |= {f"markov_network.{name}.weight" for name in ("norm", "gate_proj", "up_proj", "down_proj")}
    names |= {
        "fc.weight",
        "hidden_norm.weight",
        "norm.weight",
        "confidence_head.proj.weight",
        "confidence_head.proj.bias",
    }
    optimizer_state = {f"{name}:{key}" for name in names for key in ("step", "exp_avg", "exp_avg_sq")}
    tensors = load_file(tmp_path / "work" / "fitting-dspark.safetensors")
    assert tensors.keys() == {"token_ids", "done", "aux_scales", *names, *optimizer_state}
    assert json.loads((tmp_path / "config.json").read_text())["surefoot_format_version"] == 1


def test_eagle_head_config(folder, learnable_target):
    assert json.loads((folder / "config.json").read_text()) == {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 5}],
            "verifier": {"name_or_path": learnable_target, "architectures": ["LlamaForCausalLM"]},
        },
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": 296,
            "hidden_size": 48,
            "intermediate_size": 76,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 12,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 2048,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
        },
        "target_hidden_size": 48,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        "fc_norm": True,
        "norm_before_residual": True,
        "norm_output": False,
        "surefoot_target_fingerprint": ANY,
        "surefoot_target_norm_fingerprint": ANY,
        "surefoot_target_was_original": True,
        "surefoot_format_version": 1,
        "draft_vocab_size": 200,
        "dtype": "float32",
    }
