"""Heads with random weights, in their published layouts. A function that saves one returns its speculative_config."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from surefoot.engine.models.generated.tiny_models import randomize

Shapes = dict[str, list[int]]

_TINY_STD = 0.25
_TINY_RANK = 8
_TINY_CONV_GROUP = 8


def save_head(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")


def random_weights(
    shapes: Shapes, std: float, generator: torch.Generator | None = None, **options: Any
) -> dict[str, Tensor]:
    """Norms are near 1. `options` give the dtype, and the device that draws the numbers."""
    return {
        name: torch.empty(shape, **options).normal_("norm" in name, std, generator=generator).cpu()
        for name, shape in shapes.items()
    }


def save_eagle_head(folder: Path, model: Any, method: str) -> dict[str, Any]:
    """Saves an "eagle" or "eagle3" head made from the model's first layer, and returns its speculative_config."""
    speculative_config: dict[str, Any] = {"method": method, "model": str(folder)}
    config = model.config.to_dict() | {"num_hidden_layers": 1}
    if method == "eagle":
        weights = _eagle_weights(model)
    else:
        weights = _eagle3_weights(model)
        config["draft_vocab_size"] = len(weights["d2t"])
        speculative_config["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    save_head(folder, config, weights)
    return speculative_config


def _first_layer_weights(model: Any) -> dict[str, Tensor]:
    return {name: weight.clone() for name, weight in model.model.layers[0].state_dict().items()}


def _eagle_weights(model: Any) -> dict[str, Tensor]:
    hidden_size = model.config.hidden_size
    layer = _first_layer_weights(model)
    del layer["input_layernorm.weight"]  # an EAGLE-1 head has no norm before its attention
    return {
        **{f"layers.0.{name}": weight for name, weight in layer.items()},
        "fc.weight": torch.eye(hidden_size, 2 * hidden_size) + 0.01,
        "fc.bias": torch.zeros(hidden_size),
    }


def _eagle3_weights(model: Any) -> dict[str, Tensor]:
    """The head's draft vocabulary is the even token ids."""
    hidden_size = model.config.hidden_size
    vocab_size = model.config.vocab_size
    layer = _first_layer_weights(model)
    for projection in "qkv":  # an EAGLE-3 head's attention reads the embedding and the hidden state side by side
        name = f"self_attn.{projection}_proj.weight"
        layer[name] = torch.cat([layer[name], layer[name] / 8], dim=1)
    target_ids = torch.arange(0, vocab_size, 2)
    return {
        **{f"midlayer.{name}": weight for name, weight in layer.items()},
        "midlayer.hidden_norm.weight": torch.ones(hidden_size),
        "norm.weight": torch.ones(hidden_size),
        "fc.weight": torch.eye(hidden_size, 3 * hidden_size),
        "lm_head.weight": model.lm_head.weight.detach()[target_ids],
        "d2t": target_ids - torch.arange(len(target_ids)),  # the offset from each draft id to its target id
        "t2d": torch.arange(vocab_size) % 2 == 0,  # whether each target id is in the draft vocabulary
    }


def dflash_config(target_config: Any, method: str, target_layer_ids: list[int], **settings: Any) -> dict[str, Any]:
    """The config of a "dflash", "dflash2" or "dspark" head with the target's sizes, unless `settings` give others."""
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    classes = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "DSparkDraftModel"}
    return {
        "architectures": [classes[method]],
        "model_type": "qwen3",
        **{size: getattr(target_config, size) for size in sizes},
        "target_layer_ids": target_layer_ids,
        "mask_token_id": 0,
        **settings,
    }


