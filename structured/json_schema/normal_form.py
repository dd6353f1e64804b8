"""Resolves references, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies into a list of facets.

It is a tableau: take the facts that hold outright, then split on each choice, dropping a branch as soon as it
contradicts itself. What is claimed of a member or an item is not opened until that value's turn comes, which is how
recursive schemas end. Where a branch has to be left out, the loss is recorded, and an empty list then proves nothing.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, count
from typing import NamedTuple

from surefoot.structured.json_schema.document import Place, is_well_formed
from surefoot.structured.json_schema.predicates import (
    ASSERTIONS,
    BOUNDS,
    CONTAINERS,
    DEPENDENCIES,
    GENERAL,
    KEYWORDS_OF,
    KINDS,
    REFERENCES,
    Applied,
    Atom,
    Claim,
    Claims,
    Facet,
    Items,
    Kind,
    Listed,
    Member,
    Members,
    Mode,
    Names,
    Present,
    Quota,
    Size,
    Test,
    Trail,
    kinds_of,
    spelt_out,
    stated_by,
    values_of,
)
from surefoot.structured.notes import SchemaNote

_MOST_FACETS = 1024
_MOST_WAYS_TO_FAIL = 32
_MOST_BRANCHES_COMBINED = 4
_TYPE_AND_PROSE = {"type", "title", "description", "default", "examples"}
_CHOICES = {"enum", "const", "anyOf", "oneOf", "if", *DEPENDENCIES}
_OPPOSITE_BOUND = dict(zip(BOUNDS, reversed(BOUNDS), strict=True))


class _Goal(NamedTuple):
    place: Place
    mode: Mode
    trail: Trail

    def then(self, place: Place, keyword: str, branch: int = 0) -> "_Goal":
        apart = () if self.place.knows(keyword) else (math.inf,)  # another draft's keyword evaluates nothing
        return _Goal(place, self.mode, (*apart, *self.trail, list(self.place.value).index(keyword), branch))

    def failing(self) -> "_Goal":
        return self._replace(mode=Mode.FAILS)


def opposite(claim: Claim) -> Claim:
    return Claim(claim.place, Mode.HOLDS if claim.mode is Mode.FAILS else Mode.FAILS)


def _absent(key: str, place: Place) -> Member:
    return Member(key, Claim(place.schema.root.derived(False), Mode.HOLDS))


class Logic:
    def __init__(self) -> None:
        self._facets: dict[Claims, tuple[list[Facet], list[SchemaNote]] | None] = {}  # None while being worked out
        self._keywords: dict[tuple[Place, bool], list[str]] = {}
        self._losses: list[SchemaNote] = []
        self._asides = count()

    def simplified(self, claims: Iterable[Claim]) -> Claims:
        """Without bare references and claims that say nothing, so that equal values are worked out once."""
        kept = []
        for place, mode in claims:
            place = self._last_reference(place, mode)
            if isinstance(place.value, dict) and "type" in place.value and place.value.keys() <= _TYPE_AND_PROSE:
                place = place.schema.root.derived({"type": place.value["type"]})
            if mode is Mode.FAILS or place.value is False or self.keywords(place, mode):
                kept.append(Claim(place, mode))
        return tuple(dict.fromkeys(kept))

    def _last_reference(self, place: Place, mode: Mode) -> Place:
        return self._last_reference(place.target("$ref"), mode) if self.keywords(place, mode) == ["$ref"] else place

    def facets(self, claims: Claims) -> tuple[list[Facet], list[SchemaNote]]:
        """The ways for all of the claims to hold, and what was left out."""
        if (known := self._facets.get(claims)) is None:
            self._facets[claims] = None
            outer, self._losses = self._losses, []
            goals = [_Goal(*claim, (at,)) for at, claim in enumerate(claims)]
            facets = [facet for kind in self._kinds(claims) for facet in self._apply(Facet(kind), goals)]
            known = self._facets[claims] = facets, self._losses
            self._losses = outer
        return known

    def _kinds(self, claims: Claims) -> Sequence[Kind]:
        """Those worth trying. Most values state one type outright."""
        for place, mode in claims:
            if mode is not Mode.FAILS and "type" in self.keywords(place, mode):
                return kinds_of(place.value)
        return KINDS

    def is_impossible(self, claims: Iterable[Claim]) -> bool:
        """True only if that is proved."""
        simple = self.simplified(claims)
        return not (simple in self._facets and self._facets[simple] is None) and not any(self.facets(simple))

    def keywords(self, place: Place, mode: Mode) -> list[str]:
        key = place, mode is Mode.ENFORCED
        if key not in self._keywords:
            schema = place.value if isinstance(place.value, dict) else {}
            hides_siblings = "$ref" in schema and "draft" in place.draft
            self._keywords[key] = [
                keyword
                for keyword in schema
                if keyword in ASSERTIONS
                and (
                    (keyword == "$ref" or (place.knows(keyword) and not hides_siblings))
                    or (mode is Mode.ENFORCED and is_well_formed(_with_partners(schema, keyword)))
                )
            ]
        return self._keywords[key]

    def _relevant(self, place: Place, mode: Mode, kind: Kind) -> list[str]:
        return [keyword for keyword in self.keywords(place, mode) if keyword in GENERAL or keyword in KEYWORDS_OF[kind]]

    def _lose(self, place: Place, keyword: str, reason: str) -> None:
        self._losses.append(SchemaNote("narrowed", keyword, place.pointer, reason))

    def _gather(self, goal: _Goal, kind: Kind, into: list[_Goal]) -> bool:
        """Adds a goal and those that follow from it with no choice. False if one rules this kind out."""
        into.append(goal)
        place = goal.place
        if goal.mode is Mode.FAILS or isinstance(place.value, bool):
            return goal.mode is Mode.FAILS or place.value is True
        keywords = self.keywords(place, goal.mode)
        if "type" in keywords and kind not in kinds_of(place.value):
            return False
        for keyword in keywords:
            inner = [place.target(keyword)] if keyword in REFERENCES else []
            for at, part in enumerate(place.children(keyword) if keyword == "allOf" else inner):
                if not self._gather(goal.then(part, keyword, at), kind, into):
                    return False
            if keyword == "not":
                into.append(goal.then(place.child("not"), keyword).failing())
        return True

    def _apply(self, facet: Facet, goals: Sequence[_Goal]) -> list[Facet]:
        kind = facet.kind
        gathered: list[_Goal] = []
        if not all(self._gather(goal, kind, gathered) for goal in goals):
            return []
        holding = [goal for goal in gathered if goal.mode is not Mode.FAILS and goal.place.value is not True]
        steps = [(goal, keyword) for goal in holding for keyword in self._relevant(goal.place, goal.mode, kind)]
        atoms = [atom for goal, keyword in steps for atom in stated_by(goal.place, keyword, goal.mode, kind)]
        facets = self._with(facet, *atoms, *(Applied(goal.place, goal.trail) for goal in holding))

        for goal, keyword in (step for step in steps if step[1] in _CHOICES):
            for key in goal.place.value[keyword] if keyword in DEPENDENCIES else [""]:
                most = max(_MOST_FACETS, len(goal.place.value[keyword]) if keyword in ("anyOf", "oneOf") else 0)
                facets = [new for old in facets for new in self._choices(old, goal, keyword, key)]
                if len(facets) > most:
                    self._lose(goal.place, keyword, f"only the first {most} combinations of choices are generated")
                    del facets[most:]
        if failing := [goal.place for goal in gathered if goal.mode is Mode.FAILS]:
            facets = [new for old in facets for new in self._without(old, failing)]
        for goal, keyword in steps:
            if keyword.startswith("unevaluated"):
                facets = [new for old in facets for new in self._with(old, *self._unevaluated(old, goal, keyword))]
        return facets

    def _with(self, facet: Facet, *atoms: Atom) -> list[Facet]:
        grown = facet.plus(atoms)
        return [] if self._contradicts_itself(grown) else [grown]

    def _contradicts_itself(self, facet: Facet) -> bool:
        size, required = facet.size, {present.key for present in facet.of(Present)}
        if size.most is not None and size.most < max(size.least, len(required)):
            return True
        if facet.kind == "object":
            return any(map(self.is_impossible, facet.claims_on_keys(sorted(required)).values()))
        if facet.kind == "array":
            firsts = sorted({rule.start for rule in facet.of(Items) if rule.start < size.least})
            return any(self.is_impossible(facet.claims_on_item(index)) for index in firsts)
        return facet.listed_values() == []

    def _choices(self, facet: Facet, goal: _Goal, keyword: str, key: str) -> list[Facet]:
        """`key` picks one of the dependencies."""
        place = goal.place
        if keyword in ("enum", "const") and facet.kind in CONTAINERS:
            options = [[goal.then(spelt_out(place, value), keyword)] for value in values_of(place, keyword, facet.kind)]
        elif keyword in ("anyOf", "oneOf"):
            options = _branches(goal, keyword)
        elif keyword == "if":
            options = _outcomes(goal)
        elif keyword in DEPENDENCIES:
            needs = goal.then(_dependent(place, keyword, key), keyword, list(place.value[keyword]).index(key))
            present = (new for old in self._with(facet, Present(key, False)) for new in self._apply(old, [needs]))
            return [*self._with(facet, _absent(key, place)), *present]
        else:
            return [facet]
        return [new for option in options for new in self._apply(facet, option)]

    def _unevaluated(self, facet: Facet, goal: _Goal, keyword: str) -> Iterator[Atom]:
        if len(goal.trail) > 1 or facet.of(Applied)[1:]:
            self._lose(goal.place, keyword, "it is applied to all that the branch taken has not declared")
        inner = [atom for atom in facet.of(Applied) if atom.trail[: len(goal.trail)] == goal.trail]
        inner = [atom for atom in inner if not atom.place.is_derived]  # a constant evaluates nothing
        schemas = [atom.place.value for atom in inner]
        claim = Claim(goal.place.child(keyword), goal.mode)
        if any(keyword in atom.place.value for atom in inner if atom.trail != goal.trail):
            return
        if facet.kind == "object" and not any("additionalProperties" in schema for schema in schemas):
            keys = frozenset(key for schema in schemas for key in schema.get("properties", ()))
            matching = tuple(key for schema in schemas for key in schema.get("patternProperties", ()))
            yield Members(keys, matching, False, claim, goal.place)
        if facet.kind == "array":
            rules = [rule for atom in inner for rule in self._item_rules(atom.place)]
            if all(rule.stop for rule in rules):
                yield Items(max((rule.stop or 0 for rule in rules), default=0), None, claim)
            if any("contains" in schema for schema in schemas):
                self._lose(goal.place, keyword, "it is applied to items that match 'contains' too")

    def _item_rules(self, place: Place) -> list[Items]:
        keywords = self._relevant(place, Mode.HOLDS, "array")
        atoms = (atom for keyword in keywords for atom in stated_by(place, keyword, Mode.HOLDS, "array"))
        return [atom for atom in atoms if isinstance(atom, Items)]

    def _aside(self, place: Place) -> _Goal:
        """A goal that holds only so that another fails. Its trail is apart, as it evaluates nothing."""
        return _Goal(place, Mode.HOLDS, (math.inf, next(self._asides)))

    def _excludes(self, facet: Facet, place: Place) -> bool:
        outer, self._losses = self._losses, []
        is_proved = not self._apply(facet, [self._aside(place)]) and not self._losses
        self._losses = outer
        return is_proved

    def _without(self, base: Facet, places: Sequence[Place]) -> list[Facet]:
        """The ways for all of `places` to fail."""
        facets = [base]
        for place in places:
            ways = [way for facet in facets for way in self._ways_to_fail(facet, place)]
            if ways != facets:
                # A way that asks for all that another does, and more, adds no value.
                needed: list[tuple[frozenset[Atom], Facet]] = []
                for added, way in sorted(((way.added_to(base), way) for way in ways), key=lambda pair: len(pair[0])):
                    if not any(other <= added for other, _ in needed):
                        needed.append((added, way))
                if len(needed) > _MOST_WAYS_TO_FAIL:
                    self._lose(place, "not", "only the simplest ways for a value to differ from it are generated")
                facets = [way for _, way in needed[:_MOST_WAYS_TO_FAIL]]
        return facets

    def _ways_to_fail(self, facet: Facet, place: Place) -> list[Facet]:
        if self._excludes(facet, place):
            return [facet]
        keywords = self._relevant(place, Mode.FAILS, facet.kind)
        return [way for keyword in keywords for way in self._ways_to_break(facet, place, keyword)]

    def _ways_to_break(self, facet: Facet, place: Place, keyword: str) -> Iterator[Facet]:
        if keyword in REFERENCES or keyword == "allOf":
            for part in place.children(keyword) if keyword == "allOf" else [place.target(keyword)]:
                yield from self._ways_to_fail(facet, part)
        elif keyword in ("anyOf", "oneOf"):
            yield from self._without(facet, place.children(keyword))
            for pair in combinations(place.children(keyword) if keyword == "oneOf" else (), 2):
                yield from self._apply(facet, list(map(self._aside, pair)))
        elif keyword == "not":
            yield from self._apply(facet, [self._aside(place.child("not"))])
        elif keyword == "if":
            condition = self._aside(place.child("if"))
            for outcome, goal in (("then", condition), ("else", condition.failing())):
                if outcome in place.value:
                    yield from self._apply(facet, [goal, self._aside(place.child(outcome)).failing()])
        elif keyword in DEPENDENCIES:
            for key in place.value[keyword]:
                for present in self._with(facet, Present(key, False)):
                    yield from self._ways_to_fail(present, _dependent(place, keyword, key))
        elif keyword in ("enum", "const") and facet.kind in CONTAINERS:
            yield from self._without(facet, [spelt_out(place, v) for v in values_of(place, keyword, facet.kind)])
        elif keyword.startswith("unevaluated"):
            self._lose(place, keyword, "a value that must not fit here differs in some other way")
        else:
            for atom in stated_by(place, keyword, Mode.HOLDS, facet.kind):
                for atoms in self._denials(facet, atom, place, keyword):
                    yield from self._with(facet, *atoms)

    def _denials(self, facet: Facet, atom: Atom, place: Place, keyword: str) -> Iterator[Sequence[Atom]]:
        """The ways for one atom to be false."""
        match atom:
            case Listed(values):
                yield [Listed(values, holds=False)]
            case Test(name, argument) if name in BOUNDS:
                yield [Test(_OPPOSITE_BOUND[name], argument, True, place)]
            case Test(name, argument):
                yield [Test(name, argument, False, place)]
            case Size(least, most):
                yield [Size(0, least - 1) if most is None else Size(most + 1, None)]
            case Present(key):
                yield [_absent(key, place)]
            case Member(key, claim):
                yield [Present(key, False), Member(key, opposite(claim))]
            case Items(start, None, claim):
                yield [Quota(start, opposite(claim), 1, None)]
            case Items(start, stop, claim):
                yield [Size(start + 1, None), Items(start, stop, opposite(claim))]
            case Quota(start, claim, least, most):
                yield from [[Quota(start, claim, 0, least - 1)]] if least else []
                yield from [] if most is None else [[Quota(start, claim, most + 1, None)]]
            case Members(claim=claim) | Names(claim) if self.simplified([claim]):
                for key in facet.named_keys:
                    if isinstance(atom, Members) and atom.covers(key):
                        yield [Present(key, False), Member(key, opposite(claim))]
                    elif isinstance(atom, Names):
                        spelling = Claim(place.derived({"enum": [key]}), Mode.HOLDS)
                        yield from [[Present(key, False)]] if self.is_impossible([claim, spelling]) else []
                if isinstance(atom, Names) or all(
                    rule.patterns or rule.claim.place.value is not False for rule in facet.of(Members)
                ):
                    self._lose(place, keyword, "a value that must not fit here differs by a key that is named")
            case Members() | Names():
                pass
            case _:
                self._lose(place, keyword, "a value that must not fit here differs in some other way")


def _with_partners(schema: dict[str, object], keyword: str) -> dict[str, object]:
    return {key: schema[key] for key in (("if", "then", "else") if keyword == "if" else (keyword,)) if key in schema}


def _dependent(place: Place, keyword: str, key: str) -> Place:
    needs = place.value[keyword][key]
    return place.derived({"required": needs}) if isinstance(needs, list) else place.child(keyword, key)


def _tracks_evaluation(place: Place) -> bool:
    return not place.schema.mentions.isdisjoint(("unevaluatedProperties", "unevaluatedItems"))


def _branches(goal: _Goal, keyword: str) -> list[list[_Goal]]:
    branches = [goal.then(place, keyword, at) for at, place in enumerate(goal.place.children(keyword))]
    if keyword == "oneOf" and not _are_distinct_names(goal.place):
        return [[one, *(other.failing() for other in branches if other is not one)] for one in branches]
    if _tracks_evaluation(goal.place) and keyword == "anyOf" and len(branches) <= _MOST_BRANCHES_COMBINED:
        return [list(some) for size in range(len(branches)) for some in combinations(branches, size + 1)]
    return [[branch] for branch in branches]


def _are_distinct_names(place: Place) -> bool:
    """A `oneOf` of constants is how schemas document an enum. It can be long, and needs no proof for each pair."""
    branches = place.value["oneOf"]
    constants = [branch.get("const") for branch in branches if isinstance(branch, dict) and "$ref" not in branch]
    return place.knows("const") and len({c for c in constants if isinstance(c, str | int)}) == len(branches)


def _outcomes(goal: _Goal) -> list[list[_Goal]]:
    place = goal.place
    if not ("then" in place.value or "else" in place.value or _tracks_evaluation(place)):
        return [[]]
    condition = goal.then(place.child("if"), "if")._replace(mode=Mode.HOLDS)
    then, otherwise = ([goal.then(place.child(key), key)] if key in place.value else [] for key in ("then", "else"))
    return [[condition, *then], [condition.failing(), *otherwise]]
