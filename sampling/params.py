"""The sampling options of a request. Names, meanings and ranges follow vLLM."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from surefoot.errors import OptionError
from surefoot.options import Options

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
_LogitBias = Annotated[float, Field(ge=-1e12, le=1e12)]  # bounded, like repetition_penalty, so that logits stay finite
_NonEmptyStr = Annotated[str, Field(min_length=1)]

# The options of vLLM's `SamplingParams` that are lacking here, each with a value that asks for nothing, and advice.
_VLLM_ONLY: dict[str, tuple[object, str]] = {
    "best_of": (1, "give n, and choose among the replies by cumulative_logprob"),
    "detokenize": (True, "leave it out, and read token_ids"),
    "extra_args": ({}, "give your own code as logits_processors"),
    "flat_logprobs": (False, "leave it out"),
    "guided_decoding": (None, "give structured_outputs=StructuredOutputsParams(...)"),
    "logprob_token_ids": (None, "give logprobs=-1, with max_logprobs=-1 on the engine"),
    "output_kind": (None, "pass deltas=True to AsyncLLM for only the new text"),
    "repetition_detection": (None, "give detect_loops with a JSON constraint, or else max_tokens"),
    "skip_reading_prefix_cache": (False, "give the request a cache_salt of its own"),
    "spaces_between_special_tokens": (False, "leave it out, as no spaces are added"),
    "truncate_prompt_tokens": (None, "shorten the prompt first"),
}


class SamplingParams(Options):
    """How to generate a request's replies.

    An unknown option or a value out of range raises `OptionError`, both here and on assignment.
    """

    _may_repeat_replies: ClassVar[bool] = False

    n: int = Field(default=1, ge=1, le=16384)
    """How many replies to generate. They share the prompt's KV cache."""
    temperature: float = Field(default=1.0, ge=0, le=2)
    """Divides the logits, so a higher value is more random; 0 is greedy."""
    top_k: int = Field(default=0, ge=-1)
    """Keep this many of the likeliest tokens; 0 or -1 keeps all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Keep the smallest set of likeliest tokens whose probabilities add up to at least this."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Drop tokens whose probability is below this fraction of the likeliest token's."""
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    """Above 1, discourages tokens that are in the prompt or the reply."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from a token's logit for each time it is in the reply."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from a token's logit if it is in the reply."""
    logit_bias: dict[NonNegativeInt, _LogitBias] | None = None
    """Added to the logits of these token ids."""
    allowed_token_ids: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """Generate only these token ids."""
    bad_words: list[_NonEmptyStr] = Field(default_factory=list)
    """Never generate the token sequence of any of these words, with or without a leading space."""
    logits_processors: list[Callable[..., Any]] = Field(default_factory=list)
    """Your own `LogitsProcessor`s, applied in order after the penalties."""
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    """Makes the reply repeatable; -1 means no seed."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The most tokens to generate. The default is the rest of the context."""
    min_tokens: int = Field(default=0, ge=0)
    """How many tokens to generate before the reply may stop."""
    stop: list[_NonEmptyStr] = Field(default_factory=list)
    """Strings that end the reply."""
    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list)
    """Token ids that end the reply, besides the model's EOS tokens."""
    ignore_eos: bool = False
    """Keep generating after an EOS token."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or stop token in the text."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    logprobs: int | None = Field(default=None, ge=-1)
    """Report the log-probability of each generated token, and of this many top tokens at its position; -1 is all."""
    prompt_logprobs: int | None = Field(default=None, ge=-1)
    """Like logprobs, for the prompt's tokens. These are always raw."""
    logprobs_mode: LogprobsMode | None = None
    """Report the model's own distribution (raw_logprobs) or the one sampled from (processed_logprobs)."""
    structured_outputs: dict[str, Any] | None = None
    """A constraint: one of json, json_object, regex, choice, grammar and structural_tag, with its options."""
    reasoning_end: _NonEmptyStr | None = None
    """The marker that ends reasoning, such as </think>, or auto for the chat template's. A constraint follows it."""
    thinking_token_budget: NonNegativeInt | None = None
    """Force the end marker after this many tokens of reasoning. Without reasoning_end, the marker is </think>."""
    speculation: bool = True
    """Use speculative decoding for this request."""
    prediction: str | None = None
    """Text that the reply is expected to repeat much of, such as a file to be edited. It changes only the speed."""
    cache_salt: _NonEmptyStr | None = None
    """Share cached prefixes and earlier replies only with requests that have the same salt."""

    @classmethod
    def _without_foreign_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name, (harmless, advice) in _VLLM_ONLY.items():
            if options.get(name) not in (None, harmless):
                raise OptionError(f"vLLM's {name} is not supported; {advice}")
        return {name: value for name, value in options.items() if name not in _VLLM_ONLY}

    @field_validator("stop", "bad_words", "stop_token_ids", "logits_processors", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        """Also accepts None, and a single string."""
        if value is None:
            return []
        return [value] if isinstance(value, str) else value

    @field_validator("prediction", mode="before")
    @classmethod
    def _unwrap_prediction(cls, value: object) -> object:
        """Also accepts OpenAI's form, {"type": "content", "content": text}."""
        if isinstance(value, dict) and value.keys() == {"type", "content"} and value["type"] == "content":
            return value["content"]
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise OptionError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}); lower min_tokens"
            )
        if self.n > 1 and self.temperature == 0 and not self._may_repeat_replies:
            raise OptionError(f"n={self.n} at temperature 0 would repeat one reply; raise the temperature or set n=1")
        if not all(word.strip() for word in self.bad_words):
            raise OptionError("bad_words has a blank word; remove it, or ban whitespace tokens with logit_bias")
        return self

    @property
    def is_seeded(self) -> bool:
        return self.seed not in (None, -1)
