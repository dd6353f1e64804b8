"""Models of a real size with random weights that are made on the device, for timing."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.source import WeightSource

# The shapes of Llama 3 8B and 1B, as keys of config.json.
CONFIG_8B: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "vocab_size": 128_256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
CONFIG_1B = {**CONFIG_8B, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}

_DTYPE = torch.bfloat16
_WEIGHT_STD = 0.02


def transformers_model(config: Any, device: torch.device) -> Any:
    """transformers' own model for a config, with random weights."""
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=_DTYPE).eval()


def weight_shapes(config: Any) -> dict[str, torch.Size]:
    weights = transformers_model(config, torch.device("meta")).state_dict()
    return {name: weight.shape for name, weight in weights.items()}


class _RandomSource(WeightSource):
    """Draws each weight anew whenever it is asked for."""

    def __init__(self, model_name: str, shapes: dict[str, torch.Size], device: torch.device) -> None:
        super().__init__(model_name, shapes)
        self._shapes = shapes
        self._device = device

    @property
    def nbytes(self) -> int:
        return _DTYPE.itemsize * sum(shape.numel() for shape in self._shapes.values())

    def load(self, name: str) -> Tensor:
        mean = 1 if "norm" in name else 0
        return torch.empty(self._shapes[name], dtype=_DTYPE, device=self._device).normal_(mean, _WEIGHT_STD)


class GeneratedCheckpoint(Checkpoint):
    """A checkpoint with random weights, from a folder that has only a config and a tokenizer."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__(folder)
        self._device = device

    def _open_weights(self) -> WeightSource:
        return _RandomSource(self.name, weight_shapes(self.config), self._device)
