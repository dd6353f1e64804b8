"""The bodies of chat, text and tokenizing requests, as pydantic models. Their docstrings appear in /openapi.json."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    StrictInt,
    TypeAdapter,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from surefoot.engine.server import config
from surefoot.errors import OptionError
from surefoot.options import without_later_unknowns
from surefoot.sampling.params import SamplingParams

Item = TypeVar("Item")
# Stops at its first bad item, or a long list of them would cost an error for each.
FailFastList = Annotated[list[Item], Field(fail_fast=True)]
Json = dict[str, Any]
TokenIds = FailFastList[Annotated[StrictInt, Field(ge=0)]]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
_Stop = Annotated[str, Field(min_length=1, max_length=config.MAX_STOP_LENGTH)]
Stops = Annotated[FailFastList[_Stop], Field(max_length=config.MAX_STOPS)]
_BadWord = Annotated[str, Field(min_length=1, max_length=config.MAX_BAD_WORD_LENGTH)]
_FEW_FIELDS = 8  # an error for each of so few costs little


class Body(BaseModel):
    """A JSON object in a request. An unknown field is refused, and null is the same as leaving a field out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """OpenAI's and vLLM's fields that Surefoot lacks, each with the values that are accepted as they have no effect."""
    no_effect: ClassVar[frozenset[str]] = frozenset(
        {"cache_control", "prompt_cache_breakpoint", "provider_specific_fields"}
    )
    """Fields that cannot change the output. They are accepted with any value, and dropped."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, accepted in cls.unsupported.items():
            if body.get(name) is not None and body[name] not in accepted:
                alternative = f", or set it to {json.dumps(accepted[0])}" if accepted else ""
                raise UnsupportedError(f"{name} is not supported; leave it out{alternative}", name)

        def is_ignored(name: str) -> bool:
            return body[name] is None or name in cls.unsupported or name in cls.no_effect

        given = body if len(body) <= _FEW_FIELDS else without_later_unknowns(cls, body, is_ignored)
        return {name: value for name, value in given.items() if not is_ignored(name)}


class UnsupportedError(OptionError):
    """A known field asks for something that Surefoot lacks. The arguments are the message and the field's name."""


class TextPart(Body):
    no_effect: ClassVar = Body.no_effect | {"annotations", "citations", "id", "index"}

    type: Literal["text"]
    text: str


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    """With false, a keyword that cannot be enforced is dropped with a warning. The rest is enforced either way."""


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
    tools: FailFastList[NamedTool] = Field(min_length=1)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: Allowance


class FunctionCall(Body):
    name: str
    arguments: str | Json
    parsed_arguments: Any = None
    """Added by the openai client to a reply that it parsed."""


