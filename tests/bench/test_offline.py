"""`surefoot bench MODEL`: whole runs on tiny models, and the figures from made-up timings."""

import json
import re
import shlex
from types import SimpleNamespace

import pytest

from surefoot import CompletionOutput, RequestOutput, SamplingParams
from surefoot.bench.offline import command, engines, interleave, measure
from surefoot.bench.offline.interleave import TimedSlice
from surefoot.bench.offline.measure import Measurement
from surefoot.bench.offline.plan import Plan, label_configs, make_requests
from surefoot.bench.offline.results import DraftCounts
from surefoot.bench.offline.summary import summarise
from surefoot.bench.offline.table import render
from surefoot.engine.cli.main import main
from surefoot.engine.outputs import RequestMetrics, SpeculationStats
from surefoot.workloads import Row
from tests.helpers import internals, tiny

ODD_CATEGORY = "$\\nosuch{$ \x1b[2J 猫"  # bad TeX, a terminal escape and a wide character
LONG_PROMPT = "the cat sat on the mat, " * 4
ROWS = [
    {"id": "pet", "category": "json", "prompt": "Describe her.", "schema": tiny.SMALL_PET},
    {"id": "first", "category": "text", "prompt": LONG_PROMPT},
    {"id": "again", "category": "text", "prompt": LONG_PROMPT},
    {"id": "odd", "category": ODD_CATEGORY, "prompt": "red green blue"},
]
TEXT_ROWS = ROWS[1:]


@pytest.fixture
def bench(capfd, tmp_path, monkeypatch, target):
    """Runs the command in a folder of its own, and returns its exit status, its output and its JSON."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, rows=TEXT_ROWS, plots=False):
        if not plots:
            monkeypatch.setattr("surefoot.bench.offline.plot.save_plot", lambda *_: None)
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        arguments = ["bench", target, "--workload", "rows.jsonl", "--output", "out.json", "--max-tokens", 10, *flags]
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        output = tmp_path / "out.json"
        report = json.loads(output.read_text()) if output.exists() else None
        return SimpleNamespace(status=status, out=out, err=err, report=report)

    return run


@pytest.fixture
def spy(monkeypatch):
    """Records each engine's work on each slice in `calls`, and passes the results to `tamper`."""
    spy = SimpleNamespace(calls=[], tamper=lambda speculates, results: None)

    def run_and_record(llms, requests):
        slices = interleave.run_interleaved(llms, requests)
        for label, llm in llms.items():
            config = internals.engine(llm).config
            spy.calls.append(SimpleNamespace(config=config, requests=requests))
            spy.tamper(config.speculative_config is not None, slices[label].results)
        return slices

    monkeypatch.setattr(measure, "run_interleaved", run_and_record)
    return spy


def order_of(calls):
    """A letter for each call: "o" for off, and "s" for a speculative config."""
    return "".join("o" if call.config.speculative_config is None else "s" for call in calls)


def test_a_whole_run(bench, tmp_path, drafter, spy):
    config = tiny.drafting(drafter, 3)
    result = bench(
        "--speculative-config", json.dumps(config), "--concurrency", 1, 2, "--repeats", 2, rows=ROWS, plots=True
    )
    assert result.status == 0
    assert result.report["format_version"] == 1
    assert result.report["complete"] is True
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "\x1b" not in result.out
    assert "\\x1b[2J 猫" in result.out
    runs = result.report["runs"]
    assert [(run["concurrency"], run["order"]) for run in runs] == [(1, "alternating"), (2, "alternating")]

    assert order_of(spy.calls) == "osso" * 4 + "os"
    assert [(call.config.max_num_seqs, len(call.requests)) for call in spy.calls[-3:]] == [(1, 1), (2, 8), (2, 8)]
    for run in runs:
        off, speculative = run["configs"]
        assert off["speculative_config"] == "off"
        assert speculative["speculative_config"] == config
        assert speculative["check"] == {"promised": True, "compared": 8, "mismatches": []}
        assert list(speculative["by_category"]) == ["json", "text", ODD_CATEGORY]
        assert (speculative["by_category"]["text"]["speedup"] is None) == (run["concurrency"] == 2)
        assert off["acceptance"]["drafted"] == 0
        acceptance = speculative["acceptance"]
        assert acceptance["accepted"] > 0
        for key in ("drafted", "accepted"):
            assert sum(counts[key] for counts in acceptance["by_position"]) == acceptance[key]
            assert sum(counts[key] for counts in acceptance["by_source"].values()) == acceptance[key]
        for request in off["requests"] + speculative["requests"]:
            assert request["prompt_tokens"] > 16 or request["category"] != "text"  # long enough to be cached
            assert request["cached_tokens"] == 0
            assert request["seconds_to_first_token"] > 0


