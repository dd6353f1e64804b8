"""The command, the stand-in for graphs, and what happens when a capture fails."""

import pytest
import torch

from surefoot import SamplingParams
from surefoot.engine.cli.main import main
from surefoot.engine.selfcheck import generated, suites, timing
from surefoot.engine.selfcheck.checks import run_all
from surefoot.engine.selfcheck.fake_graph import NotCapturable, tape
from surefoot.kernels import select
from surefoot.kernels.cpu.ops import CpuKernels
from surefoot.kernels.runtime import cuda_graphs
from tests.helpers import internals, tiny


def test_the_cpu_passes(capsys, monkeypatch):
    monkeypatch.setattr(suites, "runnable_builds", lambda: ["portable"])  # test_kernels.py has the others
    assert main(["selfcheck"]) == 0, capsys.readouterr().out
    out = capsys.readouterr().out
    assert out.count("against off") == 6
    assert out.count("against eager") == 3
    assert out.endswith(" ok, 0 failed, 0 skipped\n")


def test_a_failure_is_named_and_the_rest_still_run(capsys, monkeypatch):
    checks = suites.device_checks
    monkeypatch.setattr(suites, "device_checks", lambda *place: [c for c in checks(*place) if "of 301" in c.name][:5])
    monkeypatch.setattr(CpuKernels, "mask", lambda *_: None)
    assert main(["selfcheck", "--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("FAILED")
    assert "mask, bias and penalties" in lines[1]
    assert lines[-1] == "4 ok, 1 failed, 0 skipped"


def test_without_triton_each_skipped_check_is_named(capsys, monkeypatch):
    for module in (select, suites):
        monkeypatch.setattr(module, "has_triton", lambda: False)
    assert main(["selfcheck", "--device", "interpreter"]) == 0
    _, *lines, total = capsys.readouterr().out.splitlines()
    assert all(line.startswith("skipped") and line.endswith(": Triton is not installed") for line in lines)
    assert total == f"0 ok, 0 failed, {len(lines)} skipped"
    assert len(lines) > 40


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--device", "cuda"], "needs a GPU"), (["--bench"], "needs a GPU"), (["--compile", "sm_90,h100"], "'h100'")],
)
def test_what_cannot_be_run_is_refused(capsys, flags, message):
    assert main(["selfcheck", *flags]) == 2
    assert message in capsys.readouterr().err


def test_the_timings_run_on_a_small_shape(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "_BATCHES", (1, 5))
    monkeypatch.setattr(timing, "_STEPS", 3)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 400}
    shape = generated.LLAMA_8B | shape | {"num_attention_heads": 4, "num_key_value_heads": 2}
    outcomes = run_all(timing.Timings(tmp_path, torch.device("cpu"), shape).checks())
    out = capsys.readouterr().out
    assert outcomes == {"ok": 9}, out
    assert out.count("of the bandwidth floor") == 4


def test_a_tape_keeps_its_buffers_and_bakes_in_the_host():
    buffer, host = torch.ones(2), [1]
    replay = tape(lambda: [buffer * 2 + host[0]])
    [first] = replay()
    buffer.fill_(5)
    host[0] = 100
    assert replay()[0] is first
    assert first.tolist() == [11, 11]
    for function in (lambda: int(buffer[0]), lambda: buffer[buffer > 0], lambda: buffer + torch.tensor([1, 2])):
        with pytest.raises(NotCapturable):
            tape(function)


PARAMS = [SamplingParams(seed=seed, max_tokens=9 + 4 * seed, ignore_eos=True) for seed in range(5)]


def test_a_failed_capture_is_said_once_and_costs_only_speed(plain, target, drafter, caplog):
    def failing(function):
        raise torch.OutOfMemoryError("no room")

    llm = tiny.with_graphs(target, failing, speculative_config=tiny.drafting(drafter, 2))
    assert [r.outputs for r in llm.generate(["hi"] * 5, PARAMS)] == [
        r.outputs for r in plain.generate(["hi"] * 5, PARAMS)
    ]
    assert caplog.text.count("capturing a CUDA graph failed (no room)") == 1


def test_graphs_are_bounded_in_number(target, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    llm = tiny.with_graphs(target, tiny.padding_only, speculative_config="off")
    llm.generate(["hi"] * 5, PARAMS)
    launcher = internals.device_state(llm).launcher
    assert len(launcher._graphs) == 2
    assert launcher.replays > 5
