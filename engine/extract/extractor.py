"""Makes the request for each text of an extraction, and turns its reply into an `Extraction`."""

import json
import logging
from collections.abc import AsyncIterable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import ValidationError

from surefoot.engine.extract.prompt import extraction_request
from surefoot.engine.outputs import FieldReport, RequestOutput
from surefoot.errors import (
    GenerationError,
    OptionError,
    PromptError,
    StoppedError,
    SurefootError,
    WorkerLostError,
    one_line,
)
from surefoot.sampling.params import SamplingParams
from surefoot.structured.constraint import read_constraint
from surefoot.structured.json_schema.sources import is_type, schema_text, type_adapter

if TYPE_CHECKING:
    from surefoot.engine.core.pending_request import PendingRequest
    from surefoot.engine.inputs.processor import InputProcessor

Value = TypeVar("Value")

_TRIAL_TEXT = "a"

logger = logging.getLogger("surefoot")


@dataclass(frozen=True)
class Extraction(Generic[Value]):
    """What was extracted from one text. If `error` is set, there is no value and there are no fields."""

    index: int  # of the text in the input
    value: Value | None = None  # an instance, if the schema is a type, and otherwise the JSON value
    fields: dict[str, FieldReport] = field(default_factory=dict)  # by JSON pointer
    error: SurefootError | None = None


class Extractor:
    """A schema, instructions and sampling options, for any number of texts. `options` go over `sampling_params`."""

    def __init__(
        self,
        schema: Any,
        instructions: str | None,
        min_confidence: float | None,
        sampling_params: SamplingParams | None,
        options: Mapping[str, Any],
    ) -> None:
        if not isinstance(sampling_params, SamplingParams | None):
            raise OptionError("the third argument is one SamplingParams; give instructions and options as keywords")
        if not isinstance(instructions, str | None):
            raise OptionError(f"instructions is a {type(instructions).__name__}; give text")
        self.schema_text = schema_text(schema)
        self.adapter = type_adapter(schema) if is_type(schema) else None
        self.instructions = instructions
        self.min_confidence = min_confidence
        base = sampling_params or SamplingParams(temperature=0)
        self.params = SamplingParams(**{name: getattr(base, name) for name in base.model_fields_set} | dict(options))
        if self.params.logprobs is not None or self.params.prompt_logprobs is not None:
            raise OptionError("extraction returns no logprobs; leave them out, and read each field's confidence")
        _, trial_params = self.request(_TRIAL_TEXT)
        self.constraint = {**(trial_params.structured_outputs or {}), "source": None}  # what all the texts share
        if self.params.stop and self.constraint.get("on_length") == "close":
            raise OptionError('a stop string would leave a value unclosed; drop stop, or on_length="close"')

    def request(self, text: object) -> tuple[list[dict[str, str]], SamplingParams]:
        """The chat and the params for one text. Raises `PromptError` if it is not one."""
        if not isinstance(text, str):
            raise PromptError(f"the text is {'missing' if text is None else f'a {type(text).__name__}'}; give a string")
        if not text.strip():
            raise PromptError("the text is empty; give something to extract from")
        return extraction_request(text, self.schema_text, self.instructions, self.min_confidence, self.params)

    def process(self, processor: "InputProcessor", text: object) -> "PendingRequest":
        """The engine's request for one text."""
        messages, params = self.request(text)
        return processor.process(processor.chat_encoder.encode(messages, params), params)

    def check(self, processor: "InputProcessor") -> None:
        """Compiles the schema, and raises what would make every text fail on this model."""
        try:
            self.process(processor, _TRIAL_TEXT).cancel()
        except PromptError as error:
            raise PromptError(f"with only the instructions and the schema, {error}") from None
        # Not the trial's own grammar, whose quotes may find no span in its text.
        compiling = processor.compiler.submit(
            read_constraint(self.constraint).job, processor.config.max_compile_seconds
        )
        for note in compiling.result().notes:
            if note.kind == "dropped":
                logger.warning("%s", note)

    def from_output(self, index: int, request: RequestOutput) -> Extraction[Any]:
        """The result of a finished request."""
        if request.error is not None:
            return failed(index, request.error)
        [output] = request.outputs
        return self.from_reply(index, output.text, output.fields or {}, output.cut_short)

    def from_reply(self, index: int, text: str, fields: dict[str, FieldReport], cut_short: bool) -> Extraction[Any]:
        try:
            return Extraction(index, self._read_value(text, cut_short), fields)
        except GenerationError as error:
            return failed(index, error)

    def _read_value(self, text: str, cut_short: bool) -> Any:
        unfinished = GenerationError(
            'the reply was cut short; raise max_tokens, drop the stop strings, or set on_length to "close"',
            text=text,
        )
        if cut_short and self.constraint.get("on_length") != "close":
            raise unfinished
        try:
            value = json.loads(text)
        except ValueError:
            raise unfinished from None
        try:
            return value if self.adapter is None else self.adapter.validate_json(text)
        except ValidationError as error:
            raise GenerationError(
                f"the reply fits the JSON Schema but not the type's own validators ({one_line(error)}); "
                "state that rule in the instructions or the field's type",
                text=text,
            ) from None
        except Exception as error:  # pydantic passes on any other error of a validator
            raise GenerationError(
                f"a validator of the type raised {type(error).__name__} ({one_line(error)}); have it handle this value",
                text=text,
            ) from error


def failed(index: int, error: SurefootError) -> Extraction[Any]:
    """The result of a text that failed. An error that is no fault of the text is raised instead."""
    if isinstance(error, StoppedError | WorkerLostError):
        raise error
    return Extraction(index, error=error.with_traceback(None))


def as_texts(texts: Any, takes_async: bool = False) -> Any:
    """The argument of `extract` as an iterable of texts. A string is one text."""
    if isinstance(texts, str):
        return [texts]
    is_iterable = isinstance(texts, Iterable) or (takes_async and isinstance(texts, AsyncIterable))
    is_table = isinstance(texts, Mapping) or hasattr(texts, "columns")  # which would yield its columns' names
    if is_table or not is_iterable or isinstance(texts, bytes | Path):
        raise OptionError(f"texts is a {type(texts).__name__}; give a string, or strings such as a list or one column")
    return texts
