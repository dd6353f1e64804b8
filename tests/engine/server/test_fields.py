"""`fields` on each route of a real server process."""

import json

import pytest

from tests.helpers.serving import HELLO, MESSAGES, RESPONSES

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": ["integer", "null"]}}}


def places(value):
    """Each object within a response that has `fields`."""
    if isinstance(value, dict) and "fields" in value:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from places(inner)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", HELLO),
        ("/v1/completions", {"prompt": "Hello"}),
        (RESPONSES, {"input": "Hello"}),
        (MESSAGES, HELLO),
    ],
)
def test_a_reply_and_its_stream_have_the_same_fields_and_nulls(server, path, body):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    constraint = {"json": SCHEMA, "min_confidence": 0.9}
    body = {**body, limit: 50, "structured_outputs": constraint, "cache_salt": 'say:{"a":"x","b":1234567}'}
    _, whole = server.call(path, body)
    _, stream = server.call(path, body | {"stream": True})
    events = [json.loads(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: {")]

    [place] = places(json.loads(whole))
    [streamed] = places(events)
    assert streamed["fields"] == place["fields"]
    assert list(place["fields"]) == ["/a", "/b"]
    assert place["fields"]["/b"].keys() == {"confidence", "overridden", "span", "doubtful"}
    assert place["fields"]["/b"]["doubtful"]
    for text in (whole, stream):
        assert json.dumps('{"a":"x","b":null}') in text
        assert "1234567" not in text


def test_there_are_no_fields_unless_they_are_asked_for(server):
    _, text = server.call("/v1/chat/completions", {**HELLO, "max_tokens": 5, "structured_outputs": {"json": SCHEMA}})
    assert "fields" not in json.loads(text)["choices"][0]
