"""A language model's config, tokenizer and weights."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers  # its Auto classes are slow to import, and a GGUF file needs none
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surefoot.engine.models.architecture import Architecture
from surefoot.engine.models.heads.kinds import kind_from_config
from surefoot.engine.models.registry import FAMILIES, MULTIMODAL_TYPES
from surefoot.engine.models.support import (
    ModelDims,
    cannot_run_error,
    check_is_causal_lm,
    transformers_backend_dims,
)
from surefoot.engine.models.weights.model_files import ModelFiles
from surefoot.engine.models.weights.quantized.config import check_quantization_config
from surefoot.engine.models.weights.quantized.source import warn_of_skipped_rounding
from surefoot.engine.models.weights.source import WeightSource
from surefoot.engine.models.weights.tokenizer_files import TokenizerFiles, is_empty
from surefoot.errors import ModelError, one_line
from surefoot.kernels.weights import Matrix, to_dense

if TYPE_CHECKING:
    from surefoot.engine.models.weights.adapter.lora import LoraAdapter

_EMBEDDING = "model.embed_tokens.weight"
_LM_HEAD = "lm_head.weight"
# A fingerprint samples the first of each that a layer has.
_SAMPLED_NORMS = ("input_layernorm", "operator_norm")
_SAMPLED_MATRICES = ("self_attn.v_proj", "self_attn.o_proj", "linear_attn.in_proj_qkv", "conv.in_proj")


class Checkpoint(ModelFiles):
    """A target or a draft model on disk. Reads the config and tokenizer at once, and the weights on first use."""

    adapter: "LoraAdapter | None" = None
    """What is merged into the weights as they load."""

    def __init__(
        self,
        name: str | Path,
        revision: str | None = None,
        trust_remote_code: bool = False,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        """`tokenizer` takes the place of the model's own. `open_checkpoint` opens a model of any format."""
        super().__init__(name, revision)
        # What transformers' from_pretrained takes to find this model.
        self.pretrained_name = str(self.folder or self.name)
        self.pretrained_options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        if kind_from_config(self.raw_config) == "assistant":
            raise ModelError(
                f"{self.name!r} is a Gemma 4 assistant, not a model; give it as the model in speculative_config"
            )
        check_quantization_config(self.name, self.raw_config)
        try:
            self.config = transformers.AutoConfig.from_pretrained(self.pretrained_name, **self.pretrained_options)
            check_is_causal_lm(self.name, self.raw_config, self.config)
            if tokenizer is None:
                files = TokenizerFiles(self.pretrained_name, self.pretrained_options["revision"])
                self.tokenizer = files.load(config=self.config, trust_remote_code=trust_remote_code)
        except ModelError:
            raise
        except Exception as error:  # transformers raises many kinds
            raise self._unreadable_error(error) from error
        if tokenizer is not None:
            self._use_tokenizer(tokenizer)
        elif is_empty(self.tokenizer):
            raise ModelError(f"{self.name!r} has no tokenizer; save tokenizer.json beside its config.json")
        elif self.tokenizer.chat_template is None and self.text_config is not self.config:
            # Older multimodal models have a template only for their processor.
            self.tokenizer.chat_template = (self._read_json("chat_template.json") or {}).get("chat_template")

    @property
    def text_config(self) -> Any:
        """The config of the part that our own decoder would run."""
        return self.config.text_config if self.config.model_type in MULTIMODAL_TYPES else self.config

    @property
    def reads_only_text(self) -> bool:
        return self.is_native

    @property
    def _config_ties_lm_head(self) -> bool:
        """A multimodal config says so at its top, or in an older file only in its text part."""
        return any(getattr(config, "tie_word_embeddings", False) for config in (self.config, self.text_config))

    def _use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Takes a tokenizer that the user has named. Only its added tokens may lie past the embedding's rows."""
        num_rows = self.dims.vocab_size
        added = tokenizer.added_tokens_decoder
        if any(token >= num_rows and token not in added for token in tokenizer.get_vocab().values()):
            raise ModelError(
                f"the tokenizer {tokenizer.name_or_path!r} has {len(tokenizer)} tokens, and {self.name!r} only "
                f"{num_rows}; name the model's own tokenizer"
            )
        self.tokenizer = tokenizer

    def _open_weights(self) -> WeightSource:
        weights = super()._open_weights()
        warn_of_skipped_rounding(weights)  # here, so that the other tensor-parallel ranks do not repeat it
        return weights

    def _unreadable_error(self, error: Exception) -> ModelError:
        has_remote_code = "auto_map" in self.raw_config
        if has_remote_code and "trust_remote_code" in str(error):
            return ModelError(f"{self.name!r} needs its own code to be run; if you trust it, set trust_remote_code")
        if not has_remote_code and str(self.raw_config.get("model_type")) not in transformers.CONFIG_MAPPING:
            return cannot_run_error(self.name, self.raw_config, "the installed transformers does not know that type")
        return ModelError(
            f"cannot read the config or tokenizer of {self.name!r} ({one_line(error)}); restore its files"
        )

    @cached_property
    def fallback_reason(self) -> str | None:
        """Why the model runs on the transformers backend. None if it runs on our own decoder."""
        model_type = self.text_config.model_type
        if model_type not in FAMILIES:
            return f"{self.name!r} has the model_type {model_type!r}"
        remote_classes = set(self.raw_config.get("auto_map") or ())
        if self.pretrained_options["trust_remote_code"] and {"AutoConfig", "AutoModelForCausalLM"} & remote_classes:
            return f"{self.name!r} has code of its own"
        with self._reading_config():
            setting = FAMILIES[model_type].unsupported_setting(self.text_config)
        return f"{self.name!r} uses {setting}" if setting else None

    @contextlib.contextmanager
    def _reading_config(self) -> Iterator[None]:
        """Names a config whose values are missing, or make no sense together."""
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"cannot use the config of {self.name!r} ({one_line(error)}); restore it") from error

    @property
    def is_native(self) -> bool:
        """Whether the model runs on our own decoder."""
        return self.fallback_reason is None

    @cached_property
    def architecture(self) -> Architecture:
        """The model's family and sizes. Only a native model has one."""
        assert self.is_native
        with self._reading_config():
            return FAMILIES[self.text_config.model_type].from_config(self.text_config)

    @cached_property
    def dims(self) -> ModelDims:
        if not self.is_native:
            own_reason = self.fallback_reason if self.text_config.model_type in FAMILIES else None
            return transformers_backend_dims(self.name, self.raw_config, self.config, own_reason)
        arch = self.architecture
        return ModelDims(arch.vocab_size, arch.hidden_size, arch.num_layers, arch.context_length)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The entries of generation_config.json, if the model has one."""
        return self._read_json("generation_config.json") or {}

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """The tokenizer's end token, and those of generation_config.json or else config.json."""
        configs = self.config, self.config.get_text_config()
        stated = next((ids for config in configs if (ids := getattr(config, "eos_token_id", None)) is not None), None)
        listed = self.generation_config.get("eos_token_id", stated)
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        if not all(isinstance(token, int | None) for token in ids):
            raise ModelError(f"the eos_token_id of {self.name!r} is {listed!r}; write it as whole numbers")
        return frozenset(token for token in ids if token is not None)

    @cached_property
    def suppressed_ids(self) -> list[int]:
        """The tokens that generation_config.json says must never be written, such as those that open an image."""
        ids = self.generation_config.get("suppress_tokens") or []
        if not (isinstance(ids, list) and all(isinstance(token, int) for token in ids)):
            raise ModelError(f"the suppress_tokens of {self.name!r} is {ids!r}; write it as a list of whole numbers")
        return ids

    @cached_property
    def fingerprint(self) -> str:
        """A hash of a few small weights, which tells this model from others of its shape. Trained heads store it.

        The weights are rounded to bfloat16, so a float32 copy of a model has the same fingerprint. Fine-tuning may
        leave the norms alone, so two rows of some projections are included.
        """
        arch = self.architecture
        samples = [self.final_norm_weight()]
        for layer in sorted({0, arch.num_layers // 2, arch.num_layers - 1}):
            samples.append(to_dense(self._first_stored(layer, _SAMPLED_NORMS)).flatten())
            samples.append(to_dense(self._first_stored(layer, _SAMPLED_MATRICES)[:2]).flatten())
        return _hash(samples)

    def _first_stored(self, layer: int, modules: tuple[str, ...]) -> Matrix:
        names = [f"model.layers.{layer}.{module}.weight" for module in modules]
        name = next((name for name in names if name in self.weights), names[0])
        self.weights.require(name)
        return self.weights.load(name)

    @property
    def has_original_weights(self) -> bool:
        """Whether the weights are as they were trained, so that every such copy has the same `fingerprint`."""
        return not (self.raw_config.get("quantization_config") or self.weights.is_quantized)

    @cached_property
    def norm_fingerprint(self) -> str:
        """A hash of the final norm alone, which a quantized copy keeps. Fine-tuning may keep it too."""
        return _hash([self.final_norm_weight()])

    @property
    def stored_dtype(self) -> torch.dtype:
        """The 16-bit type that the matrices are stored in, or else float32."""
        names = [_EMBEDDING] if _EMBEDDING in self.weights else sorted(self.weights.names)
        weights = (self.weights.load(name) for name in names if name.endswith("weight"))
        dtype = next((weight.dtype for weight in weights if len(weight.shape) == 2), torch.float32)
        return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32

    @property
    def has_standard_vocab_names(self) -> bool:
        """Whether the embedding and the lm_head have Llama's tensor names, which the methods below need."""
        return _EMBEDDING in self.weights and (_LM_HEAD in self.weights or self._config_ties_lm_head)

    def embedding_matrix(self) -> Matrix:
        """[vocab, hidden]"""
        return self._vocab_matrix(_EMBEDDING, tied_name=_LM_HEAD)

    def lm_head_matrix(self) -> Matrix:
        """[vocab, hidden]"""
        return self._vocab_matrix(_LM_HEAD, tied_name=_EMBEDDING)

    def final_norm_weight(self) -> Tensor:
        """What the final norm multiplies by."""
        arch = self.architecture
        weight = self.weights.tensor(f"{arch.final_norm_name}.weight", arch.hidden_size)
        return weight.float() + arch.norm_offset if arch.norm_offset else weight

    def ties_lm_head(self, vocab_size: int) -> bool:
        """Whether the lm_head is the embedding. A config may call them tied, and yet come with two that differ."""
        if not self._config_ties_lm_head:
            return False
        if _EMBEDDING not in self.weights or _LM_HEAD not in self.weights:
            return True
        return to_dense(self.lm_head_matrix()[:vocab_size]).equal(to_dense(self.embedding_matrix()[:vocab_size]))

    def _vocab_matrix(self, name: str, tied_name: str) -> Matrix:
        """Of two tied tensors, a checkpoint may store either."""
        if self._config_ties_lm_head and name not in self.weights:
            name = tied_name
        return self.weights.matrix(name, self.dims.vocab_size, self.dims.hidden_size)

    def check_all_read(self, is_sharded: bool = False) -> None:
        """Also refuses a bias that only some layers have. A layer without one would load, and give wrong logits."""
        if is_sharded:  # the other ranks read the other experts
            self.weights.mark_read(
                name for name in self.weights.names if ".experts." in name or "shared_expert" in name
            )
        super().check_all_read()
        biases = [name for name in self.weights.names if name.startswith("model.layers.") and name.endswith(".bias")]
        for suffix in sorted({name.split(".", 3)[3].removesuffix(".bias") for name in biases}):
            for layer in range(self.dims.num_layers):
                if f"model.layers.{layer}.{suffix}.weight" in self.weights:
                    self.weights.require(f"model.layers.{layer}.{suffix}.bias")

    def _may_be_unused(self, name: str) -> bool:
        is_in_a_layer = name.startswith("model.layers.")
        return super()._may_be_unused(name) or not is_in_a_layer or self.architecture.may_be_unused(name)


def _hash(samples: list[Tensor]) -> str:
    bits = torch.cat([sample.to(torch.bfloat16) for sample in samples]).view(torch.int16)
    return hashlib.sha256(json.dumps(bits.tolist()).encode()).hexdigest()[:16]
