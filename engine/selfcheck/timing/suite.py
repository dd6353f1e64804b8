"""The timings of `surefoot selfcheck --bench`, as checks that each give a line and add to a report."""

import gc
import random
import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.models.generated.full_size import transformers_model, weight_shapes
from surefoot.engine.selfcheck.checks import Check, Skipped
from surefoot.engine.selfcheck.timing import kernels, recording
from surefoot.engine.selfcheck.timing.engines import CONFIG_NAMES, SteeredEngines
from surefoot.engine.selfcheck.timing.report import Report
from surefoot.engine.selfcheck.timing.traffic import KINDS, Kind, Traffic
from surefoot.engine.startup.free_memory import free_bytes
from surefoot.kernels.random_weights import SAMPLE_SPECS
from surefoot.kernels.runtime.cuda_graphs import GraphLauncher
from surefoot.kernels.select import select_kernels
from surefoot.kernels.types import Rule
from surefoot.sampling.params import SamplingParams

_TRAFFIC_TOKENS = {1: 800, 8: 4000, 64: 20_000}  # by batch size: a few seconds of each on an H100
_PREFILL_LENS = (512, 2048, 8000)
_ATTENTION_CASES = {  # each sequence's rows, and its length with them
    "64 sequences of 1k": [(1, 1024)] * 64,
    "the same with 4 draft tokens each": [(5, 1024)] * 64,
    "one of 32k": [(1, 32_768)],
    "one of 32k among 63 of 512": [(1, 32_768), *[(1, 512)] * 63],
    "a prefill chunk of 449 beside 63 of 1k": [(449, 1024), *[(1, 1024)] * 63],
    "a prefill of 4k": [(4096, 4096)],
}
_GEMM_ROWS = (1, 16, 64, 256, 2048)
_GEMM_FORMAT = "q4_k"
_GEMM_BITS_PER_WEIGHT = 4.5  # with its scales and offsets, in a file

# Plain decoding.
_PROMPT_LEN = 128
_WARMUP_STEPS = 8
_TIMED_STEPS = 40

_BYTES_PER_ELEMENT = 2  # the weights and the KV cache are bfloat16
_BYTES_NEEDED_PER_WEIGHT = 3.7  # leaves room for a head, the KV cache and the graphs


