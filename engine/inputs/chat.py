"""Turns a chat into an `EncodedPrompt` through the model's chat template.

The library, the command and the server all come here through a `ChatEncoder`.
"""

import inspect
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from surefoot.engine.inputs.control_tokens import ControlTokens, control_tokens_of, unescape
from surefoot.engine.inputs.prompts import EncodedPrompt, encode_text, with_schema
from surefoot.engine.inputs.reasoning_format import REASONING_FIELDS
from surefoot.engine.inputs.text_length import check_text_length
from surefoot.engine.inputs.tool_history import Message, with_parsed_arguments
from surefoot.engine.inputs.tool_prompt import ToolOptions, build_tool_set, prompt_for_tools
from surefoot.errors import OptionError, PromptError, one_line

Chat = Sequence[Mapping[str, Any]]
"""Messages in OpenAI's shape: each has a role, and content that is text, a list of text parts or null."""


def encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    chat: Any,
    params: Any,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
    add_generation_prompt: bool | None = None,
    tools: ToolOptions | None = None,
    allow_control_tokens: bool = False,
    refuses_system_role: bool = False,
    max_model_len: int | None = None,
) -> EncodedPrompt:
    """Checks a `Chat`, renders it with the chat template and tokenizes it. `params` is read only for `show_schema`.

    With `tools`, even if they define none, earlier tool calls and their results are put into a form that the template
    can render. Without, the messages reach the template as they are.

    Control tokens in the request's text stay text, unless `allow_control_tokens` is set.
    """
    if continue_final_message and add_generation_prompt:
        raise OptionError("continue_final_message and add_generation_prompt are both true; set one to false")
    messages = [_with_reasoning_for(str(tokenizer.chat_template), message) for message in _checked_messages(chat)]
    source = next((message["content"] for message in reversed(messages) if message["role"] == "user"), None)
    template_kwargs = dict(chat_template_kwargs or {})
    tool_set = None
    definitions: Sequence[Any] = ()
    if tools is not None:
        tool_set = build_tool_set(tools)
        if tool_set is not None and continue_final_message:
            raise OptionError('continue_final_message does not work with tools; set tool_choice to "none"')
        definitions = tools.definitions if tool_set else ()
        messages = [with_parsed_arguments(message) for message in messages]  # first, as JSON's escapes can hide a token
    if not tokenizer.chat_template:
        raise PromptError("the model has no chat template; use generate (--raw in the command) or an instruct model")

    controls = None if allow_control_tokens else control_tokens_of(tokenizer)
    if controls is not None:
        messages, definitions, template_kwargs = _escaped(controls, messages, definitions, template_kwargs)
    if tools is not None:
        messages, tool_kwargs = prompt_for_tools(messages, definitions, tools.format)
        template_kwargs |= tool_kwargs

    reply_start = ""
    question = messages[-1]
    if continue_final_message:
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise PromptError(
                "continue_final_message needs a reply to continue; end the chat with an assistant message"
            )
        question = messages[-2]
        reply_start = unescape(messages[-1]["content"])
        if not reply_start:  # continuing an empty message is the same as starting a new one
            messages.pop()
    question["content"] = with_schema(question["content"], params, str if controls is None else controls.escape)
    if refuses_system_role:
        messages = _without_system_role(messages)

    try:
        rendered = tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=add_generation_prompt is not False and not reply_start,
            continue_final_message=bool(reply_start),
            **template_kwargs,
        )
    except Exception as error:  # a template is a program, and may fail in any way
        cause = one_line(unescape(str(error)) or error)
        raise PromptError(f"the model's chat template refused the messages ({cause}); change them") from None
    text = unescape(str(rendered))
    check_text_length(tokenizer, text, max_model_len)
    if not text.endswith(reply_start):  # some templates trim each message
        reply_start = reply_start.strip()
    encoded = encode_text(tokenizer, text, add_special_tokens=False)  # the template has put them in
    if controls is not None and controls.has_escaped_tokens(str(rendered)):
        encoded = replace(encoded, token_ids=controls.encode(tokenizer, str(rendered)))
    return replace(encoded, continued=reply_start, tool_set=tool_set, source=source)


def reserved_template_kwargs(tokenizer: PreTrainedTokenizerBase) -> frozenset[str]:
    """The names in `chat_template_kwargs` that would reach transformers rather than the template.

    A caller that is not trusted must not set them: `chat_template`, for one, is a program to run.
    """
    return frozenset({"messages", *inspect.signature(tokenizer.apply_chat_template).parameters})


def _escaped(
    controls: ControlTokens, messages: list[Message], definitions: Sequence[Any], template_kwargs: dict[str, Any]
) -> tuple[list[Message], Sequence[Any], dict[str, Any]]:
    """Escapes all that the template is given. A template that the library's caller gives is not data, so it is kept."""
    try:
        return (
            [controls.escape_message(message) for message in messages],
            controls.escape(definitions),
            {
                name: value if name == "chat_template" else controls.escape(value)
                for name, value in template_kwargs.items()
            },
        )
    except RecursionError:
        raise PromptError("a message, a tool or chat_template_kwargs is nested too deeply; flatten it") from None


def _without_system_role(messages: list[Message]) -> list[Message]:
    """Moves an opening system message to the start of the user's first, for a template that would refuse it."""
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, first, *rest = messages
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _checked_messages(chat: Any) -> list[Message]:
    if isinstance(chat, str) or not isinstance(chat, Sequence) or not chat:
        raise PromptError('a chat is a list of messages; give at least [{"role": "user", "content": text}]')
    return [_with_text_content(message) for message in chat]


def _with_text_content(message: Any) -> Message:
    """A copy of the message whose content is one string."""
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str):
            return dict(message)
        # OpenAI's clients send a turn of only tool calls with null content, or with none.
        if content is None and ("content" in message or message["role"] == "assistant"):
            return {**message, "content": ""}
        if isinstance(content, list) and all(map(_is_text_part, content)):
            return {**message, "content": "\n".join(part["text"] for part in content)}
    raise PromptError(f"{reprlib.repr(message)} is not a message; give a mapping with a role and text content")


def _with_reasoning_for(template: str, message: Message) -> Message:
    """Also puts the message's reasoning under the key that the template reads, as each API has its own."""
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
    key = reasoning and next((key for key in REASONING_FIELDS if re.search(rf"[.'\"]{key}\b", template)), None)
    return {key: reasoning, **message} if key else message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
