"""Times a model of Llama 3 8B's shape, with generated weights, and the logits path."""

import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.engine import Engine
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.selfcheck import tiny_models
from surefoot.engine.selfcheck.checks import Check, Skipped
from surefoot.engine.selfcheck.generated import GeneratedCheckpoint, transformers_model, weight_shapes
from surefoot.engine.selfcheck.logits_checks import copied, random_case, random_words, users_of
from surefoot.engine.startup.build import start_engine
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.kernels.paging import blocks_for
from surefoot.kernels.runtime.cuda_graphs import CudaCapture
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.runtime.memory import Stopwatch
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import Masks, Rule
from surefoot.sampling.params import SamplingParams
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.sampling.state import SamplingMetadata
from surefoot.spec_decode.device_state import Capacity, DeviceState
from surefoot.spec_decode.verifier import verify

_BATCHES = (1, 8, 64)
_PROMPT, _WARM_UP, _STEPS = 128, 8, 40
_SEQUENCES, _DRAFTS = 64, 4


def _median_seconds(device: torch.device, action: Callable[[], object], prepare: Callable[[], object]) -> float:
    watches = []
    for _ in range(9):
        prepare()
        watches.append(Stopwatch(device))
        action()
        watches[-1].stop()
    return statistics.median(watch.seconds for watch in watches)


