"""The masks and the parser for each named format, and for the formats whose arguments are not JSON above all."""

import functools
import json
import random

import jsonschema
import pytest

from surefoot import GrammarError
from surefoot.engine.inputs.known_formats import CALL_FORMATS
from surefoot.structured.tokens.bitmask import allowed_tokens
from surefoot.structured.tools.formats import ArgumentFormat, CallFormat, write_calls
from surefoot.structured.tools.parser import CallParser
from surefoot.structured.tools.tool_set import ToolSet
from tests.helpers.call_masks import STOP, checked_allowed_tokens, compilers_for, new_matcher

TYPED_TAGS = ArgumentFormat(
    '\n<p name="', '" s="no">', '</p>\n<p name="', "</p>\n</f>", "\n\n</f>", string_assign='" s="yes">'
)
FORMATS = {
    **{name: CALL_FORMATS[name] for name in ("hermes", "llama3_json", "mistral", "harmony", "qwen3_coder")},
    **{name: CALL_FORMATS[name] for name in ("glm45", "glm47", "gemma4", "pythonic", "olmo3")},
    "typed tags": CallFormat('<calls>\n<f name="', '">', "\n</calls>", '\n<f name="', "<calls>", TYPED_TAGS),
    "no escapes": CallFormat("<py>[", "(", "]</py>", ", ", "<py>", ArgumentFormat("", "=", ", ", ")", ")", quote="'")),
    "ids": CallFormat("<c>{id}<n>", "<a>", "</c>", "</c><c>{id}<n>", "<c>"),
}
PROPERTIES = {
    "s": {"type": "string", "minLength": 1, "maxLength": 9},
    "size": {"enum": ["5", 7, "a\nb", None]},
    "n": {"type": "integer", "minimum": -3, "maximum": 12},
    "zip": {"type": ["string", "null"], "pattern": "^[0-9n]{2}$"},
    "on": {"type": "boolean"},
    "sum": {
        "anyOf": [
            {"type": "integer", "minimum": 0, "maximum": 9, "multipleOf": 2},
            {"type": "string", "pattern": "^[0-9]$"},
        ]
    },
    "tags": {"type": "array", "items": {"enum": ["a'", '"', "\\"]}, "uniqueItems": True},
    "at": {"type": "object", "properties": {"x": {"const": 1}, "y": {"type": "string", "maxLength": 2}}},
}
SCHEMAS = {
    "go": {"properties": {}, "additionalProperties": False},
    "gone": {"properties": PROPERTIES, "required": ["s", "n"], "additionalProperties": False},
    "set": {"propertyNames": {"pattern": "^[a-c]{1,2}$"}, "additionalProperties": {"enum": ["x", 1, [1]]}},
}
ARGUMENTS = {
    "tags": ['"', "\\"],
    "n": -2,
    "size": "5",
    "s": "<'\n\"\\ ,",
    "at": {"y": "\n", "x": 1},
    "zip": None,
    "on": True,
}
CALLS = [("gone", ARGUMENTS), ("go", {}), ("set", {"a": "x", "bc": [1]})]
MAX_WALK_BYTES = 900


def calls_for(name):
    return CALLS if FORMATS[name].separator else CALLS[:1]


@functools.cache
def compilers(name):
    return compilers_for([write_calls(FORMATS[name], calls_for(name))], longest=7)


def matchers(name, schemas=SCHEMAS, is_required=True):
    tools = ToolSet(FORMATS[name], schemas, is_required, is_parallel=True)
    return [new_matcher(compiler, tools) for compiler in compilers(name)]


def parse(matcher, *chunks):
    parser = CallParser(matcher.call_syntax)
    content = ""
    calls = []
    for index, chunk in enumerate(chunks):
        new_content, deltas = parser.push(chunk, is_last=index == len(chunks) - 1)
        content += new_content
        for delta in deltas:
            if delta.tool_idx is not None:
                calls.append([matcher.call_syntax.tool_names[delta.tool_idx], ""])
            calls[delta.index][1] += delta.arguments
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def written(name, text, schemas=SCHEMAS):
    """Writes the text byte by byte under the masks, and returns its content and calls. None if a mask forbids it."""
    matcher, _ = matchers(name, schemas, is_required=False)
    for byte in [*text.encode(), STOP]:
        if byte not in allowed_tokens(matcher.compute_mask().mask):
            return (parse(matcher, text)) if matcher.has_closed_calls else None
        assert byte == STOP or matcher.consume_token(byte)
    return parse(matcher, text)


@pytest.mark.parametrize("name", FORMATS)
def test_a_token_is_allowed_exactly_if_its_bytes_are(name):
    byte_matcher, matcher = matchers(name)
    token_bytes = matcher.vocabulary.grammar_bytes
    script = write_calls(FORMATS[name], calls_for(name))
    rng = random.Random(name)
    text = b""
    while text != script.encode():
        allowed = checked_allowed_tokens(matcher, byte_matcher, text)
        token = rng.choice(
            [token for token in allowed if token and script.encode().startswith(text + token_bytes[token])]
        )
        assert matcher.consume_token(token)
        assert all(map(byte_matcher.consume_token, token_bytes[token]))
        text += token_bytes[token]

    assert STOP in checked_allowed_tokens(matcher, byte_matcher, text)
    for split in range(len(script) + 1):
        assert parse(matcher, script[:split], script[split:]) == ("", calls_for(name))


