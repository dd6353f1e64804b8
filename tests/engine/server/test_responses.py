"""/v1/responses on a real server process. `respond` checks each response and event against OpenAI's types."""

import json

import openai
import pytest
from openai.types.responses import ResponseErrorEvent
from pydantic import BaseModel

from surefoot.engine.server.config import ServerConfig
from surefoot.engine.server.errors import ApiError
from surefoot.engine.server.responses.store import ResponseStore, StoredResponse
from tests.helpers import tiny
from tests.helpers.dialects import RESPONSES_TOOLS, events_of, items_of, respond, strictly
from tests.helpers.serving import RESPONSES, hermes_call

PARIS = '{"city": "P}\\"é"}'
REX = '{"name": "Rex", "age": 4}'
WITH_TOOLS = {"tools": RESPONSES_TOOLS}
THINKS = {"reasoning_end": "</think>"}
PET_FORMAT = {"text": {"format": {"type": "json_schema", "name": "pet", "schema": tiny.PET, "strict": True}}}
TWO_CALLS = f"{hermes_call('pet', REX)}\n{hermes_call('now', '{}')}"


class Pet(BaseModel):
    name: str
    age: int


@pytest.mark.parametrize(
    ("say", "fields", "items"),
    [
        ("Héllo", {}, [("message", "Héllo")]),
        ("", {}, [("message", "")]),
        ("One. Two", {"stop": ["."]}, [("message", "One")]),
        (REX, PET_FORMAT, [("message", REX)]),
        (f"Hm.</think>{REX}", THINKS | PET_FORMAT, [("reasoning", "Hm."), ("message", REX)]),
        ("Look:" + hermes_call("weather", PARIS), WITH_TOOLS, [("message", "Look:"), ("weather", PARIS)]),
        (f"Hm.</think>{TWO_CALLS}", THINKS | WITH_TOOLS, [("reasoning", "Hm."), ("pet", REX), ("now", "{}")]),
        (TWO_CALLS, WITH_TOOLS | {"parallel_tool_calls": False}, [("pet", REX)]),
        (TWO_CALLS, WITH_TOOLS | {"tool_choice": "none"}, [("message", TWO_CALLS)]),
    ],
)
def test_a_reply_comes_as_items(server, say, fields, items):
    response = respond(server, say, **fields)
    assert (items_of(response), response.status) == (items, "completed")
    assert (response.usage.output_tokens_details.reasoning_tokens > 0) == ("reasoning_end" in fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": RESPONSES_TOOLS[2:], "tool_choice": "required"},
        {"tool_choice": {"type": "function", "name": "now"}},
        {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "now"}]}},
    ],
)
def test_tool_choice_binds_a_random_model(server, fields):
    [item] = respond(server, **WITH_TOOLS | fields, parallel_tool_calls=False).output
    assert (item.name, json.loads(item.arguments)) == ("now", {})


def test_a_reply_that_is_cut_short_is_incomplete(server):
    response = respond(server, hermes_call("pet", REX), **WITH_TOOLS, max_output_tokens=38)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.name, item.status) for item in response.output] == [("pet", "incomplete")]
    assert response.usage.output_tokens == 38


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_parses_an_answer_and_runs_a_tool_loop(server, stream):
    def ask(say, **fields):
        fields |= {"model": "tiny", "extra_body": {"cache_salt": f"say:{say}"}}
        if not stream:
            return server.client.responses.parse(**fields)
        with server.client.responses.stream(**fields) as events:
            return events.get_final_response()

    tools = [openai.pydantic_function_tool(Pet)]
    [call] = ask(hermes_call("Pet", REX), input=tiny.user("Hello"), tools=tools).output
    assert call.parsed_arguments == Pet(name="Rex", age=4)
    history = [*tiny.user("Hello"), call, {"type": "function_call_output", "call_id": call.call_id, "output": "Saved"}]
    answer = ask(REX, input=history, tools=tools, text_format=Pet)
    assert answer.output_parsed == Pet(name="Rex", age=4)
    assert ask("Bye", input=[*history, *answer.output, *tiny.user("Thanks")]).output_text == "Bye"


