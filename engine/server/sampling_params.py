"""Turns a request's fields into `SamplingParams`."""

from collections.abc import Mapping
from typing import Any

from surefoot.engine.server.protocol import (
    AS_IN_THE_LIBRARY,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Json,
    Prediction,
    SchemaFormat,
    TagFormat,
    text_of,
)
from surefoot.errors import OptionError
from surefoot.sampling.params import SamplingParams

_COMPLETION_TOKENS = 16  # OpenAI's default
_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_IDLE_IF_FALSE = ("json_object", "disable_fallback")
_OLDER_NAMES = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}


def chat_params(body: ChatRequest, defaults: Mapping[str, Any]) -> Json:
    options = _given(body, defaults)
    if (limit := body.max_completion_tokens) is not None and options.setdefault("max_tokens", limit) != limit:
        raise OptionError("max_tokens and max_completion_tokens differ; give one")
    if body.top_logprobs and not body.logprobs:
        raise OptionError("top_logprobs needs logprobs; set that to true")
    return {**defaults, **options, "logprobs": body.top_logprobs if body.logprobs else None}


def completion_params(body: CompletionRequest, defaults: Mapping[str, Any]) -> Json:
    """The server's reasoning marker is for chats: a raw prompt need not lead to thinking."""
    kept = {name: value for name, value in defaults.items() if name not in ("reasoning_end", "thinking_token_budget")}
    options = {"max_tokens": _COMPLETION_TOKENS, **kept, **_given(body, defaults), "logprobs": body.logprobs}
    if body.max_tokens == 0:
        if not body.echo:
            raise OptionError("max_tokens is 0, which leaves nothing to return; raise it, or set echo")
        options["max_tokens"] = 1  # which is not shown
    if body.echo and body.logprobs is not None:
        options.setdefault("prompt_logprobs", body.logprobs)
    return options


def split(options: Json) -> list[SamplingParams]:
    """OpenAI allows several greedy replies and the library does not, so those become a request each."""
    if options.get("temperature") == 0:
        single: Json = {**options, "n": 1}
        return [SamplingParams(**single)] * int(options["n"])
    return [SamplingParams(**options)]


def _given(body: GenerationRequest, defaults: Mapping[str, Any]) -> Json:
    names = body.model_fields_set.intersection([*AS_IN_THE_LIBRARY, "stop", "bad_words"])
    options = {name: getattr(body, name) for name in names} | {"n": body.n}
    if body.best_of not in (None, body.n):
        raise OptionError("best_of is not supported unless it is the same as n; leave it out")
    if body.spaces_between_special_tokens and not options.get(
        "skip_special_tokens", defaults.get("skip_special_tokens", True)
    ):
        raise OptionError("spaces_between_special_tokens is not supported; leave it out")
    if body.top_p == 0:  # OpenAI allows it, and it leaves the likeliest token
        options |= {"top_p": 1, "top_k": 1}
    if (prediction := body.prediction) is not None:
        options["prediction"] = text_of(prediction.content, "") if isinstance(prediction, Prediction) else prediction
    return options | {"structured_outputs": _constraint(body, defaults.get("structured_outputs"))}


def _constraint(body: GenerationRequest, default: Json | None) -> Json | None:
    """`structured_outputs` may hold only options, for a constraint that another field gives."""
    options = {name: value for name, value in (body.structured_outputs or {}).items() if value is not None}
    options = {name: value for name, value in options.items() if value is not False or name not in _IDLE_IF_FALSE}
    if options.keys() & {"regex", "choice", "grammar"}:
        options.pop("disable_additional_properties", None)  # they have none
    if options.pop("disable_any_whitespace", False):
        options["max_whitespace"] = 0
    kinds: dict[str, Json] = {f"structured_outputs.{kind}": {} for kind in _KINDS if kind in options}
    for name, kind in (*_OLDER_NAMES.items(), ("structural_tag", "structural_tag")):
        if (value := getattr(body, name)) is not None:
            kinds[name] = {kind: value}
    if isinstance(form := body.response_format, SchemaFormat):
        kinds["response_format"] = {"json": form.json_schema.json_schema}
    elif isinstance(form, TagFormat):
        kinds["response_format"] = {"structural_tag": form.model_dump(exclude_unset=True)}
    elif form is not None and form.type == "json_object":
        kinds["response_format"] = {"json_object": True}
    if len(kinds) > 1:
        raise OptionError(f"{' and '.join(kinds)} each give a constraint; keep one")
    if form is not None and form.type == "text":
        default = None
    constraint = {**next(iter(kinds.values()), default or {}), **options}
    if constraint and body.guided_decoding_backend is not None:
        constraint["backend"] = body.guided_decoding_backend
    return constraint or None
