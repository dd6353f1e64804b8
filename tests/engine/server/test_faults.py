"""A real server process under load, with bad clients and with faults."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import anthropic
import openai
import pytest

from surefoot.bench import soak
from surefoot.bench.common.http_client import parse_stream
from surefoot.engine.cli.main import main
from tests.helpers import tiny
from tests.helpers.dialects import anthropic_client, anthropic_refusal
from tests.helpers.serving import CHAT, COMPLETIONS, ENDLESS, HELLO, MESSAGES, RESPONSES, Server, schema_format

SECRET = {"messages": tiny.user("A private matter")}
PAGE = "https://app.example"
SHORT = {**HELLO, "max_tokens": 2}


@pytest.fixture(scope="module")
def limited_server(long_target, tmp_path_factory):
    """A server with an API key, tight limits, default options, and a site that may call it."""
    config = tmp_path_factory.mktemp("config") / "serve.yaml"
    config.write_text(
        "max_num_seqs: 2\nmax_queued_requests: 1\nmax_body_bytes: 9000\nmax_tokens: 3\nignore_eos: true\n"
    )
    flags = ["--config", str(config), "--client-timeout-seconds", "2", "--max-compile-seconds", "2"]
    flags += ["--structured-outputs", '{"show_schema": true}', "--allowed-origins", PAGE]
    with Server(long_target, *flags, key="sesame") as server:
        yield server
        assert "Traceback" not in server.log
        assert "sesame" not in server.log


def open_stream(stack, server, body):
    """Starts a stream, which stays open until `stack` closes."""
    response = stack.enter_context(server.sending(CHAT, body | {"stream": True})).getresponse()
    assert response.status == 200
    return stack.enter_context(response)


@pytest.mark.slow
def test_the_key_guards_all_but_health_and_the_playground(limited_server, monkeypatch):
    assert limited_server.chat().usage.completion_tokens == 3  # the config file's default
    assert limited_server.chat(max_tokens=5).usage.completion_tokens == 5
    with pytest.raises(openai.AuthenticationError):
        limited_server.client.with_options(api_key="sesam").models.list()
    for wrong in ("", "sesame", "Bearer ", "Basic sesame", "Bearer s\xe9same"):
        monkeypatch.setitem(limited_server.headers, "Authorization", wrong)
        paths = ["/metrics", "/v1/models", "/openapi.json", "/health/../metrics", "/nowhere"]
        assert {limited_server.refusal(path, None)[0] for path in paths} == {401}
        assert {limited_server.refusal(path, SHORT)[0] for path in (CHAT, COMPLETIONS, "/tokenize", "/detokenize")} == {
            401
        }
        public = ("/health", "/", "/playground.js", "/playground.css", "/api.js", "/dom.js", "/fields.js")
        assert {limited_server.call(path)[0] for path in public} == {200}


def test_the_key_may_come_as_anthropics_client_sends_it(limited_server, monkeypatch):
    client = anthropic_client(limited_server)
    assert client.messages.create(model="tiny", **SHORT).usage.output_tokens == 2
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="sesam").messages.create(model="tiny", **SHORT)
    assert anthropic_refusal(limited_server, MESSAGES, {"messages": tiny.user("x" * 9000)})[0] == 413
    monkeypatch.delitem(limited_server.headers, "Authorization")
    assert anthropic_refusal(limited_server, MESSAGES, SHORT)[0] == 401
    assert limited_server.refusal(RESPONSES, {"input": "Hello"})[0] == 401


def test_an_allowed_site_needs_no_key_for_a_preflight_and_can_read_errors(limited_server):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key, content-type"}
    for method, origin, status in [("OPTIONS", PAGE, 200), ("POST", PAGE, 401), ("OPTIONS", "https://b.example", 400)]:
        with closing(HTTPConnection("127.0.0.1", limited_server.port, timeout=60)) as connection:
            connection.request(method, MESSAGES, headers={"Origin": origin, **asks})
            response = connection.getresponse()
        assert response.status == status
        assert response.getheader("Access-Control-Allow-Origin") == (PAGE if origin == PAGE else None)


def test_the_servers_default_options_reach_the_constraints_that_they_apply_to(limited_server, tokenizer):
    def shows_schema(**fields):
        reply = limited_server.chat(extra={"return_token_ids": True, **fields})
        return "Schema of the reply" in tokenizer.decode(reply.prompt_token_ids)

    assert shows_schema(response_format=schema_format(tiny.PET))
    assert not shows_schema(response_format=schema_format(tiny.PET), structured_outputs={"show_schema": False})
    assert not shows_schema(guided_regex="a+")
    assert not shows_schema()


def test_a_body_that_is_too_large_or_too_slow_is_refused(limited_server):
    assert limited_server.refusal(CHAT, {"messages": tiny.user("x" * 9000)})[0] == 413
    headers = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
    chunked = b"Transfer-Encoding: chunked\r\n\r\n" + (b"1000\r\n" + b" " * 4096 + b"\r\n") * 3
    for rest, status in [
        (b"Content-Length: 99999999\r\n\r\n", 413),
        (chunked, 413),
        (b"Content-Length: 9\r\n\r\n{", 408),
    ]:
        with socket.create_connection(("127.0.0.1", limited_server.port), timeout=60) as client:
            client.sendall(headers + rest)
            assert client.recv(12) == b"HTTP/1.1 %d" % status


def test_a_full_queue_answers_429_and_clients_that_leave_free_it(limited_server):
    before = limited_server.metrics()
    endless = ENDLESS | {"max_tokens": 8000}
    with ExitStack() as stack:
        open_stream(stack, limited_server, endless)
        for _ in range(2):
            stack.enter_context(limited_server.sending(CHAT, endless))
        limited_server.wait_until(num_requests_running=2, num_requests_waiting=1)
        assert limited_server.metrics()["kv_cache_usage_perc"] > 0
        with pytest.raises(openai.RateLimitError) as refusal:
            limited_server.chat()
        assert refusal.value.response.headers["Retry-After"] == "1"
    limited_server.wait_until_empty()
    after = limited_server.metrics()
    assert [after[name] - before[name] for name in ("request_success_total/abort", "request_rejected_total")] == [3, 1]
    assert limited_server.chat().choices


def test_a_client_that_never_reads_holds_up_nobody_and_is_dropped(limited_server):
    before = limited_server.metrics()["request_success_total/abort"]
    body = json.dumps(ENDLESS | {"max_tokens": 8000, "stream": True, "logprobs": True, "top_logprobs": 20})
    headers = "".join(f"{name}: {value}\r\n" for name, value in limited_server.headers.items())
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        client.connect(("127.0.0.1", limited_server.port))
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: x\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        limited_server.wait_until(num_requests_running=1)
        assert limited_server.chat().choices
        limited_server.wait_until(**{"request_success_total/abort": before + 1})
    limited_server.wait_until_empty()


def test_a_failure_ends_only_its_own_request(server):
    neighbour = HELLO | {"max_tokens": 60, "ignore_eos": True, "seed": 1}
    failing = SECRET | {"cache_salt": "nan"}
    with ExitStack() as stack:
        stream = open_stream(stack, server, neighbour | {"cache_salt": "slow"})
        assert server.refusal(CHAT, failing | {"ignore_eos": True, "n": 2})[0] == 422
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.client.chat.completions.create(model="tiny", **SECRET, stream=True, extra_body=failing))
        text = "".join(
            chunk["choices"][0]["delta"].get("content", "") for chunk in parse_stream(stream.read().decode())
        )
    assert text == json.loads(server.call(CHAT, neighbour)[1])["choices"][0]["message"]["content"]
    server.wait_until_empty()
    assert "private" not in server.log


def test_a_schema_that_compiles_too_slowly_is_refused_while_others_are_served(limited_server):
    with limited_server.sending(CHAT, SHORT | {"structured_outputs": tiny.endless(), "stream": True}) as connection:
        assert limited_server.call(CHAT, SHORT)[0] == 200
        response = connection.getresponse()
        assert response.status == 400
        assert "did not compile within 2 s" in response.read().decode()


@pytest.mark.slow
def test_when_the_engine_dies_open_requests_get_an_error_and_health_fails(long_target):
    with Server(long_target) as server, ExitStack() as stack:
        stream = open_stream(stack, server, ENDLESS)
        assert server.call("/health")[0] == 200
        for body in (SECRET | {"cache_salt": "die", "ignore_eos": True}, SHORT):
            assert server.refusal(CHAT, body) == (503, "the engine died (RuntimeError); restart it")
        assert parse_stream(stream.read().decode())[-1]["error"]["code"] == "engine_stopped"
        assert server.call("/health")[0] == 503
    assert "the engine died of RuntimeError" in server.log
    assert "private" not in server.log


@pytest.mark.slow
def test_sigterm_lets_open_requests_finish_until_a_second_one(long_target):
    with Server(long_target, "--drain-seconds", "600") as server, ExitStack() as stack:
        endless = open_stream(stack, server, ENDLESS | {"max_tokens": 8000})
        short = open_stream(stack, server, ENDLESS | {"max_tokens": 30})
        server.process.send_signal(signal.SIGTERM)
        assert parse_stream(short.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
        with pytest.raises(ConnectionRefusedError):
            server.call("/health")
        server.process.send_signal(signal.SIGTERM)
        assert "shutting down" in parse_stream(endless.read().decode())[-1]["error"]["message"]
        assert server.wait(60) == 0
    assert "Traceback" not in server.log


def test_a_startup_error_is_one_line(long_target, server, capsys):
    for flags, named in [
        (["--port", str(server.port)], "cannot listen on '127.0.0.1'"),
        (["--port", "0", "--api-key", ""], "api_key"),
        (["--port", "0", "--regex", "(a"], "regex"),
    ]:
        assert main(["serve", long_target, *flags]) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert named in line


@pytest.mark.slow
def test_a_short_soak(long_target, capsys):
    drafting = json.dumps(tiny.drafting(long_target, 2, combine=True))
    status = soak.main([long_target, "--requests", "160", "--speculative-config", drafting])
    assert status == 0, capsys.readouterr().out


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(limited_server, tmp_path):
    spec = json.loads(limited_server.call("/openapi.json")[1])
    for schema in spec["components"]["schemas"].values():
        schema.get("properties", {}).pop("model", None)  # or many requests would end at "not served here"
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        "spec.json",
        "--url",
        limited_server.url,
        "--seed",
        "1",
    ]
    command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "40"]
    before = limited_server.metrics()["generation_tokens_total"]
    run = subprocess.run([*command, "--header", "Authorization: Bearer sesame"], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()
    assert limited_server.metrics()["generation_tokens_total"] > before
