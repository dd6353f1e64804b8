"""Finds the values that are too large to generate, which would use up the compiler's memory or time."""

import sys

from surefoot.structured.json_schema.conjunction import Conjunction
from surefoot.structured.json_schema.predicates import ContainsCount, ScalarAssertion

TOO_LARGE = "it asks for a value that is too large to generate"
MAX_MINIMUMS = {
    "minLength": 1_000_000,
    "minItems": 100_000,
    "minContains": 100_000,
    "minProperties": 100_000,
    "minimum": sys.float_info.max / 2,
}
_SIZE_KEYWORDS = {"string": "minLength", "array": "minItems", "object": "minProperties"}


def oversized_keyword(conjunction: Conjunction) -> str | None:
    """The keyword that makes every instance of the conjunction too large, if there is one."""
    keyword = _SIZE_KEYWORDS.get(conjunction.json_type)
    if keyword is not None and conjunction.size.minimum > MAX_MINIMUMS[keyword]:
        return keyword
    if any(count.minimum > MAX_MINIMUMS["minContains"] for count in conjunction.get(ContainsCount)):
        return "minContains"
    for bound in conjunction.get(ScalarAssertion):
        if bound.keyword in ("minimum", "exclusiveMinimum") and bound.argument > MAX_MINIMUMS["minimum"]:
            return bound.keyword
        if bound.keyword in ("maximum", "exclusiveMaximum") and -bound.argument > MAX_MINIMUMS["minimum"]:
            return bound.keyword
    return None
