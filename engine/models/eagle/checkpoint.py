"""An EAGLE head's config and weights, checked against each other and against the target."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from zipfile import is_zipfile

import torch
from torch import Tensor

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.eagle.compatibility import check_made_for, choose_taps
from surefoot.engine.models.eagle.config import (
    TAPS_OPTION,
    HeadConfig,
    Method,
    check_supported_head,
    parallel_drafter_error,
    stated_method,
)
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.errors import ModelError

_ONLY_IN_EAGLE3 = ("midlayer.", "layers.0.hidden_norm.", "d2t")
_TRAINING_COPIES = ("verifier_lm_head.weight", "verifier_norm.weight")  # of the target's own weights


def looks_like_head(name: str | Path, revision: str | None) -> Method | None:
    """The method that a model's config.json calls for, if it plainly is a head's. Nothing else is fetched."""
    return stated_method(ModelFiles(name, revision).raw_config)


class HeadCheckpoint(ModelFiles):
    """Reads the config at once, and fetches weights only when they are asked for.

    `taps` (boundaries of the target) and `rope_theta` override the config's.
    """

    def __init__(
        self,
        name: str | Path,
        revision: str | None,
        target: Checkpoint,
        method: Method,
        taps: Sequence[int] | None = None,
        rope_theta: float | None = None,
    ) -> None:
        super().__init__(name, revision)
        self.target = target
        self.method = method
        self._unpickled: dict[str, Tensor] = {}
        check_supported_head(self.name, self.raw_config)
        # A wrong method would trip the checks below with a misleading cause, and a folder's tensors are at hand.
        self._check_method((self._method_of_tensors() if self.folder else None) or stated_method(self.raw_config))
        self.config = HeadConfig.of(self.name, self.raw_config, method, rope_theta)
        self.taps = choose_taps(self.name, self.config, target, taps)
        check_made_for(self.name, self.config, target)

    @cached_property
    def layer_names(self) -> list[str]:
        first = "midlayer" if any(name.startswith("midlayer.") for name in self.weight_files) else "layers.0"
        return [first, *(f"layers.{index}" for index in range(1, len(self.config.layers.windows)))]

    @cached_property
    def architecture(self) -> Architecture:
        """Fetches the weights, since not every config tells of q and k norms."""
        has_norms = f"{self.layer_names[0]}.self_attn.q_norm.weight" in self.weight_files
        return replace(self.config.layers, norms_heads=self.config.layers.norms_heads or has_norms)

    def check_tensors(self) -> None:
        """Refuses what reading the layers would miss, or would blame on the wrong cause."""
        self._check_method(self._method_of_tensors())
        if not (self.target.is_native or self.target.has_usual_tables):
            raise ModelError(
                f"an EAGLE head cannot find the embedding of {self.target.name!r}, which lacks Llama's tensor names; "
                "use a draft model, or the auto method"
            )
        config = self.config
        for layer in self.layer_names:
            for projection in config.biased_projections:
                self._unchecked_tensor(f"{layer}.{projection}.bias")
        if config.fc_bias:
            self._unchecked_tensor("fc.bias")
        elif config.fc_bias is not None and "fc.bias" in self.weight_files:
            raise self._left_over("fc.bias")
        if config.fuses_taps and (fc := self._unchecked_tensor("fc.weight")).ndim == 2:
            count, rest = divmod(fc.shape[1], config.target_hidden_size)
            if count != len(self.taps) and not rest:
                raise ModelError(
                    f"the head {self.name!r} was trained on {count} taps, not the {len(self.taps)} in "
                    f"{list(self.taps)}; give its own as {TAPS_OPTION}"
                )

    def target_ids(self) -> Tensor:
        """[draft vocabulary]: the target's id for each row of the output layer."""
        draft_size, size = self.config.draft_vocab_size, self.config.layers.vocab_size
        ids = torch.arange(draft_size)
        if draft_size != size or "d2t" in self.weight_files:
            offsets = self._unchecked_tensor("d2t")
            if offsets.shape != ids.shape or offsets.dtype not in (torch.int32, torch.int64):
                raise self._bad_d2t(f"it is {offsets.dtype} {list(offsets.shape)}, not {draft_size} integers")
            ids += offsets
        if ids.min() < 0 or ids.max() >= size:
            raise self._bad_d2t(f"its offsets lead outside the {size} tokens")
        if len(ids.unique()) < draft_size:
            raise self._bad_d2t("its offsets lead to one token twice")
        if draft_size != size and "t2d" in self.weight_files:
            members = self._unchecked_tensor("t2d")
            if members.ndim != 1 or not members.nonzero()[:, 0].equal(ids.sort().values):
                raise self._bad_d2t("it picks other tokens than t2d does")
        return ids

    def _bad_d2t(self, cause: str) -> ModelError:
        return ModelError(f"the head {self.name!r} has a bad d2t: {cause}; export it again from its trainer")

    def _method_of_tensors(self) -> Method | None:
        names = self.weight_files.keys()
        if "mask_hidden" in names:
            raise parallel_drafter_error(self.name)
        if any(name.startswith(_ONLY_IN_EAGLE3) for name in names):
            return "eagle3"
        if "model.norm.weight" in names and not any(name.endswith("fc.weight") for name in names):
            raise ModelError(f'{self.name!r} is a whole model, not a head; give the method "draft_model"')
        return "eagle" if "fc.weight" in names and "norm.weight" not in names else None

    def _check_method(self, found: Method | None) -> None:
        if found not in (None, self.method):
            kind = "EAGLE-3" if found == "eagle3" else "EAGLE-1/2"
            raise ModelError(f'{self.name!r} is an {kind} head; give the method "{found}", not "{self.method}"')

    def _is_spare(self, name: str) -> bool:
        return super()._is_spare(name) or name == "t2d" or name in _TRAINING_COPIES

    def _files_without_safetensors(self) -> dict[str, Path]:
        """The original heads were published only as pickles. `weights_only` keeps one from running code."""
        if (path := self._find("pytorch_model.bin")) is None:
            raise ModelError(f"{self.name!r} has neither model.safetensors nor pytorch_model.bin; download it again")
        try:
            # A mapping keeps the file from staying resident beside the kernels' copy. It needs torch's zip format.
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
        except Exception as error:  # unpickling raises many kinds, and torch's advice is to turn the guard off
            raise self._bad_pickle(path, type(error).__name__) from error
        if not isinstance(tensors, dict) or not all(
            isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in tensors.items()
        ):
            raise self._bad_pickle(path, "not a state dict")
        self._unpickled = {name: tensor.detach() for name, tensor in tensors.items()}
        return dict.fromkeys(tensors, path)

    def _bad_pickle(self, path: Path, cause: str) -> ModelError:
        return ModelError(f"{str(path)!r} is damaged or holds more than tensors ({cause}); download it again")

    def _load(self, name: str) -> Tensor:
        return self._unpickled[name] if self._unpickled else super()._load(name)
