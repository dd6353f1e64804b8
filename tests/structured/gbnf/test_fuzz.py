"""Any text given as a grammar compiles, or gets a `GrammarError` that is about the text.

It runs in a compile worker, under that worker's caps on time and memory. Set SUREFOOT_FUZZ_SECONDS to run it for long.
"""

import os
import re
import time

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from surefoot import GrammarError, compile_grammar

SECONDS = float(os.environ.get("SUREFOOT_FUZZ_SECONDS", 0))
# What a worker says if it crashed, ran into a cap, or met an exception that nothing expected.
NOT_ABOUT_THE_TEXT = re.compile(
    r"crashed|did not compile within|GB to compile|compile \(\w+(Error|Exception)|be loaded"
)

NOISE = st.sampled_from(
    [*'"[]()|*+?{},.<>!#\\^-=:/~&%\n\r\t \0', "::=", "(=", r"\x", r"\u", r"\U", "<[", "]>", "\ud800", "é", "9" * 30]
) | st.text(max_size=3)
GBNF_ATOMS = [
    *("root", "a", "1st", "a.b", ".", '"a"', '""', r'"\x00\"é"', r'"\ud83d"', "[a-z]", r"[^\n]", "[]", "[^]"),
    *(r"[\x00-\U0010ffff]", r"[^\x00-\UFFFFFFFF]", "<[97]>", "!<[97]>", "<[999]>", "<a>", "Token(1, 2)"),
    *('Regex("a+")', 'Substring("a", "b")', 'TagDispatch(("x", a), loop_after_dispatch=false)'),
]
LARK_ATOMS = [
    *("start", "a", "B", '"a"', '"b"i', '""', "/.+/", "/[a-z]*/", r"/\d{1,500}/", '"a".."f"', "<[*]>", "INT"),
    *('%json {"type": "integer"}', '%json {"uniqueItems": true}', '%regex {"substring_chars": "ab"}', "~B"),
]
QUANTIFIERS = ["*", "+", "?", "{2}", "{0}", "{1,}", "{0,3}", "{2,200}", "{1000}", "{0,99999999999}"]


def bodies(atoms):
    def compounds(parts):
        return (
            st.lists(parts, max_size=4).map(" ".join)
            | st.lists(parts, min_size=2, max_size=4).map(" | ".join)
            | st.builds("({}){}".format, parts, st.sampled_from(QUANTIFIERS))
        )

    return st.recursive(st.sampled_from(atoms), compounds, max_leaves=12)


@st.composite
def damaged(draw, template, atoms):
    text = template.format(*(draw(bodies(atoms)) for _ in range(template.count("{}"))))
    for _ in range(draw(st.sampled_from([0, 0, 1, 3]))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(NOISE) + text[start + draw(st.integers(0, 3)) :]
    return text


GBNF = damaged('root ::= {}\na ::= {}\n1st ::= {} | "x"', GBNF_ATOMS)
LARK = damaged('start: {}\na.2: {} | "x"\nB: /b+/\n%import common.INT', LARK_ATOMS)


def check(text, backend):
    try:
        grammar = compile_grammar({"grammar": text, "backend": backend}, max_compile_seconds=60)
        for sample in ("aaa", "xb"):
            grammar.admits(sample)
    except GrammarError as error:
        assert not NOT_ABOUT_THE_TEXT.search(str(error))  # noqa: PT017


@pytest.mark.slow
def test_any_text_compiles_or_is_refused():
    deadline = time.monotonic() + SECONDS
    for round_idx in range(1 << 30):

        @seed(round_idx)
        @settings(max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
        @given(st.one_of(GBNF, GBNF, GBNF, LARK), st.sampled_from(["auto", "auto", "xgrammar", "guidance"]))
        def run(text, backend):
            check(text, backend)

        run()
        if time.monotonic() > deadline:
            break
