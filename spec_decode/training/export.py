"""Saves a head in the layout of the speculators library."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from surefoot.spec_decode.training.examples import save_whole
from surefoot.spec_decode.training.network import ROPE_THETA, Head, Target

FORMAT_VERSION = 1


class Origin(NamedTuple):
    """The model that a head was trained for."""

    name: str
    fingerprint: str
    architectures: list[str]
    context_length: int
    vocab_size: int  # as its config has it, padding included


def save_head(folder: Path, head: Head, target: Target, origin: Origin, drafts: int, dtype: torch.dtype) -> None:
    members = torch.zeros(origin.vocab_size, dtype=torch.bool)
    token_ids = head.token_ids.cpu()
    members[token_ids] = True
    tensors = {name: weight.to(dtype) for name, weight in head.state_dict().items()}
    tensors["lm_head.weight"] = target.output_layer[token_ids].to(dtype)
    tensors |= {"d2t": token_ids - torch.arange(len(token_ids)), "t2d": members}
    save_whole(tensors, folder / "model.safetensors")
    config = {**_config(target, origin, drafts), "draft_vocab_size": len(token_ids), "dtype": str(dtype).split(".")[1]}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _config(target: Target, origin: Origin, drafts: int) -> dict[str, Any]:
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"name_or_path": origin.name, "architectures": origin.architectures},
        },
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": origin.vocab_size,
            "hidden_size": len(target.final_norm),
            "intermediate_size": target.intermediate_size,
            "num_hidden_layers": 1,
            "num_attention_heads": target.heads,
            "num_key_value_heads": target.kv_heads,
            "head_dim": target.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": target.norm_eps,
            "max_position_embeddings": origin.context_length,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
        },
        "target_hidden_size": len(target.final_norm),
        "eagle_aux_hidden_state_layer_ids": list(target.taps),
        "fc_norm": True,
        "norm_before_residual": True,
        "norm_output": False,
        "surefoot_target_fingerprint": origin.fingerprint,
        "surefoot_format_version": FORMAT_VERSION,
    }
