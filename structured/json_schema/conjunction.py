"""One term of the normal form: a JSON type, and predicates that all hold."""

from collections.abc import Iterable
from typing import Any, TypeVar

from surefoot.structured.json_schema.document import Subschema
from surefoot.structured.json_schema.predicates import (
    AppliedSubschema,
    HasProperty,
    InEnum,
    ItemRange,
    JsonType,
    Predicate,
    PropertyGroup,
    PropertyValue,
    Requirement,
    ScalarAssertion,
    SizeRange,
)

P = TypeVar("P", bound=Predicate)


class Conjunction:
    """One way for an instance to be valid. It is immutable, and keeps its predicates by class, in the order added."""

    def __init__(self, json_type: JsonType, predicates: dict[type, tuple[Any, ...]] | None = None) -> None:
        self.json_type = json_type
        self._predicates = predicates or {}

    def get(self, predicate_class: type[P]) -> tuple[P, ...]:
        return self._predicates.get(predicate_class, ())

    def extended(self, predicates: Iterable[Predicate]) -> "Conjunction":
        added: dict[type, list[Predicate]] = {}
        for predicate in predicates:
            added.setdefault(type(predicate), []).append(predicate)
        grown = {predicate_class: (*self.get(predicate_class), *new) for predicate_class, new in added.items()}
        return Conjunction(self.json_type, {**self._predicates, **grown})

    def added_since(self, base: "Conjunction") -> frozenset[Predicate]:
        """The constraints that this conjunction has beyond `base`, which it was extended from."""
        added = (
            predicates[len(base.get(predicate_class)) :]
            for predicate_class, predicates in self._predicates.items()
            if predicate_class is not AppliedSubschema
        )
        return frozenset().union(*added)

    @property
    def subschemas(self) -> list[Subschema]:
        """The subschemas that the instance is valid against."""
        return [applied.subschema for applied in self.get(AppliedSubschema)]

    def has_keyword(self, *keywords: str) -> bool:
        """Whether any of `subschemas` has any of these keywords."""
        return any(keyword in subschema.contents for subschema in self.subschemas for keyword in keywords)

    @property
    def size(self) -> SizeRange:
        """The intersection of its size ranges."""
        minimum = max((size.minimum for size in self.get(SizeRange)), default=0)
        maximum = min((size.maximum for size in self.get(SizeRange) if size.maximum is not None), default=None)
        return SizeRange(minimum, maximum)

    @property
    def required_keys(self) -> list[str]:
        return list(dict.fromkeys(predicate.key for predicate in self.get(HasProperty)))

    @property
    def named_keys(self) -> list[str]:
        """The keys that some predicate mentions by name."""
        return list(dict.fromkeys([*(predicate.key for predicate in self.get(PropertyValue)), *self.required_keys]))

    def requirements_on_keys(self, keys: Iterable[str]) -> dict[str, list[Requirement]]:
        """What the value of each key must meet. Requirements that name the key come before those of groups."""
        groups = self.get(PropertyGroup)
        requirements = {key: [group.requirement for group in groups if group.covers(key)] for key in keys}
        for predicate in reversed(self.get(PropertyValue)):
            if predicate.key in requirements:
                requirements[predicate.key].insert(0, predicate.requirement)
        return requirements

    def requirements_on_item(self, index: int) -> list[Requirement]:
        return [items.requirement for items in self.get(ItemRange) if items.covers(index)]

    def enumerated_values(self) -> list[Any] | None:
        """The scalar's possible values, or None if no enum limits them. The caller must still check formats."""
        enums = [enum.values for enum in self.get(InEnum) if enum.holds]
        values: list[Any]
        if enums:
            values = list(enums[0])
        elif self.json_type == "boolean":
            values = [True, False]
        elif self.json_type == "null":
            values = [None]
        else:
            return None

        for enum in self.get(InEnum):
            members = set(enum.values)
            values = [value for value in values if (value in members) == enum.holds]
        if self.get(SizeRange):
            size = self.size
            values = [value for value in values if size.contains(len(value))]
        for assertion in self.get(ScalarAssertion):
            values = [value for value in values if assertion.may_accept(value)]
        return values
