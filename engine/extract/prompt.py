"""The request that extracts one value from one text."""

from typing import Any

from surefoot.engine.inputs.shown_schema import shown_schema
from surefoot.errors import OptionError
from surefoot.sampling.params import SamplingParams
from surefoot.structured.constraint import Constraint, has_kind

DEFAULT_INSTRUCTIONS = "Extract the fields from the user's text as JSON. Use null for a field that it does not state."


def extraction_request(
    text: str,
    schema: Any,
    instructions: str | None = None,
    min_confidence: float | None = None,
    sampling_params: SamplingParams | None = None,
) -> tuple[list[dict[str, str]], SamplingParams]:
    """Returns the chat and the params that extract a value of `schema` from `text`, with its fields.

    The instructions and the schema come before the text, so the prefix cache reads them once for all texts. The text
    is the user's message, which makes it the source of quotes. It is greedy unless `sampling_params` is given. The
    params hold the schema as JSON text, so they can be sent to a server.
    """
    params = SamplingParams(temperature=0) if sampling_params is None else sampling_params
    options = _constraint_options(params)
    if min_confidence is not None:
        options["min_confidence"] = min_confidence
    shows_schema = options.pop("show_schema", True)
    schema_text = Constraint(json=schema, **options).job.text

    preamble = instructions or DEFAULT_INSTRUCTIONS
    if shows_schema:
        preamble += f"\n\nSchema of the reply:\n{shown_schema(schema_text)}"
    messages = [{"role": "system", "content": preamble}, {"role": "user", "content": text}]
    constraint = {"detect_loops": True, **options, "json": schema_text, "return_fields": True}
    return messages, params.model_copy(update={"structured_outputs": constraint})


def _constraint_options(params: SamplingParams) -> dict[str, Any]:
    """The caller's options for the constraint, such as `on_length`."""
    if not isinstance(params, SamplingParams) or params.n > 1:
        raise OptionError("extraction gives one value for each text; give one SamplingParams, without n")
    options = dict(params.structured_outputs or {})
    if has_kind(options) or options.get("source") is not None:
        raise OptionError("extraction has its own schema and source; leave them out of structured_outputs")
    return options
