"""The predicates of the normal form: single facts about an instance whose JSON type is known.

Predicates are exact: nothing is narrowed until they become shapes. A contradiction among them therefore proves that two
schemas have no instance in common.
"""

import operator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from surefoot.structured.json_schema.document import Subschema, UnenforceableError
from surefoot.structured.regex import patterns
from surefoot.structured.regex.multiples import is_multiple

JsonType = Literal["object", "array", "string", "number", "boolean", "null"]
"""An integer is a "number" with a `ScalarAssertion`."""
JSON_TYPES: tuple[JsonType, ...] = ("object", "array", "string", "number", "boolean", "null")
CONTAINER_TYPES = ("object", "array")

BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}

EvaluationPath = tuple[float, ...]
"""How a subschema was reached: the index of each keyword and branch on the way, so that paths sort in reading order."""


class Polarity(Enum):
    """Whether an instance must be valid or invalid against a subschema."""

    VALID = auto()
    INVALID = auto()
    VALID_AS_INTENDED = auto()
    """Valid, also against keywords that the subschema's draft ignores, such as `const` in draft 4: the author meant
    them. The root has this polarity. It is lost under a negation, where more keywords would let in more instances."""


class Requirement(NamedTuple):
    """An instance must be valid, or invalid, against a subschema."""

    subschema: Subschema
    polarity: Polarity

    def negated(self) -> "Requirement":
        return Requirement(self.subschema, Polarity.VALID if self.polarity is Polarity.INVALID else Polarity.INVALID)


Requirements = tuple[Requirement, ...]


@dataclass(frozen=True)
class InEnum:
    """The scalar is one of these values, or with `holds` false is none of them."""

    values: tuple[Any, ...]
    holds: bool = True


@dataclass(frozen=True)
class ScalarAssertion:
    """The scalar passes a bound, `multipleOf`, `integer`, `pattern` or `format`, or with `holds` false fails it."""

    keyword: str
    argument: Any
    holds: bool
    subschema: Subschema

    def may_accept(self, value: Any) -> bool:
        """False if the value violates this predicate. A format, or a doubtful multiple, is left undecided."""
        if self.keyword in BOUNDS:
            passes = BOUNDS[self.keyword](value, self.argument)
        elif self.keyword == "pattern":
            passes = _pattern_matches(self.argument, value, self.subschema)
        elif self.keyword == "multipleOf":
            passes = is_multiple(value, self.argument)
        elif self.keyword == "integer":
            passes = value % 1 == 0
        else:
            passes = None
        return passes is None or passes == self.holds


@dataclass(frozen=True)
class SizeRange:
    """Bounds the length of a string, the items of an array, or the properties of an object."""

    minimum: int
    maximum: int | None

    def contains(self, size: int) -> bool:
        return self.minimum <= size and (self.maximum is None or size <= self.maximum)


@dataclass(frozen=True)
class HasProperty:
    key: str
    is_explicit: bool = True  # true for `required`; false if the key is there only to take a branch or fail a schema


@dataclass(frozen=True)
class PropertyValue:
    """If the object has this key, its value meets the requirement. It comes from `properties`."""

    key: str
    requirement: Requirement


@dataclass(frozen=True)
class PropertyGroup:
    """The values of a group of keys meet the requirement. It comes from `patternProperties` and its relatives.

    The group is the keys that are in `keys` or match one of `patterns`, or with `is_inverted` all other keys.
    """

    keys: frozenset[str]
    patterns: tuple[str, ...]
    is_inverted: bool
    requirement: Requirement
    subschema: Subschema

    def covers(self, key: str) -> bool:
        is_selected = key in self.keys or any(_pattern_matches(each, key, self.subschema) for each in self.patterns)
        return is_selected != self.is_inverted


@dataclass(frozen=True)
class PropertyNames:
    """Every key meets the requirement."""

    requirement: Requirement


@dataclass(frozen=True)
class ItemRange:
    """The items in the slice from `start` to `stop` meet the requirement."""

    start: int
    stop: int | None
    requirement: Requirement

    def covers(self, index: int) -> bool:
        return self.start <= index and (self.stop is None or index < self.stop)


@dataclass(frozen=True)
class ContainsCount:
    """Bounds how many of the items from `start` on meet the requirement."""

    start: int
    requirement: Requirement
    minimum: int
    maximum: int | None


@dataclass(frozen=True)
class UniqueItems:
    subschema: Subschema


@dataclass(frozen=True)
class IsQuote:
    """The string is a span of the source."""

    subschema: Subschema


@dataclass(frozen=True)
class AppliedSubschema:
    """Records that the instance is valid against this subschema, and adds no constraint itself.

    Later steps read from it which keys were declared, in what order, and what counts as evaluated.
    """

    subschema: Subschema
    path: EvaluationPath


Predicate = (
    InEnum
    | ScalarAssertion
    | SizeRange
    | HasProperty
    | PropertyValue
    | PropertyGroup
    | PropertyNames
    | ItemRange
    | ContainsCount
    | UniqueItems
    | IsQuote
    | AppliedSubschema
)


def lacks_property(key: str, subschema: Subschema) -> PropertyValue:
    """The predicate that an object does not have this key: its value would have to fit the schema `false`."""
    return PropertyValue(key, Requirement(subschema.document.root.synthetic(False), Polarity.VALID))


def _pattern_matches(pattern: str, string: str, subschema: Subschema) -> bool:
    try:
        return patterns.searches(pattern, string)
    except (patterns.InvalidPatternError, patterns.UnsupportedPatternError) as error:
        raise pattern_error(pattern, subschema, error) from None


def pattern_error(pattern: str, subschema: Subschema, error: ValueError) -> UnenforceableError:
    """Attributes an invalid or unsupported pattern to the keyword of the subschema that holds it."""
    keyword = "pattern" if subschema.contents.get("pattern") == pattern else "patternProperties"
    is_invalid = isinstance(error, patterns.InvalidPatternError)
    return UnenforceableError(subschema, keyword, f"it cannot be read: {error}" if is_invalid else f"it has {error}")
