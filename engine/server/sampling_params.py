"""Turns a request's fields into `SamplingParams`. `defaults` are the server's, for fields that a request leaves out."""

from collections.abc import Mapping
from typing import Any

from surefoot.engine.inputs.request_checks import RepeatableParams
from surefoot.engine.server.constraints import structured_outputs_of
from surefoot.engine.server.protocol import (
    SHARED_SAMPLING_FIELDS,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Json,
    Prediction,
    text_of,
)
from surefoot.errors import OptionError
from surefoot.sampling.params import SamplingParams

_DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI
_CHAT_ONLY_DEFAULTS = ("reasoning_end", "thinking_token_budget")  # a raw prompt need not lead to reasoning


def chat_params(body: ChatRequest, defaults: Mapping[str, Any]) -> SamplingParams:
    """The params of a chat completion."""
    options = _requested_options(body, defaults)
    if body.max_completion_tokens is not None:
        if options.get("max_tokens") not in (None, body.max_completion_tokens):
            raise OptionError("max_tokens and max_completion_tokens differ; give one")
        options["max_tokens"] = body.max_completion_tokens
    if body.top_logprobs and not body.logprobs:
        raise OptionError("top_logprobs needs logprobs; set that to true")
    options["logprobs"] = body.top_logprobs if body.logprobs else None
    return RepeatableParams(**{**defaults, **options})


def completion_params(body: CompletionRequest, defaults: Mapping[str, Any]) -> SamplingParams:
    """The params of each prompt of a text completion."""
    options = {
        "max_tokens": _DEFAULT_COMPLETION_TOKENS,
        **{name: value for name, value in defaults.items() if name not in _CHAT_ONLY_DEFAULTS},
        **_requested_options(body, defaults),
        "logprobs": body.logprobs,
    }
    if body.max_tokens == 0:
        if not body.echo:
            raise OptionError("max_tokens is 0, which leaves nothing to return; raise it, or set echo")
        options["max_tokens"] = 1  # the engine's minimum; the token is left out of the response
    if body.echo and body.logprobs is not None:
        options.setdefault("prompt_logprobs", body.logprobs)
    return RepeatableParams(**options)


def _requested_options(body: GenerationRequest, defaults: Mapping[str, Any]) -> Json:
    """The sampling options that both routes read alike, as far as the request gives them."""
    given = body.model_fields_set.intersection([*SHARED_SAMPLING_FIELDS, "stop", "bad_words"])
    options = {name: getattr(body, name) for name in given}
    options["n"] = body.n
    if body.best_of not in (None, body.n):
        raise OptionError("best_of is not supported unless it is the same as n; leave it out")
    skips_special_tokens = options.get("skip_special_tokens", defaults.get("skip_special_tokens", True))
    if body.spaces_between_special_tokens and not skips_special_tokens:
        raise OptionError("spaces_between_special_tokens is not supported; leave it out")
    if body.top_p == 0:  # OpenAI allows it, and it leaves only the likeliest token
        options |= {"top_p": 1, "top_k": 1}
    if isinstance(body.prediction, Prediction):
        options["prediction"] = text_of(body.prediction.content, separator="")
    elif body.prediction is not None:
        options["prediction"] = body.prediction
    options["structured_outputs"] = structured_outputs_of(body, defaults.get("structured_outputs"))
    return options
