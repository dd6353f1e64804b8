"""Prometheus metrics. Those that vLLM also has keep its names, after the prefix."""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from surefoot.engine.core.engine import Engine
from surefoot.engine.core.engine_thread import StatsLogger
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.outputs import RequestOutput, SpeculationStats

_PREFIX, _LABEL = "surefoot:", "model_name"
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
_PHASES = {
    "e2e_request_latency": "From arrival to the last token.",
    "request_queue_time": "From arrival to the first step, grammar compiling included.",
    "request_prefill_time": "From the first step to the first token.",
    "request_decode_time": "From the first token to the last.",
    "request_inference_time": "From the first step to the last token.",
    "request_time_per_output_token": "Decode time over the tokens after the first.",
}


class Metrics(StatsLogger, Collector):
    def __init__(self, engine: Engine, model: str) -> None:
        self.registry, self._engine, self._model = CollectorRegistry(), engine, model
        self._drafts, self._drafts_lock = SpeculationStats(), threading.Lock()
        self._last_times: WeakKeyDictionary[SequenceState, float] = WeakKeyDictionary()
        scheduler, pool = engine.scheduler, engine.scheduler.pool
        self._gauge("num_requests_running", "Replies that have a slot.", lambda: len(scheduler.running))
        self._gauge("num_requests_waiting", "Replies that wait for a slot or a grammar.", lambda: engine.waiting)
        self._gauge(
            "kv_cache_usage_perc", "The share of blocks in use, from 0 to 1.", lambda: 1 - pool.free / pool.size
        )

        self.refusals = self._counter("grammar_refusals", "Requests whose constraint or tools were refused.")
        self.turned_away = self._counter("request_rejected", "Requests that found the queue full.")
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self._tokens = self._counter("generation_tokens", "Tokens generated.")
        self._cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found there.")
        self._masks = self._counter("grammar_masks", "Masks filled.")
        self._mask_seconds = self._counter("grammar_mask_seconds", "CPU time spent on them.")
        ends = Counter(
            f"{_PREFIX}request_success", "Replies ended.", [_LABEL, "finished_reason"], registry=self.registry
        )
        self._ends = {reason: ends.labels(model, reason) for reason in ("stop", "length", "abort", "error")}

        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._between = self._histogram("inter_token_latency_seconds", "Between steps that gave a reply tokens.")
        self._phases = [self._histogram(f"{name}_seconds", about) for name, about in _PHASES.items()]
        self._prompt_sizes = self._histogram("request_prompt_tokens", "Tokens in each prompt.", _TOKENS)
        self._reply_sizes = self._histogram("request_generation_tokens", "Tokens in each reply.", _TOKENS)
        compiling = self._histogram("grammar_compile_seconds", "Each compile of a grammar that was not cached.")
        engine.processor.compiler.on_compiled.append(compiling.observe)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def _gauge(self, name: str, about: str, read: Callable[[], float]) -> None:
        Gauge(_PREFIX + name, about, [_LABEL], registry=self.registry).labels(self._model).set_function(read)

    def _counter(self, name: str, about: str) -> Counter:
        return Counter(_PREFIX + name, about, [_LABEL], registry=self.registry).labels(self._model)

    def _histogram(self, name: str, about: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        return Histogram(_PREFIX + name, about, [_LABEL], registry=self.registry, buckets=buckets).labels(self._model)

    def moved(self, reply: SequenceState, tokens_before: int) -> None:
        request, output = reply.request, reply.output
        if len(output.token_ids) > tokens_before and (now := request.metrics.last_token_time) is not None:
            self._tokens.inc(len(output.token_ids) - tokens_before)
            if tokens_before:
                self._between.observe(now - self._last_times[reply])
            elif output.index == 0:
                self._count_prompt(request, now)
            self._last_times[reply] = now
        if output.finish_reason is not None:
            self._ends[output.finish_reason].inc()
            if reply.matcher is not None:
                self._masks.inc(reply.matcher.masks)
                self._mask_seconds.inc(reply.matcher.all_mask_seconds)

    def _count_prompt(self, request: RequestOutput, now: float) -> None:
        self._first_token.observe(now - request.metrics.arrival_time)
        self._prompt_tokens.inc(len(request.prompt_token_ids))
        if self._engine.config.enable_prefix_caching:
            self._cache_queries.inc(len(request.prompt_token_ids))
            self._cache_hits.inc(request.num_cached_tokens)

    def ended(self, replies: Sequence[SequenceState]) -> None:
        for request in (reply.request for reply in replies if reply.output.index == 0):
            with self._drafts_lock:
                self._drafts.add(request.speculation)
            times, lengths = request.metrics, [len(output.token_ids) for output in request.outputs]
            start, first, last = times.scheduled_time, times.first_token_time, times.last_token_time
            if start and first and last and all(out.finish_reason in ("stop", "length") for out in request.outputs):
                spans = [
                    last - times.arrival_time,
                    start - times.arrival_time,
                    first - start,
                    last - first,
                    last - start,
                ]
                spans += [(last - first) / (max(lengths) - 1)] if max(lengths) > 1 else []
                for histogram, seconds in zip(self._phases, spans, strict=False):
                    histogram.observe(seconds)
                self._prompt_sizes.observe(len(request.prompt_token_ids))
                for length in lengths:
                    self._reply_sizes.observe(length)

    def collect(self) -> Iterator[Metric]:
        """The counts that are kept elsewhere."""
        stats = SpeculationStats()
        with self._drafts_lock:
            stats.add(self._drafts)
        # Entry j is the passes that had at least j drafts.
        reaching = [stats.target_passes, *stats.drafted_by_position, *[0] * (self._engine.processor.draft_length + 1)]
        reaching = reaching[: self._engine.processor.draft_length + 2]
        yield self._family("num_preemptions", "Replies that gave up their blocks.", self._engine.scheduler.preemptions)
        yield self._family("spec_decode_num_drafts", "Passes of the target that had drafts.", reaching[1])
        for kind, total, by_position, by_source in (
            ("draft", stats.drafted, stats.drafted_by_position, stats.drafted_by_source),
            ("accepted", stats.accepted, stats.accepted_by_position, stats.accepted_by_source),
        ):
            name, about = f"spec_decode_num_{kind}_tokens", f"{kind.capitalize()} tokens"
            yield self._family(name, f"{about}.", total)
            yield self._family(f"{name}_per_pos", f"{about} by position.", dict(enumerate(by_position)), "position")
            yield self._family(f"{name}_per_source", f"{about} by source.", by_source, "source")
        counts = list(accumulate(these - longer for these, longer in pairwise(reaching)))
        lengths = HistogramMetricFamily(f"{_PREFIX}spec_decode_draft_length", "Drafts in each pass.", labels=[_LABEL])
        buckets = [*((str(float(length)), count) for length, count in enumerate(counts)), ("+Inf", stats.target_passes)]
        lengths.add_metric([self._model], buckets, stats.drafted)
        yield lengths

    def _family(self, name: str, about: str, values: int | dict[Any, int], label: str | None = None) -> Metric:
        family = CounterMetricFamily(_PREFIX + name, about, labels=[_LABEL, label] if label else [_LABEL])
        for key, value in values.items() if isinstance(values, dict) else [(None, values)]:
            family.add_metric([self._model, str(key)] if label else [self._model], value)
        return family
