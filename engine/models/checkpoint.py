"""A language model's config, tokenizer and weights. Only safetensors weights are read."""

import hashlib
import json
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from surefoot.engine.models.architecture import Architecture, check_supported
from surefoot.engine.models.model_files import ModelFiles
from surefoot.errors import ModelError, one_line

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Checkpoint(ModelFiles):
    """Reads the config and tokenizer at once, and fetches weights only when they are asked for."""

    def __init__(self, name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> None:
        super().__init__(name, revision)
        source, origin = str(self.folder or self.name), {"revision": revision, "trust_remote_code": trust_remote_code}
        try:
            self._config = AutoConfig.from_pretrained(source, **origin)
            self.tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                source, config=self._config, **origin
            )
        except Exception as error:  # transformers raises many kinds
            check_supported(self.name, self.raw_config)  # the likelier cause
            raise ModelError(
                f"cannot read the config or tokenizer of {self.name!r} ({one_line(error)}); restore its files"
            ) from error
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise ModelError(f"{self.name!r} has no tokenizer; save tokenizer.json beside its config.json")

    @cached_property
    def architecture(self) -> Architecture:
        check_supported(self.name, self.raw_config)
        return Architecture.of(self.name, self._config)

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        generation = self._read_json("generation_config.json") or {}
        listed = generation.get("eos_token_id", self._config.eos_token_id)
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

    def embedding_weight(self) -> Tensor:
        return self._token_table(_EMBEDDING, twin=_HEAD)

    def head_weight(self) -> Tensor:
        return self._token_table(_HEAD, twin=_EMBEDDING)

    def head_is_embedding(self, vocab_size: int) -> bool:
        """A config may call them tied and yet come with two that differ."""
        has_both = {_EMBEDDING, _HEAD} <= self.weight_files.keys()
        return self.architecture.ties_embeddings and (
            not has_both or self.head_weight()[:vocab_size].equal(self.embedding_weight()[:vocab_size])
        )

    def _token_table(self, name: str, twin: str) -> Tensor:
        """[vocab, hidden]. Of two tied tensors, a checkpoint may keep either."""
        shape = self.architecture
        is_left_out = shape.ties_embeddings and name not in self.weight_files
        return self.tensor(twin if is_left_out else name, shape.vocab_size, shape.hidden_size)

    def _is_spare(self, name: str) -> bool:
        return super()._is_spare(name) or not name.startswith("model.layers.")
