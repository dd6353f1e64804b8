"""The body of a request to /v1/messages, as pydantic models. Their docstrings appear in /openapi.json."""

from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from surefoot.engine.server import config
from surefoot.engine.server.protocol import Body, FailFastList, Json, ModelRequest, ReasoningEffort, Stops, ToolName
from surefoot.engine.server.translation import TranslatedRequest, by_type
from surefoot.errors import OptionError

_KEEPS_EVERYTHING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class TextBlock(Body):
    no_effect: ClassVar = Body.no_effect | {"citations", "parsed_output"}

    type: Literal["text"]
    text: str


if TYPE_CHECKING:
    _Text = TextBlock
else:
    _Text = by_type("content", TextBlock)


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""
    """Not verified. It holds the thinking, if that was omitted from the response."""


class ToolUseBlock(Body):
    unsupported: ClassVar = {"toolset_name": ()}
    no_effect: ClassVar = Body.no_effect | {"caller"}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Body):
    unsupported: ClassVar = {"toolset_name": ()}

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | FailFastList[_Text] = ""
    is_error: bool = False
    """The model is told so, by "Error: " before the content."""
    status: Literal["completed", "failed"] = "completed"


class CustomTool(Body):
    unsupported: ClassVar = {"allowed_callers": (["direct"],), "defer_loading": (False,), "input_examples": ([],)}
    no_effect: ClassVar = Body.no_effect | {"eager_input_streaming"}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    """With false, a keyword that cannot be enforced is dropped with a warning. The rest is enforced either way."""


class ToolMode(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class ToolByName(Body):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class ThinkingOn(Body):
    type: Literal["enabled", "adaptive"]
    budget_tokens: NonNegativeInt | None = None
    display: Literal["summarized", "omitted"] = "summarized"
    """The thinking is returned whole, unless it is omitted."""


class ThinkingOff(Body):
    type: Literal["disabled"]


if TYPE_CHECKING:
    ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
    _Tool = CustomTool
    _ToolChoice = ToolMode | ToolByName
    _Thinking = ThinkingOn | ThinkingOff
else:
    ContentBlock = by_type("content", TextBlock, ThinkingBlock, ToolUseBlock, ToolResultBlock)
    _Tool = by_type("tool", CustomTool, default="custom")
    _ToolChoice = by_type("tool_choice", ToolMode, ToolByName)
    _Thinking = by_type("thinking", ThinkingOn, ThinkingOff)

_ROLE_BY_BLOCK_TYPE = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[ContentBlock]

    @model_validator(mode="after")
    def _check_blocks_for_role(self) -> Self:
        for block in self.content if isinstance(self.content, list) else ():
            role = _ROLE_BY_BLOCK_TYPE.get(block.type, self.role)
            if role != self.role:
                raise OptionError(f"the role {self.role} cannot have a {block.type} block; give it the role {role}")
        return self


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: Json | bool = Field(alias="schema")


class OutputConfig(Body):
    unsupported: ClassVar = {"task_budget": ()}

    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesRequest(TranslatedRequest):
    unsupported: ClassVar = {
        **dict.fromkeys(("compaction", "container", "fallbacks", "resumption"), ()),
        "context_management": ({}, {"edits": []}, _KEEPS_EVERYTHING),
        "mcp_servers": ([],),
    }
    no_effect: ClassVar = ModelRequest.no_effect | {
        "billing_policy",
        "diagnostics",
        "fallback_credit_token",
        "inference_geo",
        "server_timeout_minutes",
        "speed",
    }
    renamed: ClassVar = {
        "max_completion_tokens": "max_tokens",
        "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
        "reasoning_effort": "output_config.effort",
        "response_format": "output_config.format",
        "stop": "stop_sequences",
    }

    messages: FailFastList[Turn] = Field(min_length=1, max_length=config.MAX_MESSAGES)
    """If the last is the assistant's, the reply continues its text."""
    system: str | FailFastList[_Text] = ""
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: Stops | None = None
    tools: FailFastList[_Tool] = Field(default=[], max_length=config.MAX_TOOLS)
    tool_choice: _ToolChoice = ToolMode(type="auto")
    thinking: _Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older name of output_config.format."""
    thread: Json | None = None
    """Refused, with the code on which Anthropic's tool runner goes on without a thread."""
