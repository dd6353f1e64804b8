"""Turns facets into shapes. Narrowing for generation's sake happens here, after the logic, where it cannot widen."""

import json
from collections.abc import Iterable, Iterator
from itertools import product

from surefoot.structured.constraint import JsonStyle
from surefoot.structured.json_schema.document import Place, UnenforceableError
from surefoot.structured.json_schema.normal_form import Logic, opposite
from surefoot.structured.json_schema.predicates import (
    ASSERTIONS,
    KEYWORDS_OF,
    Applied,
    Claim,
    Claims,
    Facet,
    Items,
    Members,
    Mode,
    Names,
    Present,
    Quota,
    Test,
    Unique,
    pattern_error,
)
from surefoot.structured.json_schema.scalars import number_shapes, string_regex
from surefoot.structured.json_schema.shapes import ArrayShape, Entry, Item, ObjectShape, Scalar, Shape, Shapes
from surefoot.structured.notes import SchemaNote
from surefoot.structured.regex import formats, patterns
from surefoot.structured.regex.json_text import is_tractable, quoted
from surefoot.structured.regex.regex import ANYTHING, NOTHING, Regex, both, either, negation, text

_MOST_QUOTAS = 4
_MOST_KEY_GROUPS = 128
_TYPED = set[str]().union(*KEYWORDS_OF.values()) - {"format"}
_DRAFT_3 = {"divisibleBy", "extends", "disallow"}
_BY_PLAIN_NAME = {keyword.lower(): keyword for keyword in ASSERTIONS if keyword.lower() != keyword}


