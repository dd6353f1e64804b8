"""Turns a request to /v1/responses into a chat completion's."""

from collections.abc import Sequence

from surefoot.engine.server.protocol import ChatRequest, Json, PlainFormat
from surefoot.engine.server.responses.protocol import (
    AllowedToolsChoice,
    Content,
    FunctionCallItem,
    FunctionChoice,
    FunctionOutputItem,
    InputItem,
    MessageItem,
    ReasoningItem,
    ReasoningText,
    ResponsesRequest,
    TextSchema,
)
from surefoot.engine.server.translation import ChatBuilder, chat_tool
from surefoot.errors import OptionError


def to_chat(body: ResponsesRequest, items: Sequence[InputItem]) -> ChatRequest:
    """`items` are the whole conversation, with what the request refers to in the store filled in."""
    if not items and not body.instructions:
        raise OptionError("input is missing or empty; give it text, or a list of items")
    chat = ChatBuilder()
    if body.instructions:
        chat.add_text("system", body.instructions)
    for item in items:
        _add_item(chat, item)
    return body.as_chat(
        messages=chat.messages(),
        tools=[chat_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in body.tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(body.text.format),
        reasoning_effort=body.reasoning.effort,
        max_tokens=body.max_output_tokens,
        stop=body.stop,
    )


def _add_item(chat: ChatBuilder, item: InputItem) -> None:
    match item:
        case MessageItem():
            chat.add_text("system" if item.role == "developer" else item.role, _text_of(item.content))
        case ReasoningItem():
            chat.add_reasoning(_text_of(item.content or item.summary))
        case FunctionCallItem():
            chat.add_call(item.call_id, item.name, item.arguments)
        case FunctionOutputItem():
            chat.add_result(item.call_id, _text_of(item.output))


def _text_of(content: str | Sequence[Content | ReasoningText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _tool_choice(choice: str | FunctionChoice | AllowedToolsChoice) -> str | Json:
    if isinstance(choice, FunctionChoice):
        return {"type": "function", "function": {"name": choice.name}}
    if isinstance(choice, AllowedToolsChoice):
        tools = [_tool_choice(tool) for tool in choice.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
    return choice


def _response_format(text_format: PlainFormat | TextSchema | None) -> PlainFormat | Json | None:
    if isinstance(text_format, TextSchema):
        return {"type": "json_schema", "json_schema": {"schema": text_format.json_schema}}
    return text_format
