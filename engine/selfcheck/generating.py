"""Starts engines on tiny models, and runs requests through them, for the end-to-end checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine import Engine
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.outputs import RequestOutput
from surefoot.engine.selfcheck.checks import expect
from surefoot.engine.selfcheck.fake_graph import fake_capture
from surefoot.engine.startup.build import start_engine
from surefoot.kernels.runtime.cuda_graphs import GraphLauncher
from surefoot.sampling.params import SamplingParams


class Request(NamedTuple):
    prompt: list[int]
    options: dict[str, Any]  # of SamplingParams


def counting_prompt(length: int) -> list[int]:
    return list(range(9, 9 + length))


def start_small_engine(model: str, **options: Any) -> Engine:
    """`options` are those of `EngineConfig`. By default the engine is batch invariant, eager and synchronous."""
    defaults = {
        "max_num_seqs": 8,
        "max_num_batched_tokens": 64,
        "enforce_eager": True,
        "async_scheduling": False,
        "batch_invariant": options["kernels"] != "reference",
    }
    config = EngineConfig(**defaults | options)
    # On a GPU with the Triton kernels, the engine replaces the fake capture with CUDA's.
    return start_engine(model, config, None if config.enforce_eager else fake_capture)


def generate(engine: Engine, requests: Sequence[Request]) -> list[RequestOutput]:
    results = []
    for prompt, options in requests:
        [seq] = engine.add(EncodedPrompt(None, prompt), SamplingParams(**options))
        results.append(seq.request)
    while engine.is_busy:
        engine.step()
    for result in results:
        if result.error is not None:
            raise result.error
    return results


def prompt_logprobs(engine: Engine) -> Tensor:
    [result] = generate(engine, [Request(counting_prompt(6), {"max_tokens": 1, "prompt_logprobs": 0})])
    positions = result.prompt_logprobs or []
    return torch.tensor([entry.logprob for position in positions if position for entry in position.values()])


def expect_same_tokens(actual: Sequence[RequestOutput], expected: Sequence[RequestOutput]) -> None:
    for index, (result, expected_result) in enumerate(zip(actual, expected, strict=True)):
        tokens = result.outputs[0].token_ids
        expected_tokens = expected_result.outputs[0].token_ids
        expect(tokens == expected_tokens, f"request {index} to give {expected_tokens}, not {tokens}")


def expect_replays(engine: Engine) -> str:
    """Checks that the engine has run on graphs, and says how many."""
    launcher = engine.runner.device_state.launcher
    assert isinstance(launcher, GraphLauncher)
    expect(launcher.failure is None, f"every capture to work, but one failed: {launcher.failure}")
    expect(launcher.num_replays, "some graphs to be replayed")
    return f"{launcher.num_graphs} graphs, {launcher.num_replays} replays"
