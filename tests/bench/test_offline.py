import json
import re
import shlex
from types import SimpleNamespace

import pytest

from surefoot import CompletionOutput, RequestOutput, SamplingParams
from surefoot.bench.offline import engines, interleave, measure
from surefoot.bench.offline.interleave import Lap
from surefoot.bench.offline.measure import Race
from surefoot.bench.offline.plan import Plan, label_configs, make_jobs
from surefoot.bench.offline.summary import summarise
from surefoot.bench.offline.table import render
from surefoot.engine.cli.main import main
from surefoot.engine.outputs import RequestMetrics, SpeculationStats
from surefoot.workloads import Row
from tests.helpers import internals, tiny

ODD_CATEGORY = "$\\nosuch{$ \x1b[2J 猫"
LONG = "the cat sat on the mat, " * 4
ROWS = [
    {"id": "pet", "category": "json", "prompt": "Describe her.", "schema": tiny.SMALL_PET},
    {"id": "first", "category": "text", "prompt": LONG},
    {"id": "again", "category": "text", "prompt": LONG},
    {"id": "odd", "category": ODD_CATEGORY, "prompt": "red green blue"},
]
TEXT_ROWS = ROWS[1:]


@pytest.fixture
def bench(capfd, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, rows=TEXT_ROWS, draws=False):
        if not draws:
            monkeypatch.setattr("surefoot.bench.offline.plot.save_plot", lambda *_: None)
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        common = ["bench", target, "--workload", "rows.jsonl", "--output", "out.json", "--max-tokens", 10]
        status = main([*map(str, [*common, *arguments])])
        out, err = capfd.readouterr()
        report = json.loads((tmp_path / "out.json").read_text()) if (tmp_path / "out.json").exists() else None
        return SimpleNamespace(status=status, out=out, err=err, report=report)

    return command


@pytest.fixture
def timed_calls(monkeypatch):
    """Records each engine's work on each slice, and lets a test tamper with its results."""
    spy = SimpleNamespace(calls=[], tamper=lambda speculates, results: None)

    def recorded(llms, jobs):
        laps = interleave.run_relay(llms, jobs)
        for label, llm in llms.items():
            config = internals.engine(llm).config
            spy.calls.append(SimpleNamespace(config=config, jobs=jobs))
            spy.tamper(config.speculative_config is not None, laps[label].results)
        return laps

    monkeypatch.setattr(measure, "run_relay", recorded)
    return spy


def order_of(calls):
    return "".join("o" if call.config.speculative_config is None else "s" for call in calls)


def test_a_whole_run(bench, tmp_path, drafter, timed_calls):
    config = tiny.drafting(drafter, 3)
    flags = "--speculative-config", json.dumps(config), "--concurrency", 1, 2, "--repeats", 2
    done = bench(*flags, rows=ROWS, draws=True)
    assert (done.status, done.report["format_version"], done.report["complete"]) == (0, 1, True)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "\x1b" not in done.out
    assert "\\x1b[2J 猫" in done.out
    assert [(run["concurrency"], run["order"]) for run in done.report["runs"]] == [
        (1, "alternating"),
        (2, "alternating"),
    ]

    assert order_of(timed_calls.calls) == "osso" * 4 + "os"
    assert [(call.config.max_num_seqs, len(call.jobs)) for call in timed_calls.calls[-3:]] == [(1, 1), (2, 8), (2, 8)]
    for run in done.report["runs"]:
        off, drafted = run["configs"]
        assert (off["speculative_config"], drafted["speculative_config"]) == ("off", config)
        assert drafted["check"] == {"promised": True, "compared": 8, "mismatches": []}
        assert list(drafted["by_category"]) == ["json", "text", ODD_CATEGORY]
        assert (drafted["by_category"]["text"]["speedup"] is None) == (run["concurrency"] == 2)
        assert (off["acceptance"]["drafted"], drafted["acceptance"]["accepted"] > 0) == (0, True)
        for count in ("drafted", "accepted"):
            acceptance = drafted["acceptance"]
            assert sum(share[count] for share in acceptance["by_position"]) == acceptance[count]
            assert sum(share[count] for share in acceptance["by_source"].values()) == acceptance[count]
        for request in off["requests"] + drafted["requests"]:
            assert request["prompt_tokens"] > 16 or request["category"] != "text"
            assert (request["cached_tokens"], request["seconds_to_first_token"] > 0) == (0, True)


