"""The architectures llama and mistral3."""

import re
from dataclasses import replace
from typing import Any, ClassVar

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.gguf.families.base import ROPE_FACTORS, GGUFFamily
from surefoot.engine.models.gguf.families.parts import LayerTensor, Part
from surefoot.engine.models.gguf.families.settings import read_expert_counts, read_original_length
from surefoot.engine.models.layers.mlp import NUMBERED_NAMES
from surefoot.engine.models.weights.source import WeightSource

_SINGLE_EXPERT = re.compile(r"ffn_(gate|up|down)\.([0-9]+)")  # as in the first files of Mixtral


class GGUFLlama(GGUFFamily):
    """Llama, SmolLM2, Mistral and Mixtral, which GGUF tells apart only by their settings."""

    model_type = "llama"
    model_class = "LlamaForCausalLM"
    interleaves_rope_pairs = True
    outer_names: ClassVar[dict[str, str]] = {**GGUFFamily.outer_names, ROPE_FACTORS: ROPE_FACTORS}
    layer_names: ClassVar[dict[str, str]] = {**GGUFFamily.layer_names, "ffn_gate_inp": "mlp.gate"}
    expert_names = NUMBERED_NAMES

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        return config | self.read_variant(config)

    def read_variant(self, config: dict[str, Any]) -> dict[str, Any]:
        """The fields in which the model's config differs from Llama's."""
        window = self.read_window()
        if self.settings.get("expert_count", int, 0):
            self.num_experts, top_k = read_expert_counts(self.settings)
            return {
                "model_type": "mixtral",
                "architectures": ["MixtralForCausalLM"],
                "sliding_window": window,
                "num_local_experts": self.num_experts,
                "num_experts_per_tok": top_k,
            }
        if window:
            return {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": window}
        return {}

    def read_window(self) -> int | None:
        has_window = self.settings.get("attention.sliding_window", int, 0)
        return self.settings.positive("attention.sliding_window", int) if has_window else None

    def layer_parts(self, tensor: LayerTensor) -> dict[str, Part]:
        if self.num_experts and (match := _SINGLE_EXPERT.fullmatch(tensor.kind)):
            matrix = getattr(self.expert_names, match[1])
            return {f"{self.experts_name}.{match[2]}.{matrix}{tensor.suffix}": Part(tensor.name)}
        return super().layer_parts(tensor)

    def adjust(self, architecture: Architecture, weights: WeightSource) -> Architecture:
        """Applies Llama 3's RoPE scaling, which a file has as a tensor."""
        if ROPE_FACTORS not in weights:
            return architecture
        rope = architecture.rope
        factors = weights.tensor(ROPE_FACTORS, len(rope.frequencies))
        return replace(architecture, rope=replace(rope, frequencies=rope.frequencies / factors))


class GGUFMistral3(GGUFLlama):
    """Ministral 3, and the text part of Mistral Small 3."""

    model_type = "ministral3"
    model_class = "Ministral3ForCausalLM"

    def read_variant(self, config: dict[str, Any]) -> dict[str, Any]:
        settings = self.settings
        rope = config["rope_parameters"] | {
            "original_max_position_embeddings": read_original_length(settings, config["max_position_embeddings"])
        }
        if settings.get("attention.temperature_scale", float, 0.0):
            rope["llama_4_scaling_beta"] = settings.positive("attention.temperature_scale", float)
        if settings.get("rope.scaling.yarn_log_multiplier", float, 0.0):
            rope |= {"mscale": 1.0, "mscale_all_dim": settings.positive("rope.scaling.yarn_log_multiplier", float)}
        return {"rope_parameters": rope, "sliding_window": self.read_window()}