def test_an_engine_is_not_charged_for_the_turns_of_others(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    order = []
    monkeypatch.setattr(interleave, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class FakeLLM:
        """Each turn is one step, whose token arrives half a second before the step ends."""

        def __init__(self, name, step_seconds):
            self.name = name
            self.step_seconds = step_seconds

        def add_requests(self, requests):
            self.metrics = RequestMetrics(clock.now)
            return [SimpleNamespace(metrics=self.metrics)]

        def step_until(self, deadline):
            order.append(self.name)
            clock.now += self.step_seconds.pop(0) - 0.5
            self.metrics.last_token_time = clock.now
            self.metrics.first_token_time = self.metrics.first_token_time or clock.now
            clock.now += 0.5
            return bool(self.step_seconds)

    slices = interleave.run_interleaved({"a": FakeLLM("a", [5, 1, 1]), "b": FakeLLM("b", [2, 2, 2, 3])}, [])
    assert "".join(order) == "abbbaab"
    for label, seconds, seconds_to_first_token, decode_seconds in [("a", 7, 4.5, 2), ("b", 9, 1.5, 7)]:
        metrics = slices[label].results[0].metrics
        assert slices[label].seconds == seconds
        assert metrics.first_token_time - metrics.arrival_time == seconds_to_first_token
        assert metrics.last_token_time - metrics.first_token_time == decode_seconds


def test_a_config_file_is_used_and_each_request_gets_its_own_seed(bench, tmp_path, spy):
    (tmp_path / "a.yaml").write_text("temperature: 1\nseed: 5\nmax_num_seqs: 2\nspeculative_config: {method: ngram}")
    result = bench("--config", "a.yaml", "--num-prompts", 2, "--num-kv-blocks", 40)
    [run] = result.report["runs"]
    off, ngram = run["configs"]
    assert result.status == 0
    assert run["concurrency"] == 2
    assert ngram["label"] == "ngram"
    seeds = [request["seed"] for request in off["requests"]]
    assert len(set(seeds)) == 2
    assert [request["seed"] for request in ngram["requests"]] == seeds
    assert ngram["check"]["compared"] == 2
    assert {(call.config.num_kv_blocks, call.config.max_model_len) for call in spy.calls} == {(40, None)}


@pytest.mark.parametrize(
    ("flags", "is_promised"),
    [
        ((), True),
        (("--temperature", 1, "--seed", 1), True),
        (("--kernels", "reference"), False),
        (("--temperature", 1, "--seed", 1, "--speculative-config", '{"verification": "block"}'), False),
    ],
)
def test_a_changed_token_fails_the_run_only_where_exactness_is_promised(bench, spy, flags, is_promised):
    def change_first_token(speculates, results):
        if speculates:
            results[0].outputs[0].token_ids[0] += 1

    spy.tamper = change_first_token
    result = bench("--num-prompts", 1, *flags)
    [mismatch] = result.report["runs"][0]["configs"][1]["check"]["mismatches"]
    assert result.status == (1 if is_promised else 0)
    assert ("MISMATCH" in result.out) == is_promised
    assert mismatch["id"] == "first"
    assert mismatch["position"] == 0
    assert "row first, token 1" in result.out
    if is_promised:
        assert result.out.endswith("--speculative-config off\n")


@pytest.mark.slow
@pytest.mark.parametrize("is_invariant", [False, True])
def test_a_gpus_kernels_promise_the_same_replies_only_if_batch_invariant(bench, spy, monkeypatch, is_invariant):
    def change_first_token(speculates, results):
        if speculates:
            results[0].outputs[0].token_ids[0] += 1

    pytest.importorskip("triton")
    spy.tamper = change_first_token
    monkeypatch.setattr(measure, "_warm_up", lambda *_: None)  # which is slow in Triton's interpreter
    flag = "--batch-invariant" if is_invariant else "--no-batch-invariant"
    result = bench("--kernels", "triton", flag, "--max-tokens", 1, rows=[{"prompt": "red"}])
    check = result.report["runs"][0]["configs"][1]["check"]
    assert len(check["mismatches"]) == 1
    assert check["promised"] == is_invariant
    assert result.status == (1 if is_invariant else 0)
    assert ("add --batch-invariant" in result.out) == (not is_invariant)


def test_a_package_that_is_not_installed_is_left_out_of_the_versions(bench, monkeypatch):
    monkeypatch.setattr(command, "_RECORDED_PACKAGES", ("surefoot", "not-installed"))
    result = bench("--num-prompts", 1)
    assert list(result.report["versions"]) == ["python", "surefoot"]


def test_a_failed_row_is_reported_and_the_other_rows_still_run(bench):
    result = bench(rows=[{"id": "huge", "prompt": "~" * 300}, *TEXT_ROWS])
    configs = result.report["runs"][0]["configs"]
    assert [(config["failed"], len(config["requests"])) for config in configs] == [(1, 4)] * 2
    assert result.status == 0
    assert "Row huge failed under off, auto: the prompt has" in result.out


def test_a_run_fails_if_every_row_does(bench):
    assert bench(rows=[{"prompt": "~" * 300}], plots=True).status == 1


def test_engines_that_do_not_fit_run_one_after_another_and_ctrl_c_keeps_what_was_done(bench, monkeypatch, spy):
    def interrupt(speculates, results):
        if len(spy.calls) == 5:
            raise KeyboardInterrupt

    spy.tamper = interrupt
    monkeypatch.setattr(engines, "free_bytes", lambda device: 0)
    result = bench()
    [run] = result.report["runs"]
    assert result.status == 130
    assert result.report["complete"] is False
    assert "Stopped early" in result.out
    assert run["order"] == "sequential"
    assert order_of(spy.calls) == "oooss"
    assert [len(config["requests"]) for config in run["configs"]] == [3, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--concurrency", 2, "--max-num-seqs", 2), "keep one"),
        (("--concurrency", 0), "above 0"),
        (("--cache-salt", "x"), "remove cache_salt"),
        (("--no-speculation",), "nothing to compare"),
        (("--speculative-config", "ngram"), "give auto, off or a JSON object"),
        (("--speculative-config", '{"methd": "ngram"}'), "did you mean 'method'?"),
        (("--speculative-config", "auto", "--speculative-config", '{"model": "/no/such"}'), "'/no/such'"),
        (("--structured-outputs", '{"regex": "a"}'), "the row 'pet' both give a constraint"),
        (("--structured-outputs", '{"on_lenght": "close"}'), "did you mean 'on_length'?"),
        (("--logit-bias", '{"9999": 1}'), "the token id 9999"),
        (("--output", "absent/out.json"), "cannot write 'absent/out.json'"),
        (("--output", "."), "cannot write '.'"),
        (("--output", "rows.jsonl"), "would overwrite"),
        (("--output", "out.png"), "would overwrite"),
        (("--plot", "out.doc"), "end it in .png"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_measured(bench, tmp_path, spy, flags, message):
    result = bench(*flags, rows=ROWS)
    assert result.status == 2
    assert result.out == ""
    assert spy.calls == []
    assert re.fullmatch(f"surefoot: error: .*{re.escape(message)}.*", result.err.splitlines()[-1])
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_only_different_prompts_share_a_cache_salt():
    rows = [Row(text, "", tiny.user(text), None) for text in "aba"]
    salts = [request.params.cache_salt for request in make_requests(rows, SamplingParams(), repeats=2)]
    assert [salts.index(salt) for salt in salts] == [0, 0, 2, 3, 3, 5]


def made_up_slice(request, seconds, passes=()):
    """One reply of 11 tokens, whose first token takes 0.25 s. A pass is its draft's sources and the number accepted."""
    stats = SpeculationStats()
    for sources, accepted in passes:
        stats.count_pass(sources, accepted)
    metrics = RequestMetrics(1, scheduled_time=5, first_token_time=5.25, last_token_time=5 + seconds)
    result = RequestOutput("", [0], [CompletionOutput(0, token_ids=[3] * 11)], metrics, stats)
    return TimedSlice([request], [result], seconds)


def made_up_run(slice_seconds, config="auto", interleaved=True):
    """The summary of a run in which `config` takes the given time for each slice, and off takes 2 s."""
    params = SamplingParams(temperature=0)
    rows = [Row(str(index), "all", tiny.user(str(index)), None) for index in range(len(slice_seconds))]
    requests = make_requests(rows, params, repeats=1)
    plan = Plan("", {}, params, label_configs([config]), [1], requests)
    off, label = plan.configs
    passes = [(["grammar", "suffix", "suffix"], 2), (["suffix"], 0), ([], 0), (["grammar", "grammar"], 2)]
    slices = {
        off: [made_up_slice(request, 2) for request in requests],
        label: [made_up_slice(*pair, passes) for pair in zip(requests, slice_seconds, strict=True)],
    }
    return summarise(plan, Measurement(1, interleaved, slices), exact_kernels=True)


def test_the_figures_follow_from_the_timings():
    result = made_up_run([0.75, 1.25]).configs[1]
    assert result.tokens_per_second == pytest.approx(11)
    assert result.speedup == pytest.approx(2)
    assert result.decode_speedup == pytest.approx(1.75 / 0.75)
    assert result.seconds_to_first_token.median == 0.25
    assert result.seconds_per_token.median == pytest.approx(0.075)
    assert result.seconds_per_token.p90 == pytest.approx(0.1)
    assert result.acceptance.mean_length == result.by_category["all"].acceptance.mean_length == 2
    assert result.acceptance.by_position == [DraftCounts(6, 4), DraftCounts(4, 4), DraftCounts(2, 0)]
    assert result.acceptance.by_source == {"grammar": DraftCounts(6, 6), "suffix": DraftCounts(6, 2)}


@pytest.mark.parametrize(
    ("slice_seconds", "interleaved", "recommended"),
    [
        ([1.85, 1.9] * 3, True, "auto"),
        ([1.85, 1.9] * 3, False, "off"),
        ([1.0, 2.6] * 3, True, "off"),
        ([1.98] * 6, True, "off"),
        ([3.0] * 6, True, "off"),
        ([1.8], True, "off"),
        ([1.0], True, "auto"),
    ],
)
def test_a_gain_within_the_noise_is_not_recommended(slice_seconds, interleaved, recommended):
    assert made_up_run(slice_seconds, interleaved=interleaved).recommendation.label == recommended


def test_the_recommendation_can_be_pasted_into_a_shell():
    config = {"model": "it's/a $folder", "num_speculative_tokens": 4}
    machine = dict.fromkeys(["device", "kernels", "threads"], "")
    report = SimpleNamespace(model="", machine=machine, workloads=[], complete=True, runs=[made_up_run([1.0], config)])
    flag, value = shlex.split(render(report).splitlines()[-1])
    assert flag == "--speculative-config"
    assert json.loads(value) == config
