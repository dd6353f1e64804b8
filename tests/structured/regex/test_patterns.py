"""Random patterns against Python's `re`."""

import functools
import json
import random
import re

import pytest

from surefoot import GrammarError, compile_grammar

SEEDS = range(300)
ATOMS = [
    *"ab.é-",
    *(r"\d", r"\W", r"\S", r"[\^a]", r"\x41b", "[^]a]", r"[^\w\s]", "[a-cé]", r"\\", '"', r"\n", r"\.", "[^é]"),
]
QUANTIFIERS = ["", "", "", "?", "*", "+", "{2}", "{1,3}", "{2,}", "{0}", "+?"]
TRICKY_CHARS = 'abcA^]é-7 ."\\\n\t\x1f٣ϓ'
PORTABLE_CHARS = "abc7."  # on these, every dialect agrees


def random_pattern(rng, depth=2):
    def term():
        if depth and rng.random() < 0.35:
            atom = "|".join(random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 2)))
        else:
            atom = rng.choice(ATOMS)
        return f"({atom}){rng.choice(QUANTIFIERS)}"

    look_ahead = ""
    if depth == 2 and rng.random() < 0.2:
        look_ahead = f"(?{rng.choice('=!')}{random_pattern(rng, 0)}{rng.choice(['', '$'])})"
    return look_ahead + "".join(term() for _ in range(rng.randint(1, 3)))


def as_json(text):
    return json.dumps(text, ensure_ascii=False)


@functools.cache
def check_seed(seed):
    """Returns how many texts of tricky characters were admitted, or None if the pattern was refused."""
    rng = random.Random(seed)
    pattern = rng.choice(["", "^"]) + random_pattern(rng) + rng.choice(["", "$"])
    constraint, encode, is_valid = [
        ({"regex": pattern}, str, lambda text: re.fullmatch(pattern, text)),
        ({"json": {"type": "string", "pattern": pattern}}, as_json, lambda text: re.search(pattern, text)),
        ({"json": {"type": "string", "not": {"pattern": pattern}}}, as_json, lambda text: not re.search(pattern, text)),
    ][seed % 3]
    try:
        grammar = compile_grammar({**constraint, "backend": "xgrammar" if seed % 10 == 0 else "auto"})
    except GrammarError:
        return None  # it matches nothing, or is too complex to negate

    num_admitted = 0
    for _ in range(40):
        text = "".join(rng.choices(TRICKY_CHARS, k=rng.randint(0, 4)))
        if grammar.admits(encode(text)):
            num_admitted += 1
            assert is_valid(text), (constraint, text)
        text = "".join(rng.choices(PORTABLE_CHARS, k=rng.randint(0, 4)))
        assert grammar.admits(encode(text)) == bool(is_valid(text)), (constraint, text)
    return num_admitted


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_pattern_admits_what_python_matches_and_nothing_else(seed):
    check_seed(seed)


def test_the_seeds_together_cover_enough():
    results = [check_seed(seed) for seed in SEEDS]
    assert sum(filter(None, results)) > 2000
    assert results.count(None) < 60
