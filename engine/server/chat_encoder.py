"""Translates the messages and tools of an OpenAI chat request into the plain data that a `ChatEncoder` takes."""

from surefoot.engine.inputs.chat import reserved_template_kwargs
from surefoot.engine.inputs.processor import InputProcessor
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.server.protocol import ChatFields, Json, Message, Tool, ToolCall, text_of
from surefoot.errors import OptionError
from surefoot.sampling.params import SamplingParams


class ChatRequestEncoder:
    """Encodes the prompts of chat requests for one model."""

    def __init__(self, processor: InputProcessor) -> None:
        self._encoder = processor.chat_encoder
        self._reserved_kwargs = reserved_template_kwargs(processor.tokenizer)
        self._encoder.log_tool_fallback()

    def encode(
        self, body: ChatFields, params: SamplingParams | None, max_model_len: int | None = None
    ) -> EncodedPrompt:
        """Without `max_model_len`, a prompt of any length is tokenized."""
        reserved = self._reserved_kwargs.intersection(body.chat_template_kwargs)
        if reserved:
            raise OptionError(f"chat_template_kwargs cannot set {min(reserved)!r}; leave it out")
        return self._encoder.encode(
            [_plain_message(message) for message in body.messages],
            params,
            tools=[_plain_tool(tool) for tool in body.tools],
            tool_choice=body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.model_dump(),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning_effort,
            chat_template_kwargs=body.chat_template_kwargs,
            continue_final_message=body.continue_final_message,
            add_generation_prompt=body.add_generation_prompt,
            may_be_long=max_model_len is None,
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
