"""Turns what users give as a prompt or a chat into token ids."""

import json
import operator
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from surefoot.errors import PromptError, one_line
from surefoot.sampling.params import SamplingParams
from surefoot.structured.constraint import Constraint
from surefoot.structured.tools.toolbox import Toolbox

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or as in vLLM {"prompt": text} or {"prompt_token_ids": ids}."""
Chat = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class EncodedPrompt:
    text: str | None
    token_ids: list[int]
    continued: str = ""  # the start of the reply, if the prompt ends with it
    toolbox: Toolbox | None = None  # the tools that the reply may call


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool) -> EncodedPrompt:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the prompt is not valid Unicode at character {error.start}; give it as UTF-8") from None
    return EncodedPrompt(text, tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: Any, params: Any) -> EncodedPrompt:
    if isinstance(prompt, Mapping) and list(prompt) in (["prompt"], ["prompt_token_ids"]):
        [prompt] = prompt.values()
    if isinstance(prompt, str):
        return encode_text(tokenizer, with_schema(prompt, params), add_special_tokens=True)
    if with_schema("", params):
        raise PromptError("show_schema cannot add to a prompt of token ids; give text, or put the schema in yourself")
    try:
        if not isinstance(prompt, bytes | Mapping):
            return EncodedPrompt(None, [operator.index(token) for token in prompt])
    except TypeError:
        pass
    raise PromptError(f"{reprlib.repr(prompt)} is not a prompt; give text or token ids, or pass messages to chat")


def _with_plain_content(message: Any) -> dict[str, Any]:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str):
            return dict(message)
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            return {**message, "content": "\n".join(part["text"] for part in content)}
    raise PromptError(f"{reprlib.repr(message)} is not a message; give a mapping with a role and text content")


def _messages(chat: Any) -> list[dict[str, Any]]:
    if isinstance(chat, str) or not isinstance(chat, Sequence) or not chat:
        raise PromptError('a chat is a list of messages; give at least [{"role": "user", "content": text}]')
    return [_with_plain_content(message) for message in chat]


def with_schema(text: str, params: Any) -> str:
    """With the schema, if the request asks to show it. It goes first, so that calls with one schema share a prefix."""
    options = params.structured_outputs if isinstance(params, SamplingParams) else None
    if not options or not (constraint := Constraint(**options)).show_schema:
        return text
    schema = json.dumps(json.loads(constraint.job.text), ensure_ascii=False)
    return f"Schema of the reply:\n{schema}\n\n{text}\n\nReply in JSON."


def encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    chat: Any,
    params: Any,
    template_options: Mapping[str, Any] | None = None,
    continues: bool = False,
    opens_reply: bool = True,
) -> EncodedPrompt:
    messages = _messages(chat)
    if not tokenizer.chat_template:
        raise PromptError("the model has no chat template; use generate (--raw in the command) or an instruct model")
    if continues and (len(messages) < 2 or messages[-1]["role"] != "assistant"):
        raise PromptError("continue_final_message needs a reply to continue; end the chat with an assistant message")
    question = messages[-1 - continues]
    question["content"] = with_schema(question["content"], params)
    start = messages[-1]["content"] if continues else ""
    try:
        text = tokenizer.apply_chat_template(
            messages if start or not continues else messages[:-1],
            tokenize=False,
            add_generation_prompt=opens_reply and not start,
            continue_final_message=bool(start),
            **(template_options or {}),
        )
    except Exception as error:  # a template is a program, and may fail in any way
        raise PromptError(f"the model's chat template refused the messages ({one_line(error)}); change them") from None
    encoded = encode_text(tokenizer, str(text), add_special_tokens=False)  # the template has put them in
    return replace(encoded, continued=start if str(text).endswith(start) else start.strip())  # some templates trim
