"""Tells the user which parts of a schema have no instance, and why."""

import math
from typing import Any

from surefoot.errors import GrammarError
from surefoot.structured.constraint import JsonStyle
from surefoot.structured.json_schema.document import Subschema
from surefoot.structured.json_schema.keywords import CONSTRAINING_KEYWORDS
from surefoot.structured.json_schema.oversized import MAX_MINIMUMS
from surefoot.structured.json_schema.predicates import Polarity
from surefoot.structured.json_schema.pruning import prune
from surefoot.structured.json_schema.shape_builder import ShapeBuilder
from surefoot.structured.json_schema.shapes import ROOT_NODE
from surefoot.structured.notes import SchemaNote


def pruned_subschema_notes(builder: ShapeBuilder) -> list[SchemaNote]:
    """A note for each subschema that was pruned for having no instance, unless it is simply `false`."""
    notes = []
    for requirements, instances in zip(builder.requirements, builder.graph.instances, strict=True):
        if instances or len(requirements) != 1:
            continue
        [(subschema, polarity)] = requirements
        if polarity is Polarity.VALID_AS_INTENDED and subschema.contents is not False:
            keyword = _constraining_keywords(subschema.contents)[-1]
            reason = "no value was found that fits, so it is left out"
            notes.append(SchemaNote("narrowed", keyword, subschema.pointer, reason))
    return notes


def unsatisfiable_error(subschema: Subschema, style: JsonStyle, ancestors: tuple[Subschema, ...] = ()) -> GrammarError:
    """The error for a schema with no instance. It blames the innermost part that is needed and has none of its own."""
    if subschema in ancestors:
        reason = "it requires itself without end"
    elif isinstance(subschema.contents, dict):
        for part in _needed_parts(subschema):
            if not _has_instance(part, style):
                return unsatisfiable_error(part, style, (*ancestors, subschema))
        reason = _likely_reason(subschema.contents)
    else:
        reason = "it is false"
    return GrammarError(f"no value fits the schema at {subschema.pointer}: {reason}; correct it")


def _constraining_keywords(schema: dict[str, Any]) -> list[str]:
    return [keyword for keyword in schema if keyword in CONSTRAINING_KEYWORDS]


def _has_instance(subschema: Subschema, style: JsonStyle) -> bool:
    graph = ShapeBuilder(subschema, style).graph
    prune(graph)
    return bool(graph.instances[ROOT_NODE])


def _needed_parts(subschema: Subschema) -> list[Subschema]:
    """The subschemas that must each have an instance for this one to have any."""
    schema = subschema.contents
    declared = schema.get("properties", {})
    parts = [subschema.child("properties", key) for key in schema.get("required", ()) if key in declared]
    if "$ref" in schema:
        parts.append(subschema.resolve("$ref"))
    if "allOf" in schema:
        parts += subschema.children("allOf")
    if schema.get("minItems") and isinstance(schema.get("items"), dict):
        parts.append(subschema.child("items"))
    return parts


def _likely_reason(schema: dict[str, Any]) -> str:
    for keyword, limit in MAX_MINIMUMS.items():
        if isinstance(schema.get(keyword), int | float) and schema[keyword] > limit:
            return f"its {keyword!r} is above the limit of {limit:,}"
    undeclared = [key for key in schema.get("required", ()) if key not in schema.get("properties", {})]
    if undeclared and schema.get("additionalProperties") is False and "patternProperties" not in schema:
        return f"it both requires and forbids {undeclared[0]!r}"
    if "enum" in schema or "const" in schema:
        return "none of its values meets its other keywords"
    if "minimum" in schema and schema["minimum"] > schema.get("maximum", math.inf):
        return "it has a minimum greater than maximum"
    return f"none was found that meets {', '.join(map(repr, _constraining_keywords(schema)))} together"
