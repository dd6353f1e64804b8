"""An EAGLE head's config and weights, checked against each other and against the target."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.compatibility import check_aux_layers, check_made_for, last_aux_layer
from surefoot.engine.models.heads.eagle.config import (
    AUX_LAYERS_KEY,
    EagleConfig,
    EagleMethod,
    check_supported_head,
    p_eagle_error,
)
from surefoot.engine.models.heads.kinds import HeadKind, kind_from_config, wrong_method_error
from surefoot.engine.models.weights.adapter.files import AdapterFiles
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.model_files import SAFETENSORS_NAMES, ModelFiles
from surefoot.engine.models.weights.pickle_source import PickleSource
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError

_EAGLE3_ONLY_PREFIXES = ("midlayer.", "layers.0.hidden_norm.", "d2t")


class EagleCheckpoint(HeadCheckpoint, ModelFiles):
    """An EAGLE head on disk. Reads the config at once, and the weights on first use.

    `aux_layers` and `rope_theta` override the config's.
    """

    def __init__(
        self,
        name: str | Path,
        revision: str | None,
        target: Checkpoint,
        method: EagleMethod,
        aux_layers: Sequence[int] | None = None,
        rope_theta: float | None = None,
    ) -> None:
        super().__init__(name, revision)
        self.target = target
        self.method = method
        stated_method = kind_from_config(self.raw_config)
        if stated_method in ("dflash", "assistant"):
            raise wrong_method_error(self.name, stated_method, method)
        check_supported_head(self.name, self.raw_config)
        # The method is checked first, as a wrong one would trip the other checks with a misleading cause. The tensors
        # tell it best, but only a folder has them without a download.
        method_of_tensors = self._method_from_tensors() if self.folder else None
        self._check_method(method_of_tensors or stated_method)
        self.config = EagleConfig.parse(self.name, self.raw_config, method, rope_theta, target.dims.num_layers)
        self.architecture = self.config.architecture
        self.draft_vocab_size = self.config.draft_vocab_size
        self.aux_layers = self._choose_aux_layers(aux_layers)
        check_made_for(self.name, self.config, target)

    def _choose_aux_layers(self, override: Sequence[int] | None) -> tuple[int, ...]:
        """The user's ids, or else the config's, or else EAGLE-3's default."""
        if not self.config.uses_aux_hidden_states:
            if override is not None:
                raise ModelError(
                    f"the head {self.name!r} reads only the target's final output; remove {AUX_LAYERS_KEY}"
                )
            return (self.target.dims.num_layers,)
        if override is None and not self.config.aux_layers:
            return self._default_aux_layers()
        if override is None:
            check_aux_layers(self.name, self.config.aux_layers, self.target)
            return self.config.aux_layers
        last = last_aux_layer(self.target)
        if not override or not all(0 <= layer <= last for layer in override):
            raise ModelError(
                f"the head {self.name!r} cannot have the aux hidden state layers {list(override)}: "
                f"{self.target.name!r} has the ids 0 to {last}; correct {AUX_LAYERS_KEY}"
            )
        return tuple(override)

    def _default_aux_layers(self) -> tuple[int, int, int]:
        num_layers = self.target.dims.num_layers
        low = 2
        middle = num_layers // 2
        high = num_layers - 3
        if not low < middle < high:
            raise ModelError(
                f"the head {self.name!r} names no aux hidden state layers, and the default ones collide in the "
                f"{num_layers} layers of {self.target.name!r}; give those it was trained with as {AUX_LAYERS_KEY}"
            )
        return low, middle, high

    @cached_property
    def layer_prefixes(self) -> list[str]:
        """What the names of each layer's tensors start with."""
        first = "midlayer" if any(name.startswith("midlayer.") for name in self.weights.names) else "layers.0"
        return [first, *(f"layers.{index}" for index in range(1, self.config.architecture.num_layers))]

    @property
    def has_qk_norm(self) -> bool:
        return self.config.has_qk_norm or f"{self.layer_prefixes[0]}.self_attn.q_norm.weight" in self.weights

    def check_tensors(self) -> None:
        """Refuses the faults that reading the layers would miss, or would blame on the wrong cause."""
        self._check_method(self._method_from_tensors())
        self._check_finds_target_vocabulary()
        self._check_biases()
        if self.config.uses_aux_hidden_states:
            self._check_number_of_aux_layers()

    def _check_biases(self) -> None:
        self._require_biases(self.layer_prefixes, self.config.biased_projections)
        if self.config.fc_bias:
            self.weights.require("fc.bias")
        elif self.config.fc_bias is False and "fc.bias" in self.weights:
            raise self._unused_tensor_error("fc.bias")

    def _check_number_of_aux_layers(self) -> None:
        """Any other wrong shape of `fc` is reported when it is read."""
        fc = self.weights.unchecked_tensor("fc.weight")
        if fc.ndim != 2:
            return
        trained, remainder = divmod(fc.shape[1], self.config.target_hidden_size)
        if trained != len(self.aux_layers) and not remainder:
            raise ModelError(
                f"the head {self.name!r} was trained on {trained} aux hidden states, not the {len(self.aux_layers)} "
                f"in {list(self.aux_layers)}; give the layers it was trained with as {AUX_LAYERS_KEY}"
            )

    def _method_from_tensors(self) -> EagleMethod | None:
        """The method that the tensors' names show, if any. Refuses what is not an EAGLE head at all."""
        names = self.weights.names
        if "mask_hidden" in names:
            raise p_eagle_error(self.name)
        if any(name.startswith(_EAGLE3_ONLY_PREFIXES) for name in names):
            return "eagle3"
        if "model.norm.weight" in names and not any(name.endswith("fc.weight") for name in names):
            raise ModelError(f'{self.name!r} is a whole model, not a head; give the method "draft_model"')
        return "eagle" if "fc.weight" in names and "norm.weight" not in names else None

    def _check_method(self, found: HeadKind | None) -> None:
        if found is not None and found != self.method:
            raise wrong_method_error(self.name, found, self.method)

    def _open_weights(self) -> WeightSource:
        if AdapterFiles(self.name, self.revision).read_config() is not None:
            raise ModelError(f"the head {self.name!r} has an adapter, which is not supported for heads; merge it first")
        if path := self._find_first(*SAFETENSORS_NAMES, "pytorch_model.bin"):
            return PickleSource(self.name, path) if path.suffix == ".bin" else self._open_safetensors(path)
        raise ModelError(f"{self.name!r} has neither model.safetensors nor pytorch_model.bin; download it again")
