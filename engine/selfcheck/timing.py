"""`surefoot selfcheck --bench`: times decoding on a full-size model with random weights, and the logits pipeline."""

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
from surefoot.engine.models.generated import tiny_models
from surefoot.engine.models.generated.full_size import GeneratedCheckpoint, transformers_model, weight_shapes
from surefoot.engine.selfcheck.checks import Check, Skipped
from surefoot.engine.selfcheck.random_inputs import copy_to, random_bitmasks, random_verify_batch, sequences_by_rule
from surefoot.engine.startup.build import start_engine
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.kernels.paging import blocks_for
from surefoot.kernels.runtime.cuda_graphs import CudaCapture
from surefoot.kernels.runtime.device import Stopwatch
from surefoot.kernels.runtime.launcher import Launcher
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import Masks, Rule
from surefoot.sampling.device_state import DeviceState
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.sampling.params import SamplingParams
from surefoot.sampling.pipeline import LogitRows, PipelineFlags
from surefoot.spec_decode.verifier import verify

_BATCH_SIZES = (1, 8, 64)
_PROMPT_LEN = 128
_MAX_SEQ_LEN = 256
_WARMUP_STEPS = 8
_TIMED_STEPS = 40
_PROFILED_STEPS = 20
_REPEATS = 9  # of a short measurement, whose median is reported

_BYTES_PER_ELEMENT = 2  # the weights and the KV cache are bfloat16
_BYTES_NEEDED_PER_WEIGHT = 2.6  # leaves room for the KV cache and the activations

# The batch on which the logits pipeline is timed.
_PIPELINE_SEQS = 64
_PIPELINE_DRAFT_LEN = 4


def _median_seconds(
    device: torch.device, action: Callable[[], object], reset: Callable[[], object] = lambda: None
) -> float:
    """The median time of `action` on the device. `reset` runs before each repeat, and is not timed."""
    stopwatches = []
    for _ in range(_REPEATS):
        reset()
        stopwatch = Stopwatch(device)
        action()
        stopwatch.stop()
        stopwatches.append(stopwatch)
    return statistics.median(stopwatch.seconds for stopwatch in stopwatches)


def _save_tokenizer(folder: Path, vocab_size: int) -> None:
    """Saves the tiny tokenizer, padded to `vocab_size` with made-up tokens."""
    tiny_models.byte_tokenizer().save_pretrained(folder)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"t{token_id}": token_id for token_id in range(len(vocab), vocab_size)}
    path.write_text(json.dumps(tokenizer))


