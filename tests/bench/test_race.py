"""The race's method, with stub servers that only echo their name and the prompt."""

import sys
from types import SimpleNamespace

import pytest

from surefoot import GenerationError, OptionError
from surefoot.bench.online.client import TimedResponse
from surefoot.bench.race import results
from surefoot.bench.race.chart import save_chart
from surefoot.bench.race.runs import ScenarioTimings, ServerRun, run_scenario
from surefoot.bench.race.scenarios import SCENARIOS, Comparison, Scenario
from surefoot.bench.race.servers import SUREFOOT, LlamaCpp, server_commands
from surefoot.workloads import Row

ROWS = [Row(str(index), "rows", [{"role": "user", "content": f"row {index}"}], None) for index in range(3)]
PROBE = SimpleNamespace(bytes_per_second=lambda: 1e9, operations_per_second=lambda: 1e9)
STUB_SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer('{"data": [{"id": "any"}]}')

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        choice = {"delta": {"content": f"{sys.argv[1]}: {prompt}"}, "finish_reason": "stop"}
        self.answer("data:" + json.dumps({"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}))

HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def test_servers_take_turns_at_the_same_rows_and_swap_places():
    commands = {name: [sys.executable, "-c", STUB_SERVER, name] for name in "ab"}
    timings = run_scenario(Scenario("135M", {"rows": 2}, [], []), commands, {"rows": ROWS}, PROBE)
    responses = [response for runs in timings.runs.values() for run in runs for _, response in run.responses]
    responses.sort(key=lambda response: response.start_time)
    assert [response.text for response in responses] == ["a: row 0", "b: row 0", "b: row 1", "a: row 1"]


def test_a_server_that_does_not_start_has_its_log_quoted():
    commands = {"a": [sys.executable, "-c", "exit('no such model')"]}
    with pytest.raises(GenerationError, match="no such model"):
        run_scenario(Scenario("135M", {}, [], []), commands, {}, PROBE)


def test_both_sides_get_8_bits_and_missing_weights_are_named(tmp_path):
    llama_cpp = LlamaCpp(tmp_path / "llama-server", tmp_path)
    with pytest.raises(OptionError, match=r"1\.7B-Q8_0\.gguf' is missing"):
        server_commands(SCENARIOS["int8"], llama_cpp, ["surefoot"], has_bf16=True)
    (tmp_path / "1.7B-Q8_0.gguf").touch()
    commands = server_commands(SCENARIOS["int8"], llama_cpp, ["surefoot"], has_bf16=True)
    assert commands.pop(SUREFOOT)[-2:] == ["--quantization", "int8"]
    assert [str(tmp_path / "1.7B-Q8_0.gguf") in command for command in commands.values()] == [True, True]


@pytest.mark.parametrize(("has_bf16", "files"), [(True, ["1.7B-BF16.gguf", "1.7B.gguf"]), (False, ["1.7B.gguf"])])
def test_llama_cpp_tries_each_setting_in_each_16_bit_type(tmp_path, has_bf16, files):
    for name in files:
        (tmp_path / name).touch()
    llama_cpp = LlamaCpp(tmp_path / "llama-server", tmp_path)
    commands = server_commands(SCENARIOS["prefill"], llama_cpp, ["surefoot"], has_bf16)
    tried = sorted(command[-3:] for name, command in commands.items() if not name.startswith(SUREFOOT))
    assert tried == [[str(tmp_path / name), "--flash-attn", setting] for name in files for setting in ("off", "on")]


@pytest.mark.parametrize(
    ("metric", "best", "speedup"), [("time to first token", "fast prefill", 0.5), ("decode", "fast decode", 2)]
)
def test_llama_cpp_counts_at_its_best_for_each_metric(tmp_path, monkeypatch, metric, best, speedup):
    monkeypatch.setattr(results, "_hardware_bound", lambda *_: None)
    timings = ScenarioTimings()
    for server, first_token_time, last_token_time in ((SUREFOOT, 2, 3), ("fast prefill", 1, 9), ("fast decode", 5, 7)):
        response = TimedResponse(0, first_token_time, last_token_time, output_tokens=11)
        timings.runs[server].append(ServerRun("rows", [(ROWS[0], response)], seconds=last_token_time))
    result = results.compare(SCENARIOS["plain"], Comparison(["rows"], metric), timings)
    assert result.label == ("1.7B, no speculation", "`rows`", metric)
    assert result.best_llama_cpp == best
    assert result.speedup(SUREFOOT) == speedup
    save_chart([result], "a machine", tmp_path / "race.png")
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")
