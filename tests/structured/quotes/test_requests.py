"""Quotes as a user meets them: the type, the source, and what is refused."""

import gc
import json
import weakref
from unittest import mock

import pytest
from pydantic import BaseModel, Field

from surefoot import GrammarError, OptionError, Quote, SamplingParams, compile_grammar
from surefoot.structured.compile.worker import WorkerPool
from surefoot.structured.constraint import Constraint
from surefoot.structured.grammar import compiler_for
from surefoot.structured.quotes.source import Source
from tests.helpers import tiny
from tests.helpers.quotes import QUOTE, all_spans, or_null, record


class Payment(BaseModel):
    payer: Quote = Field(max_length=12)
    code: Quote | None = Field(pattern="^[0-9]{4}$")
    items: list[Quote] = Field(max_length=2)


def params(schema, **options):
    return SamplingParams(seed=1, max_tokens=40, structured_outputs={"json": schema, "on_length": "close", **options})


def bind(schema, text, seconds=60):
    return compiler_for(None).submit(Constraint(json=schema).job, 60).result().with_source(Source(text), seconds)


@pytest.mark.parametrize(
    ("source", "value", "is_quote"),
    [
        ("Alice's cat", "Alice", True),
        ("Alice's cat", "lice", False),
        ("Alice's cat", "alice", False),
        ("Alice paid", "Alice ", False),
        ("Alice paid", "", False),
        ("scatter the cat", "cat", True),
        ("costs $30.", "$30", True),
        ("10kg", "10", False),
        ("我在北京工作", "北京", True),
        ("用iPhone拍", "iPhone", True),
        ("用iPhone拍", "Phone", False),
        ("東京タワーへ", "タワー", True),
        ("ไปกรุงเทพวันนี้", "กรุงเทพ", True),
        ("ไปกรุงเทพวันนี้", "กร", False),
        ("cafe\u0301", "cafe", False),
        ("नमस्ते दुनिया", "दुनिया", True),
        ("नमस्ते दुनिया", "दुनि", False),
        ("👍🏽", "👍", False),
        ("🇫🇷🇩🇪", "🇩🇪", True),
        ("🇫🇷🇩🇪", "🇷🇩", False),
    ],
)
def test_a_quote_starts_and_ends_at_word_boundaries(source, value, is_quote):
    grammar = compile_grammar({"json": Quote, "source": source})
    assert grammar.admits(json.dumps(value, ensure_ascii=False)) == is_quote


def test_each_document_is_quoted_under_one_compile(plain):
    texts = ['Ann "A" Lee paid 1234 for tea', "张伟付了 12345", "x"]
    with mock.patch.object(WorkerPool, "compile", autospec=True, side_effect=WorkerPool.compile) as compiling:
        results = plain.chat(list(map(tiny.user, texts)), params(Payment))
    assert compiling.call_count == 1
    for text, result in zip(texts, results, strict=True):
        payment = Payment.model_validate_json(result.outputs[0].text)
        assert {payment.payer, *payment.items} <= set(all_spans(text))
        assert payment.code in (None, "1234" if "Ann" in text else None)


def test_the_source_is_the_last_user_message_or_the_prompt_unless_it_is_given(plain):
    chat = [*tiny.user("first"), {"role": "assistant", "content": "reply"}, *tiny.user("last")]
    chat.append({"role": "system", "content": "rules"})
    assert tiny.reply_of(plain.chat(chat, params(Quote, show_schema=True))).text == '"last"'
    assert tiny.reply_of(plain.generate("prompt", params(Quote, show_schema=True))).text == '"prompt"'
    assert tiny.reply_of(plain.chat(chat, params(Quote, source="given"))).text == '"given"'
    assert tiny.reply_of(plain.generate([[5, 6]], params(Quote, source="given"))).text == '"given"'
    assert tiny.reply_of(plain.chat(chat, params(or_null(QUOTE), source=" "))).text == "null"


