"""A language model's config, tokenizer and weights. Only safetensors weights are read."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from surefoot.engine.models.architecture import FAMILIES, Architecture, lacking_setting
from surefoot.engine.models.dims import ModelDims, borrowed_outline, cannot_run, check_kind
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.errors import ModelError, one_line

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Checkpoint(ModelFiles):
    """Reads the config and tokenizer at once, and fetches weights only when they are asked for."""

    def __init__(self, name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> None:
        super().__init__(name, revision)
        self.source = str(self.folder or self.name)
        self.origin: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        try:
            self._config = AutoConfig.from_pretrained(self.source, **self.origin)
            check_kind(self.name, self.raw_config, self._config)
            self.tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.source, config=self._config, **self.origin
            )
        except ModelError:
            raise
        except Exception as error:  # transformers raises many kinds
            raise self._unreadable(error) from error
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise ModelError(f"{self.name!r} has no tokenizer; save tokenizer.json beside its config.json")

    def _unreadable(self, error: Exception) -> ModelError:
        if "auto_map" in self.raw_config and "trust_remote_code" in str(error):
            return ModelError(f"{self.name!r} needs its own code to be run; if you trust it, set trust_remote_code")
        if str(self.raw_config.get("model_type")) not in CONFIG_MAPPING and "auto_map" not in self.raw_config:
            return cannot_run(self.name, self.raw_config, "the installed transformers does not know that type")
        return ModelError(
            f"cannot read the config or tokenizer of {self.name!r} ({one_line(error)}); restore its files"
        )

    @cached_property
    def fallback_reason(self) -> str | None:
        """What makes it run on transformers' code rather than on our own decoder."""
        if (family := self._config.model_type) not in FAMILIES:
            return f"{self.name!r} has the model_type {family!r}"
        own_classes = set(self.raw_config.get("auto_map") or ())
        if self.origin["trust_remote_code"] and {"AutoConfig", "AutoModelForCausalLM"} & own_classes:
            return f"{self.name!r} has code of its own"
        return f"{self.name!r} uses {setting}" if (setting := lacking_setting(self._config)) else None

    @property
    def is_native(self) -> bool:
        return self.fallback_reason is None

    @cached_property
    def architecture(self) -> Architecture:
        """Of a native model."""
        assert self.is_native
        return Architecture.of(self.name, self._config)

    @cached_property
    def dims(self) -> ModelDims:
        if not self.is_native:
            return borrowed_outline(self.name, self.raw_config, self._config)
        shape = self.architecture
        return ModelDims(shape.vocab_size, shape.hidden_size, len(shape.windows), shape.context_length)

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        generation = self._read_json("generation_config.json") or {}
        listed = generation.get("eos_token_id", getattr(self._config.get_text_config(), "eos_token_id", None))
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if isinstance(token, int))

    @cached_property
    def fingerprint(self) -> str:
        """Tells this model from others of its shape, by a few small weights. They are rounded to bfloat16, so a
        widened copy has the same one. Fine-tuning may leave the norms alone, hence the rows of projections."""
        shape, depth = self.architecture, len(self.architecture.windows)
        samples = [self.tensor("model.norm.weight", shape.hidden_size)]
        for layer in sorted({0, depth // 2, depth - 1}):
            name = f"model.layers.{layer}"
            values = self.tensor(f"{name}.self_attn.v_proj.weight", shape.kv_heads * shape.head_dim, shape.hidden_size)
            samples += [self.tensor(f"{name}.input_layernorm.weight", shape.hidden_size), values[:2].flatten()]
        rounded = torch.cat([sample.to(torch.bfloat16) for sample in samples]).view(torch.int16)
        return hashlib.sha256(json.dumps(rounded.tolist()).encode()).hexdigest()[:16]

    @property
    def stored_dtype(self) -> torch.dtype:
        """The type that the weights are in, or float32 if they are wider still."""
        names = [_EMBEDDING] if _EMBEDDING in self.weight_files else sorted(self.weight_files)
        matrices = (self._load(name) for name in names if name.endswith("weight"))
        dtype = next((matrix.dtype for matrix in matrices if matrix.ndim == 2), torch.float32)
        return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32

    @property
    def has_usual_tables(self) -> bool:
        """Whether the embedding and the output layer have Llama's names."""
        return _EMBEDDING in self.weight_files and (_HEAD in self.weight_files or self._config.tie_word_embeddings)

    def embedding_weight(self) -> Tensor:
        return self._token_table(_EMBEDDING, twin=_HEAD)

    def head_weight(self) -> Tensor:
        return self._token_table(_HEAD, twin=_EMBEDDING)

    def head_is_embedding(self, vocab_size: int) -> bool:
        """A config may call them tied and yet come with two that differ."""
        has_both = {_EMBEDDING, _HEAD} <= self.weight_files.keys()
        return self._config.tie_word_embeddings and (
            not has_both or self.head_weight()[:vocab_size].equal(self.embedding_weight()[:vocab_size])
        )

    def _token_table(self, name: str, twin: str) -> Tensor:
        """[vocab, hidden]. Of two tied tensors, a checkpoint may keep either."""
        shape = self.dims
        is_left_out = self._config.tie_word_embeddings and name not in self.weight_files
        return self.tensor(twin if is_left_out else name, shape.vocab_size, shape.hidden_size)

    def _is_spare(self, name: str) -> bool:
        return super()._is_spare(name) or not name.startswith("model.layers.")
