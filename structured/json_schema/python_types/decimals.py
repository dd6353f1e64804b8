"""The schema of a `Decimal`, which pydantic reads from a JSON number or from a string."""

import operator
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from surefoot.structured.regex.numbers import PLACES_KEYWORD

_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


class _Digits(NamedTuple):
    """The most digits before the point and after it. None is no limit."""

    whole: int | None
    places: int | None


def decimal_schema(core: Mapping[str, Any]) -> dict[str, Any]:
    """A number, or a string if no bound or divisor applies, as only a number can be held to those."""
    rules = {keyword: _as_number(core[name]) for name, keyword in _KEYWORDS.items() if core.get(name) is not None}
    places = core.get("decimal_places")
    if core.get("multiple_of") is not None:
        _, digits, exponent = Decimal(str(core["multiple_of"])).normalize().as_tuple()
        if digits == (1,) and int(exponent) < 0:  # such as cents, where `multipleOf` would leave out 19.99
            places = -int(exponent) if places is None else min(places, -int(exponent))
        else:
            rules["multipleOf"] = _as_number(core["multiple_of"])
    splits = _splits(core.get("max_digits"), places, is_fixed=core.get("decimal_places") is not None)
    forms = [_number(rules, split) for split in splits]
    if not rules:
        forms.append({"type": "string", "pattern": f"^-?({'|'.join(map(_numeral, splits))})$"})
    elif splits[0].whole == 0 and _admits_zero(core):
        forms.append({"const": "0.0"})
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _admits_zero(core: Mapping[str, Any]) -> bool:
    return all(getattr(operator, name)(0, core[name]) for name in _KEYWORDS if core.get(name) is not None)


def _splits(max_digits: int | None, places: int | None, is_fixed: bool) -> list[_Digits]:
    """The ways to share the digits between the two sides of the point. `is_fixed` keeps `places` for the fraction."""
    if max_digits is None:
        return [_Digits(None, places)]
    most_places = max_digits if places is None else min(places, max_digits)
    return [_Digits(max_digits - count, count) for count in range(most_places if is_fixed else 0, most_places + 1)]


def _number(rules: Mapping[str, float], digits: _Digits) -> dict[str, Any]:
    number: dict[str, Any] = {"type": "number", **rules}
    if digits.whole is not None:
        limit = 10**digits.whole
        number["exclusiveMinimum"] = max(rules.get("exclusiveMinimum", -limit), -limit)
        number["exclusiveMaximum"] = min(rules.get("exclusiveMaximum", limit), limit)
    if digits.whole == 0:  # pydantic counts the digit of a bare 0
        number["not"] = {"const": 0}
    if digits.places is not None:
        number[PLACES_KEYWORD] = digits.places
    return number


def _numeral(digits: _Digits) -> str:
    fraction = "" if digits.places == 0 else rf"(\.\d{_up_to(digits.places)})"
    if digits.whole == 0:
        return f"0{fraction}"
    return rf"\d{_up_to(digits.whole)}{fraction and fraction + '?'}"


def _up_to(count: int | None) -> str:
    return "+" if count is None else f"{{1,{count}}}"


def _as_number(value: Any) -> float:
    return int(value) if value == int(value) else float(value)