def test_a_stored_response_stands_for_its_conversation(server):
    """The replies are the random model's, so they differ if the prompts do."""

    def reply_to(**fields):
        response = respond(server, **WITH_TOOLS, **fields, max_output_tokens=12)
        return response, (response.usage.input_tokens, items_of(response))

    first = respond(server, f"Hm.</think>So:{TWO_CALLS}", **WITH_TOOLS, **THINKS, instructions="Not carried over")
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Ok"} for item in first.output[2:]]
    history = [*tiny.user("Hello"), *(item.to_dict() for item in first.output), *results]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    second, by_id = reply_to(input=results, previous_response_id=first.id)
    assert by_id == reply_to(input=history)[1] == reply_to(input=[*tiny.user("Hello"), *references, *results])[1]

    assert server.client.responses.retrieve(first.id).to_dict() == first.to_dict()
    server.client.responses.delete(first.id)
    history += [*(item.to_dict() for item in second.output), *tiny.user("More")]
    assert reply_to(input="More", previous_response_id=second.id)[1] == reply_to(input=history)[1]
    for gone in (first, respond(server, "Hi", store=False)):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            server.client.responses.create(model="tiny", input="More", previous_response_id=gone.id)


def stored_ids(store, ids):
    def is_stored(response_id):
        try:
            return store.get(response_id, "id") is not None
        except ApiError:
            return False

    return "".join(filter(is_stored, ids))


@pytest.mark.parametrize("limit", [{"max_stored_responses": 3}, {"max_stored_bytes": 35}])
def test_the_store_drops_the_least_recently_used(limit):
    store = ResponseStore(ServerConfig(**limit))
    for response_id in "abc":
        store.put(response_id, StoredResponse("12345", "67890"))
    store.get("a", "id")
    store.put("d", StoredResponse("12345", "67890"))
    assert stored_ids(store, "abcd") == "acd"
    store.delete("c", "id")
    store.put("e", StoredResponse("12345", "67890"))
    assert stored_ids(store, "abcde") == "ade"


def test_a_response_larger_than_the_store_displaces_none():
    store = ResponseStore(ServerConfig(max_stored_bytes=35))
    store.put("a", StoredResponse("12345", "67890"))
    store.put("b", StoredResponse("12345", "6" * 31))
    assert stored_ids(store, "ab") == "a"


def test_a_failure_in_a_stream_is_an_error_event(server):
    extra = {"cache_salt": "nan", "speculation": False, "ignore_eos": True}
    events = events_of(server.call(RESPONSES, {"input": "Hello", "stream": True, **extra})[1])
    error = strictly(ResponseErrorEvent, events[-1])
    assert (error.code, error.sequence_number) == ("generation_failed", len(events) - 1)
    with pytest.raises(openai.APIError, match="finite"):
        list(server.client.responses.create(model="tiny", input="Hello", stream=True, extra_body=extra))


def user_content(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools.0: the tool type 'web_search' is not supported; use function"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0.name is missing"),
        ({"tool_choice": {"type": "file_search"}}, "the tool_choice type 'file_search' is not supported"),
        ({"tool_choice": "any"}, "tool_choice cannot be 'any'"),
        (user_content({"type": "input_image"}), "input.0.content.0: the content type 'input_image' is not supported"),
        (user_content({"type": "input_text", "text": "a", "txet": "b"}), "unknown field 'input.0.content.0.txet'"),
        ({"input": [{"type": "computer_call"}]}, "input.0: the item type 'computer_call' is not supported"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "encrypted_content is another provider's"),
        ({"input": [3]}, "input.0: 3 is not a JSON object"),
        ({"input": []}, "input is missing or empty"),
        ({"input": [{"role": role, "content": ""} for role in ("user", "assistant")] * 2049}, "from 1 to 4096"),
        ({"input": "x" * 9000}, "max_model_len"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs is not supported"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm is not supported"),
        ({"text": {"verbosity": "low"}}, "text: verbosity is not supported"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema is missing"),
        ({"metadata": {"a": float("nan")}}, "NaN"),
        ({"instruction": "Be brief"}, "did you mean 'instructions'"),
        ({"max_tokens": 3}, "this route calls it 'max_output_tokens'"),
        ({"n": 2}, "unknown field 'n'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(server, fields, named):
    status, message = server.refusal(RESPONSES, {"input": "Hello", "stream": True, **fields})
    assert status == 400
    assert named in message
