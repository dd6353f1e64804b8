"""Turns a scenario's runs into each server's figure, and the best figure that the hardware allows."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.bench.common.model_size import ModelSize
from surefoot.bench.online.load import LoadLevel
from surefoot.bench.online.summary import LatencyLimits, summarise
from surefoot.bench.race.runs import ScenarioTimings, ServerRun
from surefoot.bench.race.scenarios import Comparison, Metric, Scenario
from surefoot.bench.race.servers import SUREFOOT, SUREFOOT_BF16, SUREFOOT_NO_DRAFT_MODEL
from surefoot.kernels.quantization import INT8

_BYTES_PER_INT8_WEIGHT = 1 + 2 / INT8.group_size  # with a 16-bit scale for each group
_OPERATIONS_PER_WEIGHT = 2  # a multiplication and an addition, for each token


class RowLabel(NamedTuple):
    """The first three cells of a row of the table, as in docs/race.md."""

    model: str
    workload: str
    measure: str

    def __str__(self) -> str:
        return "; ".join(self).replace("`", "")


class ComparisonResult(NamedTuple):
    label: RowLabel
    metric: Metric
    figures: dict[str, float]  # by server
    best_llama_cpp: str  # the llama.cpp server with the best figure
    best_surefoot: str  # the same of Surefoot's servers, leaving out the one that rounds to bfloat16
    bound: float | None  # the best figure that memory bandwidth, or arithmetic, allows
    failed: int  # requests, over all servers

    @property
    def is_timed(self) -> bool:
        return self.metric != "correct answers"

    def speedup(self, server: str) -> float:
        """How many times as fast as llama.cpp's best the server was."""
        return self._speed_ratio(self.figures[server], self.figures[self.best_llama_cpp])

    def share_of_bound(self, server: str) -> float:
        assert self.bound is not None
        return self._speed_ratio(self.figures[server], self.bound)

    def _speed_ratio(self, figure: float, baseline: float) -> float:
        dividend, divisor = (baseline, figure) if self.metric == "time to first token" else (figure, baseline)
        return dividend / divisor if divisor else math.nan  # as when all of a server's requests failed


def compare(scenario: Scenario, comparison: Comparison, timings: ScenarioTimings, size: ModelSize) -> ComparisonResult:
    runs = {
        server: [run for run in server_runs if run.workload in comparison.workloads]
        for server, server_runs in timings.runs.items()
    }
    figures = {server: _figure(comparison.metric, server_runs) for server, server_runs in runs.items()}
    surefoot_servers = [server for server in figures if server in (SUREFOOT, SUREFOOT_NO_DRAFT_MODEL)]
    llama_cpp_servers = [server for server in figures if server not in (*surefoot_servers, SUREFOOT_BF16)]
    best = min if comparison.metric == "time to first token" else max
    responses = [response for server_runs in runs.values() for run in server_runs for _, response in run.responses]
    return ComparisonResult(
        label=_label(scenario, comparison, runs[SUREFOOT]),
        metric=comparison.metric,
        figures=figures,
        best_llama_cpp=best(llama_cpp_servers, key=lambda server: figures[server]),
        best_surefoot=best(surefoot_servers, key=lambda server: figures[server]),
        bound=_hardware_bound(scenario, comparison.metric, runs[SUREFOOT], timings, size),
        failed=sum(response.error is not None for response in responses),
    )


def _label(scenario: Scenario, comparison: Comparison, runs: Sequence[ServerRun]) -> RowLabel:
    workload = " and ".join(f"`{name}`" for name in comparison.workloads)
    measure: str = comparison.metric
    if comparison.metric == "correct answers":
        measure += f", of {sum(len(run.responses) for run in runs)}"
    elif scenario.concurrency > 1:
        workload += f", {scenario.concurrency} clients"
    return RowLabel(scenario.model_label, workload, measure)


def _figure(metric: Metric, runs: Sequence[ServerRun]) -> float:
    responses = [pair for run in runs for pair in run.responses]
    result = summarise(LoadLevel(), responses, sum(run.seconds for run in runs), LatencyLimits())
    match metric:
        case "decode":
            return result.decode_tokens_per_second or 0.0
        case "with prefill":
            return result.tokens_per_second
        case "time to first token":
            return result.seconds_to_first_token.mean if result.seconds_to_first_token else math.inf
        case "correct answers":
            return sum(response.right is True for response in result.requests)


def _hardware_bound(
    scenario: Scenario, metric: Metric, runs: Sequence[ServerRun], timings: ScenarioTimings, size: ModelSize
) -> float | None:
    """The best figure that this machine allows for the tokens of these runs.

    Decoding without speculation must read every weight for each token, so memory bandwidth bounds it. Arithmetic
    bounds the rest, as if drafts were free and always accepted, and attention cost nothing.
    """
    if metric == "correct answers":
        return None
    if metric == "decode" and scenario.speculation == "off":
        num_bytes = size.num_weights * _BYTES_PER_INT8_WEIGHT if scenario.is_int8 else size.bytes_read_per_token
        return statistics.median(timings.bytes_per_second) / num_bytes

    responses = [response for run in runs for _, response in run.responses if response.error is None]
    operations_per_second = statistics.median(timings.operations_per_second)
    if not (responses and operations_per_second):
        return None
    prefill_tokens = sum(response.prompt_tokens - response.cached_tokens for response in responses)
    output_tokens = sum(response.output_tokens for response in responses)
    seconds_per_weight = _OPERATIONS_PER_WEIGHT / operations_per_second
    prefill_seconds = prefill_tokens * (size.num_weights - size.num_lm_head_weights) * seconds_per_weight
    decode_seconds = output_tokens * size.num_weights * seconds_per_weight
    match metric:
        case "decode":
            return output_tokens / decode_seconds
        case "with prefill":
            return output_tokens / (prefill_seconds + decode_seconds)
        case "time to first token":
            return prefill_seconds / len(responses)
