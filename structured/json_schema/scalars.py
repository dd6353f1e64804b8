"""Turns a conjunction of type string or number into regexes."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from surefoot.structured.json_schema.conjunction import Conjunction
from surefoot.structured.json_schema.document import Subschema, UnenforceableError
from surefoot.structured.json_schema.predicates import InEnum, IsQuote, ScalarAssertion, pattern_error
from surefoot.structured.json_schema.shapes import QuoteRule, ScalarShape
from surefoot.structured.regex import patterns
from surefoot.structured.regex.formats import format_regex
from surefoot.structured.regex.json_text import has_small_complements
from surefoot.structured.regex.multiples import Multiples, decimal_places, is_multiple
from surefoot.structured.regex.numbers import PLACES_KEYWORD, Bound, Interval, NumberForm, number_regex
from surefoot.structured.regex.regex import (
    ANY_CHAR,
    ANY_STRING,
    NOTHING,
    Regex,
    complement,
    intersection,
    literal,
    repeat,
    union,
)

NoteNarrowed = Callable[[Subschema, str, str], None]
"""Records that a subschema's keyword was narrowed, and the reason."""

FLOAT_DIVISION = "multiples that fail a validator's floating-point division are left out"
_NON_MULTIPLE_PLACES = 6  # the decimals of a number that only has to avoid being a multiple
_MAX_DECLARED_PLACES = 100
_MAX_EXACT_DENOMINATOR = 1024  # a float with a larger denominator is taken to be a rounded decimal, as 0.01 is
_MAX_EXACT_FLOAT_INTEGER = 2**53


def quote_rule(conjunction: Conjunction, contents: Regex) -> QuoteRule:
    """The rule for a conjunction that is a quote, and whose `string_regex` is `contents`."""
    pattern = contents
    if conjunction.enumerated_values() is None:  # the lengths stay out of it, as they would multiply its states
        pattern = _unsized_regex(conjunction)
    size = conjunction.size
    pointer = conjunction.get(IsQuote)[0].subschema.pointer
    return QuoteRule(None if pattern is ANY_STRING else pattern, max(1, size.minimum), size.maximum, pointer)


def _unsized_regex(conjunction: Conjunction) -> Regex:
    not_excluded = complement(union(*map(literal, _excluded_values(conjunction))))
    return intersection(*map(_assertion_regex, conjunction.get(ScalarAssertion)), not_excluded)


def string_regex(conjunction: Conjunction, note_narrowed: NoteNarrowed) -> Regex:
    """The regex for the contents of the strings that satisfy the conjunction, before JSON escaping."""
    assertions = conjunction.get(ScalarAssertion)
    values = conjunction.enumerated_values()
    if values is not None:
        formats = intersection(*(_assertion_regex(each) for each in assertions if each.keyword == "format"))
        return union(*(literal(value) for value in values if formats.matches(value)))

    for assertion in assertions:
        if has_small_complements(_assertion_regex(assertion)):
            continue
        if assertion.holds:
            raise UnenforceableError(assertion.subschema, assertion.keyword, "its negative look-ahead is too complex")
        reason = "it is too complex to negate, so strings that must not match it are left out"
        note_narrowed(assertion.subschema, assertion.keyword, reason)
        return NOTHING

    length = repeat(ANY_CHAR, conjunction.size.minimum, conjunction.size.maximum)
    not_excluded = complement(union(*map(literal, _excluded_values(conjunction))))
    strings = intersection(*map(_assertion_regex, assertions), length, not_excluded)
    if strings.shortest_match is not None:
        return strings
    if assertions and not strings.is_provably_empty:
        reason = "no string was found that fits it and the rules beside it"
        note_narrowed(assertions[0].subschema, assertions[0].keyword, reason)
    return NOTHING


