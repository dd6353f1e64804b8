"""`LLM.extract` and `AsyncLLM.extract`."""

import asyncio
import contextlib
import itertools
import json
from typing import Annotated, Literal

import pydantic
import pytest

from surefoot import LLM, AsyncLLM, GenerationError, GrammarError, OptionError, PromptError, Quote, SamplingParams
from surefoot.engine.extract.prompt import extraction_request
from tests.helpers import tiny

SLOTS = 4
TEXTS = [f"the cat {number} sat" * (1 + number % 3) for number in range(10)]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=999)


@pytest.fixture(scope="module")
def llm(long_target):
    with LLM(long_target, max_num_seqs=SLOTS, max_model_len=1024) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def replies(llm):
    """The reply to each text, asked for alone."""
    return [tiny.reply_of(llm.chat(*extraction_request(text, Pet, "Find the pet."))) for text in TEXTS]


def test_each_text_gets_the_value_that_it_gets_alone(llm, replies):
    results = sorted(llm.extract(iter(TEXTS), Pet, instructions="Find the pet."), key=lambda result: result.index)
    assert [result.value for result in results] == [Pet.model_validate_json(reply.text) for reply in replies]
    assert [result.fields for result in results] == [reply.fields for reply in replies]
    assert len({reply.text for reply in replies}) > 1


def test_one_string_is_one_text_and_a_schema_gives_json(llm, replies):
    [result] = llm.extract(TEXTS[0], Pet.model_json_schema(), instructions="Find the pet.")
    assert (result.index, result.value, result.error) == (0, json.loads(replies[0].text), None)


def test_a_quote_comes_from_its_own_text(llm):
    class Order(pydantic.BaseModel):
        code: Quote = pydantic.Field(pattern=r"^[0-9]{3}$")

    texts = ["é order 123", "no code", "456 is ours"]
    first, lacking, last = llm.extract(texts, Order, in_order=True)
    assert (first.value.code, first.fields["/code"].span) == ("123", (8, 11))
    assert (last.value.code, last.fields["/code"].span) == ("456", (0, 3))
    assert lacking.error is not None


def test_a_doubtful_value_becomes_null(llm):
    schema = {"type": "object", "properties": {"a": {"enum": [1, None]}, "b": {"enum": [1, 2]}}, "required": ["a", "b"]}
    reply = tiny.following(llm.get_tokenizer().encode('{"a":1,"b":1}', add_special_tokens=False))
    [result] = llm.extract("a cat", schema, min_confidence=0.9, logits_processors=[reply])
    assert result.value == {"a": None, "b": 1}
    assert [report.doubtful for report in result.fields.values()] == [True, True]


def test_a_bad_text_fails_alone(llm):
    results = list(llm.extract(["a cat", None, " ", "cat " * 2000, "\ud800", 4.5, "a dog"], Pet, in_order=True))
    assert [result.index for result in results] == list(range(7))
    assert [type(result.error) for result in results] == [type(None), *[PromptError] * 5, type(None)]
    assert [result.value is None for result in results] == [False, *[True] * 5, False]


def test_a_reply_that_is_cut_short_or_fails_a_validator_is_an_error(llm):
    class Impossible(Pet):
        @pydantic.model_validator(mode="after")
        def refuse(self):
            raise ValueError("no such pet")

    [short] = llm.extract("a cat", Pet, max_tokens=3)
    [refused] = llm.extract("a cat", Impossible)
    assert isinstance(short.error, GenerationError)
    assert "max_tokens" in str(short.error)
    assert "no such pet" in str(refused.error)


def test_a_closed_reply_has_a_value(llm):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 1}
    ones = tiny.following(llm.get_tokenizer().encode("[" + "1," * 20, add_special_tokens=False))
    [result] = llm.extract(
        "a", schema, max_tokens=7, structured_outputs={"on_length": "close"}, logits_processors=[ones]
    )
    assert result.value in ([1, 1], [1, 1, 1])


