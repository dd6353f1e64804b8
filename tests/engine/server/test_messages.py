"""/v1/messages on a real server process. `message` checks each response and event against Anthropic's types."""

import anthropic
import pytest
from pydantic import BaseModel

from surefoot.engine.server.messages.protocol import MessagesRequest
from surefoot.engine.server.messages.translate import to_chat
from tests.helpers import tiny
from tests.helpers.dialects import (
    MESSAGES_TOOLS,
    anthropic_client,
    anthropic_refusal,
    blocks_of,
    events_of,
    message,
    prompt_tokens,
    strictly,
)
from tests.helpers.serving import HELLO, MESSAGES, hermes_call

REX = '{"name": "Rex", "age": 4}'
REX_CALL = ("pet", {"name": "Rex", "age": 4})
WITH_TOOLS = {"tools": MESSAGES_TOOLS}
THINKS = {"reasoning_end": "</think>"}
PET_FORMAT = {"type": "json_schema", "schema": tiny.PET}
TWO_CALLS = f"{hermes_call('pet', REX)}\n{hermes_call('now', '{}')}"
ONE_AT_A_TIME = {"type": "auto", "disable_parallel_tool_use": True}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_1", "name": "now", "input": {}}]}


class Pet(BaseModel):
    name: str
    age: int


def translated(**fields):
    return to_chat(MessagesRequest(**HELLO | fields))


@pytest.mark.parametrize(
    ("say", "fields", "blocks", "stop_reason"),
    [
        ("Héllo", {}, [("text", "Héllo")], "end_turn"),
        ("One. Two", {"stop_sequences": ["."]}, [("text", "One")], "stop_sequence"),
        ("123456", {"max_tokens": 2}, [("text", "12")], "max_tokens"),
        (REX, {"output_config": {"format": PET_FORMAT}}, [("text", REX)], "end_turn"),
        (f"Hm.</think>{REX}", THINKS | {"output_format": PET_FORMAT}, [("thinking", "Hm."), ("text", REX)], "end_turn"),
        (f"So:{TWO_CALLS}", WITH_TOOLS, [("text", "So:"), REX_CALL, ("now", {})], "tool_use"),
        (TWO_CALLS, WITH_TOOLS | {"tool_choice": ONE_AT_A_TIME}, [REX_CALL], "tool_use"),
        (TWO_CALLS, WITH_TOOLS | {"tool_choice": {"type": "none"}}, [("text", TWO_CALLS)], "end_turn"),
        (None, WITH_TOOLS | {"tool_choice": {"type": "tool", "name": "now"}}, [("now", {})], "tool_use"),
        (
            None,
            {"tools": MESSAGES_TOOLS[2:], "tool_choice": ONE_AT_A_TIME | {"type": "any"}},
            [("now", {})],
            "tool_use",
        ),
    ],
)
def test_a_reply_comes_as_blocks(server, say, fields, blocks, stop_reason):
    reply = message(server, say, **fields)
    assert (blocks_of(reply), reply.stop_reason) == (blocks, stop_reason)
    assert reply.stop_sequence == ("." if stop_reason == "stop_sequence" else None)
    assert (reply.usage.output_tokens_details.thinking_tokens > 0) == ("reasoning_end" in fields)


