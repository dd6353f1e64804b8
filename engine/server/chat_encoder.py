"""Translates the messages and tools of an OpenAI chat request into the plain data that `encode_chat` takes."""

from transformers import PreTrainedTokenizerBase

from surefoot.engine.inputs.chat import encode_chat, reserved_template_kwargs
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.inputs.tool_format import detect_tool_format
from surefoot.engine.inputs.tool_prompt import ToolOptions
from surefoot.engine.server.protocol import ChatFields, Json, Message, Tool, ToolCall, text_of
from surefoot.errors import OptionError
from surefoot.sampling.params import SamplingParams


class ChatRequestEncoder:
    """Encodes the prompts of chat requests for one model."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, allow_control_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._allow_control_tokens = allow_control_tokens
        self._tool_format = detect_tool_format(tokenizer)
        self._reserved_kwargs = reserved_template_kwargs(tokenizer)

    def encode(
        self, body: ChatFields, params: SamplingParams | None, max_model_len: int | None = None
    ) -> EncodedPrompt:
        reserved = self._reserved_kwargs.intersection(body.chat_template_kwargs)
        if reserved:
            raise OptionError(f"chat_template_kwargs cannot set {min(reserved)!r}; leave it out")
        tools = ToolOptions(
            format=self._tool_format,
            definitions=[_plain_tool(tool) for tool in body.tools],
            choice=body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.model_dump(),
            parallel_calls=body.parallel_tool_calls,
        )
        return encode_chat(
            self._tokenizer,
            [_plain_message(message) for message in body.messages],
            params,
            chat_template_kwargs=body.chat_template_kwargs,
            continue_final_message=body.continue_final_message,
            add_generation_prompt=body.add_generation_prompt,
            tools=tools,
            allow_control_tokens=self._allow_control_tokens,
            max_model_len=max_model_len,
        )


def _plain_tool(tool: Tool) -> Json:
    """Keeps only the fields that the client gave, as the model is shown all that are here."""
    given = tool.function.model_fields_set
    return {"type": "function", "function": {name: value for name, value in tool.function if name in given}}


def _plain_message(message: Message) -> Json:
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": text_of(message.content or message.refusal),
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_plain_call(call) for call in message.tool_calls] if message.tool_calls else None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _plain_call(call: ToolCall) -> Json:
    plain: Json = {"type": "function", "function": {"name": call.function.name, "arguments": call.function.arguments}}
    if call.id is not None:
        plain["id"] = call.id
    return plain