def test_a_quote_without_a_span_or_a_source_is_an_error(plain):
    with pytest.raises(GrammarError, match=r"no span of the source fits the quote at #/properties/payer.*allow null"):
        plain.generate("Supercalifragilistic", params(Payment))
    with pytest.raises(GrammarError, match="too few different spans"):
        plain.generate("a a", params({"type": "array", "items": QUOTE, "uniqueItems": True, "minItems": 3}))
    with pytest.raises(OptionError, match="no text to quote; give source"):
        plain.generate([5, 6], params(Quote))
    with pytest.raises(OptionError, match="not valid Unicode"):
        plain.generate("a", params(Quote, source="\ud800"))
    with pytest.raises(OptionError, match="give source"):
        compile_grammar({"json": Quote}).admits('"a"')
    assert tiny.is_empty(plain)


def test_a_source_that_nothing_quotes_is_noted(plain):
    [result] = plain.generate("a", params({"type": "boolean"}, source="text"))
    assert [note.keyword for note in result.schema_notes] == ["source"]
    with pytest.raises(OptionError, match="source applies only to json"):
        compile_grammar({"regex": "a", "source": "text"})


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"json": {"type": "string", "not": {"x-quote": True}}}, "under 'not'"),
        ({"json": {"not": {"$ref": "#/$defs/a"}, "$defs": {"a": record(a=QUOTE)}}}, "under 'not'"),
        ({"json": {"if": QUOTE, "then": {"maxLength": 3}}}, "under 'if'"),
        ({"json": dict[Quote, int]}, "a key cannot"),
        ({"json": {"type": "array", "x-quote": True}}, "applies to strings"),
        ({"json": {"type": "string", "x-quote": "yes"}}, "true or false"),
        ({"grammar": f"start: %json {json.dumps(QUOTE)}"}, "only a json constraint"),
        ({"grammar": f'start: "a" b\nb: %json {json.dumps(QUOTE)}'}, "only a json constraint"),
        ({"structural_tag": {"format": {"type": "json_schema", "json_schema": QUOTE}}}, "only a json constraint"),
    ],
)
def test_a_quote_that_cannot_be_enforced_is_refused_by_name(constraint, reason):
    with pytest.raises(GrammarError, match=f"'x-quote' at .* cannot be enforced .*{reason}"):
        compile_grammar(constraint)


@pytest.mark.parametrize(
    "schema",
    [
        {"$schema": "http://json-schema.org/draft-04/schema#", **QUOTE},
        {"x-quote": True},
        {"allOf": [{"$ref": "#/$defs/a"}, {"minLength": 1}], "$defs": {"a": QUOTE}},
        {"oneOf": [QUOTE, {"type": "null"}]},
        {**or_null({"type": "string"}), "x-quote": True},
        {**QUOTE, "format": "date"},
    ],
)
def test_a_quote_is_enforced_and_checked_wherever_it_is_written(schema):
    source = "on 2024-02-29"
    grammar = compile_grammar({"json": schema, "source": source})
    assert grammar.admits('"2024-02-29"')
    assert not grammar.admits('"2024-02-28"')
    assert bind(schema, source).validator.validate('"2024-02-29"') is None
    assert bind(schema, source).validator.validate('"2024-02-28"') is not None


def test_spans_are_found_by_pointer_even_in_a_reply_that_was_cut_short():
    schema = record(**{"a/b": {"type": "array", "items": QUOTE}, "free": {"type": "string"}, "last": QUOTE})
    quotes = bind(schema, "😀 scat cat").quotes
    assert quotes.spans('{"a/b": ["cat", "😀"], "free": "cat", "last": "sc') == {"/a~1b/0": (7, 10), "/a~1b/1": (0, 1)}


def test_a_pattern_that_is_slow_on_the_source_meets_the_time_limit():
    with pytest.raises(GrammarError, match=r"took over 0\.01 s"):
        bind({**QUOTE, "pattern": "^.{1,900}$"}, "a " * 20_000, seconds=0.01)


def test_no_cache_keeps_a_source_after_its_request(plain):
    sources = []

    def watched(text):
        source = Source(text)
        sources.append(weakref.ref(source))
        return source

    schema = {"type": "array", "items": or_null({**QUOTE, "pattern": "a"}), "uniqueItems": True, "minItems": 3}
    with mock.patch("surefoot.engine.inputs.processor.Source", watched):
        plain.generate("a cat sat at a mat", params(schema))
    plain.generate("a", SamplingParams(max_tokens=1))
    gc.collect()
    assert [source() for source in sources] == [None]
