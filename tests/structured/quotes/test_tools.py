"""Quotes in the arguments of tools, in JSON and in the formats that are translated into it."""

import functools
import json
import random

import pytest

from surefoot import GrammarError
from surefoot.engine.inputs.known_formats import CALL_FORMATS
from surefoot.structured.constraint import Constraint
from surefoot.structured.matcher import MatcherOptions
from surefoot.structured.quotes.source import Source
from surefoot.structured.tokens.bitmask import allowed_tokens
from surefoot.structured.tools.formats import ArgumentFormat, CallFormat, write_calls
from surefoot.structured.tools.parser import CallParser
from surefoot.structured.tools.tool_set import ToolSet
from tests.helpers.call_masks import STOP, checked_allowed_tokens, compilers_for
from tests.helpers.quotes import QUOTE, all_spans, or_null, record

FORMATS = {
    **{name: CALL_FORMATS[name] for name in ("hermes", "llama3_json", "qwen3_coder", "glm47", "gemma4", "pythonic")},
    "no escapes": CallFormat("<py>[", "(", "]</py>", ", ", "<py>", ArgumentFormat("", "=", ", ", ")", ")", quote="'")),
}
SOURCE = "say 'hi' \"a\\b\"\n<x> null, 12)"
MISSING = {**QUOTE, "pattern": "@"}
SCHEMAS = {
    "mail": record(to=MISSING),
    "note": record(
        optional="c", a=QUOTE, b=or_null(QUOTE), c=MISSING, d={"type": "array", "items": QUOTE, "maxItems": 1}
    ),
}
ARGUMENTS = {"a": "'hi' \"a\\b\"\n<x", "b": "12", "d": ["say 'hi'"]}


@functools.cache
def compilers(name):
    return compilers_for([write_calls(FORMATS[name], [("note", ARGUMENTS)])], longest=7)


def bind(compiler, name, schemas=SCHEMAS, is_required=True, answer=None, source=SOURCE):
    tools = ToolSet(FORMATS[name], schemas, is_required, is_parallel=False)
    job = None if answer is None else Constraint(json=answer).job
    return compiler.submit_tools(tools, job, 60).result().with_source(Source(source), 60)


def new_matcher(compiled):
    return compiled.matcher(MatcherOptions([STOP], compiled.vocabulary.minimal_tokenizer()))


def can_write(compiled, text):
    matcher = new_matcher(compiled)
    for byte in text.encode():
        if byte not in allowed_tokens(matcher.compute_mask().mask):
            return False
        assert matcher.consume_token(byte)
    return matcher.compute_mask().may_stop


def only_call(matcher, text):
    _, deltas = CallParser(matcher.call_syntax).push(text.decode(), is_last=True)
    return matcher.call_syntax.tool_names[deltas[0].tool_idx], "".join(delta.arguments for delta in deltas)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_can_quote_in_any_tokens(name):
    by_bytes, compiled = (bind(compiler, name) for compiler in compilers(name))
    byte_matcher = new_matcher(by_bytes)
    matcher = new_matcher(compiled)
    token_bytes = matcher.vocabulary.grammar_bytes
    script = write_calls(FORMATS[name], [("note", ARGUMENTS)]).encode()
    rng = random.Random(name)
    text = b""
    while text != script:
        allowed = checked_allowed_tokens(matcher, byte_matcher, text)
        token = rng.choice([token for token in allowed if token and script.startswith(text + token_bytes[token])])
        assert matcher.consume_token(token)
        assert all(map(byte_matcher.consume_token, token_bytes[token]))
        text += token_bytes[token]
    tool, arguments = only_call(matcher, text)
    assert compiled.quotes.spans(arguments, tool) == {"/a": (4, 17), "/b": (25, 27), "/d/0": (0, 8)}
    assert compiled.validate(text.decode()) is None
    assert "not a span" in compiled.validate(text.decode().replace("12", "2"))


@pytest.mark.parametrize(
    ("name", "source"),
    [
        *((name, SOURCE) for name in FORMATS),
        ("qwen3_coder", "a \n</parameter>\n<parameter=b>"),
        ("glm47", "</arg_value> </arg_value>"),
        ("gemma4", '<|"|> <|"|>'),
    ],
)
def test_a_random_call_meets_no_dead_end_and_holds_only_spans(name, source):
    compiled = bind(compilers(name)[1], name, source=source)
    token_bytes = compiled.vocabulary.grammar_bytes
    rng = random.Random(name)
    for _ in range(15):
        matcher = new_matcher(compiled)
        text = b""
        while STOP not in (allowed := allowed_tokens(matcher.compute_mask().mask)):
            assert allowed, text
            token = rng.choice(allowed)
            assert matcher.consume_token(token)
            text += token_bytes[token]
        tool, arguments = only_call(matcher, text)
        values = json.loads(arguments)
        assert (tool, sorted(values)) == ("note", ["a", "b", "d"])
        assert {values["a"], values["b"], *values["d"]} <= {None, *all_spans(source)}


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "qwen3_coder"])
def test_what_the_source_has_no_span_for_is_left_out(name):
    compiler, _ = compilers(name)
    only_mail = {"mail": SCHEMAS["mail"]}
    call = write_calls(FORMATS[name], [("mail", {"to": "a@b"})])
    assert can_write(bind(compiler, name, only_mail, is_required=False, source="to a@b"), call)

    no_call = bind(compiler, name, only_mail, is_required=False)
    assert "'mail' cannot be called" in str(no_call.notes[-1])
    assert can_write(no_call, "Hello")
    assert can_write(no_call, call) == (FORMATS[name].trigger is None)  # with no tag, it is only text
    with pytest.raises(GrammarError, match=r"tool 'mail' cannot be called: no span .* at #/properties/to"):
        bind(compiler, name, only_mail)

    assert can_write(bind(compiler, name, is_required=False, answer=QUOTE), '"hi"')
    assert not can_write(bind(compiler, name, is_required=False, answer=QUOTE), '"ho"')
    no_answer = bind(compiler, name, is_required=False, answer=MISSING)
    assert not can_write(no_answer, '"a@b"')
    assert can_write(no_answer, write_calls(FORMATS[name], [("note", ARGUMENTS)]))
