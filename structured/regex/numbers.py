"""JSON numbers in a range, as a regular expression; and multiples, which are checked by arithmetic."""

import functools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, product
from typing import Literal, NamedTuple

from surefoot.structured.regex import patterns
from surefoot.structured.regex.regex import (
    EMPTY,
    NOTHING,
    Regex,
    both,
    chars,
    either,
    one_of,
    optional,
    repeat,
    seq,
    text,
)

Form = Literal["any", "integer", "fraction"]
_DIGIT = one_of("0123456789")


class Bound(NamedTuple):
    value: float
    is_open: bool


def exact(number: float) -> Fraction:
    """The decimal that the schema's author wrote, rather than the float nearest to it."""
    return Fraction(number) if isinstance(number, int) else Fraction(repr(number))


def _floor(bound: Bound, places: int) -> int:
    """The least count of 10**-places that a JSON reader finds to be within a lower bound. It reads a number with
    decimals as a float, so 1.00000000000000000001 is not above 1."""
    if places == 0:
        return math.floor(bound.value) + 1 if bound.is_open else math.ceil(bound.value)
    nearest = float(max(-sys.float_info.max, min(bound.value, sys.float_info.max / 2)))
    if nearest < bound.value or (bound.is_open and nearest == bound.value):
        nearest = math.nextafter(nearest, math.inf)
    return math.ceil(exact(nearest) * Fraction(10) ** places)


def _between(low: str, high: str, decimals: int = 0) -> Regex:
    """Numerals from `low` to `high`, which have one layout. `decimals` counts those already past, and the point;
    after the first, a numeral may end wherever zeros would do for the rest."""
    if not low:
        return EMPTY
    if low[0] == ".":
        return seq(text("."), _between(low[1:], high[1:], 1))
    if not low.strip("0.") and not high.strip("9."):
        whole, point, fraction = low.partition(".")
        if decimals:
            return repeat(_DIGIT, int(decimals == 1), len(low))
        return seq(repeat(_DIGIT, len(whole), len(whole)), text(point), repeat(_DIGIT, len(point), len(fraction)))
    if decimals and not high.strip("0"):
        return repeat(text("0"), int(decimals == 1), len(high))
    zeros, nines = ("".join(char if char == "." else digit for char in low[1:]) for digit in "09")
    later = decimals and decimals + 1
    if low[0] == high[0]:
        numerals = seq(text(low[0]), _between(low[1:], high[1:], later))
    else:
        first, last = ord(low[0]) + (low[1:] != zeros), ord(high[0]) - (high[1:] != nines)
        numerals = either(
            seq(text(low[0]), _between(low[1:], nines, later)) if low[1:] != zeros else NOTHING,
            seq(chars([(first, last)]), _between(zeros, nines, later)) if first <= last else NOTHING,
            seq(text(high[0]), _between(zeros, high[1:], later)) if high[1:] != nines else NOTHING,
        )
    return optional(numerals) if decimals > 1 and not low.strip("0") else numerals


def _numeral(count: int, places: int) -> str:
    digits = str(count).zfill(places + 1)
    return f"{digits[:-places]}.{digits[-places:]}" if places else digits


def _magnitudes(low: int, high: int, places: int) -> Regex:
    """Numerals without a sign, for `low` to `high` times 10**-places."""
    if low > high:
        return NOTHING
    first, last = _numeral(low, places), _numeral(high, places)
    if len(first) == len(last):
        return _between(first, last)
    point = places + bool(places)
    short, long = len(first) - point, len(last) - point
    decimals = seq(text("."), repeat(_DIGIT, 1, places)) if places else EMPTY
    ends_full = not last.strip("9.")
    return either(
        _between(first, _numeral(10 ** (short + places) - 1, places)),
        seq(one_of("123456789"), repeat(_DIGIT, short, long - 1 if ends_full else long - 2), decimals),
        NOTHING if ends_full else _between(_numeral(10 ** (long + places - 1), places), last),
    )


