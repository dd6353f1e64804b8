"""Builds the shape graph from the normal form.

The defaults for generation, such as "only declared keys", are applied here. They come after all negation has been
resolved, so they can only narrow the set of instances and never widen it.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from surefoot.structured.constraint import JsonStyle
from surefoot.structured.json_schema.conjunction import Conjunction
from surefoot.structured.json_schema.document import Subschema, UnenforceableError
from surefoot.structured.json_schema.keywords import KEYWORDS_BY_TYPE, annotation_notes
from surefoot.structured.json_schema.loose_syntax import is_nullable
from surefoot.structured.json_schema.normal_form import Normalizer
from surefoot.structured.json_schema.oversized import TOO_LARGE, oversized_keyword
from surefoot.structured.json_schema.predicates import (
    AppliedSubschema,
    ContainsCount,
    HasProperty,
    IsQuote,
    ItemRange,
    JsonType,
    Polarity,
    PropertyGroup,
    PropertyNames,
    Requirement,
    Requirements,
    ScalarAssertion,
    UniqueItems,
    pattern_error,
)
from surefoot.structured.json_schema.scalars import number_shapes, quote_rule, string_regex
from surefoot.structured.json_schema.shapes import (
    ArrayShape,
    ItemOption,
    ObjectShape,
    PropertyShape,
    ScalarShape,
    Shape,
    ShapeGraph,
)
from surefoot.structured.notes import SchemaNote
from surefoot.structured.regex import patterns
from surefoot.structured.regex.json_text import has_small_complements, json_string, without_escapes
from surefoot.structured.regex.regex import ANY_STRING, NOTHING, Regex, complement, intersection, literal, union

_MAX_CONTAINS = 4
_MAX_KEY_CLASSES = 128
_TYPE_IMPLYING_KEYWORDS = set[str]().union(*KEYWORDS_BY_TYPE.values()) - {"format"}


class _KeyClass(NamedTuple):
    """The keys that match these patterns of `patternProperties` and no others."""

    regex: Regex
    matched_patterns: frozenset[str]


class ShapeBuilder:
    """Builds `graph` on construction, with one node for each distinct list of requirements that the root reaches."""

    def __init__(self, root: Subschema, style: JsonStyle) -> None:
        self._style = style
        self._normalizer = Normalizer()
        # Wherever the guard compares strings, equal strings must have equal JSON text.
        compares_strings = root.document.may_use("uniqueItems", "minProperties", "maxProperties")
        self._canonical_keys = compares_strings or style.any_key_order
        self._canonical_strings = compares_strings or (style.any_key_order and not style.any_value_escapes)
        self._nodes: dict[Requirements, int] = {}
        self.requirements: list[Requirements] = []  # by node
        self.notes: dict[SchemaNote, None] = {}  # an ordered set
        self.assertion_by_regex: dict[Regex, ScalarAssertion] = {}
        """For a string shape's regex, a pattern or format to blame if a backend declines it."""
        self.graph = ShapeGraph([])

        self._node_for([Requirement(root, Polarity.VALID_AS_INTENDED)])
        for requirements in self.requirements:  # the list grows during the loop
            self.graph.nodes.append(self._shapes(requirements))

    def subschemas_of(self, node: int) -> list[Subschema]:
        """The subschemas that were applied in any of the node's conjunctions."""
        conjunctions = self._normalizer.normalize(self.requirements[node]).conjunctions
        return [subschema for conjunction in conjunctions for subschema in conjunction.subschemas]

    def _node_for(self, requirements: Iterable[Requirement]) -> int:
        """The node for these requirements. A new node gets its shapes later."""
        simplified = self._normalizer.simplify(requirements)
        if simplified not in self._nodes:
            self._nodes[simplified] = len(self.requirements)
            self.requirements.append(simplified)
        return self._nodes[simplified]

    def _note_narrowed(self, subschema: Subschema, keyword: str, reason: str) -> None:
        self.notes[SchemaNote("narrowed", keyword, subschema.pointer, reason)] = None

    def _normalize(self, requirements: Requirements) -> list[Conjunction]:
        """Returns the conjunctions, and records the notes that go with them."""
        conjunctions, notes = self._normalizer.normalize(requirements)
        self.notes.update(dict.fromkeys(notes))
        for subschema in dict.fromkeys(each for conjunction in conjunctions for each in conjunction.subschemas):
            self.notes.update(dict.fromkeys(annotation_notes(subschema)))
        return [conjunction for conjunction in conjunctions if not self._is_too_large(conjunction, requirements)]

    def _is_too_large(self, conjunction: Conjunction, requirements: Requirements) -> bool:
        keyword = oversized_keyword(conjunction)
        if keyword is not None:
            culprits = [each for each in conjunction.subschemas if keyword in each.contents]
            self._note_narrowed((culprits or [requirements[0].subschema])[0], keyword, TOO_LARGE)
        return keyword is not None

    def _shapes(self, requirements: Requirements) -> list[Shape]:
        conjunctions = self._normalize(requirements)
        if self._style.declared_only:
            conjunctions = self._drop_unintended_types(conjunctions)
            conjunctions = [each for each in conjunctions if not self._needs_undeclared_key(each)] or conjunctions

        shapes: list[Shape] = []
        for conjunction in _of_type(conjunctions, "object"):
            shapes += self._object_shapes(conjunction)
        shapes += map(self._array_shape, _of_type(conjunctions, "array"))
        strings = _of_type(conjunctions, "string")
        shapes += self._string_shapes([each for each in strings if not each.get(IsQuote)])
        for conjunction in strings:
            if conjunction.get(IsQuote):
                shapes += self._quote_shapes(conjunction)
        shapes += self._unquoted_shapes(conjunctions)
        return shapes

    # The defaults of `declared_only`.

    def _drop_unintended_types(self, conjunctions: list[Conjunction]) -> list[Conjunction]:
        """Where `type` is missing, keeps the types that the keywords are about: `properties` then means an object."""
        unintended = [
            conjunction
            for conjunction in conjunctions
            if not conjunction.has_keyword("type", "enum", "const")
            and conjunction.has_keyword(*_TYPE_IMPLYING_KEYWORDS)
            and not conjunction.has_keyword(*KEYWORDS_BY_TYPE[conjunction.json_type])
            and not (conjunction.json_type == "null" and any(is_nullable(s.contents) for s in conjunction.subschemas))
        ]
        if unintended:
            self._note_narrowed(unintended[0].subschemas[0], "type", "it is missing, so the other keywords decide it")
        return [conjunction for conjunction in conjunctions if conjunction not in unintended]

    def _needs_undeclared_key(self, conjunction: Conjunction) -> bool:
        """Whether an object that is closed by default has an undeclared key only to take a branch or fail a schema."""
        if conjunction.json_type != "object" or not self._is_closed_by_default(conjunction):
            return False
        explicit_keys = [predicate.key for predicate in conjunction.get(HasProperty) if predicate.is_explicit]
        return not {*_declared_keys(conjunction), *explicit_keys}.issuperset(conjunction.required_keys)

    def _is_closed_by_default(self, conjunction: Conjunction) -> bool:
        """Whether the object is treated as if it had `additionalProperties: false`."""
        return (
            self._style.declared_only
            and not conjunction.has_keyword("additionalProperties", "unevaluatedProperties")
            and conjunction.has_keyword("properties")
            and len(_declared_keys(conjunction)) >= conjunction.size.minimum
        )

    # Scalars.

    def _json_string(self, contents: Regex, canonical: bool) -> Regex:
        banned = self._style.banned_escapes
        if banned:
            contents = without_escapes(contents, banned)
        return json_string(contents, canonical or "u" in banned)

    def _string_contents(self, conjunctions: Sequence[Conjunction]) -> Regex:
        return union(*(string_regex(conjunction, self._note_narrowed) for conjunction in conjunctions))

    def _string_shapes(self, conjunctions: Sequence[Conjunction]) -> list[ScalarShape]:
        """One shape for all the strings, or none."""
        contents = self._string_contents(conjunctions)
        regex = NOTHING if contents is NOTHING else self._json_string(contents, self._canonical_strings)
        if regex is NOTHING:
            return []
        for conjunction in conjunctions:
            for assertion in conjunction.get(ScalarAssertion):
                self.assertion_by_regex[regex] = assertion
        has_pattern = any(each.get(ScalarAssertion) or each.enumerated_values() for each in conjunctions)
        return [ScalarShape(regex, has_pattern=has_pattern)]

    def _quote_shapes(self, conjunction: Conjunction) -> list[ScalarShape]:
        """One shape or none. Its regex takes no account of the source, which the guard does."""
        shapes = self._string_shapes([conjunction])
        return [replace(each, quote=quote_rule(conjunction, self._string_contents([conjunction]))) for each in shapes]

    def _unquoted_shapes(self, conjunctions: Sequence[Conjunction]) -> list[ScalarShape]:
        """Booleans, null and numbers. They share one shape, apart from numbers that the guard must check."""
        shapes = [
            ScalarShape(literal(json.dumps(value)))
            for conjunction in _of_type(conjunctions, "boolean", "null")
            for value in conjunction.enumerated_values() or ()
        ]
        for conjunction in _of_type(conjunctions, "number"):
            shapes += number_shapes(conjunction, self._style.max_digits, self._note_narrowed)
        unguarded = [shape.regex for shape in shapes if shape.multiples is None]
        guarded = [shape for shape in shapes if shape.multiples is not None]
        return [ScalarShape(union(*unguarded)), *guarded] if unguarded else guarded

    # Objects.

    def _object_shapes(self, conjunction: Conjunction) -> list[ObjectShape]:
        """One shape for each order of the declared keys that is allowed.

        Where several `properties` apply, the schema does not say which comes first. Without `declared_only`, both usual
        orders are allowed: reading order, and the outermost `properties` first.
        """
        orders = [_declared_keys(conjunction)]
        if len(conjunction.subschemas) > 1 and not (self._style.declared_only or self._style.any_key_order):
            orders.append(_declared_keys(conjunction, outermost_first=True))
        return [self._object_shape(conjunction, order) for order in dict.fromkeys(orders)]

    def _object_shape(self, conjunction: Conjunction, declared_keys: Sequence[str]) -> ObjectShape:
        allowed_names = intersection(*map(self._names_regex, conjunction.get(PropertyNames)))
        is_closed = self._is_closed_by_default(conjunction)
        required_keys = set(conjunction.required_keys)
        intended_keys = required_keys.union(declared_keys)
        named_keys = list(dict.fromkeys([*declared_keys, *conjunction.required_keys, *conjunction.named_keys]))

        named = []
        for key, requirements in conjunction.requirements_on_keys(named_keys).items():
            if key in intended_keys or not is_closed:
                key_regex = self._json_string(literal(key), True) if allowed_names.matches(key) else NOTHING
                named.append(PropertyShape(key_regex, self._node_for(requirements), key in required_keys))

        additional = []
        for keys, requirements in self._additional_keys(conjunction, is_closed):
            unnamed_keys = intersection(keys, allowed_names, complement(union(*map(literal, named_keys))))
            key_regex = self._json_string(unnamed_keys, self._canonical_keys)
            additional.append(PropertyShape(key_regex, self._node_for(requirements)))

        is_ordered = not (self._style.any_key_order and named and len(named) + len(additional) > 1)
        return ObjectShape(
            named=tuple(named),
            additional=tuple(additional),
            min_properties=conjunction.size.minimum,
            max_properties=conjunction.size.maximum,
            is_ordered=is_ordered,
            additional_last=is_ordered and self._style.declared_only,
        )

    def _names_regex(self, names: PropertyNames) -> Regex:
        conjunctions = self._normalize(self._normalizer.simplify([names.requirement]))
        return self._string_contents(_of_type(conjunctions, "string"))

    def _additional_keys(self, conjunction: Conjunction, is_closed: bool) -> Iterator[tuple[Regex, list[Requirement]]]:
        """Each class of keys that may be generated beside the named ones, with the requirements on their values."""
        groups = conjunction.get(PropertyGroup)
        for keys, matched_patterns in self._key_classes(conjunction):
            requirements = [
                group.requirement
                for group in groups
                if matched_patterns.isdisjoint(group.patterns) == group.is_inverted
            ]
            if is_closed and not matched_patterns:
                subschema = next(each for each in conjunction.subschemas if "properties" in each.contents)
                reason = "it is missing, so only declared keys are generated"
                self._note_narrowed(subschema, "additionalProperties", reason)
            elif any(requirement.subschema.contents is False for requirement in requirements):
                continue
            elif has_small_complements(keys):
                yield keys, requirements
            else:
                subschema = next(group.subschema for group in groups if group.patterns)
                reason = "keys that must not match a complex pattern are left out"
                self._note_narrowed(subschema, "patternProperties", reason)

    def _key_classes(self, conjunction: Conjunction) -> list[_KeyClass]:
        """Partitions all possible keys by which patterns they match. Keys on which dialects disagree are left out."""
        classes = [_KeyClass(ANY_STRING, frozenset())]
        groups = reversed(conjunction.get(PropertyGroup))
        subschema_by_pattern = {pattern: group.subschema for group in groups for pattern in group.patterns}
        for pattern, subschema in subschema_by_pattern.items():
            try:
                surely_matching = patterns.search_regex(pattern)
                maybe_matching = patterns.search_regex(pattern, wide=True)
            except (patterns.InvalidPatternError, patterns.UnsupportedPatternError) as error:
                raise pattern_error(pattern, subschema, error) from None
            split = []
            for keys, matched_patterns in classes:
                if intersection(keys, maybe_matching).is_provably_empty:
                    split.append(_KeyClass(keys, matched_patterns))
                else:
                    split.append(_KeyClass(intersection(keys, surely_matching), matched_patterns | {pattern}))
                    split.append(_KeyClass(intersection(keys, complement(maybe_matching)), matched_patterns))
            classes = [key_class for key_class in split if key_class.regex.shortest_match is not None]
            if any(each.regex.shortest_match is None and not each.regex.is_provably_empty for each in split):
                reason = "keys are left out where a bounded search found none that match, or none that do not"
                self._note_narrowed(subschema, "patternProperties", reason)
            if len(classes) > _MAX_KEY_CLASSES:
                reason = "keys that match many of its patterns at once are left out"
                self._note_narrowed(subschema, "patternProperties", reason)
                classes = sorted(classes, key=lambda key_class: len(key_class.matched_patterns))[:_MAX_KEY_CLASSES]
        return classes

    # Arrays.

    def _array_shape(self, conjunction: Conjunction) -> ArrayShape:
        counts = [count for count in dict.fromkeys(conjunction.get(ContainsCount)) if count.minimum or count.maximum]
        if len(counts) > _MAX_CONTAINS:
            with_contains = (each for each in conjunction.subschemas if "contains" in each.contents)
            subschema = next(with_contains, counts[0].requirement.subschema)
            raise UnenforceableError(subschema, "contains", f"more than {_MAX_CONTAINS} counts apply to one array")
        # A count that must be zero needs no counting: every item fails its requirement.
        conjunction = conjunction.extended(
            ItemRange(count.start, None, count.requirement.negated())
            for count in conjunction.get(ContainsCount)
            if count.minimum == 0 and count.maximum == 0
        )

        # From the last of these indices on, all positions are alike.
        boundaries = [items.stop or items.start for items in conjunction.get(ItemRange)]
        boundaries += [count.start for count in counts]
        indices = range(max(boundaries, default=0) + 1)
        size = conjunction.size
        return ArrayShape(
            positions=tuple(tuple(self._item_options(conjunction, counts, index)) for index in indices),
            min_items=size.minimum,
            max_items=size.maximum,
            contains_bounds=tuple((count.minimum, count.maximum) for count in counts),
            unique_items=bool(conjunction.get(UniqueItems)) and (size.maximum is None or size.maximum > 1),
        )

    def _item_options(self, conjunction: Conjunction, counts: list[ContainsCount], index: int) -> Iterator[ItemOption]:
        """One option for each subset of the counts that the item at `index` might count towards.

        An item that is not counted has to fail the count's requirement only if the count has a maximum.
        """
        for hits in product(*((0, 1) if count.start <= index else (0,) for count in counts)):
            requirements = conjunction.requirements_on_item(index)
            for count, hit in zip(counts, hits, strict=True):
                if hit:
                    requirements.append(count.requirement)
                elif count.maximum is not None and count.start <= index:
                    requirements.append(count.requirement.negated())
            yield ItemOption(self._node_for(requirements), hits)


def _of_type(conjunctions: Iterable[Conjunction], *json_types: JsonType) -> list[Conjunction]:
    return [conjunction for conjunction in conjunctions if conjunction.json_type in json_types]


def _declared_keys(conjunction: Conjunction, outermost_first: bool = False) -> tuple[str, ...]:
    """The keys under every `properties` that applies, in the order that a reader of the schema meets them."""

    def rank(applied: AppliedSubschema) -> tuple[float, ...]:
        depth = len(applied.path) if outermost_first else 0
        return depth, *applied.path, list(applied.subschema.contents).index("properties")

    declaring = [
        applied
        for applied in conjunction.get(AppliedSubschema)
        if isinstance(applied.subschema.contents.get("properties"), dict)
    ]
    declaring.sort(key=rank)
    return tuple(dict.fromkeys(key for applied in declaring for key in applied.subschema.contents["properties"]))
