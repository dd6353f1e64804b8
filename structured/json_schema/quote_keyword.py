"""Checks `x-quote`, and finds it in the places where it cannot be enforced."""

from collections.abc import Iterator

from surefoot.structured.json_schema.document import Subschema, UnenforceableError
from surefoot.structured.quotes.annotation import QUOTE_KEYWORD

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_WITH_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_WITH_SCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "additionalProperties", "unevaluatedProperties"),
)
_REASON_BY_PARENT = {
    "not": "it is under 'not'",
    "if": "it is under 'if'",
    "propertyNames": "a key cannot be a quote",
}


def check_quotes(root: Subschema, has_source: bool) -> None:
    """Raises `UnenforceableError` for an `x-quote` that is malformed or misplaced."""
    if not root.document.may_use(QUOTE_KEYWORD):
        return
    pending = [(root, None if has_source else "only a json constraint and a tool have a source to quote")]
    seen = set(pending)
    for subschema, obstacle in pending:  # the list grows during the loop
        if not isinstance(subschema.contents, dict):
            continue
        reason = _problem(subschema, obstacle)
        if reason is not None:
            raise UnenforceableError(subschema, QUOTE_KEYWORD, reason)
        for keyword, child in _children(subschema):
            entry = child, obstacle or _REASON_BY_PARENT.get(keyword)
            if entry not in seen:
                seen.add(entry)
                pending.append(entry)


def _problem(subschema: Subschema, obstacle: str | None) -> str | None:
    argument = subschema.contents.get(QUOTE_KEYWORD, False)
    if argument is False:
        return None
    if argument is not True:
        return "it must be true or false"
    if "string" not in subschema.contents.get("type", "string"):
        return "it applies to strings, so it belongs in a string's own schema"
    return obstacle


def _children(subschema: Subschema) -> Iterator[tuple[str, Subschema]]:
    """The subschemas that this one applies, each with its keyword."""
    for keyword, argument in subschema.contents.items():
        if keyword in _REFERENCES and isinstance(argument, str):
            yield keyword, subschema.resolve(keyword)
        elif keyword in _WITH_SCHEMAS_BY_NAME and isinstance(argument, dict):
            names = (name for name, inner in argument.items() if isinstance(inner, dict))
            yield from ((keyword, subschema.child(keyword, name)) for name in names)
        elif keyword in _WITH_SCHEMAS and isinstance(argument, list):
            yield from ((keyword, child) for child in subschema.children(keyword))
        elif keyword in _WITH_SCHEMAS and isinstance(argument, dict):
            yield keyword, subschema.child(keyword)
