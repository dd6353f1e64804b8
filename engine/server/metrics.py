"""Prometheus metrics. Those that vLLM also has keep its names, after the prefix."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.engine_thread import StatsLogger
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.outputs import RequestOutput, SpeculationStats

_PREFIX = "surefoot:"
_MODEL_LABEL = "model_name"
_SECONDS_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKEN_BUCKETS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]


class Metrics(StatsLogger, Collector):
    """One engine's metrics, in `registry`. The engine thread updates them, and any thread may collect them."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self._engine = engine
        self._model_name = model_name
        self._speculation = SpeculationStats()  # of the requests that have ended
        self._speculation_lock = threading.Lock()
        self._last_token_times: WeakKeyDictionary[SequenceState, float] = WeakKeyDictionary()

        self._gauge("num_requests_running", "Sequences that have a slot.", lambda: engine.stats().num_running)
        self._gauge(
            "num_requests_waiting", "Sequences that wait for a slot or a grammar.", lambda: engine.stats().num_waiting
        )
        self._gauge(
            "kv_cache_usage_perc", "The share of blocks in use, from 0 to 1.", lambda: engine.stats().kv_cache_usage
        )

        self.grammar_refusals = self._counter("grammar_refusals", "Requests whose constraint or tools were refused.")
        self.rejected_requests = self._counter("request_rejected", "Requests that found the queue full.")
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self._generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        self._cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._masks = self._counter("grammar_masks", "Masks filled.")
        self._mask_seconds = self._counter("grammar_mask_seconds", "CPU time spent on filling masks.")
        finished = Counter(
            f"{_PREFIX}request_success", "Sequences ended.", [_MODEL_LABEL, "finished_reason"], registry=self.registry
        )
        self._finished = {
            reason: finished.labels(model_name, reason) for reason in ("stop", "length", "abort", "error")
        }

        self._time_to_first_token = self._seconds("time_to_first_token", "From arrival to the first token.")
        self._inter_token_latency = self._seconds("inter_token_latency", "Between steps that gave a sequence tokens.")
        self._e2e_latency = self._seconds("e2e_request_latency", "From arrival to the last token.")
        self._queue_time = self._seconds(
            "request_queue_time", "From arrival to the first step, grammar compiling included."
        )
        self._prefill_time = self._seconds("request_prefill_time", "From the first step to the first token.")
        self._decode_time = self._seconds("request_decode_time", "From the first token to the last.")
        self._inference_time = self._seconds("request_inference_time", "From the first step to the last token.")
        self._time_per_output_token = self._seconds(
            "request_time_per_output_token", "Decode time over the tokens after the first."
        )
        self._prompt_lengths = self._histogram("request_prompt_tokens", "Tokens in each prompt.", _TOKEN_BUCKETS)
        self._output_lengths = self._histogram("request_generation_tokens", "Tokens in each reply.", _TOKEN_BUCKETS)
        compile_time = self._seconds("grammar_compile", "Each compile of a grammar that was not cached.")
        engine.processor.compiler.on_compiled.append(compile_time.observe)

        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def on_progress(self, seq: SequenceState, num_previous_tokens: int) -> None:
        output = seq.output
        num_new_tokens = len(output.token_ids) - num_previous_tokens
        now = seq.request.metrics.last_token_time
        if num_new_tokens > 0 and now is not None:
            self._generation_tokens.inc(num_new_tokens)
            if num_previous_tokens:
                self._inter_token_latency.observe(now - self._last_token_times[seq])
            elif output.index == 0:
                self._record_first_token(seq.request, now)
            self._last_token_times[seq] = now
        if output.finish_reason is not None:
            self._finished[output.finish_reason].inc()
            if seq.matcher is not None:
                self._masks.inc(seq.matcher.mask_timer.num_masks)
                self._mask_seconds.inc(seq.matcher.mask_timer.total_seconds)

    def on_stream_end(self, seqs: Sequence[SequenceState]) -> None:
        requests = [seq.request for seq in seqs if seq.output.index == 0]
        for request in requests:
            with self._speculation_lock:
                self._speculation.add(request.speculation)
            if all(output.finish_reason in ("stop", "length") for output in request.outputs):
                self._record_completed(request)

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics whose counts are kept outside prometheus_client: preemptions and speculation."""
        stats = SpeculationStats()
        with self._speculation_lock:
            stats.add(self._speculation)
        num_preemptions = self._engine.stats().num_preemptions
        yield self._total("num_preemptions", "Sequences that gave up their blocks.", num_preemptions)
        yield self._total("spec_decode_num_drafts", "Passes of the target that had a draft.", _passes_above(stats, 0))
        for kind, total, by_position, by_source in (
            ("draft", stats.drafted, stats.drafted_by_position, stats.drafted_by_source),
            ("accepted", stats.accepted, stats.accepted_by_position, stats.accepted_by_source),
        ):
            name = f"spec_decode_num_{kind}_tokens"
            subject = f"{kind.capitalize()} tokens"
            yield self._total(name, f"{subject}.", total)
            yield self._totals(f"{name}_per_pos", f"{subject} by position.", "position", dict(enumerate(by_position)))
            yield self._totals(f"{name}_per_source", f"{subject} by source.", "source", by_source)
        yield self._draft_length_histogram(stats)

    def _record_first_token(self, request: RequestOutput, now: float) -> None:
        self._time_to_first_token.observe(now - request.metrics.arrival_time)
        self._prompt_tokens.inc(len(request.prompt_token_ids))
        if self._engine.config.enable_prefix_caching:
            self._cache_queries.inc(len(request.prompt_token_ids))
            self._cache_hits.inc(request.num_cached_tokens)

    def _record_completed(self, request: RequestOutput) -> None:
        arrival = request.metrics.arrival_time
        scheduled = request.metrics.scheduled_time
        first_token = request.metrics.first_token_time
        last_token = request.metrics.last_token_time
        if scheduled is None or first_token is None or last_token is None:
            return
        self._e2e_latency.observe(last_token - arrival)
        self._queue_time.observe(scheduled - arrival)
        self._prefill_time.observe(first_token - scheduled)
        self._decode_time.observe(last_token - first_token)
        self._inference_time.observe(last_token - scheduled)
        lengths = [len(output.token_ids) for output in request.outputs]
        if max(lengths) > 1:
            self._time_per_output_token.observe((last_token - first_token) / (max(lengths) - 1))
        self._prompt_lengths.observe(len(request.prompt_token_ids))
        for length in lengths:
            self._output_lengths.observe(length)

    def _draft_length_histogram(self, stats: SpeculationStats) -> Metric:
        # Prometheus's buckets are cumulative: each counts the passes with at most that many draft tokens.
        buckets = [
            (str(float(length)), stats.target_passes - _passes_above(stats, length))
            for length in range(self._engine.processor.max_draft_len + 1)
        ]
        buckets.append(("+Inf", stats.target_passes))
        name = f"{_PREFIX}spec_decode_draft_length"
        family = HistogramMetricFamily(name, "Draft tokens in each pass.", labels=[_MODEL_LABEL])
        family.add_metric([self._model_name], buckets, stats.drafted)
        return family

    def _gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        gauge = Gauge(_PREFIX + name, description, [_MODEL_LABEL], registry=self.registry)
        gauge.labels(self._model_name).set_function(read)

    def _counter(self, name: str, description: str) -> Counter:
        return Counter(_PREFIX + name, description, [_MODEL_LABEL], registry=self.registry).labels(self._model_name)

    def _histogram(self, name: str, description: str, buckets: Sequence[float]) -> Histogram:
        histogram = Histogram(_PREFIX + name, description, [_MODEL_LABEL], registry=self.registry, buckets=buckets)
        return histogram.labels(self._model_name)

    def _seconds(self, name: str, description: str) -> Histogram:
        return self._histogram(f"{name}_seconds", description, _SECONDS_BUCKETS)

    def _total(self, name: str, description: str, value: int) -> Metric:
        family = CounterMetricFamily(_PREFIX + name, description, labels=[_MODEL_LABEL])
        family.add_metric([self._model_name], value)
        return family

    def _totals(self, name: str, description: str, label: str, values: Mapping[Any, int]) -> Metric:
        family = CounterMetricFamily(_PREFIX + name, description, labels=[_MODEL_LABEL, label])
        for key, value in values.items():
            family.add_metric([self._model_name, str(key)], value)
        return family


def _passes_above(stats: SpeculationStats, draft_length: int) -> int:
    """The number of the target's passes that had more than `draft_length` draft tokens."""
    counts = stats.drafted_by_position
    return counts[draft_length] if draft_length < len(counts) else 0
