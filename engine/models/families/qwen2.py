"""Qwen2 and Qwen2.5."""

from typing import Any

from surefoot.engine.models.architecture import windows_by_layer_type
from surefoot.engine.models.families.llama import Llama


class Qwen2(Llama):
    """Llama's layers, of which those that `layer_types` marks have a sliding window."""

    family_name = "Qwen2"

    @classmethod
    def sliding_windows(cls, config: Any) -> list[int | None]:
        if getattr(config, "layer_types", None) is None:  # as in Qwen3-MoE and Qwen3-VL
            return [getattr(config, "sliding_window", None) for _ in range(config.num_hidden_layers)]
        return windows_by_layer_type(config)
