"""Patterns as generators write them, and the grammar and the last check against independent engines."""

import itertools
import json
import random
import re
import shutil
import subprocess

import pytest

from surefoot import GrammarError, compile_grammar
from surefoot.structured.json_schema.validator import SchemaValidator
from surefoot.structured.regex import patterns
from surefoot.structured.regex.char_sets import ranges_in
from surefoot.structured.regex.pattern_parser import parse_pattern
from surefoot.structured.regex.pattern_search import is_found

PATH = r"^(?!\.+(?:/|$))[\w.-]{1,40}(?:/(?!\.+(?:/|$))[\w.-]{1,40}){0,5}$"
# Each is a pattern, texts in which it is found, and texts in which it is not.
SCHEMA_CASES = [
    ("^[[:alnum:]]+$", ["m", "Ab3"], ["m]", "a-", ""]),
    ("^[[:upper:][:digit:]_-]+[^[:space:]][[:^alpha:]]$", ["A-1é!"], ["a-1x!", "A !", "Axx"]),
    (PATH, ["a/.b/c..", "a/b/c/d/e/f", "..a"], ["..", "a/../b", "a/.", "a/b/c/d/e/f/g", "a" * 41]),
    (r"^[\w.]+(?:/(?!\.+(?:/|$))[\w.-]{1,40})*$", ["a/.b" + "/c" * 9], ["a/../b", "a/" + "b" * 41]),
    (r"\bcat\b", ["cat", "a cat.", "。cat。"], ["cats", "bobcat", "écat"]),
    (r"^(?:\b\w+\b[ ,]*){2,3}$", ["ab cd", "a, b c "], ["abcd", "a b c d"]),
    (r"^(\b[A-Z]\w*\b\s*)+$", ["Ab Cd Ef"], ["Ab cd"]),
    (r"^\W*(?:\w+\b\W*){10,100}$", ["ab, " * 10, "a " * 99 + "a"], ["abc " * 9, "a " * 100 + "a"]),
    (r"^(?:\S+(?:\s+|$)){1,200}$", ["a", "a " * 199 + "b"], ["", "a " * 200 + "b"]),
    (r"^((?!\.\.)[a-z.]){1,64}@x$", ["a.b@x", "a" * 64 + "@x"], ["a..b@x", "a" * 65 + "@x"]),
    (r"\Bat", ["cat"], ["at", "a at"]),
    (r"^((?!password|secret|token|credential).)*$", ["pass word", ""], ["my secret!"]),
    (r"^(?:(?!--)[a-z-]){1,255}$", ["a-b", "a" * 255], ["a--b", "", "a" * 256]),
    (r"^(?:[a-z]|-(?=[a-z]))+\.txt$", ["a-b.txt"], ["a-.txt", "a--b.txt"]),
    (r"^(\d+(,|$))+$", ["1,22", "1,"], ["1,,2"]),
    (r"^\s*^a|(^|,)b", ["a", "b", "c,b"], [" a", "cb"]),
    (r"^\pL+\PL\p{^Lu}$", ["é猫1a"], ["11a", "a1A"]),
    (r"^[\pN-x\p{Script=Greek}]$", ["٣", "-", "λ"], ["a"]),
    (r"^\u{1F600}[\x{1F601}-\u{1F602}]\ud83d\ude03$", ["😀😂😃"], ["😀😀😃"]),
    (r"\Aab\z", ["ab"], ["ab\n", "abz"]),
    ("^[^]+$", ["a]\n"], [""]),
    ("^[^]*[a-c]$", ["]\na"], ["d"]),
    (r"^\[[^]]*\]$", ["[a]"], ["[a]]"]),
    ("^[^][]+$", ["a"], ["[", "]"]),
    ("^a[]?$", ["a"], ["a]"]),
    (r"^[\s\S][\w\W]\W$", ["\u00a0é。"], ["aaé"]),
    ("^(?i)жизнь[à-ö]$", ["ЖИзньÄ"], ["жизнь!"]),
    ("(?i)^[^é]$", ["猫"], ["É"]),
    (r"(?u)^\w+$", ["你好"], ["你 好"]),
    (r"^\Q1+1\E\cJ(?<n>x)$", ["1+1\nx"], ["11\nx"]),
    ("^a{e<=1}$", ["a{e<=1}"], ["b"]),
    ("(?x) ^ a # one [ letter\n b $", ["ab"], ["a b"]),
]
REGEX_CASES = [
    (r"(?u)\w+", ["你好", "é_1"], ["a b"]),
    (r"(?u)\d\s(?a:\w)", ["٣\u00a0a"], ["٣ é"]),
    (r"\d\w", ["1a"], ["٣a", "1é"]),
    ("(?i)straße|λόγος", ["STRAẞE", "ΛΌΓΟΣ"], ["strasse"]),
    ("(?ai)é|k", ["é", "K"], ["É", "\u212a"]),
    (r"\bcafé\b.*", ["café au lait"], ["cafés"]),
    (r"[[:xdigit:]]{2}\z", ["aF"], ["ag"]),
]


@pytest.mark.parametrize(("pattern", "found_in", "not_found_in"), SCHEMA_CASES)
def test_the_grammar_and_the_last_check_read_a_pattern_as_its_author_meant(pattern, found_in, not_found_in):
    schema = {"type": "string", "pattern": pattern}
    grammar = compile_grammar({"json": schema})
    for text in [*found_in, *not_found_in]:
        assert grammar.admits(json.dumps(text, ensure_ascii=False)) == (text in found_in), text
        assert (SchemaValidator(schema, "2020-12").validate(json.dumps(text)) is None) == (text in found_in), text


