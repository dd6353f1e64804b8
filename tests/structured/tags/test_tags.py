"""The guard runs inside a structural tag's values, and a tag's own vocabulary counts towards the cache's limit."""

import json
import random
import re

import jsonschema
import pytest

from surefoot import GrammarError, SamplingParams, compile_grammar
from surefoot.structured.compile import compiler
from surefoot.structured.constraint import Constraint
from surefoot.structured.tokens.bitmask import allows
from surefoot.structured.tokens.vocabulary import Vocabulary

UNIQUE = {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True}
SEVENS = {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 999}
STRING = {"type": "string"}


def tag(begin, schema, end=";"):
    return {"type": "tag", "begin": begin, "content": {"type": "json_schema", "json_schema": schema}, "end": end}


def sequence(*elements):
    return {"type": "sequence", "elements": list(elements)}


CALLS = {
    "type": "triggered_tags",
    "triggers": ["<"],
    "tags": [tag("<u>", UNIQUE), tag("<7>", SEVENS), tag("<s>", STRING)],
}
THINKING = {"type": "tag", "begin": "(", "content": {"type": "any_text"}, "end": "))"}


@pytest.mark.parametrize(
    ("tag_format", "admitted", "rejected"),
    [
        (CALLS, "[1,1] <u>[1, 2]; é <u>[2,1];", "<u>[1];<u>[2, 2];"),
        (CALLS, "<7>14;15<7>0;", "<7>15;"),
        (CALLS, '<s>"<u>[1,1];\\"";<u>[];', '<s>"";<u>[1,1];'),
        ({**CALLS, "at_least_one": True, "stop_after_first": True}, "<u>[3];", "<u>[3,3];"),
        (sequence(THINKING, CALLS), "(<u>[1,1];))<u>[1];", "())<u>[1,1];"),
        ({"type": "tags_with_separator", "tags": CALLS["tags"], "separator": ","}, "<7>7;,<u>[1];", "<7>7;,<7>8;"),
        (tag("", SEVENS, ""), "70", "71"),
        (sequence({"type": "any_text"}, tag("<", SEVENS)), "a<14;", "a<15;"),
        (tag("=", {"anyOf": [UNIQUE, {"type": "boolean"}]}, "!"), "=false!", "=[2,2]!"),
        ({"type": "dispatch", "rules": [["x=", tag("", UNIQUE)]]}, "xx=[1];y", "xx=[1,1];y"),
        ({"type": "grammar", "grammar": r"root ::= [\x30-\x39a-f]{5} | "}, "0123f", "Hello"),
    ],
)
def test_the_tag_admits_one_text_and_rejects_the_other(tag_format, admitted, rejected):
    grammar = compile_grammar({"structural_tag": {"format": tag_format}})
    assert grammar.admits(admitted)
    assert not grammar.admits(rejected)


@pytest.mark.parametrize(
    "tag_format",
    [
        {"type": "or", "elements": [tag("<", UNIQUE), tag("<", {"type": "array"})]},
        sequence({"type": "any_text"}, tag("<", UNIQUE)),
        tag("<", {"anyOf": [UNIQUE, {"type": "integer"}]}, "0"),
    ],
)
def test_the_guard_is_refused_where_a_value_has_no_certain_place(tag_format):
    constraint = {"structural_tag": {"format": tag_format}}
    with pytest.raises(GrammarError, match="needs the guard"):
        compile_grammar(constraint)
    assert [note.kind for note in compile_grammar({**constraint, "strict": False}).notes] == ["dropped"]


def test_a_lark_format_that_is_only_a_schema_has_the_guard():
    tag_format = {"type": "grammar", "syntax": "lark", "grammar": f"start: %json {json.dumps(UNIQUE)}"}
    grammar = compile_grammar({"structural_tag": {"format": tag_format}})
    assert grammar.admits("[1,2]")
    assert not grammar.admits("[1,1]")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[1,1] é <u>[1, 2];<7>14;<s>"<7>1;";', None),
        ("é<u>[1];<u>[2,2];", "2 is there twice"),
        ('<s>"é";<7>15;', "15 is not a multiple of 7"),
        ("<s>1;", "is not of type 'string'"),
        ("<u>[1,];", "Expecting value"),
    ],
)
def test_the_last_check_validates_each_value_against_its_own_schema(text, problem):
    job = Constraint(structural_tag={"format": CALLS}).job
    found = compiler.GrammarCompiler(Vocabulary.of_single_bytes()).submit(job, 60).result().validator.validate(text)
    assert found is None if problem is None else problem in found


