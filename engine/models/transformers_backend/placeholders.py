"""Takes quantized matrices past transformers' loader without expanding them.

transformers renames and ties tensors as it loads, and only it knows how. So it is given a placeholder of one number for
each quantized matrix, and the parameter that ends up with that number's memory gets the matrix afterwards.
"""

import re
from collections import defaultdict

import torch
from torch import Tensor, nn

from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError
from surefoot.kernels.quantization import QuantizedMatrix
from surefoot.kernels.weights import Matrix

Experts = list[list[Matrix]]
"""For each expert, the matrices whose rows make up its own: gate and up, or only down."""

_EXPERT_NAME = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
# The stacks that transformers keeps experts in, and the checkpoints' two sets of names for their parts.
_STACKS = [
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("down_proj", ("down_proj",)),
    ("down_proj", ("w2",)),
]


class Placeholders:
    """`state_dict` is for `from_pretrained`. `stacks_experts` tells whether the model keeps its experts in stacks."""

    def __init__(self, weights: WeightSource, dtype: torch.dtype, stacks_experts: bool) -> None:
        self.state_dict: dict[str, Tensor] = {}
        self._weights = weights
        self._dtype = dtype
        self._sources: dict[int, str | list[list[str]]] = {}  # the tensors' names, by their placeholder's address
        self._placeholders: dict[str, Tensor] = {}  # kept, so that no other tensor gets their addresses
        shapes: dict[str, torch.Size] = {}  # of the quantized matrices
        for name in sorted(weights.names):
            value = weights.load(name)
            if isinstance(value, QuantizedMatrix):
                shapes[name] = value.shape
            else:
                self.state_dict[name] = value
        if stacks_experts:
            self._add_stacks(shapes)
        for name, shape in shapes.items():
            self._add(name, shape, name)

    def _add(self, name: str, shape: tuple[int, ...], source: str | list[list[str]]) -> None:
        placeholder = torch.full((), torch.nan, dtype=self._dtype).expand(shape)
        self.state_dict[name] = self._placeholders[name] = placeholder
        self._sources[placeholder.data_ptr()] = source

    def _add_stacks(self, shapes: dict[str, torch.Size]) -> None:
        """Makes one placeholder of each stack that has a quantized part, and takes its parts out of `shapes`."""
        num_experts: dict[str, int] = defaultdict(int)
        for match in filter(None, map(_EXPERT_NAME.fullmatch, self._weights.names)):
            num_experts[match[1]] = max(num_experts[match[1]], int(match[2]) + 1)
        for prefix, count in num_experts.items():
            for stack, parts in _STACKS:
                experts = range(min(count, len(self._weights.names)))
                names = [[f"{prefix}.{expert}.{part}.weight" for part in parts] for expert in experts]
                flat_names = [name for of_expert in names for name in of_expert]
                if not any(name in shapes for name in flat_names):
                    continue
                found = {self._take_shape(name, shapes) for name in flat_names}
                if len(found) > 1:
                    raise self._error(f"its experts in {prefix!r} differ in shape; download it again")
                outputs, *inputs = found.pop()
                self._add(f"{prefix}.{stack}", (count, len(parts) * outputs, *inputs), names)

    def _take_shape(self, name: str, shapes: dict[str, torch.Size]) -> torch.Size:
        self._weights.require(name)
        return shapes.pop(name) if name in shapes else self.state_dict.pop(name).shape

    def check_kept(self, model: nn.Module) -> None:
        """Refuses a model in which transformers has copied, cut or transposed a placeholder."""
        shapes = {placeholder.data_ptr(): placeholder.shape for placeholder in self._placeholders.values()}
        for name, tensor in model.state_dict().items():
            is_kept = tensor.ndim > 1 and shapes.get(tensor.data_ptr()) == tensor.shape
            if shapes and not is_kept and tensor.is_floating_point() and tensor.isnan().any():
                raise self._error(f"transformers rearranges its quantized {name!r}; use its 16-bit original")

    def resolve(self, parameter: Tensor) -> Matrix | Experts:
        """What a parameter of the loaded model stands for, which is itself unless it is a placeholder."""
        source = self._sources.get(parameter.data_ptr())
        if source is None:
            return parameter
        if isinstance(source, str):
            return self._weights.load(source)
        return [[self._weights.load(name) for name in of_expert] for of_expert in source]

    def _error(self, cause: str) -> ModelError:
        return ModelError(f"{self._weights.model_name!r} cannot run on the transformers backend, as {cause}")
