"""JSON Schema's keywords: which of them are in force in a subschema, and the predicates that each one states."""

from collections.abc import Iterator
from typing import Any

from surefoot.structured.json_schema.document import Subschema, UnenforceableError
from surefoot.structured.json_schema.drafts import draft_has_keyword, is_before_2019, is_well_formed_in_a_draft_with
from surefoot.structured.json_schema.predicates import (
    BOUNDS,
    CONTAINER_TYPES,
    JSON_TYPES,
    ContainsCount,
    HasProperty,
    InEnum,
    IsQuote,
    ItemRange,
    JsonType,
    Polarity,
    Predicate,
    PropertyGroup,
    PropertyNames,
    PropertyValue,
    Requirement,
    ScalarAssertion,
    SizeRange,
    UniqueItems,
)
from surefoot.structured.notes import SchemaNote
from surefoot.structured.quotes.annotation import QUOTE_KEYWORD
from surefoot.structured.regex.formats import STANDARD_FORMATS

DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
KEYWORDS_BY_TYPE: dict[JsonType, set[str]] = {
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", *DEPENDENCIES),
    },
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
        *("minItems", "maxItems", "uniqueItems", "contains"),
    },
    "string": {"pattern", "format", "minLength", "maxLength", QUOTE_KEYWORD},
    "number": {*BOUNDS, "multipleOf"},
    "boolean": set(),
    "null": set(),
}
KEYWORDS_FOR_ANY_TYPE = {"type", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", *REFERENCES}
CONSTRAINING_KEYWORDS = KEYWORDS_FOR_ANY_TYPE.union(*KEYWORDS_BY_TYPE.values())
"""The assertions and applicators. A keyword that only modifies another, such as `then`, is read with that other."""

_JSON_TYPES_BY_CLASS: dict[type, JsonType] = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    type(None): "null",
}


def keywords_in_force(subschema: Subschema, as_intended: bool) -> list[str]:
    """The subschema's constraining keywords that its draft applies, in reading order.

    With `as_intended`, also those that its draft ignores.
    """
    schema = subschema.contents if isinstance(subschema.contents, dict) else {}
    ref_hides_siblings = "$ref" in schema and is_before_2019(subschema.draft)

    def is_in_force(keyword: str) -> bool:
        return as_intended or keyword == "$ref" or (subschema.draft_has(keyword) and not ref_hides_siblings)

    keywords = [keyword for keyword in schema if keyword in CONSTRAINING_KEYWORDS and is_in_force(keyword)]
    for keyword in keywords:
        if not draft_has_keyword(subschema.document.draft, keyword):  # so the metaschema has not looked at it
            group = ("if", "then", "else") if keyword == "if" else (keyword,)
            if not is_well_formed_in_a_draft_with(keyword, {key: schema[key] for key in group if key in schema}):
                raise UnenforceableError(subschema, keyword, "it is malformed")
    return keywords


def annotation_notes(subschema: Subschema) -> Iterator[SchemaNote]:
    """A note if the subschema has a format that JSON Schema gives no force."""
    name = subschema.contents.get("format")
    if name is not None and str(name) not in STANDARD_FORMATS:
        yield SchemaNote("annotation", "format", subschema.pointer, f"{name!r} is not a standard format")


def _type_names(schema: dict[str, Any]) -> list[str]:
    return [schema["type"]] if isinstance(schema["type"], str) else list(schema["type"])


def allowed_types(schema: dict[str, Any]) -> list[JsonType]:
    """The JSON types that the schema's `type` allows."""
    names = [name.replace("integer", "number") for name in _type_names(schema)]
    return [json_type for json_type in JSON_TYPES if json_type in names]


def enum_values(subschema: Subschema, keyword: str, json_type: JsonType) -> tuple[Any, ...]:
    """The values of `enum` or `const` that have this type."""
    values = subschema.contents[keyword] if keyword == "enum" else [subschema.contents[keyword]]
    return tuple(value for value in values if _JSON_TYPES_BY_CLASS.get(type(value), "number") == json_type)


