"""The `speculative_config` option."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from surefoot.errors import OptionError
from surefoot.options import Options

RuleName = Literal["rejection", "block", "coupled"]
LookupSource = Literal["grammar", "suffix"]

MAX_DRAFT_LEN = 64
MAX_TUNED_DRAFT_LEN = 16  # when num_speculative_tokens is left to the tuner
DFLASH_METHODS = ("dflash", "dflash2", "dspark")
"""Any of these loads any head of that family, whose tensors tell which it is."""
_MODEL_METHODS = ("draft_model", "eagle", "eagle3", "mtp", *DFLASH_METHODS)


class SpeculativeConfig(Options):
    """How to speculate. docs/speculation.md describes each key."""

    method: (
        Literal["auto", "ngram", "suffix", "draft_model", "eagle", "eagle3", "mtp", "dflash", "dflash2", "dspark"]
        | None
    ) = None
    """Where drafts come from. By default it is detected from `model`, and with no model it is auto."""
    model: str | Path | None = None
    revision: str | None = None
    quantization: Literal["auto", "int8", "none"] = "auto"
    num_speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_DRAFT_LEN)
    combine: bool | None = None
    use_mtp: bool = True
    mask_drafts: bool = True
    verification: Literal["auto"] | RuleName = "auto"
    prompt_lookup_min: int | None = Field(default=None, ge=1, le=32)
    prompt_lookup_max: int | None = Field(default=None, ge=1, le=32)
    suffix_history_tokens: int | None = Field(default=None, ge=0, le=2**30)
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    rope_theta: float | None = Field(default=None, gt=1)

    @property
    def uses_model(self) -> bool:
        """Whether a draft model or a head was asked for."""
        return self.method in _MODEL_METHODS or (self.method is None and self.model is not None)

    @property
    def takes_own_head(self) -> bool:
        """Whether it is `auto`, with room for an MTP head that the target's checkpoint may carry."""
        return self._is_auto and self.use_mtp and not self.sets_ngram_size

    @property
    def _is_auto(self) -> bool:
        return self.method in (None, "auto") and self.model is None

    @property
    def lookup_sources(self) -> tuple[LookupSource, ...]:
        """The lookup drafters to use beside the drafter on the device."""
        if self.method in ("ngram", "suffix") and not self.combine:
            return ("suffix",) if self.method == "suffix" else ()
        return () if self.uses_model and self.combine is False else ("grammar", "suffix")

    @property
    def asks_for_suffix(self) -> bool:
        """Whether the suffix drafter was asked for, rather than being on by default."""
        return self.method == "suffix" or bool(self.combine or self.suffix_history_tokens)

    @property
    def sets_ngram_size(self) -> bool:
        return self.prompt_lookup_min is not None or self.prompt_lookup_max is not None

    @model_validator(mode="after")
    def _check_keys_fit_method(self) -> Self:
        if self.uses_model and self.model is None and self.method != "mtp":
            raise OptionError(f'the {self.method} method needs a drafter; add "model": NAME to speculative_config')
        uses_ngram = not self.uses_model and self.method != "suffix"
        self._refuse_unless(self.uses_model, "draft_model, eagle, eagle3, mtp, dflash or dspark", "model", "revision")
        if self.revision is not None and self.model is None:
            raise OptionError('revision in speculative_config is that of its "model"; add one, or remove it')
        if not (self.use_mtp or self._is_auto):
            raise OptionError("'use_mtp' in speculative_config belongs to the auto method; remove it")
        self._refuse_unless(uses_ngram, "ngram", "prompt_lookup_min", "prompt_lookup_max")
        self._refuse_unless("suffix" in self.lookup_sources, "suffix", "suffix_history_tokens")
        self._refuse_unless(self.method == "eagle3", "eagle3", "eagle_aux_hidden_state_layer_ids")
        self._refuse_unless(
            self.method in ("eagle", "eagle3", *DFLASH_METHODS), "eagle, eagle3, dflash or dspark", "rope_theta"
        )
        if self.quantization != "auto" and not self.uses_model:
            raise OptionError(
                'quantization in speculative_config is for a drafter; add "model" or "method": "mtp", or remove it'
            )
        if not self.mask_drafts and (self.lookup_sources or not self.uses_model):
            raise OptionError('mask_drafts can be false only for a draft model or a head, with "combine": false')
        if self.prompt_lookup_max is not None and (self.prompt_lookup_min or 1) > self.prompt_lookup_max:
            raise OptionError("prompt_lookup_min is above prompt_lookup_max; lower it")
        return self

    def _refuse_unless(self, is_used: bool, method: str, *keys: str) -> None:
        """Refuses keys that belong to a method that is not in use, since they would be ignored."""
        given = [key for key in keys if getattr(self, key) is not None]
        if given and not is_used:
            raise OptionError(
                f"{given[0]!r} in speculative_config belongs to the {method} method; name that method, or remove it"
            )
