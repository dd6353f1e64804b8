"""The `speculative_config` option."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from surefoot.errors import OptionError
from surefoot.options import Options

RuleName = Literal["rejection", "block", "coupled"]
LookupSource = Literal["grammar", "suffix"]

MAX_DRAFTS = 64
MAX_TUNED_DRAFTS = 16
_MODEL_METHODS = ("draft_model", "eagle", "eagle3")


class SpeculativeConfig(Options):
    method: Literal["auto", "ngram", "suffix", "draft_model", "eagle", "eagle3"] | None = None
    """Where drafts come from. By default it is what the model given shows itself to be, and with none, auto."""
    model: str | Path | None = None
    revision: str | None = None
    quantization: Literal["auto", "int8", "none"] = "auto"
    num_speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_DRAFTS)
    combine: bool | None = None
    verification: Literal["auto"] | RuleName = "auto"
    prompt_lookup_min: int | None = Field(default=None, ge=1, le=32)
    prompt_lookup_max: int | None = Field(default=None, ge=1, le=32)
    suffix_history_tokens: int | None = Field(default=None, ge=0, le=2**30)
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    rope_theta: float | None = Field(default=None, gt=1)

    @property
    def uses_model(self) -> bool:
        return self.method in _MODEL_METHODS or (self.method is None and self.model is not None)

    @property
    def lookup_sources(self) -> tuple[LookupSource, ...]:
        if self.method in ("ngram", "suffix") and not self.combine:
            return ("suffix",) if self.method == "suffix" else ()
        return () if self.uses_model and self.combine is False else ("grammar", "suffix")

    @property
    def asks_for_suffix(self) -> bool:
        """By name, rather than by default."""
        return self.method == "suffix" or bool(self.combine or self.suffix_history_tokens)

    @property
    def sets_lookup(self) -> bool:
        return self.prompt_lookup_min is not None or self.prompt_lookup_max is not None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.uses_model and self.model is None:
            raise OptionError(f'the {self.method} method needs a drafter; add "model": NAME to speculative_config')
        owners = {
            ("model", "revision"): ("draft_model, eagle or eagle3", self.uses_model),
            ("prompt_lookup_min", "prompt_lookup_max"): ("ngram", not self.uses_model and self.method != "suffix"),
            ("suffix_history_tokens",): ("suffix", "suffix" in self.lookup_sources),
            ("eagle_aux_hidden_state_layer_ids",): ("eagle3", self.method == "eagle3"),
            ("rope_theta",): ("eagle or eagle3", self.method in ("eagle", "eagle3")),
        }
        for names, (owner, is_used) in owners.items():
            for name in (name for name in names if not is_used and getattr(self, name) is not None):
                raise OptionError(
                    f"{name!r} in speculative_config belongs to the {owner} method; name that method, or remove it"
                )
        if self.quantization != "auto" and not self.uses_model:
            raise OptionError('quantization in speculative_config is for a drafter; add "model": NAME, or remove it')
        if self.prompt_lookup_max is not None and (self.prompt_lookup_min or 1) > self.prompt_lookup_max:
            raise OptionError("prompt_lookup_min is above prompt_lookup_max; lower it")
        return self
