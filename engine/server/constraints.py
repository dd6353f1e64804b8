"""Merges a request's ways of giving a constraint, and the server's defaults, into one `structured_outputs`."""

from surefoot.engine.server.protocol import ChatRequest, GenerationRequest, Json, SchemaFormat, TagFormat
from surefoot.errors import OptionError
from surefoot.structured.constraint import Constraint, applicable_options, has_kind

_CONSTRAINT_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_IGNORED_IF_FALSE = ("json_object", "disable_fallback")
_KIND_BY_FIELD = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
}


def with_any_object(options: Json) -> Json:
    """Gives options a constraint that all of them apply to, so that they can be checked."""
    return {"json_object": True, **_normalized(options)}


def structured_outputs_of(body: GenerationRequest, default: Json | None) -> Json | None:
    """The request's constraint with its options, or the options alone if they are for its tools.

    `default` is the server's: a constraint for requests that give none, or options for any constraint and tools.
    """
    options = _normalized(body.structured_outputs or {})
    constraint = _requested_constraint(body, options)
    asks_for_text = body.response_format is not None and body.response_format.type == "text"
    if not constraint and default and has_kind(default) and not asks_for_text:
        constraint = default

    has_tools = isinstance(body, ChatRequest) and bool(body.tools)
    may_call = has_tools and isinstance(body, ChatRequest) and body.tool_choice != "none"
    if not constraint and has_tools and not may_call:  # the options are for tools that this reply cannot call
        Constraint(**with_any_object(options))
        return None
    if default and not has_kind(default):
        options = applicable_options(_normalized(default), constraint, may_call) | options
    merged = {**constraint, **options}
    if merged and body.guided_decoding_backend is not None:
        merged["backend"] = body.guided_decoding_backend
    return merged or None


def _requested_constraint(body: GenerationRequest, structured_outputs: Json) -> Json:
    """The request's one constraint, as {kind: value}. Empty if it has none."""
    constraints = _constraints_by_field(body, structured_outputs)
    if len(constraints) > 1:
        raise OptionError(f"{' and '.join(constraints)} each give a constraint; keep one")
    return next(iter(constraints.values()), {})


def _normalized(structured_outputs: Json) -> Json:
    """Translates vLLM's form of the field, in which clients often spell out entries that ask for nothing."""
    options = {
        name: value
        for name, value in structured_outputs.items()
        if value is not None and not (value is False and name in _IGNORED_IF_FALSE)
    }
    if options.keys() & {"regex", "choice", "grammar"}:
        options.pop("disable_additional_properties", None)  # these kinds have no properties
    disables_whitespace = options.pop("disable_any_whitespace", False)
    if disables_whitespace:
        options["max_whitespace"] = 0
    return options


def _constraints_by_field(body: GenerationRequest, structured_outputs: Json) -> dict[str, Json]:
    """Each constraint that the request gives, as {kind: value}, by the name of the field that gives it."""
    constraints = {
        f"structured_outputs.{kind}": {kind: structured_outputs[kind]}
        for kind in _CONSTRAINT_KINDS
        if kind in structured_outputs
    }
    for field, kind in _KIND_BY_FIELD.items():
        value = getattr(body, field)
        if value is not None:
            constraints[field] = {kind: value}
    response_format = body.response_format
    if isinstance(response_format, SchemaFormat):
        constraints["response_format"] = {"json": response_format.json_schema.json_schema}
    elif isinstance(response_format, TagFormat):
        constraints["response_format"] = {"structural_tag": response_format.model_dump(exclude_unset=True)}
    elif response_format is not None and response_format.type == "json_object":
        constraints["response_format"] = {"json_object": True}
    return constraints