def number_shapes(conjunction: Conjunction, max_digits: int, note_narrowed: NoteNarrowed) -> list[ScalarShape]:
    """The shapes of the numbers that satisfy the conjunction: one for each enum value or interval."""
    form = _number_form(conjunction)
    if form is None:
        return []
    multiple_ofs = _assertions(conjunction, "multipleOf")

    values = conjunction.enumerated_values()
    if values is not None:
        # Draft 4 does not count 1.0 as an integer, so there it is not the same as 1.
        allows_point_zero = form != "integer" and all(each.draft != "draft-04" for each in conjunction.subschemas)
        return [
            ScalarShape(_enum_number_regex(value, allows_point_zero))
            for value in values
            if all(is_multiple(value, assertion.argument) is assertion.holds for assertion in multiple_ofs)
        ]

    for assertion in multiple_ofs:
        if assertion.argument.as_integer_ratio()[1] > _MAX_EXACT_DENOMINATOR:
            note_narrowed(assertion.subschema, assertion.keyword, FLOAT_DIVISION)
    divisors = tuple(assertion.argument for assertion in multiple_ofs if assertion.holds and assertion.argument != 1)
    non_divisors = tuple(assertion.argument for assertion in multiple_ofs if not assertion.holds)
    max_places = _max_places(form, divisors) if divisors or non_divisors else None

    for places in _declared_places(conjunction):
        max_places = places if max_places is None else min(max_places, places)

    shapes = []
    for interval in _intervals(conjunction):
        regex = number_regex(interval, form, max_digits, max_places)
        multiples = None
        if max_places is not None and (divisors or non_divisors):
            multiples = Multiples(interval, divisors, non_divisors, max_digits, max_places)
        if regex is not NOTHING:
            shapes.append(ScalarShape(regex, multiples))
    return shapes


def _declared_places(conjunction: Conjunction) -> list[int]:
    declaring = [subschema for subschema in conjunction.subschemas if PLACES_KEYWORD in subschema.contents]
    for subschema in declaring:
        places = subschema.contents[PLACES_KEYWORD]
        if type(places) is not int or not 0 <= places <= _MAX_DECLARED_PLACES:
            raise UnenforceableError(
                subschema, PLACES_KEYWORD, f"it is not an integer from 0 to {_MAX_DECLARED_PLACES}"
            )
    return [subschema.contents[PLACES_KEYWORD] for subschema in declaring]


def _assertions(conjunction: Conjunction, *keywords: str) -> list[ScalarAssertion]:
    return [assertion for assertion in conjunction.get(ScalarAssertion) if assertion.keyword in keywords]


def _excluded_values(conjunction: Conjunction) -> list[Any]:
    return [value for enum in conjunction.get(InEnum) if not enum.holds for value in enum.values]


def _assertion_regex(assertion: ScalarAssertion) -> Regex:
    """The strings that surely pass a `pattern` or a `format`, or that surely fail it if it must not hold."""
    translate = format_regex if assertion.keyword == "format" else patterns.search_regex
    try:
        regex = translate(assertion.argument, wide=not assertion.holds)
    except (patterns.InvalidPatternError, patterns.UnsupportedPatternError) as error:
        raise pattern_error(assertion.argument, assertion.subschema, error) from None
    return regex if assertion.holds else complement(regex)


def _number_form(conjunction: Conjunction) -> NumberForm | None:
    """Whether the number must be an integer, must not be one, or may be either. None if it would have to be both."""
    integer_assertions = _assertions(conjunction, "integer")
    has_whole_divisor = any(each.holds and each.argument % 1 == 0 for each in _assertions(conjunction, "multipleOf"))
    is_integer = has_whole_divisor or any(assertion.holds for assertion in integer_assertions)
    is_non_integer = any(not assertion.holds for assertion in integer_assertions)
    if is_integer:
        return None if is_non_integer else "integer"
    return "non_integer" if is_non_integer else "any"


def _max_places(form: NumberForm, divisors: Sequence[float]) -> int:
    """How many decimals to allow in a number that `multipleOf` applies to."""
    if form == "integer":
        return 0
    return min(map(decimal_places, divisors), default=_NON_MULTIPLE_PLACES)


def _enum_number_regex(value: float, allows_point_zero: bool) -> Regex:
    if value % 1:
        return literal(repr(value))
    numeral = str(int(value))
    if allows_point_zero and abs(value) <= _MAX_EXACT_FLOAT_INTEGER:
        return union(literal(numeral), literal(f"{numeral}.0"))
    return literal(numeral)


def _intervals(conjunction: Conjunction) -> list[Interval]:
    """The interval that the bounds leave, cut at each excluded value."""

    def bounds(inclusive: str, exclusive: str) -> list[Bound]:
        assertions = _assertions(conjunction, inclusive, exclusive)
        return [Bound(assertion.argument, assertion.keyword == exclusive) for assertion in assertions]

    # Of two bounds at one value, the exclusive one is the tighter.
    low = max(bounds("minimum", "exclusiveMinimum"), default=None)
    high = min(
        bounds("maximum", "exclusiveMaximum"), key=lambda each: (each.value, not each.is_exclusive), default=None
    )
    excluded = sorted(set(_excluded_values(conjunction)))
    cuts = [Bound(value, is_exclusive=True) for value in excluded if Interval(low, high).contains(value)]
    return [Interval(*ends) for ends in pairwise([low, *cuts, high])]
