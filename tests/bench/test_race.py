"""The race's method, with stub servers that only echo their name and the prompt."""

import json
import math
import sys
from types import SimpleNamespace

import pytest

from surefoot import GenerationError, OptionError
from surefoot.bench.common.model_size import ModelSize
from surefoot.bench.online.client import TimedResponse
from surefoot.bench.race import chart, results
from surefoot.bench.race.chart import save_chart
from surefoot.bench.race.runs import ScenarioTimings, ServerRun, run_scenarios
from surefoot.bench.race.saved import load_results, save_results
from surefoot.bench.race.scenarios import QUANTIZED_SCENARIOS, SCENARIOS, Comparison, Scenario, plan_race
from surefoot.bench.race.servers import SUREFOOT, SUREFOOT_BF16, SUREFOOT_NO_DRAFT_MODEL, LlamaCpp, server_commands
from surefoot.bench.race.table import table_header, table_row
from surefoot.workloads import Row

ROWS = [Row(str(index), "rows", [{"role": "user", "content": f"row {index}"}], None) for index in range(3)]
PROBE = SimpleNamespace(bytes_per_second=lambda: 1e9, operations_per_second=lambda integers: 4e9 if integers else 1e9)
SIZE = ModelSize(
    num_weights=1000,
    num_lm_head_weights=200,
    weight_bytes=700,
    bytes_read_per_token=500,
    kv_bytes_per_token=8,
    query_dims=4,
)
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
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][0]["content"]
        choice = {"delta": {"content": f"{sys.argv[1]}: {prompt}"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": body["max_tokens"]}
        self.answer("data:" + json.dumps({"choices": [choice], "usage": usage}))

HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def test_servers_take_turns_at_the_same_rows_and_swap_places():
    commands = {name: [sys.executable, "-c", STUB_SERVER, name] for name in "ab"}
    [timings] = run_scenarios([Scenario("135M", {"rows": 2}, [], [])], [commands], {"rows": ROWS}, PROBE)
    responses = [response for runs in timings.runs.values() for run in runs for _, response in run.responses]
    responses.sort(key=lambda response: response.start_time)
    assert [response.text for response in responses] == ["a: row 0", "b: row 0", "b: row 1", "a: row 1"]


def test_a_server_that_does_not_start_has_its_log_quoted():
    commands = {"a": [sys.executable, "-c", "exit('no such model')"]}
    with pytest.raises(GenerationError, match="no such model"):
        run_scenarios([Scenario("135M", {}, [], [])], [commands], {}, PROBE)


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
    result = results.compare(SCENARIOS["plain"], Comparison(["rows"], metric), timings, SIZE)
    assert result.label == ("1.7B, no speculation", "`rows`", metric)
    assert result.best_llama_cpp == best
    assert result.speedup(SUREFOOT) == speedup
    save_chart([result], "a machine", tmp_path / "race.png")
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


def test_scenarios_of_a_group_share_the_requests_that_they_have_in_common():
    shared, only_first, only_second = ([sys.executable, "-c", STUB_SERVER, name] for name in "abc")
    scenarios = [
        Scenario("135M", {"rows": 2}, [], [], quant="Q4_0"),
        Scenario("135M", {"rows": 3}, [], [], quant="Q4_0", max_tokens=1),
    ]
    commands = [{"one": shared, "other": only_first}, {"one": only_second, "other": shared}]
    first, second = run_scenarios(scenarios, commands, {"rows": ROWS}, PROBE)

    def replies(runs):
        return [(response.text, response.output_tokens) for run in runs for _, response in run.responses]

    assert replies(first.runs["other"]) == [("b: row 0", 128), ("b: row 1", 128)]
    assert replies(second.runs["one"]) == [("c: row 0", 1), ("c: row 1", 1), ("c: row 2", 1)]
    assert replies(second.runs["other"]) == [("a: row 0", 128), ("a: row 1", 128), ("a: row 2", 1)]
    assert first.runs["one"] == second.runs["other"][:2]
    assert first.operations_per_second == [4e9, 4e9]


def test_the_plan_groups_the_quantized_events_and_counts_rows_by_client():
    names = ["json", "batch", "prefill", "plain"]
    assert [len(group) for group in plan_race(names, None)] == [1, 1, 1, 1]
    together, [batch] = plan_race(names, "Q4_0", rows_per_client=2, model_size="135M")
    assert [scenario.num_rows for scenario in together] == [{"extract": 2, "calls": 2}, {"calls": 2}, {"extract": 2}]
    assert batch.num_rows == {"extract": 32}
    assert together[1].model_label == "135M Q4_0, no speculation"


def test_long_prompts_are_passed_over_before_rows_are_counted():
    long_row = Row("long", "rows", [{"role": "user", "content": "x" * 501}], None)
    assert QUANTIZED_SCENARIOS["chat"].rows("chat", [long_row, *ROWS]) == ROWS
    assert SCENARIOS["chat"].rows("chat", [long_row, *ROWS]) == [long_row, *ROWS]


@pytest.mark.parametrize("name", QUANTIZED_SCENARIOS)
def test_both_sides_get_the_same_file_and_each_may_do_without_the_draft_model(tmp_path, name):
    [[scenario]] = plan_race([name], "Q4_K_M")
    target = tmp_path / f"{scenario.model_size}-Q4_K_M.gguf"
    drafter = tmp_path / "135M-Q8_0.gguf"
    target.touch()
    drafter.touch()
    commands = server_commands(scenario, LlamaCpp(tmp_path / "llama-server", tmp_path), ["surefoot"], has_bf16=True)
    assert all(str(target) in command for command in commands.values())
    tried = {(command[0] == "surefoot", str(drafter) in " ".join(command)) for command in commands.values()}
    has_drafter = [False, True] if name in ("json", "chat") else [False]
    assert tried == {(is_ours, drafts) for is_ours in (False, True) for drafts in has_drafter}


def test_the_plain_servers_of_llama_cpp_are_shared_by_the_group(tmp_path):
    for name in ("1.7B-Q4_0.gguf", "135M-Q8_0.gguf"):
        (tmp_path / name).touch()
    [group] = plan_race(["json", "plain", "prefill"], "Q4_0")
    llama_cpp = LlamaCpp(tmp_path / "llama-server", tmp_path)
    of_json, of_plain, of_prefill = (server_commands(scenario, llama_cpp, ["surefoot"], False) for scenario in group)
    assert of_plain == of_prefill
    assert [name for name in of_plain if of_plain[name] not in of_json.values()] == [SUREFOOT]


def quantized_result(event, metric, operations_per_second=4000.0, error=None):
    """Each server writes 11 tokens after a prompt of 10, of which 5 are cached."""
    timings = ScenarioTimings(bytes_per_second=[10_000.0], operations_per_second=[operations_per_second])
    for server, seconds in ((SUREFOOT, 2), (SUREFOOT_NO_DRAFT_MODEL, 1), ("Q4_0 --flash-attn off", 4), ("Q4_0", 5)):
        response = TimedResponse(0, seconds, 2 * seconds, prompt_tokens=10, cached_tokens=5, output_tokens=11)
        response.error = error
        timings.runs[server].append(ServerRun("rows", [(ROWS[0], response)], seconds=2 * seconds))
    [[scenario]] = plan_race([event], "Q4_0")
    return results.compare(scenario, Comparison(["rows"], metric), timings, SIZE)


def test_a_quantized_row_has_the_best_of_each_side_and_the_bound_of_the_file():
    assert table_row(quantized_result("plain", "decode"), table_header(is_quantized=True)) == [
        *("1.7B Q4_0, no speculation", "`rows`", "decode"),
        *("2.5 tok/s", "10.0 tok/s", "4.00", "20.0 tok/s", "50%", "`--flash-attn off`"),
    ]
    assert quantized_result("prefill", "time to first token").bound == 5 * (1000 - 200) * 2 / 4000


def test_a_bound_that_was_not_measured_is_left_out():
    row = table_row(quantized_result("json", "decode", operations_per_second=0.0), table_header(is_quantized=True))
    assert row[5:8] == ["4.00", "", ""]


def test_a_row_whose_requests_all_failed_is_printed_and_saved(tmp_path):
    result = quantized_result("prefill", "time to first token", error="500")
    assert table_row(result, table_header(is_quantized=True))[2] == "time to first token (4 failed)"
    save_results([result], "a machine", tmp_path / "race.json")
    assert load_results(tmp_path / "race.json").results[0].figures[SUREFOOT] == math.inf


def test_saved_races_are_charted_together_and_a_later_row_replaces_an_earlier(tmp_path, monkeypatch):
    plain = quantized_result("plain", "decode")
    again = plain._replace(bound=1.0)
    prefill = quantized_result("prefill", "time to first token")
    paths = [tmp_path / "first.json", tmp_path / "second.json"]
    save_results([plain, prefill], "a machine", paths[0])
    save_results([again], "a machine", paths[1])
    drawn = []
    monkeypatch.setattr(chart, "save_chart", lambda *arguments: drawn.append(arguments))
    chart.redraw(paths, tmp_path / "race.png")
    assert drawn == [([again, prefill], "a machine", tmp_path / "race.png")]

    save_results([again], "another machine", paths[1])
    with pytest.raises(OptionError, match="different machines"):
        chart.redraw(paths, tmp_path / "race.png")


@pytest.mark.parametrize("content", ["", "[]", json.dumps({"race_format_version": 2, "machine": "", "results": []})])
def test_another_file_is_not_read_as_a_race(tmp_path, content):
    (tmp_path / "race.json").write_text(content)
    with pytest.raises(OptionError, match="not a race's results"):
        load_results(tmp_path / "race.json")


@pytest.mark.parametrize(
    ("metric", "bound", "cells"),
    [
        ("decode", 60.0, ["10.0 tok/s", "20.0 tok/s", "2.00", "3.00", "60.0 tok/s", "33%"]),
        ("correct answers", None, ["10", "20", "", "30", "", ""]),
    ],
)
def test_a_16_bit_row_has_a_column_for_bfloat16(metric, bound, cells):
    figures = {"F16": 10.0, SUREFOOT: 20.0, SUREFOOT_BF16: 30.0}
    result = results.ComparisonResult(results.RowLabel("", "", ""), metric, figures, "F16", SUREFOOT, bound, failed=0)
    assert table_row(result, table_header(is_quantized=False))[3:] == cells
