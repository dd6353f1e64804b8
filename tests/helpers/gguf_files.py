"""Writes tiny models as GGUF files, with the gguf package's writer and its names for the tensors."""

import itertools
import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, TokenType

from tests.helpers import tiny

PACKED_TYPES = [
    Type[name]
    for name in (
        "Q4_K",
        "Q6_K",
        "Q8_0",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q2_K",
        "Q3_K",
        "Q5_K",
        "IQ4_NL",
        "IQ4_XS",
        "MXFP4",
    )
]
_SCALE_OFFSETS = {  # of a block's float16 fields, where they are not just its first two bytes
    **dict.fromkeys((Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K), (0, 2)),
    **dict.fromkeys((Type.Q3_K, Type.Q6_K, Type.TQ1_0, Type.TQ2_0), (-2,)),
    Type.Q2_K: (-4, -2),
}
_FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_WEIGHT_STD = 0.08


def wide_model(vocab_size, family="llama", **overrides):
    """A model whose rows are whole blocks of every type."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    return tiny.random_model(vocab_size, family, sharpness=_WEIGHT_STD, **sizes | overrides)


def random_blocks(rng, kind, outputs, inputs):
    """[outputs, bytes] of random integers, with scales that give the weights a sensible size."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (outputs * inputs // block_size, block_bytes), dtype=np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = rng.integers(120, 123, len(blocks))
        return blocks.reshape(outputs, -1)
    scales = rng.uniform(0.5, 1, len(blocks)) * rng.choice([-1, 1], len(blocks))
    for _ in ("measure", "correct"):
        for offset in _SCALE_OFFSETS.get(kind, (0,)):
            blocks[:, offset:][:, :2] = (scales * rng.uniform(0.8, 1)).astype(np.float16)[:, None].view(np.uint8)
        scales *= _WEIGHT_STD / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(outputs, -1)


def tokenizer_metadata(tokenizer):
    """The entries for a byte-level tokenizer that splits as GPT-2's does."""
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.all_special_tokens
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [
            int(TokenType.CONTROL if text in special else TokenType.NORMAL) for text in tokens
        ],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def model_metadata(config):
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    return {f"{_architecture(config)}.{key}": value for key, value in settings.items()}


def model_tensors(model, types=(Type.F32,)):
    """By GGUF name, each tensor's [rows, bytes] and type. The matrices take `types` in turn.

    A block type gets random blocks, and the model's own weights are set to the values that the file holds.
    """
    config = model.config
    architecture = _architecture(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    rng = np.random.default_rng(0)
    kinds = itertools.cycle(types)
    tensors = {}
    for name, weight in model.named_parameters():
        kind = next(kinds) if weight.dim() == 2 else Type.F32
        if kind in _FLOAT_TYPES:
            weight.data = weight.data.to(_FLOAT_TYPES[kind]).float()
            rows = weight.data.to(_FLOAT_TYPES[kind]).view(len(weight), -1).view(torch.uint8).numpy()
        else:
            rows = random_blocks(rng, kind, *weight.shape)
            weight.data = torch.from_numpy(gguf.dequantize(rows, kind))
        if architecture == "llama" and (".q_proj" in name or ".k_proj" in name):
            heads = config.num_attention_heads if ".q_proj" in name else config.num_key_value_heads
            first_halves, second_halves = np.split(rows.reshape(heads, -1, rows.shape[1]), 2, axis=1)
            rows = np.stack([first_halves, second_halves], axis=2).reshape(rows.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = (rows if weight.dim() == 2 else rows.flatten(), kind)
    return tensors


def vector(values):
    return np.asarray(values, np.float32).view(np.uint8), Type.F32


def write(path, metadata, tensors=None, architecture="llama", **writer_options):
    """Leaves out the entries that are None. Returns the path of the file, or of its first shard."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(writer.format_shard_names(path)[0])


def save(path, model, tokenizer, types=(Type.F32,), metadata=None, tensors=None, **writer_options):
    """`metadata` and `tensors` add entries or replace them, and remove those that they give as None."""
    all_metadata = model_metadata(model.config) | tokenizer_metadata(tokenizer) | (metadata or {})
    all_tensors = model_tensors(model, types) | (tensors or {})
    return write(path, all_metadata, all_tensors, **{"architecture": _architecture(model.config)} | writer_options)


def _architecture(config):
    return "llama" if config.model_type == "mistral" else config.model_type
