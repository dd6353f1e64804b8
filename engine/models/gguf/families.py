"""Turns a GGUF architecture's settings and tensor names into those of transformers, which the decoder reads.

An architecture is a subclass of `GGUFFamily` and a line in `GGUF_FAMILIES`. A setting or a tensor that its class does
not read is refused.
"""

import re
import reprlib
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.engine.models.gguf.header import Header
from surefoot.errors import ModelError

ROPE_FACTORS = "rope_freqs.weight"
"""Llama 3's RoPE scaling, as a divisor for each frequency. It keeps its GGUF name."""

_LAYER_TENSOR = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(\w+)\.(weight|bias)")
_OUTER_NAMES = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    ROPE_FACTORS: ROPE_FACTORS,
}
_MAX_CONTEXT = 1 << 22  # RoPE's table has a row for each position, so a damaged length must not reach it
_YARN_NAMES = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}

# Settings that do not bear on the output, and others with the value at which they change nothing.
_DESCRIPTIVE_SETTINGS = {
    *("vocab_size", "rope.scaling.finetuned", "tensor_data_layout", "attention.layer_norm_epsilon"),
    # The converter writes these for any model whose config has them, and llama.cpp ignores them for these families.
    *("use_parallel_residual", "rope.freq_base_swa", "rope.dimension_sections"),
    *("expert_group_count", "expert_group_used_count", "expert_gating_func"),
    # So too this one, which may be YaRN's whole factor or a multiplier of it: the file does not say which.
    "rope.scaling.yarn_attn_factor",
}
_NEUTRAL_SETTINGS = {
    "expert_count": 0,
    "expert_used_count": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


class Part(NamedTuple):
    """One of the model's tensors, as rows of a stored one."""

    stored_name: str
    rows: NDArray[np.int64] | None = None  # all of them, in their order, if None


class GGUFFamily:
    """One file's config and tensor names. This class has Llama's layers, with their rows as in transformers."""

    model_type: ClassVar[str]
    model_class: ClassVar[str]
    interleaves_rope_pairs: ClassVar[bool] = False  # whether the converter has reordered the rows of Q and K
    layer_names: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }

    def __init__(self, header: Header, architecture: str) -> None:
        self.tensors = header.tensors
        self.settings = header.metadata.section(architecture)
        self.config = self.read_config()
        """What config.json would hold, with no field left to a default."""
        for key, value in self.settings.unread().items():
            if key not in _DESCRIPTIVE_SETTINGS and value != _NEUTRAL_SETTINGS.get(key):
                raise self.settings.unsupported_error(f"the setting {key[:80]!r} = {reprlib.repr(value)}")
        self.parts = self._all_parts()
        """By the names that transformers gives the tensors."""

    def read_config(self) -> dict[str, Any]:
        settings = self.settings
        if "token_embd.weight" not in self.tensors:
            raise ModelError(f"{settings.file_name!r} holds no model, as it has no token_embd.weight; give a model")
        hidden_size = settings.positive("embedding_length", int)
        heads = settings.positive("attention.head_count", int)
        head_dim = settings.positive("attention.key_length", int, hidden_size // heads)
        for key in ("attention.value_length", "rope.dimension_count"):
            if settings.get(key, int, head_dim) != head_dim:
                raise settings.unsupported_error(f"a {key} that is not its heads' size")
        context_length = settings.positive("context_length", int)
        rope = self._read_rope(context_length)
        if max(context_length, rope.get("factor", 1) * rope.get("original_max_position_embeddings", 0)) > _MAX_CONTEXT:
            raise settings.unsupported_error(f"a context of over {_MAX_CONTEXT} tokens")
        return {
            "model_type": self.model_type,
            "architectures": [self.model_class],
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "hidden_size": hidden_size,
            "intermediate_size": settings.positive("feed_forward_length", int),
            "num_hidden_layers": self._read_num_layers(),
            "num_attention_heads": heads,
            "num_key_value_heads": settings.positive("attention.head_count_kv", int, heads),
            "head_dim": head_dim,
            "hidden_act": "silu",
            "max_position_embeddings": context_length,
            "rms_norm_eps": settings.positive("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": rope,
            "tie_word_embeddings": "output.weight" not in self.tensors,
        }

    def _read_num_layers(self) -> int:
        num_layers = self.settings.positive("block_count", int)
        layers = {int(match[1]) for match in map(_LAYER_TENSOR.fullmatch, self.tensors) if match}
        if len(layers) != num_layers or max(layers) >= num_layers:
            raise self.settings.damaged_error(f"it has tensors for {len(layers)} layers, and calls for {num_layers}")
        return num_layers

    def _read_rope(self, context_length: int) -> dict[str, Any]:
        """A factor with no type is linear scaling, and a factor of 0 is none."""
        settings = self.settings
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": settings.positive("rope.freq_base", float, 1e4)}
        scaling = settings.get("rope.scaling.type", str, "linear")
        factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0.0))
        original_length = settings.get("rope.scaling.original_context_length", int, 0) or context_length
        if scaling not in ("none", "linear", "yarn"):
            raise settings.unsupported_error(f"RoPE of type {scaling[:80]!r}")
        if scaling == "none" or factor in (0, 1):
            return rope
        if not 0 < factor < _MAX_CONTEXT:
            raise settings.damaged_error(f"its RoPE's factor is {factor}")
        rope |= {"rope_type": scaling, "factor": factor}
        if scaling == "yarn":
            rope["original_max_position_embeddings"] = original_length
            for key, name in _YARN_NAMES.items():
                if f"rope.scaling.{key}" in settings:
                    rope[name] = settings.positive(f"rope.scaling.{key}", float)
        return rope

    def layer_parts(self, stored_name: str, kind: str) -> dict[str, Part]:
        """What a layer's tensor of this kind, such as attn_q, holds. Empty if the family has no such tensor."""
        heads = self.config["num_attention_heads"]
        kv_heads = self.config["num_key_value_heads"]
        heads_by_kind = {"attn_q": heads, "attn_k": kv_heads, "attn_v": kv_heads}
        if kind == "attn_qkv":
            return self._head_parts(stored_name, heads_by_kind)
        if kind in heads_by_kind:
            return self._head_parts(stored_name, {kind: heads_by_kind[kind]})
        return {self.layer_names[kind]: Part(stored_name)} if kind in self.layer_names else {}

    def _head_parts(self, stored_name: str, heads_by_kind: dict[str, int]) -> dict[str, Part]:
        """Cuts a tensor into the projections that it holds end to end, each with its rows in transformers' order."""
        head_dim = self.config["head_dim"]
        if self.tensors[stored_name].shape[0] != head_dim * sum(heads_by_kind.values()) or head_dim % 2:
            raise self.settings.damaged_error(f"the shape of {stored_name!r} does not fit its heads")
        parts = {}
        start = 0
        for kind, heads in heads_by_kind.items():
            rows = np.arange(start, start + heads * head_dim)
            start += len(rows)
            if self.interleaves_rope_pairs and kind != "attn_v":
                rows = rows.reshape(heads, -1, 2).swapaxes(1, 2).flatten()  # a head's even rows, then its odd ones
            parts[self.layer_names[kind]] = Part(stored_name, rows)
        return parts

    def _all_parts(self) -> dict[str, Part]:
        parts: dict[str, Part] = {}
        for stored_name in self.tensors:
            found = {_OUTER_NAMES[stored_name]: Part(stored_name)} if stored_name in _OUTER_NAMES else {}
            if match := _LAYER_TENSOR.fullmatch(stored_name):
                layer, kind, suffix = match.groups()
                for name, part in self.layer_parts(stored_name, kind).items():
                    found[f"model.layers.{layer}.{name}.{suffix}"] = part
            if not found or not found.keys().isdisjoint(parts):
                raise self.settings.unsupported_error(f"the tensor {stored_name[:80]!r}")
            parts |= found
        return parts


