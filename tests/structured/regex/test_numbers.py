"""Random ranges of numbers against Python's comparisons."""

import operator
import random

import pytest

from surefoot import compile_grammar

BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def random_range(rng):
    def number():
        return round(rng.uniform(-1, 1) * 10 ** rng.randint(-1, 4), rng.choice([None, 1, 3]))

    return sorted([number(), number()])


def has_an_integer_inside(seed):
    low, high = random_range(random.Random(seed))
    return high - low >= 2


@pytest.mark.parametrize("seed", [seed for seed in range(150) if has_an_integer_inside(seed)])
def test_a_range_admits_the_numbers_in_it_and_no_others(seed):
    rng = random.Random(seed)
    low, high = random_range(rng)
    keywords = rng.sample(list(BOUNDS), rng.randint(1, 2))
    bounds = {keyword: high if keyword.lower().endswith("maximum") else low for keyword in keywords}
    json_type = rng.choice(["integer", "number"])
    grammar = compile_grammar({"json": {"type": json_type, **bounds}})
    for center in (low, high, 0, 10, -100, rng.uniform(low, high)):
        for offset in (0, 0.001, -0.001, 0.1, -0.1, 1, -1):
            places = 0 if json_type == "integer" else rng.choice([0, 1, 3, 5])
            text = f"{center + offset:.{places}f}"
            is_negative_zero = float(text) == 0 and text.startswith("-")
            if not is_negative_zero:
                is_in_range = all(BOUNDS[keyword](float(text), bound) for keyword, bound in bounds.items())
                assert grammar.admits(text) == is_in_range, (json_type, bounds, text)
