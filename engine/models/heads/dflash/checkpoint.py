"""A DFlash, DSpark or DFlash2 head's config and weights. The tensors tell which of the three it is."""

from pathlib import Path

import torch
from torch import Tensor

from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.compatibility import another_target_error, check_aux_layers, check_made_for
from surefoot.engine.models.heads.dflash.config import DFlashConfig
from surefoot.engine.models.heads.kinds import kind_from_config, wrong_method_error
from surefoot.engine.models.heads.vocabulary import embedding_matrix
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.model_files import SAFETENSORS_NAMES, ModelFiles
from surefoot.engine.models.weights.pickle_source import load_pickle
from surefoot.engine.models.weights.quantized.config import check_quantization_config
from surefoot.errors import ModelError
from surefoot.kernels.weights import to_dense

_MASK_FILE = "mask_embedding.pt"


class DFlashCheckpoint(HeadCheckpoint, ModelFiles):
    """Reads the config at once, and the weights on first use. `rope_theta` overrides the config's."""

    def __init__(
        self,
        name: str | Path,
        revision: str | None,
        target: Checkpoint,
        method: str = "dflash",
        rope_theta: float | None = None,
    ) -> None:
        super().__init__(name, revision)
        self.target = target
        self._check_method(method)
        check_quantization_config(self.name, self.raw_config)
        self.config = config = DFlashConfig.parse(self.name, self.raw_config, rope_theta, target.dims)
        self.architecture = config.architecture
        self.draft_vocab_size = config.draft_vocab_size
        self.aux_layers = config.aux_layers
        if config.target_depth not in (None, target.dims.num_layers):
            cause = f"it reads a model of {config.target_depth} layers, not {target.dims.num_layers}"
            raise another_target_error(self.name, target, cause)
        check_aux_layers(self.name, self.aux_layers, target)
        check_made_for(self.name, config, target)

    @property
    def layer_prefixes(self) -> list[str]:
        return [f"layers.{index}" for index in range(self.architecture.num_layers)]

    @property
    def context_names(self) -> tuple[str, str]:
        """The names of the projection of the aux hidden states, and of the norm after it. Muse Glimmer has its own."""
        return ("encoder.fc", "encoder.output_norm_enc") if self._has_any("encoder.") else ("fc", "hidden_norm")

    @property
    def is_dspark(self) -> bool:
        if self.config.markov_rank is None and self._has_any("markov_head."):
            return True
        return self.config.needs_markov_head

    @property
    def has_confidence_head(self) -> bool:
        stated = self.config.has_confidence_head
        return self._has_any("confidence_head.") if stated is None else stated

    @property
    def is_dflash2(self) -> bool:
        return self.config.needs_selector or self._has_any("candidate_selector.")

    def check_tensors(self) -> None:
        """Refuses the faults that reading the layers would miss."""
        self._check_finds_target_vocabulary()
        self._require_biases(self.layer_prefixes, self.config.biased_projections)

    def mask_embedding(self) -> Tensor:
        """[hidden]: the input of a block's rows after the first. Its token may lie past the tokenizer's last."""
        path = self._find_rare(_MASK_FILE, SAFETENSORS_NAMES)
        if path is None:
            token = self.config.mask_token_id
            return to_dense(embedding_matrix(self)[token : token + 1])[0].float()
        stored = load_pickle(path)
        embedding = stored.get("embedding") if isinstance(stored, dict) else stored
        hidden_size = self.architecture.hidden_size
        if not (isinstance(embedding, Tensor) and embedding.numel() == hidden_size):
            raise ModelError(
                f"{_MASK_FILE} of {self.name!r} holds no embedding of size {hidden_size}; download it again"
            )
        return embedding.detach().flatten().to(torch.float32)

    def _has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.weights.names)

    def _check_method(self, method: str) -> None:
        found = kind_from_config(self.raw_config)
        if found is None:
            raise ModelError(
                f"{self.name!r} is not a DFlash or DSpark head, as its config names no layers of a target; for a whole "
                'model, give the method "draft_model"'
            )
        if found != "dflash":
            raise wrong_method_error(self.name, found, method)
