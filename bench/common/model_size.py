"""A model's size: from a GGUF file's table of tensors, or else as transformers counts it from the config."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from surefoot.engine.models.gguf.families.registry import read_family
from surefoot.engine.models.gguf.header import read_header
from surefoot.errors import ModelError, one_line

_GGUF_KV_BYTES = 2  # for each number in the KV cache, of a quantized or 16-bit file
_FILE_ALLOWANCE = 1.15
_RUNTIME_BYTES = 0.7e9


class ModelSize(NamedTuple):
    num_weights: int  # that multiply each token, so without embeddings that are only looked up, or idle experts
    num_lm_head_weights: int
    weight_bytes: int  # of all the weights; for GGUF, the file's size
    bytes_read_per_token: int  # of the weights that multiply it
    kv_bytes_per_token: int
    query_dims: int  # summed over the layers


def is_gguf(model: str) -> bool:
    """Whether the model is a GGUF file on this machine. Any other model is a folder or a hub name."""
    return model.endswith(".gguf") or Path(model).is_file()


def memory_limit(weight_bytes: int, kv_bytes: int) -> float:
    """The most bytes that an engine is meant to have resident, with this much KV cache in use."""
    return _FILE_ALLOWANCE * weight_bytes + kv_bytes + _RUNTIME_BYTES


@functools.cache
def model_size(model: str) -> ModelSize:
    return _size_from_gguf(model) if is_gguf(model) else _size_from_config(model)


def _size_from_config(model: str) -> ModelSize:
    try:
        config = transformers.AutoConfig.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"cannot read the config of {model!r} ({one_line(error)}); give a GGUF model by its path"
        ) from None
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)

    def count_rows(suffix: str) -> int:
        return sum(weight.shape[0] for name, weight in network.named_parameters() if name.endswith(suffix))

    num_lm_head_weights = config.vocab_size * config.hidden_size
    num_weights = network.num_parameters() - (0 if config.tie_word_embeddings else num_lm_head_weights)
    return ModelSize(
        num_weights=num_weights,
        num_lm_head_weights=num_lm_head_weights,
        weight_bytes=network.num_parameters() * config.dtype.itemsize,
        bytes_read_per_token=num_weights * config.dtype.itemsize,
        kv_bytes_per_token=2 * count_rows("k_proj.weight") * config.dtype.itemsize,
        query_dims=count_rows("q_proj.weight"),
    )


def _size_from_gguf(model: str) -> ModelSize:
    """Counts only the experts that a token takes, and no MTP layers. A layer with a window counts as one without."""
    header = read_header(Path(model).expanduser())
    family = read_family(header)
    tensors = dict(family.tensors)
    lm_head = tensors.get("output.weight") or tensors["token_embd.weight"]
    tensors.pop("per_layer_token_embd.weight", None)
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]

    expert_names = {part.stored_name for name, part in family.parts.items() if ".experts." in name}
    top_k = family.settings.get("expert_used_count", int, 0)

    def per_token(name: str, amount: int) -> int:
        return amount * top_k // family.num_experts if name in expert_names else amount

    attention_layers = [layer for layer in range(family.num_layers) if family.has_tensor(layer, "attn_output.weight")]
    num_kv_layers = family.num_layers - family.config.get("num_kv_shared_layers", 0)
    key_dims = sum(math.prod(family.head_sizes(layer)) for layer in attention_layers if layer < num_kv_layers)
    return ModelSize(
        num_weights=sum(per_token(name, math.prod(tensor.shape)) for name, tensor in tensors.items()),
        num_lm_head_weights=math.prod(lm_head.shape),
        weight_bytes=sum(path.stat().st_size for path in {tensor.path for tensor in header.tensors.values()}),
        bytes_read_per_token=sum(per_token(name, tensor.nbytes) for name, tensor in tensors.items()),
        kv_bytes_per_token=2 * key_dims * _GGUF_KV_BYTES,
        query_dims=sum(tensors[f"blk.{layer}.attn_output.weight"].shape[1] for layer in attention_layers),
    )
