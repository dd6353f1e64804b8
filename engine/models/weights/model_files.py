"""Reads a model's config.json, and picks the reader for its weights."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

from surefoot.engine.models.weights.file_store import FileStore
from surefoot.engine.models.weights.quantized.source import (
    auto_gptq_names,
    check_no_stacked_scales,
    with_quantized_layers,
)
from surefoot.engine.models.weights.safetensors_source import SafetensorsSource
from surefoot.engine.models.weights.source import WeightSource
from surefoot.engine.models.weights.text_part import NameSelector, all_names, mtp_names, text_names
from surefoot.errors import ModelError

SAFETENSORS_NAMES = ("model.safetensors", "model.safetensors.index.json")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class ModelWeights(ABC):
    """The weights of a model or a head, which are opened on first use."""

    name: str

    @cached_property
    def weights(self) -> WeightSource:
        return self._open_weights()

    @abstractmethod
    def _open_weights(self) -> WeightSource: ...

    def check_all_read(self) -> None:
        """Refuses a tensor that loading has not used, as the model is then not what its config says."""
        unused = [name for name in self.weights.unread_names() if not self._may_be_unused(name)]
        if unused:
            raise self._unused_tensor_error(unused[0])

    def _may_be_unused(self, name: str) -> bool:
        return name.endswith("inv_freq")  # older checkpoints store RoPE's frequencies

    def _unused_tensor_error(self, name: str) -> ModelError:
        advice = self.weights.mismatch_advice
        return ModelError(f"the config of {self.name!r} has no place for the tensor {name!r}; {advice}")


class ModelFiles(FileStore, ModelWeights):
    """The files of a model or a head. Reads config.json at once, and fetches the weights on first use."""

    def __init__(self, name: str | Path, revision: str | None) -> None:
        super().__init__(name, revision)
        raw_config = self.read_model_config()
        if raw_config is None:
            raise self._not_found_error("it has no config.json")
        self.raw_config = raw_config

    @property
    def reads_only_text(self) -> bool:
        """Whether a multimodal model's other parts are left out of `weights`, and are not fetched."""
        return True

    def mtp_weights(self) -> WeightSource:
        """The tensors of the MTP head that the checkpoint carries, which are none if it has no such head."""
        return self._open_weights_of(mtp_names)

    def weights_path(self) -> Path:
        """Fetches the weights, and returns the folder on this machine that holds them and the config."""
        _ = self.weights
        config_path = self._find("config.json")
        assert config_path is not None
        return config_path.parent

    def _open_weights(self) -> WeightSource:
        return self._open_weights_of(text_names if self.reads_only_text else all_names)

    def _open_weights_of(self, select: NameSelector) -> WeightSource:
        """Picks the reader by the files that there are."""
        if path := self._find_first(*SAFETENSORS_NAMES) or self._find_first(*auto_gptq_names(self._read_json)):
            return with_quantized_layers(self._open_safetensors(path, select), self.raw_config, self._read_json)
        raise ModelError(
            f"{self.name!r} has no model.safetensors here or on the hub, and pickled weights are not read; "
            "convert it with transformers' save_pretrained"
        )

    def _open_safetensors(self, path: Path, select: NameSelector = all_names) -> SafetensorsSource:
        """`path` is the one file of weights, or the index of the shards. Only the needed shards are fetched."""
        if path.suffix != ".json":
            return SafetensorsSource(self.name, [path], select)
        weight_map = self._parse_json(path).get("weight_map")
        if not (weight_map and isinstance(weight_map, dict)):
            raise ModelError(f"{path.name} of {self.name!r} has no weight_map; restore it")
        check_no_stacked_scales(self.name, weight_map)
        shards = sorted({str(weight_map[name]) for name in select(weight_map).values()})
        return SafetensorsSource(self.name, map(self.find_shard, shards), select)
