"""End-to-end checks on tiny models. Each compares two ways of running the engine that must give the same output."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.testing import assert_close

from surefoot.engine.core.engine import Engine
from surefoot.engine.models.generated import heads, tiny_models
from surefoot.engine.outputs import RequestOutput
from surefoot.engine.selfcheck.checks import Check, expect
from surefoot.engine.selfcheck.generating import (
    Request,
    counting_prompt,
    expect_replays,
    expect_same_tokens,
    generate,
    prompt_logprobs,
    start_small_engine,
)

_SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["the cat", "the mat"]}, "tags": {"type": "array", "items": {"type": "integer"}}},
    "required": ["name", "tags"],
}
_SAMPLING_OPTIONS: list[dict[str, Any]] = [  # one request each
    {"structured_outputs": {"json": _SCHEMA}, "frequency_penalty": 0.6, "repetition_penalty": 1.2, "top_k": 40},
    {"temperature": 0, "allowed_token_ids": [5, 6, 7]},
    {"temperature": 0.6, "top_p": 0.9, "min_tokens": 6, "logit_bias": {tiny_models.EOS: 4}},
    {"temperature": 0.5, "min_p": 0.1, "presence_penalty": -2, "bad_words": ["xyz"]},
    {"temperature": 0, "stop": ["e"]},
    {"temperature": 0, "structured_outputs": {"regex": "([a-e]{1,4} )+"}, "min_tokens": 3},
    {"speculation": False},
]
_SPECULATION_METHODS = ("ngram", "suffix", "auto", "draft_model", "eagle", "eagle3", "dspark", "dflash2")
_LOGPROB_TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.3}


class _SavedModels(NamedTuple):
    target: str
    speculative_configs: dict[str, dict[str, Any]]  # by method


def _make_requests(is_interpreted: bool) -> list[Request]:
    """Seeded requests of growing lengths. Triton's interpreter gets two short ones, as it is very slow."""
    all_options = _SAMPLING_OPTIONS[:2] if is_interpreted else _SAMPLING_OPTIONS
    length_step = 1 if is_interpreted else 13
    max_tokens = 9 if is_interpreted else 40
    return [
        Request(counting_prompt(3 + index * length_step), {"seed": index, "max_tokens": max_tokens, **options})
        for index, options in enumerate(all_options)
    ]


