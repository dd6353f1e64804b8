"""The drafts of JSON Schema (its versions), and checking a schema against a draft's metaschema."""

import functools
from typing import Any

import jsonschema
import referencing.jsonschema
from jsonschema.exceptions import best_match
from jsonschema_specifications import REGISTRY as SPECIFICATIONS

from surefoot.structured.quotes.annotation import QUOTE_KEYWORD

DRAFTS: dict[str, Any] = {
    "2020-12": jsonschema.Draft202012Validator,
    "2019-09": jsonschema.Draft201909Validator,
    "draft-07": jsonschema.Draft7Validator,
    "draft-06": jsonschema.Draft6Validator,
    "draft-04": jsonschema.Draft4Validator,
}
"""Each draft's validator class. A schema that names no draft is taken to be in the first one that it fits."""

# jsonschema does not list these keywords by themselves. Each maps to a listed keyword that came in the same draft.
_INTRODUCED_WITH = {"minContains": "unevaluatedItems", "then": "if", "else": "if"}


def declared_draft(schema: Any) -> str | None:
    """The draft that the schema's `$schema` names, if it is a supported one."""
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    if not isinstance(uri, str):
        return None
    return next((draft for draft in DRAFTS if draft in uri), None)


def is_before_2019(draft: str) -> bool:
    return draft.startswith("draft-")


def draft_has_keyword(draft: str, keyword: str) -> bool:
    if keyword.startswith("exclusive"):  # in draft 4 they are flags on the bounds, and are not listed
        return True
    if keyword == QUOTE_KEYWORD:
        return True
    return _INTRODUCED_WITH.get(keyword, keyword) in DRAFTS[draft].VALIDATORS


def metaschema_error(schema: Any, draft: str) -> Any:
    """The most relevant `ValidationError` that makes the schema malformed in this draft, or None."""
    return best_match(_metaschema_validator(draft).iter_errors(schema))


def is_keyword_in_any_draft(key: str) -> bool:
    """Annotations such as `title` count as keywords."""
    return key in all_keywords()


@functools.cache
def all_keywords() -> frozenset[str]:
    return frozenset(key for draft in DRAFTS for key in _metaschema_validator(draft).schema["properties"])


def specification_of(draft: str) -> Any:
    """How the `referencing` library finds the draft's ids, anchors and subschemas."""
    validator_class = DRAFTS[draft]
    return referencing.jsonschema.specification_with(validator_class.ID_OF(validator_class.META_SCHEMA))


def is_well_formed_in_a_draft_with(keyword: str, schema: Any) -> bool:
    """A draft that lacks the keyword would pass any argument for it."""
    return any(draft_has_keyword(draft, keyword) and metaschema_error(schema, draft) is None for draft in DRAFTS)


@functools.cache
def _metaschema_validator(draft: str) -> Any:
    """A validator for the draft's metaschema, with its references inlined and its vocabularies merged.

    Following those references would be most of the cost of compiling a typical schema.
    """
    validator_class = DRAFTS[draft]
    metaschema = validator_class.META_SCHEMA
    merged: dict[str, Any] = {}

    def inline(part: Any, resolver: Any) -> Any:
        if isinstance(part, list):
            return [inline(inner, resolver) for inner in part]
        if not isinstance(part, dict):
            return part
        if part.get("$ref") == "#" or part.get("$dynamicRef") == "#meta" or part.get("$recursiveRef") == "#":
            return merged
        if isinstance(part.get("$ref"), str):
            resolved = resolver.lookup(part["$ref"])
            return inline(resolved.contents, resolved.resolver)
        return {key: inline(inner, resolver) for key, inner in part.items()}

    inlined = inline(metaschema, SPECIFICATIONS.resolver(validator_class.ID_OF(metaschema).rstrip("#")))
    vocabularies = [*inlined.get("allOf", ()), inlined]
    merged.update({key: inlined[key] for key in ("type", "dependencies") if key in inlined})
    merged["properties"] = {key: rule for part in vocabularies for key, rule in part["properties"].items()}
    return validator_class(merged)
