"""The `surefoot selfcheck` command: what it prints, skips and refuses."""

import itertools
import json
from dataclasses import replace

import pytest

from surefoot.engine.cli.main import main
from surefoot.engine.models.generated import full_size
from surefoot.engine.models.generated.full_size import CONFIG_8B
from surefoot.engine.selfcheck import suites
from surefoot.engine.selfcheck.checks import run_all
from surefoot.engine.selfcheck.timing import suite
from surefoot.kernels import select
from surefoot.kernels.cpu.mixers import CpuDeltaRule
from surefoot.kernels.cpu.ops import CpuKernels


@pytest.mark.slow
def test_every_check_passes_on_the_cpu(capsys, monkeypatch):
    monkeypatch.setattr(suites, "runnable_builds", lambda: ["portable"])  # tests/kernels/test_cpu.py has the others
    assert main(["selfcheck"]) == 0, capsys.readouterr().out
    out = capsys.readouterr().out
    assert out.count("the same tokens as no speculation") == 8
    assert out.count("the same tokens as eager mode") == 4
    assert out.count("nor does its MTP head") == 2
    assert out.count("a cached prefix change no token") == out.count("nor do they in simulated CUDA graphs") == 3
    assert out.endswith(" ok, 0 failed, 0 skipped\n")


def test_a_failed_check_is_named_and_the_rest_still_run(capsys, monkeypatch):
    all_checks = suites.device_checks

    def five_quick_checks(device, folder):
        return [check for check in all_checks(device, folder) if "vocabulary of 301" in check.name][:5]

    monkeypatch.setattr(suites, "device_checks", five_quick_checks)
    monkeypatch.setattr(CpuKernels, "mask", lambda *_: None)
    assert main(["selfcheck", "--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("FAILED")
    assert "mask, bias and penalties" in lines[1]
    assert lines[-1] == "4 ok, 1 failed, 0 skipped"


def run_cpu_check(phrase, folder):
    next(check for check in suites.device_checks("cpu", folder) if phrase in check.name).run()


def test_a_delta_rule_that_saves_unconfirmed_tokens_fails_its_check(monkeypatch, tmp_path):
    run = CpuDeltaRule.__call__
    monkeypatch.setattr(
        CpuDeltaRule, "__call__", lambda self, x, batch: run(self, x, replace(batch, confirmed_lengths=None))
    )
    with pytest.raises(AssertionError):
        run_cpu_check("delta rule, odd sizes", tmp_path)


def test_attention_that_ignores_the_window_table_fails_its_check(monkeypatch, tmp_path):
    attention = CpuKernels.attention

    def ignoring_it(self, spec, *arguments):
        return attention(self, replace(spec, uses_window_table=False), *arguments)

    monkeypatch.setattr(CpuKernels, "attention", ignoring_it)
    with pytest.raises(AssertionError):
        run_cpu_check("blocks freed behind a window", tmp_path)


def test_a_snapshot_that_is_not_restored_fails_the_generation_check(monkeypatch, tmp_path):
    monkeypatch.setattr(
        CpuDeltaRule, "restore", lambda self, slots, _, positions: self.saved_positions.index_copy_(0, slots, positions)
    )
    with pytest.raises(AssertionError, match="request 1 to give"):
        run_cpu_check("Qwen3.5: speculation", tmp_path)


def test_without_triton_each_skipped_check_is_named(capsys, monkeypatch):
    for module in (select, suites):
        monkeypatch.setattr(module, "has_triton", lambda: False)
    assert main(["selfcheck", "--device", "interpreter"]) == 0
    _, *lines, summary = capsys.readouterr().out.splitlines()
    assert all(line.startswith("skipped") and line.endswith(": Triton is not installed") for line in lines)
    assert summary == f"0 ok, 0 failed, {len(lines)} skipped"
    assert len(lines) > 40


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "cuda"], "needs a GPU"),
        (["--bench"], "needs a GPU"),
        (["--compile", "sm_90,h100"], "'h100'"),
        (["--json", "out.json"], "add that flag"),
        (["--bench", "--json", "no/such/out.json"], "cannot write"),
    ],
)
def test_flags_that_cannot_run_are_refused(capsys, flags, message):
    assert main(["selfcheck", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_timings_run_on_a_small_model_and_give_a_table_and_json(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(suite, "_TRAFFIC_TOKENS", {1: 100, 5: 400})
    monkeypatch.setattr(suite, "_PREFILL_LENS", [600])
    monkeypatch.setattr(suite, "_ATTENTION_CASES", {"uneven": [(1, 900), (20, 40)]})
    monkeypatch.setattr(suite, "_GEMM_ROWS", [3])
    monkeypatch.setattr(suite, "_TIMED_STEPS", 3)
    small = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 4000}
    monkeypatch.setattr(
        full_size, "CONFIG_8B", CONFIG_8B | small | {"num_attention_heads": 4, "num_key_value_heads": 2}
    )
    outcomes = run_all(suites._timing_checks(tmp_path, tmp_path / "figures.json"))
    out = capsys.readouterr().out
    assert outcomes == {"ok": 40}, out
    assert out.count("of the bandwidth floor") == 4
    assert "device idle  host ms/step" in out
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["format_version"] == 1
    assert [(row["format"], row["rows"], row["flops"]) for row in figures["gemm"]] == [("q4_k", 3, 2 * 3 * 32 * 48)]
    loads = {(row["traffic"], row["batch"], row["config"]) for row in figures["traffic"]}
    assert loads == set(itertools.product(["text", "json", "mixed"], [1, 5], ["off", "auto", "head", "dspark"]))
    assert all(row["speedup"] == row["tokens_per_pass"] == 1 for row in figures["traffic"] if row["config"] == "off")
