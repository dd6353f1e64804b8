"""Saves a checkpoint that has a published model's shape and random weights, for timing it where it cannot be fetched.

Each token keeps its own direction through the layers, so the routers spread tokens evenly over the experts. That is the
worst case for verifying a draft.
"""

import argparse
import json
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from surefoot.engine.models.generated.full_size import transformers_model

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-2B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
    "LFM2-8B-A1B": {
        "model_type": "lfm2_moe",
        "num_hidden_layers": 24,
        "layer_types": ["full_attention" if index in (2, 6, 10, 14, 18, 21) else "conv" for index in range(24)],
    },
}
"""As keys of config.json. Those that are left out have transformers' defaults."""

_WEIGHT_STD = 0.02
_OUTPUT_STD = 1e-4  # of what is added to the residual stream
_OUTPUT_NAMES = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "w2.weight")


def _random_weight(name: str, shape: torch.Size) -> Tensor:
    if len(shape) == 1:  # with signs in the final norm, a tied lm_head does not just repeat the last token
        return torch.randn(shape).mul_(_WEIGHT_STD if "bias" in name else 1).bfloat16()
    return torch.randn(shape).mul_(_OUTPUT_STD if name.endswith(_OUTPUT_NAMES) else _WEIGHT_STD).bfloat16()


def _fill_vocabulary(path: Path, size: int) -> None:
    """Gives every row of the lm_head a token, as the engine would skip the rows past the last one."""
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"[PAD{token}]": token for token in range(len(vocab), size)}
    path.write_text(json.dumps(tokenizer), encoding="utf-8")


def save_random_checkpoint(settings: dict[str, Any], tokenizer_name: str, folder: Path) -> None:
    """Writes a shard for each layer, so that the model is never in memory."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(**settings, **ids)
    model = transformers_model(config, torch.device("meta"))
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _fill_vocabulary(folder / "tokenizer.json", config.vocab_size)

    weights = revert_weight_conversion(model, model.state_dict())  # as they are named in published files
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    torch.manual_seed(0)
    weight_map: dict[str, str] = {}
    for number, (_, names) in enumerate(groupby(sorted(weights), lambda name: name.partition("layers.")[2][:2])):
        shard = {name: _random_weight(name, weights[name].shape) for name in names}
        filename = f"model-{number:05}.safetensors"
        save_file(shard, folder / filename)
        weight_map |= dict.fromkeys(shard, filename)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    save_random_checkpoint(SHAPES[args.shape], args.tokenizer, args.folder)


if __name__ == "__main__":
    main()
