"""`multipleOf`, which the guard checks by arithmetic. "Numeral" and "scaled value" are as in `numbers`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, product

from surefoot.structured.regex.numbers import Interval, as_written, to_numeral
from surefoot.structured.regex.regex import Regex

_MAX_FLOAT_PLACES = 400  # more decimal places than the repr of any float has
_CANDIDATES_PER_LAYOUT = 32


def is_multiple(number: float, divisor: float) -> bool | None:
    """Whether `number` is a multiple of `divisor`.

    None where exact arithmetic and the floating-point test of validators disagree, as on 0.07 and 0.01.
    """
    exactly = as_written(number) % as_written(divisor) == 0
    try:
        in_floats = (number / divisor).is_integer() if isinstance(divisor, float) else number % divisor == 0
    except OverflowError:
        return None
    return exactly if exactly == in_floats else None


def decimal_places(number: float) -> int:
    denominator = as_written(number).denominator
    return next(places for places in range(_MAX_FLOAT_PLACES) if 10**places % denominator == 0)


@dataclass(frozen=True)
class Multiples:
    """The numbers in an interval that are multiples of all the `divisors`, and of none of the `non_divisors`."""

    interval: Interval
    divisors: tuple[float, ...]
    non_divisors: tuple[float, ...]
    max_digits: int
    max_places: int

    def accepts(self, numeral: str) -> bool:
        """Checks divisibility alone. The number's regex checks the interval."""
        number = float(numeral) if "." in numeral else int(numeral)
        if as_written(number) != Fraction(numeral):  # it has more digits than a float keeps
            return False
        if not all(is_multiple(number, divisor) for divisor in self.divisors):
            return False
        return all(is_multiple(number, divisor) is False for divisor in self.non_divisors)

    def shortest_completion(self, prefix: str, rest: Regex) -> str | None:
        """A shortest text that `rest` matches and that turns `prefix` into an accepted numeral."""
        for signed_prefix in (prefix,) if prefix else ("", "-"):
            for numeral in self._candidates(signed_prefix):
                completion = numeral[len(prefix) :]
                if numeral.startswith(prefix) and rest.matches(completion) and self.accepts(numeral):
                    return completion
        return None

    def _candidates(self, prefix: str) -> Iterator[str]:
        """The first few multiples that start with `prefix`, for each layout from the shortest to the longest.

        A layout is a number of further digits before the point, and a number of decimal places.
        """
        sign = "-" if prefix.startswith("-") else ""
        whole, point, decimals = prefix.removeprefix("-").partition(".")
        max_width = len(str(max(map(abs, self.interval.scaled_limits(self.max_digits, 0)))))
        max_extra_digits = 0 if point else max_width - len(whole)
        layouts = product(range(max_extra_digits + 1), range(len(decimals), self.max_places + 1))
        for extra_digits, places in sorted(layouts, key=_layout_length):
            low, high = self.interval.scaled_limits(self.max_digits, places)
            if sign:
                low, high = -high, -low
            # The scaled magnitudes that start with the prefix are `count` consecutive integers from `first`.
            count = 10 ** (extra_digits + places - len(decimals))
            first = int(whole + decimals or 0) * count
            step = math.lcm(*((as_written(divisor) * 10**places).numerator for divisor in self.divisors))
            first_multiple = -(-max(first, low) // step) * step  # rounded up
            multiples = range(first_multiple, min(first + count, high + 1), step)
            for scaled in islice(multiples, _CANDIDATES_PER_LAYOUT):
                yield sign + to_numeral(scaled, places)


def _layout_length(layout: tuple[int, int]) -> int:
    extra_digits, places = layout
    return extra_digits + len(".") + places if places else extra_digits
