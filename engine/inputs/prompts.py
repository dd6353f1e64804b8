"""Turns a raw prompt, given as text or token ids, into an `EncodedPrompt`."""

import contextlib
import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from surefoot.engine.inputs.shown_schema import shown_schema
from surefoot.engine.inputs.text_length import check_text_length, prompt_too_long
from surefoot.errors import PromptError
from surefoot.sampling.params import SamplingParams
from surefoot.structured.constraint import Constraint, has_kind
from surefoot.structured.reasoning.reader import ReasoningFormat
from surefoot.structured.tools.tool_set import ToolSet

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or as in vLLM {"prompt": text} or {"prompt_token_ids": ids}."""


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt in the form that the engine takes."""

    text: str | None  # None if it was given as token ids
    token_ids: list[int]
    continued: str = ""  # the start of the reply, if the prompt ends with it
    tool_set: ToolSet | None = None  # the tools that the reply may call
    reasoning_format: ReasoningFormat | None = None  # of the chat template, if the prompt is a chat's
    reasoning_effort: str | None = None
    source: str | None = None  # what quotes come from by default: the prompt or the last user message, as given


PromptEncoder = Callable[[Any, Any], EncodedPrompt]
"""Encodes a prompt or a chat for one model: takes what the user gave, and the params."""


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase,
    prompt: Any,
    params: Any,
    *,
    add_special_tokens: bool = True,
    max_model_len: int | None = None,
) -> EncodedPrompt:
    """Checks and tokenizes a `Prompt`. `params` is read only for `show_schema`, and is checked later.

    With `max_model_len`, a prompt that is far too long is refused before it has been read whole.
    """
    if isinstance(prompt, Mapping) and list(prompt) in (["prompt"], ["prompt_token_ids"]):
        [prompt] = prompt.values()
    if isinstance(prompt, str):
        encoded = encode_text(tokenizer, with_schema(prompt, params), add_special_tokens, max_model_len)
        return replace(encoded, source=prompt)
    if _schema_to_show(params) is not None:
        raise PromptError("show_schema cannot add to a prompt of token ids; give text, or put the schema in yourself")
    if not isinstance(prompt, bytes | Mapping):
        with contextlib.suppress(TypeError):
            if max_model_len is not None and isinstance(prompt, Sized) and len(prompt) > max_model_len:
                raise prompt_too_long(f"{len(prompt)} tokens", max_model_len)
            return EncodedPrompt(None, [operator.index(token) for token in prompt])
    raise PromptError(f"{reprlib.repr(prompt)} is not a prompt; give text or token ids, or pass messages to chat")


def encode_text(
    tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool, max_model_len: int | None = None
) -> EncodedPrompt:
    check_text_length(tokenizer, text, max_model_len)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the prompt is not valid Unicode at character {error.start}; give it as UTF-8") from None
    return EncodedPrompt(text, tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def with_schema(text: str, params: Any, escape: Callable[[str], str] = str) -> str:
    """Adds the request's JSON Schema to the text, if `show_schema` is set. The schema goes through `escape`.

    The schema goes first, so that requests with the same schema share a cached prefix.
    """
    schema = _schema_to_show(params)
    if schema is None:
        return text
    return f"Schema of the reply:\n{escape(schema)}\n\n{text}\n\nReply in JSON."


def _schema_to_show(params: Any) -> str | None:
    if not isinstance(params, SamplingParams) or not params.structured_outputs:
        return None
    if not has_kind(params.structured_outputs) or not params.structured_outputs.get("show_schema"):
        return None
    constraint = Constraint(**params.structured_outputs)
    if not constraint.show_schema:
        return None
    return shown_schema(constraint.job.text)