@pytest.mark.parametrize(
    ("texts", "schema", "options", "error"),
    [
        (TEXTS, {"type": "cat"}, {}, GrammarError),
        (TEXTS, Pet, {"max_token": 5}, OptionError),
        (TEXTS, Pet, {"logit_bias": {99999: 1}}, OptionError),
        (TEXTS, Pet, {"min_confidence": 2}, OptionError),
        (TEXTS, Pet, {"logprobs": 1}, OptionError),
        (TEXTS, Pet, {"instructions": "long " * 2000}, PromptError),
        ({"text": TEXTS}, Pet, {}, OptionError),
    ],
)
def test_what_would_fail_every_text_raises_at_once(llm, texts, schema, options, error):
    with pytest.raises(error):
        llm.extract(texts, schema, **options)


def test_endless_texts_are_read_lazily_and_leaving_empties_the_engine(llm):
    numbers = itertools.count()
    for result in llm.extract((f"cat {number}" for number in numbers), Pet):
        if result.index >= 8:
            break
    assert next(numbers) <= 9 + 2 * SLOTS
    assert tiny.is_empty(llm)


def test_the_llm_can_be_used_in_the_loop_and_in_the_texts(llm, replies):
    params = SamplingParams(temperature=0, max_tokens=2)
    alone = tiny.reply_of(llm.generate("the", params)).token_ids

    def texts():
        for text in TEXTS[:6]:
            assert tiny.reply_of(llm.generate("the", params)).token_ids == alone
            yield text

    for result in llm.extract(texts(), Pet, instructions="Find the pet."):
        [inner] = llm.extract(TEXTS[result.index], Pet, instructions="Find the pet.")
        assert inner.value == result.value == Pet.model_validate_json(replies[result.index].text)
    assert tiny.is_empty(llm)


def test_a_loop_that_is_dropped_within_a_step_does_not_deadlock(llm):
    results = llm.extract(TEXTS, Pet)
    next(results)

    def drop(logits, _):
        results.close()
        return logits

    llm.generate("the", SamplingParams(max_tokens=1, logits_processors=[drop]))
    assert tiny.is_empty(llm)


def test_the_async_twin(long_target, replies):
    async def texts_then_silence():
        for text in [*TEXTS, None]:
            yield text
        await asyncio.Event().wait()

    async def check(llm):
        results = []
        stream = llm.extract(texts_then_silence(), Pet, instructions="Find the pet.", in_order=True)
        async with contextlib.aclosing(stream):
            while len(results) <= len(TEXTS):
                results.append(await anext(stream))
        assert [result.value for result in results[:-1]] == [Pet.model_validate_json(reply.text) for reply in replies]
        assert isinstance(results[-1].error, PromptError)

        async with contextlib.aclosing(llm.extract(itertools.repeat("a cat"), Pet)) as endless:
            await anext(endless)
        while not tiny.is_empty(llm):
            await asyncio.sleep(0.01)
        with pytest.raises(GrammarError):
            await anext(llm.extract(TEXTS, {"type": "cat"}))

    with AsyncLLM(long_target, max_num_seqs=SLOTS) as llm:
        asyncio.run(asyncio.wait_for(check(llm), 60))


def test_quote_also_marks_a_string_as_metadata(llm):
    marked = pydantic.create_model("Marked", word=(Annotated[str, Quote], ...))
    [result] = llm.extract("red green", marked)
    start, end = result.fields["/word"].span
    assert result.value.word == "red green"[start:end]
    with pytest.raises(GrammarError, match="x-quote"):
        list(llm.extract("red green", pydantic.create_model("Number", n=(Annotated[int, Quote], ...))))


def test_any_error_of_a_validator_fails_its_text_alone(llm):
    looked_up = Annotated[bool, pydantic.AfterValidator(lambda value: {}[value])]
    results = list(llm.extract(["a", "b"], pydantic.create_model("LookedUp", flag=(looked_up, ...))))
    assert ["raised KeyError" in str(result.error) for result in results] == [True, True]


def test_a_stop_string_is_refused_where_it_would_pass_for_a_closed_value(llm):
    with pytest.raises(OptionError, match="drop stop"):
        llm.extract("a", int, stop=["3"], structured_outputs={"on_length": "close"})


def test_the_instructions_reach_a_template_that_drops_system_messages(llm):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    [result] = llm.chat(*extraction_request("abc", '{"type": "boolean"}', "Find X", None, None), chat_template=template)
    assert "Find X" in result.prompt
