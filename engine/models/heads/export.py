"""Saves a trained head in the format of the speculators library."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.engine.models.heads.config import FORMAT_VERSION
from surefoot.spec_decode.training.head import ROPE_THETA, TargetParts, TrainableHead
from surefoot.spec_decode.training.tensor_files import save_tensors

_MARKOV_TABLE = "markov_head.markov_w1.weight"
_QUERIES = "layers.0.self_attn.q_proj.weight"
_OUTPUTS = "layers.0.self_attn.o_proj.weight"


class TargetIdentity(NamedTuple):
    """What the saved config says about the model that the head was trained for."""

    name: str
    fingerprint: str
    norm_fingerprint: str
    has_original_weights: bool
    architectures: list[str]
    context_length: int
    vocab_size: int  # as in the target's config, padding included


def save_head(
    folder: Path,
    head: TrainableHead,
    target: TargetParts,
    identity: TargetIdentity,
    draft_length: int,
    dtype: torch.dtype,
) -> None:
    """Writes a finished head's model.safetensors and config.json."""
    config = _config(head, target, identity, draft_length)
    draft_vocab = head.draft_vocab.cpu()
    weights = head.state_dict() | {"lm_head.weight": target.lm_head[draft_vocab]}
    if config["speculators_model_type"] == "eagle3":
        weights["embed_tokens.weight"] = _padded(target.embedding, identity.vocab_size)  # speculators shares none
        _fit_heads_to_llama(weights, config["transformer_layer_config"], target)
    if _MARKOV_TABLE in weights:
        weights[_MARKOV_TABLE] = _padded(weights[_MARKOV_TABLE], identity.vocab_size)
    tensors = {name: weight.to(dtype) for name, weight in weights.items()}
    if len(draft_vocab) < identity.vocab_size:  # vLLM refuses these beside a whole vocabulary
        tensors["d2t"] = draft_vocab - torch.arange(len(draft_vocab))  # draft id + d2t[draft id] = target id
        tensors["t2d"] = torch.isin(torch.arange(identity.vocab_size), draft_vocab)
    save_tensors(tensors, folder / "model.safetensors")

    config["dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _padded(matrix: Tensor, vocab_size: int) -> Tensor:
    """Adds zeros for the ids that only pad the target's vocabulary."""
    return functional.pad(matrix, (0, 0, 0, vocab_size - len(matrix)))


def _fit_heads_to_llama(weights: dict[str, Tensor], layer_config: dict[str, Any], target: TargetParts) -> None:
    """Adds query heads of zeros until their number divides the hidden size, which transformers demands of Llama."""
    kv_heads = target.num_kv_heads
    counts = range(target.num_heads, target.hidden_size + 1, kv_heads)
    num_heads = next((count for count in counts if target.hidden_size % count == 0), target.num_heads)
    extra_dims = (num_heads - target.num_heads) // kv_heads * target.head_dim  # in each KV head's group
    queries = weights[_QUERIES].unflatten(0, (kv_heads, -1))
    outputs = weights[_OUTPUTS].unflatten(1, (kv_heads, -1))
    weights[_QUERIES] = functional.pad(queries, (0, 0, 0, extra_dims)).flatten(0, 1)
    weights[_OUTPUTS] = functional.pad(outputs, (0, extra_dims)).flatten(1)
    layer_config["num_attention_heads"] = num_heads


def _config(head: TrainableHead, target: TargetParts, identity: TargetIdentity, draft_length: int) -> dict[str, Any]:
    """The names and fixed values here are the speculators format's, apart from the `surefoot_` keys."""
    config = head.saved_config()
    config["transformer_layer_config"] |= {
        "vocab_size": identity.vocab_size,
        "hidden_size": target.hidden_size,
        "num_attention_heads": target.num_heads,
        "num_key_value_heads": target.num_kv_heads,
        "head_dim": target.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": target.norm_eps,
        "max_position_embeddings": identity.context_length,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
    }
    proposal = {"proposal_type": "greedy", "speculative_tokens": draft_length}
    return config | {
        "speculators_config": {
            "algorithm": config["speculators_model_type"],
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": identity.name, "architectures": identity.architectures},
        },
        "draft_vocab_size": len(head.draft_vocab),
        "target_hidden_size": target.hidden_size,
        "surefoot_target_fingerprint": identity.fingerprint,
        "surefoot_target_norm_fingerprint": identity.norm_fingerprint,
        "surefoot_target_was_original": identity.has_original_weights,
        "surefoot_format_version": FORMAT_VERSION,
    }
