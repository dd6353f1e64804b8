"""Saves a trained EAGLE head in the format of the speculators library."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from surefoot.spec_decode.training.network import ROPE_THETA, TargetParts, TrainableEagleHead
from surefoot.spec_decode.training.tensor_files import save_tensors

FORMAT_VERSION = 1

# The speculators format requires a transformers model type for the EAGLE head's own layer. It describes the layer in
# network.py, whatever the target's family.
_LAYER_MODEL_TYPE = "llama"


class TargetIdentity(NamedTuple):
    """What the saved config says about the model that the EAGLE head was trained for."""

    name: str
    fingerprint: str
    norm_fingerprint: str
    has_original_weights: bool
    architectures: list[str]
    context_length: int
    vocab_size: int  # as in the target's config, padding included


def save_eagle_head(
    folder: Path,
    eagle_head: TrainableEagleHead,
    target: TargetParts,
    identity: TargetIdentity,
    draft_length: int,
    dtype: torch.dtype,
) -> None:
    """Writes model.safetensors and config.json. The embedding is left out, since it is the target's."""
    draft_vocab = eagle_head.draft_vocab.cpu()
    is_in_draft_vocab = torch.zeros(identity.vocab_size, dtype=torch.bool)
    is_in_draft_vocab[draft_vocab] = True

    tensors = {name: weight.to(dtype) for name, weight in eagle_head.state_dict().items()}
    tensors["lm_head.weight"] = target.lm_head[draft_vocab].to(dtype)
    tensors["d2t"] = draft_vocab - torch.arange(len(draft_vocab))  # draft id + d2t[draft id] = target id
    tensors["t2d"] = is_in_draft_vocab
    save_tensors(tensors, folder / "model.safetensors")

    config = _config(target, identity, draft_length)
    config["draft_vocab_size"] = len(draft_vocab)
    config["dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _config(target: TargetParts, identity: TargetIdentity, draft_length: int) -> dict[str, Any]:
    """The names and fixed values here are the speculators format's, apart from the `surefoot_` keys."""
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_length}],
            "verifier": {"name_or_path": identity.name, "architectures": identity.architectures},
        },
        "transformer_layer_config": {
            "model_type": _LAYER_MODEL_TYPE,
            "vocab_size": identity.vocab_size,
            "hidden_size": target.hidden_size,
            "intermediate_size": target.intermediate_size,
            "num_hidden_layers": 1,
            "num_attention_heads": target.num_heads,
            "num_key_value_heads": target.num_kv_heads,
            "head_dim": target.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": target.norm_eps,
            "max_position_embeddings": identity.context_length,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
        },
        "target_hidden_size": target.hidden_size,
        "eagle_aux_hidden_state_layer_ids": list(target.aux_hidden_state_layers),
        "fc_norm": True,
        "norm_before_residual": True,
        "norm_output": False,
        "surefoot_target_fingerprint": identity.fingerprint,
        "surefoot_target_norm_fingerprint": identity.norm_fingerprint,
        "surefoot_target_was_original": identity.has_original_weights,
        "surefoot_format_version": FORMAT_VERSION,
    }
