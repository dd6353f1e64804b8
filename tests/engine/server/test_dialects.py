"""What chat completions, the Responses API and the Messages API have in common, on a real server process."""

import json

import pytest

from surefoot.engine.server.config import LARGE_BODY_BYTES
from surefoot.kernels.paging import BLOCK_SIZE
from tests.helpers import tiny
from tests.helpers.dialects import (
    MESSAGES_TOOLS,
    RESPONSES_TOOLS,
    blocks_of,
    items_of,
    message,
    prompt_tokens,
    respond,
)
from tests.helpers.serving import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, TOOLS, Server, hermes_call

REX = '{"name": "Rex", "age": 4}'
NO_EFFECT = {
    "cache_control": {"type": "ephemeral"},
    "include": ["reasoning.encrypted_content"],
    "metadata": {"user_id": "u"},
    "prompt_cache_retention": "24h",
    "provider_specific_fields": {"a": 1},
    "service_tier": "flex",
    "store": True,
    "user": "u",
}
THINKING_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
MARKS = {"cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"a": 1}}


def test_one_conversation_gives_one_reply_in_every_api(server):
    """The reply is the random model's, so it differs if the prompts or the sampling options do."""
    sampling = {"temperature": 0.7, "top_p": 0.9, "seed": 5}
    call = {"id": "call_1", "type": "function", "function": {"name": "pet", "arguments": REX}}
    chat = server.chat(
        messages=[
            {"role": "system", "content": "Be brief.\nBe kind."},
            *HELLO["messages"],
            {"role": "assistant", "content": "So:", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Saved"},
        ],
        tools=TOOLS[:2],
        max_tokens=16,
        **sampling,
    )
    response = respond(
        server,
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
            *HELLO["messages"],
            {"role": "assistant", "content": [{"type": "output_text", "text": "So:", "annotations": []}]},
            {"type": "function_call", "call_id": "call_1", "name": "pet", "arguments": REX},
            {"type": "function_call_output", "call_id": "call_1", "output": "Saved"},
        ],
        tools=RESPONSES_TOOLS[:2],
        max_output_tokens=16,
        **sampling,
    )
    tool_use = {"type": "tool_use", "id": "call_1", "name": "pet", "input": json.loads(REX)}
    reply = message(
        server,
        system=[{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}],
        messages=[
            *HELLO["messages"],
            {"role": "assistant", "content": [{"type": "text", "text": "So:"}, tool_use]},
            *tiny.user([{"type": "tool_result", "tool_use_id": "call_1", "content": "Saved"}]),
        ],
        tools=MESSAGES_TOOLS[:2],
        max_tokens=16,
        **sampling,
    )
    text = chat.choices[0].message.content
    assert (items_of(response), blocks_of(reply)) == ([("message", text)], [("text", text)])
    assert chat.usage.prompt_tokens == response.usage.input_tokens == prompt_tokens(reply)


def test_responses_and_messages_learn_thinking_from_the_template(long_target):
    say = "<think>Hmm.</think>Yes"
    with Server(long_target, "--chat-template", THINKING_TEMPLATE) as server:
        assert server.chat(say).choices[0].message.content == say  # a chat completion has to ask
        response = respond(server, say)
        reply = message(server, say)
        assert items_of(response) == [("reasoning", "Hmm."), ("message", "Yes")]
        assert blocks_of(reply) == [("thinking", "Hmm."), ("text", "Yes")]
        assert blocks_of(message(server, "Yes")) == [("text", "Yes")]

        def prompt_length(messages, **fields):
            return json.loads(server.call("/tokenize", {"messages": messages, **fields})[1])["count"]

        switched_off = prompt_length(HELLO["messages"], chat_template_kwargs={"enable_thinking": False})
        assert respond(server, "Yes", reasoning={"effort": "none"}).usage.input_tokens == switched_off
        assert prompt_tokens(message(server, "Yes", thinking={"type": "disabled"})) == switched_off
        assert switched_off > prompt_tokens(reply)

        hurried = message(
            server, "<think>" + "m" * 50, thinking={"type": "enabled", "budget_tokens": 12}, max_tokens=30
        )
        assert 0 < len(hurried.content[0].thinking) <= 12

        earlier = {"role": "assistant", "reasoning_content": "Hmm.", "content": "Yes"}
        second_turn = prompt_length([*HELLO["messages"], earlier, *tiny.user("Why?")])
        assert respond(server, "So", input="Why?", previous_response_id=response.id).usage.input_tokens == second_turn
        history = [*HELLO["messages"], {"role": "assistant", "content": reply.to_dict()["content"]}, *tiny.user("Why?")]
        assert prompt_tokens(message(server, "So", messages=history)) == second_turn


def chat_loop(server, say):
    first = server.chat(say, tools=TOOLS)
    asked = first.choices[0].message
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Saved"}
    second = server.chat(say, tools=TOOLS, messages=[*HELLO["messages"], asked, result], max_tokens=1)
    return [(each.usage.prompt_tokens, each.usage.prompt_tokens_details.cached_tokens) for each in (first, second)]


def responses_loop(server, say):
    first = respond(server, say, tools=RESPONSES_TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Saved"}
    fields = {"previous_response_id": first.id, "input": [result], "max_output_tokens": 1}
    second = respond(server, say, tools=RESPONSES_TOOLS, **fields)
    return [(each.usage.input_tokens, each.usage.input_tokens_details.cached_tokens) for each in (first, second)]


def messages_loop(server, say):
    first = message(server, say, tools=MESSAGES_TOOLS)
    asked = {"role": "assistant", "content": first.to_dict()["content"]}
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": "Saved"}
    messages = [*HELLO["messages"], asked, *tiny.user([result])]
    second = message(server, say, tools=MESSAGES_TOOLS, messages=messages, max_tokens=1)
    return [(prompt_tokens(each), each.usage.cache_read_input_tokens) for each in (first, second)]


@pytest.mark.parametrize(("loop", "name"), [(chat_loop, "Ann"), (responses_loop, "Bo"), (messages_loop, "Cy")])
def test_the_second_turn_of_a_tool_loop_reuses_the_first(server, loop, name):
    """What the model says is also the cache's salt, so each loop starts with nothing cached."""
    (first_prompt, first_cached), (_, second_cached) = loop(server, hermes_call("pet", REX.replace("Rex", name)))
    assert first_cached == 0
    assert second_cached >= first_prompt > BLOCK_SIZE


def test_fields_that_cannot_change_the_output_are_accepted_on_every_route(server):
    def bodies(top, marks):
        part = {"type": "text", "text": "Hello", **marks}
        messages = [{"role": "user", "content": [part], **marks}]
        function = {"name": "now", "description": None} if marks else {"name": "now"}
        chat = {"messages": messages, "tools": [{"type": "function", "function": function, **marks}], **top}
        anthropic = {"messages": messages, "tools": [{**function, "input_schema": {}, **marks}], **top}
        short = {"max_tokens": 4, "seed": 1}
        responses = {"input": messages, "tools": [{"type": "function", **function, **marks}], **top}
        return {
            CHAT: chat | short,
            COMPLETIONS: {"prompt": "Hello", **short, **top},
            RESPONSES: responses | {"max_output_tokens": 4, "seed": 1},
            MESSAGES: anthropic | short,
            f"{MESSAGES}/count_tokens": anthropic,
            "/tokenize": chat,
            "/detokenize": {"tokens": [50], **top},
        }

    def output(path, body):
        status, text = server.call(path, body)
        assert status == 200, text
        answer = json.loads(text)
        if path == RESPONSES:
            return answer["output"][0]["content"]
        return answer.get("choices") or answer.get("content") or answer

    plain = bodies({}, {})
    for path, body in bodies(NO_EFFECT, MARKS).items():
        assert output(path, body) == output(path, plain[path])
        status, text = server.call(path, body | {"service_teir": "flex"})
        assert (status, "unknown field 'service_teir'" in text) == (400, True)


def test_warnings_and_metrics_are_the_same_in_every_api(server):
    schema = {"type": "string", "pattern": r"(a)\1"}
    output_format = {"type": "json_schema", "schema": schema}
    lenient = {"structured_outputs": {"strict": False}}
    [expected] = server.chat('"b"', extra={"guided_json": schema, **lenient}).warnings
    before = server.metrics()
    assert respond(server, '"b"', text={"format": output_format}, **lenient).warnings == [expected]
    assert message(server, '"b"', output_format=output_format, **lenient).warnings == [expected]
    assert server.call(RESPONSES, {"input": "Hello", "text": {"format": output_format}})[0] == 400
    assert server.call(MESSAGES, HELLO | {"output_format": output_format})[0] == 400
    server.wait_until(
        **{
            "request_success_total/stop": before["request_success_total/stop"] + 4,
            "grammar_refusals_total": before["grammar_refusals_total"] + 2,
        }
    )


def test_strict_false_or_options_alone_let_a_tool_drop_a_keyword(server):
    schema = {"type": "object", "properties": {"x": {"type": "string", "pattern": r"(a)\1"}}}

    def bodies(marks):
        return {
            CHAT: {**HELLO, "tools": [{"type": "function", "function": {"name": "f", "parameters": schema, **marks}}]},
            RESPONSES: {"input": "Hello", "tools": [{"type": "function", "name": "f", "parameters": schema, **marks}]},
            MESSAGES: {**HELLO, "tools": [{"name": "f", "input_schema": schema, **marks}]},
        }

    def answer(path, body):
        status, text = server.call(path, body | {"cache_salt": "say:Hi"})
        return status, any("pattern" in warning for warning in json.loads(text).get("warnings", ()))

    for path, body in bodies({}).items():
        assert answer(path, body) == answer(path, bodies({"strict": True})[path]) == (400, False)
        assert answer(path, bodies({"strict": False})[path]) == (200, True)
        assert answer(path, body | {"structured_outputs": {"strict": False}}) == (200, True)
        assert answer(path, body | {"structured_outputs": {"strict": False, "grammar": 'start: "Hi"'}}) == (200, True)


def test_options_for_tools_do_not_make_a_stop_string_a_cut(server):
    extra = {"structured_outputs": {"strict": False}}
    assert server.chat("One. Two", tools=TOOLS, stop=".", extra=extra).choices[0].finish_reason == "stop"


def test_a_large_body_is_read_as_a_small_one_is(server):
    padding = {"metadata": {"padding": "x" * LARGE_BODY_BYTES}}
    assert items_of(respond(server, "Hi", input=HELLO["messages"], **padding)) == [("message", "Hi")]
    assert blocks_of(message(server, "Hi", tools=MESSAGES_TOOLS, **padding)) == [("text", "Hi")]
    assert "'mcp' is not supported" in server.refusal(RESPONSES, {"tools": [{"type": "mcp"}], **padding})[1]


def test_a_404_lists_the_routes(server):
    status, text = server.refusal("/chat/completions", HELLO)
    assert status == 404
    paths = json.loads(server.call("/openapi.json")[1])["paths"]
    listed = text.partition("the routes are ")[2].split(", ")
    assert sorted(listed) == sorted(f"{method.upper()} {path}" for path in paths for method in paths[path])
