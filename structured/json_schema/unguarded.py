"""Prepares a shape graph for a grammar that has no guard behind it, as inside a Lark grammar.

The rules themselves then enforce `multipleOf` and counts of properties. The guard's other keywords are refused.
"""

from surefoot.structured.json_schema.document import Subschema, UnenforceableError
from surefoot.structured.json_schema.number_automaton import (
    MAX_LISTED,
    NumberAutomaton,
    listed_multiples,
    multiples_regex,
    number_automaton,
)
from surefoot.structured.json_schema.scalars import FLOAT_DIVISION
from surefoot.structured.json_schema.shape_builder import ShapeBuilder
from surefoot.structured.json_schema.shapes import ObjectShape, ScalarShape, Shape
from surefoot.structured.notes import SchemaNote
from surefoot.structured.regex.regex import NOTHING, Regex

_MAX_COUNTING_RULES = 20_000
_NEEDS_GUARD = "it needs the guard, which runs only where it is certain that this schema's value starts"
_EXACT_DIVISION = "it is enforced in exact arithmetic, so a validator's floating-point division may disagree"

ExactNumbers = dict[ScalarShape, Regex | NumberAutomaton]
"""For each shape that has `multiples`, its numerals that are multiples."""


def enforce_without_guard(builder: ShapeBuilder) -> ExactNumbers:
    """Raises `UnenforceableError` for a keyword that no rules can enforce. Updates the builder's notes."""
    numbers: ExactNumbers = {}
    for node, shapes in enumerate(builder.graph.nodes):
        for shape in shapes:
            keyword = shape.guarded_keyword
            if keyword is None or shape in numbers or _can_be_counted(shape):
                continue
            subschemas = builder.subschemas_of(node)
            culprit = next((subschema for subschema in subschemas if keyword in subschema.contents), subschemas[0])
            if not isinstance(shape, ScalarShape):
                raise UnenforceableError(culprit, keyword, _NEEDS_GUARD)
            numbers[shape] = _exact_numbers(shape, culprit, builder)
    for note in [note for note in builder.notes if note.reason == FLOAT_DIVISION]:
        del builder.notes[note]
        builder.notes[SchemaNote("annotation", note.keyword, note.pointer, _EXACT_DIVISION)] = None
    return numbers


def _can_be_counted(shape: Shape) -> bool:
    """Whether counting an object's members is enough. An undeclared key may come twice, so two may count as one."""
    if not isinstance(shape, ObjectShape) or not shape.is_ordered:
        return False
    num_required = sum(prop.required for prop in shape.named)
    if shape.additional and shape.min_properties > num_required + 1:
        return False
    num_counts = min(len(shape.named) - num_required, shape.max_properties or shape.min_properties)
    return len(shape.named) * num_counts <= _MAX_COUNTING_RULES


def _exact_numbers(shape: ScalarShape, subschema: Subschema, builder: ShapeBuilder) -> Regex | NumberAutomaton:
    multiples = shape.multiples
    if multiples is None or multiples.non_divisors:
        raise UnenforceableError(subschema, "multipleOf", _NEEDS_GUARD)
    numbers = multiples_regex(shape.regex, multiples) or number_automaton(shape.regex, multiples)
    if numbers is None:
        numbers = listed_multiples(shape.regex, multiples)
        reason = f"its automaton is too large, so only the {MAX_LISTED:,} multiples nearest to zero are generated"
        builder.notes[SchemaNote("narrowed", "multipleOf", subschema.pointer, reason)] = None
    if numbers is NOTHING:
        raise UnenforceableError(subschema, "multipleOf", _NEEDS_GUARD)
    return numbers
