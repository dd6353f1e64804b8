"""The strings and numbers that a facet allows."""

from collections.abc import Callable
from itertools import pairwise

from surefoot.structured.json_schema.document import Place, UnenforceableError
from surefoot.structured.json_schema.predicates import Applied, Facet, Listed, Test, pattern_error
from surefoot.structured.json_schema.shapes import Scalar
from surefoot.structured.regex import patterns
from surefoot.structured.regex.formats import format_regex
from surefoot.structured.regex.json_text import is_tractable
from surefoot.structured.regex.numbers import (
    Bound,
    Form,
    Multiples,
    Range,
    decimal_places,
    is_multiple,
    number_regex,
)
from surefoot.structured.regex.regex import ANY_CHARACTER, NOTHING, Regex, both, either, negation, repeat, text

Narrow = Callable[[Place, str, str], None]
"""Reports that a keyword was narrowed, and why."""


def _excluded(facet: Facet) -> list[str | float]:
    return [value for listed in facet.of(Listed) if not listed.holds for value in listed.values]


def _tested(test: Test) -> Regex:
    try:
        read = format_regex if test.keyword == "format" else patterns.containing
        return read(test.argument, False) if test.holds else negation(read(test.argument, True))
    except (patterns.BrokenPatternError, patterns.UnsupportedPatternError) as error:
        raise pattern_error(test.argument, test.place, error) from None


def string_regex(facet: Facet, narrow: Narrow) -> Regex:
    """For the string's contents."""
    if (values := facet.listed_values()) is not None:
        in_format = both(*(_tested(test) for test in facet.of(Test) if test.keyword == "format"))
        return either(*(text(value) for value in values if in_format.matches(value)))
    for test in (test for test in facet.of(Test) if not is_tractable(_tested(test))):
        if test.holds:
            raise UnenforceableError(test.place, test.keyword, "its negative look-ahead is too complex")
        narrow(test.place, test.keyword, "it is too complex to negate, so strings that must not match it are left out")
        return NOTHING
    length = repeat(ANY_CHARACTER, facet.size.least, facet.size.most)
    unlisted = negation(either(*(text(str(value)) for value in _excluded(facet))))
    strings = both(*map(_tested, facet.of(Test)), length, unlisted)
    if strings.shortest is not None:
        return strings
    for test in facet.of(Test)[:1] if not strings.surely_matches_nothing else ():
        narrow(test.place, test.keyword, "no string was found that fits it and the rules beside it")
    return NOTHING


def number_shapes(facet: Facet, digits: int, narrow: Narrow) -> list[Scalar]:
    divisors = [test for test in facet.of(Test) if test.keyword == "multipleOf"]
    wholeness = {test.holds for test in facet.of(Test) if test.keyword == "integer"}
    if any(test.holds and test.argument % 1 == 0 for test in divisors):
        wholeness.add(True)
    if len(wholeness) == 2:
        return []
    form: Form = "integer" if True in wholeness else "fraction" if wholeness else "any"

    if (values := facet.listed_values()) is not None:
        values = [v for v in values if all(is_multiple(v, test.argument) is test.holds for test in divisors)]
        # Draft 4 does not count 1.0 as an integer, so there it is not the same as 1.
        is_bare = form == "integer" or any(atom.place.draft == "draft-04" for atom in facet.of(Applied))
        return [Scalar(_numeral(value, is_bare)) for value in values]

    wanted = tuple(test.argument for test in divisors if test.holds and test.argument != 1)
    unwanted = tuple(test.argument for test in divisors if not test.holds)
    places = None
    if wanted or unwanted:
        places = 0 if form == "integer" else min(map(decimal_places, wanted)) if wanted else 6
    for test in divisors:
        if decimal_places(test.argument) and test.argument.as_integer_ratio()[1] > 1024:
            narrow(test.place, test.keyword, "multiples that fail a validator's floating-point division are left out")
    shapes = []
    for span in _spans(facet):
        multiples = None if places is None else Multiples(span, wanted, unwanted, digits, places)
        shapes.append(Scalar(number_regex(span, form, digits, places), multiples))
    return [shape for shape in shapes if shape.spelling is not NOTHING]


def _numeral(value: float, is_bare: bool) -> Regex:
    if value % 1:
        return text(repr(value))
    return either(text(str(int(value))), NOTHING if is_bare or abs(value) > 2**53 else text(f"{int(value)}.0"))


def _spans(facet: Facet) -> list[Range]:
    """The range that the bounds leave, cut at each excluded value."""
    lows, highs = (
        [Bound(test.argument, test.keyword != end) for test in facet.of(Test) if test.keyword.lower().endswith(end)]
        for end in ("minimum", "maximum")
    )
    whole = Range(max(lows, default=None), min(highs, key=lambda bound: (bound.value, not bound.is_open), default=None))
    cuts = [
        Bound(value, True)
        for value in sorted(set(_excluded(facet)))
        if not isinstance(value, str) and whole.holds(value)
    ]
    return [Range(low, high) for low, high in pairwise([whole.low, *cuts, whole.high])]
