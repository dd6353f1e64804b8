"""`encode_chat` with tools, from plain data and with no server."""

import json

import pytest

from surefoot import OptionError, PromptError
from surefoot.engine.inputs.chat import encode_chat
from surefoot.engine.inputs.known_formats import HERMES_FORMAT
from surefoot.engine.inputs.tool_format import detect_tool_format
from surefoot.engine.inputs.tool_prompt import ToolOptions
from tests.helpers import tiny

NO_TOOLS = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
NO_SYSTEM_ROLE = "{{ raise_exception('no') if messages[0].role == 'system' }}" + NO_TOOLS
NATIVE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}</s>{% endfor %}"
)

PET = {"type": "function", "function": {"name": "pet", "parameters": tiny.PET}}
NOW = {"type": "function", "function": {"name": "now"}}
CALL_TEXT = '{"name": "pet", "arguments": {"age": 4}}'


def history(arguments='{"age":4}'):
    call = {"type": "function", "function": {"name": "pet", "arguments": arguments}}
    return [
        *tiny.user("Hi"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
    ]


def encode(template, chat, **tool_options):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = template
    return encode_chat(tokenizer, chat, None, tools=ToolOptions(detect_tool_format(tokenizer), **tool_options))


def test_a_template_with_its_own_format_renders_tools_and_calls():
    prompt = encode(NATIVE, history(), definitions=[PET])
    assert prompt.text == (
        f"{json.dumps([PET])}<s>user: Hi</s><s>assistant: <call>{CALL_TEXT}</call></s><s>tool: one</s><s>tool: two</s>"
    )
    assert prompt.tool_set.call_format.trigger == "<call>"


def test_any_other_template_gets_calls_and_results_as_text():
    chat = history()
    prompt = encode(NO_TOOLS, chat)
    assert prompt.text == (
        f"<s>user: Hi</s><s>assistant: <tool_call>\n{CALL_TEXT}\n</tool_call></s>"
        "<s>user: <tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response></s>"
    )
    assert prompt.tool_set is None
    assert chat == history()


@pytest.mark.parametrize(
    ("template", "chat", "start"),
    [
        (NO_TOOLS, tiny.user("Hi"), "<s>system: You can call"),
        (
            NO_TOOLS,
            [{"role": "system", "content": "Be brief"}, *tiny.user("Hi")],
            "<s>system: Be brief\n\nYou can call",
        ),
        (NO_SYSTEM_ROLE, tiny.user("Hi"), "<s>user: You can call"),
    ],
    ids=["new system message", "existing system message", "no system role"],
)
def test_tools_are_described_in_the_first_message(template, chat, start):
    prompt = encode(template, chat, definitions=[PET])
    assert prompt.text.startswith(start)
    assert json.dumps(PET["function"]) in prompt.text
    assert prompt.tool_set.call_format == HERMES_FORMAT


@pytest.mark.parametrize(
    ("choice", "names", "is_required", "is_parallel"),
    [
        ("auto", ["pet", "now"], False, True),
        ("required", ["pet", "now"], True, True),
        (NOW, ["now"], True, False),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NOW]}}, ["now"], False, True),
    ],
)
def test_the_choice_decides_which_calls_are_allowed(choice, names, is_required, is_parallel):
    tool_set = encode(NATIVE, tiny.user("Hi"), definitions=[PET, NOW], choice=choice).tool_set
    assert (list(tool_set.schemas), tool_set.is_required, tool_set.is_parallel) == (names, is_required, is_parallel)


@pytest.mark.parametrize("template", [NATIVE, NO_TOOLS], ids=["native", "as text"])
def test_the_choice_none_hides_the_tools(template):
    prompt = encode(template, tiny.user("Hi"), definitions=[PET], choice="none")
    assert prompt.text == "<s>user: Hi</s>"
    assert prompt.tool_set is None


def test_bad_tools_and_bad_earlier_calls_are_refused():
    with pytest.raises(OptionError, match="'now', which is not in tools"):
        encode(NATIVE, tiny.user("Hi"), definitions=[PET], choice=NOW)
    with pytest.raises(PromptError, match="malformed tool_calls"):
        encode(NATIVE, [*tiny.user("Hi"), {"role": "assistant", "tool_calls": [{"name": "pet"}]}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"definitions": PET}, "tools is a dict"),
        ({"definitions": [PET["function"]]}, "is not a tool"),
        ({"definitions": [{"function": {"name": "a b"}}]}, "cannot be named 'a b'"),
        ({"definitions": [PET, PET]}, "two named 'pet'"),
        ({"definitions": [PET], "choice": "any"}, "tool_choice cannot be 'any'"),
        ({"choice": "required"}, "there are no tools"),
    ],
)
def test_a_malformed_tool_or_choice_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        encode(NATIVE, tiny.user("Hi"), **options)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"age": 4, "name": "Re', {"age": 4, "name": "Re"}),
        ("{", {}),
        ("", {}),
        ("age=4", {"input": "age=4"}),
        ("[4]", {"input": [4]}),
    ],
)
def test_an_earlier_call_whose_arguments_are_not_a_json_object_is_served(arguments, shown):
    assert json.dumps({"name": "pet", "arguments": shown}) in encode(NATIVE, history(arguments)).text
