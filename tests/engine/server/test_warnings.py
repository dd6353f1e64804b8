"""The notes on a constraint reach the server's clients."""

import json

import pytest

from surefoot import compile_grammar
from surefoot.bench.common.http_client import parse_stream
from tests.helpers import tiny
from tests.helpers.serving import CHAT, COMPLETIONS, HELLO, schema_format, tool

MISSPELT = {"type": "object", "properties": {"age": {"type": "integer", "minimun": 10, "multiple_of": 2}}}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, HELLO | {"response_format": schema_format(MISSPELT)}),
        (CHAT, HELLO | {"tools": [tool("a", MISSPELT), tool("b", MISSPELT)]}),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 2, "guided_json": MISSPELT}),
    ],
    ids=["schema", "tools", "completions"],
)
def test_a_misspelt_keyword_is_a_warning_whole_or_streamed(server, path, fields):
    expected = [str(note) for note in compile_grammar({"json": MISSPELT}).notes]
    assert any("did you mean 'multipleOf'" in note for note in expected)
    if "tools" in fields:
        expected = [f"{note} (in the tool {name!r})" for name in "ab" for note in expected]
    body = fields | {"max_tokens": 3}
    chunks = parse_stream(server.call(path, body | {"stream": True})[1])
    for response in (json.loads(server.call(path, body)[1]), chunks[0], chunks[-1]):
        assert sorted(response["warnings"]) == sorted(expected)
        assert "did you mean" in response["warnings"][0]


def test_a_schema_with_no_notes_gives_no_warnings(server):
    assert "warnings" not in json.loads(server.call(CHAT, HELLO | {"max_tokens": 1, "guided_json": tiny.PET})[1])


def test_very_many_notes_are_counted_rather_than_listed(server):
    schema = {"type": "object", "properties": {f"p{index}": {"type": "null", "nullable": True} for index in range(102)}}
    warnings = json.loads(server.call(CHAT, HELLO | {"max_tokens": 1, "guided_json": schema})[1])["warnings"]
    assert len(warnings) == 101
    assert warnings[-1].startswith("3 more notes")  # one is on additionalProperties
