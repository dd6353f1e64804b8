"""Patterns that fuzzing found to be slow take a bounded amount of work, which is counted here."""

import pytest

from surefoot import GrammarError
from surefoot.structured.backends import notation
from surefoot.structured.backends.select import make_backend
from surefoot.structured.backends.xgrammar_notation import render_ebnf
from surefoot.structured.compile.pipeline import compile_constraint
from surefoot.structured.constraint import Constraint
from surefoot.structured.json_schema.compile_schema import compile_schema
from surefoot.structured.regex import regex

pytestmark = pytest.mark.slow


def count_calls(monkeypatch, owner, name, weight=lambda result: 1):
    """Returns a list whose one item is the total weight of the calls so far."""
    total = [0]
    original = getattr(owner, name)

    def counting(*arguments):
        result = original(*arguments)
        total[0] += weight(result)
        return result

    monkeypatch.setattr(owner, name, counting)
    return total


@pytest.mark.parametrize(
    "pattern",
    [
        "(?i:\0" + r"\z\ud83d\ude00?\B|(.*?|\Aa?|a?b)*)",
        r"-{,3}(?u:1{2,}|$|[]{2,})+\pL+\B" + "\0" + r"{300}\u{1F600}?",
        r"(?s:[[:alpha:]]{0}|\A|[^]*?){2,}(?i:[^[:^space:]]{,3}|[^]a]{300}|$)*?\d?]",
        r"(?s:[[:alpha:]]{0}|$|[^]*?){2,}(?i:[^[:^space:]]{,3}|[^]a]{300}|$)*?\d?]",
    ],
    ids=range(4),
)
def test_a_pattern_for_keys_compiles_in_bounded_work(monkeypatch, pattern):
    derivatives = count_calls(monkeypatch, regex.Regex, "derivative")
    merged_ranges = count_calls(monkeypatch, regex, "merge", len)
    written_ranges = count_calls(monkeypatch, notation, "_rust_range")
    job = Constraint(json={"properties": {"a": {}}, "patternProperties": {pattern: {"type": "null"}}}).job
    backend = make_backend("guidance", [bytes([byte]) for byte in range(256)])
    assert compile_constraint(job, lambda name: backend).backend == "guidance"
    assert derivatives[0] < 1_000_000
    assert merged_ranges[0] < 200_000
    assert written_ranges[0] < 20_000


def test_a_string_with_too_many_wide_ranges_never_reaches_xgrammar():
    pattern = r"(?=){0}(\pL+\Qa.\E*?|(?i:1+|\u{1F600}*?){2}|(?!\A|^|\Qa.\E{,3}){2}){2,} "
    job = Constraint(json={"type": "string", "not": {"pattern": pattern}}).job
    with pytest.raises(GrammarError, match="over 12,000 ranges of characters"):
        compile_schema(job.text, job.style, job.strict, lambda rules: render_ebnf(rules, []))
