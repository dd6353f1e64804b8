"""Rewrites the requirements on one instance into disjunctive normal form: a list of conjunctions of predicates.

This resolves references, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies. The method is a tableau: collect the
predicates that hold unconditionally, then split on each choice, and drop a branch as soon as it contradicts itself.

The requirements on a property or an item stay unexpanded until that value is normalized in its turn, which is why
recursive schemas terminate. Where a branch has to be left out, a note records it, and an empty list of conjunctions
then does not prove that the requirements are unsatisfiable.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, count
from typing import NamedTuple

from surefoot.structured.json_schema.conjunction import Conjunction
from surefoot.structured.json_schema.cycles import CycleCheck
from surefoot.structured.json_schema.document import Subschema
from surefoot.structured.json_schema.goals import DETACHED, Goal, branch_alternatives, conditional_alternatives
from surefoot.structured.json_schema.keywords import (
    DEPENDENCIES,
    KEYWORDS_BY_TYPE,
    KEYWORDS_FOR_ANY_TYPE,
    REFERENCES,
    UNEVALUATED,
    allowed_types,
    dependent_schema,
    enum_values,
    keywords_in_force,
    predicates_of,
    schema_for_constant,
)
from surefoot.structured.json_schema.loose_syntax import is_nullable
from surefoot.structured.json_schema.predicates import (
    CONTAINER_TYPES,
    JSON_TYPES,
    AppliedSubschema,
    ContainsCount,
    HasProperty,
    InEnum,
    ItemRange,
    JsonType,
    Polarity,
    Predicate,
    PropertyGroup,
    PropertyNames,
    PropertyValue,
    Requirement,
    Requirements,
    ScalarAssertion,
    SizeRange,
    lacks_property,
)
from surefoot.structured.notes import SchemaNote

_MAX_CONJUNCTIONS = 1024
_MAX_WAYS_TO_FAIL = 32
_TYPE_AND_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_CHOICE_KEYWORDS = {"enum", "const", "anyOf", "oneOf", "if", *DEPENDENCIES}
_NEGATED_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "exclusiveMinimum": "maximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMaximum": "minimum",
}
_NOT_NEGATED = "it cannot be negated, so a value that must fail this schema fails another keyword"


class NormalForm(NamedTuple):
    conjunctions: list[Conjunction]  # an instance that satisfies any one of them meets the requirements
    notes: list[SchemaNote]  # what was left out; if there are none, the conjunctions cover every valid instance


class Normalizer:
    """Computes and caches the normal forms for one schema document."""

    def __init__(self) -> None:
        self._normal_forms: dict[Requirements, NormalForm | None] = {}  # None while it is being computed
        self._keywords_cache: dict[tuple[Subschema, bool], list[str]] = {}
        self._notes: list[SchemaNote] = []  # of the innermost computation in progress
        self._detached_ids = count()
        self._cycles = CycleCheck()

    def simplify(self, requirements: Iterable[Requirement]) -> Requirements:
        """Follows bare references and drops vacuous requirements, so that equivalent lists share one normal form."""
        kept = []
        for subschema, polarity in requirements:
            self._cycles.check(Requirement(subschema, polarity))
            subschema = self._follow_bare_refs(subschema, polarity)
            contents = subschema.contents
            if isinstance(contents, dict) and "type" in contents and contents.keys() <= _TYPE_AND_ANNOTATIONS:
                subschema = subschema.document.root.synthetic({"type": contents["type"]})
            if polarity is Polarity.INVALID or contents is False or self._keywords(subschema, polarity):
                kept.append(Requirement(subschema, polarity))
        return tuple(dict.fromkeys(kept))

    def normalize(self, requirements: Requirements) -> NormalForm:
        """The normal form of requirements that `simplify` returned."""
        normal_form = self._normal_forms.get(requirements)
        if normal_form is None:
            self._normal_forms[requirements] = None
            outer_notes = self._notes
            self._notes = []
            goals = [Goal(*requirement, (index,)) for index, requirement in enumerate(requirements)]
            conjunctions = []
            for json_type in self._candidate_types(requirements):
                conjunctions += self._expand(Conjunction(json_type), goals)
            normal_form = self._normal_forms[requirements] = NormalForm(conjunctions, self._notes)
            self._notes = outer_notes
        return normal_form

    def _is_unsatisfiable(self, requirements: Iterable[Requirement]) -> bool:
        """True only if it is proved that no instance meets the requirements."""
        simplified = self.simplify(requirements)
        if simplified in self._normal_forms and self._normal_forms[simplified] is None:  # the schema is recursive
            return False
        conjunctions, notes = self.normalize(simplified)
        return not conjunctions and not notes

    def _follow_bare_refs(self, subschema: Subschema, polarity: Polarity) -> Subschema:
        while self._keywords(subschema, polarity) == ["$ref"] and not is_nullable(subschema.contents):
            subschema = subschema.resolve("$ref")
        return subschema

    def _candidate_types(self, requirements: Requirements) -> Sequence[JsonType]:
        """The types worth trying. Most schemas state a single type."""
        for subschema, polarity in requirements:
            if polarity is not Polarity.INVALID and "type" in self._keywords(subschema, polarity):
                types = allowed_types(subschema.contents)
                return [*types, "null"] if is_nullable(subschema.contents) and "null" not in types else types
        return JSON_TYPES

    def _keywords(self, subschema: Subschema, polarity: Polarity) -> list[str]:
        key = subschema, polarity is Polarity.VALID_AS_INTENDED
        if key not in self._keywords_cache:
            self._keywords_cache[key] = keywords_in_force(*key)
        return self._keywords_cache[key]

    def _keywords_for_type(self, subschema: Subschema, polarity: Polarity, json_type: JsonType) -> list[str]:
        if json_type == "null" and is_nullable(subschema.contents):
            return []
        return [
            keyword
            for keyword in self._keywords(subschema, polarity)
            if keyword in KEYWORDS_FOR_ANY_TYPE or keyword in KEYWORDS_BY_TYPE[json_type]
        ]

    def _note_narrowed(self, subschema: Subschema, keyword: str, reason: str) -> None:
        self._notes.append(SchemaNote("narrowed", keyword, subschema.pointer, reason))

    # Making goals hold.

    def _expand(self, base: Conjunction, goals: Sequence[Goal]) -> list[Conjunction]:
        """The ways to extend `base` so that it meets all the goals."""
        json_type = base.json_type
        collected: list[Goal] = []
        for goal in goals:
            is_possible = self._collect_goals(goal, json_type, collected)
            if not is_possible:
                return []
        negative = [goal.subschema for goal in collected if goal.polarity is Polarity.INVALID]
        positive = [
            goal for goal in collected if goal.polarity is not Polarity.INVALID and goal.subschema.contents is not True
        ]
        goal_keywords = [
            (goal, keyword)
            for goal in positive
            for keyword in self._keywords_for_type(goal.subschema, goal.polarity, json_type)
        ]

        predicates: list[Predicate] = []
        for goal, keyword in goal_keywords:
            predicates += predicates_of(goal.subschema, keyword, goal.polarity, json_type)
        predicates += [AppliedSubschema(goal.subschema, goal.path) for goal in positive]
        conjunctions = self._extend(base, *predicates)

        for goal, keyword in goal_keywords:
            if keyword in _CHOICE_KEYWORDS:
                conjunctions = self._split(conjunctions, goal, keyword)
        if negative:
            conjunctions = [new for old in conjunctions for new in self._fail_all(old, negative)]
        # These come last, as they depend on which branches were taken.
        for goal, keyword in goal_keywords:
            if keyword in UNEVALUATED:
                conjunctions = [
                    new for old in conjunctions for new in self._extend(old, *self._unevaluated(old, goal, keyword))
                ]
        return conjunctions

    def _collect_goals(self, goal: Goal, json_type: JsonType, collected: list[Goal]) -> bool:
        """Appends the goal and those that it implies through references, `allOf` and `not`.

        Returns false if one of them rules out this type.
        """
        collected.append(goal)
        subschema = goal.subschema
        if goal.polarity is Polarity.INVALID:
            return True
        if isinstance(subschema.contents, bool):
            return subschema.contents
        keywords = self._keywords_for_type(subschema, goal.polarity, json_type)
        if "type" in keywords and json_type not in allowed_types(subschema.contents):
            return False
        for keyword in keywords:
            if keyword == "not":
                collected.append(goal.subgoal(subschema.child("not"), keyword).must_fail())
            elif keyword == "allOf" or keyword in REFERENCES:
                for index, conjunct in enumerate(_conjuncts(subschema, keyword)):
                    is_possible = self._collect_goals(goal.subgoal(conjunct, keyword, index), json_type, collected)
                    if not is_possible:
                        return False
        return True

    def _extend(self, base: Conjunction, *predicates: Predicate) -> list[Conjunction]:
        """A list of `base` with the predicates added, or an empty list if that is a contradiction."""
        extended = base.extended(predicates)
        return [] if self._is_contradiction(extended) else [extended]

    def _is_contradiction(self, conjunction: Conjunction) -> bool:
        """True only if it is proved that no instance satisfies the conjunction."""
        size = conjunction.size
        required_keys = conjunction.required_keys
        if size.maximum is not None and size.maximum < max(size.minimum, len(required_keys)):
            return True
        if conjunction.json_type == "object":
            return any(map(self._is_unsatisfiable, conjunction.requirements_on_keys(sorted(required_keys)).values()))
        if conjunction.json_type == "array":
            indices = sorted({items.start for items in conjunction.get(ItemRange) if items.start < size.minimum})
            return any(self._is_unsatisfiable(conjunction.requirements_on_item(index)) for index in indices)
        return conjunction.enumerated_values() == []

    def _split(self, conjunctions: list[Conjunction], goal: Goal, keyword: str) -> list[Conjunction]:
        """Splits each conjunction on the choice that a keyword offers. Each dependency is a choice of its own."""
        if keyword in DEPENDENCIES:
            for key in goal.subschema.contents[keyword]:
                conjunctions = [new for old in conjunctions for new in self._split_on_key(old, goal, keyword, key)]
                conjunctions = self._truncate(conjunctions, goal, keyword)
            return conjunctions
        conjunctions = [new for old in conjunctions for new in self._split_on_alternatives(old, goal, keyword)]
        return self._truncate(conjunctions, goal, keyword)

    def _truncate(self, conjunctions: list[Conjunction], goal: Goal, keyword: str) -> list[Conjunction]:
        limit = _MAX_CONJUNCTIONS
        if keyword in ("anyOf", "oneOf"):
            limit = max(limit, len(goal.subschema.contents[keyword]))
        if len(conjunctions) > limit:
            reason = f"only the first {limit} combinations of choices are generated"
            self._note_narrowed(goal.subschema, keyword, reason)
        return conjunctions[:limit]

    def _split_on_alternatives(self, base: Conjunction, goal: Goal, keyword: str) -> list[Conjunction]:
        if keyword in ("anyOf", "oneOf"):
            alternatives = branch_alternatives(goal, keyword)
        elif keyword == "if":
            alternatives = conditional_alternatives(goal)
        elif base.json_type in CONTAINER_TYPES:
            constants = enum_values(goal.subschema, keyword, base.json_type)
            alternatives = [[goal.subgoal(schema_for_constant(goal.subschema, each), keyword)] for each in constants]
        else:
            return [base]  # an enum of scalars is already an `InEnum`
        return [conjunction for goals in alternatives for conjunction in self._expand(base, goals)]

    def _split_on_key(self, base: Conjunction, goal: Goal, keyword: str, key: str) -> list[Conjunction]:
        """Either the object lacks `key`, or it has `key` and meets the dependency."""
        subschema = goal.subschema
        index = list(subschema.contents[keyword]).index(key)
        dependency = goal.subgoal(dependent_schema(subschema, keyword, key), keyword, index)
        with_key = self._extend(base, HasProperty(key, is_explicit=False))
        conjunctions = self._extend(base, lacks_property(key, subschema))
        for conjunction in with_key:
            conjunctions += self._expand(conjunction, [dependency])
        return conjunctions

    def _unevaluated(self, conjunction: Conjunction, goal: Goal, keyword: str) -> Iterator[Predicate]:
        """The predicate that an `unevaluated` keyword amounts to, given the subschemas that were applied under it."""
        all_applied = conjunction.get(AppliedSubschema)
        if len(goal.path) > 1 or len(all_applied) > 1:
            reason = "it is applied to everything that the chosen branch does not declare"
            self._note_narrowed(goal.subschema, keyword, reason)
        evaluating = [
            applied
            for applied in all_applied
            if applied.path[: len(goal.path)] == goal.path
            and not applied.subschema.is_synthetic  # a constant evaluates nothing
        ]
        if any(keyword in applied.subschema.contents for applied in evaluating if applied.path != goal.path):
            return  # the same keyword further in has evaluated everything

        schemas = [applied.subschema.contents for applied in evaluating]
        requirement = Requirement(goal.subschema.child(keyword), goal.polarity)
        if conjunction.json_type == "array":
            stops = [items.stop for applied in evaluating for items in self._item_ranges(applied.subschema)]
            if None not in stops:
                yield ItemRange(max(filter(None, stops), default=0), None, requirement)
            if any("contains" in schema for schema in schemas):
                self._note_narrowed(goal.subschema, keyword, "it is applied to items that match 'contains' too")
        elif not any("additionalProperties" in schema for schema in schemas):
            keys = frozenset(key for schema in schemas for key in schema.get("properties", ()))
            patterns = tuple(pattern for schema in schemas for pattern in schema.get("patternProperties", ()))
            yield PropertyGroup(keys, patterns, True, requirement, goal.subschema)

    def _item_ranges(self, subschema: Subschema) -> Iterator[ItemRange]:
        for keyword in self._keywords_for_type(subschema, Polarity.VALID, "array"):
            for predicate in predicates_of(subschema, keyword, Polarity.VALID, "array"):
                if isinstance(predicate, ItemRange):
                    yield predicate

    # Making subschemas fail, for `not`, `oneOf` and `else`.

    def _detached_goal(self, subschema: Subschema) -> Goal:
        """A goal that holds only so that another schema fails, and that therefore evaluates nothing."""
        return Goal(subschema, Polarity.VALID, (DETACHED, next(self._detached_ids)))

    def _is_disjoint(self, conjunction: Conjunction, subschema: Subschema) -> bool:
        """True only if it is proved that every instance of the conjunction already fails the subschema."""
        outer_notes = self._notes
        self._notes = []
        overlap = self._expand(conjunction, [self._detached_goal(subschema)])
        is_proved = not overlap and not self._notes
        self._notes = outer_notes
        return is_proved

    def _fail_all(self, base: Conjunction, subschemas: Sequence[Subschema]) -> list[Conjunction]:
        """The ways to extend `base` so that it fails every one of the subschemas."""
        conjunctions = [base]
        for subschema in subschemas:
            failing = [new for old in conjunctions for new in self._fail_schema(old, subschema)]
            if failing != conjunctions:
                failing = _drop_subsumed(failing, base)
                if len(failing) > _MAX_WAYS_TO_FAIL:
                    self._note_narrowed(subschema, "not", "only the simplest ways to fail this schema are generated")
                conjunctions = failing[:_MAX_WAYS_TO_FAIL]
        return conjunctions

    def _fail_schema(self, base: Conjunction, subschema: Subschema) -> list[Conjunction]:
        """The ways to extend `base` so that it fails the subschema, which is to fail any one of its keywords."""
        if self._is_disjoint(base, subschema):
            return [base]
        keywords = self._keywords_for_type(subschema, Polarity.INVALID, base.json_type)
        return [conjunction for keyword in keywords for conjunction in self._fail_keyword(base, subschema, keyword)]

    def _fail_keyword(self, base: Conjunction, subschema: Subschema, keyword: str) -> Iterator[Conjunction]:
        if keyword == "allOf" or keyword in REFERENCES:
            for conjunct in _conjuncts(subschema, keyword):
                yield from self._fail_schema(base, conjunct)
        elif keyword in ("anyOf", "oneOf"):
            branches = subschema.children(keyword)
            yield from self._fail_all(base, branches)
            if keyword == "oneOf":  # it also fails where two branches hold
                for pair in combinations(branches, 2):
                    yield from self._expand(base, list(map(self._detached_goal, pair)))
        elif keyword == "not":
            yield from self._expand(base, [self._detached_goal(subschema.child("not"))])
        elif keyword == "if":
            condition = self._detached_goal(subschema.child("if"))
            for outcome, premise in (("then", condition), ("else", condition.must_fail())):
                if outcome in subschema.contents:
                    yield from self._expand(base, [premise, self._detached_goal(subschema.child(outcome)).must_fail()])
        elif keyword in DEPENDENCIES:
            for key in subschema.contents[keyword]:
                for with_key in self._extend(base, HasProperty(key, is_explicit=False)):
                    yield from self._fail_schema(with_key, dependent_schema(subschema, keyword, key))
        elif keyword in ("enum", "const") and base.json_type in CONTAINER_TYPES:
            constants = enum_values(subschema, keyword, base.json_type)
            yield from self._fail_all(base, [schema_for_constant(subschema, constant) for constant in constants])
        elif keyword in UNEVALUATED:
            self._note_narrowed(subschema, keyword, _NOT_NEGATED)
        else:
            for predicate in predicates_of(subschema, keyword, Polarity.VALID, base.json_type):
                for negation in self._negations(base, predicate, subschema, keyword):
                    yield from self._extend(base, *negation)

    def _negations(
        self, base: Conjunction, predicate: Predicate, subschema: Subschema, keyword: str
    ) -> Iterator[Sequence[Predicate]]:
        """The ways for one predicate to be false. Each is a list of predicates that must all hold."""
        match predicate:
            case InEnum(values):
                yield [InEnum(values, holds=False)]
            case ScalarAssertion(name, argument) if name in _NEGATED_BOUNDS:
                yield [ScalarAssertion(_NEGATED_BOUNDS[name], argument, True, subschema)]
            case ScalarAssertion(name, argument):
                yield [ScalarAssertion(name, argument, False, subschema)]
            case SizeRange(minimum, maximum):  # one keyword gives only one of the two
                yield [SizeRange(0, minimum - 1) if maximum is None else SizeRange(maximum + 1, None)]
            case HasProperty(key):
                yield [lacks_property(key, subschema)]
            case PropertyValue(key, requirement):
                yield [HasProperty(key, is_explicit=False), PropertyValue(key, requirement.negated())]
            case ItemRange(start, None, requirement):
                yield [ContainsCount(start, requirement.negated(), 1, None)]
            case ItemRange(start, stop, requirement):  # a single position
                yield [SizeRange(start + 1, None), ItemRange(start, stop, requirement.negated())]
            case ContainsCount(start, requirement, minimum, maximum):
                if minimum:
                    yield [ContainsCount(start, requirement, 0, minimum - 1)]
                if maximum is not None:
                    yield [ContainsCount(start, requirement, maximum + 1, None)]
            case PropertyGroup() | PropertyNames():
                yield from self._negations_by_named_key(base, predicate, subschema, keyword)
            case _:
                self._note_narrowed(subschema, keyword, _NOT_NEGATED)

    def _negations_by_named_key(
        self, base: Conjunction, predicate: PropertyGroup | PropertyNames, subschema: Subschema, keyword: str
    ) -> Iterator[Sequence[Predicate]]:
        """The ways for a predicate on many keys to be false. Only keys that `base` names are tried as the culprit."""
        requirement = predicate.requirement
        if not self.simplify([requirement]):
            return  # it is always true
        for key in base.named_keys:
            has_key = HasProperty(key, is_explicit=False)
            if isinstance(predicate, PropertyNames):
                is_this_key = Requirement(subschema.synthetic({"enum": [key]}), Polarity.VALID)
                if self._is_unsatisfiable([requirement, is_this_key]):
                    yield [has_key]
            elif predicate.covers(key):
                yield [has_key, PropertyValue(key, requirement.negated())]

        forbids_unnamed_keys = any(
            not group.patterns and group.requirement.subschema.contents is False for group in base.get(PropertyGroup)
        )
        if isinstance(predicate, PropertyNames) or not forbids_unnamed_keys:
            self._note_narrowed(subschema, keyword, "a value that must fail it does so only through a named key")


def _conjuncts(subschema: Subschema, keyword: str) -> list[Subschema]:
    """The schemas that `allOf` or a reference applies."""
    return subschema.children(keyword) if keyword == "allOf" else [subschema.resolve(keyword)]


def _drop_subsumed(conjunctions: Sequence[Conjunction], base: Conjunction) -> list[Conjunction]:
    """Drops each extension of `base` that has all the predicates of another, as it adds no instances.

    The rest are returned with the simplest first.
    """
    additions = {conjunction: conjunction.added_since(base) for conjunction in conjunctions}
    kept: dict[frozenset[Predicate], Conjunction] = {}
    for conjunction, added in sorted(additions.items(), key=lambda entry: len(entry[1])):
        if not any(other <= added for other in kept):
            kept[added] = conjunction
    return list(kept.values())
