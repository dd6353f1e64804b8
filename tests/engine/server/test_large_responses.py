"""A large response takes little memory, is written in blocks, and has a limit."""

import asyncio
import json
import tracemalloc

import pytest

from surefoot import LLM, OptionError, SamplingParams
from surefoot.bench.common.http_client import parse_stream
from surefoot.engine.core.output_stream import Delta
from surefoot.engine.server import pacing
from surefoot.engine.server.protocol import ChatRequest, CompletionRequest
from surefoot.engine.server.service import Service
from tests.helpers import internals, tiny
from tests.helpers.serving import CHAT, COMPLETIONS, HELLO

PROMPT = [3 + index * 7 % 250 for index in range(200)]


@pytest.fixture(scope="module")
def llm(long_target):
    return LLM(long_target, speculative_config="off")


def response_pieces(llm, limit=10**9, **fields):
    """Runs a request to its end as the server does, and returns the pieces of its response, still unwritten."""
    engine = internals.engine(llm)
    service = Service(engine, "tiny", {}, limit)
    if "messages" in fields:
        prepared = service.prepare_chat(ChatRequest(**fields))
    else:
        prepared = service.prepare_completion(CompletionRequest(**fields))
    seqs = [seq for request in prepared.requests for seq in engine.enqueue(request)]
    while engine.is_busy:
        engine.step()
    deltas = [
        Delta(index, slice(len(seq.output.token_ids)), seq.output.text, "", True) for index, seq in enumerate(seqs)
    ]
    return prepared.writer.write_whole(deltas)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": PROMPT, "n": 64, "prompt_logprobs": 20, "max_tokens": 1},
        {"prompt": PROMPT, "n": 64, "prompt_logprobs": 20, "max_tokens": 1, "temperature": 0},
        {"prompt": PROMPT, "n": 64, "logprobs": 20, "echo": True, "max_tokens": 1},
        {**HELLO, "n": 16, "logprobs": True, "top_logprobs": 20, "max_tokens": 100, "ignore_eos": True},
    ],
    ids=["prompt", "greedy", "echo", "replies"],
)
def test_memory_stays_below_the_size_of_the_response(llm, fields):
    response_pieces(llm, **fields | {"n": 1, "max_tokens": 1})  # whatever is loaded on first use
    tracemalloc.start()
    try:
        size = sum(map(len, response_pieces(llm, **fields)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size


def test_other_tasks_run_between_the_blocks_of_a_response(llm):
    pieces = response_pieces(llm, prompt=PROMPT, n=4, prompt_logprobs=20, max_tokens=1)
    made = []

    def counted():
        for piece in pieces:
            made.append(piece)
            yield piece

    async def write():
        return b"".join([block async for block in pacing.Pacer(lambda: True).blocks(counted())])

    async def run():
        writing = asyncio.ensure_future(write())
        made_in_each_turn = []
        while not writing.done():
            await asyncio.sleep(0)
            made_in_each_turn.append(sum(map(len, made)))
            made.clear()
        return writing.result(), made_in_each_turn

    body, made_in_each_turn = asyncio.run(run())
    assert len(json.loads(body)["choices"]) == 4
    assert max(made_in_each_turn) < 3 * pacing.BLOCK_CHARS < len(body) / 4


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"prompt": PROMPT, "n": 3, "prompt_logprobs": 4, "max_tokens": 2}, 3 * 200 * 5),
        ({"prompt": [PROMPT, [5]], "logprobs": 1, "echo": True, "max_tokens": 2}, (201 + 2 * 2) * 2),
        ({**HELLO, "n": 2, "logprobs": True, "top_logprobs": 4, "max_tokens": 7}, 2 * 7 * 5),
    ],
)
def test_the_limit_is_on_replies_times_tokens_times_logprobs(llm, fields, count):
    assert "warnings" not in json.loads("".join(response_pieces(llm, count, **fields)))
    with pytest.raises(OptionError, match=rf"{count} logprobs .* max_response_logprobs \({count - 1}\)"):
        response_pieces(llm, count - 1, **fields)


def test_replies_with_no_max_tokens_get_the_length_that_fits_and_a_warning(llm):
    fields = {**HELLO, "n": 2, "logprobs": True, "top_logprobs": 4, "ignore_eos": True}
    response = json.loads("".join(response_pieces(llm, 75, **fields)))
    assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in response["choices"]] == [
        (7, "length")
    ] * 2
    assert "7 tokens by max_response_logprobs" in response["warnings"][0]
    with pytest.raises(OptionError, match="max_response_logprobs"):
        response_pieces(llm, 75, min_tokens=8, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_of_many_blocks_has_the_librarys_logprobs(server, llm, stream):
    body = {"prompt": PROMPT, "n": 3, "prompt_logprobs": 20, "max_tokens": 1, "stream": stream}
    status, text = server.call(COMPLETIONS, body)
    assert status == 200
    assert len(text) > 4 * pacing.BLOCK_CHARS
    choices = [
        choice for chunk in (parse_stream(text) if stream else [json.loads(text)]) for choice in chunk["choices"]
    ]
    [result] = llm.generate(PROMPT, SamplingParams(prompt_logprobs=20, max_tokens=1))
    expected = [table and {str(token): vars(each) for token, each in table.items()} for table in result.prompt_logprobs]
    assert [choice["prompt_logprobs"] for choice in choices] == [expected] * 3


def test_the_server_has_a_limit_by_default(server):
    body = {"messages": tiny.user("Hi"), "n": 64, "logprobs": True, "top_logprobs": 20, "max_tokens": 8000}
    status, message = server.refusal(CHAT, body)
    assert status == 400
    assert "max_response_logprobs (4000000)" in message
