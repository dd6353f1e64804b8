"""`surefoot bench --url`, against the real server and against one that follows a script."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from surefoot.bench.online.client import Exchange
from surefoot.bench.online.load import Load
from surefoot.bench.online.results import Limits, grade, summarise
from surefoot.engine.cli.main import main
from surefoot.workloads import Row
from tests.helpers import tiny

PET = '{"name": "Rex", "age": 4}'


def bench(tmp_path, url, rows, *flags):
    workload, output = tmp_path / "rows.jsonl", tmp_path / "out.json"
    workload.write_text("\n".join(map(json.dumps, rows)))
    status = main(["bench", "--url", url, "--workload", str(workload), "--output", str(output), *flags])
    return status, json.loads(output.read_text())["loads"] if output.exists() else None


def events(text, finish="stop", usage=True):
    chunks = [{"choices": [{"delta": {"content": text}}]}, {"choices": [{"delta": {}, "finish_reason": finish}]}]
    chunks += [{"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}}] * usage
    return "".join(f": a comment\r\ndata:{json.dumps(chunk)}\r\n\r\n" for chunk in chunks)


class Scripted(BaseHTTPRequestHandler):
    """A prompt is the stream to send back. "wait" is answered once as many as the barrier wants are open."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((time.perf_counter(), self.headers["Authorization"], body))
        prompt = body["messages"][0]["content"]
        if prompt == "wait":
            self.server.barrier.wait(60)
        self.send_response(429 if prompt == "busy" else 200)
        self.end_headers()
        self.wfile.write((events("Hi") if prompt in ("Say hello.", "wait") else prompt).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_figures_are_what_the_times_come_to():
    row = Row("a", "pets", [], tiny.PET, expected=json.loads(PET))
    done = [(row, Exchange(1, 1 + n / 10, 1 + n / 10 + n, PET, "stop", 7, 0, 11)) for n in range(1, 101)]
    done[0][1].text, done[1][1].text = '{"name": 1}', PET.replace("4", "5")
    result = summarise(Load(4), [*done, (row, Exchange(1, error="down"))], 50, Limits(2.05, 1.05))
    assert (result.requests_per_second, result.tokens_per_second, result.failed) == (2, 22, 1)
    assert result.decode_tokens_per_second == pytest.approx(1000 / 5050)
    for times in (result.seconds_to_first_token, result.seconds_per_token):
        assert list(vars(times).values()) == pytest.approx([5.05, 9, 9.9, 5.05])
    assert (result.goodput, result.valid_share, result.right_share) == pytest.approx((9 / 50, 99 / 101, 98 / 101))
    assert summarise(Load(4), done, 50, Limits(first_token_seconds=2.05)).goodput == 19 / 50


@pytest.mark.parametrize(
    ("schema", "text", "verdict"),
    [
        ({}, '{"a": 1}', (True, True)),
        ({}, '{"a": 1, "b": 3}', (True, False)),
        ({}, "[]", (True, False)),
        ({}, '{"a": NaN}', (False, False)),
        ({"required": ["b"]}, '{"a": 1}', (False, False)),
        ({"$ref": "other.json"}, "{}", (None, None)),
        (None, "Hello", (None, None)),
    ],
)
def test_grading(schema, text, verdict):
    assert grade(Row("a", "calls", [], schema, accepted={"a": [1], "b": ["", 2]}), text) == verdict


def test_it_drives_surefoot(server, tmp_path, capsys):
    rows = [{"prompt": "A cat", "schema": tiny.SMALL_PET}, "Hello", "x" * 9000]
    flags = ["--concurrency", "2", "--request-rate", "50", "--cache-salt", "own", "--token-limit", "60"]
    status, loads = bench(tmp_path, server.url, rows, *flags, "--max-tokens", "90", "--top-k", "1")
    tokens = server.chat(temperature=0, max_tokens=90).usage.completion_tokens
    assert status == 0
    assert [(load["concurrency"], load["request_rate"]) for load in loads] == [(2, None), (None, 50)]
    for load in loads:
        pet, hello, long = load["requests"]
        assert (pet["valid"], hello["output_tokens"], hello["cached_tokens"], load["failed"]) == (True, tokens, 0, 1)
        assert "max_model_len" in long["error"]
        assert load["goodput"] == load["requests_per_second"]
    assert "2 at once: 1 failed: 400" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--concurrency", "6"], ["--request-rate", "100"]])
def test_requests_do_not_wait_for_each_other(scripted, tmp_path, flags):
    scripted.barrier = threading.Barrier(6)
    more = ["--api-key", "k", "--seed", "1", "--temperature", "1", "--repeats", "2"]
    status, [load] = bench(tmp_path, scripted.url, ["wait"] * 3, "m", *flags, *more)
    assert (status, load["failed"], len(load["requests"])) == (0, 0, 6)
    assert {(key, body["model"], body["temperature"]) for _, key, body in scripted.seen} == {("Bearer k", "m", 1)}
    assert len({body["seed"] for *_, body in scripted.seen[1:]}) == 6


def test_a_servers_faults_are_named_and_stay_text(scripted, tmp_path, capsys):
    rows = {
        "busy": "429: busy",
        events("a", finish=None): "ended before",
        events("a", usage=False): "no count of tokens",
        'data: {"error": "\\u001b[2J"}': "2J",
        "data: [1]": "not in OpenAI's form",
    }
    status, [load] = bench(tmp_path, scripted.url, rows, "m")
    assert status == 1
    assert all(cause in reply["error"] for cause, reply in zip(rows.values(), load["requests"], strict=True))
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "MODEL is required"),
        (["m", "--request-rate", "1"], "add --url"),
        (["--url", "file:///etc"], "base URL"),
        (["--url", "URL"], "cannot list the models"),
        (["--url", "URL", "--request-rate", "nan"], "above 0"),
        (["--url", "URL", "--dtype", "float32"], "dtype is set where the server starts"),
        (["--url", "URL", "--speculative-config", "off"], "speculative_config is set where"),
        (["--url", "URL", "--plot", "a.png"], "plot does not work"),
        (["--url", "URL", "--api-key", "a\nb"], "API key"),
    ],
)
def test_refusals(scripted, capsys, flags, named):
    assert main(["bench", *(scripted.url if flag == "URL" else flag for flag in flags)]) == 2
    assert named in capsys.readouterr().err
