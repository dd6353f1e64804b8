"""Runs the checks of `surefoot selfcheck` on the Triton kernels, in the interpreter and through the compiler."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from surefoot import OptionError
from surefoot.engine.cli.main import main
from surefoot.engine.selfcheck.suites import device_checks
from surefoot.kernels.select import has_triton, select_kernels

pytestmark = pytest.mark.skipif(not has_triton(), reason="Triton has no build for this platform")

KERNEL_CHECKS = {check.name: check for check in device_checks("interpreter", Path()) if check.name.startswith("triton")}
SLOW = ("long context", "uneven lengths", "prefill tiles", "top-p, vocabulary of 152,003", "quantized", "delta")
# The interpreter is too slow for every format. These take each branch of the kernels between them.
QUANTIZED = (
    *(f"triton: quantized, {name}" for name in ("q3_k", "q5_k", "mxfp4", "gptq8", "fp8", "prefill")),
    "triton: quantized, fused layers of mixed formats",
    "triton, batch invariant: quantized, a narrow layer",
)
# Both modes run the same kernels for these, or others of their kind cover the mode that is left out.
LEFT_OUT = re.compile(
    r"triton: (short conv|delta rule, (neighbours|tiled)|attention, sinks|experts, mxfp4)"
    r"|invariant: (gates|a norm|soft-capped|routing|delta rule, (odd|neighbours)|attention, (heads of 512|partial)"
    r"|experts, (one rank|int8|a gate)|a list of the ops)"
    r"|quantized"
)
CHECK_NAMES = [*(name for name in KERNEL_CHECKS if not LEFT_OUT.search(name)), *QUANTIZED]


def run_only_check(checks, phrase):
    [check] = [check for check in checks if phrase in check.name]
    check.run()


@pytest.fixture(scope="module")
def interpreter_checks(tmp_path_factory):
    """With a folder for the tiny models that the generation checks share."""
    return list(device_checks("interpreter", tmp_path_factory.mktemp("models")))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * any(part in name for part in SLOW)) for name in CHECK_NAMES],
)
def test_each_kernel_matches_its_reference(name):
    KERNEL_CHECKS[name].run()


@pytest.mark.slow
def test_a_draft_model_a_grammar_and_penalties_give_the_cpu_tokens(interpreter_checks):
    run_only_check(interpreter_checks, "plain decoding on the CPU")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_logprobs_match_the_reference(interpreter_checks, dtype):
    run_only_check(interpreter_checks, f"generation: {dtype} logprobs")


@pytest.mark.slow
def test_a_hybrids_logprobs_match_the_reference(interpreter_checks):
    run_only_check(interpreter_checks, "Qwen3.5: logprobs")


@pytest.mark.parametrize(
    ("check", "kernel", "argument"),
    [
        ("triton: attention, odd sizes, sliding window", "attention_kernel", "window"),
        ("triton: mask, bias and penalties, vocabulary of 301", "adjust_kernel", "draft_width"),
        ("triton: draft verification, vocabulary of 5", "ratio_test_kernel", "test_counters"),
        ("triton: token sampling, vocabulary of 301", "draw_kernel", "counters"),
        ("triton: attention, sinks and gates, blocks freed behind a window", "attention_kernel", "sinks"),
        ("triton: experts, one rank's share", "expert_gemm_kernel", "tile_sizes"),
    ],
)
def test_an_argument_that_is_off_by_one_fails_the_check(check, kernel, argument):
    from surefoot.kernels.triton.launch import handled_by

    def run_with_fault(launch):
        arguments = list(launch.arguments)
        if launch.kernel.__name__ == kernel:
            index = list(inspect.signature(launch.kernel.fn).parameters).index(argument)
            arguments[index] = arguments[index] - 1
        launch._replace(arguments=tuple(arguments)).run()

    with handled_by(run_with_fault), pytest.raises(AssertionError):
        KERNEL_CHECKS[check].run()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_every_kernel_compiles_within_shared_memory_and_without_spills(target, capfd):
    status = main(["selfcheck", "--compile", target])
    out = capfd.readouterr().out
    assert status == 0, out
    assert f"{target} attention_kernel: " in out
    assert f"{target} attention overlaps its copies with its arithmetic: " in out
    assert f"{target} the packed GEMM copies ahead, and dequantizes in registers: " in out
    assert out.endswith(" ok, 0 failed, 0 skipped\n")


@pytest.mark.slow
@pytest.mark.parametrize(("num_stages", "complaint"), [(2, "no blocking load"), (3, "two buffers")])
def test_an_attention_loop_with_too_few_stages_fails_the_check_of_its_overlap(num_stages, complaint):
    script = f"""
from surefoot.engine.selfcheck import compiling, example_launches
from surefoot.kernels.triton import attention
attention._NUM_STAGES = {num_stages}
compiling._check_attention_is_pipelined(example_launches.record_launches()["attention_kernel"][:1], 90)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)
    assert child.returncode == 1
    assert complaint in child.stderr.splitlines()[-1]


def test_triton_on_a_cpu_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.setattr("surefoot.kernels.triton.launch.IS_INTERPRETED", False)
    with pytest.raises(OptionError, match="TRITON_INTERPRET=1"):
        select_kernels(torch.device("cpu"), "triton")
