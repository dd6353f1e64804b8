"""`surefoot bench --url`, against the real server and against a stub."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from surefoot.bench.online.client import TimedResponse
from surefoot.bench.online.grading import grade
from surefoot.bench.online.load import LoadLevel
from surefoot.bench.online.summary import LatencyLimits, summarise
from surefoot.engine.cli.main import main
from surefoot.workloads import Row
from tests.helpers import tiny

PET = '{"name": "Rex", "age": 4}'


def bench(tmp_path, url, rows, *flags):
    """Runs the command, and returns its exit status and the `loads` of its JSON."""
    workload = tmp_path / "rows.jsonl"
    output = tmp_path / "out.json"
    workload.write_text("\n".join(map(json.dumps, rows)))
    status = main(["bench", "--url", url, "--workload", str(workload), "--output", str(output), *flags])
    return status, json.loads(output.read_text())["loads"] if output.exists() else None


def event_stream(text, finish_reason="stop", usage=True):
    chunks = [
        {"choices": [{"delta": {"content": text}}]},
        {"choices": [{"delta": {}, "finish_reason": finish_reason}]},
    ]
    if usage:
        chunks.append({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}})
    return "".join(f": a comment\r\ndata:{json.dumps(chunk)}\r\n\r\n" for chunk in chunks)


class StubHandler(BaseHTTPRequestHandler):
    """Sends the prompt back as the response's body.

    The prompt "busy" gets a 429. The warm-up gets a proper stream, and so does "wait", once the server's barrier opens.
    """

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(SimpleNamespace(authorization=self.headers["Authorization"], body=body))
        prompt = body["messages"][0]["content"]
        if prompt == "wait":
            self.server.barrier.wait(60)
        self.send_response(429 if prompt == "busy" else 200)
        self.end_headers()
        self.wfile.write((event_stream("Hi") if prompt in ("Say hello.", "wait") else prompt).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stub():
    with ThreadingHTTPServer(("127.0.0.1", 0), StubHandler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_figures_follow_from_the_timings():
    row = Row("a", "pets", [], tiny.PET, expected=json.loads(PET))
    # Response n takes n / 10 seconds to its first token, and as long for each of its 10 later tokens.
    responses = [TimedResponse(1, 1 + n / 10, 1 + n / 10 + n, PET, "stop", 7, 0, 11) for n in range(1, 101)]
    responses[0].text = '{"name": 1}'  # invalid
    responses[1].text = PET.replace("4", "5")  # valid but wrong
    succeeded = [(row, response) for response in responses]
    failed = (row, TimedResponse(1, error="down"))

    result = summarise(LoadLevel(4), [*succeeded, failed], 50, LatencyLimits(2.05, 1.05))
    assert result.requests_per_second == 2
    assert result.tokens_per_second == 22
    assert result.failed == 1
    assert result.decode_tokens_per_second == pytest.approx(1000 / 5050)
    for latency in (result.seconds_to_first_token, result.seconds_per_token):
        assert vars(latency) == pytest.approx({"median": 5.05, "p90": 9, "p99": 9.9, "mean": 5.05})
    assert result.goodput == pytest.approx(9 / 50)
    assert result.valid_share == pytest.approx(99 / 101)
    assert result.right_share == pytest.approx(98 / 101)
    assert summarise(LoadLevel(4), succeeded, 50, LatencyLimits(first_token_seconds=2.05)).goodput == 19 / 50


@pytest.mark.parametrize(
    ("schema", "text", "valid", "right"),
    [
        ({}, '{"a": 1}', True, True),
        ({}, '{"a": 1, "b": 3}', True, False),
        ({}, "[]", True, False),
        ({}, '{"a": NaN}', False, False),
        ({"required": ["b"]}, '{"a": 1}', False, False),
        ({"$ref": "other.json"}, "{}", None, None),
        (None, "Hello", None, None),
    ],
)
def test_grading(schema, text, valid, right):
    assert grade(Row("a", "calls", [], schema, accepted={"a": [1], "b": ["", 2]}), text) == (valid, right)


@pytest.mark.slow
def test_measuring_surefoots_own_server(server, tmp_path, capsys):
    rows = [{"prompt": "A cat", "schema": tiny.SMALL_PET}, "Hello", "x" * 9000]
    flags = ["--concurrency", "2", "--request-rate", "50", "--cache-salt", "own", "--token-limit", "60"]
    status, loads = bench(tmp_path, server.url, rows, *flags, "--max-tokens", "90", "--top-k", "1")
    hello_tokens = server.chat(temperature=0, max_tokens=90).usage.completion_tokens
    assert status == 0
    assert [(load["concurrency"], load["request_rate"]) for load in loads] == [(2, None), (None, 50)]
    for load in loads:
        pet, hello, too_long = load["requests"]
        assert pet["valid"] is True
        assert hello["output_tokens"] == hello_tokens
        assert hello["cached_tokens"] == 0
        assert "max_model_len" in too_long["error"]
        assert load["failed"] == 1
        assert load["goodput"] == load["requests_per_second"]
    assert "2 at once: 1 failed: 400" in capsys.readouterr().out


@pytest.mark.parametrize("load_flags", [["--concurrency", "6"], ["--request-rate", "100"]])
def test_requests_do_not_wait_for_each_other(stub, tmp_path, load_flags):
    stub.barrier = threading.Barrier(6)
    flags = ["--api-key", "k", "--seed", "1", "--temperature", "1", "--repeats", "2"]
    status, [load] = bench(tmp_path, stub.url, ["wait"] * 3, "m", *load_flags, *flags)
    assert status == 0
    assert load["failed"] == 0
    assert len(load["requests"]) == 6
    sent = {(request.authorization, request.body["model"], request.body["temperature"]) for request in stub.requests}
    assert sent == {("Bearer k", "m", 1)}
    _warm_up, *timed = stub.requests
    assert len({request.body["seed"] for request in timed}) == 6


def test_server_errors_are_named_and_cannot_drive_the_terminal(stub, tmp_path, capsys):
    errors_by_prompt = {
        "busy": "429: busy",
        event_stream("a", finish_reason=None): "ended before",
        event_stream("a", usage=False): "no count of tokens",
        'data: {"error": "\\u001b[2J"}': "2J",
        "data: [1]": "not in OpenAI's form",
    }
    status, [load] = bench(tmp_path, stub.url, list(errors_by_prompt), "m")
    assert status == 1
    for error, request in zip(errors_by_prompt.values(), load["requests"], strict=True):
        assert error in request["error"]
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "MODEL is required"),
        (["m", "--request-rate", "1"], "add --url"),
        (["--url", "file:rows.jsonl"], "base URL"),
        (["--url", "URL"], "cannot list the models"),
        (["--url", "URL", "--request-rate", "nan"], "above 0"),
        (["--url", "URL", "--dtype", "float32"], "dtype is set where the server starts"),
        (["--url", "URL", "--speculative-config", "off"], "speculative_config is set where"),
        (["--url", "URL", "--plot", "a.png"], "plot does not work"),
        (["--url", "URL", "--api-key", "a\nb"], "API key"),
    ],
)
def test_bad_flags_are_refused(stub, capsys, flags, message):
    assert main(["bench", *(stub.url if flag == "URL" else flag for flag in flags)]) == 2
    assert message in capsys.readouterr().err
