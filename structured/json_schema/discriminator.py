"""Rewrites OpenAPI's `discriminator` as plain JSON Schema, which the grammar and the last check then both read.

A discriminator names a property, the tag, whose value picks one branch of a `oneOf` or an `anyOf`. The rewrite makes
each branch require its own values of the tag. That keeps apart the children of one parent, which would overlap.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from surefoot.structured.json_schema.loose_syntax import Steps, follow_pointer, walk
from surefoot.structured.json_schema.pointers import json_pointer
from surefoot.structured.notes import SchemaNote

Schema = dict[str, Any]

BASE_KEY = "x-surefoot-base"
"""Where a parent that lists its children keeps a copy of itself without the list, for those children to inherit."""

_UNIONS = ("oneOf", "anyOf")
_NOT_INHERITED = {*_UNIONS, "$id", "id", "$anchor", "$dynamicAnchor", "$defs", "definitions", "components"}


def apply_discriminators(root: Any) -> list[SchemaNote]:
    """Rewrites a well-formed document in place, and returns notes on how its discriminators were read."""
    subschemas = list(walk(root))
    if not any(_discriminator_of(schema) for _, schema in subschemas):
        return []
    return _Rewriter(root, subschemas).rewrite()


def _discriminator_of(schema: Schema) -> Schema | None:
    discriminator = schema.get("discriminator")
    is_well_formed = isinstance(discriminator, dict) and isinstance(discriminator.get("propertyName"), str)
    return discriminator if is_well_formed else None


def _listed(schema: Schema, keyword: str) -> list[Any]:
    """The argument of a keyword that takes a list. The metaschema has not seen what is under `components`."""
    argument = schema.get(keyword)
    return argument if isinstance(argument, list) else []


def _union_of(schema: Schema) -> list[Any]:
    return _listed(schema, "oneOf") or _listed(schema, "anyOf")


def _require_tag(schema: Schema, tag: str, values: list[Any]) -> None:
    # Drafts before 2019 ignore what stands beside a `$ref`.
    reference = [{"$ref": schema.pop("$ref")}] if "$ref" in schema else []
    requirement = {"properties": {tag: {"enum": values}}, "required": [tag]}
    schema["allOf"] = [*_listed(schema, "allOf"), *reference, requirement]


class _Rewriter:
    def __init__(self, root: Any, subschemas: list[tuple[Steps, Schema]]) -> None:
        self._root = root
        self._subschemas = subschemas
        self._steps = {id(schema): steps for steps, schema in subschemas}
        # The edits wait until all has been read. Each is a schema, a tag and its values.
        self._tags: list[tuple[Schema, str, list[Any]]] = []
        self._links: dict[int, tuple[Schema, str, list[Any]]] = {}  # from a child to a parent that lists it

    def rewrite(self) -> list[SchemaNote]:
        for _, schema in self._subschemas:
            if _discriminator_of(schema) and not _union_of(schema):
                self._list_children(schema)
        notes = []
        for steps, schema in self._subschemas:
            discriminator = _discriminator_of(schema) or self._inherited_discriminator(schema)
            if discriminator and _union_of(schema):
                notes += self._plan(schema, discriminator, json_pointer("#", *steps))

        for link, _, _ in self._links.values():
            parent = self._target(link["$ref"])
            parent.setdefault(BASE_KEY, {key: value for key, value in parent.items() if key not in _NOT_INHERITED})
            link["$ref"] += f"/{BASE_KEY}"
        for schema, tag, values in [*self._tags, *self._links.values()]:
            _require_tag(schema, tag, values)
        return notes

    def _target(self, reference: Any) -> Any:
        return follow_pointer(self._root, reference)[1]

    def _lineage(self, schema: Any, stop: Schema | None = None) -> list[Schema]:
        """The schema, and all that it includes through `$ref` and `allOf`, without going past `stop`."""
        found: dict[int, Schema] = {}
        queue = [schema]
        for each in queue:  # the list grows during the loop
            if isinstance(each, dict) and id(each) not in found:
                found[id(each)] = each
                if each is not stop:
                    queue += [self._target(each.get("$ref")), *_listed(each, "allOf")]
        return list(found.values())

    def _mapping(self, discriminator: Schema) -> Iterator[tuple[str, Any]]:
        """Each value of the tag that the mapping lists, with its schema. That is given by reference or by name."""
        mapping = discriminator.get("mapping")
        for value, name in mapping.items() if isinstance(mapping, dict) else ():
            if isinstance(name, str):
                homes = ("#/components/schemas", "#/$defs", "#/definitions")
                references = [name, *(json_pointer(home, name) for home in homes)]
                yield value, next((each for each in map(self._target, references) if isinstance(each, dict)), None)

    def _list_children(self, parent: Schema) -> None:
        """Gives a `oneOf` to a parent that names its children only in its mapping."""
        mapped = {id(child): child for _, child in self._mapping(parent["discriminator"])}
        if not mapped or not mapped.keys() <= self._steps.keys():
            return
        unmapped = [
            schema
            for steps, schema in self._subschemas
            if steps[-2:-1] in (("$defs",), ("definitions",), ("schemas",))
            and (len(_listed(schema, "allOf")) > 1 or "properties" in schema)
            and schema is not parent
            and any(each is parent for each in self._lineage(schema))
        ]
        children = {**mapped, **{id(schema): schema for schema in unmapped}}
        branches = [{"$ref": "#" + quote(json_pointer("", *self._steps[child]))} for child in children]
        if self._tag_values(branches, parent["discriminator"]) is not None:
            parent["oneOf"] = branches

    def _inherited_discriminator(self, schema: Schema) -> Schema | None:
        """The discriminator of a parent that all branches of the schema's union share."""
        branches = _union_of(schema)
        if len(branches) < 2:
            return None
        lineages = [{id(each): each for each in self._lineage(branch)} for branch in branches]
        shared = (each for key, each in lineages[0].items() if all(key in lineage for lineage in lineages))
        return next(filter(None, map(_discriminator_of, shared)), None)

    def _plan(self, schema: Schema, discriminator: Schema, pointer: str) -> list[SchemaNote]:
        tag = discriminator["propertyName"]
        branches = _union_of(schema)
        all_values = self._tag_values(branches, discriminator)
        if all_values is None:
            reason = f"it does not give each branch values of {tag!r} of its own"
            return [SchemaNote("annotation", "discriminator", pointer, reason)]

        num_edits = len(self._tags)
        for branch, values in zip(branches, all_values, strict=True):
            if not values:
                continue
            lineage = self._lineage(branch, stop=schema)
            for link in lineage:
                if self._target(link.get("$ref")) is schema:
                    self._links.setdefault(id(link), (link, tag, []))[2].extend(values)
            is_required = any(tag in _listed(each, "required") for each in lineage)
            if not is_required or values != self._declared_values(branch, tag):
                self._tags.append((branch, tag, values))
        if len(self._tags) == num_edits:  # the branches say it all themselves, as pydantic's do
            return []
        reason = f"{tag!r} is required and picks the branch, as in OpenAPI"
        return [SchemaNote("openapi", "discriminator", pointer, reason)]

    def _tag_values(self, branches: list[Any], discriminator: Schema) -> list[list[Any]] | None:
        """The values of the tag for each branch. None if a branch for objects has none, or shares one with another."""
        names_by_schema: dict[int, list[str]] = {}
        for name, target in self._mapping(discriminator):
            names_by_schema.setdefault(id(target), []).append(name)
        all_values: list[list[Any]] = []
        for branch in branches:
            if branch is False or any(
                "object" not in str(each.get("type", "object")) for each in self._lineage(branch)
            ):
                all_values.append([])
            elif values := self._values_of(branch, discriminator["propertyName"], names_by_schema):
                all_values.append(values)
            else:
                return None
        texts = [json.dumps(value) for values in all_values for value in values]
        return all_values if len(set(texts)) == len(texts) else None

    def _values_of(self, branch: Any, tag: str, names_by_schema: dict[int, list[str]]) -> list[Any]:
        """The values that the mapping gives the branch, or else its schema's name. What it declares itself prevails."""
        if not isinstance(branch, dict):
            return []
        steps, target = follow_pointer(self._root, branch.get("$ref"))
        names = names_by_schema.get(id(branch if target is None else target)) or [str(step) for step in steps[-1:]]
        declared = self._declared_values(branch, tag)
        if declared is not None:
            return [value for value in declared if str(value) in names] or declared
        is_union = isinstance(target, dict) and _union_of(target) and id(target) not in names_by_schema
        return [] if is_union else list(names)  # the name of a nested union is no value of the tag

    def _declared_values(self, branch: Any, tag: str) -> list[Any] | None:
        """The values that a `const` or an `enum` leaves the branch's tag, or None if there is neither."""
        values = None
        for owner in self._lineage(branch):
            properties = owner.get("properties")
            for schema in self._lineage(properties.get(tag) if isinstance(properties, dict) else None):
                allowed = [schema["const"]] if "const" in schema else _listed(schema, "enum")
                if allowed:
                    values = allowed if values is None else [value for value in values if value in allowed]
        return values
