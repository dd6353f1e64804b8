"""Random GBNF grammars admit exactly the token sequences that an independent enumeration of their language has.

A grammar is drawn as a tree. The product gets its text, spelt at random, and the oracle gets the tree.
"""

import functools
import itertools
import os
import random

import pytest

from surefoot import GrammarError
from surefoot.structured.backends.select import make_backend
from surefoot.structured.compile.pipeline import compile_constraint
from surefoot.structured.constraint import Constraint
from surefoot.structured.tokens.bitmask import allows

MAX_LENGTH = 4  # characters
ALPHABET = "a-é"
TOKENS = [*ALPHABET, "aa", "a-", "-éa"]
ONE_BYTE_TOKENS = {0, 1}
NAMES = ["root", "true", "1st", "a-b"]
NUM_GRAMMARS = int(os.environ.get("SUREFOOT_RANDOM_GRAMMARS", 60))
get_backend = functools.cache(lambda name: make_backend(name, [token.encode() for token in TOKENS]))


def draw(rng, names, has_tokens, depth):
    kinds = ["text", "text", "class", "rule", "rule", "dot", *["token"] * has_tokens]
    kind = rng.choice(kinds + ["sequence", "choice", "repeat"] * (2 * depth))
    match kind:
        case "text":
            return kind, "".join(rng.choices(ALPHABET, k=rng.choice([0, 1, 1, 1, 2])))
        case "class":
            return kind, rng.random() < 0.3, rng.sample(ALPHABET, rng.randint(1, 2))
        case "rule":
            return kind, rng.choice(names)
        case "token":
            return kind, rng.random() < 0.3, rng.randrange(len(TOKENS))
        case "repeat":
            counts = rng.choice([(0, 1), (0, None), (1, None), (0, 0), (2, 2), (1, 3), (0, 2), (2, None), (0, 9)])
            return kind, draw(rng, names, has_tokens, depth - 1), *counts
        case "dot":
            return (kind,)
    return kind, *(draw(rng, names, has_tokens, depth - 1) for _ in range(rng.randint(2, 3)))


def spell_char(rng, char):
    return rng.choice([r"\-" if char == "-" else char, rf"\x{ord(char):02x}", rf"\u{ord(char):04X}"])


def spell(rng, node):
    match node:
        case "text", text:
            return '"' + "".join(spell_char(rng, char) for char in text) + '"'
        case "class", is_negated, chars:
            return "[" + "^" * is_negated + "".join(spell_char(rng, char) for char in chars) + "]"
        case "rule", name:
            return name
        case "token", is_negated, token:
            return "!" * is_negated + f"<[{token}]>"
        case ("dot",):
            return "."
        case "repeat", part, low, high:
            short = {(0, 1): "?", (0, None): "*", (1, None): "+", (2, 2): "{2}"}.get((low, high))
            return spell(rng, part) + (short or f"{{{low}, {'' if high is None else high}}}")
    separator = rng.choice([" ", " # )\n "]) if node[0] == "sequence" else rng.choice(["|", " |\n"])
    return "(" + separator.join("" if part == ("text", "") else spell(rng, part) for part in node[1:]) + ")"


def as_whole_token(token):
    """How the oracle writes a token that the grammar asked for as such: in as many characters as its text has."""
    return str(token).ljust(len(TOKENS[token]), "_")


def joined(firsts, seconds):
    by_length = [[text for text in seconds if len(text) <= limit] for limit in range(MAX_LENGTH + 1)]
    return {first + second for first in firsts for second in by_length[MAX_LENGTH - len(first)]}


def texts_of(node, known):
    """The texts of up to `MAX_LENGTH` characters that a node derives, given those known for each rule."""
    match node:
        case "text", text:
            return {text}
        case "class", is_negated, chars:
            return {char for char in ALPHABET if (char in chars) != is_negated}
        case "rule", name:
            return known[name]
        case "token", is_negated, token:
            return {as_whole_token(other) for other in range(len(TOKENS)) if (other == token) != is_negated}
        case ("dot",):
            return set(ALPHABET)
        case "repeat", part, low, high:
            items = texts_of(part, known)
            powers = list(itertools.accumulate([items] * MAX_LENGTH, joined, initial={""}))
            return set().union(*powers[low : None if high is None else high + 1])
    parts = [texts_of(part, known) for part in node[1:]]
    return functools.reduce(joined, parts) if node[0] == "sequence" else set().union(*parts)


