"""The bodies of requests. An unknown field is refused, and null is the same as leaving a field out."""

import json
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, create_model, model_validator

from surefoot.engine.server import config
from surefoot.errors import OptionError
from surefoot.sampling.params import SamplingParams

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or a long list of bad items would cost an error for each
Json = dict[str, Any]
TokenIds = Many[Annotated[StrictInt, Field(ge=0)]]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
_Stop = Annotated[str, Field(min_length=1, max_length=config.MAX_STOP_LENGTH)]
_BadWord = Annotated[str, Field(min_length=1, max_length=config.MAX_BAD_WORD_LENGTH)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """OpenAI's and vLLM's fields that Surefoot lacks, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, idle in cls.unsupported.items():
            if body.get(name) is not None and body[name] not in idle:
                mend = f", or set it to {json.dumps(idle[0])}" if idle else ""
                raise UnsupportedError(f"{name} is not supported; leave it out{mend}", name)
        return {name: value for name, value in body.items() if value is not None and name not in cls.unsupported}


class UnsupportedError(OptionError):
    """Its arguments are the message and the field."""


class TextPart(Body):
    type: Literal["text"]
    text: str


class Function(Body):
    name: _Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    """Arguments fit their schema either way."""


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class Allowance(Body):
    mode: Literal["auto", "required"]
    tools: Many[NamedTool] = Field(min_length=1)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: Allowance


class FunctionCall(Body):
    name: str
    arguments: str | Json
    parsed_arguments: Any = None
    """Added by the openai client to a reply that it parsed."""


class ToolCall(Body):
    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    unsupported: ClassVar = {"audio": (), "function_call": (), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] | None = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    parsed: Any = None
    """Added by the openai client to a reply that it parsed."""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise OptionError(f"a {self.role} message needs content; give it text")
        if self.tool_calls and self.role != "assistant":
            raise OptionError(f"a {self.role} message cannot have tool_calls; put them in an assistant message")
        return self


def text_of(content: str | list[TextPart] | None, joint: str = "\n") -> str:
    return joint.join(part.text for part in content) if isinstance(content, list) else content or ""


class Prediction(Body):
    type: Literal["content"]
    content: str | Many[TextPart]


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    json_schema: Json | bool = Field(alias="schema")
    strict: bool | None = None
    """The schema is enforced either way."""


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class TagFormat(Body):
    type: Literal["structural_tag"]
    format: Json | None = None
    structures: Many[Json] | None = None
    triggers: Many[str] | None = None


class StreamOptions(Body):
    unsupported: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelBody(Body):
    model: str | None = None


_OWN_FORM = {"n", "stop", "bad_words", "logprobs", "prediction", "structured_outputs", "logits_processors"}
AS_IN_THE_LIBRARY = [name for name in SamplingParams.model_fields if name not in _OWN_FORM]

if TYPE_CHECKING:
    _Sampling = ModelBody
else:
    _fields = {name: SamplingParams.model_fields[name] for name in AS_IN_THE_LIBRARY}
    _Sampling = create_model("Sampling", __base__=ModelBody, **{n: (f.annotation, f) for n, f in _fields.items()})


class GenerationRequest(_Sampling):
    unsupported: ClassVar = {
        **dict.fromkeys(("guided_whitespace_pattern", "kv_transfer_params", "mm_processor_kwargs", "moderation"), ()),
        **dict.fromkeys(("use_beam_search", "return_tokens_as_token_ids"), (False,)),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "priority": (0,),
        "vllm_xargs": ({},),
    }

    n: int = Field(default=1, ge=1, le=config.MAX_REPLIES)
    top_p: float = Field(default=1.0, ge=0, le=1)
    spaces_between_special_tokens: bool = False
    """Only while special tokens are skipped."""
    best_of: int | None = None
    """Only if it is the same as n."""
    stop: _Stop | Annotated[Many[_Stop], Field(max_length=config.MAX_STOPS)] | None = None
    bad_words: Many[_BadWord] | None = Field(default=None, max_length=config.MAX_BAD_WORDS)
    prediction: Prediction | str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Annotated[PlainFormat | SchemaFormat | TagFormat, Field(discriminator="type")] | None = None
    structured_outputs: Json | None = None
    guided_json: Json | str | bool | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: str | None = None
    structural_tag: Json | str | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    """Keep this many of the prompt's last tokens; -1 is as many as fit."""
    return_token_ids: bool = False
    return_token_sources: bool = False
    """Give each token's text, and the source of the draft that it came from."""
    request_id: str | None = Field(default=None, max_length=128)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    """A hint for routing. Any shared prefix is reused."""
    metadata: Json | None = None


class ChatFields(ModelBody):
    unsupported: ClassVar = {"chat_template": (), "documents": ([],), "add_special_tokens": (False,)}

    messages: Many[Message] = Field(min_length=1, max_length=config.MAX_MESSAGES)
    tools: Many[Tool] = Field(default=[], max_length=config.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json = {}


class ChatRequest(ChatFields, GenerationRequest):
    unsupported: ClassVar = {
        **GenerationRequest.unsupported,
        **ChatFields.unsupported,
        **dict.fromkeys(("audio", "reasoning_effort", "web_search_options", "prompt_cache_options"), ()),
        **dict.fromkeys(("echo", "store"), (False,)),
        "function_call": ("none",),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "prompt_cache_retention": ("in_memory", "in-memory"),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
    }

    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=-1)


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar = {**GenerationRequest.unsupported, "suffix": ("",), "prompt_embeds": ()}

    prompt: str | TokenIds | Many[str] | Many[TokenIds]
    max_tokens: int | None = Field(default=None, ge=0)
    """16 if it is left out. 0 only with echo."""
    logprobs: int | None = Field(default=None, ge=-1)
    echo: bool = False
    add_special_tokens: bool = True


class TokenizeText(ModelBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatFields):
    return_token_strs: bool = False


class Detokenize(ModelBody):
    tokens: TokenIds
