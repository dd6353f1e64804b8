"""A model's size as transformers counts it, from the config alone."""

from typing import NamedTuple

import torch
import transformers


class ModelSize(NamedTuple):
    num_weights: int
    num_lm_head_weights: int
    weight_bytes: int
    kv_bytes_per_token: int


def model_size(model: str) -> ModelSize:
    config = transformers.AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    key_dims = sum(weight.shape[0] for name, weight in network.named_parameters() if name.endswith("k_proj.weight"))
    return ModelSize(
        num_weights=network.num_parameters(),
        num_lm_head_weights=config.vocab_size * config.hidden_size,
        weight_bytes=network.num_parameters() * config.dtype.itemsize,
        kv_bytes_per_token=2 * key_dims * config.dtype.itemsize,
    )
