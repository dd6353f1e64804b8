"""Qwen2 and Qwen2.5."""

from typing import Any

from surefoot.engine.models.llama import Llama


class Qwen2(Llama):
    """Llama's layers, of which those that `layer_types` marks have a sliding window."""

    family_name = "Qwen2"

    @classmethod
    def sliding_windows(cls, config: Any) -> list[int | None]:
        return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
