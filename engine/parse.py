"""The request behind `LLM.parse`, and the value or the error that its reply gives."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from surefoot.engine.outputs import RequestOutput
from surefoot.errors import GenerationError, OptionError, one_line
from surefoot.sampling.params import SamplingParams
from surefoot.structured.json_schema.sources import is_type, type_adapter

logger = logging.getLogger("surefoot")


def params_for_parse(
    schema: Any, sampling_params: SamplingParams | None, options: Mapping[str, Any], allow_cut_short: bool
) -> SamplingParams:
    """The caller's params, or greedy ones, with `options` over them and the schema as the constraint."""
    if not isinstance(sampling_params, SamplingParams | None):
        raise OptionError("parse returns one value; give one SamplingParams, or keywords such as max_tokens=500")
    base = sampling_params or SamplingParams(temperature=0)
    given = {name: getattr(base, name) for name in base.model_fields_set} | dict(options)
    if given.get("n", 1) != 1:
        raise OptionError("parse returns one value; leave n out, or call chat")
    for name in ("source", "min_confidence", "detect_loops"):
        if name in given:
            raise OptionError(f"{name} is an option of the constraint; give structured_outputs={{{name!r}: ...}}")
    params = SamplingParams(**given)
    if (params.structured_outputs or {}).get("return_fields"):
        raise OptionError("parse returns only the value; call extract or chat for its fields")
    if "json" in (params.structured_outputs or {}):
        raise OptionError("parse has its own schema; leave json out of structured_outputs")
    constraint = {"show_schema": True, "detect_loops": True, **(params.structured_outputs or {}), "json": schema}
    if allow_cut_short:
        if constraint.get("on_length", "close") != "close":
            raise OptionError('allow_cut_short needs the reply closed; leave on_length out, or set it to "close"')
        constraint["on_length"] = "close"
    return params.model_copy(update={"structured_outputs": constraint})


def parsed_value(result: RequestOutput, schema: Any, params: SamplingParams, allow_cut_short: bool) -> Any:
    """The reply as an instance of the type, or as a JSON value. Raises `GenerationError` if it is not whole."""
    [output] = result.outputs
    for note in result.schema_notes:
        if note.kind == "dropped":
            logger.warning("%s", note)
    doubtful = [pointer for pointer, report in (output.fields or {}).items() if report.doubtful]
    if doubtful:
        logger.warning("below min_confidence, and null only where the schema allows it: %s", ", ".join(doubtful))
    if output.cut_short and not (allow_cut_short and output.finish_reason == "length"):
        message = f"the reply was cut short after {len(output.token_ids)} tokens; {_advice(result, params)}"
        raise GenerationError(message, text=output.text)
    try:
        return type_adapter(schema).validate_json(output.text) if is_type(schema) else json.loads(output.text)
    except ValidationError as error:
        raise GenerationError(
            f"the reply fits the JSON Schema but not the model's own validators ({one_line(error)}); "
            "state that rule in the prompt or the field's type",
            text=output.text,
        ) from error


def _advice(result: RequestOutput, params: SamplingParams) -> str:
    """What would let a reply that was cut short finish."""
    [output] = result.outputs
    if isinstance(output.stop_reason, str):
        return f"drop the stop string {output.stop_reason!r}"
    constraint = params.structured_outputs or {}
    if constraint.get("on_length") == "close" and constraint.get("detect_loops"):
        return "it ran out of tokens or repeated itself, and was closed; pass allow_cut_short=True to take it as it is"
    if params.max_tokens is None:
        return "shorten the prompt, load the model with a larger max_model_len, or pass allow_cut_short=True"
    return "raise max_tokens with parse(..., max_tokens=N), which stays greedy, or pass allow_cut_short=True"
