"""Replacements for those of jsonschema's keywords whose time has no bound.

Its own call `re`, which cannot be interrupted, or compare every pair of items.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jsonschema
import referencing.jsonschema
from jsonschema import ValidationError

from surefoot.structured.json_schema.check_budget import CheckBudget, UndecidedError
from surefoot.structured.regex.formats import STANDARD_FORMATS, wide_pattern
from surefoot.structured.regex.pattern_parser import parse_pattern
from surefoot.structured.regex.pattern_search import is_found

Errors = Iterator[ValidationError]

_MAX_PATTERN_CHARS = 4096  # parsing cannot be interrupted, and takes some microseconds a character
_PATTERN_CHARS_PER_STEP = 16
_MAX_FORMAT_CHARS = 256
# The formats that jsonschema checks quickly, if it has the package for them. For others it may use a general parser.
_QUICK_FORMATS = {"date", "date-time", "time", "email", "idn-email", "idn-hostname", "ipv4", "ipv6", "regex", "uuid"}
_FORMAT_CHECKER = jsonschema.Draft202012Validator.FORMAT_CHECKER  # the default one has draft 3's `time`, with no zone


class BoundedKeywords:
    """Each keyword takes what jsonschema gives one: the validator, the argument, the instance and the schema."""

    def __init__(self, budget: CheckBudget) -> None:
        self._step = budget.step
        self.by_name: dict[str, Callable[..., Errors]] = {
            "pattern": self._pattern,
            "format": self._format,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "unevaluatedProperties": self._unevaluated_properties,
            "unevaluatedItems": self._unevaluated_items,
            "uniqueItems": self._unique_items,
            "enum": self._enum,
            "const": self._const,
        }

    # Strings.

    def _is_found(self, pattern: str, text: str) -> bool:
        if len(pattern) > _MAX_PATTERN_CHARS:
            raise UndecidedError
        self._step(1 + len(pattern) // _PATTERN_CHARS_PER_STEP)
        return is_found(parse_pattern(pattern), text, self._step)

    def _pattern(self, _validator: Any, pattern: str, instance: Any, _schema: Any) -> Errors:
        if isinstance(instance, str) and not self._is_found(pattern, instance):
            yield ValidationError(f"{instance!r} does not match {pattern!r}")

    def _format(self, _validator: Any, name: str, instance: Any, _schema: Any) -> Errors:
        """Where jsonschema has no quick check, the wide pattern serves. Passing all would fail a `oneOf` of formats."""
        if not isinstance(instance, str) or name not in STANDARD_FORMATS:
            return
        if name in _QUICK_FORMATS and name in _FORMAT_CHECKER.checkers and len(instance) <= _MAX_FORMAT_CHARS:
            fits = _FORMAT_CHECKER.conforms(instance, name)
        else:
            fits = self._is_found(wide_pattern(name), instance)
        if not fits:
            yield ValidationError(f"{instance!r} is not a {name!r}")

    # Equality.

    def _equality_key(self, value: Any) -> Hashable:
        """Equal for exactly the values that JSON Schema calls equal: 1 and 1.0 are, and 1 and true are not."""
        self._step()
        if isinstance(value, dict):
            return frozenset((key, self._equality_key(inner)) for key, inner in value.items())
        if isinstance(value, list):
            return tuple(map(self._equality_key, value))
        return (bool, value) if isinstance(value, bool) else value

    def _unique_items(self, _validator: Any, is_unique: bool, instance: Any, _schema: Any) -> Errors:
        if is_unique and isinstance(instance, list):
            seen = set()
            for item in instance:
                key = self._equality_key(item)
                if key in seen:
                    yield ValidationError(f"{item!r} is there twice")
                seen.add(key)

    def _enum(self, _validator: Any, values: list[Any], instance: Any, _schema: Any) -> Errors:
        if isinstance(instance, str):
            is_member = instance in values
        else:
            is_member = self._equality_key(instance) in map(self._equality_key, values)
        if not is_member:
            yield ValidationError(f"{instance!r} is not an allowed value")

    def _const(self, validator: Any, value: Any, instance: Any, schema: Any) -> Errors:
        return self._enum(validator, [value], instance, schema)

    # Keys and items that a schema does not name.

    def _pattern_properties(self, validator: Any, schemas: dict[str, Any], instance: Any, _schema: Any) -> Errors:
        if isinstance(instance, dict):
            for key, value in instance.items():
                for pattern, subschema in schemas.items():
                    if self._is_found(pattern, key):
                        yield from validator.descend(value, subschema, path=key)

    def _is_declared(self, key: str, schema: dict[str, Any]) -> bool:
        if key in schema.get("properties", ()):
            return True
        return any(self._is_found(pattern, key) for pattern in schema.get("patternProperties", ()))

    def _additional_properties(self, validator: Any, subschema: Any, instance: Any, schema: Any) -> Errors:
        if isinstance(instance, dict):
            for key in instance:
                if not self._is_declared(key, schema):
                    yield from _check_extra(validator, subschema, instance, key)

    def _unevaluated_properties(self, validator: Any, subschema: Any, instance: Any, schema: Any) -> Errors:
        if not isinstance(instance, dict):
            return
        keys = list(instance)
        for _, applied in self._applied_schemas(validator, instance):
            if "additionalProperties" in applied or ("unevaluatedProperties" in applied and applied is not schema):
                return
            keys = [key for key in keys if not self._is_declared(key, applied)]
        for key in keys:
            yield from _check_extra(validator, subschema, instance, key)

    def _unevaluated_items(self, validator: Any, subschema: Any, instance: Any, schema: Any) -> Errors:
        if not isinstance(instance, list):
            return
        indices = list(range(len(instance)))
        for inner, applied in self._applied_schemas(validator, instance):
            items = applied.get("items")
            if isinstance(items, list):
                num_leading = len(instance) if "additionalItems" in applied else len(items)
            else:
                num_leading = len(instance) if items is not None else len(applied.get("prefixItems", ()))
            if "unevaluatedItems" in applied and applied is not schema:
                return
            indices = [index for index in indices if index >= num_leading]
            if "contains" in applied:
                indices = [index for index in indices if not _fits(inner, instance[index], applied["contains"])]
        for index in indices:
            yield from _check_extra(validator, subschema, instance, index)

    def _applied_schemas(self, validator: Any, instance: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
        """The validator's schema, and those under it that apply to the same instance, each with its own validator.

        One that must hold is not tested: if it fails, so does the whole. Testing it would double the work each level.
        """
        self._step()
        schema = validator.schema
        if not isinstance(schema, dict):
            return
        yield validator, schema
        resolver = validator._resolver  # jsonschema has no public way to follow a reference
        targets = [resolver.lookup(schema[keyword]) for keyword in ("$ref", "$dynamicRef") if keyword in schema]
        if "$recursiveRef" in schema:
            targets.append(referencing.jsonschema.lookup_recursive_ref(resolver))
        for target in targets:
            yield from self._applied_schemas(
                validator.evolve(schema=target.contents, _resolver=target.resolver), instance
            )
        for subschema in _subschemas_in_force(validator, instance):
            resource = referencing.jsonschema.DRAFT202012.create_resource(subschema)
            inner = validator.evolve(schema=subschema, _resolver=resolver.in_subresource(resource))
            yield from self._applied_schemas(inner, instance)


def _subschemas_in_force(validator: Any, instance: Any) -> Iterator[Any]:
    schema = validator.schema
    yield from schema.get("allOf", ())
    for keyword in ("anyOf", "oneOf"):
        yield from (branch for branch in schema.get(keyword, ()) if _fits(validator, instance, branch))
    if "if" in schema:
        keywords = ("if", "then") if _fits(validator, instance, schema["if"]) else ("else",)
        yield from (schema[keyword] for keyword in keywords if keyword in schema)
    if isinstance(instance, dict):
        yield from (subschema for key, subschema in schema.get("dependentSchemas", {}).items() if key in instance)


def _fits(validator: Any, instance: Any, schema: Any) -> bool:
    return next(validator.descend(instance, schema), None) is None


def _check_extra(validator: Any, subschema: Any, instance: Any, key: str | int) -> Errors:
    """Checks a property or an item that no other keyword has covered."""
    if subschema is False:
        yield ValidationError(f"{key!r} is not allowed" if isinstance(key, str) else f"item {key} is not allowed")
    else:
        yield from validator.descend(instance[key], subschema, path=key)
