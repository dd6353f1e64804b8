"""The Triton kernels under the interpreter and the compiler, by the checks that `surefoot selfcheck` runs."""

import re
from pathlib import Path

import pytest
import torch

from surefoot.engine.cli.main import main
from surefoot.engine.selfcheck.suites import device_checks
from surefoot.kernels.select import has_triton

pytestmark = pytest.mark.skipif(not has_triton(), reason="Triton has no build for this platform")

KERNEL_CHECKS = {check.name: check for check in device_checks("interpreter", Path()) if check.name.startswith("triton")}


@pytest.mark.parametrize("name", KERNEL_CHECKS)
def test_each_kernel_matches_its_reference(name):
    KERNEL_CHECKS[name].run()


def test_a_tiny_model_gives_the_cpu_tokens_with_a_drafter_a_grammar_and_penalties(tmp_path):
    checks = [check for check in device_checks("interpreter", tmp_path) if re.search("CPU's|logprobs", check.name)]
    assert len(checks) == 4
    for check in checks:
        check.run()


@pytest.mark.parametrize(
    ("name", "kernel", "place"),
    [
        ("triton: attention, odd sizes, sliding window", "attention_kernel", 11),  # the window
        ("triton: mask, bias and penalties, vocabulary of 301", "adjust_kernel", 11),  # the drafts that count
        ("triton: verify, vocabulary of 5", "ratio_kernel", 14),  # the noise of the ratio tests
        ("triton: draw, vocabulary of 301", "draw_kernel", 5),  # the counters
    ],
)
def test_a_planted_fault_is_caught(name, kernel, place):
    from surefoot.kernels.triton.launch import handled_by

    def spoiling(launch):
        arguments = list(launch.arguments)
        if launch.kernel.__name__ == kernel:
            arguments[place] = arguments[place] - 1
        launch._replace(arguments=tuple(arguments)).run()

    with handled_by(spoiling), pytest.raises(AssertionError):
        KERNEL_CHECKS[name].run()


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_every_kernel_compiles_within_shared_memory_and_without_spills(target, capfd):
    status = main(["selfcheck", "--compile", target])
    out = capfd.readouterr().out
    assert status == 0, out
    assert f"{target} attention_kernel: " in out
    assert out.endswith(" ok, 0 failed, 0 skipped\n")


def test_the_interpreter_is_asked_for_by_name(monkeypatch):
    from surefoot import OptionError
    from surefoot.kernels.select import select_kernels

    monkeypatch.setattr("surefoot.kernels.triton.launch.IS_INTERPRETED", False)
    with pytest.raises(OptionError, match="TRITON_INTERPRET=1"):
        select_kernels(torch.device("cpu"), "triton")
