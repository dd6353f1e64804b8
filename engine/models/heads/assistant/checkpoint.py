"""A Gemma 4 assistant's config and weights, checked against the target."""

from pathlib import Path
from typing import Any, NamedTuple

import transformers

from surefoot.engine.models.families.gemma4 import Gemma4
from surefoot.engine.models.heads.assistant.architecture import Gemma4Assistant
from surefoot.engine.models.heads.checkpoint import HeadCheckpoint
from surefoot.engine.models.heads.compatibility import another_target_error, check_sizes
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.engine.models.weights.quantized.config import check_quantization_config
from surefoot.errors import ModelError, one_line


class Centroids(NamedTuple):
    """Clusters of tokens, of which only the likeliest are scored."""

    num_clusters: int
    top_k: int


class AssistantCheckpoint(HeadCheckpoint):
    """An assistant in any format."""

    architecture: Gemma4Assistant
    centroids: Centroids | None = None
    ties_lm_head = True

    def _fit(self, target: Checkpoint, text_config: Any, target_hidden_size: int) -> None:
        """Reads the layers' config, and refuses a target that they were not made for."""
        if not (target.is_native and isinstance(target.architecture, Gemma4)):
            raise another_target_error(self.name, target, "it is an assistant for Gemma 4")
        try:
            setting = Gemma4Assistant.unsupported_setting(text_config)
            architecture = Gemma4Assistant(**Gemma4Assistant.read_fields(text_config), target=target.architecture)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise self._unreadable_error(error) from error
        if setting:
            raise ModelError(f"{self.name!r} uses {setting}, which is not supported; use another head")
        check_sizes(self.name, target_hidden_size, architecture.vocab_size, target)
        if cause := architecture.mismatch():
            raise another_target_error(self.name, target, cause)
        self.target = target
        self.architecture = architecture
        self.draft_vocab_size = architecture.vocab_size
        self.aux_layers = (target.dims.num_layers,)

    def _unreadable_error(self, error: Exception) -> ModelError:
        return ModelError(f"cannot read the config of {self.name!r} ({one_line(error)}); restore it")


class AssistantFiles(AssistantCheckpoint, ModelFiles):
    """An assistant in safetensors. Reads the config at once, and the weights on first use."""

    def __init__(self, name: str | Path, revision: str | None, target: Checkpoint) -> None:
        super().__init__(name, revision)
        check_quantization_config(self.name, self.raw_config)
        try:
            config = transformers.AutoConfig.for_model(**self.raw_config)
        except Exception as error:  # transformers raises many kinds
            raise self._unreadable_error(error) from error
        self._fit(target, config.text_config, config.backbone_hidden_size)
        self.ties_lm_head = bool(config.tie_word_embeddings)
        if config.use_ordered_embeddings:
            count = config.num_centroids
            if not 0 < config.centroid_intermediate_top_k <= count or self.draft_vocab_size % count:
                raise self._unreadable_error(ValueError("its centroids do not fit its vocabulary"))
            self.centroids = Centroids(count, config.centroid_intermediate_top_k)
