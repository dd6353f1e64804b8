"""End-to-end checks on tiny models with recurrent states, with windows that free their blocks, and with experts."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.testing import assert_close

from surefoot.engine.core.engine import Engine
from surefoot.engine.models.generated import heads, tiny_models
from surefoot.engine.models.generated.tiny_families import TINY_FAMILIES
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
from surefoot.kernels.paging import BLOCK_SIZE

_FAMILIES = ("Qwen3.5", "Gemma 4, small", "gpt-oss")  # a hybrid, a windowed model and a mixture of experts
_FAMILIES_WITH_MTP = ("Qwen3.5", "Gemma 4, small")
_LOGPROB_TOLERANCE = 1e-3
_DRAFTER_NOISE = 0.008  # so that even a few draft tokens have both outcomes


class FamilyChecks:
    """The checks of one of `TINY_FAMILIES`, in float32. Its models are saved in `folder` on first use."""

    def __init__(self, family: str, folder: Path, device: str, kernels: str) -> None:
        self._family = family
        self._folder = folder / family
        self._device = device
        self._kernels = kernels
        # The second prompt starts with the first. The interpreter gets just enough for one cached block.
        is_interpreted = device == "cpu" and kernels == "triton"
        length, max_tokens = (BLOCK_SIZE + 2, 5) if is_interpreted else (3 * BLOCK_SIZE + 2, 16)
        options = {"max_tokens": max_tokens, "ignore_eos": True}
        self._requests = [Request(counting_prompt(length + seed), {"seed": seed, **options}) for seed in range(2)]

    def checks(self) -> Iterator[Check]:
        name = f"generation, {self._family}"
        graphs = "CUDA graphs" if self._device == "cuda" else "simulated CUDA graphs"
        yield Check(f"{name}: logprobs match the reference kernels", self._check_logprobs)
        yield Check(f"{name}: speculation, pipelining and a cached prefix change no token", self._check_eager)
        yield Check(f"{name}: nor do they in {graphs}", self._check_graphs)
        if self._family in _FAMILIES_WITH_MTP:
            yield Check(f"{name}: nor does its MTP head in {graphs}", self._check_mtp)

    def _check_logprobs(self) -> None:
        engine = self._start_engine(batch_invariant=False)
        reference = self._start_engine(device="cpu", kernels="reference")
        assert_close(prompt_logprobs(engine), prompt_logprobs(reference), atol=_LOGPROB_TOLERANCE, rtol=0)

    def _check_eager(self) -> None:
        self._compare_with_plain()

    def _check_graphs(self) -> str:
        return expect_replays(self._compare_with_plain(**self._graph_options))

    def _check_mtp(self) -> str:
        model = self._random_model()
        if self._family == "Qwen3.5":
            speculation = heads.add_mtp_head(Path(self._models[0]), model)
        else:
            speculation = heads.save_assistant(self._folder / "assistant", heads.random_assistant(model, 4))
        speculation |= {"num_speculative_tokens": 2, "combine": False}
        engine = self._start_engine(speculative_config=speculation, async_scheduling=True, **self._graph_options)
        results = generate(engine, self._requests[:1])
        expect_same_tokens(results, self._plain_results[:1])
        expect(results[0].speculation.drafted, "some tokens to be drafted")
        return expect_replays(engine)

    @property
    def _graph_options(self) -> dict[str, Any]:
        kernels = "triton" if self._kernels == "triton" else "reference"  # a fake graph cannot record the C kernels
        return {"enforce_eager": False, "kernels": kernels}

    def _compare_with_plain(self, **options: Any) -> Engine:
        """Runs one request after the other, pipelined and with a draft model of the same family."""
        speculation = {"method": "draft_model", "model": self._models[1], "num_speculative_tokens": 2}
        engine = self._start_engine(speculative_config=speculation, async_scheduling=True, **options)
        results = [result for request in self._requests for result in generate(engine, [request])]
        expect_same_tokens(results, self._plain_results)
        expect(results[1].num_cached_tokens, "the second request to start from the first one's cache")
        expect(any(result.speculation.accepted for result in results), "some draft tokens to be accepted")
        return engine

    @cached_property
    def _plain_results(self) -> list[RequestOutput]:
        return generate(self._start_engine(enable_prefix_caching=False), self._requests)

    @cached_property
    def _models(self) -> tuple[str, str]:
        """The folders of the target and of the draft model."""
        tokenizer = tiny_models.byte_tokenizer()
        model = self._random_model()
        target = tiny_models.save(self._folder / "target", model, tokenizer)
        draft_model = tiny_models.perturb(model, _DRAFTER_NOISE)
        return target, tiny_models.save(self._folder / "drafter", draft_model, tokenizer)

    def _random_model(self) -> Any:
        return tiny_models.random_model(len(tiny_models.byte_tokenizer()), **TINY_FAMILIES[self._family])

    def _start_engine(self, **overrides: Any) -> Engine:
        options = {"speculative_config": None, "device": self._device, "kernels": self._kernels, "dtype": "float32"}
        return start_small_engine(self._models[0], **options | overrides)


def family_checks(folder: Path, device: str, kernels: str) -> Iterator[Check]:
    """The checks for one device and one value of the `kernels` option."""
    for family in _FAMILIES:
        yield from FamilyChecks(family, folder, device, kernels).checks()
