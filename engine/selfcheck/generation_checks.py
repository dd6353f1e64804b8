"""Whole generations with tiny models, each way of running them against another that must give the same tokens."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import tensor
from torch.testing import assert_close

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine import Engine
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.outputs import RequestOutput
from surefoot.engine.selfcheck import tiny_models
from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.fake_graph import tape
from surefoot.engine.startup.build import start_engine
from surefoot.kernels.runtime.cuda_graphs import GraphLauncher
from surefoot.sampling.params import SamplingParams

Request = tuple[list[int], dict[str, Any]]

_SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["the cat", "the mat"]}, "tags": {"type": "array", "items": {"type": "integer"}}},
    "required": ["name", "tags"],
}
_OPTIONS: list[dict[str, Any]] = [
    {"structured_outputs": {"json": _SCHEMA}, "frequency_penalty": 0.6, "repetition_penalty": 1.2, "top_k": 40},
    {"temperature": 0, "allowed_token_ids": [5, 6, 7]},
    {"temperature": 0.6, "top_p": 0.9, "min_tokens": 6, "logit_bias": {tiny_models.EOS: 4}},
    {"temperature": 0.5, "min_p": 0.1, "presence_penalty": -2, "bad_words": ["xyz"]},
    {"temperature": 0, "stop": ["e"]},
    {"temperature": 0, "structured_outputs": {"regex": "([a-e]{1,4} )+"}, "min_tokens": 3},
    {"speculation": False},
]
PROPOSERS = ("ngram", "suffix", "auto", "draft_model", "eagle", "eagle3")


def generate(engine: Engine, requests: Sequence[Request]) -> list[RequestOutput]:
    results = [
        engine.add(EncodedPrompt(None, prompt), SamplingParams(**options))[0].request for prompt, options in requests
    ]
    while engine.is_busy:
        engine.step()
    for result in results:
        if result.error is not None:
            raise result.error
    return results


def _expect_same(ours: Sequence[RequestOutput], theirs: Sequence[RequestOutput]) -> None:
    for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        tokens, wanted = one.outputs[0].token_ids, other.outputs[0].token_ids
        expect(tokens == wanted, f"request {number} to give {wanted}, not {tokens}")


class Generations:
    def __init__(self, folder: Path, device: str, kernels: str) -> None:
        self._folder, self._device, self._kernels = folder, device, kernels
        is_interpreted = (device, kernels) == ("cpu", "triton")  # where a token takes a good part of a second
        self._requests: list[Request] = [
            (list(range(9, 12 + (number if is_interpreted else 13 * number))), {"seed": number, **options})
            for number, options in enumerate(_OPTIONS[:2] if is_interpreted else _OPTIONS)
        ]
        for _, options in self._requests:
            options["max_tokens"] = 9 if is_interpreted else 40

    @cached_property
    def _models(self) -> tuple[str, dict[str, dict[str, Any]]]:
        """The target, and each method's speculative_config."""
        tokenizer = tiny_models.byte_tokenizer()
        model = tiny_models.random_model(len(tokenizer))
        target = tiny_models.save(self._folder / "target", model, tokenizer)
        configs = {
            method: tiny_models.save_head(self._folder / method, model, method) for method in ("eagle", "eagle3")
        }
        configs["draft_model"] = {
            "model": tiny_models.save(self._folder / "drafter", tiny_models.blurred(model, 0.02), tokenizer)
        }
        return target, {method: {"method": method, **configs.get(method, {})} for method in PROPOSERS}

    def _engine(self, method: str | None, drafting: dict[str, Any] | None = None, **changes: Any) -> Engine:
        """By default invariant, eager and synchronous."""
        target, configs = self._models
        options: dict[str, Any] = {
            "speculative_config": method and {**configs[method], "num_speculative_tokens": 3, **(drafting or {})},
            **{"device": self._device, "kernels": self._kernels, "max_num_seqs": 8, "max_num_batched_tokens": 64},
            **{"enforce_eager": True, "async_scheduling": False, **changes},
        }
        config = EngineConfig(**{"batch_invariant": options["kernels"] != "reference", **options})
        return start_engine(target, config, None if config.enforce_eager else tape)

    @cached_property
    def _on_the_cpu(self) -> list[RequestOutput]:
        kernels = "auto" if self._kernels in ("triton", "reference") else "reference"
        return generate(self._engine(None, device="cpu", kernels=kernels, batch_invariant=False), self._requests)

    @cached_property
    def _plain(self) -> list[RequestOutput]:
        return generate(self._engine(None), self._requests)

    def _against_the_cpu(self) -> None:
        results = generate(self._engine("draft_model", batch_invariant=False), self._requests)
        _expect_same(results, self._on_the_cpu)
        expect(results[0].speculation.accepted, "accepted drafts under the grammar")

    def _logprobs(self, dtype: str, tolerance: float) -> None:
        request = [(list(range(9, 15)), {"max_tokens": 1, "prompt_logprobs": 0})]
        start = partial(self._engine, None, dtype=dtype, batch_invariant=False)
        engines = start(), start(device="cpu", kernels="reference")
        tables = (generate(engine, request)[0].prompt_logprobs or [] for engine in engines)
        ours, theirs = (tensor([x.logprob for row in table if row for x in row.values()]) for table in tables)
        assert_close(ours, theirs, atol=tolerance, rtol=0)

    def _proposer(self, method: str) -> None:
        results = generate(self._engine(method), self._requests)
        _expect_same(results, self._plain)
        expect(any(result.speculation.drafted for result in results), "some drafts")

    def _pipelined(self) -> None:
        engine = self._engine("draft_model", async_scheduling=True, num_kv_blocks=10, max_model_len=128)
        _expect_same(generate(engine, self._requests), self._plain)

    def _graphs(self, method: str, rule: str, dtype: str) -> str:
        """A ratio test's tokens depend on the drafts, so both sides must draft alike."""
        options: dict[str, Any] = {"dtype": dtype, "async_scheduling": rule == "coupled", "max_num_batched_tokens": 512}
        if self._kernels not in ("triton", "reference"):
            options["kernels"] = "reference"
        drafting = {"verification": rule, "combine": rule == "coupled"}
        engine = self._engine(method, drafting, enforce_eager=False, enable_prefix_caching=False, **options)
        expected = generate(self._engine(method, drafting, enable_prefix_caching=False, **options), self._requests)
        launcher = engine.runner.device_state.launcher
        assert isinstance(launcher, GraphLauncher)
        for _ in range(2):
            _expect_same(generate(engine, self._requests), expected)
        expect(launcher.failure is None, f"every capture to work, not {launcher.failure}")
        expect(launcher.replays, "replays")
        return f"{launcher.replays} replays"

    def checks(self) -> Iterator[Check]:
        yield Check("a drafter, a grammar and penalties, against the CPU's plain tokens", self._against_the_cpu)
        for dtype, tolerance in (("float32", 1e-3), ("float16", 0.05), ("bfloat16", 0.3)):
            yield Check(f"logprobs in {dtype}, against the reference", partial(self._logprobs, dtype, tolerance))
        for method in PROPOSERS:
            yield Check(f"{method} against off", partial(self._proposer, method))
        yield Check("pipelined against synchronous", self._pipelined)
        narrow = "bfloat16" if self._kernels == "triton" else "float32"
        kind = "graphs" if self._device == "cuda" else "graphs, simulated,"
        for case in (("draft_model", "block", "float32"), ("eagle3", "coupled", narrow), ("ngram", "coupled", narrow)):
            yield Check(f"{kind} against eager: {', '.join(case)}", partial(self._graphs, *case))
