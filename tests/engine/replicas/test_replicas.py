"""Two replicas on a real local Ray."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from threading import Barrier

import jsonschema
import openai
import psutil
import pytest

from surefoot import GenerationError
from surefoot.engine.cli.main import main
from surefoot.engine.replicas.affinity import Affinity, affinity_key
from tests import ON_GPU
from tests.helpers import tiny
from tests.helpers.dialects import (
    MESSAGES_TOOLS,
    RESPONSES_TOOLS,
    anthropic_client,
    anthropic_refusal,
    blocks_of,
    message,
    respond,
)
from tests.helpers.serving import CHAT, ENDLESS, HELLO, MESSAGES, RESPONSES, Server, schema_format

REPLICA_HEADER = "x-surefoot-replica"


def eventually(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def replica_of(server, text, schema=None):
    """Sends a chat, and returns the id of the replica that served it."""
    fields = {"response_format": schema_format(schema)} if schema else {}
    create = server.client.chat.completions.with_raw_response.create
    return create(model="tiny", messages=tiny.user(text), max_tokens=2, **fields).headers[REPLICA_HEADER]


def running_by_replica(server):
    """The number of running sequences, by replica."""
    try:
        metrics = server.metrics()
    except GenerationError as error:  # the scrape itself may go to a replica that has just been killed
        if "replica_lost" not in str(error):
            raise
        time.sleep(0.2)
        return running_by_replica(server)
    return {name.split("/")[1]: n for name, n in metrics.items() if name.startswith("num_requests_running/")}


def check_the_api(server, plain_server):
    fields = {"response_format": schema_format(tiny.SMALL_PET), "max_tokens": 120}
    [choice] = server.chat(**fields).choices  # streamed and whole
    jsonschema.validate(json.loads(choice.message.content), tiny.SMALL_PET)
    assert choice.message.content == plain_server.chat(**fields).choices[0].message.content
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.refusal(CHAT, {**HELLO, "response_format": schema_format({"type": 3})})[0] == 400
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert len({replica_of(server, f"question {i}", tiny.PET) for i in range(12)}) == 1
    assert {replica_of(server, f"question {i}") for i in range(32)} == running_by_replica(server).keys()


def check_the_other_apis(server):
    response = respond(server, tools=RESPONSES_TOOLS, tool_choice={"type": "function", "name": "now"})
    assert ([item.name for item in response.output], response.store) == (["now"], False)
    status, text = server.refusal(RESPONSES, {"input": "More", "previous_response_id": response.id})
    assert (status, "--replicas" in text) == (400, True)
    reply = message(server, tools=MESSAGES_TOOLS, tool_choice={"type": "tool", "name": "now"})
    assert blocks_of(reply) == [("now", {})]
    assert anthropic_client(server).messages.count_tokens(model="tiny", **HELLO).input_tokens > 0
    assert anthropic_refusal(server, MESSAGES, {})[0] == 400


def check_the_queue_limit(server):
    """Each replica takes three requests, and two more may wait."""
    with ThreadPoolExecutor(5) as pool:  # a burst that is larger than the queue, but fits
        assert set(pool.map(lambda _: server.call("/v1/models")[0], range(60))) == {200}
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(server.sending(CHAT, {**ENDLESS, "stream": True})).getresponse()
        for _ in range(3):
            stack.enter_context(server.sending(CHAT, ENDLESS))
        eventually(lambda: list(running_by_replica(server).values()) == [3, 3])
        assert server.refusal(CHAT, HELLO)[0] == 429
        assert anthropic_refusal(server, MESSAGES, HELLO)[0] == 429
    eventually(lambda: list(running_by_replica(server).values()) == [0, 0])


def check_that_a_death_loses_only_that_replicas_requests(server, victim):
    text_by_replica = {replica_of(server, f"question {i}"): f"question {i}" for i in range(32)}
    replicas_before = set(text_by_replica)
    has_begun = Barrier(5)
    failures = []  # the replica of each stream that has failed

    def read(text):
        """Returns a stream's replica and how it ended. It is read until it fails, or the other replica's have."""
        fields = {"messages": tiny.user(text), "stream": True, "extra_body": {"ignore_eos": True}}
        with server.client.chat.completions.create(model="tiny", **fields) as stream:
            name = stream.response.headers[REPLICA_HEADER]
            has_begun.wait(60)
            try:
                for _ in stream:
                    if len(failures) == 2:
                        return name, "goes on"
            except openai.APIError as error:
                failures.append(name)
                return name, error.code
        return name, "ended"

    with ThreadPoolExecutor(4) as pool:
        streams = pool.map(read, [*text_by_replica.values()] * 2)
        has_begun.wait(60)
        victim.kill()
        endings = set(streams)
    [survivor] = replicas_before - set(failures)
    assert endings == {(failures[0], "replica_lost"), (survivor, "goes on")}
    assert failures[0] not in {replica_of(server, text) for text in text_by_replica.values()}
    assert server.call("/health")[0] == 200
    eventually(
        lambda: running_by_replica(server).keys() - replicas_before and failures[0] not in running_by_replica(server)
    )
    eventually(
        lambda: list(running_by_replica(server).values()) == [0, 0]
    )  # so the survivor has seen its clients hang up
    [newcomer] = running_by_replica(server).keys() - replicas_before
    eventually(lambda: replica_of(server, str(time.time())) == newcomer)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="needs a GPU for each replica")
def test_two_replicas(tmp_path, tokenizer, long_target, server):
    """One test, as Ray is slow to start. The model is `long_target`, with a context too long for a reply to fill."""
    model = tiny.save(tmp_path, tiny.random_model(len(tokenizer), max_position_embeddings=1 << 17), tokenizer)
    flags = ["--replicas", "2", "--speculative-config", json.dumps(tiny.drafting(long_target, 3))]
    with Server(model, *flags, "--max-num-seqs", "3", "--max-queued-requests", "2", key="secret") as replicated:
        check_the_api(replicated, server)
        check_the_other_apis(replicated)
        check_the_queue_limit(replicated)
        children = psutil.Process(replicated.process.pid).children(recursive=True)
        sockets = [each for process in children for each in process.net_connections()]
        hosts = {ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end}
        assert {str(getattr(host, "ipv4_mapped", None) or host) for host in hosts} <= {"127.0.0.1", "::1"}
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in children)

        victim = next(process for process in children if "ServeReplica" in process.cmdline()[0])
        check_that_a_death_loses_only_that_replicas_requests(replicated, victim)
        children = psutil.Process(replicated.process.pid).children(recursive=True)
        replicated.process.terminate()
        assert replicated.wait(60) == 0
    eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in children))


def test_a_schema_in_heavy_use_is_spread_over_the_replicas():
    affinity = Affinity()
    body = json.dumps({**HELLO, "response_format": schema_format(tiny.PET)}).encode()
    with contextlib.ExitStack() as stack:
        session_ids = [stack.enter_context(affinity.session(body)) for _ in range(6)]
    assert session_ids == [session_ids[0]] * 4 + [""] * 2
    with affinity.session(body) as session_id:
        assert session_id == session_ids[0] != ""


PET_FORMAT = {"format": {"type": "json_schema", "schema": tiny.PET}}


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ({"input": "a", "text": PET_FORMAT}, {"input": "b", "text": PET_FORMAT}, True),
        ({**HELLO, "output_config": PET_FORMAT}, {"messages": tiny.user("b"), "output_config": PET_FORMAT}, True),
        ({"input": "a"}, {"input": tiny.user("a") + tiny.user("b")}, True),
        ({"instructions": "s", "input": "a"}, {"instructions": "s", "input": "b"}, True),
        ({"system": [{"type": "text", "text": "s"}], **HELLO}, {"system": "t", **HELLO}, False),
        (
            {"input": "a", "text": {"format": {"type": "text"}}},
            {"input": "b", "text": {"format": {"type": "text"}}},
            False,
        ),
    ],
)
def test_requests_of_the_other_apis_are_routed_by_constraint_or_prompt(first, second, is_shared):
    keys = [affinity_key(json.dumps(body).encode()) for body in (first, second)]
    assert all(keys)
    assert (keys[0] == keys[1]) == is_shared


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"messages": 3}', b'{"messages": {"a": 1}}', b"[" * 100_000])
def test_a_broken_body_goes_to_any_replica(body):
    with Affinity().session(body) as session_id:
        assert session_id == ""


def test_a_cluster_needs_replicas(target, capsys):
    assert main(["serve", target, "--ray-address", "auto"]) == 2
    assert "give --replicas too" in capsys.readouterr().err