def language(rules):
    known = {name: set() for name in rules}
    while (grown := {name: texts_of(body, known) for name, body in rules.items()}) != known:
        known = grown
    return known["root"]


def sequences_after(prefix):
    yield prefix
    room = MAX_LENGTH - sum(len(TOKENS[token]) for token in prefix)
    for token, text in enumerate(TOKENS):
        if len(text) <= room:
            yield from sequences_after((*prefix, token))


SEQUENCES = list(sequences_after(()))


def expected_sequences(rules):
    texts = language(rules)
    readings = {
        sequence: itertools.product(*((TOKENS[token], as_whole_token(token)) for token in sequence))
        for sequence in SEQUENCES
    }
    return {sequence for sequence in SEQUENCES if any("".join(parts) in texts for parts in readings[sequence])}


def admitted_sequences(recognizer, prefix=()):
    mask = recognizer.compute_mask()
    if allows(mask, len(TOKENS)):
        yield prefix
    room = MAX_LENGTH - sum(len(TOKENS[token]) for token in prefix)
    for token, text in enumerate(TOKENS):
        if len(text) <= room and allows(mask, token):
            assert recognizer.consume_token(token)
            yield from admitted_sequences(recognizer, (*prefix, token))
            recognizer.rollback(1)


def test_a_token_that_runs_on_past_a_repeat_is_checked_to_its_end():
    job = Constraint(grammar='root ::= [^a]{2,} [^-a] "-"', backend="xgrammar").job
    recognizer = get_backend("xgrammar").load(compile_constraint(job, get_backend).compiled)()
    assert not allows(recognizer.compute_mask(), TOKENS.index("-éa"))


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ('root ::= ("a" | b) [^-] "é"\nb ::= [-é]', False),
        ('root ::= .? [^-a] "é"', False),
        ('root ::= ("a" | "é" root) [\\u042d] "é" | ("a" | "é") [\\u0420-\\u044f] "é"', False),
        ('root ::= ("a" | "é") [+-\\u0100] "é"', True),
    ],
)
def test_a_class_beyond_one_byte_is_exact_after_a_group(text, is_allowed):
    job = Constraint(grammar=text, backend="xgrammar").job
    recognizer = get_backend("xgrammar").load(compile_constraint(job, get_backend).compiled)()
    assert allows(recognizer.compute_mask(), TOKENS.index("a-")) == is_allowed


@pytest.mark.parametrize(
    ("backend", "has_tokens"), [("auto", False), ("auto", True), ("xgrammar", False), ("guidance", False)]
)
def test_a_random_grammar_admits_its_language(backend, has_tokens):
    rng = random.Random(f"{backend} {has_tokens}")
    num_with_texts = 0
    for _ in range(NUM_GRAMMARS):
        names = NAMES[: rng.randint(1, len(NAMES))]
        rules = {name: draw(rng, names, has_tokens, depth=3) for name in names}
        text = "\n".join(f"{name} ::= {spell(rng, body)}" for name, body in rules.items())
        expected = expected_sequences(rules)
        try:
            result = compile_constraint(Constraint(grammar=text, backend=backend).job, get_backend)
        except GrammarError as error:
            assert "can never finish" in str(error), text  # noqa: PT017
            assert not expected, text
            continue
        recognizer = get_backend(result.backend).load(result.compiled)()
        admitted = set(admitted_sequences(recognizer))
        assert admitted <= expected, text
        # xgrammar may lose a reading where a token of several bytes can be read both as a token and as text.
        missing = {sequence for sequence in expected - admitted if not has_tokens or set(sequence) <= ONE_BYTE_TOKENS}
        assert not missing, text
        num_with_texts += bool(expected)
    assert num_with_texts > NUM_GRAMMARS // 2