def test_a_tag_with_many_rules_is_stored_in_linear_size():
    properties = {f"key{index}": {"type": "string", "minLength": index % 3} for index in range(150)}
    job = Constraint(structural_tag={"format": tag("<", {"type": "object", "properties": properties})}).job
    grammars = compiler.GrammarCompiler(Vocabulary.of_single_bytes())
    assert grammars.submit(job, 60).result().grammar_matcher().consume_bytes(b'<{"key3":"","key149":"ab"};')
    assert grammars._entry_bytes[job, grammars._vocabulary] < 5 << 20


def check_calls(text):
    """Validates each finished call, and returns how many there are."""
    calls = re.findall(r"<([u7])>([^;]*);", text)
    for name, value in calls:
        jsonschema.validate(json.loads(value), UNIQUE if name == "u" else SEVENS)
    return len(calls)


def test_masks_are_right_for_tokens_that_cross_a_value_s_ends():
    texts = [*"<u7>[],;1234 ", "<u>", "<7>", ">[1,1", ">[1,", "1]", "1];", "2];<u>[3,3", "];<7>1", "4;", ">13;", "1,1"]
    vocabulary = Vocabulary([text.encode() for text in texts])
    job = Constraint(structural_tag={"format": {**CALLS, "tags": CALLS["tags"][:2]}}, max_whitespace=1).job
    compiled = compiler.GrammarCompiler(vocabulary).submit(job, 60).result()
    rng = random.Random(0)
    num_calls = 0
    for _ in range(10):
        matcher = compiled.grammar_matcher()
        text = ""
        for _ in range(60):
            consumable = []
            for token in range(len(texts)):
                if matcher.consume_token(token):
                    matcher.rollback(1)
                    consumable.append(token)
            mask = matcher.compute_mask().mask
            assert [token for token in range(len(texts)) if allows(mask, token)] == consumable, text
            if not consumable:  # this vocabulary lacks some digits
                break
            token = rng.choice(consumable)
            matcher.consume_token(token)
            text += texts[token]
        num_calls += check_calls(text)
    assert num_calls > 20


def test_replies_keep_to_the_guard_under_speculation(speculating, tokenizer):
    tag_format = {"type": "plus", "content": {"type": "or", "elements": CALLS["tags"][:2]}}
    constraint = {"structural_tag": {"format": tag_format}, "max_whitespace": 0}
    bias = dict.fromkeys(tokenizer.convert_tokens_to_ids(list("1,<")), 4)
    params = SamplingParams(n=6, seed=1, max_tokens=40, logit_bias=bias, structured_outputs=constraint)
    [result] = speculating.generate("hi", params)
    assert sum(check_calls(output.text) for output in result.outputs) > 10


@pytest.mark.parametrize("kind", ["structural_tag", "grammar"])
def test_a_vocabulary_with_other_special_tokens_counts_towards_the_cache_s_limit(monkeypatch, kind):
    specials = [f"<|{index}|>" for index in range(8)]
    token_bytes = [*(text.encode() for text in specials), *(str(number).encode() for number in range(2000))]
    vocabulary = Vocabulary(token_bytes, frozenset(range(len(specials))))
    monkeypatch.setattr(compiler, "CACHE_BYTES", 1 << 20)  # a backend's tables take well over 100 bytes a token
    grammars = compiler.GrammarCompiler(vocabulary)
    for text in specials:
        value = f"root ::= {text}" if kind == "grammar" else {"format": {"type": "const_string", "value": text}}
        grammars.submit(Constraint(**{kind: value}).job, 60).result()
    assert 1 <= len(grammars._cache) <= 5