class GGUFLlama(GGUFFamily):
    """Llama, SmolLM2 and Mistral, which GGUF does not tell apart."""

    model_type = "llama"
    model_class = "LlamaForCausalLM"
    interleaves_rope_pairs = True

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        if self.settings.get("attention.sliding_window", int, 0):
            window = self.settings.positive("attention.sliding_window", int)
            config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": window}
        return config


class GGUFQwen2(GGUFFamily):
    model_type = "qwen2"
    model_class = "Qwen2ForCausalLM"

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        return {**config, "layer_types": ["full_attention"] * config["num_hidden_layers"]}


class GGUFQwen3(GGUFQwen2):
    model_type = "qwen3"
    model_class = "Qwen3ForCausalLM"
    layer_names: ClassVar[dict[str, str]] = {
        **GGUFFamily.layer_names,
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
    }


GGUF_FAMILIES: dict[str, type[GGUFFamily]] = {
    "llama": GGUFLlama,
    "qwen2": GGUFQwen2,
    "qwen3": GGUFQwen3,
}
"""By general.architecture."""


def read_family(header: Header) -> GGUFFamily:
    """Refuses a file that holds something other than a language model of a known architecture."""
    name = header.metadata.file_name
    file_kind = header.metadata.get("general.type", str, "model")
    if file_kind == "mmproj" or header.metadata.get("general.architecture", str, "") == "clip":
        raise ModelError(f"{name!r} is a vision or audio projector, not a model; give the model's own GGUF file")
    if file_kind == "adapter":
        raise ModelError(f"{name!r} is a LoRA adapter, not a model; merge it into its base with llama-export-lora")
    if file_kind != "model":
        raise ModelError(f"{name!r} is of the type {file_kind[:80]!r}, not a model; give the model's own GGUF file")
    architecture = header.metadata.get("general.architecture", str)
    check_architecture(name, architecture)
    return GGUF_FAMILIES[architecture](header, architecture)


def check_architecture(name: str, architecture: str) -> None:
    if architecture not in GGUF_FAMILIES:
        raise ModelError(
            f"{name!r} has the architecture {architecture[:80]!r}, and GGUF files run only for "
            f"{', '.join(GGUF_FAMILIES)}; use the model's safetensors"
        )