def test_an_engine_is_not_charged_for_the_turns_of_others(monkeypatch):
    now, order = [100.0], []
    monkeypatch.setattr(interleave, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    class Stepper:
        def __init__(self, name, steps):
            self.name, self.steps = name, steps

        def begin(self, jobs):
            self.metrics = RequestMetrics(now[0])
            return [SimpleNamespace(metrics=self.metrics)]

        def work_until(self, deadline):
            order.append(self.name)
            now[0] += self.steps.pop(0) - 0.5
            self.metrics.last_token_time = now[0]
            self.metrics.first_token_time = self.metrics.first_token_time or now[0]
            now[0] += 0.5
            return bool(self.steps)

    laps = interleave.run_relay({"a": Stepper("a", [5, 1, 1]), "b": Stepper("b", [2, 2, 2, 3])}, [])
    assert ("".join(order), laps["a"].seconds, laps["b"].seconds) == ("abbbaab", 7, 9)
    for label, waits in {"a": (4.5, 2), "b": (1.5, 7)}.items():
        times = laps[label].results[0].metrics
        assert (times.first_token_time - times.arrival_time, times.last_token_time - times.first_token_time) == waits


def test_a_config_file_and_seeds(bench, tmp_path, timed_calls):
    (tmp_path / "a.yaml").write_text("temperature: 1\nseed: 5\nmax_num_seqs: 2\nspeculative_config: {method: ngram}")
    done = bench("--config", "a.yaml", "--num-prompts", 2, "--num-kv-blocks", 40)
    [run] = done.report["runs"]
    off, ngram = ([request["seed"] for request in config["requests"]] for config in run["configs"])
    assert (done.status, run["concurrency"], run["configs"][1]["label"]) == (0, 2, "ngram")
    assert (off == ngram, len(set(off)), run["configs"][1]["check"]["compared"]) == (True, 2, 2)
    assert {(call.config.num_kv_blocks, call.config.max_model_len) for call in timed_calls.calls} == {(40, None)}


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ((), 1),
        (("--temperature", 1, "--seed", 1), 1),
        (("--kernels", "reference"), 0),
        (("--temperature", 1, "--seed", 1, "--speculative-config", '{"verification": "block"}'), 0),
    ],
)
def test_a_changed_token_fails_the_run_where_it_was_promised_not_to(bench, timed_calls, flags, status):
    def change(speculates, results):
        results[0].outputs[0].token_ids[0] += speculates

    timed_calls.tamper = change
    done = bench("--num-prompts", 1, *flags)
    [mismatch] = done.report["runs"][0]["configs"][1]["check"]["mismatches"]
    assert (done.status, "MISMATCH" in done.out) == (status, status == 1)
    assert (mismatch["id"], mismatch["position"], "row first, token 1" in done.out) == ("first", 0, True)
    assert status == 0 or done.out.endswith("--speculative-config off\n")


def test_a_failed_row_loses_nothing_else(bench):
    done = bench(rows=[{"id": "huge", "prompt": "~" * 300}, *TEXT_ROWS])
    assert [(config["failed"], len(config["requests"])) for config in done.report["runs"][0]["configs"]] == [(1, 4)] * 2
    assert (done.status, "Row huge failed under off, auto: the prompt has" in done.out) == (0, True)
    assert bench(rows=[{"prompt": "~" * 300}], draws=True).status == 1