class ToolCall(Body):
    no_effect: ClassVar = Body.no_effect | {"extra_content"}

    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    unsupported: ClassVar = {"audio": (), "function_call": (), "images": ([],), "thinking_blocks": ([],)}
    no_effect: ClassVar = Body.no_effect | {"annotations", "id"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[TextPart] | None = None
    name: str | None = None
    tool_calls: FailFastList[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    parsed: Any = None
    """Added by the openai client to a reply that it parsed."""

    @model_validator(mode="after")
    def _check_fields_for_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise OptionError(f"a {self.role} message needs content; give it text")
        if self.tool_calls and self.role != "assistant":
            raise OptionError(f"a {self.role} message cannot have tool_calls; put them in an assistant message")
        return self


def text_of(content: str | list[TextPart] | None, separator: str = "\n") -> str:
    if isinstance(content, list):
        return separator.join(part.text for part in content)
    return content or ""


class Prediction(Body):
    type: Literal["content"]
    content: str | FailFastList[TextPart]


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
    structures: FailFastList[Json] | None = None
    triggers: FailFastList[str] | None = None


class StreamOptions(Body):
    no_effect: ClassVar = Body.no_effect | {"include_obfuscation"}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Body):
    """A request that may name the model."""

    no_effect: ClassVar = Body.no_effect | {
        "client_metadata",
        "include",
        "priority",
        "prompt_cache_options",
        "prompt_cache_retention",
        "service_tier",
        "store",
    }

    model: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    """A hint for routing. Any shared prefix is reused."""
    metadata: Json | None = None


_DIFFERENT_IN_HTTP = {"n", "stop", "bad_words", "logprobs", "prediction", "structured_outputs", "logits_processors"}
SHARED_SAMPLING_FIELDS = {
    name: field for name, field in SamplingParams.model_fields.items() if name not in _DIFFERENT_IN_HTTP
}
"""The fields of `SamplingParams` that a request takes under the same name and passes on as they are."""
_LOGIT_BIAS: TypeAdapter[Any] = TypeAdapter(cast(Any, SHARED_SAMPLING_FIELDS["logit_bias"].annotation))
_BIASES_AT_ONCE = 1000

_COMPLETIONS_ONLY = ("max_tokens", "prompt_logprobs", "logprobs_mode")  # other APIs rename these, or lack them


def _with_sampling_fields(base: type[BaseModel], names: Iterable[str]) -> Any:
    fields: Json = {name: (SHARED_SAMPLING_FIELDS[name].annotation, SHARED_SAMPLING_FIELDS[name]) for name in names}
    return create_model(f"{base.__name__}WithSampling", __base__=base, **fields)


if TYPE_CHECKING:
    _SamplingFields = ModelRequest
else:
    _SamplingFields = _with_sampling_fields(
        ModelRequest, [name for name in SHARED_SAMPLING_FIELDS if name not in _COMPLETIONS_ONLY]
    )


class SamplingRequest(_SamplingFields):
    """The fields that every route that generates takes under the same names."""

    top_p: float = Field(default=1.0, ge=0, le=1)
    bad_words: FailFastList[_BadWord] | None = Field(default=None, max_length=config.MAX_BAD_WORDS)
    stop_token_ids: FailFastList[NonNegativeInt] = Field(
        default_factory=list, description=SHARED_SAMPLING_FIELDS["stop_token_ids"].description
    )
    allowed_token_ids: FailFastList[NonNegativeInt] | None = Field(
        default=None, min_length=1, description=SHARED_SAMPLING_FIELDS["allowed_token_ids"].description
    )
    prediction: Prediction | str | None = None
    stream: bool = False
    structured_outputs: Json | None = None

    @field_validator("logit_bias", mode="before", check_fields=False)
    @classmethod
    def _keep_first_bad_biases(cls, biases: Any) -> Any:
        """Cuts a long mapping down to its first part that has an error, or it could cost an error for each entry."""
        if isinstance(biases, dict):
            entries = iter(biases.items())
            while part := dict(islice(entries, _BIASES_AT_ONCE)):
                try:
                    _LOGIT_BIAS.validate_python(part)
                except ValidationError:
                    return part
        return biases


if TYPE_CHECKING:
    _CompletionFields = SamplingRequest
else:
    _CompletionFields = _with_sampling_fields(SamplingRequest, _COMPLETIONS_ONLY)


class GenerationRequest(_CompletionFields):
    """The fields that chat and text completions share."""

    unsupported: ClassVar = {
        **dict.fromkeys(("guided_whitespace_pattern", "kv_transfer_params", "mm_processor_kwargs", "moderation"), ()),
        **dict.fromkeys(("use_beam_search", "return_tokens_as_token_ids"), (False,)),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "vllm_xargs": ({},),
    }

    n: int = Field(default=1, ge=1, le=config.MAX_SEQUENCES)
    spaces_between_special_tokens: bool = False
    """True is accepted only while special tokens are skipped."""
    best_of: int | None = None
    """Accepted only if it is the same as n."""
    stop: _Stop | Stops | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: Annotated[PlainFormat | SchemaFormat | TagFormat, Field(discriminator="type")] | None = None
    guided_json: Json | str | bool | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: str | None = None
    structural_tag: Json | str | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    """Keep this many of the prompt's last tokens; -1 is as many as fit."""
    return_token_ids: bool = False
    return_token_sources: bool = False
    """Give each token's text, and the source of the draft that it came from."""
    request_id: str | None = Field(default=None, max_length=128)


class ChatFields(ModelRequest):
    """The fields that make up a chat's prompt, for generating or for tokenizing."""

    unsupported: ClassVar = {"chat_template": (), "documents": ([],), "add_special_tokens": (False,)}

    messages: FailFastList[Message] = Field(min_length=1, max_length=config.MAX_MESSAGES)
    tools: FailFastList[Tool] = Field(default=[], max_length=config.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json = {}
    reasoning_effort: ReasoningEffort | None = None
    """Sets the chat template's switch for thinking, or its level of effort."""


class ChatRequest(ChatFields, GenerationRequest):
    unsupported: ClassVar = {
        **GenerationRequest.unsupported,
        **ChatFields.unsupported,
        **dict.fromkeys(("audio", "web_search_options"), ()),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=-1)


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar = {**GenerationRequest.unsupported, "suffix": ("",), "prompt_embeds": ()}

    prompt: str | TokenIds | FailFastList[str] | FailFastList[TokenIds]
    max_tokens: int | None = Field(default=None, ge=0)
    """16 if it is left out. 0 is accepted only with echo."""
    logprobs: int | None = Field(default=None, ge=-1)
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _count_prompts(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) > config.MAX_SEQUENCES and isinstance(prompt[0], str | list):
            raise OptionError(f"there are {len(prompt)} prompts; send at most {config.MAX_SEQUENCES}")
        return prompt

    @property
    def prompts(self) -> Sequence[Any]:
        """`prompt` as a list, of which each item is text or token ids."""
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            return self.prompt
        return [self.prompt]


class TokenizeText(ModelRequest):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatFields):
    return_token_strs: bool = False


class Detokenize(ModelRequest):
    tokens: TokenIds
