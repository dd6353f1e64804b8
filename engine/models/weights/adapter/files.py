"""Tells whether a folder or a hub repository holds an adapter."""

import logging
from typing import Any

from huggingface_hub import try_to_load_from_cache

from surefoot.engine.models.weights.adapter.config import ADAPTER_CONFIG
from surefoot.engine.models.weights.file_store import FileStore
from surefoot.engine.models.weights.hub import HubError
from surefoot.engine.models.weights.model_files import SAFETENSORS_NAMES

_WEIGHT_FILES = (*SAFETENSORS_NAMES, "pytorch_model.bin")  # an EAGLE head may be a pickle


class AdapterFiles(FileStore):
    def lacks_config(self) -> bool:
        """Whether there is no config.json."""
        return self._find("config.json") is None

    def read_config(self) -> dict[str, Any] | None:
        """adapter_config.json, or None if there is none.

        A model whose weights are cached must load while the hub is down, so for it a failure is only a warning.
        """
        try:
            return self._read_json(ADAPTER_CONFIG)
        except HubError:
            self._find("config.json")  # if this fails too, it is the better one to name
            cached = (try_to_load_from_cache(self.name, name, revision=self._revision) for name in _WEIGHT_FILES)
            if not any(isinstance(path, str) for path in cached):
                raise
        message = "the hub could not say whether %r has an %s; its cached weights run without an adapter"
        logging.getLogger("surefoot").warning(message, self.name, ADAPTER_CONFIG)
        return None