class Timings:
    """Checks that each return a measurement."""

    def __init__(self, folder: Path, device: torch.device, model_config: dict[str, Any]) -> None:
        self._folder = folder / "large"
        self._device = device
        self._config = transformers.AutoConfig.for_model(**model_config)
        self._loaded: dict[str, Any] = {}  # at most one model, so that a small GPU has room

    def checks(self) -> Iterator[Check]:
        yield Check("memory bandwidth", lambda: f"{self._bandwidth / 1e9:.0f} GB/s")
        for name, time_decoding in (("surefoot", self._time_surefoot), ("transformers", self._time_transformers)):
            for batch_size in _BATCH_SIZES:
                yield Check(f"{name}, decoding a batch of {batch_size}", partial(time_decoding, batch_size))
        size = f"{_PIPELINE_SEQS} x {_PIPELINE_DRAFT_LEN + 1} rows of {self._config.vocab_size:,}"
        for rule in (Rule.COUPLED, Rule.BLOCK):
            for kernels in ("auto", "reference"):
                name = f"logits pipeline and verifier, {size}, {rule.name.lower()} rule, {kernels} kernels"
                yield Check(name, partial(self._time_logits_pipeline, kernels, rule))

    def _time_surefoot(self, batch_size: int) -> str:
        engine: Engine = self._load("surefoot", self._start_engine)
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=_MAX_SEQ_LEN - _PROMPT_LEN)
        prompts = torch.randint(self._config.vocab_size, (batch_size, _PROMPT_LEN)).tolist()
        seqs = [seq for prompt in prompts for seq in engine.add(EncodedPrompt(None, prompt), params)]
        while not all(seq.output.token_ids or seq.output.finish_reason for seq in seqs):  # prefill
            engine.step()
        report = self._describe_speed(batch_size, self._seconds_per_step(engine))
        if self._device.type == "cuda":
            report += self._describe_idle_time(engine)
        for seq in seqs:
            if seq.request.error is not None:
                raise seq.request.error
        engine.abort(seqs)
        return report

    @torch.inference_mode()
    def _time_transformers(self, batch_size: int) -> str:
        model = self._load("transformers", partial(transformers_model, self._config, self._device))
        prompts = torch.randint(self._config.vocab_size, (batch_size, _PROMPT_LEN), device=self._device)

        def time_generate(num_tokens: int) -> float:
            started = self._synchronized_time()
            model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=False,
                pad_token_id=0,
                min_new_tokens=num_tokens,
                max_new_tokens=num_tokens,
            )
            return self._synchronized_time() - started

        time_generate(_WARMUP_STEPS + _TIMED_STEPS)  # a warm-up
        # The difference between a long and a short generation leaves out the prefill.
        long_seconds = time_generate(_WARMUP_STEPS + _TIMED_STEPS)
        short_seconds = time_generate(_WARMUP_STEPS)
        return self._describe_speed(batch_size, (long_seconds - short_seconds) / _TIMED_STEPS)

    @torch.inference_mode()
    def _time_logits_pipeline(self, kernels: str, rule: Rule) -> str:
        """Times a bitmask, penalties, top-k, top-p and the verifier together. On a GPU they run as one CUDA graph."""
        self._unload()
        device = self._device
        vocab = self._config.vocab_size
        device_state = DeviceState(
            select_kernels(device, kernels),
            Launcher(device),
            _PIPELINE_SEQS,
            2 * _MAX_SEQ_LEN,
            vocab,
            _PIPELINE_DRAFT_LEN,
        )
        params = SamplingParams(temperature=0.8, top_k=50, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.3)
        sampling = SamplingMetadata(params, seed=0, prompt_length=_PROMPT_LEN, rule=rule)
        for slot in range(_PIPELINE_SEQS):
            device_state.slot_state.admit(slot, torch.randint(vocab, (_MAX_SEQ_LEN,)).tolist(), sampling)

        batch = random_verify_batch(vocab, [_PIPELINE_DRAFT_LEN] * _PIPELINE_SEQS, [rule] * _PIPELINE_SEQS)
        batch = copy_to(batch._replace(greedy=torch.zeros_like(batch.greedy)), device)
        row = torch.arange(len(batch.scores))
        masks = Masks(random_bitmasks(len(row), vocab) | random_bitmasks(len(row), vocab), row)  # 3 tokens in 4
        rows_per_seq = _PIPELINE_DRAFT_LEN + 1
        logit_rows = copy_to(LogitRows(row // rows_per_seq, row % rows_per_seq, masks), device)
        flags = PipelineFlags.of([sampling], _PIPELINE_DRAFT_LEN)
        seqs_by_rule = sequences_by_rule(batch)
        reset_logits = partial(batch.scores.copy_, batch.scores.clone())  # the pipeline works in place

        def run() -> list[Any]:
            device_state.logits_pipeline(batch.scores, logit_rows, flags)
            return [verify(device_state.kernels, batch, seqs_by_rule)]

        run()  # compiles the kernels
        action = CudaCapture()(run) if device.type == "cuda" else run
        return f"{_median_seconds(device, action, reset_logits) * 1e3:.2f} ms"

    def _load(self, name: str, load: Callable[[], Any]) -> Any:
        """Returns the model of this name. Unless it is already loaded, it replaces the one that is."""
        if name not in self._loaded:
            self._unload()
            needed = _BYTES_NEEDED_PER_WEIGHT * sum(shape.numel() for shape in self._weight_shapes.values())
            if needed > free_bytes(self._device):
                raise Skipped(f"the model needs {needed / 1e9:.0f} GB of free memory")
            self._loaded[name] = load()
        return self._loaded[name]

    def _unload(self) -> None:
        self._loaded.clear()
        gc.collect()

    def _start_engine(self) -> Engine:
        self._config.save_pretrained(self._folder)
        _save_tokenizer(self._folder, self._config.vocab_size)
        # The KV cache must hold the largest batch, and also one sequence of the model's full length.
        num_blocks = max(max(_BATCH_SIZES) * blocks_for(_MAX_SEQ_LEN), blocks_for(self._config.max_position_embeddings))
        options: dict[str, Any] = {
            "speculative_config": "off",
            "device": str(self._device),
            "num_kv_blocks": num_blocks,
        }
        return start_engine(GeneratedCheckpoint(self._folder, self._device), EngineConfig(**options))

    def _synchronized_time(self) -> float:
        """The time once the device has finished its queued work."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def _seconds_per_step(self, engine: Engine) -> float:
        for _ in range(_WARMUP_STEPS):
            engine.step()
        started = self._synchronized_time()
        for _ in range(_TIMED_STEPS):
            engine.step()
        return (self._synchronized_time() - started) / _TIMED_STEPS

    def _describe_speed(self, batch_size: int, step_seconds: float) -> str:
        efficiency = self._min_step_seconds(batch_size) / step_seconds
        return f"{batch_size / step_seconds:.1f} tok/s, {efficiency:.0%} of the bandwidth floor"

    def _describe_idle_time(self, engine: Engine) -> str:
        """Profiles some steps, and gives the share of the time that the GPU spent between kernels."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(_PROFILED_STEPS):
                engine.step()
            torch.cuda.synchronize(self._device)
        spans = [event.time_range for event in profile.events() if event.device_type.name == "CUDA"]
        if not spans:
            return "; the profiler saw no kernels"
        total_us = max(span.end for span in spans) - min(span.start for span in spans)
        busy_us = sum(span.elapsed_us() for span in spans)
        return f", GPU idle {max(0, 1 - busy_us / total_us):.1%} of the time"

    def _min_step_seconds(self, batch_size: int) -> float:
        """The bandwidth floor: the time that it takes to read the weights and the KV cache once."""
        config = self._config
        num_weights = sum(shape.numel() for name, shape in self._weight_shapes.items() if "embed" not in name)
        kv_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        mean_seq_len = _PROMPT_LEN + _WARMUP_STEPS + _TIMED_STEPS / 2
        step_bytes = _BYTES_PER_ELEMENT * (num_weights + batch_size * kv_per_token * mean_seq_len)
        return float(step_bytes / self._bandwidth)

    @cached_property
    def _bandwidth(self) -> float:
        """Bytes a second, from a read or from a copy, whichever is faster. A copy moves each byte twice."""
        num_floats = 1 << 28 if self._device.type == "cuda" else 1 << 22
        source, destination = torch.zeros((2, num_floats), device=self._device)
        read_seconds = _median_seconds(self._device, source.sum)
        copy_seconds = _median_seconds(self._device, partial(destination.copy_, source))
        return int(source.nbytes) / min(read_seconds, copy_seconds / 2)

    @cached_property
    def _weight_shapes(self) -> dict[str, torch.Size]:
        return weight_shapes(self._config)
