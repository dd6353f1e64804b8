"""A LoRA adapter's tensors, and their merge into one base weight at a time."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from surefoot.engine.models.weights.adapter.config import MERGE_ADVICE, LoraConfig
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError
from surefoot.kernels.weights import Matrix, to_dense

_PREFIX = "base_model.model."
# The end of a tensor's name -> the module's parameter that it changes, and its role there. The first match counts.
_ROLES = {
    ".lora_A.weight": ("weight", "lora_A"),
    ".lora_B.weight": ("weight", "lora_B"),
    ".lora_B.bias": ("bias", "lora_B"),
    ".lora_embedding_A": ("weight", "lora_embedding_A"),
    ".lora_embedding_B": ("weight", "lora_embedding_B"),
    ".lora_magnitude_vector": ("weight", "lora_magnitude_vector"),
    ".lora_magnitude_vector.weight": ("weight", "lora_magnitude_vector"),
    ".base_layer.weight": ("weight", "whole"),
    ".base_layer.bias": ("bias", "whole"),
}
_EMBEDDING_ROLES = {"lora_embedding_A", "lora_embedding_B"}
_EMBEDDING_MODULES = ("embed_tokens", "wte", "embed_in", "word_embeddings")
_LM_HEAD_MODULES = ("lm_head", "embed_out")


class LoraAdapter:
    """Changes the parameters in `names`, which are named as in the model that was trained."""

    def __init__(self, config: LoraConfig, tensors: WeightSource) -> None:
        self.name = tensors.model_name
        self._config = config
        self._tensors = tensors
        parts: dict[str, dict[str, str]] = defaultdict(dict)  # parameter -> role -> the adapter's tensor
        for tensor_name in sorted(tensors.names):
            parameter, role = _parameter_and_role(tensor_name)
            parts[parameter][role] = tensor_name
        self._parts = dict(parts)
        if not parts:
            raise self._error("has no tensors")
        for parameter in self._parts:
            self._check_roles(parameter)

    @property
    def names(self) -> Collection[str]:
        return self._parts.keys()

    @cached_property
    def num_merged_weights(self) -> int:
        """The size of all the matrices that get a low-rank update."""
        pairs = [(parts["lora_A"], parts["lora_B"]) for parts in self._parts.values() if "lora_A" in parts]
        shapes = [(self._tensors.load(down).shape, self._tensors.load(up).shape) for down, up in pairs]
        return sum(down[1:].numel() * up[:1].numel() for down, up in shapes)

    @cached_property
    def vocab_size(self) -> int | None:
        """The rows of the embedding that the adapter holds whole, as it does if tokens were added."""
        for parameter, parts in self._parts.items():
            if "whole" in parts and _module(parameter).endswith(_EMBEDDING_MODULES):
                shape = self._tensors.load(parts["whole"]).shape
                return shape[0] if len(shape) == 2 else None
        return None

    def check_fits(self, base_names: Collection[str]) -> None:
        """Refuses a tensor that would not be merged into anything."""
        for parameter, parts in self._parts.items():
            if parameter not in base_names:
                raise ModelError(
                    f"the adapter {self.name!r} has the tensor {min(parts.values())!r}, which its base has no place "
                    f"for; check its base_model_name_or_path, or {MERGE_ADVICE}"
                )

    def merge(self, name: str, base: Matrix, tied_to: Collection[str] = (), is_transposed: bool = False) -> Matrix:
        """The parameter `name` with the adapter applied. A sum is left in float32, to be rounded once by the caller.

        `tied_to` names the parameters that share it in the base. An update to one of them leaves the others alone, as
        in training. `is_transposed` is for an [inputs, outputs] matrix, as GPT-2's Conv1D has.
        """
        parts = self._parts.get(name, {})
        if whole := parts.get("whole") or self._shared_whole(tied_to):
            shape = list(base.shape)
            if _module(name).endswith((*_EMBEDDING_MODULES, *_LM_HEAD_MODULES)):
                shape[0] = self.vocab_size or shape[0]
            base = self._read(whole, *shape)
        if parts.keys() <= {"whole"}:
            return base
        merged = to_dense(base).to(torch.float32, copy=isinstance(base, Tensor))
        scaling = self._config.scaling(_module(name))
        if name.endswith(".bias"):
            return merged.add_(self._read(parts["lora_B"], *merged.shape), alpha=scaling)
        if merged.ndim != 2:
            raise self._error(f"updates {name!r}, which is not a matrix")
        is_embedding = "lora_embedding_A" in parts
        matrix = merged.T if is_transposed or is_embedding else merged  # [outputs, inputs]
        outputs, inputs = matrix.shape
        rank = self._config.rank(_module(name))
        down = self._read(parts["lora_embedding_A" if is_embedding else "lora_A"], rank, inputs)
        up = self._read(parts["lora_embedding_B" if is_embedding else "lora_B"], outputs, rank)
        matrix.addmm_(up.float(), down.float(), alpha=scaling)
        if self._config.use_dora:
            magnitudes = self._read(parts["lora_magnitude_vector"], outputs)
            matrix *= (magnitudes / matrix.norm(dim=1))[:, None]
        return merged

    def _shared_whole(self, tied_to: Collection[str]) -> str | None:
        """A whole tensor that replaces a tied parameter too. One in `modules_to_save` was trained as a copy."""
        for parameter in tied_to:
            is_copy = _module(parameter).endswith(self._config.modules_to_save)
            whole = self._parts.get(parameter, {}).get("whole")
            if whole and (self._config.ensure_weight_tying or not is_copy):
                return whole
        return None

    def _check_roles(self, parameter: str) -> None:
        """Refuses an update that lacks one of the tensors that the config calls for, or has another."""
        roles = self._parts[parameter].keys() - {"whole"}
        if not roles:
            return
        module = _module(parameter)
        if parameter.endswith(".bias"):
            expected = {"lora_B"} if self._config.lora_bias else set()
        else:
            expected = _EMBEDDING_ROLES if roles & _EMBEDDING_ROLES else {"lora_A", "lora_B"}
            expected = expected | ({"lora_magnitude_vector"} if self._config.use_dora else set())
        if self._config.use_dora and roles & _EMBEDDING_ROLES:
            raise ModelError(
                f"the adapter {self.name!r} has DoRA on {module!r}, which is not supported; {MERGE_ADVICE}"
            )
        if missing := expected - roles:
            raise self._error(f"lacks the tensor {min(missing)} of {module!r}")
        if extra := roles - expected:
            raise self._error(f"has the tensor {self._parts[parameter][min(extra)]!r}, which its config does not use")
        if self._config.lora_bias and "lora_A" in roles and "lora_B" not in self._parts.get(f"{module}.bias", {}):
            raise self._error(f"lacks the tensor lora_B.bias of {module!r}")
        if self._config.rank(module) < 1:
            raise self._error(f"gives {module!r} the rank {self._config.rank(module)}")

    def _read(self, name: str, *shape: int) -> Tensor:
        tensor = to_dense(self._tensors.load(name))
        if tensor.shape != shape or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise ModelError(
                f"{name!r} in the adapter {self.name!r} is {tensor.dtype} {list(tensor.shape)}, but its config and its "
                f"base call for floats of shape {list(shape)}; check its base_model_name_or_path and its rank"
            )
        if not tensor.isfinite().all():
            raise self._error(f"has a value that is not finite in {name!r}")
        return tensor

    def _error(self, fault: str) -> ModelError:
        return ModelError(f"the adapter {self.name!r} {fault}; download it again, or save it again with peft")


def _parameter_and_role(tensor_name: str) -> tuple[str, str]:
    """A tensor with no known ending replaces the parameter of its name, as those of `modules_to_save` do."""
    name = tensor_name.removeprefix(_PREFIX)
    for ending, (parameter, role) in _ROLES.items():
        if name.endswith(ending):
            return f"{name.removesuffix(ending)}.{parameter}", role
    return name, "whole"


def _module(parameter: str) -> str:
    return parameter.rpartition(".")[0]