def schema_for_constant(subschema: Subschema, constant: Any) -> Subschema:
    """A schema whose only instance, among values of its type, is this array or object."""
    if isinstance(constant, dict):
        properties = {key: {"enum": [value]} for key, value in constant.items()}
        schema = {"properties": properties, "required": list(constant), "additionalProperties": False}
        return subschema.synthetic(schema)
    tuple_keyword = "prefixItems" if subschema.draft_has("prefixItems") else "items"
    items = {tuple_keyword: [{"enum": [item]} for item in constant]} if constant else {}
    return subschema.synthetic({**items, "minItems": len(constant), "maxItems": len(constant)})


def dependent_schema(subschema: Subschema, keyword: str, key: str) -> Subschema:
    """The schema that one of the `DEPENDENCIES` applies to an object that has `key`."""
    dependency = subschema.contents[keyword][key]
    if isinstance(dependency, list):
        return subschema.synthetic({"required": dependency})
    return subschema.child(keyword, key)


def predicates_of(subschema: Subschema, keyword: str, polarity: Polarity, json_type: JsonType) -> Iterator[Predicate]:
    """The predicates that a keyword states about an instance of this type.

    There are none for a keyword that combines schemas or offers a choice; `normal_form` expands those.
    """
    schema = subschema.contents
    argument = schema[keyword]

    def requirement(*steps: str | int) -> Requirement:
        return Requirement(subschema.child(keyword, *steps), polarity)

    match keyword:
        case "type" if json_type == "number" and "number" not in _type_names(schema):
            yield ScalarAssertion("integer", None, True, subschema)
        case "enum" | "const" if json_type not in CONTAINER_TYPES:
            yield InEnum(enum_values(subschema, keyword, json_type))
        case "minimum" | "maximum":
            exclusive = f"exclusive{keyword.title()}"  # in draft 4, a flag on this bound
            yield ScalarAssertion(exclusive if schema.get(exclusive) is True else keyword, argument, True, subschema)
        case "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" | "pattern" if not isinstance(argument, bool):
            yield ScalarAssertion(keyword, argument, True, subschema)
        case "format" if argument in STANDARD_FORMATS:
            yield ScalarAssertion(keyword, argument, True, subschema)
        case "minLength" | "minItems" | "minProperties":
            yield SizeRange(int(argument), None)
        case "maxLength" | "maxItems" | "maxProperties":
            yield SizeRange(0, int(argument))
        case "required":
            yield from map(HasProperty, argument)
        case "properties":
            for key in argument:
                yield PropertyValue(key, requirement(key))
        case "patternProperties":
            for pattern in argument:
                yield PropertyGroup(frozenset(), (pattern,), False, requirement(pattern), subschema)
        case "additionalProperties":
            keys = frozenset(schema.get("properties", ()))
            patterns = tuple(schema.get("patternProperties", ()))
            yield PropertyGroup(keys, patterns, True, requirement(), subschema)
        case "propertyNames":
            yield PropertyNames(requirement())
        case "items" | "prefixItems" if isinstance(argument, list):
            for index in range(len(argument)):
                yield ItemRange(index, index + 1, requirement(index))
        case "items":
            start = len(schema.get("prefixItems", ())) if subschema.draft_has("prefixItems") else 0
            yield ItemRange(start, None, requirement())
        case "additionalItems" if isinstance(schema.get("items"), list):
            yield ItemRange(len(schema["items"]), None, requirement())
        case "contains":
            yield ContainsCount(0, requirement(), *_contains_bounds(subschema, polarity))
        case "uniqueItems" if argument:
            yield UniqueItems(subschema)
        case "x-quote" if argument:
            yield IsQuote(subschema)


def _contains_bounds(subschema: Subschema, polarity: Polarity) -> tuple[int, int | None]:
    """`minContains` and `maxContains`. In a draft that lacks them, they may only tighten `contains`."""
    minimum = subschema.contents.get("minContains", 1)
    maximum = subschema.contents.get("maxContains")
    if not subschema.draft_has("minContains"):
        are_well_formed = isinstance(minimum, int) and isinstance(maximum, int | None)
        if polarity is not Polarity.VALID_AS_INTENDED or not are_well_formed:
            return 1, None
        minimum = max(1, minimum)
    return int(minimum), None if maximum is None else int(maximum)
