"""Puts a chat's earlier tool calls and their results into a form that the model's chat template can render."""

import hashlib
import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import chain, groupby, pairwise, repeat
from typing import Any

import pydantic_core

from surefoot.engine.inputs.tool_format import ToolFormat
from surefoot.errors import PromptError
from surefoot.structured.tools.formats import write_calls

Message = dict[str, Any]

CALL_ID_LENGTH = 9
"""Mistral's templates refuse an id that is not nine letters or digits."""


def with_parsed_arguments(message: Message) -> Message:
    """Checks the message's tool calls, and parses their arguments: clients send text, and templates expect values."""
    if not message.get("tool_calls"):
        return message
    try:
        calls = [
            {"type": "function", **call, "function": _parsed_function(call["function"])}
            for call in message["tool_calls"]
        ]
    except (KeyError, TypeError, AttributeError):
        raise PromptError(
            'a message has malformed tool_calls; give a list of {"function": {"name": name, "arguments": JSON text}}'
        ) from None
    return {**message, "tool_calls": calls}


def _parsed_function(function: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments that were cut short are kept as far as they go. Any that are not an object become the value of one."""
    name = function["name"]
    if not isinstance(name, str):
        raise TypeError(name)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed_json(arguments)
    return {"name": name, "arguments": arguments if isinstance(arguments, Mapping) else {"input": arguments}}


def _parsed_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        try:
            return pydantic_core.from_json(text.encode(errors="replace"), allow_partial="trailing-strings")
        except ValueError:
            return text


def history_for_template(messages: Sequence[Message], form: ToolFormat) -> list[Message]:
    """Rewrites the messages, which have been through `with_parsed_arguments`, as far as the template needs."""
    history = _with_linked_results(messages, form.needs_short_ids)
    if not form.renders_calls:
        history = [_with_calls_as_text(message, form) for message in history]
    elif form.call_format.separator is None:
        history = _with_one_call_a_turn(history)
    if not form.renders_results:
        return _with_results_as_text(history)
    if form.needs_reply_after_results:
        history = _with_replies_after_results(history)
    return [_for_native_calls(message, form) if message.get("tool_calls") else message for message in history]


def _with_linked_results(messages: Sequence[Message], needs_short_ids: bool) -> list[Message]:
    """Gives each call an id, and each result its call's id and name. A result with no id answers the next open call."""
    linked = []
    unanswered: OrderedDict[str, Message] = OrderedDict()  # by id
    for index, message in enumerate(messages):
        if message.get("tool_calls"):
            calls = [
                {**call, "id": _usable_id(call.get("id") or _short_id(f"{index}.{number}"), needs_short_ids)}
                for number, call in enumerate(message["tool_calls"])
            ]
            unanswered = OrderedDict((call["id"], call) for call in calls)
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and (call_id := message.get("tool_call_id") or next(iter(unanswered), None)):
            call_id = _usable_id(call_id, needs_short_ids)
            call = unanswered.pop(call_id, None)
            name = {} if call is None else {"name": call["function"]["name"]}
            message = {**name, **message, "tool_call_id": call_id}
        linked.append(message)
    return linked


def _usable_id(given: Any, needs_short_ids: bool) -> str:
    call_id = str(given)
    is_short = len(call_id) == CALL_ID_LENGTH and call_id.isalnum()
    return _short_id(call_id) if needs_short_ids and not is_short else call_id


def _short_id(text: str) -> str:
    """The same for the same text, so that a chat's next turn has the same prefix."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]


def _with_calls_as_text(message: Message, form: ToolFormat) -> Message:
    """Moves the message's tool calls to the end of its content."""
    lines = [message["content"]] if message["content"] else []
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    if calls:
        lines.append(write_calls(form.call_format, calls))
    without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**without_calls, "content": "\n".join(lines)}


def _with_one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Splits a turn of several calls into one turn for each, each after the result of the one before."""
    turns: list[list[Message]] = []  # each is a message and the results after it
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    split = []
    for first, *results in turns:
        split += _split_turn(first, results) if len(first.get("tool_calls") or ()) > 1 else [first, *results]
    return split


def _split_turn(turn: Message, results: Sequence[Message]) -> list[Message]:
    """The calls come in the order of their results. The first keeps the turn's text and reasoning."""
    waiting: defaultdict[str | None, deque[Message]] = defaultdict(deque)  # some clients give each call the same id
    for call in turn["tool_calls"]:
        waiting[call["id"]].append(call)
    fields = chain([turn], repeat({"role": "assistant", "content": ""}))
    split = []
    for result in results:
        if calls := waiting[result.get("tool_call_id")]:
            split.append({**next(fields), "tool_calls": [calls.popleft()]})
        split.append(result)
    return split + [{**next(fields), "tool_calls": [call]} for calls in waiting.values() for call in calls]


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Replaces each run of tool messages, and the user's messages beside it, with one user message."""
    rewritten: list[Message] = []
    for _, group in groupby(messages, key=lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if any(message["role"] == "tool" for message in run):
            texts = (
                f"<tool_response>\n{message['content']}\n</tool_response>"
                if message["role"] == "tool"
                else message["content"]
                for message in run
            )
            run = [{"role": "user", "content": "\n".join(texts)}]
        rewritten += run
    return rewritten


def _with_replies_after_results(messages: Sequence[Message]) -> list[Message]:
    rewritten = [messages[0]]
    for before, message in pairwise(messages):
        if (before["role"], message["role"]) == ("tool", "user"):
            rewritten.append({"role": "assistant", "content": " "})  # such templates refuse an empty one too
        rewritten.append(message)
    return rewritten


def _for_native_calls(message: Message, form: ToolFormat) -> Message:
    if not form.takes_content_with_reasoning and message["content"] and message.get("thinking"):
        message = {**message, "content": "", "thinking": f"{message['thinking']}\n\n{message['content']}"}
    if not form.takes_arguments_as_text:
        return message
    calls = [
        {
            **call,
            "function": {
                **call["function"],
                "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
            },
        }
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}
