"""The base class of a GGUF architecture. A setting or a tensor that its subclass does not read is refused."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.gguf.families.parts import LayerTensor, Part, consecutive_rows
from surefoot.engine.models.gguf.families.settings import check_all_read, read_rope
from surefoot.engine.models.gguf.header import Header
from surefoot.engine.models.layers.mlp import PROJ_NAMES, MLPNames
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError
from surefoot.kernels.weights import Matrix, to_dense

T = TypeVar("T")

ROPE_FACTORS = "rope_freqs.weight"
"""A divisor for each of RoPE's frequencies. It keeps its GGUF name."""

_EXPERT_MATRICES = {
    "ffn_gate_exps": ("gate",),
    "ffn_up_exps": ("up",),
    "ffn_gate_up_exps": ("gate", "up"),
    "ffn_down_exps": ("down",),
}


class GGUFFamily:
    """One file's config and tensor names. This class has Llama's layers, with their rows as in transformers."""

    model_type: ClassVar[str]
    model_class: ClassVar[str]
    interleaves_rope_pairs: ClassVar[bool] = False  # whether the converter has reordered the rows of Q and K
    adds_one_to_norms: ClassVar[bool] = False  # whether the converter has added 1 to the norms' weights
    overflows_float16: ClassVar[bool] = False  # whether the published models' activations are too large for it

    outer_names: ClassVar[dict[str, str]] = {
        "token_embd.weight": "model.embed_tokens.weight",
        "output_norm.weight": "model.norm.weight",
        "output.weight": "lm_head.weight",
    }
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
    """Modules, whose .weight and .bias keep their suffix."""
    parameter_names: ClassVar[dict[str, str]] = {}
    """A layer's other tensors, with their suffixes."""
    mtp_names: ClassVar[dict[str, str]] = {}
    """The modules of an MTP layer that other layers lack, if the family has such a head."""
    experts_name: ClassVar[str] = "mlp.experts"
    expert_names: ClassVar[MLPNames] = PROJ_NAMES

    def __init__(self, header: Header, architecture: str, only_mtp: bool = False) -> None:
        """With `only_mtp`, `tensors` and `parts` are those of the MTP head, and the file need have no other layers."""
        self._only_mtp = only_mtp
        self.settings = header.metadata.section(architecture)
        if "token_embd.weight" not in header.tensors:
            raise ModelError(
                f"{self.settings.file_name!r} holds no model, as it has no token_embd.weight; give a model"
            )
        layer_tensors = [tensor for tensor in map(LayerTensor.parse, header.tensors) if tensor]
        self.num_layers = self._read_num_layers({tensor.layer for tensor in layer_tensors})
        mtp_tensors = [tensor for tensor in layer_tensors if tensor.layer >= self.num_layers]
        mtp_names = {tensor.name for tensor in mtp_tensors}
        self.tensors = {name: tensor for name, tensor in header.tensors.items() if name not in mtp_names}
        """The stored tensors, without those of the layers for multi-token prediction (MTP)."""
        self.num_experts = 0  # `read_config` sets it, if there are any
        self.config = self.read_config()
        """What config.json would hold, with no field left to a default."""
        check_all_read(self.settings)
        if only_mtp:
            self.tensors = {name: header.tensors[name] for name in mtp_names}
        self.parts = self._mtp_parts(mtp_tensors) if only_mtp else self._all_parts()
        """By the names that transformers gives the tensors."""

    def read_config(self) -> dict[str, Any]:
        settings = self.settings
        hidden_size = settings.positive("embedding_length", int)
        heads = settings.positive("attention.head_count", int)
        head_dim = settings.positive("attention.key_length", int, hidden_size // heads)
        self.check_head_size("attention.value_length", head_dim)
        context_length = settings.positive("context_length", int)
        return {
            "model_type": self.model_type,
            "architectures": [self.model_class],
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "hidden_size": hidden_size,
            "intermediate_size": self.read_mlp_size(),
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": heads,
            "num_key_value_heads": self.read_kv_heads(heads),
            "head_dim": head_dim,
            "hidden_act": "silu",
            "max_position_embeddings": context_length,
            "rms_norm_eps": settings.positive("attention.layer_norm_rms_epsilon", float),
            "rope_parameters": read_rope(settings, context_length) | self.read_rotated_part(head_dim),
            "tie_word_embeddings": "output.weight" not in self.tensors,
        }

    def read_mlp_size(self) -> int:
        return self.settings.positive("feed_forward_length", int)

    def read_kv_heads(self, heads: int) -> int:
        return self.settings.positive("attention.head_count_kv", int, heads)

    def read_rotated_part(self, head_dim: int) -> dict[str, Any]:
        """What rope_parameters say of the part of each head that is rotated. By default it must be all."""
        self.check_head_size("rope.dimension_count", head_dim)
        return {}

    def check_head_size(self, key: str, head_dim: int) -> None:
        if self.settings.get(key, int, head_dim) != head_dim:
            raise self.settings.unsupported_error(f"a {key} that is not its heads' size")

    def read_by_layer(self, key: str, kind: type[T], default: T | None = None) -> list[T]:
        """A setting that is either an array or one value for all the layers."""
        if not isinstance(self.settings.values.get(key), list):
            return [self.settings.get(key, kind, default)] * self.num_layers
        values = self.settings.array(key, kind)
        if len(values) < self.num_layers:
            raise self.settings.bad_value_error(key)
        return values[: self.num_layers]

    def common_size(self, key: str, sizes: list[int]) -> int:
        """The one size that the setting gives some layers."""
        if len(set(sizes)) > 1:
            raise self.settings.unsupported_error(f"a {key} that differs between layers of one kind")
        if not sizes or sizes[0] <= 0:
            raise self.settings.bad_value_error(key)
        return sizes[0]

    def has_tensor(self, layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}" in self.tensors

    def restore(self, name: str, values: Matrix) -> Matrix:
        """Undoes what the converter did to the values of the tensor that transformers calls `name`."""
        if self.adds_one_to_norms and (name.endswith("norm.weight") or name.startswith("pre_fc_norm_")):
            return to_dense(values).float() - 1  # exact, as the stored value is a float32 sum with 1
        return values

    def adjust(self, architecture: Architecture, weights: WeightSource) -> Architecture:
        """Adds what a transformers config cannot say to the architecture that `config` gave."""
        return architecture

    def head_sizes(self, layer: int) -> tuple[int, int]:
        """The layer's number of KV heads, and its head_dim."""
        return self.config["num_key_value_heads"], self.config["head_dim"]

    def attention_rows(self, layer: int) -> dict[str, int]:
        """The outputs of the layer's attn_q, attn_k and attn_v."""
        kv_heads, head_dim = self.head_sizes(layer)
        heads = self.config["num_attention_heads"]
        return {"attn_q": heads * head_dim, "attn_k": kv_heads * head_dim, "attn_v": kv_heads * head_dim}

    def layer_parts(self, tensor: LayerTensor) -> dict[str, Part]:
        """What a layer's tensor holds, by the names within the layer. Empty if the family has no such tensor."""
        if (name := self.parameter_names.get(tensor.kind + tensor.suffix)) is not None:
            return {name: Part(tensor.name)}
        if tensor.suffix not in (".weight", ".bias"):
            return {}
        if tensor.kind in ("attn_qkv", "attn_q", "attn_k", "attn_v"):
            return self._attention_parts(tensor)
        if tensor.kind in _EXPERT_MATRICES and self.num_experts:
            return self._expert_parts(tensor)
        if tensor.kind in self.layer_names:
            return {self.layer_names[tensor.kind] + tensor.suffix: Part(tensor.name)}
        return {}

    def fused_parts(self, tensor: LayerTensor, sizes: Mapping[str, int]) -> dict[str, Part]:
        """Cuts a tensor into the modules that it holds end to end. `sizes` has their outputs."""
        if self.tensors[tensor.name].shape[0] != sum(sizes.values()):
            raise self.settings.damaged_error(f"the shape of {tensor.name!r} does not fit its heads")
        return {name + tensor.suffix: Part(tensor.name, rows) for name, rows in consecutive_rows(sizes).items()}

    def _attention_parts(self, tensor: LayerTensor) -> dict[str, Part]:
        """The projections in a tensor, each with its rows in transformers' order."""
        rows_by_kind = self.attention_rows(tensor.layer)
        kinds = list(rows_by_kind) if tensor.kind == "attn_qkv" else [tensor.kind]
        parts = self.fused_parts(tensor, {self.layer_names[kind]: rows_by_kind[kind] for kind in kinds})
        _, head_dim = self.head_sizes(tensor.layer)
        if head_dim % 2:
            raise self.settings.damaged_error(f"its heads have {head_dim} dimensions")
        for kind, (name, part) in zip(kinds, list(parts.items()), strict=True):
            if self.interleaves_rope_pairs and kind != "attn_v":
                pairs = np.arange(self.tensors[tensor.name].shape[0])[part.rows].reshape(-1, head_dim // 2, 2)
                parts[name] = part._replace(rows=pairs.swapaxes(1, 2).flatten())  # a head's even rows, then its odd
        return parts

    def _expert_parts(self, tensor: LayerTensor) -> dict[str, Part]:
        """Gives each expert of a stacked tensor names of its own."""
        shape = self.tensors[tensor.name].shape
        matrices = _EXPERT_MATRICES[tensor.kind]
        rank = 3 if tensor.suffix == ".weight" else 2
        if len(shape) != rank or shape[0] != self.num_experts or shape[1] % len(matrices):
            raise self.settings.damaged_error(f"the shape of {tensor.name!r} does not fit its experts")
        sizes = {getattr(self.expert_names, matrix): shape[1] // len(matrices) for matrix in matrices}
        return {
            f"{self.experts_name}.{expert}.{name}{tensor.suffix}": Part(tensor.name, rows, expert)
            for name, rows in consecutive_rows(sizes).items()
            for expert in range(self.num_experts)
        }

    def _read_num_layers(self, stored_layers: set[int]) -> int:
        """block_count includes the MTP layers, which come last. A file may count them and not have them."""
        settings = self.settings
        num_blocks = settings.positive("block_count", int)
        num_layers = num_blocks - settings.get("nextn_predict_layers", int, 0)
        if not 0 < num_layers <= num_blocks:
            raise settings.bad_value_error("nextn_predict_layers")
        num_stored = sum(layer < num_layers for layer in stored_layers)
        if stored_layers and not num_stored and num_layers < num_blocks:
            if self._only_mtp:
                return num_layers
            raise ModelError(
                f"{settings.file_name!r} holds only MTP layers; give the model's own GGUF file, and this one as the "
                "model in speculative_config"
            )
        if num_stored != num_layers or max(stored_layers) >= num_blocks:
            cause = f"it has tensors for {len(stored_layers)} layers, and calls for {num_blocks}"
            raise settings.damaged_error(cause)
        return num_layers

    def _mtp_parts(self, tensors: list[LayerTensor]) -> dict[str, Part]:
        """By the names that safetensors have under `mtp.`."""
        parts: dict[str, Part] = {}
        for tensor in tensors:
            if tensor.kind in self.mtp_names:
                found = {self.mtp_names[tensor.kind] + tensor.suffix: Part(tensor.name)}
            else:
                prefix = f"layers.{tensor.layer - self.num_layers}"
                found = {f"{prefix}.{name}": part for name, part in self.layer_parts(tensor).items()}
            if not found:
                raise self.settings.unsupported_error(f"the tensor {tensor.name[:80]!r}")
            parts |= found
        return parts

    def _all_parts(self) -> dict[str, Part]:
        parts: dict[str, Part] = {}
        for stored_name in self.tensors:
            found = {self.outer_names[stored_name]: Part(stored_name)} if stored_name in self.outer_names else {}
            if tensor := LayerTensor.parse(stored_name):
                found = {f"model.layers.{tensor.layer}.{name}": part for name, part in self.layer_parts(tensor).items()}
            if not found or any(name in parts for name in found):
                raise self.settings.unsupported_error(f"the tensor {stored_name[:80]!r}")
            parts |= found
        return parts
