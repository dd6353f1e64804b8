"""A real server process refuses a bad request with OpenAI's error object, and names the cause."""

import pytest

from tests.helpers import tiny
from tests.helpers.serving import CHAT, COMPLETIONS, HELLO, TOOLS, WEATHER, schema_format, tool

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"guided_jsn": {}}, "unknown field 'guided_jsn'; did you mean 'guided_json'"),
        ({"use_beam_search": True}, "use_beam_search is not supported"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort cannot be 'utmost'"),
        ({"functions": [{"name": "f"}]}, "functions is not supported"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set 'chat_template'"),
        ({"best_of": 2}, "best_of"),
        ({"spaces_between_special_tokens": True, "skip_special_tokens": False}, "spaces_between_special_tokens"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 8192}, "leaves no prompt"),
        ({"structured_outputs": {"\ud800": 1, "regex": "a"}}, "a name cannot be"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages.0.content.0.type cannot be 'image_url'"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": tiny.user("\ud800")}, "not valid Unicode"),
        ({"messages": tiny.user("x" * 9000)}, "max_model_len"),
        ({"messages": None}, "messages is missing"),
        ({"temperature": 3}, "temperature cannot be 3"),
        ({"temperature": float("nan")}, "temperature cannot be nan"),
        ({"n": 129}, "n cannot be 129"),
        ({"stop": ["x"] * 33}, "at most 32"),
        ({"stop": "x" * 257}, "at most 256"),
        ({"logprobs": True, "top_logprobs": 21}, "max_logprobs"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex and response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "schema is missing"),
        ({"response_format": schema_format({"type": "string", "pattern": "^(ab$"})}, "pattern"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"tools": [WEATHER, WEATHER]}, "two named 'weather'"),
        ({"tools": [tool("f", {"type": "array"})]}, "'f' are refused: they must be a JSON object"),
        ({"tools": [WEATHER, tool("f", {"properties": {"x": {"$ref": "#/nowhere"}}})]}, "tool 'f' are refused"),
        ({"tools": [tool('a"b')]}, "tools.0.function.name"),
        ({"tools": TOOLS, "tool_choice": tool("other")}, "'other', which is not in tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "structured_outputs": {"json": {}, "on_length": "close"}}, "cannot close a tool call"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(server, fields, named, stream):
    status, message = server.refusal(CHAT, {**HELLO, "stream": stream, **fields})
    assert status == 400
    assert named in message


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        (CHAT, b'{"messages": [', 400, "not JSON"),
        (CHAT, b"[" * 100_000, 400, "body"),
        (CHAT, b"\xff", 400, "body"),
        (CHAT, b"[]", 400, "not a JSON object"),
        (CHAT, None, 405, "Method"),
        ("/v1/embeddings", {}, 404, "Not Found"),
        (COMPLETIONS, {"prompt": []}, 400, "empty"),
        (COMPLETIONS, {"prompt": [301]}, 400, "token id 301"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, 400, "echo"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, 400, "at most 128"),
        ("/detokenize", {"tokens": [10**30]}, 400, "from 0 to 295"),
        ("/tokenize", {"prompt": "a", "extra": 1}, 400, "unknown field 'extra'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_bad_requests_get_openais_error_shape(server, path, body, status, named):
    actual_status, message = server.refusal(path, body)
    assert actual_status == status
    assert named in message