class Timings:
    """The timings of one model's shape on one device. One model is loaded at a time, so that a small GPU has room."""

    def __init__(self, folder: Path, device: torch.device, model_config: dict[str, Any]) -> None:
        self._folder = folder
        self._device = device
        self._config = transformers.AutoConfig.for_model(**model_config)
        rows = recording.read_recording(recording.BUILT_IN_RECORDING)
        self._tokenizer, self._replies = recording.with_own_tokenizer(rows, self._config.vocab_size // 2)
        self._engines: SteeredEngines | None = None
        self._engine: Engine | None = None
        self._transformers_model: Any = None
        device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.report = Report({"device": device_name, "torch": torch.__version__})

    def checks(self) -> Iterator[Check]:
        yield Check("memory bandwidth", self._report_bandwidth)
        for name, seqs in _ATTENTION_CASES.items():
            yield Check(f"attention, {name}", partial(self._time_attention, name, seqs))
        for rows in _GEMM_ROWS:
            yield Check(f"4-bit GEMM, {rows} rows", partial(self._time_gemm, rows))
        size = f"{kernels.PIPELINE_SEQS} x {kernels.PIPELINE_DRAFT_LEN + 1} rows of {self._config.vocab_size:,}"
        for rule in (Rule.COUPLED, Rule.BLOCK):
            for backend in ("auto", "reference"):
                name = f"logits pipeline and verifier, {size}, {rule.name.lower()} rule, {backend} kernels"
                yield Check(name, partial(self._time_logits_pipeline, backend, rule))
        for config in CONFIG_NAMES:
            yield from self._engine_checks(config)
        for batch_size in _TRAFFIC_TOKENS:
            yield Check(f"transformers, decoding a batch of {batch_size}", partial(self._time_transformers, batch_size))

    def _engine_checks(self, config: str) -> Iterator[Check]:
        yield Check(f"{config}, starting", partial(self._start_engine, config))
        if config == "off":
            for batch_size in _TRAFFIC_TOKENS:
                yield Check(f"off, decoding a batch of {batch_size}", partial(self._time_decoding, batch_size))
            for length in _PREFILL_LENS:
                yield Check(f"off, prefill of {length} tokens", partial(self._time_prefill, length))
        for kind in KINDS:
            for batch_size in _TRAFFIC_TOKENS:
                name = f"{config}, {kind} traffic, batch of {batch_size}"
                yield Check(name, partial(self._time_traffic, config, kind, batch_size))

    def _report_bandwidth(self) -> str:
        self.report.add("bandwidth", bytes_per_second=self._bandwidth)
        return f"{self._bandwidth / 1e9:.0f} GB/s"

    def _time_attention(self, name: str, seqs: Sequence[tuple[int, int]]) -> str:
        config = self._config
        seconds = kernels.attention_seconds(select_kernels(self._device, "auto"), config, seqs)
        kv_bytes = sum(length for _, length in seqs) * self._kv_bytes_per_token / config.num_hidden_layers
        flops = sum(rows * (length - rows / 2) for rows, length in seqs) * 4 * config.hidden_size
        self.report.add("attention", case=name, seconds=seconds, kv_bytes=kv_bytes, flops=flops)
        rates = f"{kv_bytes / seconds / 1e9:.0f} GB/s, {flops / seconds / 1e12:.0f} TFLOP/s"
        return f"{seconds * 1e6:.0f} us a layer, {rates}"

    def _time_gemm(self, rows: int) -> str:
        """Times the MLP's down projection, which is narrow, against the same layer in bfloat16."""
        outputs, inputs = self._config.hidden_size, self._config.intermediate_size
        backend = select_kernels(self._device, "auto")
        seconds = kernels.gemm_seconds(backend, SAMPLE_SPECS[_GEMM_FORMAT], outputs, inputs, rows)
        dense_seconds = kernels.gemm_seconds(backend, None, outputs, inputs, rows)
        weight_bytes = outputs * inputs * _GEMM_BITS_PER_WEIGHT / 8
        flops = 2 * rows * outputs * inputs
        figures = {"seconds": seconds, "bfloat16_seconds": dense_seconds, "weight_bytes": weight_bytes, "flops": flops}
        self.report.add("gemm", format=_GEMM_FORMAT, rows=rows, **figures)
        rates = f"{weight_bytes / seconds / 1e9:.0f} GB/s, {flops / seconds / 1e12:.0f} TFLOP/s"
        return f"{seconds * 1e6:.0f} us, {rates}, {dense_seconds / seconds:.2f} times bfloat16's speed"

    def _time_logits_pipeline(self, backend: str, rule: Rule) -> str:
        seconds = kernels.logits_pipeline_seconds(select_kernels(self._device, backend), self._config.vocab_size, rule)
        self.report.add("logits_pipeline", kernels=backend, rule=rule.name.lower(), seconds=seconds)
        return f"{seconds * 1e3:.2f} ms"

    def _start_engine(self, config: str) -> str:
        self._close_engine()
        if self._engines is None:
            self._check_memory()
            tokenizer = recording.padded_tokenizer(self._tokenizer, self._config.vocab_size)
            self._engines = SteeredEngines(self._folder, self._device, self._config, tokenizer, self._replies)
        started = self._synchronized_time()
        self._engine = self._engines.start(config)
        seconds = self._synchronized_time() - started
        gc.freeze()  # as the server does, or each full collection walks all that has been imported
        launcher = self._engine.runner.device_state.launcher
        num_graphs = launcher.num_graphs if isinstance(launcher, GraphLauncher) else 0
        self.report.add("start", config=config, seconds=seconds, graphs=num_graphs)
        return f"{num_graphs} graphs, {seconds:.1f} s"

    def _time_traffic(self, config: str, kind: Kind, batch_size: int) -> str:
        traffic = Traffic(self._started_engine(), self._replies, kind, batch_size, caches_prompts=True)
        try:
            traffic.warm_up(_TRAFFIC_TOKENS[batch_size] // 4)
            traffic.run(_TRAFFIC_TOKENS[batch_size])
        finally:
            traffic.stop()
        figures = traffic.totals.figures()
        self.report.add("traffic", traffic=kind, batch=batch_size, config=config, **figures)
        return f"{figures['tokens_per_second']:,.0f} tok/s"

    def _time_prefill(self, length: int) -> str:
        engine = self._started_engine()
        for _ in range(2):  # the second counts
            started = self._synchronized_time()
            self._add_random_prompt(length, max_tokens=1)
            while engine.is_busy:
                engine.step()
            seconds = self._synchronized_time() - started
        self.report.add("prefill", tokens=length, seconds=seconds)
        return f"{seconds * 1e3:.1f} ms, {length / seconds:,.0f} tok/s"

    def _time_decoding(self, batch_size: int) -> str:
        engine = self._started_engine()
        seqs = [self._add_random_prompt(_PROMPT_LEN, max_tokens=_PROMPT_LEN) for _ in range(batch_size)]
        while not all(seq.output.token_ids or seq.output.finish_reason for seq in seqs):  # prefill
            engine.step()
        for _ in range(_WARMUP_STEPS):
            engine.step()
        started = self._synchronized_time()
        for _ in range(_TIMED_STEPS):
            engine.step()
        seconds = self._synchronized_time() - started
        for seq in seqs:
            if seq.request.error is not None:
                raise seq.request.error
        engine.abort(seqs)
        return self._report_decoding("surefoot", batch_size, seconds / _TIMED_STEPS)

    @torch.inference_mode()
    def _time_transformers(self, batch_size: int) -> str:
        if self._transformers_model is None:
            self._engines = None
            self._close_engine()
            self._check_memory()
            self._transformers_model = transformers_model(self._config, self._device)
        model = self._transformers_model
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
        return self._report_decoding("transformers", batch_size, (long_seconds - short_seconds) / _TIMED_STEPS)

    def _report_decoding(self, engine: str, batch_size: int, step_seconds: float) -> str:
        """Compares a step with the bandwidth floor: the time that it takes to read the weights and KV cache once."""
        num_weights = sum(shape.numel() for name, shape in weight_shapes(self._config).items() if "embed" not in name)
        mean_seq_len = _PROMPT_LEN + _WARMUP_STEPS + _TIMED_STEPS / 2
        step_bytes = _BYTES_PER_ELEMENT * num_weights + batch_size * mean_seq_len * self._kv_bytes_per_token
        efficiency = step_bytes / self._bandwidth / step_seconds
        speed = batch_size / step_seconds
        self.report.add("decoding", engine=engine, batch=batch_size, tokens_per_second=speed, floor_share=efficiency)
        return f"{speed:.1f} tok/s, {efficiency:.0%} of the bandwidth floor"

    def _add_random_prompt(self, length: int, max_tokens: int) -> SequenceState:
        prompt = random.choices(range(self._config.vocab_size), k=length)
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens)
        return self._started_engine().add(EncodedPrompt(None, prompt), params)[0]

    def _started_engine(self) -> Engine:
        if self._engine is None:
            raise Skipped("the engine did not start")
        return self._engine

    def _close_engine(self) -> None:
        gc.unfreeze()
        if self._engine is not None:
            self._engine.close()
        self._engine = None
        gc.collect()

    def _check_memory(self) -> None:
        needed = _BYTES_NEEDED_PER_WEIGHT * sum(shape.numel() for shape in weight_shapes(self._config).values())
        if needed > free_bytes(self._device):
            raise Skipped(f"the model needs {needed / 1e9:.0f} GB of free memory")

    def _synchronized_time(self) -> float:
        """The time once the device has finished its queued work."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    @property
    def _kv_bytes_per_token(self) -> int:
        config = self._config
        return int(_BYTES_PER_ELEMENT * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim)

    @cached_property
    def _bandwidth(self) -> float:
        return kernels.memory_bandwidth(self._device)