def test_a_call_that_is_cut_short_keeps_its_finished_arguments(server, tokenizer):
    call = hermes_call("pet", REX)
    length = len(tokenizer.encode(call[: call.index("age")], add_special_tokens=False))
    reply = message(server, call, **WITH_TOOLS, max_tokens=length)
    assert (blocks_of(reply), reply.stop_reason) == ([("pet", {"name": "Rex"})], "max_tokens")


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_parses_an_answer_and_runs_a_tool_loop(server, stream):
    client = anthropic_client(server)

    def ask(say, **fields):
        fields |= {"model": "tiny", "max_tokens": 200, "extra_body": {"cache_salt": f"say:{say}"}}
        if not stream:
            return client.messages.parse(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    first = ask(hermes_call("pet", REX), **HELLO, **WITH_TOOLS)
    assert blocks_of(first) == [REX_CALL]
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": "Saved"}
    history = [*HELLO["messages"], {"role": "assistant", "content": first.content}, *tiny.user([result])]
    fields = {"messages": history, **WITH_TOOLS, "output_format": Pet}
    answer = ask(REX, **fields)
    assert answer.parsed_output == Pet(name="Rex", age=4)
    assert client.messages.count_tokens(model="tiny", **fields).input_tokens == prompt_tokens(answer)
    history += [{"role": "assistant", "content": answer.content}, *tiny.user("Thanks")]
    assert blocks_of(ask("Bye", messages=history)) == [("text", "Bye")]


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_goes_on_without_the_thread_that_it_asks_for(server, stream):
    saved = []

    @anthropic.beta_tool
    def pet(name: str, age: int) -> str:
        """Saves a pet."""
        saved.append((name, age))
        return "Saved"

    fields = {"model": "tiny", "max_tokens": 200, "extra_body": {"cache_salt": f"say:{hermes_call('pet', REX)}"}}
    runner = anthropic_client(server).beta.messages.tool_runner(
        **fields, **HELLO, tools=[pet], stream=stream, max_iterations=2
    )
    runner.until_done()
    assert saved == [("Rex", 4)] * 2


def test_tokens_are_counted_beyond_the_context(server):
    count = anthropic_client(server).messages.count_tokens(model="tiny", messages=tiny.user("x" * 9000))
    assert count.input_tokens > 9000


def test_a_last_message_of_the_assistant_is_continued(server):
    messages = [*HELLO["messages"], {"role": "assistant", "content": "Once upon"}]
    [choice] = server.chat(messages=messages, max_tokens=8, extra={"continue_final_message": True}).choices
    assert blocks_of(message(server, messages=messages, max_tokens=8)) == [("text", choice.message.content)]


def test_an_empty_last_turn_does_not_make_the_one_before_a_prefill():
    chat = translated(messages=[*HELLO["messages"], {"role": "assistant", "content": "Hi"}, *tiny.user([])])
    assert (chat.messages[-1].role, chat.continue_final_message) == ("user", False)


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Hm, é."), ("omitted", "")])
def test_thinking_that_is_sent_back_reaches_the_chat(server, display, shown):
    reply = message(server, "Hm, é.</think>Yes", **THINKS, thinking={"type": "adaptive", "display": display})
    assert blocks_of(reply) == [("thinking", shown), ("text", "Yes")]
    history = [*HELLO["messages"], {"role": "assistant", "content": reply.to_dict()["content"]}, *tiny.user("Why?")]
    earlier = translated(messages=history).messages[1]
    assert (earlier.reasoning_content, earlier.content) == ("Hm, é.", "Yes")


@pytest.mark.parametrize(
    ("fields", "effort", "budget"),
    [
        ({}, None, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "medium", 1024),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max", None),
        ({"thinking": {"type": "adaptive"}, "thinking_token_budget": 5}, "medium", 5),
    ],
)
def test_thinking_sets_the_effort_and_the_budget(fields, effort, budget):
    chat = translated(**fields)
    assert (chat.reasoning_effort, chat.thinking_token_budget) == (effort, budget)


def test_the_model_is_told_that_a_call_failed():
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No clock", "is_error": True}
    chat = translated(messages=[*HELLO["messages"], CALL, *tiny.user([result, {"type": "text", "text": "Well?"}])])
    assert [(each.role, each.content) for each in chat.messages[2:]] == [("tool", "Error: No clock"), ("user", "Well?")]


def test_a_failure_in_a_stream_is_an_error_event(server):
    extra = {"cache_salt": "nan", "speculation": False, "ignore_eos": True}
    events = events_of(server.call(MESSAGES, {**HELLO, "stream": True, **extra})[1])
    assert strictly(anthropic.types.ErrorResponse, events[-1]).error.type == "api_error"
    create = anthropic_client(server).messages.create
    with pytest.raises(anthropic.APIStatusError, match="finite"):
        list(create(model="tiny", max_tokens=9, **HELLO, stream=True, extra_body=extra))


def assistant_content(block):
    return {"messages": [*HELLO["messages"], {"role": "assistant", "content": [block]}, *HELLO["messages"]]}


@pytest.mark.parametrize("path", [MESSAGES, f"{MESSAGES}/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0: the tool type 'bash_20250124' is not"),
        ({"tools": [{"name": "f"}]}, "tools.0.input_schema is missing"),
        ({"tools": [MESSAGES_TOOLS[0] | {"defer_loading": True}]}, "tools.0: defer_loading is not supported"),
        ({"messages": tiny.user([{"type": "image"}])}, "messages.0.content.0: the content type 'image' is not"),
        ({"messages": tiny.user(CALL["content"])}, "the role user cannot have a tool_use block"),
        (assistant_content({"type": "redacted_thinking", "data": "x"}), "'redacted_thinking' is not supported"),
        (assistant_content({"type": "thinking", "thinking": "", "signature": "x"}), "this server did not write"),
        ({"messages": [*HELLO["messages"], CALL]}, "add a user message with its tool_result"),
        ({"messages": [*HELLO["messages"], {"role": "assistant", "content": "A"}], **WITH_TOOLS}, "continued"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management is not supported"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}, "thinking_token_budget": 9}, "keep one"),
        ({"output_config": {"format": PET_FORMAT}, "output_format": PET_FORMAT}, "keep one"),
        ({"stop_sequence": ["a"]}, "did you mean 'stop_sequences'"),
        ({"response_format": {"type": "json_object"}}, "this route calls it 'output_config.format'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(server, path, fields, named):
    status, text = anthropic_refusal(server, path, HELLO | fields)
    assert status == 400
    assert named in text


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (MESSAGES, HELLO | {"model": "other"}, 404),
        (MESSAGES, b"{", 400),
        (MESSAGES, None, 405),
        (f"{MESSAGES}/batches", {}, 404),
    ],
)
def test_other_errors_have_anthropics_shape(server, path, body, status):
    assert anthropic_refusal(server, path, body)[0] == status
