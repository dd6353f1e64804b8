"""A GGUF model as a `Checkpoint`."""

from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.gguf.families.registry import read_family
from surefoot.engine.models.gguf.header import read_header
from surefoot.engine.models.gguf.source import GGUFSource
from surefoot.engine.models.gguf.tokenizer import build_tokenizer, read_chat_template
from surefoot.engine.models.gguf.vocab import GGUFVocab
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.names import is_on_hub
from surefoot.engine.models.weights.source import WeightSource
from surefoot.errors import ModelError, one_line

# The keys under general.sampling, and their names in generation_config.json.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GGUFCheckpoint(Checkpoint):
    """Takes from the file's header all that a folder has in its JSON files. It always runs on our own decoder."""

    def __init__(self, name: str, path: Path, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        """`name` is as the user gave it. `tokenizer` takes the place of the file's."""
        self.name = name
        self.folder = None if is_on_hub(name) else path.parent
        self._header = read_header(path)
        self._source = GGUFSource(name, self._header)
        self.raw_config = self._source.family.config
        metadata = self._header.metadata
        try:
            # Not the family's own config class, whose import takes seconds.
            self.config = PreTrainedConfig(**deepcopy(self.raw_config))
        except Exception as error:  # transformers raises many kinds
            raise metadata.damaged_error(one_line(error, 160)) from error
        self.pretrained_options = {"revision": None, "trust_remote_code": False}
        if not self.is_native:
            raise ModelError(f"{self.fallback_reason}, which is not supported in a GGUF file; use its safetensors")

        self._vocab = GGUFVocab(metadata)
        if len(self._vocab.tokens) > self.config.vocab_size:
            raise metadata.damaged_error("it has more tokens than its embedding has rows")
        if tokenizer is None:
            self.tokenizer = build_tokenizer(metadata)
        else:
            self._use_tokenizer(tokenizer)
            tokenizer.chat_template = tokenizer.chat_template or read_chat_template(metadata)

    def _use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Also refuses one that is plainly another model's. The converter respells a few tokens, so some may differ."""
        super()._use_tokenizer(tokenizer)
        ids = tokenizer.get_vocab()
        num_same = sum(ids.get(text) == token for text, token in self._vocab.ids.items())
        if num_same < 0.9 * len(self._vocab.ids):
            raise ModelError(
                f"the tokenizer {tokenizer.name_or_path!r} has other tokens than {self.name!r}; "
                "name the model that the file was made from"
            )

    @cached_property
    def architecture(self) -> Architecture:
        return self._source.family.adjust(super().architecture, self.weights)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The file's recommended sampling. Its floats have 32 bits, so they are rounded back to what was written."""
        values = self._header.metadata.section("general.sampling").values
        entries = {name: values[key] for key, name in _SAMPLING_KEYS.items() if key in values}
        return {name: round(value, 6) if isinstance(value, float) else value for name, value in entries.items()}

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """The file's stop ids, and the end token of the tokenizer, which may not be the file's."""
        eos_id = self.tokenizer.eos_token_id
        return self._vocab.stop_ids if eos_id is None else self._vocab.stop_ids | {eos_id}

    @cached_property
    def suppressed_ids(self) -> list[int]:
        return self._header.metadata.array("tokenizer.ggml.suppress_tokens", int, [])

    @property
    def has_original_weights(self) -> bool:
        return False  # even a 16-bit file may have been converted from the other 16-bit type

    @property
    def stored_dtype(self) -> torch.dtype:
        return self._source.dtype

    def mtp_weights(self) -> WeightSource:
        return GGUFSource(self.name, self._header, read_family(self._header, only_mtp=True))

    def weights_path(self) -> Path:
        """The first file itself, as its folder may hold other models."""
        return self._header.path.absolute()

    def _open_weights(self) -> WeightSource:
        return self._source
