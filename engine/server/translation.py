"""What the Responses and Messages APIs share in turning a request into a chat completion's."""

import reprlib
from functools import reduce
from operator import or_
from typing import Annotated, Any, ClassVar, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag

from surefoot.engine.server.config import MAX_MESSAGES
from surefoot.engine.server.protocol import (
    Body,
    ChatRequest,
    Function,
    FunctionCall,
    Json,
    Message,
    SamplingRequest,
    Tool,
    ToolCall,
    UnsupportedError,
)
from surefoot.errors import OptionError


def by_type(what: str, *members: type[Body], default: str | None = None) -> Any:
    """A union of objects that differ in their `type`. Any other type is refused by name, as a type of `what`."""
    types_by_member = {member: get_args(member.model_fields["type"].annotation) for member in members}
    # In title case, so that errors leave them out of a field's path.
    tags = {name: names[0].title() for names in types_by_member.values() for name in names}

    def type_of(value: Any) -> Any:
        return (value.get("type") if isinstance(value, dict) else getattr(value, "type", None)) or default

    def check(value: Any) -> Any:
        if not isinstance(value, dict | Body):
            raise OptionError(f"{reprlib.repr(value)} is not a JSON object; give one with a type")
        name = type_of(value)
        if name is None:
            raise OptionError(f"type is missing; give {' or '.join(tags)}")
        if not isinstance(name, str) or name not in tags:
            shown = repr(name[:100]) if isinstance(name, str) else reprlib.repr(name)
            raise UnsupportedError(f"the {what} type {shown} is not supported; use {' or '.join(tags)}", "type")
        return value

    tagged = [Annotated[member, Tag(tags[names[0]])] for member, names in types_by_member.items()]
    if len(members) == 1:
        return Annotated[members[0], BeforeValidator(check)]
    return Annotated[reduce(or_, tagged), Discriminator(lambda value: tags[type_of(value)]), BeforeValidator(check)]


class TranslatedRequest(SamplingRequest):
    """A request of another API. It takes the sampling options and `chat_template_kwargs` as a chat completion does."""

    renamed: ClassVar[dict[str, str]] = {}
    """Fields of a chat completion, each with its name here. It is for the advice in an error."""

    chat_template_kwargs: Json = Field(default={})

    def as_chat(self, **translated: Any) -> ChatRequest:
        """A chat completion's request with these fields, and the shared ones that were given. None is not given."""
        shared = self.model_fields_set.intersection(TranslatedRequest.model_fields)
        return ChatRequest(**{name: getattr(self, name) for name in shared}, **translated)


def chat_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Tool:
    return Tool(function=Function(name=name, description=description, parameters=parameters, strict=strict))


class ChatBuilder:
    """Puts together a chat's messages from the pieces that the other APIs send apart.

    An assistant's reasoning, text and calls become one message, as the model wrote them in one reply.
    """

    def __init__(self) -> None:
        self._messages: list[Json] = []  # whose texts are still lists of pieces

    def add_text(self, role: str, text: str) -> None:
        """Joins the text to the last message if that has the same role, as many templates refuse two in a row."""
        self._message_of(role).setdefault("content", []).append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._message_of("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = ToolCall(id=call_id, function=FunctionCall(name=name, arguments=arguments))
        self._message_of("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str | None, text: str) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": [text]})

    def messages(self) -> list[Message]:
        if not 0 < len(self._messages) <= MAX_MESSAGES:
            raise OptionError(f"the conversation has {len(self._messages)} messages; send from 1 to {MAX_MESSAGES}")
        return [_with_joined_texts(message) for message in self._messages]

    def _message_of(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role})
        return self._messages[-1]


def _with_joined_texts(message: Json) -> Message:
    texts = {name: "\n".join(message[name]) for name in ("content", "reasoning_content") if name in message}
    return Message.model_validate(message | texts)
