"""Presents gpt-oss's stacked MXFP4 experts as a layer for each expert, in the form that compressed-tensors has."""

import re
from collections.abc import Iterable

from torch import Tensor

from surefoot.engine.models.weights.safetensors_source import SafetensorsSource
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError

_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj_(blocks|scales|bias)")
_PART_NAMES = {"blocks": "weight_packed", "scales": "weight_scale", "bias": "bias"}
_NUM_DIMENSIONS = {"blocks": 4, "scales": 3, "bias": 2}
_ROWS = {"gate_up": {"gate": slice(0, None, 2), "up": slice(1, None, 2)}, "down": {"down": slice(None)}}


class SplitExpertsSource(WeightSource):
    """Each stack is [experts, outputs, ...], in which the rows of the gate and those of the values take turns."""

    def __init__(self, stored: SafetensorsSource) -> None:
        self._stored = stored
        self._slices: dict[str, tuple[str, int, slice]] = {}  # a stack's name, an expert, and its rows
        names = set(stored.names)
        for match in filter(None, map(_STACK.fullmatch, stored.names)):
            prefix, layers, part = match.groups()
            names.remove(match[0])
            shape = stored.load(match[0]).shape
            if len(shape) != _NUM_DIMENSIONS[part]:
                raise ModelError(
                    f"{match[0]!r} in {stored.model_name!r} has the shape {list(shape)}; download it again"
                )
            for expert in range(shape[0]):
                for layer, rows in _ROWS[layers].items():
                    self._slices[f"{prefix}.{expert}.{layer}_proj.{_PART_NAMES[part]}"] = match[0], expert, rows
        super().__init__(stored.model_name, names | self._slices.keys())

    @property
    def nbytes(self) -> int:
        return self._stored.nbytes

    def nbytes_of(self, names: Iterable[str]) -> int:
        """Counts the whole of a stack if any of its slices is named."""
        return self._stored.nbytes_of({self._slices[name][0] if name in self._slices else name for name in names})

    def load(self, name: str) -> Tensor:
        if name not in self._slices:
            return self._stored.load(name)
        stack, expert, rows = self._slices[name]
        tensor = self._stored.load(stack)[expert, rows].contiguous()
        return tensor.flatten(1) if tensor.ndim > 2 else tensor
