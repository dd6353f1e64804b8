"""The body of a request to /v1/responses, as pydantic models. Their docstrings appear in /openapi.json."""

from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from surefoot.engine.server import config
from surefoot.engine.server.protocol import (
    Body,
    FailFastList,
    Json,
    ModelRequest,
    NamedSchema,
    PlainFormat,
    ReasoningEffort,
    Stops,
    ToolName,
    UnsupportedError,
)
from surefoot.engine.server.translation import TranslatedRequest, by_type

_LOGPROBS = "message.output_text.logprobs"


class ItemText(Body):
    no_effect: ClassVar = Body.no_effect | {"annotations", "id", "logprobs", "parsed"}

    type: Literal["input_text", "output_text", "text"]
    text: str


class ItemRefusal(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ReasoningText(Body):
    type: Literal["reasoning_text", "summary_text"]
    text: str


if TYPE_CHECKING:
    Content = ItemText | ItemRefusal
else:
    Content = by_type("content", ItemText, ItemRefusal)


class _Item(Body):
    no_effect: ClassVar = Body.no_effect | {"caller", "created_by", "id", "parsed_arguments", "phase", "status"}


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | FailFastList[Content]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: FailFastList[ReasoningText] = Field(default=[])
    summary: FailFastList[ReasoningText] = Field(default=[])
    """Stands in for the content, if there is none."""
    encrypted_content: str | None = None
    """Accepted only beside the reasoning's text."""

    @model_validator(mode="after")
    def _check_readable(self) -> Self:
        if self.encrypted_content and not (self.content or self.summary):
            message = "encrypted_content is another provider's, and cannot be read; leave this item out"
            raise UnsupportedError(message, "encrypted_content")
        return self


class FunctionCallItem(_Item):
    unsupported: ClassVar = {"namespace": (), "async": (False,), "async_": (False,)}

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutputItem(_Item):
    unsupported: ClassVar = {"namespace": ()}
    no_effect: ClassVar = _Item.no_effect | {"name"}

    type: Literal["function_call_output"]
    call_id: str
    output: str | FailFastList[Content]


class ItemReference(Body):
    """An output item of a stored response."""

    type: Literal["item_reference"]
    id: str


class FunctionTool(Body):
    unsupported: ClassVar = {
        "allowed_callers": (["direct"],),
        "async": (False,),
        "defer_loading": (False,),
        "output_schema": (),
    }

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    """With false, a keyword that cannot be enforced is dropped with a warning. The rest is enforced either way."""


class FunctionChoice(Body):
    type: Literal["function"]
    name: str


if TYPE_CHECKING:
    _AllowedTool = FunctionChoice
else:
    _AllowedTool = by_type("tool", FunctionChoice)


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FailFastList[_AllowedTool] = Field(min_length=1)


class TextSchema(NamedSchema):
    type: Literal["json_schema"]


if TYPE_CHECKING:
    InputItem = MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem | ItemReference
    _Tool = FunctionTool
    _ToolChoice = FunctionChoice | AllowedToolsChoice
    _TextFormat = PlainFormat | TextSchema
else:
    InputItem = by_type(
        "item", MessageItem, ReasoningItem, FunctionCallItem, FunctionOutputItem, ItemReference, default="message"
    )
    _Tool = by_type("tool", FunctionTool)
    _ToolChoice = by_type("tool_choice", FunctionChoice, AllowedToolsChoice)
    _TextFormat = by_type("format", PlainFormat, TextSchema)


class TextConfig(Body):
    unsupported: ClassVar = {"verbosity": ("medium",)}

    format: _TextFormat | None = None


class ReasoningConfig(Body):
    """The reasoning is returned whole, so a summary of it is never made."""

    unsupported: ClassVar = {"context": ("auto",), "experimental": (), "mode": ("standard",)}
    no_effect: ClassVar = Body.no_effect | {"generate_summary", "summary"}

    effort: ReasoningEffort | None = None


class PromptCacheOptions(Body):
    unsupported: ClassVar = {"prewarm": (False,)}
    no_effect: ClassVar = Body.no_effect | {"comparison_response_id", "mode", "ttl"}


class ResponsesRequest(TranslatedRequest):
    unsupported: ClassVar = {
        **dict.fromkeys(("background_options", "conversation", "moderation", "prompt"), ()),
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    # max_tool_calls limits only hosted tools, and image is about images. Both are refused where they appear.
    no_effect: ClassVar = ModelRequest.no_effect - {"include", "prompt_cache_options", "store"} | {
        "access_programs",
        "image",
        "max_tool_calls",
        "storage_routing",
        "stream_options",
    }
    renamed: ClassVar = {
        "max_completion_tokens": "max_output_tokens",
        "max_tokens": "max_output_tokens",
        "messages": "input",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    input: str | FailFastList[InputItem] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    """A stored response, whose input and output come before this input. Its instructions do not."""
    store: bool = True
    """Keep the response in memory, for previous_response_id."""
    max_output_tokens: int | None = Field(default=None, ge=1)
    stop: Stops | None = None
    tools: FailFastList[_Tool] = Field(default=[], max_length=config.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: FailFastList[str] = Field(default=[])
    """Accepted and without effect, but for logprobs, which are refused."""
    prompt_cache_options: PromptCacheOptions | None = None

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if _LOGPROBS in include:
            message = f"{_LOGPROBS} is not supported; use /v1/chat/completions for logprobs"
            raise UnsupportedError(message, str(include.index(_LOGPROBS)))
        return include
