"""An EAGLE head's config and weights, checked against each other and against the target."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from surefoot.engine.models.eagle.compatibility import check_made_for, choose_aux_layers
from surefoot.engine.models.eagle.config import (
    AUX_LAYERS_KEY,
    EagleConfig,
    EagleMethod,
    check_supported_head,
    method_from_config,
    parallel_drafter_error,
)
from surefoot.engine.models.weights.adapter.files import AdapterFiles
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.file_store import FileStore
from surefoot.engine.models.weights.model_files import SAFETENSORS_NAMES, ModelFiles
from surefoot.engine.models.weights.pickle_source import PickleSource
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError

_EAGLE3_ONLY_PREFIXES = ("midlayer.", "layers.0.hidden_norm.", "d2t")
_COPIES_FOR_TRAINING = ("verifier_lm_head.weight", "verifier_norm.weight")  # of the target's own weights


def detect_eagle_method(name: str | Path, revision: str | None) -> EagleMethod | None:
    """The method that a drafter calls for, if it is plainly an EAGLE head. Only config.json is fetched."""
    raw_config = FileStore(name, revision).read_model_config()  # an adapter has none
    return None if raw_config is None else method_from_config(raw_config)


class EagleCheckpoint(ModelFiles):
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
        check_supported_head(self.name, self.raw_config)
        # The method is checked first, as a wrong one would trip the other checks with a misleading cause. The tensors
        # tell it best, but only a folder has them without a download.
        method_of_tensors = self._method_from_tensors() if self.folder else None
        self._check_method(method_of_tensors or method_from_config(self.raw_config))
        self.config = EagleConfig.parse(self.name, self.raw_config, method, rope_theta)
        self.aux_layers = choose_aux_layers(self.name, self.config, target, aux_layers)
        check_made_for(self.name, self.config, target)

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
        if not (self.target.is_native or self.target.has_standard_vocab_names):
            raise ModelError(
                f"an EAGLE head cannot find the embedding of {self.target.name!r}, which lacks Llama's tensor names; "
                "use a draft model, or the auto method"
            )
        self._check_biases()
        if self.config.uses_aux_hidden_states:
            self._check_number_of_aux_layers()

    def _check_biases(self) -> None:
        for prefix in self.layer_prefixes:
            for projection in self.config.biased_projections:
                self.weights.require(f"{prefix}.{projection}.bias")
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

    def target_token_ids(self) -> Tensor:
        """[draft vocab]: the target's token id for each row of the head's lm_head.

        The tensor d2t holds each id as an offset from its row. t2d, if present, marks the same ids with bools.
        """
        draft_vocab_size = self.config.draft_vocab_size
        vocab_size = self.config.architecture.vocab_size
        is_reduced = draft_vocab_size != vocab_size
        ids = torch.arange(draft_vocab_size)
        if is_reduced or "d2t" in self.weights:
            offsets = self.weights.unchecked_tensor("d2t")
            if offsets.shape != ids.shape or offsets.dtype not in (torch.int32, torch.int64):
                raise self._bad_d2t_error(
                    f"it is {offsets.dtype} {list(offsets.shape)}, not {draft_vocab_size} integers"
                )
            ids += offsets
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise self._bad_d2t_error(f"its offsets lead outside the {vocab_size} tokens")
        if len(ids.unique()) < draft_vocab_size:
            raise self._bad_d2t_error("its offsets lead to one token twice")
        if is_reduced and "t2d" in self.weights:
            is_drafted = self.weights.unchecked_tensor("t2d")
            if is_drafted.ndim != 1 or not is_drafted.nonzero()[:, 0].equal(ids.sort().values):
                raise self._bad_d2t_error("it picks other tokens than t2d does")
        return ids

    def _bad_d2t_error(self, cause: str) -> ModelError:
        return ModelError(f"the head {self.name!r} has a bad d2t: {cause}; export it again from its trainer")

    def _method_from_tensors(self) -> EagleMethod | None:
        """The method that the tensors' names show, if any. Refuses what is not an EAGLE head at all."""
        names = self.weights.names
        if "mask_hidden" in names:
            raise parallel_drafter_error(self.name)
        if any(name.startswith(_EAGLE3_ONLY_PREFIXES) for name in names):
            return "eagle3"
        if "model.norm.weight" in names and not any(name.endswith("fc.weight") for name in names):
            raise ModelError(f'{self.name!r} is a whole model, not a head; give the method "draft_model"')
        return "eagle" if "fc.weight" in names and "norm.weight" not in names else None

    def _check_method(self, found: EagleMethod | None) -> None:
        if found not in (None, self.method):
            kind = "EAGLE-3" if found == "eagle3" else "EAGLE-1/2"
            raise ModelError(f'{self.name!r} is an {kind} head; give the method "{found}", not "{self.method}"')

    def _may_be_unused(self, name: str) -> bool:
        return super()._may_be_unused(name) or name == "t2d" or name in _COPIES_FOR_TRAINING

    def _open_weights(self) -> WeightSource:
        if AdapterFiles(self.name, self.revision).read_config() is not None:
            raise ModelError(f"the head {self.name!r} has an adapter, which is not supported for heads; merge it first")
        if path := self._find_first(*SAFETENSORS_NAMES, "pytorch_model.bin"):
            return PickleSource(self.name, path) if path.suffix == ".bin" else self._open_safetensors(path)
        raise ModelError(f"{self.name!r} has neither model.safetensors nor pytorch_model.bin; download it again")
