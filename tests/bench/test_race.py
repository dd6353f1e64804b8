"""The race's method, with servers that only say who they are."""

import sys
from types import SimpleNamespace

import pytest

from surefoot import GenerationError, OptionError
from surefoot.bench.online.client import Exchange
from surefoot.bench.race import results
from surefoot.bench.race.chart import save_chart
from surefoot.bench.race.runs import Heat, Outcome, run_event
from surefoot.bench.race.scenarios import EVENTS, Event, Measure
from surefoot.bench.race.servers import OURS, Rival, commands
from surefoot.workloads import Row

ROWS = [Row(str(index), "rows", [{"role": "user", "content": f"row {index}"}], None) for index in range(3)]
METER = SimpleNamespace(bytes_per_second=lambda: 1e9, operations_per_second=lambda: 1e9)
SERVER = """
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


def test_entrants_take_turns_at_the_same_rows_and_swap_places():
    entrants = {name: [sys.executable, "-c", SERVER, name] for name in "ab"}
    outcome = run_event(Event("135M", {"rows": 2}, [], []), entrants, {"rows": ROWS}, METER)
    exchanges = [exchange for heats in outcome.heats.values() for heat in heats for _, exchange in heat.done]
    in_order = [exchange.text for exchange in sorted(exchanges, key=lambda exchange: exchange.due)]
    assert in_order == ["a: row 0", "b: row 0", "b: row 1", "a: row 1"]


def test_a_server_that_does_not_start_is_quoted():
    with pytest.raises(GenerationError, match="no such model"):
        run_event(Event("135M", {}, [], []), {"a": [sys.executable, "-c", "exit('no such model')"]}, {}, METER)


def test_both_sides_get_8_bits_and_missing_weights_are_named(tmp_path):
    rival = Rival(tmp_path / "llama-server", tmp_path)
    with pytest.raises(OptionError, match=r"1\.7B-Q8_0\.gguf' is missing"):
        commands(EVENTS["int8"], rival, ["surefoot"], has_bf16=True)
    (tmp_path / "1.7B-Q8_0.gguf").touch()
    entrants = commands(EVENTS["int8"], rival, ["surefoot"], has_bf16=True)
    assert entrants.pop(OURS)[-2:] == ["--quantization", "int8"]
    assert [str(tmp_path / "1.7B-Q8_0.gguf") in command for command in entrants.values()] == [True, True]


@pytest.mark.parametrize(("has_bf16", "files"), [(True, ["1.7B-BF16.gguf", "1.7B.gguf"]), (False, ["1.7B.gguf"])])
def test_the_rival_tries_each_setting_in_each_16_bit_type(tmp_path, has_bf16, files):
    for name in files:
        (tmp_path / name).touch()
    entrants = commands(EVENTS["prefill"], Rival(tmp_path / "llama-server", tmp_path), ["surefoot"], has_bf16)
    tried = sorted(command[-3:] for name, command in entrants.items() if not name.startswith(OURS))
    assert tried == [[str(tmp_path / name), "--flash-attn", setting] for name in files for setting in ("off", "on")]


@pytest.mark.parametrize(("metric", "best", "ratio"), [("first token", "reader", 0.5), ("decode", "writer", 2)])
def test_the_rival_counts_at_its_best_for_each_measure(tmp_path, monkeypatch, metric, best, ratio):
    monkeypatch.setattr(results, "_bound", lambda *_: None)
    outcome, measure = Outcome(), Measure("a row", ["rows"], metric, 1.0)
    for name, first, last in ((OURS, 2, 3), ("reader", 1, 9), ("writer", 5, 7)):
        outcome.heats[name].append(Heat("rows", [(ROWS[0], Exchange(0, first, last, output_tokens=11))], last))
    row = results.standing(EVENTS["plain"], measure, outcome)
    assert (row.rival, row.times_as_fast(row.figures[OURS])) == (best, ratio)
    save_chart([row], "a machine", tmp_path / "race.png")
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")
