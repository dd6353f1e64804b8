"""What the model is shown: the schema, and the prompt of an extraction."""

import json

import pytest
from pydantic import BaseModel, Field

from surefoot import OptionError, Quote, SamplingParams
from surefoot.engine.extract.prompt import extraction_request
from surefoot.engine.inputs.shown_schema import shown_schema
from tests.helpers import tiny


class HomeAddress(BaseModel):
    zip_code: Quote


class Book(BaseModel):
    title: str = Field(description="As on the cover")
    dob: str = Field(title="Date of birth")
    home: HomeAddress
    cover: dict = {"title": "Cover"}


def test_only_titles_that_repeat_a_name_are_left_out():
    shown = json.loads(shown_schema(json.dumps(Book.model_json_schema())))
    assert "title" not in shown
    address = {"properties": {"zip_code": {"type": "string"}}, "required": ["zip_code"], "type": "object"}
    assert shown["$defs"] == {"HomeAddress": address}
    assert shown["properties"]["title"] == {"description": "As on the cover", "type": "string"}
    assert shown["properties"]["dob"]["title"] == "Date of birth"
    assert shown["properties"]["cover"]["default"] == {"title": "Cover"}


@pytest.mark.parametrize("schema", [tiny.SMALL_PET, True, {"title": "A pet's record"}])
def test_a_plain_schema_is_shown_as_it_is(schema):
    assert shown_schema(json.dumps(schema)) == json.dumps(schema, ensure_ascii=False)


def test_the_instructions_and_the_schema_are_read_once(speculating):
    results = []
    for text in ("Rex is four.", "Tom is two."):
        request = extraction_request(text, {"type": "boolean"}, "Is it a dog? " * 4, None, None)
        results += speculating.chat(*request)
    assert results[1].prompt.index("Is it a dog?") < results[1].prompt.index("boolean") < results[1].prompt.index("Tom")
    preamble = speculating.get_tokenizer().encode(results[1].prompt.partition("Tom")[0])
    assert results[1].num_cached_tokens > len(preamble) - 17  # all but the last block


def test_a_template_that_refuses_a_system_message_still_gets_the_instructions(plain):
    template = (
        "{% for each in messages %}{% if each.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ each.content }}]{% endfor %}"
    )
    request = extraction_request("Rex", {"type": "string", "x-quote": True}, "Who?", None, None)
    [result] = plain.chat(*request, chat_template=template)
    assert result.prompt == '[Who?\n\nSchema of the reply:\n{"type": "string"}\n\nRex]'
    assert result.outputs[0].fields[""].span == (0, 3)


@pytest.mark.parametrize("options", [{"n": 2}, {"structured_outputs": {"regex": "a"}}], ids=str)
def test_an_extraction_refuses_params_that_it_would_have_to_ignore(options):
    with pytest.raises(OptionError, match="extraction"):
        extraction_request("Hi", tiny.PET, None, None, SamplingParams(**options))