def dflash_shapes(config: dict[str, Any]) -> Shapes:
    """The tensors of a head from `dflash_config`. DSpark's and DFlash2's are there if it gives their ranks."""
    hidden_size = config["hidden_size"]
    vocab_size = config["vocab_size"]
    head_dim = config["head_dim"]
    query_dims = config["num_attention_heads"] * head_dim
    kv_dims = config["num_key_value_heads"] * head_dim
    layer = {
        "input_layernorm.weight": [hidden_size],
        "self_attn.q_proj.weight": [query_dims, hidden_size],
        "self_attn.k_proj.weight": [kv_dims, hidden_size],
        "self_attn.v_proj.weight": [kv_dims, hidden_size],
        "self_attn.o_proj.weight": [hidden_size, query_dims],
        "self_attn.q_norm.weight": [head_dim],
        "self_attn.k_norm.weight": [head_dim],
        "post_attention_layernorm.weight": [hidden_size],
        "mlp.gate_proj.weight": [config["intermediate_size"], hidden_size],
        "mlp.up_proj.weight": [config["intermediate_size"], hidden_size],
        "mlp.down_proj.weight": [hidden_size, config["intermediate_size"]],
    }
    shapes = {
        "fc.weight": [hidden_size, len(config["target_layer_ids"]) * hidden_size],
        "hidden_norm.weight": [hidden_size],
        "norm.weight": [hidden_size],
    }
    if rank := config.get("markov_rank"):
        shapes["markov_head.markov_w1.weight"] = shapes["markov_head.markov_w2.weight"] = [vocab_size, rank]
        shapes["confidence_head.proj.weight"] = [1, hidden_size + rank]
        shapes["confidence_head.proj.bias"] = [1]
    if rank := config.get("selector_rank"):
        taps = config["conv_kernel_size"]
        for name in ("attention_conv", "mlp_conv"):
            layer[f"{name}.base_kernel"] = [2, taps, hidden_size]
            layer[f"{name}.kernel_projection.weight"] = [
                2 * taps * hidden_size // config["conv_group_size"],
                hidden_size,
            ]
        for name in ("predecessor", "successor"):
            shapes[f"candidate_selector.{name}_codebook"] = [vocab_size, rank]
        shapes["candidate_selector.hidden_projection.weight"] = [rank, hidden_size]
    layers = range(config["num_hidden_layers"])
    return shapes | {f"layers.{index}.{name}": shape for index in layers for name, shape in layer.items()}


def save_dflash_head(folder: Path, model: Any, method: str) -> dict[str, Any]:
    """Saves a tiny "dflash", "dflash2" or "dspark" head, with one layer and a block of 5."""
    selector = {
        "selector_rank": _TINY_RANK,
        "selector_top_k": 3,
        "conv_kernel_size": 2,
        "conv_group_size": _TINY_CONV_GROUP,
    }
    settings = {"dflash2": selector, "dspark": {"markov_rank": _TINY_RANK}}.get(method, {})
    config = dflash_config(model.config, method, [0, 1], num_hidden_layers=1, head_dim=16, block_size=5, **settings)
    save_head(folder, config, random_weights(dflash_shapes(config), _TINY_STD, torch.Generator().manual_seed(0)))
    return {"method": method, "model": str(folder)}


def mtp_weights(model: Any) -> dict[str, Tensor]:
    """An MTP head for a tiny Qwen3.5, under `mtp.`."""
    hidden_size = model.config.hidden_size
    layer = model.model.layers[model.config.layer_types.index("full_attention")].state_dict()
    shapes = {f"layers.0.{name}": list(weight.shape) for name, weight in layer.items()}
    shapes |= {f"{name}.weight": [hidden_size] for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["fc.weight"] = [hidden_size, 2 * hidden_size]
    weights = random_weights(shapes, _TINY_STD, torch.Generator().manual_seed(0))
    return {f"mtp.{name}": weight - float("norm" in name) for name, weight in weights.items()}  # its norms add 1


def add_mtp_head(folder: Path, model: Any) -> dict[str, Any]:
    """Adds `mtp_weights` to the checkpoint that the model was saved as."""
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(weights | mtp_weights(model), path, {"format": "pt"})
    return {"method": "mtp"}


def random_assistant(model: Any, num_centroids: int = 0) -> Any:
    """transformers' assistant for a tiny Gemma 4. With centroids, it scores the tokens of half of them."""
    unused_parts = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_kv_shared_layers": model.config.num_hidden_layers}
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant",
        text_config=model.config.to_dict() | unused_parts | sizes | {"enable_moe_block": False},
        backbone_hidden_size=model.config.hidden_size,
        use_ordered_embeddings=num_centroids > 0,
        num_centroids=num_centroids,
        centroid_intermediate_top_k=num_centroids // 2,
    )
    torch.manual_seed(0)
    assistant = randomize(transformers.AutoModelForCausalLM.from_config(config).eval(), _TINY_STD)
    if num_centroids:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(model.config.vocab_size))
    return assistant


def save_assistant(folder: Path, assistant: Any) -> dict[str, Any]:
    assistant.save_pretrained(folder)
    return {"method": "mtp", "model": str(folder)}
