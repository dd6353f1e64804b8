"""Qwen3's dense models."""

from surefoot.engine.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    """Qwen2's layers, with an RMS norm on each query and key head."""

    family_name = "Qwen3"
    has_qk_norm = True
