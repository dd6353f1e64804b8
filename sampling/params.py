"""What a user may ask of one request. Names, meanings and ranges follow vLLM."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from surefoot.errors import OptionError
from surefoot.options import Options

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
_Bias = Annotated[float, Field(ge=-1e12, le=1e12)]  # bounded, like repetition_penalty, so that logits stay finite
_Text = Annotated[str, Field(min_length=1)]


class SamplingParams(Options):
    """How to generate one request's reply."""

    n: int = Field(default=1, ge=1, le=16384)
    """Replies to generate. They share the prompt's cache."""
    temperature: float = Field(default=1.0, ge=0, le=2)
    """0 is greedy."""
    top_k: int = Field(default=0, ge=-1)
    """Keep this many of the likeliest tokens; 0 or -1 keeps all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Keep the fewest likeliest tokens that hold this much probability."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Drop tokens less likely than this share of the likeliest."""
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    """Above 1, discourages tokens that are in the prompt or the reply."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from a token's logit for each time it is in the reply."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from a token's logit if it is in the reply."""
    logit_bias: dict[NonNegativeInt, _Bias] | None = None
    """Added to the logits of these token ids."""
    allowed_token_ids: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """Generate no other tokens."""
    bad_words: list[_Text] = Field(default_factory=list)
    """Never complete the tokens of these words, with or without a space before them."""
    logits_processors: list[Callable[..., Any]] = Field(default_factory=list)
    """Your own `LogitsProcessor`s, applied in order after the penalties."""
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    """Makes the reply repeatable; -1 is the same as none."""
    max_tokens: int | None = Field(default=None, ge=1)
    """Most tokens in the reply. The default is the rest of the context."""
    min_tokens: int = Field(default=0, ge=0)
    """Tokens to generate before the reply may stop."""
    stop: list[_Text] = Field(default_factory=list)
    """Strings that end the reply."""
    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list)
    """Tokens that end the reply, besides the model's own."""
    ignore_eos: bool = False
    """Go on past the model's end tokens."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or stop token in the text."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    logprobs: int | None = Field(default=None, ge=-1)
    """Report each token's log-probability, and this many of the likeliest beside it; -1 is all."""
    prompt_logprobs: int | None = Field(default=None, ge=-1)
    """The same for the prompt's tokens, always raw."""
    logprobs_mode: LogprobsMode | None = None
    """Report the model's own distribution (raw_logprobs) or the one sampled from (processed_logprobs)."""
    structured_outputs: dict[str, Any] | None = None
    """A constraint: one of json, json_object, regex, choice, grammar and structural_tag, with its options."""
    reasoning_end: _Text | None = None
    """The marker that ends a reasoning model's thinking, such as </think>. A constraint starts after it."""
    thinking_token_budget: NonNegativeInt | None = None
    """Tokens of thinking after which the marker is forced. Given alone, it takes the marker to be </think>."""
    speculation: bool = True
    """Draft tokens for this request."""
    prediction: str | None = None
    """Text that the reply is expected to repeat much of, such as a file to be edited. It changes only the speed."""
    cache_salt: _Text | None = None
    """Share cached prefixes and earlier replies only with requests that have the same salt."""

    @field_validator("stop", "bad_words", "stop_token_ids", "logits_processors", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [] if value is None else [value] if isinstance(value, str) else value

    @field_validator("prediction", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> object:
        """Also takes OpenAI's form."""
        is_wrapped = isinstance(value, dict) and value.keys() == {"type", "content"} and value["type"] == "content"
        return value["content"] if isinstance(value, dict) and is_wrapped else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise OptionError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}); lower it")
        if self.n > 1 and self.temperature == 0:
            raise OptionError(f"n={self.n} at temperature 0 would repeat one reply; raise the temperature or set n=1")
        if not all(word.strip() for word in self.bad_words):
            raise OptionError("bad_words holds a blank word; remove it, or ban whitespace tokens with logit_bias")
        return self

    @property
    def is_seeded(self) -> bool:
        return self.seed not in (None, -1)
