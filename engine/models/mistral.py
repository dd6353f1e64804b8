"""Mistral."""

from typing import Any

from surefoot.engine.models.llama import Llama


class Mistral(Llama):
    """Llama's layers, which all have the config's sliding window, if it has one."""

    family_name = "Mistral"

    @classmethod
    def sliding_windows(cls, config: Any) -> list[int | None]:
        return [config.sliding_window for _ in range(config.num_hidden_layers)]
