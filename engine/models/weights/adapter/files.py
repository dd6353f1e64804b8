"""Tells whether a folder or a hub repository holds an adapter."""

import logging
from typing import Any

from surefoot.engine.models.weights.adapter.config import ADAPTER_CONFIG
from surefoot.engine.models.weights.file_store import FileStore
from surefoot.engine.models.weights.hub import HubError
from surefoot.engine.models.weights.model_files import SAFETENSORS_NAMES

ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_FILES = (*SAFETENSORS_NAMES, "pytorch_model.bin")  # an EAGLE head may be a pickle


class AdapterFiles(FileStore):
    def read_config(self) -> dict[str, Any] | None:
        """adapter_config.json, or None if there is no adapter. A model that is cached needs no hub to tell that."""
        try:
            path = self._find_rare(ADAPTER_CONFIG, signs_of_use=(*_WEIGHT_FILES, "tokenizer_config.json"))
        except HubError:
            self._find("config.json")  # if this fails too, it is the better one to name
            raise
        if path is None:
            return None
        if not self._find_first(*ADAPTER_WEIGHT_FILES) and self._find_first(*_WEIGHT_FILES):
            message = "%r has an %s but no adapter_model.safetensors, so its own weights run as they are"
            logging.getLogger("surefoot").warning(message, self.name, ADAPTER_CONFIG)
            return None
        return self._parse_json(path)