@pytest.mark.parametrize(("pattern", "admitted", "rejected"), REGEX_CASES)
def test_a_regex_constraint_has_pythons_flags(pattern, admitted, rejected):
    grammar = compile_grammar({"regex": pattern})
    assert [text for text in [*admitted, *rejected] if grammar.admits(text)] == admitted


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("[[:alfa:]]", "not a POSIX class"),
        ("[[=a=]]", "collating"),
        ("[a-z&&[^aeiou]]", "an operation on character classes"),
        (r"\p{Nonsense}", "unknown property"),
        (r"\u{110000}", "beyond Unicode"),
        (r"(?<a>x)\k<a>", "a back-reference"),
        ("(" * 3000 + ")" * 3000, "nested over 100 deep"),
        ("(a{60000}){60000}", "needs over 1,048,576 characters"),
        (r"(?:(?!.,a).?,){1,999}x", "combine in too many ways"),
    ],
    ids=lambda text: text[:20],
)
def test_a_pattern_that_would_be_misread_is_refused(pattern, message):
    with pytest.raises(GrammarError, match=message):
        compile_grammar({"regex": pattern})


def test_case_is_folded_as_python_does():
    cased = "".join(char for char in map(chr, range(0x20000)) if char.lower() != char or char.upper() != char)
    for char in cased[::7] + "iIİıkKsſσςßµΐﬅǅ":  # noqa: RUF001
        ranges = ranges_in(parse_pattern(f"(?i){char}"), "python")
        ours = {chr(code) for low, high in ranges for code in range(low, high + 1)}
        assert ours == set(re.findall(f"(?i){char}", cased)), char


ATOMS = [*"aabé.-", r"\w", r"\W", r"\d", r"\s", r"\S", "[^a]", r"[^\W\d]", "[a-cÉ]", " "]
ANCHORS = ["^", "$", r"\b", r"\b", r"\B"]
QUANTIFIERS = ["", "", "", "?", "*", "+", "{2}", "{0,2}", "{2,}", "+?", "{1,9}", "{3,9}"]
PORTABLE_TEXTS = ["".join(chars) for size in (1, 2, 3) for chars in itertools.product("ab -", repeat=size)]
TRICKY_CHARS = "aab -1éÉ٣。\n\r\u00a0\ufeff"


def random_pattern(rng, depth=2):
    def term():
        draw = rng.random()
        if draw < 0.15:
            return rng.choice(ANCHORS)
        if depth and draw < 0.3:
            return f"(?{rng.choice('=!')}{random_pattern(rng, depth - 1)})"
        if depth and draw < 0.6:
            branches = "|".join(random_pattern(rng, depth - 1) for _ in range(rng.choice([1, 1, 2])))
            return f"(?:{branches}){rng.choice(QUANTIFIERS)}"
        return rng.choice(ATOMS) + rng.choice(QUANTIFIERS)

    return "".join(term() for _ in range(rng.randint(1, 3)))


def random_case(seed):
    rng = random.Random(seed)
    pattern = random_pattern(rng)
    if rng.random() < 0.5:
        pattern = f"^(?:{pattern}){rng.choice(QUANTIFIERS)}$"
    texts = ["".join(rng.choices(TRICKY_CHARS, k=rng.randint(0, 5))) for _ in range(20)]
    return pattern, rng.sample(PORTABLE_TEXTS, 20), texts


def check_against_python(seed):
    """Returns how many texts the pattern was found in, or None if the pattern is too complex for a grammar."""
    pattern, portable, tricky = random_case(seed)
    flags = random.Random(seed).choice(["", "", "(?i)", "(?u)", "(?a)", "(?uis)"])
    pattern = flags + pattern
    oracle = re.compile(pattern)
    for text in portable + tricky:
        assert is_found(parse_pattern(pattern), text) == bool(oracle.search(text)), (pattern, text)
    try:
        narrow = patterns.search_regex(pattern)
        wide = patterns.search_regex(pattern, wide=True)
        whole = patterns.fullmatch_regex(pattern)
    except patterns.UnsupportedPatternError:
        return None
    for text in portable + tricky:
        is_exact = text in portable or flags not in ("", "(?i)")
        verdicts = narrow.matches(text), bool(oracle.search(text)), wide.matches(text)
        assert len(set(verdicts)) == 1 if is_exact else verdicts == tuple(sorted(verdicts)), (pattern, text)
        verdicts = whole.matches(text), bool(oracle.fullmatch(text))
        assert verdicts[0] == verdicts[1] if is_exact else verdicts[0] <= verdicts[1], (pattern, text)
    return sum(narrow.matches(text) for text in portable + tricky)


@pytest.mark.slow
def test_the_grammar_and_the_last_check_agree_with_python():
    results = [check_against_python(seed) for seed in range(120)]
    assert results.count(None) < 15
    assert sum(filter(None, results)) > 600


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("node") is None, reason="needs Node.js")
def test_javascript_finds_a_pattern_in_all_that_the_grammar_admits():
    cases = [(pattern, tricky) for pattern, _, tricky in map(random_case, range(60))]
    script = """const cases = JSON.parse(require("fs").readFileSync(0, "utf8"));
        console.log(JSON.stringify(cases.map(([p, texts]) => texts.map(text => new RegExp(p, "u").test(text)))))"""
    output = subprocess.run(["node", "-e", script], input=json.dumps(cases), capture_output=True, text=True, check=True)
    num_admitted = 0
    for (pattern, texts), verdicts in zip(cases, json.loads(output.stdout), strict=True):
        try:
            narrow, wide = (patterns.search_regex(pattern, wide=wide) for wide in (False, True))
        except patterns.UnsupportedPatternError:
            continue
        for text, verdict in zip(texts, verdicts, strict=True):
            assert narrow.matches(text) <= verdict <= wide.matches(text), (pattern, text)
            num_admitted += narrow.matches(text)
    assert num_admitted > 100