def test_engines_that_do_not_fit_run_in_turn_and_ctrl_c_keeps_what_was_done(bench, monkeypatch, timed_calls):
    def interrupt(speculates, results):
        if len(timed_calls.calls) == 5:
            raise KeyboardInterrupt

    timed_calls.tamper = interrupt
    monkeypatch.setattr(engines, "free_bytes", lambda device: 0)
    done = bench()
    [run] = done.report["runs"]
    assert (done.status, done.report["complete"], "Stopped early" in done.out) == (130, False, True)
    assert (run["order"], order_of(timed_calls.calls)) == ("sequential", "oooss")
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
def test_refusals_come_before_the_work(bench, tmp_path, timed_calls, flags, message):
    done = bench(*flags, rows=ROWS)
    assert (done.status, done.out, timed_calls.calls) == (2, "", [])
    assert re.fullmatch(f"surefoot: error: .*{re.escape(message)}.*", done.err.splitlines()[-1])
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_only_different_prompts_share_a_salt():
    rows = [Row(text, "", tiny.user(text), None) for text in "aba"]
    salts = [job.params.cache_salt for job in make_jobs(rows, SamplingParams(), repeats=2)]
    assert [salts.index(salt) for salt in salts] == [0, 0, 2, 3, 3, 5]


def summary_of(seconds, config="auto", alternating=True):
    """Of a made-up race: off takes 2 s for each reply of 11 tokens, and the first token always takes 0.25 s."""
    params = SamplingParams(temperature=0)
    jobs = make_jobs([Row(str(at), "all", tiny.user(str(at)), None) for at in range(len(seconds))], params, 1)

    def turn(job, took, passes):
        stats = SpeculationStats()
        for sources, accepted in passes:
            stats.count_pass(sources, accepted)
        metrics = RequestMetrics(1, scheduled_time=5, first_token_time=5.25, last_token_time=5 + took)
        return Lap([job], [RequestOutput("", [0], [CompletionOutput(0, token_ids=[3] * 11)], metrics, stats)], took)

    passes = [(["grammar", "suffix", "suffix"], 2), (["suffix"], 0), ([], 0), (["grammar", "grammar"], 2)]
    plan = Plan("", {}, params, label_configs([config]), [1], jobs)
    turns = [turn(job, 2, []) for job in jobs], [turn(j, took, passes) for j, took in zip(jobs, seconds, strict=True)]
    return summarise(plan, Race(1, alternating, dict(zip(plan.configs, turns, strict=True))), exact_kernels=True)


def test_the_figures():
    result = summary_of([0.75, 1.25]).configs[1]
    assert (result.tokens_per_second, result.speedup, result.decode_speedup) == pytest.approx((11, 2, 1.75 / 0.75))
    assert result.seconds_to_first_token.median == 0.25
    assert (result.seconds_per_token.median, result.seconds_per_token.p90) == pytest.approx((0.075, 0.1))
    assert result.acceptance.mean_length == result.by_category["all"].acceptance.mean_length == 2
    assert [(share.accepted, share.drafted) for share in result.acceptance.by_position] == [(4, 6), (4, 4), (0, 2)]
    assert {name: (share.accepted, share.drafted) for name, share in result.acceptance.by_source.items()} == {
        "grammar": (6, 6),
        "suffix": (2, 6),
    }


@pytest.mark.parametrize(
    ("seconds", "alternating", "label"),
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
def test_a_gain_within_the_noise_is_not_recommended(seconds, alternating, label):
    assert summary_of(seconds, alternating=alternating).recommendation.label == label


def test_the_recommendation_can_be_pasted():
    config = {"model": "it's/a $folder", "num_speculative_tokens": 4}
    machine = dict.fromkeys(["device", "kernels", "threads"], "")
    report = SimpleNamespace(model="", machine=machine, workloads=[], complete=True, runs=[summary_of([1.0], config)])
    flag, value = shlex.split(render(report).splitlines()[-1])
    assert (flag, json.loads(value)) == ("--speculative-config", config)
