"""Models of a real size whose weights are made on the device, for timing."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from surefoot.engine.models.weights.checkpoint import Checkpoint

LLAMA_8B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128_256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192},
}
LLAMA_1B = {**LLAMA_8B, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}


def transformers_model(config: Any, device: torch.device) -> Any:
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def weight_shapes(config: Any) -> dict[str, torch.Size]:
    weights = transformers_model(config, torch.device("meta")).state_dict()
    return {name: weight.shape for name, weight in weights.items()}


class GeneratedCheckpoint(Checkpoint):
    """From a folder with a config and a tokenizer. Each weight is drawn when it is asked for."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__(folder)
        self._shapes, self._device = weight_shapes(self._config), device
        self.weight_files = dict.fromkeys(self._shapes, folder / "config.json")

    @property
    def weight_bytes(self) -> int:
        return 2 * sum(shape.numel() for shape in self._shapes.values())

    def _load(self, name: str) -> Tensor:
        weight = torch.empty(self._shapes[name], dtype=torch.bfloat16, device=self._device)
        return weight.normal_(1 if "norm" in name else 0, 0.02)