class Timings:
    def __init__(self, folder: Path, device: torch.device, shape: dict[str, int]) -> None:
        self._folder, self._device = folder / "large", device
        self._config = transformers.AutoConfig.for_model("llama", **shape)
        self._loaded: dict[str, Any] = {}  # one model at a time, so that a small card has room

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        return weight_shapes(self._config)

    @cached_property
    def _bandwidth(self) -> float:
        """Bytes a second: the better of a read and a copy."""
        source, target = torch.zeros((2, 1 << (28 if self._device.type == "cuda" else 22)), device=self._device)
        actions = (source.sum, 1), (partial(target.copy_, source), 2)
        return int(source.nbytes) / min(_median_seconds(self._device, action, int) / moved for action, moved in actions)

    def _floor(self, batch: int) -> float:
        """Seconds to read the weights and the cache once."""
        config = self._config
        weights = sum(shape.numel() for name, shape in self._shapes.items() if "embed" not in name)
        cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return float(2 * (weights + batch * cached * (_PROMPT + _WARM_UP + _STEPS / 2)) / self._bandwidth)

    def _only(self, name: str, load: Callable[[], Any]) -> Any:
        if name not in self._loaded:
            self._loaded.clear()
            gc.collect()
            if (needed := 2.6 * sum(shape.numel() for shape in self._shapes.values())) > free_bytes(self._device):
                raise Skipped(f"it needs {needed / 1e9:.0f} GB of free memory")
            self._loaded[name] = load()
        return self._loaded[name]

    def _start(self) -> Engine:
        self._config.save_pretrained(self._folder)
        tiny_models.byte_tokenizer().save_pretrained(self._folder)
        file = self._folder / "tokenizer.json"
        saved = json.loads(file.read_text())
        vocabulary = saved["model"]["vocab"]
        vocabulary |= {f"t{token}": token for token in range(len(vocabulary), self._config.vocab_size)}
        file.write_text(json.dumps(saved))
        blocks = max(max(_BATCHES) * blocks_for(256), blocks_for(self._config.max_position_embeddings))
        options: dict[str, Any] = {"speculative_config": "off", "device": str(self._device), "num_kv_blocks": blocks}
        return start_engine(GeneratedCheckpoint(self._folder, self._device), EngineConfig(**options))

    def _wait(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def _step_seconds(self, step: Callable[[], object]) -> float:
        for _ in range(_WARM_UP):
            step()
        started = self._wait()
        for _ in range(_STEPS):
            step()
        return (self._wait() - started) / _STEPS

    def _rate(self, batch: int, seconds: float) -> str:
        return f"{batch / seconds:.1f} tok/s, {self._floor(batch) / seconds:.0%} of the bandwidth floor"

    def _ours(self, batch: int) -> str:
        engine: Engine = self._only("ours", self._start)
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=256 - _PROMPT)
        prompts = torch.randint(self._config.vocab_size, (batch, _PROMPT)).tolist()
        replies = [reply for prompt in prompts for reply in engine.add(EncodedPrompt(None, prompt), params)]
        while not all(reply.output.token_ids or reply.output.finish_reason for reply in replies):
            engine.step()
        figures = self._rate(batch, self._step_seconds(engine.step)) + self._idleness(engine.step)
        for reply in replies:
            if reply.request.error is not None:
                raise reply.request.error
        engine.abort(replies)
        return figures

    def _idleness(self, step: Callable[[], object]) -> str:
        """The gaps between kernels, as the profiler sees them."""
        if self._device.type != "cuda":
            return ""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(20):
                step()
            self._wait()
        spans = [event.time_range for event in profile.events() if event.device_type.name == "CUDA"]
        if not spans:
            return "; the profiler saw no kernels"
        whole = max(span.end for span in spans) - min(span.start for span in spans)
        return f", idle {max(0, 1 - sum(span.elapsed_us() for span in spans) / whole):.1%} of the time"

    @torch.inference_mode()
    def _theirs(self, batch: int) -> str:
        model = self._only("theirs", partial(transformers_model, self._config, self._device))
        prompts = torch.randint(self._config.vocab_size, (batch, _PROMPT), device=self._device)

        def seconds(count: int) -> float:
            started, lengths = self._wait(), {"min_new_tokens": count, "max_new_tokens": count}
            model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, pad_token_id=0, **lengths)
            return self._wait() - started

        _, long, short = map(seconds, (_WARM_UP + _STEPS, _WARM_UP + _STEPS, _WARM_UP))  # the first is a warm-up
        return self._rate(batch, (long - short) / _STEPS)

    @torch.inference_mode()
    def _logits_path(self, choice: str, rule: Rule) -> str:
        """A mask, penalties, top-k, top-p and the verifier."""
        self._loaded.clear()
        gc.collect()
        device, vocab = self._device, self._config.vocab_size
        device_state = DeviceState(
            select_kernels(device, choice), Launcher(device), Capacity(_SEQUENCES, 512, vocab, 0)
        )
        params = SamplingParams(temperature=0.8, top_k=50, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.3)
        sampling = SamplingMetadata(params, seed=0, prompt_length=128, coupled=rule == Rule.COUPLED)
        for slot in range(_SEQUENCES):
            device_state.state.admit(slot, torch.randint(vocab, (256,)).tolist(), sampling)
        case = random_case(vocab, [_DRAFTS] * _SEQUENCES, [rule] * _SEQUENCES)
        case = copied(case._replace(greedy=torch.zeros_like(case.greedy)), device)
        row = torch.arange(len(case.scores))
        masks = Masks(random_words(len(row), vocab) | random_words(len(row), vocab), row)
        rows = copied(LogitRows(row // (_DRAFTS + 1), row % (_DRAFTS + 1), masks), device)
        logits, needs, users = case.scores.clone(), PipelineFlags.of([sampling], _DRAFTS), users_of(case)

        def path() -> list[Any]:
            device_state.pipeline(case.scores, rows, needs)
            return [verify(device_state.kernels, case, users)]

        path()
        action = CudaCapture()(path) if device.type == "cuda" else path
        return f"{_median_seconds(device, action, partial(case.scores.copy_, logits)) * 1e3:.2f} ms"

    def checks(self) -> Iterator[Check]:
        yield Check("memory bandwidth", lambda: f"{self._bandwidth / 1e9:.0f} GB/s")
        for name, side in (("surefoot", self._ours), ("transformers", self._theirs)):
            for batch in _BATCHES:
                yield Check(f"{name}, decoding a batch of {batch}", partial(side, batch))
        size = f"{_SEQUENCES} x {_DRAFTS + 1} rows of {self._config.vocab_size:,}"
        for rule in (Rule.COUPLED, Rule.BLOCK):
            for choice in ("auto", "reference"):
                name = f"logits path, {size}, {rule.name.lower()} rule, {choice} kernels"
                yield Check(name, partial(self._logits_path, choice, rule))