class Shaper:
    def __init__(self, root: Place, style: JsonStyle) -> None:
        schema = root.schema
        self._style = style
        self._logic = Logic()
        # Equal strings must be equal texts wherever the guard compares them.
        self._one_spelling = style.any_key_order or not schema.mentions.isdisjoint(
            ("uniqueItems", "minProperties", "maxProperties")
        )
        self._numbers: dict[Claims, int] = {}
        self._claims: list[Claims] = []
        self.notes: dict[SchemaNote, None] = {}
        self.tests_behind: dict[Regex, Test] = {}
        """A pattern or format that each string's spelling comes from."""
        self.shapes = Shapes([])
        self._value([Claim(root, Mode.ENFORCED)])
        for claims in self._claims:  # grows as it goes
            self.shapes.of_value.append(self._shapes(claims))

    def places_of(self, value: int) -> list[Place]:
        return [atom.place for facet in self._logic.facets(self._claims[value])[0] for atom in facet.of(Applied)]

    def claims_of(self, value: int) -> Claims:
        return self._claims[value]

    def _value(self, claims: Iterable[Claim]) -> int:
        simple = self._logic.simplified(claims)
        if simple not in self._numbers:
            self._numbers[simple] = len(self._claims)
            self._claims.append(simple)
        return self._numbers[simple]

    def _narrow(self, place: Place, keyword: str, reason: str) -> None:
        self.notes[SchemaNote("narrowed", keyword, place.pointer, reason)] = None

    def _facets(self, claims: Claims) -> list[Facet]:
        facets, losses = self._logic.facets(claims)
        self.notes.update(dict.fromkeys(losses))
        for place in dict.fromkeys(atom.place for facet in facets for atom in facet.of(Applied)):
            self.notes.update(dict.fromkeys(_annotations(place)))
        return facets

    def _shapes(self, claims: Claims) -> list[Shape]:
        facets = self._facets(claims)
        if self._style.declared_only:
            facets = self._meant(facets)
        shapes: list[Shape] = [shape for facet in facets if facet.kind == "object" for shape in self._objects(facet)]
        shapes += [self._array(facet) for facet in facets if facet.kind == "array"]
        if (strings := self._strings(facets)) is not NOTHING:
            shapes.append(Scalar(spelling := quoted(strings, self._one_spelling)))
            tests = (test for facet in facets if facet.kind == "string" for test in facet.of(Test))
            self.tests_behind.update((spelling, test) for test in tests)
        bare = [Scalar(text(json.dumps(value))) for facet in facets for value in _words(facet)]
        for facet in facets:
            if facet.kind == "number":
                bare += number_shapes(facet, self._style.max_digits, self._narrow)
        if plain := [scalar.spelling for scalar in bare if scalar.multiples is None]:
            shapes.append(Scalar(either(*plain)))
        return shapes + [scalar for scalar in bare if scalar.multiples]

    def _meant(self, facets: list[Facet]) -> list[Facet]:
        """Without the types and keys that a schema allows only by saying nothing against them."""

        def says(facet: Facet, keywords: Iterable[str]) -> bool:
            return any(keyword in atom.place.value for atom in facet.of(Applied) for keyword in keywords)

        untyped = [facet for facet in facets if not says(facet, ("type", "enum", "const")) and says(facet, _TYPED)]
        if unmeant := [facet for facet in untyped if not says(facet, KEYWORDS_OF[facet.kind])]:
            self._narrow(unmeant[0].of(Applied)[0].place, "type", "it is missing, so the other keywords decide it")
            facets = [facet for facet in facets if facet not in unmeant]
        strays = [facet for facet in facets if facet.kind == "object" and self._has_stray_key(facet)]
        return [facet for facet in facets if facet not in strays] or facets

    def _has_stray_key(self, facet: Facet) -> bool:
        wanted = {*_declared(facet), *(present.key for present in facet.of(Present) if present.asked)}
        return self._closes(facet) and any(present.key not in wanted for present in facet.of(Present))

    def _closes(self, facet: Facet) -> bool:
        schemas = [atom.place.value for atom in facet.of(Applied)]
        speaks = any("additionalProperties" in schema or "unevaluatedProperties" in schema for schema in schemas)
        return self._style.declared_only and not speaks and len(_declared(facet)) >= max(1, facet.size.least)

    def _strings(self, facets: Iterable[Facet]) -> Regex:
        return either(*(string_regex(facet, self._narrow) for facet in facets if facet.kind == "string"))

    def _objects(self, facet: Facet) -> list[ObjectShape]:
        """Where several lists of properties meet, the schema does not say which comes first. Taken at its word, it
        gets both usual orders: as they are read, and the outermost first."""
        orders = [_declared(facet)]
        if len(facet.of(Applied)) > 1 and not (self._style.declared_only or self._style.any_key_order):
            orders.append(_declared(facet, outermost_first=True))
        return [self._object(facet, dict.fromkeys(order)) for order in dict.fromkeys(map(tuple, orders))]

    def _object(self, facet: Facet, declared: dict[str, None]) -> ObjectShape:
        names = both(*(self._strings(self._facets(self._logic.simplified([atom.claim]))) for atom in facet.of(Names)))
        required = {present.key for present in facet.of(Present)}
        keys = list(dict.fromkeys([*declared, *(present.key for present in facet.of(Present)), *facet.named_keys]))
        closes, claims = self._closes(facet), facet.claims_on_keys(keys)
        named = [
            Entry(quoted(text(key), True) if names.matches(key) else NOTHING, self._value(claims[key]), key in required)
            for key in keys
            if key in required or key in declared or not closes
        ]
        others = []
        for group, matched in self._key_groups(facet):
            rules = [rule for rule in facet.of(Members) if matched.isdisjoint(rule.patterns) != rule.inside]
            if closes and not matched:
                place = next(atom.place for atom in facet.of(Applied) if atom.place.value.get("properties"))
                self._narrow(place, "additionalProperties", "it is missing, so only declared keys are generated")
            elif any(rule.claim.place.value is False for rule in rules):
                continue
            elif not is_tractable(group):
                place = next(rule.place for rule in facet.of(Members) if rule.patterns)
                self._narrow(place, "patternProperties", "keys that must not match a complex pattern are left out")
            else:
                unnamed = both(group, names, negation(either(*map(text, keys))))
                others.append(Entry(quoted(unnamed, self._one_spelling), self._value(rule.claim for rule in rules)))
        ordered = not (self._style.any_key_order and named and len(named) + len(others) > 1)
        return ObjectShape(
            tuple(named),
            tuple(others),
            facet.size.least,
            facet.size.most,
            ordered,
            ordered and self._style.declared_only,
        )

    def _key_groups(self, facet: Facet) -> list[tuple[Regex, frozenset[str]]]:
        """All keys, split by which patterns they match."""
        groups: list[tuple[Regex, frozenset[str]]] = [(ANYTHING, frozenset())]
        owners = {pattern: rule.place for rule in reversed(facet.of(Members)) for pattern in rule.patterns}
        for pattern, place in owners.items():
            try:
                narrow, wide = patterns.containing(pattern), patterns.containing(pattern, wide=True)
            except (patterns.BrokenPatternError, patterns.UnsupportedPatternError) as error:
                raise pattern_error(pattern, place, error) from None
            split = []
            for group, matched in groups:
                if both(group, wide).surely_matches_nothing:
                    split.append((group, matched))
                else:
                    split += [(both(group, narrow), matched | {pattern}), (both(group, negation(wide)), matched)]
            groups = [(group, matched) for group, matched in split if group.shortest is not None]
            if len(groups) > _MOST_KEY_GROUPS:
                self._narrow(place, "patternProperties", "a key matches few of its patterns at once")
                groups = sorted(groups, key=lambda pair: len(pair[1]))[:_MOST_KEY_GROUPS]
        return groups

    def _array(self, facet: Facet) -> ArrayShape:
        never = [Items(q.start, None, opposite(q.claim)) for q in facet.of(Quota) if q.most == 0 and not q.least]
        quotas = [q for q in dict.fromkeys(facet.of(Quota)) if q.least or q.most]
        if len(quotas) > _MOST_QUOTAS:
            place = next((a.place for a in facet.of(Applied) if "contains" in a.place.value), quotas[0].claim.place)
            raise UnenforceableError(place, "contains", f"more than {_MOST_QUOTAS} counts apply to one array")
        facet = facet.plus(never)
        last = max([0, *(rule.stop or rule.start for rule in facet.of(Items)), *(quota.start for quota in quotas)])
        slots = tuple(tuple(self._items(facet, quotas, index)) for index in range(last + 1))
        least, most = facet.size.least, facet.size.most
        unique = bool(facet.of(Unique)) and (most is None or most > 1)
        return ArrayShape(slots, least, most, tuple((quota.least, quota.most) for quota in quotas), unique)

    def _items(self, facet: Facet, quotas: list[Quota], index: int) -> Iterator[Item]:
        """An item that is not counted need not fail the quota's claim, unless the quota has a most."""
        for hits in product(*((0, 1) if quota.start <= index else (0,) for quota in quotas)):
            claims = facet.claims_on_item(index)
            for quota, hit in zip(quotas, hits, strict=True):
                if hit or (quota.most is not None and quota.start <= index):
                    claims.append(quota.claim if hit else opposite(quota.claim))
            yield Item(self._value(claims), hits)


