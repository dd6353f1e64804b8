"""Single facts about a value of one kind, and those that a schema's keywords state outright.

Atoms are exact: nothing is narrowed until they become shapes. That is what lets a contradiction among them prove that
two schemas have no value in common.
"""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeVar

from surefoot.errors import GrammarError
from surefoot.structured.json_schema.document import Place, UnenforceableError
from surefoot.structured.regex import formats, patterns
from surefoot.structured.regex.numbers import is_multiple

Kind = Literal["object", "array", "string", "number", "boolean", "null"]
KINDS: tuple[Kind, ...] = ("object", "array", "string", "number", "boolean", "null")
CONTAINERS = ("object", "array")

BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
KEYWORDS_OF: dict[Kind, set[str]] = {
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", *DEPENDENCIES),
    },
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        "contains",
    },
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {*BOUNDS, "multipleOf"},
    "boolean": set(),
    "null": set(),
}
GENERAL = {"type", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", *REFERENCES}
ASSERTIONS = GENERAL.union(*KEYWORDS_OF.values())


class Mode(Enum):
    HOLDS = auto()
    FAILS = auto()
    ENFORCED = auto()
    """It holds, and so do keywords that only another draft has, such as `const` in draft 4: the author meant them."""


class Claim(NamedTuple):
    place: Place
    mode: Mode


Claims = tuple[Claim, ...]
Trail = tuple[float, ...]
"""How a subschema was reached: the index of each keyword and branch on the way, so trails sort in reading order."""


@dataclass(frozen=True)
class Listed:
    """The scalar is among these values, or with `holds` false is not."""

    values: tuple[Any, ...]
    holds: bool = True


@dataclass(frozen=True)
class Test:
    """A bound, `multipleOf`, `integer`, `pattern` or `format` holds or fails."""

    keyword: str
    argument: Any
    holds: bool
    place: Place


@dataclass(frozen=True)
class Size:
    least: int
    most: int | None


@dataclass(frozen=True)
class Present:
    key: str
    asked: bool = True  # false if the key is there only so that some other schema fails


@dataclass(frozen=True)
class Member:
    """About the key's value, if it is there."""

    key: str
    claim: Claim


@dataclass(frozen=True)
class Members:
    """About the values of keys that are among `keys` or match a pattern, or with `inside` false, of all others."""

    keys: frozenset[str]
    patterns: tuple[str, ...]
    inside: bool
    claim: Claim
    place: Place

    def covers(self, key: str) -> bool:
        return (key in self.keys or any(search(pattern, key, self.place) for pattern in self.patterns)) == self.inside


@dataclass(frozen=True)
class Names:
    claim: Claim


@dataclass(frozen=True)
class Items:
    start: int
    stop: int | None
    claim: Claim


@dataclass(frozen=True)
class Quota:
    """How many of the items from `start` on meet a claim."""

    start: int
    claim: Claim
    least: int
    most: int | None


@dataclass(frozen=True)
class Unique:
    place: Place


@dataclass(frozen=True)
class Applied:
    """This subschema holds. It says which keys were declared, in what order, and what counts as evaluated."""

    place: Place
    trail: Trail


Atom = Listed | Test | Size | Present | Member | Members | Names | Items | Quota | Unique | Applied
A = TypeVar("A", bound=Atom)


class Facet:
    """One way for a value of one kind to fit: atoms that all hold."""

    def __init__(self, kind: Kind, atoms: dict[type, tuple[Any, ...]] | None = None) -> None:
        self.kind = kind
        self._atoms = atoms or {}

    def of(self, sort: type[A]) -> tuple[A, ...]:
        return self._atoms.get(sort, ())

    def plus(self, atoms: Iterable[Atom]) -> "Facet":
        fresh: dict[type, list[Atom]] = {}
        for atom in atoms:
            fresh.setdefault(type(atom), []).append(atom)
        return Facet(self.kind, {**self._atoms, **{sort: (*self.of(sort), *more) for sort, more in fresh.items()}})

    def added_to(self, base: "Facet") -> frozenset[Atom]:
        """What this one says beyond the facet that it grew from."""
        added = (atoms[len(base.of(sort)) :] for sort, atoms in self._atoms.items() if sort is not Applied)
        return frozenset().union(*added)

    @property
    def size(self) -> Size:
        limits = [size.most for size in self.of(Size) if size.most is not None]
        return Size(max((size.least for size in self.of(Size)), default=0), min(limits, default=None))

    @property
    def named_keys(self) -> list[str]:
        return list(dict.fromkeys([*(atom.key for atom in self.of(Member)), *(atom.key for atom in self.of(Present))]))

    def claims_on_keys(self, keys: Iterable[str]) -> dict[str, list[Claim]]:
        claims = {key: [rule.claim for rule in self.of(Members) if rule.covers(key)] for key in keys}
        for member in reversed(self.of(Member)):
            claims.get(member.key, []).insert(0, member.claim)
        return claims

    def claims_on_item(self, index: int) -> list[Claim]:
        return [rule.claim for rule in self.of(Items) if rule.start <= index < (rule.stop or index + 1)]

    def listed_values(self) -> list[Any] | None:
        """The scalar's possible values, if a list limits them. Formats are left for the caller to check."""
        lists = [listed.values for listed in self.of(Listed) if listed.holds]
        if not lists and self.kind not in ("boolean", "null"):
            return None
        values: list[Any] = list(lists[0]) if lists else [True, False] if self.kind == "boolean" else [None]
        for listed in self.of(Listed):
            among = set(listed.values)
            values = [value for value in values if (value in among) == listed.holds]
        if self.of(Size):
            least, most = self.size.least, self.size.most
            values = [value for value in values if least <= len(value) and (most is None or len(value) <= most)]
        for test in self.of(Test):
            values = [value for value in values if _passes(test, value) in (test.holds, None)]
        return values


def _passes(test: Test, value: Any) -> bool | None:
    if test.keyword in BOUNDS:
        return bool(BOUNDS[test.keyword](value, test.argument))
    if test.keyword == "pattern":
        return search(test.argument, value, test.place)
    if test.keyword == "multipleOf":
        return is_multiple(value, test.argument)
    return value % 1 == 0 if test.keyword == "integer" else None


def search(pattern: str, string: str, place: Place) -> bool:
    try:
        return patterns.compiled(pattern).search(string) is not None
    except patterns.BrokenPatternError as error:
        raise pattern_error(pattern, place, error) from None


def pattern_error(pattern: str, place: Place, error: ValueError) -> GrammarError:
    keyword = "pattern" if place.value.get("pattern") == pattern else "patternProperties"
    is_broken = isinstance(error, patterns.BrokenPatternError)
    return UnenforceableError(place, keyword, f"it cannot be read: {error}" if is_broken else f"it has {error}")


def kind_of(value: Any) -> Kind:
    kinds: dict[type, Kind] = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    return kinds.get(type(value), "number")


def type_names(schema: dict[str, Any]) -> list[str]:
    return [schema["type"]] if isinstance(schema["type"], str) else list(schema["type"])


def kinds_of(schema: dict[str, Any]) -> list[Kind]:
    names = [name.replace("integer", "number") for name in type_names(schema)]
    return [kind for kind in KINDS if kind in names]


def values_of(place: Place, keyword: str, kind: Kind) -> tuple[Any, ...]:
    """Those of `enum` or `const` that are of one kind."""
    values = place.value[keyword] if keyword == "enum" else [place.value[keyword]]
    return tuple(value for value in values if kind_of(value) == kind)


def spelt_out(place: Place, value: Any) -> Place:
    """A schema for exactly one array or object."""
    if isinstance(value, list):
        items = {"prefixItems" if place.knows("prefixItems") else "items": [{"enum": [v]} for v in value]}
        return place.derived({**(items if value else {}), "minItems": len(value), "maxItems": len(value)})
    properties = {key: {"enum": [inner]} for key, inner in value.items()}
    return place.derived({"properties": properties, "required": list(value), "additionalProperties": False})


def stated_by(place: Place, keyword: str, mode: Mode, kind: Kind) -> Iterator[Atom]:
    """What a keyword says of a value of this kind, unless it offers a choice."""
    schema, argument = place.value, place.value[keyword]

    def about(*steps: str | int) -> Claim:
        return Claim(place.child(*steps), mode)

    match keyword:
        case "type" if kind == "number" and "number" not in type_names(schema):
            yield Test("integer", None, True, place)
        case "enum" | "const" if kind not in CONTAINERS:
            yield Listed(values_of(place, keyword, kind))
        case "minimum" | "maximum":
            exclusive = f"exclusive{keyword.title()}"
            yield Test(exclusive if schema.get(exclusive) is True else keyword, argument, True, place)  # draft 4
        case "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" | "pattern" if not isinstance(argument, bool):
            yield Test(keyword, argument, True, place)
        case "format" if argument in formats.STANDARD:
            yield Test(keyword, argument, True, place)
        case "minLength" | "minItems" | "minProperties":
            yield Size(int(argument), None)
        case "maxLength" | "maxItems" | "maxProperties":
            yield Size(0, int(argument))
        case "required":
            yield from map(Present, argument)
        case "properties":
            yield from (Member(key, about(keyword, key)) for key in argument)
        case "patternProperties":
            yield from (Members(frozenset(), (key,), True, about(keyword, key), place) for key in argument)
        case "additionalProperties":
            keys, matching = frozenset(schema.get("properties", ())), tuple(schema.get("patternProperties", ()))
            yield Members(keys, matching, False, about(keyword), place)
        case "propertyNames":
            yield Names(about(keyword))
        case "items" | "prefixItems" if isinstance(argument, list):
            yield from (Items(at, at + 1, about(keyword, at)) for at in range(len(argument)))
        case "items":
            yield Items(len(schema.get("prefixItems", ())) if place.knows("prefixItems") else 0, None, about(keyword))
        case "additionalItems" if isinstance(schema.get("items"), list):
            yield Items(len(schema["items"]), None, about(keyword))
        case "contains":
            least, most = schema.get("minContains", 1), schema.get("maxContains")
            if not place.knows("minContains"):
                is_enforced = mode is Mode.ENFORCED and isinstance(least, int) and isinstance(most, int | None)
                least, most = (max(1, least), most) if is_enforced else (1, None)
            yield Quota(0, about(keyword), int(least), None if most is None else int(most))
        case "uniqueItems" if argument:
            yield Unique(place)
