"""Sends requests to /v1/responses and /v1/messages, and checks what comes back against the makers' own clients."""

import json
from functools import cache

import anthropic
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.helpers.serving import HELLO, MESSAGES, RESPONSES, TOOLS

RESPONSES_TOOLS = [{"type": "function", **each["function"]} for each in TOOLS]
MESSAGES_TOOLS = [
    {"name": each["function"]["name"], "input_schema": each["function"].get("parameters", {})} for each in TOOLS
]
_adapter = cache(TypeAdapter)


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key=server.key or "none", max_retries=0)


def strictly(client_type, value):
    """Validates the value as one of a client's types. The clients themselves validate nothing."""
    return _adapter(client_type).validate_json(json.dumps(value), strict=True)


def events_of(text):
    """The data of each event of a stream, having checked that the event is named after its type."""
    *events, rest = text.split("\n\n")
    assert rest == ""
    values = [json.loads(event.partition("\ndata: ")[2]) for event in events]
    assert [event.partition("\n")[0] for event in events] == [f"event: {value['type']}" for value in values]
    return values


def respond(server, say=None, **fields):
    """Returns a response, having checked it and its stream's events, and that the two agree. The model writes `say`."""
    whole, events = _whole_and_events(server, RESPONSES, {"input": "Hello", **fields}, say)
    response = strictly(Response, whole)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == f"response.{response.status}"
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(strictly(ResponseStreamEvent, event))

    streamed = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == streamed["output"]
    assert items_of(strictly(Response, streamed)) == items_of(response)
    for item, (*_, text) in zip(streamed["output"], items_of(response), strict=True):
        assert "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) == text
    assert streamed["usage"]["total_tokens"] == response.usage.total_tokens
    assert streamed.get("warnings") == events[0]["response"].get("warnings") == whole.get("warnings")
    return response


def items_of(response):
    """Each output item, as its type or its tool's name, and its text."""
    return [
        (item.name, item.arguments) if item.type == "function_call" else (item.type, item.content[0].text)
        for item in response.output
    ]


def message(server, say=None, **fields):
    """As `respond`, for /v1/messages."""
    whole, events = _whole_and_events(server, MESSAGES, {**HELLO, "max_tokens": 300, **fields}, say)
    reply = strictly(anthropic.types.Message, whole)
    streamed = None
    json_buffers = {}
    for event in events:
        typed = strictly(anthropic.types.RawMessageStreamEvent, event)
        streamed = anthropic.lib.streaming._messages.accumulate_event(
            event=typed, current_snapshot=streamed, json_bufs=json_buffers
        )
    block_events = [(event["type"], event["index"]) for event in events if "index" in event]
    stages = ("content_block_start", "content_block_stop")
    assert [each for each in block_events if each[0] in stages] == [
        (stage, index) for index in range(len(reply.content)) for stage in stages
    ]
    assert [event["type"] for event in events[-2:]] == ["message_delta", "message_stop"]
    assert _comparable(streamed) == _comparable(reply)
    assert events[-2].get("warnings") == events[0]["message"].get("warnings") == whole.get("warnings")
    return reply


def blocks_of(reply):
    """Each content block, as its type and text, or its tool's name and input."""
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in reply.content
    ]


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def _comparable(reply):
    signatures = [block.signature for block in reply.content if block.type == "thinking"]
    usage = prompt_tokens(reply), reply.usage.output_tokens, reply.usage.output_tokens_details.thinking_tokens
    return blocks_of(reply), signatures, reply.stop_reason, reply.stop_sequence, usage


def _whole_and_events(server, path, body, say):
    body = {"model": "tiny", "seed": 1, **body}
    if say is not None:
        body["cache_salt"] = f"say:{say}"
    status, whole = server.call(path, body)
    assert status == 200, whole
    return json.loads(whole), events_of(server.call(path, body | {"stream": True})[1])


def anthropic_refusal(server, path, body):
    """Sends a request that should fail, and returns the status and the error's message."""
    status, text = server.call(path, body)
    return status, strictly(anthropic.types.ErrorResponse, json.loads(text)).error.message