def _words(facet: Facet) -> list[bool | None]:
    return (facet.listed_values() or []) if facet.kind in ("boolean", "null") else []


def _declared(facet: Facet, outermost_first: bool = False) -> dict[str, None]:
    """The keys under `properties`, in the order that a reader of the schema meets them."""

    def rank(atom: Applied) -> tuple[float, ...]:
        return len(atom.trail) * outermost_first, *atom.trail, list(atom.place.value).index("properties")

    lists = sorted(
        (atom for atom in facet.of(Applied) if isinstance(atom.place.value.get("properties"), dict)), key=rank
    )
    return dict.fromkeys(key for atom in lists for key in atom.place.value["properties"])


def _annotations(place: Place) -> Iterator[SchemaNote]:
    for keyword, argument in place.value.items():
        meant = _BY_PLAIN_NAME.get(keyword.lower().replace("_", ""), keyword)
        if keyword == "format" and str(argument) not in formats.STANDARD:
            yield SchemaNote("annotation", keyword, place.pointer, f"{argument!r} is not a standard format")
        elif meant != keyword:
            yield SchemaNote("annotation", keyword, place.pointer, f"it is not a keyword; did you mean {meant!r}?")
        elif keyword in _DRAFT_3:
            yield SchemaNote("annotation", keyword, place.pointer, "it has been no keyword since draft 3")
