"""The JSON numbers in a range, as a regex.

A numeral is the text of a number. Arithmetic here is in fixed point: with `places` decimal places, the scaled value of
a number is the integer `number * 10**places`.
"""

import functools
import math
import sys
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from typing import Literal, NamedTuple

from surefoot.structured.regex import patterns
from surefoot.structured.regex.regex import (
    EPSILON,
    NOTHING,
    Regex,
    char_class,
    concat,
    intersection,
    literal,
    one_of,
    optional,
    repeat,
    union,
)

NumberForm = Literal["any", "integer", "non_integer"]
PLACES_KEYWORD = "x-decimal-places"
"""In a schema, the most digits after a number's point. Such a number has no exponent."""

_DIGIT = one_of("0123456789")
# A non-integer gets few enough digits that the float nearest to it is not an integer either.
_NON_INTEGER_DIGITS = 9
_NON_INTEGER_PLACES = 6
# The patterns for a negative and a positive exponent, each with the extremes of the magnitudes that it can express.
_EXPONENTS = ((r"-(0?[1-9]|[1-9]\d)", (1e-99, 1)), (r"\+?\d\d?", (1, 1e100)))


class Bound(NamedTuple):
    value: float
    is_exclusive: bool


@dataclass(frozen=True)
class Interval:
    low: Bound | None = None
    high: Bound | None = None

    def contains(self, value: float) -> bool:
        low = self.low
        high = self.high
        is_above_low = low is None or (value > low.value if low.is_exclusive else value >= low.value)
        is_below_high = high is None or (value < high.value if high.is_exclusive else value <= high.value)
        return is_above_low and is_below_high

    def scaled_limits(self, max_digits: int, places: int) -> tuple[int, int]:
        """The lowest and highest scaled value in the interval that has at most `max_digits` before the point.

        An interval that lies wholly beyond `max_digits` gets as many digits as it needs.
        """
        low = None if self.low is None else _lowest_scaled(self.low, places)
        high = None if self.high is None else -_lowest_scaled(Bound(-self.high.value, self.high.is_exclusive), places)
        min_magnitude = max(0, low or 0, -(high or 0))
        limit = 10 ** max(max_digits + places, len(str(min_magnitude))) - 1
        return (-limit if low is None else max(low, -limit)), (limit if high is None else min(high, limit))


def as_written(number: float) -> Fraction:
    """The decimal that the schema's author wrote, rather than the float nearest to it."""
    return Fraction(number) if isinstance(number, int) else Fraction(repr(number))


def to_numeral(scaled: int, places: int) -> str:
    """The numeral of a scaled value that is not negative."""
    digits = str(scaled).zfill(places + 1)
    return f"{digits[:-places]}.{digits[-places:]}" if places else digits


@functools.lru_cache(1024)
def number_regex(interval: Interval, form: NumberForm, max_digits: int, max_places: int | None = None) -> Regex:
    """The numerals in the interval that have at most `max_digits` on each side of the point.

    With `max_places`, they have at most that many decimals instead, and no exponent.
    """
    if interval == Interval() and form == "any" and max_places is None:
        # The commonest case. This regex is a fifth of the size of the general one.
        return patterns.fullmatch_regex(
            rf"-?(0|[1-9]\d{{0,{max_digits - 1}}})(\.\d{{1,{max_digits}}})?([eE][+-]?\d\d?)?"
        )
    if form == "integer" or max_places == 0:
        return _fixed_point(interval, max_digits, 0)
    places = max_places or max_digits
    if form == "non_integer":
        numerals = _fixed_point(interval, _NON_INTEGER_DIGITS, min(_NON_INTEGER_PLACES, places))
        return intersection(numerals, patterns.fullmatch_regex(rf"-?\d{{1,{_NON_INTEGER_DIGITS}}}\.\d*[1-9]\d*"))
    scientific = NOTHING if max_places else _scientific(interval, max_digits)
    return union(_fixed_point(interval, max_digits, 0), _fixed_point(interval, max_digits, places), scientific)


def _lowest_scaled(bound: Bound, places: int) -> int:
    """The lowest scaled value that satisfies a lower bound once a JSON parser has read it.

    A parser reads a numeral with decimals as a float, so 1.00000000000000000001 is not above 1.
    """
    if places == 0:
        return math.floor(bound.value) + 1 if bound.is_exclusive else math.ceil(bound.value)
    nearest = float(max(-sys.float_info.max, min(bound.value, sys.float_info.max / 2)))
    if nearest < bound.value or (bound.is_exclusive and nearest == bound.value):
        nearest = math.nextafter(nearest, math.inf)
    return math.ceil(as_written(nearest) * Fraction(10) ** places)


