"""A LoRA adapter and its base model, as one `Checkpoint`."""

import copy
import logging
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from surefoot.engine.models.weights.adapter.config import ADAPTER_CONFIG, MERGE_ADVICE, LoraConfig
from surefoot.engine.models.weights.adapter.files import ADAPTER_WEIGHT_FILES, AdapterFiles
from surefoot.engine.models.weights.adapter.lora import LoraAdapter
from surefoot.engine.models.weights.adapter.source import MergedSource
from surefoot.engine.models.weights.checkpoint import Checkpoint
from surefoot.engine.models.weights.file_store import FileStore
from surefoot.engine.models.weights.hub import HubError
from surefoot.engine.models.weights.model_files import SAFETENSORS_NAMES, VOCABULARY_FILES
from surefoot.engine.models.weights.pickle_source import PickleSource
from surefoot.engine.models.weights.safetensors_source import SafetensorsSource
from surefoot.engine.models.weights.source import WeightSource
from surefoot.engine.models.weights.tokenizer_files import TokenizerFiles
from surefoot.errors import ModelError, one_line

_TIED_NAMES = ("model.embed_tokens.weight", "lm_head.weight")
_GGUF_NAME = re.compile(r".*\.gguf|.*/.*:[\w.-]+", re.IGNORECASE)


class AdapterCheckpoint(Checkpoint):
    """The config is the base's. The tokenizer, the chat template and the stop ids are the adapter's, if it has them."""

    adapter: LoraAdapter

    def __init__(
        self,
        name: str | Path,
        revision: str | None,
        trust_remote_code: bool,
        tokenizer: PreTrainedTokenizerBase | None,
        adapter_config: dict[str, Any],
    ) -> None:
        FileStore.__init__(self, name, revision)
        lora_config = LoraConfig.parse(self.name, adapter_config)
        self.adapter = LoraAdapter(lora_config, self._open_adapter_tensors())
        self.base = self._open_base(lora_config, trust_remote_code, tokenizer)
        self.raw_config = self.base.raw_config
        self.pretrained_name = self.base.pretrained_name
        self.pretrained_options = self.base.pretrained_options
        self.config = copy.deepcopy(self.base.config)
        if vocab_size := self.adapter.vocab_size:
            self.config.get_text_config(decoder=True).vocab_size = vocab_size
        self.tokenizer = self.base.tokenizer
        if tokenizer is None:
            self._use_own_tokenizer(trust_remote_code)

    def _open_adapter_tensors(self) -> WeightSource:
        path = self._find_first(*ADAPTER_WEIGHT_FILES)
        if path is None:
            raise ModelError(f"{self.name!r} has an {ADAPTER_CONFIG}, but no adapter_model.safetensors; restore it")
        return PickleSource(self.name, path) if path.suffix == ".bin" else SafetensorsSource(self.name, [path])

    def _open_base(
        self, config: LoraConfig, trust_remote_code: bool, tokenizer: PreTrainedTokenizerBase | None
    ) -> Checkpoint:
        """As in transformers, a whole model in the adapter's folder is its base, but not one in its repository."""
        if self.folder and self._find("config.json") and self._find_first(*SAFETENSORS_NAMES):
            message = "%r holds a model and an adapter, which is merged into it; if it is merged already, remove %s"
            logging.getLogger("surefoot").warning(message, self.name, ADAPTER_CONFIG)
            return Checkpoint(self.name, self.revision, trust_remote_code, tokenizer)
        name = config.base_model_name_or_path
        if name is None:
            raise self._base_error("it names no base")
        files = AdapterFiles(name, None)
        if files.folder is None and _GGUF_NAME.fullmatch(name):
            raise self._base_error(f"{name!r} is GGUF")
        try:
            revision = None if files.folder else config.revision  # peft keeps it for a folder too
            if AdapterFiles(name, revision).read_config() is None:
                return Checkpoint(name, revision, trust_remote_code, tokenizer)
        except ModelError as error:
            cause, _, advice = str(error).partition("; ")
            if isinstance(error, HubError) or "hf auth login" in advice or "trust_remote_code" in advice:
                raise ModelError(f"the adapter {self.name!r} needs its base: {error}") from error
            raise self._base_error(cause) from error  # the base's own advice is for a name that the user gave
        raise ModelError(f"the base of the adapter {self.name!r} is an adapter too, {name!r}; {MERGE_ADVICE}")

    def _base_error(self, cause: str) -> ModelError:
        download = "" if self.folder else "copy the adapter to a folder with `hf download --local-dir`, then "
        return ModelError(
            f"cannot use the base of the adapter {self.name!r}: {cause}; {download}set base_model_name_or_path in its "
            f"{ADAPTER_CONFIG} to the folder or hub name of the base's 16-bit safetensors, and revision to null"
        )

    def _use_own_tokenizer(self, trust_remote_code: bool) -> None:
        try:
            if self._find_first(*VOCABULARY_FILES):
                files = TokenizerFiles(self.name, self.revision)
                self.tokenizer = files.load(config=self.config, trust_remote_code=trust_remote_code)
                self.tokenizer.chat_template = self.tokenizer.chat_template or self.base.tokenizer.chat_template
            else:
                self._use_own_template()
        except ModelError:
            raise
        except Exception as error:  # transformers raises many kinds
            raise ModelError(f"cannot read the tokenizer of {self.name!r} ({one_line(error)}); restore it") from error
        if len(self.tokenizer) > max(self.config.get_text_config(decoder=True).vocab_size, len(self.base.tokenizer)):
            raise ModelError(
                f"the tokenizer of the adapter {self.name!r} has tokens that its base has no embedding for; save it "
                "with peft's save_embedding_layers, or name the base's tokenizer with the tokenizer option"
            )

    def _use_own_template(self) -> None:
        """An adapter may have a template and an end token, but no vocabulary."""
        tokenizer_config = self._read_json("tokenizer_config.json") or {}
        path = self._find("chat_template.jinja")
        template = path.read_text(encoding="utf-8") if path else tokenizer_config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        self.tokenizer.chat_template = template or self.tokenizer.chat_template
        if eos_token := tokenizer_config.get("eos_token"):
            text = eos_token["content"] if isinstance(eos_token, dict) else eos_token
            if text not in self.tokenizer.get_vocab():
                raise ValueError(f"its base has no token {text!r}")
            self.tokenizer.eos_token = text

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return super().generation_config if self._find("generation_config.json") else self.base.generation_config

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        own_ids = super().eos_ids
        return own_ids if self._find("generation_config.json") else own_ids | self.base.eos_ids

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.base.stored_dtype

    def mtp_weights(self) -> WeightSource:
        return self.base.mtp_weights()

    def weights_path(self) -> Path:
        """The base's, so it is not enough to open `weights` from."""
        return self.base.weights_path()

    def _open_weights(self) -> WeightSource:
        tied_names = _TIED_NAMES if self._config_ties_lm_head else ()
        source = MergedSource(self.base.weights, self.adapter, tied_names, self.reads_only_text)
        if self.is_native:  # transformers may rename the base's tensors, so its backend checks the loaded model
            misplaced = {own for name, own in source.adapter_names.items() if name not in source}
            self.adapter.check_fits(set(self.adapter.names) - misplaced)
        return source
