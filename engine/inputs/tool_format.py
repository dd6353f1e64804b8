"""Detects how a model writes tool calls, by having its chat template render probe conversations."""

import re
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from surefoot.structured.tools.syntax import CallFormat

HERMES_FORMAT = CallFormat(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    closing="}\n</tool_call>",
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    trigger="<tool_call>",
)
"""The fallback for a template whose own format cannot be detected. Many models have seen it in training."""

_FIRST_NAME = "probe_one"
_SECOND_NAME = "probe_two"
_CALL_ID = "probeid00"
_QUESTION = {"role": "user", "content": "A question"}
_ANSWER = "Probe answer"
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A probe."}}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS}}
    for name in (_FIRST_NAME, _SECOND_NAME)
]
_ARGUMENTS_PATTERN = r'\{\s*"probe_key":\s*"probe_value"\s*\}'
# Mistral's templates render each call's id. Surefoot makes the ids up, so the model is not asked to write them.
_CALL_ID_PATTERN = re.compile(rf', ?"id": ?"{_CALL_ID}"|\[CALL_ID\]{_CALL_ID}')
_TAG_PATTERN = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class ToolFormat:
    """How one model is shown tools, and how it writes calls."""

    call_format: CallFormat
    is_native: bool  # the template renders tools and calls itself; otherwise they go into the messages as text
    has_system_role: bool  # the template renders a system message


def detect_tool_format(tokenizer: PreTrainedTokenizerBase) -> ToolFormat:
    """Probes the chat template. That takes several renders, so keep the result for as long as the model."""
    native_format = detect_call_format(tokenizer)
    return ToolFormat(
        call_format=native_format or HERMES_FORMAT,
        is_native=native_format is not None,
        has_system_role=_has_system_role(tokenizer),
    )


def detect_call_format(tokenizer: PreTrainedTokenizerBase) -> CallFormat | None:
    """The template's own format. None unless it shows tools, and writes a call as a name and then JSON arguments."""
    one_call = _render_calls(tokenizer, [_FIRST_NAME])
    match = re.fullmatch(f"(.*?){_FIRST_NAME}(.*?){_ARGUMENTS_PATTERN}(.*)", one_call, re.DOTALL)
    if match is None:
        return None
    opening, middle, closing = match.groups()
    if any(_FIRST_NAME in text or _CALL_ID in text for text in (opening, middle, closing)):
        return None  # the text around a call is not fixed
    separator = _detect_separator(tokenizer, opening, middle, closing)
    tag = _TAG_PATTERN.match(opening)
    return CallFormat(opening, middle, closing, separator, tag[0] if tag else None)


def _detect_separator(tokenizer: PreTrainedTokenizerBase, opening: str, middle: str, closing: str) -> str | None:
    """The text between one call's arguments and the next call's name. None if a reply can hold only one call."""
    first_call = re.escape(opening + _FIRST_NAME + middle) + _ARGUMENTS_PATTERN
    second_call = re.escape(_SECOND_NAME + middle) + _ARGUMENTS_PATTERN + re.escape(closing)
    two_calls = _render_calls(tokenizer, [_FIRST_NAME, _SECOND_NAME])
    match = re.fullmatch(f"{first_call}(.*){second_call}", two_calls, re.DOTALL)
    if match is None or (tokenizer.eos_token and str(tokenizer.eos_token) in match[1]):
        return None
    return match[1]


def _render_calls(tokenizer: PreTrainedTokenizerBase, names: list[str]) -> str:
    """What the template writes for calls of these tools, where an ordinary answer would be. Empty if unclear."""
    answered = _render(tokenizer, [_QUESTION, {"role": "assistant", "content": _ANSWER}], tools=list(_TOOLS))
    prefix, answer, suffix = answered.partition(_ANSWER)
    prefix = prefix.rstrip()
    suffix = suffix.strip()
    if not answer or _FIRST_NAME not in prefix:  # the template does not show the tools
        return ""

    calls = [
        {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {"probe_key": "probe_value"}}}
        for name in names
    ]
    reply = {"role": "assistant", "content": "", "tool_calls": calls}
    called = _render(tokenizer, [_QUESTION, reply], tools=list(_TOOLS)).rstrip()
    if not (called.startswith(prefix) and called.endswith(suffix)):
        return ""
    return _CALL_ID_PATTERN.sub("", called.removeprefix(prefix).removesuffix(suffix).strip())


def _has_system_role(tokenizer: PreTrainedTokenizerBase) -> bool:
    system = {"role": "system", "content": "A probe"}
    return system["content"] in _render(tokenizer, [system, _QUESTION], add_generation_prompt=True)


def _render(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]], **template_kwargs: Any) -> str:
    """The rendered chat, or an empty string if the template refuses it."""
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **template_kwargs))
    except Exception:  # a template is a program, and may fail in any way
        return ""
