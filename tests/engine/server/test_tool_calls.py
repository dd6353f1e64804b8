"""Tool calls from a real server process. `Server.chat` also checks that streaming gives the same calls."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import create_model

from tests.helpers import tiny
from tests.helpers.serving import HELLO, TOOLS, calls_of, hermes_call, schema_format, tool

PARIS = '{"city": "P}\\"é"}'
REX = '{"name": "Rex", "age": 4}'


@pytest.mark.parametrize(
    ("say", "fields", "content", "calls"),
    [
        ("No <tool_ca here <", {}, "No <tool_ca here <", []),
        ("Let me see.\n" + hermes_call("weather", PARIS), {}, "Let me see.\n", [("weather", PARIS)]),
        (f"{hermes_call('pet', REX)}\n{hermes_call('now', '{}')}", {}, None, [("pet", REX), ("now", "{}")]),
        (
            f"{hermes_call('pet', REX)}\n{hermes_call('now', '{}')}",
            {"parallel_tool_calls": False},
            None,
            [("pet", REX)],
        ),
        (hermes_call("pet", REX), {"stop": ["Rex", "\n"]}, None, [("pet", REX)]),
        (hermes_call("now", "{}"), {"tool_choice": "none"}, hermes_call("now", "{}"), []),
        (hermes_call("weather", PARIS), {"response_format": schema_format(tiny.PET)}, None, [("weather", PARIS)]),
        (hermes_call("now", "{}"), {"response_format": {"type": "json_object"}, "stop": "\n"}, None, [("now", "{}")]),
        (REX, {"response_format": schema_format(tiny.PET)}, REX, []),
    ],
)
def test_the_model_chooses_between_calls_and_an_answer(server, say, fields, content, calls):
    [choice] = server.chat(say, tools=TOOLS, **fields).choices
    assert (choice.message.content, calls_of(choice)) == (content, calls)
    assert choice.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", {"weather", "pet", "now"}),
        (tool("pet"), {"pet"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("now")]}}, {"now"}),
    ],
)
def test_tool_choice_binds_even_a_random_model(server, tool_choice, names):
    reply = server.chat(tools=TOOLS, tool_choice=tool_choice, n=24, temperature=2, parallel_tool_calls=False)
    schemas = {each["function"]["name"]: each["function"].get("parameters", {"const": {}}) for each in TOOLS}
    calls = [each for choice in reply.choices for each in calls_of(choice)]
    assert (len(calls), {name for name, _ in calls}) == (24, names)
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[name])


def test_a_call_that_is_cut_short_has_the_finish_reason_length(server):
    [choice] = server.chat(hermes_call("pet", REX), tools=TOOLS, max_tokens=38).choices
    assert choice.finish_reason == "length"
    assert REX.startswith(calls_of(choice)[0][1])


def test_references_stay_within_each_tool_and_results_reach_the_prompt(server, tokenizer):
    def model(name, kind):
        return create_model(name, item=(create_model("Item", value=(kind, ...)), ...))

    tools = [openai.pydantic_function_tool(model(name, kind)) for name, kind in (("A", bool), ("B", Literal["x"]))]
    fields = {"model": "tiny", **HELLO, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    choices = server.client.chat.completions.parse(**fields, n=6, seed=1, temperature=2).choices
    functions = [choice.message.tool_calls[0].function for choice in choices]
    assert {(each.name, type(each.parsed_arguments.item.value)) for each in functions} == {("A", bool), ("B", str)}

    message = choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    messages = [*HELLO["messages"], message, result, result]
    reply = server.chat(messages=messages, tools=tools, max_tokens=1, extra={"return_token_ids": True})
    prompt = tokenizer.decode(reply.prompt_token_ids)
    assert prompt.startswith("<s>system: You can call")
    assert all(json.dumps(each["function"]["parameters"]) in prompt for each in tools)
    asked = hermes_call(functions[0].name, json.dumps(json.loads(functions[0].arguments)))
    answered = "<tool_response>\nSunny\n</tool_response>\n"
    assert prompt.endswith(f"<s>assistant: {asked}\n<s>user: {answered * 2}<s>assistant: ")