@dataclass(frozen=True)
class Range:
    low: Bound | None = None
    high: Bound | None = None

    def holds(self, value: float) -> bool:
        above = self.low is None or (value > self.low.value if self.low.is_open else value >= self.low.value)
        return above and (
            self.high is None or (value < self.high.value if self.high.is_open else value <= self.high.value)
        )

    def counts(self, digits: int, places: int) -> tuple[int, int]:
        """The least and most count of 10**-places. A range beyond the limit on digits gets as many as it needs."""
        low = None if self.low is None else _floor(self.low, places)
        high = None if self.high is None else -_floor(Bound(-self.high.value, self.high.is_open), places)
        nearest = max(0, low or 0, -(high or 0))
        limit = 10 ** max(digits + places, len(str(nearest))) - 1
        return -limit if low is None else max(low, -limit), limit if high is None else min(high, limit)

    def _numerals(self, digits: int, places: int) -> Regex:
        low, high = self.counts(digits, places)
        positive = _magnitudes(max(0, low), high, places)
        negative = _magnitudes(max(0, -high), -low, places) if low < 0 else NOTHING
        return (
            seq(optional(text("-")), positive) if negative is positive else either(positive, seq(text("-"), negative))
        )

    def _exponents(self, digits: int) -> Regex:
        """Scientific notation, for those signs of number and exponent whose every value is in the range."""
        mantissa = rf"[1-9](\.\d{{1,{digits}}})?[eE]"
        kinds = ((r"-(0?[1-9]|[1-9]\d)", (1e-99, 1)), (r"\+?\d\d?", (1, 1e100)))
        return either(
            *(
                patterns.whole(sign + mantissa + exponent)
                for sign, (exponent, ends) in product(("", "-"), kinds)
                if all(self.holds(-end if sign else end) for end in ends)
            )
        )


@functools.lru_cache(1024)
def number_regex(span: Range, form: Form, digits: int, places: int | None = None) -> Regex:
    """At most `digits` on each side of the point. With `places`, that many decimals at most, and no exponent."""
    if span == Range() and form == "any" and places is None:  # the commonest case, in a fifth of the text
        return patterns.whole(rf"-?(0|[1-9]\d{{0,{digits - 1}}})(\.\d{{1,{digits}}})?([eE][+-]?\d\d?)?")
    if form == "integer" or places == 0:
        return span._numerals(digits, 0)
    if form == "fraction":  # few enough digits that the float is not whole either
        return both(span._numerals(9, min(6, places or digits)), patterns.whole(r"-?\d{1,9}\.\d*[1-9]\d*"))
    exponents = NOTHING if places else span._exponents(digits)
    return either(span._numerals(digits, 0), span._numerals(digits, places or digits), exponents)


def is_multiple(number: float, divisor: float) -> bool | None:
    """None where exact arithmetic and the floating-point test of validators disagree, as on 0.07 and 0.01."""
    exactly = exact(number) % exact(divisor) == 0
    try:
        roughly = (number / divisor).is_integer() if isinstance(divisor, float) else number % divisor == 0
    except OverflowError:
        return None
    return exactly if exactly == roughly else None


def decimal_places(number: float) -> int:
    denominator = exact(number).denominator
    return next(places for places in range(400) if 10**places % denominator == 0)


@dataclass(frozen=True)
class Multiples:
    """Numbers in a range that are multiples of some divisors, and not of others."""

    span: Range
    wanted: tuple[float, ...]
    unwanted: tuple[float, ...]
    digits: int
    places: int

    def holds(self, numeral: str) -> bool:
        number = float(numeral) if "." in numeral else int(numeral)
        if exact(number) != Fraction(numeral):
            return False
        return all(is_multiple(number, divisor) for divisor in self.wanted) and all(
            is_multiple(number, divisor) is False for divisor in self.unwanted
        )

    def ending(self, start: str, rest: Regex) -> str | None:
        """A shortest way to finish the numeral `start`, among those that `rest` matches."""
        for signed in (start,) if start else ("", "-"):
            for numeral in self._candidates(signed):
                if numeral.startswith(start) and rest.matches(numeral[len(start) :]) and self.holds(numeral):
                    return numeral[len(start) :]
        return None

    def _candidates(self, start: str) -> Iterator[str]:
        """For each layout, the first few multiples among the numbers that begin with `start`."""
        sign = "-" * start.startswith("-")
        whole, point, decimals = start.removeprefix("-").partition(".")
        widest = len(str(max(map(abs, self.span.counts(self.digits, 0)))))
        layouts = product(range(1 if point else widest + 1 - len(whole)), range(len(decimals), self.places + 1))
        for more, places in sorted(layouts, key=lambda layout: sum(layout) + bool(layout[1])):
            low, high = self.span.counts(self.digits, places)
            low, high = (-high, -low) if sign else (low, high)
            scale = 10 ** (more + places - len(decimals))
            first = int(whole + decimals or 0) * scale
            step = math.lcm(*((exact(divisor) * 10**places).numerator for divisor in self.wanted))
            counts = range(-(-max(first, low) // step) * step, min(first + scale, high + 1), step)
            yield from (sign + _numeral(count, places) for count in islice(counts, 32))