def _scientific(interval: Interval, max_digits: int) -> Regex:
    """Numerals with an exponent, for each sign of number and of exponent whose values all lie in the interval."""
    mantissa = rf"[1-9](\.\d{{1,{max_digits}}})?[eE]"
    return union(
        *(
            patterns.fullmatch_regex(sign + mantissa + exponent)
            for sign, (exponent, extremes) in product(("", "-"), _EXPONENTS)
            if all(interval.contains(-extreme if sign else extreme) for extreme in extremes)
        )
    )


def _fixed_point(interval: Interval, max_digits: int, places: int) -> Regex:
    """The numerals in the interval that have 1 to `places` decimals, or no point if `places` is 0."""
    low, high = interval.scaled_limits(max_digits, places)
    positive = _unsigned(max(0, low), high, places)
    negative = _unsigned(max(0, -high), -low, places) if low < 0 else NOTHING
    if negative is positive:
        return concat(optional(literal("-")), positive)
    return union(positive, concat(literal("-"), negative))


def _unsigned(low: int, high: int, places: int) -> Regex:
    """The numerals for the scaled values from `low` to `high`, neither of which is negative."""
    if low > high:
        return NOTHING
    first = to_numeral(low, places)
    last = to_numeral(high, places)
    if len(first) == len(last):
        return _between(first, last)

    # Split by the width before the point: as narrow as `first`, the widths that are wholly in range, as wide as `last`.
    first_width = len(first.partition(".")[0])
    last_width = len(last.partition(".")[0])
    last_is_all_nines = not last.strip("9.")
    max_full_width = last_width if last_is_all_nines else last_width - 1
    decimals = concat(literal("."), repeat(_DIGIT, 1, places)) if places else EPSILON
    return union(
        _between(first, to_numeral(10 ** (first_width + places) - 1, places)),
        concat(one_of("123456789"), repeat(_DIGIT, first_width, max_full_width - 1), decimals),
        NOTHING if last_is_all_nines else _between(to_numeral(10 ** (last_width + places - 1), places), last),
    )


def _between(low: str, high: str, place: int = 0) -> Regex:
    """The digit strings from `low` to `high`, which have the same length and their point at the same index.

    `place` is the decimal place of their first character, or 0 before the point. After its first decimal, a numeral may
    end wherever padding it with zeros would keep it in range.
    """
    if not low:
        return EPSILON
    if low[0] == ".":
        return concat(literal("."), _between(low[1:], high[1:], 1))

    min_decimals = 1 if place == 1 else 0
    if not low.strip("0.") and not high.strip("9."):  # any digits will do
        if place:
            return repeat(_DIGIT, min_decimals, len(low))
        whole, point, fraction = low.partition(".")
        decimals = concat(literal("."), repeat(_DIGIT, 1, len(fraction))) if point else EPSILON
        return concat(repeat(_DIGIT, len(whole), len(whole)), decimals)
    if place and not high.strip("0"):
        return repeat(literal("0"), min_decimals, len(high))

    numerals = _split_on_first_digit(low, high, place + 1 if place else 0)
    return optional(numerals) if place > 1 and not low.strip("0") else numerals


def _split_on_first_digit(low: str, high: str, next_place: int) -> Regex:
    """The recursive step of `_between`. Only the lowest and the highest first digit limit the digits after them."""
    if low[0] == high[0]:
        return concat(literal(low[0]), _between(low[1:], high[1:], next_place))
    zeros = "".join(char if char == "." else "0" for char in low[1:])
    nines = zeros.replace("0", "9")
    first_free = ord(low[0])
    last_free = ord(high[0])
    lowest = middle = highest = NOTHING
    if low[1:] != zeros:
        lowest = concat(literal(low[0]), _between(low[1:], nines, next_place))
        first_free += 1
    if high[1:] != nines:
        highest = concat(literal(high[0]), _between(zeros, high[1:], next_place))
        last_free -= 1
    if first_free <= last_free:
        middle = concat(char_class([(first_free, last_free)]), _between(zeros, nines, next_place))
    return union(lowest, middle, highest)
