"""Turns a request to /v1/messages into a chat completion's."""

from surefoot.engine.server.errors import ApiError
from surefoot.engine.server.messages.protocol import (
    ContentBlock,
    MessagesRequest,
    TextBlock,
    ThinkingBlock,
    ThinkingOff,
    ThinkingOn,
    ToolByName,
    ToolMode,
    ToolResultBlock,
    ToolUseBlock,
    Turn,
)
from surefoot.engine.server.messages.signature import omitted_thinking
from surefoot.engine.server.protocol import ChatRequest, Json, Message, ReasoningEffort
from surefoot.engine.server.translation import ChatBuilder, chat_tool
from surefoot.errors import OptionError

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def to_chat(body: MessagesRequest) -> ChatRequest:
    if body.thread is not None:
        message = "thread is not supported; leave it out, and send the whole conversation in messages"
        raise ApiError(400, message, code="thread_unsupported_request")
    messages = _messages(body)
    return body.as_chat(
        messages=messages,
        continue_final_message=_is_prefilled(body, messages[-1]),
        tools=[chat_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in body.tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        response_format=_response_format(body),
        reasoning_effort=_reasoning_effort(body),
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        **_thinking_budget(body),
    )


def _messages(body: MessagesRequest) -> list[Message]:
    chat = ChatBuilder()
    if body.system:
        chat.add_text("system", _text_of(body.system))
    for turn in body.messages:
        for block in _blocks_of(turn):
            _add_block(chat, turn.role, block)
    return chat.messages()


def _blocks_of(turn: Turn) -> list[ContentBlock]:
    """At least one block, so that an empty turn is still a turn."""
    if isinstance(turn.content, str):
        return [TextBlock(type="text", text=turn.content)]
    return turn.content or [TextBlock(type="text", text="")]


def _add_block(chat: ChatBuilder, role: str, block: ContentBlock) -> None:
    match block:
        case TextBlock():
            chat.add_text(role, block.text)
        case ThinkingBlock():
            chat.add_reasoning(block.thinking or omitted_thinking(block.signature))
        case ToolUseBlock():
            chat.add_call(block.id, block.name, block.input)
        case ToolResultBlock():
            chat.add_result(block.tool_use_id, _result_text(block))


def _text_of(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _result_text(block: ToolResultBlock) -> str:
    """Chat templates have no mark for a call that failed, so the text says it."""
    text = _text_of(block.content)
    has_failed = block.is_error or block.status == "failed"
    return f"Error: {text}" if has_failed and not text.lower().startswith("error") else text


def _is_prefilled(body: MessagesRequest, last: Message) -> bool:
    """Whether the chat ends with the start of the reply."""
    if last.role != "assistant":
        return False
    if last.tool_calls:
        raise OptionError("messages ends with a tool_use block; add a user message with its tool_result")
    if body.tools and body.tool_choice.type != "none":
        raise OptionError(
            "messages ends with the assistant's, and a reply cannot be continued with tools; "
            'end with a user message, or set tool_choice to {"type": "none"}'
        )
    return True


def _tool_choice(choice: ToolMode | ToolByName) -> str | Json:
    if isinstance(choice, ToolByName):
        return {"type": "function", "function": {"name": choice.name}}
    return _TOOL_CHOICES[choice.type]


def _response_format(body: MessagesRequest) -> Json | None:
    if body.output_config.format and body.output_format:
        raise OptionError("output_config.format and output_format each give a constraint; keep one")
    output_format = body.output_config.format or body.output_format
    if output_format is None:
        return None
    return {"type": "json_schema", "json_schema": {"schema": output_format.json_schema}}


def _reasoning_effort(body: MessagesRequest) -> ReasoningEffort | None:
    if isinstance(body.thinking, ThinkingOff):
        return "none"
    if isinstance(body.thinking, ThinkingOn):
        return body.output_config.effort or "medium"
    return body.output_config.effort


def _thinking_budget(body: MessagesRequest) -> Json:
    if not isinstance(body.thinking, ThinkingOn) or body.thinking.budget_tokens is None:
        return {}
    if "thinking_token_budget" in body.model_fields_set:
        raise OptionError("thinking.budget_tokens and thinking_token_budget each give a budget; keep one")
    return {"thinking_token_budget": body.thinking.budget_tokens}