@pytest.mark.parametrize("name", FORMATS)
def test_a_random_walk_meets_no_dead_end_and_yields_only_valid_arguments(name):
    rng = random.Random(name)
    called = []
    for _ in range(25):
        _, matcher = matchers(name)
        token_bytes = matcher.vocabulary.grammar_bytes
        text = b""
        while STOP not in (allowed := allowed_tokens(matcher.compute_mask().mask)) and len(text) < MAX_WALK_BYTES:
            assert allowed, text
            [token] = rng.choices(allowed, [len(token_bytes[token]) ** 2 for token in allowed])
            assert matcher.consume_token(token)
            text += token_bytes[token]
        if STOP in allowed:
            for tool, arguments in parse(matcher, text.decode())[1]:
                jsonschema.validate(arguments, SCHEMAS[tool])
                called.append(tool)
    assert len(called) >= 8
    assert "gone" in called


def qwen_call(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "01310", "01310"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, " a </parameter> b\n</parameter>\nc\n", " a </parameter> b\n</parameter>\nc\n"),
        ({"type": "integer"}, "1310", 1310),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'k': [True, None, 'it\\'s \\x01']}", {"k": [True, None, "it's \x01"]}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None of them", "None of them"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "012", "012"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"anyOf": [{"type": "number", "maximum": 100}, {"type": "string", "pattern": "^[0-9]+$"}]}, "150", "150"),
        ({}, "[1]", [1]),
        ({}, "1.5", 1.5),
        ({}, "Paris", "Paris"),
    ],
)
def test_the_schema_gives_an_unquoted_value_its_type(schema, text, value):
    _, [(_, arguments)] = written("qwen3_coder", qwen_call(v=text), {"f": {"properties": {"v": schema}}})
    assert json.dumps(arguments) == json.dumps({"v": value})


def test_the_markup_that_a_schema_forbids_does_not_pass_as_part_of_a_string():
    schemas = {"f": {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": ["a", "b"]}}
    matcher, _ = matchers("qwen3_coder", schemas)
    assert all(map(matcher.consume_token, b"<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<"))
    assert allowed_tokens(matcher.compute_mask().mask) == [ord("p")]


@pytest.mark.parametrize("gap", ["", " ", "\n\n", "\n  "])
@pytest.mark.parametrize(
    ("name", "tag"), [("qwen3_coder", "</parameter>\n"), ("glm47", "</arg_value>"), ("glm47", "</arg_key>")]
)
def test_other_spacing_between_tags_does_not_run_into_a_string(name, tag, gap):
    calls = [("f", {"a": "P", "b": "Q"})]
    text = write_calls(FORMATS[name], calls).replace(tag, tag.strip() + gap)
    assert written(name, text, {"f": {}}) == ("", calls)


def test_a_space_before_a_bare_key_is_no_part_of_it():
    assert written("gemma4", "<|tool_call>call:f{a:{x:1, y:2}, b:3}<tool_call|>", {"f": {}})[1] == [
        ("f", {"a": {"x": 1, "y": 2}, "b": 3})
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [("harmony", "<|channel|>commentary to=functions.gox"), ("llama3_json", '<|python_tag|>{"name": "gox')],
)
def test_a_call_that_no_trigger_announces_is_still_held_to_the_tools(name, text):
    assert written(name, text) is None


def test_a_key_that_the_format_cannot_write_is_refused():
    with pytest.raises(GrammarError, match=r"tool 'f' .* cannot write 'xml:lang'"):
        matchers("gemma4", {"f": {"properties": {"xml:lang": {}}}})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_json", '<|python_tag|>{"name": "go", "parameters": {}}'),
        ("llama3_json", '{"type": "function", "name": "go", "parameters": {}}'),
        ("llama3_json", '{"name":"go","arguments":{}}'),
        ("llama3_json", '{\n    "name" : "go",\n    "parameters": {}\n}'),
        ("hermes", '<tool_call>{"name":"go","arguments":{}}</tool_call>'),
        ("harmony", "<|channel|>commentary to=functions.go <|constrain|>json<|message|>{}<|call|>"),
        ("ids", "<c>call_Ab3<n>go<a>{}</c>"),
        ("pythonic", "[ go() ]"),
    ],
)
def test_another_spelling_is_still_a_call(name, text):
    assert written(name, text) == ("", [("go", {})])


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm47", "gemma4", "mistral"])
@pytest.mark.parametrize("wish", ["\n", "\n\n\n", "\nIt is sunny.", "\n<tool_response>", " <b>"])
def test_another_wish_after_a_call_is_not_forbidden_and_does_not_become_a_call(name, wish):
    call = write_calls(FORMATS[name], [("go", {})])
    matcher, _ = matchers(name, is_required=False)
    assert all(map(matcher.consume_token, call.encode()))
    for byte in wish.encode():
        allowed = allowed_tokens(matcher.compute_mask().mask)
        if allowed == [STOP]:
            break
        assert {STOP, byte} <= set(allowed)
        assert matcher.consume_token(byte)
    assert parse(matcher, call + wish) == ("", [("go", {})])


@pytest.mark.parametrize("name", ["hermes", "glm47"])
@pytest.mark.parametrize(
    "text",
    [
        "Use the <tool_call> tag.",
        "Write `<tool_call>`, then a name.",
        "It is <tool_call>.",
        "**<tool_call></tool_call>**",
    ],
)
def test_a_mention_of_the_trigger_does_not_become_a_call(name, text):
    assert written(name, text) == (text, [])
