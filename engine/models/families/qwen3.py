"""Qwen3's dense models."""

from dataclasses import replace

from surefoot.engine.models.families.qwen2 import Qwen2
from surefoot.engine.models.layers.attention import QK_NORM_NAMES, AttentionSettings


class Qwen3(Qwen2):
    """Qwen2's layers, with an RMS norm on each query and key head."""

    family_name = "Qwen3"

    def attention_settings(self, index: int) -> AttentionSettings:
        return replace(super().attention_settings(index), qk_norm_names=QK_NORM_NAMES)