class GenerationChecks:
    """The checks for one device and one value of the `kernels` option. Models are saved in `folder` on first use."""

    def __init__(self, folder: Path, device: str, kernels: str) -> None:
        self._folder = folder
        self._device = device
        self._kernels = kernels
        self._uses_c_kernels = kernels not in ("triton", "reference")
        self._requests = _make_requests(is_interpreted=device == "cpu" and kernels == "triton")

    def checks(self) -> Iterator[Check]:
        yield Check(
            "generation: a draft model, a grammar and penalties give the tokens of plain decoding on the CPU",
            self._check_against_cpu,
        )
        for dtype, tolerance in _LOGPROB_TOLERANCES.items():
            name = f"generation: {dtype} logprobs match the reference kernels"
            yield Check(name, partial(self._check_logprobs, dtype, tolerance))
        for method in _SPECULATION_METHODS:
            name = f"generation: {method} speculation gives the same tokens as no speculation"
            yield Check(name, partial(self._check_speculation, method))
        yield Check("generation: pipelined steps give the same tokens as synchronous steps", self._check_pipelining)

        graphs = "CUDA graphs" if self._device == "cuda" else "simulated CUDA graphs"
        fast_dtype = "bfloat16" if self._kernels == "triton" else "float32"
        for method, rule, dtype in (
            ("draft_model", "block", "float32"),
            ("eagle3", "coupled", fast_dtype),
            ("dspark", "coupled", fast_dtype),
            ("ngram", "coupled", fast_dtype),
        ):
            name = f"generation: {graphs} give the same tokens as eager mode ({method}, {rule} rule, {dtype})"
            yield Check(name, partial(self._check_graphs, method, rule, dtype))

    def _check_against_cpu(self) -> None:
        results = generate(self._start_engine("draft_model", batch_invariant=False), self._requests)
        expect_same_tokens(results, self._cpu_results)
        expect(results[0].speculation.accepted, "some draft tokens to be accepted under the grammar")

    def _check_logprobs(self, dtype: str, tolerance: float) -> None:
        engine = self._start_engine(None, dtype=dtype, batch_invariant=False)
        reference = self._start_engine(None, dtype=dtype, batch_invariant=False, device="cpu", kernels="reference")
        assert_close(prompt_logprobs(engine), prompt_logprobs(reference), atol=tolerance, rtol=0)

    def _check_speculation(self, method: str) -> None:
        results = generate(self._start_engine(method), self._requests)
        expect_same_tokens(results, self._plain_results)
        expect(any(result.speculation.drafted for result in results), "some tokens to be drafted")

    def _check_pipelining(self) -> None:
        """The KV cache is too small to hold all the requests at once."""
        engine = self._start_engine("draft_model", async_scheduling=True, num_kv_blocks=10, max_model_len=128)
        expect_same_tokens(generate(engine, self._requests), self._plain_results)

    def _check_graphs(self, method: str, rule: str, dtype: str) -> str:
        # Under a ratio test the tokens depend on the drafts, so both engines must draft alike. Only the coupled rule
        # can therefore be pipelined, or combined with the lookup drafters.
        is_coupled = rule == "coupled"
        speculation = {"verification": rule, "combine": is_coupled}
        options: dict[str, Any] = {
            "dtype": dtype,
            "async_scheduling": is_coupled,
            "max_num_batched_tokens": 512,
            "enable_prefix_caching": False,
        }
        if self._uses_c_kernels:  # which a fake graph cannot record
            options["kernels"] = "reference"
        engine = self._start_engine(method, speculation, enforce_eager=False, **options)
        expected = generate(self._start_engine(method, speculation, **options), self._requests)
        expect_same_tokens(generate(engine, self._requests), expected)
        return expect_replays(engine)

    @cached_property
    def _plain_results(self) -> list[RequestOutput]:
        """Without speculation, on the device and kernels under test."""
        return generate(self._start_engine(None), self._requests)

    @cached_property
    def _cpu_results(self) -> list[RequestOutput]:
        """Without speculation, on the CPU, and where possible on another backend than the one under test."""
        kernels = "reference" if self._uses_c_kernels else "auto"
        engine = self._start_engine(None, device="cpu", kernels=kernels, batch_invariant=False)
        return generate(engine, self._requests)

    @cached_property
    def _models(self) -> _SavedModels:
        tokenizer = tiny_models.byte_tokenizer()
        model = tiny_models.random_model(len(tokenizer))
        target = tiny_models.save(self._folder / "target", model, tokenizer)
        configs: dict[str, dict[str, Any]] = {method: {"method": method} for method in _SPECULATION_METHODS}
        for method in ("eagle", "eagle3"):
            configs[method] = heads.save_eagle_head(self._folder / method, model, method)
        for method in ("dspark", "dflash2"):
            configs[method] = heads.save_dflash_head(self._folder / method, model, method)
        draft_model = tiny_models.perturb(model, 0.02)  # in place, so it comes last
        configs["draft_model"]["model"] = tiny_models.save(self._folder / "drafter", draft_model, tokenizer)
        return _SavedModels(target, configs)

    def _start_engine(self, method: str | None, speculation: dict[str, Any] | None = None, **overrides: Any) -> Engine:
        """Starts an engine that speculates by `method`. By default it is batch invariant, eager and synchronous.

        `speculation` adds to the speculative config, and `overrides` to the engine's.
        """
        speculative_config = None
        if method is not None:
            speculative_config = {**self._models.speculative_configs[method], "num_speculative_tokens": 3}
            speculative_config.update(speculation or {})
        options = {"speculative_config": speculative_config, "device": self._device, "kernels": self._kernels}
        return start_small_engine(self._models.target, **options | overrides)
