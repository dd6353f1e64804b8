"""Reads what schema generators write beside JSON Schema: nulls for absent keywords, `nullable`, and unknown keys."""

import difflib
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from surefoot.structured.json_schema.drafts import all_keywords
from surefoot.structured.json_schema.pointers import json_pointer
from surefoot.structured.notes import SchemaNote

Steps = tuple[str | int, ...]
"""The keys and indices that lead from the root to a subschema."""

_NULLABLE = ("nullable", "x-nullable")  # OpenAPI 3.0's, and Swagger 2's
_HOLD_SCHEMAS = {  # one, or a list
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "definitions", "$defs"}
_MAY_BE_NULL = {"const", "default"}
_DRAFT_3_KEYWORDS = {"divisibleBy", "extends", "disallow"}
# Keys that generators write, and that are read elsewhere or that nobody expects to constrain a value.
_WELL_KNOWN_KEYS = {
    *("nullable", "discriminator", "components", "example", "externalDocs", "xml", "name", "strict"),
    *("markdownDescription", "enumNames", "enumDescriptions"),
}
_MAX_UNKNOWN_KEY_NOTES = 32
_MAX_KEYWORD_CHARS = 32
_MIN_LIKENESS = 0.8


def is_nullable(schema: Any) -> bool:
    """Whether OpenAPI's `nullable` admits null here, whatever the schema's other keywords say.

    OpenAPI 3.0.3 lets it widen only `type`, but generators also put it beside `enum` and `$ref`, and mean the same.
    """
    if not isinstance(schema, dict):
        return False
    conjuncts = schema.get("allOf")
    # Nothing may stand beside a `$ref` in OpenAPI 3.0, so some write {"allOf": [{"$ref": ...}, {"nullable": true}]}.
    if isinstance(conjuncts, list) and {"nullable": True} in conjuncts:
        return True
    return any(schema.get(keyword) is True for keyword in _NULLABLE)


def walk(root: Any) -> Iterator[tuple[Steps, dict[str, Any]]]:
    """Each subschema that is an object, once. The document need not be well-formed.

    It follows references too, since OpenAPI keeps its schemas under `components`, which is no keyword.
    """
    queue: list[tuple[Steps, Any]] = [((), root)]
    seen = set()
    for steps, schema in queue:  # the list grows during the loop
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield steps, schema
        for keyword, argument in schema.items():
            if keyword in _HOLD_NAMED_SCHEMAS and isinstance(argument, dict):
                queue += [((*steps, keyword, name), inner) for name, inner in argument.items()]
            elif keyword in _HOLD_SCHEMAS and isinstance(argument, list):
                queue += [((*steps, keyword, index), inner) for index, inner in enumerate(argument)]
            elif keyword in _HOLD_SCHEMAS:
                queue.append(((*steps, keyword), argument))
            elif keyword == "$ref":
                queue.append(follow_pointer(root, argument))
            elif keyword == "components" and isinstance(argument, dict) and isinstance(argument.get("schemas"), dict):
                queue += [((*steps, keyword, "schemas", name), inner) for name, inner in argument["schemas"].items()]


def follow_pointer(root: Any, reference: Any) -> tuple[Steps, Any]:
    """The place and the contents of what a reference such as "#/a/0" points at. Any other has no contents."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return (), None
    steps: list[str | int] = []
    target = root
    for name in unquote(reference).split("/")[1:]:
        try:
            steps.append(int(name) if isinstance(target, list) else name.replace("~1", "/").replace("~0", "~"))
            target = target[steps[-1]]
        except (LookupError, TypeError, ValueError):
            return (), None
    return tuple(steps), target


def drop_null_keywords(root: Any) -> None:
    """Deletes each keyword whose argument is null, in place. Serializers write that for a field that was not set."""
    for _, schema in walk(root):
        if schema == {"type": None}:  # YAML's `type: null`, which as absent would allow any value
            schema["type"] = "null"
        nulls = [key for key, value in schema.items() if value is None and key in all_keywords()]
        absent = [key for key in nulls if key not in _MAY_BE_NULL]
        if absent and "const" in nulls and "null" not in str(schema.get("type") or "null"):
            absent.append("const")
        for key in absent:
            del schema[key]


def loose_syntax_notes(root: Any) -> list[SchemaNote]:
    """The notes on `nullable` and on unknown keys."""
    subschemas = list(walk(root))
    notes = [
        SchemaNote("openapi", keyword, json_pointer("#", *steps), "it allows null, as in OpenAPI")
        for steps, schema in subschemas
        for keyword in _NULLABLE
        if schema.get(keyword) is True
    ]
    unknown = (
        (steps, key)
        for steps, schema in subschemas
        for key, argument in schema.items()
        if not (argument is None or key in all_keywords() or key in _WELL_KNOWN_KEYS or key.startswith("x-"))
    )
    for steps, key in islice(unknown, _MAX_UNKNOWN_KEY_NOTES):
        notes.append(SchemaNote("annotation", key, json_pointer("#", *steps), _why_ignored(key)))
    return notes


def _why_ignored(key: str) -> str:
    if key in _DRAFT_3_KEYWORDS:
        return "it was removed after draft 3"
    keywords = {keyword.lower(): keyword for keyword in all_keywords()}
    spelling = key[:_MAX_KEYWORD_CHARS].lower().replace("_", "")
    alike = difflib.get_close_matches(spelling, keywords, n=1, cutoff=_MIN_LIKENESS)
    return f"it is not a keyword; did you mean {keywords[alike[0]]!r}?" if alike else "it is not a keyword"
