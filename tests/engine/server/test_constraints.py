"""How a request's constraint, its options and the server's defaults are merged."""

import pytest

from surefoot import OptionError
from surefoot.engine.server.constraints import structured_outputs_of
from surefoot.engine.server.protocol import ChatRequest
from tests.helpers.serving import HELLO, TOOLS

DEFAULT_OPTIONS = {"show_schema": True, "strict": False, "on_length": "close"}
DEFAULT_CONSTRAINT = {"json_object": True, "on_length": "close"}


def merged(default, **fields):
    return structured_outputs_of(ChatRequest(**HELLO, **fields), default)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, None),
        ({"guided_json": {}}, {"json": {}, **DEFAULT_OPTIONS}),
        ({"structured_outputs": {"json": {}, "strict": True}}, {"json": {}, **DEFAULT_OPTIONS, "strict": True}),
        ({"guided_regex": "a"}, {"regex": "a"}),
        ({"structural_tag": "{}"}, {"structural_tag": "{}", "strict": False}),
        ({"tools": TOOLS}, {"strict": False}),
        ({"tools": TOOLS, "guided_regex": "a"}, {"regex": "a", "strict": False}),
        ({"tools": TOOLS, "guided_json": {}}, {"json": {}, "show_schema": True, "strict": False}),
        ({"tools": TOOLS, "structured_outputs": {"strict": True}}, {"strict": True}),
        ({"tools": TOOLS, "tool_choice": "none", "structured_outputs": {"max_digits": 3}}, None),
    ],
)
def test_default_options_go_where_they_apply(fields, expected):
    assert merged(DEFAULT_OPTIONS, **fields) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, DEFAULT_CONSTRAINT),
        ({"structured_outputs": {"max_digits": 3}}, DEFAULT_CONSTRAINT | {"max_digits": 3}),
        ({"guided_json": {}}, {"json": {}}),
        ({"response_format": {"type": "text"}}, None),
    ],
)
def test_a_default_constraint_keeps_its_options_to_itself(fields, expected):
    assert merged(DEFAULT_CONSTRAINT, **fields) == expected


def test_options_for_tools_that_cannot_be_called_are_still_checked():
    with pytest.raises(OptionError, match="did you mean 'strict'"):
        merged(None, tools=TOOLS, tool_choice="none", structured_outputs={"strcit": False})
