"""Finds out what a model's chat template does with tools: how it shows them, and which histories it can render."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from surefoot.engine.inputs.call_format import FIRST_TOOL, PROBE_IDS, PROBE_TYPES, SECOND_TOOL, Call, learn_call_format
from surefoot.engine.inputs.known_formats import CALL_FORMATS, HERMES_FORMAT, LFM2_FORMAT
from surefoot.engine.inputs.probes import ANSWER, QUESTION, TAG, render, render_reply
from surefoot.engine.inputs.reasoning_format import REASONING_FIELDS, detect_reasoning_format
from surefoot.structured.tools.formats import CallFormat

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": name, "description": "A probe."} for key, name in PROBE_TYPES.items()},
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS}}
    for name in (FIRST_TOOL, SECOND_TOOL)
]
_RESULT = "A probe result"
_REASONING = "Probe reasoning"
# These end a turn of calls in place of the token that ends an answer.
_CALL_STOPS = ("<|call|>", "<|calls|>", "<|eom_id|>", "<|tool_response>")
_LFM2_SIGNS = ("<|tool_list_start|>", "List of tools: [")  # LFM2's first templates show the tools, and render no calls
_TAG_CUT_SHORT = re.compile(r"(<[^<>]*|\[[A-Z_]*)\Z")


@dataclass(frozen=True)
class ToolFormat:
    """How one model writes calls, and what its template needs in order to render a chat with tools.

    What the template does not render goes into the messages as text.
    """

    call_format: CallFormat
    has_system_role: bool
    fallback_reason: str | None = None  # why the format is Hermes's, and not the model's own
    shows_tools: bool = False
    renders_calls: bool = False
    renders_results: bool = False
    takes_arguments_as_text: bool = False
    needs_short_ids: bool = False  # of nine letters or digits
    needs_descriptions: bool = False  # it fails on a tool with no description or no parameters
    needs_reply_after_results: bool = False  # it refuses a user's turn straight after a tool's result
    takes_content_with_reasoning: bool = True  # in a turn of calls


def detect_tool_format(tokenizer: PreTrainedTokenizerBase, parser: str = "auto") -> ToolFormat:
    """Probes the chat template. That takes many renders, so keep the result for as long as the model.

    `parser` may name one of `CALL_FORMATS`. The template's own format is kept if it is a version of that one.
    """
    system = {"role": "system", "content": "A probe instruction"}
    as_text = ToolFormat(HERMES_FORMAT, system["content"] in render(tokenizer, [system, QUESTION]))
    own = _own_format(tokenizer, as_text)
    if parser != "auto":
        named = CALL_FORMATS[parser]
        return own if own and _is_version_of(own.call_format, named) else replace(as_text, call_format=named)
    if own is not None:
        return own
    has_calls = any(_CallProbe(tokenizer, arguments_as_text).renders_a_call() for arguments_as_text in (False, True))
    reason = "writes tool calls in a form that is not supported" if has_calls else "has no form for tool calls"
    return replace(as_text, fallback_reason=reason)


def _is_version_of(own: CallFormat, named: CallFormat) -> bool:
    is_alike = own.trigger == named.trigger and (own.arguments is None) == (named.arguments is None)
    return is_alike and (own.trigger is not None or own.opening == named.opening)


def _own_format(tokenizer: PreTrainedTokenizerBase, as_text: ToolFormat) -> ToolFormat | None:
    prompt = render(tokenizer, [QUESTION], tools=_TOOLS, add_generation_prompt=True)
    form = replace(as_text, shows_tools=FIRST_TOOL in prompt)
    if form.shows_tools:
        bare_tool = {"type": "function", "function": {"name": FIRST_TOOL}}
        form = replace(form, needs_descriptions=not render(tokenizer, [QUESTION], tools=[bare_tool]))
    for arguments_as_text in (False, True):
        probe = _CallProbe(tokenizer, arguments_as_text)
        call_format = probe.learn()
        if call_format is not None:
            return probe.with_needs_of_histories(replace(form, call_format=call_format))
    if form.shows_tools and any(sign in prompt for sign in _LFM2_SIGNS):
        return replace(form, call_format=LFM2_FORMAT, renders_results=True)
    return None


class _CallProbe:
    """Has a template render calls, given in one of the ways that templates take them."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments_as_text: bool = False) -> None:
        self._tokenizer = tokenizer
        self._arguments_as_text = arguments_as_text
        self._reasoning = detect_reasoning_format(tokenizer)
        self._before_answer, _, self._after_answer = render_reply(tokenizer, ANSWER, tools=_TOOLS).partition(
            ANSWER["content"]
        )

    def learn(self) -> CallFormat | None:
        form = learn_call_format(self._render_calls)
        answer_header = self._before_answer.rstrip()
        if form and form.trigger and (answer_header.endswith(form.trigger) or form.trigger in self._after_answer):
            return None  # every answer would be taken for a call
        return form

    def renders_a_call(self) -> bool:
        return FIRST_TOOL in render_reply(self._tokenizer, self._message([(FIRST_TOOL, {})]), tools=_TOOLS)

    def _message(self, calls: Sequence[Call], ids: Sequence[str] = PROBE_IDS) -> dict[str, Any]:
        tool_calls = [
            {
                "id": call_id,
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": json.dumps(arguments) if self._arguments_as_text else arguments,
                },
            }
            for (name, arguments), call_id in zip(calls, ids, strict=False)
        ]
        return {"role": "assistant", "content": "", "tool_calls": tool_calls}

    def with_needs_of_histories(self, form: ToolFormat) -> ToolFormat:
        def renders(call_id: str, *later: dict[str, Any], **fields: str) -> bool:
            call = self._message([(FIRST_TOOL, {})], [call_id]) | fields
            result = {"role": "tool", "name": FIRST_TOOL, "tool_call_id": call_id, "content": _RESULT}
            return _RESULT in render(self._tokenizer, [QUESTION, call, result, *later], tools=_TOOLS)

        short_id = PROBE_IDS[0]
        if not renders(short_id):
            return form
        both = {"content": ANSWER["content"], **dict.fromkeys(REASONING_FIELDS, _REASONING)}
        return replace(
            form,
            renders_calls=True,
            renders_results=True,
            takes_arguments_as_text=self._arguments_as_text,
            needs_short_ids=not renders("call_of_another_api"),
            needs_reply_after_results=not renders(short_id, QUESTION),
            takes_content_with_reasoning=renders(short_id, **both),
        )

    def _render_calls(self, calls: Sequence[Call]) -> tuple[str, str]:
        """Cuts the calls out of their turn: after what an answer would start with, and before the turn's end."""
        turn = render_reply(self._tokenizer, self._message(calls), tools=_TOOLS)
        header = self._before_answer
        for answer_start in self._reasoning.answer_starts if self._reasoning else ():
            header = header.removesuffix(answer_start)
        text = turn.removeprefix(_TAG_CUT_SHORT.sub("", commonprefix([header, turn])))
        for marker in (self._reasoning.starts[0], self._reasoning.end) if self._reasoning else ():
            if text.lstrip().startswith(marker):
                text = text.lstrip().removeprefix(marker)
        if not text.startswith(" to="):  # in a format with channels, the space is part of the header
            text = text.lstrip()

        eos = str(self._tokenizer.eos_token or "")
        answer_end = self._after_answer.strip()
        stops = filter(None, [*(TAG.findall(answer_end) or [answer_end]), eos, *_CALL_STOPS])
        end = re.search(rf"(\s*)({'|'.join(map(re.escape, stops))}|\Z)", text)
        assert end is not None
        return text[: end.start()], end[1] if end[2] == eos else end[0]
